"""`skyhop cost-report` and `skyhop gc`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

import skyhop
from skyhop.cli import flags
from skyhop.cli.tables import ago, duration, print_json, print_table
from skyhop.client.console import inform, warn
from skyhop.client.costs import DEFAULT_DAYS, fetch_report
from skyhop.wire.placement import ClusterCost, CostSum, Stray
from skyhop.wire.prices import dollars

_ROWS = 10
_CLUSTER_COLUMNS = (
    "CLUSTER",
    "USER",
    "LAUNCHED",
    "DURATION",
    "INFRA",
    "RESOURCES",
    "STATUS",
    "$/HOUR",
    "COST",
)
_SUM_COLUMNS = ("CLUSTERS", "DURATION", "COST")


@click.command("cost-report")
@click.option("-a", "--all", "everything", is_flag=True, help=f"Every row, not only the dearest {_ROWS}.")
@click.option(
    "--days", type=click.IntRange(0), default=DEFAULT_DAYS, show_default=True, help="0 is all time."
)
@click.option("--by", type=click.Choice(["cluster", "job", "user"]), help="Only these sums.")
@flags.stack(flags.output, flags.config)
def cost_report(everything: bool, days: int, by: str | None, output: str) -> None:
    """Estimate what clusters have cost, deleted ones included, by cluster, job and user.

    It counts machines at their list prices, and no disks, traffic or discounts.
    """
    report = fetch_report(days, None if everything or output == "json" else _ROWS)
    period = f"in the last {days} day{'s' * (days > 1)}" if days else "so far"
    if output == "json":
        print_json({"job": report.jobs, "user": report.users}.get(by or "", report.clusters))
        return
    if not report.clusters:
        click.echo(f"No cluster has run {period}.")
        return
    tables = {
        "cluster": (_CLUSTER_COLUMNS, [_cluster_row(each) for each in report.clusters]),
        "job": (("JOB", *_SUM_COLUMNS), list(map(_sum_row, report.jobs))),
        "user": (("USER", *_SUM_COLUMNS), list(map(_sum_row, report.users))),
    }
    for name, (header, rows) in tables.items():
        if name == by or (by is None and rows):
            print_table(header, rows)
            hidden = report.left_out.get(name)
            click.echo(f"... and {hidden} more, which -a shows.\n" if hidden else "")
    click.echo(f"Total {period}: {dollars(report.total_cost)}")


def _cluster_row(it: ClusterCost) -> Sequence[object]:
    hourly = dollars(it.hourly_cost) if it.hourly_cost else "owned"
    when = [ago(it.launched_at), duration(it.duration)]
    return [
        it.name,
        it.user_name,
        *when,
        it.infra,
        it.resources_str,
        it.status,
        hourly,
        dollars(it.total_cost),
    ]


def _sum_row(it: CostSum) -> Sequence[object]:
    return [it.name, it.clusters, duration(it.duration), dollars(it.total_cost)]


@click.command()
@click.option("--dry-run", "--dryrun", is_flag=True, help="List it, and remove nothing.")
@click.option("--infra", help="Only this place, such as aws or k8s/CONTEXT.")
@click.option(
    "--volumes", is_flag=True, help="Also the disks of volumes that have no record, with their data."
)
@flags.stack(flags.yes, flags.output, flags.config)
def gc(dry_run: bool, infra: str | None, volumes: bool, yes: bool, output: str) -> None:
    """Remove what this installation left in any back end: instances, disks, addresses, firewall rules, pods.

    What a cluster or a volume still needs is never touched. Exits with 1 if a place could not be searched, or
    something could not be removed.
    """
    if output == "json" and not (dry_run or yes):
        raise click.UsageError("With -o json, add --dry-run or --yes.")
    looks_first = dry_run or volumes or not yes
    report = skyhop.get(skyhop.gc(looks_first, infra))
    doomed = [stray for stray in report.strays if volumes or not stray.holds_data]
    kept = len(report.strays) - len(doomed)
    if doomed and looks_first and not dry_run:
        if not yes:
            _print_strays(doomed)
            flags.confirm("Remove all of these?", yes=False)
        report = skyhop.get(skyhop.gc(False, infra, only=[stray.id for stray in doomed]))
    if output == "json":
        print_json(report.strays)
    elif report.strays:
        _print_strays(report.strays)
    elif report.searched:
        click.echo(f"Nothing is left over in {', '.join(report.searched)}.")
    if kept:
        inform(f"Volumes with no record are kept ({kept}). To remove them with their data, add --volumes.")
    if report.strays and dry_run:
        inform("Dry run: nothing was removed.")
    for problem in report.problems:
        warn(f"Not searched: {problem}")
    sys.exit(1 if report.problems or any(stray.status == "FAILED" for stray in report.strays) else 0)


def _print_strays(strays: Sequence[Stray]) -> None:
    rows = ([it.infra, it.kind, it.name, it.status, it.reason] for it in strays)
    print_table(["INFRA", "KIND", "NAME", "STATUS", "REASON"], rows, whole=True)

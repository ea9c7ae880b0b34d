"""`skyhop logs`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NoReturn, TextIO

import click

import skyhop
from skyhop.cli import flags
from skyhop.client.console import inform, paint, printable, warn
from skyhop.client.logs import copy_log, exit_code, find_log
from skyhop.spec.errors import JobNotFoundError, with_hint
from skyhop.wire.statuses import JobExitCode, JobStatus

_FOLLOW_FROM_LINES = 1000


@click.command()
@flags.cluster
@click.argument("job_ids", nargs=-1, type=int)
@click.option("--follow/--no-follow", default=True, help="Go on until the job ends.")
@click.option(
    "--tail", type=int, help="Start at the last so many lines; 0 for all. Following starts at 1000."
)
@flags.switch("--status", "only_status", help="Print the job's status, and exit with its code.")
@flags.switch("-s", "--sync-down", help="Save the logs under ~/sky_logs.")
@flags.switch("--provision", help="Show how the cluster was brought up.")
@click.option("-w", "--worker", type=int, hidden=True)
@click.option(
    "--hook",
    is_flag=False,
    flag_value="any",
    type=click.Choice(["stop", "down", "preemption", "any"]),
    help="Show the output of an event's hooks.",
)
@flags.config
def logs(
    cluster: str,
    job_ids: Sequence[int],
    follow: bool,
    tail: int | None,
    only_status: bool,
    sync_down: bool,
    provision: bool,
    worker: int | None,
    hook: str | None,
) -> None:
    """Show a job's output; the latest job's by default. It works after `down` too.

    Exits with 0 if the job succeeded, 100 if it failed, 102 if there is no such job, 103 if it was cancelled.
    """
    if sum(map(bool, (only_status, sync_down, provision, hook))) > 1:
        raise click.UsageError("Give only one of --status, --sync-down, --provision and --hook.")
    if len(job_ids) > 1 and not sync_down:
        raise click.UsageError("Only --sync-down takes several job ids.")
    if worker is not None:
        warn("--worker is ignored: every node's lines are in the one log, each under its name.")
    if only_status or sync_down or provision:
        flags.warn_ignored(["tail"], "it is for showing a job's or a hook's output")
    if provision or hook:
        flags.warn_ignored(["job_ids"], "--provision and --hook are about the whole cluster")
    job_id = job_ids[0] if job_ids else None
    try:
        if provision:
            from skyhop.cli.why import print_events

            print_events(skyhop.get(skyhop.why(cluster)).events)
        elif hook:
            log = find_log(cluster, hook=hook.removeprefix("any"))
            copy_log(log, sys.stdout, follow=False, tail=tail or 0)
        elif sync_down:
            for each, folder in skyhop.download_logs(cluster, job_ids).items():
                click.echo(f"Job {each} logs: {folder}")
        elif only_status:
            [(found, status)] = skyhop.get(skyhop.job_status(cluster, job_ids)).items()
            missing = f"Cluster {cluster} has no job {found or 'at all'}."
            click.echo(f"Job {found}: {status}" if status else missing)
            sys.exit(JobExitCode.from_job_status(status))
        else:
            if tail is None:
                tail = _FOLLOW_FROM_LINES if follow else 0
            show_job(cluster, job_id, follow=follow, tail=tail, summary=sys.stderr)
    except JobNotFoundError as error:
        inform(str(error))
        sys.exit(JobExitCode.NOT_FOUND)


def show_job(cluster: str, job_id: int | None, *, follow: bool, tail: int, summary: TextIO) -> NoReturn:
    """Print the log and how the job ended, and exit with its code."""
    log = find_log(cluster, job_id)
    with flags.detach_on_interrupt("job", f"cancel {cluster} {log.name}"):
        job = copy_log(log, sys.stdout, follow=follow, tail=tail, end_line=summary is sys.stdout)
    if job and job.status.is_terminal():
        print_ending(job.status, with_hint(job.reason, job.hint), summary)
    sys.exit(exit_code(job))


def print_ending(status: str, reason: str, output: TextIO) -> None:
    colour = "green" if status == JobStatus.SUCCEEDED else "red"
    finished = paint(f"Job finished (status: {status}).", colour, output)
    print(f"{finished} {printable(reason)}".rstrip(), file=output, flush=True)

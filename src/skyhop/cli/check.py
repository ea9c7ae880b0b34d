"""`skyhop check`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

import skyhop
from skyhop.cli import flags
from skyhop.cli.tables import paint_status, print_json
from skyhop.client import remote
from skyhop.client.console import inform, printable
from skyhop.spec.infra import display_name


@click.command()
@click.argument("infra", nargs=-1)
@flags.stack(flags.verbose, flags.output, flags.config, flags.workspace)
def check(infra: Sequence[str], verbose: bool, output: str) -> None:
    """Say which back ends can be used, and how to fix the others.

    Exits with 1 if none of those checked can be.
    """
    results = skyhop.get(skyhop.check(infra))
    if output == "json":
        print_json(results)
    for result in results if output == "table" else ():
        regions = result.regions if verbose or len(result.regions) <= 10 else (*result.regions[:10], "...")
        where = f" ({', '.join(regions)})" if regions else ""
        caveat = "" if result.is_proven else " [not yet run against the real service]"
        click.echo(f"{display_name(result.name)}: {paint_status(result.status)}{printable(where)}{caveat}")
        for finding in result.findings:
            region = f"{finding.region}: " if finding.region else ""
            click.echo(printable(f"  {'Problem' if finding.blocking else 'Note'}: {region}{finding.problem}"))
            if finding.fix:
                click.echo(printable(f"    Fix: {finding.fix}"))
    fixes = [finding.fix for result in results for finding in result.findings]
    if output == "table" and any(fixes) and (server := remote.find()):
        inform(f"The server at {server.url} holds the credentials, so its admin makes these fixes there.")
    sys.exit(0 if any(result.status == "enabled" for result in results) else 1)

"""`skyhop local`."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

import click

from skyhop.cli import flags
from skyhop.cli.check import check
from skyhop.client import kind
from skyhop.common.text import plural

_name = click.option("--name", default=kind.DEFAULT_NAME, show_default=True, help="Its context is kind-NAME.")


@click.group()
def local() -> None:
    """Run a Kubernetes cluster on this machine, with kind."""


@local.command()
@_name
@click.option("--port-start", type=int, help="The first of its 100 host ports: a multiple of 100.")
@click.option("--num-nodes", type=click.IntRange(1, kind.MAX_NODES), help="1 by default.")
@click.option("--gpus/--no-gpus", default=None, help="Give it this machine's GPUs. By default, if it can.")
@flags.config
def up(name: str, port_start: int | None, num_nodes: int | None, gpus: bool | None) -> None:
    """Make the cluster unless it exists, and switch to its context."""
    cluster = kind.up(name, port_start, num_nodes, gpus)
    devices = ", ".join(f"{count}x {device}" for device, count in Counter(cluster.gpus).items())
    click.echo(
        f"Local cluster {name} {'is up' if cluster.is_new else 'exists already'}: "
        f"{plural(cluster.num_nodes, 'node')}, {cluster.cpus} CPUs, {devices or 'no GPUs'}."
    )
    if cluster.port_start:
        click.echo(
            f"Ports {kind.span(cluster.port_start)} on 127.0.0.1 lead to its node ports "
            f"{kind.span(kind.NODE_PORT_START)}."
        )
    click.echo(f"The current context is now {cluster.context}.")
    _check()


@local.command()
@_name
@flags.config
def down(name: str) -> None:
    """Remove the cluster, with all that runs or is stored on it."""
    click.echo(f"Local cluster {name} {'is removed' if kind.down(name) else 'does not exist'}.")
    _check()


def _check() -> None:
    with suppress(SystemExit):  # the report is wanted here, not its verdict
        click.get_current_context().invoke(check, infra=["k8s"], verbose=False, output="table")

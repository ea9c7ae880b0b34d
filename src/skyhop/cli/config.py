"""`skyhop config show`."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

import click
import msgspec

from skyhop.common.text import align_columns
from skyhop.spec.config import client_layers, flag_layer, server_layer, settings, unread_files

_WIDEST_COLUMN = 60


@click.group()
def config() -> None:
    """Inspect the config."""


@config.command()
@click.option("--config", "overrides", multiple=True, metavar="FILE|K.E.Y=V", help="Add a top layer.")
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", help="What to print.")
def show(overrides: Sequence[str], output: str) -> None:
    """Print each value of the merged config, and where it came from."""
    layers = [server_layer(os.environ), *client_layers(os.environ, os.getcwd()), flag_layer(overrides)]
    for warning in (warning for layer in layers for warning in layer.warnings):
        click.echo(f"Warning: {warning}", err=True)
    for path in unread_files(os.environ, os.getcwd(), layers):
        why = "its name must end in .yaml" if path.endswith(".yml") else "another file takes its place"
        click.echo(f"Warning: {path} is not read: {why}.", err=True)
    found = settings(layers)
    if output == "json":
        click.echo(json.dumps(msgspec.to_builtins(found), indent=2))
    elif not found:
        click.echo("No config is set.")
    else:
        rows = [("NAME", "VALUE", "STATUS", "SOURCE")]
        rows += [(each.name, _cell(each.value), each.status, each.source) for each in found]
        click.echo(align_columns(rows, _WIDEST_COLUMN))


def _cell(value: object) -> str:
    return value if isinstance(value, str) and value and value.isprintable() else json.dumps(value)

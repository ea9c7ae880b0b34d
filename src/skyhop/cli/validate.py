"""`skyhop validate` and `skyhop schema`. Neither needs a server or a back end."""

from __future__ import annotations

import json
import os
import re
from typing import Any

import click

from skyhop.cli import flags
from skyhop.cli.task_flags import read_overrides, variable_flags
from skyhop.spec.diagnostics import Diagnostics
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.task import load_dag
from skyhop.spec.text_files import read_text
from skyhop.spec.volume import dump_volume, load_volume


@click.command()
@click.argument("file", type=click.Path(readable=False))
@flags.stack(variable_flags, flags.output)
def validate(file: str, output: str, **given: Any) -> None:
    """Check a task or volume file, and report every error in it."""
    from skyhop.spec.task_display import summarise

    if _is_volume(file):
        fields = json.dumps(dump_volume(load_volume(file, {})), indent=2)
        click.echo(fields if output == "json" else f"{click.format_filename(file)} is valid: a volume.")
        return
    parsed = load_dag(file, overrides=read_overrides(given), check_paths=False)
    for warning in parsed.warnings:
        click.echo(f"Warning: {warning}", err=True)
    count = len(parsed.dag.tasks)
    if output == "json":
        click.echo(json.dumps(summarise(parsed.dag), indent=2))
    elif parsed.dag.execution == "parallel":
        click.echo(f"{click.format_filename(file)} is valid: a job group of {count}.")
    else:
        what = "one task" if count == 1 else f"a pipeline of {count} tasks"
        click.echo(f"{click.format_filename(file)} is valid: {what}.")


def _is_volume(file: str) -> bool:
    """Whether the file describes a volume, which has a `type`. A pipe, read only once, counts as a task."""
    from skyhop.spec.yaml_documents import load_document

    if not os.path.isfile(file):
        return False
    report = Diagnostics(InvalidTaskError)
    try:
        text = read_text(file, report)
        data = load_document(text, file, report)[0] if re.search(r"(?m)^type *:", text) else None
    except InvalidTaskError:
        return False
    return isinstance(data, dict) and not data.keys() & {"run", "setup", "resources"}


@click.command()
@click.argument("kind", type=click.Choice(["task", "config", "volume"]), default="task")
def schema(kind: str) -> None:
    """Print a file's JSON Schema, for editors."""
    from skyhop.spec.schema import json_schema

    click.echo(json.dumps(json_schema(kind), indent=2))

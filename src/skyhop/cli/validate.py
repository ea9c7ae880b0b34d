"""`skyhop validate` and `skyhop schema`. Neither needs a server or a back end."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence

import click

_FILE = click.Path(dir_okay=False)


@click.command()
@click.argument("file", type=click.Path(readable=False))
@click.option("--env", "envs", multiple=True, metavar="K[=V]", help="Set a variable, or copy it from here.")
@click.option("--env-file", "env_files", multiple=True, type=_FILE, help="Read variables from a dotenv file.")
@click.option("--secret", "secrets", multiple=True, metavar="K[=V]", help="As --env, for a secret.")
@click.option("--secret-file", "secret_files", multiple=True, type=_FILE, help="As --env-file, for secrets.")
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", help="What to print.")
def validate(
    file: str,
    envs: Sequence[str],
    env_files: Sequence[str],
    secrets: Sequence[str],
    secret_files: Sequence[str],
    output: str,
) -> None:
    """Check a task or volume file, and report every error in it."""
    from skyhop.cli.task_flags import read_variable_flags
    from skyhop.spec.task import Overrides, load_dag
    from skyhop.spec.task_display import summarise

    if _is_volume(file):
        from skyhop.spec.volume import dump_volume, load_volume

        fields = json.dumps(dump_volume(load_volume(file, {})), indent=2)
        click.echo(fields if output == "json" else f"{click.format_filename(file)} is valid: a volume.")
        return
    overrides = Overrides(
        envs=read_variable_flags("--env", envs, env_files),
        secrets=read_variable_flags("--secret", secrets, secret_files),
    )
    parsed = load_dag(file, overrides=overrides, check_paths=False)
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
    from skyhop.spec.diagnostics import Diagnostics
    from skyhop.spec.errors import InvalidTaskError
    from skyhop.spec.text_files import read_text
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

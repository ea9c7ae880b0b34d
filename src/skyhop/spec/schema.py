"""JSON Schemas for editors, made from the same validators that read the files."""

from __future__ import annotations

from typing import Any

from skyhop.spec import declarations
from skyhop.spec.config_keys import CONFIG
from skyhop.spec.task import GROUP_HEADER
from skyhop.spec.task_fields import SUBSTITUTED, TASK
from skyhop.spec.validators import Fields, Schema, Validator
from skyhop.spec.volume import VOLUME

# An editor checks each document of a file alone, so a header's keys are allowed beside a task's.
_FILES: dict[str, Validator] = {
    "task": Fields({**TASK.validators, **GROUP_HEADER.validators}),
    "config": CONFIG,
    "volume": VOLUME,
}


def json_schema(kind: str) -> Schema:
    """The schema of a `task`, `config` or `volume` file. Rules that span fields are left to the parser."""
    header: Schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": f"skyhop {kind} file"}
    schema = header | _FILES[kind].schema()
    if kind == "config":  # with the plugins' sections
        sections = {name: each.config for name, each in declarations.installed().items() if each.config}
        schema["properties"] |= Fields(sections).schema()["properties"]
    if kind == "task":
        schema["properties"] |= {key: _with_variables(schema["properties"][key]) for key in SUBSTITUTED}
    return schema


def _with_variables(schema: Any) -> Any:
    """Lets text with a `$` pass every pattern, since its value is not known until it is filled in."""
    if isinstance(schema, list):
        return [_with_variables(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: rf"{item}|\$" if key == "pattern" else _with_variables(item) for key, item in schema.items()}

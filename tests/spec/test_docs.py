"""The two references are held to the parser."""

import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml

from skyhop.spec import config, config_keys, resources, task_fields
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.schema import json_schema
from skyhop.spec.task import loads_dag
from skyhop.spec.volume import parse_volume
from tests.spec.reading import parsed

DOCS = Path(__file__).parents[2] / "docs"
TASKS = (DOCS / "task-reference.md").read_text()
CONFIG = (DOCS / "config-reference.md").read_text()


def blocks(page, language="yaml"):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("example", blocks(TASKS), ids=lambda example: example.split("\n")[0])
def test_task_examples(example):
    if example.startswith("# bad.yaml"):
        with pytest.raises(InvalidTaskError) as caught:
            loads_dag(example, source="bad.yaml")
        assert f"{caught.value}\n" in blocks(TASKS, "text")
    elif example.startswith("# volume.yaml"):
        assert parse_volume(yaml.safe_load(example)).size_gb
    else:
        assert parsed(example).warnings == []
        for document in yaml.safe_load_all(example):
            jsonschema.Draft7Validator(json_schema("task")).validate(document)


def test_the_table_of_unquoted_values():
    rows = re.findall(r"^\| `(.+)` \| `(.+)` \| (yes|no) \|$", TASKS, re.MULTILINE)
    assert len(rows) == 9
    for written, value, warns in rows:
        result = parsed(f"envs:\n  A: {written}")
        assert (result.dag.tasks[0].envs["A"], bool(result.warnings)) == (value, warns == "yes")


@pytest.mark.parametrize("example", blocks(CONFIG), ids=lambda example: example.split("\n")[0])
def test_config_examples(example):
    assert config.read_config(yaml.safe_load(example), "example").warnings == []


def test_config_flag_examples():
    values = [word for block in blocks(CONFIG, "sh") for word in shlex.split(block) if "=" in word]
    assert len(config.flag_layer(values).data["kubernetes"]) == 3


def test_every_key_is_mentioned():
    sections = [config_keys.SECTIONS[name].validators for name in ("kubernetes", "jobs", "api_server")]
    for page, tables in (
        (TASKS, [task_fields.TASK.validators, resources.RESOURCES.validators]),
        (CONFIG, [config_keys.SECTIONS, *sections]),
    ):
        words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
        assert [key for table in tables for key in table if key not in words and key[0] != "_"] == []

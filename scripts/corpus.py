"""Checks skyhop's parser against task files whose values SkyPilot's parser has recorded.

    python scripts/corpus.py DIR

DIR holds `files/` and `expected.json`, which maps each path under `files/` to `valid`, `error`, `supply`
(the names to pass with --env and --secret) and `tasks`. No command in a file is ever run.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import jsonschema
import yaml

from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.schema import json_schema
from skyhop.spec.task import load_dag, parse_dag
from skyhop.spec.task_display import summarize
from skyhop.spec.task_dump import dump_dag
from skyhop.spec.task_fields import Overrides

# The only reason to accept a file that SkyPilot refuses. docs/task-reference.md lists the spellings.
OLD_SPELLING = "old spelling"


def record(task: dict[str, Any], supplied: list[str]) -> dict[str, Any]:
    """What `skyhop validate -o json` says of a task, in the terms of `expected.json`."""
    choices = task["resources"]
    accelerators = [pair for each in choices for pair in (each["accelerators"] or {}).items()]
    return {
        "name": task["name"],
        "num_nodes": task["num_nodes"],
        "accelerators": sorted({f"{name.upper()}:{count}" for name, count in accelerators}),
        "use_spot": sorted({each["use_spot"] for each in choices}),
        "ports": sorted({port for each in choices for port in each["ports"]}),
        "envs": {name: value for name, value in task["envs"].items() if name not in supplied},
        "file_mounts": sorted(task["file_mounts"]),
        "has_setup": bool(task["setup"]),
        "has_run": bool(task["run"]),
        "has_service": bool(task["service"] or task["pool"]),
    }


def check(
    path: Path, expected: dict[str, Any], validator: jsonschema.Draft7Validator
) -> tuple[str, list[str]]:
    """The verdict on one file, and what is wrong if they disagree."""
    supply = expected["supply"]
    overrides = Overrides(
        envs=dict.fromkeys(supply["env"], "x"), secrets=dict.fromkeys(supply["secret"], "x")
    )
    try:
        parsed = load_dag(path, overrides=overrides, check_paths=False)
    except InvalidTaskError as error:
        return ("disagree", [str(error)]) if expected["valid"] else ("refused by both", [])
    if not expected["valid"]:
        if any(OLD_SPELLING in warning for warning in parsed.warnings):
            return "accepted with a warning, for an old spelling", []
        return "disagree", [f"accepted, but SkyPilot says: {expected['error']}"]
    found = [record(task, supply["env"]) for task in summarize(parsed.dag)["tasks"]]
    faults = [
        f"task {index}: {key} is {ours[key]!r}, not {value!r}"
        for index, (ours, theirs) in enumerate(zip(found, expected["tasks"], strict=False))
        for key, value in theirs.items()
        if ours[key] != value
    ]
    if len(found) != len(expected["tasks"]):
        faults.append(f"{len(found)} tasks, not {len(expected['tasks'])}")
    if parse_dag(json.loads(json.dumps(dump_dag(parsed.dag)))).dag != parsed.dag:
        faults.append("it changes on its way to the server")
    for document in yaml.safe_load_all(path.read_bytes()):
        errors = validator.iter_errors(document or {})
        faults += [f"the JSON Schema refuses {error.json_path}" for error in errors]
    return "disagree" if faults else "agree", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="DIR")
    corpus = parser.parse_args().corpus
    if not (corpus / "expected.json").is_file():
        parser.error(f"{corpus} has no expected.json")
    validator = jsonschema.Draft7Validator(json_schema("task"))
    counts = {"agree": 0, "disagree": 0}
    for name, expected in json.loads((corpus / "expected.json").read_text()).items():
        verdict, faults = check(corpus / "files" / name, expected, validator)
        counts[verdict] = counts.get(verdict, 0) + 1
        for fault in faults:
            print(f"{name}: {fault}")
    for verdict, count in counts.items():
        print(f"{count:4} {verdict}")
    return 1 if counts["disagree"] else 0


if __name__ == "__main__":
    raise SystemExit(main())

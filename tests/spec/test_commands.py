import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from skyhop.cli.validate import config, schema, validate
from skyhop.spec.errors import InvalidSkyPilotConfigError, InvalidTaskError


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SKYHOP_HOME", str(tmp_path))
    for name in (
        "SKYPILOT_CONFIG",
        "SKYPILOT_GLOBAL_CONFIG",
        "SKYPILOT_PROJECT_CONFIG",
        "SKYHOP_SERVER_CONFIG",
    ):
        monkeypatch.delenv(name, raising=False)


def run(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def test_validate_prints_the_normalised_task(monkeypatch):
    monkeypatch.setenv("S", "hunter2")
    Path(".env").write_text("A=file\nB=file\n")
    Path("t.yaml").write_text("workdir: gone\nenvs: {A: null}\nresources: {cloud: aws, gpus: l4, ports: 80}")
    result = run(validate, "t.yaml", "--env-file", ".env", "--env", "A=a=b", "--secret", "S", "-o", "json")
    (task,) = json.loads(result.stdout)["tasks"]
    (resources,) = task["resources"]
    assert (task["name"], task["run"], task["service"], task["file_mounts"]) == (None, None, None, {})
    assert (task["envs"], task["secrets"]) == ({"A": "a=b", "B": "file"}, {"S": "<redacted>"})
    assert [resources[key] for key in ("cloud", "accelerators", "ports", "use_spot")] == [
        "AWS",
        {"L4": 1},
        ["80"],
        False,
    ]
    assert (result.exit_code, result.stderr.startswith("Warning: t.yaml:1:10: workdir: ")) == (0, True)


def test_validate_fails_on_a_bad_file_or_flag():
    Path("t.yaml").write_text("rn: a")
    with pytest.raises(InvalidTaskError, match="Did you mean 'run'"):
        run(validate, "t.yaml")
    assert run(validate, "t.yaml", "--env", "NOT_SET_ANYWHERE").exit_code == 2


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (
            "task",
            {"file_mounts": {"/a": {"store": "$S", "mode": "Copy"}}},
            {"file_mounts": {"/a": {"mode": "x"}}},
        ),
        ("task", {"name": "g", "execution": "parallel", "run": None}, {"resources": {"cpu": 1}}),
        ("config", {"kubernetes": {"ports": "podip"}}, {"kubernetes": {"port": "podip"}}),
        ("volume", {"name": "a", "type": "k8s-pvc"}, {"name": "a"}),
    ],
)
def test_schemas(kind, good, bad):
    printed = json.loads(run(schema, kind).stdout)
    jsonschema.Draft7Validator.check_schema(printed)
    assert [jsonschema.Draft7Validator(printed).is_valid(each) for each in (good, bad)] == [True, False]


def test_config_show_gives_each_value_its_source(tmp_path):
    assert run(config, "show").stdout == "No config is set.\n"
    Path("server.yaml").write_text("kubernetes: {namespace: a, ports: podip, pod_config: {tolerations: [a]}}")
    Path("config.yaml").write_text(
        "api_server: {service_account_token: sky_hunter2}\ndb: postgresql://hunter2"
    )
    Path(".sky.yaml").write_text("kubernetes: {pod_config: {tolerations: [b]}}\nallowed_clouds: [aws]")
    result = run(config, "show", "--config", "kubernetes.namespace=b", "-o", "json")
    assert [tuple(row.values()) for row in json.loads(result.stdout.replace(f"{tmp_path}/", ""))] == [
        ("api_server.service_account_token", "<redacted>", "config.yaml", "effective"),
        ("db", "<redacted>", "config.yaml", "effective"),
        ("kubernetes.namespace", "b", "--config", "effective"),
        ("kubernetes.pod_config.tolerations", ["a", "b"], "server.yaml, .sky.yaml", "effective"),
        ("kubernetes.ports", "podip", "server.yaml", "effective"),
        ("allowed_clouds", ["aws"], ".sky.yaml", "ignored"),
    ]
    table = run(config, "show").output
    assert "podip" in table
    assert "hunter2" not in table


@pytest.mark.parametrize(("nodes", "exit_code"), [(2, 0), (3, 1)])
def test_the_corpus_script_fails_on_a_disagreement(nodes, exit_code):
    Path("files").mkdir()
    Path("files/t.yaml").write_text("num_nodes: 2")
    record = {
        "valid": True,
        "error": None,
        "supply": {"env": [], "secret": []},
        "tasks": [{"num_nodes": nodes}],
    }
    Path("expected.json").write_text(json.dumps({"t.yaml": record}))
    script = Path(__file__).parents[2] / "scripts/corpus.py"
    assert subprocess.run([sys.executable, script, "."], capture_output=True).returncode == exit_code


def test_config_show_names_the_files_that_it_passed_over(tmp_path):
    Path(".sky").mkdir()
    for name in ("config.yaml", ".sky/config.yaml", ".sky.yml"):
        Path(name).write_text("data: {credentials: mine}")
    result = run(config, "show")
    assert result.stdout.splitlines()[1].split()[:2] == ["data.credentials", "mine"]
    assert result.stderr.replace(f"{tmp_path}/", "").splitlines() == [
        "Warning: .sky/config.yaml is not read: another file takes its place.",
        "Warning: .sky.yml is not read: its name must end in .yaml.",
    ]


def test_k8s_is_no_section_of_the_config():
    with pytest.raises(InvalidSkyPilotConfigError, match="Did you mean 'kubernetes'"):
        run(config, "show", "--config", "k8s.namespace=a")

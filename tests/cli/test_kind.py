"""`skyhop local`, against stand-ins that keep to the documented commands of kind, Docker and Helm."""

import json
import socket
import sys

import pytest

from skyhop.client import kind
from skyhop.spec.errors import InvalidTaskError, SkyhopError

STAND_IN = r"""
import json, os, pathlib, sys

here = pathlib.Path(sys.argv[0]).parent
state = json.loads((here / "state").read_text())
clusters, kubeconfig = state["clusters"], pathlib.Path(os.environ["KUBECONFIG"])
argv = [pathlib.Path(sys.argv[0]).name, *sys.argv[1:]]
state["calls"].append(argv)


def containers():
    for name, config in clusters.items():
        for number, node in enumerate(config["nodes"]):
            yield name, f"{name}-{node['role']}{number or ''}", node


match argv:
    case _ if " ".join(argv[:2]) == state.get("fails"):
        sys.exit("it broke")
    case ["kind", "get", "clusters"]:
        print(*clusters, sep="\n") if clusters else print("No kind clusters found.", file=sys.stderr)
    case ["kind", "get", "nodes", "--name", name]:
        print(*(node for cluster, node, _ in containers() if cluster == name), sep="\n")
    case ["kind", "create", "cluster", "--name", name, "--config", "-", "--wait", _] if name not in clusters:
        clusters[name] = json.load(sys.stdin)
    case ["kind", "export", "kubeconfig", "--name", name] if name in clusters:
        name = f"kind-{name}"
        kubeconfig.write_text(json.dumps({
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": state["server"]}}],
            "users": [{"name": name, "user": {"token": "t"}}],
        }))
    case ["kind", "delete", "cluster", "--name", name]:
        clusters.pop(name, None)
        kubeconfig.write_text("{}")
    case ["docker", "info", "--format", "{{json .}}"]:
        print(json.dumps({"NCPU": 12, "DefaultRuntime": state.get("runtime", "runc")}))
    case ["docker", "container", "inspect", *names]:
        print(json.dumps([{
            "Name": f"/{name}",
            "State": {"Running": name not in state["stopped"]},
            "Mounts": [{"Destination": mount["containerPath"]} for mount in node.get("extraMounts", [])],
            "HostConfig": {"PortBindings": {
                f"{port['containerPort']}/tcp": [{"HostPort": str(port["hostPort"])}]
                for port in node.get("extraPortMappings", [])
            }},
        } for _, name, node in containers() if name in names]))
    case ["docker", "start", *names]:
        state["stopped"] = [name for name in state["stopped"] if name not in names]
    case ["docker", "exec", _, "sh", "-c", _]:
        pass
    case ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]:
        print("NVIDIA L4\nNVIDIA L4")
    case ["helm", "list", *_]:
        print(state.get("release", ""))
    case ["helm", "upgrade", "--install", release, *_]:
        state["release"] = release
    case _:
        sys.exit(f"unexpected: {argv}")
(here / "state").write_text(json.dumps(state))
"""


class Tools:
    def __init__(self, folder, server):
        self.folder = folder
        self.env = {"PATH": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        folder.mkdir()
        (folder / "state").write_text(
            json.dumps({"clusters": {}, "calls": [], "stopped": [], "server": server})
        )

    def install(self, *programs):
        for program in programs:
            (self.folder / program).write_text(f"#!{sys.executable} -IS\n{STAND_IN}")
            (self.folder / program).chmod(0o755)

    def state(self, **changes):
        state = json.loads((self.folder / "state").read_text()) | changes
        (self.folder / "state").write_text(json.dumps(state))
        return state

    def calls(self, *start):
        return [call for call in self.state()["calls"] if tuple(call[: len(start)]) == start]


@pytest.fixture
def tools(tmp_path, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        made = Tools(tmp_path / "bin", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture
def ports_are_free(monkeypatch):
    monkeypatch.setattr(kind, "_can_bind", lambda port: True)


def test_up_and_down_twice(sky, tools):
    sky.env |= tools.env
    missing = sky.run("local", "up", code=1).err
    assert "kind.sigs.k8s.io" in missing and "docs.docker.com" in missing

    tools.install("kind", "docker")
    first = sky.run("local", "up", "--name", "dev", "--num-nodes", 2).out
    start = tools.state()["clusters"]["dev"]["nodes"][0]["extraPortMappings"][0]["hostPort"]
    assert "is up: 2 nodes, 12 CPUs, no GPUs" in first
    assert f"Ports {start}-{start + 99} on 127.0.0.1 lead to its node ports 30000-30099" in first
    assert "context is now kind-dev" in first and "Problem: kind-dev:" in first  # nothing serves its API

    tools.state(stopped=["dev-worker1"])
    again = sky.run("local", "up", "--name", "dev", "--num-nodes", 3)
    assert "exists already: 2 nodes" in again.out and f"Ports {start}-" in again.out
    assert "--num-nodes is ignored" in again.err
    assert len(tools.calls("kind", "create")) == 1 and tools.state()["stopped"] == []

    for said in ("is removed", "does not exist"):
        out = sky.run("local", "down", "--name", "dev").out
        assert said in out and "Kubernetes: disabled" in out


def test_config_and_port_ranges(tools, ports_are_free):
    tools.install("kind", "docker")
    starts = [kind.up(name, None, None, None).port_start for name in ("a", "ab", kind.DEFAULT_NAME)]
    assert starts == [30100, 30200, 30000]
    config = tools.state()["clusters"]["ab"]
    assert (config["kind"], config["apiVersion"]) == ("Cluster", "kind.x-k8s.io/v1alpha4")
    [node] = config["nodes"]
    assert (node["role"], node["labels"]) == ("control-plane", {"ingress-ready": "true"})
    assert node["extraPortMappings"] == [
        {"containerPort": 30000 + n, "hostPort": 30200 + n, "listenAddress": "127.0.0.1", "protocol": "TCP"}
        for n in range(100)
    ]
    with pytest.raises(SkyhopError, match="30100-30199 are in use"):
        kind.up("c", 30100, None, None)


def test_port_that_another_program_holds(tools):
    tools.install("kind", "docker")
    with socket.create_server(("127.0.0.1", 0)) as held, pytest.raises(SkyhopError, match="are in use"):
        kind.up("dev", held.getsockname()[1] // 100 * 100, None, None)
    assert tools.state()["clusters"] == {}


@pytest.mark.parametrize(
    ("name", "start", "said"),
    [
        ("dev", 30150, "multiple of 100"),
        ("dev", 65500, "multiple of 100"),
        ("dev", 30000, "belong to the default cluster"),
        (kind.DEFAULT_NAME, 30100, "belong to the default cluster"),
        ("My Cluster", None, "cannot name"),
        ("--help", None, "cannot name"),
    ],
)
def test_bad_flags(tools, name, start, said):
    with pytest.raises(InvalidTaskError, match=said):
        kind.up(name, start, None, None)


@pytest.mark.parametrize(
    ("fails", "said"),
    [("docker info", "Docker does not answer.*it broke"), ("kind create", "cluster` failed")],
)
def test_failing_tools_are_named(tools, ports_are_free, fails, said):
    tools.install("kind", "docker")
    tools.state(fails=fails)
    with pytest.raises(SkyhopError, match=said):
        kind.up("dev", None, None, None)


def test_gpus(tools, ports_are_free, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(kind, "TOOLKIT_CONFIG", tmp_path / "config.toml")
    tools.install("kind", "docker")
    with pytest.raises(SkyhopError, match="finds no GPU"):
        kind.up("dev", None, None, True)
    tools.install("nvidia-smi")
    with pytest.raises(SkyhopError, match=r"(?s)helm is not on PATH.*default runtime.*needs the line"):
        kind.up("dev", None, None, True)
    assert kind.up("plain", None, None, None).gpus == []
    assert "made without this machine's GPUs" in capsys.readouterr().err

    tools.install("helm")
    tools.state(runtime="nvidia", fails="helm upgrade")
    kind.TOOLKIT_CONFIG.write_text("accept-nvidia-visible-devices-as-volume-mounts=true\n")
    with pytest.raises(SkyhopError, match="helm upgrade"):
        kind.up("dev", None, 3, None)
    tools.state(fails=None)
    for _ in range(2):
        assert kind.up("dev", None, 3, None).gpus == ["NVIDIA L4"] * 2
    [install] = tools.calls("helm", "upgrade")
    assert "kind-dev" in install
    assert ["extraMounts" in node for node in tools.state()["clusters"]["dev"]["nodes"]] == [
        False,
        False,
        True,
    ]

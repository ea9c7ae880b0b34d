"""A Kubernetes cluster on this machine, made by kind. Docker holds the only record of it."""

from __future__ import annotations

import json
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyhop.client.console import inform, warn
from skyhop.spec.errors import InvalidTaskError, SkyhopError
from skyhop.spec.exhaustion import exhausted_resource

DEFAULT_NAME = "skypilot"  # so that SkyPilot's cluster, and configs that name its context, go on working
PORT_COUNT = 100
NODE_PORT_START = 30000
MAX_NODES = 50
TOOLKIT_CONFIG = Path("/etc/nvidia-container-runtime/config.toml")

# NVIDIA's runtime takes a mount at this path as a request for every GPU; kind has no other way to ask.
_ALL_GPUS = "/var/run/nvidia-container-devices/all"
_MOUNTS_SETTING = "accept-nvidia-visible-devices-as-volume-mounts"
_LDCONFIG = "test -e /sbin/ldconfig.real || ln -s /sbin/ldconfig /sbin/ldconfig.real"
_TIMEOUT_S, _LONG_TIMEOUT_S = 60, 1800
_INSTALL = {
    "kind": "https://kind.sigs.k8s.io/docs/user/quick-start/#installation",
    "docker": "https://docs.docker.com/get-started/get-docker/",
    "helm": "https://helm.sh/docs/intro/install/",
}


@dataclass(frozen=True)
class KindNode:
    name: str
    running: bool
    has_gpus: bool
    port_start: int | None  # the host's port for the first node port


@dataclass(frozen=True)
class LocalCluster:
    context: str
    is_new: bool
    num_nodes: int
    cpus: int
    gpus: Sequence[str]
    port_start: int | None  # None: someone else made it, with other ports


def up(name: str, port_start: int | None, num_nodes: int | None, gpus: bool | None) -> LocalCluster:
    """Makes the cluster unless it exists, and makes its context current. None chooses a default."""
    check_name(name)
    check_port_start(name, port_start)
    docker = _docker_info()
    existing = _run("kind", "get", "clusters").split()
    if name in existing:
        nodes = _nodes(name)
        _warn_of_differences(name, nodes, port_start, num_nodes, gpus)
        if stopped := [node.name for node in nodes if not node.running]:
            inform(f"Starting {', '.join(stopped)}.")
            _run("docker", "start", *stopped)
    else:
        with_gpus = _wants_gpus(gpus, docker)
        taken = {node.port_start for other in existing for node in _nodes(other)}
        config = json.dumps(render(_free_ports(name, port_start, taken), num_nodes or 1, gpus=with_gpus))
        options = ("--name", name, "--config", "-", "--wait", "5m")
        _run_with_output("kind", "create", "cluster", *options, stdin=config)
        nodes = _nodes(name)
    _run("kind", "export", "kubeconfig", "--name", name)
    holder = next((node for node in nodes if node.has_gpus), None)
    if holder and gpus is not False:
        _install_operator(name, holder)
    devices = _host_gpus() if holder else []
    return LocalCluster(
        f"kind-{name}", name not in existing, len(nodes), docker.get("NCPU", 0), devices, _port_start(nodes)
    )


def down(name: str) -> bool:
    """Removes the cluster, and returns whether there was one."""
    check_name(name)
    _docker_info()
    existed = name in _run("kind", "get", "clusters").split()
    # It also drops a context that was left behind.
    _run("kind", "delete", "cluster", "--name", name, timeout_s=_LONG_TIMEOUT_S)
    return existed


def check_name(name: str) -> None:
    # A node's host name is this plus "-control-plane", and has at most 63 characters.
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,47}[a-z0-9])?", name):
        raise InvalidTaskError(f"{name!r} cannot name a kind cluster. Use up to 49 of a-z, 0-9, '.' and '-'.")


def check_port_start(name: str, start: int | None) -> None:
    if start is None:
        return
    if start % PORT_COUNT or not 1100 <= start <= 65400:
        raise InvalidTaskError(f"--port-start must be a multiple of 100 from 1100 to 65400, not {start}.")
    if (name == DEFAULT_NAME) != (start == NODE_PORT_START):
        raise InvalidTaskError(
            f"Ports {span(NODE_PORT_START)} belong to the default cluster, and it has no others. "
            "Drop --port-start, or give a --name and another start."
        )


def span(start: int) -> str:
    return f"{start}-{start + PORT_COUNT - 1}"


def render(port_start: int, num_nodes: int, *, gpus: bool) -> dict[str, Any]:
    on_loopback = {"listenAddress": "127.0.0.1", "protocol": "TCP"}
    ports = [
        {"containerPort": NODE_PORT_START + offset, "hostPort": port_start + offset, **on_loopback}
        for offset in range(PORT_COUNT)
    ]
    nodes: list[dict[str, Any]] = [
        {"role": "control-plane", "labels": {"ingress-ready": "true"}, "extraPortMappings": ports},
        *({"role": "worker"} for _ in range(num_nodes - 1)),
    ]
    if gpus:
        # On one node, or each GPU would count several times. Beside workers, the control plane takes no pods.
        nodes[-1]["extraMounts"] = [{"hostPath": "/dev/null", "containerPath": _ALL_GPUS}]
    return {"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4", "nodes": nodes}


def _free_ports(name: str, asked: int | None, taken: Collection[int | None]) -> int:
    """Chooses the first host port. `taken` has stopped clusters' ranges, which a bind would find free."""
    fixed = NODE_PORT_START if name == DEFAULT_NAME else asked
    for start in [fixed] if fixed else range(NODE_PORT_START + PORT_COUNT, 40000, PORT_COUNT):
        if start not in taken and all(map(_can_bind, range(start, start + PORT_COUNT))):
            return start
    which = f"Some of the ports {span(fixed)} are in use" if fixed else "No 100 ports from 30100 up are free"
    raise SkyhopError(f"{which}. Free them, or give a --name and another --port-start.")


def _can_bind(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        if exhausted_resource(error):
            raise
        return False
    return True


def _port_start(nodes: Sequence[KindNode]) -> int | None:
    return next((node.port_start for node in nodes if node.port_start), None)


def _warn_of_differences(
    name: str, nodes: Sequence[KindNode], port_start: int | None, num_nodes: int | None, gpus: bool | None
) -> None:
    for flag, asked, has in (
        ("--port-start", port_start, _port_start(nodes)),
        ("--num-nodes", num_nodes, len(nodes)),
        ("--gpus" if gpus else "--no-gpus", gpus, any(node.has_gpus for node in nodes)),
    ):
        if asked not in (None, has):
            warn(f"{flag} is ignored, since the cluster exists. First run: skyhop local down --name {name}")


def _docker_info() -> dict[str, Any]:
    """What `docker info` says. Raises one error that lists every missing program."""
    problems = [_install_hint(program) for program in ("kind", "docker") if not shutil.which(program)]
    info: dict[str, Any] = {}
    if shutil.which("docker"):
        try:
            info = _run_json("docker", "info", "--format", "{{json .}}")
            if errors := info.get("ServerErrors"):  # some versions exit with 0 all the same
                raise SkyhopError(" ".join(errors))
        except SkyhopError as error:
            problems.append(f"Docker does not answer. Start it, or join the docker group. {error}")
    if problems:
        needs = _bullet_list("A local cluster needs kind and a running Docker.", problems)
        raise SkyhopError(f"{needs}\n`skyhop launch --infra local` needs neither.")
    return info


def _nodes(name: str) -> list[KindNode]:
    names = _run("kind", "get", "nodes", "--name", name).split()
    nodes = []
    for found in _run_json("docker", "container", "inspect", *names) if names else ():
        bindings = (found["HostConfig"].get("PortBindings") or {}).get(f"{NODE_PORT_START}/tcp")
        port_start = int(bindings[0]["HostPort"] or 0) if bindings else None
        has_gpus = any(mount["Destination"] == _ALL_GPUS for mount in found.get("Mounts") or ())
        nodes.append(KindNode(found["Name"].lstrip("/"), found["State"]["Running"], has_gpus, port_start))
    return nodes


def _host_gpus() -> list[str]:
    try:
        return _run("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").strip().splitlines()
    except SkyhopError:
        return []


def _wants_gpus(asked: bool | None, docker: dict[str, Any]) -> bool:
    if asked is False:
        return False
    if not _host_gpus():
        if asked:
            raise SkyhopError("`nvidia-smi` finds no GPU here. Install NVIDIA's driver, or use --no-gpus.")
        return False
    problems = [] if shutil.which("helm") else [_install_hint("helm")]
    if docker.get("DefaultRuntime") != "nvidia":
        problems.append(
            "Docker's default runtime is not nvidia. Install the NVIDIA Container Toolkit, run "
            "`sudo nvidia-ctk runtime configure --runtime=docker --set-as-default`, and restart Docker."
        )
    if not _accepts_gpu_mounts():
        problems.append(f"{TOOLKIT_CONFIG} needs the line `{_MOUNTS_SETTING} = true`.")
    if problems and asked:
        raise SkyhopError(_bullet_list("The cluster cannot have this machine's GPUs yet.", problems))
    if problems:
        warn(_bullet_list("The cluster is made without this machine's GPUs.", problems))
    return not problems


def _accepts_gpu_mounts() -> bool:
    import tomllib

    try:
        return tomllib.loads(TOOLKIT_CONFIG.read_text()).get(_MOUNTS_SETTING) is True
    except (OSError, ValueError):
        return False


def _install_operator(name: str, node: KindNode) -> None:
    """NVIDIA's operator offers the GPUs to Kubernetes and labels their node."""
    where = ("--kube-context", f"kind-{name}", "--namespace", "gpu-operator")
    if not shutil.which("helm"):
        warn(f"NVIDIA's GPU operator cannot be checked. {_install_hint('helm')}")
    elif not _run("helm", "list", "--deployed", "--short", *where).strip():
        inform("Installing NVIDIA's GPU operator.")
        _run("docker", "exec", node.name, "sh", "-c", _LDCONFIG)  # the operator's toolkit calls that name
        chart = ("gpu-operator", "gpu-operator", "--repo", "https://helm.ngc.nvidia.com/nvidia")
        options = ("--create-namespace", "--set", "driver.enabled=false", "--wait", "--timeout", "15m")
        _run_with_output("helm", "upgrade", "--install", *chart, *where, *options)


def _install_hint(program: str) -> str:
    return f"{program} is not on PATH. Install it: {_INSTALL[program]}"


def _bullet_list(title: str, problems: Sequence[str]) -> str:
    return "\n  ".join([title, *problems])


def _run(*argv: str, timeout_s: int = _TIMEOUT_S) -> str:
    done = _run_process(argv, timeout_s, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise SkyhopError(f"`{' '.join(argv[:3])}` failed: {done.stderr.strip()[-1000:] or done.returncode}")
    return done.stdout


def _run_json(*argv: str) -> Any:
    try:
        return json.loads(_run(*argv))
    except ValueError:
        raise SkyhopError(f"`{' '.join(argv[:3])}` did not print JSON. Is it Docker's own?") from None


def _run_with_output(*argv: str, stdin: str = "") -> None:
    """Runs a step that takes minutes, and lets it print its own progress."""
    if _run_process(argv, _LONG_TIMEOUT_S, input=stdin, stdout=sys.__stderr__).returncode:
        raise SkyhopError(f"`{' '.join(argv[:3])}` failed, as it says above. Mend that and run this again.")


def _run_process(argv: Sequence[str], timeout_s: int, **options: Any) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(argv, text=True, errors="replace", timeout=timeout_s, check=False, **options)
    except subprocess.TimeoutExpired:
        raise SkyhopError(f"`{' '.join(argv[:3])}` did not finish within {timeout_s} s.") from None
    except OSError as error:
        raise SkyhopError(f"{argv[0]} cannot be run: {error.strerror}.") from None

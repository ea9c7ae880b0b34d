"""SkyPilot on the lab, measured as skyhop is."""

import json
import os
import subprocess
from pathlib import Path

from bench import MARK, first_line, median, memory_mib, seconds
from bench._kube import processes, processes_of
from bench.measuring import ROOT

LAB = ROOT / "lab/peer-lab"
TASK = ("--infra", "k8s", "--cpus", "0.5", "--memory", "3", "--image-id", "docker:lab/peer:1")
NAME = "bench-peer"


def measure(rounds):
    """Seconds and MiB, by the name of the figure. Its server is stopped afterwards."""
    subprocess.run([LAB, "install"], check=True)
    try:
        _sky("api", "start")
        _sky("check", "kubernetes")
        launches = []
        for _ in range(rounds):
            _sky("down", "-y", NAME)
            launches.append(first_line([LAB, "sky", "launch", "-y", "-c", NAME, *TASK, f"echo {MARK}"]))
        listed = subprocess.check_output(["kubectl", "get", "pods", "-l", "parent=skypilot", "-o", "json"])
        [pod] = (each for each in json.loads(listed)["items"] if each["metadata"]["name"].startswith(NAME))
        return {
            "launch": median(launches.pop, rounds),
            "exec": median(lambda: first_line([LAB, "sky", "exec", NAME, f"echo {MARK}"]), rounds),
            "status": median(lambda: seconds(lambda: _sky("status")), rounds),
            "server": memory_mib(_server_processes()),
            "node": memory_mib(processes_of(pod)),
        }
    finally:
        _sky("down", "-y", NAME, check=False)
        _sky("api", "stop", check=False)


def _sky(*args, check=True):
    done = subprocess.run([LAB, "sky", *args], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if check and done.returncode:
        raise RuntimeError(f"sky {' '.join(args)} failed:\n{done.stdout}{done.stderr}")


def _server_processes():
    python = Path(os.environ.get("KUBE_LAB", "/var/tmp/kube-lab"), "peer/client/bin/python")
    found = list(set(processes("cmdline", str(python))) & set(processes("cmdline", "sky.server.server")))
    for pid in found:  # which grows, down the tree
        found += [child for child in processes("status", f"\nPPid:\t{pid}\n") if child not in found]
    return found

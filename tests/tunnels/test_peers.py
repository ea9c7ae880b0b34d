"""SSH between the nodes of a cluster."""

import asyncio
import subprocess
from types import SimpleNamespace

import pytest

from skyhop.control.clusters.nodes import peer_ssh
from skyhop.node.session import ScriptResult
from tests.tunnels.clusters import Cluster, running

pytestmark = pytest.mark.lab

EVERY_PAIR = "for ip in $SKYPILOT_NODE_IPS; do ssh $ip 'echo \"reached $(hostname) $HOME\"' || exit; done"
MPI = (
    '[ "$SKYPILOT_NODE_RANK" != 0 ] || '
    'mpirun --allow-run-as-root -H "$(echo $SKYPILOT_NODE_IPS | tr " " ,)" '
    "sh -c 'echo \"rank $OMPI_COMM_WORLD_RANK $(hostname)\"'"
)


def on_both(cluster, run):
    return cluster.sky.run("exec", cluster.name, cluster.sky.task(num_nodes=2, run=run))


def check_ssh_and_mpi(cluster):
    result = on_both(cluster, f"{EVERY_PAIR}\n{MPI}")
    reached = [line.split()[-2] for line in result.out.splitlines() if "reached" in line]
    assert (len(reached), len(set(reached))) == (4, 2), result.out
    assert any("rank 1" in line and line.endswith("worker1") for line in result.out.splitlines())
    assert "Warning" not in result.out + result.err


def test_nodes_reach_each_other_and_are_introduced_once(sshd):
    check_ssh_and_mpi(sshd)
    state = 'cat "$SKYHOP_NODE_ROOT/ssh/pid" ~/.ssh/config'
    before = sshd.sh(state)
    sshd.sky.run("autostop", "-y", sshd.name, "-i", 90, "--down")
    on_both(sshd, EVERY_PAIR)
    assert sshd.sh(state) == before


def test_a_user_without_root_or_a_home(lab_user):
    passwd = "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/nowhere:/bin/sh\n"
    lab_user.namespace.kubectl("create", "configmap", "users", f"--from-literal=passwd={passwd}")
    mount = {"name": "users", "mountPath": "/etc/passwd", "subPath": "passwd"}
    spec = {
        "securityContext": {"runAsUser": 1000},
        "volumes": [{"name": "users", "configMap": {"name": "users"}}],
        "containers": [{"volumeMounts": [mount]}],
    }
    check_ssh_and_mpi(Cluster.on_lab(lab_user, "plain", "lab/sshd:1", {"spec": spec}))


def test_without_sshd_only_a_task_that_needs_it_is_warned(busybox):
    assert "sshd or ssh is not installed" in on_both(busybox, "echo mpirun").err
    assert "Warning" not in on_both(busybox, "true").err


def test_on_a_shared_machine_sshd_stays_inside_the_node_and_goes_with_it(sshd):
    """A pod plays the machine, so that this one needs no sshd."""
    node = "root='/tmp/a 100%' home=/tmp/node-home\n"

    async def run(text):
        with running(sshd.start("sh", stdin=subprocess.PIPE, stderr=subprocess.STDOUT)) as process:
            output, _ = process.communicate(node.encode() + text, timeout=120)
        return ScriptResult(process.returncode, output)

    plan = SimpleNamespace(num_nodes=1, node_name=str, choice=SimpleNamespace(resources=None))
    cluster = SimpleNamespace(plan=plan, secret="s", node_ips={0: "127.0.0.1"})
    real_home = sshd.sh("ls -lAR ~; cat ~/.ssh/config ~/.bashrc")
    sshd.sh(node + 'mkdir "$root" "$home"; : >"$root/ready"')
    provider = SimpleNamespace(home=lambda plan, rank: "/tmp/node-home")
    assert asyncio.run(peer_ssh.set_up(SimpleNamespace(run=run), cluster, provider, 0)) == ""
    reach = ". $home/.bashrc; scp -q /etc/passwd 127.0.0.1:copy && ssh 127.0.0.1 'ls $PWD/copy'"
    assert sshd.sh(node + reach) == "/tmp/node-home/copy\n"
    assert sshd.sh("ls -lAR ~; cat ~/.ssh/config ~/.bashrc") == real_home
    sshd.wait_until_gone(sshd.sh(node + 'cat "$root/ssh/pid"; rm "$root/ready"').strip())

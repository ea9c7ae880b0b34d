"""What must survive, on real Kubernetes."""

import random
import time
from urllib.parse import urlsplit

import pytest

from tests.e2e.pods import have_ended, inside, objects, pod_config, pods
from tests.e2e.relay import Relay
from tests.e2e.scripts import FOREVER, ODD, ON_LAB, SMALL, read_until, said, wait_for
from tests.waiting import until

pytestmark = pytest.mark.lab


def test_a_locked_down_busybox_syncs_a_workdir_and_runs_a_job(lab, namespace):
    """No route leaves the lab, so the pod has no network to fetch anything from."""
    (lab.cwd / "small").mkdir()
    (lab.cwd / "small/note").write_text("synced\n")
    locked = {
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    task = lab.task(
        resources={**SMALL, "image_id": "docker:lab/busybox:1"},
        workdir="small",
        config=pod_config(
            automountServiceAccountToken=False,
            dnsPolicy="None",
            dnsConfig={"nameservers": ["127.0.0.1"]},
            securityContext={"runAsUser": 1234, "runAsNonRoot": True},
            containers=[{"securityContext": locked}],
        ),
        setup="mktemp >/dev/null",
        run="cat note; id -u; grep -c ' / [a-z]* ro,' /proc/mounts\n"
        "[ ! -e /var/run/secrets ] && ! command -v bash",
    )
    assert said(lab.run("launch", "-y", "-c", "locked", task)) == ["synced", "1234", "1"]
    lab.run("exec", "locked", "-d", f"setsid {FOREVER} & {FOREVER}")
    lab.wait_for_job("locked", 2, "RUNNING")
    lab.run("cancel", "locked", 2)
    assert FOREVER not in inside(namespace, pods(namespace, "locked")["head"], "ps")


def test_jobs_and_autostop_go_on_without_the_server(lab, namespace):
    gpu = ("--gpus", "L4:1", "-d")
    lab.run("launch", "-y", "-c", "alone", *ON_LAB, *gpu, f"echo before; {wait_for('/tmp/go')}; echo after")
    lab.run("exec", "alone", *gpu, "echo queued; exit 3")
    lab.run("autostop", "alone", "-i", 0, "--down")
    assert lab.job_statuses("alone")[2] == "PENDING"
    lab.kill_server()
    inside(namespace, pods(namespace, "alone")["head"], "touch /tmp/go", check=False)
    until(lambda: have_ended(namespace, "alone"), interval=0.3)
    assert said(lab.run("logs", "alone", 1)) == ["before", "after"]
    assert said(lab.run("logs", "alone", 2, code=100)) == ["queued"]
    assert lab.job_statuses("alone") == {1: "SUCCEEDED", 2: "FAILED"}
    until(lambda: not objects(namespace, "alone"))
    assert "alone" not in lab.statuses()


@pytest.fixture(scope="module")
def launch_s(_lab):
    """How long a launch takes here and now, so that the kills are spread over one."""
    _lab.run("api", "start")
    began = time.monotonic()
    _lab.run("launch", "-y", "-c", "timed", *ON_LAB, "--num-nodes", 2, "true")
    lasted = time.monotonic() - began
    _lab.run("down", "-y", "timed")
    return lasted


@pytest.mark.parametrize(
    "case", [*range(3), *(pytest.param(case, marks=pytest.mark.slow) for case in range(3, 39))]
)
def test_the_server_is_killed_during_a_launch(lab, namespace, launch_s, case):
    name, moment = f"kill{case}", (case % 3 + random.Random(case).random()) / 3
    (lab.cwd / name).mkdir()
    (lab.cwd / name / "input").write_text(name)
    task = lab.task(
        resources=SMALL,
        num_nodes=2,
        workdir=name,
        setup="echo setup >>/ran",
        run="cat input >>/ran; echo out",
    )
    lab.run("api", "start")
    with lab.start("launch", "-y", "-c", name, task) as client:
        time.sleep(moment * launch_s)  # not a wait: any moment must do
        lab.kill_server()
        if case % 2:
            client.kill()
        else:
            assert client.communicate()[0].count(b") out\n") == 2
    if name in lab.statuses():
        assert said(lab.run("logs", name)) == ["out", "out"]
        assert lab.job_statuses(name) == {1: "SUCCEEDED"}
        ran = [inside(namespace, pod, "cat /ran") for pod in pods(namespace, name).values()]
        assert ran == [f"setup\n{name}"] * 2
    lab.run("down", "-y", name)
    assert not objects(namespace, name)


def test_twenty_launches_of_one_name_give_one_cluster_and_twenty_jobs(sky_k8s, kube):
    """They are the first commands too."""
    launches = [sky_k8s.start("launch", "-y", "-c", "many", *ON_LAB, f"echo job {n}") for n in range(20)]
    for n, launch in enumerate(launches):
        out, err = launch.communicate()
        assert launch.returncode == 0 and b") job %d\n" % n in out, err
    assert sky_k8s.statuses() == {"many": "UP"}
    assert sky_k8s.job_statuses("many") == dict.fromkeys(range(1, 21), "SUCCEEDED")
    assert len(kube.names("pods")) == 1
    assert sky_k8s.run("api", "logs").out.count(" serves ") == 1


@pytest.mark.parametrize("how", [(), ("--force", "--grace-period=0")], ids=["gracefully", "forced"])
def test_a_deleted_pod_shows_as_gone_and_its_job_as_failed(lab, namespace, how):
    """The job ignores TERM and outlasts both checks, so neither can have waited for the pod's end."""
    name = f"deleted{len(how)}"
    with lab.start("launch", "-y", "-c", name, *ON_LAB, f"trap '' TERM; echo began; {FOREVER}") as job:
        read_until(job.stdout, b"began")
        pod = pods(namespace, name)["head"]["metadata"]["name"]
        namespace.kubectl("delete", "pod", pod, "--wait=false", *how)
        until(lambda: name not in lab.statuses())
        assert lab.job_statuses(name) == {1: "FAILED"}
        assert f"{name} is gone" in lab.run("status").err
        if not how:
            assert pods(namespace, name)["head"]["status"]["phase"] in ("Pending", "Running")
            namespace.kubectl("delete", "pod", pod, "--force", "--grace-period=0")
        assert job.wait() == 100


@pytest.fixture
def relay(sky_k8s, kube):
    server = urlsplit(kube.config()["clusters"][0]["cluster"]["server"])
    relay = Relay(server.hostname, server.port)
    through = {"server": f"https://127.0.0.1:{relay.port}", "tls-server-name": server.hostname}
    sky_k8s.env["KUBECONFIG"] = str(kube.write_kubeconfig("relayed", cluster=through))
    yield relay
    relay.close()


@pytest.mark.parametrize(
    "fault", [Relay.close, Relay.black_hole, pytest.param(Relay.stall, marks=pytest.mark.slow)]
)
def test_an_unreachable_api_server_shows_as_unknown_and_loses_nothing(sky_k8s, kube, relay, fault):
    sky = sky_k8s
    with sky.start("launch", "-y", "-c", "far", *ON_LAB, f"echo 1; {wait_for('/tmp/go')}; echo 2") as job:
        read_until(job.stdout, b") 1\n")
        fault(relay)
        until(lambda: sky.statuses() == {"far": "UNKNOWN"}, timeout=120, interval=0.5)
        inside(kube, pods(kube, "far")["head"], "touch /tmp/go")
        sky.kill_server()
        assert sky.statuses() == {"far": "UNKNOWN"}
        assert sky.job_statuses("far") == {1: "RUNNING"}
        relay.open()
        assert job.stdout.read().splitlines()[0].endswith(b") 2")
    assert job.returncode == 0
    assert sky.statuses() == {"far": "UP"}


def test_removal_while_unreachable_is_finished_later_or_purged(sky_k8s, kube, relay):
    sky = sky_k8s
    for name in ("later", "purged"):
        sky.run("launch", "-y", "-c", name, *ON_LAB, "true")
    relay.close()
    sky.run("down", "-y", "--async", "later")
    sky.run("down", "-y", "--purge", "purged")
    assert list(sky.statuses()) == ["later"]
    assert len(kube.names("pods")) == 2
    relay.open()
    until(lambda: sky.statuses() == {})
    assert not objects(kube, "later")


@pytest.mark.slow
def test_down_while_unreachable_says_what_to_do(sky_k8s, relay):
    sky_k8s.run("launch", "-y", "-c", "far", *ON_LAB, "true")
    relay.close()
    assert "skyhop down --purge far" in sky_k8s.run("down", "-y", "far", code=1).err


@pytest.mark.parametrize("image", ["lab/debian:1", "lab/busybox:1"])
def test_odd_values_paths_and_names_arrive_unchanged(lab, namespace, image):
    name = f"odd-{image[4]}"
    folder = lab.cwd / f"{name} {ODD}".replace("$HOME", "")
    folder.mkdir()
    (folder / ODD).write_text("found\n")
    task = lab.task(
        resources={**SMALL, "image_id": image},
        workdir=folder.name,
        file_mounts={f"/data/{ODD}": folder.name},
        envs={"A": ODD},
        secrets={"B": ODD},
        run='printf "%s|" "$A" "$B" "$SKYPILOT_USER" >/got; cat "$A" "/data/$A/$B"',
    )
    user = 'o\'b "$(id)" é'
    assert said(lab.run("launch", "-y", "-c", name, task, env={"USER": user})) == ["found", "found"]
    assert inside(namespace, pods(namespace, name)["head"], "cat /got") == f"{ODD}|{ODD}|{user}|"
    lab.run("down", "-y", "--async", name)


def test_a_bad_task_file_creates_nothing(lab, namespace):
    (lab.cwd / "bad.yaml").write_text("resources:\n  infra: k8s\nnum_node: 2\nrun: echo\n")
    error = lab.run("launch", "-y", "-c", "bad", "bad.yaml", code=1).err
    assert "bad.yaml:3" in error and "num_nodes" in error
    assert not objects(namespace, "bad") and "bad" not in lab.statuses()

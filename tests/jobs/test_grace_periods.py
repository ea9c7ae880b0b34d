"""A job gets the longest grace that applies, and all that its back end grants."""

import secrets

import pytest

from tests.e2e.scripts import FOREVER, wait_for
from tests.jobs.managed import Jobs
from tests.jobs.test_on_kubernetes import running
from tests.slurm_lab import SHARED_HOME, sky_slurm, slurm  # noqa: F401
from tests.waiting import until


def saver(work):
    """Its shell ends at TERM, while its program goes on to save."""
    return f"""sh -c 'save() {{ trap "" TERM; echo saving; {work}; echo saved; exit; }}
    trap save TERM; echo up; {FOREVER}'
    echo never"""


def granted(sky):
    texts = [path.read_text() for path in sky.cwd.parent.glob("**/jobs/0*/grace")]
    return [int(text.split()[-1]) for text in texts if text]


def test_a_later_jobs_cancel_lengthens_the_grace_and_never_shortens_it(sky, tmp_path):
    jobs = Jobs(sky, infra="local")
    job = jobs.submit(jobs.task(saver(wait_for(tmp_path / "go")), num_nodes=2))
    jobs.wait_for_line(job, "up", times=2)
    for asked_s, granted_s in ((600, 600), (0, 600), (900, 900)):
        sky.run("jobs", "cancel", "-y", "--async", "--graceful-timeout", asked_s, job)
        until(lambda expected=[granted_s] * 2: granted(sky) == expected)
    (tmp_path / "go").touch()
    jobs.wait(job, "CANCELLED")
    assert jobs.lines(job).count("saved") == 2


@pytest.mark.slow
def test_down_waits_out_a_stops_longer_grace(sky):
    sky.run("launch", "-y", "-d", "-c", "dev", "--infra", "local", sky.task(run=saver("sleep 30")))
    until(lambda: "up" in sky.run("logs", "dev", 1, "--no-follow", code=None).out.split())
    with sky.start("stop", "-y", "--graceful-timeout", 120, "dev"):
        until(lambda: granted(sky))
        sky.run("down", "-y", "--graceful-timeout", 0, "dev")
    assert "saved" in sky.run("logs", "dev", 1, code=None).out


@pytest.mark.lab
@pytest.mark.slow
@pytest.mark.parametrize(
    ("work_s", "pod_spec", "flags"),
    [(17, {}, []), (60, {"terminationGracePeriodSeconds": 90}, []), (45, {}, ["--grace-period=70"])],
)
def test_a_deleted_pods_job_and_its_peer_get_the_pods_grace(sky_k8s, kube, work_s, pod_spec, flags):
    jobs, config = Jobs(sky_k8s, infra="k8s", cpus=0.02), {"kubernetes": {"pod_config": {"spec": pod_spec}}}
    sizes = {
        jobs.submit(jobs.task(saver(f"sleep {work_s}"), num_nodes=nodes, config=config)): nodes
        for nodes in (1, 1, 1, 2)
    }
    for job, nodes in sizes.items():
        jobs.wait_for_line(job, "up", times=nodes)
    kube.kubectl("delete", "pod", "--wait=false", *flags, *(pod for pod in running(kube) if "-head" in pod))
    for job, nodes in sizes.items():
        jobs.wait_for_line(job, "up", times=2 * nodes)
        assert jobs.lines(job, "--no-follow").count("saved") == nodes
    sky_k8s.run("jobs", "cancel", "-y", "--all", "--graceful-timeout", 0)


@pytest.mark.lab
@pytest.mark.slow
def test_a_preempted_slurm_job_gets_its_partitions_grace_time(sky_slurm, slurm):  # noqa: F811
    sky, name = sky_slurm, f"t{secrets.token_hex(4)}"
    proof = SHARED_HOME / name
    slurm.run("scontrol", "update", "PartitionName=short", "GraceTime=60")
    urgent = None
    try:
        task = sky.task(run=saver(f"sleep 45; touch {proof}"))
        sky.run("launch", "-y", "-d", "-c", name, "--infra", "slurm/lab/short", "--gpus", "L4:1", task)
        until(lambda: "up" in sky.run("logs", name, 1, "--no-follow", code=None).out.split())
        urgent = slurm.occupy("-p", "urgent", "-w", "node2", "--gres=gpu:4")
        until(lambda: not slurm.jobs(name), timeout=240, interval=1)
    finally:
        slurm.run("scontrol", "update", "PartitionName=short", "GraceTime=0")
        if urgent:
            slurm.run("scancel", urgent)
    proof.unlink()
    until(lambda: not sky.json("status", "--refresh"))
    assert "saved" in sky.run("logs", name, 1, code=None).out

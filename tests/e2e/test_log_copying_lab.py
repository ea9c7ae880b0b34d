"""Output on real Kubernetes, which keeps only the last 10 MiB of what a pod prints as it ends."""

import pytest

from tests.e2e.pods import have_ended, inside, pods
from tests.e2e.scripts import FOREVER, ON_LAB, SMALL, read_until, said, wait_for
from tests.e2e.test_log_copying import GAP, LOG, numbers
from tests.waiting import until

pytestmark = pytest.mark.lab


def test_down_first_copies_a_backlog(lab, namespace):
    lab.run("launch", "-y", "-d", "-c", "late", *ON_LAB, FOREVER)
    for _ in range(3):
        lab.run("exec", "late", "-d", f"{wait_for('/tmp/go')}; seq -f %099g 300000; echo >>/tmp/done")
    lab.kill_server()
    pod = pods(namespace, "late")["head"]
    until(lambda: inside(namespace, pod, "touch /tmp/go /tmp/done; wc -l </tmp/done").strip() == "3")
    lab.run("down", "-y", "late")
    assert lab.job_statuses("late")[1] == "CANCELLED"
    for job_id in (2, 3, 4):
        lines = said(lab.run("logs", "late", job_id, "--tail", 0, code=None))
        assert list(map(int, lines)) == list(range(1, 300001))


def test_every_log_keeps_its_end_when_a_pod_ends_with_a_backlog(lab, namespace):
    lab.run("launch", "-y", "-d", "-c", "gone", *ON_LAB, wait_for("/tmp/go"))
    for job_id in (2, 3, 4):
        lab.run("exec", "gone", "-d", f"{wait_for('/tmp/go')}; seq -f %099g 100000; echo Traceback {job_id}")
    lab.run("autostop", "-y", "gone", "-i", 0, "--down")
    lab.kill_server()
    inside(namespace, pods(namespace, "gone")["head"], "touch /tmp/go")
    until(lambda: have_ended(namespace, "gone"), timeout=200)
    for job_id in (2, 3, 4):
        # On a busy machine the copy is still under way, and `logs` follows it.
        assert said(lab.run("logs", "gone", job_id, "--tail", 1))[-1] == f"Traceback {job_id}"


def test_a_log_that_is_truncated_and_then_deleted_under_busybox(lab, namespace):
    steps = ["seq 100", f": >{LOG}; echo second", f"rm {LOG}; echo third", "echo last"]
    run = "".join(
        f"{wait_for(f'/tmp/{number}') if number else ':'}; {step}\n" for number, step in enumerate(steps)
    )
    task = lab.task(resources={**SMALL, "image_id": "docker:lab/busybox:1"}, run=run)
    with lab.start("launch", "-y", "-c", "box", task) as job:
        for number, seen in enumerate([b") 100\n", b") second\n", b") third\n"], 1):
            read_until(job.stdout, seen)
            inside(namespace, pods(namespace, "box")["head"], f"touch /tmp/{number}")
        assert job.wait() == 0
    assert said(lab.run("logs", "box")) == [*numbers(1, 100), GAP, "second", GAP, "third", "last"]

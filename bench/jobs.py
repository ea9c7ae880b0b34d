"""Managed jobs on the lab's Kubernetes."""

import json
import time
from itertools import count

from bench import MARK, Row, first_line, median, plus, seconds, times
from bench._kube import bare_pod, on_kubernetes
from bench.measuring import across_a_tick
from tests.waiting import until

CPUS, MANY = 0.01, 200
numbers = count()


def rows(options):
    with on_kubernetes() as (sky, kube):
        sky.task(run=f"echo {MARK}", resources={"infra": "k8s", "cpus": CPUS})
        yield submission(sky, options.rounds)
        yield recovery(sky, kube, options.rounds)
        yield many(sky, kube)


def submission(sky, rounds):
    def launch():
        taken = sky.first_line("launch", "-y", "-c", "floor", "task.yaml")
        sky.run("down", "-y", "floor")
        return taken

    def submit():
        return sky.first_line("jobs", "launch", "-y", "task.yaml")

    ours, floor = across_a_tick(2 * rounds, submit, launch)
    return Row("managed job: submission to first line", ours, floor, "skyhop launch", plus(0.3))


def recovery(sky, kube, rounds):
    def recover():
        arguments = ("jobs", "launch", "-y", "--infra", "k8s", "--cpus", CPUS, f"echo {MARK}; sleep 600")
        with sky.start(*arguments) as follower:
            marks = (line for line in follower.stdout if MARK.encode() in line)
            next(marks)
            [pod] = kube.names("pods")
            taken = seconds(lambda: (kube.kubectl("delete", pod, "--wait=false"), next(marks)))
            sky.run("jobs", "cancel", "-y", "--all")
        return taken

    def bare():
        name, kubectl = f"bare-{next(numbers)}", f"kubectl --kubeconfig={kube.kubeconfig}"
        started = time.perf_counter()
        kube.apply(bare_pod(name, f"echo {MARK}; sleep 600", CPUS), verb="create")
        first_line(["sh", "-c", f"{kubectl} wait --for=condition=Ready pod/{name} && {kubectl} logs {name}"])
        taken = time.perf_counter() - started
        kube.kubectl("delete", "pod", name)
        return taken

    ours = median(recover, rounds)
    return Row(
        "pod deleted to the new attempt's first line", ours, median(bare, rounds), "bare pod start", plus(2)
    )


def many(sky, kube):
    def ours():
        sky.run("jobs", "launch", "-y", "task.yaml", "--num-jobs", MANY)
        until(lambda: not sky.json("jobs", "queue", "--skip-finished", "-l", 1), timeout=1200, interval=2)

    def job(number):
        template = {"spec": bare_pod("", f"echo {MARK}", CPUS)["spec"]}
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": f"bare-{number}"},
            "spec": {"template": template},
        }

    def bare():
        listed = {"apiVersion": "v1", "kind": "List", "items": list(map(job, range(MANY)))}
        kube.kubectl("create", "-f", "-", stdin=json.dumps(listed))
        unfinished = ("get", "jobs", "--field-selector=status.successful=0", "-o", "name")
        until(lambda: not kube.kubectl(*unfinished), timeout=1200, interval=2)
        # skyhop's jobs have ended only once their objects are gone.
        kube.kubectl(
            "delete", "--raw", f"/apis/batch/v1/namespaces/{kube.name}/jobs?propagationPolicy=Background"
        )
        until(lambda: not kube.names("pods"), timeout=600, interval=1)

    taken = seconds(ours)
    assert len(sky.json("jobs", "queue", "--status", "SUCCEEDED", "--all")) >= MANY
    return Row(f"{MANY} one-line jobs, run and removed", taken, seconds(bare), "bare Jobs", times(1.25))

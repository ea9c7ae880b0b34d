"""What a second sync does to a cluster's files, and what the user is told."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.scripts import FOREVER, LOCAL, ON_LOCAL, said
from tests.trees import fill
from tests.waiting import until


@pytest.fixture(scope="module")
def sky(shared):
    fill(shared.cwd, {"nvidia-smi": "#!/bin/sh\necho 0, NVIDIA L4\n"}).joinpath("nvidia-smi").chmod(0o755)
    shared.env["PATH"] = f"{shared.cwd}:{shared.env['PATH']}"
    return shared


def test_a_jobs_folder_outlives_the_link_that_it_replaced(sky, tmp_path):
    fill(tmp_path, {"runs": Path("nowhere")})
    script = "rm runs; mkdir runs; echo weights >runs/model.pt"
    first = sky.run(
        "launch", "-y", "-c", "kept", sky.task(resources=LOCAL, workdir=str(tmp_path), run=script)
    )
    assert "Warning" not in first.err
    again = sky.task(resources=LOCAL, workdir=str(tmp_path), run="cat runs/model.pt")
    for command in (("exec", "kept"), ("launch", "-y", "-c", "kept")):
        result = sky.run(*command, again)
        assert said(result) == ["weights"]
        assert "~/sky_workdir/runs: yours is a link, and the node has a folder" in result.err


def test_overlapping_destinations_are_the_same_after_launch_and_exec(sky, tmp_path):
    app = {"cfg": "dev", "etc/a": "app", "etc/b": "app", "etc/deep/c": "app", "kind/x": "app", "via/d": "app"}
    fill(tmp_path / "app", app | {"alias": Path("via")})
    fill(tmp_path, {"prod": "prd", "etc/a": "etc", "etc/deep/c": "etc", "home/sky_workdir/etc/b": "home"})
    mounts = {
        "etc/deep/c": "prod",
        "~/sky_workdir/cfg": "prod",
        "~/./sky_workdir//etc": "etc",
        "kind": "prod",
        "alias/d": "prod",
        "~": "home",
    }
    task = sky.task(
        resources=LOCAL,
        workdir=str(tmp_path / "app"),
        file_mounts={path: str(tmp_path / source) for path, source in mounts.items()},
        run="echo $(for f in cfg etc/a etc/b etc/deep/c kind via/d; do cat $f; echo; done)",
    )
    launch = ("launch", "-y", "-c", "overlap")
    for number, command in enumerate((launch, ("exec", "overlap"), launch, ("exec", "overlap"))):
        fill(tmp_path / "app", {"cfg": f"dev{number}", "etc/a": f"app{number}"})
        result = sky.run(*command, task)
        assert (said(result), "Warning" in result.err) == (["prd etc app prd prd prd"], False)
    without = sky.task(resources=LOCAL, workdir=str(tmp_path / "app"), run="cat cfg")
    assert said(sky.run(*launch, without)) == ["dev3"]


def test_work_done_over_ssh_before_the_first_job_is_spared(sky, tmp_path):
    sky.run("launch", "-y", "-c", "dev", sky.task(resources=LOCAL, file_mounts={"~/x": str(tmp_path)}))
    sky.run("ssh", "dev", "--", "mkdir -p sky_workdir; echo by-hand >sky_workdir/notes")
    result = sky.run("exec", "dev", "--workdir", fill(tmp_path, {"notes": "new-"}), "cat notes*")
    assert said(result) == ["new-by-hand"]


def test_a_sync_names_the_jobs_whose_files_it_replaces(sky, tmp_path):
    for name in ("one", "two"):
        fill(tmp_path / name, {"code": name})
    setup = sky.task(resources=LOCAL, workdir=str(tmp_path / "one"), run=FOREVER)
    sky.run("launch", "-y", "-d", "-c", "shared", setup)
    sky.wait_for_job("shared", 1, "RUNNING")
    assert "Warning" not in sky.run("exec", "shared", "--workdir", tmp_path / "one", "true").err
    sky.wait_for_job("shared", 2, "SUCCEEDED")
    program = "import skyhop as s, sys; s.get(s.exec(s.Task(workdir=sys.argv[1], run='true'), 'shared'))"
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "two"], env=sky.env, capture_output=True, text=True
    )
    assert "such as ~/sky_workdir/code, that earlier jobs share: job 1 (running). " in done.stderr
    assert "Job 3 replaced files that this job shares" in sky.run("logs", "shared", 1, "--no-follow").out


def test_a_queued_job_is_named_and_its_log_says_why_its_code_changed(sky, tmp_path, flags):
    for name in ("one", "two"):
        fill(tmp_path / name, {"code": name})
    sky.run("launch", "-y", "-d", "-c", "queue", *ON_LOCAL, "--gpus", "L4:1", flags.gate())
    submit = ("exec", "queue", "-d", "--gpus", "L4:1", "--workdir")
    sky.run(*submit, tmp_path / "one", "cat code")
    assert "job 2 (queued)" in sky.run(*submit, tmp_path / "two", "cat code").err
    flags.open()
    log = sky.run("logs", "queue", 2)
    assert "Job 3 replaced files" in log.out and said(log) == ["two"]


def test_a_pools_jobs_are_warned_in_their_logs(sky, tmp_path):
    for name in ("one", "two"):
        fill(tmp_path / name, {"code": name})
    pool = sky.task(pool={"workers": 1}, resources=LOCAL | {"cpus": 2}, workdir=str(tmp_path / "one"))
    sky.run("jobs", "pool", "apply", "-y", "-p", "p", pool)
    submit = ("jobs", "launch", "-y", "--pool", "p", "--cpus", "0.5")
    sky.run(*submit, "-d", f"touch {tmp_path}/started; {FOREVER}")
    until((tmp_path / "started").exists)
    assert "earlier jobs share: job 1 (" in sky.run(*submit, "--workdir", tmp_path / "two", "true").out
    assert "Job 2 replaced files that this job shares" in sky.run("jobs", "logs", 1, "--no-follow").out
    sky.run("jobs", "cancel", "-y", 1)
    sky.run("jobs", "pool", "down", "-y", "p")


def test_each_job_of_a_pool_gets_its_own_code(sky, tmp_path):
    for name in ("one", "two"):
        fill(tmp_path / name, {"code.py": f"name = '{name}'", "config": "template"})
        os.utime(tmp_path / name / "code.py", (0, 1_000_000))
    sky.run("jobs", "pool", "apply", "-y", "-p", "own", sky.task(pool={"workers": 1}, resources=LOCAL))
    python = f"{sys.executable} -E -c 'import code; print(code.name)'"
    for name in ("one", "two"):
        script = f"echo saw $({python}) $(cat config); echo filled >config"
        result = sky.run("jobs", "launch", "-y", "--pool", "own", "--workdir", tmp_path / name, script)
        assert f"saw {name} template" in result.out
    assert "config is now ~/sky_workdir/config.skyhop-" in result.out
    sky.run("jobs", "pool", "down", "-y", "own")


@pytest.mark.lab
@pytest.mark.parametrize("image", ["lab/busybox:1", "lab/debian:1"])
def test_on_a_pod_by_another_spelling(lab, tmp_path, image):
    fill(tmp_path, {"app/cfg": "dev", "app/log": "old", "prod": "prd"})
    resources = {"infra": "kubernetes", "image_id": f"docker:{image}"}
    [home] = said(lab.run("launch", "-y", "-c", "ask", lab.task(resources=resources, run="echo $HOME")))
    mounts = dict.fromkeys((f"{home}/sky_workdir/cfg", "/etc/group"), str(tmp_path / "prod"))
    fields = {"resources": resources, "workdir": str(tmp_path / "app"), "file_mounts": mounts}
    first = lab.run("launch", "-y", "-c", "pod", lab.task(**fields, run="echo $(cat cfg); echo job >log"))
    assert (said(first), "Warning" in first.err) == (["prd"], False)
    lab.run("exec", "pod", "-d", FOREVER)
    fill(tmp_path, {"app/cfg": "edited", "app/log": "new"})
    again = lab.run("exec", "pod", lab.task(**fields, run="echo $(cat cfg log log.skyhop-*)"))
    assert said(again) == ["prdnewjob"]
    assert "log is now ~/sky_workdir/log.skyhop-" in again.err and "share: job 2 (" in again.err

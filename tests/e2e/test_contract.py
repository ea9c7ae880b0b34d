"""What a task can count on when it runs."""

import json
import re
import stat

import pytest

from tests.e2e.scripts import LOCAL, ODD, ON_LOCAL, said


@pytest.fixture(scope="module")
def sky(shared):
    shared.run("launch", "-y", "-c", "dev", *ON_LOCAL, "true")
    return shared


@pytest.fixture
def bashrc(sky):
    yield sky.user_home / ".bashrc"
    (sky.user_home / ".bashrc").unlink()


def test_variables_and_prefixes(sky):
    show = "env -0 >~/{}.$RANK; echo {}; echo ~"
    task = sky.task(
        name="train",
        num_nodes=2,
        resources=LOCAL,
        setup="RANK=$SKYPILOT_SETUP_NODE_RANK; export FROM_SETUP=1; " + show.format("setup", "prepared"),
        run="RANK=$SKYPILOT_NODE_RANK; " + show.format("run", "ran"),
    )
    result = sky.run("launch", "-y", "-c", "vars", task)
    assert len(re.findall(r"^\(setup pid=\d+.*\) prepared$", result.out, re.M)) == 2
    head = re.search(r"^\(head, rank=0, pid=\d+\) (/.*)$", result.out, re.M)[1]
    worker = re.search(r"^\(worker1, rank=1, pid=\d+, ip=127.0.0.1\) (/.*)$", result.out, re.M)[1]
    assert head != worker
    for rank, home in enumerate([head, worker]):
        setup, run = (
            dict(
                pair.split("=", 1)
                for pair in (sky.cwd / home / f"{stage}.{rank}").read_text().split("\0")[:-1]
            )
            for stage in ("setup", "run")
        )
        both = {
            "PWD": f"{home}/sky_workdir",
            "PYTHONUNBUFFERED": "1",
            "SKYPILOT_NUM_NODES": "2",
            "SKYPILOT_USER": "tester",
            "SKYPILOT_TASK_ID": run["SKYPILOT_TASK_ID"],
        }
        ips = "127.0.0.1\n127.0.0.1"
        assert (
            both | {"SKYPILOT_SETUP_NODE_IPS": ips, "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": "0"}
        ).items() <= setup.items()
        assert (
            both
            | {"SKYPILOT_NODE_IPS": ips, "SKYPILOT_NUM_GPUS_PER_NODE": "0", "SKYPILOT_INTERNAL_JOB_ID": "1"}
        ).items() <= run.items()
        assert re.fullmatch(r"sky-\d{4}(-\d\d){5}-\d{6}_vars_1", run["SKYPILOT_TASK_ID"])
        assert json.loads(run["SKYPILOT_CLUSTER_INFO"])["cluster_name"] == "vars"
        assert "SKYPILOT_NODE_RANK" not in setup
        assert "FROM_SETUP" not in run


def test_setup_runs_on_every_launch_and_never_on_exec(sky):
    task = sky.task(resources=LOCAL, setup="echo x >>~/setups", run="grep -c x ~/setups")
    launch = ("launch", "-y", "-c", "dev", task)
    commands = [launch, launch, ("exec", "dev", task), (*launch, "--no-setup"), (*launch, "--fast")]
    assert [said(sky.run(*command)) for command in commands] == [["1"], ["2"], ["2"], ["2"], ["2"]]


def test_workdir_and_mounts(sky):
    source = sky.cwd / "project"
    source.mkdir()
    for name, text in {".gitignore": "*.log\n!keep.log\n", "a.log": "", "keep.log": "", ODD: "odd\n"}.items():
        (source / name).write_text(text)
    (source / "tool").write_text("#!/bin/sh\necho tool\n")
    (source / "tool").chmod(0o750)
    (source / "link").symlink_to("tool")
    task = sky.task(
        resources=LOCAL, workdir="project", file_mounts={"~/data/one": "project/tool"}, run="./link; pwd"
    )
    ran, folder = said(sky.run("launch", "-y", "-c", "files", task))
    copy = sky.cwd / folder
    assert ran == "tool"
    assert {path.name for path in copy.iterdir()} == {".gitignore", "keep.log", ODD, "tool", "link"}
    assert stat.S_IMODE((copy / "tool").stat().st_mode) == 0o750
    assert (copy / "link").is_symlink()
    assert (copy.parent / "data/one").read_text() == (source / "tool").read_text()

    (source / ".skyignore").write_text("keep.log\n")
    (source / "keep.log").write_text("changed")
    sky.run("exec", "files", task)
    assert (copy / "a.log").exists()
    assert (copy / "keep.log").read_text() == ""


def test_a_mount_outside_the_home_is_refused_before_launch(sky, tmp_path):
    (sky.cwd / "input").write_text("x")
    task = sky.task(resources=LOCAL, file_mounts={f"{tmp_path}/real": "input"}, run="true")
    for cluster in ("outside", "dev"):
        assert f"~{tmp_path}/real" in sky.run("launch", "-y", "-c", cluster, task, code=1).err
    assert not (tmp_path / "real").exists()
    assert "outside" not in sky.statuses()


def test_a_link_does_not_lead_a_mount_out_of_the_home(sky, tmp_path):
    (sky.cwd / "input").write_text("x")
    sky.run("exec", "dev", f"ln -s {tmp_path} ~/out")
    task = sky.task(resources=LOCAL, file_mounts={"~/out/real": "input"}, run="true")
    sky.run("launch", "-y", "-c", "dev", task, code=1)
    assert not (tmp_path / "real").exists()


def test_values_arrive_unchanged(sky, flags):
    run = f'printf "%s|" "$A" "$B" "$C" "$D" >{flags["got"]}'
    task = sky.task(envs={"A": ODD}, secrets={"B": ODD}, run=run)
    sky.run("exec", "dev", task, "--env", f"C={ODD}", "--secret", "D", env={"D": ODD})
    assert flags["got"].read_text() == f"{ODD}|" * 4


def test_bashrc_is_read_past_its_guard(sky, bashrc):
    bashrc.write_text(
        'case $- in *i*) ;; *) return;; esac\n[ -z "$PS1" ] && return\nexport SEEN=yes\nexec zsh\n'
    )
    assert said(sky.run("exec", "dev", "echo $SEEN")) == ["yes"]


def test_a_bashrc_that_exits_fails_the_job_and_says_so(sky, bashrc):
    bashrc.write_text("exit 0\n")
    assert ".bashrc ended the shell" in sky.run("exec", "dev", "true", code=100).out


@pytest.mark.parametrize("line", [". {}/etc/profile.d/conda.sh", "export PATH={}/bin:$PATH"])
def test_conda_activate(sky, bashrc, tmp_path, line):
    for folder in ("bin", "etc/profile.d"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "bin/conda").write_text("#!/bin/sh\necho \"Run 'conda init' first\"; exit 1\n")
    (tmp_path / "bin/conda").chmod(0o755)
    (tmp_path / "etc/profile.d/conda.sh").write_text('conda() { export CONDA_DEFAULT_ENV="$2"; }\n')
    bashrc.write_text(line.format(tmp_path) + "\n")
    assert said(sky.run("exec", "dev", "conda activate ml && printenv CONDA_DEFAULT_ENV")) == ["ml"]


@pytest.mark.parametrize(
    ("script", "lines", "code"),
    [
        ("false\necho on", ["on"], 0),
        ("set -e\nfalse\necho on", [], 1),
        ("set -euo pipefail\n{ echo $NOT_SET; } 2>/dev/null\necho on", [], 1),
        ("echo out; echo err >/dev/stderr; echo again; exit 7", ["out", "err", "again"], 7),
        ("cat; echo 'hi!!' \"hi!!\"; sleep 0 & wait", ["hi!! hi!!"], 0),
        ("yes | head -1", ["y"], 0),
        ("exec sh -c 'kill -9 $$'", [], 137),
    ],
)
def test_scripts_behave_as_in_bash(sky, script, lines, code):
    assert said(sky.run("exec", "dev", sky.task(run=script), code=100 if code else 0)) == lines
    assert sky.json("queue", "dev")[0]["exit_code"] == code


def test_a_program_can_be_interrupted(sky):
    """Shells make what they start in the background deaf to INT, and children inherit that."""
    script = "sh -c 'trap \"echo heard\" INT QUIT; kill -INT $$; kill -QUIT $$'"
    assert said(sky.run("exec", "dev", script)) == ["heard", "heard"]


def test_a_bad_task_file_gives_file_line_and_suggestion(sky):
    (sky.cwd / "bad.yaml").write_text("run: echo\nresources:\n  infra: local\n  acelerators: L4\n")
    said = sky.run("launch", "-y", "-c", "bad", "bad.yaml", code=1).err
    assert "bad.yaml:4" in said and "accelerators" in said
    assert "bad" not in sky.statuses()

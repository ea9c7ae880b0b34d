"""A value that cannot take effect is refused or warned of, by name."""

import re

import click
import pytest

from skyhop.cli import usage_hints
from skyhop.cli.jobs.launch import launch as jobs_launch
from skyhop.cli.launch import exec_, launch
from skyhop.cli.tunnels import shell
from skyhop.client import console
from skyhop.control.clusters.assignment import overridden_on_nodes
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.limits import MAX_VARIABLE_BYTES
from skyhop.spec.task import parse_task
from skyhop.spec.task_fields import Overrides
from skyhop.spec.types import TaskSpec

LOCAL = ("-y", "--infra", "local")


@pytest.fixture(autouse=True)
def _nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(console, "_warned", set())


@pytest.fixture(scope="module")
def dev(shared):
    shared.run("launch", *LOCAL, "-c", "dev")
    return shared


@pytest.mark.parametrize(
    ("command", "words", "taken"),
    [
        (exec_, "dev echo x --name foo", ["--name"]),
        (exec_, "dev echo x --name=foo -d", ["--name", "-d"]),
        (exec_, "-c dev train --gpus 2", ["--gpus"]),
        (exec_, "--name a dev --env A=1 ls -d", ["-d"]),
        (exec_, "dev ls -d -- -l", ["-d"]),
        (launch, "-y python train.py -c small", ["-c"]),
        (jobs_launch, "python3 -c print(1)", ["-c"]),
        (shell, "dev ls -t", ["-t"]),
        (exec_, "dev --name foo echo x", []),
        (exec_, "dev --name foo -- echo x --name bar", []),
        (exec_, "-- dev echo x --name bar", []),
        (exec_, "dev task.yaml --name foo", []),
        (exec_, "dev --name foo", []),
        (launch, "task.yaml -y -c dev", []),
        (launch, "python+train.py -y -c dev", []),
        (shell, "dev --node 1 -- ls -t", []),
    ],
)
def test_a_flag_that_is_taken_from_a_command_is_named(command, words, taken, capsys):
    command.make_context(command.name, [word.replace("+", " ") for word in words.split()])
    assert re.findall(r"Warning: (\S+) is taken as skyhop's flag", capsys.readouterr().err) == taken


def test_a_flag_of_a_command_that_lacks_skyhops_value_gets_the_advice():
    with pytest.raises(click.UsageError, match="put `--` before"):
        exec_.make_context("exec", ["dev", "cat", "-n"])


@pytest.mark.parametrize(
    ("words", "is_warned"),
    [
        (["sh", "-c", "exit 3"], True),
        (["train", "--tag", ""], True),
        (["sh -c 'exit 3'"], False),
        (["sh", "-c", "'exit 3'"], False),
        (["echo", "two words"], False),
        (["ls", "-l", "&&", "pwd"], False),
    ],
)
def test_lost_quotes_are_warned_of(words, is_warned, capsys):
    usage_hints.warn_of_lost_quotes(words)
    assert ("quotes around the word after" in capsys.readouterr().err) == is_warned


def test_one_job_of_a_sweep_can_be_repeated(shared):
    script = 'echo "rank $SKYPILOT_JOB_RANK of $SKYPILOT_NUM_JOBS, job $SKYPILOT_MANAGED_JOB_ID"'
    given = ["SKYPILOT_JOB_RANK=4", "SKYPILOT_NUM_JOBS=30", "SKYPILOT_MANAGED_JOB_ID=77"]
    alone = shared.run("jobs", "launch", *LOCAL, *(f"--env={each}" for each in given), script)
    assert "rank 4 of 30, job 1" in alone.out
    assert re.findall(r"The task's (\w+) is ignored", alone.err) == ["SKYPILOT_MANAGED_JOB_ID"]

    sweep = shared.run("jobs", "launch", *LOCAL, "--num-jobs", 2, "--secret", given[0], script)
    assert "SKYPILOT_JOB_RANK is ignored" in sweep.err
    assert "rank 1 of 2" in shared.run("jobs", "logs", 3).out


def test_every_variable_of_a_job_is_either_the_tasks_to_set_or_warned_of(dev):
    show = 'for name in $(compgen -v); do echo "is $name=${!name}"; done'

    def values(envs):
        task = dev.task(envs=envs, setup=show, run=show)
        found = re.findall(r"is (\w+)=(.*)", dev.run("launch", "-y", "-c", "dev", task).out)
        return [(name, value) for name, value in found if name.startswith(("SKY", "CUDA", "PYTHON"))]

    envs = dict.fromkeys({name for name, _ in values({}) if not name.startswith("SKYHOP_")}, "mine")
    overridden = {name for name, value in values(envs) if name in envs and value != "mine"}
    warned = {re.search(r"task's (\w+)", each)[1] for each in overridden_on_nodes(TaskSpec(envs=envs))}
    assert "SKYPILOT_NODE_RANK" in overridden and overridden == warned


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("exec dev --env GROUPS=4 true", "GROUPS is ignored: bash sets it"),
        ("exec dev --env PWD=/data true", "PWD is ignored: bash sets it"),
        ("exec dev --use-spot true", "--use-spot is ignored"),
        ("exec dev other-image.yaml", "image_id is ignored"),
        ("exec dev other-image.yaml", "resources.disk_size is ignored"),
        ("launch -y -c dev --use-spot", "`use_spot` changed"),
        ("launch -y -c dev --wait-for jobs", "--wait-for is ignored"),
        ("start -y dev --wait-for jobs", "--wait-for is ignored"),
        ("autostop dev --cancel --down", "--down is ignored"),
        ("logs dev 1 --provision --tail 3", "--tail is ignored"),
        ("jobs queue --all --limit 3", "--limit is ignored"),
        ("jobs pool apply -y -p absent --workers 1 --gpus L4", "--gpus is ignored"),
    ],
)
def test_a_flag_without_effect_is_named(dev, words, warning):
    dev.task("other-image.yaml", resources={"image_id": "docker:other", "disk_size": 99}, run="true")
    assert warning in dev.run(*words.split(), code=None).err


def test_exec_names_what_only_a_launch_would_change(dev):
    fields = {"resources": {"ports": 8099, "autostop": 500}, "config": {"hooks": [{"run": "true"}]}}
    said = dev.run("exec", "dev", dev.task(**fields, volumes={"~/data": "big"}, run="true")).err
    named = re.findall(r"(\S+) is ignored", said)
    assert named == ["~/data", "resources.ports", "resources.autostop", "config.hooks"]

    launched = dev.task(**fields, run="true")
    dev.run("launch", *LOCAL, "-c", "same", launched)
    assert "ignored" not in dev.run("exec", "same", launched).err


def test_the_longest_variable_reaches_a_program_and_a_longer_one_is_refused(dev):
    longest = "x" * (MAX_VARIABLE_BYTES - len("BIG="))
    task = dev.task(envs={"BIG": longest}, run="printenv BIG | wc -c")
    assert str(len(longest) + 1) in dev.run("exec", "dev", task).out
    refusal = dev.run("exec", "dev", dev.task(secrets={"BIG": longest + "x"}, run="true"), code=1).err
    assert "secrets.BIG" in refusal and "file_mounts" in refusal and "xxx" not in refusal


@pytest.mark.parametrize(
    ("envs", "message"),
    [
        ({"WIDE": "é" * 70_000}, "WIDE.*140,005 bytes"),
        ({f"V{n}": "x" * (100_000 + n) for n in range(17)}, "together.*The largest is V16"),
        ({"SKYHOP_JOB": "1"}, "SKYHOP_JOB.*another name"),
    ],
)
def test_variables_that_would_break_the_job_are_refused(envs, message):
    with pytest.raises(InvalidTaskError, match=message):
        parse_task({"run": "true"}, overrides=Overrides(envs=envs))


def test_a_variable_that_a_secret_beats_is_named():
    [warning] = parse_task({"secrets": {"TOKEN": "old"}}, overrides=Overrides(envs={"TOKEN": "new"})).warnings
    assert "--secret TOKEN" in warning
    assert not parse_task({"envs": {"TOKEN": ""}}, overrides=Overrides(secrets={"TOKEN": "new"})).warnings

"""Real Slurm, with stand-ins for the container runtimes, and with commands that misbehave."""

import asyncio
import os
import sys

import pytest

from skyhop.placement.plan import Access
from skyhop.providers.base import Phase
from skyhop.providers.contract import Subject, open_bench
from skyhop.providers.slurm import SlurmProvider, cluster_info, preparation, states
from skyhop.providers.slurm.login_node import LoginNode
from skyhop.providers.slurm.settings import SlurmSettings
from skyhop.spec.errors import Unreachable
from tests.slurm_lab import LOCAL_PATH, RUN

pytestmark = pytest.mark.lab

# Each takes only flags that its model documents. A "container" is a mount namespace with the mounts in it.
_ENTER = """
import argparse, os, pathlib, sys

def entering(mounts, image):
    script = '''while [ "$1" != -- ]; do
        { [ -e "$2" ] || mkdir -p "$2"; } && mount --bind -o "$3" "$1" "$2" || exit 1; shift 3; done
        shift; exec "$@"'''
    words = [word for mount in mounts.split(",") for word in [*mount.split(":"), "rw"][:3]]
    return ["unshare", "--mount", "sh", "-c", script, "sh", *words, "--", "env", f"IMAGE={image}"]
"""
_APPTAINER = """
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--silent", action="store_true")
verbs = parser.add_subparsers(dest="verb")
pull, run = verbs.add_parser("pull", allow_abbrev=False), verbs.add_parser("exec", allow_abbrev=False)
pull.add_argument("--force", action="store_true"), pull.add_argument("file"), pull.add_argument("uri")
run.add_argument("--no-home", action="store_true"), run.add_argument("--nv", action="store_true")
run.add_argument("--pwd"), run.add_argument("--bind"), run.add_argument("file")
run.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
if args.verb == "exec":
    os.execvp("unshare", entering(args.bind, pathlib.Path(args.file).read_text()) + args.command)
if "missing" in args.uri:
    sys.exit("FATAL: manifest unknown")
pathlib.Path(args.file).write_text(args.uri)
"""
_PYXIS = """
if sys.argv[1:] == ["--help"]:
    sys.exit(print("      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"))
count = next(index for index, word in enumerate(sys.argv[1:]) if not word.startswith("-")) + 1
parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("image", "name", "mounts"):
    parser.add_argument(f"--container-{name}")
for name in ("--container-remap-root", "--container-writable", "--no-container-mount-home"):
    parser.add_argument(name, action="store_true")
args, flags = parser.parse_known_args(sys.argv[1:count])
prefix = []
if args.container_name:
    kept = pathlib.Path(__file__).with_name(args.container_name)
    if args.container_image and "missing" in args.container_image:
        sys.exit("pyxis: manifest unknown")
    if args.container_image:
        kept.write_text(f"{args.container_mounts}\\n{args.container_image}")
    prefix = entering(*kept.read_text().split("\\n"))
os.execv(SRUN, [SRUN, *flags, *prefix, *sys.argv[count:]])
"""


def install(folder, name, text):
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("program", "body", "image"),
    [
        ("apptainer", _APPTAINER, "docker://nvcr.io/nvidia/cuda:12"),
        ("srun", _PYXIS, "nvcr.io#nvidia/cuda:12"),
    ],
    ids=["apptainer", "pyxis"],
)
def test_an_image_runs_with_its_mounts(sky_on_login_node, tmp_path, program, body, image):
    sky, data, inside = sky_on_login_node, tmp_path / "the data", tmp_path / "inside"
    install(sky.tools, program, f"#!{sys.executable} -IS\nSRUN = '{RUN}/bin/srun'{_ENTER}{body}")
    data.mkdir()
    (data / "set").write_text("dataset")
    (sky.cwd / "code").mkdir()
    (sky.cwd / "code" / "file").write_text("synced")
    scratch = {"local": {"tmpdir": str(tmp_path / "scratch")}}
    sky.configure(slurm={"container_mounts": {f"{inside}/ro": str(data)}, "cluster_configs": scratch})
    task = sky.task(
        resources={"infra": "slurm/local/main", "image_id": "docker:nvcr.io/nvidia/cuda:12"},
        volumes={f"{inside}/rw": {"host_path": str(data), "mode": "rw"}},
        file_mounts={f"{inside}/code": "code"},
        run=f"echo $IMAGE $(cat {inside}/ro/set) $(cat {inside}/code/file); "
        f"touch {inside}/ro/no 2>/dev/null || touch {inside}/rw/yes",
    )
    assert f"{image} dataset synced" in sky.run("launch", "-y", "-c", "box", task).out
    assert sorted(os.listdir(data)) == ["set", "yes"]
    assert sky.run("ssh", "box", "--", "echo $IMAGE").out == f"{image}\n"
    if program == "apptainer":  # a job group writes its names there
        assert sky.run("ssh", "box", "--", "grep -c 'hosts /etc/hosts' /proc/self/mountinfo").out == "1\n"
    missing = ("--infra", "slurm/local/main", "--image-id", "docker:missing")
    assert "manifest unknown" in sky.run("launch", "-y", "-c", "bad", *missing, "--", "true", code=1).err


def with_tools(tmp_path, test, **tools):
    """Runs `test` with a bench whose Slurm commands are these scripts. `$real` is the true command."""
    for name, body in tools.items():
        install(tmp_path, name, f"#!/bin/sh\nreal={RUN}/bin/{name}\necho >>{tmp_path}/{name}.calls\n{body}\n")
    access = Access({"HOME": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{LOCAL_PATH}"})

    async def main():
        async with open_bench(Subject(SlurmProvider, access), tmp_path / "provider") as bench:
            await test(bench, lambda name: (tmp_path / f"{name}.calls").read_text().count("\n"))

    asyncio.run(main())


_LOST = (
    "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
)


def test_a_job_whose_answer_was_lost_is_found_and_not_submitted_again(slurm, tmp_path):
    async def test(bench, calls):
        plan = await bench.plan()
        await bench.provider.ensure(plan, [0])
        await bench.restart()
        await bench.provider.ensure(plan, [0])
        nodes = await bench.until(plan, lambda nodes: "JobHeldUser" in nodes[0].reason)
        (job,) = slurm.jobs(plan.backend_name)
        slurm.run("scontrol", "release", job)
        assert (await bench.running(plan))[0].uid == nodes[0].uid
        assert calls("sbatch") == 1

    with_tools(tmp_path, test, sbatch=f'$real --hold "$@" >/dev/null; {_LOST}')


def test_a_submission_that_came_to_nothing_fails_in_the_end(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(states, "LATE_SUBMISSION_S", 0)

    async def test(bench, calls):
        plan = await bench.plan()
        await bench.provider.ensure(plan, [0])
        nodes = await bench.until(plan, lambda nodes: nodes[0].failure)
        assert "sbatch gave no answer" in str(nodes[0].failure)

    with_tools(tmp_path, test, sbatch=_LOST)


def test_one_squeue_serves_all_and_its_failure_loses_nothing(slurm, tmp_path):
    async def test(bench, calls):
        plans = [await bench.plan() for _ in range(4)]
        await asyncio.gather(*map(bench.running, plans))
        await bench.provider.observe(plans[0], fresh=True)
        before = calls("squeue")
        await asyncio.gather(*(bench.provider.observe(plan, fresh=True) for plan in plans * 10))
        assert calls("squeue") == before + 1

        (tmp_path / "broken").touch()
        with pytest.raises(Unreachable, match="Unable to contact"):
            await bench.provider.observe(plans[0], fresh=True)
        (tmp_path / "broken").unlink()
        assert (await bench.provider.observe(plans[0], fresh=True))[0].phase is Phase.RUNNING

    broken = f"[ ! -e {tmp_path}/broken ] || {{ echo Unable to contact slurm controller >&2; exit 1; }}"
    with_tools(tmp_path, test, squeue=f'{broken}; exec $real "$@"')


def test_a_login_shell_supplies_slurm_and_the_workdirs_variables(slurm, tmp_path):
    (tmp_path / ".bash_profile").write_text(f"echo hello; export PATH={RUN}/bin:$PATH SCRATCH=/big/ada\n")
    login = LoginNode("site", None, (("HOME", str(tmp_path)), ("PATH", os.defpath)))
    config = {"slurm": {"cluster_configs": {"site": {"workdir": "$SCRATCH/sky"}}}}

    async def main():
        found = await cluster_info.fetch(login)
        assert found.name == "lab" and found.exports["PATH"].startswith(str(RUN))
        assert (
            await preparation.workdir(login, found, SlurmSettings(Access({}, config), "site"))
            == "/big/ada/sky"
        )

    asyncio.run(main())

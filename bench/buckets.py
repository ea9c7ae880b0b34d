"""Buckets on the lab's S3 server: COPY beside a bare rclone, and what a mount adds to a launch."""

import random
import shutil
import statistics
from collections.abc import Iterator

from bench import MARK, Options, Row, Sandbox, lab_up, plus, sandbox, seconds, times
from bench._kube import on_kubernetes
from bench.measuring import across_a_tick, lab_down
from tests import s3_lab

SMALL_FILES, LARGE_FILES, LARGE_MIB = 2000, 8, 128


def rows(options: Options) -> Iterator[Row]:
    lab_up("kube")
    s3_lab.start()
    bucket = s3_lab.new_name()
    s3_lab.rclone("mkdir", f"s3:{bucket}")
    try:
        with sandbox(**s3_lab.login()) as sky:
            sky.env["PATH"] += f":{s3_lab.TOOLS}"
            yield _mount(sky, "local", bucket, options.rounds)
            yield _copy(sky, bucket, min(3, options.rounds))
        with on_kubernetes() as (sky, kube):
            sky.env |= s3_lab.login(s3_lab.FOR_PODS)
            fuse = {"system_namespace": kube.name, "fuse": {"image": "lab/rclone:1"}}
            sky.configure(kubernetes={"default_image": "lab/debian:1", **fuse})
            yield _mount(sky, "k8s", bucket, options.rounds)
    finally:
        lab_down("s3")  # with its data. After this load, SeaweedFS has kept both cores busy for good


def _launch(sky: Sandbox, infra: str, mounts: dict) -> float:
    resources = {"infra": infra, "cpus": 0.05, "memory": 0.05}
    task = sky.task(resources=resources, file_mounts=mounts, run=f"echo {MARK}")
    taken = sky.first_line("launch", "-y", "-c", "timed", task)
    sky.run("down", "-y", "timed")
    return taken


def _mount(sky: Sandbox, infra: str, bucket: str, rounds: int) -> Row:
    mounts = {"~/data": {"source": f"s3://{bucket}/mounted", "mode": "MOUNT_CACHED"}}
    _launch(sky, infra, mounts)  # starts the server, and the DaemonSet
    ours, plain = across_a_tick(rounds, lambda: _launch(sky, infra, mounts), lambda: _launch(sky, infra, {}))
    return Row(f"{infra}: launch with a bucket mounted", ours, plain, "without", plus(1))


def _copy(sky: Sandbox, bucket: str, rounds: int) -> Row:
    """skyhop's figure is what the copy adds to a launch."""
    chance, folder = random.Random(0), sky.cwd / "data"
    folder.mkdir()
    for number in range(SMALL_FILES + LARGE_FILES):
        (folder / str(number)).write_bytes(
            chance.randbytes(LARGE_MIB << 20 if number < LARGE_FILES else 20_000)
        )
    s3_lab.rclone("copy", "--transfers=8", folder, f"s3:{bucket}/data")

    def one_round() -> tuple[float, float]:
        shutil.rmtree(folder)
        added = _launch(sky, "local", {"~/data": f"s3://{bucket}/data"}) - _launch(sky, "local", {})
        return added, seconds(lambda: s3_lab.rclone("copy", f"s3:{bucket}/data", folder))

    ours, bare = map(statistics.median, zip(*(one_round() for _ in range(rounds)), strict=True))
    return Row(f"COPY of 1 GiB and {SMALL_FILES:,} small files", ours, bare, "rclone copy", times(1.2))

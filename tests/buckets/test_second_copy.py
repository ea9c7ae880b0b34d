"""A bucket's files beside a job's and the workdir's, on a real S3 server."""

import pytest

from tests import s3_lab
from tests.buckets.test_on_local import LOCAL, launch, sky
from tests.e2e.scripts import said
from tests.trees import fill

__all__ = ["sky"]

pytestmark = pytest.mark.lab


@pytest.mark.parametrize("route", ["rclone", "server"])
def test_a_second_copy_spares_what_a_job_made(sky, name, route, tmp_path):
    env = sky.without_rclone if route == "server" else {}
    names = ["same [1]*", "both", "users", "kind", "linked/x"]
    fill(tmp_path, {"run.sh": "#!/bin/sh\necho ran", **dict.fromkeys(names, "old\n")})
    (tmp_path / "run.sh").chmod(0o755)
    mounts = {"~/in": {"name": name, "source": str(tmp_path), "mode": "COPY"}}
    job = """cd ~/in; ./run.sh; echo jobs-own | tee same* both >/dev/null
        rm -r kind linked; mkdir kind ~/other; echo jobs-own >kind/x; ln -s ~/other linked"""
    assert said(launch(sky, route, job, mounts, env=env)) == ["ran"]

    show = "cd ~/in; echo $(cat same* kind/x; ls ~/other)"
    second = launch(sky, route, show, mounts, env=env)
    assert said(second) == ["jobs-own jobs-own"]
    assert all(f"~/in/{path}: " in second.err for path in ("same [1]*", "both", "kind", "linked"))

    fill(tmp_path, {"both": "newer\n", "users": "newer\n"})
    third = launch(sky, route, f"{show} $(cat both both.skyhop-* users*)", mounts, env=env)
    assert said(third) == ["jobs-own jobs-own newer jobs-own newer"]
    assert "~/in/both is now ~/in/both.skyhop-" in third.err
    sky.run("down", "-y", route)


@pytest.mark.parametrize("route", ["rclone", "server"])
def test_one_object_that_a_job_changed_stays(sky, bucket, route):
    env = sky.without_rclone if route == "server" else {}
    s3_lab.write(f"{bucket}/tool", b"#!/bin/sh\necho ran\n")
    mounts = {"~/tool": f"s3://{bucket}/tool"}
    launch(sky, f"one-{route}", "~/tool", mounts, env=env)
    assert "Not copied" not in launch(sky, f"one-{route}", "echo mine >~/tool", mounts, env=env).err
    again = launch(sky, f"one-{route}", "cat ~/tool", mounts, env=env)
    assert said(again) == ["mine"] and "~/tool: it was changed on the node" in again.err
    sky.run("down", "-y", f"one-{route}")


def test_buckets_in_the_workdir_are_the_same_after_launch_and_exec(sky, bucket, tmp_path):
    s3_lab.write(f"{bucket}/x", b"bucket's\n")
    fill(tmp_path, {"mounted/x": "local\n", "mounted/y": "local\n", "copied/x": "local\n", "copied/y": "y\n"})
    task = sky.task(
        resources=LOCAL,
        workdir=str(tmp_path),
        file_mounts={"mounted": {"source": f"s3://{bucket}"}, "copied": f"s3://{bucket}"},
        run="echo $(cat mounted/* copied/*)",
    )
    for command in (("launch", "-y", "-c", "inside"), ("exec", "inside"), ("launch", "-y", "-c", "inside")):
        result = sky.run(*command, task)
        assert (said(result), "Not copied" in result.err) == (["bucket's bucket's y"], False)
    assert s3_lab.names(bucket) == ["x"]
    sky.run("down", "-y", "inside")

"""Checked by mypy, never run."""

from typing import assert_type

import skyhop as sky
from skyhop.exceptions import JobExitCode

task = sky.Task(run="true").set_resources(sky.Resources(cloud=sky.clouds.Kubernetes(), cpus="2+"))
job_id, handle = sky.stream_and_get(sky.launch(task, cluster_name="dev"))
assert_type(job_id, int | None)
if handle:
    assert_type(handle.launched_resources, sky.Resources)
assert_type(sky.get(sky.status())[0].status, sky.ClusterStatus)
assert_type(sky.get(sky.queue("dev"))[0].status, sky.JobStatus)
assert_type(sky.tail_logs("dev", job_id, follow=True) == JobExitCode.SUCCEEDED, bool)
sky.down(cluster_name=1)  # type: ignore[arg-type]

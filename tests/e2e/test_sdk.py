"""The commands' operations, from Python."""

import io
from pathlib import Path

import pytest

import skyhop
from skyhop import ClusterStatus, JobStatus, Resources, Task, exceptions, get
from tests.e2e.scripts import FOREVER
from tests.waiting import until


@pytest.fixture(autouse=True)
def _as_its_user(shared, monkeypatch):
    for name, value in shared.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(shared.cwd)


def test_a_clusters_whole_life(tmp_path):
    task = Task(name="hello", run="echo $WORD", envs={"WORD": "zwölf"}).set_resources(
        Resources(infra="local")
    )
    job_id, handle = skyhop.stream_and_get(skyhop.launch(task, "dev"))
    assert (job_id, handle.get_cluster_name()) == (1, "dev")
    text = io.StringIO()
    assert skyhop.tail_logs("dev", 1, output_stream=text) == 0
    assert text.getvalue().endswith(") zwölf\n")
    assert "".join(skyhop.tail_logs("dev", 1, preload_content=False)) == text.getvalue()
    assert Path(skyhop.download_logs("dev", [1], local_dir=str(tmp_path))["1"], "run.log").stat().st_size

    assert get(skyhop.exec(Task(run=FOREVER), "dev"))[0] == 2
    assert get(skyhop.cancel("dev", job_ids=[2])) == [2]
    assert [job["status"] for job in get(skyhop.queue("dev"))] == [JobStatus.CANCELLED, JobStatus.SUCCEEDED]
    assert get(skyhop.job_status("dev", [1, 3])) == {1: JobStatus.SUCCEEDED, 3: None}
    assert get(skyhop.job_status("dev")) == {2: JobStatus.CANCELLED}

    get(skyhop.stop("dev"))
    with pytest.raises(exceptions.ClusterNotUpError):
        get(skyhop.exec(Task(run="true"), "dev"))
    get(skyhop.start("dev"))
    assert get(skyhop.status(["d*"]))[0].status == ClusterStatus.UP
    get(skyhop.autostop("dev", 0))
    until(lambda: get(skyhop.status())[0].status == ClusterStatus.STOPPED)
    get(skyhop.down("dev"))
    assert get(skyhop.status()) == []
    assert [(each.name, each.status) for each in get(skyhop.check(["local"]))] == [("local", "enabled")]


def test_errors_come_from_get():
    request = skyhop.down("nowhere")
    with pytest.raises(exceptions.ClusterDoesNotExist):
        get(request)

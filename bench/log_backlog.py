"""Jobs of 2 MB end while the server is off, on `local`, and it then copies them. It needs 5 GB of disk."""

from bench import Row, at_most, sandbox
from bench._growth import script, server_peak
from bench.measuring import seconds
from tests.waiting import until

LINES = 20_000  # of 100 bytes
SUBMIT = """
task = sky.Task(run={run!r}, resources=sky.Resources(infra="local"))
for cluster in {clusters}:
    sky.get(sky.launch(task, cluster_name=cluster))
    for _ in range({jobs} - 1):
        sky.get(sky.exec(task, cluster))
"""
CHECK = """
import io
for cluster in {clusters}:
    for job_id in range(1, {jobs} + 1):
        assert sky.tail_logs(cluster, job_id, output_stream=(log := io.BytesIO())) == 0
        assert log.getvalue().count({line!r}.encode()) == log.getvalue().count(b"\\n") == {lines}
"""


def rows(options):
    yield from _backlog("1,000 jobs on one node", ["one"], 1000)
    yield from _backlog("40 clusters of 3 jobs", [f"c{number}" for number in range(40)], 3)


def _backlog(title, clusters, jobs):
    with sandbox() as sky:
        go, line = sky.cwd / "go", "x" * 99
        run = f"until [ -e {go} ]; do sleep 2; done; yes {line} | head -n {LINES}"
        script(sky, SUBMIT.format(run=run, clusters=clusters, jobs=jobs))
        sky.run("api", "stop")
        go.touch()
        ended = (sky.home.path / "providers").glob
        until(
            lambda: len(list(ended("*/*/*/node/jobs/*/ended"))) == len(clusters) * jobs,
            timeout=900,
            interval=1,
        )

        def copy():
            for cluster in clusters:
                until(lambda c=cluster: not sky.json("queue", c, "--skip-finished"), timeout=900, interval=1)

        yield Row(f"{title}: copy", seconds(copy))
        script(sky, CHECK.format(clusters=clusters, jobs=jobs, line=line, lines=LINES))
        yield Row(f"{title}: server's peak", server_peak(sky)[1], target=at_most(200), unit="MiB")

import os
import subprocess

from tests.dashboard.seeding import history

SIZE = 10**12  # of a sparse file, which would take many minutes to read


def test_a_reader_that_stalls_or_leaves_holds_nobody_up(sky):
    with history(sky.home) as past:
        job_id = past.job_with_log("big", [b"first\n"])
    (path,) = sky.home.path.glob("logs/*/1.log")
    path.write_bytes(b"first\n")
    os.truncate(path, SIZE)
    path.with_suffix(".mark").write_text(f'{{"size": {SIZE}}}')
    for command in (("logs", "big"), ("jobs", "logs", job_id)):
        with sky.start(*command, "--tail", 0) as reader:
            assert reader.stdout.readline() == b"first\n"
            assert sky.statuses() == {}
            reader.kill()
        try:
            sky.run("status", timeout=60)
        except subprocess.TimeoutExpired:
            sky.kill_server()
            raise
    path.unlink()

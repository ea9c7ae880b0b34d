"""What logs take on disk, and what is read of one that is over a limit."""

import asyncio
import json
import re

import pytest

from skyhop.control.api.log_pages import KeptLog
from skyhop.store.logs import SMALL_BYTES, LogLimits, LogStore
from skyhop.store.signals import Signals
from tests.store.test_logs import content

MIB = 1 << 20
PREFIX = b"(a-job-with-a-rather-long-name, pid=12345) "
LINES = b"".join(b"%099d\n" % number for number in range(40_000))
NOTICE = re.compile(rb"\n\[skyhop: (\d+) bytes of output are left out here: .*\((.*)\).*\]\n")


def started(folder, **limits):
    store = LogStore(folder, Signals(), LogLimits(**limits))
    asyncio.run(store.count_usage())
    return store


def write(store, name, data, user="ada", prefix=b""):
    log = store.get("cluster", name)
    log.user = user
    for at in range(log.offset("run"), len(data), 300_000):
        log.append("run", prefix, at, data[at : at + 300_000])
    return log


def on_disk(folder, name="*"):
    return sum(path.stat().st_size for path in folder.glob(f"cluster/{name}.log*"))


def test_prefixes_take_no_room_and_any_offset_can_be_read(tmp_path):
    log, shown = write(started(tmp_path), "1", b"y\n" * MIB, prefix=PREFIX), (PREFIX + b"y\n") * MIB
    assert on_disk(tmp_path) < 2 * MIB * 1.01
    assert log.size == len(shown)
    for offset in (0, 1, 777_777, len(shown) - 1):
        assert log.read(offset) == shown[offset : offset + (256 << 10)]


@pytest.mark.parametrize("data", [LINES, LINES.replace(b"\n", b"\xff")], ids=["lines", "one line"])
def test_the_start_and_the_end_are_kept(tmp_path, data):
    written = write(started(tmp_path, job=MIB), "1", data)
    assert MIB / 2 < on_disk(tmp_path) <= MIB
    for log in (written, started(tmp_path).get("cluster", "1")):
        start, left_out, key, end = NOTICE.split(whole := content(log))
        assert (data[: len(start)], data[-len(end) :]) == (start, end)
        assert min(len(start), len(end)) > MIB // 10
        assert (int(left_out), key) == (len(data) - len(start) - len(end), b"api_server.max_log_gb")
        # Offsets keep their meaning, so a reader resumes in the end, or with the notice.
        assert content(log, len(data) - 500) == data[-500:]
        assert content(log, len(start) + 5) == whole[len(start) :]
        for lines in (1, end.count(b"\n") + 1, end.count(b"\n") + 5, 10**6):
            expected = b"".join(re.findall(rb"[^\n]*\n|[^\n]+", whole)[-lines:])
            assert content(log, asyncio.run(log.tail(lines))[0]) == expected
        page, text = KeptLog(log), b""
        while len(text) < page.size:
            text += page.read(len(text))
        assert text == whole


def test_a_users_limit_spans_jobs_and_restarts_and_is_freed_by_retention(tmp_path):
    write(started(tmp_path, user=5 * MIB), "1", LINES)
    store = started(tmp_path, user=5 * MIB)
    for name in "23":
        start, _, key, end = NOTICE.split(content(write(store, name, LINES)))
        assert key == b"api_server.log_quota_gb" and LINES.startswith(start) and LINES.endswith(end)
    assert on_disk(tmp_path) <= 5 * MIB + SMALL_BYTES
    assert content(store.get("cluster", "1")) == content(write(store, "4", LINES, user="bo")) == LINES
    asyncio.run(store.remove_some("cluster", ["1", "2"]))
    assert content(write(store, "5", LINES)) == LINES


def test_a_log_that_was_half_copied_as_plain_text_goes_on_and_stays_whole(tmp_path):
    have, shown = 2_000_050, LINES.replace(b"\n", b"\n> ")
    plain = b"> " + LINES[:have].replace(b"\n", b"\n> ")
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/1.log").write_bytes(plain + b"past the mark")
    mark = {"size": len(plain), "offsets": {"run": have}, "mid_line": "run"}
    (tmp_path / "cluster/1.mark").write_text(json.dumps(mark))
    write(started(tmp_path, job=MIB), "1", LINES[:2_500_000], prefix=b"> ")
    assert content(started(tmp_path).get("cluster", "1")) == b"> " + shown[: 25_000 * 102 - 2]
    assert content(write(started(tmp_path, job=MIB), "1", LINES, prefix=b"> ")).startswith(plain)


def test_a_part_that_went_after_the_mark_was_written_counts_as_left_out(tmp_path):
    write(started(tmp_path, job=8 * MIB), "1", LINES).files[2].unlink()
    start, left_out, _, end = NOTICE.split(content(started(tmp_path).get("cluster", "1")))
    assert LINES.startswith(start) and LINES.endswith(end)
    assert int(left_out) == len(LINES) - len(start) - len(end)


@pytest.mark.parametrize("quiet_nodes", [1, 100])
def test_the_last_lines_of_quiet_nodes_outlast_one_that_floods_the_log(tmp_path, quiet_nodes):
    store = started(tmp_path, job=MIB)
    last = [
        b"(rank=%d) Traceback\n(rank=%d) KeyError: %d\n" % (rank, rank, rank) for rank in range(quiet_nodes)
    ]
    log = write(store, "1", LINES[:500_000])
    for rank in range(quiet_nodes):
        log.append(str(rank), b"(rank=%d) " % rank, 0, b"step\n" * 2000 + b"Traceback\n")
    write(store, "1", LINES[:500_100])
    for rank in range(quiet_nodes):
        log.append(str(rank), b"(rank=%d) " % rank, log.offset(str(rank)), b"KeyError: %d\n" % rank)
    write(started(tmp_path, job=MIB), "1", LINES)
    log = started(tmp_path).get("cluster", "1")
    whole = content(log)
    assert [whole.count(each) for each in last] == [1] * quiet_nodes
    assert whole.startswith(LINES[:100_000]) and whole.endswith(LINES[-400_000:])
    assert all(
        re.fullmatch(rb"\d{99}|\(rank=\d+\) \w.*|\[skyhop: .*\]|", line) for line in whole.split(b"\n")
    )
    assert content(log, asyncio.run(log.tail(10**6))[0]) == whole
    assert KeptLog(log).size == len(whole)


def test_a_traceback_that_came_line_by_line_during_a_flood_is_kept(tmp_path):
    store, lines = started(tmp_path, job=MIB), [b"frame %d\n" % number for number in range(60)]
    for number, line in enumerate(lines):
        log = write(store, "1", LINES[: 500_000 + 10_000 * number])
        log.append("quiet", b"", log.offset("quiet"), line)
    assert b"".join(lines) in content(write(store, "1", LINES))


def test_a_log_goes_on_after_a_part_was_removed_by_hand(tmp_path):
    store = started(tmp_path, job=MIB)
    write(store, "1", LINES[:200_000]).append("quiet", b"", 0, b"Traceback\n")
    log = write(store, "1", LINES[:900_000])
    log.files[1].unlink()
    assert content(write(store, "1", LINES)).endswith(LINES[-400_000:])

import asyncio
import math
import os
import re
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skyhop.server.backups import writing
from skyhop.store import log_format, logs
from skyhop.store.logs import LogStore
from skyhop.store.signals import Signals
from skyhop.wire.home import Home

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)

output = st.lists(st.sampled_from([b"\n", b"\r", b"\0", b"\xff", b"word"]), max_size=30).map(b"".join)


def opened(folder):
    """As a server that has just started sees it."""
    return LogStore(Path(folder), Signals()).get("cluster", "1")


def content(log, offset=0):
    pieces = []
    while data := log.read(offset := log.seek(offset)):
        pieces.append(data)
        offset += len(data)
    return b"".join(pieces)


@patch.object(log_format, "BLOCK_BYTES", 24)
@patch.object(logs, "_PART_BYTES", 40)
@seeded
@given(output, st.lists(st.tuples(st.integers(0, 5), st.integers(0, 20), st.booleans()), max_size=12))
def test_any_chunking_repeats_and_crashes_give_the_same_log(data, steps):
    with tempfile.TemporaryDirectory() as folder:
        log, mark = opened(folder), Path(folder, "cluster/1.mark")
        expected = b"".join(b"> " + line for line in re.findall(rb"[^\n]*\n|[^\n]+", data))
        for back, size, crash in steps:
            before, start = mark.read_bytes() if mark.exists() else b"", max(0, log.offset("a") - back)
            log.append("a", b"> ", start, data[start : start + size])
            if crash and mark.exists():  # between the two writes
                mark.write_bytes(before)
                log = opened(folder)
            assert expected.startswith(content(log))
        log.append("a", b"> ", log.offset("a"), data[log.offset("a") :])
        assert content(opened(folder)) == expected


@seeded
@given(st.lists(st.tuples(st.sampled_from("AB"), output), max_size=8))
def test_each_line_belongs_to_one_source(writes):
    with tempfile.TemporaryDirectory() as folder:
        log = opened(folder)
        for source, data in writes:
            log.append(source, source.encode(), log.offset(source), data)
        lines = content(log).split(b"\n")
        for source in "AB":
            written = b"".join(data for each, data in writes if each == source)
            assert b"".join(line[1:] for line in lines if line[:1] == source.encode()) == written.replace(
                b"\n", b""
            )


def test_tail_across_blocks(monkeypatch):
    monkeypatch.setattr(logs, "_READ_BYTES", 7)
    monkeypatch.setattr(logs, "_SCAN_BYTES", 17)

    @seeded
    @given(output, st.integers(1, 12))
    def check(data, count):
        with tempfile.TemporaryDirectory() as folder:
            log = opened(folder)
            log.append("a", b"", 0, data)
            last = re.findall(rb"[^\n]*\n|[^\n]+", data)[-count:]
            start, lacking = asyncio.run(log.tail(count))
            assert (content(log, start), lacking) == (b"".join(last), count - len(last))
            assert log.tail_offset(count, within=9) == max(start, log.size - 9)

    check()


def test_a_gap_is_said_once(tmp_path):
    log = opened(tmp_path)
    log.append("a", b"> ", 0, b"sta")
    for _ in range(2):
        log.append("a", b"> ", 10, b"end\n")
    assert re.fullmatch(rb"> sta\n> \[skyhop: 7 bytes of output are missing.*\]\n> end\n", content(log))


def test_a_log_shorter_than_its_mark_is_copied_again(tmp_path):
    opened(tmp_path).append("a", b"", 0, b"lost with the power\n")
    (tmp_path / "cluster/1.log").write_bytes(b"lost")
    assert (opened(tmp_path).size, opened(tmp_path).offset("a")) == (0, 0)


@patch.object(logs, "_PART_BYTES", 170)  # twelve lines
def test_a_log_that_never_ends_loses_its_old_parts_and_says_so(tmp_path):
    lines = [b"line %03d\n" % number for number in range(100)]
    log = opened(tmp_path)
    for line in lines[:50]:
        log.append("a", b"", log.offset("a"), line)
    assert content(opened(tmp_path)) == b"".join(lines[:50])
    assert content(log, asyncio.run(log.tail(30))[0]) == b"".join(lines[20:50])

    for path in log.files[:2]:
        os.utime(path, (5, 5))
    assert not asyncio.run(opened(tmp_path).shorten(10))  # to read it removes nothing
    assert asyncio.run(log.shorten(10))
    for seen in (log, opened(tmp_path)):
        assert content(seen, seen.start) == logs._REMOVED + b"".join(lines[24:50])
        assert asyncio.run(seen.tail(1000))[0] == seen.start

    for line in lines[50:]:
        log.append("a", b"", log.offset("a"), line)
    assert asyncio.run(log.shorten(math.inf))
    assert content(opened(tmp_path), log.start) == logs._REMOVED + b"".join(lines[96:])
    asyncio.run(LogStore(tmp_path, Signals()).remove_some("cluster", ["1"]))
    assert not list((tmp_path / "cluster").iterdir())


@patch.object(logs, "_PART_BYTES", 10)
def test_a_removal_that_is_cut_short_is_finished_by_the_next(tmp_path):
    store, unlink = LogStore(tmp_path, Signals()), Path.unlink
    for done in range(1, 4):
        for number in range(3):
            opened(tmp_path).append("a", b"", number * 10, b"123456789\n")
        steps = [*[unlink] * done, lambda *_, **__: 1 / 0]
        dying = patch.object(Path, "unlink", lambda *args, s=steps, **more: s.pop(0)(*args, **more))
        with dying, pytest.raises(ZeroDivisionError):
            asyncio.run(store.remove_some("cluster", ["1"]))
        asyncio.run(store.remove_some("cluster", ["1"]))
        assert not list((tmp_path / "cluster").iterdir())


@patch.object(logs, "_PART_BYTES", 10)
def test_a_backup_holds_the_parts_that_began_while_it_was_made(tmp_path):
    home, copy = Home(tmp_path / "home"), tmp_path / "copy"
    store = LogStore(home.path / "logs", Signals())
    log = store.get("cluster", "1")
    for each in (log, store.get("cluster", "2")):
        each.append("a", b"", 0, b"123456789\n")
    (copy / "cluster").mkdir(parents=True)
    for path in writing._paths(home):
        shutil.copy(path, copy / "cluster")
        if path.name == "2.log":
            log.append("a", b"", 10, b"more\n")
    assert content(opened(copy)) == b"123456789\nmore\n"

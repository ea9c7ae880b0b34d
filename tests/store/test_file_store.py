"""The store of uploaded files: what it refuses, what it frees, and what a crash leaves."""

import asyncio
import errno
import hashlib
import os
import random
import subprocess
import sys

import msgspec
import pytest

from skyhop.spec.errors import CommandError, InvalidTaskError, SkyhopError
from skyhop.store import files as storing
from skyhop.store import packs
from skyhop.store.database import Database
from skyhop.store.files import FileStore
from skyhop.wire import files
from skyhop.wire.files import FILE, FOLDER, LINK, SIZE, Entry, Manifest, Span, TreeStatus
from tests.trees import streamed

FOREVER = float("inf")


def file(path, content=b"x"):
    return Entry(path, FILE, 0o644, 0, len(content), hashlib.sha256(content).digest())


def folder(path):
    return Entry(path, FOLDER, 0o755, 0, 0, b"")


def link(path, target=b"/etc"):
    return Entry(path, LINK, 0o777, 0, 0, target)


def framed(*contents):
    return b"".join(SIZE.pack(len(content)) + content for content in contents)


async def announce(store, *contents):
    encoded = files.encode(Manifest(True, [file(b"%03d" % n, c) for n, c in enumerate(contents)]))
    await store.add_manifest(encoded)
    return files.tree_id(encoded)


async def put(store, *contents):
    tree = await announce(store, *contents)
    await store.add_blobs(tree, streamed([framed(*contents)]))
    assert await store.claim(tree) == TreeStatus(known=True)
    return tree


async def contents_of(store, tree):
    return await store.read([Span(e.content, 0, e.size) for e in (await store.manifest(tree)).entries])


def on_disk(root):
    return sorted(path.parent.name for path in root.glob("*/*"))


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def store(tmp_path, db):
    return FileStore(tmp_path, db)


@pytest.mark.parametrize(
    "entries",
    [
        [file(b"/etc")],
        [file(b"")],
        [folder(b".."), file(b"../x")],
        [folder(b"a"), file(b"a/../../x")],
        [folder(b"a"), file(b"a//b")],
        [folder(b"a"), folder(b"a/.")],
        [link(b"a"), file(b"a/passwd")],
        [file(b"a"), file(b"a/b")],
        [folder(b"a"), link(b"a"), file(b"a/b")],
        [file(b"b"), file(b"a")],
        [file(b"a\0b")],
        [file(b"a" * 4001)],
        [link(b"a", b"")],
        [link(b"a", b"x\0")],
        [Entry(b"a", FILE, 0o4755, 0, 1, bytes(32))],
        [Entry(b"a", FILE, 0o644, 0, 1, b"short")],
        [Entry(b"a", FILE, 0o644, 0, 1 << 41, bytes(32))],
        [Entry(b"a", FILE, 0o644, 0, 1, bytes(32)), Entry(b"b", FILE, 0o644, 0, 2, bytes(32))],
        [Entry(b"a", 7, 0o644, 0, 1, bytes(32))],
    ],
)
def test_an_unsafe_manifest_is_refused(run, store, entries):
    with pytest.raises(InvalidTaskError):
        run(store.add_manifest(files.encode(Manifest(True, entries))))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"{}",
        b"\x81\xa1x" + b"\x91" * 100_000,
        files.encode(Manifest(False, [file(b"a")])),
        files.encode(Manifest(False, [link(b"")])),
        msgspec.msgpack.encode({"is_folder": True, "entries": [], "version": 2}),
        b"\x81\xa7entries\xdd\xff\xff\xff\xff",
    ],
    ids=range(7),
)
def test_other_bytes_are_refused(run, store, data):
    with pytest.raises(InvalidTaskError):
        run(store.add_manifest(data))


def test_the_stored_format_stays_readable():
    data = b"\x84\xa9is_folder\xc3\xa7entries\x91\x96\xc4\x01a\x02\x07\x05\x00\xc4\x01b"
    data += b"\xa4mode\x07\xa7version\x01"
    assert files.decode(data) == Manifest(True, [Entry(b"a", LINK, 7, 5, 0, b"b")], 7)


@pytest.mark.parametrize("tree", ["", "..", "../../etc/passwd", "a\0", "0" * 64])
def test_an_unknown_tree(run, store, tree):
    assert (run(store.claim(tree)).known, run(store.has_tree(tree))) == (False, False)
    with pytest.raises(InvalidTaskError):
        run(store.add_blobs(tree, streamed([framed(b"x")])))


def test_a_tree_is_stored_only_once_every_hash_matches(run, store):
    tree = run(announce(store, b"one", b"two", b"three"))
    run(store.add_blobs(tree, streamed([framed(b"one", b"TWO", b"three")[:-1]])))
    assert run(store.claim(tree)) == TreeStatus(known=True, missing=[1, 2])
    assert not run(store.has_tree(tree))
    run(store.add_blobs(tree, streamed([framed(b"three", b"two")])))
    assert run(store.claim(tree)).missing == []
    assert run(store.has_tree(tree))
    assert run(contents_of(store, tree)) == [b"one", b"two", b"three"]


def test_a_size_that_is_not_the_contents_is_refused(run, store):
    run(put(store, b"one"))
    with pytest.raises(InvalidTaskError, match="wrong size"):
        run(
            store.add_manifest(
                files.encode(Manifest(True, [msgspec.structs.replace(file(b"a", b"one"), size=9)]))
            )
        )


@pytest.mark.parametrize("body", [SIZE.pack(1 << 60), framed(b"", b"")])
def test_more_than_was_listed_is_refused(run, store, tmp_path, body):
    with pytest.raises(InvalidTaskError, match="more than its list"):
        run(store.add_blobs(run(announce(store, b"one")), streamed([body])))
    assert on_disk(tmp_path) == ["trees"]


@pytest.mark.parametrize("step", [1, 3, 8, 9, 1000])
def test_blobs_may_be_split_anywhere(run, store, monkeypatch, step):
    monkeypatch.setattr(storing, "_FEED_BYTES", 1)
    monkeypatch.setattr(packs, "OWN_PACK_BYTES", 20)
    contents = [random.Random(size).randbytes(size) for size in (1, 30, 8, 20, 7)]
    tree, body = run(announce(store, *contents)), framed(*contents)
    run(store.add_blobs(tree, streamed(body[at : at + step] for at in range(0, len(body), step))))
    assert run(contents_of(store, tree)) == contents


def test_many_files_cost_few_fsyncs(run, store, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    run(put(store, *(b"%d" % n for n in range(500))))
    assert len(synced) == 4  # The manifest, the pack, and the folder of each.


def test_a_full_disk_is_named_and_leaves_nothing(run, store, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tree = run(announce(store, b"one"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SkyhopError, match=r"cannot store the files.*No space left"):
        run(store.add_blobs(tree, streamed([framed(b"one")])))
    assert on_disk(tmp_path) == ["trees"]


def test_a_damaged_pack_is_an_error(run, store, tmp_path):
    tree = run(put(store, b"one"))
    next((tmp_path / "packs").iterdir()).write_bytes(b"o")
    with pytest.raises(CommandError, match="cut short"):
        run(contents_of(store, tree))


def test_collect_frees_what_only_dropped_trees_need(run, store, tmp_path):
    old = run(put(store, b"shared", bytes(packs.OWN_PACK_BYTES)))
    new = run(put(store, b"shared", b"new"))
    run(store.collect([], 0))
    assert on_disk(tmp_path) == ["packs"] * 3 + ["trees"] * 2
    run(store.collect([new], FOREVER))
    assert on_disk(tmp_path) == ["packs"] * 2 + ["trees"]
    assert not run(store.has_tree(old))
    assert run(contents_of(store, new)) == [b"shared", b"new"]
    run(store.collect([], FOREVER))
    assert on_disk(tmp_path) == []


def test_one_lasting_file_does_not_keep_those_that_came_with_it(run, store, tmp_path):
    run(put(store, os.urandom(200_000), b"lasting", os.urandom(200_000)))
    tree = run(put(store, b"lasting"))
    run(store.collect([tree], FOREVER))
    assert [path.read_bytes() for path in (tmp_path / "packs").iterdir()] == [b"lasting"]
    assert run(contents_of(store, tree)) == [b"lasting"]


def test_a_read_outlasts_the_rewriting_of_its_pack(run, store, monkeypatch):
    run(put(store, os.urandom(200_000), b"lasting"))
    tree, locate = run(put(store, b"lasting")), store._locate

    async def locate_then_collect(hashes):
        places = await locate(hashes)
        await store.collect([tree], FOREVER)
        return places

    monkeypatch.setattr(store, "_locate", locate_then_collect)
    assert run(contents_of(store, tree)) == [b"lasting"]


def test_a_claim_counts_as_a_use(run, store, monkeypatch):
    monkeypatch.setattr(storing.time, "time", lambda: 100.0)
    used, unused = run(put(store, b"1")), run(put(store, b"2"))
    monkeypatch.setattr(storing.time, "time", lambda: 300.0)
    run(store.claim(used))
    run(store.collect([], 200))
    assert (run(store.has_tree(used)), run(store.has_tree(unused))) == (True, False)


def test_collect_spares_an_upload_in_progress(run, store, monkeypatch):
    monkeypatch.setattr(storing, "_FEED_BYTES", 1)
    run(put(store, b"old"))
    tree = run(announce(store, b"old", b"one", b"two"))
    run(store.collect([], FOREVER))

    async def slow_client():
        yield framed(b"one")
        with monkeypatch.context() as patch:
            patch.setattr(storing, "ABANDONED_AFTER_S", -1)
            await store.collect([], FOREVER)
        yield framed(b"two")

    run(store.add_blobs(tree, slow_client()))
    run(store.collect([], FOREVER))
    assert run(store.claim(tree)).missing == []
    assert run(contents_of(store, tree)) == [b"old", b"one", b"two"]


CRASHING = """
import asyncio, os, pathlib, signal, sys
from tests.store.test_file_store import Database, FileStore, put
root = pathlib.Path(sys.argv[1])

def crash_at(step):
    def counted(real):
        def call(*args, **keywords):
            steps.append(1)
            if len(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **keywords)
        return call
    steps, store = [], FileStore(root / str(step), Database.open(root / f"{step}.db"))
    os.fsync, os.replace, os.unlink = counted(os.fsync), counted(os.replace), counted(os.unlink)
    Database.run_now = counted(Database.run_now)
    async def work():
        await put(store, bytes(99_000), b"one")
        tree = await put(store, b"one", b"two")
        await store.collect([tree], float("inf"))
    asyncio.run(work())
    os._exit(0)

Database.open(None).close()
step = 1
while os.waitpid(os.fork() or crash_at(step), 0)[1] == signal.SIGKILL:
    step += 1
print(step)
"""


def test_a_kill_at_any_step_loses_no_stored_tree_and_leaks_nothing(run, tmp_path, monkeypatch, pytestconfig):
    steps = int(
        subprocess.check_output([sys.executable, "-c", CRASHING, tmp_path], cwd=pytestconfig.rootpath)
    )
    assert steps > 25
    monkeypatch.setattr(storing, "ABANDONED_AFTER_S", -1)
    for step in range(1, steps + 1):
        root, db = tmp_path / str(step), Database.open(tmp_path / f"{step}.db")
        store = FileStore(root, db)
        for tree in os.listdir(root / "trees"):
            if run(store.has_tree(tree)):
                assert run(contents_of(store, tree)) in ([bytes(99_000), b"one"], [b"one", b"two"])
        assert run(contents_of(store, run(put(store, b"old", b"two")))) == [b"old", b"two"]
        run(store.collect([], FOREVER))
        assert on_disk(root) == []
        db.close()

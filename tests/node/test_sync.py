"""Uploads through a real store, synced by real shells."""

import itertools
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from skyhop.node.inputs import Recorder
from skyhop.node.session import ScriptInput
from skyhop.node.sync import transfer as syncing
from skyhop.node.sync.diff import is_within
from skyhop.node.sync.transfer import SyncOptions, Unwritable, sync
from skyhop.spec.errors import CommandError
from tests.trees import Node, fill, open_folder, serving, snapshot, streamed
from tests.waiting import until

# `bsdtar` has bash for its sh, as macOS has.
FLAVOURS = [
    "sh",
    "no-tar",
    *(pytest.param(name, marks=pytest.mark.lab) for name in ("dash", "bsdtar", "busybox")),
]
ODD_NAMES = [
    "-rf",
    "a b",
    "it's",
    '"q"',
    "$(touch x)",
    "new\nline\n",
    "back\\slash",
    "%s%n",
    "*",
    "é漢",
    "...",
]
ODD_NAMES += ["n" * 97, "n" * 98, "n" * 255, "._finder", "x\n81a4 1 1.000000000 ."]
if sys.platform == "linux":
    ODD_NAMES.append(os.fsdecode(b"\xff\x81\x82\x88"))


@pytest.fixture
def folder():
    with open_folder() as path:
        yield path


@pytest.fixture
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(params=FLAVOURS)
def node(request, server, folder):
    with Node(server, folder / "node", request.param) as node:
        yield node


@pytest.fixture
def source(folder):
    return fill(folder / "source", {"a": "one", "sub/b": "two", "sub/link": Path("b"), "empty": None})


@pytest.fixture
def small_payloads(monkeypatch):
    monkeypatch.setattr(syncing, "PAYLOAD_BYTES", 150_000)
    monkeypatch.setattr(syncing, "SCAN_ENTRIES", 7)


def rewrite(path, text):
    """New content, with the same mtime."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def link(path, target):
    """A link that is newer than the last sync, even within one tick of the file system's clock."""
    path.symlink_to(target)
    os.utime(path, ns=(0, time.time_ns()), follow_symlinks=False)


def test_names_modes_times_and_links_arrive_unchanged(node, source):
    for name in ODD_NAMES:
        fill(source, {f"files/{name}": name, f"folders/{name}/{name}": "", f"links/{name}": Path(name)})
    fill(source, {"bytes": bytes(range(256)) * 99, "out": Path("/etc"), "up": Path("../.."), "dash": "-n"})
    for name, mode in {"a": 0o400, "sub/b": 0o775, "sub": 0o555, "empty": 0o700}.items():
        (source / name).chmod(mode)
    os.utime(source / "a", (0, 1_000_000_000.5))
    os.utime(source / "bytes", (0, 4_000_000_000))

    node.sync(source, "~/deep/it's \n$(x)")
    assert snapshot(node.home / "deep/it's \n$(x)") == snapshot(source)
    assert (node.home / "deep/it's \n$(x)/sub").stat().st_mode & 0o777 == 0o755


def test_a_small_folder_takes_two_scripts(node, folder):
    node.sync(fill(folder / "small", {"a": "1", "sub/b": "2"}))
    assert len(node.scripts) == 2


def test_an_unchanged_folder_takes_one_look(node, source):
    for name in ODD_NAMES:
        fill(source, {f"{name}/{name}": name})
    node.sync(source)
    node.sync(source)
    assert (len(node.scripts), node.payloads) == (1, [])


def test_only_what_changed_is_written(node, source):
    node.sync(source)
    untouched = (node.home / "work/a").stat()
    (source / "sub/b").write_text("other")
    node.sync(source)
    assert snapshot(node.home / "work") == snapshot(source)
    assert (node.home / "work/a").stat().st_ctime_ns == untouched.st_ctime_ns


def test_new_content_with_the_same_size_and_mtime_is_sent(node, source):
    node.sync(source)
    rewrite(source / "a", "ONE")
    node.sync(source)
    assert (node.home / "work/a").read_text() == "ONE"


def test_a_large_file_that_was_only_touched_is_not_sent(node, source):
    fill(source, {"big": bytes(2 << 20)})
    node.sync(source)
    os.utime(source / "big", (0, 12345))
    (source / "big").chmod(0o700)
    node.sync(source)
    assert (snapshot(node.home / "work"), node.payloads) == (snapshot(source), [])


def test_what_a_job_changed_or_added_stays_and_what_it_removed_is_restored(node, source):
    fill(source, {"c": "three", "closed/d": "four"})
    node.sync(source)
    work = node.home / "work"
    (work / "a").write_text("ONE")
    (work / "sub/b").unlink()
    (work / "sub/link").unlink()
    (work / "c").chmod(0o700)
    link(work / "sub/link", "c")
    fill(work, {"sub/result": "mine"})
    node.give(work)
    jobs = {path: kept for path, kept in snapshot(work).items() if kept[0] != "folder"}
    (work / "sub").chmod(0o500)
    (work / "closed").chmod(0)
    for _ in range(2):
        report = node.sync(source)
        assert (set(report.kept), report.replaced) == ({b"a", b"sub/link"}, [])
        assert snapshot(work) == snapshot(source) | jobs
    assert "~/work/a: it was changed on the node" in report.warnings()[0]


@pytest.mark.parametrize("name", ["a", "new", "n" * 255])
def test_a_jobs_file_is_renamed_when_the_user_has_a_new_version(node, source, name):
    node.sync(source)
    node.give(fill(node.home / "work", {name: "the job's"}))
    report = node.sync(fill(source, {name: "the user's"}))
    after = snapshot(node.home / "work")
    [backup] = after.keys() - snapshot(source).keys()
    assert after.pop(backup)[-1] == b"the job's"
    assert after == snapshot(source)
    assert f"~/work/{name} is now ~/work/{backup}" in report.warnings()[0]


def test_a_result_that_the_user_fetched_and_a_cache_are_no_conflict(node, source):
    caches = [".git/index", "sub/__pycache__/b.pyc"]
    node.sync(fill(source, dict.fromkeys(caches, "old")))
    node.give(fill(node.home / "work", {"result": "42", **dict.fromkeys(caches, "newer")}))
    report = node.sync(fill(source, {"result": "42"}))
    assert (report.warnings(), snapshot(node.home / "work")) == ([], snapshot(source))


KINDS = {
    "file": lambda mark: {"x": mark},
    "folder": lambda mark: {"x/deep/file": mark, "x/link": Path(mark), "x/empty": None},
    "link": lambda mark: {"x": Path(mark)},
}
KIND_CHANGES = list(itertools.permutations(KINDS, 2))


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


@pytest.mark.parametrize(("users", "jobs"), KIND_CHANGES)
def test_a_job_that_changed_the_kind_of_a_path_keeps_it(node, source, users, jobs):
    fill(source / "sub", KINDS[users]("user"))
    node.sync(source)
    work = node.home / "work"
    remove(work / "sub/x")
    node.give(fill(work / "sub", KINDS[jobs]("job")))
    before = snapshot(work / "sub")
    report = node.sync(fill(source, {"a": "edited"}))
    assert (snapshot(work / "sub"), (work / "a").read_text()) == (before, "edited")
    assert f"~/work/sub/x: yours is a {users}, and the node has a {jobs}" in report.warnings()[0]


@pytest.mark.parametrize(("first", "then"), KIND_CHANGES)
def test_a_user_may_change_the_kind_of_a_path_that_any_earlier_sync_made(node, source, first, then):
    node.sync(fill(source, KINDS[first]("first")))
    remove(source / "x")
    node.sync(source)
    report = node.sync(fill(source, KINDS[then]("then")))
    assert (report.warnings(), snapshot(node.home / "work")) == ([], snapshot(source))


@pytest.mark.parametrize("made", ["x/deep/.model", "x/deep/file", "x/empty/model"])
def test_a_synced_folder_that_a_job_wrote_in_is_not_replaced(node, source, made):
    node.sync(fill(source, KINDS["folder"]("user")))
    node.give(fill(node.home / "work", {made: "weights"}))
    os.utime(node.home / "work" / made, (0, 1_000_000))  # as if unpacked from an archive
    before = snapshot(node.home / "work")
    remove(source / "x")
    assert set(node.sync(fill(source, {"x": Path("/data")})).kept) == {b"x"}
    assert snapshot(node.home / "work") == before


def test_only_a_new_node_has_its_own_files_replaced_without_a_word(node, source):
    node.give(fill(node.home, {".bashrc": "the image's", ".profile": "a job's"}))
    is_on_root_disk = node.home.stat().st_dev == Path("/").stat().st_dev
    assert bool(node.sync(source / "a", "~/.bashrc", is_new_node=True).backed_up) != is_on_root_disk
    assert node.sync(source / "a", "~/.profile").backed_up == [b".profile"]


def test_files_that_a_node_unpacks_by_itself_overlap_as_in_a_sync(server, source, folder):
    mounts = {"~/w/sub/b": source / "a", "~/w": source, "~/w/a": source / "sub"}
    recorder, home = Recorder(), fill(folder / "home", {})
    server.wait(recorder.copy_all(server.store, [(server.upload(it).tree, to) for to, it in mounts.items()]))
    (folder / "inputs").write_bytes(recorder.archive())
    subprocess.run(["sh", folder / "inputs"], env={**os.environ, "home": str(home)}, check=True)
    assert ((home / "w/sub/b").read_text(), (home / "w/a/b").read_text()) == ("one", "two")


@pytest.mark.parametrize("results", [{}, {"a": "the job's"}])
def test_a_jobs_link_at_the_destination_is_followed_only_to_the_synced_folder(node, source, results):
    node.sync(source)
    (node.home / "work").rename(node.home / "moved")
    before = snapshot(fill(node.home / "results", results))
    node.give(fill(node.home, {"work": Path("results")}))
    fill(source, {"a": "edited"})
    assert "~/work: yours is a folder, and the node has a link to " in node.sync(source).warnings()[0]
    assert snapshot(node.home / "results") == before
    (node.home / "work").unlink()
    node.give(fill(node.home, {"work": Path("moved")}))
    for _ in range(2):
        assert (node.sync(source).warnings(), snapshot(node.home / "moved")) == ([], snapshot(source))
        for name in ("a", "sub/b"):
            (node.home / "moved" / name).unlink()


@pytest.mark.parametrize("has_last_list", [True, False])
def test_with_no_history_a_file_that_a_job_unpacked_is_still_told_from_a_synced_one(
    node, source, has_last_list
):
    node.sync(source)
    (node.root / "synced/history").unlink()
    [record] = (node.root / "synced").iterdir()
    if not has_last_list:
        record.write_text("0" * 64 + "\n")
    unpacked = fill(node.home / "work", {"model": "the job's"}) / "model"
    os.utime(unpacked, (0, 1_000_000))
    until(lambda: unpacked.chmod(0o644) or unpacked.stat().st_ctime_ns > record.stat().st_ctime_ns)
    report = node.sync(fill(source, {"model": "the user's", "sub/b": "edited"}))
    after = snapshot(node.home / "work")
    assert after.pop(f"model{report.backup_suffix.decode()}")[-1] == b"the job's"
    assert after == snapshot(source)


def test_python_does_not_run_its_compiled_copy_of_a_module_that_looks_the_same(node, source):
    node.sync(fill(source, {"sub/it's.py": "lr = 1"}))
    compiled = ["sub/__pycache__/it's.cpython-311.pyc", "sub/__pycache__/other.cpython-311.pyc"]
    node.give(fill(node.home / "work", dict.fromkeys(compiled, "")))
    rewrite(source / "sub/it's.py", "lr = 2")
    node.sync(source)
    assert [(node.home / "work" / path).exists() for path in compiled] == [False, True]


def test_a_link_into_a_bucket_is_not_written_through(node, source):
    fill(node.root, {"buckets/x/0/data": "saved", "buckets/slot.0": f"{node.home}/bucket\n"})
    node.give(fill(node.home, {"bucket": node.root / "buckets/x/0", "work": Path("bucket")}))
    node.give(node.root)
    for what, where in ((source, "~/work"), (source, "~/work/new"), (source / "a", "~/work/data")):
        with pytest.raises(CommandError, match="a bucket is mounted there"):
            node.sync(what, where)
    assert list(snapshot(node.root / "buckets/x/0")) == ["data"]


@pytest.mark.parametrize("then", [{}, {"cut": "first"}, {"cut": "edited again"}])
def test_the_start_of_a_file_that_a_cut_left_is_not_taken_for_a_jobs(node, source, then):
    node.sync(fill(source, {"cut": "first"}))
    fill(source, {"cut": random.Random(1).randbytes(100_000)})

    class Breaking:
        has_tar = node.has_tar

        async def run(self, script, payload=None):
            if b"interrupted" not in script:
                return await node.run(script, payload)
            await node.run(script.partition(b'>>"$root/synced/history"')[0] + b'>>"$root/synced/history"')
            raise ConnectionError

    with pytest.raises(ConnectionError):
        tree = node.server.upload(source).tree
        node.server.wait(sync(Breaking(), node.server.store, tree, "~/work", SyncOptions(confine=True)))
    node.give(fill(node.home / "work", {"cut": (source / "cut").read_bytes()[:5000]}))
    fill(source, then)
    assert (node.sync(source).warnings(), snapshot(node.home / "work")) == ([], snapshot(source))


def test_a_file_removed_from_the_source_stays(node, source):
    node.sync(source)
    (source / "a").unlink()
    node.sync(source)
    assert (node.home / "work/a").read_text() == "one"


def test_large_files_go_in_pieces(node, source, small_payloads):
    fill(source, {"big": random.Random(1).randbytes(450_001), "sub/even": bytes(300_000)})
    fill(source, {f"many/{n}": bytes([n]) * 20_000 for n in range(20)})
    node.sync(source)
    assert snapshot(node.home / "work") == snapshot(source)
    assert max(node.payloads) < 170_000


@pytest.mark.parametrize("cut_at", [1, 2, 4])
def test_a_sync_that_was_cut_off_is_repaired(node, source, small_payloads, cut_at):
    fill(source, {"big": b"1" * 500_000})
    node.sync(source)
    rewrite(source / "big", "2" * 500_000)
    rewrite(source / "a", "ONE")

    class Breaking:
        has_tar, sent = node.has_tar, 0

        async def run(self, script, payload=None):
            self.sent += payload is not None
            if self.sent < cut_at:
                return await node.run(script, payload)
            await node.run(script, ScriptInput(10, streamed([bytes(10)])))
            raise ConnectionError

    with pytest.raises(ConnectionError):
        node.server.wait(
            sync(
                Breaking(),
                node.server.store,
                node.server.upload(source).tree,
                "~/work",
                SyncOptions(confine=True),
            )
        )
    assert (node.home / "work/big").read_bytes() == b"1" * 500_000
    node.sync(source)
    assert snapshot(node.home / "work") == snapshot(source)


def test_the_last_tree_may_be_gone_from_the_store(node, source):
    node.sync(source)
    node.server.wait(node.server.store.collect([], float("inf")))
    rewrite(source / "a", "ONE")
    node.sync(source)
    assert snapshot(node.home / "work") == snapshot(source)


def test_a_file_is_put_at_its_destination(node, source):
    fill(node.home, {"etc/other": "stays"})
    node.give(node.home)
    for destination in ("etc/it's", "new/folders/-f", "top"):
        node.sync(source / "a", f"~/{destination}", confine=True)
        assert snapshot(node.home)[destination] == snapshot(source)["a"]
        node.sync(source / "a", f"~/{destination}", confine=True)
        assert len(node.scripts) == 1
    assert (node.home / "etc/other").read_text() == "stays"


@pytest.mark.parametrize("destination", ["~/full", "~", "~/", "/"])
def test_a_file_does_not_replace_a_destination_folder_with_things_in_it(node, source, destination):
    node.give(fill(node.home, {"full/precious": "x"}))
    with pytest.raises(CommandError, match="is a folder on the node"):
        node.sync(source / "a", destination)
    assert (node.home / "full/precious").exists()


def test_a_destination_that_a_sync_made_may_change_its_kind(node, source):
    source.chmod(0o700)
    for _ in range(2):
        node.sync(source / "a", "~/it")
        assert (node.home / "it").read_text() == "one"
        node.sync(source, "~/it")
        assert snapshot(node.home / "it") == snapshot(source)
        assert (node.home / "it").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("sent", "made"),
    [(".", {"it": "x"}), (".", {"it": Path("gone")}), ("a", {"it/x": "x"}), ("a", {"it": Path(".")})],
)
def test_a_destination_whose_kind_a_job_changed_stays(node, source, sent, made):
    node.sync(source / sent, "~/it")
    remove(node.home / "it")
    node.give(fill(node.home, made))
    before = snapshot(node.home)
    assert "~/it: yours is a" in node.sync(source / sent, "~/it").warnings()[0]
    assert snapshot(node.home) == before


def test_a_destination_may_be_absolute_or_a_link_to_a_folder(node, source):
    node.give(fill(node.home, {"real": None, "link": Path("real")}))
    node.sync(source, f"{node.home}//link/", confine=True)
    assert snapshot(node.home / "real") == snapshot(source)


@pytest.mark.parametrize(
    "where", ["{outside}", "~/out", "~/out/new/x", "~/../../outside/x", "~/no/../../x", "{home}2"]
)
def test_confined_destinations_stay_in_the_home(node, source, folder, where):
    outside = fill(folder / "outside", {})
    node.give(outside)
    node.give(fill(node.home, {"out": outside}))
    with pytest.raises(CommandError, match="outside the node's home"):
        node.sync(source, where.format(outside=outside, home=node.home), confine=True)
    with pytest.raises(CommandError, match="outside the node's home"):
        node.sync(source / "a", "~/out/a", confine=True)
    assert snapshot(outside) == {}


def test_nothing_is_written_through_a_link(node, source, folder, small_payloads):
    fill(source, {"big": bytes(200_000)})
    outside = fill(folder / "outside", {"b": "theirs", "link/x": "theirs"})
    before = snapshot(outside)
    node.give(outside)
    node.give(fill(node.home, {"work/sub": outside, "work/a": outside / "b", "work/big": outside}))
    assert set(node.sync(source, confine=True).kept) == {b"sub", b"a", b"big"}
    assert snapshot(outside) == before


@pytest.mark.parametrize(
    ("mode", "where"), [(0o555, "~/no"), (0o555, "~/no/x/y"), (0, "~/no"), (0, "~/no/x")]
)
def test_lack_of_permission_is_unwritable(node, source, mode, where):
    (node.home / "no").mkdir(mode=mode)
    for what in (source, source / "a"):
        with pytest.raises(Unwritable, match="Permission denied"):
            node.sync(what, where if what == source else f"{where}/a")


def test_a_relative_destination_is_refused(node, source):
    with pytest.raises(CommandError, match="must start with"):
        node.sync(source, "~root/x")


def edit(top, chance):
    """One thing that a user or a job might do."""
    folders = [top, *(path for path in sorted(top.rglob("*")) if path.is_dir() and not path.is_symlink())]
    path = chance.choice(folders) / chance.choice(["a", "b", "a.b", "c\n'", "l" * 101])
    action = chance.choice(["file", "file", "folder", "link", "remove", "chmod", "same-stat"])
    if path.is_file() and not path.is_symlink() and action in ("chmod", "same-stat"):
        if action == "chmod":
            path.chmod(chance.choice([0o600, 0o644, 0o755]))
        elif top.name == "source":  # On a node, this is as invisible as it is to rsync.
            rewrite(path, chance.choice("xyz") * path.stat().st_size)
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    if action == "file":
        path.write_bytes(chance.randbytes(chance.choice([0, 1, 3, 512, 20_000, 160_000])))
    elif action == "folder":
        path.mkdir(mode=chance.choice([0o700, 0o755]))
    elif action == "link":
        link(path, chance.choice(["a", "b", "..", "nowhere/" * 20]))


@pytest.mark.parametrize("seed", range(3))
def test_any_edits_on_either_side_lose_nothing_and_what_is_not_copied_is_named(
    node, source, small_payloads, seed
):
    chance = random.Random(seed)
    work = fill(node.home / "work", {})
    sent = set()
    for _ in range(12):
        for _ in range(chance.randrange(10)):
            edit(chance.choice([source, source, work]), chance)
        node.give(work)
        wanted, before = snapshot(source), snapshot(work)
        report = node.sync(source, confine=True)
        after = snapshot(work)
        for path, kept in wanted.items():
            if not is_within(os.fsencode(path), report.kept):
                assert (after[path][0], after[path][-1]) == (kept[0], kept[-1])
        for path, kept in before.items():
            if kept[0] != "folder" and kept[-1] and (path, kept[-1]) not in sent:
                renamed = after.get(path + report.backup_suffix.decode())
                assert (renamed or after[path])[-1] == kept[-1]
        sent |= {(path, kept[-1]) for path, kept in wanted.items()}


def in_mount_namespace(*commands):
    """As nobody, after root's `commands`."""
    drop = "exec /usr/bin/setpriv --reuid=65534 --regid=65534 --clear-groups"
    return ("unshare", "--mount", "/bin/sh", "-ec", "\n".join([*commands, f'{drop} "$@"']), "sh")


@pytest.mark.lab
@pytest.mark.parametrize("flavour", ["sh", "no-tar", "busybox"])
class TestMounts:
    @pytest.fixture
    def mounted(self, server, folder, flavour):
        disk = fill(folder / "disk", {"volume/data": "precious", "top": None, "sub": None, "file": ""})
        for path in disk.iterdir():
            path.chmod(0o777 if path.is_dir() else 0o666)
        points = fill(folder / "m n", {"top": None, "full": None, "frozen": None})
        fill(disk / "top", {"sub": None, "a": "", "deep/volume": None})
        binds = {"top": "top", "sub": "top/sub", "file": "top/a", "volume": "top/deep/volume"}
        commands = [
            shlex.join(["/bin/mount", "--bind", f"{disk}/{a}", f"{points}/{b}"]) for a, b in binds.items()
        ]
        for name, options in {"full": "size=64k", "frozen": "ro"}.items():
            commands.append(shlex.join(["/bin/mount", "-t", "tmpfs", "-o", options, "x", f"{points}/{name}"]))
        with Node(server, folder / "node", flavour, in_mount_namespace(*commands)) as node:
            yield node, disk, points

    def test_another_users_mount_points_are_written(self, mounted, source, small_payloads):
        node, disk, points = mounted
        for _ in range(2):
            node.sync(source, f"{points}/top")
            assert ((disk / "file").read_text(), (disk / "sub/b").read_text()) == ("one", "two")
        (source / "a").write_bytes(b"x" * 400_000)
        node.sync(source / "a", f"{points}/top/a")
        assert (disk / "file").read_bytes() == b"x" * 400_000

    def test_a_volume_is_never_deleted_to_make_way(self, mounted, source):
        node, disk, points = mounted
        assert set(node.sync(fill(source, {"deep": Path("/data")}), f"{points}/top").kept) == {b"deep"}
        assert (disk / "volume/data").read_text() == "precious"

    def test_a_full_disk_and_a_read_only_one_differ(self, mounted, source):
        node, _, points = mounted
        with pytest.raises(Unwritable, match="Read-only file system"):
            node.sync(source, f"{points}/frozen")
        with pytest.raises(CommandError, match="No space left") as caught:
            node.sync(fill(source, {"big": b"x" * 200_000}), f"{points}/full")
        assert not isinstance(caught.value, Unwritable)

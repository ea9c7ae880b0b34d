"""Keeps what the installed version exposes and stores: `python -m tests.releases.record`, at each release."""

import io
import os
import re
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import skyhop
from skyhop.placement.plan import Access, Volume
from skyhop.providers.local.folder import NodeFolder
from skyhop.server.auth import keys
from skyhop.spec.types import Bucket, VolumeSpec
from skyhop.store import encryption, storage, volumes
from skyhop.store.database import Database
from skyhop.wire.team import MAX_TOKEN_DAYS
from tests.releases import stored
from tests.releases.surface import surface
from tests.serving.driving import Service
from tests.skyhop_cli import Skyhop
from tests.waiting import until

FOLDER = b"@FOLDER@"  # stands for the folder that it was made in
LOCAL = ("-y", "--infra", "local", "--workdir", ".")
DEPLOY = ("--deploy", "--host", "127.0.0.1", "--port", 0)
TOKEN_FILE = "alice.token"  # for the test: a state folder holds only its hash
BALANCER_PORT = 18473  # in no range from which the system or another test takes one


def node_folders(sky):
    return [NodeFolder(path.parent) for path in sorted(sky.home.path.glob("providers/local/**/lock"))]


def _use(sky):
    (sky.cwd / "data.txt").write_text("uploaded before\n")
    sky.run("launch", *LOCAL, "-c", "running", "cat data.txt")
    sky.run("exec", "running", "echo it fails; exit 3", code=100)
    sky.run("launch", *LOCAL, "-c", "stopped", "echo on its disk > kept.txt")
    sky.run("stop", "-y", "stopped")
    sky.run("jobs", "launch", *LOCAL, "-n", "ended", "echo it has ended")
    waits = f'echo waiting; [ -e {sky.cwd}/upgraded ] || sleep 600; cat data.txt; echo "secret: $WORD"'
    sky.run("jobs", "launch", *LOCAL, "-d", "-n", "open", "--secret", "WORD=sesame", waits)
    until(lambda: "waiting" in sky.run("jobs", "logs", "2", "--no-follow").out)


def link_python(sky):
    """Where the stored service looks for it."""
    (sky.cwd.parent / "python").symlink_to(sys.executable)


def _use_pool_and_service(sky):
    pool = sky.task(resources={"infra": "local"}, pool={"workers": 1}, setup="echo set up >~/mark")
    sky.run("jobs", "pool", "apply", "-y", "-p", "warm", pool)
    sky.run("jobs", "launch", "-y", "--pool", "warm", "cat ~/mark")
    link_python(sky)
    web = Service(sky, "web", infra="local")
    run = f'exec {sky.cwd.parent}/python replica.py "$SKYHOP_SERVE_PORT"'
    web.up(run=run, replicas=1, load_balancer={"port": BALANCER_PORT})
    web.settled(1, 1)


def _add_team(sky):
    """This encrypts the database too, with a key that serves nothing else. Returns a token."""
    sky.run("api", "start", *DEPLOY)
    sky.run("users", "add", "alice", "--role", "viewer", "--no-token")
    return sky.json("tokens", "create", "kept", "--user", "alice", "--days", MAX_TOKEN_DAYS)["token"]


def _add_rows_of_other_back_ends(sky):
    """`local` has neither volumes nor buckets, so these go straight into the store."""
    spec = VolumeSpec("disk", "k8s-pvc", "kubernetes", "absent", size_gb=5)
    volume = Volume(spec, "disk-1", Access({"KUBECONFIG": str(sky.cwd / "absent")}))
    bucket = Bucket("s3", "s3://kept", "kept", endpoint="https://store.invalid")
    with closing(Database.open(sky.home.path / "state.db", threaded=False)) as store:
        store.run_now(lambda db: volumes.save(db, volumes.NamedVolume(volume, "tester", 1, made=True)))
        store.run_now(lambda db: storage.save(db, storage.NamedStorage("kept", "tester", "s3", bucket, 1)))


def _dump(sky, top):
    """An encrypted value that names the folder could not be moved to another, so it is kept plain."""

    def movable(found):
        plain = encryption.decrypt(found[0])
        return plain.replace("'", "''") if top in plain else found[0]

    with closing(sqlite3.connect(sky.home.path / "state.db")) as db:
        return re.sub(rf"{encryption.PREFIX}[^']+", movable, "\n".join(db.iterdump())).encode()


def _pack(sky, top, path, token):
    def add(name, data, **fields):
        info = tarfile.TarInfo(name)
        info.size, info.mode = len(data), 0o600
        for field, value in fields.items():
            setattr(info, field, value)
        archive.addfile(info, io.BytesIO(data))

    def neutral(data):
        return data.replace(os.fsencode(top), FOLDER)

    with tarfile.open(path, "w:xz") as archive:
        add("state.sql", neutral(_dump(sky, top)))
        add(TOKEN_FILE, token.encode(), pax_headers={"mtime_ns": "0"})
        for each in [sky.home.path / "secret.key", *sorted(sky.home.path.glob("*/**/*"))]:
            name = str(each.relative_to(sky.home.path))
            if each.is_symlink() or name.startswith(("run/", "cache/", "ssh/")):
                continue
            if each.is_dir():
                add(name, b"", type=tarfile.DIRTYPE, mode=0o700)
            elif each.is_file():
                stat = each.stat()
                headers = {"mtime_ns": str(stat.st_mtime_ns)}  # a local node is known by one of these
                add(name, neutral(each.read_bytes()), mode=stat.st_mode & 0o777, pax_headers=headers)


def main():
    kept = Path(__file__).parent / skyhop.__version__
    if kept.exists():
        sys.exit(f"{kept} exists. A release is recorded once: raise the version first.")
    with tempfile.TemporaryDirectory() as top:
        draft = Path(top, "release")
        draft.mkdir()
        (draft / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface())))
        (draft / "stored.txt").write_text(stored.dumps(stored.stored_formats()))
        source = {"PYTHONPATH": os.environ["PYTHONPATH"]} if "PYTHONPATH" in os.environ else {}
        sky = Skyhop(Path(top), PATH="/usr/bin:/bin", **source)
        try:
            _use(sky)
            _use_pool_and_service(sky)
            token = _add_team(sky)
            sky.kill_server()
            encryption.use_key(keys.find(sky.home))
            _add_rows_of_other_back_ends(sky)
            _pack(sky, top, draft / "state.tar.xz", token)
        finally:
            sky.run("jobs", "cancel", "-y", "--all")
            sky.run("jobs", "pool", "down", "-y", "--all")
            sky.clean_up()
            for node in node_folders(sky):
                node.kill_all()
        shutil.move(draft, kept)


if __name__ == "__main__":
    main()

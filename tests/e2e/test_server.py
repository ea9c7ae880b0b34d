"""Starting, finding and stopping the local server."""

import os
import stat

from skyhop._version import __version__
from skyhop.client.local_server import is_running
from tests.e2e.scripts import ON_LOCAL, said
from tests.waiting import until

NAMED = "import socket; socket.gethostname = lambda: {!r}"
ITS_OWN_SOCKETS = """
connect = socket.socket.connect
socket.socket.connect = lambda self, path: connect(self, path + ".absent")
"""
ON_NFS = """
import pathlib
read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *args, **options: (
    "filer:/home / nfs4 rw 0 0" if str(path) == "/proc/mounts" else read_text(path, *args, **options)
)
"""


def pretending(folder, code):
    """An environment in which every Python process runs `code` first."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def test_twenty_first_commands_start_one_server(sky):
    commands = [sky.start("status", "-o", "json") for _ in range(20)]
    assert [(*command.communicate(), command.returncode) for command in commands] == [(b"[]\n", b"", 0)] * 20
    assert sky.run("api", "logs").out.count(" serves ") == 1
    assert stat.S_IMODE(os.stat(os.path.dirname(sky.home.address().socket)).st_mode) == 0o700


def test_an_older_server_is_restarted_and_its_jobs_go_on(sky, tmp_path, flags):
    older = pretending(tmp_path / "older", "import skyhop._version as v; v.__version__ = '0.0.0'")
    assert "not running" in sky.run("api", "status").out
    sky.run("launch", "-y", "-d", "-c", "dev", *ON_LOCAL, f"{flags.gate()}; echo done", env=older)
    assert sky.home.address().version == "0.0.0"
    assert sky.statuses() == {"dev": "UP"}
    newer = sky.home.address()
    assert newer.version == __version__
    flags.open()
    assert said(sky.run("logs", "dev", env=older)) == ["done"]
    assert str(newer.pid) in sky.run("api", "start").out
    assert "already using" in sky.run("api", "start", "--foreground", code=1).err


def test_a_home_on_a_network_disk(sky, tmp_path):
    sky.env |= pretending(tmp_path / "first", NAMED.format("login1") + ON_NFS)
    second = pretending(tmp_path / "second", NAMED.format("login2") + ON_NFS + ITS_OWN_SOCKETS)
    assert said(sky.run("launch", "-y", "-c", "dev", *ON_LOCAL, "echo hi")) == ["hi"]
    assert not sky.home.address().socket.startswith(str(sky.home.path))
    assert not list(sky.home.path.glob("state.db-[ws]*"))
    for command in ("status", "api stop"):
        assert "on host login1" in sky.run(*command.split(), env=second, code=1).err


def test_a_server_that_cannot_start_says_why(sky):
    sky.run("api", "start")
    sky.kill_server()
    for path in sky.home.path.glob("state.db*"):
        path.unlink()
    (sky.home.path / "state.db").write_text("not a database" * 100)
    assert "state.db" in sky.run("status", code=1, timeout=50).err
    (sky.home.path / "state.db").unlink()
    (sky.cwd / "file").touch()
    assert "SKYHOP_HOME" in sky.run("status", code=1, env={"SKYHOP_HOME": str(sky.cwd / "file/home")}).err


def test_stop_ends_the_server_whatever_the_machine_was_called(sky, tmp_path):
    assert "not running" in sky.run("api", "stop").out
    sky.run("api", "start", env=pretending(tmp_path / "before", NAMED.format("cafe-wifi")))
    assert "stopped" in sky.run("api", "stop").out
    until(lambda: not is_running(sky.home))
    assert sky.json("api", "info") == [{"name": "server", "status": "stopped"}]

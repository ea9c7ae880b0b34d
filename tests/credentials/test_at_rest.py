"""Made-up secrets are searched for in every file that a personal server and its nodes keep."""

import gzip
import re
import sqlite3
from contextlib import closing, suppress

import pytest

from skyhop.store import encryption
from tests.providers.kubernetes.test_kubeconfig import self_signed
from tests.skyhop_cli import Skyhop
from tests.waiting import until

KEY = {"SKYHOP_ENCRYPTION_KEY": "k" * 40}
LOCAL = ("-y", "--infra", "local")


def found_in(paths):
    found = set()
    for path in paths:
        with suppress(FileNotFoundError):
            if path.is_file():
                found |= {(str(path), each.decode()) for each in re.findall(rb"hush-\w+", path.read_bytes())}
    return found


def on_the_server(sky):
    nodes = sky.home.path / "providers/local"
    return found_in(path for path in sky.home.path.rglob("*") if nodes not in path.parents)


def decrypted(sky):
    """What someone who has the key can read in the rows."""
    encryption.use_key((sky.home.path / "secret.key").read_text().strip())
    with closing(sqlite3.connect(sky.home.path / "state.db")) as db:
        dump = re.sub(
            rf"{encryption.PREFIX}[^']+", lambda each: encryption.decrypt(each[0]), "".join(db.iterdump())
        )
    return set(re.findall(r"hush-\w+", dump))


@pytest.fixture(autouse=True)
def _key_is_put_back(monkeypatch):
    monkeypatch.setattr(encryption, "_cipher", None)


def test_no_secret_is_plain_while_in_use_and_none_is_left_after(sky):
    sky.env |= {
        "RUNPOD_API_KEY": "hush-cloud",
        "NO_PROXY": "*",
        "HTTPS_PROXY": "http://a:hush-cloud@127.0.0.1:1",
    }
    config = {"hooks": [{"run": "true", "events": ["down"]}]}
    login = {f"SKYPILOT_DOCKER_{part}": "hush-docker" for part in ("SERVER", "USERNAME", "PASSWORD")}
    wait = f"until [ -e {sky.cwd}/go ]; do sleep 0.1; done"
    task = sky.task(run=wait, envs={"HOOK_TOKEN": "hush-hook"}, secrets=login, config=config)
    sky.run("launch", *LOCAL, "-d", "-c", "dev", task, "--secret", "A=hush-task")
    sky.run("exec", "-d", "dev", "--secret", "A=hush-exec", "true")
    sky.run("jobs", "launch", *LOCAL, "-d", "--secret", "A=hush-managed", f"TOKEN=hush-inline; {wait}")
    sky.run("api", "backup", "saved.tgz")
    assert {"hush-task", "hush-managed", "hush-hook", "hush-cloud"} <= decrypted(sky)
    assert on_the_server(sky) == set()
    assert b"hush-" not in gzip.decompress((sky.cwd / "saved.tgz").read_bytes())

    (sky.cwd / "go").touch()
    sky.run("logs", "dev", "1")
    sky.run("logs", "dev", "2")
    sky.run("jobs", "logs", "1")
    # The hook has yet to run.
    until(lambda: {value for _, value in found_in(sky.home.path.rglob("*"))} == {"hush-hook"})
    sky.run("down", "-y", "dev")
    until(lambda: decrypted(sky) == {"hush-cloud"})  # for the sweep
    assert found_in(sky.home.path.rglob("*")) == set()


def test_a_service_and_a_pool_keep_theirs_encrypted_until_they_are_removed(sky):
    certificate, key = self_signed()
    (sky.cwd / "cert.pem").write_bytes(certificate)
    (sky.cwd / "key.pem").write_bytes(key)
    service = {
        "readiness_probe": {"path": "/", "headers": {"X-Key": "$PROBE"}},
        "tls": {"certfile": "cert.pem", "keyfile": "key.pem"},
        "load_balancer": {"auth_token": "$AUTH"},
        "ports": 8080,
    }
    task = sky.task(run="sleep 600", service=service, secrets={"PROBE": "hush-probe", "AUTH": "hush-auth"})
    sky.run("serve", "up", *LOCAL, "--async", "-n", "web", task)
    pool = sky.task("pool.yaml", pool={"workers": 1}, setup="true", secrets={"A": "hush-pool"})
    sky.run("jobs", "pool", "apply", *LOCAL, "-p", "few", pool)
    until(lambda: found_in(sky.home.path.rglob("*")))  # on a node
    assert decrypted(sky) == {"hush-probe", "hush-auth", "hush-pool"}
    assert on_the_server(sky) == set()
    assert key.splitlines()[1] not in b"".join(path.read_bytes() for path in sky.home.path.glob("state.db*"))

    sky.run("serve", "down", "-y", "web")
    sky.run("jobs", "pool", "down", "-y", "few")
    until(lambda: not decrypted(sky) and not found_in(sky.home.path.rglob("*")))


def make_plain(sky):
    """As an earlier release left it, with what it had deleted still in the file."""
    encryption.use_key((key := sky.home.path / "secret.key").read_text().strip())
    with closing(sqlite3.connect(sky.home.path / "state.db")) as db, db:
        db.execute("PRAGMA secure_delete=OFF")
        db.create_function("decrypt", 1, encryption.decrypt)
        db.execute("UPDATE clusters SET doc = decrypt(doc)")
        db.execute("INSERT INTO settings VALUES ('old', ?)", ["hush-deleted " * 5000])
        db.execute("DELETE FROM settings WHERE key != 'installation'")
    key.unlink()


def test_rows_open_through_an_upgrade_a_lost_key_a_move_and_a_teams_key(sky, tmp_path_factory):
    sky.run("launch", *LOCAL, "-c", "dev", env={"RUNPOD_API_KEY": "hush-cloud"})
    sky.run("api", "stop")
    make_plain(sky)
    assert {"hush-cloud", "hush-deleted"} <= {value for _, value in on_the_server(sky)}
    assert sky.statuses() == {"dev": "UP"}
    assert on_the_server(sky) == set()
    sky.run("api", "backup", "saved.tgz")
    sky.run("api", "stop")

    key = sky.home.path / "secret.key"
    assert key.stat().st_mode & 0o077 == 0
    key.rename(sky.cwd / "key")
    assert f"Put its key back as {key}" in sky.run("status", code=1).err
    assert not key.exists()
    (sky.cwd / "key").rename(key)

    moved = Skyhop(tmp_path_factory.mktemp("moved"))
    moved.run("api", "restore", sky.cwd / "saved.tgz")
    assert "hush-cloud" in decrypted(moved) and on_the_server(moved) == set()

    sky.env |= KEY
    sky.run("api", "start", "--deploy", "--host", "127.0.0.1", "--port", 0)
    sky.run("api", "backup", "teams.tgz")
    sky.run("api", "stop")
    key.unlink()
    assert sky.statuses() == {"dev": "UP"}
    assert "key is not here" in moved.run("api", "restore", "--replace", sky.cwd / "teams.tgz", code=1).err
    moved.run("api", "restore", "--replace", sky.cwd / "teams.tgz", env=KEY)

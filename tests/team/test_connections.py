"""A client and a team's server, with connections between them that are cut, slow or silent."""

import hashlib
import json
import os
import random
import signal
import subprocess
import tarfile
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.e2e.relay import Relay
from tests.team.proxy import proxy
from tests.team.servers import TeamServer, fetch
from tests.waiting import until

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    made = TeamServer(tmp_path_factory.mktemp("connections"), {"rbac": {"allow": ["local"]}})
    made.owner.run("launch", "-y", "-c", "dev", "--infra", "local", "true")
    yield made
    made.close()


@pytest.fixture
def relay(server):
    with Relay("127.0.0.1", urlsplit(server.url).port) as made:
        yield made


def behind(server, relay, **env):
    return server.client("admin", f"http://127.0.0.1:{relay.port}", **env)


def holds(server):
    return list(server.owner.home.path.glob("providers/local/**/holds/ssh.*"))


def start_upload(sky, size):
    """The command, which prints the hash of a new file, and that hash."""
    content = random.Random(sky.cwd.parent.name).randbytes(size)
    (sky.cwd / "big").write_bytes(content)
    command = sky.start("exec", "dev", "--workdir", ".", "--", "sha256sum big")
    return command, hashlib.sha256(content).hexdigest().encode()


def output_of(command):
    with command:
        out, err = command.communicate(timeout=150)
    assert command.returncode == 0, err
    return out


def at_bytes(relay, marks, fault):
    """Has `fault` happen as the bytes that went up pass each mark, which it takes from `marks`."""

    def check(data, is_up):
        if is_up and marks and relay.bytes_up >= marks[0]:
            del marks[0]
            fault()

    relay.before_passing = check


def lose_the_reply(relay, to, fault):
    """Once, for the request that holds `to`. The list that is returned gets an item then."""
    asked, lost = [], []

    def check(data, is_up):
        if is_up and to in data:
            asked.append(data)
        elif asked and not is_up and not lost:
            lost.append(data)
            fault()

    relay.before_passing = check
    return lost


def test_an_upload_resumes_within_one_file(server, relay):
    at_bytes(relay, marks := [6 * MIB, 12 * MIB, 18 * MIB], relay.cut)
    command, digest = start_upload(behind(server, relay), 24 * MIB)
    assert digest in output_of(command)
    assert not marks
    assert relay.bytes_up < 30 * MIB  # starting again each time would make it 42


def test_after_ctrl_c_the_files_that_arrived_are_not_sent_again(server, relay):
    sky, has_passed, interrupted = behind(server, relay), [], threading.Event()
    for number in range(16):
        (sky.cwd / str(number)).write_bytes(os.urandom(MIB))
    at_bytes(relay, [12 * MIB], lambda: has_passed.append(True) or (interrupted.wait() and relay.cut()))
    packs = server.owner.home.path / "files"
    with sky.start("exec", "dev", "--workdir", ".", "true") as first:
        until(lambda: has_passed and sum(each.stat().st_size for each in packs.glob("scratch/*")) > 10 * MIB)
        first.send_signal(signal.SIGINT)
        first.wait()
        interrupted.set()
    until(lambda: "skyhop_http_requests_open 1.0\n" in metrics(server))
    before = relay.bytes_up
    sky.run("exec", "dev", "--workdir", ".", "true")
    assert relay.bytes_up - before < 8 * MIB


def test_a_call_whose_reply_is_lost_is_not_run_again(server, relay):
    before = len(server.call("admin", "GET", "tokens")[1])
    lost = lose_the_reply(relay, b"POST /api/v1/tokens", relay.cut)
    made = behind(server, relay).run("tokens", "create").out
    assert json.loads(lost[0].partition(b"\r\n\r\n")[2] or '{"token": ""}')["token"] in made
    assert len(server.call("admin", "GET", "tokens")[1]) == before + 1


def test_a_calls_reply_goes_only_to_its_own_login(server):
    server.add_user("bob")
    named = {"X-Skyhop-Call": "the-same-id"}
    first = server.call("admin", "POST", "tokens", {}, named)
    assert server.call("admin", "POST", "tokens", {}, named) == first
    assert server.call("bob", "POST", "tokens", {}, named)[1]["token"] != first[1]["token"]
    assert server.call(None, "POST", "tokens", {}, named)[0] == 401


def test_a_backup_that_is_cut_starts_again(server, relay):
    (ballast := server.owner.home.path / "files" / "ballast").write_bytes(os.urandom(16 * MIB))
    passed = []

    def cut_once(data, is_up):
        passed.append(len(data))
        if sum(passed) - len(data) < MIB <= sum(passed):
            relay.cut()

    relay.before_passing = cut_once
    sky = behind(server, relay)
    sky.run("api", "backup", "saved.tgz")
    with tarfile.open(sky.cwd / "saved.tgz") as archive:
        assert archive.extractfile("home/files/ballast").read() == ballast.read_bytes()
    ballast.unlink()


@pytest.mark.slow
def test_every_kind_of_command_gets_past_a_silent_connection(server, tmp_path):
    """All at once, since each has to wait the silence out."""
    with ExitStack() as stack:

        def apart():
            relay = stack.enter_context(Relay("127.0.0.1", urlsplit(server.url).port))
            return relay, behind(server, relay)

        relay, sky = apart()
        shell = stack.enter_context(sky.start("ssh", "dev", "--", "echo $$; exec sleep 1000"))
        program = int(shell.stdout.readline())
        relay.silence()

        relay, sky = apart()
        relay.idle_limit_s = 15
        quiet = stack.enter_context(sky.start("ssh", "dev", "--", "cat", stdin=subprocess.PIPE))

        relay, sky = apart()
        lost = lose_the_reply(relay, b"GET /api/v1/clusters", relay.silence)
        status = stack.enter_context(sky.start("status", "--all-users"))

        relay, sky = apart()
        script = f"echo one; until [ -e {tmp_path}/go ]; do sleep 0.2; done; echo two"
        follower = stack.enter_context(sky.start("exec", "dev", "--", script))
        until(lambda: follower.stdout.readline().endswith(b"one\n"))
        relay.silence(swallow=True)
        (tmp_path / "go").touch()

        uploads, sky = apart()
        at_bytes(uploads, marks := [8 * MIB], uploads.silence)
        upload, digest = start_upload(sky, 16 * MIB)
        stack.enter_context(upload)

        assert b"dev" in output_of(status) and lost
        assert output_of(follower).splitlines()[0].endswith(b"two")
        assert digest in output_of(upload) and not marks
        assert uploads.bytes_up < 18 * MIB
        assert shell.wait(60) == 255 and b"was silent" in shell.stderr.read()
        until(lambda: not os.path.exists(f"/proc/{program}"))
        assert quiet.communicate(b"still here")[0] == b"still here"
    until(lambda: not holds(server))


@pytest.mark.slow
def test_a_suspended_client_loses_nothing_and_does_not_hold_off_autostop(server, relay):
    sky = behind(server, relay)
    sky.run("exec", "dev", "-d", "--", "seq 2000000")
    server.owner.wait_for_job("dev", max(server.owner.job_statuses("dev")), "SUCCEEDED")
    with (
        sky.start("logs", "dev", "--tail", 0) as paged,
        sky.start("ssh", "dev", "cat", stdin=subprocess.PIPE) as shell,
    ):
        until(lambda: holds(server))
        shell.send_signal(signal.SIGSTOP)
        until(lambda: not holds(server))
        shell.send_signal(signal.SIGCONT)
        until(lambda: holds(server))
        assert shell.communicate(b"still here")[0] == b"still here"
        # The server drops the reader that takes nothing, which leaves only the call that asks.
        until(lambda: "skyhop_http_requests_open 1.0\n" in metrics(server), timeout=120, interval=1)
        numbers = [line.split()[-1] for line in output_of(paged).splitlines() if b"SUCCEEDED" not in line]
        assert numbers == [b"%d" % number for number in range(1, 2_000_001)]


def metrics(server):
    return fetch(
        f"{server.url}/metrics", headers={"Authorization": f"Bearer {server.tokens['admin']}"}
    ).body.decode()


@pytest.mark.slow
def test_a_slow_upload_is_not_taken_for_a_dead_one(server, relay):
    relay.bytes_per_s = 40_000
    command, digest = start_upload(behind(server, relay), 2 * MIB)
    assert digest in output_of(command)
    assert relay.bytes_up < 2.1 * MIB


@pytest.mark.slow
def test_through_tls_and_a_proxy_that_swallows_what_it_is_sent(server, tmp_path):
    with proxy(server.url, tmp_path) as (url, certificate), Relay("127.0.0.1", urlsplit(url).port) as relay:
        url = url.replace(str(urlsplit(url).port), str(relay.port))
        sky = server.client("admin", url, SSL_CERT_FILE=certificate)
        with sky.start("port-forward", "dev", f":{urlsplit(server.url).port}") as forward:
            port = int(forward.stdout.readline().split()[1].partition(b":")[2])
            [first] = holds(server)
            at_bytes(relay, marks := [8 * MIB], lambda: relay.silence(swallow=True))
            command, digest = start_upload(sky, 16 * MIB)
            assert digest in output_of(command) and not marks
            assert relay.bytes_up < 18 * MIB
            until(lambda: holds(server) and first not in holds(server))
            assert fetch(f"http://127.0.0.1:{port}/api/v1/live").status == 200
            forward.terminate()

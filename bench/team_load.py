"""A team's server under load: many clients follow logs while others ask for the status.

The clients are coroutines of this process, which send what the command sends, over TCP with a token each.
"""

import asyncio
import json
import random
import secrets
import statistics
import time
from contextlib import asynccontextmanager

from bench import Row, at_most
from bench._kube import on_kubernetes
from bench.jobs_at_scale import cpu_s
from skyhop.wire import listening
from tests.waiting import until

FOLLOWERS, CALLERS, CLUSTERS = 200, 50, 10
LINES_PER_S = 10
PHASE_S = 12
# Each caller's pause between two calls. The command takes about 0.15 s to start, so no loop of it is quicker
# than that. With no pause all of them wait at all times, which shows how many the server can answer.
PACES = (("1 s apart", 1, at_most(200)), ("0.15 s apart", 0.15, at_most(200)), ("no pause", 0, None))
# `skyhop status --all-users` makes these calls, each on a connection of its own.
STATUS = ("clusters?refresh=False&all_users=True&gone=True", "jobs/in-use")
# It waits with `read`, since starting `sleep` so often would take much of this machine from the server.
JOB = (
    f"exec 3<> <(:); while :; do printf 'tick %0100d\\n' $SECONDS; read -t {1 / LINES_PER_S} -u 3 || :; done"
)
ADMIN_TOKEN = f"sky_{secrets.token_hex(20)}"


class Server:
    def __init__(self, port):
        self._port = port

    @asynccontextmanager
    async def open(self, token, path, body=None):
        content = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'GET' if body is None else 'POST'} /api/v1/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"Authorization: Bearer {token}\r\nContent-Length: {len(content)}\r\nConnection: close\r\n\r\n"
        )
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(head.encode() + content)
            if not (answer := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"{path}: {answer!r} {await reader.read()!r}")
            yield reader
        finally:
            writer.close()

    async def call(self, token, path, body=None):
        async with self.open(token, path, body) as reader:
            return await reader.read()

    async def new_viewer(self, name):
        """A token of theirs. A viewer sees every cluster, so their status is the longest."""
        await self.call(ADMIN_TOKEN, "users", {"name": name, "role": "viewer"})
        return json.loads(await self.call(ADMIN_TOKEN, "tokens", {"user": name}))["token"]


def rows(options):
    with on_kubernetes() as (sky, _):
        sky.run("api", "stop")
        deploy = ("api", "start", "--deploy", "--host", "127.0.0.1", "--port", 0)
        sky.run(*deploy, env={"SKYHOP_ADMIN_TOKEN": ADMIN_TOKEN})
        size = ("--infra", "k8s", "--cpus", 0.01, "--memory", 0.05)
        for number in range(CLUSTERS):
            sky.run("launch", "-y", "-d", "-c", f"talker-{number}", *size, JOB)
        until(lambda: list(sky.statuses().values()) == ["UP"] * CLUSTERS)
        yield from asyncio.run(measure(sky, Server(listening.load(sky.home).port)))


async def measure(sky, server):
    tokens = [await server.new_viewer(f"viewer-{number}") for number in range(FOLLOWERS + CALLERS)]
    lines, found = [0] * FOLLOWERS, []
    name, pid = f"{FOLLOWERS} follow, {CALLERS} call status", sky.home.address().pid
    async with asyncio.TaskGroup() as group:
        followers = [group.create_task(follow(server, tokens[n], n, lines)) for n in range(FOLLOWERS)]
        async with asyncio.timeout(60):
            while not all(lines):
                await asyncio.sleep(0.1)
        for pace, pause_s, target in PACES:
            lines_before, cpu_before = lines.copy(), cpu_s(pid)
            asking = [ask(server, token, pause_s) for token in tokens[FOLLOWERS:]]
            taken = [seconds for each in await asyncio.gather(*asking) for seconds in each]
            slowest = min(after - before for before, after in zip(lines_before, lines, strict=True))
            if slowest < PHASE_S * LINES_PER_S / 2:
                raise RuntimeError(f"A follower got only {slowest} lines in {PHASE_S} s.")
            p99_ms = 1000 * statistics.quantiles(taken, n=100)[-1]
            found += [
                Row(f"{name}, {pace}: p99", p99_ms, target=target, unit="ms"),
                Row("  statuses answered", len(taken) / PHASE_S, unit="/s"),
                Row("  the server's CPU", 100 * (cpu_s(pid) - cpu_before) / PHASE_S, unit="%"),
            ]
        found.append(Row(f"{name}: memory", sky.server_mib(), target=at_most(400), unit="MiB"))
        for follower in followers:
            follower.cancel()
    return found


async def follow(server, token, number, lines):
    log = json.loads(await server.call(token, f"clusters/talker-{number % CLUSTERS}/log"))
    async with server.open(token, f"logs/{log['cluster_id']}/{log['name']}?follow=True&tail=1") as reader:
        while data := await reader.read(1 << 16):
            lines[number] += data.count(b"tick")
    raise RuntimeError("A followed log ended.")


async def ask(server, token, pause_s):
    """The seconds that each status took."""
    taken, end = [], time.perf_counter() + PHASE_S
    await asyncio.sleep(random.Random(token).random() * pause_s)
    while (started := time.perf_counter()) < end:
        for path in STATUS:
            await server.call(token, path)
        taken.append(time.perf_counter() - started)
        await asyncio.sleep(pause_s)
    return taken

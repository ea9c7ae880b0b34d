"""The tests that every provider must pass, built in or not. They use the provider's interface alone.

    class TestMine(ProviderContract):
        @pytest.fixture
        def subject(self):
            return Subject(MyProvider, Access(env=...))

Needs pytest. Nodes need `sh` and the usual tools; the test of `forward` also needs `Subject.echo_server`.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
import random
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec
import pytest

from skyhop.node.channel import Channel
from skyhop.placement.plan import ClusterPlan
from skyhop.providers.base import Phase, Stoppable
from skyhop.providers.contract_bench import Bench, Result, Subject, drain, open_bench, owned_by
from skyhop.spec.errors import ProviderError
from skyhop.spec.types import ResourceSpec

__all__ = ["Bench", "ProviderContract", "Result", "Subject", "open_bench"]


async def _read_until(channel: Channel, mark: bytes) -> bytes:
    seen = b""
    while mark not in seen:
        part = await channel.read()
        assert part, f"the output ended without {mark!r}: {seen!r}"
        seen += part
    return seen


def _case(test: Callable[[Any, Bench], Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Runs a coroutine as a plain test, so that no pytest plugin is needed."""

    def run(self: object, subject: Subject, tmp_path: Path) -> None:
        async def main() -> None:
            async with open_bench(subject, tmp_path / "provider") as bench:
                await test(self, bench)
            left = asyncio.all_tasks() - {asyncio.current_task()}
            assert not [task for task in left if not task.cancelling()], "tasks outlive `close`"

        asyncio.run(main())

    functools.update_wrapper(run, test, assigned=("__name__", "__qualname__", "__doc__"))
    delattr(run, "__wrapped__")  # pytest would take the fixtures from the wrapped signature
    return run


class ProviderContract:
    """Subclass this under a name that pytest collects, with a fixture `subject`."""

    @_case
    async def test_it_is_enabled_and_makes_offers(self, bench: Bench) -> None:
        provider, access = bench.provider, bench.subject.access
        result = await provider.check(access)
        assert (result.name, result.status) == (provider.name, "enabled"), result
        assert provider.honours <= {*ResourceSpec.__struct_fields__, *ClusterPlan.__struct_fields__}
        offers = await provider.offers(access, provider.regions(access, bench.subject.resources.region)[0])
        assert {offer.provider for offer in offers} == {provider.name}

    @_case
    async def test_preparing_and_rendering_create_nothing(self, bench: Bench) -> None:
        plan = await bench.plan(2)
        objects = bench.provider.render(plan)
        assert objects and msgspec.json.encode(objects) == msgspec.json.encode(bench.provider.render(plan))
        assert await bench.prepare(plan) == plan
        assert await bench.provider.observe(plan) == {}
        assert not await bench.provider.list(plan)
        assert await bench.provider.delete(plan, owned_by(plan))

    @_case
    async def test_ensure_makes_only_what_is_missing(self, bench: Bench) -> None:
        plan = await bench.plan(2)
        assert await bench.provider.observe(plan) == {}
        first = await bench.running(plan, [1])
        assert set(first) == {1}
        await bench.restart()
        await asyncio.gather(*(bench.provider.ensure(plan, [0, 1]) for _ in range(3)))
        assert set(await bench.provider.observe(plan)) == {0, 1}, "what was just made must not look absent"
        both = await bench.running(plan)
        assert both[1].uid == first[1].uid
        assert all(node.ip and node.root for node in both.values())
        assert await bench.provider.observe(plan, fresh=True) == both

        await bench.remove(plan, ranks=[1])
        assert await bench.until(plan, lambda nodes: 1 not in nodes) == {0: both[0]}
        again = await bench.running(plan)
        assert again[0].uid == both[0].uid and again[1].uid != both[1].uid

    @_case
    async def test_deletion_takes_one_generation_of_one_installation(self, bench: Bench) -> None:
        old = await bench.plan()
        new = await bench.plan(cluster_id=old.cluster_id, generation=2)
        async with open_bench(bench.subject, bench._host.state_dir.with_name("other")) as other:
            foreign = await other.plan(cluster_id=old.cluster_id)
            await asyncio.gather(bench.running(old), other.running(foreign))
            await bench.running(new)
            assert set(await bench.provider.list(new)) == {owned_by(old), owned_by(new)}

            await bench.remove(new, owned_by(old))  # as a sweep does, which has no plan for a stray
            assert set(await bench.provider.list(new)) == {owned_by(new)}
            assert await bench.provider.observe(old, fresh=True) == {}
            assert await bench.provider.delete(old, owned_by(old))
            assert (await bench.provider.observe(new, fresh=True))[0].phase is Phase.RUNNING
            assert (await other.provider.observe(foreign, fresh=True))[0].phase is Phase.RUNNING

    @_case
    async def test_exec_carries_arguments_bytes_and_exit_codes(self, bench: Bench) -> None:
        plan = await bench.plan()
        await bench.running(plan)
        assert await bench.run(plan, "sh", "-c", "echo out; echo err >&2; exit 7") == (7, b"out\n", b"err\n")

        words = ["a b", "", "$(id) $$ `id`", "'\"\\", "x\ny", "é世界", "&a=b;c+d%20#", "*"]
        echoed = await bench.run(plan, "sh", "-c", 'for word; do printf "%s|" "$word"; done', "sh", *words)
        assert echoed.stdout.decode() == "".join(f"{word}|" for word in words)

        data = random.Random(0).randbytes(8 * 2**20)  # more than any buffer on the way
        code, copy, _ = await bench.run(plan, "cat", stdin=data)
        assert (code, hashlib.sha256(copy).digest()) == (0, hashlib.sha256(data).digest())

        many = await asyncio.gather(*(bench.run(plan, "echo", str(n)) for n in range(8)))
        assert [result.stdout for result in many] == [b"%d\n" % n for n in range(8)]

    @_case
    async def test_exec_is_interactive_and_may_have_a_terminal(self, bench: Bench) -> None:
        plan = await bench.plan()
        await bench.running(plan)
        channel = await bench.provider.exec(plan, 0, ["cat"])
        await channel.write(b"ping\n")
        assert await _read_until(channel, b"\n") == b"ping\n"
        await channel.close()
        await channel.close()

        script = 'until [ "$(stty size)" = "31 97" ]; do sleep 0.05; done; echo sized; read -r n; exit $n'
        terminal = await bench.provider.exec(plan, 0, ["sh", "-c", script], tty=True)
        await terminal.resize(97, 31)
        await _read_until(terminal, b"sized")
        await terminal.write(b"3\n")
        await drain(terminal.read)
        assert await terminal.wait() == 3
        await terminal.close()

    @_case
    async def test_forward_reaches_the_nodes_loopback(self, bench: Bench) -> None:
        if bench.subject.echo_server is None:
            pytest.skip("the subject has no echo server")
        plan = await bench.plan()
        await bench.running(plan)
        argv, port = bench.subject.echo_server()
        data = random.Random(1).randbytes(100_000)

        async def echo() -> bytes:
            stream = await bench.provider.forward(plan, 0, port)
            try:
                await stream.write(data)
                received = b""
                while len(received) < len(data) and (part := await stream.read()):
                    received += part
                return received
            finally:
                await stream.close()

        with pytest.raises(ProviderError):
            await echo()
        server = await bench.provider.exec(plan, 0, argv)
        async with asyncio.timeout(bench.subject.timeout_s):
            while isinstance(
                answer := (await asyncio.gather(echo(), return_exceptions=True))[0], ProviderError
            ):
                await asyncio.sleep(0.05)
        assert answer == data
        await server.close()

    @_case
    async def test_a_node_that_ends_is_reported_and_stays_ended(self, bench: Bench) -> None:
        plan = await bench.plan()
        node = (await bench.running(plan))[0]
        await bench.retire(plan, node.root)
        await bench.restart()
        await bench.provider.ensure(plan, [0])
        after = (await bench.provider.observe(plan, fresh=True))[0]
        assert (after.uid, after.phase, after.failure) == (node.uid, Phase.EXITED, None)
        assert b"autodown" in b"".join([part async for part in bench.provider.last_report(plan, 0)])
        with pytest.raises(ProviderError):
            await bench.run(plan, "true")

        await bench.remove(plan)
        assert not await bench.provider.list(plan)
        with pytest.raises(ProviderError):
            await bench.run(plan, "true")

    @_case
    async def test_a_stopped_node_keeps_its_disk(self, bench: Bench) -> None:
        provider = bench.provider
        if not isinstance(provider, Stoppable):
            pytest.skip("its nodes cannot stop")
        plan = await bench.plan()
        before = (await bench.running(plan))[0]
        written = await bench.run(plan, "sh", "-c", 'mkdir -p "$1"; echo kept >"$1/proof"', "sh", before.root)
        assert written.code == 0, written
        await provider.stop(plan)
        await provider.stop(plan)
        await bench.until(plan, lambda nodes: nodes[0].phase is Phase.EXITED)
        await provider.start(plan, [0])
        after = (await bench.until(plan, lambda nodes: nodes[0].phase is Phase.RUNNING))[0]
        assert after.uid != before.uid
        proof = await bench.run(plan, "cat", f"{after.root}/proof")
        assert proof.stdout == b"kept\n", proof

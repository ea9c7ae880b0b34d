import asyncio
import secrets

import pytest

from skyhop.providers.base import Phase
from skyhop.providers.contract import ProviderContract, Subject, open_bench
from skyhop.providers.slurm import SlurmProvider

pytestmark = pytest.mark.lab

_ECHO = """
$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 1)->accept;
syswrite($s, $b) while sysread($s, $b, 65536);
"""


def _echo_server():
    port = 20000 + secrets.randbelow(10000)
    return ["perl", "-MIO::Socket::INET", "-e", _ECHO, str(port)], port


class TestThroughTheLoginNode(ProviderContract):
    test_a_stopped_node_keeps_its_disk = None  # an allocation cannot stop

    @pytest.fixture
    def subject(self, slurm, tmp_path):
        return Subject(SlurmProvider, slurm.access(tmp_path), echo_server=_echo_server)

    def test_ensure_makes_only_what_is_missing(self, subject, slurm, tmp_path):
        """An allocation's nodes come and go together, so this differs from the contract's."""

        async def main():
            async with open_bench(subject, tmp_path / "provider") as bench:
                plan = await bench.plan(2)
                assert await bench.provider.observe(plan) == {}
                first = await bench.running(plan, [1])
                await bench.restart()
                await asyncio.gather(*(bench.provider.ensure(plan, [0, 1]) for _ in range(3)))
                both = await bench.running(plan)
                assert both[1].uid == first[1].uid != both[0].uid
                assert {node.ip for node in both.values()} == {"172.27.0.11", "172.27.0.12"}
                assert await bench.provider.observe(plan, fresh=True) == both
                assert len(slurm.jobs(plan.backend_name, "all")) == 1

                await bench.remove(plan, ranks=[1])
                assert await bench.provider.observe(plan) == {}
                again = await bench.running(plan)
                assert all(node.phase is Phase.RUNNING for node in again.values())
                assert not {node.uid for node in again.values()} & {node.uid for node in both.values()}

        asyncio.run(main())


@pytest.mark.slow
class TestOnTheLoginNode(TestThroughTheLoginNode):
    @pytest.fixture
    def subject(self, slurm, tmp_path):
        return Subject(SlurmProvider, slurm.access(tmp_path, local=True), echo_server=_echo_server)

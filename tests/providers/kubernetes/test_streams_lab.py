"""Kubernetes answers the pings by which a quiet stream is told from a silent one."""

import pytest

from skyhop.providers.contract import drain
from skyhop.providers.kubernetes.client import streams
from tests.providers.kubernetes.plans import plan_for
from tests.providers.kubernetes.test_ports_lab import serve

pytestmark = pytest.mark.lab


async def test_quiet_and_blocked_streams_are_not_taken_for_silent(bench, monkeypatch):
    plan = await plan_for(bench)
    await serve(bench, plan, 80)
    monkeypatch.setattr(streams, "_PING_S", 0.7)
    quiet = await bench.provider.exec(plan, 0, ["sh", "-c", "until [ -e /go ]; do sleep 0.1; done"])
    await quiet.write_eof()
    port = await bench.provider.forward(plan, 0, 80)

    blocked = await bench.run(plan, "sh", "-c", "sleep 5; wc -c; touch /go", stdin=bytes(30 << 20))

    assert int(blocked.stdout) == 30 << 20
    assert await quiet.wait() == 0
    await port.write(b"GET / HTTP/1.0\r\n\r\n")
    assert b"page 80" in await drain(port.read)
    await quiet.close()
    await port.close()

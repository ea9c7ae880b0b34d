"""Which proxy a request takes."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from skyhop.net.proxy import proxy_for
from skyhop.placement.plan import Access
from skyhop.providers.vm import Rest


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("https://api.corp.test", "", False),
        ("https://api.corp.test", "other, .corp.test", True),
        ("https://corp.test", ".corp.test", True),
        ("https://api.corp.test", "corp.test:443", True),
        ("https://api.corp.test", "corp.test:80,rp.test", False),
        ("https://10.1.2.3:6443", "10.0.0.0/8", True),
        ("https://[fd00::1]", "*", True),
        ("https://127.0.0.1", "", True),
        ("http://api.corp.test", "", True),
    ],
)
def test_proxy_rules(server, no_proxy, direct):
    env = {"https_proxy": "proxy.test:3128", "NO_PROXY": no_proxy}
    assert proxy_for(server, env) == (None if direct else "http://proxy.test:3128")
    assert proxy_for(server, env, configured="socks5://own.test:1") == "socks5://own.test:1"


def test_a_variable_in_both_cases():
    env = {"https_proxy": "lower.test", "HTTPS_PROXY": "upper.test"}
    assert proxy_for("https://a.test", env) == "http://lower.test"
    assert proxy_for("https://a.test", env, upper_case_first=True) == "http://upper.test"


def test_a_bad_proxy_is_not_quoted():
    with pytest.raises(ValueError, match="the proxy must be") as refused:
        proxy_for("https://a.test", {"https_proxy": "ftp://me:hush@proxy.test"})
    assert "hush" not in str(refused.value)


@pytest.mark.anyio
async def test_a_cloud_is_asked_through_the_callers_proxy():
    async def echo(request):
        return web.json_response(request.raw_path)

    async with RawTestServer(echo, host="127.0.0.1") as proxy:
        rest = Rest("Acme", Access({"HTTP_PROXY": f"127.0.0.1:{proxy.port}"}))
        reply = await rest.call("GET", "http://cloud.test/machines")
        await rest.close()
    assert reply.body == "http://cloud.test/machines"

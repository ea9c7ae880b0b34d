"""Tokens, sessions, roles, rates and the audit log."""

import asyncio
import re
import time

import pytest

from skyhop._version import __version__
from skyhop.server.auth.team import RateLimiter
from skyhop.wire import versions
from tests.team.inside import ended, serving
from tests.team.walks import core
from tests.waiting import eventually


class Clock:
    ahead_s = 0

    def __call__(self):
        return time.time() + self.ahead_s


async def test_a_token_is_stored_hashed_expires_and_can_be_revoked(tmp_path):
    clock = Clock()
    async with serving(tmp_path, clock=clock) as server:
        short, long = [
            await server.ok("admin", "POST", "tokens", {"user": "Bob", "days": d}) for d in (0.1, 0.5)
        ]
        assert (await server.ok(short["token"], "GET", "me"))["name"] == "bob"
        stored = b"".join(path.read_bytes() for path in server.ctx.home.path.glob("state.db*"))
        assert short["token"][4:].encode() not in stored
        assert "sky_" not in (await server.call("admin", "GET", "tokens?all_users=true")).text
        clock.ahead_s = 0.2 * 86400
        assert "expired" in await server.refused(401, short["token"], "GET", "me")
        await server.ok(long["token"], "GET", "me")
        await server.ok("bob", "DELETE", f"tokens/{long['record']['id']}")
        assert "revoked" in await server.refused(401, long["token"], "GET", "me")


async def test_the_name_that_a_remote_caller_claims_counts_for_nothing(tmp_path):
    async with serving(tmp_path) as server:
        claim = {"X-Skyhop-User": "admin", "X-Forwarded-For": "/run/server.sock"}
        await server.refused(401, "nobody", "GET", "me", headers=claim)
        assert (await server.ok("bob", "GET", "me", headers=claim))["name"] == "bob"


async def test_a_new_role_and_a_removal_hold_at_once_and_an_admin_is_always_left(tmp_path):
    async with serving(tmp_path) as server:
        await server.refused(403, "bob", "GET", "audit")
        await server.ok("admin", "PUT", "users/bob/role", {"role": "admin"})
        await server.ok("bob", "DELETE", "users/admin")
        await server.refused(401, "admin", "GET", "me")
        assert "last admin" in await server.refused(400, "bob", "PUT", "users/bob/role", {"role": "user"})
        assert "last admin" in await server.refused(400, "bob", "DELETE", "users/bob")
        await server.ok("bob", "POST", "users", {"name": "admin"})
        await server.refused(401, "admin", "GET", "me")


@pytest.mark.parametrize("name", ["", "a b", "a/b", "a\x00", "é", "x" * 129, "ALICE"])
async def test_a_name_that_is_odd_or_taken_is_refused(tmp_path, name):
    async with serving(tmp_path) as server:
        assert re.search(
            "cannot be|already", await server.refused(400, "admin", "POST", "users", {"name": name})
        )


async def test_revoking_a_token_ends_the_log_that_it_follows(tmp_path):
    async with serving(tmp_path) as server:
        await server.seed(core.seed)
        theirs, admins = [
            asyncio.create_task(server.call(user, "GET", "logs/a11ce/1?follow=true"))
            for user in ("alice", "admin")
        ]

        async def both_follow():
            return len(server.team.streams) == 2

        await eventually(both_follow)
        [token] = await server.ok("alice", "GET", "tokens")
        await server.ok("admin", "DELETE", f"tokens/{token['id']}")
        assert await ended(theirs) and not admins.done()
        admins.cancel()


async def _session(server, **login):
    reply = await server.call("nobody", "POST", "login/session", login)
    assert reply.status == 200, reply.text
    cookie = reply.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie
    return {"cookie": cookie.partition(";")[0], "x-skyhop-csrf": reply.json["csrf"]}


async def test_a_session_needs_its_csrf_value_and_its_own_site_and_ends_with_its_token(tmp_path):
    async with serving(tmp_path) as server:
        session = await _session(server, token=server.tokens["bob"])
        cookie, secret = {"cookie": session["cookie"]}, session["cookie"].partition("=")[2]
        await server.ok("nobody", "GET", "me", headers={**session, "origin": "http://127.0.0.1:1"})
        await server.ok("nobody", "GET", f"me?csrf={session['x-skyhop-csrf']}", headers=cookie)
        await server.refused(401, "nobody", "GET", "me", headers=cookie)
        await server.refused(401, secret, "GET", "me")
        await server.refused(401, "nobody", "POST", "login/session", {"token": secret})
        for origin in ("http://127.0.0.1:2", "https://other.example", "null"):
            await server.refused(403, "nobody", "GET", "me", headers={**session, "origin": origin})
        token = next(each for each in await server.ok("bob", "GET", "tokens") if each["name"] == "test")
        await server.ok("bob", "DELETE", f"tokens/{token['id']}")
        await server.refused(401, "nobody", "GET", "me", headers=session)


async def test_a_local_servers_port_admits_only_a_browser_with_a_fresh_code(tmp_path):
    clock = Clock()
    async with serving(tmp_path, listening=None, clock=clock) as server:
        await server.refused(401, "nobody", "GET", "clusters")
        code, late = [(await server.ok("socket", "POST", "login/link"))["code"] for _ in range(2)]
        session = await _session(server, code=code)
        await server.refused(401, "nobody", "POST", "login/session", {"code": code})
        assert (await server.ok("nobody", "GET", "me", headers=session))["is_team"] is False
        await server.refused(403, "nobody", "GET", "me", headers={**session, "host": "rebound.example:1"})
        assert "--deploy" in await server.refused(400, "socket", "POST", "users", {"name": "a"})
        await server.ok("nobody", "POST", "logout", headers=session)
        await server.refused(401, "nobody", "GET", "me", headers=session)
        clock.ahead_s = 121
        await server.refused(401, "nobody", "POST", "login/session", {"code": late})


async def test_the_audit_log_has_changes_refusals_and_logins_but_no_reads_or_secrets(tmp_path):
    async with serving(tmp_path) as server:
        await server.seed(core.seed)
        down = {"caller": {"request_id": "a-request"}, "cluster_name": "alices"}
        await server.call("bob", "POST", "clusters/down", down)
        await server.call("bob", "GET", "clusters/alices/jobs")
        await server.call("alice", "GET", "clusters")
        await server.call("alice", "POST", "clusters/down", down)
        await server.call("nobody", "POST", "clusters/down", down)
        await server.call("nobody", "POST", "login/session", {"token": "sky_wrong"})
        entries = await server.ok("admin", "GET", "audit")
        assert [(e["user_name"], e["action"], e["subject"], e["status"]) for e in entries] == [
            ("", "POST /api/v1/login/session", "", 401),
            ("alice", "POST /api/v1/clusters/down", "alices", 200),
            ("bob", "GET /api/v1/clusters/alices/jobs", "", 403),
            ("bob", "POST /api/v1/clusters/down", "alices", 403),
        ]
        assert await server.ok("admin", "GET", f"audit?user=bob&before={entries[2]['id']}") == entries[3:]


async def test_a_request_id_is_no_way_to_anothers_request(tmp_path):
    async with serving(tmp_path) as server:
        await server.seed(core.seed)
        call = {"caller": {"request_id": "alices-request"}, "cluster_name": "bobs", "task": {}}
        await server.refused(403, "bob", "POST", "clusters/launch", call)
        await server.refused(404, "bob", "GET", "requests/al/progress")
        assert "alices" not in await server.refused(404, "bob", "GET", "clusters/alicez/story")


async def test_one_user_past_the_rate_holds_up_nobody_else(tmp_path):
    config = {"api_server": {"requests_per_second": 1}}
    async with serving(tmp_path, config, clock=lambda: 2.0**30) as server:
        assert [(await server.call("bob", "GET", "me")).status for _ in range(11)] == [200] * 10 + [429]
        await server.ok("alice", "GET", "me")
        assert {(await server.call("sky_guess", "GET", "me")).status for _ in range(210)} == {401, 429}
        await server.ok("alice", "GET", "me")


def test_a_rate_refills_and_refusals_cost_nothing():
    rates = RateLimiter()
    assert sum(rates.admit("a", 2, 0) for _ in range(100)) == 20
    assert sum(rates.admit("a", 2, 3) for _ in range(100)) == 6


@pytest.mark.parametrize(
    ("client", "server", "upgrade"),
    [
        ("0.2.0", "0.1.9", None),
        ("0.2.7", "0.3.0", None),
        ("1.0.0", "0.9.0", None),
        (None, "0.9.0", None),
        ("0.1.0", "0.3.0", "client"),
        ("0.11.0", "0.9.0", "server"),
        ("1.1.0", "0.9.0", "server"),
        ("1.0.0", "3.0.0", "client"),
    ],
)
def test_peers_one_release_apart_work_together(client, server, upgrade):
    problem = versions.mismatch(client=client, server=server)
    assert (problem and problem.rpartition("Upgrade the ")[2][:-1]) == upgrade


async def test_a_client_that_is_too_far_ahead_is_told_to_upgrade_the_server(tmp_path):
    async with serving(tmp_path) as server:
        message = await server.refused(400, "bob", "GET", "me", headers={versions.HEADER: "99.0.0"})
        assert __version__ in message and "Upgrade the server" in message


async def test_a_proxy_may_pass_its_prefix_on(tmp_path):
    async with serving(tmp_path, {"api_server": {"public_url": "https://ml.example/sky/"}}) as server:
        await server.ok("bob", "GET", "/sky/api/v1/me", headers={"origin": "https://ml.example"})
        await server.refused(401, "nobody", "GET", "/sky/api/v1/me")

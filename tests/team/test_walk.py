"""Every route, with every role. `walk.py` says how to describe a new one."""

import re
from importlib import import_module
from pathlib import Path

import jsonschema
import pytest
from fastapi import Response
from fastapi.routing import iter_route_contexts

from skyhop.server.app import create_app
from skyhop.server.auth.gate import rule_of
from skyhop.store.tables import metadata
from tests.team.inside import serving
from tests.team.walk import PUBLIC

_NAMES = sorted(path.stem for path in (Path(__file__).parent / "walks").glob("*.py"))
_MODULES = [import_module(f"tests.team.walks.{name}") for name in sorted(_NAMES, key=lambda n: n != "core")]
WALKS = [walk for module in _MODULES for walk in module.WALKS]
ROUTES = {
    f"{method} {route.path}": route
    for route in iter_route_contexts(create_app(None, None).routes)
    for method in route.methods or ["WEBSOCKET"]
}

# Those with the least rights first, so that the others have changed nothing yet.
_CALLERS = ("nobody", "viewer", "bob", "alice", "admin")


def test_the_walk_knows_every_route_and_each_says_who_may_call_it():
    assert ROUTES.keys() ^ {walk.route for walk in WALKS} == set()
    assert [name for name, route in ROUTES.items() if rule_of(route.endpoint) is None] == []


def test_only_health_login_static_files_and_the_document_are_public():
    public = {walk.route.split()[1] for walk in WALKS if "nobody" in walk.allowed}
    known = r"/|/dashboard(/\{name:path\})?|/openapi\.json|/api/v1/(health|live|ready|login(/.*)?)"
    assert [path for path in public if not re.fullmatch(known, path)] == []


@pytest.mark.parametrize("walk", WALKS, ids=lambda walk: walk.route)
async def test_each_role_gets_what_it_may_and_no_more(walk, tmp_path):
    method, path = walk.route.split()
    url = walk.url or path.replace("{name}", "alices").replace("{job_id}", "1")
    async with serving(tmp_path) as server:
        await server.seed(_seed)
        before = await server.db.run(_rows)
        for caller in (each for each in _CALLERS if each not in walk.allowed):
            reply = await server.call(caller, method, url, walk.body, patience_s=0.02)
            assert reply.status == (401 if caller == "nobody" else 403), f"{caller}: {reply.text}"
            assert not re.search(r"alice\b", reply.text)
        assert await server.db.run(_rows) == before
        for caller in (each for each in _CALLERS if each in walk.allowed):
            reply = await server.call(caller, method, url, _as(caller, walk.body), patience_s=0.02)
            assert reply.status not in (401, 403) and reply.status < 500, f"{caller}: {reply.text}"
            assert caller != "bob" or walk.allowed == PUBLIC or "alice" not in reply.text


async def test_a_route_that_does_not_say_who_may_call_it_is_refused(tmp_path):
    async with serving(tmp_path) as server:
        server.app = create_app(server.ctx, server.team)
        server.app.get("/new")(lambda: Response())
        assert "nobody may" in await server.refused(403, "admin", "GET", "/new")


async def test_the_document_describes_every_route_with_its_bodies(tmp_path):
    async with serving(tmp_path) as server:
        await server.seed(_seed)
        document = await server.ok("nobody", "GET", "/openapi.json")
        for walk in WALKS:
            method, path = walk.route.split()
            if method == "WEBSOCKET" or not ROUTES[walk.route].include_in_schema:
                continue
            operation = document["paths"][ROUTES[walk.route].path_format][method.lower()]
            assert bool(operation["security"]) == ("nobody" not in walk.allowed)
            if walk.body is not None:
                _validate(walk.body, operation["requestBody"], document)
            if method == "GET" and "application/json" in operation["responses"]["200"]["content"]:
                url = walk.url or path.replace("{name}", "alices").replace("{job_id}", "1")
                reply = await server.call("admin", method, url)
                _validate(
                    reply.json, operation["responses"]["200" if reply.status == 200 else "default"], document
                )


def _validate(value, described, document):
    schema = described["content"]["application/json"]["schema"]
    jsonschema.Draft202012Validator({**schema, "components": document["components"]}).validate(value)


def _seed(db):
    for module in _MODULES:
        getattr(module, "seed", lambda _: None)(db)


def _rows(db):
    """But for those that note a call, or a token's use."""
    kept = (table for name, table in metadata.tables.items() if name not in ("audit", "tokens"))
    return {table.name: db.execute(table.select()).all() for table in kept}


def _as(caller, body):
    """A request's id is its sender's alone."""
    if isinstance(body, dict) and "caller" in body:
        return {**body, "caller": {**body["caller"], "request_id": f"request-of-{caller}"}}
    return body

"""A team's server in this process, with the real store, reconcilers and routes, and no socket."""

import asyncio
import json
import os
import shutil
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock
from urllib.parse import unquote

import yaml

from skyhop.providers import registry
from skyhop.server import app as app_module
from skyhop.server.app import create_app
from skyhop.server.auth.accounts import issue_token
from skyhop.store import accounts, encryption
from skyhop.store.database import Database
from skyhop.wire.home import Home
from skyhop.wire.listening import Listening

ROLES = {"viewer": "viewer", "bob": "user", "alice": "user", "admin": "admin"}
PUBLIC = Listening("127.0.0.1", 1)


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        return self.body.decode(errors="replace")


class Server:
    def __init__(self, ctx, app, team):
        self.ctx, self.app, self.team, self.db, self.tokens = ctx, app, team, ctx.deps.db, {}

    async def call(self, user, method, url, body=None, headers=None, patience_s=None):
        """`user` may be a token too, or "socket". After `patience_s` the client hangs up on a stream."""
        path, _, query = (url if url.startswith("/") else f"/api/v1/{url}").partition("?")
        login = (
            {} if user in ("nobody", "socket") else {"authorization": f"Bearer {self.tokens.get(user, user)}"}
        )
        is_websocket, replies = method == "WEBSOCKET", []
        scope = {
            "type": "websocket" if is_websocket else "http",
            **({"extensions": {"websocket.http.response": {}}} if is_websocket else {"method": method}),
            "scheme": "http",
            "path": unquote(path),
            "query_string": query.encode(),
            "headers": [
                (name.lower().encode(), value.encode())
                for name, value in {"host": "127.0.0.1:1", **login, **(headers or {})}.items()
            ],
            "server": ("/run/server.sock", None) if user == "socket" else ("127.0.0.1", 1),
            "client": None if user == "socket" else ("127.0.0.1", 2),
        }
        content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "websocket.connect" if is_websocket else "http.request", "body": content})

        async def send(message):
            if not replies:
                fields = {name.decode(): value.decode() for name, value in message["headers"]}
                replies.append(Reply(message.get("status", 101), fields))
                if is_websocket or patience_s:
                    gone = {"type": f"{scope['type']}.disconnect", "code": 1000}
                    asyncio.get_running_loop().call_later(patience_s or 0, inbox.put_nowait, gone)
            replies[0].body += message.get("body", b"")

        await self.app(scope, inbox.get, send)
        return replies[0]

    async def ok(self, *args, **options):
        reply = await self.call(*args, **options)
        assert reply.status == 200, reply.text
        return reply.json

    async def refused(self, status, *args, **options):
        reply = await self.call(*args, **options)
        assert reply.status == status, reply.text
        return reply.json["message"]

    async def seed(self, write):
        """Adds made-up rows, and wakes no controller to act on them."""
        with mock.patch.object(self.db, "on_commit", {}):
            await self.db.run(write)

    def configure(self, config):
        configure(self.ctx.home, config)


def configure(home, config):
    (home.path / "server.draft").write_text(yaml.safe_dump(config))
    (home.path / "server.draft").replace(home.path / "server.yaml")


@asynccontextmanager
async def serving(folder, config=None, providers=None, listening=PUBLIC, **deps):
    """With the users in `ROLES`, unless the folder has been served before. `deps` overrides its fields."""
    home = Home(folder / "state")
    home.make()
    configure(home, config or {})
    if is_new := not (home.path / "state.db").exists():
        shutil.copy(f"{_migrated().name}/state.db", home.path)
    env = {"HOME": str(folder), "SKYHOP_HOME": str(home.path), "PATH": os.environ["PATH"]}
    make_deps = app_module.Dependencies
    with (
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch.object(registry, "installed", lambda: providers or {}),
        mock.patch.object(
            app_module, "Dependencies", lambda *parts, **more: make_deps(*parts, **more | deps)
        ),
        mock.patch.object(app_module, "create_app", _reused_app),
        mock.patch.object(encryption, "_cipher", None),
        closing(Database.open(home.path / "state.db")) as db,
    ):
        async with app_module.application(
            home, db, stop=lambda: None, listening=listening, open_loopback=_loopback, prints=False
        ) as app:
            server = Server(ctx := _app().state.context, app, _app().state.team)
            if is_new and listening:
                server.tokens = await db.run(lambda connection: _add_users(connection, ctx.deps.clock()))
            yield server


async def ended(task):
    with suppress(asyncio.CancelledError):
        await asyncio.wait_for(task, 60)
    return task.cancelled()


def _reused_app(ctx, team):
    """Building the routes takes longer than most tests."""
    app = _app()
    app.state.context, app.state.team = ctx, team
    return app


@cache
def _app():
    return create_app(None, None)


@cache
def _migrated():
    folder = TemporaryDirectory()
    Database.open(Path(folder.name) / "state.db").close()
    return folder


def _add_users(db, now):
    for name, role in ROLES.items():
        accounts.save_user(db, accounts.User(name, role, now))
    return {name: issue_token(db, name, "test", now, 1).token for name in ROLES}


async def _loopback():
    return "http://127.0.0.1:1"

"""Which keys take the place of a row's own, and which never do."""

import asyncio
from contextlib import closing
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from skyhop.control import key_rotation
from skyhop.control.buckets import named
from skyhop.control.clusters.jobs.bucket_delivery import may_renew_keys
from skyhop.control.key_rotation import KeyRotationController
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.placement.offers import Choice, Offer
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers.base import KeyOwner
from skyhop.providers.registry import Providers
from skyhop.spec.errors import AccessDenied
from skyhop.spec.types import Bucket, BucketLogin, ResourceSpec
from skyhop.store import accounts, credentials, rows, storage
from skyhop.store.database import Database
from skyhop.store.records import Cluster, ClusterSpec
from skyhop.store.storage import NamedStorage

KEY = "AWS_ACCESS_KEY_ID"


class Cloud:
    """A key is ACCOUNT/USER/NUMBER."""

    def __init__(self):
        self.revoked, self.from_files = set(), "ours/role/0"

    async def identify(self, access):
        if (key := access.env.get(KEY, self.from_files)) in self.revoked:
            raise AccessDenied("It is revoked.")
        return KeyOwner(*key.split("/")[:2])

    def account_of(self, plan):
        return plan.pinned["account"]

    async def list(self, plan):
        return []


@pytest.fixture
def deps(monkeypatch):
    monkeypatch.delenv(KEY, raising=False)
    with closing(Database.open(None, threaded=False)) as db:
        yield Dependencies(db, None, None, None, Providers({"aws": lambda _: Cloud()}, "i", Path("unused")))


def add_cluster(deps, access):
    plan = ClusterPlan(
        "i",
        "c",
        0,
        "c",
        "me",
        1,
        Choice(Offer("aws"), ResourceSpec(), 1, 1),
        access,
        pinned={"account": "ours"},
    )
    cluster = Cluster("c", "c", "me", 0, ClusterSpec((), 1, access), plan=plan)
    deps.db.run_now(lambda db: rows.add_cluster(db, cluster))
    return cluster


def key_after(deps, access, *offered):
    """On a server that has just started, and been sent commands with these keys."""

    async def run():
        deps.providers.keyring.rotated = {}
        await (controller := KeyRotationController(deps)).start()
        for key in offered:
            await controller.offer({KEY: key} if key else {})
        await controller.close()

    asyncio.run(run())
    return deps.providers.keyring.resolve("aws", access).env.get(KEY)


@pytest.mark.parametrize(
    ("offered", "revoked", "expected"),
    [
        (["ours/me/2"], [], "ours/me/2"),
        (["ours/me/2", "ours/me/3", ""], ["ours/me/1"], "ours/me/3"),
        (["ours/me/2", "ours/me/1"], ["ours/me/1"], "ours/me/2"),
        (["ours/me/2", "ours/me/1"], [], "ours/me/2"),
        (["theirs/me/2"], [], "ours/me/1"),
        (["theirs/me/2"], ["ours/me/1"], "ours/me/1"),
        (["ours/reader/2"], [], "ours/me/1"),
        (["ours/colleague/2"], ["ours/me/1"], "ours/colleague/2"),
    ],
)
def test_the_owners_latest_keys_for_the_same_account(deps, offered, revoked, expected):
    add_cluster(deps, access := Access({KEY: "ours/me/1"}))
    deps.providers["aws"].revoked.update(revoked)
    assert key_after(deps, access, *offered) == expected
    assert key_after(deps, access) == expected, "a restart keeps them"


def test_a_teams_rows_follow_the_server_and_not_its_owners_shell(deps, monkeypatch):
    add_cluster(deps, access := Access({KEY: "ours/me/1"}, confined=True))
    monkeypatch.setenv(KEY, "theirs/me/2")
    assert key_after(deps, access, "ours/me/9") == "ours/me/1"
    monkeypatch.setenv(KEY, "ours/robot/2")
    assert key_after(deps, access) == "ours/robot/2"
    assert key_after(deps, Access({"AWS_PROFILE": "workspace"}, confined=True)) is None
    monkeypatch.delenv(KEY)
    assert key_after(deps, access) is None


def test_the_first_keys_come_back_once_their_successors_are_refused(deps):
    add_cluster(deps, access := Access({KEY: "ours/me/1"}))
    key_after(deps, access, "ours/me/2")
    deps.providers["aws"].revoked.add("ours/me/2")
    assert key_after(deps, access, "ours/me/1") == "ours/me/1"


def test_a_team_server_whose_variables_are_removed_goes_on_with_its_role(deps, monkeypatch):
    monkeypatch.setattr(key_rotation, "_RECHECK_S", 0)
    add_cluster(deps, access := Access({KEY: "ours/me/1"}, confined=True))

    async def run():
        await (controller := KeyRotationController(deps)).start()
        async with asyncio.timeout(10):
            while KEY in deps.providers.keyring.resolve("aws", access).env:
                await asyncio.sleep(0)
        await controller.close()

    asyncio.run(run())


def test_the_account_is_the_clusters_even_if_the_current_login_has_moved(deps, monkeypatch):
    add_cluster(deps, access := Access({KEY: "ours/me/1"}, confined=True))
    monkeypatch.setenv(KEY, "ours/me/2")
    key_after(deps, access)
    monkeypatch.delenv(KEY)
    assert key_after(deps, access) is None
    deps.providers["aws"].from_files = "theirs/role/0"
    monkeypatch.setenv(KEY, "theirs/me/3")
    assert key_after(deps, access) is None
    monkeypatch.setenv(KEY, "ours/me/3")
    assert key_after(deps, access) == "ours/me/3"


def test_new_keys_are_erased_with_the_old(deps):
    cluster = add_cluster(deps, access := Access({KEY: "ours/me/1"}))
    key_after(deps, access, "ours/me/2")
    assert deps.db.run_now(credentials.load)
    cluster.plan, cluster.spec = None, ClusterSpec((), 1, Access({KEY: "<redacted>"}))
    deps.db.run_now(lambda db: rows.save_cluster(db, cluster))
    key_after(deps, access)
    assert not deps.db.run_now(credentials.load)


@pytest.mark.parametrize(
    ("user", "confined", "has_account", "expected"),
    [
        ("me", False, False, True),
        ("me", True, True, True),
        ("admin", True, True, False),
        ("me", False, True, False),
    ],
)
def test_a_buckets_newer_keys_go_only_to_their_users_cluster(deps, user, confined, has_account, expected):
    plan = add_cluster(deps, Access(confined=confined)).plan
    if has_account:
        deps.db.run_now(lambda db: accounts.save_user(db, accounts.User(user, "admin", 0)))
    assert deps.db.run_now(lambda db: may_renew_keys(db, plan, user)) == expected


def test_unused_storage_is_deleted_with_newer_keys_only_if_they_reach_the_same_bucket(deps, tmp_path):
    deleted_with, revoked = [], []

    async def store(request):
        key = request.headers["authorization"].split("Credential=")[1].partition("/")[0]
        if key in revoked:
            return web.Response(status=403)
        if request.method == "DELETE":
            deleted_with.append(key)
        mark = "ours" if key == "new" else "a namesake's"
        return web.Response(text=f"<R><Tag><Key>skyhop_made</Key><Value>{mark}</Value></Tag></R>")

    async def run():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", store)
        async with Server(app) as server:
            endpoint = f"http://127.0.0.1:{server.port}"
            bucket = Bucket("s3", "s3://data", "data", endpoint=endpoint, keys={"access_key_id": "old"})
            access = Access({"HOME": str(tmp_path), "RUNPOD_API_KEY": "unrelated"}, user="me")
            row = NamedStorage("data", "me", "s3", bucket, 0, is_ours=True, mark="ours")
            await deps.db.run(lambda db: storage.save(db, row))
            row, _ = await named.StorageClaim(deps, access, "me", "s3", bucket, True).acquire()
            assert [*row.access.env] == ["HOME"]
            revoked.append("old")
            logins = deps.providers.keyring.bucket_logins
            logins["me", True, "s3"] = BucketLogin(
                "s3", endpoint, keys={"access_key_id": "new"}
            )  # a namesake's
            logins["me", False, "s3"] = BucketLogin("s3", endpoint, keys={"access_key_id": "another"})
            with pytest.raises(AccessDenied):
                await named.delete(deps, "data", lambda *_: True)
            logins["me", False, "s3"] = BucketLogin("s3", endpoint, keys={"access_key_id": "new"})
            assert await named.delete(deps, "data", lambda *_: True)

    asyncio.run(run())
    assert deleted_with == ["new"]

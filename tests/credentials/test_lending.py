"""A team server's own bucket keys replace refused ones only where it may lend them."""

import asyncio

import pytest

from skyhop.control import team_config
from skyhop.control.buckets.policy import renew_keys
from skyhop.credentials import buckets
from skyhop.placement.plan import Access
from skyhop.providers.keyring import Keyring
from skyhop.spec import stores
from skyhop.spec.types import BucketLogin


@pytest.mark.parametrize("at_launch", [True, False])
@pytest.mark.parametrize("now", [True, False])
def test_both_the_launchs_config_and_todays_must_allow_it(monkeypatch, at_launch, now):
    looked_up = []
    monkeypatch.setattr(buckets, "find_login", lambda *_: looked_up.append(True) or BucketLogin("s3"))
    monkeypatch.setattr(team_config, "current", lambda: {"data": {"server_credentials": now}})
    access = Access(config={"data": {"server_credentials": at_launch}}, confined=True, user="user")
    login = BucketLogin("s3", keys={"access_key_id": "old", "secret_access_key": "old"})
    bucket = stores.locate(stores.parse_url("s3://bucket"), login)
    assert asyncio.run(renew_keys(Keyring(), access, bucket)) is None
    assert bool(looked_up) == (at_launch and now)

"""Whose credentials a bucket is opened with, and which hosts the server itself may ask."""

from __future__ import annotations

import asyncio
import os
from typing import Any

from msgspec.structs import replace

from skyhop.credentials.buckets import find_login
from skyhop.placement.plan import Access
from skyhop.spec.buckets import Bucket, BucketLogin
from skyhop.spec.config import get_nested, merge, server_layer
from skyhop.spec.stores import is_in_a_cloud


def setting(access: Access, *key: str, default: Any = None) -> Any:
    return get_nested(access.overrides, ("data", *key), get_nested(access.config, ("data", *key), default))


async def resolve_login(access: Access, store: str, account: str, sent: BucketLogin | None) -> BucketLogin:
    """`sent` is None for a mount that the admin policy added, or whose client sent nothing."""
    if sent is None and not access.confined:
        config = merge(access.config, access.overrides)
        return await asyncio.to_thread(find_login, access.env, config, store, account)
    login = sent or BucketLogin(store)
    if (
        access.confined
        and not login.keys
        and get_nested(access.config, ("data", "server_credentials"), False)
    ):
        # With the server's own endpoint, so that no user can have its keys sent elsewhere.
        config = merge(server_layer(os.environ).data, {"data": {"credentials": "mine"}})
        own = await asyncio.to_thread(find_login, os.environ, config, store, account)
        if own.keys and login.endpoint.rstrip("/") in ("", own.endpoint.rstrip("/")):
            return own
    endpoint = login.endpoint or setting(access, store, "endpoint", default="")
    account = login.account or (
        get_nested(access.config, ("azure", "storage_account"), "") if store == "azure" else ""
    )
    region = login.region or setting(access, store, "region", default="")
    return replace(login, endpoint=endpoint, account=account, region=region)


def may_contact(access: Access, bucket: Bucket) -> bool:
    """A team's server is no way into its own network. A node may still reach what it may not."""
    if not access.confined or is_in_a_cloud(bucket):
        return True
    own = server_layer(os.environ).data
    listed = [get_nested(own, ("data", store, "endpoint"), "") for store in ("s3", "gcs", "azure")]
    listed += get_nested(access.config, ("data", "allowed_endpoints"), ())
    return bucket.dialect != "http" and bucket.endpoint in {endpoint.rstrip("/") for endpoint in listed}

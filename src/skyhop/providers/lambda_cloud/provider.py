"""The `lambda` provider."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access
from skyhop.providers.lambda_cloud.account import Account
from skyhop.providers.lambda_cloud.api import LambdaApi, find_login
from skyhop.providers.logins import problem_of
from skyhop.providers.vm import VMProvider
from skyhop.providers.vm.rest import Json
from skyhop.spec.accelerators import canonical_name
from skyhop.wire.backends import Finding


def accelerator_of(description: str) -> str:
    """The accelerator's name, from words such as `A100 (80 GB SXM4)` or `Tesla V100 (16 GB)`."""
    name = re.sub(r"\(.*|Tesla|NVIDIA|\s", "", description)
    return canonical_name("A100-80GB" if name == "A100" and re.search(r"80 ?GB", description) else name)


def _offer(machine: Json, region: str) -> Offer:
    specs = machine["specs"]
    return Offer(
        "lambda",
        region,
        cpus=specs["vcpus"],
        memory_gb=specs["memory_gib"],
        accelerator=accelerator_of(machine["gpu_description"]) if specs["gpus"] else None,
        accelerator_count=specs["gpus"],
        instance_type=machine["name"],
        price=machine["price_cents_per_hour"] / 100,
        is_arm=machine.get("architecture") == "arm64",
        disk_gb=specs["storage_gib"],
    )


class LambdaProvider(VMProvider[Account]):
    name = "lambda"
    is_regional = False

    def missing_credentials(self, access: Access) -> Finding | None:
        return problem_of(lambda: find_login(access))

    def connect(self, access: Access, region: str | None, account: Any) -> Account:
        return Account(LambdaApi(access))

    async def verify(self, access: Access) -> Sequence[str]:
        return [region["name"] for region in await self.region(access, None).api.get("regions")]

    async def fetch_offers(self, access: Access) -> Sequence[Offer]:
        """Offers every type everywhere. Stock changes by the minute, so `prepare` checks it."""
        regions = await self.verify(access)
        types = (await self.region(access, None).machine_types()).values()
        return [_offer(kind["instance_type"], region) for kind in types for region in regions]

"""Its machines are local nodes. It writes each create and delete, with the key it came with, to $ACME_LOG."""

from skyhop.placement.offers import Offer, Terms
from skyhop.providers.local import LocalProvider
from skyhop.providers.vm import setting


class AcmeProvider(LocalProvider):
    name, explicit_only, terms = "acme", False, Terms()

    def regions(self, access, named):
        return [named]

    async def offers(self, access, region):
        return [Offer("acme", "east", cpus=8, memory_gb=32, instance_type="m8", price=2.0)]

    async def ensure(self, plan, ranks):
        self._log("create", plan)
        await super().ensure(plan, ranks)

    async def delete(self, plan, owned, ranks=None):
        self._log("delete", plan)
        return await super().delete(plan, owned, ranks)

    def _log(self, call, plan):
        access = self._host.resolve_credentials(plan.access)
        with open(access.env["ACME_LOG"], "a") as log:
            print(call, access.env["ACME_API_KEY"], setting(access, "acme", "size"), file=log)

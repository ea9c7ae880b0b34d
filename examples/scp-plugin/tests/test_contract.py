"""skyhop's contract suite, on the account in ~/.scpconf. It rents small servers, which costs money.

SCP_REGION=kr-west1 SCP_SUBNET_ID=... pytest tests
"""

import os

import pytest
from skyhop_scp.provider import SCPProvider

from skyhop.placement.plan import Access
from skyhop.providers.contract import ProviderContract, Subject
from skyhop.spec.types import ResourceSpec


class TestSCP(ProviderContract):
    @pytest.fixture
    def subject(self):
        region = os.environ["SCP_REGION"]
        config = {"scp": {"subnet_ids": {region: os.environ["SCP_SUBNET_ID"]}}}
        return Subject(
            SCPProvider, Access(dict(os.environ), config), ResourceSpec(region=region), timeout_s=1200
        )

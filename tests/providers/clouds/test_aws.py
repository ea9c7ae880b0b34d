import json
import os
from pathlib import Path
from unittest import mock

import pytest
from msgspec.structs import replace

from skyhop.placement.plan import Access
from skyhop.providers.aws import AWSProvider
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.types import Accelerator
from tests.providers.clouds.fake_aws import FakeAWS
from tests.providers.clouds.suite import OnStandIn, VMContract, asking, case, configured


class TestAWS(VMContract):
    provider, stand_in = AWSProvider, FakeAWS


class TestOnlyOnAWS(OnStandIn):
    provider, stand_in = AWSProvider, FakeAWS

    @case
    async def test_the_request_follows_the_task_and_the_config(self, bench, cloud):
        plain = bench.provider.render(await bench.plan())[-1]
        assert plain["ImageId"] == "ami-0000000b" and "IamInstanceProfile" not in plain
        assert plain["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] == 256

        backend = cloud.backend()
        vpc = backend.create_vpc("10.0.0.0/16", tags=[{"Key": "Name", "Value": "research"}])
        subnet = backend.create_subnet(vpc.id, "10.0.1.0/24", availability_zone="us-east-1a")
        config = {
            "vpc_names": ["absent", "research"],
            "labels": {"team": "a", "cost": "b"},
            "disk_encrypted": True,
            "remote_identity": [{"other-*": "wrong"}, {"Contract*": "trainer"}],
            "ssh_source_ranges": ["203.0.113.0/24"],
        }
        with pytest.raises(InvalidRequest, match="us-east-1a has no subnet with a route to the internet"):
            await bench.plan(access=configured(bench, aws=config))
        access = configured(bench, aws=config | {"use_internal_ips": True})
        asked = asking(
            bench, accelerator=Accelerator("L4"), disk_size=100, disk_tier="high", labels={"team": "c"}
        )
        plan = await bench.plan(access=access, resources=asked)
        _, rules, request = bench.provider.render(plan)
        assert (request["ImageId"], request["InstanceType"]) == ("ami-0000000c", "g6.xlarge")
        assert request["NetworkInterfaces"][0]["SubnetId"] == subnet.id
        assert request["IamInstanceProfile"] == {"Name": "trainer"} and bench.provider.bucket_identities(plan)
        disk = request["BlockDeviceMappings"][0]["Ebs"]
        assert (disk["VolumeSize"], disk["Iops"], disk["Encrypted"]) == (100, 7000, True)
        tags = {tag["Key"]: tag["Value"] for tag in request["TagSpecifications"][1]["Tags"]}
        assert (tags["team"], tags["cost"]) == ("c", "b") and "0.0.0.0/0" not in str(rules)

    @case
    async def test_what_cannot_work_is_refused_before_anything_is_made(self, bench, cloud):
        for fields, config, message in [
            ({"image_id": "ami-12345678"}, {}, "us-east-1 has no image ami-12345678"),
            ({"image_id": "ami-0000000a", "disk_size": 1}, {}, "needs a disk of 15 GB"),
            ({"labels": {"aws:x": "y"}}, {}, "cannot be a tag"),
            ({}, {"vpc_name": "absent"}, "no VPC named absent"),
            ({}, {"security_group_name": "absent"}, "no security group absent"),
            ({}, {"ssh_user": "a;b"}, "not a user's name"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                await bench.plan(
                    resources=asking(bench, cloud="aws", **fields), access=configured(bench, aws=config)
                )

    @case
    async def test_a_port_that_the_task_drops_is_closed(self, bench, cloud):
        plan = await bench.plan(resources=asking(bench, ports=("80", "8080")))
        await bench.provider.open_ports(plan)
        fewer = replace(plan.choice, resources=asking(bench, ports=("8080",)))
        await bench.provider.open_ports(replace(plan, choice=fewer))
        assert cloud.open_ports() == {22, 8080}

    @case
    async def test_credentials_are_the_callers_and_not_the_servers(self, bench, cloud):
        env = {name: it for name, it in bench.subject.access.env.items() if "_KEY" not in name}
        keys = {"Version": 1, "AccessKeyId": "AKIAFROMPROCESS", "SecretAccessKey": "s"}
        printed = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"})
        Path(env["HOME"], ".aws").mkdir()
        Path(env["HOME"], ".aws/config").write_text(
            f"[profile work]\ncredential_process = echo '{printed}'\n"
            "[profile broken]\ncredential_process = false\n"
        )
        with mock.patch.dict(os.environ, AWS_PROFILE="the-servers", AWS_ACCESS_KEY_ID="AKIATHESERVERS"):
            assert (await bench.provider.check(Access(env | {"AWS_PROFILE": "work"}))).status == "enabled"
            (finding,) = (await bench.provider.check(Access(env | {"AWS_PROFILE": "broken"}))).findings
        assert cloud.signers == {"AKIAFROMPROCESS"} and "aws configure" in finding.fix

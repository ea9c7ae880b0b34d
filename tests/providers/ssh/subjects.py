"""The provider with one pool of the lab's hosts already up."""

import asyncio
import secrets
import tempfile
from functools import cache
from pathlib import Path

import yaml

from skyhop.placement.plan import Access
from skyhop.providers.base import Host
from skyhop.providers.contract import Subject
from skyhop.providers.ssh import SSHProvider
from skyhop.spec.types import ResourceSpec
from tests.ssh_lab import KEY, address


@cache
def _surveyed(numbers, user):
    async def survey(folder):
        pool = {"user": user, "identity_file": KEY, "hosts": [address(number) for number in numbers]}
        (folder / "pools.yaml").write_text(yaml.safe_dump({"lab": pool}))
        provider = SSHProvider(Host("survey", folder, lambda _: None))
        results = await provider.add_pools(Access({"HOME": str(folder)}), f"{folder}/pools.yaml", "/", None)
        await provider.close()
        assert {result.status for result in results} == {"READY"}, results
        return (folder / "pools.json").read_bytes()

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(survey(Path(folder)))


def pool_subject(tmp_path, *numbers, user="user", image=None, config=None):
    record = _surveyed(numbers, user)

    def make(host):
        host.state_dir.mkdir(exist_ok=True)
        (host.state_dir / "pools.json").write_bytes(record)
        return SSHProvider(host)

    def echo_server():
        port = 20000 + secrets.randbelow(10000)
        return ["busybox", "nc", "-l", "-p", str(port), "-e", "cat"], port

    access = Access({"HOME": str(tmp_path)}, config or {})
    return Subject(make, access, ResourceSpec(image_id=image), echo_server=echo_server)

"""With asyncssh's client, which can make requests that OpenSSH's never does."""

import asyncio
import random
import stat

import asyncssh
import pytest

from tests.skyhop_cli import BIN

NAMES = [
    b"-rf",
    b"a b",
    b"it's",
    b"$(id)`id`",
    b"line\nbreak\n",
    b"\xff\xfe",
    b"*",
    b".hidden",
    b"..x",
    b"\\n",
]


def with_sftp(cluster, test):
    async def main():
        env = [f"{name}={value}" for name, value in cluster.sky.env.items()]
        proxy = ["env", *env, str(BIN / "skyhop"), "ssh-proxy", cluster.name]
        options = {"known_hosts": None, "config": None, "client_keys": None, "agent_path": None}
        async with (
            asyncssh.connect(cluster.name, proxy_command=proxy, **options) as connection,
            connection.start_sftp_client() as sftp,
        ):
            await sftp.mkdir(test.__qualname__)
            await sftp.chdir(test.__qualname__)
            await test(sftp)

    asyncio.run(main())


def test_any_name_works(cluster):
    async def test(sftp):
        for name in NAMES:
            async with sftp.open(name, "wb") as file:
                await file.write(name)
        listed = {each.filename: each.attrs for each in await sftp.readdir(b".")}
        assert listed.keys() == {b".", b"..", *NAMES}
        for name in NAMES:
            assert listed[name].size == len(name)
            await sftp.symlink(name, b"link")
            assert await sftp.readlink(b"link") == name
            assert (await sftp.realpath(b"link")).endswith(b"/" + name)
            async with sftp.open(b"link", "rb") as file:
                assert await file.read() == name
            await sftp.posix_rename(name, b"link")
            await sftp.remove(b"link")
        assert sorted(await sftp.listdir()) == [".", ".."]

    with_sftp(cluster, test)


def test_reads_and_writes_at_any_offset(cluster):
    async def test(sftp):
        chance, model = random.Random(1), bytearray()
        async with sftp.open("f", "w+b", asyncssh.SFTPAttrs(permissions=0o444)) as file:
            for turn in range(24):
                offset, size = chance.randrange(300_000), chance.randrange(1, 200_000)
                if turn == 12:
                    await sftp.rename("f", "g")
                    await file.truncate(1000)
                    del model[1000:]
                if turn % 3 < 2:
                    data = chance.randbytes(size)
                    await file.write(data, offset)
                    model[offset : offset + size] = (
                        data if offset <= len(model) else bytes(offset - len(model)) + data
                    )
                else:
                    assert await file.read(size, offset) == model[offset : offset + size]
        assert stat.S_IMODE((await sftp.stat("g")).permissions) == 0o444
        await sftp.chmod("g", 0o640)
        async with sftp.open("g", "ab") as file:
            await file.write(b"more")
        await sftp.utime("g", (10**9, 10**9 + 61))
        found = await sftp.stat("g")
        assert (found.size, found.mtime) == (len(model) + 4, 10**9 + 61)
        await sftp.get("g", cluster.sky.cwd / "g")
        assert (cluster.sky.cwd / "g").read_bytes() == model + b"more"
        assert (await sftp.statvfs(".")).blocks > 0

    with_sftp(cluster, test)


def test_failures_keep_their_kind_and_change_nothing(cluster):
    async def test(sftp):
        await sftp.mkdir("folder")
        async with sftp.open("file", "w") as file:
            await file.write("kept")
        for missing in (
            lambda: sftp.stat("no"),
            lambda: sftp.open("no"),
            lambda: sftp.open("no/file", "w"),
            lambda: sftp.remove("no"),
            lambda: sftp.listdir("no"),
            lambda: sftp.rename("no", "other"),
            lambda: sftp.chmod("no", 0o600),
        ):
            with pytest.raises(asyncssh.SFTPNoSuchFile):
                await missing()
        for refused in (
            lambda: sftp.open("file", "x"),
            lambda: sftp.open("folder"),
            lambda: sftp.remove("folder"),
            lambda: sftp.mkdir("folder"),
            lambda: sftp.rename("file", "folder"),
            lambda: sftp.posix_rename("file", "folder"),
            lambda: sftp.symlink("file", "folder"),
            lambda: sftp.stat("nul\0"),
        ):
            with pytest.raises(asyncssh.SFTPError):
                await refused()
        with pytest.raises(asyncssh.SFTPFailure, match="No space"):
            async with sftp.open("/dev/full", "w") as file:
                await file.write("lost")
        assert ((await sftp.stat("file")).size, len(await sftp.listdir("folder"))) == (4, 2)

    with_sftp(cluster, test)

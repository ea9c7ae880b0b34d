"""Downloads rclone for a node that has none: one release, checked against its checksum."""

from __future__ import annotations

import asyncio
import hashlib
import shutil
import tempfile
import zipfile
from io import BufferedRandom
from pathlib import Path

from skyhop.common.files import open_atomic
from skyhop.control.buckets import web
from skyhop.control.buckets.policy import setting
from skyhop.placement.plan import Access
from skyhop.spec.buckets import Bucket
from skyhop.spec.errors import CommandError, ProviderError
from skyhop.spec.stores import redact_url

VERSION = "1.75.1"
_URL = "https://downloads.rclone.org/v{version}/rclone-v{version}-{platform}.zip"
# By `uname -sm`: rclone's name for the platform, and the SHA-256 of its archive.
_ARCHIVES = {
    "Linux-x86_64": ("linux-amd64", "982b5aa772841168f8e380f139e9e787b2a105403e32b94da8676a0e1c0a13ab"),
    "Linux-aarch64": ("linux-arm64", "03f2504174034b6d004152ed7369251c9a9ec1f7e0836eda420f5c7a5ec0dff9"),
    "Darwin-x86_64": ("osx-amd64", "29253d0288b8fbbac46baad6e5f6add6cb01d462c79f10805bbd4631c4cdf82c"),
    "Darwin-arm64": ("osx-arm64", "c61d7a371c62bcbbe882c3423aa4b8bf63485c248dd0f692997b8f0c3f6d0c6f"),
}
_HINT = "Install rclone on the node, or name a mirror in the config's data.rclone.url."

_fetching = asyncio.Lock()


def stem(access: Access) -> str:
    """The name of its file on a node, without the platform."""
    return f"rclone-{setting(access, 'rclone', 'sha256', default=VERSION)[:12]}"


async def fetch(access: Access, platform: str, folder: Path) -> Path:
    """Downloads rclone into `folder`, unless it is there, and returns its path."""
    if platform not in _ARCHIVES:
        raise CommandError(f"The node has no rclone, and skyhop has none for {platform}. Install it there.")
    name, digest = _ARCHIVES[platform]
    digest = setting(access, "rclone", "sha256", default=digest)
    template = setting(access, "rclone", "url", default=_URL)
    url = template.replace("{version}", VERSION).replace("{platform}", name)
    program = folder / str(digest)
    async with _fetching:
        if program.exists():
            return program
        try:
            with tempfile.TemporaryFile(dir=folder) as archive:
                await web.download(Bucket("http", redact_url(url), path=url), archive)
                await asyncio.to_thread(_unpack, archive, digest, program)
        except (ProviderError, OSError, ValueError, zipfile.BadZipFile) as error:
            problem = f"The node has no rclone, and the server cannot get one: {error}"
            raise CommandError(problem, hint=_HINT) from None
    return program


def _unpack(archive: BufferedRandom, digest: str, program: Path) -> None:
    archive.seek(0)
    if (found := hashlib.file_digest(archive, "sha256").hexdigest()) != digest:
        raise ValueError(f"the archive's SHA-256 is {found}, and should be {digest}.")
    with zipfile.ZipFile(archive) as opened:
        names = [name for name in opened.namelist() if name.rpartition("/")[2] == "rclone"]
        if not names:
            raise ValueError("the archive holds no file named rclone.")
        with opened.open(names[0]) as packed, open_atomic(program) as out:
            shutil.copyfileobj(packed, out)

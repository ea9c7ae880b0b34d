"""A log's mark: how much of its parts counts, and how much of each source that holds.

It is written after the parts, so after a crash the copy resumes from it, and readers have never seen what
lies past it.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from skyhop.store.log_blocks import Extent
from skyhop.store.log_rescue import Span
from skyhop.store.log_space import Limit

_LEFT_OUT = b"\n[skyhop: %d bytes of output are left out here: %s. The start and the end are kept]\n"
_LIMITS: dict[Limit, bytes] = {
    "job": b"the log is over the server's limit for one job (api_server.max_log_gb)",
    "user": b"this user's logs are over the server's limit (api_server.log_quota_gb)",
}
_RESCUED = b"[skyhop: these lines of it are kept, since they are the last of a node's setup or run]\n%s"
_RESCUED += b"[skyhop: the end of the log follows]\n"


class Mark(msgspec.Struct, omit_defaults=True):
    size: int = 0
    offsets: dict[str, int] = {}
    mid_line: str | None = None  # the source whose line is unfinished
    parts: tuple[int, ...] = (0,)  # the offset at which each file begins
    extents: dict[int, Extent] = {}  # of the parts that are not plain text
    checks: dict[str, tuple[int, int]] = {}  # the length and CRC of each source's last bytes
    user: str = ""
    left_out: int = 0  # bytes of output, after the first of `extents`
    limit: Limit = "job"  # that it was last cut for
    # For `log_rescue`: where each source's last lines are, and those that were in the removed middle.
    latest: dict[str, tuple[Span, ...]] = {}
    rescued: dict[str, bytes] = {}
    restarted: tuple[str, ...] = ()  # the sources whose file was truncated or replaced

    @property
    def stored(self) -> int:
        return sum(extent.stored for extent in self.extents.values())

    @property
    def notice(self) -> bytes:
        """What is read where the middle was."""
        said = _LEFT_OUT % (self.left_out, _LIMITS[self.limit])
        return said + _RESCUED % b"".join(self.rescued.values()) if self.rescued else said

    def end_of(self, index: int) -> int:
        at = self.parts[index]
        return at + self.extents[at].shown if at in self.extents else (*self.parts, self.size)[index + 1]

    def without(self, removed: Iterable[int]) -> Mark:
        """After those parts went, from the beginning or from the middle."""
        gone = set(removed)
        extents = {at: extent for at, extent in self.extents.items() if at not in gone}
        left_out = self.left_out + sum(self.extents[at].output for at in gone & self.extents.keys())
        rescued = self.rescued
        if min(self.extents, default=None) not in extents:
            left_out, rescued = 0, {}
        parts = tuple(at for at in self.parts if at not in gone)
        return replace(self, parts=parts, extents=extents, left_out=left_out, rescued=rescued)


def part_path(path: Path, at: int) -> Path:
    return path.with_suffix(f".log.{at}") if at else path


def log_files(path: Path, mark: Mark) -> list[Path]:
    """In the order in which they are safely written or removed: only the mark names the parts."""
    return [*(part_path(path, at) for at in mark.parts), path.with_suffix(".mark")]


def load_mark(path: Path) -> Mark:
    """The mark, less the parts that were removed after it was written."""
    with suppress(FileNotFoundError, msgspec.MsgspecError):
        mark = msgspec.json.decode(path.with_suffix(".mark").read_bytes(), type=Mark)
        kept = set(dropwhile(lambda at: not part_path(path, at).exists(), mark.parts))
        mark = mark.without(set(mark.parts) - kept)
        middle = sorted(mark.extents)[1:-1]
        last_gone = max((at for at in middle if not part_path(path, at).exists()), default=-1)
        mark = mark.without(at for at in middle if at <= last_gone)
        needed = (
            (at, mark.extents[at].stored if at in mark.extents else mark.end_of(index) - at)
            for index, at in enumerate(mark.parts)
        )
        # If one is short, the machine lost power: copy it all again.
        if mark.parts and all(size <= part_path(path, at).stat().st_size for at, size in needed):
            return mark
    return Mark()

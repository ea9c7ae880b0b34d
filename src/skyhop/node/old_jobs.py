"""Removing the folders of jobs that the server has forgotten, and so will never send again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence

from skyhop.node.channel import Channel
from skyhop.node.journal import job_key
from skyhop.node.shell import quote

# In braces, so that none of it runs if it is cut short. Keys are compared with a 1 in front, because some
# shells take a leading 0 for octal.
_REMOVAL = b"""{
export LC_ALL=C PATH="$PATH:/usr/bin:/bin"
root=%s last=%s kept='%s'
cd "$root" && read -r home <ready || exit
for path in jobs/[0-9]*; do
    key=${path#jobs/}
    [ "1$key" -le "1$last" ] || break
    case " $kept " in *" $key "*) continue ;; esac
    [ ! -e "$path/ended" ] || rm -rf "unsent/$key" "buckets/busy.$key" "$path"
done
for path in "$home"/sky_logs/[0-9]*; do
    [ ! -e "$path" ] || continue
    case $(readlink "$path") in "$root"/jobs/*) rm -f "$path" ;; esac
done
exit
} 2>/dev/null
"""


async def remove(
    run: Callable[[Sequence[str]], Awaitable[Channel]], root: str, last: int, kept: Iterable[int]
) -> None:
    """Those up to `last`, but for the `kept`. In a shell of its own, since an idle node has no session."""
    keys = " ".join(job_key(job_id) for job_id in kept if job_id > 0)
    channel = await run(["sh"])
    try:
        await channel.write(_REMOVAL % (quote(root), job_key(last).encode(), keys.encode()))
        while await channel.read():
            pass
    finally:
        await channel.close()

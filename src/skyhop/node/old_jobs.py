"""Removing the folders of jobs that the server has forgotten, and so will never send again."""

from __future__ import annotations

from collections.abc import Iterable

from skyhop.node.journal import job_key

# In the background, since there may be thousands and logs share the session. Keys are compared with a 1 in
# front, because some shells take a leading 0 for octal.
_REMOVAL = """{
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
} >/dev/null 2>&1 4>&- &
"""


def removal(last: int, kept: Iterable[int]) -> bytes:
    """The script for the ended jobs up to `last`, but for those `kept`."""
    keys = " ".join(job_key(job_id) for job_id in kept if job_id > 0)
    return f"last={job_key(last)} kept='{keys}'\n{_REMOVAL}".encode()

"""Turns what went wrong in a back end into short messages, and into the result of `check`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from skyhop.spec.errors import ProviderError
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.wire.backends import CheckResult, Finding

_MAX_INPUT_CHARS = 256 << 10
# Applied in order. Each must take linear time, since the text may be long and comes from outside.
_REWRITES = (
    (r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f]", ""),  # colours and other control characters
    (r"Traceback \(most recent call last\):\n(?: .*\n)*", ""),
    # Go's HTTP client names the request. The query of an exec holds the whole script.
    (r'\b(?:Get|Head|Post|Put) "?https?://[^\s"?]{1,500}\?[^\s"]*"?:? ?', ""),
    (r'(https?://[^\s"?]{1,500})\?[^\s"]*', r"\1"),
    (r"\bsh -c .{60,}", "sh -c ..."),  # a restricted shell quotes the command that it refuses
    # Wrappers that say nothing of the cause.
    (r"Internal error occurred: |error sending request: |rpc error: code = \w+ desc = ", ""),
    (r"(?:docker: )?Error response from daemon: |\b(?:srun|sbatch|squeue): (?:error: )?", ""),
)
_BODY_START = re.compile(r'\{\s*\\?"[^"\\]{0,200}\\?"\s*:|<(?:!doctype|html)', re.IGNORECASE)
_BODY_MESSAGE = re.compile(
    r'message\\?": ?\\?"((?:[^"\\]|\\[^"]){1,400})|<title>([^<]{1,400})', re.IGNORECASE
)


def extract_cause(output: str | bytes, *, max_chars: int = 400) -> str:
    """The cause as one line with no final full stop. Empty if there was no output.

    Programs print their error last, so of many lines the last few are kept. A line that is too long loses
    its middle, since wrapped errors start with the action and end with the cause.
    """
    text = output.decode(errors="replace") if isinstance(output, bytes) else output
    text = text[-_MAX_INPUT_CHARS:]
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    lines = dict.fromkeys(" ".join(line.split()) for line in _replace_body(text).splitlines())
    cause = ""
    for line in [line for line in reversed(lines) if line][:5]:
        if cause and len(line) + len(cause) >= max_chars:
            break
        cause = f"{line} {cause}".strip()
    if len(cause) > max_chars:
        cause = f"{cause[: max_chars // 3]} ... {cause[-max_chars * 2 // 3 + 5 :]}"
    return cause.rstrip(".: ")


def _replace_body(text: str) -> str:
    """Replaces a JSON body by its `message`, and an HTML page by its title. Either may have been cut off."""
    if not (start := _BODY_START.search(text)):
        return text
    body = text[start.start() :]
    end = body.rfind("}" if body.startswith("{") else ">") + 1 or len(body)
    found = _BODY_MESSAGE.search(body)
    return text[: start.start()] + (found[1] or found[2] if found else "") + body[end:]


@contextmanager
def os_errors_as(kind: type[ProviderError], action: str) -> Iterator[None]:
    """Turns an OSError into "Cannot ACTION: CAUSE.", unless the server itself has run out of something."""
    try:
        yield
    except OSError as error:
        raise_if_exhausted(error)
        raise kind(f"Cannot {action}: {error.strerror}.") from None


def check_result(name: str, findings: Iterable[Finding], regions: Sequence[str] = ()) -> CheckResult:
    """A back end is enabled if one of its regions has no blocking finding."""
    findings = tuple(findings)
    blocked = {finding.region for finding in findings if finding.blocking}
    usable = tuple(region for region in regions if region not in blocked)
    return CheckResult(name, "enabled" if usable else "disabled", usable, findings)

"""Reads the dotenv files of `--env-file` and `--secret-file`. No message shows a value."""

from __future__ import annotations

import io
import os
import re

from skyhop.spec.diagnostics import Diagnostics, DocumentNode, Location
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.limits import count_size, plain_copy
from skyhop.spec.text_files import location_after, read_text

_MAX_BLANKS = 256  # python-dotenv takes quadratic time over a run of blanks
_REFERENCE = r"\$\{([^${}:]*)(?::-([^{}]*))?\}"


def read_env_file(path: str | os.PathLike[str]) -> dict[str, str]:
    """The file's variables. `${NAME}` and `${NAME:-default}` come from earlier lines or the environment."""
    from dotenv.parser import parse_stream

    report = Diagnostics(InvalidTaskError)
    source = os.fspath(path)
    text = read_text(path, report)
    if blanks := re.search(rf"(?<![^\S\n])[^\S\n]{{{_MAX_BLANKS + 1}}}", text):
        location_after(text[: blanks.start()], source, report).stop(
            f"There are more than {_MAX_BLANKS} blanks in a row, which is the limit."
        )
    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(text)):
        written = binding.original.string
        line = binding.original.line + written[: len(written) - len(written.lstrip())].count("\n")
        at = report.root(source, DocumentNode(None, (line, 1)))
        if binding.error:
            at.error("Expected NAME=value. Check for a missing = or an unclosed quote.")
        elif binding.key is None:
            continue
        elif binding.value is None:
            at.error("Expected NAME=value, but the line has no =. For an empty value write NAME=.")
        elif not (binding.key.isascii() and binding.key.isidentifier()):
            at.error("The name is not valid. Use letters, digits and _, and do not start with a digit.")
        else:
            values[binding.key] = _expand_references(plain_copy(binding.value, at), values, at)
    report.finish()
    return values


def _expand_references(value: str, earlier: dict[str, str], at: Location) -> str:
    def fill(match: re.Match[str]) -> str:
        found = earlier.get(match[1], os.environ.get(match[1], match[2] or ""))
        count_size(at, chars=len(found))
        return found

    return re.sub(_REFERENCE, fill, value)

"""Reads text files and dotenv files as an editor on any system may have saved them."""

from __future__ import annotations

import io
import os
import re

from skyhop.common.files import decode_text
from skyhop.spec.diagnostics import Diagnostics, DocumentNode, Location
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.limits import MAX_FILE_BYTES, count_size, plain_copy

TOO_BIG = f"The file is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit."
_MAX_BLANKS = 256  # python-dotenv takes quadratic time over a run of blanks
_REFERENCE = r"\$\{([^${}:]*)(?::-([^{}]*))?\}"


def read_text(path: str | os.PathLike[str], report: Diagnostics) -> str:
    """The file's text, with `\\n` line ends and no byte-order mark."""
    source = os.fspath(path)
    try:
        with open(os.path.expanduser(source), "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        report.root(source).stop(f"Cannot read the file: {getattr(error, 'strerror', None) or error}.")
    if len(raw) > MAX_FILE_BYTES:
        report.root(source).stop(TOO_BIG)
    try:
        return normalize_newlines(decode_text(raw))
    except UnicodeDecodeError as error:
        before = normalize_newlines(error.object[: error.start].decode(error.encoding))
        byte, encoding = error.object[error.start], error.encoding.upper()
        location_after(before, source, report).stop(
            f"The byte 0x{byte:02X} is not valid {encoding}. Save the file as UTF-8."
        )


def normalize_newlines(text: str) -> str:
    # A file that was converted to CRLF twice ends its lines with CR CR LF.
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def location_after(text: str, source: str, report: Diagnostics) -> Location:
    """The place of the character that follows `text`, the start of a file."""
    return report.root(source, DocumentNode(None, (text.count("\n") + 1, len(text) - text.rfind("\n"))))


def read_env_file(path: str | os.PathLike[str]) -> dict[str, str]:
    """A dotenv file's variables. No message shows a value.

    `${NAME}` and `${NAME:-default}` come from earlier lines or the environment.
    """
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

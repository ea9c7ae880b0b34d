"""Reads a text file as an editor on any system may have saved it."""

from __future__ import annotations

import os

from skyhop.common.files import decode_text
from skyhop.spec.diagnostics import Diagnostics, DocumentNode, Location
from skyhop.spec.limits import MAX_FILE_BYTES

TOO_BIG = f"The file is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit."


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
        return normalise_newlines(decode_text(raw))
    except UnicodeDecodeError as error:
        before = normalise_newlines(error.object[: error.start].decode(error.encoding))
        byte, encoding = error.object[error.start], error.encoding.upper()
        location_after(before, source, report).stop(
            f"The byte 0x{byte:02X} is not valid {encoding}. Save the file as UTF-8."
        )


def normalise_newlines(text: str) -> str:
    # A file that was converted to CRLF twice ends its lines with CR CR LF.
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def location_after(text: str, source: str, report: Diagnostics) -> Location:
    """The place of the character that follows `text`, the start of a file."""
    return report.root(source, DocumentNode(None, (text.count("\n") + 1, len(text) - text.rfind("\n"))))

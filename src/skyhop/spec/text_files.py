"""Reads a text file as an editor on any system may have saved it."""

from __future__ import annotations

import codecs
import os

from skyhop.spec.diagnostics import Diagnostics, DocumentNode, Location
from skyhop.spec.limits import MAX_FILE_BYTES

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in raw[:4]:
        report.root(source).stop("The file is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    try:
        return normalise_newlines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        location_after(
            normalise_newlines(raw[: error.start].decode(encoding, "replace")), source, report
        ).stop(f"The byte 0x{raw[error.start]:02X} is not valid {encoding.upper()}. Save the file as UTF-8.")


def normalise_newlines(text: str) -> str:
    # A file that was converted to CRLF twice ends its lines with CR CR LF.
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def location_after(text: str, source: str, report: Diagnostics) -> Location:
    """The place of the character that follows `text`, the start of a file."""
    return report.root(source, DocumentNode(None, (text.count("\n") + 1, len(text) - text.rfind("\n"))))

"""The pattern language of git's ignore files, on bytes.

pathspec is not used: it lacks `[[:class:]]`, and takes about a second to put 20,000 names through a usual
.gitignore, several times what the rest of an unchanged sync costs.
"""

from __future__ import annotations

import re
from itertools import groupby
from typing import NamedTuple

from skyhop.common.files import decode_text

_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"\x21-\x7e",
    b"lower": rb"a-z",
    b"print": rb"\x20-\x7e",
    b"punct": rb"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}
_TOKEN = rb"(?s)\*+|\[[!^]?+\]?+(?:\[:[^\]]*:\]|\\.|[^\]\\])*+\]|\\.|."
_MEMBER = rb"(?s)\[:([^\]]*):\]|(\\.|.)(?:-(\\.|.))?"
_STAR, _FOLDERS = b"*", b"**/"


class _IgnoreRule(NamedTuple):
    glob: bytes
    keeps: bool
    folders_only: bool
    anchored: bool


class Patterns:
    """One ignore file. Most lines are a name or a `*.suffix`, and those need no regular expression."""

    def __init__(self, data: bytes, *, loose: bool = False) -> None:
        """`loose` also takes indented lines and a leading `./`, as .skyignore files have them."""
        try:
            text = decode_text(data, "surrogateescape")  # so that a name that is not UTF-8 keeps its bytes
        except UnicodeDecodeError:  # UTF-16 that is cut short
            text = decode_text(data, "replace")
        # PowerShell's `>>` appends UTF-16 to a file of any encoding. No name holds a NUL.
        lines = text.replace("\0", "").encode(errors="surrogateescape").splitlines()
        rules = [rule for line in lines if (rule := _parse_rule(line, loose))]
        # The last matching line decides, so runs of lines with one verdict are tried last to first.
        runs = [list(run) for _, run in groupby(reversed(rules), key=lambda rule: rule.keeps)]
        file_runs = ([rule for rule in run if not rule.folders_only] for run in runs)
        self._for_folders = [_RuleGroup(run) for run in runs]
        self._for_files = [_RuleGroup(run) for run in file_runs if run]

    def __bool__(self) -> bool:
        return bool(self._for_folders)

    def ignores(self, path: bytes, name: bytes, is_folder: bool) -> bool | None:
        """Whether the path is ignored, or None if no line matches. It is relative to the file's folder."""
        for run in self._for_folders if is_folder else self._for_files:
            if (
                name in run.names
                or name.endswith(run.suffixes)
                or (run.name_globs and run.name_globs(name))
                or (run.path_globs and run.path_globs(path))
            ):
                return run.ignores
        return None


class _RuleGroup:
    """Consecutive rules with one verdict, compiled to be matched together."""

    def __init__(self, rules: list[_IgnoreRule]) -> None:
        self.ignores = not rules[0].keeps
        self.names: set[bytes] = set()
        suffixes, name_globs, path_globs = [], [], []
        for rule in rules:
            if rule.anchored:
                path_globs.append(_glob_to_regex(rule.glob))
            elif _is_literal(rule.glob):
                self.names.add(rule.glob)
            elif rule.glob.startswith(b"*") and _is_literal(rule.glob[1:]):
                suffixes.append(rule.glob[1:])
            else:
                name_globs.append(_glob_to_regex(rule.glob))
        self.suffixes = tuple(suffixes)
        self.name_globs = re.compile(b"|".join(name_globs), re.DOTALL).fullmatch if name_globs else None
        self.path_globs = re.compile(b"|".join(path_globs), re.DOTALL).fullmatch if path_globs else None


def _parse_rule(line: bytes, loose: bool) -> _IgnoreRule | None:
    if loose:
        line = line.lstrip().rstrip(b"\t")
    if line.startswith(b"#"):
        return None
    glob = line.rstrip(b" ")
    if (len(glob) - len(glob.rstrip(b"\\"))) % 2:
        glob = line[: len(glob) + 1]  # A backslash keeps the space after it.
    keeps, folders_only = glob.startswith(b"!"), glob.endswith(b"/")
    glob = glob.removeprefix(b"!").removesuffix(b"/")
    if loose and glob.startswith(b"./"):
        glob = glob[1:]
    return _IgnoreRule(glob.removeprefix(b"/"), keeps, folders_only, b"/" in glob) if glob else None


def _is_literal(glob: bytes) -> bool:
    return len(glob.translate(None, b"*?[\\")) == len(glob)


def _glob_to_regex(glob: bytes) -> bytes:
    tokens: list[bytes] = re.findall(_TOKEN, glob)
    pieces: list[bytes] = []
    for at, token in enumerate(tokens):
        before, after = tokens[at - 1] if at else b"/", tokens[at + 1 : at + 2]
        if token in (b"[", b"\\"):
            return b"(?!)"  # Left open, so git matches nothing.
        if token.startswith(b"**") and before.endswith(b"/") and after in ([], [b"/"]):
            pieces += [_FOLDERS] if after else [_FOLDERS, _STAR]
        elif token.startswith(b"*"):
            pieces.append(_STAR)
        elif token == b"?":
            pieces.append(b"[^/]")
        elif token.startswith(b"["):
            pieces.append(_bracket_to_regex(token[1:-1]))
        elif not (token == b"/" and pieces[-1:] == [_FOLDERS] and before != b"/"):
            pieces.append(re.escape(token[-1:]))
    # Taking the first fit of everything between two wildcards loses no match, and bounds the backtracking.
    *stretches, last = _split(pieces, _FOLDERS)
    regex = b""
    for stretch in stretches:
        regex += (b"(?>(?:[^/]*/)*?%s)" if regex else b"(?:%s)") % _join_stars(stretch)
    return regex + (b"(?:[^/]*/)*" if stretches else b"") + _join_stars(last)


def _join_stars(pieces: list[bytes]) -> bytes:
    first, *rest = (b"".join(part) for part in _split(pieces, _STAR))
    middle = b"".join(b"(?>[^/]*?%s)" % part for part in rest[:-1])
    return first + middle + (b"[^/]*" + rest[-1] if rest else b"")


def _split(pieces: list[bytes], at: bytes) -> list[list[bytes]]:
    parts: list[list[bytes]] = [[]]
    for piece in pieces:
        if piece == at:
            parts.append([])
        else:
            parts[-1].append(piece)
    return parts


def _bracket_to_regex(inside: bytes) -> bytes:
    negated = inside.startswith((b"!", b"^"))
    members = b""
    for named, low, high in re.findall(_MEMBER, inside[1:] if negated else inside):
        if low:
            members += rb"\x%02x-\x%02x" % (low[-1], max(low[-1], (high or low)[-1]))
        elif named in _CLASSES:
            members += _CLASSES[named]
        else:
            return b"(?!)"
    return b"(?!/)[%s%s]" % (b"^" if negated else b"", members)

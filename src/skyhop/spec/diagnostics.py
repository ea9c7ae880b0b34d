"""Collects every error and warning about an input, each with its file, line and key."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from msgspec import Struct, structs

from skyhop.spec.errors import SkyhopError

MAX_PROBLEMS = 100
_MAX_MESSAGE_CHARS = 600

Position = tuple[int, int]  # line and column, from 1


class DocumentNode(Struct, eq=False):
    """A value of a YAML file, and where it is written."""

    value: Any
    position: Position
    children: dict[str | int, tuple[Position, DocumentNode]] = {}  # with the position of the key
    written: str | None = None  # the text of a single value
    printed: str | None = None  # what Python prints for it, unless it is text

    __repr__ = object.__repr__  # never the value, which may be a secret


class Diagnostics:
    """The errors and warnings of one input. It raises `error` at the end, or once there are too many."""

    def __init__(self, error: type[SkyhopError]) -> None:
        self._error = error
        self._errors: dict[str, Position] = {}
        self._warnings: dict[str, Position] = {}
        self._warning_keys: dict[str, str] = {}
        self._warning_count = 0
        self.error_count = 0
        self.secrets: dict[str, str] = {}  # by name: values that no message may show
        self.values_seen = 0
        self.chars_seen = 0

    def root(self, source: str = "", node: DocumentNode | None = None) -> Location:
        position = node.position if node else None
        return Location(self, source, (), node, position, position)

    def add_error(self, line: str, position: Position | None) -> None:
        self.error_count += 1
        self._errors[self._sanitize(line)] = position or (0, 0)
        if self.error_count >= MAX_PROBLEMS:
            self.stop(f"Stopped after {MAX_PROBLEMS} errors.")

    def add_warning(self, line: str, position: Position | None, key: str) -> None:
        if not self.warned_enough:
            self._warning_count += 1
            line = self._sanitize(line)
            self._warnings[line], self._warning_keys[line] = position or (0, 0), self._sanitize(key)

    @property
    def warned_enough(self) -> bool:
        return self._warning_count >= MAX_PROBLEMS

    def stop(self, *last_lines: str) -> NoReturn:
        raise self._error("\n".join([*sorted(self._errors, key=self._errors.__getitem__), *last_lines]))

    def finish(self) -> list[str]:
        """Raises if there was any error. Otherwise returns the warnings, in file order."""
        if self._errors:
            self.stop()
        lines = sorted(self._warnings, key=self._warnings.__getitem__)
        return [*lines, f"Stopped after {MAX_PROBLEMS} warnings."] if self.warned_enough else lines

    def warning_keys(self) -> dict[str, str]:
        """As `finish`, each warning with a key that is the same wherever in a file its subject is."""
        return {line: self._warning_keys.get(line, line) for line in self.finish()}

    def _sanitize(self, line: str) -> str:
        for name, value in self.secrets.items():
            line = line.replace(value, f"${name}").replace(repr(value)[1:-1], f"${name}")
        if len(line) > _MAX_MESSAGE_CHARS:
            line = f"{line[: _MAX_MESSAGE_CHARS // 2]}...{line[-_MAX_MESSAGE_CHARS // 2 :]}"
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


class Location(Struct, eq=False):
    """A position in an input, to report problems at. `location / key` is that of the key's value."""

    report: Diagnostics
    source: str
    path: tuple[str | int, ...]
    node: DocumentNode | None
    key_position: Position | None
    position: Position | None

    def __truediv__(self, key: str | int) -> Location:
        path = (*self.path, key)
        if self.node is None or key not in self.node.children:
            return Location(self.report, self.source, path, None, self.position, self.position)
        key_position, node = self.node.children[key]
        # A map or list starts on the line below its key, and the key is what a reader looks for.
        position = key_position if node.written is None else node.position
        return Location(self.report, self.source, path, node, key_position, position)

    @property
    def key(self) -> Location:
        """The same place, pointing at the key rather than its value."""
        return structs.replace(self, position=self.key_position)

    @property
    def unnamed(self) -> Location:
        """The same place without its last key in messages, for a key that may hold a secret."""
        return structs.replace(self, path=self.path[:-1])

    def error(self, message: str) -> None:
        self.report.add_error(self._line(message), self.position)

    def warn(self, message: str) -> None:
        self.report.add_warning(self._line(message), self.position, key=f"{self.path}: {message}")

    def stop(self, message: str) -> NoReturn:
        """Reports an error after which there is no use in reading on, and raises."""
        self.error(message)
        self.report.stop()

    def _line(self, message: str) -> str:
        where = f"{self.source}:{self.position[0]}:{self.position[1]}" if self.position else self.source
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return ": ".join(part for part in (where, path.removeprefix("."), message) if part)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A question naming the closest of `known`, with a leading space. Empty if none is close."""
    import difflib
    import unicodedata

    by_spelling = {name.lower().replace("-", "_"): name for name in known}
    spelling = unicodedata.normalize("NFKC", word[:100]).strip().lower().replace("-", "_")
    if spelling == "k8s" and "kubernetes" in by_spelling:
        spelling = "kubernetes"
    close = difflib.get_close_matches(spelling, by_spelling, 1, 0.65)
    return f" Did you mean {by_spelling[close[0]]!r}?" if close else ""


def join_with_or(words: Iterable[str]) -> str:
    """`a, b or c`."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def log_warnings(warnings: Iterable[str]) -> None:
    """Logs warnings that cannot be returned. With logging not set up, they go to stderr."""
    for warning in warnings:
        import logging

        logging.getLogger("skyhop").warning("Warning: %s", warning)

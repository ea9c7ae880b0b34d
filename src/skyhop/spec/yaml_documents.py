"""Reads YAML into plain data that remembers its lines, and writes it. Importing this imports PyYAML.

Values are read by YAML 1.1's rules, as SkyPilot reads them. Keys are always the text that was written.
"""

from __future__ import annotations

import re
from typing import Any, NoReturn

import yaml

from skyhop.spec.diagnostics import Diagnostics, DocumentNode, Location, Position
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES, TOO_DEEP, TOO_MANY
from skyhop.spec.text_files import TOO_BIG, location_after, normalize_newlines

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_TYPED = frozenset({"bool", "float", "int", "null", "timestamp"})
_MAX_NUMBER_CHARS = 200  # longer digits stay text: converting them takes quadratic time
_UNPRINTABLE = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]"

_ADVICE = {
    "mapping values are not allowed": "Check the indentation, and quote a value that contains ': '.",
    "cannot start any token": "Quote a value that starts with @, ` or %.",
    "expected key": "Check that the line is indented like its neighbours, and that quotes are closed.",
    "expected ':'": "Write `key: value`, with a space after the colon, or indent the line if it is script.",
    "unknown escape": "Use single quotes around a value that contains backslashes.",
    "hexdecimal number": "Use single quotes around a value that contains backslashes.",
    "end of stream": "Close the quote.",
}


def load_documents(text: str, source: str, report: Diagnostics) -> list[tuple[Any, Location]]:
    """The value and the root of each document that is not empty. A value still shares what aliases share."""
    if len(text) > MAX_FILE_BYTES:
        report.root(source).stop(TOO_BIG)
    text = normalize_newlines(text)
    if found := re.search(_UNPRINTABLE, text):
        location_after(text[: found.start()], source, report).stop(
            f"YAML cannot hold the control character U+{ord(found[0]):04X}. Remove or escape it."
        )
    composer = _Composer(text, source, report)
    try:
        return [(it.value, report.root(source, it)) for it in composer.documents() if it.value is not None]
    except yaml.MarkedYAMLError as error:
        composer.stop(_position(error.problem_mark), _explain(error, text))


def _position(mark: Any) -> Position:
    return (mark.line + 1, mark.column + 1) if mark else (1, 1)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    """Describes a syntax error, with advice. It never quotes the line, which may hold a secret."""
    problem = error.problem or "it cannot be read"
    number = _position(error.problem_mark)[0]
    *_, above, line = ["", "", *text.split("\n")[:number]]
    indent = line[: len(line) - len(line.lstrip())]
    if "\t" in indent:
        advice = "Indent with spaces, not tabs."
    elif indent.strip(" "):
        advice = "The line is indented with no-break or other special spaces. Retype them."
    elif line.startswith("```"):
        advice = "Remove the ``` lines, which are Markdown."
    elif re.search(r":[^\S \t\n]", f"{above}\n{line}"):
        advice = (
            "A colon here or on the line above has a no-break or other special space after it. Retype it."
        )
    else:
        advice = next((advice for words, advice in _ADVICE.items() if words in problem), "")
    if error.context and error.context_mark and error.context_mark.line + 1 != number:
        problem += f" {error.context} that starts on line {error.context_mark.line + 1}"
    return f"This is not valid YAML: {problem}. {advice}".strip()


class _Composer:
    """Builds nodes from the parser's events, so that it can stop as soon as a limit is passed."""

    def __init__(self, text: str, source: str, report: Diagnostics) -> None:
        self._loader = _Loader(text)
        self._source = source
        self._report = report
        self._anchors: dict[str, DocumentNode] = {}
        self._values = 0

    def documents(self) -> list[DocumentNode]:
        found = []
        while not isinstance(event := self._loader.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors = {}
                found.append(self._node(self._loader.get_event(), 0))
        return found

    def stop(self, position: Position, message: str) -> NoReturn:
        self._at(position).stop(message)

    def _at(self, position: Position) -> Location:
        return self._report.root(self._source, DocumentNode(None, position))

    def _count(self, values: int, position: Position) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            self.stop(position, TOO_MANY)

    def _node(self, event: Any, depth: int) -> DocumentNode:
        position = _position(event.start_mark)
        self._count(1, position)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self.stop(
                    position, "This alias has no finished anchor above it. Quote text that starts with *."
                )
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, position)
        elif depth >= MAX_DEPTH:
            self.stop(position, TOO_DEEP)
        elif event.tag not in (None, "!", f"{_TAG}map", f"{_TAG}seq"):
            self.stop(position, "This YAML tag is not supported. Remove it.")
        elif isinstance(event, yaml.SequenceStartEvent):
            node = self._list(position, depth + 1)
        else:
            node = self._map(position, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, position: Position) -> DocumentNode:
        node = DocumentNode(event.value, position, written=event.value)
        if event.tag == "!":
            self._at(position).warn(
                "YAML takes a leading ! for a tag, and drops it. Put the value in quotes."
            )
        elif (event.tag or f"{_TAG}str").removeprefix(_TAG) not in {"str", *_TYPED}:
            self._at(position).error("YAML reads a leading ! as a tag. Put the value in quotes.")
        if len(event.value) > _MAX_NUMBER_CHARS:
            return node
        tag = event.tag
        if tag in (None, "!"):
            tag = self._loader.resolve(yaml.ScalarNode, event.value, event.implicit)
        kind = tag.removeprefix(_TAG)
        if kind in _TYPED:
            try:
                value = self._loader.yaml_constructors[tag](self._loader, yaml.ScalarNode(tag, event.value))
            except (ValueError, LookupError, AttributeError):
                return node  # it only looks like one, as 2024-13-45 and 0x_ do
            node.printed = str(value)
            if kind != "timestamp":
                node.value = value
        return node

    def _list(self, position: Position, depth: int) -> DocumentNode:
        node = DocumentNode([], position)
        while not isinstance(event := self._loader.get_event(), yaml.SequenceEndEvent):
            item = self._node(event, depth)
            node.children[len(node.value)] = (item.position, item)
            node.value.append(item.value)
        return node

    def _map(self, position: Position, depth: int) -> DocumentNode:
        own: dict[str | int, tuple[Position, DocumentNode]] = {}
        node = DocumentNode(None, position)
        while not isinstance(event := self._loader.get_event(), yaml.MappingEndEvent):
            key = self._node(event, depth)
            if key.written is None:
                self.stop(
                    key.position, "A key must be text. Quote a value that starts with {{, or fill it in."
                )
            self._values -= 1  # a key and its value count once
            value = self._node(self._loader.get_event(), depth)
            if key.written in own:
                self._at(key.position).error(
                    f"The key {key.written!r} is already on line {own[key.written][0][0]}. Keep only one."
                )
            own[key.written] = (key.position, value)
        if "<<" in own:
            self._apply_merge_key(node, *own.pop("<<"))
        node.children.update(own)
        node.value = {key: child.value for key, (_, child) in node.children.items()}
        return node

    def _apply_merge_key(self, node: DocumentNode, position: Position, merged: DocumentNode) -> None:
        is_list = isinstance(merged.value, list)
        for parent in reversed([child for _, child in merged.children.values()] if is_list else [merged]):
            if not isinstance(parent.value, dict):
                self.stop(position, "<< takes a map or a list of maps, such as `<<: *defaults`.")
            self._count(len(parent.children) + 1, position)
            node.children.update(parent.children)


def load_document(text: str, source: str, report: Diagnostics) -> tuple[Any, Location]:
    """The value of a file that holds at most one document."""
    first, *others = load_documents(text, source, report) or [(None, report.root(source))]
    for _, at in others:
        at.stop("A second document starts here, and only one is allowed. Remove the --- line.")
    return first


class BlockDumper(yaml.SafeDumper):
    """Writes text of several lines as a block, the way that people do, and uses no aliases."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    def ignore_aliases(self, data: object) -> bool:
        return True


class _SpacedDumper(yaml.SafeDumper):
    """Leaves a blank line between top-level keys, so that the text matches SkyPilot's to the byte."""

    def expect_block_mapping_key(self, first: bool = False) -> None:
        if self.indent == 0 and not first and not isinstance(self.event, yaml.MappingEndEvent):
            self.write_line_break()
            self.write_line_break()
        super().expect_block_mapping_key(first)


def dump_document(data: dict[str, Any]) -> str:
    try:
        return yaml.dump(data, Dumper=_SpacedDumper, sort_keys=False)
    except yaml.YAMLError:
        raise InvalidTaskError("A value is a Python object that YAML cannot hold. Give plain data.") from None

"""Counting and aligning text for people to read."""


def plural(count: float, noun: str) -> str:
    """`1 node` or `2 nodes`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def display_width(text: str) -> int:
    """How many terminal columns the text takes: two for a wide character, and none for a combining one."""
    if text.isascii():
        return len(text)
    from unicodedata import category, east_asian_width

    spacing = (char for char in text if category(char) not in ("Mn", "Me"))
    return sum(2 if east_asian_width(char) in ("W", "F") else 1 for char in spacing)


def padding(text: str, width: int) -> str:
    """The spaces that fill a column of `width` after `text`."""
    return " " * (width - display_width(text))

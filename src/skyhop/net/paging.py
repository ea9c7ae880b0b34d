"""Reads a listing that comes in pages, up to a limit."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from skyhop.spec.errors import Unreachable

_Row = TypeVar("_Row")

MAX_ROWS = 50_000
_MAX_PAGES = 5_000  # a filtered listing may have many empty ones


class PageBudget:
    """Ends a listing that is too long to hold, or that never ends."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._tokens: set[int] = set()

    def check(self, token: object, rows_held: int) -> None:
        """Call it before asking for the page that `token` names. It raises rather than cut the list."""
        if hash(token) in self._tokens:
            raise Unreachable(f"{self._what} names the same page again and again. Try again later.")
        self._tokens.add(hash(token))
        if rows_held > MAX_ROWS or len(self._tokens) > _MAX_PAGES:
            raise Unreachable(
                f"{self._what} has over {MAX_ROWS:,} entries or {_MAX_PAGES:,} pages, which is the limit."
            )


async def paginate(what: str, get_page: Callable[[Any], Awaitable[tuple[Iterable[_Row], Any]]]) -> list[_Row]:
    """The rows of all pages. `what` names the listing in errors.

    `get_page` takes a page's token, which is None for the first, and gives its rows and the next token.
    """
    found: list[_Row] = []
    token, budget = None, PageBudget(what)
    while True:
        rows, token = await get_page(token)
        found += rows
        if not token:
            return found
        budget.check(token, len(found))

"""The budget of a listing that comes in pages."""

from __future__ import annotations

from skyhop.spec.errors import Unreachable

MAX_ROWS = 50_000
_MAX_PAGES = 5_000  # a filtered listing may have many empty ones


class PageBudget:
    """Ends a listing that is too long to hold, or that never ends."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._tokens: set[int] = set()

    def check(self, token: object, rows_held: int) -> None:
        """Call it before asking for the page that `token` names. A part is never taken for the whole."""
        if hash(token) in self._tokens:
            raise Unreachable(f"{self._what} names the same page again and again. Try again later.")
        self._tokens.add(hash(token))
        if rows_held > MAX_ROWS or len(self._tokens) > _MAX_PAGES:
            raise Unreachable(
                f"{self._what} has over {MAX_ROWS:,} entries or {_MAX_PAGES:,} pages, which is the limit."
            )

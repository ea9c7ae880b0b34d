"""Where plugins import the types of `ListsBelongings` from."""

from skyhop.providers.base import Belonging, Belongings, ListsBelongings

__all__ = ["Belonging", "Belongings", "ListsBelongings"]

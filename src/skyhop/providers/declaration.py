"""What a plugin's declaration is written with. These names are public, and quick to import."""

from skyhop.spec.declarations import VM_KEYS, Declaration
from skyhop.spec.validators import BOOL, TEXT, Either, Fields, Integer, ListOf, MapOf, Number, OneOf, Text

__all__ = [
    "BOOL",
    "TEXT",
    "VM_KEYS",
    "Declaration",
    "Either",
    "Fields",
    "Integer",
    "ListOf",
    "MapOf",
    "Number",
    "OneOf",
    "Text",
]

"""Config keys that are accepted with one warning.

To bring one into effect, take its wrapper off and describe it in docs/config-reference.md.
"""

from __future__ import annotations

from skyhop.spec.shapes import Shape, Warned

NO_INSTALL = "skyhop installs nothing on a node"


def later(shape: Shape) -> Shape:
    return Warned(shape, "Ignored: this is for a feature that skyhop does not run yet.")


def no_meaning(shape: Shape, why: str) -> Shape:
    return Warned(shape, f"Ignored: {why}.")

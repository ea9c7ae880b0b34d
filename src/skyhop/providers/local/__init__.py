"""Nodes that are folders and supervisors on the server's own machine."""

from skyhop.providers.local.provider import LocalProvider

__all__ = ["LocalProvider"]

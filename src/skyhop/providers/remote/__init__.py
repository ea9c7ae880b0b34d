"""Machines reached over SSH. Importing this is cheap: asyncssh is loaded by the first connection."""

from skyhop.providers.remote.connections import Connections, Remote, Result
from skyhop.providers.remote.target import Target

__all__ = ["Connections", "Remote", "Result", "Target"]

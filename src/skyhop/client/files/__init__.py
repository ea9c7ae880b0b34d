"""From a user's disk to the server."""

from skyhop.client.files.sending import upload

__all__ = ["upload"]

"""SSH node pools: machines that the user already has."""

from skyhop.providers.ssh.provider import SSHProvider

__all__ = ["SSHProvider"]

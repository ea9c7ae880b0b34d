from tests.ssh_lab import hosts, sky_ssh

__all__ = ["hosts", "sky_ssh"]

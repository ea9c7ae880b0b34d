"""Shells, ports and SSH, bridged to a provider's `exec` and `forward`."""

"""Hosts that are reached over SSH, and the nodes on them. asyncssh is loaded by the first connection."""

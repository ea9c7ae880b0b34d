"""Copies uploaded files to a node, sending only the difference and losing nothing that a job made."""

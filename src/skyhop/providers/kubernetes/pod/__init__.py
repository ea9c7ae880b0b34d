"""A node's pod: its manifest, and what state it is in."""

"""The scripts that run on a node, and the typed reader and writer of their files. Internal."""

"""The scripts that run on a node, and the driver through which the server uses them."""

"""The server's connections to running nodes, and what it reads over them."""

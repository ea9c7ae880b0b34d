"""The routes. `table.py` lists them all, and `server.py` holds the handlers that deal in HTTP itself."""

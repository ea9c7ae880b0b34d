"""The routes. `table.py` lists them all; the other modules hold the handlers that deal in HTTP itself."""

"""HTTP routes and the server process. Internal."""

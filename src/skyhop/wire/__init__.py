"""What the client and the server say to each other. Internal."""

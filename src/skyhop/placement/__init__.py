"""Offers and a request in, a ranked list with reasons out. No I/O. Internal."""

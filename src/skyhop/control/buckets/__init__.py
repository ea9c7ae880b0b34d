"""Buckets: finding and checking them, named storage, and getting them onto nodes."""

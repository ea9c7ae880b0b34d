"""Garbage collection: removes what no record needs any more."""

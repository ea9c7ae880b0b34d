"""Alembic scripts. Revisions are zero-padded numbers, so that they sort by age."""

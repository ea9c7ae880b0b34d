"""Flags in, tables out. Internal."""

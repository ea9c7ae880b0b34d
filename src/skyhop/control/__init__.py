"""Reconcilers: pure decisions, and the runner that carries them out. Internal."""

"""Plumbing that every layer uses. It knows nothing of tasks or clusters, and is quick to import."""

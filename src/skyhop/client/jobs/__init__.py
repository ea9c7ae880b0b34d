"""Managed jobs and pools in the SDK. Their public names are exported by `skyhop.jobs`."""

"""One folder per back end, behind the interface in `base`."""

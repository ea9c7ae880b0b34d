"""A client of the Kubernetes API. It knows nothing of plans or clusters."""

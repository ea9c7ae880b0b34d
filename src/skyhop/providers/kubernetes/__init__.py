"""Clusters as pods. Speaks to the API server directly, so it needs no kubectl."""

from skyhop.providers.kubernetes.provider import KubernetesProvider

__all__ = ["KubernetesProvider"]

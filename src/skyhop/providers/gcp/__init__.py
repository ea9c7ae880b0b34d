"""Google Compute Engine, through its REST API and google-auth."""

from skyhop.providers.gcp.provider import GCPProvider as GCPProvider

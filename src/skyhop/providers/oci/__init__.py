"""Oracle Cloud Infrastructure, through its REST API."""

from skyhop.providers.oci.provider import OCIProvider as OCIProvider

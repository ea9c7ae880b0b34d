"""Azure virtual machines, through the Resource Manager API."""

from skyhop.providers.azure.provider import AzureProvider as AzureProvider

"""RunPod's Secure Cloud, through version 2 of its REST API."""

from skyhop.providers.runpod.provider import RunPodProvider as RunPodProvider

"""Back ends as objects, under the name that SkyPilot's scripts use: `sky.clouds.Kubernetes()`."""

# ruff: noqa: F403, F405 - `__all__` is the one list of what is public
from skyhop.spec.objects.clouds import *

__all__ = [
    "AWS",
    "DO",
    "GCP",
    "IBM",
    "OCI",
    "SCP",
    "SSH",
    "Azure",
    "Cloud",
    "Cudo",
    "Fluidstack",
    "Hyperbolic",
    "Kubernetes",
    "Lambda",
    "Local",
    "Mithril",
    "Nebius",
    "Paperspace",
    "PrimeIntellect",
    "RunPod",
    "Seeweb",
    "Shadeform",
    "Slurm",
    "Vast",
    "Verda",
    "Vsphere",
    "Yotta",
]

"""Clusters that are Slurm allocations, reached through a login node or from one."""

from skyhop.providers.slurm.provider import SlurmProvider

__all__ = ["SlurmProvider"]

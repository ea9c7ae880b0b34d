from tests.slurm_lab import sky_on_login_node, sky_slurm, slurm

__all__ = ["sky_on_login_node", "sky_slurm", "slurm"]

"""Jobs on a cluster, from copying their files to their final status. Managed jobs are in `control.jobs`."""

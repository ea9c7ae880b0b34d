"""Clusters and the jobs on them.

`commands` writes what users want. `controller` observes the nodes and calls the pure `decide`, which by the
cluster's `phase` goes to `provisioning`, `health` or `teardown`. `executor` runs the `actions` that result.
"""

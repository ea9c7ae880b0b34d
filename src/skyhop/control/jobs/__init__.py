"""Managed jobs: rows that drive clusters, through the same commands as `launch`.

`commands` stores a job. `scheduler` says whose turn it is to look for room. `decide` and `attempts` are
pure and read only rows, so `controller` has `apply` write their changes in the transaction that read them.
"""

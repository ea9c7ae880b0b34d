"""Managed jobs: rows that drive clusters, through the same intake as `launch`.

`submit` stores a job. `scheduler` says whose turn it is to look for room. `decide` is pure, and reads only
rows, so `runner` applies its `changes` in the transaction that read them.
"""

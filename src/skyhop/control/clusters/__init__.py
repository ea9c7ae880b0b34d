"""Clusters and their jobs.

`intake` writes what users want. `decide` compares that with what is seen, and is pure. `runner` gathers what
is seen, stores the decision, and has `perform` carry out its `actions`.
"""

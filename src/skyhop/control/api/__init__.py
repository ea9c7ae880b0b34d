"""The commands and queries that routes call. Each authorizes its caller in the transaction that it runs.

A function that `server/routes/table.py` names is a public route: its parameters' names, its types and its
docstring are those of the OpenAPI document. `call` is the body.
"""

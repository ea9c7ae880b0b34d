"""The commands and queries that routes call. Each authorizes its caller in the transaction that it runs."""

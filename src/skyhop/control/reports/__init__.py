"""Read-only summaries: what clusters have cost, and which accelerators are free or for rent."""

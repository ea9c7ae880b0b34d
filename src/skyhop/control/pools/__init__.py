"""Pools: clusters that are set up once and kept warm, for managed jobs to share."""

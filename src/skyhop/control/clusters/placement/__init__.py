"""Choosing where a cluster goes: asking the back ends, quotas, and preparing a plan.

The ranking itself is pure, and is in `skyhop.placement`.
"""

"""What pools and services share: each is a set of like clusters, its members, that is kept at a size.

`health` says when a member has ended and how long to back off, `hysteresis` when the size follows the load,
and `members` creates and removes their clusters. Each kind has its own row and its own rollout policy.
"""

"""What pools and services share: each is a set of like clusters, its members, that is kept at a size."""

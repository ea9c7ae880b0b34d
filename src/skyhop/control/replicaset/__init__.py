"""What pools and services share: a set of like clusters that is kept at a size."""

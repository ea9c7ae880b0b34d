"""High availability: replicas of the server on PostgreSQL, of which the holder of a lease leads."""

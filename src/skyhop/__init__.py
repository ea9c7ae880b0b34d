"""Run AI work on the compute a team already has."""

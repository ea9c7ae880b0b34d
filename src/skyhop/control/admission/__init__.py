"""Checks a task, and completes it, before anything is stored or created."""

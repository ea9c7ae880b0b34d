"""Uploading the files of a task: ignore rules, hashing, git checkouts and buckets."""

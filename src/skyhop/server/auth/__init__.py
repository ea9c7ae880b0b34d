"""What a server needs to serve a team: logins, limits on callers, and the audit log."""

"""Who is calling: logins, accounts, roles, limits on callers, and the audit log."""

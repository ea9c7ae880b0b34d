"""Outbound connections: proxies, HTTP sessions, paged listings and TCP keepalive."""

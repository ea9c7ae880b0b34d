"""Finds a caller's cloud credentials and signs with them. Each cloud's module serves machines and buckets.

Everything is read from the variables that are passed in, never from this process's own. The client uses this
package for buckets, so each cloud's library is imported only when it is called.
"""

"""Holds what all algorithms share: running a candidate, reflecting on it, and reading replies."""

"""Algorithms and model providers, built on the core."""

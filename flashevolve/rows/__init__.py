"""Reads a user's files as rows, and splits them into training, validation and held-out sets."""

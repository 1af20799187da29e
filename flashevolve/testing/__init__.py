"""Aids for testing policies and workflows."""

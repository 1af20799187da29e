"""Scores whole candidates, compares them, and decides whether the winner should ship."""

"""Scores one reply to one row. Each kind of metric has a module, and `selection` names them."""

"""Finds the shortest prompt that is no worse, for `flashevolve shrink` and from Python.

blocks     how a prompt divides into blocks
workflow   the search: removals in groups, and then rewrites
api        how the rows are divided, and how the result is read
"""

from flashevolve.shrink.api import MarkedBlock, ShrinkResult, prepare, shrink

__all__ = ["MarkedBlock", "ShrinkResult", "prepare", "shrink"]

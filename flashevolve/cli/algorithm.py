"""The public names for adding an algorithm to the commands."""

from flashevolve.algorithm import Algorithm, Brief, Effort

__all__ = ["Algorithm", "Brief", "Effort"]

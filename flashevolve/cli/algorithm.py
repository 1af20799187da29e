"""An import path of an earlier release."""

from flashevolve.algorithm import Algorithm, Brief, Effort

__all__ = ["Algorithm", "Brief", "Effort"]

"""GEPA: reflective prompt evolution over a Pareto front."""

from .api import optimize, prepare
from .result import GEPAResult

__all__ = ["GEPAResult", "optimize", "prepare"]

"""Holds the policies: frozen values whose pure methods turn facts into decisions."""

from flashevolve.policies.control import Adaptive
from flashevolve.policies.speculation import EarlyStop, Reordering, Speculation
from flashevolve.policies.staleness import Full, Guarded, Reflective

__all__ = ["Adaptive", "EarlyStop", "Full", "Guarded", "Reflective", "Reordering", "Speculation"]

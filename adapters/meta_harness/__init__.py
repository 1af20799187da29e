"""Meta-Harness searches over the code around a frozen model."""

from flashevolve.adapters.meta_harness.api import HarnessResult, ScoredHarness, optimize, prepare
from flashevolve.adapters.meta_harness.sandbox import Limits

__all__ = ["HarnessResult", "Limits", "ScoredHarness", "optimize", "prepare"]

"""Evolves prompts by reflection, behind the interface of the gepa package."""

from flashevolve.adapters.gepa import optimize_anything
from flashevolve.adapters.gepa.api import optimize, prepare
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.stoppers import (
    CompositeStopper,
    FileStopper,
    MaxCandidateProposalsStopper,
    MaxMetricCallsStopper,
    MaxReflectionCostStopper,
    MaxTrackedCandidatesStopper,
    NoImprovementStopper,
    ScoreThresholdStopper,
    SignalStopper,
    StopperProtocol,
    TimeoutStopCondition,
)
from flashevolve.adapters.gepa.types import EvaluationBatch, EvaluationResult, GEPAAdapter, Image

__all__ = [
    "CompositeStopper", "EvaluationBatch", "EvaluationResult", "FileStopper", "GEPAAdapter",
    "GEPAResult", "Image", "MaxCandidateProposalsStopper", "MaxMetricCallsStopper",
    "MaxReflectionCostStopper", "MaxTrackedCandidatesStopper", "NoImprovementStopper",
    "ScoreThresholdStopper", "SignalStopper", "StopperProtocol", "TimeoutStopCondition",
    "optimize", "optimize_anything", "prepare",
]  # fmt: skip

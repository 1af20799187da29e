"""Helps to test policies and workflows with no model. docs/guides/test-a-policy.md shows how."""

from flashevolve.testing.comparison import PolicyComparison, compare_policies
from flashevolve.testing.contract import check_policy, pools, stale_items
from flashevolve.testing.simulation import Simulation, simulate, toy_job

__all__ = [
    "PolicyComparison",
    "Simulation",
    "check_policy",
    "compare_policies",
    "pools",
    "simulate",
    "stale_items",
    "toy_job",
]

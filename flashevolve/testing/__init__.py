"""Helps to test policies and workflows with no model. docs/guides/test-a-policy.md shows how."""

from flashevolve.testing.contract import check_policy, pools, stale_items
from flashevolve.testing.simulation import Simulation, simulate, toy_job

__all__ = ["Simulation", "check_policy", "pools", "simulate", "stale_items", "toy_job"]

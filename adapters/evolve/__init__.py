"""Improves the files that steer an agent, or a program: `flashevolve evolve`, from Python."""

from flashevolve.adapters.evolve.agent.api import AgentResult, evolve_agent, prepare_agent
from flashevolve.adapters.evolve.program import ProgramResult
from flashevolve.adapters.evolve.program import optimize as evolve_program
from flashevolve.adapters.evolve.program import prepare as prepare_program

__all__ = [
    "AgentResult",
    "ProgramResult",
    "evolve_agent",
    "evolve_program",
    "prepare_agent",
    "prepare_program",
]

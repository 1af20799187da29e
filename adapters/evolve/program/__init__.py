"""Evolves a program against an evaluator, as OpenEvolve defines one."""

from flashevolve.adapters.evolve.program.api import ProgramResult, optimize, prepare

__all__ = ["ProgramResult", "optimize", "prepare"]

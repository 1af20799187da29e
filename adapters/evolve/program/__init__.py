"""Evolves a program against an evaluator, as OpenEvolve defines one."""

"""Runs user code in local processes or on a Ray cluster, in place of threads."""

from flashevolve.adapters.executors.executors import Processes, Ray

__all__ = ["Processes", "Ray"]

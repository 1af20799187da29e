"""The public names with which an algorithm is put on the command line."""

from flashevolve.algorithm import Algorithm, Brief, Effort, FlagGroup
from flashevolve.history.result_format import ResultFormat

__all__ = ["Algorithm", "Brief", "Effort", "FlagGroup", "ResultFormat"]

"""Scores a prompt with no search, or compares two prompts or two models row by row."""

from flashevolve.adapters.evaluation.api import EvalResult, RowScore, VariantScore, evaluate
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.tasks.task import PromptTask, prompt_task

__all__ = [
    "EvalResult",
    "Evaluation",
    "PromptTask",
    "RowScore",
    "VariantScore",
    "evaluate",
    "prompt_task",
]

"""Reads a user's examples, splits them, and scores replies against them."""

from flashevolve.metrics.assertions import Assertions
from flashevolve.metrics.base import Scaled
from flashevolve.metrics.judge import Judge
from flashevolve.metrics.selection import (
    Metric,
    choose_metric,
    describe_scoring,
    metric_warnings,
    score_range,
)
from flashevolve.metrics.structured import Items, JsonFields, ToolCalls, read_schema
from flashevolve.metrics.text import Choice, Contains, Exact, Grade, Label, Math, Number
from flashevolve.rows.dataset import Dataset, load
from flashevolve.rows.prompt_files import components_of
from flashevolve.rows.row import Row, messages_of

__all__ = [
    "Assertions",
    "Choice",
    "Contains",
    "Dataset",
    "Exact",
    "Grade",
    "Items",
    "JsonFields",
    "Judge",
    "Label",
    "Math",
    "Metric",
    "Number",
    "Row",
    "Scaled",
    "ToolCalls",
    "choose_metric",
    "components_of",
    "describe_scoring",
    "load",
    "messages_of",
    "metric_warnings",
    "read_schema",
    "score_range",
]

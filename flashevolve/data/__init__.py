"""Read a user's examples, split them, and score replies against them."""

from flashevolve.data.dataset import Dataset, load
from flashevolve.data.examples import Row
from flashevolve.data.metric_choice import METRIC_NAMES, Metric, choose_metric
from flashevolve.data.metrics import Contains, Exact, Label, Number

__all__ = [
    "METRIC_NAMES",
    "Contains",
    "Dataset",
    "Exact",
    "Label",
    "Metric",
    "Number",
    "Row",
    "choose_metric",
    "load",
]

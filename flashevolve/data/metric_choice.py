"""Resolve a metric's name, or pick the metric that suits the answers."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from flashevolve.data.dataset import Dataset
from flashevolve.data.examples import Row
from flashevolve.data.labels import distinct_labels, look_like_labels
from flashevolve.data.metrics import Contains, Exact, Label, Number
from flashevolve.data.quantities import expected_number, has_decimal_comma, reads_either_way
from flashevolve.data.table import excerpt
from flashevolve.data.user_metric import import_metric
from flashevolve.errors import ConfigError

METRIC_NAMES = ("label", "exact", "contains", "number")

# The built-in metrics return (score, feedback). A user's may return anything, so check it.
Metric = Callable[[Row, str], Any]

# Enough for 0/1 classes and 0-5 ratings. More values than this are likely to be results.
_MAX_NUMERIC_LABELS = 6
_MAX_NAMED_LABELS = 1_000
# Above this share, the other answers are more likely slips than a different kind of task.
_MOSTLY = 0.75


def choose_metric(name: str | None, dataset: Dataset) -> tuple[str, Metric]:
    """The metric called `name`, or the default for `dataset`, and its name."""
    if name is not None and ":" in name:
        return name, import_metric(name)
    if not dataset.answer:
        raise ConfigError(
            "Rows with no answer need a metric of your own: --metric file.py:function"
        )
    answers = [row["answer"] for row in (*dataset.train, *dataset.val, *dataset.test)]
    match _default_name(answers) if name is None else name.strip().lower():
        case "label":
            return "label", _label(answers)
        case "number":
            _check_numbers(answers, dataset)
            return "number", Number()
        case "exact":
            return "exact", Exact()
        case "contains":
            return "contains", Contains()
    raise ConfigError(
        f"There is no metric {name!r}. Use {', '.join(METRIC_NAMES)}, "
        "or your own as module:function or file.py:function."
    )


def _default_name(answers: Sequence[str]) -> str:
    distinct = set(answers)
    # 007 is a code, which 7 does not answer.
    numbers = {a for a in distinct if expected_number(a) and not re.match(r"0\d", a)}
    numeric = sum(answer in numbers for answer in answers) >= _MOSTLY * len(answers)
    if look_like_labels(answers) and not (numeric and len(distinct) > _MAX_NUMERIC_LABELS):
        return "label"
    return "number" if numeric else "contains"


def _label(answers: Sequence[str]) -> Label:
    labels = distinct_labels(answers)
    if not 2 <= len(labels) <= _MAX_NAMED_LABELS:
        raise ConfigError(
            f"The label metric needs 2 to {_MAX_NAMED_LABELS:,} different answers, and the data "
            f"has {len(labels):,}. Check the --answer column, or use --metric exact or contains."
        )
    return Label(labels)


def _check_numbers(answers: Sequence[str], dataset: Dataset) -> None:
    distinct = dict.fromkeys(answers)
    continental = next(filter(has_decimal_comma, distinct), None)
    for answer in distinct:
        if expected_number(answer) is None:
            problem = "is not a number. Correct it, or use --metric exact or contains"
        elif continental and reads_either_way(answer):
            problem = (
                f"is ambiguous, since {excerpt(continental)} has a decimal comma. "
                "Write the answers like 1234.5"
            )
        else:
            continue
        place = dataset.answer_places.get(answer, "In the data")
        raise ConfigError(f"{place}: the answer {excerpt(answer)} {problem}.")

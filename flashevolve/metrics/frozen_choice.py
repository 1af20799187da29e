"""Chooses among the four metrics of release 0.1."""

import re

from flashevolve.metrics.frozen import Contains, Exact, Label, Number
from flashevolve.metrics.selection import Metric
from flashevolve.metrics.selection import choose_metric as choose_today
from flashevolve.rows.answers import distinct_labels, expected_number, look_like_labels
from flashevolve.rows.dataset import Dataset


def choose_metric(name: str | None, dataset: Dataset) -> tuple[str, Metric]:
    """Return the metric called `name`, or the default for `dataset`, and its name."""
    answers = [row["answer"] for row in (*dataset.train, *dataset.val, *dataset.test)]
    key = _default_name(answers) if name is None else name.strip().lower()
    if key == "label":
        return key, Label(distinct_labels(answers))
    if kind := {"number": Number, "exact": Exact, "contains": Contains}.get(key):
        return key, kind()
    return choose_today(name, dataset)


def _default_name(answers: list[str]) -> str:
    distinct = set(answers)
    numbers = {a for a in distinct if expected_number(a) and not re.match(r"0\d", a)}
    numeric = sum(answer in numbers for answer in answers) >= 0.75 * len(answers)
    if look_like_labels(answers) and not (numeric and len(distinct) > 6):
        return "label"
    return "number" if numeric else "contains"

"""Checks that a user's rows, metric and seed prompt fit each other, before any call."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from flashevolve._util.diagnostics import announce
from flashevolve.errors import ConfigError
from flashevolve.metrics.assertions import Assertions
from flashevolve.metrics.base import PureMetric, Scaled
from flashevolve.metrics.judge import Judge, rubric_text, rubric_values
from flashevolve.metrics.selection import built_in, check_rows, default_name, warnings_for
from flashevolve.metrics.structured import Items, JsonFields, ToolCalls
from flashevolve.metrics.text import Choice, Contains
from flashevolve.rows import templates
from flashevolve.rows.answers import option_columns
from flashevolve.rows.dataset import as_given, converted, in_a_file_form, listed, text_rows
from flashevolve.rows.examples import MetricName
from flashevolve.rows.row import Row, messages, prompt_of, variable_values
from flashevolve.rows.table import is_answer_name, name_key, named_like_inputs
from flashevolve.rows.variables import variables_in


def is_ours(metric: object) -> bool:
    """Say whether a metric is a value from `flashevolve.data`, which a log describes in full."""
    return isinstance(metric, PureMetric | Judge | Scaled)


def check_metric(metric: Any) -> None:
    if metric is None or is_ours(metric):
        return
    if isinstance(metric, type) or not callable(metric):
        raise ConfigError(f"metric must be a function of (row, answer), got {metric!r}")


def checked(
    sets: Sequence[tuple[str, Any]], metric: Any, seed: Mapping[str, str], *, labelled: bool
) -> tuple[list[list[Row]], Any]:
    """Return each named set's rows as plain data, and the metric as a task holds it."""
    check_metric(metric)
    prompt = prompt_of(seed)
    needs_answer = metric is None or isinstance(metric, PureMetric)
    needs_answer &= getattr(metric, "schema", None) is None
    found, in_file_forms = [], False
    places: dict[int, str] = {}
    for number, (name, given) in enumerate(sets, 1):
        scored = needs_answer and (labelled or number == len(sets))
        keys, rows = ("input", "answer") if scored else ("input",), listed(name, given)
        if in_a_file_form(rows, seed, keys) or (isinstance(metric, Choice) and _has_options(rows)):
            kind, rubric = (
                metric_name(metric),
                rubric_text(metric.rubric) if isinstance(metric, Judge) else "",
            )
            rows = converted(name, rows, seed, metric=kind, needs_answer=scored, rubric=rubric)
            in_file_forms = True
        else:
            rows = [_with_variables(row, prompt) for row in text_rows(name, rows, keys)]
        found.append(rows)
        places |= {id(row): f"{name}[{index}]" for index, row in enumerate(rows)}
    every = [row for rows in found for row in rows]
    answered = [row for row in every if row.get("answer") not in (None, "")]

    def place_of(row: Row) -> str:
        return places[id(row)]

    _check_variables(prompt, every, places)
    _check_templates(seed, every, places)
    if metric is None:
        metric = (
            built_in(default_name(answered), answered, place_of) if in_file_forms else Contains()
        )
        for warning in warnings_for(metric, answered, place_of):
            warnings.warn(warning, stacklevel=2)
    check_rows(metric, answered, place_of)
    if isinstance(metric, Judge):
        _check_rubric(rubric_text(metric.rubric), every, places)
        metric = attrs.evolve(metric, model=None)  # the job holds it, and logs it without its key
    return found, metric


def _has_options(rows: Sequence[Any]) -> bool:
    """Say whether rows have options that are not yet written into their input."""
    first = rows[0] if isinstance(rows[0], Mapping) else {}
    return "additional_context" not in first and bool(option_columns(list(map(str, first))))


def metric_name(metric: object) -> MetricName:
    """Return a name that has rows converted as this metric reads them."""
    names: dict[type, str] = {Choice: "choice", Items: "list", JsonFields: "json", Judge: "judge"}
    names[ToolCalls] = "calls"
    if metric is None or isinstance(metric, Assertions):
        return MetricName()
    if isinstance(metric, PureMetric | Judge):
        return MetricName(names.get(type(metric), "contains"))
    return MetricName(own=True)


def _with_variables(row: Row, prompt: str) -> Row:
    """Write out a variable's value, such as a date, that has no plain form."""
    given = as_given(row)
    for name in templates.needed(prompt):
        if name in given and row.get(name) == f"<{type(given[name]).__name__}>":
            row[name] = str(given[name])
    return row


def _check_variables(prompt: str, rows: Sequence[Row], places: Mapping[int, str]) -> None:
    """Refuse a variable that a row cannot fill. If no row fills any, the braces are plain text."""
    plain = (text for text in templates.parts_of(prompt) if not templates.is_jinja(text))
    names = [
        x
        for x in templates.needed(templates.joined(plain))
        if x != "input" and not is_answer_name(x)
    ]
    if not names:
        return
    offered = [variable_values(row).keys() for row in rows]
    keys = sorted(set().union(*offered))
    filled = [name for name in names if name in keys]
    misspelt = any(difflib.get_close_matches(n, keys, cutoff=0.8) for n in names if n not in keys)
    if not misspelt and len(named_like_inputs(filled)) == len(filled):
        if stray := [name for name in names if name not in keys]:
            announce(f"no row has a value for the prompt's {{{stray[0]}}}, so it is sent as it is")
        return
    for row, has in zip(rows, offered, strict=True):
        if missing := [name for name in names if name not in has]:
            raise ConfigError(
                f"{places[id(row)]} has no value for the prompt's variable {{{missing[0]}}}. "
                f"Its keys are {', '.join(row)}. If the braces are plain text, write them with "
                f"spaces: {{ {missing[0]} }}."
            )


def _check_templates(
    seed: Mapping[str, str], rows: Sequence[Row], places: Mapping[int, str]
) -> None:
    for row in rows if templates.templates_in(prompt_of(seed)) else ():
        try:
            messages(seed, row)
        except ConfigError as error:
            raise ConfigError(f"{places[id(row)]}: {error}.") from None


def _check_rubric(rubric: str, rows: Sequence[Row], places: Mapping[int, str]) -> None:
    for name in variables_in(rubric):
        if row := next((row for row in rows if name_key(name) not in rubric_values(row)), None):
            raise ConfigError(
                f"{places[id(row)]} has no value for the rubric's variable {{{name}}}. "
                f"If the braces are plain text, write them with spaces: {{ {name} }}."
            )

"""Behaviour 1 of the built-in metrics."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import attrs

from flashevolve.errors import ConfigError
from flashevolve.log.ids import logged_as
from flashevolve.metrics import text as metrics
from flashevolve.rows.answers import expected_number, final_number, find_labels, label_key
from flashevolve.rows.table import excerpt, listing

_REASONING = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)


@logged_as("flashevolve.data.metrics:Label")
@attrs.frozen
class Label(metrics.Label):
    """Right when the reply holds the right label and no other, as whole words in any case."""

    def __call__(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        answer = row["answer"]
        found = find_labels((*self.labels, answer), _without_reasoning(reply))
        allowed = f"Allowed answers: {listing(self.labels, most=40)}."
        if [label_key(label) for label in found] == [label_key(answer)]:
            return 1.0, f"Correct. {allowed}"
        if len(found) == 1:
            return 0.0, f"Wrong: the answer is {answer}, not {found[0]}. {allowed}"
        fault = "several answers" if found else "no allowed answer"
        return 0.0, f"Wrong: the reply gave {fault}. The answer is {answer}. {allowed}"


@logged_as("flashevolve.data.metrics:Exact")
@attrs.frozen
class Exact(metrics.Exact):
    """Right when the reply is the answer, apart from white space at either end."""

    def __call__(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        given, wanted = (
            unicodedata.normalize("NFC", text).strip()
            for text in (_without_reasoning(reply), row["answer"])
        )
        if given == wanted:
            return 1.0, "Correct."
        return 0.0, f"Wrong: the reply must be exactly '{wanted}', with nothing else."


@logged_as("flashevolve.data.metrics:Contains")
@attrs.frozen
class Contains(metrics.Contains):
    """Right when the answer is a substring of the reply, in the same case."""

    def __call__(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        answer = row["answer"]
        if answer in _without_reasoning(reply):
            return 1.0, f"Correct: the reply contains '{answer}'."
        context = (
            f"{key}: {value}" for key, value in (row.get("additional_context") or {}).items()
        )
        miss = f"Wrong: the reply must contain the answer '{answer}', exactly as written."
        return 0.0, "\n".join([miss, *context])


@logged_as("flashevolve.data.metrics:Number")
@attrs.frozen
class Number(metrics.Number):
    """Right when the reply's final number has the answer's value."""

    def __call__(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        answer = str(row["answer"])
        wanted, given = expected_number(answer), final_number(_without_reasoning(reply))
        if wanted is None:
            raise ConfigError(f"The number metric cannot score the answer {excerpt(answer)}.")
        if given and given.matches(wanted):
            return 1.0, f"Correct: the answer is {wanted.text}."
        fault = f"the reply's final number is {given.text}" if given else "the reply has no number"
        solution = f"\nWorked solution: {answer}" if "\n" in answer else ""
        return 0.0, f"Wrong: {fault}. The answer is {wanted.text}.{solution}"


def _without_reasoning(reply: str) -> str:
    # Some chat templates open the block themselves, so a reply may only close it.
    return _REASONING.sub("", reply).rpartition("</think>")[2]

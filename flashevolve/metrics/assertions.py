"""Applies the assertions that promptfoo's files hold in their `__expected` columns."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from flashevolve.errors import ConfigError
from flashevolve.metrics.base import PureMetric
from flashevolve.metrics.json_replies import NO_JSON, json_in, parsed
from flashevolve.metrics.structured import checked_schema, schema_faults
from flashevolve.rows.cells import as_structure, as_text
from flashevolve.rows.row import texts_under
from flashevolve.rows.table import excerpt
from flashevolve.values import Json

Check = Callable[[str], bool]

_ASSERTION = re.compile(
    r"(?P<negated>not-)?(?P<kind>[a-z]+(?:-[a-z\d]+)*)(?:\([\d.]+\))? *(?::(?P<value>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_GRADED = re.compile(r"grade|.*rubric|factuality|similar|g-eval|model-graded-.*|answer-relevance")
_OTHER_WITH_A_VALUE = re.compile(
    r"javascript|python|ruby|fn|eval|file|webhook|levenshtein|latency|cost|perplexity|bleu|gleu"
    r"|meteor|classifier|moderation|guardrails|pi|.*-.*"
)
_OTHER_ALONE = re.compile(r"(is|contains|context|rouge|trace|tool)-.*|moderation|guardrails")


class _Assertion(NamedTuple):
    check: Check
    wording: str  # completes "The reply must"


@attrs.frozen
class Assertions(PureMetric):
    """Scores the share of a row's `assertions`, such as "icontains: paris", that a reply meets."""

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        assertions = assertions_of(row)
        failed = [each.wording for each in assertions if not each.check(reply.strip())]
        if not failed:
            return 1.0, "Correct."
        return 1 - len(failed) / len(assertions), f"Wrong: the reply must {', and '.join(failed)}."

    def describe(self, row: Mapping[str, Any]) -> str:
        wordings = [each.wording for each in assertions_of(row)]
        marks = " Each has an equal share of the score." * (len(wordings) > 1)
        return f"The reply must {', and '.join(wordings)}.{marks}"


def assertions_of(row: Mapping[str, Any]) -> list[_Assertion]:
    """Parse a row's assertions, or else its answer as one. Raises `ConfigError` for a bad one."""
    return [_parse(text) for text in texts_under(row, "assertions") or [row["answer"]]]


def is_assertion(text: str) -> bool:
    """Say whether a text names one of the supported assertions, as "contains: Paris" does."""
    found = _ASSERTION.fullmatch(text)
    return bool(found and found["kind"] in _KINDS and (found["value"] or "-json" in text))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> _Assertion:
    found = _ASSERTION.fullmatch(text)
    kind = found["kind"].lower() if found else ""
    if not found or kind not in _KINDS:
        if found:
            _refuse_unsupported(found["kind"], alone=found["value"] is None and "(" not in text)
        return _equals(text)  # as promptfoo takes a cell with no type
    value = (found["value"] or "").strip()
    if not value and not kind.endswith("-json"):
        raise ConfigError(f"the assertion {kind} needs a value, as in '{kind}: Paris'")
    check, wording = _KINDS[kind](value)
    if found["negated"]:
        return _Assertion(lambda reply: not check(reply), f"not {wording}")
    return _Assertion(check, wording)


def _refuse_unsupported(kind: str, *, alone: bool) -> None:
    graded = _GRADED.fullmatch(kind) and (not alone or "-" in kind)
    if graded or (_OTHER_ALONE if alone else _OTHER_WITH_A_VALUE).fullmatch(kind):
        way = "--metric judge" if graded else "a metric of your own (--metric file.py:function)"
        raise ConfigError(
            f"the assertion {kind} is not supported. Use {way}, or one of {', '.join(_KINDS)}"
        )


def _equals(value: str) -> _Assertion:
    wanted = parsed(value) if value.startswith(("{", "[")) else NO_JSON
    return _Assertion(
        lambda reply: reply == value or (wanted is not NO_JSON and parsed(reply) == wanted),
        f"be exactly {value!r}",
    )


def _contains(value: str, *, fold: bool, of: str = "") -> _Assertion:
    listed = as_structure(value)
    listed = listed if isinstance(listed, list) else re.findall(r'\s*("[^"]*"|[^,]+)', value)
    parts = [as_text(each).strip().strip('"') for each in listed] if of else [value]
    case = str.casefold if fold else str
    enough = any if of == "any" else all
    which = f"{of} of " * bool(of) + ", ".join(map(repr, parts))
    return _Assertion(
        lambda reply: enough(case(part) in case(reply) for part in parts if part),
        f"contain {which}{' in any case' * fold}",
    )


def _regex(value: str) -> _Assertion:
    try:
        pattern = re.compile(re.sub(r"\(\?<(?=\w)", "(?P<", value))  # JavaScript's named groups
    except re.error as error:
        raise ConfigError(f"the regex {excerpt(value)} is not valid ({error})") from None
    return _Assertion(lambda reply: bool(pattern.search(reply)), f"match the regex {value}")


def _json(value: str, *, read: Callable[[str], Json], verb: str) -> _Assertion:
    if value and not isinstance(parsed(value), dict):
        raise ConfigError(f"the schema {excerpt(value)} must be written in the cell, as JSON")
    schema = checked_schema(parsed(value)) if value else None
    return _Assertion(
        lambda reply: (found := read(reply)) is not NO_JSON and not schema_faults(schema, found),
        verb + (f" that fits the schema {value}" if value else ""),
    )


_KINDS: dict[str, Callable[[str], _Assertion]] = {
    "equals": _equals,
    **{
        f"{'i' * fold}contains{'-' * bool(of)}{of}": functools.partial(_contains, fold=fold, of=of)
        for of in ("", "all", "any")
        for fold in (False, True)
    },
    "starts-with": lambda value: _Assertion(lambda r: r.startswith(value), f"start with {value!r}"),
    "regex": _regex,
    "is-json": functools.partial(_json, read=parsed, verb="be valid JSON"),
    "contains-json": functools.partial(_json, read=json_in, verb="contain valid JSON"),
}

"""Applies promptfoo's assertions, as its files hold them under `__expected` or `assert`.

An assertion either means what it means there, or is refused before the run. A text that names none
of promptfoo's types is the exact reply that is wanted.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import yaml

from flashevolve.errors import ConfigError
from flashevolve.metrics.base import PureMetric
from flashevolve.metrics.json_replies import NO_JSON, parsed, values_in
from flashevolve.metrics.structured import checked_schema, schema_faults
from flashevolve.rows.cells import as_structure, as_text
from flashevolve.rows.row import texts_under, variable_values
from flashevolve.rows.table import excerpt
from flashevolve.values import Json

_ASSERTION = re.compile(
    r"(?P<negated>not-)?(?P<kind>(?:trajectory:)?[a-z]+(?:-[a-z\d]+)*)(?:\([\d.]+\))?"
    r" *(?::(?P<value>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_GRADED = re.compile(
    r"grade|(agent|llm|search)-rubric|factuality|similar|g-eval|model-graded-(closedqa|factuality)"
    r"|(answer|context|conversation)-relevance|context-(faithfulness|recall)"
)
_UNSUPPORTED = re.compile(
    r"javascript|python|ruby|fn|eval|file|webhook|levenshtein|latency|cost|perplexity(-score)?|pi"
    r"|bleu|gleu|meteor|rouge-[lns]|classifier|moderation|guardrails|(is|contains)-(html|sql|xml)"
    r"|is-refusal|is-valid-[a-z-]+-call|finish-reason|word-count|skill-used|tool-call-f1"
    r"|trajectory:.*|trace-(error-spans|span-count|span-duration)"
)
_VARIABLE = re.compile(r"\{\{\s*(.*?)\s*\}\}|\{%.*?%\}")
_LISTED = re.compile(r'\s*(?:"((?:\\.|""|[^"\\])*)"|([^,]+))')


class _Assertion(NamedTuple):
    check: Callable[[str], bool]
    wording: str  # completes "The reply must"
    weight: float = 1.0


@attrs.frozen
class Assertions(PureMetric):
    """Scores the share of a row's `assertions`, such as "icontains: paris", that a reply meets."""

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        assertions = assertions_of(row)
        failed = [each for each in assertions if not each.check(reply.strip())]
        if not failed:
            return 1.0, "Correct."
        lost = sum(each.weight for each in failed) / sum(each.weight for each in assertions)
        return 1 - lost, f"Wrong: the reply must {', and '.join(x.wording for x in failed)}."

    def describe(self, row: Mapping[str, Any]) -> str:
        assertions = assertions_of(row)
        demands = f"The reply must {', and '.join(each.wording for each in assertions)}."
        if len({each.weight for each in assertions}) > 1:
            return f"{demands} Their weights are {', '.join(f'{x.weight:g}' for x in assertions)}."
        return f"{demands} Each has an equal share of the score." if assertions[1:] else demands


def assertions_of(row: Mapping[str, Any]) -> list[_Assertion]:
    """Parse a row's assertions, or else its answer as one. Raises `ConfigError` for a bad one."""
    texts = texts_under(row, "assertions") or [row["answer"]]
    values: Mapping[str, str] = {}
    if any("{{" in text for text in texts):
        values = row.get("assertion_variables") or variable_values(row)
    found = []
    for text, settings in zip(
        texts, row.get("assertion_settings") or [{}] * len(texts), strict=True
    ):
        weight = _checked_weight(settings)
        assertion = _parse(text, tuple(values.items()))
        if weight:
            found.append(assertion._replace(weight=weight))
    if not found:
        raise ConfigError("every assertion has the weight 0, so nothing is checked")
    return found


def is_assertion(text: str) -> bool:
    """Say whether a text names one of the supported assertions, as "contains: Paris" does."""
    found = _ASSERTION.fullmatch(text)
    return bool(found and found["kind"] in _KINDS and (found["value"] or "-json" in text))


def _checked_weight(settings: Mapping[str, Any]) -> float:
    """Return the weight of an assertion that was written as an object, or refuse its other keys."""
    if (kind := str(settings.get("type", "equals")).removeprefix("not-")) not in _KINDS:
        raise _not_supported(f"the assertion {kind}", graded=bool(_GRADED.fullmatch(kind)))
    if settings.get("transform"):
        raise _not_supported("an assertion's transform")
    weight = settings.get("weight", 1.0)
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise ConfigError(f"an assertion's weight must be a number from 0 up, not {weight!r}")
    return weight


@functools.lru_cache(maxsize=1024)
def _parse(text: str, variables: tuple[tuple[str, str], ...]) -> _Assertion:
    fill = functools.partial(_filled, dict(variables))
    found = _ASSERTION.fullmatch(text)
    kind = found["kind"].lower() if found else ""
    if not found or kind not in _KINDS:
        if found:
            _refuse_other_types(found)
        return _equals(text, fill)
    value = (found["value"] or "").strip()
    if not value and not kind.endswith("-json"):
        raise ConfigError(f"the assertion {kind} needs a value, as in '{kind}: Paris'")
    assertion = _KINDS[kind](value, fill)
    if found["negated"]:
        return _Assertion(lambda reply: not assertion.check(reply), f"not {assertion.wording}")
    return assertion


def _refuse_other_types(found: re.Match[str]) -> None:
    kind, graded = found["kind"], bool(_GRADED.fullmatch(found["kind"]))
    # One ordinary word, such as "python" or "cost", is far more likely an answer than a type.
    is_a_word = found[0].isalpha() and kind not in ("moderation", "guardrails")
    if (graded or _UNSUPPORTED.fullmatch(kind)) and not is_a_word:
        raise _not_supported(f"the assertion {kind}", graded=graded)


def _not_supported(what: str, *, graded: bool = False) -> ConfigError:
    way = "--metric judge" if graded else "a metric of your own (--metric file.py:function)"
    return ConfigError(f"{what} is not supported. Use {way}, or one of {', '.join(_KINDS)}")


Fill = Callable[[str], str]


def _filled(variables: Mapping[str, str], value: str) -> str:
    """Return an assertion's value with the row's columns in place of `{{name}}`."""
    if value.startswith("file://"):
        raise ConfigError(f"the value {excerpt(value)} names a file. Write its text in the row")

    def column(found: re.Match[str]) -> str:
        if found[1] not in variables:
            raise ConfigError(
                f"{excerpt(found[0])} in an assertion is not the name of a column. Filters and "
                "other template code are not supported"
            )
        return variables[found[1]]

    return _VARIABLE.sub(column, value)


def _equals(value: str, fill: Fill) -> _Assertion:
    value = fill(value)
    wanted = parsed(value) if value.startswith(("{", "[")) else NO_JSON
    return _Assertion(
        lambda reply: reply == value or (wanted is not NO_JSON and parsed(reply) == wanted),
        f"be exactly {value!r}",
    )


def _starts_with(value: str, fill: Fill) -> _Assertion:
    value = fill(value)
    return _Assertion(lambda reply: reply.startswith(value), f"start with {value!r}")


def _contains(value: str, fill: Fill, *, fold: bool = False, of: str = "") -> _Assertion:
    parts = [fill(part) for part in (_items(value) if of else [value])]
    if not parts or not all(parts):
        raise ConfigError(f"{excerpt(value)} gives an assertion no text to look for")
    case = str.casefold if fold else str
    enough = any if of == "any" else all
    words = [
        "contain",
        of and f"{of} of",
        ", ".join(map(repr, parts)),
        "in any case" if fold else "",
    ]
    return _Assertion(
        lambda reply: enough(case(part) in case(reply) for part in parts),
        " ".join(filter(None, words)),
    )


def _items(value: str) -> list[str]:
    """Split a JSON list, or one with commas. In quotes, a quote is doubled or has a backslash."""
    if isinstance(listed := as_structure(value), list):
        items = [as_text(each).strip() for each in listed]
    else:
        pairs = _LISTED.findall(value)
        items = [re.sub(r'\\(?=["\\])(.)|"(")', r"\1\2", x) or bare.strip() for x, bare in pairs]
    return list(filter(None, items))


_SPACES = r"\s\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_REGEX_TOKEN = re.compile(r"\\k<(\w+)>|\\.|\[(?:\\.|[^\]\\])*\]|\(\?<(?=\w)", re.DOTALL)
_IN_PYTHON = {
    "(?<": "(?P<",
    "[^]": r"[\s\S]",
    "[]": "(?!)",
    r"\s": f"[{_SPACES}]",
    r"\S": f"[^{_SPACES}]",
}


def _regex(value: str, fill: Fill) -> _Assertion:
    """Match as JavaScript does, where letters and digits are ASCII but white space is not."""

    def in_python(token: re.Match[str]) -> str:
        if token[1]:
            return f"(?P={token[1]})"
        if token[0] in _IN_PYTHON:
            return _IN_PYTHON[token[0]]
        return re.sub(r"\\.", lambda x: _SPACES if x[0] == r"\s" else x[0], token[0])

    value = fill(value)
    try:
        pattern = re.compile(_REGEX_TOKEN.sub(in_python, value), re.ASCII)
    except re.error as error:
        raise ConfigError(f"the regex {excerpt(value)} is not valid ({error.msg})") from None
    return _Assertion(lambda reply: bool(pattern.search(reply)), f"match the regex {value}")


def _json(value: str, fill: Fill, *, whole: bool) -> _Assertion:
    schema = _schema(fill(value)) if value else None

    def check(reply: str) -> bool:
        found = [parsed(reply)] if whole else _objects(values_in(reply))
        return any(each is not NO_JSON and not schema_faults(schema, each) for each in found)

    wording = "be valid JSON" if whole else "contain a valid JSON object"
    if schema:
        wording += f" that fits the schema {json.dumps(schema, ensure_ascii=False)}"
    return _Assertion(check, wording)


def _schema(text: str) -> dict[str, Any] | None:
    try:
        schema = yaml.safe_load(text) if (schema := parsed(text)) is NO_JSON else schema
    except (yaml.YAMLError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise ConfigError(f"the schema {excerpt(text)} must be written in the row, as JSON or YAML")
    return checked_schema(schema)


def _objects(values: list[Json]) -> Iterator[Json]:
    """Yield the objects among some values and within their lists."""
    while values:
        if isinstance(value := values.pop(), list):
            values += value
        elif isinstance(value, dict):
            yield value


_KINDS: dict[str, Callable[[str, Fill], _Assertion]] = {
    "equals": _equals,
    "contains": _contains,
    "icontains": functools.partial(_contains, fold=True),
    "contains-all": functools.partial(_contains, of="all"),
    "icontains-all": functools.partial(_contains, fold=True, of="all"),
    "contains-any": functools.partial(_contains, of="any"),
    "icontains-any": functools.partial(_contains, fold=True, of="any"),
    "starts-with": _starts_with,
    "regex": _regex,
    "is-json": functools.partial(_json, whole=True),
    "contains-json": functools.partial(_json, whole=False),
}

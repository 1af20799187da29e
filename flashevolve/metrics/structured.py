"""Scores replies that are lists or JSON, with part marks, and checks them against a schema."""

import functools
import itertools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from flashevolve._util.markup import unfence
from flashevolve._util.text import clip_end
from flashevolve.errors import ConfigError
from flashevolve.metrics.base import PureMetric
from flashevolve.metrics.json_replies import NO_JSON, json_in, parsed
from flashevolve.rows.answers import expected_number, label_key, statement_ends
from flashevolve.rows.cells import as_plain, as_structure, as_text
from flashevolve.rows.readers import read_text
from flashevolve.rows.table import excerpt, listing
from flashevolve.rows.tools import written
from flashevolve.values import Json, plain

_MOST_SCHEMA_FAULTS = 10


def read_schema(path: str) -> dict[str, Any]:
    """Read a file that holds a JSON Schema, bare or wrapped as OpenAI's requests have it."""
    try:
        schema = json.loads(unfence(read_text(path)[0]))
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply to be a schema.") from None
    try:
        return checked_schema(schema or {}) or {}
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def checked_schema(schema: object) -> dict[str, Any] | None:
    """Return a schema as plain data, or raise `ConfigError` if it cannot check a reply."""
    if schema is None:
        return None
    import jsonschema

    match schema:
        case {"json_schema": {"schema": inner}} | {"name": _, "schema": inner}:
            schema = inner
    keywords = jsonschema.Draft202012Validator.VALIDATORS
    if not isinstance(schema, Mapping) or not any(key in keywords for key in schema):
        raise ConfigError(
            'a schema must be a JSON Schema, such as {"type": "object", "properties": {...}}, '
            "and not an example of a reply."
        )
    found: dict[str, Any] = plain(schema)
    try:
        jsonschema.validators.validator_for(found).check_schema(found)
    except jsonschema.SchemaError as error:
        where = error.json_path
        raise ConfigError(
            f"the schema is wrong at {where}: {clip_end(error.message, 200)}"
        ) from None
    _check_references(found)
    return found


def _check_references(schema: dict[str, Any]) -> None:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for quoted in re.findall(r'"\$ref": ("(?:[^"\\]|\\.)*")', json.dumps(schema)):
        try:
            resolver.lookup(json.loads(quoted))
        except Unresolvable:
            raise ConfigError(
                f"the schema refers to {quoted}, which is not in it. Put that part under $defs."
            ) from None


def schema_faults(schema: Mapping[str, Any] | None, value: Json) -> list[str]:
    """Say in what ways a value breaks a schema."""
    if schema is None:
        return []
    try:
        errors = _validator(json.dumps(schema)).iter_errors(value)
        first = list(itertools.islice(errors, _MOST_SCHEMA_FAULTS))
    except RecursionError:
        return ["it nests too deeply"]
    return sorted(f"at {error.json_path}, {clip_end(error.message, 200)}" for error in first)


@functools.lru_cache(maxsize=16)
def _validator(text: str) -> Any:
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(text)
    return validator_for(schema)(schema, registry=Registry())  # an empty one fetches nothing


# JSON, field by field


_ABSENT: Any = object()
_MOST_FAULTS = 20


@attrs.frozen
class JsonFields(PureMetric):
    """Scores the share of fields in which the reply's JSON equals the answer's.

    `schema` is sent to the provider, and a reply that breaks it keeps half its score. Where a row
    has no answer, the schema alone decides.
    """

    schema: Mapping[str, Any] | None = attrs.field(
        default=None, converter=checked_schema, hash=False
    )

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        given, wanted = json_in(reply), expected_json(row)
        if given is NO_JSON:
            answer = "" if wanted is NO_JSON else f" The answer is {_shown(wanted, 2_000)}."
            return 0.0, f"Wrong: the reply holds no valid JSON.{answer}"
        broken = schema_faults(self.schema, given)
        against_schema = f"The reply breaks the schema: {'; '.join(broken)}." if broken else ""
        if wanted is NO_JSON:
            return (0.0, against_schema) if broken else (1.0, "The reply fits the schema.")
        fields = list(_compared("", wanted, given))
        faults = list(filter(None, fields))
        if not faults and not broken:
            return 1.0, "Correct."
        right = len(fields) - len(faults)
        lines = [f"{right} of {len(fields)} fields are right.", *faults[:_MOST_FAULTS]]
        share = right / len(fields) / (2 if broken else 1)
        return share, "\n".join([*lines, against_schema]).strip()

    def describe(self, row: Mapping[str, Any]) -> str:
        if (wanted := expected_json(row)) is NO_JSON:
            return (
                "1 if the reply is JSON that fits the schema, which the provider is sent; else 0."
            )
        names = listing(map(str, wanted)) if isinstance(wanted, dict) else "its items"
        schema = " The provider is sent the schema, and a reply that breaks it keeps half."
        return (
            f"Part marks for each value in the reply's JSON that equals the answer's ({names}), "
            f"less for extra ones.{schema if self.schema else ''}"
        )


def expected_json(row: Mapping[str, Any]) -> Json:
    """Return a row's answer as JSON, or `NO_JSON` if it has none. Other text is refused."""
    answer = row.get("answer")
    if not isinstance(answer, str):
        return NO_JSON if answer is None else answer
    if not answer or (value := parsed(answer)) is not NO_JSON:
        return value if answer else NO_JSON
    if isinstance(value := as_structure(answer), dict | list):
        return as_plain(value)
    if answer.startswith("```") and (value := json_in(answer)) is not NO_JSON:
        return value
    raise ConfigError(f"the answer {excerpt(answer)} is not valid JSON")


def _compared(path: str, wanted: Json, given: Json) -> Iterator[str]:
    """Yield what is wrong with each field, or "" for one that is right."""
    if isinstance(wanted, dict) and wanted:
        fields = given if isinstance(given, dict) else {}
        for key, value in wanted.items():
            # Leaving a field out is as good as null, provided that its object is there.
            absent = None if value is None and isinstance(given, dict) else _ABSENT
            yield from _compared(f"{path}.{key}".removeprefix("."), value, fields.get(key, absent))
        extra = (key for key, value in fields.items() if key not in wanted and value is not None)
        yield from (f"{clip_end(f'{path}.{k}'.removeprefix('.'), 100)} is extra." for k in extra)
    elif isinstance(wanted, list) and wanted:
        items = given if isinstance(given, list) else []
        for index, value in enumerate(wanted):
            item = items[index] if index < len(items) else _ABSENT
            yield from _compared(f"{path}[{index}]", value, item)
        yield from (f"{path}[{index}] is extra." for index in range(len(wanted), len(items)))
    elif given is _ABSENT:
        yield f"{path} is missing: it should be {_shown(wanted)}."
    else:
        wrong = f"{path or 'The value'} should be {_shown(wanted)}, not {_shown(given)}."
        yield "" if _same(wanted, given) else wrong


def _same(wanted: Json, given: Json) -> bool:
    if isinstance(wanted, str) and isinstance(given, str):
        return len({unicodedata.normalize("NFC", text).strip() for text in (wanted, given)}) == 1
    if isinstance(wanted, float) and isinstance(given, float):
        return math.isclose(wanted, given, rel_tol=1e-14)
    return bool(wanted == given) and isinstance(wanted, bool) == isinstance(given, bool)


def _shown(value: Json, limit: int = 200) -> str:
    return clip_end(json.dumps(value, ensure_ascii=False), limit)


# Lists


_SEPARATORS = "\n;|,，、"
_BULLET = re.compile(r"\s*(?:[-*•]|\d{1,3}[.)])\s+")
_WRAPPING = " \t\"'`*“”[]{}."
_LONGEST_ITEM = 200


@attrs.frozen
class Items(PureMetric):
    """Scores the share of a list's items that the reply has, in place if `ordered`.

    The share is of the longer list, so that naming everything gains nothing.
    """

    ordered: bool = True

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        wanted = items_in(as_text(row["answer"]))
        given = _items_of_reply(reply, wanted)
        right, faults = (_by_position if self.ordered else _as_sets)(wanted, given)
        if not faults:
            return 1.0, "Correct."
        summary = f"{right} of {len(wanted)} items are right."
        return right / max(len(wanted), len(given)), f"{summary} {' '.join(faults[:20])}"

    def describe(self, row: Mapping[str, Any]) -> str:
        items = items_in(as_text(row["answer"]))
        order = "in its place" if self.ordered else "in any order"
        return (
            f"Part marks for each of these {len(items)} items that the reply lists {order}, "
            f"less for extra ones: {listing(items)}."
        )


def items_in(answer: str) -> list[str]:
    """Split an answer into its items. It is a JSON list, or has one kind of separator."""
    if isinstance(listed := as_structure(answer), list):
        return [as_text(each).strip() for each in listed]
    separator = next((each for each in _SEPARATORS if each in answer), ",")
    return list(filter(None, map(_bare, answer.split(separator))))


def list_kind(answers: Sequence[str]) -> str | None:
    """Return "list" or "set" if the answers are lists, and not text that happens to have commas."""
    lists = [[label_key(item) for item in items_in(answer)] for answer in dict.fromkeys(answers)]
    several = [items for items in lists if len(items) > 1]
    if 5 * len(several) < len(lists) or any(len(x.split()) > 5 for each in several for x in each):
        return None
    # In "Paris, France" and "Lyon, France", each item keeps to one place.
    places = {pair for items in lists for pair in enumerate(items)}
    moved = Counter(item for _, item in places)
    alone = {items[0] for items in lists if len(items) == 1}
    reused = sum(any(moved[x] > 1 or x in alone for x in items) for items in several)
    tight = sum(bool(re.search(r"[^\d\s],\S|\S[;|]", answer)) for answer in set(answers))
    if 2 * max(reused, tight) <= len(several):
        return None
    repeats = any(len(set(items)) < len(items) for items in lists)
    return "list" if repeats or len(set(map(len, lists))) == 1 else "set"


def _items_of_reply(reply: str, wanted: Sequence[str]) -> list[str]:
    stated = next((at for at in statement_ends(reply) if reply[at:].strip(_WRAPPING)), None)
    text = reply[stated:].partition("</answer>")[0]
    if isinstance(listed := as_structure(text[text.find("[") : text.rfind("]") + 1]), list):
        return [as_text(each).strip() for each in listed]
    lines = [line for line in text.splitlines() if _bare(line) and not line.startswith("```")]
    if not any(":" in item for item in wanted):
        lines = [_without_label(line) for line in lines if not line.rstrip("* ").endswith(":")]
    separators = [each for each in _SEPARATORS[1:] if not any(each in item for item in wanted)]
    split = [re.split("|".join(map(re.escape, separators)) or "\n", line) for line in lines]
    if len(bullets := [line for line in lines if _BULLET.match(line)]) > 1 and stated is None:
        items = bullets
    elif stated is not None and split and len(split[0]) > 1:
        items = split[0]
    elif (most := max(reversed(split), key=len, default=[])) and len(most) > 1:
        items = most
    else:
        items = bullets or lines
    return list(filter(None, (_bare(item.strip().removeprefix("and ")) for item in items)))


def _without_label(line: str) -> str:
    """Drop the start of a line such as "Tags: a, b", but keep its bullet."""
    bullet = _BULLET.match(line)
    return f"{bullet[0] if bullet else ''}{line.rpartition(': ')[2]}" if ": " in line else line


def _bare(item: str) -> str:
    bullet = _BULLET.match(item)
    return item[bullet.end() if bullet else 0 :].rstrip(_WRAPPING).lstrip(_WRAPPING[:-1])


def _key(item: str) -> object:
    number = expected_number(item) if len(item) < 30 and not re.match(r"0\d", item) else None
    return (number.figure, number.unit) if number else label_key(_bare(item))


def _by_position(wanted: Sequence[str], given: Sequence[str]) -> tuple[int, list[str]]:
    right, faults = 0, []
    for place, (answer, item) in enumerate(itertools.zip_longest(wanted, given), 1):
        if item is None:
            faults.append(f"Item {place}, {answer}, is missing.")
        elif answer is None:
            faults.append(f"Item {place}, {clip_end(item, _LONGEST_ITEM)}, is extra.")
        elif _key(answer) != _key(item):
            faults.append(f"Item {place} is {answer}, not {clip_end(item, _LONGEST_ITEM)}.")
        else:
            right += 1
    return right, faults


def _as_sets(wanted: Sequence[str], given: Sequence[str]) -> tuple[int, list[str]]:
    missing, extra = _unmatched(wanted, given), _unmatched(given, wanted)
    named = {"Missing": missing, "Extra": [clip_end(item, _LONGEST_ITEM) for item in extra]}
    return len(wanted) - len(missing), [f"{k}: {listing(v)}." for k, v in named.items() if v]


def _unmatched(items: Sequence[str], others: Sequence[str]) -> list[str]:
    left, found = Counter(map(_key, others)), []
    for item in items:
        left[key := _key(item)] -= 1
        if left[key] < 0:
            found.append(item)
    return found


@attrs.frozen
class ToolCalls(PureMetric):
    """Scores the share of calls that have the right name and arguments, in any order.

    An extra call costs as a missing one does. Where the answer is text, it is right to call none.
    """

    def __call__(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        # Text that looks like a call is none, since no program would run it.
        wanted, extra, faults = self._wanted(row), list(getattr(reply, "tool_calls", ())), []
        if not wanted:
            if extra:
                return 0.0, f"It should have answered without a tool, but called {written(extra)}."
            return (1.0, "Correct.") if reply.strip() else (0.0, "The reply is empty.")
        most, missing = max(len(wanted), len(extra)), []
        for call in wanted:
            if right := next((each for each in extra if not _call_faults(call, each)), None):
                extra.remove(right)
            else:
                missing.append(call)
        for call in missing:
            if near := next((each for each in extra if each["name"] == call["name"]), None):
                extra.remove(near)
                faults.append(
                    f"In the call of {call['name']}: {' '.join(_call_faults(call, near))}"
                )
            else:
                faults.append(f"It should have called {call['name']}.")
        faults += [f"It should not have made this call of {each['name']}." for each in extra]
        return (len(wanted) - len(missing)) / most, " ".join(faults) or "Correct."

    def describe(self, row: Mapping[str, Any]) -> str:
        if wanted := self._wanted(row):
            return f"The share of these calls that it makes, less for others: {written(wanted)}"
        return "1 if it answers in text, and calls no tool."

    def _wanted(self, row: Mapping[str, Any]) -> list[Json]:
        if "calls" not in row:
            raise ConfigError("it offers no tools. Give them in the rows, or with --tools FILE")
        return list(row.get("calls", ()))


def _call_faults(wanted: Json, given: Json) -> list[str]:
    if wanted["name"] != given["name"]:
        return ["It is another tool."]
    if not isinstance(given["arguments"], dict):
        return ["Its arguments are no JSON object."]
    if "arguments" not in wanted or _is_accepted(wanted.get("accepted"), given["arguments"]):
        return []
    faults = list(filter(None, _compared("", wanted["arguments"], given["arguments"])))
    return faults or (["An argument is missing."] if "accepted" in wanted else [])


def _is_accepted(accepted: Json, given: Json) -> bool:
    """Compare with BFCL's values: several for each field, and "" if it may be absent."""
    if isinstance(accepted, dict) and isinstance(given, dict):
        return given.keys() <= accepted.keys() and all(
            any(
                _is_accepted(x, given.get(key, ""))
                for x in (each if type(each) is list else [each])
            )
            for key, each in accepted.items()
        )
    if isinstance(accepted, list) and isinstance(given, list):
        return len(accepted) == len(given) and all(map(_is_accepted, accepted, given))
    return _same(accepted, given)

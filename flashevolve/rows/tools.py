"""Reads the tools that a row offers and the calls that it expects, as the APIs and BFCL write them.

A tool is held in OpenAI's form. An expected call has a `name` and, unless any will do, `arguments`.
BFCL's calls also have `accepted`, which lists the right values of each argument.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flashevolve.errors import ConfigError
from flashevolve.rows.cells import as_plain, as_structure, as_text
from flashevolve.rows.table import excerpt
from flashevolve.values import Json

SETTINGS = ("tool_choice", "parallel_tool_calls")
"""The fields that go with the tools in a request."""

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_GEMINI_KEYS = {"functionDeclarations", "function_declarations"}  # known so as to be refused
_PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
_LEGAL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def component_of(tool_name: str) -> str:
    """Name the component of a candidate that holds a tool's description."""
    return f"tool.{tool_name}"


def is_component(name: str) -> bool:
    return name.startswith("tool.")


def is_tool_column(name: str, cells: Iterable[object]) -> bool:
    if name.lower().rpartition(".")[2].strip() not in ("tools", "functions", "function"):
        return False
    described = (_function(each) for cell in cells for each in _listed(cell))
    return any(
        ("name" in x and x.keys() & {"description", *_SCHEMA_KEYS}) or x.keys() & _GEMINI_KEYS
        for x in described
    )


def read_tools(place: str, cell: object) -> list[Json]:
    """Return a list of tools in OpenAI's form."""
    if not (listed := _listed(cell)) and as_text(cell).strip() not in ("", "[]"):
        raise ConfigError(f"{place}: the tools are not a list in valid JSON. Correct them.")
    tools = [_tool(place, each) for each in listed]
    if len(set(names := names_of(tools))) < len(names):
        raise ConfigError(f"{place}: two tools are named {max(names, key=names.count)}.")
    return tools


def _tool(place: str, given: Json) -> Json:
    function = _function(given)
    if not _LEGAL_NAME.fullmatch(as_text(function.get("name"))):
        raise ConfigError(
            f"{place}: the tool {excerpt(as_text(given), 60)} is no function with a valid name. "
            'Write each as {"name": "get_order", "description": "...", "parameters": {...}}.'
        )
    kept = {key: function.get(key) for key in ("description", "strict")}
    kept["parameters"] = next((function[key] for key in _SCHEMA_KEYS if key in function), None)
    if (schema := _with_json_types(as_structure(kept["parameters"]))) is not None:
        if schema != {} and not (isinstance(schema, dict) and schema.get("type") == "object"):
            raise ConfigError(
                f"{place}: the parameters of {function['name']} must be a JSON Schema with "
                '"type": "object".'
            )
        kept["parameters"] = as_plain(schema)
    fields = {key: value for key, value in kept.items() if value is not None}
    return {"type": "function", "function": {"name": _sendable(function["name"]), **fields}}


def _with_json_types(schema: Json) -> Json:
    """Give BFCL's types, which are Python's, the names that servers know."""
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    if isinstance(kind := schema.get("type"), str):
        changed["type"] = _PYTHON_TYPES.get(kind, kind)
    if "items" in schema:
        changed["items"] = _with_json_types(schema["items"])
    if isinstance(properties := schema.get("properties"), dict):
        changed["properties"] = {name: _with_json_types(x) for name, x in properties.items()}
    return changed


def _sendable(name: object) -> str:
    return as_text(name).replace(".", "_")  # servers refuse the dots in BFCL's names


def _listed(cell: object) -> list[Json]:
    value = as_plain(as_structure(cell))
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else []


def _function(given: Json) -> dict[str, Json]:
    """Return the fields of a tool or of a call, which OpenAI nests and the others do not."""
    if not isinstance(given, dict):
        return {}
    return inner if isinstance(inner := given.get("function"), dict) else given


def read_setting(text: str) -> Json:
    return {"true": True, "false": False}.get(text.lower(), as_plain(as_structure(text)))


def tools_of(row: Mapping[str, Any]) -> list[Json]:
    """Return the tools that a row offers. A row from Python may use the key for something else."""
    match row.get("tools"):
        case [{"type": "function", "function": {"name": str()}}, *_] as tools:
            return list(tools)
    return []


def names_of(tools: Iterable[Json]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def described_by(artifact: Mapping[str, str], tools: Sequence[Json]) -> list[Json]:
    """Return the tools with a candidate's descriptions. Nothing else of a tool can change."""

    def described(function: Json) -> Json:
        text = artifact.get(component_of(function["name"]))
        return function if text is None else {**function, "description": text}

    return [{**tool, "function": described(tool["function"])} for tool in tools]


def descriptions(train: Iterable[Json], val: Iterable[Json]) -> dict[str, str]:
    """Return, as components, the descriptions that a search could improve and then validate.

    Those are of the tools that both sets offer, and always in the same words.
    """
    found: tuple[dict[str, set[str]], ...] = ({}, {})
    for texts, rows in zip(found, (train, val), strict=True):
        for function in (tool["function"] for row in rows for tool in tools_of(row)):
            texts.setdefault(function["name"], set()).add(as_text(function.get("description")))
    shared = (name for name, x in found[0].items() if len(x) == 1 and x == found[1].get(name))
    return {component_of(name): text for name in shared if (text := min(found[0][name]))}


# Calls


def read_calls(place: str, cell: object, tools: Sequence[Json]) -> list[Json]:
    """Return the calls that an answer makes: as a turn, as a list of calls, or as a tool's name."""
    offered = names_of(tools)
    if _sendable(cell).strip() in offered:
        return [{"name": _sendable(cell).strip()}]
    calls: list[Json] = []
    for each in _listed(cell):
        match list(each.items()) if isinstance(each, dict) else None:
            case [(name, dict(accepted))] if _sendable(name) in offered:
                if not all(isinstance(values, list) for values in accepted.values()):
                    calls.append({"name": _sendable(name), "arguments": accepted})
                    continue
                usual = {key: values[0] for key, values in accepted.items() if values}
                first = {key: value for key, value in usual.items() if value != ""}
                calls.append({"name": _sendable(name), "arguments": first, "accepted": accepted})
            case _:
                calls += [_call(place, call) for call in _calls_in(each)]
    if unknown := [call["name"] for call in calls if call["name"] not in offered]:
        raise ConfigError(
            f"{place}: the answer calls {excerpt(unknown[0])}, which is not among the tools. "
            "Give the tools in a column named tools, or with --tools FILE."
        )
    return calls


def refuse_unread_call(place: str, answer: str, tools: Sequence[Json]) -> None:
    """Refuse an answer that calls a tool in an unknown form, since it would be taken for text."""
    names = "|".join(map(re.escape, names_of(tools))) or "(?!)"
    if re.match(rf"""\W*({names})\(|\s*[\[{{].*["']({names})["']""", _sendable(answer), re.DOTALL):
        raise ConfigError(
            f"{place}: the answer {excerpt(answer, 60)} cannot be read as a call. Write it as "
            '{"name": "get_order", "arguments": {...}}, or give just the name.'
        )


def _calls_in(value: Json) -> Iterator[Json]:
    match value:
        case {"tool_calls": [_, *_] as calls}:
            yield from calls
        case {"function_call": dict(call)}:
            yield call
        case {"role": _, "content": list(parts)}:
            yield from (call for part in parts for call in _calls_in(part))
        case {"type": "tool_use" | "function_call"} | {"function": {"name": _}}:
            yield value
        case {"name": _, "arguments": _} | {"name": _, "args": _} | {"name": _, "parameters": _}:
            yield value


def _call(place: str, given: Json) -> Json:
    function = _function(given)
    keys = ("arguments", "args", "input", "parameters")
    arguments = as_plain(as_structure(next(filter(None, map(function.get, keys)), {})))
    if not isinstance(arguments, dict):
        raise ConfigError(
            f"{place}: the arguments {excerpt(as_text(arguments), 60)} are no JSON object."
        )
    return {"name": _sendable(function.get("name")), "arguments": arguments}


def written(calls: Iterable[Json]) -> str:
    """Write calls as the JSON that people and reflections are shown."""
    shown = [{key: x[key] for key in ("name", "arguments") if key in x} for x in calls]
    return json.dumps(shown, ensure_ascii=False)


def tool_turns(place: str, turns: Sequence[object]) -> Iterator[list[Json]]:
    """Yield OpenAI's messages for each turn that calls tools or gives results, and else none."""
    waiting: list[str] = []  # the ids of the calls, for files that leave them out
    for number, turn in enumerate(map(as_plain, turns)):
        fields = turn if isinstance(turn, dict) else {}
        content, found = fields.get("content"), list[Json]()
        parts = content if isinstance(content, list) else [{"text": content}]
        parts = [part for part in parts if isinstance(part, dict)]
        text = "\n".join(as_text(part["text"]) for part in parts if part.get("text"))
        if made := list(_calls_in(fields)):
            calls = [_call(place, each) for each in made]
            waiting = [each.get("id") or f"call_{number}_{n}" for n, each in enumerate(made)]
            functions = ({**x, "arguments": as_text(x["arguments"])} for x in calls)
            sent = [
                {"id": id, "type": "function", "function": function}
                for id, function in zip(waiting, functions, strict=True)
            ]
            found = [{"role": "assistant", "content": text or None, "tool_calls": sent}]
        elif fields.get("role") in ("tool", "function") and waiting:
            id = waiting.pop(0)
            result = as_text(content) if isinstance(content, dict) else text
            found = [_result(fields.get("tool_call_id") or id, result)]
        elif results := [part for part in parts if part.get("type") == "tool_result"]:
            found = [_result(each.get("tool_use_id"), each.get("content")) for each in results]
            found += [{"role": "user", "content": text}] if text else []
        yield found


def _result(id: Json, content: Json) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": content or ""}

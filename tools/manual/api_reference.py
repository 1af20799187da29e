"""Writes the reference of the public names and the log's events as Markdown, from the code."""

from __future__ import annotations

import html
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import attrs

import flashevolve as fe
from flashevolve.budget import Usage

_LINE = 90
# Stands for a default that the class works out.
_COMPUTED = "..."
# Methods that only the rest of the package calls.
_INTERNAL = {
    "AgentResult": ("texts",),
    "HostedRun": ("poll",),
    "Pool": ("put", "retract"),
    "Processes": ("open",),
    "PromptTask": ("ask", "judge"),
    "Ray": ("open",),
}


def public_names(page: str) -> dict[str, list[str]]:
    """Return the names in a page's table, by module."""
    rows = re.findall(r"^\| `([\w.]+)` \|(.*)", page, re.MULTILINE)
    return {module: re.findall(r"`(\w+)`", names) for module, names in rows}


def public_api(page: str) -> str:
    """Return a section for each module in the page's table, with an entry for each name."""
    parts = []
    for module, names in public_names(page).items():
        parts.append(f"## {module}")
        for name in names:
            parts += _entry(name, getattr(importlib.import_module(module), name))
    return "\n\n".join(parts)


def events() -> str:
    """Return a section for the events, and one for the values in their fields."""
    kinds = [
        kind
        for name, kind in vars(fe.events).items()
        if name in fe.events.__all__ and issubclass(kind, fe.events.Event)
    ]
    values = [fe.Budget, Usage, fe.Member, fe.Item, fe.Work, fe.Commit, fe.Amend, fe.Reply]
    parts = []
    for title, classes in {
        "Events": kinds,
        "Values in events": [*values, fe.events.Failure, fe.events.BadReply],
    }.items():
        parts.append(f"## {title}")
        for kind in classes:
            parts += _entry(kind.__name__, kind, members=False)
    return "\n\n".join(parts)


def _entry(name: str, value: Any, *, members: bool = True) -> Iterator[str]:
    yield f"### {name}"
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        yield f"A name for `{value}`."
    elif value.__name__ != name and inspect.isclass(value):
        yield f"Another name for `{value.__name__}`."
    else:
        yield f"```python\n{_signature(name, value, wrap=True)}\n```"
        yield _prose(value.__doc__)
        if members and inspect.isclass(value):
            yield from _members(value)


def _members(kind: type) -> Iterator[str]:
    """Describe a class's own public methods and properties. Its fields are in its signature."""
    fields = attrs.fields_dict(kind) if attrs.has(kind) else {}
    for name, member in vars(kind).items():
        if name.startswith("_") or name in fields or name in _INTERNAL.get(kind.__name__, ()):
            continue
        # attrs turns a cached property into a slot.
        if isinstance(member, property) or inspect.ismemberdescriptor(member):
            head = name
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            member = getattr(kind, name)
            head = _signature(name, member)
        else:
            continue
        yield f"- `{head}`<br>" + _prose(member.__doc__).replace("\n", "\n    ")


def _signature(name: str, value: Any, *, wrap: bool = False) -> str:
    is_plain = inspect.isclass(value) and not inspect.isfunction(vars(value).get("__init__"))
    if is_plain and not issubclass(value, tuple):
        return f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
    signature = inspect.signature(value)
    words: list[str] = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if each.name != "self":
            words.append(_parameter(each))
    start = f"async {name}" if inspect.iscoroutinefunction(value) else name
    returns = signature.return_annotation
    end = "" if inspect.isclass(value) or returns is signature.empty else f" -> {returns}"
    line = f"{start}({', '.join(words)}){end}"
    if wrap and len(line) > _LINE:
        return "\n".join([f"{start}(", *(f"    {word}," for word in words), f"){end}"])
    return line


def _parameter(parameter: inspect.Parameter) -> str:
    stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(parameter.kind.name, "")
    hint = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    text = stars + parameter.name + (f": {hint}" if isinstance(hint, str) else "")
    if parameter.default is parameter.empty:
        return text
    shown = repr(parameter.default)
    is_computed = parameter.default is attrs.NOTHING or shown.startswith("<")
    return f"{text} = {_COMPUTED if is_computed else shown}"


def _prose(docstring: str | None) -> str:
    """Return a docstring as Markdown, in which the pages that it names are links."""
    pieces = re.split(r"(`[^`]*`)", inspect.cleandoc(docstring or ""))
    text = "".join(each if each[:1] == "`" else html.escape(each, False) for each in pieces)
    text = re.sub(r":\n- ", ":\n\n- ", text)
    return re.sub(r"docs/([\w/-]+\.md)", r"[\1](../\1)", text)

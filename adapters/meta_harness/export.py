"""Writes a trained harness as one Python file that needs no FlashEvolve."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from collections.abc import Sequence
from types import ModuleType

from flashevolve._util import markup
from flashevolve.adapters.meta_harness.candidates import SOURCE, name_of
from flashevolve.adapters.meta_harness.guest import interface, standalone
from flashevolve.adapters.meta_harness.sandbox import TEMPERATURE
from flashevolve.adapters.meta_harness.state import format_of
from flashevolve.context import model_request
from flashevolve.models.model import http_request, rebuild_model
from flashevolve.pool import Member
from flashevolve.rows import variables
from flashevolve.values import Json, plain

MARK = "# Exported by FlashEvolve:"
_PROMPT = "<the harness's prompt>"
_PATHS = {"chat": "/chat/completions", "responses": "/responses"}
_FUTURE = "from __future__ import annotations\n"
_HEADER = '''\
{mark} harness {name}, score {score:.3f}, context cost {cost:g}.
"""A trained harness. It needs only Python 3.11.

    python FILE "an input" [--base-url URL] [--model NAME] [--var NAME=VALUE]
    load(llm).predict("an input")    # once imported; llm is a function from text to text

SOURCE may have been written by a model, and here it runs with no sandbox. Read it first.
"""

'''


def program(member: Member, model: Json) -> str:
    """Return the file's text. `model` is the task model, as the log describes it."""
    served = _served(model, member.data.get("adjustments", ()))
    constants = {
        "STATES": member.data["states"],
        "VARIABLES": member.data.get("variables", []),
        "TAKES_INPUT": not member.data.get("template"),
        "PROMPT": _PROMPT,
        "SERVED": served,
        "COMPATIBLE": _compatible(model, served),
    }
    score, cost = format_of(member).shown(member.mean), member.data["cost"]
    header = _HEADER.format(mark=MARK, name=name_of(member), score=score, cost=cost)
    imports, _, rest = _code_of(standalone).partition("# An export has")
    parts = [
        f"{header}{_FUTURE}{imports}SOURCE = {_literal(member.artifact[SOURCE])}\n",
        *(f"{name} = {value!r}\n" for name, value in constants.items()),
        *(_code_of(module) for module in (interface, markup, variables)),
        rest[rest.index("\ndef ") :],
    ]
    return "\n".join(parts)


def _served(model: Json, adjustments: Sequence[str]) -> Json:
    """Return the request that the provider accepted, or None if the model has no server."""
    if not model["source"]:
        return None
    asked = model_request("task", _PROMPT, temperature=TEMPERATURE)
    request = http_request(rebuild_model("task", {**model, "options": []}), asked, adjustments)
    return request and plain(request)


def _compatible(model: Json, served: Json) -> Json:
    """Return the request for an OpenAI-compatible server, with its path in place of a URL."""
    request = {"headers": {}, "key_variable": "OPENAI_API_KEY", "key_header": "authorization"}
    if served and served["api"] in _PATHS:
        return {
            **request,
            "api": served["api"],
            "url": _PATHS[served["api"]],
            "body": served["body"],
        }
    body = {
        "model": (model["source"] or "").partition("/")[2] or None,
        "messages": [{"role": "user", "content": _PROMPT}],
        "temperature": TEMPERATURE if model["temperature"] is None else model["temperature"],
        "max_tokens": model["max_tokens"],
    }
    body = {key: value for key, value in body.items() if value is not None}
    return {**request, "api": "chat", "url": _PATHS["chat"], "body": body}


def _code_of(module: ModuleType) -> str:
    """Return a module's code, less its docstring and imports of others that the export holds."""
    code = inspect.getsource(module).split('"""', 2)[2].replace(_FUTURE, "")
    return re.sub(r"(?m)^from flashevolve.*\n", "", code)


def _literal(source: str) -> str:
    """Quote a source, as it was written if some quotes hold it exactly and it hides nothing."""
    if source.replace("\n", "").isprintable():
        for quotes in ("'''", '"""'):
            literal = f"r{quotes}{source}{quotes}"
            with contextlib.suppress(SyntaxError, ValueError):
                if quotes not in source and ast.literal_eval(literal) == source:
                    return literal
    lines = source.splitlines(keepends=True) or [""]
    return "(\n" + "".join(f"    {line!r}\n" for line in lines) + ")"

"""Runs an exported harness with nothing but Python. It is copied into the export."""

from __future__ import annotations

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

from flashevolve._util.markup import without_reasoning
from flashevolve.adapters.meta_harness.guest.interface import Harness, harness_class, prediction
from flashevolve.rows.variables import fill

# An export has the code of those imports in their place, and these constants filled in.
SOURCE = ""
STATES: dict[str, str] = {}
VARIABLES: list[str] = []
TAKES_INPUT = True
PROMPT = ""
SERVED: Any = None
COMPATIBLE: Any = None


def load(
    llm: Callable[[str], str], dataset: str | None = None, variables: dict[str, str] | None = None
) -> Harness:
    """Build the trained harness around any function from a prompt to a reply.

    `variables` has a value for each name in VARIABLES, and is read at every call of the model.
    """
    values = {} if variables is None else variables
    if missing := [name for name in VARIABLES if name not in values]:
        raise ValueError(f"the prompt needs a value for the variable {missing[0]}")
    harness = harness_class(SOURCE)(lambda prompt: without_reasoning(llm(fill(prompt, values))))
    harness.set_state(STATES[next(iter(STATES)) if dataset is None else dataset])
    return harness


def chat_model(base_url: str = "", model: str = "") -> Callable[[str], str]:
    """Connect to the model of the search, or to one on an OpenAI-compatible server."""
    plan = {**COMPATIBLE, "url": base_url.rstrip("/") + COMPATIBLE["url"]} if base_url else SERVED

    def llm(prompt: str) -> str:
        body = json.dumps({**plan["body"], "model": model} if model else plan["body"])
        data = body.replace(json.dumps(PROMPT), json.dumps(prompt)).encode()
        headers = {"Content-Type": "application/json", **plan["headers"]}
        request = urllib.request.Request(plan["url"], data, headers)
        for name, value in _custom_headers(plan):
            request.add_unredirected_header(name, value)
        if key := _key(plan):
            bearer = "Bearer " if plan["key_header"].lower() == "authorization" else ""
            request.add_unredirected_header(plan["key_header"], bearer + key)
        try:
            with urllib.request.urlopen(request, timeout=600) as response:
                return _text_of(plan["api"], json.load(response))
        except urllib.error.HTTPError as error:
            said = error.read(100_000).decode(errors="replace")
            said = " ".join((said.replace(key, "[key]") if key else said).split())[:2000]
            said = "".join(filter(str.isprintable, said))
            hint = f" Check {plan['key_variable']}." if error.code in (401, 403) else ""
            raise ConnectionError(f"the server answered {error.code}: {said}{hint}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConnectionError(f"no reply from {plan['url']}: {error!r}") from None

    return llm


def _key(plan: Any) -> str:
    return "".join(os.environ.get(plan["key_variable"], "").split())


def _custom_headers(plan: Any) -> list[tuple[str, str]]:
    """Return the headers that the search read from the environment, as the SDKs do."""
    sdks = {"ANTHROPIC_API_KEY": "ANTHROPIC", "OPENAI_API_KEY": "OPENAI", "AZURE_API_KEY": "OPENAI"}
    sdk = sdks.get(plan["key_variable"])
    text = os.environ.get(f"{sdk}_CUSTOM_HEADERS", "") if sdk else ""
    lines = (line.partition(":") for line in text.splitlines())
    return [(name.strip(), value.strip()) for name, colon, value in lines if colon]


def _text_of(api: str, reply: Any) -> str:
    if api in ("chat", "ollama"):
        return (reply["choices"][0] if api == "chat" else reply)["message"]["content"] or ""
    items = [reply] if api == "messages" else [x for x in reply["output"] if x["type"] == "message"]
    parts = (part for item in items for part in item["content"])
    return "".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the harness's answer to each input.")
    add = parser.add_argument
    add("inputs", nargs="*", help="by default, each line of stdin")
    is_openai = not SERVED or SERVED["key_variable"] == "OPENAI_API_KEY"
    base_url = os.environ.get("OPENAI_BASE_URL", "") if is_openai else ""
    summary = "an OpenAI-compatible server"
    add("--base-url", default=base_url, required=not (base_url or SERVED), help=summary)
    add("--model", default="", required="model" not in COMPATIBLE["body"])
    summary = f"fills a variable of the prompt: {', '.join(VARIABLES) or 'it has none'}"
    add("--var", action="append", default=[], metavar="NAME=VALUE", help=summary)
    if len(STATES) > 1:
        add("--dataset", choices=list(STATES), required=True)
    options = parser.parse_args()
    values = dict(each.partition("=")[::2] for each in options.var)
    if sorted(values) != sorted(VARIABLES):
        parser.error(
            f"give one --var NAME=VALUE for each variable: {', '.join(VARIABLES) or 'none'}"
        )
    inputs = options.inputs or filter(None, map(str.strip, sys.stdin))
    if not TAKES_INPUT:
        inputs = ["\n".join(f"{name}: {values[name]}" for name in VARIABLES)]
    llm = chat_model(options.base_url, options.model)
    try:
        harness = load(llm, vars(options).get("dataset"), values)
        for text in inputs:
            print(prediction(harness, text)[0], flush=True)
    except ConnectionError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

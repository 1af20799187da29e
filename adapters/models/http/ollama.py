"""Provides `ollama/`.

It uses Ollama's own API. The OpenAI-like one takes no context length, and cuts a long prompt
without saying so.
"""

import re
from collections.abc import Mapping, Set
from typing import Any

import attrs
import httpx

from flashevolve.adapters.models.http.access import Service, from_environment, trimmed
from flashevolve.adapters.models.http.bodies import (
    Finish,
    calls_of,
    count,
    if_set,
    image_url,
    inline_image,
    reply_from,
    text_of,
)
from flashevolve.adapters.models.http.chat import ChatBackend, Post
from flashevolve.backend import Message, Reply, Request
from flashevolve.errors import ModelError, ModelUnavailable, RequestRefused
from flashevolve.models.failures import Failure
from flashevolve.models.model import merged
from flashevolve.models.usage import field

_PORT = 11434
_FIX_CONTEXT = """Ollama's context is small by default; raise it with the extra field num_ctx, as \
in --extra-body '{"num_ctx": 16384}'."""
_NOT_SAMPLING = ("options", "format", "think", "keep_alive", "tools", "truncate", "shift")


class OllamaBackend(ChatBackend):
    """Reaches the model `name` on an Ollama server. Extra fields go in its `options`."""

    path = "/api/chat"
    service = Service(("OLLAMA_API_BASE",), ("OLLAMA_API_KEY",), f"http://127.0.0.1:{_PORT}")

    def _root(self, base_url: str | None) -> httpx.URL:
        url = self.service.url(base_url or from_environment("OLLAMA_API_BASE") or _ollama_host())
        return trimmed(url, self.path, "/api", "/v1")

    def _key_advice(self) -> None:
        return None

    def _translated(self, request: Request) -> Request:
        return attrs.evolve(request, extra=_renamed(super()._translated(request).extra or {}))

    def _error(self, request: Request, failure: Failure) -> ModelError:
        error = super()._error(request, failure)
        if failure.refusal_cause == "too_long":
            error.args = (f"{error} {_FIX_CONTEXT}",)
        return error

    def _post(self, request: Request, made: Set[str]) -> Post:
        extra = request.extra or {}
        if request.tools and extra.get("tool_choice", "auto") != "auto":
            raise ModelUnavailable("Ollama would ignore tool_choice, so it cannot be sent")
        sampling = if_set(temperature=request.temperature, num_predict=request.max_tokens)
        sampling |= {name: value for name, value in extra.items() if name not in _NOT_SAMPLING}
        if isinstance(sampling.get("stop"), str):
            sampling["stop"] = [sampling["stop"]]
        body = {
            "model": self.name,
            "messages": list(map(_message, request.messages)),
            "stream": False,
            "truncate": False,
            "shift": False,
            "options": sampling,
            **if_set(format=request.schema, think=request.thinking),
            **if_set(tools=list(request.tools) or None),
        }
        others = {name: extra[name] for name in _NOT_SAMPLING if name in extra}
        return Post("ollama", self._url, merged(body, others))

    def _read(self, body: object, made: Set[str]) -> Reply | None:
        text = field(body, "message", "content")
        if not isinstance(text, str) or field(body, "done") is False:
            return None
        finish: Finish = "length" if field(body, "done_reason") == "length" else "stop"
        thought, calls = (field(body, "message", key) for key in ("thinking", "tool_calls"))
        usage = Reply("", "stop", count(body, "prompt_eval_count"), count(body, "eval_count"))
        return reply_from(text, finish, usage, reasoned=thought, used_tool=calls, calls=calls)


def _renamed(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Rename OpenAI's fields, since Ollama would answer as if they were not set."""
    fields = dict(extra)
    limits = [fields.pop(name, None) for name in ("max_completion_tokens", "max_tokens")]
    effort, form = fields.pop("reasoning_effort", None), fields.pop("response_format", None)
    any_json = "json" if field(form, "type") == "json_object" else None
    own = if_set(
        num_predict=limits[0] or limits[1],
        think=False if effort == "none" else effort,
        format=field(form, "json_schema", "schema") or any_json,
    )
    return own | fields


def _ollama_host() -> str:
    """Read OLLAMA_HOST, which may lack a scheme, host or port since the server listens on it."""
    host = from_environment("OLLAMA_HOST")
    if not host or "://" in host:
        return host
    host = re.sub(r"^(0\.0\.0\.0|(?=:\d))", "127.0.0.1", host)
    return f"http://{host}" if re.search(r":\d+(/|$)", host) else f"http://{host}:{_PORT}"


def _message(message: Message) -> dict[str, Any]:
    parts = message.get("content")
    if message.get("tool_calls"):
        calls = [
            {"id": id, "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in calls_of(message)
        ]
        return {**message, "content": text_of(parts), "tool_calls": calls}
    if not isinstance(parts, list):
        return dict(message)
    urls = list(filter(None, map(image_url, parts)))
    images = [image[1] for image in map(inline_image, urls) if image]
    if len(images) < len(urls):
        raise RequestRefused(
            "Ollama takes an image only as a base64 data: URL", cause="unsupported"
        )
    return {**message, "content": text_of(parts), **if_set(images=images or None)}

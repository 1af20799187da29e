"""Provides `anthropic/`: the Messages API."""

import math
import re
from collections.abc import Sequence, Set
from typing import Any

import attrs
import httpx

from flashevolve.adapters.models.http.access import (
    Service,
    bearer,
    checked_key,
    from_environment,
    trimmed,
)
from flashevolve.adapters.models.http.adjustments import BROKE_THE_SCHEMA, SAMPLING, UNSUPPORTED
from flashevolve.adapters.models.http.bodies import (
    CLAUDE_MARK,
    SYSTEM_ROLES,
    Finish,
    calls_of,
    for_claude,
    has_open_object,
    if_set,
    image_url,
    inline_image,
    parts_of,
    reply_from,
    text_of,
)
from flashevolve.adapters.models.http.chat import ChatBackend, Post
from flashevolve.backend import Message, Reply, Request
from flashevolve.models.failures import Failure
from flashevolve.models.model import merged
from flashevolve.models.usage import field, usage_in

_VERSION = "2026-10-21"
_VERSION_WITH_SAMPLING = "2023-06-01"  # the later one rejects it for every model
_GENERATION = re.compile(r"claude-[a-z]+-(\d+)(?:[-.](\d\d?)\b)?")
_LAST_WITH_SAMPLING = (4, 6)
_TOKEN_VARIABLE = "ANTHROPIC_AUTH_TOKEN"
_SHORT_LIMIT, _SMALLEST_BUDGET = 8192, 1024
_LIMIT_TOO_HIGH = re.compile(r"max_tokens: \d+ >")
_UNSUPPORTED = re.compile(UNSUPPORTED)
_FINISHES: dict[object, Finish] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use", None), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded", "pause_turn"), "length"),
    "refusal": "refusal",
}


class AnthropicBackend(ChatBackend):
    """Reaches the model `name` at Anthropic. Messages and extra fields may be in OpenAI's form."""

    # The API needs a limit, thinking counts against it, and much more would need streaming.
    default_max_tokens = 20_000
    key_header = "x-api-key"
    bare_names = "claude-"
    path = "/v1/messages"
    service = Service(
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        ("ANTHROPIC_API_KEY",),
        "https://api.anthropic.com",
        headers_variable="ANTHROPIC_CUSTOM_HEADERS",
    )

    def _root(self, base_url: str | None) -> httpx.URL:
        return trimmed(self.service.url(base_url), "/messages", "/v1")

    def _headers(self, api_key: str | None) -> dict[str, str]:
        """Send the key under its own name, as older SDKs do, and as a bearer token."""
        token = key = self.service.key(api_key)
        if not key and api_key is None:
            token = checked_key(from_environment(_TOKEN_VARIABLE), _TOKEN_VARIABLE)
        return {"x-api-key": key, **bearer(token)}

    def _translated(self, request: Request) -> Request:
        fields = dict(super()._translated(request).extra or {})
        if stop := fields.pop("stop", None):
            fields["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if limit := fields.pop("max_completion_tokens", None):
            fields["max_tokens"] = limit
        if request.tools and (choice := _tool_choice(fields)):
            fields["tool_choice"] = choice
        if (effort := fields.pop("reasoning_effort", None)) == "none":
            return attrs.evolve(request, extra=fields, thinking=False)
        if effort:
            own = "low" if effort == "minimal" else effort
            fields = merged({"output_config": {"effort": own}}, fields)
        return attrs.evolve(request, extra=fields)

    def _foreseen(self, request: Request) -> set[str]:
        found = _GENERATION.search(self.name)
        is_new = found and (int(found[1]), int(found[2] or 0)) > _LAST_WITH_SAMPLING
        foreseen = set(_sampling(request) if is_new else ())
        # The API takes only closed objects, and closing this one would leave just {} as a reply.
        if request.schema is not None and has_open_object(request.schema):
            foreseen.add("schema")
        return foreseen

    def _adjustment(self, request: Request, made: Set[str], failure: Failure) -> str | None:
        for name in _sampling(request) if failure.mentions(_UNSUPPORTED) else ():
            if name in failure.message:
                return name
        extra = request.extra or {}
        if failure.mentions(_LIMIT_TOO_HIGH) and not (request.max_tokens or "max_tokens" in extra):
            return "short_limit"
        adjustment = super()._adjustment(request, made, failure)
        if "low_effort" in made and request.thinking is False and "effort" in failure.message:
            return "thinking"
        if adjustment != "thinking" or "thinking" in extra:
            return adjustment
        if "thinking_budget" in made and (request.max_tokens or math.inf) <= _SMALLEST_BUDGET:
            return "no_room_to_think"  # a cap on cost may lower the limit of just a few requests
        steps = ["thinking_budget"] if request.thinking else ["between_tools", "low_effort"]
        return next((step for step in steps if step not in made), "thinking")

    def _post(self, request: Request, made: Set[str]) -> Post:
        usual = _SHORT_LIMIT if "short_limit" in made else self.default_max_tokens
        messages: Sequence[Message] = request.messages
        if "cache_marks" not in made:
            messages = self._cache_marks.added_to(messages, CLAUDE_MARK)
        body = {"model": self.name, "max_tokens": (limit := request.max_tokens or usual)}
        body |= _conversation(messages) | if_set(temperature=request.temperature)
        if request.tools:
            body["tools"] = [_tool(**each["function"]) for each in request.tools]
        if request.schema is not None:
            schema = for_claude(request.schema)
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        extra = request.extra or {}
        thinking = {} if "thinking" in extra else _thinking(request.thinking, made, limit)
        version = _VERSION_WITH_SAMPLING if _sampling(request) else _VERSION
        headers = {"anthropic-version": version}
        return Post("messages", self._url, merged(body, thinking, extra), headers)

    def _read(self, body: object, made: Set[str]) -> Reply | None:
        blocks, reason = field(body, "content"), field(body, "stop_reason")
        if not isinstance(blocks, list) or not isinstance(reason, str | None):
            return None
        usage = usage_in(body)
        if reason == "schema_enforcement_failed":
            return attrs.evolve(usage, note=BROKE_THE_SCHEMA)
        if reason not in _FINISHES:
            said = self._access.redact.quote(str(reason))
            self._say_once(f"stopped for an unknown reason, {said}; such replies count as cut off")
        kinds = " ".join(str(field(block, "type")) for block in blocks)
        why, category = (field(body, "stop_details", key) for key in ("explanation", "category"))
        refusal = str(why or "it gave no reason") + (f" (category {category})" if category else "")
        return reply_from(
            text_of(blocks) or "",
            _FINISHES.get(reason, "length"),
            usage,
            reasoned="thinking" in kinds,
            used_tool="tool_use" in kinds,
            calls=[block for block in blocks if field(block, "type") == "tool_use"],
            refusal=refusal,
        )


def _sampling(request: Request) -> list[str]:
    """Return the names of the sampling settings that a request has."""
    given = {**if_set(temperature=request.temperature), **(request.extra or {})}
    return [name for name in SAMPLING if name in given]


def _thinking(on: bool | None, made: Set[str], limit: int) -> dict[str, Any]:
    if on is None or "no_room_to_think" in made:
        return {}
    if on and "thinking_budget" in made:
        return {"thinking": {"type": "enabled", "budget_tokens": max(_SMALLEST_BUDGET, limit // 2)}}
    if on:
        return {"thinking": {"type": "adaptive"}}
    if "low_effort" in made:
        return {"output_config": {"effort": "low"}}
    return {"thinking": {"type": "between_tools" if "between_tools" in made else "disabled"}}


def _conversation(messages: Sequence[Message]) -> dict[str, Any]:
    """Return the turns and the system text. Blank text is an error to the API, as is no turn."""
    system: list[Any] = []
    turns: list[dict[str, Any]] = []
    for message in messages:
        blocks = [_block(part) for part in parts_of(message) if str(field(part, "text")).strip()]
        for id, name, arguments in calls_of(message):
            blocks.append({"type": "tool_use", "id": id, "name": name, "input": arguments})
        if message.get("role") in SYSTEM_ROLES:
            system += blocks
        elif message.get("role") == "tool":  # the results of one turn's calls go in one turn
            if field(turns[-1:], 0, "content", 0, "type") != "tool_result":
                turns.append({"role": "user", "content": []})
            result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id")}
            turns[-1]["content"].append({**result, "content": blocks})
        elif blocks:
            turns.append({"role": message.get("role"), "content": blocks})
    if not turns:
        return {"messages": [{"role": "user", "content": system}]}
    return {"messages": turns, **if_set(system=system or None)}


def _tool(name: str, parameters: object = None, **more: Any) -> dict[str, Any]:
    kept = if_set(description=more.get("description"), strict=more.get("strict"))
    return {"name": name, **kept, "input_schema": parameters or {"type": "object"}}


def _tool_choice(fields: dict[str, Any]) -> dict[str, Any]:
    """Take OpenAI's two settings for tools out of the fields, and return them as Anthropic's."""
    choice, parallel = fields.pop("tool_choice", None), fields.pop("parallel_tool_calls", None)
    if name := field(choice, "function", "name"):
        choice = {"type": "tool", "name": name}
    elif isinstance(choice, str):
        choice = {"type": "any" if choice == "required" else choice}
    if parallel is False and field(choice, "type") != "none":
        return {"type": "auto", **(choice or {}), "disable_parallel_tool_use": True}
    return choice or {}


def _block(part: object) -> object:
    if (url := image_url(part)) is None:
        return part
    source = {"type": "url", "url": url}
    if image := inline_image(url):
        source = {"type": "base64", "media_type": image[0], "data": image[1]}
    return {"type": "image", "source": source, **if_set(cache_control=field(part, "cache_control"))}

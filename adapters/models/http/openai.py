"""Provides `openai/`, for any server with that API, and its variants `azure/` and `openrouter/`."""

import re
from collections.abc import Set
from typing import Any
from urllib.parse import quote

import attrs
import httpx

from flashevolve._util.text import count_tokens
from flashevolve.adapters.models.http.access import (
    Service,
    bearer,
    checked_key,
    from_environment,
    trimmed,
)
from flashevolve.adapters.models.http.bodies import (
    CLAUDE_MARK,
    OPENAI_MARK,
    Finish,
    if_set,
    image_url,
    is_strict,
    reply_from,
    text_of,
)
from flashevolve.adapters.models.http.chat import ChatBackend, Post
from flashevolve.backend import Message, Reply, Request
from flashevolve.models.failures import Failure
from flashevolve.models.model import merged
from flashevolve.models.usage import estimated_tokens, field, usage_in

_OPENAI_HOSTS = ("api.openai.com", ".azure.com")
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_WANTS_THE_OTHER_LIMIT = re.compile(
    "use 'max_completion_tokens'|argument supplied: max_completion_tokens"
)
_NO_SUCH_EFFORT = re.compile("'none'|reasoning is mandatory")
_GPT_WITH_MARKS = re.compile(r"(^|/)gpt-(5\.[6-9]|[6-9]|\d\d(?!-turbo))")
_SHORTEST_CACHED = 800  # OpenAI caches from 1,024 tokens, and ours is an estimate


class CompletionsBackend(ChatBackend):
    """Reaches a model on a server that has OpenAI's chat completions API."""

    path = "/chat/completions"

    def _post(self, request: Request, made: Set[str]) -> Post:
        # OpenAI's reasoning models reject `max_tokens`, which is the only name some servers know.
        at_openai = self._access.host.endswith(_OPENAI_HOSTS)
        limit_field = _LIMIT_FIELDS[at_openai != ("renamed_limit" in made)]
        body = chat_body(self.name, request, made, limit_field)
        if self._access.host.endswith("api.openai.com"):
            body["store"] = False  # a project's logging setting would otherwise decide
        if "cache_marks" not in made:
            body |= self._caching(request)
        thinking = {} if request.thinking is None else self._thinking(request.thinking, made)
        return Post("chat", self._url, merged(body, thinking, request.extra or {}))

    def _thinking(self, on: bool, made: Set[str]) -> dict[str, Any]:
        return {"reasoning_effort": effort(on, made)}

    def _caching(self, request: Request) -> dict[str, Any]:
        """Return the fields that have the prompt's shared part cached, and only that part."""
        host = self._access.host
        takes_marks = host.endswith((*_OPENAI_HOSTS, "openrouter.ai"))
        if not takes_marks or not _GPT_WITH_MARKS.search(self.name):
            return {}
        if estimated_tokens(request) < _SHORTEST_CACHED:
            return {}
        messages = self._cache_marks.added_to(request.messages, OPENAI_MARK)
        return {"messages": list(map(dict, messages)), "prompt_cache_options": {"mode": "explicit"}}

    def _adjustment(self, request: Request, made: Set[str], failure: Failure) -> str | None:
        # OpenAI behind a gateway wants one name, and an old version of Azure's API the other.
        if _sends_our_limit(request) and failure.mentions(_WANTS_THE_OTHER_LIMIT):
            return "renamed_limit"
        return milder(super()._adjustment(request, made, failure), request, made, failure)

    def _read(self, body: object, made: Set[str]) -> Reply | None:
        return read_completion(body)


def chat_body(
    name: str, request: Request, made: Set[str], limit_field: str = "max_tokens"
) -> dict[str, Any]:
    """Return a request's body, without the thinking switch and the extra fields."""
    body: dict[str, Any] = {"model": name, "messages": list(map(dict, request.messages))}
    body |= if_set(temperature=request.temperature, tools=list(request.tools) or None)
    if _sends_our_limit(request):
        body[limit_field] = request.max_tokens
    if request.schema is not None and "response_format" not in (request.extra or ()):
        strict = "loose_schema" not in made and is_strict(request.schema)
        named = {"name": "reply", "schema": request.schema, "strict": strict}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    return body


def effort(thinking: bool, made: Set[str]) -> str:
    """Return the reasoning effort that turns thinking on, or as far off as the model allows."""
    return "medium" if thinking else "low" if "low_effort" in made else "none"


def milder(
    adjustment: str | None, request: Request, made: Set[str], failure: Failure
) -> str | None:
    """Return what this API offers short of leaving a setting out, or else `adjustment`."""
    if request.thinking is False and "low_effort" not in made and failure.mentions(_NO_SUCH_EFFORT):
        return "low_effort"
    if adjustment == "schema" and "loose_schema" not in made and is_strict(request.schema or {}):
        return "loose_schema"
    return adjustment


def read_completion(body: object) -> Reply | None:
    """Return the reply in a chat completion, or None if the body is not one."""
    reason, message = (field(body, "choices", 0, key) for key in ("finish_reason", "message"))
    if message is None and reason == "content_filter":
        message = {}
    if not isinstance(message, dict) or (text := text_of(message.get("content"))) is None:
        return None
    refusal = message.get("refusal") or (reason == "refusal" and "it gave no reason")
    finish: Finish = "length" if reason in ("length", "max_tokens", "model_length") else "stop"
    thought = message.get("reasoning") or message.get("reasoning_content")
    usage = usage_in(body)
    if isinstance(thought, str) and not (usage.completion_tokens or usage.reasoning_tokens):
        usage = attrs.evolve(usage, reasoning_tokens=count_tokens(thought))  # for the estimate
    return reply_from(
        text,
        "refusal" if refusal or reason == "content_filter" else finish,
        usage,
        reasoned=usage.reasoning_tokens or thought,
        used_tool=message.get("tool_calls"),
        calls=message.get("tool_calls"),
        refusal=refusal,
    )


def _sends_our_limit(request: Request) -> bool:
    return request.max_tokens is not None and set(_LIMIT_FIELDS).isdisjoint(request.extra or ())


# The Responses API, for models that have no other


_SMALLEST_LIMIT = 16


def from_chat(chat: dict[str, Any]) -> dict[str, Any]:
    """Return the body that asks what this body for chat completions asks."""
    rest = dict(chat)
    # The API would otherwise keep every prompt and reply in the user's account.
    body = {"input": [x for each in rest.pop("messages") for x in _items(each)], "store": False}
    if tools := rest.pop("tools", None):
        # Unlike chat completions, this API would hold a call strictly to its schema by default.
        body["tools"] = [_flattened(tool, strict=False) for tool in tools]
    if choice := rest.pop("tool_choice", None):
        body["tool_choice"] = _flattened(choice)
    limits = [rest.pop(name, None) for name in ("max_completion_tokens", "max_tokens")]
    if isinstance(limit := limits[0] or limits[1], int):
        body["max_output_tokens"] = max(limit, _SMALLEST_LIMIT)
    if effort := rest.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort}
    form = rest.pop("response_format", None)
    if isinstance(named := field(form, "json_schema"), dict):
        form = {"type": "json_schema", **named}
    if text := if_set(format=form, verbosity=rest.pop("verbosity", None)):
        body["text"] = text
    return merged(body, rest)


def read_response(body: object) -> Reply | None:
    """Return the reply in a response, or None if it holds none or is unfinished."""
    items, status = field(body, "output"), field(body, "status")
    if not isinstance(items, list) or status not in (None, "completed", "incomplete"):
        return None
    messages = [item for item in items if field(item, "type") == "message"]
    answers = [item for item in messages if field(item, "phase") != "commentary"] or messages
    contents = (field(item, "content") for item in answers)
    parts = [part for content in contents if isinstance(content, list) for part in content]
    refusal = next(filter(None, (field(part, "refusal") for part in parts)), None)
    filtered = field(body, "incomplete_details", "reason") == "content_filter"
    finish: Finish = "length" if status == "incomplete" else "stop"
    kinds = [str(field(item, "type")) for item in items]
    return reply_from(
        text_of(parts, "output_text") or "",
        "refusal" if refusal or filtered else finish,
        usage_in(body),
        refusal=refusal,
        reasoned="reasoning" in kinds,
        used_tool=any(kind.endswith("_call") for kind in kinds),
        calls=[item for item in items if field(item, "type") == "function_call"],
    )


def _flattened(tool: object, **defaults: object) -> object:
    function = field(tool, "function")
    return {"type": "function", **defaults, **function} if isinstance(function, dict) else tool


def _items(message: Message) -> list[dict[str, Any]]:
    if message.get("role") == "tool":
        result = {"call_id": message.get("tool_call_id"), "output": text_of(message["content"])}
        return [{"type": "function_call_output", **result}]
    calls = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls") or ()
    ]
    return [_item(message), *calls] if message.get("content") or not calls else calls


def _item(message: Message) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if not isinstance(content, list):
        return {"role": role, "content": content or ""}
    parts = text_of(content) if role == "assistant" else list(map(_part, content))
    return {"role": role, "content": parts}


def _part(part: Any) -> object:
    if field(part, "type") == "text":
        return {**part, "type": "input_text"}
    if (url := image_url(part)) is None:
        return part
    detail = field(part, "image_url", "detail") or "auto"
    return {"type": "input_image", "image_url": url, "detail": detail}


# The providers


_ORGANIZATION_VARIABLES = ("OPENAI_ORG_ID", "OPENAI_ORGANIZATION")
_RESPONSES_PREFIX = "responses/"  # as in LiteLLM
_NO_CHAT = re.compile(
    "v1/responses|responses api|not a chat model|unsupported_api_for_model"
    "|operationnotsupported|operation (is unsupported|does not work)"
)
_OFTEN_RESPONSES_ONLY = re.compile(
    r"(gpt|o\d)\b.*-(pro|codex|research|cyber|rosalind|daybreak|law|healthcare)\b"
)


class TwoApiBackend(CompletionsBackend):
    """Uses chat completions, and the Responses API for a model that turns out to have no other.

    A name that begins `responses/` uses that API from the start.
    """

    def __init__(self, name: str, **options: Any) -> None:
        self._asked_for_responses = isinstance(name, str) and name.startswith(_RESPONSES_PREFIX)
        bare = name.removeprefix(_RESPONSES_PREFIX) if self._asked_for_responses else name
        super().__init__(bare, **options)

    def _root(self, base_url: str | None) -> httpx.URL:
        return trimmed(super()._root(base_url), "/responses")

    def _responses_url(self) -> httpx.URL:
        return self._access.url("/responses")

    def _uses_responses(self, made: Set[str]) -> bool:
        return self._asked_for_responses or "responses" in made

    def _post(self, request: Request, made: Set[str]) -> Post:
        chat = super()._post(request, made)
        if not self._uses_responses(made):
            return chat
        return Post("responses", self._responses_url(), from_chat(chat.body))

    def _read(self, body: object, made: Set[str]) -> Reply | None:
        if self._uses_responses(made):
            return read_response(body)
        return super()._read(body, made)

    def _adjustment(self, request: Request, made: Set[str], failure: Failure) -> str | None:
        likely = _OFTEN_RESPONSES_ONLY.match(self.name) and failure.is_about_the_caller
        if not self._uses_responses(made) and (likely or failure.mentions(_NO_CHAT)):
            return "responses"
        return super()._adjustment(request, made, failure)


class OpenAIBackend(TwoApiBackend):
    """Reaches the model `name` at OpenAI, or on a compatible server, which may need no key."""

    bare_names = r"(ft:)?(gpt-|chatgpt-|o\d+($|[-:]))"
    service = Service(
        ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        ("OPENAI_API_KEY",),
        "https://api.openai.com/v1",
        headers_variable="OPENAI_CUSTOM_HEADERS",
    )

    def __init__(self, name: str, *, organization: str | None = None, **options: Any) -> None:
        self._organization = organization or from_environment(*_ORGANIZATION_VARIABLES)
        super().__init__(name, **options)

    def _headers(self, api_key: str | None) -> dict[str, str]:
        project = from_environment("OPENAI_PROJECT_ID")
        account = {"openai-organization": self._organization, "openai-project": project}
        return account | super()._headers(api_key)

    def _key_advice(self) -> str | None:
        return super()._key_advice() and (
            f"openai/{self.name} needs a key or a server. Set OPENAI_API_KEY for OpenAI, or "
            "OPENAI_BASE_URL for another server, such as http://localhost:8000/v1. "
            "A model named local/HUB_ID runs on this machine and needs no key."
        )


_TOKEN_VARIABLES = ("AZURE_OPENAI_AD_TOKEN", "AZURE_AD_TOKEN")
_UNDATED = ("", "v1", "preview", "latest")


class AzureBackend(TwoApiBackend):
    """Reaches the deployment `name` of the resource at `base_url`.

    With a dated `api_version` it uses the deployment's own URL, and otherwise `/openai/v1`.
    `ad_token` is an Entra token, in place of `api_key`. Either argument wins over the environment.
    """

    key_header = "api-key"
    service = Service(
        ("AZURE_API_BASE", "AZURE_OPENAI_ENDPOINT"),
        ("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"),
        example="https://RESOURCE.openai.azure.com",
        headers_variable="OPENAI_CUSTOM_HEADERS",
    )

    def __init__(
        self,
        name: str,
        *,
        api_version: str | None = None,
        ad_token: str | None = None,
        **options: Any,
    ) -> None:
        self._api_version, self._ad_token = api_version, ad_token
        super().__init__(name, **options)

    def _root(self, base_url: str | None) -> httpx.URL:
        """Return the API's root, from the resource's URL or a longer one from the portal."""
        url = super()._root(base_url)
        in_environment = from_environment("AZURE_API_VERSION", "OPENAI_API_VERSION")
        version = self._api_version or url.params.get("api-version") or in_environment
        root = re.sub("(/openai/deployments/.*|(/openai)?(/v1)?/?)$", "", url.path)
        if version in _UNDATED or url.path.endswith("/openai/v1"):
            return url.copy_remove_param("api-version").copy_with(path=f"{root}/openai/v1")
        path = f"{root}/openai/deployments/{quote(self.name, safe='')}"
        return url.copy_set_param("api-version", version).copy_with(path=path)

    def _responses_url(self) -> httpx.URL:
        """Return that API's URL, which names no deployment even in a dated version."""
        return self._access.url("/responses", above=f"/deployments/{quote(self.name, safe='')}")

    def _headers(self, api_key: str | None) -> dict[str, str]:
        token = self._ad_token
        if token is None:
            token = from_environment(*_TOKEN_VARIABLES) if api_key is None else ""
        token = checked_key(token, f"ad_token (or {_TOKEN_VARIABLES[0]})")
        return bearer(token) or {"api-key": self.service.key(api_key)}

    def _key_advice(self) -> str:
        return f"azure/{self.name} needs a key. Set AZURE_API_KEY or {_TOKEN_VARIABLES[0]}."


class OpenRouterBackend(CompletionsBackend):
    """Reaches the model `name`, such as `anthropic/claude-sonnet-5.5`, through OpenRouter."""

    service = Service(
        ("OPENROUTER_API_BASE", "OPENROUTER_BASE_URL"),
        ("OPENROUTER_API_KEY", "OR_API_KEY"),
        "https://openrouter.ai/api/v1",
    )

    def _headers(self, api_key: str | None) -> dict[str, str]:
        site, title = map(from_environment, ("OR_SITE_URL", "OR_APP_NAME"))
        return {"http-referer": site, "x-title": title} | super()._headers(api_key)

    def _thinking(self, on: bool, made: Set[str]) -> dict[str, Any]:
        return {"reasoning": {"effort": "low"} if "low_effort" in made else {"enabled": on}}

    def _caching(self, request: Request) -> dict[str, Any]:
        if "anthropic/" not in self.name:
            return super()._caching(request)
        messages = self._cache_marks.added_to(request.messages, CLAUDE_MARK)
        return {"messages": list(map(dict, messages))}

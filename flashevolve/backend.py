"""Defines what a model provider implements: one attempt at one request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Protocol, TypeGuard, runtime_checkable

import attrs

Message = Mapping[str, Any]
"""A chat message, with `role` and `content`. Content is text, or OpenAI's text and image parts."""


@attrs.frozen
class Request:
    """Holds a chat request. Settings left as None are the server's to choose.

    `seed` differs from call to call and is fixed by the call's place in the run. A backend that
    samples by itself uses it; one that talks to a server need not send it. `schema` is a JSON
    Schema for the reply, to be enforced where the server can. `extra` has more fields for the body.
    A `bulk` request is off the critical path. `thinking` turns the model's reasoning on or off.
    `tools` are the functions that the model may call, in OpenAI's form, as are any turns that call
    them or give their results. `run` tells apart the runs that share a backend.
    """

    messages: tuple[Message, ...]
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int = 0
    schema: Mapping[str, Any] | None = None
    extra: Mapping[str, Any] | None = None
    bulk: bool = False
    thinking: bool | None = None
    tools: tuple[Mapping[str, Any], ...] = ()
    run: int = attrs.field(default=0, eq=False, repr=False)


@attrs.frozen
class ToolCall:
    """A model's call of a tool. `arguments` is the text that it wrote, which should be JSON."""

    name: str
    arguments: str


@attrs.frozen
class Extras:
    """What a server reports beside the counts of tokens, that changes the price of a reply.

    `hour_cache_write_tokens` are among the reply's cache writes. `other_tool` names a tool that
    the server ran, and that is charged for in a way that the reply does not show.
    """

    service_tier: str = ""
    speed: str = ""
    hour_cache_write_tokens: int = 0
    web_searches: int = 0
    file_searches: int = 0
    other_tool: str = ""


@attrs.frozen
class Reply:
    """Holds a model's answer. Where `text` is empty, `note` gives the likely cause.

    `cached_tokens` and `cache_write_tokens` are among the `prompt_tokens`, and `reasoning_tokens`
    among the `completion_tokens`. A refusal is `filtered` if a content filter made it, and not the
    model. `adjustments` name what the backend changed so that the server would take the request.
    It is `estimated` if the model did not report all its usage.
    """

    text: str
    finish: Literal["stop", "length", "refusal"] = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    note: str = ""
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0
    filtered: bool = False
    adjustments: tuple[str, ...] = ()
    estimated: bool = attrs.field(default=False, eq=False)
    extras: Extras = attrs.field(default=Extras(), repr=False)
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def fault(self) -> Literal["filtered", "refused", "cut_off", "empty"] | None:
        """Return why the reply holds no answer, or None if it has text or calls a tool."""
        if self.finish == "refusal":
            return "filtered" if self.filtered else "refused"
        if self.text.strip() or self.tool_calls:
            return None
        return "cut_off" if self.finish == "length" else "empty"


@attrs.frozen
class HttpRequest:
    """Describes a request as a provider sends it, without any secret.

    `api` names the form of the body and of the reply. The key is read from the environment
    variable `key_variable` and sent in `key_header`, after "Bearer " if that is `authorization`.
    """

    api: Literal["chat", "responses", "messages", "ollama"]
    url: str
    body: Mapping[str, Any]
    headers: Mapping[str, str]
    key_variable: str
    key_header: str


@runtime_checkable
class Backend(Protocol):
    """Connects to one model, from one trio loop.

    A provider is a callable `(name, **options) -> Backend` in the entry-point group
    `flashevolve.providers`. It does no I/O, and raises `ConfigError` for a bad option. The gate
    owns concurrency, deadlines and retries, so a backend has none of them.

    These are optional:
    - `account`: text that differs between keys at one endpoint, and is never shown. Each account
      has its own gate.
    - `small`: if true, it is sent compact prompts.
    - `async ready(request)`: returns when the request may be sent. The wait is taken neither for
      the server's slowness nor out of the call's deadline.
    - `async queue_depth()`: how many requests the server is running and how many wait in it, as
      a pair, or None if it does not say. The gate then keeps that queue short.
    - `default_concurrency`: the limit on requests in flight when the user sets none.
    - `default_max_tokens`: the limit on a reply when the request sets none.
    - `ignores_max_tokens`: if true, it cannot limit a reply.
    - `passes_caps`: why it may spend more than a cap allows. A cap on cost is then refused.
    - `unconfined()`: names the commands that it runs, which a resume asks the user about.
    - `takes_tools`: if true, it sends a request's `tools`. No other backend is given any.
    - `priced_as`: the `provider/model` under which to look up its price.
    - `http_request(request, adjustments)`: the `HttpRequest` that it would send.
    - `bare_names`, on the provider: a regular expression for the names that it takes whole.
    """

    @property
    def endpoint(self) -> str:
        """Name the server, without secrets. Backends with one endpoint and account share a gate."""

    async def open(self) -> None:
        """Get ready for requests, however long that takes, or raise `ModelUnavailable`."""

    async def complete(self, request: Request) -> Reply:
        """Make one attempt, raising a subclass of `ModelError` if it fails.

        Cancelling it must free whatever is serving the request.
        """

    async def aclose(self) -> None:
        """Release what `open` and `complete` took. `open` may be called again afterwards."""


def is_backend(value: object) -> TypeGuard[Backend]:
    """Return whether the value is a backend, and not a mock that has every attribute."""
    return isinstance(value, Backend) and (not callable(value) or hasattr(type(value), "complete"))

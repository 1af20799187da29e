"""A model as the user names it, and the backend behind it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs

from flashevolve import registry
from flashevolve.backend import Backend, Reply, Request
from flashevolve.budget import given, positive, whole
from flashevolve.diagnostics import describe_error
from flashevolve.errors import (
    ConfigError,
    ModelError,
    ModelUnavailable,
    RequestRefused,
    TransientError,
)
from flashevolve.usercode import RunCode, in_threads
from flashevolve.values import Json, plain

_MAX_THREADS = 256
_CHARACTERS_PER_TOKEN = 4


def _check_source(_: object, __: object, source: Any) -> None:
    if isinstance(source, type) or not (isinstance(source, str | Backend) or callable(source)):
        raise ConfigError(
            f"a model is a name such as 'openai/gpt-4o-mini', or a function, got {source!r}"
        )


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _check_temperature(_: object, __: object, value: Any) -> None:
    if value is not None and not _is_amount(value):
        raise ConfigError(f"temperature must be a number, 0 or above, got {value!r}")


def _check_options(model: Model, _: object, options: object) -> None:
    if not isinstance(options, Mapping):
        raise ConfigError(f"options must be a dict, got a {type(options).__name__}")
    if options and not isinstance(model.source, str):
        raise ConfigError("options go to a provider, so they need a model given by name")


def _as_price(price: tuple[float, float] | None) -> tuple[float, float] | None:
    match price:
        case None:
            return None
        case [prompt, reply] if _is_amount(prompt) and _is_amount(reply):
            return float(prompt), float(reply)
    raise ConfigError(f"price is (input, output) for a million tokens, got {price!r}")


@attrs.frozen
class Model:
    """A model and its settings.

    `source` is a name (`provider/model`), a `Backend`, or a function, blocking or async, from a
    list of messages to text. `price` is (input, output) for a million tokens. `concurrency` fixes
    the endpoint's limit, which is otherwise found by itself. `timeout` is the deadline in seconds
    for a call with all its retries. `options` go to the provider and are never logged.
    """

    source: str | Backend | Callable[..., Any] = attrs.field(validator=_check_source)
    max_tokens: int | None = attrs.field(default=None, kw_only=True, validator=whole)
    temperature: float | None = attrs.field(
        default=None, kw_only=True, validator=_check_temperature
    )
    price: tuple[float, float] | None = attrs.field(default=None, kw_only=True, converter=_as_price)
    concurrency: int | None = attrs.field(default=None, kw_only=True, validator=whole)
    timeout: float = attrs.field(default=1200, kw_only=True, validator=[given, positive])
    options: Mapping[str, Any] = attrs.field(
        factory=dict, kw_only=True, repr=False, validator=_check_options
    )


ModelLike: TypeAlias = Model | str | Backend | Callable[..., Any]


def as_model(model: ModelLike) -> Model:
    return model if isinstance(model, Model) else Model(model)


def connect(model: Model) -> Backend:
    if not isinstance(model.source, str):
        return model.source if isinstance(model.source, Backend) else function_backend(model.source)
    prefix, _, name = model.source.partition("/")
    hint = f"model {model.source!r} should be PROVIDER/NAME, with one of these providers:"
    provider = registry.load("providers", prefix if name else "", hint=hint)
    try:
        backend: Backend = provider(name, **model.options)
    except TypeError as error:
        raise ConfigError(f"bad options for {model.source}: {error}") from None
    return backend


def is_small(model: Model | None) -> bool:
    """Whether its backend says that it can follow only short, plain prompts."""
    return model is not None and bool(getattr(connect(model), "small", False))


def checked_reply(reply: object, request: Request) -> Reply:
    """A reply that the log can hold. Unreported usage is estimated, so that budgets still end."""
    if not isinstance(reply, Reply):
        raise ModelUnavailable(f"it returned a {type(reply).__name__}; it must return a Reply")
    match plain(attrs.astuple(reply, recurse=False)):
        case [str(text), "stop" | "length" | "refusal" as finish, sent, received, str(note)] if all(
            count is None or (type(count) is int and count >= 0) for count in (sent, received)
        ):
            if not sent and not received:
                asked = sum(len(str(message.get("content"))) for message in request.messages)
                sent, received = (math.ceil(n / _CHARACTERS_PER_TOKEN) for n in (asked, len(text)))
            return Reply(text, finish, sent or 0, received or 0, note)
    raise ModelUnavailable(f"it returned a Reply with a field of the wrong type: {reply!r}")


def cost_of(model: Model, reply: Reply) -> float:
    prompt, completion = model.price or (0, 0)
    return (reply.prompt_tokens * prompt + reply.completion_tokens * completion) / 1e6


def describe_model(model: Model) -> Json:
    """What the log keeps of a model: enough to name it again, and no options but their names."""
    settings = attrs.asdict(model, recurse=False)
    source = model.source if isinstance(model.source, str) else None
    price = model.price and list(model.price)
    return {**settings, "source": source, "price": price, "options": sorted(model.options)}


def rebuild_model(role: str, described: Json) -> Model:
    if described["source"] is None or described["options"]:
        raise ConfigError(
            f"the {role} model was given as a function or with options, which a log does not "
            "keep. Repeat the Python call that started the run, or name the model again."
        )
    return Model(**{**described, "options": {}})


def function_backend(function: Callable[..., Any], run_code: RunCode | None = None) -> Backend:
    return _Function(function, run_code or in_threads(_MAX_THREADS))


class _Function:
    """The user's own model, as a backend."""

    def __init__(self, function: Callable[..., Any], run_code: RunCode) -> None:
        self._function, self._run_code = function, run_code
        original = getattr(function, "__wrapped__", function)
        self.endpoint = f"function {id(original):x}"

    async def open(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def complete(self, request: Request) -> Reply:
        messages = [dict(message) for message in request.messages]
        try:
            text = await self._run_code(self._function, messages)
        except ModelError:
            raise
        except Exception as error:
            raise _classify(error) from error
        if isinstance(text, Reply):
            return text
        if not isinstance(text, str | None):
            raise ModelUnavailable(f"it returned a {type(text).__name__}; it must return text")
        return Reply(text or "", note="" if text else f"the model function returned {text!r}")


def _classify(error: Exception) -> ModelError:
    """By the HTTP status that the SDKs, httpx, requests and urllib put on their errors."""
    holders = (error, getattr(error, "response", None))
    statuses = (getattr(x, name, None) for x in holders for name in ("status_code", "status"))
    status = next((each for each in statuses if isinstance(each, int)), None)
    message = describe_error(error)
    if status in (401, 402, 403, 404):
        return ModelUnavailable(message)
    if status in (400, 413, 422):
        return RequestRefused(message)
    return TransientError(message, overloaded=status in (429, 503, 529))

"""Holds a model as the user names it, and finds the backend behind it."""

from __future__ import annotations

import contextlib
import functools
import hmac
import inspect
import json
import math
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from flashevolve._util import registry
from flashevolve._util.diagnostics import redacted, without_secrets
from flashevolve.backend import Backend, HttpRequest, Reply, Request, is_backend
from flashevolve.budget import given, positive, whole
from flashevolve.errors import ConfigError, ModelError, ModelUnavailable
from flashevolve.models.failures import Failure, classify
from flashevolve.usercode import RunCode, in_threads
from flashevolve.values import Json, must_be

_NOT_EXTRA = ("model", "messages", "stream")
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "num_predict")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CREDENTIAL = re.compile(
    r"(api|access|secret|private|subscription).?key|^ ?key$|secret|password|authorization|headers"
    r"|(\b|(api|auth|access|_ad|hf|bearer|session|refresh).?)token$|credential",
    re.IGNORECASE,
)


def body_fields(fields: Mapping[str, Any] | None, name: str) -> dict[str, Json]:
    """Return a checked copy of fields for the bodies of requests. Errors call them `name`."""
    try:
        copy: dict[str, Json] = json.loads(json.dumps({**(fields or {})}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be a mapping of JSON values: {error}") from None
    if reserved := [key for key in _NOT_EXTRA if copy.get(key)]:
        raise ConfigError(f"{name} cannot set {' or '.join(reserved)}; remove it")
    return copy


def secrets_in(name: str, value: Json) -> list[str]:
    """Return the texts in a body field, at any depth, that are named or shaped like credentials."""
    return _secrets(value, named=bool(_CREDENTIAL.search(name)), path=name)


def _secrets(value: Json, *, named: bool, path: str | None) -> list[str]:
    """`path` is None inside a JSON Schema, where a name describes the reply and is no secret."""
    if isinstance(value, list):
        return [text for each in value for text in _secrets(each, named=named, path=path)]
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) and (named or redacted(value) != value) else []
    found = []
    for key, each in value.items():
        in_schema = path is None or (key in _SCHEMA_MAPS and _maps_to_schemas(each))
        below = None if in_schema else f"{path} {key}"
        found += _secrets(each, named=bool(below and _CREDENTIAL.search(below)), path=below)
    return found


def _maps_to_schemas(value: Json) -> bool:
    return isinstance(value, dict) and all(isinstance(each, dict | bool) for each in value.values())


_SALT = secrets.token_bytes(16)


def account_of(credentials: Iterable[str]) -> str:
    """Return a backend's `account`, from which not even a weak credential can be guessed."""
    return hmac.digest(_SALT, json.dumps(sorted(set(credentials))).encode(), "sha256").hex()


def reply_limit(fields: Mapping[str, Json]) -> int | None:
    """Return the limit on a reply that the fields set, under any provider's name for it."""
    limits = (each.get(name) for each in (fields, _options(fields)) for name in _LIMITS)
    return next((limit for limit in limits if type(limit) is int and limit > 0), None)


def limited_to(limit: int | None, fields: Mapping[str, Json]) -> dict[str, Json]:
    """Return the fields with no limit on a reply above this one. Ollama takes -1 for none."""
    lowered = dict(fields)
    if limit is not None:
        for name in _LIMITS:
            if type(own := fields.get(name)) is int and not 0 <= own <= limit:
                lowered[name] = limit
        if options := _options(fields):
            lowered["options"] = limited_to(limit, options)
    return lowered


def _options(fields: Mapping[str, Json]) -> Mapping[str, Json]:
    options = fields.get("options")  # Ollama's own place for them
    return options if isinstance(options, dict) else {}


def merged(*layers: Mapping[str, Json]) -> dict[str, Json]:
    """Merge the layers field by field, at every depth. Later ones win."""
    fields: dict[str, Json] = {}
    for layer in layers:
        for name, value in layer.items():
            both = isinstance(value, dict) and isinstance(fields.get(name), dict)
            fields[name] = merged(fields[name], value) if both else value
    return fields


_MAX_THREADS = 256


def function_backend(function: Callable[..., Any], run_code: RunCode | None = None) -> Backend:
    return _Function(function, run_code or in_threads(_MAX_THREADS))


class _Function:
    ignores_max_tokens = True

    def __init__(self, function: Callable[..., Any], run_code: RunCode) -> None:
        self._function, self._run_code = function, run_code
        original = getattr(function, "__wrapped__", function)
        self.endpoint = f"function {id(original):x}"

    @property
    def takes_tools(self) -> bool:
        return "tools" in inspect.signature(self._function).parameters

    async def open(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def complete(self, request: Request) -> Reply:
        messages = [dict(message) for message in request.messages]
        function = self._function
        if request.tools:
            function = functools.partial(function, tools=list(request.tools))
        try:
            returned = await self._run_code(function, messages)
        except ModelError:
            raise
        except Exception as error:
            failure = Failure.of(error)
            raise classify(failure, failure.message) from without_secrets(error)
        return _as_reply(returned)


def _as_reply(returned: object) -> Reply:
    if isinstance(returned, Reply):
        return returned
    # DSPy's LMs return a dict when the model has reasoned.
    text = returned["text"] if isinstance(returned, Mapping) and "text" in returned else returned
    if not isinstance(text, str | None):
        raise ModelUnavailable(
            f"it returned a {type(text).__name__}; it must return text, or a dict with `text`"
        )
    return Reply(text or "", note="" if text else f"the model function returned {text!r}")


def _check_source(_: object, __: object, source: Any) -> None:
    if isinstance(source, type) or not (isinstance(source, str | Backend) or callable(source)):
        raise ConfigError(
            f"a model is a name such as 'openai/gpt-6-luna', or a function, got {source!r}"
        )


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


_temperature = must_be("a number, 0 or above", lambda x: x is None or _is_amount(x))
_switch = must_be("True, False or None", lambda x: isinstance(x, bool | None))


def _check_options(model: Model, _: object, options: object) -> None:
    if not isinstance(options, Mapping):
        raise ConfigError(f"options must be a dict, got a {type(options).__name__}")
    if options and not isinstance(model.source, str):
        raise ConfigError("options go to a provider, so they need a model given by name")


def _as_price(price: tuple[float, ...] | None) -> tuple[float, ...] | None:
    match price:
        case None:
            return None
        case [*parts] if 2 <= len(parts) <= 5 and all(map(_is_amount, parts)):
            return tuple(map(float, parts))
    raise ConfigError(
        "price is (input, output) for a million tokens, and may go on with the prices of cached "
        f"input, of reasoning and of cache writes, got {price!r}"
    )


def _as_extra(fields: Mapping[str, Any] | None) -> Mapping[str, Json]:
    extra = body_fields(fields, "extra")
    if held := [name for name, value in extra.items() if secrets_in(name, value)]:
        raise ConfigError(
            f"extra body fields are logged, and {redacted(held[0])!r} looks like a credential. Set "
            "the provider's environment variable, or use Model(options=...), which is not logged."
        )
    return extra


@attrs.frozen
class Model:
    """Holds a model and its settings.

    `source` is a name (`provider/model`), a `Backend`, or a function, blocking or async, from a
    list of messages to text. `thinking` turns its reasoning on or off. `extra` has more fields for
    each request's body, such as `top_p`, and is logged. `price` is (input, output) for a million
    tokens, then perhaps cached input, reasoning and cache writes; it replaces the listed price.
    `concurrency` fixes the account's limit on requests in flight, which is otherwise found by
    itself. It, `requests_per_minute` and `tokens_per_minute` hold for every run and model that
    shares the address and key. `timeout` is the deadline in seconds for a call with all its
    retries. `options` go to the provider and are never logged.
    """

    source: str | Backend | Callable[..., Any] = attrs.field(validator=_check_source)
    max_tokens: int | None = attrs.field(default=None, kw_only=True, validator=whole)
    temperature: float | None = attrs.field(default=None, kw_only=True, validator=_temperature)
    thinking: bool | None = attrs.field(default=None, kw_only=True, validator=_switch)
    extra: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, converter=_as_extra)
    price: tuple[float, ...] | None = attrs.field(default=None, kw_only=True, converter=_as_price)
    concurrency: int | None = attrs.field(default=None, kw_only=True, validator=whole)
    requests_per_minute: int | None = attrs.field(default=None, kw_only=True, validator=whole)
    tokens_per_minute: int | None = attrs.field(default=None, kw_only=True, validator=whole)
    timeout: float = attrs.field(default=1200, kw_only=True, validator=[given, positive])
    options: Mapping[str, Any] = attrs.field(
        factory=dict, kw_only=True, repr=False, validator=_check_options
    )


ModelLike: TypeAlias = Model | str | Backend | Callable[..., Any]


def as_model(model: ModelLike) -> Model:
    return model if isinstance(model, Model) else Model(model)


def connect(model: Model) -> Backend:
    """Return the model's backend, which is not yet open."""
    if not isinstance(source := model.source, str):
        return source if is_backend(source) else function_backend(source)  # type: ignore[arg-type]
    prefix, name = provider_and_name(source)
    hint = f"model {source!r} should be PROVIDER/NAME, with one of these providers:"
    provider = registry.load("providers", prefix if name else "", hint=hint)
    try:
        backend: Backend = provider(name, **model.options)
    except TypeError as error:
        raise ConfigError(f"bad options for {source}: {error}") from None
    return backend


def provider_and_name(source: str) -> tuple[str, str]:
    """Return the provider that serves a model's name, or "", and the name that it is given."""
    prefix, slash, name = source.partition("/")
    if slash and prefix in registry.names("providers"):
        return prefix, name
    for prefix in registry.names("providers"):
        with contextlib.suppress(ImportError, AttributeError):  # it claims none, or is broken
            if re.match(registry.load("providers", prefix, hint="").bare_names, source):
                return prefix, source
    return "", source


def request_for(model: Model, asked: Json, *, seed: int, bulk: bool, run: int = 0) -> Request:
    """Return what to send for a logged request. The user's settings win over the stage's."""
    extra = merged(asked.get("extra") or {}, model.extra)
    return Request(
        tuple(asked["messages"]),
        reply_limit(extra) or model.max_tokens or asked.get("max_tokens"),
        asked.get("temperature") if model.temperature is None else model.temperature,
        seed,
        asked.get("schema"),
        extra or None,
        bulk,
        model.thinking,
        tuple(asked.get("tools", ())),
        run,
    )


def is_small(model: Model | None) -> bool:
    """Return whether its backend says that it can follow only short, plain prompts."""
    return model is not None and bool(getattr(connect(model), "small", False))


def http_request(
    model: Model, asked: Json, adjustments: Collection[str] = ()
) -> HttpRequest | None:
    """Return what the model's provider sends for a logged request, or None if it cannot say.

    With the `adjustments` of a reply, it is the request that the server accepted.
    """
    describe = getattr(connect(model), "http_request", None)
    request = request_for(model, asked, seed=0, bulk=False)
    return describe(request, adjustments) if describe else None


def describe_model(model: Model) -> Json:
    """Return what the log keeps of a model, which has the names of its options but no values."""
    settings = attrs.asdict(model, recurse=False)
    # Unset, these are left out, as in logs that predate them.
    for name in ("thinking", "extra", "requests_per_minute", "tokens_per_minute"):
        if settings[name] in (None, {}):
            del settings[name]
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

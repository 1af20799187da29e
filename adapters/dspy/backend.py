"""Sends a DSPy program's LM calls through the run, and from there to the user's own LMs.

The LMs are wrapped as a backend: they talk to the provider, and the gate decides when. To catch
their calls takes only a callback in the `dspy.context` of one call of user code, so no other thread
sees it. As a predictor starts, the callback wraps the adapter in force, which is then handed the LM
that the predictor chose, however it chose it.

A metric may call an LM that it holds, as in `judge("Is this right?")`. DSPy announces such a call
to callbacks, but lets none answer it; what answers is the LM's `engine`. So while any such call
is under way, the LM is an instance of a subclass whose `engine` depends on who is asking.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import hashlib
import json
import re
import socket
import threading
import traceback
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import attrs
import dspy
import httpx
from dspy import lm15
from dspy.adapters.base import Prompt, user_message
from dspy.adapters.utils import _get_adapter
from dspy.clients.call_result import (
    CallResult,
    combine,
    response_from_dict,
    response_text,
    response_to_dict,
)
from dspy.clients.execution import PreparedCall, prepare, request_to_dict
from dspy.clients.lm15_boundary import history_messages
from dspy.clients.requests import CLIENT_KEYS, build_request
from dspy.utils import exceptions as errors
from dspy.utils.callback import BaseCallback

from flashevolve._util.diagnostics import describe_error
from flashevolve.adapters.models.http.access import Redactor, secrets_in_url
from flashevolve.backend import Message, Reply, Request
from flashevolve.errors import (
    ModelError,
    ModelUnavailable,
    RequestRefused,
    StageFailed,
    TransientError,
)
from flashevolve.models.failures import Failure, http_status
from flashevolve.models.model import Model, account_of, function_backend
from flashevolve.usercode import ModelHandle, in_threads

# Whose fault an error is: the request's, the program's or a provider's


_PERMANENT = (
    errors.LMAuthError,
    errors.LMBillingError,
    errors.LMConfigurationError,
    errors.LMUnsupportedModelError,
    ImportError,
)
_REFUSALS = (errors.LMInvalidRequestError, errors.LMUnsupportedFeatureError, TypeError, ValueError)
KNOWN = (errors.LMError, *_PERMANENT, *_REFUSALS)
_UNREACHABLE = (ConnectionError, socket.gaierror, httpx.NetworkError, httpx.TimeoutException)
_OUTAGE_STATUSES = (401, 402, 408, 429, 500, 502, 503, 504, 529)


def classified(error: BaseException) -> ModelError:
    """Classify an error by its text too, since some providers say "no credit" with a 400."""
    message = describe_error(error)
    failure = Failure(http_status(error) or 0, message, getattr(error, "provider_code", "") or "")
    if isinstance(error, errors.ContextWindowExceededError):
        return RequestRefused(message, cause="too_long")
    if failure.is_about_the_caller:
        return ModelUnavailable(message)
    if cause := failure.refusal_cause:
        return RequestRefused(message, cause=cause)
    if isinstance(error, _PERMANENT):
        return ModelUnavailable(message)
    if isinstance(error, _REFUSALS) and failure.status != 409:
        return RequestRefused(message)
    busy = isinstance(error, errors.LMRateLimitError) or failure.status in (503, 529)
    return TransientError(message, retry_after=getattr(error, "retry_after", None), overloaded=busy)


def provider_error(refusal: RequestRefused, model: str) -> errors.LMError | None:
    """Return what DSPy would have raised, or None for a request that the gate gave up."""
    if refusal.cause == "too_long":
        return errors.ContextWindowExceededError(model=model, message=str(refusal))
    if refusal.cause != "other":
        return errors.LMInvalidRequestError(str(refusal), model=model)
    return None


def is_lasting(error: BaseException) -> bool:
    """Say whether the provider of a call that was not routed will serve no other."""
    return any(
        isinstance(each, errors.LMProviderError) and isinstance(classified(each), ModelUnavailable)
        for each in _with_causes(error)
    )


def is_outage(error: BaseException) -> bool:
    """Say whether an LM, a retriever or an SDK is down, by an error's causes and status."""
    return any(
        errors.is_retryable_lm_error(each)
        or isinstance(each, _UNREACHABLE)
        or http_status(each) in _OUTAGE_STATUSES
        for each in _with_causes(error)
    )


def is_progress_bar_race(error: BaseException) -> bool:
    """Say whether `dspy.Parallel` cleared tqdm's set of bars while another thread used it."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    return "tqdm.std" in modules and modules[-1] == "_weakrefset"


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()  # `raise error from error` makes a loop
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


# Requests and responses, as the log keeps them


_SECRET_NAME = re.compile(r"key|token|secret|password|credential|header", re.IGNORECASE)
_FINISH: dict[str, Literal["length", "refusal"]] = {"length": "length", "content_filter": "refusal"}


@attrs.frozen(eq=False)
class LMCall:
    """Holds a request for `lm`, with its connection options and the DSPy settings in force.

    One that is `diverted` is already inside the LM's own `__call__`, which keeps its history.
    """

    lm: dspy.BaseLM
    request: lm15.Request
    options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    settings: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    diverted: bool = False

    @property
    def messages(self) -> list[Message]:
        return list(history_messages(self.request))

    @property
    def redact(self) -> Redactor:
        return Redactor(secrets_in([self.lm.kwargs, self.options]))

    def digest(self) -> str:
        """Hash the request for the log, since its settings may hold credentials."""
        whole = [address_of(self.lm), request_to_dict(self.request)]
        text = json.dumps(whole, sort_keys=True, default=str)
        return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def address_of(lm: dspy.BaseLM) -> tuple[str, str]:
    """Return an LM's model and URL, which its copies share."""
    return str(lm.model), str(lm.kwargs.get("api_base") or lm.kwargs.get("base_url") or "")


def secrets_in(settings: Any, *, secret: bool = False) -> Iterator[str]:
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from secrets_in(value, secret=secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(settings, list):
        for value in settings:
            yield from secrets_in(value, secret=secret)
    elif secret and isinstance(settings, str):
        yield from (settings, settings.removeprefix("Bearer "))
    elif isinstance(settings, str):
        yield from secrets_in_url(settings)


def as_reply(response: lm15.Response) -> Reply:
    """Convert a response. One with tool calls, reasoning or logprobs is whole in `note`."""
    text, usage = response_text(response) or "", response.usage
    only_text = (
        text
        and response.message == lm15.Message.assistant(text)
        and response.finish_reason in ("stop", "length")
        and response.logprobs is None
    )
    return Reply(
        text or ("[tool calls]" if response.tool_calls else ""),  # which are no empty reply
        _FINISH.get(response.finish_reason, "stop"),
        usage.input_tokens or 0,
        usage.output_tokens or 0,
        note="" if only_text else json.dumps(response_to_dict(response)),
        cached_tokens=usage.cache_read_tokens or 0,
        reasoning_tokens=usage.reasoning_tokens or 0,
        cache_write_tokens=usage.cache_write_tokens or 0,
        filtered=response.finish_reason == "content_filter",
    )


def as_response(reply: Reply, model: str) -> lm15.Response:
    if reply.note:
        return response_from_dict(json.loads(reply.note))
    return lm15.Response(
        id=None,
        model=model,
        message=lm15.Message.assistant(reply.text),
        finish_reason=reply.finish,
        usage=lm15.Usage(
            input_tokens=reply.prompt_tokens,
            output_tokens=reply.completion_tokens,
            cache_read_tokens=reply.cached_tokens or None,
            cache_write_tokens=reply.cache_write_tokens or None,
            reasoning_tokens=reply.reasoning_tokens or None,
        ),
    )


# The backend


_MAX_THREADS = 1024


class LMBackend:
    """Serves the registered calls. Any other request, such as a reflection, goes to `lm`."""

    ignores_max_tokens = True  # the program's requests are sent as DSPy built them

    def __init__(self, lm: dspy.BaseLM | None) -> None:
        self.priced_as = lm and str(lm.model)
        model, url = address_of(lm) if lm else ("other LMs", "")
        self.endpoint = f"{model} through DSPy, {zlib.crc32(url.encode(errors='replace')):08x}"
        self.account = account_of(secrets_in(lm.kwargs) if lm else ())
        self._lm = self._last_failed = lm
        self._registered: dict[LMCall, str] = {}
        self._run_code = in_threads(_MAX_THREADS)

    @contextlib.contextmanager
    def registering(self, call: LMCall) -> Iterator[dict[str, str]]:
        """Yield the `extra` by which a request names this call, which stays out of the log."""
        digest = self._registered[call] = call.digest()
        try:
            yield {"dspy": digest}
        finally:
            del self._registered[call]

    async def open(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def complete(self, request: Request) -> Reply:
        digest = request.extra and request.extra.get("dspy")
        call = self._find(digest) if digest else self._plain(request)
        send = functools.partial(_send_async if _can_await(call) else _send, call)
        try:
            reply = await function_backend(send, self._run_code).complete(request)
        except ModelError as error:
            self._last_failed, message = call.lm, call.redact(str(error))
            if isinstance(error, RequestRefused) and error.cause == "other":
                error.cause = "invalid"  # which tells it from a request that the gate gave up
            error.args, error.__cause__, error.__context__ = (message,), None, None
            raise error.with_traceback(None) from None
        return reply if digest else attrs.evolve(reply, note="")

    def _find(self, digest: str) -> LMCall:
        for call, its_digest in self._registered.copy().items():
            if its_digest == digest:
                return call
        raise RequestRefused("the program has stopped waiting for this call")

    def _plain(self, request: Request) -> LMCall:
        """Make a call of a request. With no LM of its own, it gets only the gate's probes."""
        lm = self._lm or self._last_failed
        if lm is None:
            raise ModelUnavailable("there is no LM; give reflection_lm")
        text = "\n\n".join(_as_text(message["content"]) for message in request.messages)
        has_images = not all(isinstance(each["content"], str) for each in request.messages)
        prompt = Prompt((user_message(text),)) if has_images else text
        limits = {"max_tokens": request.max_tokens, "temperature": request.temperature}
        given = {name: value for name, value in limits.items() if value is not None}
        return LMCall(lm, build_request(lm, prompt, given))


def _as_text(content: Any) -> str:
    """Write a message's content as DSPy does, with a marker for each image."""
    if isinstance(content, str):
        return content
    return "".join(
        part.get("text") or str(dspy.Image(part["image_url"]["url"])) for part in content
    )


def _is_overridden(call: LMCall) -> bool:
    return not call.diverted and type(call.lm).__call__ is not dspy.BaseLM.__call__


def _can_await(call: LMCall) -> bool:
    """Say whether a call can be awaited, so that cancelling it frees the server."""
    has_engine = isinstance(call.lm.engine, str) or call.lm.async_engine is not None
    return has_engine and not _is_overridden(call)


def _send(call: LMCall, _: object) -> Reply:
    with _one_attempt(call) as (lm, options):
        method = (dspy.BaseLM if call.diverted else type(lm)).__call__
        return as_reply(method(lm, call.request, **options))


async def _send_async(call: LMCall, _: object) -> Reply:
    with _one_attempt(call) as (lm, options):
        method = (dspy.BaseLM if call.diverted else type(lm)).acall
        return as_reply(await method(lm, call.request, **options))


@contextlib.contextmanager
def _one_attempt(call: LMCall) -> Iterator[tuple[dspy.BaseLM, dict[str, Any]]]:
    """Switch off DSPy's retries, which the gate owns, and its cache, which repeats samples."""
    # Rows that ask the same thing may serve each other's calls, so each counts its own usage.
    lm, settings = call.lm, {**call.settings, "usage_tracker": None}
    if not _is_overridden(call):  # else its own code may count on being the original
        lm = copy.copy(lm)  # it shares the original's engines, connections and history
        lm.num_retries = 0
    if call.diverted:
        lm.callbacks = []
        settings.update(disable_history=True, callbacks=[])
    try:
        with dspy.context(**settings):
            yield lm, {**call.options, "cache": False}
    except errors.LMUnexpectedError as error:
        raise (error.__cause__ or error) from None  # an engine's own, told by its HTTP status
    except KNOWN as error:
        raise classified(error) from None


# Other engines for an LM, which only one call sees


_current = contextvars.ContextVar[tuple[object, dict[str, Any]]]("diverted LM", default=(None, {}))
_calls = Counter[int]()
_lock = threading.Lock()


@contextlib.contextmanager
def diverted(lm: dspy.BaseLM, engine: object, async_engine: object) -> Iterator[None]:
    own_class: Any = getattr(type(lm), "_own_class", type(lm))
    with _lock:
        object.__setattr__(lm, "__class__", _divertible(own_class))
        _calls[id(lm)] += 1
    replaced = {"engine": engine, "async_engine": async_engine, "_cache_responses": False}
    token = _current.set((lm, replaced))
    try:
        yield
    finally:
        _current.reset(token)
        with _lock:
            _calls[id(lm)] -= 1
            if not _calls[id(lm)]:
                del _calls[id(lm)]
        _restore_if_idle(lm, own_class)


def _restore_if_idle(lm: dspy.BaseLM, own_class: type) -> None:
    with _lock:
        if id(lm) not in _calls:
            object.__setattr__(lm, "__class__", own_class)


@functools.cache
def _divertible(own_class: Any) -> Any:
    def attribute(lm: Any, name: str) -> Any:
        if id(lm) not in _calls:  # a copy, made while its original was diverted
            _restore_if_idle(lm, own_class)
        which, replaced = _current.get()
        if which is lm and name in replaced:
            return replaced[name]
        return own_class.__getattribute__(lm, name)

    namespace = {"__getattribute__": attribute, "_own_class": own_class, "__slots__": ()}
    # Under the same name, so that a program saved meanwhile names the right class.
    names = {"__module__": own_class.__module__, "__qualname__": own_class.__qualname__}
    return type(own_class)(own_class.__name__, (own_class,), {**namespace, **names})


# Catching the calls


REFLECTION, OTHER = "reflection", "other"


class Routes:
    """Gives a role to each of the program's LMs, one to reflection, and one to those met later.

    A role names its model, so that a resume with another is refused.
    """

    def __init__(self, lms: Iterable[dspy.BaseLM], reflection_lm: dspy.BaseLM | None) -> None:
        self._settings = dict(dspy.settings.copy())
        self._roles: dict[tuple[str, str], str] = {}
        self.models = {REFLECTION: _model(reflection_lm), OTHER: _model(None)}
        known = list(lms)
        for lm in known:
            role = self._roles.setdefault(address_of(lm), f"task ({lm.model})")
            self.models.setdefault(role, _model(lm))
        self.redact = Redactor(secrets_in([lm.kwargs for lm in (*known, reflection_lm) if lm]))

    def role_of(self, lm: dspy.BaseLM) -> str:
        return self._roles.get(address_of(lm), OTHER)

    @contextlib.contextmanager
    def routing(self, role: str | None = None) -> Iterator[Router]:
        """Route calls, under the settings of `compile`. With `role`, every LM is logged as that."""
        router = Router(self, role)
        callbacks = [*self._settings["callbacks"], router]
        with dspy.context(**{**self._settings, "callbacks": callbacks, "trace": []}):
            yield router
        router.raise_outage()


def _model(lm: dspy.BaseLM | None) -> Model:
    kwargs = lm.kwargs if lm else {}
    limit = kwargs.get("max_tokens") or kwargs.get("max_completion_tokens")
    return Model(LMBackend(lm), max_tokens=limit or None, temperature=kwargs.get("temperature"))


class Router(BaseCallback):
    def __init__(self, routes: Routes, role: str | None) -> None:
        self._routes, self._role = routes, role
        self._handles = {name: ModelHandle(name) for name in routes.models}  # for any thread
        self._scopes: dict[str, contextlib.ExitStack] = {}
        self._outage: RequestRefused | None = None

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if isinstance(instance, dspy.Predict) and not isinstance(_get_adapter(), _Adapter):
            self._enter(call_id, dspy.context(adapter=_Adapter(_get_adapter(), self)))

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        # DSPy allows a call no connection options of its own once its LM has an engine object.
        if CLIENT_KEYS & (options := inputs.get("options", {})).keys():
            self._routes.redact.add(secrets_in([instance.kwargs, options]))
        else:
            engines = _Engine(instance, self), _AsyncEngine(instance, self)
            self._enter(call_id, diverted(instance, *engines))

    def on_module_end(self, call_id: str, outputs: Any, exception: Any = None) -> None:
        if scope := self._scopes.pop(call_id, None):
            scope.close()

    on_lm_end = on_module_end

    def _enter(self, call_id: str, scope: contextlib.AbstractContextManager[Any]) -> None:
        self._scopes.setdefault(call_id, contextlib.ExitStack()).enter_context(scope)

    def call(self, lm: Any, request: lm15.Request, options: Any, diverted: bool = False) -> LMCall:
        callbacks = [each for each in dspy.settings.callbacks if each is not self]
        settings = {**dspy.settings.copy(), "callbacks": callbacks}
        return LMCall(lm, request, options, settings, diverted)

    def ask(self, call: LMCall) -> lm15.Response:
        with self._asking(call) as (handle, extra):
            return as_response(handle.complete(call.messages, extra=extra), call.request.model)

    async def ask_async(self, call: LMCall) -> lm15.Response:
        with self._asking(call) as (handle, extra):
            reply = await handle.complete_async(call.messages, extra=extra)
            return as_response(reply, call.request.model)

    @contextlib.contextmanager
    def _asking(self, call: LMCall) -> Iterator[tuple[ModelHandle, Mapping[str, str]]]:
        role = self._role or self._routes.role_of(call.lm)
        backend = self._routes.models[role].source
        assert isinstance(backend, LMBackend)
        try:
            with backend.registering(call) as extra:
                yield self._handles[role], extra
        except RequestRefused as refusal:
            if error := provider_error(refusal, call.request.model):
                raise error from None
            self._outage = refusal
            raise errors.LMError(str(refusal)) from None  # of no kind that DSPy would retry

    def raise_outage(self) -> None:
        """Fail the row after an outage, even if the program caught the error."""
        if self._outage:
            raise StageFailed(f"an LM did not answer: {self._outage}")


class _Adapter:
    """Calls the user's adapter with a routed LM."""

    def __init__(self, adapter: dspy.Adapter, router: Router) -> None:
        self._adapter, self._router = adapter, router

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def __call__(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
        with dspy.context(adapter=self._adapter):
            return self._adapter(_RoutedLM(lm, self._router), *args, **kwargs)

    async def acall(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
        with dspy.context(adapter=self._adapter):
            return await self._adapter.acall(_RoutedLM(lm, self._router), *args, **kwargs)


class _RoutedLM:
    def __init__(self, lm: dspy.BaseLM, router: Router) -> None:
        self._lm, self._router = lm, router

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lm, name)

    def __call__(self, prompt: lm15.Request | str | None = None, **options: Any) -> Any:
        prepared, calls = self._calls(prompt, options)
        return self._answer(prepared, [self._router.ask(call) for call in calls])

    async def acall(self, prompt: lm15.Request | str | None = None, **options: Any) -> Any:
        prepared, calls = self._calls(prompt, options)
        return self._answer(prepared, [await self._router.ask_async(call) for call in calls])

    def _calls(self, prompt: Any, options: dict[str, Any]) -> tuple[PreparedCall, list[LMCall]]:
        sent = {name: value for name, value in options.items() if name in CLIENT_KEYS}
        rest = {name: options[name] for name in options.keys() - {"cache", "rollout_id"}}
        prepared = prepare(self._lm, prompt, rest)
        requests = (each.request for each in prepared.candidates())
        return prepared, [self._router.call(self._lm, request, sent) for request in requests]

    def _answer(self, prepared: PreparedCall, responses: list[lm15.Response]) -> Any:
        kind = self._lm.model_type
        result = combine(
            [CallResult.native(r, model_type=kind) for r in responses], model_type=kind
        )
        if tracker := dspy.settings.usage_tracker:
            tracker.add_usage(self._lm.model, result.usage)
        return responses[0] if prepared.prompt is None else result.outputs


class _Engine:
    def __init__(self, lm: dspy.BaseLM, router: Router) -> None:
        self._lm, self._router = lm, router

    def complete(self, request: lm15.Request) -> Any:
        return self._router.ask(self._call(request))

    def _call(self, request: lm15.Request) -> LMCall:
        return self._router.call(self._lm, request, {}, diverted=True)


class _AsyncEngine(_Engine):
    async def complete(self, request: lm15.Request) -> Any:
        return await self._router.ask_async(self._call(request))

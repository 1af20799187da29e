"""Sends every LM call within one call of user code through the run.

All that it takes is a callback in that call's `dspy.context`, so no other thread sees it. As a
predictor starts, the callback wraps the adapter in force, which is then handed the LM that the
predictor chose, however it chose it. An LM that is called directly is `diverted`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import dspy
from dspy import lm15
from dspy.adapters.utils import _get_adapter
from dspy.clients.call_result import CallResult, combine
from dspy.clients.execution import PreparedCall, prepare
from dspy.clients.requests import CLIENT_KEYS
from dspy.utils.callback import BaseCallback
from dspy.utils.exceptions import LMError

from flashevolve.adapters.dspy.backend import (
    LMBackend,
    LMCall,
    address_of,
    as_response,
    diverted,
    provider_error,
    secrets_in,
)
from flashevolve.adapters.models.http.access import Redactor
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.models.model import Model
from flashevolve.usercode import ModelHandle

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
            raise LMError(str(refusal)) from None  # of no kind that DSPy would retry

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

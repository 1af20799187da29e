"""Provides `agent/openai` and `agent/anthropic`, which send an agent's own requests upstream."""

from __future__ import annotations

import json
import re

import attrs
import httpx

from flashevolve._util.text import clip
from flashevolve.adapters.evolve.agent.environment import URL_VARIABLES, secret_values
from flashevolve.adapters.evolve.agent.routes import Route, body_of, least_limit, route_of
from flashevolve.adapters.models.http.access import from_environment
from flashevolve.adapters.models.http.anthropic import AnthropicBackend
from flashevolve.adapters.models.http.bodies import embedded_error, field
from flashevolve.adapters.models.http.chat import ChatBackend, decode
from flashevolve.adapters.models.http.connections import Connections
from flashevolve.adapters.models.http.openai import OpenAIBackend
from flashevolve.adapters.models.http.pacing import Pace, pace_for
from flashevolve.backend import Backend, Reply, Request
from flashevolve.errors import (
    ConfigError,
    ModelError,
    ModelUnavailable,
    RequestRefused,
    TransientError,
)
from flashevolve.models.failures import Failure
from flashevolve.models.model import Model
from flashevolve.models.usage import usage_in
from flashevolve.values import Json

_FOR_THE_AGENT = (400, 403, 404, 405, 413, 422)
# Some servers report a fault of the account with a 400.
_ACCOUNT = re.compile("quota|credit|billing|usage limits|api.key|workspace.id")
_LONGEST_ERROR = 8000
_PRICED_FIELDS = ("service_tier", "speed")
_CUT_OFF = ("length", "max_output_tokens", "max_tokens")


def forwarder(name: str) -> Backend:
    """Return the backend for a service, at the address that this process's environment gives."""
    if name not in _FORWARDERS:
        raise ConfigError("agent/openai and agent/anthropic serve only `flashevolve evolve`")
    return _FORWARDERS[name](name, base_url=from_environment(*URL_VARIABLES[name]) or None)


class _Forwarder(ChatBackend):
    """Sends requests that `routes.as_logged` made. A reply's text is the upstream's whole body.

    An error that the agent may have caused, or may handle, is a refusal with its status and body.
    """

    _last: Json = None

    async def open(self) -> None:
        """Get ready. An agent may never use this service, so it needs no key until it does."""
        self._paces: dict[str, Pace] = {}
        if self._connections is None:
            self._connections = Connections(self._url, self._access.headers)
            self._access.redact.add([*self._connections.secrets, *secret_values()])

    def billed_as(self, request: Request) -> Model | None:
        details = self._details(request)
        if not route_of(details["route"]).billed:
            return None
        body = json.loads(details["body"])
        tiers = {name: body[name] for name in _PRICED_FIELDS if isinstance(body.get(name), str)}
        return Model(f"{self.name}/{details.get('name')}", extra=tiers)

    def least_reply_tokens(self, request: Request) -> int:
        return least_limit(json.loads(self._details(request)["body"]))

    async def ready(self, request: Request) -> None:
        await self._pace_of(request).take(request)

    async def complete(self, request: Request) -> Reply:
        if not self._access.has_credentials and self._key_advice():
            key = self.service.key_variables[0]
            raise ModelUnavailable(
                f"the agent calls {self.endpoint}, which needs a key. Set {key}."
            )
        details = self._details(request)
        route = route_of(details["route"])
        if route.turns and route.limits:
            self._last = {**details, "body": json.dumps({"model": details.get("name")})}
        pace = self._pace_of(request)
        mark = pace.mark()
        response = await self._forward(attrs.evolve(request, extra=details))
        pace.learn(response.headers, mark)
        body = decode(response)
        if not response.is_success or embedded_error(body) is not None:
            raise self._failure(response, body)
        if not isinstance(body, dict) or (route.reply_field and route.reply_field not in body):
            raise TransientError(self._summary("with no reply", response.text))
        return _reply(
            self._access.redact.keys_only(json.dumps(body, ensure_ascii=False)), body, route
        )

    def _details(self, request: Request) -> Json:
        """Return where a request goes. The gate's probe goes where the last conversation did."""
        if request.extra and "route" in request.extra:
            return request.extra
        if self._last is None:
            raise ModelUnavailable(
                f"agent/{self.name} serves only the agent of `flashevolve evolve`"
            )
        return self._last

    def _pace_of(self, request: Request) -> Pace:
        name = f"{self.endpoint} {self._details(request).get('name')}"
        return self._paces.setdefault(name, pace_for(name))

    async def _forward(self, request: Request) -> httpx.Response:
        details = self._details(request)
        method, path = details["route"].split()
        url = self._access.url(path.removeprefix(f"/{self.name}"))
        if query := details.get("query"):
            url = url.copy_merge_params(query)
        body = json.dumps(body_of(request)).encode()
        return await self._send(url, body if method == "POST" else None, details.get("headers", {}))

    def _failure(self, response: httpx.Response, body: object) -> ModelError:
        said = embedded_error(body) if response.is_success else body
        failure = Failure.parse(response.status_code, said, response.headers)
        error = self._error(Request(()), failure)
        # A wrong model or setting suspends other runs, but here it may be a candidate's doing.
        its_own = failure.status in _FOR_THE_AGENT and not failure.mentions(_ACCOUNT)
        if isinstance(error, TransientError) or not (its_own or isinstance(error, RequestRefused)):
            return error
        text = self._access.redact(json.dumps(body))
        if not isinstance(body, dict) or len(text) > _LONGEST_ERROR or response.is_success:
            message = clip(self._access.redact.quote(failure.message), _LONGEST_ERROR // 6)
            text = json.dumps({"type": "error", "error": {"message": message}})
        status = failure.status if 400 <= failure.status < 500 else 400
        summary = self._summary(f"HTTP {failure.status}", failure.message)
        cause = failure.refusal_cause or "other"
        return RequestRefused(summary, cause=cause, status=status, body=text)


class _ToOpenAI(_Forwarder, OpenAIBackend):
    pass


class _ToAnthropic(_Forwarder, AnthropicBackend):
    pass


_FORWARDERS: dict[str, type[_Forwarder]] = {"openai": _ToOpenAI, "anthropic": _ToAnthropic}


def _reply(text: str, body: Json, route: Route) -> Reply:
    """Return the reply with its usage. A count of 0 is estimated later, so 1 stands for none."""
    if not route.billed:
        return Reply(text, prompt_tokens=1, completion_tokens=1)
    usage = usage_in(body)
    endings = (
        field(body, "choices", 0, "finish_reason"),
        field(body, "incomplete_details", "reason"),
        body.get("stop_reason"),
    )
    is_counted = bool(usage.prompt_tokens) or not route.limits
    return attrs.evolve(
        usage,
        text=text,
        finish="length" if any(ending in _CUT_OFF for ending in endings) else "stop",
        completion_tokens=usage.completion_tokens or int(is_counted),
    )

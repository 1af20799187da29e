"""Provides `agent/openai` and `agent/anthropic`, which send an agent's own requests upstream."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import attrs
import httpx

from flashevolve._util.diagnostics import SECRET_NAME
from flashevolve._util.text import clip
from flashevolve.adapters.evolve.agent.routes import ROUTES, Route, body_of
from flashevolve.adapters.models.http.access import from_environment, secrets_in_url
from flashevolve.adapters.models.http.anthropic import AnthropicBackend
from flashevolve.adapters.models.http.bodies import count, embedded_error, field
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
from flashevolve.values import Json

# Builds an agent's environment, in which our endpoint and a token replace the real services.


URL_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
}
"""Clients disagree on which of these wins, so the agent gets them all."""

_KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY", "CODEX_API_KEY"),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
}
_PATHS = {"openai": "/openai/v1", "anthropic": "/anthropic"}
_OTHER_KEYS = (
    "OPENAI_ADMIN_KEY", "ANTHROPIC_ADMIN_KEY", "AZURE_API_KEY", "AZURE_OPENAI_API_KEY",
    "AZURE_OPENAI_AD_TOKEN", "OPENROUTER_API_KEY", "OR_API_KEY", "GEMINI_API_KEY", "GROQ_API_KEY",
    "MISTRAL_API_KEY", "DEEPSEEK_API_KEY", "TOGETHER_API_KEY", "XAI_API_KEY", "OLLAMA_API_KEY",
    "HOSTED_VLLM_API_KEY", "VLLM_API_KEY",
)  # fmt: skip
_SHORTEST_SECRET = 12  # a shorter value is a placeholder, and may be an ordinary word


def configured_services() -> tuple[str, ...]:
    """Return the services for which this process has a key or an address.

    The agent is told of no other, since many agents choose a service by which key is set.
    """
    return tuple(
        name for name in _PATHS if from_environment(*URL_VARIABLES[name], *_KEY_VARIABLES[name])
    )


def withheld_variables(services: Sequence[str], passed: Collection[str]) -> list[str]:
    """Return the names whose real values the agent does not get."""
    replaced = [name for each in services for name in (*URL_VARIABLES[each], *_KEY_VARIABLES[each])]
    return [*replaced, *(name for name in _OTHER_KEYS if name not in passed)]


def secret_values() -> list[str]:
    """Return every key, token and password in this process's environment, longest first."""
    values = {value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name)}
    for names in URL_VARIABLES.values():
        values.update(secrets_in_url(from_environment(*names)))
    return sorted((x for x in values if len(x) >= _SHORTEST_SECRET), key=len, reverse=True)


def agent_environment(
    url: str, token: str, services: Sequence[str], passed: Collection[str]
) -> dict[str, str]:
    """Return our environment without the models' keys, under whatever name it holds them."""
    withheld = withheld_variables(services, passed)
    real = {from_environment(name) for name in withheld}.intersection(secret_values())
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and (name in passed or not any(key in value for key in real))
    }
    # An agent that reads its key from a variable of its own then gets the token too.
    for service in services:
        keys = real.intersection(map(from_environment, _KEY_VARIABLES[service]))
        aliases = [name for name, value in os.environ.items() if value.strip() in keys]
        first, *others = _KEY_VARIABLES[service]
        names = [first, *filter(from_environment, others), *set(aliases).difference(passed)]
        variables |= dict.fromkeys(names, token)
        variables |= dict.fromkeys(URL_VARIABLES[service], url + _PATHS[service])
    direct = ",".join(filter(None, [from_environment("no_proxy", "NO_PROXY"), "127.0.0.1"]))
    variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if direct[0] == "*" else direct)
    # That SDK would upload its traces straight to OpenAI, where the token is no key.
    return {"OPENAI_AGENTS_DISABLE_TRACING": "1", **variables}


def in_copy(text: str, root: Path, copy: Path) -> str:
    """Return a command or a search path with the project's paths turned into the copy's."""
    return re.sub(rf"(?<![\w./-]){re.escape(str(root))}(?![\w.-])", lambda _: str(copy), text)


def pointed_at(variables: dict[str, str], root: Path, copy: Path) -> dict[str, str]:
    """Return the environment changed so that tools work on the copy, and not on the project."""
    paths = [in_copy(variables.get("PYTHONPATH", ""), root, copy)]
    if (copy / "pyproject.toml").exists() or (copy / "setup.py").exists():
        # An editable install would import the original, which reads the original's files.
        paths.append(str(copy / "src" if (copy / "src").is_dir() else copy))
    changed = {
        "PWD": str(copy),
        "UV_NO_SYNC": "1",
    }  # uv would install the copy into the user's venv
    if any(paths):
        changed["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    repository = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    return {name: value for name, value in variables.items() if name not in repository} | changed


# Provides `agent/openai` and `agent/anthropic`, which send an agent's own requests upstream.


_FOR_THE_AGENT = (400, 403, 404, 405, 413, 422)
_ACCOUNT = re.compile("quota|credit|billing|usage limits|api.key")  # some servers say so with a 400
_LONGEST_ERROR = 1500  # the log keeps 2,000 characters of a failure


def forwarder(name: str) -> Backend:
    """Return the backend for a service, at the address that this process's environment gives."""
    if name not in _FORWARDERS:
        raise ConfigError("agent/openai and agent/anthropic serve only `flashevolve evolve`")
    return _FORWARDERS[name](name, base_url=from_environment(*URL_VARIABLES[name]) or None)


class _Forwarder(ChatBackend):
    """Sends requests that `routes.as_logged` made. A reply's text is the upstream's whole body.

    An error that the agent may have caused, or may handle, goes to it as `HTTP STATUS BODY`.
    """

    _last: Json = None

    async def open(self) -> None:
        """Get ready. An agent may never use this service, so it needs no key until it does."""
        self._paces: dict[str, Pace] = {}
        if self._connections is None:
            self._connections = Connections(self._url, self._access.headers)
            self._access.redact.add([*self._connections.secrets, *secret_values()])

    def priced_as_for(self, request: Request) -> str:
        """Return the name under which to look up the price of this request."""
        return f"{self.name}/{self._details(request).get('name')}"

    async def ready(self, request: Request) -> None:
        await self._pace_of(request).take(request)

    async def complete(self, request: Request) -> Reply:
        if not self._access.has_credentials and self._key_advice():
            key = self.service.key_variables[0]
            raise ModelUnavailable(
                f"the agent calls {self.endpoint}, which needs a key. Set {key}."
            )
        details = self._details(request)
        route = ROUTES[details["route"]]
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
        body = json.dumps(body_of(request, getattr(self, "_limit_field", ""))).encode()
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
        return RequestRefused(f"HTTP {status} {text}", cause=failure.refusal_cause or "other")


class _ToOpenAI(_Forwarder, OpenAIBackend):
    pass


class _ToAnthropic(_Forwarder, AnthropicBackend):
    pass


_FORWARDERS: dict[str, type[_Forwarder]] = {"openai": _ToOpenAI, "anthropic": _ToAnthropic}


def _reply(text: str, body: Json, route: Route) -> Reply:
    """Read the usage in any API's form. A count of 0 is estimated later, so 1 stands for none."""
    if not route.billed:
        return Reply(text, prompt_tokens=1, completion_tokens=1)
    usage = body.get("usage")

    def tokens(*paths: str) -> int:
        return sum(count(usage, *path.split(".")) for path in paths)

    read, written = tokens("cache_read_input_tokens"), tokens("cache_creation_input_tokens")
    sent = (tokens("prompt_tokens") or tokens("input_tokens")) + read + written
    received = tokens("completion_tokens") or tokens("output_tokens")
    inputs = "prompt_tokens_details" if tokens("prompt_tokens") else "input_tokens_details"
    outputs = "completion_tokens_details" if tokens("prompt_tokens") else "output_tokens_details"
    endings = (
        field(body, "choices", 0, "finish_reason"),
        field(body, "incomplete_details", "reason"),
        body.get("stop_reason"),
    )
    return Reply(
        text,
        "length"
        if any(x in ("length", "max_output_tokens", "max_tokens") for x in endings)
        else "stop",
        sent,
        received or int(bool(sent) or not route.limits),
        cached_tokens=read + tokens(f"{inputs}.cached_tokens"),
        cache_write_tokens=written + tokens(f"{inputs}.cache_write_tokens"),
        reasoning_tokens=tokens(f"{outputs}.reasoning_tokens", f"{outputs}.thinking_tokens"),
    )

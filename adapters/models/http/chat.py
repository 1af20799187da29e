"""Holds what the providers that speak HTTP share: the exchange, its errors, pacing and secrecy."""

import abc
import json
from collections.abc import Collection, Mapping, Set
from typing import Any, ClassVar, Literal, NamedTuple

import httpx

from flashevolve.adapters.models.http.access import Access, Service, bearer, trimmed
from flashevolve.adapters.models.http.adjustments import AdjustingBackend, adjusted
from flashevolve.adapters.models.http.bodies import CacheMarks, embedded_error
from flashevolve.adapters.models.http.connections import Connections, reported_limits
from flashevolve.backend import HttpRequest, Reply, Request
from flashevolve.errors import (
    ConfigError,
    ModelError,
    ModelUnavailable,
    RequestRefused,
    TransientError,
)
from flashevolve.models.failures import Failure, classify
from flashevolve.models.limits import ReportedRates, reported_rates
from flashevolve.models.model import body_fields, secrets_in


class Post(NamedTuple):
    """Holds one request in the server's form. `headers` are those that depend on the body."""

    api: Literal["chat", "responses", "messages", "ollama"]
    url: httpx.URL
    body: dict[str, Any]
    headers: Mapping[str, str] = {}


class ChatBackend(AdjustingBackend):
    """Reaches the model `name` on a server. A subclass writes the bodies and reads the replies.

    `base_url` and `api_key` default to the service's environment variables, and `api_key=""`
    sends none. `extra_body` and `headers` go with every request, and have the last word.
    """

    service: ClassVar[Service]
    path: ClassVar[str]
    key_header: ClassVar[str] = "authorization"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigError("the model needs a name, as in openai/gpt-6-luna")
        super().__init__(name, body_fields(extra_body, "extra_body"))
        layers = self._headers(api_key), self.service.custom_headers(), headers
        self._access = access = Access(self._root(base_url), *layers)
        self._url = access.url(self.path)
        access.redact.add(secrets_in("", self._extra_body))
        self._cache_marks = CacheMarks()
        self._rates: dict[str, ReportedRates] = {}
        self._connections: Connections | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self.endpoint!r})"

    @property
    def endpoint(self) -> str:
        return self._access.endpoint

    @property
    def account(self) -> str:
        return self._access.account

    async def open(self) -> None:
        """Check the settings. Nothing is sent until the first request."""
        if not self._access.has_credentials and (advice := self._key_advice()):
            raise ModelUnavailable(advice)
        if self._connections is None:
            self._connections = Connections(self._url, self._access.headers)
            self._access.redact.add(self._connections.secrets)
            self._rates = {}  # those of another trio loop would be of no use

    async def ready(self, request: Request) -> None:
        await self._rates_of(request).take(request)

    async def aclose(self) -> None:
        connections, self._connections = self._connections, None
        if connections is not None:
            await connections.aclose()

    def http_request(self, request: Request, adjustments: Collection[str] = ()) -> HttpRequest:
        """Return what `complete` would send, without the credentials."""
        request = self._translated(request)
        made = {*adjustments, *self._learned, *self._foreseen(request)}
        post = self._post(adjusted(request, made), made)
        query = [pair for pair in post.url.params.multi_items() if pair[0] == "api-version"]
        return HttpRequest(
            post.api,
            self._access.redact.keys_only(str(post.url.copy_with(params=query or None))),
            {name: value for name, value in post.body.items() if not self._is_secret(name)},
            {"content-type": "application/json", **post.headers},
            self.service.key_variables[0],
            self.key_header,
        )

    @abc.abstractmethod
    def _post(self, request: Request, made: Set[str]) -> Post:
        """Write the request in the server's form, with the adjustments in `made`."""

    @abc.abstractmethod
    def _read(self, body: object, made: Set[str]) -> Reply | None:
        """Return the reply in a body, or None if it holds none."""

    def _root(self, base_url: str | None) -> httpx.URL:
        """Return the URL that `path` is added to."""
        return trimmed(self.service.url(base_url), self.path)

    def _headers(self, api_key: str | None) -> dict[str, str]:
        """Return the headers of every request. Those that are empty are not sent."""
        return bearer(self.service.key(api_key))

    def _key_advice(self) -> str | None:
        """Return what to do about having no key, if one is needed."""
        if self.endpoint != self.service.default_url:
            return None
        return f"{self.name} at {self.endpoint} needs a key. Set {self.service.key_variables[0]}."

    def _is_secret(self, field: str) -> bool:
        return bool(secrets_in(field, self._extra_body.get(field)))

    def _error(self, request: Request, failure: Failure) -> ModelError:
        service = self.service
        return classify(
            failure,
            self._summary(f"HTTP {failure.status}", failure.message),
            key=f"set {service.key_variables[0]} or pass api_key",
            url=f"{service.url_variables[0]}, which looks like {service.example}",
            headers=service.headers_variable,
            extra=request.extra or (),
        )

    async def _exchange(self, request: Request, made: Set[str]) -> Reply | Failure:
        post = self._post(request, made)
        try:
            # Escaping to ASCII lets lone surrogates through, which UTF-8 cannot hold.
            content = json.dumps(post.body, allow_nan=False).encode("ascii")
        except (TypeError, ValueError) as error:
            raise RequestRefused(f"the request cannot be written as JSON: {error}") from None
        response = await self._post_and_learn(request, post.url, content, post.headers)
        body = decode(response)
        if not response.is_success:
            return Failure.parse(response.status_code, body, response.headers)
        if (inside := embedded_error(body)) is not None:
            return Failure.parse(200, inside, response.headers)
        if (reply := self._read(body, made)) is None:
            raise TransientError(self._summary("with no chat completion", response.text))
        return self._access.redact.in_reply(reply)

    def _model_of(self, request: Request) -> str:
        return self.name

    def _rates_of(self, request: Request) -> ReportedRates:
        """Return the rate limits that a request comes under. Providers limit each model apart."""
        if (model := self._model_of(request)) not in self._rates:
            self._rates[model] = reported_rates(f"{self.endpoint} {model}", self.account)
        return self._rates[model]

    async def _post_and_learn(
        self, request: Request, url: httpx.URL, content: bytes | None, headers: Mapping[str, str]
    ) -> httpx.Response:
        """Send a model's request, and note the rate limits that the response reports."""
        rates = self._rates_of(request)
        mark = rates.mark()
        response = await self._send(url, content, headers)
        rates.learn(reported_limits(response.headers), mark)
        return response

    async def _send(
        self, url: httpx.URL, content: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> httpx.Response:
        if self._connections is None:
            raise RuntimeError("call open() before complete()")
        try:
            return await self._connections.send(url, content, headers)
        except ModelError as error:
            why = self._access.redact.quote(str(error))
            failure = type(error)(f"{self.name} at {self.endpoint}: {why}")
        # Raised out here so that it has no link to the original, which may quote a secret.
        raise failure

    def _summary(self, answer: str, said: str) -> str:
        quote = self._access.redact.quote(said).rstrip(".") or "no message"
        return f"{self.name} at {self.endpoint} answered {answer}: {quote}."


def decode(response: httpx.Response) -> object:
    # A token limit can split a character; the rest of the reply is still good.
    text = response.content.decode("utf-8-sig", errors="replace")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text

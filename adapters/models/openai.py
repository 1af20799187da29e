"""The `openai/` provider: any server with OpenAI's chat completions API, vLLM included."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import attrs
import httpx

from flashevolve.adapters.models.connections import Connections
from flashevolve.adapters.models.openai_errors import Failure, classify
from flashevolve.adapters.models.openai_replies import embedded_error, read_reply
from flashevolve.adapters.models.redaction import Redactor
from flashevolve.backend import Reply, Request
from flashevolve.errors import (
    ConfigError,
    ModelError,
    ModelUnavailable,
    RequestRefused,
    TransientError,
)

_DEFAULT_URL = "https://api.openai.com/v1"
_CHAT_PATH = "/chat/completions"
# Their reasoning models reject `max_tokens`, which is the only name some other servers know.
_MAX_COMPLETION_TOKENS_HOSTS = ("api.openai.com", ".azure.com")
_LONGEST_QUOTE = 500


class OpenAIBackend:
    """The model `name` on an OpenAI-compatible server.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY. A server other than
    OpenAI's may need no key, and `api_key=""` sends none. A user and password in the URL are sent
    as basic authentication, in place of the key. `extra_body` is merged into every request and
    has the last word.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigError("the model needs a name, as in openai/gpt-4.1-mini")
        url = _checked_url(base_url or os.environ.get("OPENAI_BASE_URL") or _DEFAULT_URL)
        key = _checked_key(os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key)
        self.name = name
        self._extra_body = _checked_extra_body(extra_body)
        self._endpoint, self._chat_url = _endpoint_and_chat_url(url)
        self._authorization = _authorization(url, key)
        self._redact = Redactor([key, self._authorization.partition(" ")[2], *_url_secrets(url)])
        strict = url.host.endswith(_MAX_COMPLETION_TOKENS_HOSTS)
        self._limit_field = "max_completion_tokens" if strict else "max_tokens"
        self._connections: Connections | None = None

    def __repr__(self) -> str:
        return f"OpenAIBackend({self.name!r}, base_url={self.endpoint!r})"

    @property
    def endpoint(self) -> str:
        return self._endpoint

    async def open(self) -> None:
        """Check the settings. Nothing is sent until the first request."""
        if self.endpoint == _DEFAULT_URL and not self._authorization:
            raise ModelUnavailable(
                f"openai/{self.name} needs a key or a server. Set OPENAI_API_KEY for OpenAI, or "
                "OPENAI_BASE_URL for another server, such as http://localhost:8000/v1. "
                "A model named local/HUB_ID runs on this machine and needs no key."
            )
        if self._connections is None:
            self._connections = Connections(self._chat_url, self._headers())

    async def complete(self, request: Request) -> Reply:
        limit_field = self._limit_field
        response = await self._post(self._encode(request, limit_field))
        body = _decode(response)
        error = embedded_error(body) if response.is_success else body
        if response.is_success and error is None:
            return self._reply(body, response)
        failure = Failure.parse(200 if response.is_success else response.status_code, error)
        summary = self._summary(f"HTTP {response.status_code}", failure.message)
        if failure.wants_max_completion_tokens and self._can_rename(limit_field):
            # OpenAI behind a gateway. The gate's next attempt uses the other name.
            self._limit_field = "max_completion_tokens"
            raise TransientError(summary, retry_after=0.0)
        raise classify(failure, response.headers, summary)

    async def aclose(self) -> None:
        connections, self._connections = self._connections, None
        if connections is not None:
            await connections.aclose()

    def _headers(self) -> dict[str, str]:
        headers = {"content-type": "application/json", "user-agent": "flashevolve"}
        if self._authorization:
            headers["authorization"] = self._authorization
        return headers

    def _can_rename(self, limit_field: str) -> bool:
        return limit_field == "max_tokens" and limit_field not in self._extra_body

    def _encode(self, request: Request, limit_field: str) -> bytes:
        body: dict[str, Any] = {"model": self.name, "messages": list(map(dict, request.messages))}
        if request.max_tokens is not None:
            body[limit_field] = request.max_tokens
        if request.temperature is not None:
            body["temperature"] = request.temperature
        try:
            # Escaping to ASCII lets lone surrogates through, which UTF-8 cannot hold.
            return json.dumps(body | self._extra_body, allow_nan=False).encode("ascii")
        except (TypeError, ValueError) as error:
            raise RequestRefused(f"the request cannot be written as JSON: {error}") from None

    async def _post(self, content: bytes) -> httpx.Response:
        if self._connections is None:
            raise RuntimeError("call open() before complete()")
        try:
            return await self._connections.post(content)
        except ModelError as error:
            failure = type(error)(f"{self.name} at {self.endpoint}: {self._redact(str(error))}")
        # Raised out here so that it has no link to the original, which may quote a secret.
        raise failure

    def _reply(self, body: object, response: httpx.Response) -> Reply:
        reply = read_reply(body)
        if reply is None:
            raise TransientError(self._summary("with no chat completion", response.text))
        return attrs.evolve(reply, note=self._quote(reply.note)) if reply.note else reply

    def _summary(self, answer: str, said: str) -> str:
        quote = self._quote(said).rstrip(".") or "no message"
        return f"{self.name} at {self.endpoint} answered {answer}: {quote}."

    def _quote(self, said: str) -> str:
        """One short printable line. Redacted first, or the cut could leave half a key."""
        line = " ".join(self._redact(said).split())
        shown = "".join(c if c.isprintable() else "?" for c in line[:_LONGEST_QUOTE])
        return shown if len(line) <= _LONGEST_QUOTE else f"{shown} [cut]"


def _decode(response: httpx.Response) -> object:
    # A token limit can split a character; the rest of the reply is still good.
    text = response.content.decode("utf-8-sig", errors="replace")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text


def _checked_url(text: str) -> httpx.URL:
    url = _parsed_url(text)
    if url is None:
        # The value is left out: a malformed URL may hold a password anywhere.
        raise ConfigError(
            "base_url (or OPENAI_BASE_URL) must be an http:// or https:// URL with a host, such "
            "as http://localhost:8000/v1. Percent-encode any / ? # or space in a password."
        )
    return url


def _parsed_url(text: str) -> httpx.URL | None:
    try:
        url = httpx.URL(str(text).strip())
        has_host = re.fullmatch(r"[\w.:-]+", url.host)
    except (httpx.InvalidURL, ValueError):
        return None
    has_port = url.port is None or 0 < url.port < 65_536
    # An @ after the host is the end of a password that was not percent-encoded.
    split_password = b"@" in url.raw_path.replace(b"/@", b"/") or url.fragment
    usable = url.scheme in ("http", "https") and has_host and has_port and not split_password
    return url if usable else None


def _checked_key(key: str) -> str:
    if not isinstance(key, str) or not re.fullmatch("[!-~]*", key.strip()):
        raise ConfigError(
            "api_key (or OPENAI_API_KEY) must be ASCII text without spaces or line breaks; "
            "copy it again"
        )
    return key.strip()


def _checked_extra_body(extra_body: Mapping[str, Any] | None) -> dict[str, Any]:
    if extra_body is None:
        return {}
    try:
        copy: dict[str, Any] = json.loads(json.dumps({**extra_body}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"extra_body must be a mapping of JSON values: {error}") from None
    if reserved := [key for key in ("model", "messages", "stream") if copy.get(key)]:
        raise ConfigError(f"extra_body cannot set {' or '.join(reserved)}; remove it")
    return copy


def _endpoint_and_chat_url(url: httpx.URL) -> tuple[str, httpx.URL]:
    path, mark, query = url.raw_path.decode().partition("?")
    endpoint = f"{url.scheme}://{url.netloc.decode()}{path.rstrip('/').removesuffix(_CHAT_PATH)}"
    return endpoint, httpx.URL(f"{endpoint}{_CHAT_PATH}{mark}{query}")


def _authorization(url: httpx.URL, key: str) -> str:
    if url.userinfo:
        return "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return f"Bearer {key}" if key else ""


def _url_secrets(url: httpx.URL) -> list[str]:
    in_query = [value for name, value in url.params.multi_items() if name != "api-version"]
    return [url.username, url.password, *in_query]

"""Provides `openai/`, for any server with that API, and its variants `azure/` and `openrouter/`."""

from __future__ import annotations

import re
from collections.abc import Set
from typing import Any
from urllib.parse import quote

import httpx

from flashevolve.adapters.models.http import completions
from flashevolve.adapters.models.http.access import (
    Service,
    bearer,
    checked_key,
    from_environment,
    trimmed,
)
from flashevolve.adapters.models.http.bodies import CLAUDE_MARK
from flashevolve.adapters.models.http.chat import Post
from flashevolve.adapters.models.http.completions import CompletionsBackend
from flashevolve.backend import Reply, Request
from flashevolve.models.failures import Failure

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
        return Post("responses", self._responses_url(), completions.from_chat(chat.body))

    def _read(self, body: object, made: Set[str]) -> Reply | None:
        if self._uses_responses(made):
            return completions.read_response(body)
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

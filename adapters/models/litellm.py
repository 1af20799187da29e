"""Provides `litellm/` and the prefixes such as `gemini/`, and reads settings in LiteLLM's form.

LiteLLM's blocking calls cannot be cancelled, so a request that a run gave up would go on being
served and billed. Its asyncio calls are used instead, on a loop that no user's code can block.
"""

import contextlib
import copy
import importlib
import importlib.util
import json
import os
import re
import warnings
import zlib
from collections.abc import Mapping, Set
from typing import Any

import attrs
import trio

from flashevolve.adapters.models.http.access import Redactor, secrets_in_url
from flashevolve.adapters.models.http.adjustments import BROKE_THE_SCHEMA, AdjustingBackend
from flashevolve.adapters.models.http.bodies import (
    CLAUDE_MARK,
    CacheMarks,
    embedded_error,
    if_set,
    image_url,
    parts_of,
)
from flashevolve.adapters.models.http.openai import chat_body, effort, milder, read_completion
from flashevolve.backend import Reply, Request
from flashevolve.errors import (
    ConfigError,
    ModelError,
    ModelUnavailable,
    RequestRefused,
    TransientError,
)
from flashevolve.models.failures import Failure, classify
from flashevolve.models.model import Model, account_of, body_fields, merged, secrets_in
from flashevolve.models.usage import field
from flashevolve.usercode import from_future, on_loop

# LiteLLM would otherwise download these tables from GitHub.
_USE_BUNDLED = ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS")


def import_litellm() -> Any:
    """Return the library. It blocks for seconds the first time."""
    for name in _USE_BUNDLED:
        os.environ.setdefault(name, "True")
    litellm: Any = importlib.import_module("litellm")
    litellm.suppress_debug_info = True  # it prints advice on stdout with every error
    return litellm


_INSTALL = 'pip install "flashevolve[litellm]"'
_PREFIXES = (
    "ai21 amazon_nova azure_ai baseten bedrock bedrock_converse bedrock_mantle cerebras cloudflare "
    "codestral cohere cohere_chat dashscope databricks deepinfra deepseek featherless_ai "
    "fireworks_ai friendliai gemini github github_copilot groq huggingface hyperbolic lambda_ai "
    "litellm_proxy llamafile lm_studio meta_llama minimax mistral moonshot nebius novita nscale "
    "nvidia_nim oci ovhcloud perplexity replicate sagemaker sagemaker_chat sambanova scaleway "
    "snowflake together_ai vercel_ai_gateway vertex_ai volcengine wandb watsonx xai zai"
)
# LiteLLM reduces these providers' messages to text.
_TEXT_UNLESS_LISTED = ("deepseek/", "docker_model_runner/", "heroku/", "sambanova/")
# The gate owns retries and deadlines, and LiteLLM's cache would give every sample the same reply.
_ONE_ATTEMPT = {
    "num_retries": 0,
    "max_retries": 0,
    "timeout": 86_400,
    "cache": {"no-cache": True, "no-store": True},
}
_ACCOUNTS = ("aws_profile_name", "aws_role_name", "aws_region_name", "vertex_project")
_NOISE = re.compile(r"(?s)^((litellm\.)?\w+Error: )+|\s*Traceback \(most recent call last\).*")


class LiteLLMBackend(AdjustingBackend):
    """Reaches the model that LiteLLM calls `name`, such as `gemini/gemini-3.5-flash`.

    Keys are read from LiteLLM's own variables. Extra fields and any other options, such as
    `aws_region_name`, are arguments of its `acompletion`.
    """

    bare_names = f"({_PREFIXES.replace(' ', '|')})/."

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        ad_token: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if importlib.util.find_spec("litellm") is None:
            raise ConfigError(f"{name} is reached through LiteLLM. Install it with: {_INSTALL}")
        super().__init__(name, body_fields(extra_body, "extra_body"))
        self._options = options | if_set(
            api_base=base_url, extra_headers=headers, azure_ad_token=ad_token
        )
        url = str(self._options.get("api_base") or "")
        secrets = [*secrets_in("", {**self._extra_body, **self._options}), *secrets_in_url(url)]
        self._redact = Redactor(secrets)
        self.account = account_of([*secrets, *(str(options.get(name)) for name in _ACCOUNTS)])
        # Providers limit each model apart. The address may hold a secret, so it is not shown.
        self.endpoint = f"{name} through LiteLLM"
        if url:
            self.endpoint += f", {zlib.crc32(url.encode()):08x}"
        self._cache_marks = CacheMarks()
        self._litellm: Any = None

    def __repr__(self) -> str:
        return f"LiteLLMBackend({self.name!r})"

    async def open(self) -> None:
        try:
            self._litellm = await trio.to_thread.run_sync(import_litellm, abandon_on_cancel=True)
        except ImportError as error:
            raise ModelUnavailable(f"cannot import LiteLLM ({error}). Run: {_INSTALL}") from None

    async def aclose(self) -> None:
        pass

    async def _exchange(self, request: Request, made: Set[str]) -> Reply | Failure:
        if self._litellm is None:
            raise RuntimeError("call open() before complete()")
        self._refuse_lost_images(request)
        # LiteLLM edits the messages that it is given, and the log holds these.
        arguments = copy.deepcopy(self._arguments(request, made)) | self._options | _ONE_ATTEMPT
        # LiteLLM turns a stop reason that it does not know into "stop". Its logger gets the truth.
        seen: dict[str, Any] = {}
        arguments.setdefault("logger_fn", seen.update)
        try:
            call = on_loop(self._litellm.acompletion(**arguments), "litellm")
            body = (await from_future(call)).model_dump()
        except Exception as error:
            return Failure.of(error)
        if (inside := embedded_error(body)) is not None:
            return Failure.parse(200, inside, {})
        if (reply := read_completion(body)) is None:
            raise TransientError(f"{self.name} answered with no chat completion.")
        if _stop_reason(seen.get("original_response")) == "schema_enforcement_failed":
            return attrs.evolve(reply, text="", note=BROKE_THE_SCHEMA)
        return self._redact.in_reply(reply)

    def _refuse_lost_images(self, request: Request) -> None:
        """Refuse images that LiteLLM would leave out without a word."""
        sees = self._litellm.model_cost.get(self.name, {}).get("supports_vision")
        parts = (part for message in request.messages for part in parts_of(message))
        if self.name.startswith(_TEXT_UNLESS_LISTED) and not sees and any(map(image_url, parts)):
            raise RequestRefused(
                f"{self.name} takes no images through LiteLLM; choose a model that does.",
                cause="unsupported",
            )

    def _arguments(self, request: Request, made: Set[str]) -> dict[str, Any]:
        body = chat_body(self.name, request, made)
        if "claude" in self.name and "cache_marks" not in made:
            marked = self._cache_marks.added_to(request.messages, CLAUDE_MARK)
            body["messages"] = list(map(dict, marked))
        if request.thinking is not None:
            body["reasoning_effort"] = effort(request.thinking, made)
        return merged(body, request.extra or {})

    def _adjustment(self, request: Request, made: Set[str], failure: Failure) -> str | None:
        return milder(super()._adjustment(request, made, failure), request, made, failure)

    def _error(self, request: Request, failure: Failure) -> ModelError:
        said = self._redact.quote(_NOISE.sub("", failure.message)).rstrip(".")
        if "llm provider not provided" in said.lower():
            return ModelUnavailable(
                f"LiteLLM knows no provider for {self.name}. Name it litellm/PROVIDER/NAME."
            )
        variable = self.name.partition("/")[0].upper()
        key = f"set the variable that LiteLLM reads, often {variable}_API_KEY, or pass api_key"
        return classify(failure, f"{self.name} failed: {said}.", key=key, extra=request.extra or ())


def _stop_reason(raw: object) -> object:
    """Return the stop reason in the raw body of a reply from Claude."""
    with contextlib.suppress(ValueError):
        return field(json.loads(raw) if isinstance(raw, str) else raw, "stop_reason")
    return None


# A `Model` from the settings of a LiteLLM call, as gepa and DSPy users write them


_OPTIONS = {
    "api_key": "api_key",
    "api_base": "base_url",
    "base_url": "base_url",
    "api_version": "api_version",
    "azure_ad_token": "ad_token",
    "organization": "organization",
    "headers": "headers",
    "extra_headers": "headers",
}
_RETRIES, _CACHE = "the gate retries every call", "a resume repeats no finished call"
_NOT_USED = {
    "num_retries": _RETRIES,
    "max_retries": _RETRIES,
    "retry_strategy": _RETRIES,
    "cache": _CACHE,
    "caching": _CACHE,
    "stream": "replies are read whole",
    "metadata": "it is for LiteLLM's callbacks",
    "drop_params": "only a temperature, schema or thinking switch is dropped when it is rejected",
    "allowed_openai_params": "every field is sent",
}
_ONLY_LITELLM = ("client", "fallbacks", "mock_response", "model_list", "azure_ad_token_provider")


def model_from(name: str, settings: Mapping[str, Any] | None = None) -> Model:
    """Return the model. Settings that are None are left out, and unknown ones go in the body."""
    given = {key: value for key, value in (settings or {}).items() if value is not None}
    _remove_unusable(given)
    if provider := given.pop("custom_llm_provider", None):
        name = f"{provider}/{name.removeprefix(f'{provider}/')}"
    options = merged(*({_OPTIONS[key]: given.pop(key)} for key in list(given) if key in _OPTIONS))
    limits = [given.pop(key) for key in ("max_completion_tokens", "max_tokens") if key in given]
    named = {"max_tokens": next(iter(limits), None), "temperature": given.pop("temperature", None)}
    for key in {"timeout", "request_timeout"} & given.keys():
        seconds = given.pop(key)  # for one attempt, which gets half of ours
        named["timeout"] = 2 * seconds if isinstance(seconds, int | float) else seconds
    body = given.pop("extra_body", {})
    if not isinstance(body, Mapping):
        raise ConfigError(f"extra_body must be a dict, got a {type(body).__name__}")
    fields = merged(given, body)
    if secret := {key: fields.pop(key) for key in list(fields) if secrets_in(key, fields[key])}:
        options["extra_body"] = secret
    return Model(name, extra=fields, options=options, **named)


def _remove_unusable(given: dict[str, Any]) -> None:
    for key in list(given):
        if key in _ONLY_LITELLM:
            raise ConfigError(
                f"{key} needs LiteLLM itself. Remove it, or give the model as a function that "
                "calls LiteLLM."
            )
        if key in _NOT_USED and given.pop(key):
            warnings.warn(f"{key} is not used: {_NOT_USED[key]}", stacklevel=3)

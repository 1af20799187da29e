"""Makes a `Model` from the settings of a LiteLLM call, as gepa and DSPy users write them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from flashevolve.errors import ConfigError
from flashevolve.models.model import Model, merged, secrets_in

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

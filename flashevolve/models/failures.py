"""Decides what a failed chat request means: try again, skip this request, or stop."""

from __future__ import annotations

import contextlib
import email.message
import email.utils
import math
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from flashevolve._util.diagnostics import describe_error
from flashevolve.errors import (
    ModelError,
    ModelUnavailable,
    RefusalCause,
    RequestRefused,
    TransientError,
)
from flashevolve.values import text_or_json

# Servers agree on neither statuses nor codes, so these match codes and messages alike.
_NO_CREDIT = re.compile(
    "insufficient_quota|credit.balance|billing_(hard_limit|not_active|error)|insufficient.balance"
    "|spend_limit_(reached|exceeded)|usage_limit_exceeded"
    "|reached your specified .{0,20}usage limits"
)
_REFUSALS: dict[RefusalCause, re.Pattern[str]] = {
    "too_long": re.compile(
        "context_length_exceeded|exceed_context_size|string_above_max_length|contextwindowexceeded"
        "|(prompt|input) is too long|maximum (context|model|prompt) length|request.too.large"
        "|exceeds? (the )?(available )?context|longer than the context|input token count.*exceeds"
    ),
    "filtered": re.compile(
        "content_filter|content_?policy|invalid_prompt|input was flagged|content filtering policy"
        "|(bio|cyber|misalignment)_policy|content exists risk"
    ),
    "unsupported": re.compile(
        r"not a multimodal|at most 0 image|unknown variant .image_url|support image input"
        r"|not support (images|vision|multimodal|image_url|the image content)"
        r"|image(_url|s| inputs?)? (is|are) (not|only) supported"
    ),
}
_BAD_KEY = re.compile(
    "invalid.api.key|incorrect api key|api key not valid|valid api key|authenticationerror"
    "|missing .{0,30}(api.key|credentials)|api.key is not set|unable to locate credentials"
    "|nocredentialserror|defaultcredentialserror"
)
_BAD_MODEL = re.compile(
    "model_not_found|(invalid|unknown|not a valid) model|not a chat model|chat template"
    "|model .{0,200}(does not exist|not found)|system role not supported|does not support chat"
    "|deploymentnotfound|model identifier is invalid|model_decommissioned"
)
_BAD_PARAMETER = re.compile(
    "(unsupported|unknown).?(param|value)|unrecognized request argument|extra_forbidden"
    "|unexpected fields|extra inputs are not permitted|priority scheduling"
    r"|(temperature|top_p|max_tokens|max_completion_tokens)\W.{0,20}(must|cannot|is too large|>)"
    r"|` (is deprecated|and `top_p` cannot)|output_config\.effort|effort parameter"
)
_HEADER = r"[`'\"]?([a-z]+(?:-[a-z\d]+)+)[`'\"]?"
_BAD_HEADER = re.compile(
    rf"(?=\W?(?:anthropic|openai)-){_HEADER} is required|{_HEADER}:? header is (?:required|missing)"
    rf"|missing (?:required )?header:? {_HEADER}"
)
_PROMPT_PARAMETERS = ("messages", "input", "prompt")

_FIX_KEY = "Check the key{key}."
_FIX_CREDIT = "The account is out of credit or over its spending limit; add credit."
_FIX_MODEL = "Check the model's name, and that the server offers it for chat."
_FIX_PARAMETER = "The server rejects a setting; change max_tokens, temperature or the extra_body."
_FIX_URL = "Check the base URL{url}."
_FIX_IMAGES = "This model takes no images; choose one that does."
_FIX_BY_STATUS = {
    401: _FIX_KEY,
    402: _FIX_CREDIT,
    403: "Check that the key may use this model from here{key}.",
    404: "Check the model's name and the base URL{url}.",
    407: "Check the proxy's user name and password.",
}


@attrs.frozen
class Failure:
    """Holds what a server said about a failed request. `status` is 0 if there is none."""

    status: int
    message: str
    codes: str = ""
    parameter: str = ""
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)

    @classmethod
    def parse(cls, status: int, body: object, headers: Mapping[str, str]) -> Failure:
        """Read an error that is nested, flat, in a list or plain text."""
        error = body[0] if isinstance(body, list) and body else body
        if isinstance(error, dict):
            error = error.get("error") or error
        if not isinstance(error, dict):
            return cls(502 if status == 200 else status, _as_text(error), headers=headers)
        message = _as_text(error.get("message") or error.get("detail") or error)
        if isinstance(routed := error.get("metadata"), dict) and routed.get("raw"):
            message += f": {_as_text(routed['raw'])}"  # what a router was told
        return cls(
            _inner_status(error) if status == 200 else status,
            message,
            " ".join(_as_text(error.get(key)) for key in ("type", "code", "details")),
            _as_text(error.get("param")),
            headers=headers,
        )

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Read an exception from an official SDK, LiteLLM, httpx, requests or urllib."""
        response = getattr(error, "response", None)
        codes = [getattr(error, name, None) for name in ("type", "code", "body", "provider_code")]
        with contextlib.suppress(Exception):  # httpx raises if a streamed body was never read
            codes.append(getattr(response, "text", None))
        holders = (
            getattr(error, "litellm_response_headers", None),
            *(getattr(each, "headers", None) for each in (error, response)),
        )
        known = (each for each in holders if isinstance(each, Mapping | email.message.Message))
        headers: Any = next(filter(None, known), {})
        parameter = getattr(error, "param", None)
        return cls(
            http_status(error) or 0,
            describe_error(error),
            " ".join(str(code)[:2000] for code in codes if isinstance(code, str | dict)),
            parameter if isinstance(parameter, str) else "",
            headers={str(name).lower(): str(value) for name, value in headers.items()},
        )

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        return pattern.search(f"{self.codes} {self.message[:2000]}".lower()) is not None

    def names(self, setting: str) -> bool:
        """Return whether it blames this field. A short name must be written as code is."""
        name = re.escape(setting.lower())
        as_code = rf"[`'\"]{name}[`'\".]|\b{name}(:|\.\w)"
        pattern = rf"\b{name}\b" if "_" in setting or setting == "thinking" else as_code
        said = self.message[:2000].lower()
        return self.parameter.partition(".")[0] == setting or bool(re.search(pattern, said))

    @property
    def refusal_cause(self) -> RefusalCause | None:
        """Return what is wrong with this prompt, if the server says that the fault is there."""
        causes = (cause for cause, pattern in _REFUSALS.items() if self.mentions(pattern))
        return next(causes, "too_long" if self.status == 413 else None)

    @property
    def missing_header(self) -> str | None:
        """Return the header that the server wants on every request, if it names one."""
        found = _BAD_HEADER.search(self.message[:2000].lower()) if self.status == 400 else None
        return found and next(filter(None, found.groups()))

    @property
    def is_about_the_caller(self) -> bool:
        """Return whether the credit, key, headers, model or address are at fault for all."""
        return (
            bool(self.missing_header)
            or self.mentions(_NO_CREDIT)
            or (
                not self.refusal_cause
                and (self.status in _FIX_BY_STATUS or _fix(self) in (_FIX_KEY, _FIX_MODEL))
            )
        )


def http_status(error: BaseException) -> int | None:
    """Return the status that the SDKs, httpx, requests and urllib put on their errors."""
    holders = (error, getattr(error, "response", None))
    statuses = [getattr(x, name, None) for x in holders for name in ("status_code", "status")]
    statuses.append(getattr(error, "code", None))  # Google's SDKs
    return next((each for each in statuses if isinstance(each, int) and 100 <= each < 600), None)


def classify(
    failure: Failure,
    summary: str,
    *,
    key: str = "",
    url: str = "",
    headers: str = "",
    extra: Collection[str] = (),
) -> ModelError:
    """Return the error to raise, whose message is `summary` and then the fix, if there is one.

    `key`, `url` and `headers` say where the user sets those, and `extra` names the request's extra
    fields.
    """
    wait, should_retry = retry_after(failure.headers), failure.headers.get("x-should-retry")
    if failure.mentions(_NO_CREDIT):
        return ModelUnavailable(f"{summary} {_FIX_CREDIT}")
    if cause := failure.refusal_cause:
        said = f"{summary} {_FIX_IMAGES}" if cause == "unsupported" else summary
        return RequestRefused(said, cause=cause)
    if header := failure.missing_header:
        where = f"{headers}='{header}: VALUE', or the" if headers else "the"
        return ModelUnavailable(f"{summary} Send the header {header}: set {where} option headers.")
    if failure.status == 429 and should_retry == "false":
        return ModelUnavailable(f"{summary} It says that trying again will not help.")
    # OpenRouter's 402 with a wait means that requests in flight hold all the credit.
    overloaded = failure.status in (429, 503, 529) or (failure.status == 402 and wait is not None)
    passing = failure.status in (408, 409, 425, 499) or not 300 <= failure.status < 500
    if overloaded or should_retry == "true" or (passing and not failure.mentions(_BAD_KEY)):
        return TransientError(summary, retry_after=wait, overloaded=overloaded)
    fix = _fix(failure)
    if fix in (None, _FIX_PARAMETER) and (named := list(filter(failure.names, extra))):
        return ModelUnavailable(
            f"{summary} The server rejects the setting {named[0]}; change it or remove it from "
            "the model's extra fields (--extra-body or extra_body)."
        )
    if fix is None:
        return RequestRefused(summary)
    where = fix.format(key=key and f": {key}", url=url and f" ({url})")
    return ModelUnavailable(f"{summary} {where}")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the wait in seconds that the headers ask for, if they ask for one."""
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _number(value)) is not None:
        return seconds
    if (until := _date(value)) is None:
        return None
    # The server's own clock, where given, since ours may differ from it.
    now = _date(headers.get("date", "")) or datetime.now(UTC)
    return max(0.0, (until - now).total_seconds())


def _fix(failure: Failure) -> str | None:
    """Return what the user must change, or None if the fault may be this prompt's alone."""
    if failure.status not in _FIX_BY_STATUS and failure.mentions(_BAD_KEY):
        return _FIX_KEY
    if failure.status not in (400, 422):
        return _FIX_BY_STATUS.get(failure.status, _FIX_URL)
    if failure.parameter == "model" or failure.mentions(_BAD_MODEL):
        return _FIX_MODEL
    names_a_setting = failure.parameter and not failure.parameter.startswith(_PROMPT_PARAMETERS)
    return _FIX_PARAMETER if names_a_setting or failure.mentions(_BAD_PARAMETER) else None


def _inner_status(error: Mapping[str, Any]) -> int:
    """Return the status that an error inside an HTTP 200 stands for."""
    code = str(error.get("code"))
    if re.fullmatch("[45][0-9][0-9]", code):
        return int(code)
    names = f"{code} {error.get('type')}"
    if re.search("rate_limit|overloaded|slow_down", names):
        return 429
    return 400 if re.search("invalid_|model_not_found|image", names) else 502


def _as_text(value: object) -> str:
    return "" if value is None else text_or_json(value)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return max(0.0, number) if math.isfinite(number) else None


def _date(text: str) -> datetime | None:
    try:
        moment = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


# Three more are not worth a word: `bulk` and `max_tokens` leave out vLLM's priority and a limit
# that the context cannot hold, and `renamed_limit` sends the limit under its other name.
_DESCRIPTIONS = {
    "responses": "has no chat completions; using the Responses API",
    "temperature": "rejects a temperature; going on without it",
    "top_p": "rejects top_p; going on without it",
    "top_k": "rejects top_k; going on without it",
    "schema": "rejects a schema, or cannot keep to it; putting it in the prompt instead",
    "loose_schema": "cannot enforce a schema; sending it with strict off",
    "cache_marks": "rejects marks for the prompt cache; going on without them",
    "short_limit": "rejects the default limit on a reply; using 8,192 tokens",
    "thinking_budget": "has no adaptive thinking; giving it half of the reply's limit to think in",
    "no_room_to_think": "cannot think within 1,024 tokens; such requests go without thinking",
    "between_tools": "turns thinking off with between_tools; using that",
    "low_effort": "cannot turn thinking off; using the effort low",
    "thinking": "rejects the thinking switch; going on without it",
}
_THINKING_IN_ORDER = (
    "thinking_budget",
    "no_room_to_think",
    "between_tools",
    "low_effort",
    "thinking",
)

UNUSED_SETTINGS = frozenset(
    {"temperature", "top_p", "top_k", "low_effort", "no_room_to_think", "thinking"}
)
"""The adjustments after which a setting of the user's does not do what it says."""


def descriptions(adjustments: Collection[str]) -> dict[str, str]:
    """Return the words that follow a model's name, for each adjustment that took effect."""
    superseded = [name for name in _THINKING_IN_ORDER if name in adjustments][:-1]
    return {k: v for k, v in _DESCRIPTIONS.items() if k in adjustments and k not in superseded}

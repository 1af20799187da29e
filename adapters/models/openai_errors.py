"""Decides what a failed chat request means: try again, skip this request, or stop."""

from __future__ import annotations

import email.utils
import json
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from flashevolve.errors import ModelError, ModelUnavailable, RequestRefused, TransientError

# Servers agree on neither statuses nor codes, so these match codes and messages alike.
_NO_CREDIT = re.compile(
    "insufficient_quota|credit.balance|billing_hard_limit|billing_not_active|spend_limit_reached"
)
_TOO_LONG = re.compile(
    "context_length_exceeded|exceed_context_size|string_above_max_length|prompt is too long"
    "|maximum (context|model) length|exceeds the (available )?context|request too large"
)
_FILTERED = re.compile("content_filter|content_policy|invalid_prompt|input was flagged")
_BAD_KEY = re.compile("invalid.api.key|incorrect api key|api key not valid|valid api key")
_BAD_MODEL = re.compile(
    "model_not_found|(invalid|unknown|not a valid) model|not a chat model|chat template"
    "|model .{0,200}(does not exist|not found)|system role not supported"
)
_BAD_PARAMETER = re.compile(
    "(unsupported|unknown).(parameter|value)|unrecognized request argument|extra_forbidden"
    "|unexpected fields|extra inputs are not permitted|priority scheduling"
    r"|(temperature|top_p|max_tokens|max_completion_tokens)\W.{0,20}(must|cannot|is too large)"
)
_PROMPT_PARAMETERS = ("messages", "input", "prompt")

_FIX_KEY = "Check the key: set OPENAI_API_KEY or pass api_key."
_FIX_CREDIT = "The account is out of credit or over its spending limit; add credit."
_FIX_MODEL = "Check the model's name, and that the server offers it for chat."
_FIX_PARAMETER = "The server rejects a setting; change max_tokens, temperature or extra_body."
_FIX_URL = "Check the base URL, which usually ends in /v1."
_FIX_BY_STATUS = {
    401: _FIX_KEY,
    402: _FIX_CREDIT,
    403: "Check that the key (OPENAI_API_KEY or api_key) may use this model from here.",
    404: "Check the model's name and the base URL, which usually ends in /v1.",
    407: "Check the proxy's user name and password.",
}


@attrs.frozen
class Failure:
    """What a server said about a failed request."""

    status: int
    message: str
    codes: str = ""
    parameter: str = ""

    @classmethod
    def parse(cls, status: int, body: object) -> Failure:
        """Read an error that is nested, flat, in a list or plain text."""
        error = body[0] if isinstance(body, list) and body else body
        if isinstance(error, dict):
            error = error.get("error") or error
        if not isinstance(error, dict):
            return cls(502 if status == 200 else status, _as_text(error))
        return cls(
            _inner_status(error) if status == 200 else status,
            _as_text(error.get("message") or error.get("detail") or error),
            " ".join(_as_text(error.get(key)) for key in ("type", "code", "details")),
            _as_text(error.get("param")),
        )

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        return pattern.search(f"{self.codes} {self.message[:2000]}".lower()) is not None

    @property
    def wants_max_completion_tokens(self) -> bool:
        return self.status == 400 and "use 'max_completion_tokens'" in self.message.lower()


def classify(failure: Failure, headers: Mapping[str, str], summary: str) -> ModelError:
    """The error to raise. Its message is `summary`, followed by the fix if there is one."""
    wait = retry_after(headers)
    if failure.mentions(_NO_CREDIT):
        return ModelUnavailable(f"{summary} {_FIX_CREDIT}")
    if failure.status == 413 or failure.mentions(_TOO_LONG) or failure.mentions(_FILTERED):
        return RequestRefused(summary)
    # OpenRouter's 402 with a wait means that requests in flight hold all the credit.
    overloaded = failure.status in (429, 503, 529) or (failure.status == 402 and wait is not None)
    passing = failure.status in (408, 409, 425, 499) or failure.status >= 500
    if overloaded or passing or headers.get("x-should-retry") == "true":
        return TransientError(summary, retry_after=wait, overloaded=overloaded)
    fix = _fix(failure)
    return ModelUnavailable(f"{summary} {fix}") if fix else RequestRefused(summary)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The wait in seconds that the headers ask for, if they ask for one."""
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
    """What the user must change, or None if the fault may be this prompt's alone."""
    if failure.status not in (400, 422):
        return _FIX_BY_STATUS.get(failure.status, _FIX_URL)
    if failure.mentions(_BAD_KEY):
        return _FIX_KEY
    if failure.parameter == "model" or failure.mentions(_BAD_MODEL):
        return _FIX_MODEL
    names_a_setting = failure.parameter and not failure.parameter.startswith(_PROMPT_PARAMETERS)
    return _FIX_PARAMETER if names_a_setting or failure.mentions(_BAD_PARAMETER) else None


def _inner_status(error: Mapping[str, Any]) -> int:
    """The status that an error inside an HTTP 200 stands for."""
    code = str(error.get("code"))
    if re.fullmatch("[45][0-9][0-9]", code):
        return int(code)
    names = f"{code} {error.get('type')}"
    if re.search("rate_limit|overloaded|slow_down", names):
        return 429
    return 400 if re.search("invalid_|model_not_found", names) else 502


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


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

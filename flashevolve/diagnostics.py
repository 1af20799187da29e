"""Diagnostics for people. The record of a run is its events, not these."""

from __future__ import annotations

import logging
import os
import re
from typing import Any

import structlog

from flashevolve.errors import FlashEvolveError

_standard = logging.getLogger("flashevolve")
_standard.addHandler(logging.NullHandler())
_unconfigured = structlog.wrap_logger(
    _standard,
    processors=[structlog.stdlib.filter_by_level, structlog.dev.ConsoleRenderer(colors=False)],
    wrapper_class=structlog.stdlib.BoundLogger,
)

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_SHAPE = re.compile(r"\bsk-[\w-]{12,}|(?<=Bearer )[\w.~+/=-]{12,}")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # would differ on replay
_MAX_MESSAGE = 2000


def logger() -> Any:
    """The application's structlog if it has set that up, which otherwise prints to stdout."""
    return structlog.get_logger("flashevolve") if structlog.is_configured() else _unconfigured


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe_error(error: BaseException) -> str:
    """One message for an error, fit for the log: user code's exceptions may quote a key."""
    error = first_error(error)
    text = str(error)
    if not isinstance(error, FlashEvolveError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    for name, value in os.environ.items():
        if len(value) >= 12 and _SECRET_NAME.search(name):
            text = text.replace(value, "[redacted]")
    return _ADDRESS.sub("", _SECRET_SHAPE.sub("[redacted]", text))[:_MAX_MESSAGE]

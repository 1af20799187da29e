"""Logs warnings for people, and keeps secrets out of them and out of error messages."""

import contextvars
import logging
import os
import re
import traceback
import warnings
from collections.abc import Iterable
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

SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_SHAPE = re.compile(r"\bsk-[\w-]{12,}|(?<=Bearer )[\w.~+/=-]{12,}")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # would differ on replay
_MAX_MESSAGE = 2000
_SHORTEST_SECRET = 12

_secrets: set[str] = set()

current_run = contextvars.ContextVar[str | None]("flashevolve run", default=None)
"""The id of the run that this task or thread works for, which each of its log lines carries."""


def logger() -> Any:
    """Return the application's structlog if it is set up, or else one that uses `logging`."""
    found = structlog.get_logger("flashevolve") if structlog.is_configured() else _unconfigured
    return found if (run := current_run.get()) is None else found.bind(run=run)


def announce(message: str) -> None:
    """Tell whoever waits on a run something about its models."""
    if structlog.is_configured():
        logger().warning(redacted(message))
    else:
        _standard.getChild("models").warning("%s", redacted(message))


def announce_unused(message: str) -> None:
    """Say that a setting of the user's has no effect, even where no logging is set up."""
    announce(message)
    if not structlog.is_configured():
        warnings.warn(redacted(message), stacklevel=2)


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def is_thread_refusal(error: BaseException) -> bool:
    """Say whether the system refused a thread. Python has no class for that error."""
    return type(error) is RuntimeError and str(error) == "can't start new thread"


def describe_error(error: BaseException) -> str:
    """Describe an error in one message, without any key that it quotes."""
    error = first_error(error)
    if is_thread_refusal(error):
        return (
            "the system refused to start a thread. Lower max_threads, or raise the limit on "
            "threads or memory (ulimit -u, ulimit -v), and resume"
        )
    text = str(error)
    if not isinstance(error, FlashEvolveError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return without_addresses(redacted(text))[:_MAX_MESSAGE]


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def keep_secret(values: Iterable[str]) -> None:
    """Have these removed from every message, whoever's error quotes them."""
    _secrets.update(value for value in values if len(value) >= _SHORTEST_SECRET)


def redacted(text: str) -> str:
    named = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    for secret in sorted([*_secrets, *named], key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return _SECRET_SHAPE.sub("[redacted]", text)


class Redacted(Exception):
    """Stands in for an error whose traceback quotes a secret. It holds the rest of the text."""


def without_secrets(error: BaseException | None) -> BaseException | None:
    """Return the error, or a redacted stand-in if its traceback quotes a secret."""
    shown = "".join(traceback.format_exception(error)) if error else ""
    return error if (safe := redacted(shown)) == shown else Redacted(f"\n{safe}")

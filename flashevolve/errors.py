"""Defines every error that FlashEvolve raises on purpose.

FlashEvolveError
├─ ConfigError            bad arguments, settings or data, or too small a budget
│  └─ ResumeMismatch      the run folder holds a different run
├─ LogError               the run's log cannot be read or written
│  ├─ LogDamaged
│  ├─ LogTooNew
│  ├─ LogLocked
│  └─ LogWriteFailed
├─ ModelError
│  ├─ TransientError      one attempt failed; the gate tries again
│  ├─ RequestRefused      this request will never be served; others may be
│  └─ ModelUnavailable    no request will be served; the run is suspended
├─ CallFailed             user code raised
├─ StageFailed            a stage gave up on its item, or on the run
├─ NotTaken               the run did not take a request, such as a pause
├─ RunFailed              the run stopped on an error; holds the result so far
└─ ReplayDiverged         the code and the log disagree
"""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

RefusalCause: TypeAlias = Literal[
    "filtered", "too_long", "unsupported", "over_budget", "invalid", "other"
]


class FlashEvolveError(Exception):
    """The base class of every FlashEvolve error."""


class ConfigError(FlashEvolveError, ValueError):
    """An argument, setting or data file is wrong. The message names the fix."""


class ResumeMismatch(ConfigError):
    """The run folder was started with other data or settings."""


class LogError(FlashEvolveError):
    """The log cannot be read or written. Nothing in it was changed."""


class LogDamaged(LogError):
    """A complete record fails its checksum or makes no sense."""


class LogTooNew(LogError):
    """A later release wrote this log."""


class LogLocked(LogError):
    """Another run is writing to this folder."""


class LogWriteFailed(LogError):
    """The disk refused a record. The earlier ones are intact, and the run can resume."""


class ModelError(FlashEvolveError):
    """A model gave no reply."""


class TransientError(ModelError):
    """A backend's attempt failed in a way that may pass.

    `retry_after` is the wait in seconds that the server asked for. `overloaded` says that
    sending less would help.
    """

    def __init__(
        self, message: str, *, retry_after: float | None = None, overloaded: bool = False
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.overloaded = overloaded


class RequestRefused(ModelError):
    """The server rejected this request, most often for its length. It is not sent again.

    A backend that forwards requests gives the server's HTTP `status` and `body`, to pass back.
    """

    def __init__(
        self, *args: object, cause: RefusalCause = "other", status: int = 0, body: str = ""
    ) -> None:
        super().__init__(*args)
        self.cause, self.status, self.body = cause, status, body


class ModelUnavailable(ModelError):
    """No request will be served: the key or name is wrong, credit is out, or the server is down."""


class CallFailed(FlashEvolveError):
    """A function given to `Context.call` raised. The message holds its type and text."""


class StageFailed(FlashEvolveError):
    """Raised by a stage to fail its item. With `fatal`, the run stops and keeps the item."""

    def __init__(self, message: str, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


class NotTaken(FlashEvolveError):
    """A run did not take a request, and nothing changed. `status` is that of its `RunStatus`."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


class RunFailed(FlashEvolveError):
    """The run stopped on an error. `result` is the `Result` so far; it can resume."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result


class ReplayDiverged(FlashEvolveError):
    """The code did something other than what record number `record` of the log says."""

    def __init__(self, record: int, where: str, recorded: object, replayed: object) -> None:
        super().__init__(
            f"record {record} differs, at {where}\n"
            f"  recorded: {recorded!r}\n"
            f"  replayed: {replayed!r}\n"
            "Either the stage or policy code has changed, or it reads a clock, a global or "
            "a source of randomness other than its context."
        )
        self.record = record
        self.where = where
        self.recorded = recorded
        self.replayed = replayed

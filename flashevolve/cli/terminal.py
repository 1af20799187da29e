"""Output in which users' and models' text stays text, and signals."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

# Control characters but tab and line feed, direction overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def say(text: str = "") -> None:
    """A result, on stdout."""
    print(printable(text, sys.stdout))


def note(text: str) -> None:
    """Progress or a warning, on stderr."""
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(erase + printable(text, sys.stderr), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value))


def printable(text: str, stream: TextIO) -> str:
    escaped = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def indented(text: str, by: str = "    ") -> str:
    return "\n".join(by + line for line in text.split("\n"))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}"


def score(value: float | None) -> str:
    return "none yet" if value is None else f"{value:.3f}"


def discard_output() -> None:
    """After a broken pipe, so that the flush at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """The first SIGINT or SIGTERM raises `Interrupted`. A second ends the process at once."""

    def interrupt(number: int, _: object) -> None:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        raise Interrupted(number)

    in_main = threading.current_thread() is threading.main_thread()
    before = {each: signal.signal(each, interrupt) for each in _SIGNALS if in_main}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)

"""Output in which users' and models' text stays text, and signals."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any, TextIO

from flashevolve._util.text import visible

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def reserve_stdout() -> TextIO:
    """Return a stream for the result alone, and send all other output to stderr."""
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding=sys.stdout.encoding)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = sys.stderr
    return out


def note(text: str) -> None:
    """Print progress or a warning on stderr, even if the terminal has gone."""
    try:
        print(f"{printable(text, sys.stderr)}\n", end="", file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print warnings that are meant for the user without Python's file and line."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, UserWarning):
            note(f"warning: {message}")
        else:
            usual(message, category, *rest, **named)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


def printable(text: str, stream: TextIO) -> str:
    escaped = visible(text)
    encoding = stream.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def indented(text: str, by: str = "    ") -> str:
    return "\n".join(by + line for line in text.split("\n"))


def content_text(content: object) -> str:
    """Return a message's content as text, with a short placeholder for each image."""
    match content:
        case list() | tuple():
            return "\n".join(map(content_text, content))
        case {"text": str(text)}:
            return text
        case {"image_url": {"url": str(url)}}:
            return f"[image: {url.partition(',')[0] if url.startswith('data:') else url}]"
    return str(content)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def score(value: float | None) -> str:
    return "none yet" if value is None else f"{value:.3f}"


def discard(stream: TextIO) -> None:
    """Point a failed stream at the null device, so that later writes do not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


@contextlib.contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """Raise `Interrupted` at the first SIGINT or SIGTERM, and end the process at the second.

    After a call of the function that this yields, the first lets the command finish its report.
    """
    finishing, usual_hook = threading.Event(), sys.unraisablehook

    def interrupt(number: int, frame: FrameType | None) -> None:
        if frame and any(each.f_code is unraisable.__code__ for each, _ in walk_stack(frame)):
            _send_soon(number)
            return
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        if not finishing.is_set():
            raise Interrupted(number)

    def unraisable(lost: sys.UnraisableHookArgs) -> None:
        # Python drops what is raised in a finalizer, in the collector's callback, and here.
        if isinstance(lost.exc_value, Interrupted):
            signal.signal(number := lost.exc_value.status - 128, interrupt)
            _send_soon(number)
        else:
            usual_hook(lost)

    in_main = threading.current_thread() is threading.main_thread()
    before = {each: signal.signal(each, interrupt) for each in _SIGNALS if in_main}
    sys.unraisablehook = unraisable
    try:
        yield finishing.set
    finally:
        sys.unraisablehook = usual_hook
        for each, handler in before.items():
            signal.signal(each, handler)


def _send_soon(number: int) -> None:
    """Send this thread a signal once it has moved on. A `Timer` would wait for its thread."""
    target = threading.get_ident()

    def send() -> None:
        time.sleep(0.01)
        signal.pthread_kill(target, number)

    _thread.start_new_thread(send, ())

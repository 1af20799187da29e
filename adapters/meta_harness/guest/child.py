"""Runs a harness, on requests that arrive as lines of JSON.

Each row has a thread, and only one runs at a time, until it needs the model. When all are waiting,
their prompts go out together. So rows overlap on the server, yet a harness needs no locks, and
the same replies always lead to the same requests.
"""

from __future__ import annotations

import _thread
import functools
import json
import os
import random
import sys

# Relative, since the sandbox has this folder and not the package.
from .interface import FILE_NAME, Harness, harness_class, prediction

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_STACK_BYTES = 2 << 20
_FRAMES_SHOWN = 6


def _held_lock() -> _thread.LockType:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock


class _RowThread:
    """A thread that runs only while `resume` waits for it."""

    def __init__(self) -> None:
        self.work: Callable[[], Any] = lambda: None
        self.outcome: dict[str, Any] | None = None
        self.prompts: list[str] = []
        self.replies: list[dict[str, str]] = []
        self._go, self._paused = _held_lock(), _held_lock()
        self.ident = _thread.start_new_thread(self._serve, ())

    def resume(self) -> None:
        self._go.release()
        self._paused.acquire()

    def ask(self, prompts: list[str]) -> list[dict[str, str]]:
        self.prompts = prompts
        self._paused.release()
        self._go.acquire()
        return self.replies

    def _serve(self) -> None:
        while self._go.acquire():
            try:
                self.outcome = {"value": self.work()}
            except BaseException as error:
                self.outcome = {"error": _explained(error)}
            self._paused.release()


def _explained(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "MemoryError"  # there may be no room for more
    import traceback

    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == FILE_NAME]
    lines = traceback.format_list(frames[-_FRAMES_SHOWN:]) + traceback.format_exception_only(error)
    return "".join(lines).rstrip()


class _Model:
    def __init__(self, threads: list[_RowThread]) -> None:
        self._threads = {thread.ident: thread for thread in threads}

    def __call__(self, prompt: str) -> str:
        return self.many([prompt])[0]

    def many(self, prompts: list[str]) -> list[str]:
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise TypeError("a prompt must be one string")
        if _thread.get_ident() not in self._threads:
            raise RuntimeError("threads cannot call the model; use self.call_llm_many(prompts)")
        replies = self._threads[_thread.get_ident()].ask(prompts) if prompts else []
        for reply in replies:
            if "refused" in reply:
                raise RuntimeError(f"the model refused the prompt: {reply['refused']}")
        return [reply["text"] for reply in replies]


class _Child:
    kind: type[Harness]
    harness: Harness

    def __init__(self, rows: int) -> None:
        line = os.dup(0)
        self._in, self._out = os.fdopen(line, "rb"), os.fdopen(line, "wb", closefd=False)
        os.close(0)  # so that input() fails, and takes no request
        _thread.stack_size(_STACK_BYTES)
        self._threads = [_RowThread() for _ in range(rows)]
        for thread in self._threads:  # a thread's start needs calls that are about to be denied
            thread.resume()

    def serve(self) -> None:
        self._send({"done": []})
        while True:
            request = self._receive()
            method = getattr(self, request["do"])
            outcomes = self._together([functools.partial(method, each) for each in request["each"]])
            sys.stdout.flush()
            self._send({"done": outcomes})

    def load(self, source: str) -> None:
        random.seed(0)
        self.kind = harness_class(source)

    def create(self, state: str | None) -> None:
        self.harness = self.kind(_Model(self._threads))
        if state is not None:
            self.harness.set_state(state)

    def learn(self, batch: list[dict[str, Any]]) -> None:
        self.harness.learn_from_batch(batch)

    def predict(self, text: str) -> list[Any]:
        answer, metadata = prediction(self.harness, text)
        return [answer, json.loads(json.dumps(metadata, default=str, skipkeys=True))]

    def state(self, _: None) -> str:
        state: object = self.harness.get_state()
        if not isinstance(state, str):
            raise TypeError(f"get_state must return a string, not a {type(state).__name__}")
        return state

    def _together(self, jobs: list[Callable[[], Any]]) -> list[Any]:
        threads = self._threads[: len(jobs)]
        for thread, job in zip(threads, jobs, strict=True):
            thread.work, thread.outcome = job, None
            thread.resume()
        while waiting := [(row, s) for row, s in enumerate(threads) if s.outcome is None]:
            for row, thread in waiting:
                for prompt in thread.prompts:
                    self._send({"ask": prompt, "row": row})
            self._send({"wait": True})
            replies = iter(self._receive())
            for _, thread in waiting:
                thread.replies = [next(replies) for _ in thread.prompts]
                thread.resume()
        return [thread.outcome for thread in threads]

    def _send(self, message: object) -> None:
        self._out.write(json.dumps(message).encode() + b"\n")
        self._out.flush()

    def _receive(self) -> Any:
        return json.loads(self._in.readline() or os._exit(0))


def main(confine: Callable[[int], None], rows: str) -> None:
    child = _Child(int(rows))
    confine(int(rows) * _STACK_BYTES)
    child.serve()

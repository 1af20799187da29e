"""Serves calls in a worker's process, one at a time on the main thread, while another listens."""

import contextlib
import contextvars
import itertools
import os
import pickle
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from flashevolve._util.diagnostics import describe_error
from flashevolve.adapters.executors import wire
from flashevolve.adapters.executors.payloads import PayloadCache
from flashevolve.backend import Reply
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.usercode import CallCancelled, awaited, current_channel, tamed
from flashevolve.values import Json, plain

_numbers = itertools.count()  # across calls, so that a late reply finds no taker


class _RemoteChannel:
    def __init__(self, send: Callable[..., None]) -> None:
        self.closed = threading.Event()
        self._send, self._lock = send, threading.Lock()
        self._asked: dict[int, Future[Reply]] = {}

    def ask(self, request: Json) -> Future[Reply]:
        future: Future[Reply] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:  # so that no request follows its call's outcome
            if self.closed.is_set():
                future.set_exception(CallCancelled())
            else:
                self._asked[number := next(_numbers)] = future
                self._send("ask", number, request)
        return future

    def settle(self, number: int, answer: Reply | Exception) -> None:
        with self._lock:
            future = self._asked.pop(number, None)
        if future and isinstance(answer, Reply):
            future.set_result(answer)
        elif future and isinstance(answer, Exception):
            future.set_exception(answer)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            asked, self._asked = self._asked, {}
        for future in asked.values():
            future.set_exception(CallCancelled())


class _Worker:
    def __init__(self, end: socket.socket) -> None:
        self._socket, self._sending = end, threading.Lock()
        self._calls: queue.SimpleQueue[tuple[_RemoteChannel, wire.Message] | None]
        self._calls = queue.SimpleQueue()
        self._cache = PayloadCache()

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="flashevolve listener", daemon=True).start()
        self._send("ready")
        while call := self._calls.get():
            channel, details = call
            outcome = contextvars.copy_context().run(self._outcome, channel, details)
            channel.close()
            self._send(*outcome)

    def _send(self, *message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(wire.to_run(*message))

    def _listen(self) -> None:
        channel = _RemoteChannel(self._send)
        with self._socket.makefile("rb") as file:
            while frame := wire.read_frame(file):
                match pickle.loads(frame[wire.HEADER_BYTES :]):
                    case ["call", *details]:
                        self._calls.put((channel := _RemoteChannel(self._send), details))
                    case ["reply", number, answer]:
                        channel.settle(number, answer)
                    case ["cancel"]:
                        channel.close()
        channel.close()
        self._calls.put(None)

    def _outcome(self, channel: _RemoteChannel, details: wire.Message) -> wire.Message:
        try:
            function, args = self._unpacked(*details)
            if channel.closed.is_set():
                raise CallCancelled
            # Only now, or a handle in the payload would keep this channel.
            current_channel.set(channel)
            self._send("began")
            return ["value", plain(awaited(function(*args)))]
        except BaseException as error:
            return _failure(error if isinstance(error, Exception) else tamed(error), error)

    def _unpacked(
        self, paths: list[str], new: dict[int, bytes], forget: list[int], number: int, args: bytes
    ) -> tuple[Callable[..., Any], Any]:
        self._cache.update(new, forget)
        sys.path[:] = dict.fromkeys([*paths, *sys.path])
        try:
            return self._cache.value(number), pickle.loads(args)
        except Exception as error:
            raise StageFailed(
                f"a worker on {socket.gethostname()} cannot load your code: "
                f"{describe_error(error)}. Every module that it uses must be importable there.",
                fatal=True,
            ) from error


def _failure(error: Exception, raised: BaseException) -> wire.Message:
    if isinstance(error, StageFailed):
        kind = "fatal" if error.fatal else "failed"
    else:
        kind = "refused" if isinstance(error, RequestRefused) else "raised"
    frames = "".join(traceback.format_tb(raised.__traceback__)[1:])
    return ["error", kind, describe_error(error), frames]


def _drop(end: socket.socket) -> None:
    """Close the socket in a fork, where `close` would wait for the listener's file for ever."""
    if (descriptor := end.detach()) >= 0:
        os.close(descriptor)


def main(descriptor: int) -> None:
    end = socket.socket(fileno=descriptor)
    # If a child of the user's held the socket open, the run would not see this process die.
    end.set_inheritable(False)
    os.register_at_fork(after_in_child=lambda: _drop(end))
    del sys.argv[1:]
    _Worker(end).serve()

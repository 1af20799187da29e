"""Runs a guest program in the strict sandbox, and exchanges bounded lines of JSON with it."""

from __future__ import annotations

import contextlib
import json
import selectors
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

import attrs

from flashevolve._util.processes import CHUNK, POLL_SECONDS, Child, Tail, awake_since
from flashevolve.adapters.sandbox.bubblewrap import (
    LIBRARIES,
    PYTHON,
    GuestFailed,
    NoSandbox,
    bubblewrap,
    standard_library,
)
from flashevolve.budget import given, positive, whole
from flashevolve.usercode import CallCancelled, current_channel
from flashevolve.values import Json

MAX_MESSAGE = 8 << 20
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # a resume must make the requests that it has replies for
    "MALLOC_ARENA_MAX": "1",  # or each thread would reserve 64 MB
    "LD_LIBRARY_PATH": str(LIBRARIES),
}
_START_SECONDS, _EXIT_SECONDS = 120, 2
_KEPT_OUTPUT = 2_000


@attrs.frozen(kw_only=True)
class ProcessLimits:
    """Bounds one process. `seconds` counts only the time for which the caller waits on it."""

    cpu_seconds: int = attrs.field(default=30, validator=[given, whole])
    seconds: float = attrs.field(default=120, validator=[given, positive])
    memory_mb: int = attrs.field(default=512, validator=[given, whole])
    output_bytes: int = attrs.field(default=1_000_000, validator=[given, whole])


class Guest(NamedTuple):
    """Names the program to run: a module in a package that needs only the standard library.

    The module's `main(confine, *arguments)` starts any threads, calls `confine(extra_bytes)` and
    sends a first line, all before it loads untrusted code. Descriptor 0 is its socket.
    """

    file: Path
    arguments: tuple[str, ...] = ()

    def command(self, limits: ProcessLimits, *, isolated: bool) -> list[str]:
        script, package = Path(__file__).with_name("confine.py"), self.file.resolve().parent
        start, home = [], package.parent
        if isolated:
            mounts, home = standard_library(), Path("/sandbox")
            for each in script, package:
                mounts += ["--ro-bind", str(each), str(home / each.name)]
            start, script = bubblewrap(mounts), home / script.name
        module = f"{package.name}.{self.file.stem}"
        settings = (script, home, module, limits.cpu_seconds, limits.memory_mb << 20, int(isolated))
        return [*start, PYTHON, "-S", "-B", "-X", "utf8", *map(str, settings), *self.arguments]


def call_closed() -> threading.Event:
    """Return an event that is set once nobody waits for the call that this thread is running."""
    channel = current_channel.get()
    return channel.closed if channel else threading.Event()


class Process:
    """Runs a guest for the length of a `with`. Unless `isolated`, it has only the limits."""

    def __init__(self, guest: Guest, limits: ProcessLimits, *, isolated: bool = True) -> None:
        self._command, self._limits = guest.command(limits, isolated=isolated), limits
        self._closed = call_closed()
        self._inbox, self._outbox, self._tail = bytearray(), bytearray(), Tail(_KEPT_OUTPUT)
        self._seconds_left: float = _START_SECONDS

    def __enter__(self) -> Process:
        with contextlib.ExitStack() as stack:
            try:
                self._start(stack)
                self.receive()
            except (GuestFailed, OSError) as error:  # no untrusted code has been loaded yet
                cause = self.output.strip().rpartition("\n")[2] or error
                raise NoSandbox(f"it could not start ({cause})") from None
            self._seconds_left = self._limits.seconds
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._stack, contextlib.suppress(subprocess.TimeoutExpired):
            if error is None:  # a kill would leave a zombie in a container that has no init
                self._socket.close()
                self._process.wait(_EXIT_SECONDS)

    @property
    def output(self) -> str:
        """Return the end of what it has printed."""
        return str(self._tail)

    def send(self, message: Json) -> None:
        self._outbox += json.dumps(message).encode() + b"\n"

    def receive(self) -> Json:
        searched = 0
        while (end := self._inbox.find(b"\n", searched)) < 0:
            if (searched := len(self._inbox)) > MAX_MESSAGE:
                raise GuestFailed(f"its state or answers took over {MAX_MESSAGE >> 20} MB")
            self._pump()
        line, self._inbox = self._inbox[:end], self._inbox[end + 1 :]
        try:
            return json.loads(line)
        except (ValueError, RecursionError):
            raise GuestFailed("it wrote over the sandbox's own messages") from None

    def _start(self, stack: contextlib.ExitStack) -> None:
        self._socket, theirs = socket.socketpair()
        stack.enter_context(self._socket).setblocking(False)
        with theirs:
            streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            child = Child(self._command, env=ENVIRONMENT, cwd="/", **streams)
        self._process = stack.enter_context(child).process
        assert self._process.stdout is not None
        self._pipe = self._process.stdout.fileno()
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._selector.register(self._pipe, selectors.EVENT_READ)
        self._selector.register(self._socket, selectors.EVENT_READ)

    def _pump(self) -> None:
        """Move whatever bytes are ready, waiting a moment at most."""
        if self._closed.is_set():
            raise CallCancelled
        if self._seconds_left <= 0:
            raise GuestFailed(f"it ran for over {self._limits.seconds:g} s, the limit")
        began = time.monotonic()
        writing = selectors.EVENT_WRITE if self._outbox else 0
        if self._socket in self._selector.get_map():
            self._selector.modify(self._socket, selectors.EVENT_READ | writing)
        for key, events in self._selector.select(POLL_SECONDS):
            if not (self._read_output() if key.fd == self._pipe else self._exchange(events)):
                self._selector.unregister(key.fileobj)
        self._seconds_left -= awake_since(began)
        if not self._selector.get_map() and self._process.poll() is not None:
            self._ended(self._process.returncode)

    def _exchange(self, events: int) -> bool:
        """Read or write one chunk, and return whether the socket is still open."""
        try:
            if events & selectors.EVENT_READ:
                self._inbox += (received := self._socket.recv(CHUNK))
                return bool(received)
            del self._outbox[: self._socket.send(self._outbox[:CHUNK])]
        except BlockingIOError:
            pass
        except ConnectionError:
            return False
        return True

    def _read_output(self) -> bool:
        more = self._tail.read_from(self._pipe)
        if self._tail.total > self._limits.output_bytes:
            raise GuestFailed(f"it printed over {self._limits.output_bytes:,} bytes, the limit")
        return more

    def _ended(self, status: int) -> NoReturn:
        number = -status if status < 0 else status - 128  # bwrap passes a signal on as a shell does
        used, limit = self._limits.seconds - self._seconds_left, self._limits.cpu_seconds
        if number in (signal.SIGKILL, signal.SIGXCPU) and used > limit / 2:
            raise GuestFailed(f"it used over {limit} s of CPU, the limit. Is a loop endless?")
        if number in signal.valid_signals():
            raise GuestFailed(f"its process was ended by a signal: {signal.strsignal(number)}")
        raise GuestFailed(f"its process exited with status {status}")

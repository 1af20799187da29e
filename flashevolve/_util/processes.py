"""Starts child processes, kills them with all that they started, and keeps their output's tail.

It needs only the standard library, because Ray's actors receive it by value.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import selectors
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

POLL_SECONDS = 0.05
CHUNK = 1 << 16

# A thread in the child could not do this, since native code may hold the interpreter for ever.
# It is a grandchild because Ray kills an actor's own children as it ends, before they can act.
_GUARD = ["/bin/sh", "-c", "trap '' TERM; exec 3<&0; (read _ <&3; kill -s KILL 0) & wait"]
_guards: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


class Child:
    """Runs a command in a process group of its own, which Ctrl-C does not reach.

    The group is killed by `stop`, at the end of a `with`, and when this process dies: a guard in
    the group waits on a pipe that only we hold. `options` are those of `subprocess.Popen`.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._stopping = threading.Lock()
        options.setdefault("stdin", subprocess.DEVNULL)
        self.process: subprocess.Popen[bytes]
        self.process = subprocess.Popen(command, process_group=0, **options)
        try:
            self._guard = subprocess.Popen(
                _GUARD, env={}, stdin=subprocess.PIPE, process_group=self.process.pid
            )
        except BaseException:
            with self.process:
                self.process.kill()
            raise
        _guards.add(self._guard)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process:  # closes its pipes
            self.stop()

    def stop(self, grace: float = 0, *, terminate: bool = False) -> int:
        """Kill the group and return the exit status. Any thread may call it, and more than once.

        The process first has `grace` seconds to exit, after a SIGTERM to the group if `terminate`.
        """
        with self._stopping:
            if self._guard.returncode is None:  # until it is reaped, the group's id is ours
                if terminate:
                    self._signal_group(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(grace)
                self._signal_group(signal.SIGKILL)
                self.process.kill()  # it may have left its group
                self._guard.communicate()
            return self.process.wait()

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


def _release_guards() -> None:
    """Close a fork's copies of the guards' pipes, which would hide this process's death."""
    for guard in _guards:
        if guard.stdin:
            guard.stdin.close()


os.register_at_fork(after_in_child=_release_guards)


class Tail:
    """Keeps the last `size` bytes of a stream, and counts them all in `total`."""

    def __init__(self, size: int) -> None:
        self.total, self._size, self._kept = 0, size, bytearray()

    def read_from(self, descriptor: int) -> bool:
        """Read one chunk, and return whether there may be more."""
        self._kept += (chunk := os.read(descriptor, CHUNK))
        self.total += len(chunk)
        del self._kept[: -self._size]
        return bool(chunk)

    def __str__(self) -> str:
        text = self._kept.decode(errors="replace")
        # A cut word may be the end of a key, which the log could not recognise.
        return re.sub(r"\A\S{0,200}", "", text) if self.total > self._size else text


class CommandResult(NamedTuple):
    """Holds a command's exit status, which is None if we killed it, and its output's tails."""

    status: int | None
    stdout: str
    stderr: str


def run_command(
    command: Sequence[str],
    *,
    input: bytes = b"",
    seconds: float = math.inf,
    cancelled: threading.Event | None = None,
    keep: int = CHUNK,
    **options: Any,
) -> CommandResult:
    """Run a command until it exits, `seconds` pass or `cancelled` is set, then kill its group.

    It blocks, and raises `OSError` if the command cannot start. It keeps `keep` bytes of each
    stream. `options` are those of `subprocess.Popen`, such as `cwd`, `env` and `stderr=STDOUT`.
    """
    tails = Tail(keep), Tail(keep)
    with tempfile.TemporaryFile() as stdin, selectors.DefaultSelector() as selector:
        stdin.write(input)
        stdin.seek(0)
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with Child(command, **streams | options) as child:
            for pipe, tail in zip((child.process.stdout, child.process.stderr), tails, strict=True):
                if pipe:
                    selector.register(pipe, selectors.EVENT_READ, tail)
            wait = POLL_SECONDS
            while (status := child.process.poll()) is None and seconds > 0:
                if cancelled and cancelled.is_set():
                    break
                began = time.monotonic()
                if selector.get_map():
                    _read_ready(selector, min(wait, seconds))
                else:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.process.wait(POLL_SECONDS)
                seconds -= awake_since(began)
                wait = min(1.2 * wait, 10 * POLL_SECONDS)  # hundreds of commands may be waiting
            child.stop()
            for _ in range(16):  # a pipe holds 1 MB at most, and a process that left may write on
                _read_ready(selector, 0)
    return CommandResult(status, *map(str, tails))


def _read_ready(selector: selectors.BaseSelector, seconds: float) -> None:
    for key, _ in selector.select(seconds):
        if not key.data.read_from(key.fd):
            selector.unregister(key.fileobj)


def awake_since(began: float) -> float:
    """Return the seconds that one poll took, leaving out time spent suspended or asleep."""
    return min(time.monotonic() - began, 20 * POLL_SECONDS)


def describe_exit(status: int) -> str:
    """Say how a process ended, in words that follow its name."""
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status < 0:
        return f"ended on signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"

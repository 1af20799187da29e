"""Starts a vLLM server, restarts it when it dies or hangs, and stops it when nobody uses it.

A thread does the supervising, since one server may outlast a trio loop or serve several.
"""

from __future__ import annotations

import atexit
import contextlib
import http.client
import os
import re
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from flashevolve._util.diagnostics import announce, keep_secret, redacted
from flashevolve._util.processes import Child, describe_exit
from flashevolve.errors import ModelUnavailable

HOST = "127.0.0.1"
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST}
_RESTARTS = 3  # in a row, with no request served between them
_LINGER_SECONDS = 10.0  # scoring the held-out rows is another run, and a start takes minutes
_SILENT_SECONDS = 120.0
_POLL_SECONDS, _CHECK_SECONDS, _HEALTH_SECONDS = 0.1, 2.0, 5.0
_STOP_SECONDS = 15.0
_ERROR = re.compile(r"\b(\w*(Error|Exception)|error): .*")
_TAIL_BYTES, _QUOTED_LINES, _QUOTED_WIDTH = 200_000, 4, 300

_servers: dict[tuple[int, str], Server] = {}
_lock = threading.RLock()


def acquire(name: str, command: Sequence[str], *, insist: bool) -> Server:
    """Return the model's one server. With `insist`, it must have been started by `command`."""
    with _lock:
        ours = [server for key, server in _servers.items() if key[0] == os.getpid()]
        server = _servers.get((os.getpid(), name))
        if server is not None and server.is_alive and server.users:
            if insist and server.command != tuple(command):
                raise ModelUnavailable(
                    f"vllm/{name} is already running with other arguments. Give the same ones "
                    "for each role, or give them only for the first."
                )
        elif server is None or not server.is_alive or server.command != tuple(command):
            unused = [each for each in ours if not each.users]  # they hold the GPU's memory
            for each in unused:
                each.stop()
            server = _servers[os.getpid(), name] = Server(name, command, after=unused)
        server.users += 1
        return server


@atexit.register
def stop_all() -> None:
    with _lock:
        ours = [_servers.pop(key) for key in list(_servers) if key[0] == os.getpid()]
    for server in ours:
        server.stop()
    with contextlib.suppress(KeyboardInterrupt):  # they are killed as this process ends
        for server in ours:
            server.join()


class Server:
    """Supervises a process. `is_up` while it answers; `failure` says why it was given up."""

    def __init__(self, name: str, command: Sequence[str], after: Sequence[Server]) -> None:
        self.name, self.command = name, tuple(command)
        self.port = _free_port()
        self.key = secrets.token_hex(16)  # other users of this machine can reach the port
        keep_secret([self.key])
        self.users = self.starts = 0
        self.is_up = False
        self.failure: str | None = None
        self._failures = 0
        self._unused_since = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(after,), name=f"vllm/{name}", daemon=True
        )
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self.failure is None and not self._stopping.is_set()

    def served(self) -> None:
        self._failures = 0

    def release(self) -> None:
        with _lock:
            self.users -= 1
            self._unused_since = time.monotonic()
            if not self.users and not self.is_up:
                self.stop()

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        self._thread.join(2 * _STOP_SECONDS)

    def _run(self, after: Sequence[Server]) -> None:
        try:
            for server in after:
                server.join()
            handle, path = tempfile.mkstemp(prefix="flashevolve-vllm-", suffix=".log")
            with os.fdopen(handle, "wb", buffering=0) as log:
                announce(f"starting vLLM for {self.name}; its output is in {path}")
                self._supervise(log.fileno(), Path(path))
            if self.failure is None:
                Path(path).unlink(missing_ok=True)
        except Exception as error:  # nobody must be left waiting
            self.failure = f"cannot start vLLM for {self.name}: {error}"

    def _supervise(self, log: int, path: Path) -> None:
        while self.is_alive:
            child = self._launch(log)
            try:
                self._watch(child)
            finally:
                self.is_up = False
                status = child.stop(_STOP_SECONDS, terminate=True)
            if self._stopping.is_set():
                return
            self._failures += 1
            if self.starts and self._failures <= _RESTARTS:
                announce(f"vLLM for {self.name} stopped; restarting it")
            else:
                what = (
                    f"stopped {self._failures} times in a row" if self.starts else "did not start"
                )
                why = f"{_logged_errors(path)}. It {describe_exit(status)}."
                self.failure = f"vLLM for {self.name} {what}; see {path}. It said: {why}"

    def _launch(self, log: int) -> Child:
        return Child(
            [*self.command, "--host", HOST, "--port", str(self.port)],
            env={**_DEFAULTS, **os.environ, "VLLM_API_KEY": self.key},
            stdout=log,
            stderr=log,
        )

    def _watch(self, child: Child) -> None:
        """Wait until it has died or hung, or is not wanted. A start may take any time."""
        came_up, answered = False, time.monotonic()
        while child.process.poll() is None and self._is_wanted():
            if not self.is_up or time.monotonic() - answered > _CHECK_SECONDS:
                status = self._health()
                if status == HTTPStatus.OK:
                    self.starts += not came_up
                    came_up, answered = True, time.monotonic()
                self.is_up = status == HTTPStatus.OK or (self.is_up and status is None)
                engine_died = status == HTTPStatus.SERVICE_UNAVAILABLE
                if came_up and (engine_died or time.monotonic() - answered > _SILENT_SECONDS):
                    return
            self._stopping.wait(_POLL_SECONDS)

    def _is_wanted(self) -> bool:
        with _lock:
            if not self.users and time.monotonic() - self._unused_since > _LINGER_SECONDS:
                self.stop()
            return not self._stopping.is_set()

    def _health(self) -> int | None:
        """Return the status of /health: 0 if the connection fails, and None if it is only slow."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=_HEALTH_SECONDS)
        try:
            with contextlib.closing(connection):
                connection.request("GET", "/health")
                return connection.getresponse().status
        except TimeoutError:
            return None
        except (OSError, http.client.HTTPException):
            return 0


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _logged_errors(path: Path) -> str:
    """Return the errors that it raised, since the first is often the cause, or its last lines."""
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        lines = redacted(log.read().decode(errors="replace")).splitlines()
    errors = [found[0] for line in lines if (found := _ERROR.search(line))]
    chosen = list(dict.fromkeys([*errors[-_QUOTED_LINES:], *lines[-1 if errors else -3 :]]))
    said = " | ".join(line.strip()[:_QUOTED_WIDTH] for line in chosen)
    return "".join(c if c.isprintable() else "?" for c in said)

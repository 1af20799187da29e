"""Defines the actor that holds a node's resources and runs one worker process there.

With user code a process apart, the actor can kill it, and can tell its crash from a lost node.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

from flashevolve.adapters.executors.wire import WORKER, ModuleProcess, read_frame

THREADS = 3  # to read, write and stop at once


class FlashEvolveWorker:
    def start(self, env: dict[str, str]) -> None:
        self._child = ModuleProcess(WORKER, {**os.environ, **env})
        self._file = self._child.socket.makefile("rb")
        self._writer = ThreadPoolExecutor(1)

    def write(self, data: bytes) -> None:
        """Queue the data and return, so that a hung worker cannot hold up its own stop."""
        self._writer.submit(self._child.socket.sendall, data)

    def read(self) -> bytes | None:
        return read_frame(self._file)

    def stop(self) -> str:
        return self._child.stop()

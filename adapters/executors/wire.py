"""Starts a worker's process, and encodes the messages that pass over its socket.

To the worker, pickled:
    call    paths, new payloads by number, numbers to forget, the function's number, arguments
    reply   a request's number, and its `Reply` or error
    cancel
From the worker, as JSON, so that the run never unpickles what user code has made:
    ready
    began   the function has been loaded
    ask     a number, and a model request
    value   what the function returned
    error   a kind, a message and the frames
About the worker, from whoever holds its process, and then nothing more:
    ended   how the process ended
    lost    why it cannot be reached
"""

from __future__ import annotations

import contextlib
import json
import math
import pickle
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any, BinaryIO, TypeAlias

import trio

from flashevolve._util.processes import Child, describe_exit

Message: TypeAlias = list[Any]

HEADER_BYTES = 8


def to_worker(*message: object) -> bytes:
    return _framed(pickle.dumps(list(message)))


def to_run(*message: object) -> bytes:
    return _framed(json.dumps(message).encode())


def _framed(body: bytes) -> bytes:
    return len(body).to_bytes(HEADER_BYTES) + body


def read_frame(file: BinaryIO) -> bytes | None:
    """Return the next frame, or None once the other end has hung up, even within a frame."""
    try:
        header = file.read(HEADER_BYTES)
        frame = header + file.read(size := int.from_bytes(header))
    except OSError:
        return None
    return frame if len(frame) == HEADER_BYTES + size else None


WORKER = "flashevolve.adapters.executors.worker"

# The paths come last, so that no file of the user's can stand in for a standard module.
_START = "import sys; sys.path += sys.argv[2:]; from {} import main; main(int(sys.argv[1]))"
_STDERR = 2  # it gets the child's stdout, since ours may be a command's JSON


class ModuleProcess:
    """Runs `module.main` with the other end of `socket`. It cannot outlive this process."""

    def __init__(self, module: str, env: Mapping[str, str], *, grace: float = 0.5) -> None:
        self._grace = grace
        self.socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self.socket)
            start = [sys.executable, "-uPc", _START.format(module), str(theirs.fileno())]
            command = [*start, *map(str, sys.path)]
            self._child = Child(command, env=env, stdout=_STDERR, pass_fds=[theirs.fileno()])
            undo.pop_all()

    def stop(self) -> str:
        """Hang up, allow a moment to tidy up, kill the group, and say how the process ended."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        return describe_exit(self._child.stop(self._grace))


class Link:
    """Connects to a worker. The other end stops it when we hang up, and says how it ended."""

    def __init__(self, end: socket.socket) -> None:
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(end))
        self._received = bytearray()

    async def send(self, frame: bytes) -> None:
        """Send a frame, and leave it to `receive` to report a broken link."""
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await self._stream.send_all(frame)

    async def receive(self) -> Message:
        try:
            size = int.from_bytes(await self._take(HEADER_BYTES))
            return list(json.loads(await self._take(size)))
        except (EOFError, trio.BrokenResourceError):
            return await self._closing_message()

    async def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._stream.socket.close()

    async def _closing_message(self) -> Message:
        return ["lost", "the connection closed"]

    async def _take(self, size: int) -> bytearray:
        while len(self._received) < size:
            if not (more := await self._stream.receive_some()):
                raise EOFError
            self._received += more
        taken = self._received[:size]
        del self._received[:size]
        return taken


class _ChildLink(Link):
    def __init__(self, child: ModuleProcess) -> None:
        super().__init__(child.socket)
        self._child = child

    async def hang_up(self) -> None:
        await self._closing_message()

    async def _closing_message(self) -> Message:
        with trio.CancelScope(shield=True):
            limiter = trio.CapacityLimiter(math.inf)  # the workers all stop at once
            ending = await trio.to_thread.run_sync(self._child.stop, limiter=limiter)
        return ["ended", ending]


@contextlib.asynccontextmanager
async def linked_to(child: ModuleProcess) -> AsyncIterator[Link]:
    """Give a link to the child, and stop the child when the block ends."""
    with contextlib.closing(_ChildLink(child)) as link:
        try:
            yield link
        finally:
            await link.hang_up()

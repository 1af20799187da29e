"""Provides `local/`: a Hugging Face chat model, batched on this machine's CPU.

A thread would not do: Python waits for the hub's download threads before it exits, and torch
aborts if the interpreter shuts down beneath it. A process can be killed at any moment.

We send `(number, Request)`, or `(number, None)` to cancel. The worker sends `(number, Reply)` or
`(number, ModelError)`. Number 0 is the outcome of loading: None or an error.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import queue
import re
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

import attrs
import trio

from flashevolve._util.diagnostics import announce_unused
from flashevolve._util.processes import Child, describe_exit
from flashevolve.backend import Message, Reply, Request
from flashevolve.errors import ConfigError, ModelError, ModelUnavailable, RequestRefused
from flashevolve.usercode import from_future

LOADING = 0
DEFAULT_MAX_TOKENS = 256
Outcome = Reply | ModelError | None

_WORKER = "flashevolve.adapters.models.local_engine"
_WORKER_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Threads that spin for long starve each other as soon as another program wants a core.
    "GOMP_SPINCOUNT": "2000",
}

_processes: dict[tuple[int, str], ModelProcess] = {}
_processes_lock = threading.Lock()


def process_for(source: str) -> ModelProcess:
    """Return the live process for this model, started if there is none."""
    key = os.getpid(), source  # A fork cannot use its parent's.
    with _processes_lock:
        if key not in _processes or _processes[key].has_failed:
            _processes[key] = ModelProcess(source)
        return _processes[key]


@atexit.register
def unload_all() -> None:
    """Kill every model's process, freeing its memory."""
    with _processes_lock:
        for key in [key for key in _processes if key[0] == os.getpid()]:
            _processes.pop(key).kill()


class ModelProcess:
    """Talks to one worker process, which cannot outlive this one."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._numbers = itertools.count(LOADING + 1)
        self._outbox: queue.SimpleQueue[tuple[int, Request | None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._loaded = Future[Outcome]()
        self._awaited = {LOADING: self._loaded}
        self._failure: str | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the worker ends)
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = self._spawn(theirs.fileno())
        self._reader = threading.Thread(target=self._read, name=f"read {source}", daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._child.process.pid

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    async def wait_until_loaded(self) -> None:
        await from_future(self._loaded, cancel=False)
        if self._failure is not None:
            raise ModelUnavailable(self._failure)

    async def complete(self, request: Request) -> Reply:
        """Serve a request. Cancelling takes it out of the batch after the step in progress."""
        number = next(self._numbers)
        with self._lock:
            if self._failure is not None:
                raise ModelUnavailable(self._failure)
            future = self._awaited[number] = Future()
        try:
            self._outbox.put((number, request))
            outcome = await from_future(future, cancel=False)
        finally:
            if self._awaited.pop(number, None):
                self._outbox.put((number, None))
        if isinstance(outcome, Reply):
            return outcome
        raise outcome or ModelUnavailable(self._failure)

    def kill(self) -> None:
        self._child.stop()
        self._reader.join(timeout=1)

    def _spawn(self, pipe: int) -> Child:
        return Child(
            [sys.executable, "-P", "-m", _WORKER, str(pipe), self._source],
            env={**_WORKER_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=self._output,
            stderr=self._output,
            pass_fds=[pipe],
        )

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while message := self._outbox.get():
                self._pipe.send(message)

    def _read(self) -> None:
        writer = threading.Thread(target=self._write, name=f"write {self._source}", daemon=True)
        writer.start()
        with self._pipe, self._output:
            try:
                self._deliver_outcomes()
            finally:
                self._fail(self._cause_of_death())
                self._outbox.put(None)
                writer.join()

    def _deliver_outcomes(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while not self.has_failed:
                number, outcome = self._pipe.recv()
                if number == LOADING and outcome is not None:
                    self._fail(str(outcome))
                else:
                    self._settle(number, outcome)

    def _settle(self, number: int, outcome: Outcome) -> None:
        if future := self._awaited.pop(number, None):
            future.set_result(outcome)

    def _fail(self, reason: str) -> None:
        with self._lock:
            self._failure = self._failure or reason
        for number in self._awaited.copy():
            self._settle(number, None)

    def _cause_of_death(self) -> str:
        ending = f"the process running {self._source} {describe_exit(self._child.stop(grace=1))}"
        self._output.seek(0)
        last_lines = self._output.read().decode(errors="replace").strip().splitlines()[-3:]
        return "\n".join([ending, *last_lines])


_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class LocalBackend:
    """Runs the model with this hub id, or in this folder.

    Backends for one model share its weights, which stay loaded until the program exits. A
    temperature of None or 0 is greedy, and any other samples from the request's seed; the model's
    own sampling defaults are ignored. `max_tokens` defaults to 256, and thinking is turned off
    where the chat template allows it.
    """

    small = True  # what runs well on a CPU follows only short prompts
    default_max_tokens = DEFAULT_MAX_TOKENS

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = _checked_source(os.fspath(name))
        self._process: ModelProcess | None = None
        self._ignored: set[str] = set()

    def __repr__(self) -> str:
        return f"LocalBackend({self.name!r})"

    @property
    def endpoint(self) -> str:
        return f"local/{self.name}"

    async def open(self) -> None:
        """Download and load the model. If cancelled, loading goes on for the next `open`."""
        await trio.lowlevel.checkpoint()
        _require_extra()
        process = process_for(self.name)
        await process.wait_until_loaded()
        self._process = process

    async def complete(self, request: Request) -> Reply:
        if self._process is None:
            raise RuntimeError("call open() before complete()")
        self._note_ignored(request)
        messages = tuple(map(_plain_text, request.messages))
        return await self._process.complete(attrs.evolve(request, messages=messages))

    async def aclose(self) -> None:
        self._process = None

    def _note_ignored(self, request: Request) -> None:
        asked = {*(request.extra or ()), *(["thinking"] if request.thinking else [])}
        if new := asked - self._ignored:
            self._ignored |= new
            names = ", ".join(sorted(new))
            announce_unused(f"local/ models ignore {names}; a vllm/ model would not")


def _checked_source(name: str) -> str:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return str(folder.resolve())
    if _HUB_ID.fullmatch(name):
        return name
    raise ConfigError(
        f"{name!r} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
    )


def _require_extra() -> None:
    if missing := [x for x in ("torch", "transformers") if importlib.util.find_spec(x) is None]:
        raise ModelUnavailable(
            f"local models need {' and '.join(missing)}. Run: pip install 'flashevolve[local]'. "
            "Or name a hosted model, as in --model openai/gpt-6-luna"
        )


def _plain_text(message: Message) -> Message:
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise RequestRefused(
            "a local model takes only messages with a role and text content. For images, choose a "
            "model from another provider, such as vllm/.",
            cause="unsupported",
        )
    return {"role": str(role), "content": str(content)}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)

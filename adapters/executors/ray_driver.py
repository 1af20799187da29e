"""Attaches to Ray in a process of its own, and carries frames between the run and its actors.

An actor holds a node's resources and runs one worker process there. With user code a process apart,
the actor can kill it, and can tell its crash from a lost node.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import importlib
import logging
import os
import pickle
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from flashevolve._util import processes
from flashevolve._util.diagnostics import describe_error
from flashevolve.adapters.executors import wire
from flashevolve.adapters.executors.executors import Ray
from flashevolve.adapters.executors.wire import WORKER, ModuleProcess, read_frame

ray: Any = importlib.import_module("ray")  # its annotations lack options that it takes

_POLL_SECONDS = 1.0
_CONNECT_SECONDS = 10
_SHUTDOWN_SECONDS = 0.8
_QUIET_SECONDS = 15
_ACTOR_THREADS = 3  # to read, write and stop at once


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


class _Driver:
    def __init__(self, run: socket.socket, settings: Ray, env: dict[str, str]) -> None:
        self._run, self._settings, self._env = run, settings, env
        self._relays: set[concurrent.futures.Future[None]] = set()
        self._placed = 0
        self._heard = self._fitted = self._served = time.monotonic()

    def attach(self) -> None:
        address = self._settings.address
        if address != "auto":  # Ray would keep trying a mistyped address for minutes
            host, _, port = address.rpartition("/")[2].rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        runtime_env = dict(self._settings.runtime_env or {}) or None
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
        # An actor then imports nothing of ours, and starts sooner.
        for module in (processes, wire, sys.modules[__name__]):
            ray.cloudpickle.register_pickle_by_value(module)
        custom = dict(self._settings.resources)
        self._actor: Any = ray.remote(
            num_cpus=custom.pop("CPU"),
            num_gpus=custom.pop("GPU", None),
            memory=custom.pop("memory", None),
            resources=custom,
            max_concurrency=_ACTOR_THREADS,
        )(FlashEvolveWorker)

    def serve(self) -> None:
        """Relay frames until the run hangs up. Ray then ends our actors."""
        loop = asyncio.new_event_loop()
        self._heard = self._fitted = self._served = time.monotonic()  # attaching took a while
        for work in (loop.run_forever, self._poll, self._watch):
            threading.Thread(target=work, daemon=True).start()
        self._run.sendall(wire.to_run("ready"))
        while descriptors := socket.recv_fds(self._run, 1, 1)[1]:
            relay = self._relay(socket.socket(fileno=descriptors[0]))
            self._relays.add(future := asyncio.run_coroutine_threadsafe(relay, loop))
            future.add_done_callback(self._relays.discard)
        concurrent.futures.wait(self._relays.copy(), _SHUTDOWN_SECONDS if self._placed else 0)

    def give_up(self, cause: str) -> NoReturn:
        with contextlib.suppress(OSError):
            self._run.sendall(wire.to_run("lost", cause))
        os._exit(1)

    async def _relay(self, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        with contextlib.closing(writer):
            try:
                await self._through_actor(reader, writer)
            except* Exception as errors:
                writer.write(wire.to_run("lost", _summary(errors)))

    async def _through_actor(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        actor = self._actor.remote()
        try:
            await actor.start.remote(self._env)
            self._placed += 1
            try:
                async with asyncio.TaskGroup() as tasks:
                    sending = tasks.create_task(_send(reader, actor))
                    while frame := await actor.read.remote():
                        writer.write(frame)
                    writer.write(wire.to_run("ended", await actor.stop.remote()))
                    sending.cancel()
            finally:
                self._placed -= 1
        finally:
            ray.kill(actor)

    def _poll(self) -> None:
        """Note when the cluster last answered and had room. It blocks while the head is away."""
        wanted = self._settings.resources.items()
        while True:
            with contextlib.suppress(Exception):
                nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
                fits = any(all(has.get(name, 0) >= n for name, n in wanted) for has in nodes)
                self._heard = time.monotonic()
                if fits or not self._relays:  # an autoscaler adds nodes only once it is asked
                    self._fitted = self._heard
            time.sleep(_POLL_SECONDS)

    def _watch(self) -> None:
        patience, warned = self._settings.patience, False
        wanted = ", ".join(f"{name}={n:g}" for name, n in self._settings.resources.items())
        while True:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if now - self._heard > patience + _POLL_SECONDS:
                self.give_up(f"it has not answered for {patience:g} s")
            if self._heard - self._fitted > patience:
                self.give_up(f"for {patience:g} s it has had no node with {wanted}")
            if self._placed or not self._relays:
                self._served, warned = now, False
            elif now - self._served > _QUIET_SECONDS and not warned:
                self._run.sendall(wire.to_run("waiting", f"no node has {wanted} free"))
                warned = True


async def _send(reader: asyncio.StreamReader, actor: Any) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            await actor.write.remote(data)
    await actor.stop.remote()


def _summary(error: BaseException) -> str:
    """Ray's messages run to pages, and a remote traceback ends with its point."""
    lines = describe_error(error).strip().splitlines()
    return " ".join(" ".join(dict.fromkeys([lines[0], lines[-1]])).split())[:500]


def main(descriptor: int) -> None:
    run = socket.socket(fileno=descriptor)
    run.set_inheritable(False)
    with run.makefile("rb") as file:  # nothing follows this frame until we are ready
        frame = wire.read_frame(file)
    if frame:
        driver = _Driver(run, *pickle.loads(frame[wire.HEADER_BYTES :]))
        try:
            driver.attach()
            driver.serve()
        except Exception as error:
            driver.give_up(_summary(error))
    os._exit(0)  # Ray's own exit handlers would wait for a head that may be gone

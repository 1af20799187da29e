"""Runs 20 tenants' 200 jobs on two replicas that share a folder, and kills each replica twice.

    python benchmarks/tenants.py

Each tenant has a key, one large job that keeps the key's connections busy, and nine small jobs that
arrive meanwhile. The server, on 127.0.0.1, turns away the first tenant's requests over a limit.
Each request is tagged with its run, its place in the run and its process, so the server's books can
be compared with the logs. Exits 1 if a check fails.
"""

from __future__ import annotations

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import multiprocessing
import random
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import attrs
import server
import world
from kill import hinting

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters import gepa
from flashevolve.adapters.models.http.openai import OpenAIBackend
from flashevolve.errors import ReplayDiverged

SMALL_CALLS, GAP = 56, 9.0  # seconds between a tenant's small jobs
LARGE_CALLS = 72  # for each small job, so that the large one lasts as long as they arrive
CONCURRENCY = 8  # for each key, on each replica
LATENCY = 0.25, 0.75  # seconds
LIMITED, LIMIT = "tenant-00", 16  # requests a second, of the 32 that two replicas would send
MOST_SLOWDOWN = 3.0
PATIENCE = 120  # seconds after the last job has arrived

processes = multiprocessing.get_context("spawn")


# The model's server


def serve(listener: socket.socket, books: Path) -> None:
    """Answer requests, and write a line for each: its key, its tag, and whether it was billed."""
    rng, admitted = random.Random(0), collections.deque([0.0] * LIMIT, LIMIT)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                _, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
                headers = dict(line.split(": ", 1) for line in lines if line)
                body = json.loads(await reader.readexactly(int(headers["content-length"])))
                key, messages = headers["authorization"].split()[-1], body["messages"]
                is_refused = key == LIMITED and time.monotonic() < admitted[0] + 1
                print(key, messages[-1].get("name", "probe"), not is_refused, file=file)
                if is_refused:
                    server.send(
                        writer, 429, {"error": {"message": "slow down"}}, extra="retry-after: 1\r\n"
                    )
                    continue
                if key == LIMITED:
                    admitted.append(time.monotonic())
                await asyncio.sleep(rng.uniform(*LATENCY))
                job = server.Job(world.respond(messages, rng), 0, len(str(messages)) // 4, 0)
                server.send_completion(writer, job, streamed=False)
        writer.close()

    async def listen() -> None:
        await (await asyncio.start_server(converse, sock=listener, backlog=4096)).serve_forever()

    with books.open("w", buffering=1) as file:
        asyncio.run(listen())


# The service


class Tagged(OpenAIBackend):
    run = process = ""

    async def complete(self, request: fe.Request) -> fe.Reply:
        tag = f"{self.run}:{request.seed}:{self.process}"
        messages = (*request.messages[:-1], {**request.messages[-1], "name": tag})
        reply = await super().complete(attrs.evolve(request, messages=messages))
        return attrs.evolve(reply, note=tag)


def replica(url: str, folder: Path, orders: Connection) -> None:
    """Adopt the folder's runs, start each job that is ordered, and end at a None."""

    def model_for(run_dir: Path) -> fe.Model:
        backend = Tagged("sim", base_url=url, api_key=run_dir.parent.name)
        backend.run = str(run_dir.relative_to(folder))
        backend.process = multiprocessing.current_process().name
        return fe.Model(backend, concurrency=CONCURRENCY)

    def load(run_dir: Path) -> fe.Job:
        return fe.Job.load(
            run_dir, models=dict.fromkeys(("task", "reflection"), model_for(run_dir))
        )

    with fe.Host(folder, load=load) as host:
        orders.send("ready")
        while order := orders.recv():
            job = gepa.prepare(
                {"system_prompt": world.SEED_PROMPT},
                world.rows("train", 30 + order.calls // 8),
                world.rows("val", 10 + order.calls // 10),
                task_lm=model_for(folder / order.name),
                evaluator=hinting,
                max_metric_calls=order.calls,
                run_dir=folder / order.name,
            )
            host.start(job)
            orders.send("started")


class Order(NamedTuple):
    due: float
    name: str
    calls: int


class Replica:
    def __init__(self, url: str, folder: Path) -> None:
        self.orders, theirs = processes.Pipe()
        self.process = processes.Process(target=replica, args=(url, folder, theirs), daemon=True)
        self.process.start()
        self._is_ready = False

    def is_ready(self, patience: float = 0) -> bool:
        self._is_ready = self._is_ready or (self.orders.poll(patience) and bool(self.orders.recv()))
        return self._is_ready

    def start(self, order: Order) -> None:
        self.is_ready(PATIENCE)
        self.orders.send(order)
        self.orders.recv()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


# The trial


def schedule(options: argparse.Namespace, rng: random.Random) -> Iterator[Order]:
    for number in range(options.tenants):
        tenant, first = f"tenant-{number:02}", rng.uniform(0, GAP)
        yield Order(first / 2, f"{tenant}/large", LARGE_CALLS * options.small)
        for job in range(options.small):
            yield Order(first + job * GAP, f"{tenant}/small-{job}", SMALL_CALLS)
    for kill in range(options.kills):
        yield Order((kill + 1) * options.small * GAP / (options.kills + 1), "kill", 0)


def wait_for_all(folder: Path) -> list[fe.RunStatus]:
    deadline = time.monotonic() + PATIENCE
    while True:
        found = fe.list_runs(folder)
        if time.monotonic() > deadline or not {x.status for x in found} & {"running", "waiting"}:
            return found
        time.sleep(0.5)


def ended(run: fe.RunStatus) -> float:
    return run.updated.timestamp() if run.updated and run.status == "finished" else float("inf")


def time_alone(folder: Path, lone: Replica) -> float:
    seconds = []
    for number in range(3):
        began = time.time()
        lone.start(Order(0, f"alone/{number}", SMALL_CALLS))
        seconds.append(ended(wait_for_all(folder / "alone")[-1]) - began)
    return statistics.median(seconds)


def trial(options: argparse.Namespace, url: str, folder: Path) -> tuple[float, dict[str, float]]:
    """Return a small job's seconds alone, and each job's from when it was due until it ended."""
    rng, replicas = random.Random(options.seed), [Replica(url, folder) for _ in range(2)]
    try:
        for each in replicas:
            each.is_ready(PATIENCE)
        alone, victims = time_alone(folder, replicas[0]), itertools.cycle((0, 1))
        began, due = time.time(), {}
        for order in sorted(schedule(options, rng)):
            time.sleep(max(0, began + order.due - time.time()))
            if order.name == "kill":
                replicas[victim := next(victims)].kill()
                replicas[victim] = Replica(url, folder)
            else:
                rng.choice([x for x in replicas if x.is_ready()] or replicas).start(order)
                due[order.name] = began + order.due
        wait_for_all(folder)
        return alone, {x: ended(fe.RunFolder(folder / x).status()) - due[x] for x in due}
    finally:
        for each in replicas:
            each.kill()


def audit(folder: Path, books: Path) -> dict[str, int]:
    """Compare the logs with the server's books, replay them, and return the count of each fault."""
    lines = [line.split() for line in books.read_text().splitlines()]
    billed = collections.defaultdict[str, list[str]](list)  # the tags of each call, in order
    for _, tag, is_billed in lines:
        if is_billed == "True":
            billed[tag.rpartition(":")[0]].append(tag)
    runs, recorded, adoptions, diverged = fe.list_runs(folder), [], 0, 0
    for run in runs:
        for event in fe.History(run.run_dir).events():
            adoptions += isinstance(event, ev.Resumed)
            if isinstance(event, ev.ModelCalled) and event.reply:
                recorded.append(event.reply.note)
        try:
            diverged += bool(fe.replay(run.run_dir).skipped)
        except ReplayDiverged:
            diverged += 1
    total = sum(map(len, billed.values()))
    print(
        f"{adoptions} adoptions. {len(recorded):,} calls were recorded, {total - len(recorded):,} "
        f"more were in flight at a kill or a stop, and {len(lines) - total:,} got a 429."
    )

    def is_paid_again(tag: str) -> bool:
        tags = billed[tag.rpartition(":")[0]]
        return tags.index(tag) < len(tags) - 1

    return {
        "runs that did not finish": sum(run.status != "finished" for run in runs),
        "logs that do not replay": diverged,
        "recorded calls that were paid for again": sum(map(is_paid_again, recorded)),
        "calls on another tenant's key": sum(
            not tag.startswith(f"{key}/") for key, tag, _ in lines
        ),
    }


def too_slow(alone: float, seconds: dict[str, float]) -> int:
    small = {name: each / alone for name, each in seconds.items() if "/small" in name}
    free = [each for name, each in small.items() if not name.startswith(LIMITED)]
    limited = [each for name, each in small.items() if name.startswith(LIMITED)]
    print(
        f"A small run takes {alone:.1f} s alone. Among the others it took "
        f"{statistics.median(free):.2f} times that at the median, and {max(free):.2f} at most; "
        f"on the limited key, {max(limited):.2f} at most."
    )
    return sum(each > MOST_SLOWDOWN for each in free)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--tenants", type=int, default=20, help="at least 2")
    parser.add_argument("--small", type=int, default=9, help="jobs for each tenant")
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as place, socket.create_server(("127.0.0.1", 0)) as listener:
        folder, books = Path(place, "runs"), Path(place, "books")
        model = processes.Process(target=serve, args=(listener, books), daemon=True)
        model.start()
        try:
            alone, seconds = trial(
                options, f"http://127.0.0.1:{listener.getsockname()[1]}/v1", folder
            )
            used = resource.getrusage(resource.RUSAGE_CHILDREN)  # the server has not ended yet
        finally:
            model.kill()
            model.join()
        print(
            f"{len(seconds)} runs of {options.tenants} tenants, with {options.kills} kills. The "
            f"replicas used {used.ru_utime + used.ru_stime:.0f} s of CPU."
        )
        slow = f"small runs over {MOST_SLOWDOWN:g} times their time alone"
        faults = {slow: too_slow(alone, seconds), **audit(folder, books)}
    for fault, count in faults.items():
        print(f"{count:6}  {fault}")
    return any(faults.values())


if __name__ == "__main__":
    sys.exit(main())

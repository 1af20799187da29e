"""Compare the staleness policies and the paper's modes, on the race's world and server model.

It runs the real runtime on a virtual clock with no HTTP, so a run takes seconds and the client's
CPU time does not count. Each line has the medians over the seeds, and their spread.
"""

from __future__ import annotations

import argparse
import heapq
import json
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import attrs
import race
import trio

from flashevolve import Reply, Request
from flashevolve.adapters.gepa import prepare
from flashevolve.adapters.gepa.paper.config import PUBLISHED
from flashevolve.errors import TransientError
from flashevolve.policies import Adaptive, Full, Guarded, Reflective, Reordering, Speculation
from flashevolve.testing import simulate

PAPER = {**PUBLISHED, "proposers": 24, "max_live": 25, "validators": 8, "staleness": Full()}

# The default search under each staleness policy. `default` is `Reflective`.
POLICIES: dict[str, dict[str, Any]] = {
    "default": {},
    "full": {"staleness": Full()},
    "guarded": {"staleness": Guarded(max_gap=0)},
    "serial": {"staleness": None, "max_live": 1},
}
# The others are the paper's search, with these changes to its defaults.
VARIANTS: dict[str, dict[str, Any]] = {
    **POLICIES,
    "paper": {},
    "sync": PUBLISHED,
    "paper-full": PAPER,
    "paper-guarded": {**PAPER, "staleness": Guarded()},
    "paper-all": {
        **PAPER,
        "staleness": Reflective(group=4),
        "speculation": Speculation(rollout=0.25, evaluation=0.25),
        "reordering": Reordering(),
        "control": Adaptive(),
    },
}
TICK_SECONDS = 0.2


class Finish:
    """Stands in for the asyncio future that the GPU model completes."""

    def __init__(self) -> None:
        self.event, self.abandoned = trio.Event(), False

    def cancelled(self) -> bool:
        return self.abandoned

    def done(self) -> bool:
        return self.abandoned or self.event.is_set()

    def set_result(self, _: None) -> None:
        self.event.set()


class VirtualServer:
    """Serves the race's model as a backend, on trio's clock."""

    endpoint, speed = "virtual", 1.0

    def __init__(self, backend: str) -> None:
        import server  # not before WORLD_SEED is set
        import world

        self.server, self.world, self.rng = server, world, random.Random(world.SEED)
        clock: Any = self
        self.model: Any = server.Gpu(clock) if backend == "gpu" else server.Api(clock)
        self.books = server.Books(300)

    def now(self) -> float:
        return trio.current_time()

    async def open(self) -> None:
        if isinstance(self.model, self.server.Gpu) and not self.model.steps:
            trio.lowlevel.spawn_system_task(self._step)

    async def aclose(self) -> None:
        pass

    async def _step(self) -> None:
        while True:
            await trio.sleep(TICK_SECONDS)
            self.model.catch_up()

    async def complete(self, request: Request) -> Reply:
        messages = [dict(message) for message in request.messages]
        *prefix, fresh = (len(message["content"]) // 4 for message in messages)
        finish: Any = Finish()
        job = self.server.Job(self.world.respond(messages, self.rng), sum(prefix), fresh, 0, finish)
        if wait := self.model.refusal(job):
            raise TransientError("rate limit reached", retry_after=wait, overloaded=True)
        await self._serve(job)
        self.books.finish(job.reply, messages, self.now(), self.model.tokens)
        return Reply(job.reply.text, "stop", job.context, job.reply.tokens)

    async def _serve(self, job: Any) -> None:
        if isinstance(self.model, self.server.Api):
            self.model.tokens += job.reply.tokens
            writing = job.reply.tokens / self.server.API_TOKENS_PER_S
            await trio.sleep(self.server.API_FIRST_TOKEN_S + writing)
            return
        heapq.heappush(self.model.waiting, (0, next(self.model.order), job))
        try:
            await job.done.event.wait()
        finally:
            job.done.abandoned = True
            self.model._release(job)


def run(variant: str, seed: int, options: argparse.Namespace) -> race.Figures:
    os.environ["WORLD_SEED"] = str(seed)
    backend = VirtualServer(options.backend)
    world = backend.world
    rows = world.rows("train", 150), world.rows("val", 300)
    job = prepare(
        {"prompt": world.SEED_PROMPT},
        *rows,
        task_lm=backend,
        search="lessons" if variant in POLICIES else "paper",
        max_minutes=options.minutes,
        seed=seed,
    )
    job = attrs.evolve(job, workflow=attrs.evolve(job.workflow, **VARIANTS[variant]))
    result = simulate(job, seed=seed).result
    if result.stop_reason not in ("minutes", "finished"):
        raise RuntimeError(f"{variant} stopped early on seed {seed}: {result.detail}")
    totals = {"s": result.seconds, "tokens": backend.model.tokens, "curve": backend.books.curve}
    return race.figures({**backend.books.counts, **totals}, race.TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("variants", nargs="*", help=f"default: all of {', '.join(VARIANTS)}")
    add("--backend", choices=["gpu", "api"], default="gpu")
    add("--minutes", type=float, default=10, help="simulated minutes for each run")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    add("--jobs", type=race.positive, default=1)
    options = parser.parse_args()
    if unknown := set(options.variants) - set(VARIANTS):
        parser.error(f"no variant {unknown.pop()}; choose from {', '.join(VARIANTS)}")
    # A process for each run, since the world reads its seed on import.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, max_tasks_per_child=1) as processes:
        runs = {
            variant: [processes.submit(run, variant, seed, options) for seed in options.seeds]
            for variant in options.variants or VARIANTS
        }
        for variant, futures in runs.items():
            figures = race.summary([future.result() for future in futures], options.seeds)
            print(json.dumps({"variant": variant, **figures}), flush=True)


if __name__ == "__main__":
    main()

"""Runs real jobs on a virtual clock, with seeded scheduling, long-tailed latencies and faults."""

from __future__ import annotations

import contextvars
import functools
import math
import queue
import random
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import attrs
import trio
import trio.testing
from trio._core import _run as scheduler

from flashevolve.backend import Message, Reply, Request
from flashevolve.budget import Budget
from flashevolve.context import Context
from flashevolve.errors import ConfigError, RunFailed, TransientError
from flashevolve.events import Event
from flashevolve.items import Commit, Drop, Item, Outcome, Work
from flashevolve.log.codec import HEADER
from flashevolve.log.files import LOG_NAME, Cursor, Folder, Memory, make_private, open_privately
from flashevolve.log.loading import stop_if_loading
from flashevolve.models.model import Model, function_backend
from flashevolve.result import Result
from flashevolve.runtime import replaying
from flashevolve.runtime.job import Job
from flashevolve.runtime.running import start_on
from flashevolve.usercode import CallCancelled, LocalChannel, current_channel, settle, without_exit
from flashevolve.values import Json
from flashevolve.workflow import AdmissionContext, Stage, StalenessPolicy, Workflow

# Blocking user code, for which the virtual clock stands still


class _Batch:
    """The requests that code made before it waited for one. They are sent together."""

    def __init__(self) -> None:
        self.asked: list[tuple[Json, Future[Reply]]] = []
        self.settled = threading.Event()


class _Lockstep:
    def __init__(self, channel: LocalChannel) -> None:
        self.closed = channel.closed
        self.news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._batch, self._lock = _Batch(), threading.Lock()

    def ask(self, request: Json) -> Future[Reply]:
        with self._lock:
            answer = _Answer(self, self._batch)
            self._batch.asked.append((request, answer))
        return answer

    def hand_over(self, batch: _Batch) -> None:
        with self._lock:
            if batch is self._batch:
                self._batch = _Batch()
                self.news.put(batch)


class _Answer(Future[Reply]):
    def __init__(self, lockstep: _Lockstep, batch: _Batch) -> None:
        super().__init__()
        self._lockstep, self._batch = lockstep, batch
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Reply:
        self._lockstep.hand_over(self._batch)
        self._batch.settled.wait()
        return super().result()

    def add_done_callback(self, fn: Callable[[Future[Reply]], object]) -> None:
        self._lockstep.hand_over(self._batch)
        super().add_done_callback(fn)


async def in_lockstep(channel: LocalChannel, function: Callable[..., Any], *args: Any) -> Any:
    """Run a function in a thread that may block on a model, but never runs beside trio."""
    lockstep, context = _Lockstep(channel), contextvars.copy_context()
    context.run(current_channel.set, lockstep)
    guarded = functools.partial(context.run, without_exit, function, *args)
    trio.lowlevel.start_thread_soon(guarded, lockstep.news.put)
    try:
        while isinstance(news := lockstep.news.get(), _Batch):  # with no checkpoint
            async with trio.open_nursery() as nursery:
                for request, future in news.asked:
                    nursery.start_soon(settle, channel, request, future)
            await trio.lowlevel.checkpoint_if_cancelled()
            news.settled.set()
    except BaseException:
        channel.closed.set()
        while isinstance(news, _Batch):  # until the thread has unwound
            _refuse(news)
            news = lockstep.news.get()
        raise
    return news.unwrap()[0]


def _refuse(batch: _Batch) -> None:
    for _, future in batch.asked:
        if not future.done():
            future.set_exception(CallCancelled())
    batch.settled.set()


# The simulation


T = TypeVar("T")

_scheduler_lock = threading.RLock()


@attrs.frozen
class Simulation:
    """A finished simulation. `requests` has every request that a model answered, by role."""

    result: Result
    log: bytes = attrs.field(repr=False)
    requests: Sequence[tuple[str, Request]] = attrs.field(repr=False)
    _job: Job = attrs.field(repr=False)

    @property
    def events(self) -> list[Event]:
        return [event for record in Cursor(Memory(self.log)).records() for event in record]

    @property
    def records(self) -> int:
        return self.log.count(b"\n") - 1

    def cut(self, records: int) -> bytes:
        """Return the log as a crash after so many records would leave it, for `resume=`."""
        return HEADER + b"".join(self.log.splitlines(keepends=True)[1 : records + 1])

    def replay(self) -> replaying.Replayed:
        """Replay the log, raising `ReplayDiverged` if the workflow or its policies are not pure."""
        return trio.run(replaying.check, Cursor(Memory(self.log)).records(), self._job.workflow)

    def save(self, run_dir: Folder) -> None:
        """Write a new run folder, for `flashevolve show`."""
        make_private(Path(run_dir))
        with open(Path(run_dir, LOG_NAME), "xb", opener=open_privately) as file:
            file.write(self.log)


def simulate(
    job: Job,
    *,
    seed: int = 0,
    latency: float = 1.0,
    spread: float = 1.0,
    faults: float = 0.0,
    resume: bytes = b"",
) -> Simulation:
    """Run a job whose models are plain functions. The same arguments give the same log.

    Each model request and call of user code takes a log-normal time, with the median `latency`
    and the sigma `spread`. The share `faults` of requests fails and is retried. A model that is
    a `Backend` keeps its own time. Nothing is written, and a run that stops on an error returns.
    """
    stop_if_loading()
    if not (latency > 0 and spread >= 0 and 0 <= faults <= 1):
        raise ConfigError(
            "simulate needs latency above 0, spread of 0 or more and faults in 0 to 1"
        )
    world = _World(random.Random(seed), latency, spread, faults)
    models = {role: world.simulated(role, model) for role, model in job.models.items()}
    simulated, storage = attrs.evolve(job, models=models, run_dir=None), Memory(resume)

    async def main() -> Result:
        async with trio.open_nursery() as nursery:
            try:
                return await (await start_on(nursery, simulated, storage, world.run_code)).wait()
            except RunFailed as failure:
                result: Result = failure.result
                return result
            except Exception as error:
                refusal = error
        raise refusal

    return Simulation(run_seeded(main, seed), bytes(storage.data), world.requests, job)


def run_seeded(main: Callable[[], Awaitable[T]], seed: int) -> T:
    """Run on a virtual clock and a seeded scheduler, by hooks that trio keeps for hypothesis."""
    with _scheduler_lock:
        before = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()
        vars(scheduler)["_ALLOW_DETERMINISTIC_SCHEDULING"] = True
        scheduler._r.seed(seed)
        try:
            return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        finally:
            vars(scheduler)["_ALLOW_DETERMINISTIC_SCHEDULING"] = before[0]
            scheduler._r.setstate(before[1])


@attrs.define
class _World:
    rng: random.Random
    latency: float
    spread: float
    faults: float
    requests: list[tuple[str, Request]] = attrs.Factory(list)

    async def run_code(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run user code after a delay, in lockstep so that the clock cannot jump past it."""
        await trio.sleep(self.latency * math.exp(self.rng.gauss(0, self.spread)))
        channel = current_channel.get()
        if isinstance(channel, LocalChannel):
            result = await in_lockstep(channel, function, *args)
        else:
            result = function(*args)
        return await result if hasattr(result, "__await__") else result

    def simulated(self, role: str, model: Model) -> Model:
        if isinstance(model.source, str):
            raise ConfigError(f"to simulate, give the {role} model as a function, not a name")
        inner = model.source
        if callable(inner):
            inner = function_backend(inner, self.run_code)
        return attrs.evolve(model, source=_Faulty(role, inner, self))


class _Faulty:
    def __init__(self, role: str, inner: Any, world: _World) -> None:
        self._role, self._inner, self._world = role, inner, world
        self.endpoint, self.open, self.aclose = inner.endpoint, inner.open, inner.aclose
        self.ignores_max_tokens = getattr(inner, "ignores_max_tokens", False)
        self.default_max_tokens = getattr(inner, "default_max_tokens", None)

    @property
    def takes_tools(self) -> bool:
        return getattr(self._inner, "takes_tools", False)

    async def complete(self, request: Request) -> Reply:
        if self._world.rng.random() < self._world.faults:
            await trio.lowlevel.checkpoint()
            raise TransientError("simulated fault")
        reply: Reply = await self._inner.complete(request)
        self._world.requests.append((self._role, request))
        return reply


# A small job with no model. Its prompt is a list of rules, each of which solves a row.


_ROWS = 8


def toy_job(staleness: StalenessPolicy | None = None, *, metric_calls: int = 120) -> Job:
    """Make a job for `simulate`, with stale items, and members that are published and retracted."""
    workflow = Toy(seed={"prompt": "Answer."}, staleness=staleness, max_live=6)
    return Job(workflow, {"model": Model(_model)}, budget=Budget(metric_calls=metric_calls))


@attrs.frozen(kw_only=True)
class Toy(Workflow):
    def stages(self) -> Sequence[Stage]:
        # Proposing costs a metric call, so that the budget ends a run that validates nothing.
        return [
            Stage(propose, name="propose", workers=3, cost=1),
            Stage(validate, name="validate", cost=_ROWS),
        ]

    def repair_stage(self) -> Stage:
        return Stage(repair, name="repair")

    def admit(self, state: None, opening: AdmissionContext) -> Work:
        head = opening.pool.head
        return Work(parents=[head.serial], data=head.artifact["prompt"])


async def propose(ctx: Context, item: Item) -> Outcome:
    request = f"{item.data}\nimprove {ctx.random.getrandbits(32)}"
    return Work(artifact={"prompt": (await ctx.complete("model", request, metric_call=True)).text})


async def validate(ctx: Context, item: Item) -> Outcome:
    async def score(branch: Context, row: int) -> float:
        reply = await branch.complete("model", f"{_prompt(item)}\nsolve {row}", metric_call=True)
        return float(reply.text == "right")

    scores: dict[int, float] = {}
    async with ctx.fan_out(score, range(_ROWS)) as results:
        async for row, result in results:
            scores[row] = result
            if len(scores) == _ROWS // 2 and any(scores.values()):
                ctx.publish(scores)
    if item.parents and sum(scores.values()) / _ROWS < ctx.pool().best.mean:
        return Drop("it scores under the best member")
    return Commit(scores)


async def repair(ctx: Context, item: Item) -> Outcome:
    head = ctx.pool().head
    request = "\n".join([head.artifact["prompt"], *map(_prompt, item.sources), "combine"])
    reply = await ctx.complete("model", request)
    return Work(artifact={"prompt": reply.text}, parents=[head.serial])


def _prompt(item: Item) -> str:
    return item.candidate["prompt"]


def _model(messages: Sequence[Message]) -> str:
    *lines, order = messages[-1]["content"].split("\n")
    verb, _, argument = order.partition(" ")
    if verb == "solve":
        return "right" if f"rule {argument}" in lines else "wrong"
    if verb == "improve":
        rng = random.Random(argument)
        lines = [line for line in lines if rng.random() < 0.75]
        lines += [f"rule {rng.randrange(_ROWS)}", f"note {argument}"]
    return "\n".join(dict.fromkeys(lines))

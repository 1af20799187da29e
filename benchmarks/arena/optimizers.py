"""Runs gepa or FlashEvolve against the server, and returns the prompts that it would hand over."""

from __future__ import annotations

import contextlib
import io
import types
from collections.abc import Sequence
from typing import Any

import attrs
import trio
from gepa.api import optimize
from gepa.core.adapter import EvaluationBatch
from gepa.strategies.proposal_sampling import IndependentSampling
from servers import Server
from worlds import Messages, Row

from flashevolve import Reply, Request
from flashevolve.adapters.gepa import prepare
from flashevolve.testing import simulate

TICK_SECONDS = 0.2
# Arguments of `prepare`. `whole` also has each rewrite judged whole, never split.
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "whole": {},
    "sync": {"staleness": "sync"},
    "paper": {"search": "paper"},
}

Candidate = dict[str, str]
Batch = EvaluationBatch[dict[str, str], str]


class BlockingModel:
    """Serves gepa, which sends a whole batch at once and waits for all of it."""

    def __init__(self, server: Server) -> None:
        self.server = server

    def __call__(self, messages: str | Messages) -> str:
        return self.batch_complete([messages])[0]

    def batch_complete(self, requests: Sequence[str | Messages], **_: object) -> list[str]:
        jobs = [self.server.submit([{"content": r}] if isinstance(r, str) else r) for r in requests]
        self.server.advance()
        return [job.reply.text for job in jobs]


class Adapter:
    """Scores all the candidates of a gepa step in one batch."""

    propose_new_texts = None

    def __init__(self, server: Server) -> None:
        self.model, self.world = BlockingModel(server), server.world

    def evaluate(
        self, batch: list[Row], candidate: Candidate, capture_traces: bool = False
    ) -> Batch:
        return self.batch_evaluate([(candidate, batch)])[0]

    def batch_evaluate(self, items: Sequence[tuple[Candidate, list[Row]]]) -> list[Batch]:
        requests = [
            [{"content": "\n\n".join(candidate.values())}, {"content": row["input"]}]
            for candidate, rows in items
            for row in rows
        ]
        replies = iter(self.model.batch_complete(requests))
        return [self._scored(rows, [next(replies) for _ in rows]) for _, rows in items]

    def make_reflective_dataset(
        self, candidate: Candidate, batch: Batch, components: list[str]
    ) -> dict[str, Any]:
        return dict.fromkeys(components, batch.trajectories)

    def _scored(self, rows: list[Row], replies: list[str]) -> Batch:
        scores, traces = [], []
        for row, reply in zip(rows, replies, strict=True):
            score, feedback = self.world.judge(row, reply)
            scores.append(score)
            traces.append({"Inputs": row["input"], "Outputs": reply, "Feedback": feedback})
        return EvaluationBatch(replies, scores, traces)


class Backend:
    """Serves FlashEvolve, and keeps the server's clock in step with trio's."""

    endpoint = "virtual"

    def __init__(self, server: Server) -> None:
        self.server, self.is_ticking = server, False

    async def open(self) -> None:
        if not self.is_ticking:
            self.is_ticking = True
            trio.lowlevel.spawn_system_task(self._tick)

    async def aclose(self) -> None:
        pass

    async def complete(self, request: Request) -> Reply:
        done = trio.Event()
        job = self.server.submit(request.messages, done.set)
        try:
            await done.wait()
        finally:
            self.server.release(job)
        return Reply(job.reply.text, "stop", job.context, job.reply.tokens)

    async def _tick(self) -> None:
        while True:
            await trio.sleep(TICK_SECONDS)
            self.server.advance(trio.current_time())


def run_gepa(
    server: Server, job: dict[str, Any], proposals: int = 1, minibatch: int | None = None
) -> Candidate:
    """Run the gepa package. With a minibatch size, it also always takes the best parent."""
    options: dict[str, Any] = {
        "adapter": Adapter(server),
        "reflection_lm": BlockingModel(server),
        "cache_evaluation": False,
        "sampling_strategy": IndependentSampling(proposals),
        "logger": types.SimpleNamespace(log=lambda _: None),
    }
    if minibatch:
        options["reflection_minibatch_size"] = minibatch
        options["candidate_selection_strategy"] = "current_best"
    with contextlib.redirect_stdout(io.StringIO()):
        result: Any = optimize(**job, **options)
    return dict(result.best_candidate)


def run_flashevolve(server: Server, job: dict[str, Any], variant: str = "default") -> Candidate:
    """Run the real runtime on a virtual clock."""
    options = VARIANTS[variant]
    prepared = prepare(**job, task_lm=Backend(server), evaluator=server.world.judge, **options)
    if variant == "whole":
        unsplit: dict[str, Any] = {"whole": tuple(job["seed_candidate"])}
        prepared = attrs.evolve(prepared, workflow=attrs.evolve(prepared.workflow, **unsplit))
    result = simulate(prepared, seed=job["seed"], latency=1e-4, spread=0).result
    if result.stop_reason == "error":
        raise RuntimeError(result.detail)
    return dict(result.best)


def run_entrant(entrant: str, server: Server, job: dict[str, Any]) -> Candidate:
    """Run `gepa`, `gepa-PROPOSALS`, `gepa-PROPOSALS-MINIBATCH`, or `flashevolve-VARIANT`."""
    name, *settings = entrant.split("-")
    if name == "gepa":
        return run_gepa(server, job, *map(int, settings))
    return run_flashevolve(server, job, *settings)

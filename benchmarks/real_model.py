"""Compare FlashEvolve with the gepa package on a real local model, in equal time or metric calls.

Both get the same split, seed prompt, metric and batching backend, and gepa sends each batch at
once. It checks its budget only between iterations, so it gets somewhat more. Each winner is then
scored on the held-out rows. Each seed gets a JSON line, and the last line has the medians.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import gepa.api
import race
import trio
from gepa.adapters.default_adapter.default_adapter import DefaultAdapter, EvaluationResult
from gepa.utils.stop_condition import TimeoutStopCondition

from flashevolve import Model, Request, data
from flashevolve.adapters.gepa import optimize
from flashevolve.adapters.models.local_backend import LocalBackend

REPLY_TOKENS, PEER_REFLECTION_TOKENS = 10, 120

Metric = Callable[[data.Row, str], tuple[float, str]]


class Peer:
    """Wraps the local backend as the blocking model that gepa expects."""

    def __init__(self, name: str, seed: int) -> None:
        self.backend, self.seeds = LocalBackend(name), itertools.count(1000 * seed)

    def __call__(self, prompt: Any) -> str:
        messages = ({"role": "user", "content": prompt},)
        request = Request(messages, PEER_REFLECTION_TOKENS, 0.7, next(self.seeds))
        return trio.run(self._complete, [request])[0]

    def batch_complete(self, chats: Sequence[Any], **_: object) -> list[str]:
        return trio.run(self._complete, [Request(tuple(chat), REPLY_TOKENS) for chat in chats])

    async def _complete(self, requests: Sequence[Request]) -> list[str]:
        texts = [""] * len(requests)

        async def one(index: int) -> None:
            texts[index] = (await self.backend.complete(requests[index])).text

        await self.backend.open()
        async with trio.open_nursery() as nursery:
            for index in range(len(requests)):
                nursery.start_soon(one, index)
        return texts


def run_gepa(options: argparse.Namespace, job: dict[str, Any], peer: Any, metric: Metric) -> str:
    def evaluate(row: Any, reply: str) -> EvaluationResult:
        return EvaluationResult(*metric(row, reply))

    evaluator: Any = evaluate
    adapter: Any = DefaultAdapter(peer, evaluator)
    adapter._lm = peer  # so that it sends each batch at once
    stop = None if options.metric_calls else TimeoutStopCondition(options.minutes * 60)
    with contextlib.redirect_stdout(sys.stderr):
        result: Any = gepa.api.optimize(
            **job, adapter=adapter, reflection_lm=peer, stop_callbacks=stop
        )
    return str(result.best_candidate["prompt"])


def contest(options: argparse.Namespace, seed: int) -> dict[str, float]:
    dataset = data.load(options.data, seed=seed)
    _, metric = data.choose_metric(None, dataset)
    assert callable(metric)  # only a rubric or a score range gives another kind
    peer = Peer(options.model, seed)
    job: dict[str, Any] = {
        "seed_candidate": {"prompt": options.prompt},
        "trainset": dataset.train,
        "valset": dataset.val,
        "max_metric_calls": options.metric_calls,
        "seed": seed,
    }

    @functools.cache
    def held_out(prompt: str) -> float:
        system = {"role": "system", "content": prompt}
        chats = [[system, {"role": "user", "content": row["input"]}] for row in dataset.test]
        replies = zip(dataset.test, peer.batch_complete(chats), strict=True)
        return statistics.fmean(metric(row, reply)[0] for row, reply in replies)

    figures = {"seed prompt": held_out(options.prompt)}  # which also loads the model
    if not options.skip_peer:
        began = time.monotonic()
        theirs = run_gepa(options, job, peer, metric)
        figures |= {"gepa seconds": time.monotonic() - began, "gepa": held_out(theirs)}
    model = Model(f"local/{options.model}")
    ours = optimize(
        **job,
        task_lm=attrs.evolve(model, max_tokens=REPLY_TOKENS),
        evaluator=metric,
        reflection_lm=model,
        search=options.search,
        max_minutes=None if options.metric_calls else options.minutes,
    )
    return figures | {
        "flashevolve seconds": ours.run.seconds,
        "flashevolve metric calls": ours.run.metric_calls,
        "flashevolve": held_out(ours.best_candidate["prompt"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="examples with short answers, such as examples/reviews.csv")
    add("--prompt", default="Classify the review.")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=float, default=1.25, help="for each run")
    budget.add_argument("--metric-calls", type=race.positive, help="for each run, with no clock")
    add("--skip-peer", action="store_true", help="run only FlashEvolve")
    add("--search", choices=["lessons", "paper"], help="in place of FlashEvolve's default")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    options = parser.parse_args()
    runs = []
    for seed in options.seeds:
        runs.append(contest(options, seed))
        print(
            json.dumps({"seed": seed, **{k: round(v, 3) for k, v in runs[-1].items()}}), flush=True
        )
    print(json.dumps({key: round(statistics.median(r[key] for r in runs), 3) for key in runs[0]}))


if __name__ == "__main__":
    main()

"""A CPU-heavy metric in one process, in two, and on a real Ray cluster of two one-CPU nodes.

    python benchmarks/cluster.py [--calls 200] [--work 0.5] [--skip-timing]

Then a run that loses a node half-way, finishes and replays. The models answer at once. Times
cover the whole run, with attaching and starting workers, but not the start of the cluster.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import cluster_nodes

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters import gepa
from flashevolve.adapters.executors import Processes, Ray
from flashevolve.usercode import Executor


@attrs.frozen
class Heavy:
    """A fixed number of steps of pure Python, so a busy core cannot make it cheaper."""

    steps: int

    def __call__(self, row: Any, reply: str) -> tuple[float, str]:
        state = 1
        for _ in range(self.steps):
            state = state * 48271 % 2147483647
        return score_of(reply), f"state {state}"

    @classmethod
    def taking(cls, seconds: float) -> Heavy:
        since = time.process_time()
        cls(2_000_000)(None, "0")
        return cls(int(2_000_000 * seconds / (time.process_time() - since)))


def score_of(reply: str) -> float:
    return 1 - 1 / (2 + int(reply))


def search(metric: Heavy, calls: int, executor: Executor | None, folder: Path) -> fe.Job:
    """Each new prompt is a higher number, which scores better, so the budget is used."""
    numbers = itertools.count(1)
    rows = [{"input": f"question {n}", "answer": "?"} for n in range(10)]
    job = gepa.prepare(
        {"prompt": "0"},
        rows[:6],
        rows[6:],
        task_lm=lambda messages: messages[0]["content"],
        reflection_lm=lambda prompt: f"```\n{next(numbers)}\n```",
        evaluator=metric,
        search="paper",
        max_metric_calls=calls,
        run_dir=folder,
    )
    # More threads would only slow the baseline, by contending for the interpreter.
    return attrs.evolve(job, executor=executor, max_threads=1)


def metric_results(folder: Path) -> Sequence[ev.CodeCalled]:
    return [each for each in fe.History(folder).events() if isinstance(each, ev.CodeCalled)]


def calls_per_second(name: str, job: fe.Job, baseline: float | None = None) -> float:
    assert job.run_dir is not None
    since = time.perf_counter()
    fe.run(job)
    seconds, calls = time.perf_counter() - since, metric_results(job.run_dir)
    rate, at_once = len(calls) / seconds, sum(each.seconds for each in calls) / seconds
    speed = f"{rate / (baseline or rate):.2f}x"
    print(f"{name:<14} {len(calls)} calls in {seconds:5.1f} s, {at_once:.2f} at once  {speed}")
    return rate


@attrs.frozen
class Loss:
    calls_before: int
    calls: int
    failed: int
    wrong: int
    stop_reason: str | None
    replayed: int


def lose_a_node(job: fe.Job, nodes: cluster_nodes.Nodes, after: int) -> Loss:
    """The node is killed once there have been `after` calls, and both nodes have one in hand."""
    assert job.run_dir is not None
    with fe.Host() as host:
        run, before = host.start(job), 0
        for event in run.events():
            before += isinstance(event, ev.CodeCalled)
            if before >= after and sum(age > 0.02 for age in run.call_ages()) >= 2:
                nodes.lose_second()
                break
        result = run.wait()
    calls, events = metric_results(job.run_dir), fe.History(job.run_dir).events()
    return Loss(
        calls_before=before,
        calls=len(calls),
        failed=sum(isinstance(each, ev.Failed) for each in events),
        wrong=sum(not each.value or each.value[0] != score_of(each.request[-1]) for each in calls),
        stop_reason=result.stop_reason,
        replayed=fe.replay(job.run_dir).calls,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200, help="the budget of each run")
    parser.add_argument("--work", type=float, default=0.5, help="CPU seconds for one call")
    parser.add_argument("--skip-timing", action="store_true", help="only lose the node")
    options = parser.parse_args()
    if not cluster_nodes.isolated():
        if not cluster_nodes.can_isolate():
            raise SystemExit(cluster_nodes.NEEDS)
        command = cluster_nodes.in_isolation([sys.executable, *sys.argv])
        os.execvp(command[0], command)
    metric = Heavy.taking(options.work)
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())

        def job(executor: Executor | None, calls: int = options.calls) -> fe.Job:
            return search(metric, calls, executor, next(folders))

        if not options.skip_timing:
            baseline = calls_per_second("one process", job(None))
            calls_per_second("Processes(2)", job(Processes(2)), baseline)
        with cluster_nodes.two_nodes() as nodes:
            if not options.skip_timing:
                calls_per_second("Ray, two nodes", job(Ray(nodes.address)), baseline)
            print(lose_a_node(job(Ray(nodes.address), 40), nodes, after=16))


if __name__ == "__main__":
    main()

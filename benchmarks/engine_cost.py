"""Measure the engine's CPU time for each call, with no search and no HTTP in the way.

    python benchmarks/engine_cost.py [--against PYTHON] [--calls 1200] [--rounds 25]

A two-stage workflow validates on 300 rows, on a virtual clock, with a real log file. It uses only
the public interface, so --against can name a Python that has another release. The two then take
short turns, and are compared turn by turn, since a shared machine's speed drifts.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs
import trio
import trio.testing

import flashevolve as fe

ROWS = 300


class Scripted:
    """Answers after about a second, and never twice alike."""

    endpoint = "scripted"

    def __init__(self) -> None:
        self.rng = random.Random(0)

    async def open(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def complete(self, request: fe.Request) -> fe.Reply:
        await trio.sleep(self.rng.lognormvariate(0, 0.7))
        text = f"{'Working through it step by step. ' * 12}{self.rng.random()}"
        return fe.Reply(text, prompt_tokens=500, completion_tokens=100)


@attrs.frozen(kw_only=True)
class Reword(fe.Workflow):
    def stages(self) -> Sequence[fe.Stage]:
        return [fe.Stage(self.propose), fe.Stage(self.validate, cost=ROWS)]

    async def propose(self, ctx: fe.Context, item: fe.Item) -> fe.Work:
        reply = await ctx.complete("task", f"Reword this: {item.data['prompt']}")
        return fe.Work(artifact={"prompt": reply.text})

    async def validate(self, ctx: fe.Context, item: fe.Item) -> fe.Commit:
        assert item.artifact
        system = {"role": "system", "content": item.artifact["prompt"]}

        async def score(branch: fe.Context, row: int) -> float:
            question = {"role": "user", "content": f"{'Some detail. ' * 40}{row}"}
            reply = await branch.complete("task", [system, question], metric_call=True)
            return float(reply.text.rpartition(" ")[2])

        return fe.Commit(dict(enumerate(await ctx.map(score, range(ROWS)))))


def run(calls: int, folder: Path) -> fe.Result:
    workflow, budget = Reword(seed={"prompt": "Answer."}), fe.Budget(metric_calls=calls)
    job = fe.Job(workflow, {"task": Scripted()}, budget=budget, run_dir=folder)

    async def main() -> fe.Result:
        async with trio.open_nursery() as nursery:
            started = await fe.start(nursery, job)
            clock.autojump_threshold = 0  # any sooner, it would spin while the log is opened
        return await started.wait()

    clock = trio.testing.MockClock()
    return trio.run(main, clock=clock)


def one_round(calls: int) -> dict[str, float]:
    replay = fe.replay  # its import is no cost of a call
    with tempfile.TemporaryDirectory() as scratch:
        folder, began = Path(scratch), time.process_time()
        result = run(calls, folder)
        ran = time.process_time()
        assert result.stop_reason == "max_metric_calls", result.detail
        replay(folder)
        totals = {
            "microseconds to run": 1e6 * (ran - began),
            "microseconds to replay": 1e6 * (time.process_time() - ran),
            "bytes of log": (folder / "events.jsonl").stat().st_size,
        }
    return {name: total / result.model_calls for name, total in totals.items()}


def rounds_in(python: str, calls: int) -> Iterator[dict[str, float]]:
    """Yield rounds from one process, which is idle between them. The first only warms it up."""
    command = [python, __file__, "--serve", f"--calls={calls}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        for number in itertools.count():
            child.stdin.write(b"\n")
            child.stdin.flush()
            if not (line := child.stdout.readline()):
                sys.exit(f"{python} failed; check that it has flashevolve installed")
            if number:
                yield json.loads(line)


def quartiles(values: Iterable[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--against", metavar="PYTHON", help="a Python that has another release")
    add("--calls", type=int, default=1200, help="metric calls in each round")
    add("--rounds", type=int, default=25)
    add("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("give at least two rounds, since each figure has quartiles")
    if options.serve:
        for _ in sys.stdin:
            print(json.dumps(one_round(options.calls)), flush=True)
        return
    sides = [rounds_in(each, options.calls) for each in (sys.executable, options.against) if each]
    turns = [[next(side) for side in sides] for _ in range(options.rounds)]
    print("For each call, the median and the quartiles")
    for name in turns[0][0]:
        line = f"{name}: {quartiles((turn[0][name] for turn in turns), 0)}"
        if options.against:
            line += f"; the other {quartiles((other[name] for _, other in turns), 0)}"
            line += f"; ratio {quartiles((a[name] / b[name] for a, b in turns), 2)}"
        print(line)


if __name__ == "__main__":
    main()

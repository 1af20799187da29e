"""The jobs of the scaling benchmarks, and a way to run them on a virtual clock.

The scripted model costs a few microseconds, so the time measured is the runtime's. It never stops
learning: each reflection adds a line to the prompt and the oldest lines go, and newer lines score a
little higher. So prompts keep changing at a steady length, and the pool keeps growing.
"""

from __future__ import annotations

import concurrent.futures
import math
import multiprocessing
import random
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import trio
import trio.testing

import flashevolve as fe
from flashevolve.adapters.gepa import prepare
from flashevolve.adapters.gepa.paper.workflow import Gepa
from flashevolve.metrics.base import PureMetric

T = TypeVar("T")

LESSON = re.compile(r"\[lesson (\d+)\.\w+\][^\n]*")
KEPT_LESSONS = 20
WORKING = "Working through it step by step. " * 12


class Scripted:
    """Replies take a log-normal time with a median of a second, and no two are alike."""

    endpoint = "scripted"

    def __init__(self, name: str = "") -> None:
        self.rng = random.Random(0)

    async def open(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def complete(self, request: fe.Request) -> fe.Reply:
        await trio.sleep(math.exp(self.rng.gauss(0, 0.7)))
        return self.reply_to(request)

    def reply_to(self, request: fe.Request) -> fe.Reply:
        prompt, *question = (message["content"] for message in request.messages)
        if not question:
            return fe.Reply(self._reflection(prompt), prompt_tokens=2000, completion_tokens=500)
        last = prompt[-100:]
        luck = zlib.crc32(f"{last}{question[0][-20:]}".encode()) * 2654435761 % 1009 / 1009
        level = int(found[1]) if (found := LESSON.search(last)) else 0
        text = f"{request.seed} {WORKING}{(level + 8 * luck) / 1e5}"
        return fe.Reply(text, prompt_tokens=500, completion_tokens=100)

    def _reflection(self, prompt: str) -> str:
        known = {found[0]: int(found[1]) for found in LESSON.finditer(prompt)}
        level, name = 1 + max(known.values(), default=0), self.rng.getrandbits(40)
        lines = sorted(known, key=known.__getitem__)[1 - KEPT_LESSONS :]
        new = f"[lesson {level}.{name:x}] Keep this in mind whenever it applies."
        return "\n".join(["```", "Answer the question.", *lines, new, "```"])


@attrs.frozen
class LastWord(PureMetric):
    """Reads the score off the reply. Like a built-in metric, it needs no thread and no record."""

    def _score(self, row: Any, reply: str) -> tuple[float, str]:
        return float(reply.rpartition(" ")[2]), "It could be better."


def rows(split: str, count: int) -> list[dict[str, Any]]:
    detail = "Some detail. " * 40
    return [{"input": f"{detail}question {split}-{n}", "answer": "right"} for n in range(count)]


def install_provider(folder: Path) -> None:
    """With `folder` on the path, `scripted/NAME` names the model, so `flashevolve resume` works."""
    (package := folder / "scripted-0.dist-info").mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Name: scripted\nVersion: 0\n")
    entry = "[flashevolve.providers]\nscripted = scale_jobs:Scripted\n"
    (package / "entry_points.txt").write_text(entry)
    sys.path.append(str(folder))


def gepa_job(run_dir: Path, calls: int, validation_rows: int = 300) -> fe.Job:
    """Build a job of the paper's search, which goes on until its budget is spent."""
    install_provider(run_dir.parent)
    job = prepare(
        {"prompt": "Answer the question."},
        rows("train", 150),
        rows("val", validation_rows),
        task_lm="scripted/model",
        search="paper",
        max_metric_calls=calls,
        run_dir=run_dir,
    )
    assert isinstance(job.workflow, Gepa)
    task: Any = job.workflow.task
    graded = attrs.evolve(job.workflow, task=attrs.evolve(task, metric=LastWord()))
    return attrs.evolve(job, workflow=graded)


def in_a_fresh_process(function: Callable[..., T], *args: object) -> T:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def run(job: fe.Job, *instruments: trio.abc.Instrument) -> fe.Result:
    async def main() -> fe.Result:
        async with trio.open_nursery() as nursery:
            started = await fe.start(nursery, job)
            clock.autojump_threshold = 0  # any sooner, it would spin while the log is read
        return await started.wait()

    clock = trio.testing.MockClock()
    with fe.short_gc_pauses():
        return trio.run(main, clock=clock, instruments=instruments)

"""The two ways to run a candidate on a row: as a system prompt, or through a gepa adapter."""

from __future__ import annotations

import contextlib
import functools
import math
import reprlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

import attrs

from flashevolve.context import Context
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.pool import Artifact
from flashevolve.recipe import USER_CODE
from flashevolve.values import Json

Split: TypeAlias = Literal["train", "val"]

ANY_COMPONENT = "*"
_ADAPTER_WAITS = (0.02, 0.05, 0.1, 0.3, 1.0)


class Trace(TypedDict):
    """One run of a candidate. `records` has what the reflection model is shown, by component."""

    row: int
    score: float
    records: dict[str, list[Json]]


@attrs.frozen(kw_only=True)
class PromptTask:
    """The components, joined, are the system prompt, and a row's `input` is the user's message.

    `metric` is a pure value that runs inside the stage; `evaluator` is user code, and recorded.
    `originals` has the rows as the user gave them, where they are not plain data.
    """

    train: Sequence[Json]
    val: Sequence[Json]
    metric: Callable[[Json, str], tuple[float, str]] | None = None
    evaluator: Callable[..., Any] | None = attrs.field(default=None, metadata=USER_CODE)
    originals: Any = attrs.field(default=None, metadata=USER_CODE)

    async def run(
        self, ctx: Context, artifact: Artifact, split: Split, index: int, *, traced: bool
    ) -> Trace:
        row = getattr(self, split)[index]
        prompt = "\n\n".join(artifact.values())
        messages = [
            {"role": "system", "content": prompt},
            {"role": "user", "content": row["input"]},
        ]
        try:
            reply = await ctx.complete("task", messages, metric_call=True)
        except RequestRefused as error:
            raise StageFailed(f"the task model refused {_name(split, index)}: {error}") from None
        if self.metric is not None:
            score, feedback = self.metric(row, reply.text)
        else:
            score, feedback = await ctx.call(self._evaluate, split, index, reply.text)
        if reply.finish == "length" and score <= 0:
            feedback = f"The reply ran out of tokens. {feedback}"
        record = {"Input": row["input"], "Reply": reply.text, "Feedback": feedback}
        return Trace(row=index, score=score, records={ANY_COMPONENT: [record]})

    def _evaluate(self, split: Split, index: int, text: str) -> Any:
        assert self.evaluator is not None
        row = (self.originals[split] if self.originals else getattr(self, split))[index]
        answer = self.evaluator(row, text)
        if hasattr(answer, "__await__"):
            return _when_done(answer, functools.partial(_verdict, split, index, row))
        return _verdict(split, index, row, answer)


async def _when_done(awaitable: Any, then: Callable[[Any], Any]) -> Any:
    return then(await awaitable)


def _verdict(split: Split, index: int, row: Any, answer: Any) -> tuple[float, str]:
    """An evaluator may answer with a score, a (score, feedback) pair, or those by name."""
    if isinstance(answer, Mapping) and "score" in answer:
        score, feedback = answer["score"], answer.get("feedback")
    elif isinstance(answer, tuple | list) and len(answer) >= 2:
        score, feedback = answer[:2]
    else:
        score, feedback = getattr(answer, "score", answer), getattr(answer, "feedback", None)
    score = _checked(score, split, index, row)
    if feedback is None:
        expected = f" The expected answer is: {row['answer']}" if "answer" in row else ""
        feedback = f"This reply scored {score:g}.{expected}"
    return score, str(feedback)


@attrs.frozen(kw_only=True)
class Program:
    """The user's adapter with its rows, which need not be plain data."""

    adapter: Any
    train: Sequence[Any]
    val: Sequence[Any]

    def evaluate(self, artifact: Artifact, split: Split, index: int, traced: bool) -> Trace:
        """Trajectories are opaque, so they become records here, in the call that made them."""
        row = getattr(self, split)[index]
        batch = _retried(
            lambda: self.adapter.evaluate([row], dict(artifact), capture_traces=traced)
        )
        scores = list(batch.scores)
        score = _checked(scores[0] if len(scores) == 1 else scores, split, index, row)
        records = {}
        if traced and batch.trajectories:
            records = self.adapter.make_reflective_dataset(dict(artifact), batch, list(artifact))
        return Trace(row=index, score=score, records=records)

    def propose(self, artifact: Artifact, records: Json, components: list[str]) -> Any:
        return self.adapter.propose_new_texts(dict(artifact), records, components)


@attrs.frozen(kw_only=True)
class AdapterTask:
    """`train` and `val` are the rows' fingerprints. Each row is one recorded call."""

    train: Sequence[str]
    val: Sequence[str]
    proposes: bool
    program: Program = attrs.field(metadata=USER_CODE)

    async def run(
        self, ctx: Context, artifact: Artifact, split: Split, index: int, *, traced: bool
    ) -> Trace:
        trace: Trace = await ctx.call(
            self.program.evaluate, artifact, split, index, traced, metric_call=True
        )
        return trace


Task: TypeAlias = PromptTask | AdapterTask
Scorer: TypeAlias = Callable[[Context, int], Awaitable[float]]


def scorer(task: Task, artifact: Artifact, split: Split) -> Scorer:
    """A branch for a fan-out over rows."""

    async def score(branch: Context, row: int) -> float:
        return (await task.run(branch, artifact, split, row, traced=False))["score"]

    return score


def _retried(function: Callable[[], Any]) -> Any:
    """An adapter calls its model itself, so the gate cannot retry for it."""
    for wait in _ADAPTER_WAITS:
        with contextlib.suppress(Exception):
            return function()
        time.sleep(wait)
    return function()


def _name(split: Split, index: int) -> str:
    return f"{'training' if split == 'train' else 'validation'} example {index}"


def _checked(score: Any, split: Split, index: int, row: Any) -> float:
    if hasattr(score, "__float__") and not isinstance(score, str) and math.isfinite(score):
        return float(score)
    shown = reprlib.repr(row.get("input", row) if isinstance(row, Mapping) else row)
    raise StageFailed(
        f"the metric returned {reprlib.repr(score)} for {_name(split, index)} ({shown}). "
        "It must return a finite number; mend it, and resume.",
        fatal=True,
    )

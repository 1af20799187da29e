"""Behaviour 1 of the shared parts, with which earlier runs replay and resume. Never change it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

import flashevolve.metrics.frozen  # noqa: F401 (importing it registers them)
from flashevolve.context import Context
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.log.ids import logged_as
from flashevolve.metrics.base import parts_of
from flashevolve.metrics.json_replies import objects_in
from flashevolve.pool import Artifact
from flashevolve.rows.python_rows import as_given
from flashevolve.tasks import task
from flashevolve.tasks.task import (
    ANY_COMPONENT,
    Split,
    Trace,
    checked_objectives,
    checked_score,
    row_name,
)


@logged_as("flashevolve.adapters.gepa.tasks:PromptTask")
@attrs.frozen(kw_only=True)
class PromptTask(task.PromptTask):
    """Sends the prompt as it is and the row's input, and fails its item on a refused request."""

    async def run(
        self,
        ctx: Context,
        artifact: Artifact,
        split: Split,
        index: int,
        *,
        traced: bool = False,
        components: Sequence[str] | None = None,
        model: str = "task",
    ) -> Trace:
        row = getattr(self, split)[index]
        prompt = "\n\n".join(artifact.values())
        messages = [
            {"role": "system", "content": prompt},
            {"role": "user", "content": row["input"]},
        ]
        try:
            reply = await ctx.complete(model, messages, metric_call=True)
        except RequestRefused as error:
            raise StageFailed(f"the task model refused {row_name(split, index)}: {error}") from None
        score, feedback, *objectives = await self._judged(ctx, split, index, reply.text)
        if reply.finish == "length" and score <= 0:
            feedback = f"The reply ran out of tokens. {feedback}"
        record = {"Input": row["input"], "Reply": reply.text, "Feedback": feedback}
        trace = Trace(row=index, score=score, records={ANY_COMPONENT: [record]})
        return {**trace, "objectives": objectives[0]} if objectives else trace

    async def judge(self, ctx: Context, split: Split, index: int, reply: Any) -> tuple[float, str]:
        """Return the score of a reply's text, and the feedback on it."""
        score, feedback, *_ = await self._judged(ctx, split, index, reply)
        return score, feedback

    async def _judged(self, ctx: Context, split: Split, index: int, text: str) -> Any:
        if self.metric is not None:
            return self.metric(getattr(self, split)[index], text)
        return await ctx.call(self._evaluate, split, index, text)

    def _evaluate(self, split: Split, index: int, text: str) -> Any:
        assert self.evaluator is not None
        row = (self.originals[split] if self.originals else getattr(self, split))[index]
        answer = self.evaluator(as_given(row), text)
        if hasattr(answer, "__await__"):
            return _when_done(answer, functools.partial(_verdict, split, index, row))
        return _verdict(split, index, row, answer)


async def _when_done(awaitable: Any, then: Callable[[Any], Any]) -> Any:
    return then(await awaitable)


def _verdict(split: Split, index: int, row: Any, answer: Any) -> tuple[Any, ...]:
    score, feedback, objectives = parts_of(answer)
    score = checked_score(score, split, index, row)
    if feedback is None:
        expected = f" The expected answer is: {row['answer']}" if "answer" in row else ""
        feedback = f"This reply scored {score:g}.{expected}"
    objectives = checked_objectives(objectives, split, index, row)
    return (score, str(feedback), objectives) if objectives else (score, str(feedback))


def without_thinking(text: str) -> str:
    """Drop a reply's reasoning, which some chat templates open themselves."""
    if text.lstrip().startswith("{"):
        return text
    _, closed, after = text.partition("</think>")
    return after if closed else text.partition("<think>")[0]


def read_object(text: str, *keys: str) -> dict[str, Any] | None:
    """Return a reply's last JSON object that has one of these keys, or any if none is named."""
    found = [each for each in read_objects(text) if not keys or any(key in each for key in keys)]
    return found[-1] if found else None


def read_objects(text: str) -> list[dict[str, Any]]:
    """Return every top-level JSON object in a reply, in order."""
    return objects_in(without_thinking(text))

"""Behaviour 1 of Meta-Harness, with which earlier runs replay and resume. Never change it."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import attrs

from flashevolve.adapters.meta_harness import replies, task, workflow
from flashevolve.adapters.meta_harness import workflow as scoring
from flashevolve.adapters.meta_harness.candidates import SOURCE
from flashevolve.adapters.meta_harness.sandbox import Relayed, ask_task_model
from flashevolve.adapters.meta_harness.tools import Call, Tools
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.items import Commit, Item, Work
from flashevolve.log.ids import logged_as
from flashevolve.metrics.base import bad_score, is_score, parts_of
from flashevolve.pool import Member
from flashevolve.tasks.frozen import read_objects
from flashevolve.usercode.threads import awaited
from flashevolve.values import Json


class _Reader(replies.Reader):
    def spoken(self, reply: Reply) -> str:
        if reply.text.lstrip().startswith("<think>") or re.search(r"</think> *\r?\n", reply.text):
            return reply.text.partition("</think>")[2]
        return reply.text

    def plain(self, reply: Reply) -> str:
        return reply.text.strip()

    def _objects(self, text: str) -> list[dict[str, Json]]:
        return read_objects(text)


class _Tools(Tools):
    def _base(self, call: Call) -> tuple[str | None, Member | None]:
        member = self.archive.member(call.get("base"))
        return member.artifact[SOURCE] if member else None, member


@logged_as("flashevolve.adapters.meta_harness.task:Task")
@attrs.frozen(kw_only=True)
class Task(task.Task):
    def shown(self, row: Json) -> Json:
        return {"input": row["input"], "answer": row["answer"]}

    def required_passages(self, instruction: str) -> list[str]:
        return []

    @staticmethod
    def relay(prompts: Sequence[str]) -> list[Relayed]:
        relayed = ask_task_model(prompts, read=lambda reply: reply.text)
        return [{"text": each["text"]} if "text" in each else each for each in relayed]

    async def judged(
        self, ctx: Context, answers: Mapping[int, str]
    ) -> dict[int, tuple[float, str]]:
        async def recorded(branch: Context, number: int) -> Json:
            verdict = partial(_verdict, self.metric or self.evaluator, self.val[number])
            return await branch.call(verdict, answers[number])

        if self.metric is None:
            return dict(zip(answers, await ctx.map(recorded, answers), strict=True))
        return {number: self.metric(self.val[number], x) for number, x in answers.items()}

    def score_blocking(self, row: Json, answer: str) -> tuple[float, str]:
        return _verdict(self.metric or self.evaluator, row, answer)


def _verdict(metric: Any, row: Json, answer: str) -> tuple[float, str]:
    score, feedback, _ = parts_of(awaited(metric(row, answer)))
    if not is_score(score):
        raise bad_score(score, f"the row {reprlib.repr(row['input'])}")
    return float(score), f"Expected: {row['answer']}" if feedback is None else str(feedback)


@logged_as("flashevolve.adapters.meta_harness.workflow:MetaHarness")
@attrs.frozen(kw_only=True)
class MetaHarness(workflow.MetaHarness):
    reader = _Reader()
    tools = _Tools

    def is_proposal(self, work: Work) -> bool:
        return True


@logged_as("flashevolve.adapters.meta_harness.scoring:Scoring")
@attrs.frozen(kw_only=True)
class Scoring(scoring.Scoring):
    async def score(self, ctx: Context, item: Item) -> Commit:
        return Commit((await super().score(ctx, item)).scores)

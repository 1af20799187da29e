"""Answers a row with the help of a playbook, and scores the answer."""

from __future__ import annotations

from typing import NotRequired, TypedDict

import attrs

from flashevolve.adapters.ace.edits import closest
from flashevolve.adapters.ace.playbook import Playbook
from flashevolve.adapters.ace.roles import Prompts, answer_schema, bullet_named, read_answer
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.metrics.structured import JsonFields
from flashevolve.tasks.task import PromptTask, Split
from flashevolve.values import Json

COMPACT_TOKENS = 192


class RowAttempt(TypedDict):
    """One answer to a row. `right` is None where it was not scored, or got no verdict."""

    row: int
    reasoning: str
    answer: str
    cited: list[str]
    score: float | None
    right: bool | None
    feedback: str
    refused: NotRequired[bool]


@attrs.frozen(kw_only=True)
class Generator:
    """Asks the task model. If `compact`, it gets plain text, and cites the nearest bullet."""

    instruction: str
    perfect_score: float = 1.0
    compact: bool = False

    async def attempt(
        self,
        ctx: Context,
        task: PromptTask,
        playbook: Playbook,
        place: tuple[Split, int],
        *,
        advice: str = "",
        scored: bool = True,
    ) -> RowAttempt:
        split, index = place
        row = getattr(task, split)[index]
        reply = await self._ask(ctx, task, playbook, place, advice)
        as_json = isinstance(task.metric, JsonFields) or bool(_own_schema(task))
        reasoning, answer, ids = read_answer(reply, as_json=as_json)
        cited = [bullet_named(id, playbook) for id in ids]
        if self.compact and split == "train":
            cited = [closest(f"{row['input']} {answer}", playbook.bullets)]
        refused = reply.finish == "refusal"
        score: float | None = 0.0
        feedback = reply.note if refused else ""
        if scored and not refused:
            ctx.note_reply(row, answer)
            score, feedback = await task.judge(ctx, split, index, answer)
        right = score >= self.perfect_score if scored and score is not None else None
        if reply.finish == "length" and right is False:
            feedback = f"The reply ran out of tokens. {feedback}"
        attempt = RowAttempt(
            row=index,
            reasoning=reasoning,
            answer=answer,
            cited=list(dict.fromkeys(bullet.id for bullet in cited if bullet)),
            score=score,
            right=right,
            feedback=feedback,
        )
        return {**attempt, "refused": True} if refused else attempt

    async def _ask(
        self,
        ctx: Context,
        task: PromptTask,
        playbook: Playbook,
        place: tuple[Split, int],
        advice: str,
    ) -> Reply:
        row, prompts = getattr(task, place[0])[place[1]], Prompts(self.instruction)
        if self.compact:
            messages = prompts.compact_generator(playbook, row, advice)
            settings = {"max_tokens": COMPACT_TOKENS, "schema": _own_schema(task)}
            return await task.ask(ctx, *place, messages, **settings)
        messages = prompts.generator(playbook, row, advice)
        return await task.ask(ctx, *place, messages, schema=self._schema(task))

    def _schema(self, task: PromptTask) -> Json:
        """Return the reply's schema, with any that the user gave as that of the final answer."""
        if not (own := dict(_own_schema(task) or {})):
            return answer_schema()
        # References start from the root, so what they name must stay there.
        root = {
            key: own.pop(key) for key in ("$schema", "$id", "$defs", "definitions") if key in own
        }
        return {**root, **answer_schema(own)}


def _own_schema(task: PromptTask) -> Json:
    return getattr(task.metric, "schema", None)

"""Behaviour 1 of ACE, with which earlier runs replay and resume. Never change it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from flashevolve.adapters.ace import generator, prompts, replies, workflow
from flashevolve.adapters.ace.edits import Edit
from flashevolve.adapters.ace.playbook import Bullet, Playbook
from flashevolve.adapters.ace.replies import ID, as_list, as_text, bare_id
from flashevolve.backend import Message, Reply
from flashevolve.context import Context
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.log.ids import logged_as
from flashevolve.tasks.frozen import read_object, without_thinking
from flashevolve.tasks.task import PromptTask, Split
from flashevolve.values import Json

_GENERATOR = """\
Above is a playbook: advice gathered from earlier attempts at this task. Follow the bullets that \
bear on the question, and ignore the rest.

The task: {instruction}

Reply with one JSON object:
{{"reasoning": "your working, step by step", "bullet_ids": ["the ids of the bullets that you \
relied on"], "final_answer": "the answer alone, in the form that the task asks for"}}"""

_REFLECTOR = """\
You review another model's attempt at a question, so that later attempts at other questions go \
better. Find the first step that went wrong and why, or else what made the attempt work. Then \
judge each playbook bullet that it cited: did following that bullet help, harm, or neither?

The task: {instruction}

Reply with one JSON object:
{{"reasoning": "your analysis", "mistake": "what went wrong, if anything", "cause": "why it \
happened", "method": "how such a question should be solved", "lesson": "the point to remember, \
stated so that it holds beyond this question", "bullet_tags": [{{"id": "a cited id", "tag": \
"helpful, harmful or neutral"}}]}}"""


class _Prompts(prompts.Prompts):
    _explanation = '"reasoning": "..."'

    def generator(self, playbook: Playbook, row: Json, advice: str) -> list[Message]:
        system = self._system(playbook, _GENERATOR.format(instruction=self.instruction))
        return _chat(system, prompts.question(row["input"], row, advice))

    def compact_generator(self, playbook: Playbook, row: Json, advice: str) -> list[Message]:
        system = prompts.advice_alone(playbook, self.instruction)
        return _chat(system, prompts.question(row["input"], row, advice))

    def reflector(
        self, row: Json, attempt: Json, cited: Sequence[Bullet], limit: int
    ) -> list[Message]:
        parts = [*self._row(row), ("Its reasoning", attempt["reasoning"])]
        user = self._labelled([*parts, *prompts.outcome(row, attempt, cited)], limit)
        return _chat(_REFLECTOR.format(instruction=self.instruction), user)

    def curator(
        self, playbook: Playbook, status: str, lessons: Iterable[tuple[Json, Json]], limit: int
    ) -> list[Message]:
        return super().curator(playbook, f"The task: {self.instruction}\n{status}", lessons, limit)

    def _system(self, playbook: Playbook, rules: str) -> str:
        return prompts.joined(playbook.text, rules)

    def _input(self, row: Json) -> str:
        return str(row["input"])

    def _clip(self, text: str, limit: int) -> str:
        if len(text) <= limit:
            return text
        head, tail = limit // 3, limit - limit // 3
        return f"{text[:head]} [{len(text) - limit:,} characters cut] {text[-tail:]}"


def _chat(system: str, user: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


class _Reader(replies.Reader):
    _explanation = "reasoning"

    def answer(self, reply: Reply, *, as_json: bool = False) -> tuple[str, str, list[str]]:
        found = read_object(reply.text, "final_answer")
        if found is None:
            return "", without_thinking(reply.text).strip(), ID.findall(reply.text)
        reasoning, listed = as_text(found.get("reasoning")), as_list(found.get("bullet_ids"))
        ids = [*map(bare_id, listed), *ID.findall(f"{listed} {reasoning}")]
        return reasoning, as_text(found["final_answer"]), list(dict.fromkeys(ids))

    def _edits(self, found: Json, playbook: Playbook) -> list[Edit | None]:
        return [self._edit(each, playbook) for each in as_list(found.get("operations"))]

    def _standard_id(self, id: object) -> str:
        return bare_id(id)

    def _spoken(self, reply: Reply) -> str:
        return without_thinking(reply.text)

    def _object(self, text: str, key: str) -> dict[str, Any] | None:
        return read_object(text, key)


@logged_as("flashevolve.adapters.ace.generator:Generator")
@attrs.frozen(kw_only=True)
class Generator(generator.Generator):
    reader = _Reader()

    async def _ask(
        self,
        ctx: Context,
        task: PromptTask,
        playbook: Playbook,
        place: tuple[Split, int],
        advice: str,
    ) -> Reply:
        (split, index), written = place, _Prompts(self.instruction)
        prompt = written.compact_generator if self.compact else written.generator
        try:
            reply = await ctx.complete(
                "task",
                prompt(playbook, getattr(task, split)[index], advice),
                max_tokens=generator.COMPACT_TOKENS if self.compact else None,
                schema=None if self.compact else self.reader.schema(replies.ANSWER),
                metric_call=True,
            )
        except RequestRefused as error:
            raise StageFailed(
                f"the task model refused example {index} of the {split} set: {error}. If its "
                f"playbook of about {playbook.tokens:,} tokens is too long, lower playbook_tokens."
            ) from None
        # A refusal that arrived as a reply was scored like any other.
        return attrs.evolve(reply, finish="stop") if reply.finish == "refusal" else reply


@logged_as("flashevolve.adapters.ace.workflow:Ace")
@attrs.frozen(kw_only=True)
class Ace(workflow.Ace):
    reader = _Reader()
    keeps_replies = False

    @property
    def prompts(self) -> _Prompts:
        return _Prompts(self.generator.instruction)

    def objection(self, edit: Edit) -> None:
        return None

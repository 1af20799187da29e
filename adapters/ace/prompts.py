"""Writes each role's prompt.

What changes least comes first, so that servers can cache it: the task, then the playbook, and last
the row. The generator, curator and repairer share the first two.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

import attrs

from flashevolve._util.text import clip
from flashevolve.adapters.ace.edits import Edit, described
from flashevolve.adapters.ace.playbook import Bullet, Playbook
from flashevolve.backend import Message
from flashevolve.rows.row import (
    chat,
    filled,
    labelled_lines,
    shown_input,
    variable_values,
)
from flashevolve.rows.variables import variables_in
from flashevolve.values import Json

MAX_TEXT = 24_000  # characters, of each text in a prompt

_GENERATOR = """\
Above is a playbook: advice gathered from earlier attempts at this task. Follow the bullets that \
bear on the question, and ignore the rest.

Reply with one JSON object:
{"explanation": "a short explanation of your answer", "bullet_ids": ["the ids of the bullets \
that you relied on"], "final_answer": "the whole answer, in the form that the task asks for"}"""

_REFLECTOR = """\
You review another model's attempt at a question, so that later attempts at other questions go \
better. Find the first step that went wrong and why, or else what made the attempt work. Then \
judge each playbook bullet that it cited: did following that bullet help, harm, or neither? Your \
reader will not see the feedback, so spell out whatever the lesson needs from it, such as a list \
of allowed answers.

Reply with one JSON object:
{"explanation": "your findings, in short", "mistake": "what went wrong, if anything", "cause": \
"why it happened", "method": "how such a question should be solved", "lesson": "the point to \
remember, stated so that it holds beyond this question", "bullet_tags": [{"id": "a cited id", \
"tag": "helpful, harmful or neutral"}]}"""

_OPERATIONS = """\
An operation is {"type": "...", "ids": ["..."], "section": "...", "content": "..."}, of these types:
- ADD: a new bullet with this content, under the heading named in section. It has no ids.
- UPDATE: new content for the one bullet in ids, which is wrong or incomplete.
- MERGE: one content in place of the several bullets in ids, which overlap.
- DELETE: remove the bullets in ids, which mislead. It has no content."""

_CURATOR = f"""\
You curate the playbook above, which a model reads before it answers each question of a task. \
From the reviews of its latest attempts, make the few small edits that will help on other \
questions. Contribute only short, usable advice that the playbook lacks, and never rewrite the \
whole. The model will not be told the right answers later, so a bullet must stand without them. \
If there is nothing new, make no edit.

{_OPERATIONS}"""

_REPAIRER = f"""\
You keep the playbook above. The numbered edits were written against earlier versions of it, each \
without sight of the others. Every edit will be applied as it stands unless you withdraw it. \
Withdraw one that the playbook or another edit already covers, that the playbook contradicts on \
better evidence, or that fits only one example. Where an edit needs rewording, or several belong \
in one bullet, withdraw them and give operations in their place. Keep every lesson that is new.

{_OPERATIONS}"""

_MERGER = """\
These pieces of advice say nearly the same. Write one that keeps every fact in them, and is no \
longer than it must be. Reply with one JSON object: {"content": "..."}"""


@attrs.frozen
class Prompts:
    """Writes the prompts for one task. `hint` is the user's wish for every piece of advice."""

    instruction: str
    hint: str = ""

    def generator(self, playbook: Playbook, row: Json, advice: str) -> list[Message]:
        shared, text = self._asked(row, advice)
        system = _joined(shared and f"The task: {shared}", playbook.text, _GENERATOR)
        return chat(system, row, text)

    def compact_generator(self, playbook: Playbook, row: Json, advice: str) -> list[Message]:
        """Give a tiny model the advice alone, since it copies ids and counters into its answer."""
        shared, text = self._asked(row, advice)
        advice_alone = (f"- {bullet.text}" for bullet in playbook.bullets)
        return chat("\n".join([*advice_alone, "", shared]).lstrip(), row, text)

    def reflector(
        self, row: Json, attempt: Json, cited: Sequence[Bullet], limit: int
    ) -> list[Message]:
        parts = [
            *self._row(row),
            ("Its explanation", attempt["reasoning"]),
            *_outcome(row, attempt, cited),
        ]
        system = _joined(f"The task: {self.instruction}", self._with_hint(_REFLECTOR))
        return chat(system, {}, self._labelled(parts, limit))

    def compact_reflector(self, row: Json, attempt: Json, limit: int) -> list[Message]:
        lines = [f"Question: {clip(self._input(row), limit)}"]
        if attempt["right"] is None:
            lines.append(f"Answer: {clip(attempt['answer'], limit // 2)}")
        else:
            right = row.get("answer") or attempt["feedback"]
            lines.append(f"Correct answer: {clip(right, limit)}")
        ask = f"In one short sentence, give the general rule that leads to this answer. {self.hint}"
        return [{"role": "user", "content": "\n".join([*lines, "", ask.rstrip()])}]

    def curator(
        self, playbook: Playbook, status: str, lessons: Iterable[tuple[Json, Json]], limit: int
    ) -> list[Message]:
        """Ask for edits, given each row with its reflection."""
        reviews = (
            [*self._row(row), ("Review", lesson["text"]), ("Outcome", lesson["outcome"])]
            for row, lesson in lessons
        )
        texts = [f"{status}\n{_statistics(playbook)}", *(self._labelled(x, limit) for x in reviews)]
        return self._editing(playbook, _CURATOR, '"operations": [...]', "\n\n---\n".join(texts))

    def repairer(self, playbook: Playbook, stale: Sequence[Edit]) -> list[Message]:
        lines = []
        for number, edit in enumerate(stale, 1):
            lines.append(f"{number}. {described(edit)}")
            lines += [
                f"   ({id} has changed since. It read: {text})"
                for id, text in edit["seen"].items()
                if (now := playbook.get(id)) is None or now.text != text
            ]
        fields = '"withdraw": [numbers], "operations": [...]'
        return self._editing(playbook, _REPAIRER, fields, "\n".join(lines))

    def merger(self, texts: Sequence[str]) -> list[Message]:
        return chat(self._with_hint(_MERGER), {}, "\n".join(f"- {text}" for text in texts))

    def _asked(self, row: Json, advice: str) -> tuple[str, str]:
        """Return the instruction for the system prompt, and the user's message.

        An instruction that the row fills in goes with the row, so that the system prompt is shared.
        """
        advice = clip(advice, MAX_TEXT)
        if (own := filled(self.instruction, row)) == self.instruction:
            return own, _question(row["input"], row, advice)
        text, used = row["input"], variables_in(self.instruction)
        if row.get("template") is True:  # its input only lists the variables
            text = labelled_lines({k: v for k, v in variable_values(row).items() if k not in used})
        text = "\n\n".join(filter(None, [own, text]))
        return "", _question(text, {} if "context" in used else row, advice)

    def _editing(self, playbook: Playbook, rules: str, fields: str, user: str) -> list[Message]:
        form = f'{{"explanation": "one sentence", {fields}}}'
        rules = f"{self._with_hint(rules)}\n\nReply with one JSON object: {form}"
        return chat(_joined(f"The task: {self.instruction}", playbook.text, rules), {}, user)

    def _with_hint(self, rules: str) -> str:
        return (
            f"{rules}\n\nThe task's owner asks this of all advice: {self.hint}"
            if self.hint
            else rules
        )

    def _row(self, row: Json) -> list[tuple[str, object]]:
        return [("Question", self._input(row)), ("Context", row.get("context"))]

    def _labelled(self, parts: Iterable[tuple[str, object]], limit: int) -> str:
        return "\n\n".join(f"{name}:\n{clip(str(x), limit)}" for name, x in parts if x)

    def _input(self, row: Json) -> str:
        names, values = variables_in(self.instruction), variable_values(row)
        used = {name: values[name] for name in names if name in values}
        return shown_input({"variables": used, **row})


def correction(said: str, objections: Iterable[str]) -> list[Message]:
    """Return the turns that tell a curator why some of its edits were refused."""
    reasons = "".join(f"- {objection}\n" for objection in objections)
    asked = f"Some edits were refused:\n{reasons}Reply again with all the edits, those ones mended."
    return [
        {"role": "assistant", "content": clip(said, MAX_TEXT)},
        {"role": "user", "content": asked},
    ]


def _question(text: str, row: Json, advice: str) -> str:
    context = row.get("context") and f"Context:\n{row['context']}"
    review = advice and f"A review of your earlier attempt:\n{advice}"
    return "\n\n".join(filter(None, [text, context, review]))


def _outcome(row: Json, attempt: Json, cited: Sequence[Bullet]) -> list[tuple[str, object]]:
    """List how an attempt went. One that was not scored gives away no label."""
    verdict: list[tuple[str, object]] = [("Verdict", "Unknown. Check the attempt yourself.")]
    if attempt["right"] is not None:
        verdict = [
            ("Verdict", "Right" if attempt["right"] else "Wrong"),
            ("The right answer", row.get("answer")),
            ("Feedback", attempt["feedback"]),
        ]
    bullets = "\n".join(bullet.line for bullet in cited) or "(none)"
    answer = attempt["answer"] or "(none)"
    return [("Its answer", answer), *verdict, ("Bullets that it cited", bullets)]


@functools.lru_cache(maxsize=8)
def _joined(*parts: str) -> str:
    """Join a system prompt's parts, cached so that requests share one copy of a long playbook."""
    return "\n\n---\n".join(filter(None, parts))


def _statistics(playbook: Playbook) -> str:
    bullets = playbook.bullets
    strong = sum(each.helpful > 5 and each.harmful < 2 for each in bullets)
    troublesome = sum(each.harmful >= max(1, each.helpful) for each in bullets)
    unused = sum(not each.helpful and not each.harmful for each in bullets)
    sizes = Counter(each.section for each in bullets)
    return (
        f"Bullets: {len(bullets)}, of which {strong} strong, {troublesome} troublesome and "
        f"{unused} unused.\nBy section: {', '.join(f'{s}: {sizes[s]}' for s in playbook.sections)}"
    )

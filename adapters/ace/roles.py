"""Writes each role's prompt and the shape of its reply, reads that reply, and asks the generator.

In a prompt, what changes least comes first, so that servers can cache it: the task, then the
playbook, and last the row. The generator, curator and repairer share the first two.
"""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import clip
from flashevolve.adapters.ace.edits import BulletEdit, Tag, closest, described
from flashevolve.adapters.ace.playbook import Bullet, Playbook, as_bullet_text, section_called
from flashevolve.backend import Message, Reply
from flashevolve.context import Context
from flashevolve.metrics.json_replies import object_schema, read_object
from flashevolve.metrics.structured import JsonFields
from flashevolve.rows.row import (
    chat,
    filled,
    labelled_lines,
    shown_input,
    variable_values,
)
from flashevolve.rows.templates import needed
from flashevolve.tasks.task import PromptTask, Split
from flashevolve.values import Json

# Prompts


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

    def repairer(self, playbook: Playbook, stale: Sequence[BulletEdit]) -> list[Message]:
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
        text, used = row["input"], needed(self.instruction)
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
        names, values = needed(self.instruction), variable_values(row)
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


# Replies


_ID = re.compile(r"\b[A-Za-z]+-\d+\b")

_TEXT = {"type": "string"}
_LOOSE_ID = re.compile(r"([a-z]+)[-_ ]?(\d{1,9})")
_KINDS = ["ADD", "UPDATE", "MERGE", "DELETE"]
_SENTENCE = re.compile(r"[^\W\d].{15,}?[^\d\s][.!](?=\s|$)|[^\W\d].{15,}?\d[.!](?=\s+[A-Z]|$)")
_CUT_OFF = "it was cut off; raise the model's max_tokens (--reflection-reply-tokens)"


def _list_of(item: Json) -> Json:
    return {"type": "array", "items": item}


_OPERATIONS_SCHEMA = _list_of(
    object_schema(type={**_TEXT, "enum": _KINDS}, ids=_list_of(_TEXT), section=_TEXT, content=_TEXT)
)
_VERDICTS = object_schema(id=_TEXT, tag={**_TEXT, "enum": ["helpful", "harmful", "neutral"]})


def _reply_schema(**fields: Json) -> Json:
    # Some models refuse a request for their "reasoning", as an attempt to extract it.
    return object_schema(explanation=_TEXT, **fields)


def answer_schema(final_answer: Json = _TEXT) -> Json:
    return _reply_schema(bullet_ids=_list_of(_TEXT), final_answer=final_answer)


REFLECTION_SCHEMA = _reply_schema(
    mistake=_TEXT, cause=_TEXT, method=_TEXT, lesson=_TEXT, bullet_tags=_list_of(_VERDICTS)
)
CURATION_SCHEMA = _reply_schema(operations=_OPERATIONS_SCHEMA)
REPAIR_SCHEMA = _reply_schema(withdraw=_list_of({"type": "integer"}), operations=_OPERATIONS_SCHEMA)
MERGE_SCHEMA = object_schema(content=_TEXT)


class Unusable(Exception):
    """A reply cannot be used. The message says what is wrong with it."""


def read_answer(reply: Reply, *, as_json: bool = False) -> tuple[str, str, list[str]]:
    """Return the explanation, the answer and the ids cited. Plain text is all answer."""
    found = read_object(reply.text, "final_answer")
    if found is None:
        text = _spoken(reply).strip()
        return "", text, _ID.findall(text)
    explanation = _as_text(found.get("explanation") or found.get("reasoning"))
    # An explanation may name a bullet only to say that it does not apply.
    listed = _as_list(found.get("bullet_ids", _ID.findall(explanation)))
    ids = [*map(_bare_id, listed), *_ID.findall(_as_text(listed))]
    answer = found["final_answer"]
    if isinstance(answer, dict) or (as_json and isinstance(answer, list)):
        answer = json.dumps(answer, ensure_ascii=False)
    return explanation, _as_text(answer), [*dict.fromkeys(ids)]


def read_reflection(reply: Reply, cited: Sequence[Bullet]) -> tuple[str, list[Tag]]:
    """Return a review's whole text, and its verdicts on the cited bullets."""
    text = _said(reply)
    given = (read_object(text, "bullet_tags") or {}).get("bullet_tags")
    if isinstance(given, dict) and "tag" not in given:
        given = [{"id": id, "tag": tag} for id, tag in given.items()]
    verdicts = {
        _standard_id(x.get("id") or x.get("bullet")): _as_text(x.get("tag")).lower()
        for x in _as_list(given)
        if isinstance(x, dict)
    }
    found = ((bullet.id, verdicts.get(_standard_id(bullet.id))) for bullet in cited)
    return text, [
        (id, "helpful" if tag == "helpful" else "harmful")
        for id, tag in found
        if tag in ("helpful", "harmful")
    ]


def read_sentence(reply: Reply) -> str:
    """Return a tiny model's first whole sentence, or nothing if it never finished one."""
    text = _said(reply)
    if found := _SENTENCE.search(text):
        return found[0]
    return text if reply.finish == "stop" else ""


def read_curation(reply: Reply, playbook: Playbook) -> list[BulletEdit]:
    """Return the operations that make sense. It is unusable if it has some, and none does."""
    edits = _edits(_whole(reply, "operations"), playbook)
    if edits and not any(edits):
        raise Unusable("none of its operations names a type with the content or ids that it needs")
    return [edit for edit in edits if edit]


def read_repair(reply: Reply, playbook: Playbook, stale: Sequence[BulletEdit]) -> list[BulletEdit]:
    """Return the edits that a wholly sound reply does not withdraw, and its new ones."""
    found = _whole(reply, "withdraw")
    withdrawn = {_as_text(number) for number in _as_list(found["withdraw"])}
    numbered = {str(number): edit for number, edit in enumerate(stale, 1)}
    edits = _edits(found, playbook)
    if not withdrawn <= set(numbered) or not all(edits):
        raise Unusable("it names an edit or a bullet that does not exist")
    return [*(edit for n, edit in numbered.items() if n not in withdrawn), *filter(None, edits)]


def read_merged(reply: Reply) -> str:
    if text := as_bullet_text(_as_text(_whole(reply, "content")["content"])):
        return text
    raise Unusable("its content is empty")


def _edits(found: Json, playbook: Playbook) -> list[BulletEdit | None]:
    """Read the operations, less any that deletes only bullets that the model made up."""
    operations = _as_list(found.get("operations"))
    edits = ((each, _edit(each, playbook)) for each in operations)
    return [edit for each, edit in edits if edit or _kind(each) != "DELETE"]


def _edit(operation: Any, playbook: Playbook) -> BulletEdit | None:
    """Read one operation. New text for a bullet that does not exist is an addition."""
    if (kind := _kind(operation)) not in _KINDS:
        return None
    names = ("ids", "id", "bullet_id", "bullet_ids", "source_ids")
    ids = [id for name in names for id in _as_list(operation.get(name)) if kind != "ADD"]
    named = list(filter(None, (bullet_named(id, playbook) for id in ids)))
    text = "" if kind == "DELETE" else as_bullet_text(_as_text(operation.get("content")))
    if not (named if kind == "DELETE" else text):
        return None
    section = section_called(_as_text(operation.get("section")), playbook.sections)
    seen = {bullet.id: bullet.text for bullet in named}
    return BulletEdit(seen=seen, section=named[0].section if named else section, text=text)


def bullet_named(id: object, playbook: Playbook) -> Bullet | None:
    """Find the bullet that a model means, though it wrote `ERR-2` for `err-00002`."""
    return playbook.get(_bare_id(id)) or playbook.get(_standard_id(id))


def _standard_id(id: object) -> str:
    found = _LOOSE_ID.fullmatch(_bare_id(id).lower())
    return f"{found[1]}-{int(found[2]):05}" if found else _bare_id(id)


def _said(reply: Reply) -> str:
    if text := _spoken(reply).strip():
        return text
    raise Unusable(_CUT_OFF if reply.finish == "length" else reply.note or "it is empty")


def _whole(reply: Reply, key: str) -> dict[str, Any]:
    if reply.finish == "length":
        raise Unusable(_CUT_OFF)
    if (found := read_object(_said(reply), key)) is None:
        raise Unusable(f"it has no JSON object with {key!r}; for a tiny model, set compact")
    return found


def _spoken(reply: Reply) -> str:
    return "" if reply.finish == "refusal" else without_reasoning(reply.text)


def _bare_id(id: object) -> str:
    return _as_text(id).strip("[] ")


def _kind(operation: Any) -> str:
    given = isinstance(operation, dict) and (operation.get("type") or operation.get("op"))
    return _as_text(given or "").upper().replace("REMOVE", "DELETE")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


# The generator, which answers a row with the help of a playbook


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

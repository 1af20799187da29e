"""Draws sets of training rows to show as worked examples, and says which rows a candidate shows.

A model learns the form of an answer from examples, and much else that nobody can foresee: sets of
one size differ by as much as the first set gains. So no row is chosen for its looks. Whole sets are
drawn at random, and each is tried as one edit against the best so far. A set takes the answers in
turn, since a model leans towards the answer that it is shown most.

A row that is shown proves nothing about the candidate, and nor do its copies or its group. Those
rows are found from the candidate's own text, so that this holds in a fork or a later run too.
"""

from __future__ import annotations

import collections
import functools
import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

from flashevolve._util.text import count, count_tokens, encodable
from flashevolve.errors import ConfigError
from flashevolve.pool import Artifact
from flashevolve.rows import templates
from flashevolve.rows.cells import as_text
from flashevolve.rows.dataset import keys_of
from flashevolve.rows.prompt_files import ExampleForm, breaks_prompty
from flashevolve.rows.row import (
    AS_TURNS,
    AT_THE_END,
    BEFORE_THE_QUESTION,
    EXAMPLES,
    as_sent,
    examples_in,
    filled,
    has_example_turns,
    holder_of_examples,
    images_of,
    own_turns,
    place_of_examples,
    shown_input,
    turns_in,
    turns_of,
    variable_values,
    without_examples,
)
from flashevolve.rows.tools import tools_of
from flashevolve.search.constants import MOST_ROWS
from flashevolve.search.edits import Change, Edit
from flashevolve.tasks.task import Split, Task
from flashevolve.values import Json

Example = dict[str, str]


def with_examples(artifact: Artifact, examples: Sequence[Example]) -> dict[str, str]:
    lines = "\n".join(json.dumps(each, ensure_ascii=False) for each in examples)
    return without_examples(artifact) | ({EXAMPLES: lines} if lines else {})


def edit_of(id: int, examples: Sequence[Example], origin: str) -> Edit:
    """Return the edit that shows these examples, in place of any others."""
    return Edit(
        id=id,
        component=EXAMPLES,
        changes=(Change("", with_examples({}, examples)[EXAMPLES]),),
        summary=f"Show {count(len(examples), 'worked example')}, {origin}",
        kind="examples",
    )


class ExampleRows:
    """A task's rows, as the examples that a seed in this `form` of file could show."""

    def __init__(self, task: Task, seed: Artifact, form: ExampleForm) -> None:
        self._task, self._seed, self._form = task, seed, form
        self._by_question: dict[str | None, dict[str, list[Json]]] = {}

    def check(self) -> None:
        """Raise `ConfigError` if no row could be shown."""
        rows = (row for row in self._task.train if self._may_show(row))
        if not any(self._example(self._seed, row, _answer_of(row) or "reply") for row in rows):
            raise ConfigError(
                "no training row can be a worked example. A row cannot if it is also a validation "
                "row, has an image, or has marks that the prompt's file would read as a template "
                "or a role. A JSON or YAML list of messages can hold such marks."
            )

    def draw(
        self, artifact: Artifact, size: int, rng: random.Random, replies: Mapping[int, str]
    ) -> list[Example]:
        """Draw up to `size` examples. A row with no answer shows its own of `replies`."""
        rows, seen = self._task.train, collections.Counter[str]()
        answers = {n: x for n, own in enumerate(self._answers) if (x := own or replies.get(n))}
        turn = {}
        for number in rng.sample(list(answers), len(answers)):
            turn[number] = seen[answers[number]]
            seen[answers[number]] += 1

        def examples() -> Iterator[Example]:
            for n in sorted(turn, key=turn.__getitem__):
                if self._may_show(rows[n]) and (x := self._example(artifact, rows[n], answers[n])):
                    yield x

        size = min(size, len(rows) // 2)  # the others must measure them
        # A program that sends the file as it stands would send the quoting too.
        unquoted = _first(filter(_needs_no_quoting, examples()), size)
        return unquoted if len(unquoted) == size else _first(examples(), size)

    def call_size(self, artifact: Artifact, examples: int) -> float:
        """Estimate the tokens of a call with a candidate's own text and so many examples."""
        own = sum(map(count_tokens, without_examples(artifact).values()))
        return own + (1 + examples) * self._row_size

    @functools.cached_property
    def _row_size(self) -> float:
        rows = self._task.train[:MOST_ROWS]
        template = _template(self._seed) if self._fields == AS_TURNS else None
        texts = (f"user {_question(template, row)} assistant {_answer_of(row)}" for row in rows)
        return sum(map(count_tokens, texts)) / len(rows)

    def unshown(self, artifact: Artifact, split: Split, rows: Iterable[int]) -> list[int]:
        """Return those of the rows that can be evidence for a candidate."""
        examples = examples_in(artifact)
        asked = [*map(_question_in, examples)]
        asked += [text for role, text in own_turns(artifact) if role == "user"]
        if not asked:
            return list(rows)
        known = self._rows_by_question(artifact, tuple(examples[0]) if examples else self._fields)
        shown = keys_of(row for question in asked for row in known.get(question, ()))
        every = self._task.train if split == "train" else self._task.val
        return [row for row in rows if shown.isdisjoint(keys_of([every[row]]))]

    def following(self, old: Artifact, new: Artifact) -> dict[str, str]:
        """Return an edited candidate, whose example turns are asked in its template's new words."""
        examples = examples_in(new)
        if not has_example_turns(new) or _template(old) == _template(new):
            return with_examples(new, examples)
        known = self._rows_by_question(old, AS_TURNS)
        reworded = (
            self._example(new, known[each["user"]][0], each["assistant"])
            for each in examples
            if each["user"] in known
        )
        return with_examples(new, [each for each in reworded if each])

    @functools.cached_property
    def _fields(self) -> tuple[str, ...]:
        """Choose the examples' form. They are turns if a pair of turns can hold all of a row."""
        rows, turns = [*self._task.train, *self._task.val], own_turns(self._seed)
        template, place = _template(self._seed), place_of_examples(self._seed)
        names = set(templates.needed(template or ""))
        is_question = all(
            row.get("template") is True and variable_values(row).keys() <= names for row in rows
        )
        # The first message has the instructions, which would be said again in every example.
        if not place:
            is_user = turns[0][0] == "user" if turns_in(self._seed) else is_question
            return BEFORE_THE_QUESTION if is_user else AT_THE_END
        if self._form == "text" or any(turns_of(row) or tools_of(row) for row in rows):
            return AT_THE_END
        if template is None:
            return AS_TURNS
        is_alone = not any(templates.needed(text) for _, text in turns[place + 1 :])
        return AS_TURNS if turns[place][0] == "user" and is_alone and is_question else AT_THE_END

    @functools.cached_property
    def _answers(self) -> list[str]:
        return list(map(_answer_of, self._task.train))

    @functools.cached_property
    def _validation_keys(self) -> set[str]:
        return set() if self._task.train == self._task.val else keys_of(self._task.val)

    def _may_show(self, row: Json) -> bool:
        return not images_of(row) and self._validation_keys.isdisjoint(keys_of([row]))

    def _rows_by_question(
        self, artifact: Artifact, fields: tuple[str, ...]
    ) -> dict[str, list[Json]]:
        template = _template(artifact) if fields == AS_TURNS else None
        if template not in self._by_question:
            found = self._by_question[template] = {}
            for row in (*self._task.train, *self._task.val):
                found.setdefault(_question(template, row), []).append(row)
        return self._by_question[template]

    def _example(self, artifact: Artifact, row: Json, answer: str) -> Example | None:
        """Return a row as an example, if the prompt's file would give its text back unchanged."""
        template = _template(artifact) if self._fields == AS_TURNS else None
        texts = _question(template, row), _tidy(answer)
        example = dict(zip(self._fields, texts, strict=True))
        if any(not text or "endraw" in text or encodable(text) != text for text in texts):
            return None
        if self._form == "prompty" and any(map(breaks_prompty, texts)):
            return None
        if self._fields == AS_TURNS:
            return example
        name, before = holder_of_examples(artifact)
        after = as_sent(with_examples(artifact, [example]))[name]
        # Quoting would turn a plain prompt into Jinja, and an open fence would hide its variables.
        is_closed = not any(text.count(fence) % 2 for text in texts for fence in ("```", "~~~"))
        is_quoted = templates.is_jinja(before) or _needs_no_quoting(example)
        is_alike = is_closed and is_quoted and templates.needed(after) == templates.needed(before)
        return example if is_alike else None


def _template(artifact: Artifact) -> str | None:
    """Return the first message that has variables, if any has."""
    return next((text for _, text in own_turns(artifact) if templates.needed(text)), None)


def _question(template: str | None, row: Json) -> str:
    try:
        return _tidy(shown_input(row) if template is None else filled(template, row))
    except ConfigError:
        return ""  # an edit has broken the template for this row


def _question_in(example: Example) -> str:
    return next(iter(example.values()))


def _answer_of(row: Json) -> str:
    """Return a right reply to a row, if it has one. Assertions only describe one."""
    answer = None if row.get("assertions") else row.get("answer")
    return as_text(answer[0] if isinstance(answer, list) and answer else answer)


def _tidy(text: str) -> str:
    """Write a text as a prompt's file keeps it."""
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def _needs_no_quoting(example: Example) -> bool:
    return all(templates.literal(text) == text for text in example.values())


def _first(examples: Iterable[Example], size: int) -> list[Example]:
    """Return the first examples, no two of which ask the same."""
    found: dict[str, Example] = {}
    for example in examples:
        if len(found) == size:
            break
        found.setdefault(_question_in(example), example)
    return list(found.values())

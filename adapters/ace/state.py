"""Holds the settings of an ACE run, and folds its events into ACE's own state.

Ids are given out here, when an amendment commits, so concurrent curators cannot clash. Tags wait
here for the next amendment instead of travelling with their edits. They are facts about bullets
and never go stale, so no discard, repair or failed curation loses them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypedDict

import attrs

from flashevolve import events as ev
from flashevolve.adapters.ace.edits import BulletEdit, Embed, Head, Tag
from flashevolve.adapters.ace.playbook import Playbook
from flashevolve.adapters.ace.roles import Generator, Prompts, RowAttempt
from flashevolve.budget import given, whole
from flashevolve.context import Context
from flashevolve.pool import Pool
from flashevolve.rows.row import shown_input
from flashevolve.tasks.guards import CopyCheck
from flashevolve.tasks.task import PromptTask
from flashevolve.values import at_least
from flashevolve.workflow import Workflow

COMPONENT = "playbook"
_MAX_BULLET = 8_000  # characters
_WHOLE = [given, whole]


@attrs.frozen(kw_only=True)
class AceConfig(Workflow):
    """The fields of the workflow, which the stages read.

    Online, the task's training and validation rows are both the stream. `curator` is the role of
    the model that curates and repairs. A `compact` reflector writes one sentence.
    """

    task: PromptTask
    generator: Generator
    online: bool = False
    window: int = attrs.field(default=15, validator=_WHOLE)
    lag: int = attrs.field(default=0, validator=at_least(0))
    epochs: int = attrs.field(default=1, validator=at_least(0))
    rounds: int = attrs.field(default=3, validator=_WHOLE)
    batch: int = attrs.field(default=1, validator=_WHOLE)
    validate_every: int = attrs.field(default=100, validator=_WHOLE)
    labels: bool = True
    playbook_tokens: int = attrs.field(default=80_000, validator=at_least(100))
    embeddings: str | Embed | None = None
    curator: str = "reflection"
    compact: bool = False
    learners: int = attrs.field(default=1, validator=_WHOLE)
    hint: str = ""

    def prompts(self, ctx: Context) -> Prompts:
        return Prompts(self.generator.instruction, ctx.hint_after(self.hint))

    def refusal_of_hints(self) -> None:
        return None

    def objection(self, edit: BulletEdit) -> str | None:
        """Say why an edit may not enter the playbook, if it may not."""
        if len(edit["text"]) > _MAX_BULLET:
            return f"it has {len(edit['text']):,} characters, and the limit is {_MAX_BULLET:,}"
        return self.copies(edit["text"])

    @functools.cached_property
    def copies(self) -> CopyCheck:
        known = f"{self.generator.instruction}\n{self.seed[COMPONENT]}"
        return CopyCheck(map(shown_input, self.task.train), known)

    @functools.cached_property
    def steps(self) -> Sequence[range]:
        """List each step's training rows, in order. Online, a window's epochs come together."""
        size = len(self.task.train)
        stride = self.window if self.online else max(1, size)
        parts = (range(size)[start : start + stride] for start in range(0, size, stride))
        return [
            part[start : start + self.batch]
            for part in parts
            for _ in range(self.epochs)
            for start in range(0, len(part), self.batch)
        ]


class Lesson(TypedDict):
    """The last reflection on a row. `failure` says why there is none."""

    row: int
    text: str
    outcome: str
    tags: list[Tag]
    failure: str


class GenerateData(TypedDict):
    step: int


class ReflectData(GenerateData):
    attempts: list[RowAttempt]


class CurateData(GenerateData):
    lessons: list[Lesson]


class ApplyData(GenerateData):
    edits: list[BulletEdit]


class ValidateData(TypedDict, total=False):
    steps: int  # offline, how many had ended
    window: int  # online


@attrs.frozen(kw_only=True)
class AceState:
    """The newest playbook, and how far learning and validation have come.

    `step` is the next to admit, and `checked` is how many had ended at the last checkpoint. `sent`
    has the members that went for validation. Online, `opened` has the windows that went for
    scoring, and `scored` those that are done.
    """

    head: Head
    tags: tuple[Tag, ...] = ()
    step: int = 0
    checked: int = 0
    sent: frozenset[int] = frozenset()
    opened: frozenset[int] = frozenset()
    scored: frozenset[int] = frozenset()


def initial(config: AceConfig, pool: Pool) -> AceState:
    """Return the first state. A fork repeats the training rows, but continues a stream."""
    head = Head(Playbook.parse(pool.newest.artifact[COMPONENT]))
    if not config.online:
        return AceState(head=head, sent=frozenset(member.serial for member in pool.members))
    scored = frozenset(row // config.window for member in pool.confirmed for row in member.scores)
    unlearned = max(0, first_missing(scored) - 1 - config.lag)
    step = sum(rows[0] // config.window < unlearned for rows in config.steps)
    return AceState(head=head, step=step, opened=scored | {0}, scored=scored)


def reduce(config: AceConfig, state: AceState, event: ev.Event) -> AceState:
    match event:
        case ev.Queued(item=item) if item.stage == "generate":
            return attrs.evolve(state, step=item.data["step"] + 1)
        case ev.Queued(item=item) if item.stage == "curate":
            tags = ((id, tag) for lesson in item.data["lessons"] for id, tag in lesson["tags"])
            return attrs.evolve(state, tags=(*state.tags, *tags))
        case ev.Queued(item=item) if item.stage == "validate" and item.data and config.online:
            return attrs.evolve(state, opened=state.opened | {item.data["window"]})
        case ev.Queued(item=item) if item.stage == "validate" and item.data:
            sent = state.sent.union(item.parents)
            return attrs.evolve(state, checked=item.data["steps"], sent=sent)
        case ev.Finished(commit=commit) if commit and config.online:
            return attrs.evolve(state, scored=state.scored | {min(commit.scores) // config.window})
        case ev.Finished(amend=amend) if amend:
            head = state.head.amended(amend.change, state.tags, config.playbook_tokens)
            return attrs.evolve(state, head=head, tags=())
        case ev.Amended(member=member) if member.artifact[COMPONENT] != state.head.playbook.text:
            # Another release may apply edits otherwise, and the log has the last word.
            return attrs.evolve(state, head=Head(Playbook.parse(member.artifact[COMPONENT])))
    return state


def first_missing(numbers: frozenset[int]) -> int:
    return next(number for number in range(len(numbers) + 1) if number not in numbers)

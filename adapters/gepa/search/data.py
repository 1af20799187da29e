"""What the search's items carry, and what its stages report to the reducer.

Approaches and lessons are named by number. So are rows: the training rows, then the validation
rows.
"""

from __future__ import annotations

from typing import NotRequired, TypedDict

from flashevolve.tasks.task import Trace
from flashevolve.values import Json


class Trial(TypedDict):
    """Run an approach's prompt with these lessons on these rows. A `planned` one leaves a queue."""

    approach: int
    lessons: list[int]
    rows: list[int]
    planned: NotRequired[bool]


class Tried(Trial):
    """A trial's scores, in the order of its rows, and the traces of its misses."""

    scores: list[float]
    misses: list[Trace]


class Reflection(TypedDict):
    """Rewrite one component of the prompt with these lessons, from the misses on these rows.

    `afresh` asks for another approach. `turn` counts the reflections before it.
    """

    approach: int
    lessons: list[int]
    component: str
    rows: list[int]
    afresh: bool
    turn: int


class Proposal(Reflection):
    """A reflection's new text. `limit` is the prompt size that the server was found to accept."""

    text: str
    limit: int | None


class Proposals(TypedDict):
    proposals: list[Proposal]


class Addition(TypedDict):
    """New entries of an approach, or a new approach from `start`.

    `sources` pairs each lesson that was given with the rows that it was written from. `copies`
    counts the blocks that were refused for quoting a row.
    """

    approach: int
    start: NotRequired[dict[str, str]]
    entries: list[Json]
    sources: list[tuple[int, list[int]]]
    copies: int


class Merged(TypedDict):
    additions: list[Addition]
    refusals: list[str]


class Weighing(TypedDict):
    """Weigh an approach's lessons, and plan so many `trials`. The `pending` rows are being run."""

    approach: int
    trials: int
    pending: list[int]


class Weighed(TypedDict):
    """Each lesson's credit, the best lessons, each row's expected score with those, and trials."""

    approach: int
    credits: list[tuple[int, list[float]]]
    lessons: list[int]
    expected: list[tuple[int, float]]
    trials: list[Trial]


class Validation(TypedDict):
    """Score an approach's prompt with these lessons. The `final` one ends the search."""

    approach: int
    lessons: list[int]
    final: bool


class Lesson(TypedDict):
    """A kept lesson's estimated `gain` on unseen rows, and its standard `error`."""

    component: str
    text: str
    gain: float
    error: float

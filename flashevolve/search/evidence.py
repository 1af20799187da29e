"""Compares candidates by their measured scores, and chooses the winner.

There is one model. Two prompts are run on the same rows, and each row's difference in score is a
true effect plus noise. The noise is as likely up as down, since any change to a prompt flips some
rows either way. Its variance has two estimates. One is the mean square of this pair's differences,
as in a sign test, which counts true gains as noise too. The other is twice the mean square of the
losses in all the run's trials, as far as each trial had gains to match them. The smaller estimate
is used. Where no row ever gets worse, a gain on a few rows is then clear.

The best of n rivals leads by chance alone, by up to sqrt(2 ln n) standard errors. The seed is given
up only if some candidate leads it by that allowance. Candidates that were built on one share its
edits, so they count as further measurements of it, and not as its rivals. Nothing else is
estimated: no edit is given a share of a gain.

For a goal such as F1, a row's difference is its exact share of the change in that goal. Floors come
before the goal: of two candidates, the one that falls less short of them is the better.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

import attrs
import numpy as np

from flashevolve._util.text import count
from flashevolve.metrics.goal import Details, Goal
from flashevolve.pool import Artifact, Scores
from flashevolve.search.constants import CLEAR, FEWEST_RIVALS, NOISE, TRAINING_WEIGHT
from flashevolve.tasks.task import Split

_DIGITS = 9  # sums are rounded, so that every machine replays a tie as a tie


@attrs.frozen
class Comparison:
    """Sums over the rows that two candidates share. `gains` and `losses` are sums of squares."""

    rows: int = 0
    better: int = 0
    worse: int = 0
    total: float = 0.0
    gains: float = 0.0
    losses: float = 0.0
    mixed: float = 0.0  # their geometric mean

    @classmethod
    def of(cls, changes: Scores) -> Comparison:
        differences = np.array([changes[row] for row in sorted(changes)])
        won, lost = differences[differences > 0], differences[differences < 0]
        sums = (differences.sum(), won @ won, lost @ lost, np.sqrt((won @ won) * (lost @ lost)))
        return cls(len(differences), len(won), len(lost), *(round(float(x), _DIGITS) for x in sums))

    def __add__(self, other: Comparison) -> Comparison:
        pairs = zip(attrs.astuple(self), attrs.astuple(other), strict=True)
        return Comparison(*(mine + theirs for mine, theirs in pairs))

    @property
    def squares(self) -> float:
        return self.gains + self.losses

    @property
    def gain(self) -> float:
        return self.total / self.rows if self.rows else 0.0

    def describe(self) -> str:
        if not self.rows:
            return "no row was compared"
        return f"{self.better} of {count(self.rows, 'row')} got better, and {self.worse} worse"

    def lead(self, trials: Comparison) -> float:
        """Return the gain in standard errors. `trials` is the sum of the run's trials so far."""
        if not self.squares:
            return 0.0
        pooled = trials + self
        # No noise may have been seen yet, so a prior makes one changed row just short of clear.
        prior = self.squares / (self.better + self.worse) / CLEAR**2
        noise = 2 * min(pooled.mixed, pooled.losses) / pooled.rows
        variance = min(self.squares, prior + noise * self.rows)
        return self.total / math.sqrt(variance)


def _allowance(rivals: int) -> float:
    return math.sqrt(2 * math.log(rivals + FEWEST_RIVALS))


def _means(runs: Sequence[Scores]) -> Scores:
    """Return each row's mean change, over the runs that have the row."""
    rows = sorted(set[int]().union(*runs))
    table = np.full((len(runs), len(rows)), np.nan)
    for line, run in zip(table, runs, strict=True):
        line[np.searchsorted(rows, [*run])] = [*run.values()]
    return dict(zip(rows, np.nanmean(table, axis=0).round(_DIGITS).tolist(), strict=True))


class Measured(Protocol):
    """A candidate with its scores on the validation rows, and on other rows that it was run on."""

    @property
    def artifact(self) -> Artifact: ...

    @property
    def val(self) -> Mapping[int, float]: ...

    @property
    def train(self) -> Mapping[int, float]: ...

    @property
    def edits(self) -> Sequence[int]: ...

    @property
    def has_passed(self) -> bool: ...

    @property
    def details(self) -> Mapping[Split, Details]: ...


M = TypeVar("M", bound=Measured)


def changes(goal: Goal, candidate: Measured, reference: Measured, split: Split) -> Scores:
    """Return what each row that two candidates share adds to the first one's lead."""
    if goal.name and goal.by_class:
        return goal.changes(goal.name, candidate.details[split], reference.details[split])
    new, old = (each.val if split == "val" else each.train for each in (candidate, reference))
    return {row: new[row] - old[row] for row in new.keys() & old.keys()}


def is_beaten(goal: Goal, candidate: Measured, rival: Measured, trials: Comparison) -> bool:
    """Say whether a rival does better on the validation rows: by the floors, or beyond noise."""
    own, other = (goal.shortfall(each.details["val"]) for each in (candidate, rival))
    if own != other:
        return other < own
    return Comparison.of(changes(goal, rival, candidate, "val")).lead(trials) > NOISE


def choose_winner(
    goal: Goal, seed: M, families: Sequence[Sequence[M]], trials: Comparison, *, shares_rows: bool
) -> M:
    """Return the best validated candidate, if the seed is clearly beaten, and else the seed.

    `families` has each candidate that was run, followed by those that were built on it. With
    `shares_rows`, the training rows are the validation rows, and do not count twice.
    """

    members = {id(each): each for family in families for each in family}

    @functools.cache  # a candidate is in the family of each of its ancestors
    def changes_of(member: int, split: Split) -> Scores:
        return changes(goal, members[member], seed, split)

    @functools.cache
    def compared(alike: tuple[int, ...], split: Split) -> Comparison:
        return Comparison.of(_means([changes_of(member, split) for member in alike]))

    def against_seed(*alike: M) -> tuple[Comparison, Comparison]:
        ids = tuple(map(id, alike))
        return compared(ids, "val"), Comparison() if shares_rows else compared(ids, "train")

    def beats_seed(family: Sequence[M]) -> bool:
        (val, train), (all_val, all_train) = against_seed(family[0]), against_seed(*family)
        lead = max((val + train).lead(trials), (all_val + all_train).lead(trials))
        rivals = len(families) - len(family)
        return lead > _allowance(rivals) or val.lead(trials) > _allowance(len(families) - 1)

    def rank(candidate: M) -> tuple[bool, float, int, int]:
        val, train = against_seed(candidate)
        total = val.total + TRAINING_WEIGHT * train.gain * min(len(seed.train), val.rows)
        length = sum(map(len, candidate.artifact.values()))
        return candidate.has_passed, round(total, _DIGITS), -len(candidate.edits), -length

    sound = [each for each in families if each[0].val and against_seed(each[0])[0].total >= 0]
    rivals = [family[0] for family in sound]
    if not (rivals and any(beats_seed(family) for family in families if family[0].val)):
        return seed
    ranked = sorted(rivals, key=rank, reverse=True)
    # Of those that best meet the floors, the one with the top validation score is never beaten.
    return next(x for x in ranked if not any(is_beaten(goal, x, other, trials) for other in rivals))

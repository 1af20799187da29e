"""Decides when a stage may act on part of its results, and when a validation may stop early.

Let d be the candidate's score on a row less the best member's, in units of the perfect score. The
hypothesis is that d sums to 0 or more over all rows. Walking the rows in a random order fixed in
advance, a gambler bets that each d falls below the mean that the hypothesis leaves for the
remaining rows. Under the hypothesis the wealth is a supermartingale, so by Ville's inequality it
ever reaches 1 / error_rate with probability at most error_rate.

Replies do not finish in that order, and short ones may well be the wrong ones. So an unfinished
row counts as perfect. That can only lower the wealth, and the bound holds for any finishing order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from flashevolve.pool import Pool, Scores

_SHARE = [attrs.validators.gt(0.0), attrs.validators.le(1.0)]


@attrs.frozen
class Speculation:
    """The share of its requests after which each stage hands on. At 1 it waits for them all.

    A leading candidate can so be a parent early, and is retracted if its full score falls short.
    """

    rollout: float = attrs.field(default=0.75, validator=_SHARE)
    evaluation: float = attrs.field(default=0.25, validator=_SHARE)

    def traces_needed(self, rows: int) -> int:
        """Return how many of a minibatch's rows to wait for."""
        return math.ceil(self.rollout * rows)

    def prefix(self, order: Sequence[int]) -> Sequence[int]:
        """Return the rows to judge on: twice those needed, so that no straggler is waited for."""
        return order[: math.ceil(2 * self.evaluation * len(order))]

    def clears(self, partial: Scores, best: Scores, rows: int) -> bool:
        """Say whether enough scores are in, and beat the best member's on the same rows."""
        if not self.evaluation * rows <= len(partial) < rows:
            return False
        return math.fsum(score - best.get(row, score) for row, score in partial.items()) > 0


@attrs.frozen
class Reordering:
    """Validate last the rows that each of the last `rounds` members passed.

    They no longer tell candidates apart, so they would only dilute speculation's prefix.
    """

    rounds: int = attrs.field(default=3, validator=attrs.validators.ge(1))

    def settled(self, pool: Pool, perfect: float) -> frozenset[int]:
        recent = pool.confirmed[-self.rounds :]
        if len(recent) < self.rounds:
            return frozenset()
        return frozenset(
            row
            for row in pool.best.scores
            if all(member.scores.get(row, -math.inf) >= perfect for member in (*recent, pool.best))
        )


_TIMID, _BOLD = 0.15, 0.45  # stakes under 0.5, so that wealth stays positive


@attrs.frozen
class EarlyStop:
    """Stops hopeless validations. `error_rate` bounds the chance of stopping a winner.

    It needs scores from 0 to `perfect_score`. A hosted API bills the cancelled requests.
    """

    error_rate: float = attrs.field(
        default=0.1, validator=[attrs.validators.gt(0), attrs.validators.lt(1)]
    )

    def hopeless(self, order: Sequence[int], partial: Scores, best: Scores, perfect: float) -> bool:
        """Say whether to give up. `order` is a random order of every row that could gain."""
        scores = (*partial.values(), *best.values())
        if min(scores, default=0) < 0 or max(scores, default=0) > perfect:
            return False  # the test needs bounded scores
        if math.fsum([partial.get(row, perfect) - score for row, score in best.items()]) < 0:
            return True
        timid, bold, total = 1.0, 1.0, 0.0
        order = [row for row in order if row in best]  # the best may lack a verdict on some
        unit, goal = perfect or 1, 2 / self.error_rate
        for left, row in zip(range(len(order), 0, -1), order, strict=True):
            gain, needed = (partial.get(row, perfect) - best[row]) / unit, -total / left
            excess = gain - (needed if needed > -1 else -1)
            timid, bold = timid * (1 - _TIMID * excess), bold * (1 - _BOLD * excess)
            if timid + bold >= goal:
                return True
            total += gain
        return False

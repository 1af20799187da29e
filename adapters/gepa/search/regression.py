"""Measures each lesson's average effect, by one regression over all runs with a term for each row.

It finds what the rows' own evidence misses: lessons that each harm the same rows a little.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import mul
from typing import NamedTuple

from flashevolve.adapters.gepa.search.evidence import Noise, Runs, bits_of, weigh_row

_SPREAD = 0.012  # how far a lesson's effect may be from what is expected of it
_STEPS = 4
_FEWEST_RUNS = 10


class Effect(NamedTuple):
    """What the runs alone say that a lesson adds to a score, and the variance of that."""

    mean: float
    variance: float


def average_effects(
    rows: Iterable[Runs], expected: Sequence[float], noise: Noise
) -> dict[int, Effect]:
    """Return the effect of each lesson that was in some of a row's runs and not in others.

    `expected` has a gain for each lesson's number. It decides between lessons that mostly ran
    together.
    """
    rows = [runs for runs in rows if len(runs) > 1]
    freedom = sum(len(runs) - 1 for runs in rows)
    if freedom < _FEWEST_RUNS:
        return {}
    design = _Design(rows, len(expected))
    scores = [[score for _, score in runs] for runs in rows]
    squares = math.fsum(sum(map(mul, each, each)) - sum(each) ** 2 / len(each) for each in scores)
    variance = max(1e-3, squares / freedom)
    ridge = variance / _SPREAD**2
    information = [0.0] * len(expected)
    for runs in rows:
        for number, each in enumerate(weigh_row(runs, noise).information):
            information[number] += each

    def times(vector: Sequence[float]) -> list[float]:
        totals = design.totals(design.predicted(vector))
        return [total + ridge * each for total, each in zip(totals, vector, strict=True)]

    observed, predicted = design.totals(scores), design.totals(design.predicted(expected))
    target = [a - b for a, b in zip(observed, predicted, strict=True)]
    shifts = _solve(times, target)
    return {
        number: Effect(gain + shift * (1 + ridge / each), variance / each)
        for number, (gain, shift, each) in enumerate(
            zip(expected, shifts, information, strict=True)
        )
        if each
    }


class _Design:
    """Which lessons each run had. Many runs share a selection, so sums go by selection."""

    def __init__(self, rows: Sequence[Runs], size: int) -> None:
        places: dict[int, int] = {}
        self._rows = [[places.setdefault(each, len(places)) for each, _ in runs] for runs in rows]
        self._by_selection = [bits_of(selection, size) for selection in places]
        self._by_lesson = list(zip(*self._by_selection, strict=True))

    def predicted(self, effects: Sequence[float]) -> list[list[float]]:
        """Return the sum of the lessons' effects in each run of each row."""
        sums = [sum(compress(effects, bits)) for bits in self._by_selection]
        return [[sums[place] for place in row] for row in self._rows]

    def totals(self, values: Sequence[Sequence[float]]) -> list[float]:
        """Return, for each lesson, the sum of its runs' values above their rows' means."""
        sums = [0.0] * len(self._by_selection)
        for row, own in zip(self._rows, values, strict=True):
            mean = sum(own) / len(own)
            for place, value in zip(row, own, strict=True):
                sums[place] += value - mean
        return [sum(compress(sums, bits)) for bits in self._by_lesson]


def _solve(times: Callable[[Sequence[float]], list[float]], target: list[float]) -> list[float]:
    """Solve a positive definite system by a few steps of conjugate gradients."""
    solution, residual, direction = [0.0] * len(target), target, target
    for _ in range(_STEPS):
        if (error := sum(map(mul, residual, residual))) < 1e-12:
            break
        product = times(direction)
        step = error / sum(map(mul, direction, product))
        solution = [a + step * b for a, b in zip(solution, direction, strict=True)]
        residual = [a - step * b for a, b in zip(residual, product, strict=True)]
        kept = sum(map(mul, residual, residual)) / error
        direction = [a + kept * b for a, b in zip(residual, direction, strict=True)]
    return solution

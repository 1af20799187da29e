"""What one row's scores say about each lesson.

A lesson seldom moves every row a little. It decides a few: they pass with it and fail without it,
or the reverse. So each row is asked which single lesson best explains how its scores differ, as a
Bayes factor against "none: the differences are luck". Scores here run from 0 to 1.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from flashevolve.adapters.gepa.search.outline import Selection

Runs: TypeAlias = tuple[tuple[Selection, float], ...]
"""The selections that were run on a row, each with its score."""

_LEAST_PRIOR = 0.5  # Jeffreys' prior on a row's chance of passing
_EFFECT = 0.8  # the share of the way to a pass, or to a miss, that a deciding lesson moves a row
_EFFECT_WEIGHT = 3.0  # in runs
_LEAST_DISPERSION, _FEW_ROWS = 0.2, 5
_DIGITS_TO_BITS = bytes.maketrans(b"01", b"\0\1")


class RowEvidence(NamedTuple):
    """Lists by lesson number, with 0 for a lesson that was in all of the runs or in none.

    `fixable` is how likely the row is to miss without the lesson, and `fixed` is that times the
    Bayes factor for the lesson fixing it. `breakable` and `broken` are the reverse. `information`
    is the sum of squares of the lesson's presence in the runs, about its mean.
    """

    mean: float
    fixable: Sequence[float]
    fixed: Sequence[float]
    breakable: Sequence[float]
    broken: Sequence[float]
    information: Sequence[float]


class Noise(NamedTuple):
    """How much of the scores is luck.

    `dispersion` is 1 for right or wrong, and less for steady grades. `prior` is the weight of a
    pass, and of a miss, before a row is run: small if most rows are sure to do one or the other.
    """

    dispersion: float
    prior: float


def count_repeats(rows: Iterable[Runs]) -> tuple[int, int]:
    """Count the runs that repeat an earlier one's row and selection, and those with a new score."""
    repeats = changed = 0
    for runs in rows:
        selections = len({selection for selection, _ in runs})
        repeats, changed = repeats + len(runs) - selections, changed + len(set(runs)) - selections
    return repeats, changed


def measure_noise(rows: Iterable[Runs]) -> Noise:
    """Estimate the noise from how far each row's scores differ."""
    means, variances = [], []
    for runs in rows:
        if len(runs) > 1:
            means.append(mean := sum(score for _, score in runs) / len(runs))
            variances.append(sum((score - mean) ** 2 for _, score in runs) / (len(runs) - 1))
    ratios = [v / (m * (1 - m)) for m, v in zip(means, variances, strict=True) if 0 < m < 1]
    if len(ratios) < _FEW_ROWS:
        return Noise(1.0, _LEAST_PRIOR)
    # Both are rounded, so that a row's evidence can be reused until it is run again.
    dispersion = min(1.0, max(_LEAST_DISPERSION, math.ceil(5 * statistics.median(ratios)) / 5))
    mean = statistics.fmean(means)
    within_rows = min(0.9, statistics.fmean(variances) / (mean * (1 - mean)))
    return Noise(dispersion, max(_LEAST_PRIOR, math.floor(within_rows / (1 - within_rows)) / 2))


@functools.lru_cache(maxsize=2048)
def weigh_row(runs: Runs, noise: Noise) -> RowEvidence:
    """Compare the runs that had each lesson with those that did not."""
    count, total = len(runs), math.fsum(score for _, score in runs)
    width = max(selection.bit_length() for selection, _ in runs)
    mean = (noise.prior + total / noise.dispersion) / (2 * noise.prior + count / noise.dispersion)
    if len({selection for selection, _ in runs}) == 1:
        return RowEvidence(mean, (), (), (), (), ())
    bits = [bits_of(selection, width) for selection, _ in runs]
    weighted = [
        each if score == 1 else [bit * score for bit in each]
        for each, (_, score) in zip(bits, runs, strict=True)
        if score
    ]
    counts = map(sum, zip(*bits, strict=True))
    totals = map(sum, zip(*weighted, strict=True)) if weighted else [0.0] * width
    compare = functools.partial(_compare, count, total, noise)
    return RowEvidence(mean, *zip(*map(compare, counts, totals), strict=True))


@functools.lru_cache(maxsize=4096)
def bits_of(selection: Selection, width: int = 0) -> bytes:
    """Return 1 for each lesson that is selected and 0 for each that is not, by number."""
    return f"{selection:0{width}b}"[::-1].encode().translate(_DIGITS_TO_BITS)


@functools.lru_cache(maxsize=1 << 16)
def _compare(
    count: int, total: float, noise: Noise, count_with: int, total_with: float
) -> tuple[float, float, float, float, float]:
    """Predict the runs with a lesson from those without it, if it fixes, breaks or does nothing."""
    if count_with in (0, count):
        return 0.0, 0.0, 0.0, 0.0, 0.0
    passes, misses = (
        total_with / noise.dispersion,
        max(0.0, count_with - total_with) / noise.dispersion,
    )
    passes_without = noise.prior + max(0.0, total - total_with) / noise.dispersion
    weight_without = 2 * noise.prior + (count - count_with) / noise.dispersion
    without = passes_without / weight_without
    unchanged = _log_likelihood(without, weight_without, passes, misses)
    fixed, broken = (
        math.exp(min(30, _log_likelihood(mean, _EFFECT_WEIGHT, passes, misses) - unchanged))
        for mean in (without + _EFFECT * (1 - without), without * (1 - _EFFECT))
    )
    # Nothing is fixed or broken unless the scores move that way.
    moved = total_with / count_with - (total - total_with) / (count - count_with)
    fixed, broken = (fixed, min(broken, 1)) if moved > 0 else (min(fixed, 1), broken)
    broken = broken if moved else min(broken, 1)
    information = count_with * (count - count_with) / count
    return 1 - without, (1 - without) * fixed, without, without * broken, information


def _log_likelihood(mean: float, weight: float, passes: float, misses: float) -> float:
    """Return the beta-binomial likelihood of some runs, under a prior with this mean and weight."""
    a, b = max(1e-3, mean * weight), max(1e-3, (1 - mean) * weight)
    return _log_beta(a + passes, b + misses) - _log_beta(a, b)


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)

"""Works out 95% intervals for scores, and compares two sets of scores row by row.

Rows are not always independent: copies of an input, or questions on one document, rise and fall
together. Such rows form a group, and the groups are what is sampled. An interval then uses the
cluster-robust variance with one degree of freedom less than there are groups, and the paired test
flips the sign of whole groups. With one row in each group, these are the usual formulas.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

import attrs

Z = 1.959964
"""The standard errors on each side of a 95% interval."""

_LEVEL = 0.05
_FIRST_T_QUANTILES = (12.706, 4.303, 3.182, 2.776)  # for 1 to 4 degrees of freedom
_MOST_EXACT_ROWS, _MOST_EXACT_SUMS = 200, 5_000
_DIGITS, _DRAWS, _BOUND_DRAWS = 9, 2_000, 20_000


@attrs.frozen
class Comparison:
    """How one set of scores differs from another on the same rows. Higher is better.

    `margin` is half the 95% interval of the mean `gain`. `p_value` is the chance of so large a
    difference, either way, if the two were equally good. `fixed` and `broken` list the rows that
    rose and fell, with the largest change first. `groups` counts the independent units. `noise` is
    the gain's standard error if the two were equally good. `ends` are a bootstrap's interval.
    """

    rows: int
    gain: float
    margin: float
    p_value: float
    fixed: tuple[int, ...]
    broken: tuple[int, ...]
    largest: float = math.inf  # the most that the scale lets a score change
    groups: int = attrs.Factory(lambda self: self.rows, takes_self=True)
    noise: float = attrs.field(default=0.0, repr=False)
    ends: tuple[float, float] | None = attrs.field(default=None, repr=False)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the gain."""
        low, high = self.ends or (self.gain - self.margin, self.gain + self.margin)
        return max(low, -self.largest), min(high, self.largest)

    @property
    def excludes_zero(self) -> bool:
        return not self.interval[0] <= 0 <= self.interval[1]

    @property
    def is_clear(self) -> bool:
        """Whether the interval and the paired test both rule out no difference."""
        return self.excludes_zero and self.p_value < _LEVEL

    @property
    def chance_of_gain(self) -> float:
        """The chance that the true gain is above zero, under a flat prior."""
        return statistics.NormalDist().cdf(self.gain / self.noise) if self.noise else 0.5

    def across_folds(self, folds: int) -> Comparison:
        """Widen the error of a cross-validation, whose folds share their training rows.

        This is Nadeau and Bengio's correction: the variance grows by the ratio of all the rows
        that are tested to those that each fold trains on.
        """
        factor = math.sqrt(1 + folds / (folds - 1))
        low, high = (self.gain + factor * (end - self.gain) for end in self.ends or (0, 0))
        ends = self.ends and (low, high)
        return attrs.evolve(self, margin=factor * self.margin, noise=factor * self.noise, ends=ends)


def compare(
    before: Mapping[int, float], after: Mapping[int, float], groups: Sequence[Hashable] = ()
) -> Comparison:
    """Compare the rows that both have scored, of which there must be one. `groups` is by row."""
    gains = {row: round(after[row] - before[row], _DIGITS) for row in after if row in before}
    values, ranked = list(gains.values()), sorted(gains, key=lambda row: (-abs(gains[row]), row))
    labels = [groups[row] for row in gains] if groups else ()
    totals = [round(math.fsum(each), _DIGITS) for each in _grouped(values, labels)]
    return Comparison(
        rows=len(values),
        gain=statistics.fmean(values),
        margin=margin(values, labels),
        p_value=_sign_flip_test([total for total in totals if total]),
        fixed=tuple(row for row in ranked if gains[row] > 0),
        broken=tuple(row for row in ranked if gains[row] < 0),
        largest=largest_change([*before.values(), *after.values()]),
        groups=len(totals),
        noise=math.hypot(*totals) / len(values),
    )


def margin(values: Sequence[float], groups: Sequence[Hashable] = ()) -> float:
    """Return half of Student's 95% interval of the values' mean.

    Values that are all alike have no spread, and still prove little. The margin then allows for
    the largest share of other rows that a sample of this size would miss one time in twenty.
    """
    parts, mean = _grouped(values, groups), statistics.fmean(values)
    if len({round(statistics.fmean(part), _DIGITS) for part in parts}) == 1:
        return (abs(mean) or 1.0) * (1 - math.pow(_LEVEL, 1 / len(parts)))
    spread = math.hypot(*(math.fsum(part) - mean * len(part) for part in parts))
    error = spread * math.sqrt(len(parts) / (len(parts) - 1)) / len(values)
    return _t_quantile(len(parts) - 1) * error


def _grouped(values: Sequence[float], groups: Sequence[Hashable]) -> list[list[float]]:
    parts = defaultdict[Hashable, list[float]](list)
    for group, value in zip(groups or range(len(values)), values, strict=True):
        parts[group].append(value)
    return list(parts.values())


def interval(scores: Sequence[float], groups: Sequence[Hashable] = ()) -> tuple[float, float]:
    """Return the mean's 95% interval: Wilson's for independent 0s and 1s, and else Student's."""
    mean = statistics.fmean(scores)
    if set(scores) <= {0.0, 1.0} and len(set(groups)) == len(groups):
        pull = Z**2 / len(scores)
        half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
        mean = (mean + pull / 2) / (1 + pull)
    else:
        half = margin(scores, groups)
    if _are_shares(scores):
        return max(0.0, mean - half), min(1.0, mean + half)
    return mean - half, mean + half


def ratio_interval(
    rows: Sequence[Sequence[tuple[int, str, float, float]]],
    groups: Sequence[Hashable],
    parts: Sequence[str],
    sides: int,
) -> tuple[float, float]:
    """Return the 95% interval of a mean of ratios, or with two sides, of the first less the second.

    A row lists a side, a part, and what it adds to that ratio's numerator and denominator. This is
    the Bayesian bootstrap over groups, with the same weights on both sides. Jeffreys' prior, shared
    among the parts, keeps a class with few rows, all right or all wrong, from seeming certain.
    """
    import numpy as np  # not for commands that only read a run

    merged = defaultdict[Hashable, list[tuple[int, str, float, float]]](list)
    for group, terms in zip(groups or range(len(rows)), rows, strict=True):
        merged[group] += terms
    kinds = Counter(tuple(sorted(terms)) for terms in merged.values())
    random, places = np.random.default_rng(0), {part: place for place, part in enumerate(parts)}
    tops, misses = random.gamma(0.5 / len(parts), size=(2, sides, len(parts), _DRAWS))
    bottoms = tops + misses + 1e-12
    for terms, count in sorted(kinds.items()):
        weights = random.gamma(count, size=_DRAWS)  # the sum of so many exponential weights
        for side, part, top, bottom in terms:
            if part in places:
                tops[side, places[part]] += top * weights
                bottoms[side, places[part]] += bottom * weights
    first, *second = (tops / bottoms).mean(axis=1)
    low, high = np.quantile(first - sum(second), [_LEVEL / 2, 1 - _LEVEL / 2])
    return float(low), float(high)


def least_gain(
    gains: Mapping[int, float], groups: Sequence[Hashable] = (), largest: float = 1.0
) -> float:
    """Return the one-sided 95% lower bound of the mean gain. No row can lose more than `largest`.

    Student's bound is far too hopeful when few rows change, which is the usual case between two
    prompts that are nearly as good. This is Gaffke's: the Bayesian bootstrap, with one more group
    that has the worst loss. If rows can only stay or fail, it is Clopper and Pearson's exact bound.
    """
    import numpy as np  # not for commands that only read a run

    parts = _grouped(list(gains.values()), [groups[row] for row in gains] if groups else ())
    kinds = Counter((round(math.fsum(part), _DIGITS), float(len(part))) for part in parts)
    size = len(gains) / len(parts)
    kinds[-largest * size, size] += 1
    random, (totals, sizes) = np.random.default_rng(0), np.zeros((2, _BOUND_DRAWS))
    for (total, rows), count in sorted(kinds.items()):
        weights = random.gamma(count, size=_BOUND_DRAWS)
        totals += total * weights
        sizes += rows * weights
    return float(np.quantile(totals / sizes, _LEVEL))


def rows_to_rule_out(loss: float) -> int:
    """Return the fewest unchanged rows that can rule out a loss of this share of the scale."""
    return math.ceil(math.log(_LEVEL) / math.log1p(-loss)) + 1  # one for the bootstrap's own error


def largest_change(scores: Sequence[float]) -> float:
    """Return the most that a score can change, on the scale that these scores seem to have."""
    return 1.0 if _are_shares(scores) else math.inf


def _are_shares(scores: Sequence[float]) -> bool:
    return all(0 <= score <= 1 for score in scores)


def _t_quantile(freedom: int) -> float:
    """Return the 97.5th percentile of Student's t, by its Cornish-Fisher expansion."""
    if freedom <= len(_FIRST_T_QUANTILES):
        return _FIRST_T_QUANTILES[freedom - 1]
    return Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3 + 1.5895 / freedom**4


def _sign_flip_test(changes: Sequence[float]) -> float:
    """Return the two-sided p-value if each change was as likely to go the other way.

    For scores of 0 or 1 this is McNemar's exact test. Large cases use the normal limit.
    """
    total, chances = abs(math.fsum(changes)), {0.0: 1.0}
    for change in changes:
        if len(changes) > _MOST_EXACT_ROWS or len(chances) > _MOST_EXACT_SUMS:
            return math.erfc(total / math.hypot(*changes) / math.sqrt(2))
        after: defaultdict[float, float] = defaultdict(float)
        for before, chance in chances.items():
            for step in (change, -change):
                after[round(before + step, _DIGITS)] += chance / 2
        chances = after
    return min(1.0, sum(chance for each, chance in chances.items() if abs(each) >= total - 1e-7))

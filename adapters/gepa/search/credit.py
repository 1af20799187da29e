"""Estimates what each lesson adds to the score on unseen rows, from every run so far.

A lesson is filler, or fits the one row that it was written from, or applies to some share of all
rows. It may also break some share. The rows' evidence tells these apart, and so does being given
again by a reflection on other rows. How common each kind is among its neighbours is a lesson's
prior. That allows for luck: among many lessons that do nothing, one needs strong evidence.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from operator import mul, sub
from typing import NamedTuple, TypeAlias

import attrs

from flashevolve.adapters.gepa.search.evidence import (
    Noise,
    RowEvidence,
    Runs,
    measure_noise,
    weigh_row,
)
from flashevolve.adapters.gepa.search.outline import Outline, Selection
from flashevolve.adapters.gepa.search.regression import Effect, average_effects

Sources: TypeAlias = Sequence[Sequence[int]]
"""For each reflection that gave a lesson, the rows that it was shown."""

# The kinds of lesson: filler, one row only, and then by the share of rows that it applies to.
_REACH = (0.0, 0.0, 0.015, 0.04, 0.1, 0.25, 0.6)
_REACH_PRIOR = (0.28, 0.14, 0.32, 0.17, 0.07, 0.015, 0.005)
_FILLER, _ONE_ROW = 0, 1
_PARAPHRASED = 1.5
_HARM = (0.0, 0.03, 0.1, 0.4)
_HARM_PRIOR = (0.77, 0.18, 0.04, 0.01)
_PRIOR_WEIGHT = 6.0  # in lessons
_NEIGHBOUR_DECAY = 0.96
_FIXES_ITS_SOURCE = 0.85
_FILLER_RECURS = 0.02
_SWING = 0.8  # the change in a row's score when a lesson decides it
_LINE_COST = 0.005  # of a line that does nothing: it costs tokens, and distracts
_MODEL_ERROR = 0.003  # how far a lesson's effect may be from the nearest kind's
# A row that a rival explains counts less against a lesson's reach, and hardly shows it harmless.
_EXCUSED_FIX, _EXCUSED_BREAK = 0.5, 1.0
_CLEAR = 12
_SETTLED, _MAX_CAUSES, _STRONG = 0.8, 3, 2.0


class Credit(NamedTuple):
    """A lesson's expected `gain` on unseen rows, and its standard `error`.

    `regret` is the expected loss from choosing now whether to keep it. `reach` and `harm` are the
    shares of rows that it helps and hurts, and `fixes_source` is the chance that it fixes a row
    that it was written from.
    """

    gain: float
    error: float
    regret: float
    reach: float
    harm: float
    fixes_source: float

    @property
    def is_clear_gain(self) -> bool:
        """Whether its own evidence shows that it helps, and not just the hope for any lesson."""
        return self.gain > _CLEAR * self.regret


_UNTRIED = Credit(0.001, 0.02, 0.003, 0.03, 0.01, 0.5)


@attrs.frozen(slots=False)
class RowBelief:
    """The chance that each lesson fixes or breaks a row. If none does, its score is `mean`."""

    mean: float
    fixes: Sequence[float]
    breaks: Sequence[float]

    @functools.cached_property
    def decided(self) -> float:
        """The chance that some lesson fixes or breaks the row."""
        return sum(self.fixes) + sum(self.breaks)

    @functools.cached_property
    def high_with_none(self) -> float:
        """The chance that a lesson breaks the row, which therefore passes with no lessons."""
        return sum(self.breaks)

    @functools.cached_property
    def raises(self) -> list[float]:
        """What each lesson adds to that chance."""
        return list(map(sub, self.fixes, self.breaks))


@attrs.define
class _Tally:
    """The rows' evidence on one lesson. Weak evidence is summed, which is exact enough for it."""

    weak: float = 0.0
    strong: list[tuple[int, float]] = attrs.Factory(list)

    def likelihood(self, share: float, besides: int | None = None) -> float:
        """Return the log likelihood that it decides this share of the rows."""
        return share * self.weak + sum(
            math.log1p(share * term) for row, term in self.strong if row != besides
        )


def assign_credit(
    outline: Outline,
    sources: Mapping[int, Sources],
    rows: Mapping[int, Runs],
    earlier: Mapping[int, Credit],
    copied: float = 0.0,
) -> tuple[dict[int, Credit], dict[int, RowBelief]]:
    """Return each lesson's credit and what is believed of each row, refining `earlier` credit.

    `copied` is the share of the reflections' new blocks that were refused for quoting a row. A
    model that quotes rows also paraphrases them, which only trials can detect.
    """
    prior = _normalised(
        [p + _PARAPHRASED * copied * (k == _ONE_ROW) for k, p in enumerate(_REACH_PRIOR)]
    )
    credits = {number: earlier.get(number, _UNTRIED) for number in outline.lessons}
    noise = measure_noise(rows.values())
    first_scores = [runs[0][1] for runs in rows.values()]
    headroom = 1 - (sum(first_scores) + 1) / (len(first_scores) + 2)
    if credits:
        newer = _Explanation(outline, sources, rows, credits, noise).credits(headroom, prior)
        credits = {number: _damped(credits[number], each) for number, each in newer.items()}
    explanation = _Explanation(outline, sources, rows, credits, noise, tally=False)
    return credits, {row: explanation.belief(row) for row in rows}


def _damped(old: Credit, new: Credit) -> Credit:
    """Move a lesson's shares halfway, or rivals for the same rows would rise and fall together."""
    reach, harm = math.sqrt(old.reach * new.reach), math.sqrt(old.harm * new.harm)
    return new._replace(reach=round(max(reach, 1e-4), 5), harm=round(max(harm, 1e-4), 5))


class _Explanation:
    """Shares out each row among the lessons that could explain it, by their credit so far."""

    def __init__(
        self,
        outline: Outline,
        sources: Mapping[int, Sources],
        rows: Mapping[int, Runs],
        credits: Mapping[int, Credit],
        noise: Noise,
        *,
        tally: bool = True,
    ) -> None:
        self._outline, self._sources, self._rows = outline, sources, rows
        self._credits, self._noise = credits, noise
        size = len(outline.entries)
        self._reach = [credits[n].reach if n in credits else 0.0 for n in range(size)]
        self._harm = [credits[n].harm if n in credits else 0.0 for n in range(size)]
        self._written_from: dict[int, dict[int, float]] = collections.defaultdict(dict)
        for number, credit in credits.items():
            for batch in sources.get(number, ()):
                for row in batch:
                    chances = self._written_from[row]
                    chances[number] = chances.get(number, 0) + 2 * credit.fixes_source / len(batch)
        self._fixes = [_Tally() for _ in range(size)]
        self._breaks = [_Tally() for _ in range(size)]
        self._source_factors: dict[int, dict[int, float]] = collections.defaultdict(dict)
        if tally:
            self._tally_rows()

    def _reach_on(self, row: int) -> list[float]:
        if row not in self._written_from:
            return self._reach
        reach = self._reach.copy()
        for number, chance in self._written_from[row].items():
            reach[number] += chance
        return reach

    def _layers(
        self, runs: Runs, reach: Sequence[float], depth: int = 1
    ) -> Iterator[tuple[RowEvidence, float, int | None]]:
        """Weigh a row's runs, and if one lesson clearly decides it, each side of that lesson.

        Each layer has its evidence, the total weight of its explanations, and that lesson. The last
        is of the runs that agree with the best prompt.
        """
        evidence = weigh_row(runs, self._noise)
        weights = [*map(mul, reach, evidence.fixed), *map(mul, self._harm, evidence.broken)]
        total, top = 1 + sum(weights), max(weights, default=0.0)
        if top < _SETTLED * total or depth == _MAX_CAUSES:
            yield evidence, total, None
            return
        cause = weights.index(top) % len(evidence.fixed)
        yield evidence, total, cause
        is_kept = self._credits[cause].gain > 0
        for side in (not is_kept, is_kept):
            yield from self._layers(
                tuple(run for run in runs if run[0] >> cause & 1 == side), reach, depth + 1
            )

    def _tally_rows(self) -> None:
        size = len(self._reach)
        weak: tuple[list[list[float]], ...] = ([], [])
        for row in self._rows:
            reach = self._reach_on(row)
            for evidence, total, cause in self._layers(self._rows[row], reach):
                sides = (
                    (self._fixes, reach, evidence.fixed, evidence.fixable),
                    (self._breaks, self._harm, evidence.broken, evidence.breakable),
                )
                for side, (tallies, shares, factors, chances) in enumerate(sides):
                    power = _EXCUSED_BREAK if side else _EXCUSED_FIX
                    excuse = total**power
                    terms = [f / total - c / excuse for f, c in zip(factors, chances, strict=True)]
                    strong = [n for n, term in enumerate(terms) if term > _STRONG]
                    written = self._written_from.get(row, ()) if side == 0 else ()
                    for number in {*strong, *written} if cause is None else [cause]:
                        if number >= len(factors) or not chances[number]:
                            continue
                        others = max(1.0, total - shares[number] * factors[number])
                        factor, chance = factors[number] / others, chances[number]
                        tallies[number].strong.append((row, factor - chance / others**power))
                        terms[number] = 0.0
                        if number in written:
                            known = self._source_factors[number]
                            known[row] = max(known.get(row, 0.0), factor / chance)
                    if cause is None and terms:
                        weak[side].append(terms + [0.0] * (size - len(terms)))
        for tallies, table in zip((self._fixes, self._breaks), weak, strict=True):
            for tally, column in zip(tallies, zip(*table, strict=True), strict=False):
                tally.weak = sum(column)

    def credits(self, headroom: float, prior: Sequence[float]) -> dict[int, Credit]:
        numbers = list(self._credits)
        helps = _posteriors(list(map(self._likelihood_of_kinds, numbers)), prior)
        harms = [[self._breaks[n].likelihood(share) for share in _HARM] for n in numbers]
        hurts = _posteriors(harms, _HARM_PRIOR)
        entries = self._outline.entries
        gains = [self._credits[n].gain if n in self._credits else 0.0 for n in range(len(entries))]
        effects = average_effects(self._rows.values(), gains, self._noise)
        return {
            number: _credit(
                kinds, harm, headroom, effects.get(number), removes=not entries[number].text
            )
            for number, kinds, harm in zip(numbers, helps, hurts, strict=True)
        }

    def _likelihood_of_kinds(self, number: int) -> list[float]:
        """Return the log likelihood of each kind. A lesson's own row shows nothing about others."""
        batches, factors = self._sources.get(number) or [()], self._source_factors[number]

        def fixes_one_of(rows: Sequence[int]) -> float:
            mean = sum(factors.get(row, 1.0) for row in rows) / len(rows) if rows else 1.0
            return math.log(1 - _FIXES_ITS_SOURCE + _FIXES_ITS_SOURCE * mean)

        shared = sorted(set(batches[0]).intersection(*batches))
        repeats = min(len(batches) - 1, 5)
        filler = repeats * math.log(_FILLER_RECURS)
        # Given again, a lesson for one row needs that row to have been shown again.
        one_row = (
            fixes_one_of(shared) + math.log(len(shared) / len(batches[0])) if shared else filler
        )
        general = fixes_one_of(sorted({row for batch in batches for row in batch}))
        own = max(factors, key=factors.__getitem__, default=None)
        likelihoods = [
            general + repeats * math.log(min(1, 0.25 + 6 * share)) + tally
            for share in _REACH[2:]
            for tally in [self._fixes[number].likelihood(share, besides=own)]
        ]
        return [filler, one_row + repeats * math.log(0.5), *likelihoods]

    def belief(self, row: int) -> RowBelief:
        """Return what may decide a row, once the lessons that clearly do are settled."""
        *_, (evidence, _, _) = self._layers(self._rows[row], self._reach_on(row))
        runs, mean = self._rows[row], evidence.mean
        tried: Selection = 0
        for selection, _ in runs:
            tried |= selection
        untried = [not tried >> number & 1 for number in range(len(self._reach))]
        pad = [0.0] * (len(untried) - len(evidence.fixed))
        fixes, breaks = (
            [
                share * (chance if is_untried else factor)
                for share, factor, is_untried in zip(shares, [*factors, *pad], untried, strict=True)
            ]
            for shares, factors, chance in (
                (self._reach_on(row), evidence.fixed, (1 - mean) ** 2),
                (self._harm, evidence.broken, mean**2),
            )
        )
        total = 1 + sum(fixes) + sum(breaks)
        return RowBelief(mean, [each / total for each in fixes], [each / total for each in breaks])


def _posteriors(
    log_likelihoods: Sequence[Sequence[float]], prior: Sequence[float]
) -> list[list[float]]:
    """Return each lesson's chances of each kind, under a prior learnt from its neighbours.

    Neighbours are lessons of about the same age: the first are mostly real, and late ones seldom.
    """
    likelihoods = [[math.exp(each - max(row)) for each in row] for row in log_likelihoods]
    posteriors = [_normalised(list(map(mul, prior, row))) for row in likelihoods]
    for _ in range(3):
        before, after = _running_totals(posteriors), _running_totals(posteriors[::-1])[::-1]
        posteriors = [
            _normalised(
                [
                    (_PRIOR_WEIGHT * usual + left + right) * likelihood
                    for usual, left, right, likelihood in zip(prior, *kinds, strict=True)
                ]
            )
            for kinds in zip(before, after, likelihoods, strict=True)
        ]
    return posteriors


def _running_totals(rows: Sequence[Sequence[float]]) -> list[list[float]]:
    """Return, for each row, the decaying total of the rows before it."""
    totals = [[0.0] * len(rows[0])]
    for row in rows[:-1]:
        totals.append([_NEIGHBOUR_DECAY * (a + b) for a, b in zip(totals[-1], row, strict=True)])
    return totals


def _normalised(weights: list[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _given(effect: Effect, outcomes: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Weigh the chance of each possible gain by how well it fits a lesson's average effect.

    This is only ever used against a lesson. Trials favour the rows where a lesson may help, its own
    among them, so a high average shows little.
    """
    variance = effect.variance + _MODEL_ERROR**2
    misfits = [(value - effect.mean) ** 2 / (2 * variance) for _, value in outcomes]
    least = min(misfits)
    chances = _normalised(
        [
            (chance + 1e-12) * math.exp(least - misfit)
            for (chance, _), misfit in zip(outcomes, misfits, strict=True)
        ]
    )
    return [(chance, value) for chance, (_, value) in zip(chances, outcomes, strict=True)]


def _credit(
    kinds: Sequence[float],
    harms: Sequence[float],
    headroom: float,
    effect: Effect | None,
    *,
    removes: bool,
) -> Credit:
    outcomes = [
        (
            kind * hurt,
            _SWING * (reach * headroom - harm * (1 - headroom / 2)) - _LINE_COST * (not reach),
        )
        for kind, reach in zip(kinds, _REACH, strict=True)
        for hurt, harm in zip(harms, _HARM, strict=True)
    ]
    if effect and effect.mean < sum(chance * value for chance, value in outcomes):
        outcomes = _given(effect, outcomes)
    if removes:  # the user's own text may matter on rows that we do not have
        outcomes = [(chance, value - 2 * _LINE_COST) for chance, value in outcomes]
    gain = sum(chance * value for chance, value in outcomes)
    error = math.sqrt(sum(chance * (value - gain) ** 2 for chance, value in outcomes))
    regret = sum(chance * abs(value) for chance, value in outcomes if (value > 0) != (gain > 0))
    reach, harm = sum(map(mul, kinds, _REACH)), sum(map(mul, harms, _HARM))
    fixes_source = _FIXES_ITS_SOURCE * (1 - kinds[_FILLER])
    return Credit(*(round(each, 5) for each in (gain, error, regret, reach, harm, fixes_source)))

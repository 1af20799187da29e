"""Chooses the member to return. The top validation mean is often luck, so it is not enough."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import attrs

from flashevolve.adapters.gepa.search.config import SearchConfig
from flashevolve.adapters.gepa.search.outline import Selection, lessons_in
from flashevolve.adapters.gepa.search.state import Search
from flashevolve.pool import Artifact, Scores

_UNEXPLAINED = 0.03  # the usual gap between a prompt's true score and the sum of its lessons
_CREDIT_WEIGHT = 2.0  # a credit rests on several times the runs of one validation
_TRIED_LUCK = 2.5  # in standard errors: about the luckiest of twenty lessons
_MOST_CHANCE_ERROR = 1.25  # of the paired error, since a dropped lesson's harm is not chance
_TIE = 0.002


@attrs.frozen
class Candidate:
    """A scored prompt. One that is not yet in the pool has no `serial`."""

    serial: int | None
    artifact: Artifact
    scores: Scores
    approach: int
    selection: Selection

    @property
    def mean(self) -> float:
        return math.fsum(self.scores.values()) / len(self.scores)


def choose_winner(
    config: SearchConfig, search: Search, candidates: Sequence[Candidate]
) -> Candidate:
    """Return the best candidate that beats the baseline, or else the baseline.

    Of those that tie, it returns the shortest. A baseline over the size cap need not be beaten.
    """
    baseline = next(each for each in candidates if each.serial == search.baseline)
    errors = [_error(each, baseline) for each in candidates]
    estimates = _estimates(search, candidates, max(errors))
    # The best of many draws looks better than it is, so each further candidate raises the bar.
    luck = 0.5 + 0.5 * math.sqrt(2 * math.log(max(1, len(candidates) - 1)))
    by_chance = _chance_error(config, search, baseline, candidates)

    def margin(candidate: Candidate, error: float) -> float:
        if candidate.approach != baseline.approach:
            return luck * error
        return _TRIED_LUCK * min(by_chance, _MOST_CHANCE_ERROR * error)

    eligible = [
        (estimate, each)
        for each, estimate, error in zip(candidates, estimates, errors, strict=True)
        if config.fits(each.artifact)
        and (
            _beats(search, each, baseline, margin(each, error))
            or not config.fits(baseline.artifact)
        )
    ]
    if not eligible:
        return baseline
    top = max(estimate for estimate, _ in eligible)
    tied = (each for estimate, each in eligible if estimate >= top - _TIE * search.scale)
    return min(tied, key=lambda each: sum(map(len, each.artifact.values())))


def _beats(search: Search, candidate: Candidate, baseline: Candidate, margin: float) -> bool:
    """Say whether a candidate is ahead by the margin, counting its lessons' credit too.

    A clear gain counts double.
    """
    approach = search.approaches[candidate.approach]
    credits = [approach.credit(number) for number in lessons_in(candidate.selection)]
    earned = search.scale * sum(each.gain * (1 + each.is_clear_gain) for each in credits)
    lead = candidate.mean - baseline.mean
    return lead > 0 and lead + _CREDIT_WEIGHT * earned > margin


def _chance_error(
    config: SearchConfig, search: Search, baseline: Candidate, candidates: Sequence[Candidate]
) -> float:
    """Return the standard error of a lead that is all luck, from the runs of the same approach.

    Luck lowers a row's score as often as it raises it, while good lessons only raise it.
    """
    runs = search.approaches[baseline.approach].runs
    new = [c.scores for c in candidates if c.serial is None and c.approach == baseline.approach]
    losses = []
    for index, before in baseline.scores.items():
        later = [score for _, score in runs.get(config.val_rows[index], ())[1:]]
        if later := later + [scores[index] for scores in new]:
            losses.append(statistics.fmean(min(0.0, score - before) ** 2 for score in later))
    return math.sqrt(2 * statistics.fmean(losses) / len(baseline.scores)) if losses else math.inf


def _error(candidate: Candidate, baseline: Candidate) -> float:
    """Return the standard error of the mean difference on the validation rows."""
    gains = [score - baseline.scores[row] for row, score in candidate.scores.items()]
    return statistics.stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 0.0


def _estimates(search: Search, candidates: Sequence[Candidate], error: float) -> list[float]:
    """Move each validation mean towards what the credit of its lessons predicts.

    That credit rests on all of the approach's runs, which are many more than one validation's.
    """
    gains = [search.scale * search.approaches[c.approach].gain(c.selection) for c in candidates]
    starts: dict[int, list[float]] = {}
    for candidate, gain in zip(candidates, gains, strict=True):
        starts.setdefault(candidate.approach, []).append(candidate.mean - gain)
    # Where the credit has predicted the validations badly, it is trusted less.
    misses = [each - statistics.fmean(own) for own in starts.values() for each in own]
    spread = math.fsum(each**2 for each in misses) / max(1, len(misses) - len(starts))
    unexplained = max((_UNEXPLAINED * search.scale) ** 2, spread - error**2 / 2)
    trust = unexplained / (unexplained + error**2 / 2)
    return [
        trust * candidate.mean + (1 - trust) * (statistics.fmean(starts[candidate.approach]) + gain)
        for candidate, gain in zip(candidates, gains, strict=True)
    ]

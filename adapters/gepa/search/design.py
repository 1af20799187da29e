"""Chooses the next trials: which doubtful lessons to put in, and on which rows.

A run is worth most where the rival explanations of a row predict different scores. So a few random
selections are drawn, and each takes the rows on which its outcome is most in doubt.
"""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable, Mapping, Sequence

from flashevolve.adapters.gepa.search.credit import Credit, RowBelief
from flashevolve.adapters.gepa.search.evidence import Runs, bits_of
from flashevolve.adapters.gepa.search.outline import Selection, selection_of

_HIGH, _LOW = 0.92, 0.08  # a row's expected score on either side of a lesson that decides it
_SETTLED_REGRET = 0.0002
_HOPELESS_GAIN = -0.004
_MAX_DOUBTFUL = 48
_SHARES_PUT_IN = (0.5, 0.5, 0.9, 0.5)
_LEAST_DOUBT = 0.01
_REPEAT_DISCOUNT = 0.5


def outlook(belief: RowBelief, bits: Sequence[int]) -> tuple[float, float]:
    """Return a row's expected score under a selection, and the variance of that expectation."""
    high = belief.high_with_none + sum(itertools.compress(belief.raises, bits))
    low = belief.decided - high
    up, down = max(0.0, _HIGH - belief.mean), min(0.0, _LOW - belief.mean)
    shift = high * up + low * down
    return belief.mean + shift, high * up**2 + low * down**2 - shift**2


def _undecided(belief: RowBelief, bits: Sequence[int]) -> float:
    """Return the chance that one of these lessons decides a row."""
    return sum(sum(itertools.compress(each, bits)) for each in (belief.fixes, belief.breaks))


def design_trials(
    credits: Mapping[int, Credit],
    beliefs: Mapping[int, RowBelief],
    select: Callable[[Sequence[int]], Selection],
    *,
    count: int,
    size: int,
    pending: Mapping[int, int],
    known: Mapping[int, Runs],
    rng: random.Random,
) -> list[tuple[Selection, list[int]]]:
    """Return up to `count` selections, each with up to `size` rows.

    `pending` counts each row's runs that are under way. The `known` runs are not worth repeating.
    """
    by_regret = sorted(credits, key=lambda number: -credits[number].regret)
    hopeful = [n for n in by_regret if credits[n].gain > _HOPELESS_GAIN]
    doubtful = [n for n in hopeful[:_MAX_DOUBTFUL] if credits[n].regret > _SETTLED_REGRET]
    kept = [n for n in by_regret if credits[n].gain > 0 and n not in doubtful]
    planned, trials = dict(pending), []
    in_doubt = bits_of(selection_of(doubtful))
    undecided = {row: _undecided(belief, in_doubt) for row, belief in beliefs.items()}
    shortlist = heapq.nlargest(
        count * size + len(pending) // 2, undecided, key=undecided.__getitem__
    )
    ran = {row: {selection for selection, _ in known.get(row, ())} for row in shortlist}
    for turn in range(count if doubtful else 0):
        share = _SHARES_PUT_IN[(turn + len(credits)) % len(_SHARES_PUT_IN)]
        chosen = [n for n in rng.sample(doubtful, len(doubtful)) if rng.random() < share]
        selection = select([*chosen, *kept])
        bits = bits_of(selection)
        doubt = {
            row: outlook(beliefs[row], bits)[1] * _REPEAT_DISCOUNT ** planned.get(row, 0)
            for row in shortlist
            if selection not in ran[row]
        }
        rows = heapq.nlargest(size, doubt, key=doubt.__getitem__)
        if rows := [row for row in rows if doubt[row] > _LEAST_DOUBT]:
            trials.append((selection, rows))
            planned.update({row: planned.get(row, 0) + 1 for row in rows})
    return trials

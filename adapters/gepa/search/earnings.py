"""Tells the user what each kept lesson earned."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from flashevolve.adapters.gepa.search.data import Lesson
from flashevolve.adapters.gepa.search.outline import Selection, lessons_in
from flashevolve.adapters.gepa.search.state import Approach


def earnings(
    approach: Approach, selection: Selection, scale: float, gains: Sequence[float]
) -> list[Lesson]:
    """List a prompt's lessons with their gains, the largest first.

    `gains` are the whole prompt's over the approach's start, by validation row. What the credits do
    not account for of their mean is shared out, most to the lessons that are least certain.
    """
    outline = approach.outline
    means: dict[int, float] = {}
    variances: dict[int, float] = {}
    newest: dict[int, int] = {}
    for number in lessons_in(selection):  # a revision builds on what it revises
        place, credit = outline.place_of(number), approach.credit(number)
        means[place] = means.get(place, 0.0) + scale * credit.gain
        variances[place] = variances.get(place, 0.0) + (scale * credit.error) ** 2
        newest[place] = number
    noise = statistics.variance(gains) / len(gains) if len(gains) > 1 else math.inf
    unexplained = statistics.fmean(gains or [0.0]) - math.fsum(means.values())
    total = (math.fsum(variances.values()) + noise) or 1.0
    lessons = []
    for place, number in newest.items():
        entry, share = outline.entries[number], variances[place] / total
        moved = share * unexplained
        lessons.append(
            Lesson(
                component=entry.component,
                text=entry.text.strip() or f"(removed) {outline.entries[place].text.strip()}",
                gain=round(means[place] + moved, 4),
                # The trials did not show whose this part is, so it is uncertain too.
                error=round(math.sqrt(variances[place] * (1 - share) + moved**2), 4),
            )
        )
    return sorted(lessons, key=lambda lesson: -lesson["gain"])

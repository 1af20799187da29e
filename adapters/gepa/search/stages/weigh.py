"""The stage that gives each lesson its credit, picks the best prompt, and plans trials."""

from __future__ import annotations

import collections
import functools
import random
from collections.abc import Mapping, Sequence

import attrs

from flashevolve._util.text import count
from flashevolve.adapters.gepa.search.config import TRIAL_ROWS, SearchConfig
from flashevolve.adapters.gepa.search.credit import assign_credit
from flashevolve.adapters.gepa.search.data import Trial, Weighed, Weighing
from flashevolve.adapters.gepa.search.design import design_trials, outlook
from flashevolve.adapters.gepa.search.evidence import bits_of, count_repeats
from flashevolve.adapters.gepa.search.outline import Outline, Selection, lessons_in
from flashevolve.adapters.gepa.search.state import Search
from flashevolve.context import Context
from flashevolve.items import Drop, Item
from flashevolve.usercode.executor import in_process

_ENOUGH_REPEATS = 12  # to believe that a prompt always gets the same score on a row


@attrs.frozen
class Weigh:
    """Does the arithmetic as a recorded call in a thread.

    So it never stalls the run, and a replay does not depend on one machine's rounding.
    """

    config: SearchConfig

    async def __call__(self, ctx: Context, item: Item) -> Drop:
        weigh = functools.partial(self._weigh, ctx.state(), item.data, ctx.random.getrandbits(32))
        weighed: Weighed = await ctx.call(in_process(weigh))
        kept, known = len(weighed["lessons"]), count(len(weighed["credits"]), "lesson")
        return Drop(f"weighed {known}, and kept {kept}", weighed, done=True)

    def _weigh(self, search: Search, asked: Weighing, seed: int) -> Weighed:
        number = asked["approach"]
        approach, lowest, scale = search.approaches[number], search.lowest, search.scale
        rows = approach.runs
        if (lowest, scale) != (0, 1):
            rows = {
                row: tuple((selection, (score - lowest) / scale) for selection, score in runs)
                for row, runs in rows.items()
            }
        repeats, changed = count_repeats(rows.values())
        if not changed:  # as at temperature 0, where the same score again shows nothing new
            rows = {row: tuple(dict.fromkeys(runs)) for row, runs in rows.items()}
        earlier = {lesson: approach.credit(lesson) for lesson in approach.credits}
        copied = approach.copies / (1 + approach.copies + len(approach.outline.lessons))
        credits, beliefs = assign_credit(approach.outline, approach.sources, rows, earlier, copied)
        select = functools.partial(self._within_cap, approach.outline)
        helpful = [lesson for lesson, credit in credits.items() if credit.gain > 0]
        best = select(sorted(helpful, key=lambda lesson: -credits[lesson].gain))
        trials = design_trials(
            credits,
            beliefs,
            select,
            count=asked["trials"],
            size=TRIAL_ROWS,
            pending=collections.Counter(asked["pending"]),
            known={} if changed or repeats < _ENOUGH_REPEATS else rows,
            rng=random.Random(seed),
        )
        bits = bits_of(best)
        return Weighed(
            approach=number,
            credits=[(lesson, list(credit)) for lesson, credit in credits.items()],
            lessons=lessons_in(best),
            expected=[(row, round(outlook(each, bits)[0], 2)) for row, each in beliefs.items()],
            trials=[
                Trial(approach=number, lessons=lessons_in(selection), rows=chosen, planned=True)
                for selection, chosen in trials
            ],
        )

    def _within_cap(self, outline: Outline, preferred: Sequence[int]) -> Selection:
        """Select as many of these lessons as make an allowed prompt, the first ones first."""
        if self._allows(outline, selection := outline.select(preferred)):
            return selection
        taken: list[int] = []
        for lesson in preferred:
            if self._allows(outline, outline.select([*taken, lesson])):
                taken.append(lesson)
        return outline.select(taken)

    def _allows(self, outline: Outline, selection: Selection) -> bool:
        """Lessons that are each allowed may together be too long, or remove a variable."""
        artifact: Mapping[str, str] = outline.render(selection)
        objections = (self.config.objection(name, text) for name, text in artifact.items())
        return self.config.fits(artifact) and not any(objections)

"""The search's own state, folded from the events."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from flashevolve import events as ev
from flashevolve.adapters.gepa.search.config import SearchConfig
from flashevolve.adapters.gepa.search.credit import Credit, Sources
from flashevolve.adapters.gepa.search.data import (
    Addition,
    Merged,
    Reflection,
    Trial,
    Tried,
    Weighed,
)
from flashevolve.adapters.gepa.search.evidence import Runs
from flashevolve.adapters.gepa.search.outline import (
    Entry,
    Outline,
    Selection,
    lessons_in,
    selection_of,
)
from flashevolve.items import Item
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.tasks.task import Trace

_RUNS_KEPT = 48  # for each row
_REFUSALS_KEPT = 3


@attrs.frozen(kw_only=True)
class Approach:
    """A starting prompt, the lessons that were written for it, and all that is known of them.

    `misses` has each training row's last trace with a miss, and `shown` counts how often
    reflections on each component have seen it. `best`, `expected` and `trials` come from the last
    weighing, since which there are `unweighed` runs. `newest_gain` is its newest lesson that
    clearly helps, and it had had `gained_at` reflections when that was found.
    """

    outline: Outline
    sources: Mapping[int, Sources] = attrs.Factory(dict)
    runs: Mapping[int, Runs] = attrs.Factory(dict)
    misses: Mapping[int, Trace] = attrs.Factory(dict)
    shown: Mapping[str, Mapping[int, int]] = attrs.Factory(dict)
    reflections: int = 0
    copies: int = 0
    credits: Mapping[int, tuple[float, ...]] = attrs.Factory(dict)
    best: Selection = 0
    expected: Mapping[int, float] = attrs.Factory(dict)
    trials: tuple[Trial, ...] = ()
    unweighed: int = 0
    has_news: bool = False  # a reflection has been merged since the last weighing
    newest_gain: int = -1
    gained_at: int = 0
    lead: float = 0.0  # over the best member's approach, on the rows that both have run
    lead_error: float = 0.0

    def credit(self, number: int) -> Credit:
        return Credit(*self.credits[number])

    def gain(self, selection: Selection) -> float:
        """Return what these lessons are expected to add to the starting prompt's score."""
        return sum(self.credit(n).gain for n in lessons_in(selection) if n in self.credits)


@attrs.frozen(kw_only=True)
class Search:
    """`members` gives each scored member's approach and selection, by serial.

    The `baseline` member is the one to beat, and the `leader` is the best member's approach.
    `calls` counts the metric calls that have been handed out. The search has `concluded` if nothing
    was learnt after its final validation.
    """

    approaches: tuple[Approach, ...]
    baseline: int
    members: Mapping[int, tuple[int, Selection]] = attrs.Factory(dict)
    leader: int = 0
    calls: int = 0
    validations: int = 0
    reflections: int = 0
    asking: Mapping[int, Reflection] = attrs.Factory(dict)  # by item
    refusals: tuple[str, ...] = ()
    prompt_limit: int | None = None
    lowest: float = 0.0
    highest: float = 0.0
    concluded: bool = False

    def changed(self, number: int, **changes: Any) -> Search:
        """Return the search with these fields of one approach changed."""
        approaches = list(self.approaches)
        approaches[number] = attrs.evolve(approaches[number], **changes)
        return attrs.evolve(self, approaches=tuple(approaches))

    def prompt(self, approach: int, lessons: Iterable[int]) -> Artifact:
        return self.approaches[approach].outline.render(selection_of(lessons))

    @property
    def scale(self) -> float:
        return (self.highest - self.lowest) or 1.0


def initial(config: SearchConfig, pool: Pool) -> Search:
    """Begin from the seed, or from the best member that a fork inherits."""
    start = pool.best
    top = config.perfect_score if math.isfinite(config.perfect_score) else 0.0
    search = Search(
        approaches=(Approach(outline=Outline.of(start.artifact, config.whole_components)),),
        baseline=start.serial,
        lowest=min(0.0, top),
        highest=top,
    )
    return search if start.provisional else _scored(config, search, start, 0, 0)


def reduce(config: SearchConfig, search: Search, event: ev.Event, pool: Pool) -> Search:
    match event:
        case ev.Queued(item=item) if item.step == 0 and item.data:
            return _admitted(config, search, item)
        case ev.Queued(item=item) if item.stage == "merge" and not item.repaired:
            limit = item.data["proposals"][0]["limit"] or search.prompt_limit
            return attrs.evolve(search, prompt_limit=limit)
        case ev.Ended(stage="propose"):
            return _answered(search, event)
        case ev.Finished(stage="trial") if event.data:
            return _tried(search, event.data)
        case ev.Finished(stage="merge") if event.data:
            return _merged(config, search, event.data)
        case ev.Finished(stage="weigh") if event.data:
            return _with_leads(_weighed(search, event.data))
        case ev.Committed(member=member):
            data = member.data
            search = _scored(
                config, search, member, data["approach"], selection_of(data["selection"])
            )
            leader, _ = search.members.get(pool.best.serial, (0, 0))
            return _with_leads(attrs.evolve(search, leader=leader))
    return search


def _admitted(config: SearchConfig, search: Search, item: Item) -> Search:
    number = item.data["approach"]
    approach = search.approaches[number]
    if item.stage == "weigh":  # what arrives from here on is for the next weighing
        return search.changed(number, unweighed=0, has_news=False)
    if item.stage == "validate":
        calls, validations = search.calls + len(config.val_rows), search.validations + 1
        return attrs.evolve(
            search, calls=calls, validations=validations, concluded=item.data["final"]
        )
    search = attrs.evolve(search, concluded=False)
    if item.stage == "trial":
        trial: Trial = item.data
        search = attrs.evolve(search, calls=search.calls + len(trial["rows"]))
        return search.changed(number, trials=approach.trials[1:]) if "planned" in trial else search
    return _counted(
        attrs.evolve(search, asking={**search.asking, item.id: item.data}), item.data, 1
    )


def _answered(search: Search, ended: ev.Ended) -> Search:
    """A reflection that failed has used up nothing, so a resume can make it again."""
    asking = dict(search.asking)
    if (asked := asking.pop(ended.item, None)) and isinstance(ended, ev.Failed):
        search = _counted(search, asked, -1)
    return attrs.evolve(search, asking=asking)


def _counted(search: Search, asked: Reflection, step: int) -> Search:
    approach = search.approaches[asked["approach"]]
    counts = dict(approach.shown.get(asked["component"], {}))
    counts.update({row: counts.get(row, 0) + step for row in asked["rows"]})
    shown = {**approach.shown, asked["component"]: counts}
    search = attrs.evolve(search, reflections=search.reflections + step)
    return search.changed(asked["approach"], shown=shown, reflections=approach.reflections + step)


def _with_runs(
    search: Search, number: int, selection: Selection, scores: Mapping[int, float]
) -> Search:
    approach = search.approaches[number]
    runs = dict(approach.runs)
    for row, score in scores.items():
        runs[row] = (*runs.get(row, ()), (selection, score))[-_RUNS_KEPT:]
    lowest, highest = min(search.lowest, *scores.values()), max(search.highest, *scores.values())
    search = attrs.evolve(search, lowest=lowest, highest=highest)
    return search.changed(number, runs=runs, unweighed=approach.unweighed + len(scores))


def _tried(search: Search, tried: Tried) -> Search:
    number, scores = tried["approach"], dict(zip(tried["rows"], tried["scores"], strict=True))
    misses = {**search.approaches[number].misses, **{each["row"]: each for each in tried["misses"]}}
    search = _with_runs(search, number, selection_of(tried["lessons"]), scores)
    return search.changed(number, misses=misses)


def _scored(
    config: SearchConfig, search: Search, member: Member, number: int, selection: Selection
) -> Search:
    if member.serial in search.members:  # only its lessons' credit has changed
        return search
    scores = {config.val_rows[index]: score for index, score in member.scores.items()}
    members = {**search.members, member.serial: (number, selection)}
    return _with_runs(attrs.evolve(search, members=members), number, selection, scores)


def _merged(config: SearchConfig, search: Search, merged: Merged) -> Search:
    for addition in merged["additions"]:
        search = add(config, search, addition)
    refusals = tuple(dict.fromkeys((*search.refusals, *merged["refusals"])))
    return attrs.evolve(search, refusals=refusals[-_REFUSALS_KEPT:])


def add(config: SearchConfig, search: Search, addition: Addition) -> Search:
    """Return the search with a reflection's lessons, or with its new approach."""
    if "start" in addition:
        approach = Approach(outline=Outline.of(addition["start"], config.whole_components))
        return attrs.evolve(search, approaches=(*search.approaches, approach))
    approach = search.approaches[addition["approach"]]
    sources = dict(approach.sources)
    for number, rows in addition["sources"]:
        sources[number] = (*sources.get(number, ()), tuple(rows))
    outline = approach.outline.extended(Entry(**entry) for entry in addition["entries"])
    copies = approach.copies + addition["copies"]
    return search.changed(
        addition["approach"], outline=outline, sources=sources, copies=copies, has_news=True
    )


def _weighed(search: Search, weighed: Weighed) -> Search:
    number = weighed["approach"]
    approach = search.approaches[number]
    credits = {lesson: Credit(*credit) for lesson, credit in weighed["credits"]}
    newest = max((lesson for lesson, credit in credits.items() if credit.is_clear_gain), default=-1)
    if newest > approach.newest_gain:
        search = search.changed(number, newest_gain=newest, gained_at=approach.reflections)
    return search.changed(
        number,
        credits={lesson: tuple(credit) for lesson, credit in credits.items()},
        best=selection_of(weighed["lessons"]),
        expected=dict(weighed["expected"]),
        trials=tuple(weighed["trials"]),
    )


def _with_leads(search: Search) -> Search:
    """Compare each approach with the leader, row by row."""
    if len(search.approaches) == 1:
        return search
    theirs, approaches = search.approaches[search.leader].expected, []
    for number, approach in enumerate(search.approaches):
        leads = [mine - theirs[row] for row, mine in approach.expected.items() if row in theirs]
        lead = math.fsum(leads) / max(1, len(leads))
        spread = math.fsum((each - lead) ** 2 for each in leads) + 0.25
        error = 0.0 if number == search.leader else math.sqrt(spread) / (1 + len(leads))
        approaches.append(attrs.evolve(approach, lead=lead, lead_error=error))
    return attrs.evolve(search, approaches=tuple(approaches))

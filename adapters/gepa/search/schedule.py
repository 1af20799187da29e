"""Decides what the search does next: validate, weigh, reflect or try."""

from __future__ import annotations

import collections
import heapq
import random
from collections.abc import Iterator

from flashevolve.adapters.gepa.search.config import TRIAL_ROWS, SearchConfig
from flashevolve.adapters.gepa.search.data import Reflection, Trial, Validation, Weighing
from flashevolve.adapters.gepa.search.outline import lessons_in
from flashevolve.adapters.gepa.search.pacing import SHOWN_DISCOUNT, Pacing
from flashevolve.adapters.gepa.search.state import Approach, Search
from flashevolve.items import Work
from flashevolve.workflow import AdmissionContext

_WORTH_VALIDATING = 0.02
_ENOUGH_MISSES = 0.45  # of a minibatch, counting each by its chance of teaching something
_SCREENING_ROWS = 16
_GROWTH_DECAY, _LEAST_GROWTH = 0.8, 0.15
_STAGNATION = 0.02
_AFRESH_AFTER = 6  # reflections that brought nothing


class Schedule:
    """The choices at one admission."""

    def __init__(self, config: SearchConfig, search: Search, context: AdmissionContext) -> None:
        self._config, self._search, self._context = config, search, context
        self._pacing = Pacing(config, search, context)
        self._live = collections.defaultdict(list)
        for item in context.live:
            self._live[item.stage].append(item.data or {})
        self._reflecting = sum(len(self._live[stage]) for stage in ("propose", "repair", "merge"))
        self._in_flight = sum(len(trial["rows"]) for trial in self._live["trial"])

    def next_work(self) -> Work | None:
        """Return the most pressing work that the budget allows."""
        if self._pacing.left < TRIAL_ROWS:
            return None
        contenders = self._contenders()
        if self._search.validations == 1 and any(self._live["validate"]):
            return (
                None  # the first lessons are the large ones, so they get the server to themselves
            )
        return (
            self._weighing(contenders)
            or self._validation(contenders)
            or self._screening(contenders)
            or self._reflection(contenders)
            or self._trial(contenders)
        )

    def last_work(self) -> Work | None:
        """Return what is left to do when the search is over: weigh, validate, name the winner."""
        search = self._search
        if search.concluded or not search.members:
            return None
        for number in (contenders := self._contenders()):
            if search.approaches[number].unweighed or search.approaches[number].has_news:
                return Work(stage="weigh", data=Weighing(approach=number, trials=0, pending=[]))
        return self._validate(max(contenders, key=self._prospect), final=True)

    @property
    def _awaits_first_wave(self) -> bool:
        """Whether the first reflections are still under way. Their lessons are tried together."""
        search = self._search
        return (
            not search.validations
            and 0 < self._reflecting <= search.reflections <= self._pacing.first_wave
        )

    def _prospect(self, number: int) -> float:
        approach = self._search.approaches[number]
        return approach.lead - (0 if approach.expected else 1) + self._is_needed(number)

    def _is_needed(self, number: int) -> bool:
        """Say whether an approach is within the size cap while the leader is not."""
        starts = (self._search.approaches[n].outline.start for n in (number, self._search.leader))
        return next(fitting := map(self._config.fits, starts)) and not next(fitting)

    def _promise(self, number: int) -> float:
        """Return an approach's lead, with room for chance and for lessons that it has yet to get.

        A young approach may gain as much as the leader did, so it is not judged on its start. The
        longer one has brought nothing, the more a longer shot is worth instead.
        """
        search, pool = self._search, self._context.pool
        approach = search.approaches[number]
        if not approach.expected and number != search.leader:
            return 1.0
        hope = approach.lead + approach.lead_error + self._is_needed(number)
        if self._config.compact:
            return hope
        gained = (
            (pool.best.mean - pool[search.baseline].mean) / search.scale if search.members else 0
        )
        growth = max(_LEAST_GROWTH, gained) * _GROWTH_DECAY**approach.reflections
        return hope + growth - _STAGNATION * max(0, self._pacing.fruitless(approach))

    def _contenders(self) -> list[int]:
        """List the approaches that could yet win, the most promising first."""
        promise = [self._promise(number) for number in range(len(self._search.approaches))]
        bar = min(0.0, promise[self._search.leader])
        alive = [number for number, each in enumerate(promise) if each >= bar]
        return sorted(alive, key=lambda number: -promise[number])

    def _is_live(self, stage: str, number: int) -> bool:
        return any(data.get("approach") == number for data in self._live[stage])

    def _pending(self, number: int) -> list[int]:
        return [row for t in self._live["trial"] if t["approach"] == number for row in t["rows"]]

    def _weighing(self, contenders: list[int]) -> Work | None:
        for number in contenders:
            approach = self._search.approaches[number]
            enough = self._pacing.in_flight / 2 if self._is_live("trial", number) else 1
            is_due = approach.has_news or (approach.unweighed >= enough and not approach.trials)
            if is_due and not self._is_live("weigh", number):
                trials = max(3, self._pacing.in_flight // (2 * TRIAL_ROWS))
                data = Weighing(approach=number, trials=trials, pending=self._pending(number))
                return Work(stage="weigh", data=data)
        return None

    def _validation(self, contenders: list[int]) -> Work | None:
        search, pacing = self._search, self._pacing
        if any(self._live["validate"]) or not pacing.may_validate or self._awaits_first_wave:
            return None
        for number in sorted(contenders, key=self._prospect, reverse=True):
            approach = search.approaches[number]
            if approach.has_news or self._is_live("weigh", number) or self._prospect(number) < 0:
                continue
            scored = [approach.gain(each) for n, each in search.members.values() if n == number]
            if not scored and self._unscreened(number):
                continue
            if not scored or approach.gain(approach.best) - max(scored) >= _WORTH_VALIDATING:
                work = self._validate(number, final=False)
                if not any(
                    member.artifact == work.artifact for member in self._context.pool.members
                ):
                    return work
        return None

    def _validate(self, number: int, *, final: bool) -> Work:
        approach, pool = self._search.approaches[number], self._context.pool
        artifact = approach.outline.render(approach.best)
        parent = next((each for each in pool.confirmed if each.artifact == artifact), pool.best)
        data = Validation(approach=number, lessons=lessons_in(approach.best), final=final)
        return Work(stage="validate", artifact=artifact, parents=[parent.serial], data=data)

    def _unscreened(self, number: int) -> bool:
        wanted = min(_SCREENING_ROWS, len(self._config.task.train))
        return number > 0 and len(self._search.approaches[number].expected) < wanted

    def _screening(self, contenders: list[int]) -> Work | None:
        """Try a new approach on a few rows, and on more only if it still could win."""
        for number in contenders:
            busy = self._is_live("trial", number) or self._is_live("weigh", number)
            if self._unscreened(number) and not busy and (work := self._rollout(number)):
                return work
        return None

    def _reflection(self, contenders: list[int]) -> Work | None:
        """Reflect on an approach's misses, or else run it on more rows to find some."""
        search, pacing, config = self._search, self._pacing, self._config
        in_first_wave = search.reflections < pacing.first_wave
        busy = self._awaits_first_wave or self._reflecting >= max(1, pacing.first_wave // 3)
        if busy and not in_first_wave:
            return None
        idle = not (self._in_flight or self._live["weigh"])
        idle = idle and not self._trial(contenders)
        if not pacing.may_reflect(idle=idle and not self._live["validate"]):
            return None
        for number in contenders:
            approach = search.approaches[number]
            if pacing.has_levelled_off(approach) or (config.compact and number != search.leader):
                continue
            if self._unscreened(number) or (approach.has_news and not in_first_wave):
                return None
            component = list(config.seed)[approach.reflections % len(config.seed)]
            worth = dict(self._misses(approach, component))
            rows = heapq.nlargest(config.minibatch, worth, key=worth.__getitem__)
            if sum(map(worth.__getitem__, rows)) < _ENOUGH_MISSES * config.minibatch:
                if work := self._rollout(number):
                    return work
                if any("planned" not in trial for trial in self._live["trial"]):
                    return None
            if sum(map(worth.__getitem__, rows)) > pacing.least_worth:
                fruitless = pacing.fruitless(approach)
                data = Reflection(
                    approach=number,
                    lessons=lessons_in(approach.best),
                    component=component,
                    rows=rows,
                    turn=search.reflections,
                    afresh=fruitless % _AFRESH_AFTER == _AFRESH_AFTER - 1 and not in_first_wave,
                )
                return Work(stage="propose", parents=[self._context.pool.best.serial], data=data)
        return None

    def _misses(self, approach: Approach, component: str) -> Iterator[tuple[int, float]]:
        """Yield each missed row, with the chance that showing it would teach something."""
        shown, search = approach.shown.get(component, {}), self._search
        showings = self._pacing.showings
        for row, trace in approach.misses.items():
            if shown.get(row, 0) >= showings:
                continue
            expected = approach.expected.get(row, (trace["score"] - search.lowest) / search.scale)
            jitter = 1 - 0.2 * self._context.random.random()
            yield row, jitter * (1.05 - expected) * SHOWN_DISCOUNT ** shown.get(row, 0)

    def _rollout(self, number: int) -> Work | None:
        """Run an approach's best prompt on training rows that it has not met."""
        approach, pacing = self._search.approaches[number], self._pacing
        asked = set(self._pending(number))
        first = self._search.reflections < pacing.first_wave
        room = pacing.first_wave * self._config.minibatch if first else 3 * TRIAL_ROWS
        if len(asked) >= (TRIAL_ROWS if self._config.compact else room):
            return None
        size = len(self._config.task.train)
        order = random.Random(self._config.random_seed).sample(range(size), size)
        traced = approach.runs if self._config.val_rows.start else {}
        rows = [row for row in order if row not in traced and row not in asked]
        if not self._config.val_rows.start:  # a validation ran them all, but kept no traces
            rows = [r for r in rows if r not in approach.misses and self._needs_trace(approach, r)]
        if not rows:
            return None
        trial = Trial(approach=number, lessons=lessons_in(approach.best), rows=rows[:TRIAL_ROWS])
        return Work(stage="trial", data=trial)

    def _needs_trace(self, approach: Approach, row: int) -> bool:
        runs = approach.runs.get(row, ())
        return not runs or (len(runs) < 3 and runs[-1][1] != self._config.perfect_score)

    def _trial(self, contenders: list[int]) -> Work | None:
        if self._awaits_first_wave:
            return None
        if self._in_flight >= self._pacing.in_flight or not self._pacing.may_try:
            return None
        for number in contenders:
            if trials := self._search.approaches[number].trials:
                return Work(stage="trial", data=trials[0])
        return None

"""Decides what the search does next, and when it stops.

A round is some reflections on the head, and a trial of their edits. It has as many reflections as
cost the same as its measurements, and at least one. So a dear reflection model beside a cheap task
is asked once, about all the failures, and a slow task gets many ideas for each trial. It has
more if reflections clearly help, but each mends too little for the trials that are left.

Sets of worked examples come first, since they cost no reflection and leave it the harder failures.
They take up to half of the budget, and more once reflections have stopped helping.

Validation can only show a gain that is larger than its own error, so the head is validated once it
has gained that much on the training rows. Calls for one last validation are always kept back.
"""

from __future__ import annotations

import collections
import functools
import math
import random
import statistics

import attrs

from flashevolve._util.text import count
from flashevolve.budget import PRICE_MARGIN
from flashevolve.items import Work
from flashevolve.rows.row import examples_in
from flashevolve.search import constants
from flashevolve.search.edits import Edit
from flashevolve.search.prompts import kind_of
from flashevolve.search.state import Attempt, Search, SearchConfig
from flashevolve.search.worked_examples import Example, edit_of, with_examples
from flashevolve.tasks.task import ANY_COMPONENT, involves
from flashevolve.workflow import AdmissionContext, BudgetSpent, NothingLeft


class Schedule:
    """The choices at one admission."""

    def __init__(self, config: SearchConfig, search: Search, context: AdmissionContext) -> None:
        self._config, self._search, self._context = config, search, context
        self._head = search.candidates[search.head]
        self._live = collections.Counter(item.stage for item in context.live)
        self._validation = len(config.task.val)
        shown = len(examples_in(self._head.artifact)) if config.examples else 0
        self._left = self._calls_with(shown)
        self._spare = self._left - self._validation
        examples = (self._head.examples.get(row) for row in search.rows)
        self._failures = [each["row"] for each in examples if each and config.is_failure(each)]

    def next_work(self) -> Work | None:
        return self._naming() or self._early_validation() or self._diagnosis() or self._searching()

    def last_work(self) -> Work | None:
        """Validate the head if it has no score and the budget allows, or else name the winner."""
        left = self._context.calls_left
        if not self._head.val and (left is None or left >= self._validation):
            return self._validate(self._search.head)
        return self._naming()

    def stop_detail(self) -> str:
        search, rounds = self._search, count(self._search.fruitless, "round")
        is_spent = False
        if self._head.train and not self._failures and not self._unseen_rows():
            why = "no training row fails, so there is nothing to learn from"
        elif self._config.examples_only and self._head.met and not self._drawn:
            why = "no training row has a right reply that fits in the prompt as an example"
        elif self._config.examples_only and search.misses >= self._usual_patience():
            why = f"the last {count(search.misses, 'set')} of examples brought no clear gain"
        elif self._has_levelled_off() and len(search.candidates) == 1:
            cause = f", since {search.last_fault}" if search.last_fault else ""
            why = f"{rounds} of reflection gave no edit that could be run{cause}"
        elif self._has_levelled_off() and not (search.backlog or self._only_tried_together()):
            why = f"the last {rounds} brought no clear gain, so more spending is unlikely to pay"
        else:
            why, is_spent = "what is left would not pay for another trial and its validation", True
        if not search.winner and len(search.candidates) > 1:
            why += "; no candidate beat the seed by more than noise"
        return BudgetSpent(why) if is_spent else NothingLeft(why)

    # Validation

    def _validate(self, index: int) -> Work:
        search, candidate = self._search, self._search.candidates[index]
        serials = (search.candidates[n].serial for n in search.lineage(index))
        parent = next(serial for serial in serials if serial is not None)
        return Work(stage="validate", artifact=candidate.artifact, parents=[parent])

    def _naming(self) -> Work | None:
        """Name the winner, if a trial has changed it since the last validation. That is free."""
        winner = self._search.candidates[self._search.winner]
        if self._live["validate"] or not winner.val:
            return None
        is_named = winner.serial == self._context.pool.best.serial
        return None if is_named else self._validate(self._search.winner)

    def _early_validation(self) -> Work | None:
        search, trial = self._search, self._search.trial
        busy = [item.artifact for item in self._context.live if item.stage == "validate"]
        wanted = [search.head] if self._is_worth_validating() else []
        if trial and trial.rows and trial.candidate is not None and self._validates_at_once():
            is_plain = all(search.edits[id].kind == "plain" for id in trial.applied)
            if is_plain and not (trial.attempt.undo or trial.attempt.splits):
                wanted.append(trial.candidate)
        for index in wanted:
            candidate = search.candidates[index]
            if not (candidate.val or candidate.is_vetoed or candidate.artifact in busy):
                return self._validate(index)
        return None

    def _is_ample(self) -> bool:
        """Say whether the budget pays for twice the usual rounds, each with its validation.

        A cap on time does not count, since saving calls would only lose time.
        """
        calls = self._context.calls_likely
        return calls is None or calls >= 2 * constants.ROUNDS * self._round_calls()

    def _validates_at_once(self) -> bool:
        """Say whether to validate a candidate beside its trial, as it is likely to pass."""
        search = self._search
        is_first = len(search.candidates) == 2 and self._spare >= 2 * self._round_calls()
        is_likely = is_first or (self._is_ample() and not search.has_failed)
        return is_likely and not self._config.shares_rows and not self._config.compact

    def _is_worth_validating(self) -> bool:
        search = self._search
        ancestors = (search.candidates[n] for n in search.lineage(search.head))
        if self._head.val or (checked := next((x for x in ancestors if x.val), None)) is None:
            return False
        if self._config.shares_rows and len(self._head.train) == len(self._head_rows()):
            return True  # it costs nothing
        since = self._config.compared(self._head, checked)
        error = math.sqrt(since.squares / max(1, since.rows) / self._validation)
        is_visible = since.gain > constants.CLEAR * error or (self._is_ample() and since.gain > 0)
        return is_visible and self._spare >= self._round_calls()

    def _head_rows(self) -> list[int]:
        return self._config.evidence_rows(self._head.artifact, "val", range(self._validation))

    # Worked examples

    def _drawing(self) -> Work | None:
        """Try another set of examples, unless several in a row have failed."""
        search = self._search
        if not (self._config.examples and self._failures) or self._spare < len(search.rows):
            return None
        if search.misses >= self._usual_patience():
            return None
        drawn = list(self._drawn)
        while drawn and self._calls_with(len(drawn)) < self._round_calls():
            drawn.pop()
        origin = f"draw {len(search.example_sets) + 1}"
        return self._showing(edit_of(self._next_id(), drawn, origin), drawn) if drawn else None

    def _calls_with(self, examples: int) -> float:
        """Return the calls that the caps leave, if each shows so many examples.

        The measured price lags behind so large a step, so this starts from the mean call so far.
        """
        context, candidates = self._context, self._search.candidates
        caps = [x for x in (context.calls_likely, context.calls_in_time) if x is not None]
        counts = [len(each.train) + len(each.val) for each in candidates]
        if examples and context.calls_paid_for is not None and any(counts):
            size = self._config.example_rows.call_size
            sizes = [size(each.artifact, len(examples_in(each.artifact))) for each in candidates]
            growth = size(self._head.artifact, examples) / statistics.fmean(sizes, counts)
            caps.append(int(context.calls_paid_for / growth / PRICE_MARGIN))
        return min(caps, default=math.inf)

    @functools.cached_property
    def _drawn(self) -> list[Example]:
        """The next set of examples, cut to the size cap."""
        config, head = self._config, self._head
        replies = {
            row: trace["records"][ANY_COMPONENT][0]["Reply"]
            for row, trace in head.examples.items()
            if not config.is_failure(trace)
        }
        rng = random.Random(f"{config.random_seed}/examples/{self._next_id()}")
        drawn = config.example_rows.draw(head.artifact, config.examples, rng, replies)
        for veto in self._search.vetoes:
            drawn = [each for each in drawn if not veto.is_in(edit_of(0, [each], "").added)]
        while drawn and config.excess(with_examples(head.artifact, drawn)):
            drawn.pop()
        return drawn

    def _halving(self) -> Work | None:
        """Try the first half of the head's examples, since every call pays for each of them."""
        search, shown = self._search, examples_in(self._head.artifact)
        half = shown[: len(shown) // 2] if self._config.examples else []
        if not half or self._spare < len(search.rows) or self._live["validate"]:
            return None
        edit = edit_of(self._next_id(), half, f"the first of the best {len(shown)}")
        if any(edit.changes == each.changes for each in search.edits.values()):
            return None
        if not self._head.val and self._spare >= self._round_calls():
            return self._validate(search.head)
        return self._showing(edit, half, splits=1)

    def _next_id(self) -> int:
        return self._search.first_id + len(self._search.example_sets)

    def _showing(self, edit: Edit, examples: list[Example], splits: int = 0) -> Work:
        work = self._retry(Attempt(edits=(edit.id,), splits=splits))
        artifact = with_examples(self._head.artifact, examples)
        data = {**work.data, "examples": attrs.asdict(edit)}
        return attrs.evolve(work, artifact=artifact, data=data)

    # Training rows

    def _round_calls(self) -> int:
        return len(self._search.rows) + self._validation

    def _unseen_rows(self) -> list[int]:
        seen = set(self._search.rows)
        return [row for row in self._config.training_order if row not in seen]

    def _diagnosis(self) -> Work | None:
        """Run the head on the rows that it has not met, or on more if it has few failures."""
        search, config = self._search, self._config
        is_busy = any(self._live[stage] for stage in ("diagnose", "propose", "repair", "trial"))
        if is_busy or (config.shares_rows and not search.candidates[0].val):
            return None
        met = set(self._head.met)
        rows = [row for row in search.rows if row not in met]
        if not search.rows:
            share = (self._calls_with(config.examples) - self._validation) / (constants.ROUNDS + 1)
            size = min(max(share, constants.FEWEST_ROWS), self._spare / 2)
            is_short = config.compact and not config.examples
            most = constants.FEWEST_ROWS if is_short else self._most_rows()
            rows = self._unseen_rows()[: int(max(1, min(size, most)))]
        elif not rows and len(search.rows) < len(config.task.train) and self._wants_more_rows():
            rows = self._unseen_rows()[: len(search.rows)]
            rows = rows if self._failures else rows[: int(min(len(rows), self._spare / 2))]
        unmet = [row for row in rows if row not in met]
        if not rows or len(unmet) > self._spare:
            return None
        data = {"candidate": search.head, "rows": unmet, "in_use": rows}
        return Work(stage="diagnose", data=data)

    def _most_rows(self) -> float:
        """Return the size of the first trial, which may be a validation's if the budget is ample.

        A smaller trial cannot see the gains that a large validation can, and its rows go out
        together, so it would take as long and leave servers idle.
        """
        calls = math.inf if self._context.calls_likely is None else self._context.calls_likely
        ample = calls / (2 * constants.ROUNDS) - self._validation
        return max(constants.MOST_ROWS, min(self._validation, ample))

    def _wants_more_rows(self) -> bool:
        is_stale = self._search.fruitless >= constants.PATIENCE - 1 and not self._config.compact
        is_few = len(self._failures) < constants.FEWEST_FAILURES and not self._config.compact
        spare = self._calls_with(self._config.examples) - self._validation
        is_affordable = spare >= constants.ROUNDS * len(self._search.rows)
        return not self._failures or ((is_stale or is_few) and is_affordable)

    # Reflections and trials

    def _searching(self) -> Work | None:
        search, live = self._search, self._live
        if search.is_round_open and live["propose"] and not search.trial and not live["repair"]:
            is_afresh = any(item.data and item.data.get("afresh") for item in self._context.live)
            has_room = search.round_size < self._width and not is_afresh
            return self._reflection(search.round) if has_room and self._failures else None
        if search.trial or live["repair"] or not self._affords_trial():
            return None
        is_idle = not (live["propose"] or live["trial"] or live["diagnose"])
        if urgent := [each for each in search.backlog if each.urgent]:
            return self._retry(urgent[0]) if is_idle else None
        is_early = not search.example_sets or self._spare >= self._context.calls_spent
        if is_early and not search.is_round_open and (drawing := self._drawing()):
            return drawing if is_idle else None
        if self._failures and not (self._config.examples_only or self._has_levelled_off()):
            waiting = live["propose"] + live["trial"]
            has_room = not search.is_round_open and waiting < self._width > 1
            return self._reflection(search.round + 1) if is_idle or has_room else None
        if not is_idle or not self._head.met:
            return None
        if search.backlog and self._failures:
            return self._retry(search.backlog[0])
        return self._drawing() or self._undoing() or self._halving() or self._restarting()

    def _restarting(self) -> Work | None:
        """Start again from the seed, once, if the budget would pay for as much again.

        Two searches end far apart by chance, and edits seldom lead from one approach to another.
        """
        search, config, seed = self._search, self._config, self._search.candidates[0]
        is_able = not (config.compact or config.examples_only)
        if search.has_restarted or not is_able or self._spare < self._context.calls_spent:
            return None
        if not self._failures or len(search.candidates) == 1 or self._live["validate"]:
            return None
        if not self._head.val:
            return self._validate(search.head)
        failed = [row for row, trace in seed.examples.items() if config.is_failure(trace)]
        data = {
            "candidate": 0,
            "component": config.editable[0],
            "failed": failed[: config.minibatch],
            "round": search.round + 1,
            "afresh": True,
        }
        return Work(stage="propose", parents=[seed.serial or 0], data=data) if failed else None

    def _affords_trial(self) -> bool:
        """Say whether a trial is worth the calls. A short one may not put the head at risk."""
        is_safe = self._head.val or not self._search.head or self._live["validate"]
        return self._spare >= (0 if is_safe else len(self._search.rows) // 2)

    def _retry(self, attempt: Attempt) -> Work:
        data = {"attempt": attrs.asdict(attempt)}
        return Work(stage="trial", artifact=self._head.artifact, parents=self._parents(), data=data)

    def _parents(self) -> list[int]:
        return [self._context.pool.best.serial if self._head.serial is None else self._head.serial]

    def _undoing(self) -> Work | None:
        """Try the head without an edit that has only been tried with others, to shorten it."""
        search, doubtful = self._search, self._only_tried_together()
        if not doubtful or self._spare < len(search.rows) or self._live["validate"]:
            return None
        if not (self._head.val or search.undone) and self._spare >= self._round_calls():
            return self._validate(search.head)
        return self._retry(Attempt(edits=(doubtful[-1],), undo=True))

    def _only_tried_together(self) -> list[int]:
        """List the head's edits that have had no trial alone, while that is worth its cost."""
        search = self._search
        if search.has_restarted and search.winner not in search.lineage(search.head)[:-1]:
            return []
        if 2 * search.undo_calls >= self._context.calls_spent - search.undo_calls:
            return []
        sizes = {id: search.applied_with.get(id, 0) for id in self._head.edits}
        doubtful = [id for id, size in sizes.items() if size > 1]
        # Later edits may have put into words what the examples showed.
        doubtful += [id for id in self._head.edits[:-1] if id in search.example_sets and sizes[id]]
        return [id for id in doubtful if id not in search.undone]

    def _usual_patience(self) -> int:
        """Return the rounds without a gain to allow: one more for each doubling of the budget."""
        budget = self._left + self._context.calls_spent
        rounds = budget / self._round_calls() if budget < math.inf else 1
        return constants.PATIENCE + max(0, math.ceil(math.log2(max(1, rounds))))

    def _patience(self) -> int:
        # Components take turns, and a tiny model seldom writes anything better.
        turns = math.ceil(len(self._components) / max(1, self._search.round_size))
        return self._usual_patience() * turns * (constants.PATIENCE if self._config.compact else 1)

    def _has_levelled_off(self) -> bool:
        return self._search.fruitless >= self._patience()

    @functools.cached_property
    def _width(self) -> int:
        """A round's reflections: as many as its measurements cost, or as are needed."""
        search, context = self._search, self._context
        if self._config.compact or not context.calls_spent or self._is_stuck():
            return 1
        measuring = sum(cost for role, cost in context.cost_by_role.items() if role != "reflection")
        reflecting = context.cost_by_role.get("reflection", 0.0)
        if not (measuring and reflecting and search.replies):
            tokens = dict(context.tokens_by_role)
            typical = tuple(x * max(1, search.replies) for x in constants.TYPICAL_REFLECTION)
            own = tokens.pop("reflection", None)
            read, written = own if own and search.replies else typical
            reflecting = constants.REFLECTION_PRICE * (read + constants.WRITING_PRICE * written)
            measuring = sum(x + constants.WRITING_PRICE * y for x, y in tokens.values())
        calls = self._round_calls() if self._is_ample() else len(search.rows)
        if len(search.candidates) == 1:  # the first round measures the seed too
            calls = 2 * self._round_calls()
        affordable = calls * measuring / context.calls_spent * max(1, search.replies) / reflecting
        # Several reflections need one more call, to merge them.
        affordable -= 1
        # Reflections on one kind of failure write the same edits.
        kinds = len({kind_of(self._head.examples[row]) for row in self._failures})
        components = len(self._components)
        wanted = max(min(affordable, components * kinds / 2), self._needed())
        most = min(components * len(self._failures) // 2, self._config.max_live // 2)
        return max(1, min(int(wanted + 0.5), most))

    @functools.cached_property
    def _components(self) -> list[str]:
        """The components that take turns: those that had a part in a failure."""
        failed, names = [self._head.examples[row] for row in self._failures], self._config.editable
        return [name for name in names if any(involves(each, name) for each in failed)] or names

    def _is_stuck(self) -> bool:
        """Say whether the last trial failed, so that more ideas at once would be wasted."""
        return self._search.has_failed and not self._is_ample()

    def _needed(self) -> float:
        """Return the reflections that each trial needs, at the last one's pace, to mend all."""
        search, perfect = self._search, self._config.perfect_score
        if not search.pace or math.isinf(perfect):
            return 0.0
        shortfall = sum(max(0.0, perfect - score) for score in self._head.train.values())
        trials = max(1, self._spare / len(search.rows))
        return min(math.ceil(shortfall / search.pace / trials), constants.ROUNDS)

    def _reflection(self, round: int) -> Work:
        """Choose the failures that have been shown least, and of those the worst."""
        search, config, examples = self._search, self._config, self._head.examples
        component = self._components[search.reflections % len(self._components)]
        involved = [row for row in self._failures if involves(examples[row], component)]
        involved = involved or self._failures
        failures = self._context.random.sample(involved, len(involved))
        failures.sort(key=lambda x: (search.shown.get((component, x), 0), examples[x]["score"]))
        sharing = max(1, self._width // len(self._components))
        size = max(constants.FEWEST_FAILURES, math.ceil(2 * len(failures) / sharing))
        data = {
            "candidate": search.head,
            "component": component,
            "failed": failures[: min(size, config.minibatch)],
            "round": round,
            "afresh": False,
        }
        return Work(stage="propose", parents=self._parents(), data=data)

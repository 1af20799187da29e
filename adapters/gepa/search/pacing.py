"""Divides the budget between reflections, trials and validations, and says when to stop."""

from __future__ import annotations

import math

import attrs

from flashevolve.adapters.gepa.search.config import TRIAL_ROWS, SearchConfig
from flashevolve.adapters.gepa.search.state import Approach, Search
from flashevolve.workflow import AdmissionContext

SHOWN_DISCOUNT = 0.7
"""Each showing of a miss leaves this share of its chance to teach something."""

_CALLS_FOR_A_REFLECTION = 46
_CALLS_FOR_A_COMPACT_REFLECTION = 20
_FEWEST_CALLS, _MOST_CALLS = 25, 120
_SMALL_BUDGET, _MOST_SLOWING = 1000, 1.9
_REFLECTION_SHARE = 0.4  # of the bill, where the prices are known
_LAST_REFLECTION_AT = 0.8  # of the budget, since a lesson needs trials after it
_FIRST_WAVE, _LEAST_REFLECTIONS = 16, 4
_TRIALS_AFTER, _SHOWINGS, _MAX_LESSONS = 1.1, 6, 600
_TIME_MARGIN = 1.5  # validations, since the last waits for its slowest row
_VALIDATION_SHARE = 0.3
_PATIENCE, _PAID_PATIENCE, _PATIENCE_SHARE = 12, 16, 0.3
_LEAST_IN_FLIGHT, _MOST_IN_FLIGHT, _MOST_PAID_IN_FLIGHT, _ROUNDS = 24, 320, 160, 24


def calls_per_reflection(config: SearchConfig) -> tuple[float, float, float]:
    """Return the usual, the fewest and the most metric calls that go with each reflection."""
    if config.compact:
        return (_CALLS_FOR_A_COMPACT_REFLECTION,) * 3
    return _CALLS_FOR_A_REFLECTION, _FEWEST_CALLS, _MOST_CALLS


@attrs.frozen
class Pacing:
    """The budget at one moment, counted in metric calls."""

    config: SearchConfig
    search: Search
    context: AdmissionContext

    @property
    def left(self) -> float:
        """The calls that are left beside the final validation's."""
        calls = self.context.calls_likely
        if not self.search.members and not calls:  # a cap on tokens or money has no estimate yet
            return 2 * TRIAL_ROWS - self.search.calls
        left = math.inf if calls is None else calls - len(self.config.val_rows)
        in_time = self.context.calls_in_time
        if in_time is None or not self.search.members:  # the first replies say little of the pace
            return left
        under_way = sum(
            len(item.data["rows"]) for item in self.context.live if item.stage == "trial"
        )
        return min(left, in_time - under_way - _TIME_MARGIN * len(self.config.val_rows))

    @property
    def total(self) -> float:
        return self.search.calls + max(0, self.left)

    @property
    def is_paid(self) -> bool:
        """Whether calls cost money. A server of one's own costs the same when it is idle."""
        return any(self.context.cost_by_role.values())

    @property
    def calls_for_a_reflection(self) -> float:
        """Reflect less often where reflections are dear beside the task's calls.

        Without prices, reflect less often on a large budget: late reflections mostly repeat others.
        """
        usual, fewest, most = calls_per_reflection(self.config)
        costs, search = self.context.cost_by_role, self.search
        reflecting = costs.get("reflection", 0.0)
        running = math.fsum(costs.values()) - reflecting
        if not (reflecting and running > 0 and search.reflections):
            slowing = min(_MOST_SLOWING, math.sqrt(max(1, self.total / _SMALL_BUDGET)))
            return min(most, usual * slowing)
        price = (reflecting / search.reflections) / (
            running / (search.calls + len(self.config.val_rows))
        )
        calls = price * (1 - _REFLECTION_SHARE) / _REFLECTION_SHARE
        return min(most, max(fewest, calls))

    @property
    def reflections(self) -> float:
        """The reflections that the whole budget is good for."""
        return max(
            _LEAST_REFLECTIONS,
            (self.total + 2 * len(self.config.val_rows)) / self.calls_for_a_reflection,
        )

    @property
    def first_wave(self) -> int:
        """The reflections that start at once. The seed has the most to learn."""
        cover = 2 + len(self.config.task.train) * len(self.config.seed) / self.config.minibatch
        return math.ceil(min(_FIRST_WAVE, cover, 0.35 * self.reflections))

    def may_reflect(self, *, idle: bool) -> bool:
        """Say whether a reflection is due.

        With no trial worth making, one may come early, or in place of the calls that it is worth.
        """
        done = self.search.reflections
        unspent = max(0, self.left) / (_REFLECTION_SHARE * 1.5 * self.calls_for_a_reflection)
        if done >= self.reflections + (unspent if idle else 0):
            return False
        if done < self.first_wave or idle:
            return True
        calls = self.search.calls / _LAST_REFLECTION_AT
        is_due = done < self.first_wave / 2 + calls / self.calls_for_a_reflection
        return is_due and calls < 1.15 * self.total

    @property
    def may_try(self) -> bool:
        """Whether trials may go on. When reflections end, they soon stop paying too."""
        reflections = self.search.reflections + _LEAST_REFLECTIONS
        return self.search.calls < _TRIALS_AFTER * reflections * self.calls_for_a_reflection

    @property
    def showings(self) -> float:
        """How often one miss may be shown. One that is still not fixed by then seldom will be."""
        rows = len(self.config.task.train) * len(self.config.seed)
        return max(
            _SHOWINGS, 0.9 * min(self.reflections, 5 * self.patience) * self.config.minibatch / rows
        )

    @property
    def least_worth(self) -> float:
        """What a minibatch must be worth: as much as one sure miss that has had its showings."""
        return float(SHOWN_DISCOUNT**self.showings)

    @property
    def may_validate(self) -> bool:
        """Whether the budget has room for a validation before the final one."""
        size, search = len(self.config.val_rows), self.search
        if not search.validations and self.context.calls_in_time is not None:
            return True  # the clock may stop the run at any moment, and it needs a result by then
        share = 0.5 if self.config.compact else _VALIDATION_SHARE
        return self.left >= 1.5 * size and search.validations * size <= share * search.calls

    @property
    def in_flight(self) -> int:
        """The trials' calls that may be under way. Fewer at once learn more from each other."""
        most = _MOST_PAID_IN_FLIGHT if self.is_paid else _MOST_IN_FLIGHT
        return int(max(_LEAST_IN_FLIGHT, min(most, self.total / _ROUNDS)))

    @property
    def patience(self) -> float:
        """The reflections in a row that may bring nothing before an approach is given up."""
        patience = max(_PATIENCE, _PATIENCE_SHARE * self.reflections)
        return min(patience, _PAID_PATIENCE) if self.is_paid else patience

    def fruitless(self, approach: Approach) -> int:
        """Count the reflections since an approach last gained. The first wave had no chance to."""
        grace = self.first_wave if approach is self.search.approaches[0] else 0
        return approach.reflections - max(approach.gained_at, grace)

    def has_levelled_off(self, approach: Approach) -> bool:
        return self.fruitless(approach) >= self.patience or len(approach.credits) >= _MAX_LESSONS

"""The lesson search as a workflow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from flashevolve._util.text import count
from flashevolve.adapters.gepa.search.config import TRIAL_ROWS, SearchConfig
from flashevolve.adapters.gepa.search.outline import Entry, Outline
from flashevolve.adapters.gepa.search.pacing import Pacing
from flashevolve.adapters.gepa.search.schedule import Schedule
from flashevolve.adapters.gepa.search.stages.merge import Merge, gather_stale
from flashevolve.adapters.gepa.search.stages.propose import Propose
from flashevolve.adapters.gepa.search.stages.trial import RunTrial
from flashevolve.adapters.gepa.search.stages.validate import Validate
from flashevolve.adapters.gepa.search.stages.weigh import Weigh
from flashevolve.adapters.gepa.search.state import Approach, Search, initial, reduce
from flashevolve.events import Event
from flashevolve.items import Work
from flashevolve.policy import StalenessPolicy
from flashevolve.pool import Pool
from flashevolve.workflow import AdmissionContext, BudgetSpent, Stage


@attrs.frozen(kw_only=True)
class LessonSearch(SearchConfig):
    """Collects lessons from reflections, tries them in and out, and keeps those that earn.

    Only a rewrite passes from one stage to the next. Every other item does one job, and ends by
    reporting to the reducer.
    """

    scored_by = ("task",)
    state_classes = (Search, Approach, Outline, Entry)

    def stages(self) -> Sequence[Stage]:
        return [
            Stage(RunTrial(self), name="trial", workers=self.max_live, cost=TRIAL_ROWS),
            Stage(Propose(self), name="propose", workers=self.max_live),
            Stage(Merge(self), name="merge", judged=True, max_workers=1),
            Stage(Weigh(self), name="weigh", workers=4),
            Stage(Validate(self), name="validate", cost=len(self.task.val)),
        ]

    def repair_stage(self) -> Stage:
        return Stage(gather_stale, name="repair")

    def initial_state(self, pool: Pool) -> Search:
        return initial(self, pool)

    def reduce(self, state: Search, event: Event, pool: Pool) -> Search:
        return reduce(self, state, event, pool)

    def admit(self, state: Search, context: AdmissionContext) -> Work | None:
        return Schedule(self, state, context).next_work()

    def conclude(self, state: Search, context: AdmissionContext) -> Work | None:
        return Schedule(self, state, context).last_work()

    def is_proposal(self, work: Work) -> bool:
        return False  # an admitted artifact is made of lessons that were proposed before

    def stop_detail(self, state: Search, context: AdmissionContext) -> str | None:
        pacing, leader = Pacing(self, state, context), state.approaches[state.leader]
        if not state.concluded:
            return None
        if is_spent := pacing.left < 2 * TRIAL_ROWS:
            why = "what is left would not pay for another validation"
        elif not leader.misses:
            why = "no training row was missed, so there is nothing to learn from"
        elif pacing.has_levelled_off(leader):
            fruitless = count(pacing.fruitless(leader), "reflection")
            why = f"the last {fruitless} brought no clear gain, so more spending is unlikely to pay"
        else:
            why = "the remaining misses have been shown often, so more spending is unlikely to pay"
        if context.pool.best.serial == state.baseline:
            why += "; no candidate beat the seed by more than luck"
        return BudgetSpent(why) if is_spent else why

    def _mode(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        usual = attrs.fields(SearchConfig).max_live.default
        return {"staleness": staleness, "max_live": 1 if staleness is None else usual}

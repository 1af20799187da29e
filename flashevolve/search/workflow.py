"""Defines the stages that measure, and joins all the search's parts into a workflow.

    diagnose ┄▶ propose ─▶ judge ─accept──────────▶ trial ┄▶ validate
                             └────repair─▶ repair ────▲

Solid arrows carry an item. Along the dotted ones a stage reports to the state, and the schedule
admits what follows. Trials run one at a time, so a proposal may wait while the head moves. The
staleness policy then says whether its edits are applied as they stand, merged by the model with the
others that wait, or discarded.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

from flashevolve._util.text import count
from flashevolve.context import Context
from flashevolve.events import Event
from flashevolve.history.edits import TrialRecord, edits_of
from flashevolve.items import Amend, Commit, Drop, Item, Work
from flashevolve.ledger.ledger import VETOED
from flashevolve.metrics.goal import Goal
from flashevolve.metrics.scoring import warn_of_range
from flashevolve.pool import Artifact, Pool
from flashevolve.rows.row import EXAMPLES
from flashevolve.scoring.rescoring import TrainingScores
from flashevolve.scoring.scorecard import Scorecard, details_in, member_data
from flashevolve.search import state
from flashevolve.search.constants import (
    CLEAR,
    EXAMPLE_CHARACTERS,
    FEWEST_ROWS,
    MOST_FAILURES,
    NOISE,
    QUORUM,
)
from flashevolve.search.edits import Change, Edit, Veto
from flashevolve.search.evidence import Comparison, changes
from flashevolve.search.proposing import Proposer, within
from flashevolve.search.schedule import Schedule
from flashevolve.search.state import Attempt, Candidate, Search, SearchConfig, Trial
from flashevolve.tasks.task import Trace, all_runs, runs
from flashevolve.values import Json
from flashevolve.workflow import AdmissionContext, Stage, StalenessPolicy


@attrs.frozen(kw_only=True)
class EditSearch(SearchConfig):
    """Asks for edits that would mend the failures, and keeps those that raise the score."""

    scored_by = ("task",)
    state_classes = (Search, Candidate, Attempt, Trial, Edit, Change, Veto, Comparison)

    def stages(self) -> Sequence[Stage]:
        live = self.max_live
        return [
            Stage(Proposer(self).propose, workers=live),
            Stage(
                self.trial,
                judged=True,
                gather=live,
                quorum=QUORUM,
                max_workers=1,
                reserve=_trial_calls,
            ),
            Stage(self.diagnose, workers=2, reserve=lambda _, item, __: len(item.data["rows"])),
            Stage(self.validate, workers=4, cost=len(self.task.val), reserve=self._unscored_count),
        ]

    def repair_stage(self) -> Stage:
        return Stage(Proposer(self).repair)

    def initial_state(self, pool: Pool) -> Search:
        return state.initial(pool)

    def reduce(self, search: Search, event: Event, pool: Pool) -> Search:
        return state.reduce(self, search, event)

    def admit(self, search: Search, context: AdmissionContext) -> Work | None:
        return Schedule(self, search, context).next_work()

    def conclude(self, search: Search, context: AdmissionContext) -> Work | None:
        return Schedule(self, search, context).last_work()

    def stop_detail(self, search: Search, context: AdmissionContext) -> str | None:
        return Schedule(self, search, context).stop_detail() if search.candidates[0].val else None

    def is_proposal(self, work: Work) -> bool:
        return "examples" in (work.data or ())  # any other is made of edits proposed before

    def amend(self, search: Search, newest: Artifact, change: Json) -> Artifact:
        index: int = change["candidate"]
        return search.candidates[index].artifact

    def refusal_of_hints(self) -> str | None:
        return (
            "this search only chooses examples, and asks for no reflection"
            if self.examples_only
            else None
        )

    def refusal_of_veto(self, search: Search, edit: int) -> str | None:
        return state.refusal_of_veto(search, edit)

    def inherit_vetoes(self, search: Search, edits: Sequence[Json]) -> Search:
        seed = search.candidates[0].artifact.values()
        return attrs.evolve(search, vetoes=tuple(Veto.on(Edit.of_record(x), seed) for x in edits))

    def is_vetoed(self, search: Search, artifact: Artifact) -> bool:
        return search.candidates[search.index_of(artifact) or 0].is_vetoed

    def best_after_veto(self, search: Search) -> int | None:
        winner = search.candidates[search.winner]
        return winner.serial if winner.val else None

    def winner_by(
        self, search: Search, goal: Goal, cards: Mapping[int, Scorecard], training: TrainingScores
    ) -> int:
        """Choose the winner as the run did, from another metric's scores of the same replies."""
        candidates, trials = list[Candidate](), Comparison()
        for each in search.candidates:
            train = training(each.artifact, each.train)
            val = cards.get(-1 if each.serial is None else each.serial, Scorecard(goal, {}, {}))
            details: Json = {"train": train.details, "val": val.details}
            new = attrs.evolve(each, train={**train.scores}, val={**val.scores}, details=details)
            if each.shows_noise and each.parent is not None:
                trials += Comparison.of(changes(goal, new, candidates[each.parent], "train"))
            candidates.append(new)
        search = attrs.evolve(search, candidates=tuple(candidates), trials=trials)
        return candidates[state.winner_of(self, search, goal)].serial or 0

    def settings_for(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        usual = attrs.fields(SearchConfig).max_live.default
        return {"staleness": staleness, "max_live": 1 if staleness is None else usual}

    async def diagnose(self, ctx: Context, item: Item) -> Drop:
        """Run a candidate on training rows. Reflections need not wait for the slowest quarter."""
        index, rows = item.data["candidate"], item.data["rows"]
        artifact, traces = ctx.state().candidates[index].artifact, list[Trace]()
        early = int(QUORUM * len(rows)) if len(rows) > FEWEST_ROWS and self.max_live > 1 else 0
        unshown = self.evidence_rows(artifact, "train", rows)
        async with runs(
            ctx, self.task, artifact, "train", unshown, records_for=[*artifact]
        ) as results:
            async for _, trace in results:
                traces.append(trace)
                if len(traces) == early:
                    self._send_report(ctx, index, (), traces)
        failures = sum(map(self.is_failure, traces))
        reason = (
            f"{failures} of {count(len(unshown), 'row')} failed"
            if rows
            else "it only carried a report"
        )
        return Drop(reason, {"candidate": index, **self._report(rows, traces)}, done=True)

    def _send_report(
        self, ctx: Context, index: int, met: Sequence[int], traces: Sequence[Trace]
    ) -> None:
        """Tell the state of some runs, from a stage that is not ending with them."""
        data = {"candidate": index, "rows": [], **self._report(met, traces)}
        ctx.send(Work(stage="diagnose", data=data))

    def _report(self, met: Sequence[int], traces: Iterable[Trace]) -> Json:
        """Give the scores, the traces of all failures, and of as many successes as may be shown."""
        ordered = sorted(traces, key=lambda trace: trace["row"])
        failed = [trace for trace in ordered if self.is_failure(trace)]
        passed = [x for x in ordered if x["score"] == self.perfect_score and "images" not in x]
        passed = [trace for trace in passed if not self.is_failure(trace)]
        examples = [*failed, *within(passed[:MOST_FAILURES], EXAMPLE_CHARACTERS // 5)]
        scores = [[each["row"], each["score"]] for each in ordered]
        kept = member_data(self.goal, details_in(self.task, "train", ordered)).get("details", [])
        return {"met": met, "scores": scores, "examples": examples, "details": kept}

    async def trial(self, ctx: Context, item: Item) -> Amend | Drop:
        """Run the head with an attempt's edits on the training rows, and keep them if it gains."""
        search: Search = ctx.state()
        trial = search.trial
        assert trial is not None
        refused = {} if trial.attempt.undo else trial.refused
        records = [
            search.edits[id].record("dropped", f"It was not tried, since {why}.")
            for id, why in refused.items()
        ]
        if trial.candidate is None:
            why = next(iter(trial.refused.values()), "the prompt already has its edits")
            return Drop(why, {"edits": records})
        artifact, traces = search.candidates[trial.candidate].artifact, list[Trace]()
        met = list[int]()
        for rows in self._blocks(search, trial):
            met += rows
            unshown = self.evidence_rows(artifact, "train", rows)
            traces += await all_runs(
                ctx, self.task, artifact, "train", unshown, records_for=[*artifact]
            )
            search, report = ctx.state(), self._report(met, traces)
            if search.candidates[trial.candidate].is_vetoed:
                return Drop(VETOED, {"edits": records})
            tried = state.with_runs(search, trial.candidate, report).candidates[trial.candidate]
            result = self.compared(tried, search.candidates[trial.parent])
            nearer = self.nearer_floors(tried, search.candidates[trial.parent])
            # The rows that are left all passed before, so they can only lose.
            if not (passed := nearer > 0 if nearer else self._passes(search, trial, result)):
                break
        records += self._verdicts(search, trial, result, passed=passed, nearer=nearer)
        data = {**report, "candidate": trial.candidate, "passed": passed, "edits": records}
        parent = search.candidates[trial.parent].serial
        if passed and search.candidates[trial.candidate].serial is None:
            return Amend(data, of=parent)
        return Drop(result.describe(), data, done=passed)

    def _blocks(self, search: Search, trial: Trial) -> list[Sequence[int]]:
        """Order a trial's rows. One that may well fail meets first the rows that could stop it."""
        attempt, parent = trial.attempt, search.candidates[trial.parent]
        if self.goal.floors:  # any row may raise one score and lower another
            return [trial.rows]
        # Most later steps fail, but a round of several reflections has runs too slow to wait for.
        is_likely = not trial.parent or search.round_size > 1 or bool(attempt.sources)
        if is_likely and not (search.has_failed or attempt.splits or attempt.undo or self.compact):
            return [trial.rows]
        first = [row for row in trial.rows if parent.train.get(row) != self.perfect_score]
        first = self.evidence_rows(parent.artifact, "train", first)
        rest = [row for row in trial.rows if row not in first]
        if attempt.undo:  # the rows that the seed failed show soonest what an edit is for
            seed = search.candidates[0].train
            rest.sort(key=lambda row: seed.get(row) == self.perfect_score)
        size = max(FEWEST_ROWS, len(rest) // 3 + 1)
        later = (rest[start : start + size] for start in range(0, len(rest), size))
        return [rows for rows in (first, *later) if rows] or [[]]

    def _passes(self, search: Search, trial: Trial, result: Comparison) -> bool:
        parent = search.candidates[trial.parent]
        if trial.attempt.undo:
            # On a tie the edit may serve other rows, so a prompt that has it must be there to win.
            held = (x.edits for x in search.candidates if x.val)
            is_safe = any(set(trial.applied) <= set(edits) for edits in held)
            return result.total > 0 or (is_safe and bool(result.rows) and not result.total)
        if self.excess(parent.artifact):
            return True
        if search.is_examples(trial.attempt):
            if EXAMPLES not in parent.artifact:  # they would add to the bill of every call
                return result.lead(search.trials) > NOISE
            # Fewer examples pass on a tie, if the whole set is there to win on validation.
            is_safe = bool(trial.attempt.splits and parent.val and result.rows)
            return result.total > 0 or (is_safe and not result.total)
        kinds = {search.edits[id].kind for id in trial.applied}
        if "removal" in kinds or "revision" in kinds:
            return result.lead(search.trials) > (CLEAR if "removal" in kinds else NOISE)
        if trial.attempt.afresh:  # a new approach has yet to get its own edits
            return result.lead(search.trials) >= -NOISE
        # With no calls for a trial, validation decides, but only on one step.
        return result.total > 0 or (not trial.rows and bool(parent.val or not trial.parent))

    def _verdicts(
        self, search: Search, trial: Trial, result: Comparison, *, passed: bool, nearer: float
    ) -> list[Json]:
        edits = [search.edits[id] for id in trial.applied]
        if trial.attempt.undo:
            rows = count(result.rows, "training row")
            reason = f"The prompt did as well without it, on {rows}."
            return [edit.record("dropped", reason) for edit in edits if passed]
        if nearer:
            reason = "It helped to meet a floor." if passed else "It took a score below its floor."
        elif not trial.rows:
            reason = "No calls were left for a trial."
        elif not result.rows:
            reason = "No row had a score both with it and without it."
        elif passed and not result.total and search.is_examples(trial.attempt):
            reason = "It did as well as the whole set."
        elif result.total <= 0:
            reason = "It began a new approach." if passed else "Its trial did not raise the score."
        elif passed:
            reason = "Its trial raised the score."
        elif search.is_examples(trial.attempt):
            reason = "It makes every call longer, and its gain was within noise."
        else:
            reason = "It changes your text, and its gain was within noise."
        counts = {"rows": result.rows, "better": result.better, "worse": result.worse}
        record = TrialRecord(**counts, edits=len(edits)) if result.rows else None
        return [edit.record("kept" if passed else "dropped", reason, record) for edit in edits]

    def _unscored_rows(self, search: Search, item: Item) -> list[int]:
        candidate = search.candidates[search.index_of(item.artifact) or 0]
        met = set(candidate.met if self.shares_rows else ())
        unmet = [] if candidate.val else [x for x in range(len(self.task.val)) if x not in met]
        return self.evidence_rows(candidate.artifact, "val", unmet)

    def _unscored_count(self, search: Search, item: Item, spare: int | None) -> int:
        return len(self._unscored_rows(search, item))

    async def validate(self, ctx: Context, item: Item) -> Commit | Drop:
        """Score a candidate on the validation rows that it has not met, and name the winner."""
        search: Search = ctx.state()
        index = search.index_of(item.artifact) or 0
        candidate, rows = search.candidates[index], self._unscored_rows(search, item)
        if candidate.is_vetoed:
            return Drop(VETOED)
        is_seed = not index and not candidate.val
        names = [*candidate.artifact] if self.shares_rows else None
        traces = await all_runs(ctx, self.task, candidate.artifact, "val", rows, records_for=names)
        if is_seed:
            await self.task.review_seed(ctx, traces)
            warn_of_range([trace["score"] for trace in traces], self.perfect_score)
        if self.shares_rows and rows:
            self._send_report(ctx, index, rows, traces)
        scores = {**(candidate.val or (candidate.train if self.shares_rows else {}))}
        scores |= {trace["row"]: trace["score"] for trace in traces}
        search, pool = ctx.state(), ctx.pool()
        serial = search.candidates[index].serial
        data = dict(pool[serial].data or {}) if serial is not None else {}
        if found := [[each["row"], each["objectives"]] for each in traces if "objectives" in each]:
            data["objectives"] = found
        if index:
            data |= {"kept": candidate.edits, "edits": self._held(search, candidate, pool)}
        known = candidate.details["train" if self.shares_rows and not candidate.val else "val"]
        details = {**known, **details_in(self.task, "val", traces)}
        data |= member_data(self.goal, details)
        winner = state.winner_of(self, search.validated(index, scores, details))
        best: int | Literal["this"] | None
        best = "this" if winner == index else search.candidates[winner].serial
        if not search.candidates[0].val and index:
            best = None  # the seed's own commit will judge it
        new, overall = {} if candidate.val else scores, self.goal.overall(details)
        return Commit(new, data, extend=not is_seed, best=best, overall=overall)

    def _held(self, search: Search, candidate: Candidate, pool: Pool) -> list[Json]:
        """Return the records of the edits that a member holds, since a fork has no others."""
        inherited = edits_of(pool[search.candidates[0].serial or 0])
        new = (search.edits[id] for id in candidate.edits if id in search.edits)
        return [
            *(attrs.asdict(each) for each in inherited if each.id in candidate.edits),
            *(search.records.get(edit.id) or edit.record("waiting") for edit in new),
        ]


def _trial_calls(search: Search, item: Item, spare: int | None) -> int:
    if search.trial and search.trial.item == item.id:  # it is being run again
        return len(search.trial.rows)
    return len(search.rows) if spare is None else min(len(search.rows), spare)

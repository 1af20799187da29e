"""Defines the search's stages, and joins them with its state and schedule into a workflow.

    diagnose ┄▶ propose ─▶ judge ─accept──────────▶ trial ┄▶ validate
                             └────repair─▶ repair ────▲

Solid arrows carry an item. Along the dotted ones a stage reports to the state, and the schedule
admits what follows. Trials run one at a time, so a proposal may wait while the head moves. The
staleness policy then says whether its edits are applied as they stand, merged by the model with the
others that wait, or discarded.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import attrs

from flashevolve._util.text import count, one_line
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.events import Event
from flashevolve.history.edits import EditRecord, TrialRecord, edits_of
from flashevolve.items import Amend, Commit, Drop, Item, Work
from flashevolve.metrics.scoring import warn_of_range
from flashevolve.policy import StalenessPolicy
from flashevolve.pool import Artifact, Pool
from flashevolve.search import prompts, state
from flashevolve.search.constants import (
    CLEAR,
    EXAMPLE_CHARACTERS,
    FEWEST_FAILURES,
    FEWEST_ROWS,
    MOST_FAILURES,
    NOISE,
    QUORUM,
)
from flashevolve.search.edits import Change, Edit
from flashevolve.search.evidence import Comparison
from flashevolve.search.reading import Reading, read_reply
from flashevolve.search.schedule import Schedule
from flashevolve.search.state import Attempt, Candidate, Search, SearchConfig, Trial, compose
from flashevolve.tasks.guards import CopyCheck
from flashevolve.tasks.reflection import MOST_IMAGES, ask, images_in
from flashevolve.tasks.replies import UnusableReply
from flashevolve.tasks.task import Trace, all_runs, records_of, runs
from flashevolve.values import Json
from flashevolve.workflow import AdmissionContext, Stage

_IDS_IN_AN_ITEM = 1000
_LONGEST_SUMMARY = 160


@attrs.frozen(kw_only=True)
class EditSearch(SearchConfig):
    """Asks for edits that would mend the failures, and keeps those that raise the score."""

    scored_by = ("task",)
    state_classes = (Search, Candidate, Attempt, Trial, Edit, Change, Comparison)

    def stages(self) -> Sequence[Stage]:
        live = self.max_live
        return [
            Stage(self.propose, workers=live),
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
        return Stage(self.repair)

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
        return False  # an admitted artifact is made of edits that were proposed before

    def amend(self, search: Search, newest: Artifact, change: Json) -> Artifact:
        index: int = change["candidate"]
        return search.candidates[index].artifact

    def _mode(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        usual = attrs.fields(SearchConfig).max_live.default
        return {"staleness": staleness, "max_live": 1 if staleness is None else usual}

    # Finding the failures

    async def diagnose(self, ctx: Context, item: Item) -> Drop:
        """Run a candidate on training rows. Reflections need not wait for the slowest quarter."""
        index, rows = item.data["candidate"], item.data["rows"]
        artifact, traces = ctx.state().candidates[index].artifact, list[Trace]()
        early = int(QUORUM * len(rows)) if len(rows) > FEWEST_ROWS and self.max_live > 1 else 0
        async with runs(
            ctx, self.task, artifact, "train", rows, records_for=[*artifact]
        ) as results:
            async for _, trace in results:
                traces.append(trace)
                if len(traces) == early:
                    self._send_report(ctx, index, (), traces)
        failures = sum(map(self.is_failure, traces))
        reason = (
            f"{failures} of {count(len(rows), 'row')} failed"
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
        examples = [*failed, *_within(passed[:MOST_FAILURES], EXAMPLE_CHARACTERS // 5)]
        scores = [[each["row"], each["score"]] for each in ordered]
        return {"met": met, "scores": scores, "examples": examples}

    # Asking for edits

    async def propose(self, ctx: Context, item: Item) -> Work | Drop:
        """Show the reflection model a candidate's failures, and pass on its edits."""
        search: Search = ctx.state()
        parent, component = search.candidates[item.data["candidate"]], item.data["component"]
        evidence = self.evidence(search, item)
        traces = _shown(parent, item)
        if not evidence.failed:
            if errors := [trace["error"] for trace in traces if "error" in trace]:
                raise StageFailed(f"make_reflective_dataset raised {errors[0]}")
            nothing = Reading([], ["the adapter gave no records to reflect on"])
            return self._proposal(search, item, parent.artifact, component, nothing, search.limit)
        required = prompts.rules(self, parent.artifact, component)

        def request(limit: int) -> str:
            if self.compact:  # a tiny model follows the last thing that it read
                text = prompts.compact(parent.artifact[component], evidence.failed, limit, item.id)
                return "\n".join([*required, text])
            return prompts.reflection(
                parent.artifact, component, evidence, required, limit, afresh=item.data["afresh"]
            )

        reply, limit = await ask(
            ctx, request, search.limit, compact=self.compact, images=images_in(traces)
        )
        reading = self._read(reply, parent.artifact, component)
        inputs = map(prompts.input_of, [*evidence.failed, *evidence.passed])
        copies = CopyCheck(inputs, parent.artifact[component])
        return self._proposal(search, item, parent.artifact, component, reading, limit, copies)

    def evidence(self, search: Search, item: Item) -> prompts.Evidence:
        """Gather what a reflection is shown."""
        candidate, component = search.candidates[item.data["candidate"]], item.data["component"]
        chosen = _shown(candidate, item)
        failures = [trace for trace in candidate.examples.values() if self.is_failure(trace)]
        earlier = {} if candidate.parent is None else search.candidates[candidate.parent].train
        broken = [each for each in chosen if earlier.get(each["row"]) == self.perfect_score]
        passed = [each for each in candidate.examples.values() if not self.is_failure(each)]
        return prompts.Evidence(
            rows=len(candidate.train),
            failures=len(failures),
            failed=records_of(chosen, component),
            broken=records_of(broken, component),
            unshown=records_of([each for each in failures if each not in chosen], component),
            passed=records_of(_within(passed, EXAMPLE_CHARACTERS // 5), component),
            notes=search.notes,
        )

    def _read(self, reply: Reply, artifact: Artifact, component: str) -> Reading:
        whole = component in self.whole_components or bool(self.excess(artifact))
        current, seed = artifact[component], self.seed[component]
        return read_reply(reply, current, seed, whole=whole, compact=self.compact)

    def _proposal(
        self,
        search: Search,
        item: Item,
        parent: Artifact,
        component: str,
        reading: Reading,
        limit: int | None,
        copies: CopyCheck | None = None,
    ) -> Work | Drop:
        """Check a reply's edits, and pass on those that may be tried together."""
        ids = itertools.count(search.first_id + _IDS_IN_AN_ITEM * item.id)
        edits = [attrs.evolve(x, id=next(ids), component=component) for x in reading.edits]
        faults = {x.id: copies and copies(x.added) for x in edits if x.kind != "whole"}
        for edit in edits:
            faults[edit.id] = faults.get(edit.id) or compose(self, parent, [edit])[1].get(edit.id)
        usable = [edit for edit in edits if not faults[edit.id]]
        plain = tuple(edit.id for edit in usable if edit.kind == "plain")
        attempts = [Attempt(edits=plain, origin=item.id)] if plain else []
        for edit in (edit for edit in usable if edit.kind != "plain"):
            # Text that a rewrite only left out may clash with what the rewrite added.
            ids_needed = (edit.id,) if edit.summary else (*plain, edit.id)
            attempts.append(Attempt(edits=ids_needed, origin=item.id, urgent=bool(edit.summary)))
        records = [
            _record(edit, "dropped", f"It was refused, since {faults[edit.id]}.")
            if faults[edit.id]
            else _record(edit, "waiting", "")
            for edit in edits
        ]
        data: Json = {
            "proposed": list(map(attrs.asdict, usable)),
            "later": list(map(attrs.asdict, attempts[1:])),
            "faults": [*reading.faults, *filter(None, faults.values())],
            "limit": limit,
            "edits": records,
        }
        attempts = [
            attrs.evolve(each, afresh=item.data["afresh"]) for each in attempts[:1]
        ] + attempts[1:]
        if not attempts:
            return Drop(next(iter(data["faults"]), "the reply changed nothing"), data)
        return self._passing_on(
            parent, [x for x in usable if x.id in attempts[0].edits], attempts[0], data
        )

    def _passing_on(
        self, parent: Artifact, edits: Sequence[Edit], attempt: Attempt, data: Json
    ) -> Work:
        artifact, _ = compose(self, parent, edits)
        return Work(
            stage="trial", artifact=artifact, data=data | {"attempt": attrs.asdict(attempt)}
        )

    async def repair(self, ctx: Context, item: Item) -> Work:
        """Have the model merge the waiting proposals into edits that say each thing once."""
        search: Search = ctx.state()
        head = search.candidates[search.head]
        sources = [Attempt.from_json(source.data["attempt"]) for source in item.sources]
        plain = [x for x in sources if all(search.edits[id].kind == "plain" for id in x.edits)]
        plain = [each for each in plain if not each.undo]
        later = [attrs.evolve(x, urgent=True) for x in sources if x not in plain]
        waiting = [search.edits[id] for each in plain for id in each.edits]
        names = list(dict.fromkeys(edit.component for edit in waiting))

        async def merge(branch: Context, name: str) -> Sequence[Edit]:
            own = [edit for edit in waiting if edit.component == name]
            return await self._merged(branch, search, own, name)

        edits = list(itertools.chain(*await ctx.map(merge, names)))
        ids = itertools.count(search.first_id + _IDS_IN_AN_ITEM * item.id)
        edits = [edit if edit.id else attrs.evolve(edit, id=next(ids)) for edit in edits]
        new = [edit for edit in edits if edit not in waiting]
        reason = "It was merged with the edits that waited beside it."
        records = [_record(edit, "dropped", reason) for edit in waiting if edit not in edits]
        kept = tuple(edit.id for edit in edits)
        attempt = Attempt(edits=kept, origin=item.id, sources=tuple(plain) if new else ())
        attempt, *later = [attempt, *later] if plain else later
        data = {
            "proposed": list(map(attrs.asdict, new)),
            "later": list(map(attrs.asdict, later)),
            "faults": [],
            "limit": search.limit,
            "edits": [*records, *(_record(edit, "waiting", "") for edit in new)],
        }
        work = self._passing_on(head.artifact, edits, attempt, data)
        return attrs.evolve(
            work, parents=(ctx.pool().best.serial if head.serial is None else head.serial,)
        )

    async def _merged(
        self, ctx: Context, search: Search, edits: Sequence[Edit], component: str
    ) -> Sequence[Edit]:
        """Return the model's merged edits, or these as they stand if it gives none of use."""
        head = search.candidates[search.head].artifact
        required = prompts.rules(self, head, component)
        reply, _ = await ask(
            ctx,
            lambda limit: prompts.merge(head[component], edits, required, limit),
            search.limit,
            compact=False,
        )
        try:
            reading = self._read(reply, head, component)
        except UnusableReply as error:
            ctx.report_bad_reply("malformed", f"a merge of edits: {error}")
            return edits
        merged = [attrs.evolve(edit, component=component) for edit in reading.edits]
        # A merge may take out nothing of the owner's. A whole text is one that has only a sentence.
        merged = [x for x in merged if x.kind != "removal" and not compose(self, head, [x])[1]]
        return merged if merged or not (reading.edits or reading.faults) else edits

    # Measuring

    async def trial(self, ctx: Context, item: Item) -> Amend | Drop:
        """Run the head with an attempt's edits on the training rows, and keep them if it gains."""
        search: Search = ctx.state()
        trial = search.trial
        assert trial is not None
        refused = {} if trial.attempt.undo else trial.refused
        records = [
            _record(search.edits[id], "dropped", f"It was not tried, since {why}.")
            for id, why in refused.items()
        ]
        if trial.candidate is None:
            why = next(iter(trial.refused.values()), "the prompt already has its edits")
            return Drop(why, {"edits": records})
        artifact, traces = search.candidates[trial.candidate].artifact, list[Trace]()
        met = list[int]()
        for rows in self._blocks(search, trial):
            met += rows
            traces += await all_runs(
                ctx, self.task, artifact, "train", rows, records_for=[*artifact]
            )
            search, report = ctx.state(), self._report(met, traces)
            result = Comparison.of(dict(report["scores"]), search.candidates[trial.parent].train)
            # The rows that are left all passed before, so they can only lose.
            if not (passed := self._passes(search, trial, result)):
                break
        records += self._verdicts(search, trial, result, passed=passed)
        data = {**report, "candidate": trial.candidate, "passed": passed, "edits": records}
        reason = (
            f"{result.better} of {count(result.rows, 'row')} got better, and {result.worse} worse"
        )
        parent = search.candidates[trial.parent].serial
        if passed and search.candidates[trial.candidate].serial is None:
            return Amend(data, of=parent)
        return Drop(reason, data, done=passed)

    def _blocks(self, search: Search, trial: Trial) -> list[Sequence[int]]:
        """Order a trial's rows. One that may well fail meets first the rows that could stop it."""
        attempt, parent = trial.attempt, search.candidates[trial.parent]
        if not (search.has_failed or attempt.splits or attempt.undo or self.compact):
            return [trial.rows]
        first = [row for row in trial.rows if parent.train.get(row) != self.perfect_score]
        rest = [row for row in trial.rows if row not in first]
        if attempt.undo:  # the rows that the seed failed show soonest what an edit is for
            seed = search.candidates[0].train
            rest.sort(key=lambda row: seed.get(row) == self.perfect_score)
        middle = len(rest) // 2
        return [rows for rows in (first, rest[:middle], rest[middle:]) if rows] or [[]]

    def _passes(self, search: Search, trial: Trial, result: Comparison) -> bool:
        if trial.attempt.undo:
            return bool(result.rows) and result.total >= 0
        if self.excess(search.candidates[trial.parent].artifact):
            return True
        if any(search.edits[id].kind == "removal" for id in trial.applied):
            return result.lead(search.trials) > CLEAR
        if trial.attempt.afresh:  # a new approach has yet to get its own edits
            return result.lead(search.trials) >= -NOISE
        return result.total > 0 or not trial.rows  # with no calls for a trial, validation decides

    def _verdicts(
        self, search: Search, trial: Trial, result: Comparison, *, passed: bool
    ) -> list[Json]:
        edits = [search.edits[id] for id in trial.applied]
        if trial.attempt.undo:
            rows = count(result.rows, "training row")
            reason = f"The prompt did as well without it, on {rows}."
            return [_record(edit, "dropped", reason) for edit in edits if passed]
        reason = "Its trial did not raise the score."
        if passed:
            reason = (
                "Its trial raised the score." if trial.rows else "No calls were left for a trial."
            )
        elif result.total > 0:
            reason = "It takes out your text, and its gain was within noise."
        record = TrialRecord(
            rows=result.rows, better=result.better, worse=result.worse, edits=len(edits)
        )
        return [_record(edit, "kept" if passed else "dropped", reason, record) for edit in edits]

    def _unscored_rows(self, search: Search, item: Item) -> list[int]:
        candidate = search.candidates[search.index_of(item.artifact) or 0]
        met = set(candidate.met if self.shares_rows else ())
        return [] if candidate.val else [x for x in range(len(self.task.val)) if x not in met]

    def _unscored_count(self, search: Search, item: Item, spare: int | None) -> int:
        return len(self._unscored_rows(search, item))

    async def validate(self, ctx: Context, item: Item) -> Commit:
        """Score a candidate on the validation rows that it has not met, and name the winner."""
        search: Search = ctx.state()
        index = search.index_of(item.artifact) or 0
        candidate, rows = search.candidates[index], self._unscored_rows(search, item)
        is_seed = not index and not candidate.val
        names = [*candidate.artifact] if self.shares_rows else None
        traces = await all_runs(ctx, self.task, candidate.artifact, "val", rows, records_for=names)
        if self.shares_rows and rows:
            self._send_report(ctx, index, rows, traces)
        if is_seed:
            await self.task.review_seed(ctx, traces)
            warn_of_range([trace["score"] for trace in traces], self.perfect_score)
        scores = {**(candidate.val or (candidate.train if self.shares_rows else {}))}
        scores |= {trace["row"]: trace["score"] for trace in traces}
        search, pool = ctx.state(), ctx.pool()
        serial = search.candidates[index].serial
        data = dict(pool[serial].data or {}) if serial is not None else {}
        if found := [[each["row"], each["objectives"]] for each in traces if "objectives" in each]:
            data["objectives"] = found
        if index:
            data |= {"kept": candidate.edits, "edits": self._held(search, candidate, pool)}
        winner = state.winner_of(self, search.changing(index, val=scores))
        best: int | Literal["this"] | None
        best = "this" if winner == index else search.candidates[winner].serial
        if not search.candidates[0].val and index:
            best = None  # the seed's own commit will judge it
        return Commit({} if candidate.val else scores, data, extend=not is_seed, best=best)

    def _held(self, search: Search, candidate: Candidate, pool: Pool) -> list[Json]:
        """Return the records of the edits that a member holds, since a fork has no others."""
        inherited = edits_of(pool[search.candidates[0].serial or 0])
        new = (search.edits[id] for id in candidate.edits if id in search.edits)
        return [
            *(attrs.asdict(each) for each in inherited if each.id in candidate.edits),
            *(search.records.get(edit.id) or _record(edit, "waiting", "") for edit in new),
        ]


def _trial_calls(search: Search, item: Item, spare: int | None) -> int:
    if search.trial and search.trial.item == item.id:  # it is being run again
        return len(search.trial.rows)
    return len(search.rows) if spare is None else min(len(search.rows), spare)


def _shown(candidate: Candidate, item: Item) -> list[Trace]:
    """Return the failures that fit in a request, with alike ones side by side."""
    chosen = [candidate.examples[row] for row in item.data["failed"]]
    fitting = max(FEWEST_FAILURES, len(_within(chosen, EXAMPLE_CHARACTERS)))
    if any("images" in trace for trace in chosen):
        fitting = min(fitting, MOST_IMAGES)
    return sorted(chosen[:fitting], key=prompts.kind_of)


def _within(traces: Sequence[Trace], room: int) -> list[Trace]:
    """Return the first traces, as many as have at most this many characters."""
    sizes = itertools.accumulate(len(str(trace["records"])) for trace in traces)
    return [trace for trace, size in zip(traces, sizes, strict=True) if size <= room]


def _record(edit: Edit, status: Any, reason: str, trial: TrialRecord | None = None) -> Json:
    summary = edit.summary or edit.added.removeprefix("- ") or f"Remove: {edit.removed}"
    record = EditRecord(
        id=edit.id,
        component=edit.component,
        summary=one_line(summary, _LONGEST_SUMMARY),
        removed=edit.removed,
        added=edit.added,
        status=status,
        reason=reason,
        trial=trial,
    )
    return attrs.asdict(record)

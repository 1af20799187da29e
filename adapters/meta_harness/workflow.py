"""Joins Meta-Harness's stages and state into a workflow."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness.archive import (
    Archive,
    repair_brief,
    repair_rules,
    scored_line,
)
from flashevolve.adapters.meta_harness.candidates import MAX_SOURCE, SOURCE, candidate, seed_notes
from flashevolve.adapters.meta_harness.evaluation import HarnessRows, HarnessTrial
from flashevolve.adapters.meta_harness.proposers import (
    Conversation,
    ProposeByAgent,
    ProposeCompactly,
    ProposeWithTools,
    changed,
)
from flashevolve.adapters.meta_harness.sandbox import Sandbox
from flashevolve.adapters.meta_harness.state import HarnessConfig, HarnessState, ProposeData, reduce
from flashevolve.adapters.meta_harness.tools import harness_in, trial_calls
from flashevolve.adapters.sandbox import GuestFailed
from flashevolve.context import Context
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.events import Event
from flashevolve.items import Drop, Item, Outcome, Work
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.metrics.scoring import warn_of_range
from flashevolve.pool import Artifact, Pool
from flashevolve.scoring import evaluation
from flashevolve.values import Json
from flashevolve.workflow import AdmissionContext, Stage, StalenessPolicy, Workflow


@attrs.frozen
class RepairHarness:
    """Repairs stale harnesses one by one, since each tests its own hypothesis."""

    config: HarnessConfig

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        archive = Archive.now(ctx, self.config.task)
        repaired = await ctx.map(partial(self._repair, archive), item.sources)
        return [work for work in repaired if work] or Drop("newer results cover it")

    async def _repair(self, archive: Archive, ctx: Context, stale: Item) -> Work | None:
        assert stale.artifact is not None
        notes, pool = stale.data, archive.pool
        kept = Work(artifact=stale.artifact, data=notes, parents=stale.parents, reason="kept")
        news = [change.member for change in pool.changes[stale.version :]]
        if not news or notes["kind"] == "seed":
            return kept
        if "change" in notes:
            rebased = changed(self.config, archive, notes["hypothesis"], notes["change"])
            return kept if rebased and rebased.artifact == stale.artifact else rebased
        lines = "\n".join(map(scored_line, news))
        brief = repair_brief(archive, lines, notes["hypothesis"], stale.artifact[SOURCE])
        try:
            reply = await Conversation(repair_rules(self.config.hinted(ctx)), brief).ask(ctx)
        except RequestRefused:
            return kept
        if (source := harness_in(reply)) and len(source) <= MAX_SOURCE:
            return candidate(source, notes, pool.best)
        decisions = re.findall(r"\b(?:KEEP|DISCARD)\b", without_reasoning(reply.text))
        return None if decisions[-1:] == ["DISCARD"] else kept


MAX_STREAK = 20  # failed harnesses in a row, after which they count towards stopping the run


async def check(config: HarnessConfig, ctx: Context, item: Item) -> Outcome:
    """Pass on a harness that keeps to the interface, and quotes no validation row."""
    try:
        await config.check(ctx, _source(item))
    except GuestFailed as failure:
        return _failed(ctx, item, f"in the check, {failure}")
    return Work(data=item.data)


async def validate(config: HarnessConfig, ctx: Context, item: Item) -> Outcome:
    """Train and score a harness. Any that works joins the pool, however poor its score."""
    source = _source(item)
    first = item.id == SEED_ITEM
    trial = HarnessTrial(config.task, config.sandbox, source, first=first)
    try:
        scored = await trial.run(ctx)
    except GuestFailed as failure:
        return _failed(ctx, item, f"in training or validation, {failure}")
    if first:
        warn_of_range(scored.scores.values(), 1.0)
    names = {text: name for name, text in config.seeds.items()}
    notes = item.data or seed_notes(names.get(source, "seed"))
    return attrs.evolve(scored, data={**notes, **scored.data})


def _source(item: Item) -> str:
    assert item.artifact is not None
    return item.artifact[SOURCE]


def _failed(ctx: Context, item: Item, error: str) -> Drop:
    """Archive a failure. A long streak stops the run, since failing may cost no budget."""
    if ctx.state().streak >= MAX_STREAK:
        raise StageFailed(f"none of the last {MAX_STREAK} harnesses worked, nor this one: {error}")
    failure = {**item.data, "source": _source(item), "error": error}
    return Drop(f"{item.data['name']} failed {one_line(error, 300)}", failure)


# The workflow


_PROPOSERS, _AGENTS, _COMPACT_PROPOSERS = 8, 4, 2


@attrs.frozen(kw_only=True)
class MetaHarness(HarnessConfig):
    """Searches for a harness, in three stages: propose, check and validate.

    Staleness is judged before the check, so that a repaired harness is checked too.
    """

    scored_by = ("task",)
    state_classes = (HarnessState,)

    def stages(self) -> Sequence[Stage]:
        workers = max(self.max_live, self.candidates)
        return [
            self._proposing(),
            Stage(partial(check, self), name="check", workers=workers, judged=True),
            Stage(
                partial(validate, self),
                name="validate",
                workers=workers,
                cost=self.task.metric_calls,
            ),
        ]

    def repair_stage(self) -> Stage:
        return Stage(RepairHarness(self), name="repair", workers=self.max_live)

    def initial_state(self, pool: Pool) -> HarnessState:
        known = {member.artifact[SOURCE] for member in pool.members}
        return HarnessState(tuple(name for name, x in self.seeds.items() if x not in known))

    def reduce(self, state: HarnessState, event: Event, pool: Pool) -> HarnessState:
        return reduce(state, event)

    def admit(self, state: HarnessState, admission: AdmissionContext) -> Work | None:
        if state.seeds_left:
            return self._next_seed(state)
        seeding = any(item.data["kind"] == "seed" for item in state.under_way.values())
        if seeding or not admission.pool.confirmed or not self._affords_more(admission):
            return None
        return Work(data=ProposeData(iteration=state.iterations + 1))

    def is_proposal(self, work: Work) -> bool:
        return bool(work.data.get("kind") != "seed")

    def conclude(self, state: HarnessState, admission: AdmissionContext) -> Work | None:
        """Start the next seed, which a budget too small for an iteration may still pay for."""
        return self._next_seed(state) if state.seeds_left and not admission.live else None

    def _next_seed(self, state: HarnessState) -> Work:
        name = state.seeds_left[0]
        return Work(artifact={SOURCE: self.seeds[name]}, data=seed_notes(name), stage="check")

    def _proposing(self) -> Stage:
        stage = partial(Stage, workers=self.proposers, name="propose")
        if self.agent:
            return stage(ProposeByAgent(self, self.agent))
        if self.compact:
            return stage(ProposeCompactly(self))
        return stage(ProposeWithTools(self), cost=self.max_tries * trial_calls(self.task))

    def _affords_more(self, admission: AdmissionContext) -> bool:
        """Say whether a new iteration's first harness could be validated. Proposing is costly."""
        shares = {"propose": self.candidates, "check": 1}
        owed = sum(shares.get(item.stage, len(item.sources)) for item in admission.live)
        left = admission.calls_left
        return left is None or left >= (owed + 1) * self.task.metric_calls

    def settings_for(
        self, staleness: StalenessPolicy | None, proposers: int | None = None
    ) -> dict[str, Any]:
        """Return the fields that depend on the policy. Without one, the search is synchronous."""
        if staleness is None:
            return {"staleness": None, "proposers": 1, "max_live": 1}
        usual = _AGENTS if self.agent else _COMPACT_PROPOSERS if self.compact else _PROPOSERS
        proposers = proposers or (usual if self.max_live == 1 else self.proposers)
        max_live = proposers * (1 + self.candidates)
        return {"staleness": staleness, "proposers": proposers, "max_live": max_live}


# Held-out rows, which no proposer reads


@attrs.frozen(kw_only=True)
class HarnessTask:
    """Runs a harness on held-out rows. Without `states`, it is trained first."""

    task: HarnessRows
    sandbox: Sandbox
    states: Mapping[str, str] | None = None

    @property
    def val(self) -> Sequence[Json]:
        return self.task.val

    @property
    def metric_calls(self) -> int:
        return self.task.metric_calls

    def unconfined(self) -> list[str]:
        return self.sandbox.unconfined()

    @property
    def metric(self) -> object:
        return self.task.metric

    async def outcomes(
        self, ctx: Context, artifact: Artifact, rows: Sequence[int]
    ) -> list[evaluation.Outcome]:
        task = attrs.evolve(self.task, val=[self.task.val[row] for row in rows])
        trial = HarnessTrial(task, self.sandbox, artifact[SOURCE], held_out=True)
        scored = await (trial.run(ctx) if self.states is None else trial.score(ctx, self.states))
        return [
            {
                "score": scored.scores.get(place),
                "reply": each["reply"],
                "feedback": each["feedback"],
            }
            for place, each in enumerate(scored.data["rows"])
        ]


def scoring_on(
    rows: Sequence[Json], search: Workflow, artifact: Artifact, states: Mapping[str, str] | None
) -> Workflow:
    assert isinstance(search, MetaHarness)
    train = search.task.train if states is None else []
    task = attrs.evolve(search.task, train=train, val=list(rows))
    harness = HarnessTask(task=task, sandbox=search.sandbox, states=states)
    return evaluation.Evaluation(seed=artifact, task=harness)

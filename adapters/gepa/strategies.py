"""Runs the paper's search under a user's own strategy objects.

A user's sampler may deal more rows than a stage has reserved. The stage then runs as many as it
may, and sends the item back to itself.
"""

from __future__ import annotations

import functools
import math
import operator
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import attrs

from flashevolve import events as ev
from flashevolve.adapters.gepa.arguments import Arguments
from flashevolve.adapters.gepa.paper import stages, workflow
from flashevolve.adapters.gepa.paper.selection import START, Draws
from flashevolve.adapters.gepa.paper.state import PaperState, view_of
from flashevolve.adapters.gepa.paper.workflow import Gepa
from flashevolve.adapters.gepa.result import PoolView
from flashevolve.adapters.gepa.stoppers import GEPAState
from flashevolve.adapters.gepa.types import CandidateProposal
from flashevolve.adapters.gepa.user_adapter import (
    OneAtATime,
    UserData,
    current_caller,
    stopping_on_error,
)
from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.items import Drop, Item, Outcome, Work
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.log.serialization import USER_CODE
from flashevolve.pool import Pool
from flashevolve.tasks.task import Trace, all_runs
from flashevolve.usercode import in_process
from flashevolve.values import Json
from flashevolve.workflow import AdmissionContext, Stage


class AskedAt(NamedTuple):
    """Holds what a stage knows of the run when it asks."""

    pool: Pool
    iteration: int


@attrs.define(kw_only=True)
class Strategies:
    """Puts a stage's questions to the user's strategies. Those that are None were left to us."""

    user_data: UserData
    serially: OneAtATime
    strict: bool
    accept_ties: bool
    selector: Any = None
    sampler: Any = None
    sampling: Any = None
    modules: Any = None
    criterion: Any = None
    selection: Any = None
    validation: Any = None
    _pointers: list[int] = attrs.field(factory=list, init=False)
    _view: PoolView | None = attrs.field(default=None, init=False)

    def ask(self, question: Callable[..., Json], snapshot: AskedAt, *args: Any) -> Json:
        """Call one of the methods below with gepa's state, in the thread for the user's code."""

        def answer() -> Json:
            return question(self._state(snapshot), *args)

        return self.serially(stopping_on_error(answer) if self.strict else answer)

    def _state(self, snapshot: AskedAt) -> GEPAState:
        if self._view is None or self._view.num_full_ds_evals != len(snapshot.pool.confirmed):
            self._view = self.user_data.view(snapshot.pool)
        # A module selector keeps its place in this list, and a child starts from its parents'.
        for parents in self._view.parent_program_for_candidate[len(self._pointers) :]:
            self._pointers.append(
                max((self._pointers[p] for p in parents if p is not None), default=0)
            )
        caller = current_caller.get()
        return GEPAState(
            self._view,
            snapshot.iteration,
            caller.spent if caller else max(m.calls_before for m in snapshot.pool.members),
            named_predictor_id_to_update_next_for_program_candidate=self._pointers,
        )

    def tasks(self, state: GEPAState, draws: Draws) -> Json:
        """Choose each task's parent and rows, and say where that left our own draws."""
        selector, sampler = self.selector or draws, self.sampler or draws
        train = self.user_data.train
        if self.sampling is None:
            parent = selector.select_candidate_idx(state)
            chosen = [(parent, sampler.next_minibatch_ids(train.loader, state))]
        else:
            tasks = self.sampling.sample_tasks(state, selector, sampler, train.loader)
            chosen = [(task.parent_idx, task.minibatch_ids) for task in tasks]
        found = [[_serial(state, parent), train.positions(ids)] for parent, ids in chosen]
        return {"tasks": [task for task in found if task[1]], "mark": draws.mark}

    def components(self, state: GEPAState, parent: int, traces: Sequence[Trace]) -> list[str]:
        index = state.index[parent]
        candidate = dict(state.program_candidates[index])
        seen = self.user_data.evaluation(candidate, "train", traces)
        names = self.modules(state, seen.trajectories or [], seen.scores, index, candidate)
        if isinstance(names, str) or not set(names) <= candidate.keys():
            _refuse("module_selector", names, f"a list of components from {list(candidate)}")
        return list(names)

    def verdicts(self, state: GEPAState, screened: Sequence[Json]) -> Json:
        """Return the positions of the proposals chosen, in order, and why the others were not."""
        proposals = [self._proposal(state, each) for each in screened]
        judge = _JudgingOnce(self.criterion or _BySum(self.accept_ties))
        if self.selection is None:
            chosen = [each for each in proposals if judge.should_accept(each, state)]
        else:
            chosen = list(self.selection.select(list(proposals), state, judge))
        places = {id(each): place for place, each in enumerate(proposals)}
        if any(id(each) not in places for each in chosen):
            _refuse("selection_strategy", chosen, "some of the proposals that it was given")
        going = list(dict.fromkeys(places[id(each)] for each in chosen))
        refused = [[n, judge.reason(p, state)] for n, p in enumerate(proposals) if n not in going]
        return {"chosen": going, "refused": refused}

    def _proposal(self, state: GEPAState, screened: Json) -> CandidateProposal:
        before = self.user_data.evaluation(screened["parent"], "train", screened["before"])
        after = self.user_data.evaluation(screened["child"], "train", screened["after"])
        return CandidateProposal(
            candidate=dict(screened["child"]),
            parent_program_ids=state.scored(screened["parents"]),
            subsample_indices=[self.user_data.train.ids[t["row"]] for t in screened["before"]],
            subsample_scores_before=before.scores,
            subsample_scores_after=after.scores,
            eval_before=before,
            eval_after=after,
        )

    def validation_rows(self, state: GEPAState, is_seed: bool) -> list[int]:
        val, policy = self.user_data.val, self.validation
        if not is_seed:
            ids = policy.get_eval_batch(val.loader, state)
        elif hasattr(policy, "get_seed_eval_batch"):
            ids = policy.get_seed_eval_batch(val.loader)
        else:
            ids = val.ids
        if not (ids := list(ids)):
            _refuse("val_evaluation_policy", ids, "the id of at least one row")
        return list(dict.fromkeys(val.positions(ids))) or list(range(len(val)))


def _serial(state: GEPAState, index: Any) -> int:
    members = state.members
    if not hasattr(index, "__index__") or not -len(members) <= index < len(members):
        _refuse("candidate_selection_strategy", index, f"an index from 0 to {len(members) - 1}")
    return int(members[operator.index(index)].serial)


def _refuse(argument: str, answer: object, wanted: str) -> NoReturn:
    raise StageFailed(f"{argument} chose {answer!r}; it must give {wanted}", fatal=True)


class _BySum(NamedTuple):
    accept_ties: bool

    def should_accept(self, proposal: CandidateProposal, state: object) -> bool:
        after, before = proposal.subsample_scores_after, proposal.subsample_scores_before
        gain = math.fsum(after) - math.fsum(before)
        return gain >= 0 if self.accept_ties else gain > 0


class _JudgingOnce:
    """Asks a criterion once about each proposal, since it may be stateful or random."""

    def __init__(self, criterion: Any) -> None:
        self._criterion = criterion
        self._answers: dict[int, bool] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criterion, name)

    def should_accept(self, proposal: CandidateProposal, state: object) -> bool:
        if id(proposal) not in self._answers:
            self._answers[id(proposal)] = bool(self._criterion.should_accept(proposal, state))
        return self._answers[id(proposal)]

    def reason(self, proposal: CandidateProposal, state: object) -> str:
        if self.should_accept(proposal, state):
            return "the selection strategy passed it over"
        if hasattr(self._criterion, "reject_reason"):
            return str(self._criterion.reject_reason(proposal, state))
        return "the acceptance criterion turned it down"


def custom_proposer(
    function: Callable[..., Any], serially: OneAtATime | None
) -> Callable[..., Json]:
    def propose(candidate: Mapping[str, str], records: Json, components: list[str]) -> Json:
        call = functools.partial(function, dict(candidate), records, components)
        return serially(call) if serially else call(), []

    return propose


def bound(strategy: Any, given: Arguments) -> Any:
    """Hand a reflection strategy those of the run's settings for which it has a `bind_` method."""
    offered = {
        "rng": random.Random(given.seed),
        "logger": given.logger,
        "lm_kwargs": given.reflection_lm_kwargs,
        "reflection_prompt_template": given.reflection_prompt_template,
    }
    for name, value in offered.items():
        if value is not None and callable(bind := getattr(strategy, f"bind_{name}", None)):
            bind(value)
    return strategy


class StrategyProposer:
    """Calls a reflection strategy. It names its own successor, so the calls form a chain."""

    def __init__(self, strategy: Any, serially: OneAtATime | None) -> None:
        self.strategy, self._serially = strategy, serially
        self._lock = threading.Lock()

    def __call__(self, candidate: Mapping[str, str], records: Json, components: list[str]) -> Json:
        with self._lock:
            call = functools.partial(self.strategy.reflect, dict(candidate), records, components)
            proposal, self.strategy = self._serially(call) if self._serially else call()
        exchanges = [
            {"component": component, key: text}
            for key, field in (("prompt", "prompts"), ("reply", "raw_lm_outputs"))
            for component, text in (getattr(proposal, field, None) or {}).items()
        ]
        return proposal.new_texts, exchanges


@attrs.frozen
class SteeredState(PaperState):
    """Adds the proposals that are `held` for a selection strategy, and those it has `chosen`."""

    held: tuple[Json, ...] = ()
    chosen: tuple[Json, ...] = ()


@attrs.frozen(kw_only=True)
class Steered(Gepa):
    """Asks the user's strategies, which `steered` names, at each choice that they decide.

    With `shared_rows`, a validation row is the training row of that number, and is not run twice.
    """

    strategies: Strategies = attrs.field(metadata=USER_CODE)
    steered: tuple[str, ...]
    shared_rows: bool = False

    def stages(self) -> Sequence[Stage]:
        own = {"rollout": self.rollout, "propose": self.propose, "screen": self.screen}
        *early, last = super().stages()
        return [
            Stage(self.choose, name="choose"),
            *(attrs.evolve(stage, run=own[stage.name]) for stage in early if stage.name in own),
            *([Stage(self.select, name="select")] if "selection" in self.steered else []),
            attrs.evolve(last, run=self.validate),
        ]

    def initial_state(self, pool: Pool) -> SteeredState:
        fields = attrs.asdict(super().initial_state(pool), recurse=False)
        return attrs.evolve(SteeredState(**fields), mark=START, view=view_of(self, pool))

    def reduce(self, state: Any, event: ev.Event, pool: Pool) -> Any:
        match event:
            case ev.Queued(item=Item(stage="choose")):
                return attrs.evolve(state, admitted=state.admitted + 1, merge_is_due=False)
            case ev.Finished(stage="choose", work=[first, *_]):
                return attrs.evolve(state, mark=first.data["mark"])
            case ev.Finished(stage="screen", data=dict()):
                return attrs.evolve(state, held=(*state.held, event.data))
            case ev.Queued(item=Item(stage="select")):
                return attrs.evolve(state, held=())
            case ev.Finished(stage="select"):
                return attrs.evolve(state, chosen=tuple(event.data["chosen"]))
            case ev.Queued(item=Item(stage="validate", step=0)):
                return attrs.evolve(state, chosen=state.chosen[1:])
        return super().reduce(state, event, pool)

    def admit(self, state: Any, context: AdmissionContext) -> Work | None:
        def choose_later() -> Work:
            rolling = [item.parents[0] for item in context.live if item.stage == "rollout"]
            return Work(data={"iteration": state.iteration, "rolling": rolling})

        busy = "selection" in self.steered and (context.live or state.held or state.chosen)
        ready = context.pool.confirmed and not busy
        return workflow.next_work(self, state, context, choose_later) if ready else None

    def conclude(self, state: Any, context: AdmissionContext) -> Work | None:
        """Admit the rest of an iteration, once each of its proposals has been screened."""
        if state.held:
            return Work(stage="select", data={"held": sorted(state.held, key=itemgetter("item"))})
        return _to_validate(state.chosen[0]) if state.chosen else None

    async def choose(self, ctx: Context, item: Item) -> Outcome:
        state, pool = ctx.state(), ctx.pool()
        draws = Draws(self, view_of(self, pool), item.data["iteration"], item.data["mark"])
        snapshot = AskedAt(pool, item.data["iteration"])
        ask = in_process(self.strategies.ask, self.strategies.tasks, snapshot, draws)
        answer, rolling, work = await ctx.call(ask), item.data["rolling"], []
        for parent, rows in answer["tasks"]:
            live = tuple(Item(0, "rollout", parents=(each,)) for each in rolling)
            task = workflow.mutation(
                self, state, AdmissionContext(pool, live, None, ctx.random), parent, rows
            )
            more = {"batch": list(dict.fromkeys(rows)), "mark": answer["mark"]}
            work.append(attrs.evolve(task, data={**task.data, **more}))
            rolling.append(parent)
        return work or Drop("the sampling strategy gave no task")

    async def rollout(self, ctx: Context, item: Item) -> Outcome:
        data, selects = item.data, "modules" in self.steered
        parent, now, later = data["parent"], *self._portion(data["rows"])
        names = list(parent) if selects or self.reuse_rollouts else data["components"]
        done = data["traces"] + await all_runs(
            ctx, self.task, parent, "train", now, records_for=names
        )
        if later:
            return Work(stage="rollout", data={**data, "rows": later, "traces": done})
        if not stages.is_worth_reflecting(self, done):
            return Drop("every score is perfect")
        done.sort(key=lambda trace: data["batch"].index(trace["row"]))
        if selects:
            data["components"] = await self._ask(
                ctx, self.strategies.components, item.parents[0], done
            )
        return Work(data={**data, "traces": done})

    async def propose(self, ctx: Context, item: Item) -> Outcome:
        work = await stages.propose(self, ctx, item)
        if not isinstance(work, Work):
            return work
        return attrs.evolve(work, data={**work.data, "before": item.data["traces"], "after": []})

    async def screen(self, ctx: Context, item: Item) -> Outcome:
        if "ancestor" in item.data:
            return await stages.screen(self, ctx, item)
        assert item.artifact is not None
        if objection := self.objection(item.artifact):
            return Drop(f"refused, as {objection}")
        data = item.data
        now, later = self._portion([t["row"] for t in data["before"][len(data["after"]) :]])
        scored = await all_runs(ctx, self.task, item.artifact, "train", now, records_for=[])
        unscored = set(now).difference(trace["row"] for trace in scored)
        data["before"] = [trace for trace in data["before"] if trace["row"] not in unscored]
        data["after"] += scored
        if later:
            return Work(stage="screen", data=data)
        screened = {**data, "child": item.artifact, "parents": item.parents, "item": item.id}
        if "selection" in self.steered:
            return Drop("held for the selection strategy", screened)
        refused = (await self._ask(ctx, self.strategies.verdicts, [screened]))["refused"]
        total, bar = _total(data["after"]), _total(data["before"])
        reason = f"scored {total:g} on {len(data['after'])} training rows, and its parent {bar:g}"
        if refused:
            return Drop(f"{reason}: {refused[0][1]}")
        return attrs.evolve(_to_validate(screened), reason=reason, parents=None)

    async def select(self, ctx: Context, item: Item) -> Outcome:
        held = item.data["held"]
        verdicts = await self._ask(ctx, self.strategies.verdicts, held)
        chosen = [held[place] for place in verdicts["chosen"]]
        refused = [[held[place]["item"], why] for place, why in verdicts["refused"]]
        reason = f"the selection strategy chose {len(chosen)} of {len(held)} proposals"
        return Drop(reason, {"chosen": chosen, "refused": refused})

    async def validate(self, ctx: Context, item: Item) -> Outcome:
        if not (self.shared_rows or "validation" in self.steered):
            return await stages.validate(self, ctx, item)
        assert item.artifact is not None
        rows: Sequence[int] = range(len(self.task.val))
        if "validation" in self.steered:
            rows = await self._ask(ctx, self.strategies.validation_rows, item.id == SEED_ITEM)
        screened = (item.data or {}).get("after", ()) if self.shared_rows else ()
        known = {trace["row"]: trace for trace in screened if trace["row"] in rows}
        missing = [row for row in rows if row not in known]
        fresh = await all_runs(ctx, self.task, item.artifact, "val", missing)
        return stages.commit(self, [*known.values(), *fresh])

    def _portion(self, rows: list[int]) -> tuple[list[int], list[int]]:
        return rows[: self.minibatch], rows[self.minibatch :]

    async def _ask(self, ctx: Context, question: Callable[..., Json], *args: Json) -> Json:
        state = ctx.state()
        snapshot = AskedAt(ctx.pool(), state.iteration - 1)
        return await ctx.call(in_process(self.strategies.ask, question, snapshot, *args))


def _to_validate(screened: Json) -> Work:
    gain = _total(screened["after"]) - _total(screened["before"])
    data = {"gain": gain, "after": screened["after"], "screened_as": screened["item"]}
    return Work(
        stage="validate", artifact=screened["child"], parents=screened["parents"], data=data
    )


def _total(traces: Sequence[Trace]) -> float:
    return math.fsum(trace["score"] for trace in traces)

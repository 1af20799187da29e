"""Translates a run's events into calls of gepa's callbacks, and asks the stoppers as it goes.

The gepa package works in iterations, and our searches in items that overlap. So each search has a
translator that says which iteration an event belongs to. What a row scored, and what a model was
asked, comes from the details that stages add to their `Finished` events.
"""

from __future__ import annotations

import abc
import collections
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error
from flashevolve.adapters.gepa.paper.stages import records_by_component
from flashevolve.adapters.gepa.plan import PlannedCall
from flashevolve.adapters.gepa.result import PoolView, by_id
from flashevolve.adapters.gepa.stoppers import (
    GEPAState,
    Stopper,
    ignores_iterations,
    iterations_left,
    metric_call_cap,
)
from flashevolve.adapters.gepa.user_adapter import CallingThread, UserData
from flashevolve.errors import CallFailed
from flashevolve.items import Item, Work
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.search.proposing import Proposer
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.task import Split, Trace
from flashevolve.values import FrozenMap

Fields: TypeAlias = dict[str, Any]


def notify(
    callbacks: Iterable[Any], name: str, costly: Callable[[], Fields] = dict, /, **fields: Any
) -> None:
    """Call each `on_<name>`. The `costly` fields are worked out only if there is one."""
    methods = [found for each in callbacks if (found := getattr(each, f"on_{name}", None))]
    event = fields | costly() if methods else {}
    for method in methods:
        try:
            method(event)
        except Exception as error:  # as in gepa, watching a run cannot end it
            warnings.warn(f"a callback's on_{name} raised {describe_error(error)}", stacklevel=1)


class Outputs:
    """Remembers what each candidate gave on the validation rows."""

    def __init__(self, user_data: UserData) -> None:
        self._user_data = user_data
        self._runs: dict[tuple[Artifact, int, float], Trace] = {}

    def see(self, event: ev.Event) -> None:
        for detail in event.details if isinstance(event, ev.Finished) else ():
            for trace in detail.get("runs", ()):
                key = FrozenMap(detail["artifact"]), trace["row"], trace["score"]
                if detail["split"] == "val":
                    self._runs[key] = trace
                elif self._user_data.originals.shares_rows:
                    self._runs.setdefault(key, trace)

    def of(self, member: Member, row: int) -> Any:
        trace = self._runs.get((FrozenMap(member.artifact), row, member.scores[row]))
        return trace and self._user_data.original(member.artifact, "val", trace).output

    def best(self, view: PoolView) -> dict[Any, list[tuple[int, Any]]]:
        """Return, for each row, what the candidates with its top score gave."""
        best = {
            row: [(index, self.of(view.members[index], row)) for index in sorted(front)]
            for row, front in view.by_row.holders.items()
        }
        return by_id(best, self._user_data.val.ids)


class Translator(abc.ABC):
    """Calls the callbacks and stoppers. While it follows a resumed run's past, `live` is off."""

    def __init__(
        self,
        plan: PlannedCall,
        scored: Pool,
        caller: CallingThread,
        callbacks: Sequence[Any],
        stoppers: Sequence[Stopper],
        stop: Callable[[], None],
    ) -> None:
        self.live = self.stopped = False
        self._plan, self._user_data, self._caller = plan, plan.user_data, caller
        self._callbacks, self._stoppers, self._stop = callbacks, stoppers, stop
        self._pool, self._view = scored, plan.user_data.view(scored)
        self._outputs = Outputs(plan.user_data)
        self._items: dict[int, Item] = {}
        self._number = 0  # of the iteration that the present event belongs to
        self._iterations_ended = self._calls_reported = 0
        policy = plan.given.val_evaluation_policy
        self._policy = None if isinstance(policy, str) else policy

    def state(self, i: int | None = None) -> GEPAState:
        i = self._iterations_ended - 1 if i is None else i
        return GEPAState(self._view, i, self._caller.spent)

    def go_live(self) -> None:
        self.live, self._calls_reported = True, self._caller.spent
        self._notify(0, "valset_evaluated", lambda: self._validated(0))
        for number, _ in self._open():
            self._announce(number)
        self._ask_stoppers()

    def see(self, event: ev.Event) -> None:
        """Follow an event, and make the calls that it leads to."""
        number = event.item.id if isinstance(event, ev.Queued) else getattr(event, "item", -1)
        item = self._items.get(number)
        self._outputs.see(event)
        if isinstance(event, ev.Queued):
            self._items[number] = event.item
            for source in event.item.sources:
                del self._items[source.id]
        elif isinstance(event, ev.Committed | ev.Dropped | ev.Amended):
            del self._items[number]
        self._follow(event, number, item)

    def finish(self) -> None:
        for number, accepted in self._open():
            self._close(number, accepted)
        state = self.state()
        totals = {"total_iterations": state.i, "total_metric_calls": state.total_num_evals}
        notify(
            self._callbacks,
            "optimization_end",
            best_candidate_idx=self._best(),
            **totals,
            final_state=state,
        )

    @abc.abstractmethod
    def admit(self) -> None:
        """Release the items that have been waiting for the stoppers."""

    @abc.abstractmethod
    def _follow(self, event: ev.Event, number: int, item: Item | None) -> None:
        """Translate an event. `item` is the item of that number, as it was before the event."""

    @abc.abstractmethod
    def _open(self) -> list[tuple[int, bool]]:
        """Return each unfinished iteration's number, and whether it has added a candidate."""

    @abc.abstractmethod
    def _best(self) -> int:
        """Return the index of the best candidate."""

    def _score(self, index: int) -> float:
        if self._policy:
            return float(self._policy.get_valset_score(index, GEPAState(self._view, 0, 0)))
        return self._view.members[index].mean

    def _notify(
        self, number: int, name: str, costly: Callable[[], Fields] = dict, /, **fields: Any
    ) -> None:
        if self.live:
            notify(self._callbacks, name, costly, iteration=number, **fields)

    def _tell(self, name: str, costly: Callable[[], Fields] = dict, /, **fields: Any) -> None:
        self._notify(self._number, name, costly, **fields)

    def _announce(self, number: int) -> None:
        run_dir, loader = self._plan.job.run_dir, self._user_data.train.loader
        self._notify(number - 1, "state_saved", run_dir=run_dir and str(run_dir))
        self._notify(
            number, "iteration_start", state=self.state(number - 1), trainset_loader=loader
        )

    def _close(self, number: int, accepted: bool) -> None:
        state = self.state(number - 1)
        self._notify(number, "iteration_end", state=state, proposal_accepted=accepted)

    def _ask_stoppers(self, among: Callable[[Stopper], bool] = callable) -> None:
        asked = filter(among, self._stoppers)
        if self.live and not self.stopped and any(each(self.state()) for each in asked):
            self.stopped = True
            self._stop()

    def _report_spending(self, number: int) -> None:
        spent, cap = self._caller.spent, self._plan.given.max_metric_calls
        cap = cap or metric_call_cap(self._stoppers)
        if delta := spent - self._calls_reported:
            self._calls_reported = spent
            used = {"metric_calls_used": spent, "metric_calls_delta": delta}
            left = cap and max(0, cap - spent)
            self._notify(number, "budget_updated", **used, metric_calls_remaining=left)

    def _selected(self, index: int, parent: Artifact, rows: Sequence[int]) -> None:
        ids, chosen = self._user_data.train.ids, {"candidate_idx": index, "candidate": dict(parent)}
        self._tell("candidate_selected", lambda: {"score": self._score(index)}, **chosen)
        self._tell(
            "minibatch_sampled", minibatch_ids=[ids[x] for x in rows], trainset_size=len(ids)
        )

    def _evaluating(self, whose: Fields, split: Split, rows: Sequence[int], traced: bool) -> None:
        inputs = [self._user_data.rows(split).items[row] for row in rows]
        batch = {"batch_size": len(rows), "capture_traces": traced, "inputs": inputs}
        self._tell("evaluation_start", **whose, **batch)

    def _evaluated(
        self, whose: Fields, artifact: Artifact, split: Split, traces: Sequence[Trace]
    ) -> None:
        def results() -> Fields:
            seen = self._user_data.evaluation(artifact, split, traces)
            return {**vars(seen), "has_trajectories": bool(seen.trajectories)}

        self._tell("evaluation_end", results, **whose)

    def _whose(self, index: int | None, parents: Sequence[int]) -> Fields:
        """Say whose evaluation it is. A candidate that is not validated has only `parents`."""
        serials = parents if index is None else self._view.members[index].parents
        indices = self._view.scored(serials)
        return {"candidate_idx": index, "parent_ids": indices, "is_seed_candidate": index == 0}

    def _proposing(self, index: int, parent: Artifact, names: list[str], records: Fields) -> None:
        self._tell(
            "reflective_dataset_built", candidate_idx=index, components=names, dataset=records
        )
        asked = {"parent_candidate": dict(parent), "reflective_dataset": records}
        self._tell("proposal_start", **asked, components=names)

    def _proposed(self, event: ev.Finished, child: Artifact, names: Sequence[str]) -> None:
        prompts, replies = (
            {each["component"] or names[0]: each[key] for each in event.details if key in each}
            for key in ("prompt", "reply")
        )
        texts = {name: child[name] for name in names}
        self._tell("proposal_end", new_instructions=texts, prompts=prompts, raw_lm_outputs=replies)

    def _failed(self, event: ev.Failed) -> None:
        self._tell("error", exception=CallFailed(event.error), will_continue=not event.kept)

    def _put(self, member: Member, named_best: int | None = None) -> None:
        self._pool = self._pool.put(member)
        if named_best is not None:
            self._pool = attrs.evolve(self._pool, named_best=named_best)
        self._view = self._user_data.view(self._pool)

    def _accepted(self, event: ev.Committed, score: float, *, merged: bool = False) -> None:
        """Add a newly scored member, and announce it."""
        earlier = self._view
        self._put(event.member, event.named_best)
        index = self._view.index[event.member.serial]

        def fronts() -> Fields:
            was, now = (
                set().union(*each.get_pareto_front_mapping().values())
                for each in (earlier, self._view)
            )
            return {"new_front": sorted(now), "displaced_candidates": sorted(was - now)}

        self._tell("pareto_front_updated", fronts)
        self._tell("valset_evaluated", lambda: self._validated(index))
        parents = self._view.scored(event.member.parents)
        if merged:
            self._tell("merge_accepted", new_candidate_idx=index, parent_ids=parents)
        self._tell(
            "candidate_accepted", new_candidate_idx=index, parent_ids=parents, new_score=score
        )

    def _validated(self, index: int) -> Fields:
        member, ids = self._view.members[index], self._user_data.val.ids
        outputs = {ids[row]: self._outputs.of(member, row) for row in member.scores}
        return {
            "candidate_idx": index,
            "candidate": dict(member.artifact),
            "scores_by_val_id": {ids[row]: score for row, score in member.scores.items()},
            "average_score": self._score(index),
            "num_examples_evaluated": len(member.scores),
            "total_valset_size": len(ids),
            "parent_ids": self._view.scored(member.parents),
            "is_best_program": index == self._best(),
            "outputs_by_val_id": outputs if index else None,
        }


def _runs_on(rows: Sequence[int], event: ev.Finished, known: Iterable[Trace] = ()) -> list[Trace]:
    """Return a stage's runs and those `known` before it, in the order of these rows."""
    made = (trace for detail in event.details for trace in detail.get("runs", ()))
    by_row = {trace["row"]: trace for trace in (*known, *made)}
    return [by_row[row] for row in rows if row in by_row]


class EditTranslator(Translator):
    """Follows the default search, where an iteration is all the work up to a new candidate.

    That may be long, so stoppers that take no notice of iterations are asked after every stage.
    Its runs on training rows are evaluations, and its validations are candidates. Items name their
    prompts by number, so this folds the search's state to know the texts.
    """

    def __init__(self, workflow: EditSearch, *shared: Any) -> None:
        super().__init__(*shared)
        self._workflow, self._search = workflow, workflow.initial_state(self._pool)
        self._is_open = False
        self._waiting: dict[int, None] = {}
        self._begun: set[int] = set()

    def admit(self) -> None:
        while self.live and self._waiting and not self.stopped:
            self._caller.release(self._waiting.popitem()[0])

    def _open(self) -> list[tuple[int, bool]]:
        return [(self._number, False)] if self._is_open else []

    def _best(self) -> int:
        return self._view.best_idx

    def _tell(self, name: str, costly: Callable[[], Fields] = dict, /, **fields: Any) -> None:
        if not self._is_open:
            self._is_open, self._number = True, self._number + 1
            self._announce(self._number)
        super()._tell(name, costly, **fields)

    def _follow(self, event: ev.Event, number: int, item: Item | None) -> None:
        members = len(self._view.members)
        if isinstance(event, ev.Withdrawn):  # so that no stopper goes by a vetoed score
            self._pool = attrs.evolve(self._pool.retract(event.serial), named_best=event.named_best)
            self._view = self._user_data.view(self._pool)
        elif isinstance(event, ev.Queued) and not event.item.step:
            self._waiting[number] = None
        elif isinstance(event, ev.Dropped | ev.Committed | ev.Amended):
            self._waiting.pop(number, None)
        if item:
            self._translate(event, item)
        if isinstance(event, ev.Finished | ev.Dropped):
            self._begun.discard(number)
        self._search = self._workflow.reduce(self._search, event, self._pool)
        if len(self._view.members) > members:
            self._is_open, self._iterations_ended = False, self._number
            self._close(self._number, accepted=True)
            self._ask_stoppers()
        elif isinstance(event, ev.Ended) and number != SEED_ITEM:
            self._report_spending(self._number)
            self._ask_stoppers(ignores_iterations)

    def _translate(self, event: ev.Event, item: Item) -> None:
        match event:
            case ev.Effect() if item.id not in self._begun:
                self._begun.add(item.id)
                self._begin(item)
            case ev.Finished() if subject := self._subject(item):
                artifact, rows = subject
                self._evaluated(self._owner(artifact), artifact, "train", _runs_on(rows, event))
            case ev.Finished(stage="propose") if event.details:
                child = (event.work[0].artifact if event.work else None) or self._parent(item)
                self._proposed(event, child, [item.data["component"]])
            case ev.Failed():
                self._failed(event)
            case ev.Amended():
                self._put(event.member)
            case ev.Committed() if event.member.serial in self._view.index:
                self._put(event.member, event.named_best)  # the seed, or the naming of a winner
            case ev.Committed():
                self._accepted(event, event.member.mean)

    def _begin(self, item: Item) -> None:
        if subject := self._subject(item):
            self._evaluating(self._owner(subject[0]), "train", subject[1], traced=True)
        elif item.stage == "propose":
            parent, component = self._parent(item), item.data["component"]
            index = self._best() if (known := self._index(parent)) is None else known
            failed = Proposer(self._workflow).evidence(self._search, item).failed
            self._selected(index, parent, item.data["failed"])
            self._proposing(index, parent, [component], {component: failed})

    def _owner(self, artifact: Artifact) -> Fields:
        return self._whose(self._index(artifact), [self._pool.best.serial])

    def _index(self, artifact: Artifact) -> int | None:
        scored = self._view.program_candidates
        return scored.index(dict(artifact)) if artifact in scored else None

    def _parent(self, item: Item) -> Artifact:
        index: int = item.data["candidate"]
        return self._search.candidates[index].artifact

    def _subject(self, item: Item) -> tuple[Artifact, Sequence[int]] | None:
        """Return the candidate that an item runs on training rows, and those rows."""
        trial = self._search.trial
        if item.stage == "diagnose" and item.data["rows"]:
            return self._parent(item), item.data["rows"]
        if trial and trial.item == item.id and trial.candidate is not None:
            return self._search.candidates[trial.candidate].artifact, trial.rows
        return None


@attrs.define(eq=False)
class Iteration:
    """Tracks one iteration, numbered from 1. `parts` counts its live items and held proposals."""

    number: int
    first: Item
    parts: int = 1
    accepted: bool = False


def begins_iteration(admitted: Item) -> bool:
    """Say whether an item of the paper's search is new work, and not a later part of some."""
    return admitted.stage not in ("select", "validate")


class Iterations:
    """Tracks each iteration: `waiting` until it is begun, and then `open` until its parts end."""

    def __init__(self) -> None:
        self.waiting: collections.deque[Iteration] = collections.deque()
        self.open: list[Iteration] = []
        self._of_item: dict[int, list[Iteration]] = {SEED_ITEM: []}
        self._running: set[int] = set()
        self._admitted = 0

    def of(self, item: int) -> list[Iteration]:
        """Return an item's iterations. The result of a repair has several."""
        return self._of_item.get(item, [])

    def begin(self, iteration: Iteration) -> None:
        self.waiting.remove(iteration)
        self.open.append(iteration)

    @property
    def all_waiting(self) -> bool:
        return self._running <= {iteration.first.id for iteration in self.waiting}

    def see(self, event: ev.Event) -> list[Iteration]:
        """Follow an event, and return the iterations that end with it."""
        match event:
            case ev.Queued() if event.item.id not in self._of_item:
                self._of_item[event.item.id] = self._for_new(event)
            case ev.Started():
                self._running.add(event.item)
            case ev.Ended():
                self._running.discard(event.item)
                for iteration in self.of(event.item):
                    iteration.parts += _parts_to_come(event)
            case ev.Dropped() | ev.Committed():
                return self._without(event.item, isinstance(event, ev.Committed))
        return []

    def _for_new(self, event: ev.Queued) -> list[Iteration]:
        item = event.item
        if item.sources:
            return [each for source in item.sources for each in self._of_item.pop(source.id)]
        if event.origin is not None:
            for iteration in self.of(event.origin):
                iteration.parts += 1
            return self.of(event.origin)
        if not begins_iteration(item):  # counted while it was held
            self.open[-1].parts -= len(item.data["held"]) - 1 if item.stage == "select" else 0
            return self.open[-1:]
        self._admitted += 1
        self.waiting.append(Iteration(self._admitted, item))
        return [self.waiting[-1]]

    def _without(self, item: int, committed: bool) -> list[Iteration]:
        ended = []
        for iteration in self._of_item.pop(item):
            iteration.parts -= 1
            iteration.accepted |= committed
            if not iteration.parts:
                self.open.remove(iteration)
                ended.append(iteration)
        return ended


def _parts_to_come(event: ev.Ended) -> int:
    if not isinstance(event, ev.Finished) or event.data is None:
        return 0
    return len(event.data["chosen"]) if event.stage == "select" else int(event.stage == "screen")


class _Screening(NamedTuple):
    """Holds a proposal's total on its minibatch, and its parent's."""

    before: float
    after: float
    merged: Sequence[int] = ()


class PaperTranslator(Translator):
    """Follows the paper's search, where each admitted item begins an iteration."""

    def __init__(self, *shared: Any) -> None:
        super().__init__(*shared)
        self._iterations = Iterations()
        self._screenings: dict[int, _Screening] = {}

    def admit(self) -> None:
        """Begin waiting iterations, but no more than a stopper that counts them could allow."""
        iterations = self._iterations
        while self.live and iterations.waiting and not self.stopped:
            left = iterations_left(self._stoppers, self._iterations_ended)
            if len(iterations.open) >= left and not iterations.all_waiting:
                return
            self._begin(iterations.waiting[0])

    def _open(self) -> list[tuple[int, bool]]:
        return [(each.number, each.accepted) for each in self._iterations.open]

    def _best(self) -> int:
        if self._policy:
            return int(self._policy.get_best_program(GEPAState(self._view, 0, 0)))
        return max(range(len(self._view.members)), key=self._score)

    def _follow(self, event: ev.Event, number: int, item: Item | None) -> None:
        iterations = self._iterations
        concerned = iterations.of(number)
        if isinstance(event, ev.Effect | ev.Ended):  # it was released, if it had to be
            for iteration in concerned:
                if iteration in iterations.waiting:
                    self._begin(iteration)
        ended = iterations.see(event)
        self._number = min((each.number for each in concerned or iterations.of(number)), default=0)
        if isinstance(event, ev.Ended):
            self._report_spending(self._number)
        self._translate(event, item)
        for iteration in ended:
            self._iterations_ended += 1
            self._close(iteration.number, iteration.accepted)
            self._ask_stoppers()

    def _begin(self, iteration: Iteration) -> None:
        self._iterations.begin(iteration)
        self._number = iteration.number
        self._announce(iteration.number)
        self._starting(iteration.first)
        self._caller.release(iteration.first.id)

    def _translate(self, event: ev.Event, item: Item | None) -> None:
        match event:
            case ev.Queued():
                self._queued(event.item, item)
            case ev.Sent() if item:
                self._rolled_out(item, [event.work], event.work.data["traces"])
            case ev.Finished() if item and not (event.work and event.work[0].stage == item.stage):
                self._finished(event, item)
            case ev.Failed():
                self._failed(event)
            case ev.Dropped():
                self._rejected(event.item, event.reason)
            case ev.Published():
                self._put(event.member)
            case ev.Committed() if event.member.parents:
                screening = self._screenings.pop(event.item)
                self._accepted(event, screening.after, merged=bool(screening.merged))

    def _queued(self, item: Item, earlier: Item | None) -> None:
        screenings = self._screenings
        if sources := [screenings.pop(s.id) for s in item.sources if s.id in screenings]:
            screenings[item.id] = max(sources, key=lambda each: each.after - each.before)
        if item.stage == "validate" and not item.step and item.data:
            screenings[item.id] = screenings.pop(-item.data["screened_as"])
        if item.step and not (earlier and earlier.stage == item.stage):
            self._starting(item)

    def _starting(self, item: Item) -> None:
        data, is_rollout = item.data, item.stage == "rollout"
        if is_rollout:
            self._selected(self._parent(item), data["parent"], _minibatch(item))
        if is_rollout or item.stage == "screen":
            self._evaluating(self._owner(item), _split(item), _minibatch(item), traced=is_rollout)
        elif item.stage == "propose" and "late" not in data:
            if records := records_by_component(data):
                self._proposing(self._parent(item), data["parent"], data["components"], records)
            else:
                self._skipped(item, "no_trajectories", data["traces"])

    def _finished(self, event: ev.Finished, item: Item) -> None:
        data = item.data
        if item.stage == "rollout":
            self._rolled_out(item, event.work, _runs_on(_minibatch(item), event, data["traces"]))
        elif item.stage == "propose" and event.work:
            before = math.fsum(trace["score"] for trace in data["traces"])
            self._screenings[item.id] = _Screening(before, before)
            self._proposed(event, event.work[0].artifact or {}, list(records_by_component(data)))
        elif item.stage == "screen":
            traces = _runs_on(_minibatch(item), event, data.get("after", ()))
            self._screened(item, traces, held=event.data is not None)
        elif item.stage == "select":
            for number, reason in event.data["refused"]:
                self._rejected(-number, reason)

    def _rolled_out(self, item: Item, work: Sequence[Work], traces: Sequence[Trace]) -> None:
        if not (work and "late" in work[0].data):
            self._evaluated(self._owner(item), item.data["parent"], "train", traces)
        if not work:
            self._skipped(item, "all_scores_perfect", traces)

    def _screened(self, item: Item, traces: Sequence[Trace], *, held: bool) -> None:
        child, after = item.artifact or {}, {trace["row"]: trace["score"] for trace in traces}
        self._evaluated(self._owner(item), child, _split(item), traces)
        self._screenings.pop(item.id, None)
        if "ancestor" in item.data:
            before, merged = item.data["bar"], self._view.scored(item.parents)
            self._tell("merge_attempted", parent_ids=merged, merged_candidate=dict(child))
        else:
            before, merged = math.fsum(x for row, x in item.data["scores"] if row in after), []
        number = -item.id if held else item.id  # a held one outlives its item
        self._screenings[number] = _Screening(before, math.fsum(after.values()), merged)

    def _rejected(self, number: int, reason: str) -> None:
        match self._screenings.pop(number, None):
            case _Screening(merged=parents) if parents:
                self._tell("merge_rejected", parent_ids=parents, reason=reason)
            case _Screening(before, after):
                self._tell("candidate_rejected", old_score=before, new_score=after, reason=reason)

    def _skipped(self, item: Item, reason: str, traces: Sequence[Trace]) -> None:
        index, scores = self._parent(item), [trace["score"] for trace in traces]
        whose = {"candidate_idx": index, "is_seed_candidate": index == 0}
        self._tell("evaluation_skipped", **whose, reason=reason, scores=scores)

    def _parent(self, item: Item) -> int:
        return self._view.scored(item.parents)[0]

    def _owner(self, item: Item) -> Fields:
        return self._whose(self._parent(item) if item.stage == "rollout" else None, item.parents)


def _split(item: Item) -> Split:
    return "val" if "ancestor" in item.data else "train"  # a merge is screened on validation rows


def _minibatch(item: Item) -> Sequence[int]:
    """Return the minibatch of an item in rollout or screening."""
    data = item.data
    if "scores" in data:
        return [row for row, _ in data["scores"]]
    return data.get("batch") or [*data["rows"], *(each["row"] for each in data.get("traces", ()))]

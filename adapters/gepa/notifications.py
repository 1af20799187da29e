"""Translates a run's events into what gepa tells its callbacks."""

from __future__ import annotations

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import attrs

from flashevolve import events as ev
from flashevolve._util.markup import without_reasoning
from flashevolve.adapters.gepa.paper.stages import records_by_component
from flashevolve.adapters.gepa.result import PoolView, by_id
from flashevolve.adapters.gepa.stoppers import GEPAState
from flashevolve.adapters.gepa.user_adapter import UserData
from flashevolve.errors import CallFailed, ConfigError
from flashevolve.items import Item, Work
from flashevolve.metrics.judge import Judge, verdict_of
from flashevolve.metrics.scoring import is_pure, text_of
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.rows.row import messages
from flashevolve.search.proposing import Proposer
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.task import ANY_COMPONENT, PromptTask, Split, Task, Trace
from flashevolve.values import Json

Place: TypeAlias = tuple[Split, int]
Subject: TypeAlias = tuple[Artifact, Sequence[Place]]
"""A candidate, and the rows that it is run on."""


def split_of(item: Item) -> Split:
    return "val" if item.stage == "validate" or is_merge(item) else "train"


def is_merge(item: Item) -> bool:
    return "ancestor" in (item.data or ())


def rows_of(item: Item) -> Sequence[int]:
    """Return the minibatch of an item in rollout or screening."""
    data = item.data
    if "scores" in data:
        return [row for row, _ in data["scores"]]
    return data.get("batch") or [*data["rows"], *(each["row"] for each in data.get("traces", ()))]


def paper_subject(item: Item) -> Subject | None:
    """Return what an item of the paper's search runs on its minibatch, if it has one."""
    if item.stage not in ("rollout", "screen"):
        return None
    artifact = item.artifact if item.stage == "screen" else item.data["parent"]
    return artifact or {}, [(split_of(item), row) for row in rows_of(item)]


class TraceIndex:
    """Rebuilds the traces of validations, and of the items for which `subject` gives an answer."""

    def __init__(self, task: Task, subject: Callable[[Item], Subject | None]) -> None:
        self.items: dict[int, Item] = {}
        self.of_item: dict[int, dict[Place, Trace]] = {}
        self.of_member: dict[int, dict[Place, Trace]] = {}
        self._task, self._subject = task, subject
        self._replies: dict[int, _Replies] = {}

    def see(self, event: ev.Event) -> None:
        match event:
            case ev.Queued(item=item):
                known = [t for key in ("traces", "after") for t in (item.data or {}).get(key, ())]
                self.items[item.id] = item
                self.of_item[item.id] = {(split_of(item), trace["row"]): trace for trace in known}
                self._replies.pop(item.id, None)
                for source in item.sources:
                    self._forget(source.id)
            case ev.Call():
                self.of_item[event.item].update(self._traces(event, self.items[event.item]))
            case ev.Committed():
                self.of_member.setdefault(event.member.serial, self.of_item[event.item])
                self._forget(event.item)
            case ev.Dropped() | ev.Amended():
                self._forget(event.item)

    def _forget(self, item: int) -> None:
        del self.items[item], self.of_item[item]
        self._replies.pop(item, None)

    def _traces(self, call: ev.Call, item: Item) -> dict[Place, Trace]:
        if not isinstance(task := self._task, PromptTask):
            if not (isinstance(call, ev.CodeCalled) and call.charge and call.value):
                return {}
            traces = call.value if isinstance(call.value, list) else [call.value]
            return {(call.request[1], trace["row"]): trace for trace in traces}
        if isinstance(call, ev.CodeCalled) and call.request[:1] in (["train"], ["val"]):
            split, row, text = call.request
            return {(split, row): _trace(row, text, *call.value)} if call.value else {}
        if not isinstance(call, ev.ModelCalled) or ">" in call.key:  # no request of a stage's own
            return {}
        if item.id not in self._replies:
            self._replies[item.id] = _Replies(task, self._subject_of(item))
        return self._replies[item.id].traces(call)

    def _subject_of(self, item: Item) -> Subject:
        if item.stage == "validate":
            return item.artifact or {}, [("val", row) for row in range(len(self._task.val))]
        return self._subject(item) or ({}, [])


class _Replies:
    """Matches an item's requests to their rows, which they do not name, and scores the replies."""

    def __init__(self, task: PromptTask, subject: Subject) -> None:
        artifact, places = subject
        self._task = task
        self._unanswered: dict[int, list[Place]] = defaultdict(list)
        for place in places:  # rows with one request take its replies in turn
            with contextlib.suppress(ConfigError):  # its template failed, so nothing was sent
                self._unanswered[_hash(messages(artifact, self._row(place)))].append(place)
        self._answered: dict[str, tuple[Place, str]] = {}  # by the branch that asked

    def traces(self, call: ev.ModelCalled) -> dict[Place, Trace]:
        """Return the trace that a call completes. A user's evaluator completes its own."""
        metric, branch, reply = self._task.metric, call.key.rpartition(".")[0], call.reply
        if call.charge and (alike := self._unanswered[_hash(call.request["messages"])]):
            self._answered[branch] = alike.pop(0), text_of(reply) if reply else ""
        if branch not in self._answered:
            return {}
        place, text = self._answered[branch]
        verdict: Any = None
        if call.charge and (reply is None or reply.finish == "refusal"):
            verdict = 0.0, "The request was refused."
        elif is_pure(metric):
            verdict = metric(self._row(place), text)
        elif isinstance(metric, Judge):
            answer = None if call.charge else reply
            verdict = verdict_of(metric, self._row(place), without_reasoning(text), answer)
        return (
            {place: _trace(place[1], text, *verdict)} if verdict and verdict[0] is not None else {}
        )

    def _row(self, place: Place) -> Json:
        return getattr(self._task, place[0])[place[1]]


def _hash(request: Json) -> int:
    return hash(json.dumps(request, sort_keys=True))


def _trace(row: int, reply: str, score: float, feedback: str, objectives: Any = None) -> Trace:
    record = {"Reply": reply, "Feedback": feedback}
    trace = Trace(row=row, score=score, records={ANY_COMPONENT: [record]})
    return {**trace, "objectives": objectives} if objectives else trace


def output_of(user_data: UserData, traces: TraceIndex, view: PoolView, index: int, row: int) -> Any:
    member = view.members[index]
    trace = traces.of_member.get(member.serial, {}).get(("val", row))
    return trace and user_data.original(member.artifact, "val", trace).output


def best_outputs(
    task: Task, user_data: UserData, view: PoolView, events: Callable[[], Iterable[ev.Event]]
) -> dict[Any, list[tuple[int, Any]]]:
    """Return, for each validation row, what the candidates with its top score gave."""
    traces = TraceIndex(task, lambda _: None)
    for event in events():
        traces.see(event)
    best = {
        row: [(index, output_of(user_data, traces, view, index, row)) for index in sorted(front)]
        for row, front in view.by_row.holders.items()
    }
    return by_id(best, user_data.val.ids)


Notification: TypeAlias = tuple[str, Callable[[], dict[str, Any]]]
"""A callback's name without `on_`, and its fields, which are worked out only if it is called."""

Notifications: TypeAlias = Iterator[Notification]


class EventTranslator:
    """Follows the pool through a run's events, and describes its members."""

    def __init__(self, user_data: UserData, trace_index: TraceIndex, scored: Pool) -> None:
        self._user_data, self._trace_index, self._pool = user_data, trace_index, scored
        self.view = user_data.view(scored)

    def best(self) -> int:
        return self.view.best_idx

    def score(self, index: int) -> float:
        return self.view.members[index].mean

    def validated(self, index: int) -> dict[str, Any]:
        view = self.view
        scores, ids = view.members[index].scores, self._user_data.val.ids
        outputs = {
            ids[row]: output_of(self._user_data, self._trace_index, view, index, row)
            for row in scores
        }
        return {
            "candidate_idx": index,
            "candidate": dict(view.members[index].artifact),
            "scores_by_val_id": {ids[row]: score for row, score in scores.items()},
            "average_score": self.score(index),
            "num_examples_evaluated": len(scores),
            "total_valset_size": len(ids),
            "parent_ids": view.scored(view.members[index].parents),
            "is_best_program": index == self.best(),
            "outputs_by_val_id": outputs if index else None,
        }

    def _put(self, member: Member, named_best: int | None = None) -> None:
        self._pool = self._pool.put(member)
        if named_best is not None:
            self._pool = attrs.evolve(self._pool, named_best=named_best)
        self.view = self._user_data.view(self._pool)

    def _joined(self, event: ev.Committed) -> Notifications:
        """Add a newly scored member, and announce its scores."""
        earlier = self.view
        self._put(event.member, event.named_best)

        def fronts() -> dict[str, Any]:
            was, now = (
                set().union(*each.get_pareto_front_mapping().values())
                for each in (earlier, self.view)
            )
            return {"new_front": sorted(now), "displaced_candidates": sorted(was - now)}

        yield "pareto_front_updated", fronts
        yield "valset_evaluated", lambda: self.validated(self.view.index[event.member.serial])

    def _lineage(self, member: Member) -> dict[str, Any]:
        index, parents = self.view.index[member.serial], self.view.scored(member.parents)
        return {"new_candidate_idx": index, "parent_ids": parents}


def failure(event: ev.Failed) -> Notification:
    return "error", lambda: {"exception": CallFailed(event.error), "will_continue": not event.kept}


def prompt_of(call: ev.ModelCalled) -> Any:
    """Return a reflection's prompt as gepa has it: text, or messages if it has images."""
    content = call.request["messages"][-1]["content"]
    return content if isinstance(content, str) else call.request["messages"]


class _Trial(NamedTuple):
    """Holds a proposal's total on its minibatch, and its parent's."""

    before: float
    after: float
    merged: Sequence[int] = ()


class PaperTranslator(EventTranslator):
    """Follows the paper's search. A user's validation `policy` says what a score is."""

    def __init__(self, task: Task, user_data: UserData, scored: Pool, policy: Any) -> None:
        super().__init__(user_data, TraceIndex(task, paper_subject), scored)
        self._policy = policy
        self._trials: dict[int, _Trial] = {}
        self._exchanges: dict[int, dict[str, dict[str, Any]]] = {}

    def best(self) -> int:
        if self._policy:
            return int(self._policy.get_best_program(GEPAState(self.view, 0, 0)))
        return max(range(len(self.view.members)), key=self.score)

    def score(self, index: int) -> float:
        if self._policy:
            return float(self._policy.get_valset_score(index, GEPAState(self.view, 0, 0)))
        return super().score(index)

    def see(self, event: ev.Event) -> Notifications:
        number = event.item.id if isinstance(event, ev.Queued) else getattr(event, "item", None)
        item = self._trace_index.items.get(-1 if number is None else number)
        if not isinstance(event, ev.Sent | ev.Finished):
            self._trace_index.see(event)
        match event:
            case ev.Queued():
                yield from self._queued(event, item)
            case ev.Call() if item and item.stage == "propose":
                self._keep_exchange(event, item)
            case ev.Sent() if item:
                yield from self._rolled_out(item, [event.work])
            case ev.Finished() if item:
                yield from self._finished(event, item)
            case ev.Failed():
                yield failure(event)
            case ev.Dropped():
                yield from self._rejected(event.item, event.reason)
            case ev.Published():
                self._put(event.member)
            case ev.Committed() if event.member.parents:
                yield from self._committed(event)

    def begun(self, item: Item) -> Notifications:
        """Announce that an item's work on its minibatch is about to start."""
        if item.stage == "rollout":
            parent, ids = self._parent(item), self._user_data.train.ids
            yield (
                "candidate_selected",
                lambda: {
                    "candidate_idx": parent,
                    "candidate": dict(item.data["parent"]),
                    "score": self.score(parent),
                },
            )
            yield (
                "minibatch_sampled",
                lambda: {
                    "minibatch_ids": [ids[row] for row in rows_of(item)],
                    "trainset_size": len(ids),
                },
            )
        if item.stage in ("rollout", "screen"):
            rows = self._user_data.rows(split_of(item)).items
            yield (
                "evaluation_start",
                lambda: {
                    **self._subject(item),
                    "batch_size": len(rows_of(item)),
                    "capture_traces": item.stage == "rollout",
                    "inputs": [rows[row] for row in rows_of(item)],
                },
            )

    def _queued(self, event: ev.Queued, earlier: Item | None) -> Notifications:
        item = event.item
        if trials := [self._trials.pop(s.id) for s in item.sources if s.id in self._trials]:
            self._trials[item.id] = max(trials, key=lambda trial: trial.after - trial.before)
        if item.stage == "validate" and not item.step and item.data:
            self._trials[item.id] = self._trials.pop(-item.data["screened_as"])
        if not item.step or (earlier and earlier.stage == item.stage):
            return
        yield from self.begun(item)
        if item.stage != "propose" or "late" in item.data:
            return
        if not (records := records_by_component(item.data)):
            yield self._skipped(item, "no_trajectories", item.data["traces"])
            return
        yield (
            "reflective_dataset_built",
            lambda: {
                "candidate_idx": self._parent(item),
                "components": item.data["components"],
                "dataset": records,
            },
        )
        yield (
            "proposal_start",
            lambda: {
                "parent_candidate": dict(item.data["parent"]),
                "components": item.data["components"],
                "reflective_dataset": records,
            },
        )

    def _keep_exchange(self, call: ev.Call, item: Item) -> None:
        exchange = self._exchanges.setdefault(item.id, {"prompts": {}, "raw_lm_outputs": {}})
        if isinstance(call, ev.CodeCalled) and isinstance(call.value, dict):
            exchange.update(
                {k: call.value[k] for k in exchange if isinstance(call.value.get(k), dict)}
            )
        elif isinstance(call, ev.ModelCalled) and call.reply and ">" not in call.key:
            name = list(records_by_component(item.data))[int(call.key.split(".")[1])]
            exchange["prompts"][name] = prompt_of(call)
            exchange["raw_lm_outputs"][name] = call.reply.text

    def _finished(self, event: ev.Finished, item: Item) -> Notifications:
        if event.work and event.work[0].stage == item.stage:
            return
        if item.stage == "rollout":
            yield from self._rolled_out(item, event.work)
        elif item.stage == "propose" and event.work:
            exchange = self._exchanges.pop(item.id, {"prompts": {}, "raw_lm_outputs": {}})
            child, names = event.work[0].artifact or {}, records_by_component(item.data)
            before = math.fsum(trace["score"] for trace in item.data["traces"])
            self._trials[item.id] = _Trial(before, before)
            yield (
                "proposal_end",
                lambda: {"new_instructions": {n: child[n] for n in names}, **exchange},
            )
        elif item.stage == "screen":
            yield from self._screened(item, held=event.data is not None)
        elif item.stage == "select":
            for number, reason in event.data["refused"]:
                yield from self._rejected(-number, reason)

    def _rolled_out(self, item: Item, work: Sequence[Work]) -> Notifications:
        if not (work and "late" in work[0].data):
            yield self._evaluated(item)
        if not work:
            yield self._skipped(item, "all_scores_perfect", self._traces(item))

    def _screened(self, item: Item, *, held: bool) -> Notifications:
        yield self._evaluated(item)
        after = {trace["row"]: trace["score"] for trace in self._traces(item)}
        self._trials.pop(item.id, None)
        if is_merge(item):
            parents = self.view.scored(item.parents)
            trial = _Trial(item.data["bar"], math.fsum(after.values()), parents)
            yield (
                "merge_attempted",
                lambda: {
                    "parent_ids": parents,
                    "merged_candidate": dict(item.artifact or {}),
                },
            )
        else:
            before = math.fsum(score for row, score in item.data["scores"] if row in after)
            trial = _Trial(before, math.fsum(after.values()))
        self._trials[-item.id if held else item.id] = trial  # a held one outlives its item

    def _rejected(self, item: int, reason: str) -> Notifications:
        self._exchanges.pop(item, None)
        if (trial := self._trials.pop(item, None)) is None:
            return
        if trial.merged:
            yield "merge_rejected", lambda: {"parent_ids": trial.merged, "reason": reason}
        else:
            scores = {"old_score": trial.before, "new_score": trial.after}
            yield "candidate_rejected", lambda: {**scores, "reason": reason}

    def _committed(self, event: ev.Committed) -> Notifications:
        trial = self._trials.pop(event.item)
        yield from self._joined(event)
        joined = self._lineage(event.member)
        if trial.merged:
            yield "merge_accepted", lambda: joined
        yield "candidate_accepted", lambda: {**joined, "new_score": trial.after}

    def _evaluated(self, item: Item) -> Notification:
        def fields() -> dict[str, Any]:
            artifact: Any = item.data["parent"] if item.stage == "rollout" else item.artifact
            seen = self._user_data.evaluation(artifact, split_of(item), self._traces(item))
            return {
                **self._subject(item),
                **vars(seen),
                "has_trajectories": bool(seen.trajectories),
            }

        return "evaluation_end", fields

    def _skipped(self, item: Item, reason: str, traces: Sequence[Any]) -> Notification:
        return "evaluation_skipped", lambda: {
            "candidate_idx": self._parent(item),
            "reason": reason,
            "scores": [trace["score"] for trace in traces],
            "is_seed_candidate": self._parent(item) == 0,
        }

    def _traces(self, item: Item) -> list[Any]:
        finished = self._trace_index.of_item[item.id]
        places = ((split_of(item), row) for row in rows_of(item))
        return [finished[place] for place in places if place in finished]

    def _parent(self, item: Item) -> int:
        return self.view.scored(item.parents)[0]

    def _subject(self, item: Item) -> dict[str, Any]:
        """Say whose evaluation it is. A child has no index yet."""
        index = self._parent(item) if item.stage == "rollout" else None
        parents = item.parents if index is None else self.view.members[index].parents
        return {
            "candidate_idx": index,
            "parent_ids": self.view.scored(parents),
            "is_seed_candidate": index == 0,
        }


class EditTranslator(EventTranslator):
    """Follows the default search.

    Its runs on training rows are evaluations, and its validations are candidates. Items name their
    prompts by number, so this folds the search's state to know the texts.
    """

    def __init__(self, workflow: EditSearch, user_data: UserData, scored: Pool) -> None:
        super().__init__(user_data, TraceIndex(workflow.task, self._subject), scored)
        self._workflow, self._search = workflow, workflow.initial_state(scored)
        self._last_calls: dict[int, ev.ModelCalled | None] = {}  # of the items that have begun

    def see(self, event: ev.Event) -> Notifications:
        is_work = isinstance(event, ev.Effect | ev.Ended)
        item = self._trace_index.items.get(getattr(event, "item", -1)) if is_work else None
        self._trace_index.see(event)
        match event:
            case ev.Effect() if item and (item.stage == "propose" or self._subject(item)):
                if item.id not in self._last_calls:
                    self._last_calls[item.id] = None
                    yield from self._begun(item)
                if isinstance(event, ev.ModelCalled):
                    self._last_calls[item.id] = event
            case ev.Finished() if item and (subject := self._subject(item)):
                traces = self._trace_index.of_item[item.id]
                yield "evaluation_end", partial(self._evaluated, subject, traces)
            case ev.Finished(stage="propose") if item and (call := self._last_calls.get(item.id)):
                yield "proposal_end", partial(self._proposed, item, event, call)
            case ev.Failed():
                yield failure(event)
            case ev.Amended(member=member):
                self._put(member)
            case ev.Committed(member=member) if member.serial in self.view.index:
                self._put(member, event.named_best)  # the seed, or only the naming of a winner
            case ev.Committed(member=member):
                yield from self._joined(event)
                yield (
                    "candidate_accepted",
                    lambda: {**self._lineage(member), "new_score": member.mean},
                )
        if isinstance(event, ev.Finished | ev.Dropped):
            self._last_calls.pop(event.item, None)
        self._search = self._workflow.reduce(self._search, event, self._pool)

    def _begun(self, item: Item) -> Notifications:
        if subject := self._subject(item):
            inputs = [self._user_data.train.items[row] for _, row in subject[1]]
            fields = {"batch_size": len(inputs), "capture_traces": True, "inputs": inputs}
            yield "evaluation_start", lambda: self._whose(subject[0]) | fields
            return
        parent, component = self._parent(item), item.data["component"]
        index, ids = self._index(parent), self._user_data.train.ids
        index = self.best() if index is None else index
        dataset = {component: Proposer(self._workflow).evidence(self._search, item).failed}
        selected = {"candidate_idx": index, "candidate": dict(parent), "score": self.score(index)}
        sampled = {
            "minibatch_ids": [ids[r] for r in item.data["failed"]],
            "trainset_size": len(ids),
        }
        built = {"candidate_idx": index, "components": [component], "dataset": dataset}
        asked = {"parent_candidate": dict(parent), "reflective_dataset": dataset}
        yield "candidate_selected", lambda: selected
        yield "minibatch_sampled", lambda: sampled
        yield "reflective_dataset_built", lambda: built
        yield "proposal_start", lambda: {**asked, "components": [component]}

    def _evaluated(self, subject: Subject, found: dict[Place, Trace]) -> dict[str, Any]:
        artifact, places = subject
        traces = [found[place] for place in places if place in found]
        seen = self._user_data.evaluation(artifact, "train", traces)
        return self._whose(artifact) | vars(seen) | {"has_trajectories": bool(seen.trajectories)}

    def _proposed(self, item: Item, event: ev.Finished, call: ev.ModelCalled) -> dict[str, Any]:
        name = item.data["component"]
        child = (event.work[0].artifact if event.work else None) or self._parent(item)
        return {
            "new_instructions": {name: child[name]},
            "prompts": {name: prompt_of(call)},
            "raw_lm_outputs": {name: call.reply.text if call.reply else ""},
        }

    def _whose(self, artifact: Artifact) -> dict[str, Any]:
        """Say whose evaluation it is. A prompt that has not been validated has no index."""
        index = self._index(artifact)
        parents = (
            [self.best()] if index is None else self.view.scored(self.view.members[index].parents)
        )
        return {"candidate_idx": index, "parent_ids": parents, "is_seed_candidate": index == 0}

    def _index(self, artifact: Artifact) -> int | None:
        scored = self.view.program_candidates
        return scored.index(dict(artifact)) if artifact in scored else None

    def _parent(self, item: Item) -> Artifact:
        return self._search.candidates[item.data["candidate"]].artifact

    def _subject(self, item: Item) -> Subject | None:
        trial = self._search.trial
        if item.stage == "diagnose" and item.data["rows"]:
            return self._parent(item), [("train", row) for row in item.data["rows"]]
        if trial and trial.item == item.id and trial.candidate is not None:
            artifact = self._search.candidates[trial.candidate].artifact
            return artifact, [("train", row) for row in trial.rows]
        return None

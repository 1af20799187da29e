"""Folds the run's events into the state of the paper's search."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NotRequired, TypedDict

import attrs

from flashevolve import events as ev
from flashevolve.adapters.gepa.paper import selection
from flashevolve.adapters.gepa.paper.config import PaperConfig
from flashevolve.adapters.gepa.result import PoolView
from flashevolve.items import Commit, Item, Work
from flashevolve.pool import Artifact, Pool
from flashevolve.tasks.task import Trace


class LineRecord(TypedDict):
    """Records the training rows that a line fixed, and how often it has been sifted."""

    witnesses: list[int]
    tries: int


class ToPropose(TypedDict):
    """Carries a parent's traces. An item that brings only `late` ones has no other key."""

    parent: Artifact
    components: list[str]
    traces: list[Trace]
    limit: int | None  # on a reflection prompt's characters, once a server has refused one
    trim: bool  # whether the budget allows trimming
    late: NotRequired[bool]


class ToRollout(ToPropose):
    """Carries the minibatch: `rows` still to run, and the `traces` that are known already."""

    rows: list[int]
    dealt: int  # how many of the rows are new in this epoch
    sift: NotRequired[bool]  # whether the budget allows sifting
    mark: NotRequired[list[int]]  # the position of `Draws` after this item


class ToScreen(TypedDict):
    """Carries the parent of a child, with its score on each row as a pair."""

    parent: Artifact
    scores: list[tuple[int, float]]
    trim: bool
    limit: NotRequired[int]


class ToScreenMerge(TypedDict):
    """Carries the validation rows on which a merge must score a total of `bar`."""

    ancestor: int
    rows: list[int]
    bar: float


class ToValidate(TypedDict):
    """Carries a child's gain on its minibatch, and what trimming learnt of its lines."""

    gain: float
    lines: NotRequired[dict[str, LineRecord]]


class ToTrim(ToValidate):
    """Carries the parent's score on each row that the child fixed, and how many it failed."""

    parent: Artifact
    fixed: list[tuple[int, float]]
    failures: int


_REMEMBERED, _WITNESSES = 1024, 5  # lines, and rows for each
_REWORDED = 0.5  # the share of their words that two wordings of a line have in common


@attrs.frozen
class LineEvidence:
    """Holds a record for each line. A stage adds to them through the key `lines` of its data."""

    lines: Mapping[str, LineRecord] = attrs.Factory(dict)
    plateau: bool = False
    affordable: bool = False

    @property
    def calls_for_sifting(self) -> bool:
        """Say whether to sift, which would only be a delay while every validation is a new best."""
        return self.plateau and self.affordable

    def about(self, passage: Iterable[str]) -> LineRecord | None:
        """Find the record of a passage, which a repair may have reworded."""
        if (key := key_of(passage)) in self.lines:
            return self.lines[key]
        words = set(key.lower().split())

        def likeness(other: str) -> float:
            others = set(other.lower().split())
            return len(words & others) / len(words | others)

        closest = max(self.lines, key=likeness, default=None)
        return self.lines[closest] if closest and likeness(closest) >= _REWORDED else None


def key_of(passage: Iterable[str]) -> str:
    return " ".join(" ".join(passage).split())


def reduce_evidence(evidence: LineEvidence, event: ev.Event, pool: Pool) -> LineEvidence | None:
    """Return the evidence after an event, or None if it is unchanged."""
    match event:
        case ev.Queued(item=Item(step=0, data={"sift": affordable})):
            return attrs.evolve(evidence, affordable=affordable)
        case ev.Finished(stage="validate") if not _is_new_best(event.commit, pool):
            return attrs.evolve(evidence, plateau=True)
        case ev.Finished(work=[Work(data={"lines": news})]):
            return attrs.evolve(evidence, lines=_merged(evidence.lines, news))
    return None


def _merged(
    known: Mapping[str, LineRecord], news: Mapping[str, LineRecord]
) -> dict[str, LineRecord]:
    """Add new records. Earlier rows come first, since a row fixed later is likelier chance."""
    lines = dict(known)
    for key, record in news.items():
        earlier = lines.pop(key, record)
        witnesses = list(dict.fromkeys([*earlier["witnesses"], *record["witnesses"]]))[:_WITNESSES]
        # Tries never fall, so a line that reflection keeps arriving at is let in, proven or not.
        lines[key] = LineRecord(witnesses=witnesses, tries=max(earlier["tries"], record["tries"]))
    return dict(list(lines.items())[-_REMEMBERED:])


def _is_new_best(commit: Commit | None, pool: Pool) -> bool:
    if commit is None:
        return False
    mean = math.fsum(commit.scores.values()) / len(commit.scores)
    return pool.best.provisional or mean > pool.best.mean


@attrs.frozen
class PaperState:
    """Holds what the search has learnt and drawn so far.

    `pointers` are each member's next component, and `traces` its finished rollouts by row.
    `mark` is set while the draws are the gepa package's, and `view` is then what they read.
    """

    admitted: int = 0
    dealt: int = 0
    failed: tuple[int, ...] = ()
    pointers: Mapping[int, int] = attrs.Factory(dict)
    survivors: Mapping[int, int] = attrs.Factory(dict)
    traces: Mapping[int, Mapping[int, Trace]] = attrs.Factory(dict)
    prompt_limit: int | None = None
    merges_tried: tuple[selection.Merge, ...] = ()
    merges_accepted: int = 0
    merge_credits: int = 0
    merge_is_due: bool = False
    front: selection.Front = attrs.Factory(selection.Front)
    mark: Sequence[int] | None = None
    view: PoolView | None = None
    evidence: LineEvidence = attrs.Factory(LineEvidence)

    @property
    def iteration(self) -> int:
        return self.admitted + len(self.merges_tried)


def initial_state(config: PaperConfig, pool: Pool) -> PaperState:
    front = selection.Front.of(pool.confirmed)
    state = PaperState(front=front, survivors=front.survivors())
    if config.gepa_draws or config.selection != "pareto" or config.frontier != "instance":
        return attrs.evolve(state, mark=selection.START, view=view_of(config, pool))
    return state


def reduce(config: PaperConfig, state: PaperState, event: ev.Event, pool: Pool) -> PaperState:
    if config.sifts and (news := reduce_evidence(state.evidence, event, pool)):
        state = attrs.evolve(state, evidence=news)
    match event:
        case ev.Queued(item=item) if item.step == 0 and item.data:
            return _admitted(state, item)
        case ev.Queued(item=item) if item.stage == "propose":
            return _rolled_out(config, state, item)
        case ev.Queued(item=item) if item.stage == "screen":
            return attrs.evolve(state, prompt_limit=item.data.get("limit", state.prompt_limit))
        case ev.Committed():
            return _committed(config, state, event, pool)
    return state


def _admitted(state: PaperState, item: Item) -> PaperState:
    if state.mark is not None:
        state = attrs.evolve(state, mark=item.data.get("mark"))
    if "ancestor" not in item.data:
        rows = {*item.data["rows"], *(trace["row"] for trace in item.data["traces"])}
        return attrs.evolve(
            state,
            admitted=state.admitted + 1,
            dealt=state.dealt + item.data["dealt"],
            failed=tuple(row for row in state.failed if row not in rows),
            merge_is_due=False,
        )
    left, right = item.parents
    tried = selection.Merge(left, right, item.data["ancestor"], dict(item.artifact or {}))
    return attrs.evolve(state, merges_tried=(*state.merges_tried, tried), merge_is_due=False)


def _rolled_out(config: PaperConfig, state: PaperState, item: Item) -> PaperState:
    (parent,) = item.parents
    traces: list[Trace] = item.data["traces"]
    if "late" not in item.data:
        pointers = {**state.pointers, parent: state.pointers.get(parent, 0) + 1}
        state = attrs.evolve(state, pointers=pointers)
    if config.revisit:
        failed = (trace["row"] for trace in traces if trace["score"] < config.perfect_score)
        state = attrs.evolve(state, failed=tuple(dict.fromkeys((*state.failed, *failed))))
    if config.reuse_rollouts:
        known = {**state.traces.get(parent, {}), **{trace["row"]: trace for trace in traces}}
        state = attrs.evolve(state, traces={**state.traces, parent: known})
    return state


def _committed(
    config: PaperConfig, state: PaperState, event: ev.Committed, pool: Pool
) -> PaperState:
    member, front = event.member, state.front.joined_by(event.member)
    survivors = front.survivors()
    inherited = max((state.pointers.get(parent, 0) for parent in member.parents), default=0)
    state = attrs.evolve(
        state,
        pointers={member.serial: inherited, **state.pointers},
        survivors=survivors,
        front=front,
        view=state.view and view_of(config, pool),
        traces={s: t for s, t in state.traces.items() if s in survivors or s >= pool.best.serial},
    )
    if len(member.parents) > 1:
        credits, accepted = state.merge_credits - 1, state.merges_accepted + 1
        return attrs.evolve(state, merge_credits=credits, merges_accepted=accepted)
    if member.parents and state.merges_accepted < config.max_merges:
        return attrs.evolve(state, merge_credits=state.merge_credits + 1, merge_is_due=True)
    return state


def view_of(config: PaperConfig, pool: Pool) -> PoolView:
    return PoolView(pool, range(len(config.task.val)), config.frontier)

"""Adds up a run's events into its state. It needs no workflow and no user code."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

from flashevolve import bad_replies
from flashevolve import events as ev
from flashevolve._util.packing import LONG, Packed, Recent, text_of
from flashevolve.budget import BORROWED, Budget, CallPrice, Outside, Spend, Usage, held_out_reserve
from flashevolve.errors import ConfigError, LogDamaged
from flashevolve.items import Item
from flashevolve.pool import Artifact, Member, Pool, fingerprint, packed
from flashevolve.result import Result
from flashevolve.values import FrozenMap, Json


@attrs.define(eq=False)  # it compares as a mapping
class Tape(Mapping[str, ev.Effect]):
    """A stage's recorded effects. They are held packed, since many may quote one long text.

    `paid` is the metric calls that the effects count for.
    """

    _effects: dict[str, ev.Effect] = attrs.Factory(dict)
    _packed: set[str] = attrs.Factory(set)
    paid: int = 0

    def __getitem__(self, key: str) -> ev.Effect:
        effect = self._effects[key]
        return _with_texts(effect, text_of) if key in self._packed else effect

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._effects else default  # it is usually absent

    def __iter__(self) -> Iterator[str]:
        return iter(self._effects)

    def __len__(self) -> int:
        return len(self._effects)

    def add(self, effect: ev.Effect, recent: Recent) -> None:
        if effect.key in self._effects:
            self.paid -= getattr(self._effects[effect.key], "charge", 0)
            self._packed.discard(effect.key)
        if isinstance(effect, ev.Call):
            self.paid += effect.charge
            if _has_long_text(effect.request):
                self._packed.add(effect.key)
                effect = _with_texts(effect, recent.pack)
        self._effects[effect.key] = effect

    def last_call(self) -> int | None:
        """Return the record number of the latest call."""
        calls = (each.record for each in self._effects.values() if isinstance(each, ev.Call))
        return max(calls, default=None)

    def has_fatal_failure(self) -> bool:
        failures = (each.failure for each in self._effects.values() if isinstance(each, ev.Call))
        return any(failure and failure.kind == "fatal" for failure in failures)

    def forget_failures(self) -> None:
        self._forget(lambda effect: isinstance(effect, ev.Call) and effect.failure is not None)

    def forget_calls(self) -> None:
        """Forget every call, and the order in which they finished."""
        self._forget(lambda effect: isinstance(effect, ev.Call | ev.Delivered))

    def _forget(self, is_forgotten: Callable[[ev.Effect], bool]) -> None:
        for key, effect in list(self._effects.items()):
            if is_forgotten(effect):
                self.paid -= getattr(effect, "charge", 0)
                self._packed.discard(key)
                del self._effects[key]


def _has_long_text(value: Json) -> bool:
    if type(value) is str:
        return len(value) >= LONG
    if type(value) is dict:
        return any(map(_has_long_text, value.values()))
    return type(value) is list and any(map(_has_long_text, value))


def _with_texts(call: Any, change: Callable[[Any], Any]) -> ev.Effect:
    changed: ev.Effect = copy.copy(call)  # unlike `evolve`, it keeps the record and the time
    object.__setattr__(changed, "request", _changed(call.request, change))
    return changed


def _changed(value: Json, change: Callable[[Any], Any]) -> Json:
    if isinstance(value, dict):
        return {key: _changed(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_changed(each, change) for each in value]
    return change(value) if isinstance(value, str | Packed) else value


T = TypeVar("T")

SEED_ITEM = 0


@attrs.define
class Live:
    """An unfinished item, and the tape of its current stage: the effects recorded so far."""

    item: Item
    running: bool = False
    cleared: bool = False  # for validation
    handed_on: bool = False
    novel: bool = False  # admitted with a new artifact, and not yet worked on
    failed_on_reply: bool = False  # its stage last failed having reported a bad reply
    paused: bool = False  # until a cap is raised
    scoring: Usage = attrs.Factory(Usage)  # what this stage's metric calls have taken
    reserved: int = 0
    retried_at: int = 0  # the record of its last kept failure
    serial: int | None = None  # of its provisional member
    queued_at: int = 0  # in admissions
    read_version: int | None = None
    hints: tuple[str, ...] = ()  # as they were when its stage started
    tape: Tape = attrs.Factory(Tape)
    pools: dict[str, Pool] = attrs.Factory(dict)
    states: dict[str, Any] = attrs.Factory(dict)  # the reducer's, which the ledger fills in


@attrs.define
class State:
    """What the events so far add up to. Artifacts are known by fingerprint, to keep it small."""

    began: ev.Began  # with the release and the workflow of the last upgrade
    budget: Budget
    models: Json
    max_threads: int
    pool: Pool
    next_serial: int
    live: dict[int, Live] = attrs.Factory(dict)
    unscored: set[int] = attrs.Factory(set)  # amended members, which no item holds
    spend: Spend = attrs.Factory(Spend)
    unrecorded: Usage = attrs.Factory(Usage)
    in_flight: Usage = attrs.Factory(Usage)  # as far as the log has been told
    reached_cap: ev.Stopped | None = None  # on tokens or cost, until the cap changes
    closing: ev.Closing | None = None  # likewise
    outside: Outside = attrs.Factory(Outside)
    call_price: CallPrice = attrs.Factory(CallPrice)
    reserved: int = 0
    proposals: int = 0
    admissions: int = 0
    fruitless: int = 0  # admissions since a metric call or a new artifact
    next_item: int = SEED_ITEM + 1
    answered: set[tuple[str, str, bool]] = attrs.Factory(set)  # role, stage, as a metric call
    reply_lengths: dict[tuple[str, str], int] = attrs.Factory(dict)  # the last, by role and stage
    usable: set[str] = attrs.Factory(set)  # the roles that have given a sound reply
    scoring_version: str = ""  # of the code that gave the first scores, if it is known
    scores_outdated: bool = False
    reflects_to_score: bool = False
    retries: int = 0
    cost_by_role: dict[str, float] = attrs.Factory(dict)
    tokens_by_role: dict[str, tuple[int, int]] = attrs.Factory(dict)  # read and written
    cached_tokens: int = 0
    cache_saving: float = 0.0
    bad_replies: Counter[str] = attrs.Factory(Counter)  # by cause, as are the next two
    first_bad_calls: dict[str, str] = attrs.Factory(dict)
    first_reports: dict[str, str] = attrs.Factory(dict)
    stale: Counter[str] = attrs.Factory(Counter)  # verdicts, but for accepting what is fresh
    stages: list[str] = attrs.Factory(list)  # those met so far, in order
    successes: Counter[str] = attrs.Factory(Counter)
    passable: set[str] = attrs.Factory(set)  # stages
    streaks: Counter[str] = attrs.Factory(Counter)
    errors: dict[str, str] = attrs.Factory(dict)
    reported: set[str] = attrs.Factory(set)  # stages whose last error has stopped the run once
    workers: dict[str, int] = attrs.Factory(dict)
    since_review: Counter[str] = attrs.Factory(Counter)
    reviewed: float = 0.0
    hints: tuple[str, ...] = ()
    vetoes: tuple[int, ...] = ()
    withdrawn: tuple[int, ...] = ()  # the members that held those edits
    stopped: ev.Stopped | None = None
    resumed_at: int = 0
    time: float = 0.0
    _seen: dict[str, tuple[int, ...]] = attrs.Factory(dict)  # with the serials that have had it
    _artifacts: Recent = attrs.field(factory=Recent, eq=False)
    _requests: Recent = attrs.field(factory=Recent, eq=False)

    @classmethod
    def of(cls, began: ev.Began) -> State:
        recent = Recent()
        pool = Pool(tuple(packed(member, recent) for member in began.members), (), began.named_best)
        settings = began.budget, began.models, began.max_threads
        state = cls(began, *settings, pool, pool.newest.serial + 1, artifacts=recent)
        state.outside, state.scoring_version = began.outside, began.scoring_version
        state.hints = began.hints
        for member in began.members:
            state._remember(member.artifact, member.serial)
        return state

    def copy(self) -> State:
        """Make a copy that later events leave alone, without the reducer's states."""
        state = _copied(self)
        state.live = {item: _copied(live) for item, live in self.live.items()}
        for live in state.live.values():
            live.states = {}
        return state

    @property
    def calls_left(self) -> int | None:
        """Metric calls that are neither spent nor reserved."""
        if self.budget.metric_calls is None:
            return None
        return int(self.budget.metric_calls) - self.committed_calls

    @property
    def usage_left(self) -> Usage:
        """What the caps on tokens and cost leave, for the search and the held-out rows alike."""
        paid = Usage(self.spend.tokens, self.spend.cost) + self.unrecorded + self.outside.spent
        return self.budget.usage - paid

    @property
    def kept_for_held_out(self) -> Usage:
        """The reserve for the held-out rows. The last validation may borrow half of it."""
        whole = held_out_reserve(self.budget.usage, self.outside, self.call_price)
        return whole * (1 - BORROWED) if self.closing else whole

    @property
    def calls_likely(self) -> int | None:
        """The metric calls that every cap but time is likely to leave to the search."""
        left = (self.calls_left, self.calls_paid_for)
        return min((calls for calls in left if calls is not None), default=None)

    @property
    def calls_paid_for(self) -> int | None:
        """The metric calls that the caps on tokens and cost are likely to leave to the search.

        Each is put at its recent price, plus the share of reflections that calls have had so far.
        """
        if not (self.budget.caps_usage and (price := self.call_price).calls):
            return None
        under_way = sum((live.scoring for live in self.live.values()), Usage())
        others = Usage(self.spend.tokens, self.spend.cost) - price.total - under_way
        each = price.recent + others * (1 / price.calls)
        calls = (self.usage_left - self.kept_for_held_out).times(each)
        return max(0, int(calls) - self.reserved) if calls < math.inf else None

    @property
    def tightest_cap(self) -> str | None:
        """The stop reason of the cap of which the smallest share is left, time aside."""
        budget, left = self.budget, self.usage_left - self.kept_for_held_out
        caps = {
            "max_metric_calls": (self.calls_left or 0, budget.metric_calls),
            "max_tokens": (left.tokens, budget.tokens),
            "max_cost": (left.cost, budget.cost),
        }
        shares = {reason: rest / cap for reason, (rest, cap) in caps.items() if cap}
        return min(shares, key=shares.__getitem__, default=None)

    @property
    def committed_calls(self) -> int:
        return self.spend.metric_calls + self.reserved

    def is_novel(self, artifact: Artifact | None) -> bool:
        return artifact is not None and fingerprint(artifact) not in self._seen

    def members_with(self, artifact: Artifact | None) -> list[Member]:
        """Return the members that have this artifact, in order."""
        serials = self._seen.get(fingerprint(artifact), ()) if artifact else ()
        return [self.pool[serial] for serial in serials if serial in self.pool]

    def apply(self, event: ev.Event) -> None:
        self.time = event.time
        match event:
            case ev.Effect():
                self._effect(event)
            case ev.Queued():
                self._queued(event)
            case ev.Started():
                self._started(event)
            case ev.Ended():
                self._ended(event)
            case ev.Judged():
                self.live[event.item].cleared |= event.verdict == "accept"
                if event.gap or event.verdict != "accept":
                    self.stale[event.verdict] += 1
            case ev.Dropped():
                self._remove(event.item)
            case ev.Repeated():
                self.proposals += event.proposal
            case ev.Published() | ev.Committed() | ev.Amended():
                self._joined(event)
            case ev.Retracted():
                self.pool = self.pool.retract(event.serial)
                self.live[event.item].serial = None
            case ev.Hinted():
                self.hints += (event.text,)
            case ev.Vetoed():
                self.vetoes += (event.edit,)
            case ev.Withdrawn():
                self.pool = attrs.evolve(
                    self.pool.retract(event.serial), named_best=event.named_best
                )
                self.withdrawn += (event.serial,)
                self.unscored.discard(event.serial)
            case ev.Resized():
                self.workers.update(event.workers)
                self.since_review.clear()
                self.reviewed = event.time
            case ev.Stopped():
                self.stopped = event
                self._lose_in_flight()
                if event.reason in ("max_tokens", "max_cost"):
                    self.reached_cap = event
            case ev.Unrecorded():
                self.unrecorded, self.in_flight = event.lost, event.in_flight
            case ev.Closing():
                self.closing = event
                for item in event.paused:
                    self.live[item].running, self.live[item].paused = False, True
                    self._reserve(self.live[item], 0)
            case ev.Resumed():
                self._resumed(event)
            case ev.Upgraded():
                self._upgraded(event)

    def _upgraded(self, event: ev.Upgraded) -> None:
        self.began = attrs.evolve(self.began, workflow=event.workflow, release=event.release)
        if not event.restarts:
            return
        for by_stage in (self.workers, self.errors, self.passable, self.reported):
            by_stage.clear()
        # A candidate that was lost in flight may be proposed again.
        self._seen = {}
        for member in self.pool.members:
            if not member.provisional or member.serial in {0, *self.unscored}:
                self._remember(member.artifact, member.serial)

    def _resumed(self, event: ev.Resumed) -> None:
        if (event.budget.tokens, event.budget.cost) != (self.budget.tokens, self.budget.cost):
            self.reached_cap = self.closing = None
            for live in self.live.values():
                live.paused = False
        self.outside = event.outside
        if not (self.scoring_version and self.pool.confirmed):
            self.scoring_version = event.scoring_version
        elif event.scoring_version:
            self.scores_outdated |= event.scoring_version != self.scoring_version
        self.budget, self.models, self.stopped = event.budget, event.models, None
        self.max_threads = event.max_threads
        self.streaks.clear()
        self.resumed_at, self.fruitless = event.record, 0
        self._lose_in_flight()
        if event.after_error:
            self.reported = set(self.errors)
        for item in event.restart:
            self.live[item].tape.forget_calls()
            self.live[item].failed_on_reply = False
        for item in (*event.retry, *event.restart):
            self._try_again(self.live[item], event.record)

    def _lose_in_flight(self) -> None:
        self.unrecorded, self.in_flight = self.unrecorded + self.in_flight, Usage()

    def _try_again(self, live: Live, record: int) -> None:
        """Make an item wait to start again, and then repeat only its failed calls."""
        live.running, live.retried_at = False, record
        self._reserve(live, 0)
        live.tape.forget_failures()

    def _effect(self, effect: ev.Effect) -> None:
        live = self.live[effect.item]
        live.tape.add(effect, self._requests)
        if isinstance(effect, ev.Call):
            self._reserve(live, live.reserved - effect.charge)
            self._pay(effect, live)
        elif isinstance(effect, ev.PoolRead):
            live.pools[effect.key], live.read_version = self.pool, self.pool.version
        elif isinstance(effect, ev.Sent):
            live.handed_on = True

    def _pay(self, call: ev.Call, live: Live) -> None:
        spend, stage = self.spend, live.item.stage
        replies, tokens, cost = spend.model_calls, spend.tokens, spend.cost
        if isinstance(call, ev.ModelCalled) and call.reply:
            role = call.request["model"]
            self.answered.add((role, stage, bool(call.charge)))
            self.cost_by_role[role] = self.cost_by_role.get(role, 0.0) + call.cost
            read, written = self.tokens_by_role.get(role, (0, 0))
            read, written = read + call.reply.prompt_tokens, written + call.reply.completion_tokens
            self.tokens_by_role[role] = read, written
            self.retries += call.retries
            self.reply_lengths[role, stage] = call.reply.completion_tokens
            if not call.reused:
                used = call.reply.prompt_tokens + call.reply.completion_tokens
                replies, tokens, cost = replies + 1, tokens + used, cost + call.cost
                self.cached_tokens += call.reply.cached_tokens
                self.cache_saving += call.saved
                # A metric may ask the reflection model too, and the seed's scoring shows if so.
                self.reflects_to_score |= role == "reflection" and call.item == SEED_ITEM
                if role != "reflection" or self.reflects_to_score:
                    live.scoring = Usage(live.scoring.tokens + used, live.scoring.cost + call.cost)
        if isinstance(call, ev.ModelCalled):
            self._count_reply(call)
        self.spend = Spend(spend.metric_calls + call.charge, replies, tokens, cost)
        if call.charge:
            self.fruitless = 0

    def _count_reply(self, call: ev.ModelCalled) -> None:
        if cause := bad_replies.cause_of(call):
            self.bad_replies[cause] += 1
            if cause not in self.first_bad_calls:
                self.first_bad_calls[cause] = bad_replies.describe(call)
        elif call.reply and call.reply.finish == "stop":
            self.usable.add(call.request["model"])

    def _queued(self, event: ev.Queued) -> None:
        item = event.item
        if item.stage not in self.stages:
            self.stages.insert(self._place_of_stage(event), item.stage)
        for source in item.sources:
            self._remove(source.id)
        admitted = item.id >= self.next_item and event.origin is None and not item.sources
        novel = item.artifact is not None and self._remember(item.artifact)
        self.admissions += admitted
        # An admission counts only once it starts, or admitting and discarding could loop for ever.
        self.fruitless = 0 if novel and not admitted else self.fruitless + admitted
        self.proposals += event.proposal
        self.next_item = max(self.next_item, item.id + 1)
        if item.id in self.live:
            self._remove(item.id)  # to the back of the queue
        live = self.live[item.id] = Live(item, cleared=item.repaired, queued_at=self.admissions)
        live.novel = novel and admitted
        if item.id == SEED_ITEM:
            live.serial, live.cleared, live.handed_on = self.pool.members[0].serial, True, True

    def _place_of_stage(self, queued: ev.Queued) -> int:
        """Infer a new stage's position from how items move, since the log lists no stages."""
        item = queued.item
        if item.sources and item.sources[0].stage in self.stages:
            return self.stages.index(item.sources[0].stage)
        if before := self.live.get(item.id if queued.origin is None else queued.origin):
            return self.stages.index(before.item.stage) + 1
        return len(self.stages) if item.id == SEED_ITEM else 0

    def _started(self, event: ev.Started) -> None:
        live = self.live[event.item]
        live.running = True
        if not live.tape:  # else it is being run again, and must ask what it asked before
            live.hints = self.hints
        self._reserve(live, max(0, event.cost - live.tape.paid))
        if live.novel:
            live.novel, self.fruitless = False, 0

    def _ended(self, event: ev.Ended) -> None:
        live = self.live[event.item]
        live.running = False
        self._reserve(live, 0)
        if live.tape.paid and isinstance(event, ev.Finished):
            self.call_price = self.call_price.after(live.tape.paid, live.scoring)
        spent = self.spend.metric_calls + event.abandoned
        self.spend = attrs.evolve(self.spend, metric_calls=spent)
        for bad in event.bad_replies:
            self.first_reports.setdefault(bad.cause, bad.detail)
            if not (bad.counted or (isinstance(event, ev.Failed) and event.kept)):  # it runs again
                self.bad_replies[bad.cause] += 1
        if isinstance(event, ev.Failed):
            # A failure on replies from before a resume says nothing of what has been mended since.
            is_new = (live.tape.last_call() or event.record) > self.resumed_at
            self.streaks[event.stage] += is_new
            live.failed_on_reply = bool(event.bad_replies)
            self.errors[event.stage] = event.error
            if is_new:
                self.reported.discard(event.stage)
            self._try_again(live, event.record)
        else:
            self.streaks[event.stage] = 0
            if event.item == SEED_ITEM:  # it does not show that any candidate can get through
                self.errors.pop(event.stage, None)
            else:
                self.passable.add(event.stage)
            self.successes[event.stage] += 1
            self.since_review[event.stage] += 1

    def _joined(self, event: ev.Published | ev.Committed | ev.Amended) -> None:
        serial = event.member.serial
        self.pool = self.pool.put(packed(event.member, self._artifacts))
        if isinstance(event, ev.Committed) and event.named_best not in (None, self.pool.named_best):
            self.pool = attrs.evolve(self.pool, named_best=event.named_best)
        self._remember(event.member.artifact, serial)
        self.next_serial = max(self.next_serial, serial + 1)
        if isinstance(event, ev.Published):
            live = self.live[event.item]
            live.serial, live.handed_on = serial, True
            return
        was_counted = self.live[event.item].item.artifact is not None
        self._remove(event.item)
        self.unscored.discard(serial)
        if isinstance(event, ev.Amended):
            self.unscored.add(serial)
            self.proposals, self.fruitless = self.proposals + (not was_counted), 0

    def _remember(self, artifact: Artifact, *serials: int) -> bool:
        """Remember an artifact, and return whether it is new."""
        known = self._seen.get(key := fingerprint(artifact))
        self._seen[key] = tuple(sorted({*(known or ()), *serials}))
        return known is None

    def _reserve(self, live: Live, calls: int) -> None:
        self.reserved += calls - live.reserved
        live.reserved = calls

    def _remove(self, item: int) -> None:
        self.reserved -= self.live.pop(item).reserved


def _copied(value: T) -> T:
    """Copy a value and its containers, but not what they hold."""
    new = copy.copy(value)
    kind: Any = type(value)
    for field in attrs.fields(kind):
        if isinstance(held := getattr(value, field.name), Tape | Recent):
            setattr(new, field.name, _copied(held))
        elif isinstance(held, dict | set | list):
            setattr(new, field.name, held.copy())
    return new


def fold(state: State | None, event: ev.Event) -> State:
    """Apply an event read from a log, which may make no sense despite its checksum."""
    try:
        if state is None:
            return State.of(event)  # type: ignore[arg-type]
        state.apply(event)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise LogDamaged(
            f"record {event.record} does not follow from those before it ({error!r}). "
            "Restore the log from a copy."
        ) from None
    return state


def fold_all(records: Iterable[list[ev.Event]]) -> State:
    state = None
    for record in records:
        for event in record:
            state = fold(state, event)
    return begun(state)


def begun(state: State | None) -> State:
    if state is None:
        raise ConfigError("this run recorded nothing. Start it again with its first command.")
    return state


def result_of(state: State, run_dir: Path | None) -> Result:
    pool, seed = state.pool, state.pool.members[0]
    examples = {**state.first_bad_calls, **state.first_reports}
    return Result(
        best=pool.best.artifact,
        best_score=None if pool.best.provisional else pool.best.mean,
        seed_score=None if seed.provisional else seed.mean,
        proposals=state.proposals,
        seconds=state.time,
        stop_reason=state.stopped.reason if state.stopped else None,
        detail=_detail_of(state.stopped) if state.stopped else "",
        run_dir=run_dir,
        pool=pool,
        bad_replies=FrozenMap(state.bad_replies),
        bad_reply_examples=FrozenMap((cause, examples[cause]) for cause in state.bad_replies),
        cached_tokens=state.cached_tokens,
        cache_saving=state.cache_saving,
        unrecorded_tokens=round(state.unrecorded.tokens),
        unrecorded_cost=state.unrecorded.cost,
        release=state.began.release,
        scores_outdated=state.scores_outdated,
        hints=state.hints,
        vetoes=state.vetoes,
        inherited_vetoes=tuple(edit["summary"] for edit in state.began.vetoed),
        **attrs.asdict(state.spend),
    )


def _detail_of(stop: ev.Stopped) -> str:
    untried = stop.untried and f"{stop.untried} has not run again since it failed"
    return "; ".join(filter(None, (stop.detail, untried)))

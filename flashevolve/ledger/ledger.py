"""Makes every decision of a run, with no I/O or clock: a cause goes in, consequences come out.

An item is admitted, then queued, started and finished at each stage in turn, until it is
committed or dropped. After the direct consequences of a cause the ledger *settles*: it starts,
admits and judges whatever the state now allows. Settling looks at the state alone, so it carries
on from any point in a log, and that is all there is to resuming.

    admit ─▶ stage ─▶ ... ─▶ judge ─accept──────────▶ validate ─▶ commit
                               ├───repair─▶ repair ─────▲
                               └───discard

Four rules keep a run bounded:

- A stage starts only if the metric calls that it may make are reserved, and those of the stages
  after it are still free. Work that cannot be afforded stays queued, for a larger budget.
- No item is admitted while `max_live` are under way.
- An item is judged when a validation worker is free, so against the newest pool, and a repair
  holds that worker's place until its result is ready.
- Under a cap on tokens or cost, the seed is scored first, which gives a metric call its price. When
  only the reserve is left the run is *closing*: it admits nothing, and validates what it can.

The owner may steer. A hint goes to each stage that starts later. After a veto, every member that
holds the edit is withdrawn in the same record, so no stop or crash can leave it the winner.

A built-in algorithm reads only the events of its own release. The records of any other are added
up without it, and it starts from the pool that they leave, as it does in a fork.

The transitions are generators. Each event is applied to the state before the next is worked out.
"""

from __future__ import annotations

import copy
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs

from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error, redacted
from flashevolve.budget import BORROWED, PRICE_MARGIN, exhausted, held_out_reserve
from flashevolve.errors import ConfigError
from flashevolve.items import Amend, Commit, Item, Work
from flashevolve.ledger.state import SEED_ITEM, Live, State, begun, fold
from flashevolve.pool import Artifact, Member
from flashevolve.values import FrozenMap
from flashevolve.workflow import (
    Accept,
    AdmissionContext,
    BudgetSpent,
    Discard,
    NothingLeft,
    Plan,
    Repair,
    Stage,
    StageLoad,
    Staleness,
    Stalled,
    Verdict,
    Workflow,
    is_built_in,
)

Events: TypeAlias = Iterator[ev.Event]

MAX_FAILURES_IN_A_ROW = 10
MAX_FRUITLESS_ADMISSIONS = 40
LONGEST_HINT = 4_000  # characters, since every later reflection pays for them
GATHER_PATIENCE = 4  # admissions that the oldest item waits, for each item to be gathered

VETOED = "it holds a vetoed edit"

_NOT_REDUCED = (ev.Call, ev.Delivered, ev.Stopped, ev.Unpaused, ev.Unrecorded, ev.Upgraded)
_WITHOUT_CONSEQUENCES = (ev.Call, ev.Delivered, ev.Stopped, ev.Unpaused, ev.Unrecorded, ev.PoolRead)


class Ledger:
    def __init__(self, workflow: Workflow, release: str = ev.RELEASE) -> None:
        self.workflow, self.plan = workflow, Plan(workflow)
        self.judge: Callable[[Staleness], Verdict] = functools.partial(_ask, workflow, self.plan)
        self.records = 0
        self.error: Exception | None = None  # of the workflow or a policy, if one stopped the run
        self._state: State | None = None
        self._algorithm: Any = None
        self._release, self._is_reducing = release, False

    @property
    def state(self) -> State:
        return self._state or begun(None)

    @property
    def algorithm(self) -> Any:
        """The state of the workflow's reducer."""
        return self._algorithm

    def restore(self, record: Sequence[ev.Event]) -> None:
        """Apply a recorded record without deciding it again."""
        for event in record:
            self._apply(event)
        self.records += 1

    def reduced(self) -> Any:
        """Return the reducer's states for a snapshot: its own, and those that stages have read."""
        read = {item: live.states.copy() for item, live in self.state.live.items()}
        stateless = type(self.workflow).reduce is Workflow.reduce and self._algorithm is None
        cached = stateless or self.workflow.state_classes is not None
        return (self._algorithm, read) if cached and self._is_reducing else None

    def restore_snapshot(self, state: State, reduced: Any, records: int) -> None:
        """Start from a snapshot of the first records."""
        self._state, self.records, (self._algorithm, read) = state, records, reduced
        for item, states in read.items():
            state.live[item].states = states
        self._is_reducing = True

    def as_release(self, release: str) -> Ledger:
        """Return a separate ledger that takes the coming records of that release for its own."""
        other = copy.copy(self)
        other._release, other._state = release, self._state and self._state.copy()
        for item, live in other._state.live.items() if other._state else ():
            live.states = self.state.live[item].states.copy()
        return other

    def decide(self, cause: ev.Event, time: float) -> list[ev.Event]:
        """Work out the next record. An error in the workflow or a policy stops the run."""
        record: list[ev.Event] = []

        def add(event: ev.Event) -> None:
            ev.stamp(event, self.records, time)
            record.append(event)
            self._apply(event)

        try:
            add(cause)
            if not isinstance(cause, _WITHOUT_CONSEQUENCES):
                for event in self._follow(cause):
                    add(event)
        except Exception as error:
            self.error = error
            add(ev.Stopped("error", describe_error(error)))
        self.records += 1
        return record

    def refusal(self, request: ev.Steering) -> str | None:
        """Say why the run cannot honour a hint or a veto, if it cannot."""
        if isinstance(request, ev.Vetoed):
            if type(request.edit) is not int:
                return f"a veto takes an edit's id, which is a whole number, got {request.edit!r}"
            return self.workflow.refusal_of_veto(self._algorithm, request.edit)
        if not (isinstance(text := request.text, str) and text.strip()):
            return "a hint must be some text"
        if len(text) > LONGEST_HINT:
            return f"the hint has {len(text):,} characters, and the limit is {LONGEST_HINT:,}"
        if redacted(text) != text:
            return "the hint seems to hold a key, which would reach the log and the model"
        if self.state.closing:
            return "the budget is left only for a last validation, so no reflection would hear it"
        return self.workflow.refusal_of_hints()

    def has_taken(self, request: ev.Steering) -> bool:
        """Say whether the run has this hint or veto already, so that a sender may safely retry."""
        if isinstance(request, ev.Hinted):
            return request.text in self.state.hints
        return request.edit in self.state.vetoes

    def final_stop(self, reason: str, detail: str = "") -> ev.Stopped:
        """Return the stop for a budget's end, or an error if a stage has never worked."""
        state = self.state
        for stage, error in state.errors.items():
            if stage in state.passable or self.plan.stages.get(stage) not in self.plan.pipeline:
                continue
            if stage not in state.reported or reason in ("finished", "stalled"):
                return ev.Stopped("error", f"every item failed at {stage}: {error}")
            return ev.Stopped(reason, detail, untried=stage)
        return ev.Stopped(reason, detail)

    def closing(self, reason: str, detail: str) -> ev.Closing:
        """Return the event that pauses the work which the last validation leaves no room for."""
        state, plan = self.state, self.plan
        going_on = {plan.validation.name} if state.closing else plan.from_judged
        paused = (
            item
            for item, live in state.live.items()
            if live.item.stage not in going_on or not self._pays_for(live.item, live.reserved, 0)
        )
        return ev.Closing(reason, detail, tuple(paused))

    def _apply(self, event: ev.Event) -> None:
        self._state = state = fold(self._state, event)
        if self._is_reducing:
            if not isinstance(event, _NOT_REDUCED):
                self._algorithm = self.workflow.reduce(self._algorithm, event, state.pool)
            elif isinstance(event, ev.Upgraded) and event.restarts:
                self._is_reducing = False
        elif isinstance(event, ev.Began | ev.Resumed) and (
            state.began.release == self._release or not is_built_in(self.workflow)
        ):
            self._algorithm, self._is_reducing = self.workflow.initial_state(state.pool), True
            if state.began.vetoed:
                self._algorithm = self.workflow.inherit_vetoes(self._algorithm, state.began.vetoed)
        if isinstance(event, ev.PoolRead):
            state.live[event.item].states[event.key] = self._algorithm

    # Direct consequences

    def _follow(self, cause: ev.Event) -> Events:
        match cause:
            case ev.Finished():
                yield from self._finished(self.state.live[cause.item], cause)
            case ev.Failed():
                yield from self._failed(self.state.live[cause.item], cause)
            case ev.Sent():
                yield from self._pass_on(self.state.live[cause.item], cause.work, split=True)
            case ev.Offered():
                yield from self._publish(self.state.live[cause.item], cause.partial)
            case ev.Vetoed():
                yield from self._withdraw()
            case ev.Upgraded():
                yield from self._drop_work() if cause.restarts else ()
                return  # the resume that follows it settles
        if not self.state.stopped:
            yield from self._settle()

    def _withdraw(self) -> Events:
        pool, best = self.state.pool, self.workflow.best_after_veto(self._algorithm)
        for member in pool.members[1:]:
            is_held = any(live.serial == member.serial for live in self.state.live.values())
            if not is_held and self._is_vetoed(member.artifact):  # else its item will retract it
                yield ev.Withdrawn(member.serial, best)

    def _is_vetoed(self, artifact: Artifact | None) -> bool:
        if not (self.state.vetoes and artifact):
            return False
        return self.workflow.is_vetoed(self._algorithm, artifact)

    def _drop_work(self) -> Events:
        for live in list(self.state.live.values()):
            if live.item.id == SEED_ITEM:
                yield self._seed_queued()
            else:
                yield from self._retract(live)
                yield ev.Dropped(live.item.id, "begun by an earlier release")

    def _seed_queued(self) -> ev.Queued:
        seed = self.state.pool.members[0]
        return ev.Queued(Item(SEED_ITEM, self.plan.validation.name, artifact=seed.artifact))

    def _finished(self, live: Live, finished: ev.Finished) -> Events:
        item = live.item
        if (commit := finished.commit) and not self._is_vetoed(item.artifact):
            if commit.best in self.state.withdrawn:  # since the stage chose it
                commit = attrs.evolve(commit, best=None)
            yield from self._commit(live, commit)
            return
        yield from self._retract(live)
        if commit:
            yield ev.Dropped(item.id, VETOED)
            return
        if finished.amend:
            yield self._amend(item, finished.amend)
            return
        for work in finished.work:
            yield from self._pass_on(live, work, split=len(finished.work) > 1)
        if self.state.live[item.id] is live:
            spent = "split" if len(finished.work) > 1 else "repeats an earlier artifact"
            yield ev.Dropped(item.id, spent if finished.work else finished.reason)

    def _failed(self, live: Live, failed: ev.Failed) -> Events:
        if failed.kept:
            yield ev.Stopped("error", f"{failed.stage} failed: {failed.error}")
            return
        yield from self._retract(live)
        yield ev.Dropped(failed.item, f"failed: {failed.error}")
        if (streak := self.state.streaks[failed.stage]) >= MAX_FAILURES_IN_A_ROW:
            detail = f"{streak} items in a row failed at {failed.stage}: {failed.error}"
            yield ev.Stopped("error", detail)

    def _pass_on(self, live: Live, work: Work, *, split: bool) -> Events:
        item = live.item
        is_new = work.artifact is not None and work.artifact != item.artifact
        is_new = is_new and all(work.artifact != source.artifact for source in item.sources)
        proposal = is_new and not item.sources and not self._has_candidate(item)
        if is_new and self._repeats(item, work.artifact):
            yield ev.Repeated(item.id, proposal)
            return
        rebased = work.parents is not None and live.read_version is not None
        following = Item(
            id=self.state.next_item if split else item.id,
            stage=work.stage or self.plan.after(item.stage)[0].name,
            version=(live.read_version or 0) if rebased else item.version,
            parents=item.parents if work.parents is None else work.parents,
            artifact=work.artifact or item.artifact,
            data=work.data,
            step=item.step + 1,
            repaired=item.repaired,
        )
        yield ev.Queued(following, item.id if split else None, proposal)

    def _repeats(self, item: Item, artifact: Artifact | None) -> bool:
        # Candidates that await validation are lost with their repair, so it may revive an artifact.
        if not item.sources or self.plan.judged is not self.plan.validation:
            return not self.state.is_novel(artifact)
        held = (live.item.artifact for live in self.state.live.values())
        return bool(self.state.members_with(artifact)) or artifact in held

    def _has_candidate(self, item: Item) -> bool:
        """Say whether another artifact would revise the item's own, and so be no new proposal."""
        if item.artifact is None or self.state.members_with(item.artifact):
            return False
        return all(self.state.pool[parent].artifact != item.artifact for parent in item.parents)

    def _publish(self, live: Live, partial: Commit) -> Events:
        if live.serial is None and not self._twins(live):
            yield ev.Published(live.item.id, self._member(live, partial, provisional=True))

    def _amend(self, item: Item, amend: Amend) -> ev.Amended | ev.Dropped:
        state = self.state
        newest = state.pool.newest if amend.of is None else state.pool[amend.of]
        artifact = self.workflow.amend(self._algorithm, newest.artifact, amend.change)
        if artifact == newest.artifact:
            return ev.Dropped(item.id, f"it changes nothing in member {newest.serial}")
        if self._is_vetoed(artifact):
            return ev.Dropped(item.id, VETOED)
        spent = state.spend.metric_calls
        member = Member(state.next_serial, artifact, (newest.serial,), {}, True, spent)
        return ev.Amended(item.id, member)

    def _commit(self, live: Live, commit: Commit) -> Events:
        seed, twins = self.state.pool.members[0].serial, self._twins(live)
        if parent := next((x for x in twins if self._is_scored_by(x, live.item, commit)), None):
            yield from self._retract(live)
            scored = self._member(live, commit, provisional=False)
            scores = {**parent.scores, **scored.scores}
            same = attrs.evolve(scored, serial=parent.serial, parents=parent.parents, scores=scores)
            if not commit.scores:
                same = attrs.evolve(same, calls_before=parent.calls_before)
            yield _committed(live.item, same, commit)
        # A provisional twin may yet be retracted, so it does not count, unless it is the seed.
        elif twin := next((x for x in twins if not x.provisional or x.serial == seed), None):
            yield from self._retract(live)
            yield ev.Dropped(live.item.id, f"repeats member {twin.serial}")
        else:
            yield _committed(live.item, self._member(live, commit, provisional=False), commit)

    def _is_scored_by(self, twin: Member, item: Item, commit: Commit) -> bool:
        """Say whether the scores are for a member that the pool has already."""
        if twin.serial in item.parents:
            return twin.serial in self.state.unscored or (commit.extend and not twin.provisional)
        return commit.extend and twin.serial in self.state.unscored

    def _twins(self, live: Live) -> list[Member]:
        return [x for x in self.state.members_with(live.item.artifact) if x.serial != live.serial]

    def _member(self, live: Live, commit: Commit, *, provisional: bool) -> Member:
        assert live.item.artifact is not None
        serial = self.state.next_serial if live.serial is None else live.serial
        parents = tuple(dict.fromkeys(self._surviving(live.item.parents)))
        spent, carried = (
            self.state.spend.metric_calls,
            (commit.data, commit.tiebreak, commit.overall),
        )
        return Member(
            serial, live.item.artifact, parents, commit.scores, provisional, spent, *carried
        )

    def _surviving(self, parents: Sequence[int]) -> Iterator[int]:
        """Yield the parents, with each retracted one replaced by its own."""
        pool = self.state.pool
        for parent in parents:
            yield from [parent] if parent in pool else self._surviving(pool[parent].parents)

    def _retract(self, live: Live) -> Events:
        if live.serial is not None:
            yield ev.Retracted(live.item.id, live.serial)

    # Settling

    def _settle(self) -> Events:
        if self.state.pool.members[0].provisional and SEED_ITEM not in self.state.live:
            yield self._seed_queued()
        if exhausted(self.state.budget, self.state.spend, self.state.time):
            return  # the runtime stops the run, once the replies it has paid for are in
        yield from self._review()
        moved = True
        while moved:
            moved = False
            for step in (self._start, self._admit, self._judge, self._conclude):
                for event in step():
                    moved = True
                    yield event
                if moved:
                    break
        if not any(live.running for live in self.state.live.values()):
            yield self._idle()

    def _start(self) -> Events:
        waiting: dict[str, list[Live]] = {}
        for live in self.state.live.values():
            if not (live.running or live.paused):
                waiting.setdefault(live.item.stage, []).append(live)
        for stage in reversed(self.plan.stages.values()):
            for live in waiting.get(stage.name, ()):
                if stage is self.plan.judged and not live.cleared:
                    continue
                if not self._has_room(stage):
                    break
                own, later = self._costs(live.item)
                if self._must_wait_for_money(live.item, own - live.tape.paid):
                    continue
                if self._affords(own + later - live.tape.paid):
                    yield ev.Started(live.item.id, stage.name, own)

    def _costs(self, item: Item) -> tuple[int, int]:
        """Return the metric calls that an item needs at its stage, and at those after it."""
        stage = self.plan.stages[item.stage]
        later = self.plan.cost_from(stage.name) - stage.cost
        if stage.reserve is None:
            return stage.cost, later
        likely = self.state.calls_likely
        spare = None if likely is None else max(0, likely - later)
        return stage.reserve(self._algorithm, item, spare), later

    def _admit(self) -> Events:
        state, first = self.state, self.plan.pipeline[0]
        if len(state.live) >= self.workflow.max_live or self._stalled():
            return
        if state.closing or (state.budget.caps_usage and SEED_ITEM in state.live):
            return
        if self._waiting(first) or not self._has_room(first):
            return
        if not self._affords(self._owed() + self.plan.cost_from(first.name)):
            return
        if (work := self.workflow.admit(self._algorithm, self._admission_context())) is not None:
            yield ev.Queued(self._admitted(work), proposal=self._is_proposal(work))

    def _conclude(self) -> Events:
        state = self.state
        # A stalled run may conclude too, but only once, or this could loop for ever.
        if self._stalled(grace=1) or any(live.running for live in state.live.values()):
            return
        if (work := self.workflow.conclude(self._algorithm, self._admission_context())) is not None:
            item = self._admitted(work)
            is_paid_for = not state.closing or self._pays_for(item, self._costs(item)[0])
            if is_paid_for and self._affords(sum(self._costs(item))):
                yield ev.Queued(item, proposal=self._is_proposal(work))

    def _admission_context(self) -> AdmissionContext:
        state = self.state
        live = tuple(each.item for each in state.live.values() if not each.paused)
        rng = random.Random(f"{self.workflow.random_seed}/admit/{state.next_item}")
        costs = FrozenMap(state.cost_by_role)
        minutes, calls, in_time = state.budget.minutes, state.spend.metric_calls, None
        if minutes and calls and state.time:
            in_time = max(0, int(calls * (60 * minutes / state.time - 1)))
        left = state.calls_left
        likely, tokens = state.calls_likely, FrozenMap(state.tokens_by_role)
        return AdmissionContext(
            state.pool, live, left, rng, likely, costs, in_time, tokens, calls, state.calls_paid_for
        )

    def _is_proposal(self, work: Work) -> bool:
        return self.state.is_novel(work.artifact) and bool(self.workflow.is_proposal(work))

    def _admitted(self, work: Work) -> Item:
        pool = self.state.pool
        if not isinstance(work, Work):
            raise ConfigError(f"admit() returned {work!r}; it may return Work or None")
        if problem := self.plan.problem_with(work, pool):
            raise ConfigError(f"admit() {problem}")
        stage, parents = work.stage or self.plan.pipeline[0].name, work.parents or ()
        return Item(self.state.next_item, stage, pool.version, parents, work.artifact, work.data)

    def _judge(self) -> Events:
        judged, repair = self.plan.judged, self.plan.repair
        waiting = self._waiting(judged)
        if not waiting or any(live.cleared for live in waiting):
            return
        repairs = sum(self._holds_place(live.item) for live in self._upstream())
        if not self._has_room(judged, held=repairs) or self._gathering(waiting):
            return
        if self._affords(judged.cost * (repairs + 1) + (repair.cost if repair else 0)):
            yield from self._fill_place(waiting)

    def _fill_place(self, waiting: Sequence[Live]) -> Events:
        """Judge the first in line, and those behind it for as long as they join its repair."""
        group: list[Item] = []
        size = len(waiting)
        for live in waiting:
            verdict = self.judge(Staleness(live.item, self.state.pool, len(waiting) - 1))
            yield _judged(live.item, self.state.pool.version, verdict)
            if isinstance(verdict, Discard):
                yield ev.Dropped(live.item.id, f"stale: {verdict.reason}")
            elif isinstance(verdict, Repair):
                size = min(size, verdict.group)
                group.append(live.item)
            if isinstance(verdict, Accept) or not 0 < len(group) < size:
                break
        # The last to join may have asked for a smaller group than it found.
        for sources in [group[:-1], group[-1:]] if len(group) > size else [group]:
            if sources:
                yield self._repair(sources)

    def _repair(self, sources: Sequence[Item]) -> ev.Queued:
        assert self.plan.repair is not None
        number, stage, pool = self.state.next_item, self.plan.repair.name, self.state.pool
        return ev.Queued(Item(number, stage, pool.version, repaired=True, sources=tuple(sources)))

    def _gathering(self, waiting: Sequence[Live]) -> bool:
        judged = self.plan.judged
        if judged.gather == 1:
            return False
        upstream = self._upstream()
        if not any(live.running for live in upstream):
            return False
        if not self._affords(2 * judged.cost):
            return True  # the last validation should carry everything that is under way
        waited = self.state.admissions - waiting[0].queued_at
        coming = len(waiting) + sum(not live.handed_on for live in upstream)
        is_enough = len(waiting) >= judged.gather or len(waiting) > judged.quorum * coming
        return not is_enough and waited < GATHER_PATIENCE * judged.gather

    def _review(self) -> Events:
        control, state = self.workflow.control, self.state
        if control is None or state.time < state.reviewed + control.interval:
            return
        loads = [
            StageLoad(
                stage.name,
                self._workers(stage),
                stage.max_workers,
                len(self._waiting(stage)),
                state.since_review[stage.name],
            )
            for stage in self.plan.pipeline
        ]
        wanted = control.resize(loads)
        counts = {
            x: max(1, min(int(wanted[x.name]), x.max_workers)) for x in loads if x.name in wanted
        }
        yield ev.Resized({x.name: count for x, count in counts.items() if count != x.workers})

    def _idle(self) -> ev.Stopped:
        if closing := self.state.closing:
            return self.final_stop(closing.reason, closing.detail)
        need = self.plan.cost_from(self.plan.pipeline[0].name)
        reason, detail = "finished", "there is nothing left to try"
        if self.state.live or not self._affords(need):
            reason, left = "max_metric_calls", self.state.calls_left
            calls = "1 metric call is" if left == 1 else f"{left} metric calls are"
            detail = f"{calls} left, and trying a candidate takes up to {need}"
        elif self._stalled():
            reason, detail = "stalled", f"{self.state.fruitless} tries in a row gave nothing new"
        own = self.workflow.stop_detail(self._algorithm, self._admission_context())
        if isinstance(own, BudgetSpent):
            reason = self.state.tightest_cap or reason
        elif isinstance(own, Stalled):
            reason = "stalled"
        elif isinstance(own, NothingLeft):  # unless some work still waits for the budget
            reason, own = (reason, None) if self.state.live else ("finished", own)
        return self.final_stop(reason, detail if own is None else str(own))

    # Questions about the state

    def _waiting(self, stage: Stage) -> list[Live]:
        live = self.state.live.values()
        return [x for x in live if x.item.stage == stage.name and not (x.running or x.paused)]

    def _upstream(self) -> list[Live]:
        """Return the items that have yet to reach the judged stage."""
        live = self.state.live.values()
        return [x for x in live if x.item.stage not in self.plan.from_judged and not x.paused]

    def _holds_place(self, item: Item) -> bool:
        """Say whether an item is a repair that holds a place at the judged stage."""
        return bool(item.sources) or (item.repaired and self.plan.stages[item.stage].optional)

    def _workers(self, stage: Stage) -> int:
        return self.state.workers.get(stage.name, stage.workers)

    def _has_room(self, stage: Stage, held: int = 0) -> bool:
        running = [x for x in self.state.live.values() if x.running and x.item.stage == stage.name]
        active = sum(not live.handed_on for live in running)
        return active + held < self._workers(stage) and len(running) + held < stage.max_workers

    def _affords(self, calls: int) -> bool:
        left = self.state.calls_left
        return left is None or calls <= left

    def _must_wait_for_money(self, item: Item, calls: int) -> bool:
        """Keep a validation from starting beside others if the caps would cut them all short."""
        state, name = self.state, self.plan.validation.name
        if state.closing:
            return not self._pays_for(item, calls)
        if item.stage != name or not state.budget.caps_usage:
            return False
        ahead = sum(live.reserved for live in state.live.values() if live.item.stage == name)
        room = (state.usage_left - state.kept_for_held_out).times(state.call_price.recent)
        return ahead > 0 and calls > 0 and PRICE_MARGIN * (ahead + calls) > room

    def _pays_for(self, item: Item, calls: int, ahead: int | None = None) -> bool:
        """Say whether a closing run can pay for an item's metric calls, after those `ahead`."""
        state, validation = self.state, self.plan.validation
        needed = calls + (state.reserved if ahead is None else ahead)
        if item.stage != validation.name:
            needed += math.ceil(PRICE_MARGIN * validation.cost)
        kept = held_out_reserve(state.budget.usage, state.outside, state.call_price)
        lent = kept * BORROWED
        if state.closing and (state.reserved or len(state.pool.confirmed) > 1):
            # There is a candidate to test already, so the reserve lends one validation at most.
            lent *= min(1, validation.cost / max(1, lent.times(state.call_price.recent)))
        left = state.usage_left - kept + lent
        return calls <= 0 or needed <= left.times(state.call_price.recent)

    def _owed(self) -> int:
        """Count the unreserved metric calls that live items need to get as far as validation."""
        plan, owed = self.plan, 0
        for live in self.state.live.values():
            stage = plan.stages[live.item.stage]
            if stage is not plan.validation:
                owed += (
                    plan.cost_from(stage.name) - plan.validation.cost - live.running * stage.cost
                )
        return owed

    def _stalled(self, grace: int = 0) -> bool:
        most = max(MAX_FRUITLESS_ADMISSIONS, 2 * self.workflow.max_live)
        return self.state.fruitless >= most + grace


def _ask(workflow: Workflow, plan: Plan, facts: Staleness) -> Verdict:
    """Return the staleness policy's verdict, or refuse one that cannot be acted on."""
    policy = workflow.staleness
    verdict = Accept() if policy is None else policy.judge(facts)
    if not isinstance(verdict, Accept | Discard | Repair):
        raise ConfigError(f"{policy!r} answered {verdict!r}, not Accept, Discard or Repair")
    if isinstance(verdict, Repair) and plan.repair is None:
        raise ConfigError(
            f"{policy!r} asked for a repair, but {type(workflow).__name__} has no "
            "repair_stage(). Define one, or choose a policy that does not repair."
        )
    return verdict


def _committed(item: Item, member: Member, commit: Commit) -> ev.Committed:
    return ev.Committed(item.id, member, member.serial if commit.best == "this" else commit.best)


def _judged(item: Item, version: int, verdict: Verdict) -> ev.Judged:
    gap, reason = version - item.version, str(verdict.reason)
    if isinstance(verdict, Repair):
        return ev.Judged(item.id, gap, "repair", reason, verdict.group)
    return ev.Judged(item.id, gap, "accept" if isinstance(verdict, Accept) else "discard", reason)

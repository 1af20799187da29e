"""Tells callbacks what happens, iteration by iteration, and asks the stoppers after each."""

from __future__ import annotations

import abc
import collections
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error
from flashevolve.adapters.gepa.notifications import (
    EditTranslator,
    EventTranslator,
    Notification,
    PaperTranslator,
)
from flashevolve.adapters.gepa.plan import Plan
from flashevolve.adapters.gepa.stoppers import (
    GEPAState,
    Stopper,
    ignores_iterations,
    iterations_left,
    metric_call_cap,
)
from flashevolve.adapters.gepa.user_adapter import CallingThread
from flashevolve.items import Item
from flashevolve.ledger.state import SEED_ITEM

# Groups items into gepa's iterations. Ours overlap, unless the run is synchronous.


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


# Tells callbacks what happens, iteration by iteration, and asks the stoppers after each.


@attrs.define(kw_only=True)
class CallbackDispatcher(abc.ABC):
    """Calls the callbacks and stoppers. While it follows a resumed run's past, `live` is off."""

    _plan: Plan
    _caller: CallingThread
    _callbacks: Sequence[Any]
    _stoppers: Sequence[Stopper]
    _stop: Callable[[], None]
    translator: EventTranslator
    live: bool = False
    stopped: bool = False
    _finished: int = 0  # iterations
    _reported: int = 0  # metric calls

    def state(self, i: int | None = None) -> GEPAState:
        i = self._finished - 1 if i is None else i
        return GEPAState(self.translator.view, i, self._caller.spent)

    def go_live(self) -> None:
        self.live, self._reported = True, self._caller.spent
        self._notify(0, [("valset_evaluated", lambda: self.translator.validated(0))])
        for number, _ in self._open():
            self._announce(number)
        self._ask_stoppers()

    @abc.abstractmethod
    def see(self, event: ev.Event) -> None:
        """Follow an event, and make the calls that it leads to."""

    @abc.abstractmethod
    def admit(self) -> None:
        """Release the items that have been waiting for the stoppers."""

    @abc.abstractmethod
    def _open(self) -> list[tuple[int, bool]]:
        """Return each unfinished iteration's number, and whether it has added a candidate."""

    def finish(self) -> None:
        for number, accepted in self._open():
            self._close(number, accepted)
        state = self.state()
        fields = {"total_iterations": state.i, "total_metric_calls": state.total_num_evals}
        best = self.translator.best()
        notify(
            self._callbacks,
            "optimization_end",
            lambda: {"best_candidate_idx": best, **fields, "final_state": state},
        )

    def _announce(self, number: int) -> None:
        run_dir = self._plan.job.run_dir
        self._notify(number - 1, [("state_saved", lambda: {"run_dir": run_dir and str(run_dir)})])
        start = {
            "state": self.state(number - 1),
            "trainset_loader": self._plan.user_data.train.loader,
        }
        self._notify(number, [("iteration_start", lambda: start)])

    def _close(self, number: int, accepted: bool) -> None:
        end = {"state": self.state(number - 1), "proposal_accepted": accepted}
        self._notify(number, [("iteration_end", lambda: end)])

    def _spending(self) -> Iterable[Notification]:
        spent, cap = self._caller.spent, self._plan.given.max_metric_calls
        cap = cap or metric_call_cap(self._stoppers)
        if delta := spent - self._reported:
            self._reported = spent
            yield (
                "budget_updated",
                lambda: {
                    "metric_calls_used": spent,
                    "metric_calls_delta": delta,
                    "metric_calls_remaining": cap and max(0, cap - spent),
                },
            )

    def _ask_stoppers(self, among: Callable[[Stopper], bool] = callable) -> None:
        asked = filter(among, self._stoppers)
        if self.live and not self.stopped and any(each(self.state()) for each in asked):
            self.stopped = True
            self._stop()

    def _notify(self, iteration: int, notifications: Iterable[Notification]) -> None:
        for name, fields in notifications:
            if self.live:
                notify(self._callbacks, name, fields, iteration=iteration)


@attrs.define(kw_only=True)
class PaperDispatcher(CallbackDispatcher):
    """Follows the paper's search, where each admitted item begins an iteration."""

    translator: PaperTranslator
    _iterations: Iterations = attrs.Factory(Iterations)

    def see(self, event: ev.Event) -> None:
        iterations = self._iterations
        if isinstance(event, ev.Effect | ev.Ended):  # it was released, if it had to be
            for iteration in iterations.of(event.item):
                if iteration in iterations.waiting:
                    self._begin(iteration)
        item = event.item.id if isinstance(event, ev.Queued) else getattr(event, "item", -1)
        concerned = iterations.of(item)
        ended = iterations.see(event)
        number = min((each.number for each in concerned or iterations.of(item)), default=0)
        if isinstance(event, ev.Ended):
            self._notify(number, self._spending())
        self._notify(number, self.translator.see(event))
        for iteration in ended:
            self._finished += 1
            self._close(iteration.number, iteration.accepted)
            self._ask_stoppers()

    def admit(self) -> None:
        """Begin waiting iterations, but no more than a stopper that counts them could allow."""
        iterations = self._iterations
        while self.live and iterations.waiting and not self.stopped:
            left = iterations_left(self._stoppers, self._finished)
            if len(iterations.open) >= left and not iterations.all_waiting:
                return
            self._begin(iterations.waiting[0])

    def _open(self) -> list[tuple[int, bool]]:
        return [(each.number, each.accepted) for each in self._iterations.open]

    def _begin(self, iteration: Iteration) -> None:
        self._iterations.begin(iteration)
        self._announce(iteration.number)
        self._notify(iteration.number, self.translator.begun(iteration.first))
        self._caller.release(iteration.first.id)


@attrs.define(kw_only=True)
class EditDispatcher(CallbackDispatcher):
    """Follows the default search, where an iteration is all the work up to a new candidate.

    That may be long, so stoppers that take no notice of iterations are asked after every stage.
    """

    translator: EditTranslator
    _is_open: bool = False
    _waiting: dict[int, None] = attrs.Factory(dict)

    def see(self, event: ev.Event) -> None:
        if isinstance(event, ev.Queued) and not event.item.step:
            self._waiting[event.item.id] = None
        elif isinstance(event, ev.Dropped | ev.Committed | ev.Amended):
            self._waiting.pop(event.item, None)
        members = len(self.translator.view.members)
        number = self._finished + 1
        for notification in self.translator.see(event):
            if not self._is_open:
                self._is_open = True
                self._announce(number)
            self._notify(number, [notification])
        if len(self.translator.view.members) > members:
            self._is_open, self._finished = False, number
            self._close(number, accepted=True)
            self._ask_stoppers()
        elif isinstance(event, ev.Ended) and event.item != SEED_ITEM:
            self._notify(self._finished + self._is_open, self._spending())
            self._ask_stoppers(ignores_iterations)

    def admit(self) -> None:
        while self.live and self._waiting and not self.stopped:
            self._caller.release(self._waiting.popitem()[0])

    def _open(self) -> list[tuple[int, bool]]:
        return [(self._finished + 1, False)] if self._is_open else []


def notify(
    callbacks: Iterable[Any], name: str, fields: Callable[[], dict[str, Any]], **more: Any
) -> None:
    methods = [found for each in callbacks if (found := getattr(each, f"on_{name}", None))]
    event = {**more, **fields()} if methods else {}
    for method in methods:
        try:
            method(event)
        except Exception as error:  # as in gepa, watching a run cannot end it
            warnings.warn(f"a callback's on_{name} raised {describe_error(error)}", stacklevel=1)

"""Shares one account among runs: whose request goes next, and how much may go in a minute.

Each run has a queue of its own, and the next turn goes to the run with the least load. For places
in flight, a run's load is the places that it holds, so a run with slow calls cannot crowd out one
with quick calls. For a rate limit, it is the time that the limit takes to make up for what the run
has sent, counted from when it began to wait. That is self-clocked fair queueing. A run that wants
less than an equal share gets all that it wants, and the others divide the rest.

Each rate limit is a bucket that refills steadily. A server's response tells how full its bucket
was when the request arrived. From that, the time since and what has been sent since, we know how
full it is now. A limit that the user sets has a bucket of one second, or of one large request if
that is more. So requests are spread evenly, and no run takes a minute's worth as another starts.
"""

from __future__ import annotations

import heapq
import itertools
import math
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import attrs
import trio

from flashevolve.backend import Reply, Request
from flashevolve.models.usage import estimated_tokens

T = TypeVar("T")


def per_account(make: Callable[[str], T]) -> Callable[[str, str], T]:
    """Share what is made for a name among an account's runs in one loop, while any holds it."""
    tables = trio.lowlevel.RunVar[weakref.WeakValueDictionary[tuple[str, str], T] | None](
        make.__name__
    )

    def shared(name: str, account: str) -> T:
        if (table := tables.get(None)) is None:
            tables.set(table := weakref.WeakValueDictionary())
        if (found := table.get((name, account))) is None:
            found = table[name, account] = make(name)
        return found

    return shared


# Turns


_BULK_DELAY = 30.0  # bulk requests queue as if they came this much later, so none starves


@attrs.define(eq=False)
class Turn:
    """A request's place in a queue. `cost` is what serving it adds to its run's load."""

    run: int
    model: int
    cost: float
    called: trio.Event = attrs.Factory(trio.Event)
    is_waiting: bool = True


class FairQueue:
    """Holds waiting requests by run and model. Runs of equal load alternate.

    Serving a request raises its run's load, and the queue's owner lowers it.
    """

    def __init__(self) -> None:
        self.loads: dict[int, float] = {}
        self.by_run: dict[int, dict[int, list[tuple[float, int, Turn]]]] = {}
        self._order = itertools.count()

    def join(self, request: Request, cost: float, model: int = 0) -> Turn:
        turn = Turn(request.run, model, cost)
        place = trio.current_time() + (_BULK_DELAY if request.bulk else 0)
        waiting = self.by_run.setdefault(turn.run, {}).setdefault(model, [])
        heapq.heappush(waiting, (place, next(self._order), turn))
        return turn

    def first(self, skipped: Container[tuple[int, int]] = ()) -> Turn | None:
        """Return whose turn it is, passing over some pairs of a run and a model."""
        chosen, least = None, math.inf
        for run, models in self.by_run.items():
            heads = [each[0] for model, each in models.items() if (run, model) not in skipped]
            if heads and (load := self.loads.get(run, 0) + (turn := min(heads)[-1]).cost) < least:
                chosen, least = turn, load
        return chosen

    def serve(self, turn: Turn) -> None:
        """Add a turn to its run's load, and put the run behind its equals."""
        self.loads[turn.run] = self.loads.get(turn.run, 0) + turn.cost
        self.by_run[turn.run] = self.by_run.pop(turn.run)
        self.leave(turn)

    def leave(self, turn: Turn) -> None:
        models = self.by_run[turn.run]
        turn.is_waiting, waiting = False, models[turn.model]
        while waiting and not waiting[0][-1].is_waiting:
            heapq.heappop(waiting)
        if not waiting:
            del models[turn.model]
        if not models:
            del self.by_run[turn.run]


# Rates


_MARGIN = 0.97  # requests do not arrive exactly as far apart as they left
_LONGEST_SLEEP = 1.0  # a response may bring better news

Costs = Mapping[str, int]
"""What one request takes of each kind of limit."""


@attrs.define
class _Bucket:
    size: float
    rate: float
    level: float
    time: float

    def refill(self) -> float:
        now = trio.current_time()
        self.level = min(self.size, self.level + self.rate * (now - self.time))
        self.time = now
        return self.level


class _Rates:
    def __init__(self) -> None:
        self._buckets: dict[str, _Bucket] = {}
        self._queue = FairQueue()
        self._last_load = 0.0  # of the run that was served last, where a newcomer's starts

    async def _take(self, request: Request, costs: Costs) -> None:
        """Wait until the costs fit, and spend them. If they fit now, there is no checkpoint."""
        if self._queue.by_run or self._wait(costs) > 0:
            await self._wait_for_turn(request, costs)
        for kind, bucket in self._buckets.items():
            bucket.level -= costs[kind]

    async def _wait_for_turn(self, request: Request, costs: Costs) -> None:
        queue = self._queue
        queue.loads.setdefault(request.run, self._last_load)
        seconds = (costs[kind] / bucket.rate for kind, bucket in self._buckets.items())
        turn = queue.join(request, max(seconds, default=0))
        try:
            # A cheaper request may become the first while this one waits for the buckets.
            while not (is_first := queue.first() is turn) or self._wait(costs) > 0:
                self._call_first()
                turn.called = trio.Event()
                timer = min(self._wait(costs) + 0.001, _LONGEST_SLEEP)
                with trio.move_on_after(timer if is_first else math.inf):
                    await turn.called.wait()
            queue.serve(turn)
            self._last_load = queue.loads[turn.run]
        finally:
            if turn.is_waiting:
                queue.leave(turn)
            if turn.run not in queue.by_run:
                del queue.loads[turn.run]
            self._call_first()

    def _call_first(self) -> None:
        if first := self._queue.first():
            first.called.set()

    def _wait(self, costs: Costs) -> float:
        waits = [
            (min(costs[kind], bucket.size) - bucket.refill()) / bucket.rate
            for kind, bucket in self._buckets.items()
        ]
        return max([0, *waits])


_FIRST_REPLY = 1024  # tokens, until a reply has been seen
_RECENT_REPLIES = 64


class FixedRates(_Rates):
    """Holds an account to the lowest limits that its runs have set, for all its models together.

    A request is charged for its prompt and a usual reply, and is settled by the server's count.
    """

    def __init__(self) -> None:
        super().__init__()
        self._limits: dict[str, list[int]] = {"requests": [], "tokens": []}
        self._replies: deque[int] = deque(maxlen=_RECENT_REPLIES)
        self._totals: deque[int] = deque(maxlen=_RECENT_REPLIES)  # prompts and replies together

    @contextmanager
    def limited_to(self, kind: str, per_minute: int) -> Iterator[None]:
        self._limits[kind].append(per_minute)
        self._set_bucket(kind)
        try:
            yield
        finally:
            self._limits[kind].remove(per_minute)
            self._set_bucket(kind)

    @property
    def are_set(self) -> bool:
        return bool(self._buckets)

    async def take(self, request: Request) -> int:
        """Wait until the request fits, and return the tokens that it was charged."""
        if not self.are_set:
            return 0
        reply = request.max_tokens or _FIRST_REPLY
        if self._replies:
            reply = min(request.max_tokens or sys.maxsize, sum(self._replies) // len(self._replies))
        tokens = estimated_tokens(request) + max(1, reply)
        await self._take(request, {"requests": 1, "tokens": tokens})
        return tokens

    def settle(self, charged: int, reply: Reply) -> None:
        if charged and (bucket := self._buckets.get("tokens")):
            self._replies.append(reply.completion_tokens)
            self._totals.append(used := reply.prompt_tokens + reply.completion_tokens)
            bucket.level = bucket.refill() + charged - used
            bucket.size = max(bucket.rate, *self._totals)
            self._call_first()

    def _set_bucket(self, kind: str) -> None:
        old = self._buckets.pop(kind, None)
        if self._limits[kind]:
            rate = _MARGIN * min(self._limits[kind]) / 60
            size = max(1, rate)
            self._buckets[kind] = _Bucket(
                size, rate, old.refill() if old else size, trio.current_time()
            )


KINDS = ("requests", "tokens", "input-tokens", "output-tokens")


class ReportedLimit(NamedTuple):
    """A server's limit, what remained of it, and how much comes back in a second."""

    limit: float
    remaining: float
    rate: float


class Mark(NamedTuple):
    """Holds a moment, and all that had been sent by then."""

    time: float
    sent: Counter[str]


class ReportedRates(_Rates):
    """Holds an account's requests for one model to the limits that the server reports."""

    def __init__(self) -> None:
        super().__init__()
        self._sent = Counter[str]()
        self._marked: dict[str, float] = {}

    async def take(self, request: Request) -> None:
        prompt = estimated_tokens(request)
        # The tokens asked for count at once against a joint limit; the others, once written.
        costs = dict(zip(KINDS, (1, prompt + (request.max_tokens or 0), prompt, 1), strict=True))
        await self._take(request, costs)
        self._sent.update(costs)

    def mark(self) -> Mark:
        return Mark(trio.current_time(), self._sent.copy())

    def learn(self, limits: Mapping[str, ReportedLimit], mark: Mark) -> None:
        """Update the buckets from the response to a request that was sent at `mark`."""
        for kind, (limit, remaining, rate) in limits.items():
            if self._marked.get(kind, -math.inf) <= mark.time:
                level = remaining - (self._sent[kind] - mark.sent[kind])
                self._buckets[kind] = _Bucket(limit, rate * _MARGIN, level, mark.time)
                self._marked[kind] = mark.time


@per_account
def reported_rates(model: str) -> ReportedRates:
    """Return the rates of a model at an address, which all of an account's roles and runs share."""
    return ReportedRates()

"""Controls each account's requests: how many are in flight, when each goes, and retries.

An account is an address and a key. Each has its own gate, so one that is turned away holds up no
other. `limits` says how the runs that share one take turns.

A queue inside a server delays every request, while ordinary variation leaves some of them fast.
So the limit falls only when even the quick replies of a round took several times what such a
reply has been seen to need, or when many requests were turned away. Otherwise it grows while
requests are waiting: steeply until the first cut, gently after it.

A server that reports its queue needs no such guessing, which would take a large batch for a queue.
The limit then keeps just enough requests waiting in it to fill each place as it comes free. Only
a queue that lasts shows that the server is full, since even an idle one is slow to let a burst in.
"""

from __future__ import annotations

import functools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    suppress,
)
from typing import NamedTuple

import attrs
import trio

from flashevolve._util.diagnostics import describe_error, logger
from flashevolve.backend import Backend, Reply, Request
from flashevolve.errors import ModelError, ModelUnavailable, RequestRefused, TransientError
from flashevolve.models.limits import FairQueue, FixedRates, Turn, per_account
from flashevolve.models.usage import checked_reply

FLOOR, START, CEILING = 2, 32, 1024
_SLOWDOWN = 3.0
_NOISE = 0.1  # seconds of delay that say nothing about a queue
_REFUSALS = 0.2
_MIN_ROUND = 8
_READINGS = 3


class _Timing(NamedTuple):
    seconds: float
    prompt: int
    completion: int

    def scaled_to(self, other: _Timing) -> float:
        """Return the longest that `other` should take, on the evidence of this one."""
        return self.seconds * max(1, other.prompt / self.prompt, other.completion / self.completion)


class Capacity:
    def __init__(self) -> None:
        self.limit = START
        self.epoch = 0  # requests sent before the last cut say nothing about the new limit
        self._steep = True
        self._fastest: dict[int, _Timing] = {}  # by the reply's order of length
        self._slowdowns: list[float] = []
        self._refusals = 0
        self._depths: deque[tuple[int, int]] = deque(maxlen=_READINGS)
        self._informed = False

    def reported(self, depth: tuple[int, int] | None, in_flight: int, *, saturated: bool) -> None:
        """Adjust the limit to the server's own count of running and waiting requests."""
        # A reading may be stale, or come from one of many servers behind a balancer.
        self._informed = depth is not None and 2 * sum(depth) >= in_flight
        if depth is None or not self._informed:
            return
        self._depths.append(depth)
        slots, waiting = max(running for running, _ in self._depths), depth[1]
        spare = 2 + slots // 4
        if sum(queued > 2 * spare for _, queued in self._depths) == _READINGS:
            self.limit = min(self.limit, max(slots, in_flight - waiting) + spare)
            self._steep = False
        elif saturated and waiting < spare / 2:
            self.limit = min(CEILING, self.limit + 1 + self.limit // (1 if self._steep else 4))

    def replied(self, epoch: int, seconds: float, reply: Reply, *, saturated: bool) -> None:
        slowdown = self._slowdown(
            _Timing(seconds, max(1, reply.prompt_tokens), max(1, reply.completion_tokens))
        )
        if epoch == self.epoch:
            self._slowdowns.append(slowdown)
            if saturated and self._steep and slowdown < _SLOWDOWN / 2 and not self._informed:
                self.limit = min(CEILING, self.limit + 4)
            self._end_round(saturated)

    def overloaded(self, epoch: int) -> None:
        if epoch == self.epoch:
            self._refusals += 1
            self._end_round(saturated=False)

    def _slowdown(self, timing: _Timing) -> float:
        order = timing.completion.bit_length()
        if order not in self._fastest or timing.seconds < self._fastest[order].seconds:
            self._fastest[order] = timing
        expected = min(fastest.scaled_to(timing) for fastest in self._fastest.values())
        return (timing.seconds + _NOISE) / (expected + _NOISE)

    def _end_round(self, saturated: bool) -> None:
        size = len(self._slowdowns) + self._refusals
        if size < max(_MIN_ROUND, self.limit // 2):
            return
        quick = sorted(self._slowdowns)[len(self._slowdowns) // 10] if self._slowdowns else 1.0
        # Refusals come back sooner than replies, so weigh them against all that are in flight.
        if self._refusals > max(3, _REFUSALS * self.limit):
            self._cut(1 - self._refusals / size)
        elif self._informed:
            pass
        elif quick > _SLOWDOWN and self.limit == FLOOR:
            self._fastest.clear()  # the queue cannot be ours: the server itself has slowed
            self._steep = True
        elif quick > _SLOWDOWN:
            self._cut(_SLOWDOWN / quick)
        elif saturated:
            self.limit = min(CEILING, self.limit + 1 + self.limit // 8)
        self._slowdowns, self._refusals = [], 0

    def _cut(self, share: float) -> None:
        self.limit = max(FLOOR, int(self.limit * min(0.9, max(0.5, share))))
        self.epoch += 1
        self._steep = False


_ATTEMPTS = 8
_STRIKES = 2  # one may be bad luck, just as an outage ends
_OUTAGE = 60.0  # how long to keep trying an endpoint that has worked before
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0
NO_TOOLS = (
    "it cannot be sent tools. Choose a model that is served over HTTP or through LiteLLM, or in "
    "Python a function that has the parameter `tools`"
)
_PROBE = Request(({"role": "user", "content": "Reply with OK."},), max_tokens=16)
_PROBE_SECONDS = 30.0
_OVERSLEPT = 1.0  # seconds past a timer, which show that this process was suspended
_WATCH_SECONDS, _WATCH_PATIENCE = 1.0, 15.0
_PACED_SECONDS = 60.0  # after one request was held, others are likely to be

OnProbe = Callable[[Request, Reply], object]
Metered = Callable[[], AbstractContextManager[object]]


def gate_for(backend: Backend) -> Gate:
    """Return the gate that every run in this trio loop shares for the backend's account."""
    return _gate(backend.endpoint, getattr(backend, "account", ""))


@per_account
def _gate(endpoint: str) -> Gate:
    return Gate(endpoint)


class Gate:
    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self._fixed_limits: list[int] = []
        self._capacity = Capacity()
        self._in_flight = 0
        self._queue, self._rates = FairQueue(), FixedRates()
        self._replies = self._probes = 0
        self._probing, self._watching = trio.Lock(), trio.Lock()
        self._held = 0  # requests with a place, which wait for a rate limit or their backend
        self._paced_until: float | None = None
        self._pacing: dict[tuple[int, int], Turn] = {}  # the one held for each run and model

    @property
    def limit(self) -> int:
        return min(self._fixed_limits) if self._fixed_limits else self._capacity.limit

    @property
    def _saturated(self) -> bool:
        """Whether a higher limit would send more."""
        return bool(self._queue.by_run) and not self._held and not self._pacing

    async def watch(self, backend: Backend) -> None:
        """Steer by the server's own queue, if the backend can read it, until cancelled."""
        if (queue_depth := getattr(backend, "queue_depth", None)) is None:
            return
        async with self._watching:  # one reader is enough, and the next takes over
            try:
                while True:
                    await trio.sleep(_WATCH_SECONDS)
                    if self._in_flight:
                        depth = None
                        with trio.move_on_after(_WATCH_PATIENCE), suppress(ModelError):
                            depth = await queue_depth()
                        self._capacity.reported(depth, self._in_flight, saturated=self._saturated)
                        self._let_in()
            finally:
                self._capacity.reported(None, 0, saturated=False)

    @contextmanager
    def limited_to(
        self, concurrency: int | None, requests: int | None = None, tokens: int | None = None
    ) -> Iterator[None]:
        """Fix what may be in flight, and sent in a minute. The lowest holds for every run."""
        with ExitStack() as limits:
            if concurrency:
                self._fixed_limits.append(concurrency)
                limits.callback(self._let_in)
                limits.callback(self._fixed_limits.remove, concurrency)
            if requests:
                limits.enter_context(self._rates.limited_to("requests", requests))
            if tokens:
                limits.enter_context(self._rates.limited_to("tokens", tokens))
            yield

    def slot(self, backend: Backend, request: Request, timeout: float) -> Slot:
        return Slot(self, backend, request, timeout)

    def _leave(self, turn: Turn) -> None:
        queue = self._queue
        if turn.is_waiting:
            queue.leave(turn)
            return
        self._in_flight -= 1
        if held := queue.loads.pop(turn.run) - 1:
            queue.loads[turn.run] = held
        if self._pacing:
            self._end_pacing(turn)
        self._let_in()

    def _end_pacing(self, turn: Turn) -> bool:
        if is_paced := self._pacing.get((turn.run, turn.model)) is turn:
            del self._pacing[turn.run, turn.model]
        return is_paced

    def _let_in(self) -> None:
        """Give out the free places.

        Under a rate limit, a run gets its next place for a model only when its last request has
        been sent. Otherwise a large run would wait in every place, and keep all others from theirs.
        """
        queue = self._queue
        if self._held or self._rates.are_set:
            self._paced_until = trio.current_time() + _PACED_SECONDS
        elif self._paced_until is not None and self._paced_until <= trio.current_time():
            self._paced_until = None
        while queue.by_run and self._in_flight < self.limit and (turn := queue.first(self._pacing)):
            queue.serve(turn)
            self._in_flight += 1
            if self._paced_until is not None:
                self._pacing[turn.run, turn.model] = turn
            turn.called.set()

    async def send(
        self,
        backend: Backend,
        request: Request,
        timeout: float,
        on_probe: OnProbe | None = None,
        metered: Metered = nullcontext,
    ) -> tuple[Reply, int]:
        """Send a request, inside `slot`, and return its reply and the number of retries.

        `on_probe` is given each probe that was answered, since it was paid for. `metered` gives a
        context manager for each attempt.
        """
        tries = _Tries(trio.current_time(), timeout)
        replies = math.inf
        while True:
            # Half, so that one silent connection does not use up the call's deadline.
            patience = min(timeout / 2, tries.seconds_left)
            due = trio.current_time() + patience
            try:
                return await self._attempt(backend, request, patience, metered), tries.failures
            except TransientError as error:
                if tries.restart_if_suspended(due):
                    await self._until_retry(backend, request, tries)
                    continue
                wait = _wait(error, request, tries.failures)
                tries.fail(error, others_served=self._replies > replies)
                tries.give_up_if_due(error, wait, has_worked=self._replies > 0)
                cause, suspect = describe_error(error), tries.is_suspect(error)
                logger().info("retrying", endpoint=self.endpoint, wait=round(wait, 2), cause=cause)
            due = trio.current_time() + wait
            await trio.sleep(wait / 2)
            replies = self._replies  # late enough not to count the last replies before an outage
            await trio.sleep(wait / 2)
            if not tries.restart_if_suspended(due) and suspect and self._replies == replies:
                await self._probe(backend, min(_PROBE_SECONDS, tries.seconds_left / 4), on_probe)
            await self._until_retry(backend, request, tries)

    async def _until_retry(self, backend: Backend, request: Request, tries: _Tries) -> None:
        began = trio.current_time()
        await self._until_ready(backend, request, tries.timeout - tries.excused)
        tries.excuse(trio.current_time() - began)

    async def _until_ready(self, backend: Backend, request: Request, patience: float) -> int:
        """Wait for the backend and the rate limits, and return the tokens that were charged."""
        self._held += 1
        try:
            if (ready := getattr(backend, "ready", None)) is not None:
                with trio.move_on_after(max(0, patience)):
                    await ready(request)
            return await self._rates.take(request) if self._rates.are_set else 0
        finally:
            self._held -= 1

    async def _probe(self, backend: Backend, patience: float, on_probe: OnProbe | None) -> None:
        """Send a tiny request, to tell an outage from one request that always fails."""
        before = self._replies, self._probes
        with trio.move_on_after(patience):
            async with self._probing:
                if (self._replies, self._probes) != before:
                    return  # there is news since this one asked
                await self._rates.take(_PROBE)
                try:
                    reply = checked_reply(await backend.complete(_PROBE), _PROBE)
                except Exception:
                    return
                finally:
                    self._probes += 1
                self._replies += 1
                if on_probe:
                    on_probe(_PROBE, reply)

    async def _attempt(
        self, backend: Backend, request: Request, patience: float, metered: Metered
    ) -> Reply:
        if request.tools and not getattr(backend, "takes_tools", False):
            raise ModelUnavailable(NO_TOOLS)
        epoch, sent = self._capacity.epoch, trio.current_time()
        try:
            with trio.move_on_after(max(0, patience)), metered():
                reply = checked_reply(await backend.complete(request), request)
                self._replies += 1
                seconds = trio.current_time() - sent
                self._capacity.replied(epoch, seconds, reply, saturated=self._saturated)
                return reply
            raise TransientError(
                f"the request was not answered in {patience:.3g} s. If the model is that slow, "
                "raise its timeout",
                overloaded=True,
            )
        except TransientError as error:
            if error.overloaded and trio.current_time() < sent + patience + _OVERSLEPT:
                self._capacity.overloaded(epoch)
            raise


@attrs.define
class Slot:
    """Waits until a request may be sent, and holds its place in flight while the block lasts.

    It gives a function for the reply, which settles the request's share of the rate limits.
    """

    _gate: Gate
    _backend: Backend
    _request: Request
    _timeout: float
    _turn: Turn = attrs.field(init=False)

    async def __aenter__(self) -> Callable[[Reply], None]:
        gate = self._gate
        turn = self._turn = gate._queue.join(self._request, 1, id(self._backend))
        gate._let_in()
        try:
            await turn.called.wait()
            charged = await gate._until_ready(self._backend, self._request, self._timeout)
        except BaseException:
            gate._leave(turn)
            raise
        if gate._pacing and gate._end_pacing(turn):
            gate._let_in()
        return functools.partial(gate._rates.settle, charged)

    async def __aexit__(self, *_: object) -> None:
        self._gate._leave(self._turn)


@attrs.define
class _Tries:
    """One request's failures. `strikes` are the last of them in a row that others did not share."""

    began: float
    timeout: float
    failures: int = 0
    strikes: int = 0
    excused: float = 0
    restarts: int = 0

    @property
    def seconds_left(self) -> float:
        return max(0, self.began + self.timeout - trio.current_time())

    def excuse(self, seconds: float) -> None:
        self.began += seconds
        self.excused += seconds

    def restart_if_suspended(self, due: float) -> bool:
        """Begin the deadline afresh if a timer fired far too late, as it does after Ctrl-Z."""
        now = trio.current_time()
        if now < due + _OVERSLEPT or self.restarts >= _ATTEMPTS:
            return False
        self.began, self.excused, self.strikes, self.restarts = now, 0, 0, self.restarts + 1
        return True

    def fail(self, error: TransientError, *, others_served: bool) -> None:
        self.failures += 1
        self.strikes = self.strikes + 1 if others_served and error.retry_after is None else 0

    def is_suspect(self, error: TransientError) -> bool:
        """Say whether it is about to be given up, for a fault that may be its own."""
        if error.overloaded:
            return self.seconds_left <= self.timeout / 2 and self.failures == 1  # met with silence
        return self.failures >= _ATTEMPTS - _STRIKES and error.retry_after is None

    def give_up_if_due(self, error: TransientError, wait: float, *, has_worked: bool) -> None:
        seconds, late = trio.current_time() - self.began, wait >= self.seconds_left
        busy = error.overloaded and (has_worked or error.retry_after is not None)
        enough = self.failures >= _ATTEMPTS and not busy
        tried = f"{self.failures} attempts in {seconds:.0f} s"
        if (late and self.strikes) or (enough and self.strikes >= _STRIKES):
            raise RequestRefused(
                f"only this request failed, {tried}: {describe_error(error)}"
            ) from error
        if late or (enough and not self.strikes and (seconds > _OUTAGE or not has_worked)):
            asked = f"; asked to wait {error.retry_after:.0f} s" if error.retry_after else ""
            raise ModelUnavailable(
                f"no reply after {tried}{asked}: {describe_error(error)}"
            ) from error


def _wait(error: TransientError, request: Request, retries: int) -> float:
    backoff = min(_LONGEST_WAIT, _FIRST_WAIT * 2.0 ** min(retries, 16))
    jitter = random.Random(request.seed + retries).uniform(0.5, 1.0)
    return (error.retry_after or 0) + backoff * jitter

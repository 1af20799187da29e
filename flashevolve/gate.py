"""One gate for each endpoint: how many requests are in flight, who goes next, and retries."""

from __future__ import annotations

import heapq
import itertools
import random
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from flashevolve.backend import Backend, Reply, Request
from flashevolve.capacity import Capacity
from flashevolve.diagnostics import describe_error, logger
from flashevolve.errors import ModelUnavailable, RequestRefused, TransientError
from flashevolve.models import checked_reply

_BULK_DELAY = 30.0  # bulk requests queue as if they came this much later, so none starves
_ATTEMPTS = 8
_OUTAGE = 60.0  # how long to keep trying an endpoint that has worked before
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0

_gates = trio.lowlevel.RunVar[weakref.WeakValueDictionary[str, "Gate"] | None]("flashevolve gates")


def gate_for(endpoint: str) -> Gate:
    """The gate that every run in this trio loop shares for the endpoint."""
    gates = _gates.get(None)
    if gates is None:
        _gates.set(gates := weakref.WeakValueDictionary())
    return gates.setdefault(endpoint, Gate(endpoint))


class Gate:
    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self._fixed_limits: list[int] = []
        self._capacity = Capacity()
        self._in_flight = 0
        self._waiting: list[tuple[float, int, trio.Event]] = []
        self._order = itertools.count()
        self._replies = 0

    @property
    def limit(self) -> int:
        return min(self._fixed_limits, default=self._capacity.limit)

    @contextmanager
    def limited_to(self, limit: int) -> Iterator[None]:
        """The lowest limit holds for every run, but only while the run that set it goes on."""
        self._fixed_limits.append(limit)
        try:
            yield
        finally:
            self._fixed_limits.remove(limit)
            self._let_in()

    @asynccontextmanager
    async def slot(self, *, bulk: bool) -> AsyncIterator[None]:
        turn = trio.Event()
        place = trio.current_time() + (_BULK_DELAY if bulk else 0)
        heapq.heappush(self._waiting, (place, next(self._order), turn))
        self._let_in()
        try:
            await turn.wait()
            yield
        finally:
            self._in_flight -= turn.is_set()
            turn.set()  # if it is still in the heap, `_let_in` now skips it
            self._let_in()

    def _let_in(self) -> None:
        while self._waiting and self._in_flight < self.limit:
            turn = heapq.heappop(self._waiting)[-1]
            if not turn.is_set():
                self._in_flight += 1
                turn.set()

    async def send(self, backend: Backend, request: Request, timeout: float) -> tuple[Reply, int]:
        """The reply and the number of retries. Call it inside `slot`, which is kept meanwhile."""
        began = trio.current_time()
        deadline, replies = began + timeout, self._replies
        for retries in itertools.count():
            try:
                # Half, so that one silent connection does not use up the call's deadline.
                patience = min(timeout / 2, deadline - trio.current_time())
                return await self._attempt(backend, request, patience), retries
            except TransientError as error:
                wait = _wait(error, request, retries)
                now, cause = trio.current_time(), describe_error(error)
                singled_out = retries > 0 and self._replies > replies and error.retry_after is None
                if now + wait >= deadline or self._tried_enough(
                    error, retries + 1, now - began, singled_out
                ):
                    tried = f"{retries + 1} attempts in {now - began:.0f} s"
                    if singled_out:
                        raise RequestRefused(
                            f"only this request failed, {tried}: {cause}"
                        ) from error
                    asked = (
                        f"; asked to wait {error.retry_after:.0f} s" if error.retry_after else ""
                    )
                    raise ModelUnavailable(f"no reply after {tried}{asked}: {cause}") from error
                logger().info("retrying", endpoint=self.endpoint, wait=round(wait, 2), cause=cause)
            await trio.sleep(wait / 2)
            replies = self._replies  # late enough not to count the last replies before an outage
            await trio.sleep(wait / 2)
        raise AssertionError

    def _tried_enough(
        self, error: TransientError, attempts: int, seconds: float, singled_out: bool
    ) -> bool:
        """Whether to give up before the deadline."""
        busy = error.overloaded and (self._replies or error.retry_after is not None)
        if attempts < _ATTEMPTS or busy:
            return False
        return singled_out or not self._replies or seconds > _OUTAGE

    async def _attempt(self, backend: Backend, request: Request, patience: float) -> Reply:
        epoch, sent = self._capacity.epoch, trio.current_time()
        try:
            with trio.move_on_after(max(0, patience)):
                reply = checked_reply(await backend.complete(request), request)
                self._replies += 1
                seconds = trio.current_time() - sent
                self._capacity.replied(epoch, seconds, reply, saturated=bool(self._waiting))
                return reply
            raise TransientError(
                f"the request was not answered in {patience:.3g} s. If the model is that slow, "
                "raise its timeout",
                overloaded=True,
            )
        except TransientError as error:
            if error.overloaded:
                self._capacity.overloaded(epoch)
            raise


def _wait(error: TransientError, request: Request, retries: int) -> float:
    backoff = min(_LONGEST_WAIT, _FIRST_WAIT * 2.0 ** min(retries, 16))
    jitter = random.Random(request.seed + retries).uniform(0.5, 1.0)
    return (error.retry_after or 0) + backoff * jitter

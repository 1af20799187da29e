"""Drives one stretch of a run, from its start or a resume to its next stop.

    session nursery
    ├─ deadline, syncer, and a listener for other processes' requests
    └─ a nursery for each stage
       └─ workers, sharing the stage's channel

The ledger is no task. A worker calls `submit`, which decides, appends and sends the started items
down their channels with no checkpoint in between, so nothing can interleave with it.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import trio

from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error, first_error, logger
from flashevolve.budget import exhausted
from flashevolve.errors import LogWriteFailed, ModelUnavailable, TransientError
from flashevolve.items import Item
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import SEED_ITEM, Live
from flashevolve.log.files import File, Storage, Writer
from flashevolve.runtime.caps import Caps
from flashevolve.runtime.dispatch import (
    CallsInFlight,
    Connection,
    LiveAttempt,
    ReplyMonitor,
    must_wait_for_seed,
    unanswered_seed,
)
from flashevolve.runtime.folder import REQUESTS, STOPPING, answer_requests, remove_winner_files
from flashevolve.runtime.job import Job
from flashevolve.runtime.spans import spans_if_wanted
from flashevolve.usercode import Reserve, RunCode, Threads, in_process, off_the_loop

_SYNC_SECONDS, _LISTEN_SECONDS = 1.0, 0.2
_FIRST_RETRY, _LAST_RETRY = 30.0, 7200.0  # seconds after an outage, doubling in between


class Session:
    def __init__(
        self,
        job: Job,
        ledger: Ledger,
        storage: Storage,
        writer: Writer,
        connections: dict[str, Connection],
        notify: Callable[[], None],
        run_code: RunCode | None,
        last_stop: ev.Stopped | None,
    ) -> None:
        self.ledger, self.connections, self.calls = ledger, connections, CallsInFlight()
        self.caps, self.earlier_reply = Caps(ledger, self.submit), job._earlier_reply
        self.spans = spans_if_wanted()
        self.keeps_details = job._keeps_details
        self.reply_lengths = job._reply_lengths
        self._will_close = False
        self.lost_folder = False
        self._threads = Threads(job.max_threads, run_code)
        self._executor = None if run_code else job.executor
        self._reserve: Reserve | None = None
        self._hold = job._hold
        self.cause: BaseException | None = None
        self.write_error: LogWriteFailed | None = None
        self._storage, self._writer, self._notify = storage, writer, notify
        self._scope, self._seed_scored = trio.CancelScope(), trio.Event()
        self._stop: tuple[str, str] | None = None
        self._last_wait = last_stop.retry_in if last_stop else None
        self._replies_before = ledger.state.spend.model_calls
        self._channels: dict[str, trio.MemorySendChannel[Live]] = {}
        self._elapsed = ledger.state.time if ledger.records else 0.0
        self._since: float | None = None
        # A function has no server to bill it, so it is metered only to hold a cap.
        self.metered = {
            role
            for role, model in job.models.items()
            if job.budget.caps_usage or isinstance(model.source, str)
        }
        self.replies = ReplyMonitor(self.metered.copy())

    @property
    def time(self) -> float:
        running = 0 if self._since is None else trio.current_time() - self._since
        return round(self._elapsed + running, 4)

    @property
    def stopping(self) -> bool:
        return self.calls.draining or self._scope.cancel_called

    def room_for(
        self, function: Callable[..., Any]
    ) -> contextlib.AbstractAsyncContextManager[RunCode]:
        if self._reserve is None or isinstance(function, in_process):
            return self._threads
        return self._reserve()

    @trio.lowlevel.enable_ki_protection
    def submit(self, cause: ev.Event) -> None:
        """Append a cause and its consequences to the log, and act on them.

        No record may follow one that was decided and not written, so Ctrl-C waits for this.
        """
        if self.write_error:
            self.ledger.decide(cause, self.time)  # lets the caller reach its next checkpoint
            return
        record = self.ledger.decide(cause, self.time)
        try:
            self._writer.append(record)
        except Exception as error:
            self._fail_writing(error)
            return
        self._notify()
        for event in record:
            if isinstance(event, ev.Started) and self._channels:
                self._channels[event.stage].send_nowait(self.ledger.state.live[event.item])
            elif isinstance(event, ev.Stopped):
                self._scope.cancel()
        if not isinstance(cause, ev.Delivered):
            self.check_budget()
            if problem := self.replies.notice(cause):
                self.stop("error", problem)

    def take(self, request: ev.Event) -> str:
        """Act on a request from outside the run, or else return why not."""
        match request:
            case ev.Stopped(reason="cancelled"):
                self.stop(request.reason, request.detail)
            case _ if self.stopping and not self._will_close:
                return STOPPING
            case ev.Stopped(reason="paused"):
                self.drain(request.reason)
            case ev.Hinted() | ev.Vetoed():
                if refusal := self.ledger.refusal(request):
                    return refusal
                if not self.ledger.has_taken(request):
                    if isinstance(request, ev.Vetoed) and isinstance(self._storage, File):
                        remove_winner_files(self._storage.path.parent)  # of an earlier stop
                    self.submit(request)
                return str(self.write_error or "")
            case ev.Unpaused():
                pass
            case _:
                return f"a run takes no such request as {type(request).__name__}"
        return ""

    def stop(self, reason: str, detail: str = "", cause: BaseException | None = None) -> None:
        """Stop now. The calls in flight are lost; their items stay, for a resume."""
        if not self._scope.cancel_called:
            self._stop, self.cause, self._will_close = (reason, detail), cause, False
            self._scope.cancel()

    def drain(self, reason: str, detail: str = "") -> None:
        """Stop once the calls in flight are recorded."""
        if not self.stopping or (self._will_close and not self._scope.cancel_called):
            self._stop, self._will_close = (reason, detail), False
            self.calls.drain()

    def close(self, reason: str, detail: str, item: Item) -> None:
        """Go on to the last validation once the calls in flight are recorded.

        The run stops instead if `item`, which met the cap, is that validation, or is the seed.
        """
        if not self.stopping:
            self.drain(reason, detail)
            is_last = self.ledger.state.closing and item.stage == self.ledger.plan.validation.name
            self._will_close = not is_last and SEED_ITEM not in self.ledger.state.live

    async def run(self) -> None:
        """Work until the run stops. Cancellation is recorded as a stop too."""
        if self.spans is None:
            return await self._run()
        with self.spans.run(self.ledger) as end_span:
            try:
                await self._run()
            finally:
                end_span(self.write_error or self.ledger.error or self.cause)

    async def _run(self) -> None:
        try:
            with self._scope:
                await trio.lowlevel.checkpoint()
                if not self.calls.draining:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._listen)
                        await self._work()
                        nursery.cancel_scope.cancel()
        except* (Exception, SystemExit) as errors:  # neither may reach the application's nursery
            self.cause = first_error(errors)
            self._stop, self._will_close = ("error", describe_error(self.cause)), False
        finally:
            if not self.ledger.state.stopped:
                self.caps.correct_log()
                self.submit(self._last_event())
            with trio.CancelScope(shield=True):
                await self._sync()

    def _last_event(self) -> ev.Stopped:
        if self._stop is None or self._will_close:  # a last validation is still owed
            return ev.Stopped("interrupted", "its host shut down")
        reason, detail = self._stop
        if reason == "error":
            return ev.Stopped(reason, detail, retry_in=self._retry_in())
        if reason in ev.CUT_SHORT:
            return ev.Stopped(reason, detail)
        return self.ledger.final_stop(reason, detail)

    def _retry_in(self) -> float | None:
        """Return how long to wait after an outage, or None if waiting is unlikely to help."""
        cause = self.cause
        if not (
            isinstance(cause, ModelUnavailable) and isinstance(cause.__cause__, TransientError)
        ):
            return None
        if self._last_wait is None or self.ledger.state.spend.model_calls > self._replies_before:
            return _FIRST_RETRY
        return 2 * self._last_wait if self._last_wait < _LAST_RETRY else None

    async def _listen(self) -> None:
        if isinstance(self._storage, File):
            requests = self._storage.path.with_name(REQUESTS)
            while True:
                answer_requests(requests, self.take)
                await trio.sleep(_LISTEN_SECONDS)

    async def _work(self) -> None:
        async with contextlib.AsyncExitStack() as opened:
            for each in self.connections.values():
                await opened.enter_async_context(each.opened())
            if self._executor is not None:
                self._reserve = await opened.enter_async_context(self._executor.open())
            self._since = trio.current_time()  # downloads and start-up are not running time
            while True:
                reason, detail = await self._work_until_drained()
                if not self._will_close:
                    return
                self.calls, self._stop, self._will_close = CallsInFlight(), None, False
                self._channels = {}
                self.caps.correct_log()
                self.submit(self.ledger.closing(reason, detail))

    async def _work_until_drained(self) -> tuple[str, str]:
        async with trio.open_nursery() as nursery:
            self._start_stages(nursery)
            nursery.start_soon(self._keep_synced)
            for each in self.connections.values():
                nursery.start_soon(each.gate.watch, each.backend)
            minutes = self.ledger.state.budget.minutes
            with trio.move_on_after(max(0, (minutes or math.inf) * 60 - self.time)):
                await self.calls.drained.wait()
            self._will_close &= self.calls.drained.is_set()
            ending = self._stop or ("minutes", "")
            if not self._will_close:
                self.stop(*ending)
            nursery.cancel_scope.cancel()
        await trio.lowlevel.checkpoint()
        return ending

    def _start_stages(self, nursery: trio.Nursery) -> None:
        for name, stage in self.ledger.plan.stages.items():
            live = self.ledger.state.live.values()
            started = [each for each in live if each.running and each.item.stage == name]
            # The ledger never starts more than `max_workers`, so a send cannot block.
            size = max(stage.max_workers, len(started))
            self._channels[name], items = trio.open_memory_channel[Live](size)
            for each in started:
                self._channels[name].send_nowait(each)
            nursery.start_soon(self._supervise, items, size, name=name)

    async def _supervise(self, items: trio.MemoryReceiveChannel[Live], workers: int) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(workers):
                nursery.start_soon(self._worker, items)

    async def _worker(self, items: trio.MemoryReceiveChannel[Live]) -> None:
        async for live in items:
            item = live.item
            if self._hold and item.step == 0 and item.id != SEED_ITEM and not item.sources:
                await self._hold(item)
            attempt = LiveAttempt(self, live)
            ended = await attempt.run()
            if must_wait_for_seed(self.ledger.state, attempt):
                await self._seed_scored.wait()
            if self._scope.cancel_called:
                return  # the tape has all it needs to get here again
            if isinstance(ended, ev.Failed):
                self.cause = attempt.error
                if not ended.kept:  # else it stops the run, whose error says the same
                    logger().warning(
                        "item failed", item=ended.item, stage=ended.stage, cause=ended.error
                    )
            elif problem := unanswered_seed(live, ended):
                self.stop("error", problem)
                return
            self.caps.correct_log()  # now, since the ledger may stop the run
            self.submit(ended)
            if ended.item == SEED_ITEM:
                self._seed_scored.set()

    def check_budget(self) -> None:
        state = self.ledger.state
        reason = exhausted(state.budget, state.spend, state.time)
        if reason == "minutes":
            self.stop(reason)
        elif reason:
            self.drain(reason)
        elif state.reached_cap:
            self.drain(state.reached_cap.reason, state.reached_cap.detail)

    async def _keep_synced(self) -> None:
        synced = 0
        while isinstance(self._storage, File):
            if synced < self.ledger.records:
                synced = self.ledger.records
                await self._sync()
            await trio.sleep(_SYNC_SECONDS)
            if self._storage.was_removed():
                self.lost_folder, folder = True, self._storage.path.parent
                self.stop("error", f"the log in {folder} was removed, so nothing could be recorded")

    async def _sync(self) -> None:
        if isinstance(self._storage, File) and not self.write_error:
            try:
                await off_the_loop(self._storage.sync)
            except LogWriteFailed as error:
                self._fail_writing(error)

    def _fail_writing(self, error: Exception) -> None:
        if not isinstance(error, LogWriteFailed):
            error = LogWriteFailed(
                f"cannot write {self._storage.name}: {describe_error(error)}. Everything recorded "
                "so far is intact, and the run can resume."
            )
        self.write_error = error
        self._scope.cancel()

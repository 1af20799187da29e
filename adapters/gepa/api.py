"""Turns the gepa package's arguments into a job, or runs that job for a result.

The gepa package runs all of a user's code in the thread that calls it. Here that thread follows
the run's events, and calls the callbacks, the stoppers and any code that must not overlap.
"""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from flashevolve import events as ev
from flashevolve.adapters.gepa.arguments import Arguments, arguments, has_no_effect
from flashevolve.adapters.gepa.callbacks import (
    EditTranslator,
    Outputs,
    PaperTranslator,
    Translator,
    begins_iteration,
    notify,
)
from flashevolve.adapters.gepa.plan import PlannedCall, plan
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.stoppers import GEPAState, Stopper, metric_call_cap, stoppers_of
from flashevolve.adapters.gepa.strategies import Steered
from flashevolve.adapters.gepa.tracking import OPTIONS, Logging, progress_bar, trackers
from flashevolve.adapters.gepa.user_adapter import AdapterState, CallingThread, current_caller
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.items import Item
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.models.usage import price_of
from flashevolve.pool import Pool
from flashevolve.result import Result
from flashevolve.runtime.host import HostedRun, run_followed
from flashevolve.runtime.job import Job
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.preparing import taking

_POLL_SECONDS = 0.05
_STOP_FILE = "gepa.stop"
_NEED_A_CALLER = (
    "stop_callbacks", "callbacks", "logger", "display_progress_bar", "max_reflection_cost",
    "tracking_key_prefix", *OPTIONS, *(name for names in OPTIONS.values() for name in names),
)  # fmt: skip


@taking(Arguments, via=arguments)
def optimize(given: Arguments) -> GEPAResult:
    """Evolve `seed_candidate`, and wait for the result.

    The arguments up to `reflection_strategy` are the gepa package's: see docs/reference/gepa.md.
    It runs the default search, unless `search="paper"` or an argument needs
    the paper's. The same call with the same `run_dir` resumes. Raises `RunFailed` if an error
    stops the run.
    """
    result = watched(plan(given))
    if given.frontier_type == "hybrid" and not result.objective_pareto_front:
        has_no_effect("frontier_type='hybrid'", "no objective_scores were returned")
    return result


@taking(Arguments, via=arguments)
def prepare(given: Arguments) -> Job:
    """Return the job that `optimize` runs, for `flashevolve.start` or a `Host`."""
    if unusable := given.given(*_NEED_A_CALLER):
        raise ConfigError(
            f"{unusable[0]} works in the thread that waits in optimize, and a job has none. "
            "Call optimize, or follow the run's events() and pause() it yourself."
        )
    return plan(given, for_result=False).job


def watched(plan: PlannedCall, *, wandb_step_metric: str | None = None) -> GEPAResult:
    """Run a plan to its end, with its callbacks, stoppers and trackers."""
    given = plan.given
    limits = given.given("stop_callbacks", "max_reflection_cost")
    if plan.job.budget == Budget() and not limits:
        raise ConfigError(
            "give a budget: max_metric_calls, max_minutes, max_tokens or max_cost; "
            "or else stop_callbacks, "
            "such as FileStopper(path) to run until a file appears"
        )
    watch = _Watcher(plan)
    with contextlib.ExitStack() as stack:
        watch.callbacks += trackers(stack, plan, watch.state, wandb_step_metric)
        if given.display_progress_bar:
            total = given.max_metric_calls or metric_call_cap(watch.stoppers)
            watch.show = stack.enter_context(progress_bar(total))
        run = watch.run()
    view = plan.user_data.view(run.pool)
    plan.user_data.train.warn_if_changed()
    plan.user_data.val.warn_if_changed()
    outputs = Outputs(plan.user_data)
    for event in watch.hosted.events() if given.track_best_outputs else ():
        outputs.see(event)
    best = outputs.best(view) if given.track_best_outputs else None
    state = GEPAState(view, 0, run.metric_calls, best_outputs_valset=best)
    result = GEPAResult.from_state(state, str(run.run_dir) if run.run_dir else None, given.seed)
    _warn_if_only_the_seed(run)
    search = "lessons" if isinstance(plan.workflow, EditSearch) else "paper"
    return attrs.evolve(result, run=run, search=search)


def _warn_if_only_the_seed(run: Result) -> None:
    """Explain a run that ended at once. gepa would have gone past its budget to try something."""
    if run.stop_reason == "max_metric_calls" and run.metric_calls <= len(
        run.pool.members[0].scores
    ):
        warnings.warn(
            "max_metric_calls is never exceeded, and it left no room to try and validate a "
            "candidate after the seed. Raise it, or validate on fewer rows.",
            stacklevel=2,
        )


def run_serving(job: Job) -> Result:
    """Run a job with no callbacks, and in this thread any code that is not safe in others."""
    caller = CallingThread(holding=False)

    def serve(hosted: HostedRun) -> None:
        for event in hosted.poll():
            if event is None and caller.wakeup.wait(_POLL_SECONDS):
                caller.wakeup.clear()
            while caller.has_queued_call:
                caller.run_queued_call()

    return _run_for(caller, job, serve)


def _run_for(caller: CallingThread, job: Job, follow: Callable[[HostedRun], None]) -> Result:
    """Run a job whose stages can reach `caller`, and raise again what the user's code raised."""

    def followed(hosted: HostedRun) -> None:
        # The run has its copy. One that a callback starts must not wait for this thread.
        current_caller.set(None)
        with contextlib.closing(caller):
            follow(hosted)

    context = contextvars.copy_context()
    context.run(current_caller.set, caller)
    try:
        return context.run(run_followed, job, followed)
    except RunFailed as failure:
        if (raised := caller.raised) is None:
            raise
        raised.add_note("The run has stopped, and its best so far is this exception's `result`.")
        vars(raised)["result"] = failure.result
    raise raised


class _Watcher:
    """Follows a run in the thread that waits for it, and passes its events to a translator."""

    hosted: HostedRun

    def __init__(self, plan: PlannedCall) -> None:
        given = plan.given
        self._plan = plan
        self._translator: Translator | None = None
        self.stoppers: list[Stopper] = stoppers_of(given.stop_callbacks)
        self.callbacks = _callbacks(given.callbacks)
        self.show: Callable[[int], None] | None = None
        if given.logger is not None:
            self.callbacks.append(Logging(given.logger))
        if state := AdapterState.of(given.adapter, plan.job.run_dir):
            self.callbacks.append(state)
            if plan.job.executor is not None:
                has_no_effect("get_adapter_state", "an executor's workers change only their copies")
        self._adapter_state = state
        self._own_cost = _reflection_cost_of(plan)
        self._cost = 0.0
        self._pending: list[tuple[ev.Event, int]] = []  # each with the metric calls by then
        self._spent = self._spent_by_seed = self._resumed_at = 0
        self._caught_up = self._upgraded = False
        self._before_upgrade: Pool | None = None  # while the events are another release's

    def state(self) -> Any:
        assert self._translator is not None
        return self._translator.state()

    def run(self) -> Result:
        plan = self._plan
        in_step = self.stoppers or plan.workflow.max_live == 1
        self._caller = CallingThread(holding=self._needs_events and bool(in_step))
        details = bool(self.callbacks) or plan.given.track_best_outputs
        job = attrs.evolve(plan.job, hold=self._hold, keeps_details=details)
        return _run_for(self._caller, job, self._follow if self._needs_events else self._wait)

    async def _hold(self, item: Item) -> None:
        """Keep a new item waiting until the stoppers have been asked, before it spends anything."""
        if isinstance(self._plan.workflow, EditSearch) or begins_iteration(item):
            await self._caller.wait_for_turn(item.id)

    @property
    def _needs_events(self) -> bool:
        """Say whether anything needs the events while the run goes on."""
        queues_calls = isinstance(self._plan.workflow, Steered) or not self._plan.given.thread_safe
        return bool(queues_calls or self.callbacks or self.stoppers or self.show or self._own_cost)

    def _wait(self, hosted: HostedRun) -> None:
        self.hosted = hosted
        while self._plan.job.run_dir is not None:
            with contextlib.suppress(TimeoutError):
                hosted.wait(4 * _POLL_SECONDS)
                return
            if self._must_stop() and hosted.result().seed_score is not None:
                hosted.pause()

    def _follow(self, hosted: HostedRun) -> None:
        self.hosted, caller, call_is_due = hosted, self._caller, False
        try:
            self._start()
            for event in hosted.poll():
                if event is not None:
                    self._receive(event)
                    continue
                self._catch_up()
                if call_is_due:  # the events before it have been dispatched
                    caller.run_queued_call()
                elif not caller.has_queued_call:
                    caller.wakeup.wait(_POLL_SECONDS)
                    caller.wakeup.clear()
                call_is_due = caller.has_queued_call
            self._catch_up()
        finally:
            caller.close()
            if self._adapter_state:
                self._adapter_state.save()
        if self._translator and self._translator.live:
            self._translator.finish()

    def _start(self) -> None:
        given, user_data = self._plan.given, self._plan.user_data
        start = {
            "seed_candidate": dict(given.seed_candidate),
            "trainset_size": len(user_data.train),
            "valset_size": len(user_data.val),
            "config": {
                k: getattr(given, k) for k in ("perfect_score", "seed", "track_best_outputs")
            },
        }
        notify(self.callbacks, "optimization_start", **start)

    def _receive(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call):
            self._spent += event.charge
        elif isinstance(event, ev.Ended):
            self._spent += event.abandoned
        elif isinstance(event, ev.Resumed):
            self._resumed_at = event.record
            self._dispatch(live=False)
        if isinstance(event, ev.ModelCalled) and event.request["model"] == "reflection":
            self._cost += event.cost
        if self._is_before_upgrade(event):
            return
        self._pending.append((event, self._spent))
        if isinstance(event, ev.Committed) and event.item == SEED_ITEM:
            self._make_translator(Pool((event.member,)))
        elif isinstance(event, ev.Began) and not event.members[0].provisional:  # a fork
            self._make_translator(Pool(event.members, named_best=event.named_best))
        if self._caught_up:
            self._dispatch(live=True)

    def _is_before_upgrade(self, event: ev.Event) -> bool:
        """Follow only the pool through another release's events, and then start as a fork does."""
        if isinstance(event, ev.Began) and event.release != ev.RELEASE:
            self._before_upgrade = Pool(event.members, named_best=event.named_best)
        if (pool := self._before_upgrade) is None:
            return False
        if isinstance(event, ev.Committed):
            self._before_upgrade = pool.put(event.member)
        elif isinstance(event, ev.Upgraded) and event.release == ev.RELEASE:
            self._upgraded = True
        elif isinstance(event, ev.Resumed) and self._upgraded:
            self._before_upgrade = None
            if pool.confirmed:
                self._make_translator(pool.scored())
        return self._before_upgrade is not None

    def _make_translator(self, scored: Pool) -> None:
        self._spent_by_seed = self._spent
        stoppers = [*self.stoppers, lambda _: self._must_stop()]
        shared = self._plan, scored, self._caller, self.callbacks, stoppers, self.hosted.pause
        if isinstance(self._plan.workflow, EditSearch):
            self._translator = EditTranslator(self._plan.workflow, *shared)
        else:
            self._translator = PaperTranslator(*shared)

    def _catch_up(self) -> None:
        """Dispatch the events so far. Only now is it known which resume is this one."""
        self._caught_up = True
        self._dispatch(live=True)
        if self.show:
            self.show(self._spent)
        if (translator := self._translator) is None:
            return
        in_step = isinstance(translator, PaperTranslator) and self._plan.workflow.max_live == 1
        if not translator.stopped and not in_step and self._must_stop():
            translator.stopped = True
            self.hosted.pause()
        translator.admit()

    def _dispatch(self, *, live: bool) -> None:
        """Dispatch the pending events, once the seed has the scores that gepa's state needs."""
        if (translator := self._translator) is None:
            return
        pending, self._pending = self._pending, []
        for event, spent in pending:
            self._caller.spent = max(spent, self._spent_by_seed)
            if live and not translator.live and event.record >= self._resumed_at:
                translator.go_live()
            translator.see(event)

    def _must_stop(self) -> bool:
        run_dir, cap = self._plan.job.run_dir, self._plan.given.max_reflection_cost
        if self._own_cost and cap is not None and self._cost + self._own_cost() >= cap:
            return True
        return run_dir is not None and (run_dir / _STOP_FILE).exists()


def _callbacks(given: Any) -> list[Any]:
    callbacks = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    for callback in callbacks:
        listens = any(name.startswith("on_") or name == "__getattr__" for name in dir(callback))
        if isinstance(callback, type) or not listens:
            raise ConfigError(
                f"a callback is an object with methods like on_iteration_end, got {callback!r}"
            )
    return callbacks


def _reflection_cost_of(plan: PlannedCall) -> Callable[[], float] | None:
    """Under max_reflection_cost, return a reader of what the user's own objects have spent."""
    given = plan.given
    if given.max_reflection_cost is None:
        return None
    writer: Any = given.reflection_strategy or given.custom_candidate_proposer
    writer = (
        writer
        if hasattr(writer, "total_cost")
        else given.reflection_strategy or given.reflection_lm
    )
    if hasattr(writer, "total_cost") and getattr(writer, "supports_cost_tracking", lambda: True)():
        proposer = getattr(plan.workflow, "proposer", None)
        return lambda: float(getattr(proposer, "strategy", writer).total_cost)
    model = plan.job.models.get("reflection")
    if given.reflection_strategy or model is None or price_of(model) is None:
        raise ConfigError(
            "max_reflection_cost could never be reached, since the cost of a reflection is not "
            "known. Give reflection_lm as Model(name, price=(input, output)), in dollars for a "
            "million tokens, or give the function or reflection_strategy a total_cost attribute "
            "that counts real spending."
        )
    return lambda: 0.0

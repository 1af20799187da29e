"""How a run is doing, folded from its log. The run's own view and `watch` both show this."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from flashevolve import events as ev
from flashevolve._util.text import count
from flashevolve.cli.terminal import duration, score
from flashevolve.history.history import Reader
from flashevolve.history.result_format import ResultFormat
from flashevolve.ledger.state import State, result_of
from flashevolve.log.files import File
from flashevolve.result import Result

# How a run is doing, folded from its log. The run's own view and `watch` both show this.


_RATE_SECONDS = 30.0


@attrs.frozen
class Cap:
    """What is left of one field of `Budget`. Minutes are held in seconds."""

    name: str
    total: float
    left: float


@attrs.frozen
class StageLoad:
    name: str
    working: int
    queued: int
    done: int


@attrs.frozen(kw_only=True)
class RunStatus:
    """How a run stands now. Only the running process knows its `call_ages`.

    `quiet` is the seconds since the last record. `loading` holds until a start or a resume has
    got as far as a call.
    """

    result: Result
    seconds: float
    caps: tuple[Cap, ...]
    tokens_per_second: float
    stages: tuple[StageLoad, ...]
    stale: Counter[str]
    retries: int
    call_ages: Sequence[float] | None
    quiet: float
    loading: bool
    form: ResultFormat = attrs.Factory(ResultFormat)


class Monitor:
    """Follows a run folder's log. It imports none of the run's code."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._file = run_dir, File(run_dir)
        self._reader = Reader(self._file)
        self._replies: deque[tuple[float, int]] = deque()
        self._called = False

    @property
    def state(self) -> State | None:
        return self._reader.state

    def read(self, call_ages: Sequence[float] | None = None) -> RunStatus | None:
        """Catch up with the log. None until it has a record."""
        for event in self._reader.events():
            self._count(event)
        return self._status(self.state, call_ages) if self.state else None

    def _count(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call | ev.Resumed):
            self._called = isinstance(event, ev.Call)
        if isinstance(event, ev.ModelCalled) and (reply := event.reply):
            self._replies.append((event.time, reply.prompt_tokens + reply.completion_tokens))
            while self._replies[0][0] < event.time - _RATE_SECONDS:
                self._replies.popleft()

    def _status(self, state: State, call_ages: Sequence[float] | None) -> RunStatus:
        quiet = 0.0 if state.stopped else self._quiet()
        # The run's clock stands still while a model loads.
        seconds = state.time + (quiet if self._called else max(call_ages or [0.0]))
        recent = sum(tokens for at, tokens in self._replies if at >= seconds - _RATE_SECONDS)
        form, result = ResultFormat.in_notes(state.began.notes), result_of(state, self._run_dir)
        return RunStatus(
            result=form.settled(result) if form.online else result,
            form=form,
            seconds=seconds,
            caps=tuple(_caps(state, seconds)),
            tokens_per_second=recent / min(_RATE_SECONDS, seconds) if seconds else 0.0,
            stages=tuple(_load(state, name) for name in state.stages),
            stale=state.stale.copy(),
            retries=state.retries,
            call_ages=call_ages,
            quiet=quiet,
            loading=not self._called and not call_ages,
        )

    def _quiet(self) -> float:
        try:
            return max(0.0, time.time() - self._file.path.stat().st_mtime)
        except OSError:
            return 0.0


def _caps(state: State, seconds: float) -> Iterator[Cap]:
    budget, spend = state.budget, state.spend
    for name, total, used in (
        ("metric_calls", budget.metric_calls, spend.metric_calls),
        ("tokens", budget.tokens, spend.tokens),
        ("cost", budget.cost, spend.cost),
        ("minutes", budget.minutes and 60 * budget.minutes, seconds),
    ):
        if total:
            yield Cap(name, total, max(0, total - used))


def _load(state: State, stage: str) -> StageLoad:
    running = [live.running for live in state.live.values() if live.item.stage == stage]
    return StageLoad(stage, sum(running), running.count(False), state.successes[stage])


# Puts a run's status into words, for the live view and the plain lines alike.


LOADING = "Getting the model ready. A local one is downloaded on first use."
_VERDICTS = {"accept": "accepted", "repair": "repaired", "discard": "discarded"}


def line(status: RunStatus) -> str:
    if status.loading and status.call_ages is not None:
        return LOADING
    loads = (f"{stage_name(s)} {s.working}+{s.queued}" for s in status.stages)
    parts = [
        scores_so_far(status),
        *map(left, status.caps),
        pace(status),
        calls(status),
        f"stale: {stale(status)}",
        f"working+queued: {', '.join(loads) or 'none'}",
    ]
    return f"{duration(status.seconds)}  {'; '.join(parts)}"


def scores_so_far(status: RunStatus) -> str:
    result = status.result
    which = "online" if status.form.online else "best"
    now, seed = (score(status.form.shown(each)) for each in (result.best_score, result.seed_score))
    scores = f"{which} {now}, seed {seed}"
    best = "scoring the seed" if result.best_score is None else scores
    return f"{best}, {count(result.proposals, 'proposal')}"


def left(cap: Cap) -> str:
    if cap.name == "minutes":
        return f"{duration(cap.left)} of {duration(cap.total)} left"
    if cap.name == "cost":
        return f"cost {cap.left:.4g} of {cap.total:g} left"
    unit = "tokens" if cap.name == "tokens" else "calls"
    return f"{cap.left:,.0f} of {cap.total:,.0f} {unit} left"


def pace(status: RunStatus) -> str:
    retries = "1 retry" if status.retries == 1 else f"{status.retries:,} retries"
    return f"{status.tokens_per_second:,.0f} tokens/s, {retries}"


def calls(status: RunStatus) -> str:
    if status.call_ages is None:
        return f"{status.result.model_calls:,} answered, last record {status.quiet:.0f} s ago"
    return in_flight(status.call_ages)


def in_flight(call_ages: Sequence[float]) -> str:
    return f"{len(call_ages)} in flight, oldest {max(call_ages, default=0):.0f} s"


def stale(status: RunStatus) -> str:
    return ", ".join(f"{status.stale[verdict]:,} {word}" for verdict, word in _VERDICTS.items())


def stage_name(stage: StageLoad) -> str:
    return " ".join(stage.name.split())

"""Shows how a run is doing, on stderr: a live view on a terminal, and plain lines elsewhere.

Both are made from a fold of the run's log, so `watch` shows what the running command does.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import structlog
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from flashevolve import events as ev
from flashevolve._util.text import count, one_line
from flashevolve.cli.terminal import discard, duration, indented, note, printable, score
from flashevolve.errors import FlashEvolveError
from flashevolve.history.edits import EditRecord
from flashevolve.history.history import Reader
from flashevolve.history.result_format import ResultFormat
from flashevolve.ledger.state import State, result_of
from flashevolve.log.files import File
from flashevolve.report.summary import edit_counts, edit_outcome
from flashevolve.result import Result
from flashevolve.runtime.host import HostedRun
from flashevolve.runtime.job import Job

TICK_SECONDS = 0.25
LOADING = "Getting the model ready. A local one is downloaded on first use."

_PLAIN_SECONDS, _RATE_SECONDS = 10, 30.0
_MAX_NOTES = 20
_VERDICTS = {"accept": "accepted", "repair": "repaired", "discard": "discarded"}
_LABEL_WIDTH = 6
_BAR_WIDTHS = range(6, 25)


@attrs.frozen
class Cap:
    """What is left of one field of `Budget`. Minutes are held in seconds."""

    name: str
    total: float
    left: float


@attrs.frozen
class StageCounts:
    name: str
    working: int
    queued: int
    done: int


@attrs.frozen(kw_only=True)
class LiveStatus:
    """How a run stands now. Only the running process knows its `call_ages`.

    `quiet` is the seconds since the last record. `loading` holds until a start or a resume has
    got as far as a call.
    """

    result: Result
    seconds: float
    caps: tuple[Cap, ...]
    tokens_per_second: float
    stages: tuple[StageCounts, ...]
    stale: Counter[str]
    retries: int
    call_ages: Sequence[float] | None
    quiet: float
    loading: bool
    form: ResultFormat
    edits: Sequence[EditRecord]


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

    def read(self, call_ages: Sequence[float] | None = None) -> LiveStatus | None:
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

    def _status(self, state: State, call_ages: Sequence[float] | None) -> LiveStatus:
        quiet = 0.0 if state.stopped else self._quiet()
        # The run's clock stands still while a model loads.
        seconds = state.time + (quiet if self._called else max(call_ages or [0.0]))
        recent = sum(tokens for at, tokens in self._replies if at >= seconds - _RATE_SECONDS)
        form, result = ResultFormat.in_notes(state.began.notes), result_of(state, self._run_dir)
        return LiveStatus(
            result=form.settled(result) if form.online else result,
            form=form,
            edits=self._reader.listing.edits.shown(state),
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


def _load(state: State, stage: str) -> StageCounts:
    running = [live.running for live in state.live.values() if live.item.stage == stage]
    return StageCounts(stage, sum(running), running.count(False), state.successes[stage])


def status_line(status: LiveStatus) -> str:
    if status.loading and status.call_ages is not None:
        return LOADING
    loads = (f"{_stage_name(s)} {s.working}+{s.queued}" for s in status.stages)
    parts = [
        scores_so_far(status),
        *([f"edits: {edit_counts(status.edits)}"] if status.edits else []),
        *map(_left, status.caps),
        _pace(status),
        _calls(status),
        f"stale: {_stale(status)}",
        f"working+queued: {', '.join(loads) or 'none'}",
    ]
    return f"{duration(status.seconds)}  {'; '.join(parts)}"


def scores_so_far(status: LiveStatus) -> str:
    result = status.result
    which = "online" if status.form.online else "best"
    now, seed = (score(status.form.shown(each)) for each in (result.best_score, result.seed_score))
    scores = f"{which} {now}, seed {seed}"
    best = "scoring the seed" if result.best_score is None else scores
    return f"{best}, {count(result.proposals, 'proposal')}"


def _left(cap: Cap) -> str:
    if cap.name == "minutes":
        return f"{duration(cap.left)} of {duration(cap.total)} left"
    if cap.name == "cost":
        return f"cost {cap.left:.4g} of {cap.total:g} left"
    unit = "tokens" if cap.name == "tokens" else "calls"
    return f"{cap.left:,.0f} of {cap.total:,.0f} {unit} left"


def _pace(status: LiveStatus) -> str:
    retries = "1 retry" if status.retries == 1 else f"{status.retries:,} retries"
    return f"{status.tokens_per_second:,.0f} tokens/s, {retries}"


def _calls(status: LiveStatus) -> str:
    if status.call_ages is None:
        return f"{status.result.model_calls:,} answered, last record {status.quiet:.0f} s ago"
    return in_flight(status.call_ages)


def in_flight(call_ages: Sequence[float]) -> str:
    return f"{len(call_ages)} in flight, oldest {max(call_ages, default=0):.0f} s"


def _stale(status: LiveStatus) -> str:
    return ", ".join(f"{status.stale[verdict]:,} {word}" for verdict, word in _VERDICTS.items())


def _stage_name(stage: StageCounts) -> str:
    return " ".join(stage.name.split())


@contextlib.contextmanager
def _live_view() -> Iterator[Callable[[LiveStatus | str], None]]:
    """Open the view, and yield the function that redraws it. Other output appears above it."""
    stream = sys.stderr
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    live = Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop")

    def attempt(write: Callable[[], object]) -> None:
        try:
            write()
        except OSError:  # a run must outlive its terminal
            discard(stream)

    def show(what: LiveStatus | str) -> None:
        view = Text(what) if isinstance(what, str) else render(what, console.width)
        attempt(lambda: live.update(view, refresh=True))

    try:
        attempt(live.start)
        attempt(console.show_cursor)  # or a kill would leave the terminal without one
        yield show
    finally:
        attempt(live.stop)


def render(status: LiveStatus, width: int) -> RenderableType:
    if status.loading and status.call_ages is not None:
        return Text(LOADING)
    facts = Table.grid(padding=(0, 2, 0, 0))
    facts.add_column(style="dim", min_width=_LABEL_WIDTH, no_wrap=True)
    facts.add_row(duration(status.seconds), Text(scores_so_far(status), style="bold"))
    room = width - _LABEL_WIDTH - 4 - max((len(_left(c)) for c in status.caps), default=0)
    for place, cap in enumerate(status.caps):
        facts.add_row("" if place else "budget", _budget_bar(cap, room))
    if status.edits:
        facts.add_row("edits", Text(edit_counts(status.edits)))
    facts.add_row("pace", Text(_pace(status)))
    facts.add_row("calls", Text(_calls(status)))
    facts.add_row("stale", Text(_stale(status)))
    return Group(facts, _stages(status))


def _budget_bar(cap: Cap, room: int) -> RenderableType:
    words = Text(_left(cap))
    if room < _BAR_WIDTHS[0]:
        return words
    row = Table.grid(padding=(0, 2, 0, 0))
    width = min(room, _BAR_WIDTHS[-1])
    row.add_column(width=width)
    bar = ProgressBar(cap.total, cap.left, width, complete_style="cyan", finished_style="cyan")
    row.add_row(bar, words)
    return row


def _stages(status: LiveStatus) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    table.add_column("stage", min_width=8, max_width=20, no_wrap=True, overflow="crop")
    for heading in ("working", "queued", "done"):
        table.add_column(heading, justify="right")
    for stage in status.stages:
        name = Text(printable(_stage_name(stage), sys.stderr))
        numbers = (f"{number:,}" for number in (stage.working, stage.queued, stage.done))
        table.add_row(name, *numbers, style="" if stage.working else "dim")
    return table


class Progress:
    def __init__(self, show: Callable[[LiveStatus | str], None], best: float | None) -> None:
        self._show, self._best = show, best
        # A run that already has a score may have edits too, which are no news.
        self._outcomes: dict[int, str] | None = {} if best is None else None

    def searching(self, status: LiveStatus) -> None:
        result = status.result
        if result.best_score != self._best and not status.form.online:
            self._best = result.best_score
            what = "The seed scores" if self._best == result.seed_score else "New best:"
            note(f"{duration(result.seconds)}  {what} {score(status.form.shown(self._best))}")
        self._announce_edits(status)
        self._show(status)

    def _announce_edits(self, status: LiveStatus) -> None:
        """Name each edit that has been kept or dropped since the last status."""
        settled = [edit for edit in status.edits if edit.status != "waiting"]
        if self._outcomes is None:
            self._outcomes = {edit.id: edit.status for edit in settled}
        for edit in settled:
            if self._outcomes.get(edit.id) != edit.status:
                self._outcomes[edit.id] = edit.status
                when = duration(status.result.seconds)
                note(f"{when}  Edit {edit.status}: {one_line(edit.summary, 80)}")
                note(indented(one_line(edit_outcome(edit), 200), " " * 6))

    def through_scorings(self, jobs: Sequence[Job], runs: Sequence[HostedRun]) -> list[Result]:
        """Wait for runs that only score rows, and count their calls meanwhile."""
        total = sum(job.workflow.stages()[-1].cost for job in jobs)

        def tick() -> None:
            done = sum(each.result().metric_calls for each in runs)
            ages = [age for each in runs for age in each.call_ages()]
            self._show(f"scoring: {done}/{total} calls, {in_flight(ages)}")

        return [wait_ticking(each, tick) for each in runs]


def wait_ticking(run: HostedRun, tick: Callable[[], None]) -> Result:
    while True:
        try:
            result = run.wait(TICK_SECONDS)
        except TimeoutError:
            tick()
            continue
        if result.stop_reason in ("paused", "cancelled"):
            raise StoppedFromOutside(result.stop_reason)
        return result


class StoppedFromOutside(FlashEvolveError):
    """Another process stopped one of a command's runs, so the command starts no more of them."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"another process {reason} the run")
        self.reason = reason


@contextlib.contextmanager
def shown(best: float | None) -> Iterator[Progress]:
    """Show progress while the block runs, and announce each best score other than `best`."""
    if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        with _live_view() as show:
            yield Progress(show, best)
    else:
        yield Progress(_PlainLines(), best)


class _PlainLines:
    """Prints a line now and then, unless it would repeat the last."""

    def __init__(self) -> None:
        self._due, self._last = time.monotonic() + 1, ""

    def __call__(self, what: LiveStatus | str) -> None:
        if time.monotonic() < self._due:
            return
        line = what if isinstance(what, str) else status_line(what)
        if line != self._last:
            self._due, self._last = time.monotonic() + _PLAIN_SECONDS, line
            note(line)


@contextlib.contextmanager
def diagnostics_as_notes() -> Iterator[None]:
    """Show each distinct diagnostic once, with its first `example`, up to a screenful."""
    shown: set[str] = set()

    def show(_: object, __: str, fields: Mapping[str, Any]) -> str:
        where = f" in {fields['stage']}" if "stage" in fields else ""
        cause = f": {fields['cause']}" if "cause" in fields else ""
        text = f"warning: {fields['event']}{where}{cause}"
        is_start_or_stop = "status" in fields  # which the command tells of itself
        if not is_start_or_stop and text not in shown and len(shown) < _MAX_NOTES:
            shown.add(text)
            note(f"{text} For example: {fields['example']}" if "example" in fields else text)
        raise structlog.DropEvent

    structlog.configure(processors=[show])
    try:
        yield
    finally:
        structlog.reset_defaults()

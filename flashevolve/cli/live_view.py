"""The view that is redrawn on a terminal. Only this module imports rich."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from flashevolve.cli import status as status_text
from flashevolve.cli.status import Cap, RunStatus
from flashevolve.cli.terminal import discard, duration, printable

_LABEL_WIDTH = 6
_BAR_WIDTHS = range(6, 25)


@contextlib.contextmanager
def opened() -> Iterator[Callable[[RunStatus | str], None]]:
    """Open the view, and yield the function that redraws it. Other output appears above it."""
    stream = sys.stderr
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    live = Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop")

    def attempt(write: Callable[[], object]) -> None:
        try:
            write()
        except OSError:  # a run must outlive its terminal
            discard(stream)

    def show(what: RunStatus | str) -> None:
        view = Text(what) if isinstance(what, str) else render(what, console.width)
        attempt(lambda: live.update(view, refresh=True))

    try:
        attempt(live.start)
        attempt(console.show_cursor)  # or a kill would leave the terminal without one
        yield show
    finally:
        attempt(live.stop)


def render(status: RunStatus, width: int) -> RenderableType:
    if status.loading and status.call_ages is not None:
        return Text(status_text.LOADING)
    facts = Table.grid(padding=(0, 2, 0, 0))
    facts.add_column(style="dim", min_width=_LABEL_WIDTH, no_wrap=True)
    facts.add_row(duration(status.seconds), Text(status_text.scores_so_far(status), style="bold"))
    room = (
        width - _LABEL_WIDTH - 4 - max((len(status_text.left(c)) for c in status.caps), default=0)
    )
    for place, cap in enumerate(status.caps):
        facts.add_row("" if place else "budget", _budget(cap, room))
    facts.add_row("pace", Text(status_text.pace(status)))
    facts.add_row("calls", Text(status_text.calls(status)))
    facts.add_row("stale", Text(status_text.stale(status)))
    return Group(facts, _stages(status))


def _budget(cap: Cap, room: int) -> RenderableType:
    words = Text(status_text.left(cap))
    if room < _BAR_WIDTHS[0]:
        return words
    row = Table.grid(padding=(0, 2, 0, 0))
    width = min(room, _BAR_WIDTHS[-1])
    row.add_column(width=width)
    bar = ProgressBar(cap.total, cap.left, width, complete_style="cyan", finished_style="cyan")
    row.add_row(bar, words)
    return row


def _stages(status: RunStatus) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    table.add_column("stage", min_width=8, max_width=20, no_wrap=True, overflow="crop")
    for heading in ("working", "queued", "done"):
        table.add_column(heading, justify="right")
    for stage in status.stages:
        name = Text(printable(status_text.stage_name(stage), sys.stderr))
        numbers = (f"{number:,}" for number in (stage.working, stage.queued, stage.done))
        table.add_row(name, *numbers, style="" if stage.working else "dim")
    return table

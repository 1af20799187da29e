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

from flashevolve.cli import phrases
from flashevolve.cli.terminal import discard, duration, printable
from flashevolve.cli.vitals import Cap, Vitals

_LABEL_WIDTH = 6
_BAR_WIDTHS = range(6, 25)


@contextlib.contextmanager
def opened() -> Iterator[Callable[[Vitals | str], None]]:
    """Yields the function that redraws. Whatever is printed meanwhile appears above the view."""
    stream = sys.stderr
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    live = Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop")

    def attempt(write: Callable[[], object]) -> None:
        try:
            write()
        except OSError:  # a run must outlive its terminal
            discard(stream)

    def show(what: Vitals | str) -> None:
        view = Text(what) if isinstance(what, str) else render(what, console.width)
        attempt(lambda: live.update(view, refresh=True))

    try:
        attempt(live.start)
        attempt(console.show_cursor)  # or a kill would leave the terminal without one
        yield show
    finally:
        attempt(live.stop)


def render(vitals: Vitals, width: int) -> RenderableType:
    if vitals.warming and vitals.call_ages is not None:
        return Text(phrases.WARMING)
    facts = Table.grid(padding=(0, 2, 0, 0))
    facts.add_column(style="dim", min_width=_LABEL_WIDTH, no_wrap=True)
    facts.add_row(duration(vitals.seconds), Text(phrases.standing(vitals), style="bold"))
    room = width - _LABEL_WIDTH - 4 - max((len(phrases.left(c)) for c in vitals.caps), default=0)
    for place, cap in enumerate(vitals.caps):
        facts.add_row("" if place else "budget", _budget(cap, room))
    facts.add_row("pace", Text(phrases.pace(vitals)))
    facts.add_row("calls", Text(phrases.calls(vitals)))
    facts.add_row("stale", Text(phrases.stale(vitals)))
    return Group(facts, _stages(vitals))


def _budget(cap: Cap, room: int) -> RenderableType:
    words = Text(phrases.left(cap))
    if room < _BAR_WIDTHS[0]:
        return words
    row = Table.grid(padding=(0, 2, 0, 0))
    width = min(room, _BAR_WIDTHS[-1])
    row.add_column(width=width)
    bar = ProgressBar(cap.total, cap.left, width, complete_style="cyan", finished_style="cyan")
    row.add_row(bar, words)
    return row


def _stages(vitals: Vitals) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    table.add_column("stage", min_width=8, max_width=20, no_wrap=True, overflow="crop")
    for heading in ("working", "queued", "done"):
        table.add_column(heading, justify="right")
    for stage in vitals.stages:
        name = Text(printable(phrases.stage_name(stage), sys.stderr))
        numbers = (f"{number:,}" for number in (stage.working, stage.queued, stage.done))
        table.add_row(name, *numbers, style="" if stage.working else "dim")
    return table

"""A lane for each worker of each stage, under the number of calls in flight."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from flashevolve._util import text
from flashevolve.report import axes
from flashevolve.report.activity import Interval, Span, coverage, depths
from flashevolve.report.markup import Content, Html, note, tag
from flashevolve.report.run import Run

_BYTES_A_BAR = 400
_MAX_LANES = 48
_COLUMNS = 600
_COLOURS = 6
_SHADES = 8


def timeline(run: Run, x: axes.Axis, stages: Sequence[str], room: int) -> Iterator[Content]:
    """Draw a run's lanes. `x` and `stages` are the whole page's, so that runs compare."""
    activity, seconds = run.activity, run.result.seconds
    if not activity.spans:
        yield note("No stage has started yet.")
        return
    detailed = len(activity.spans) * _BYTES_A_BAR <= room
    kept = productive_items(run)
    # Without detail a bar takes about 20 bytes, so this many fit in each lane.
    columns = max(10, min(_COLUMNS, room // (20 * len(activity.workers) * _MAX_LANES)))
    rows = [_in_flight(run, x)]
    for stage in activity.stages:
        spans = [s for s in activity.spans if s.stage == stage and s.worker < _MAX_LANES]
        lanes = min(activity.workers[stage], _MAX_LANES)
        bars = _bars(run, spans, x, lanes, kept) if detailed else _bands(spans, x, lanes, columns)
        busy = text.share(sum(end - start for start, end in activity.busy(stage)), seconds)
        facts = f"{text.count(activity.workers[stage], 'worker')} · busy {busy}"
        height = max(26, min(6 * lanes, 72 + lanes))
        rows.append(
            _row(run, stage, facts, x, height, tag(f"g.c{stages.index(stage) % _COLOURS}", bars))
        )
    yield tag("figure.card.timeline", rows, tag("div"), axes.ruler(x))
    yield note(" ".join(_notes(run, detailed)))


def productive_items(run: Run) -> set[int]:
    """Return the items that became members or did their job, and those that led to them."""
    kept: set[int] = set()
    unvisited = [story.item for story in run.stories.values() if story.fate in ("accepted", "done")]
    while unvisited:
        if (item := unvisited.pop()) not in kept:
            kept.add(item)
            story = run.stories[item]
            unvisited += story.sources + ([] if story.origin is None else [story.origin])
    return kept


def _notes(run: Run, detailed: bool) -> Iterator[str]:
    overlap = text.share(run.activity.overlap(), run.result.seconds)
    yield f"Two or more stages worked at once for {overlap} of the time. Blank space is idle."
    if detailed:
        yield "Solid bars led to a member of the pool or to evidence; pale ones did not."
    else:
        total = text.count(len(run.activity.spans), "bar")
        yield f"Left out: the {total}, too many to draw. A stronger colour is a busier worker."
    if max(run.activity.workers.values()) > _MAX_LANES:
        yield f"Left out: each stage's workers after the first {_MAX_LANES}."
    if run.activity.resumes:
        yield "A dashed line marks a resume."


def _row(run: Run, name: str, facts: str, x: axes.Axis, height: int, marks: Content) -> Content:
    places = dict.fromkeys(x.at(time) for time in run.activity.resumes)
    resumes = (tag("line.resume", x1=at, x2=at, y1=0, y2="100%") for at in places)
    label = f"{name}: {facts}"
    return (
        tag("div.stage", tag("b", name), tag("span", facts)),
        tag(
            "svg.lanes",
            axes.grid_lines(x),
            marks,
            resumes,
            height=height,
            role="img",
            aria_label=label,
        ),
    )


def _bars(
    run: Run, spans: Sequence[Span], x: axes.Axis, lanes: int, kept: set[int]
) -> Iterator[Html]:
    for span in spans:
        took = f"{text.duration(span.end - span.start)} from {text.duration(span.start)}"
        yield tag(
            "rect.bar" + ".pale" * (span.item not in kept),
            tag("title", f"item {span.item}, {took}: {run.stories[span.item].fate}"),
            x=x.at(span.start),
            width=f"{max(0.12, x.place(span.end - span.start) - 0.1):.2f}%",
            y=f"{100 * (span.worker + 0.1) / lanes:.2f}%",
            height=f"{80 / lanes:.2f}%",
        )


def _bands(spans: Sequence[Span], x: axes.Axis, lanes: int, columns: int) -> Html:
    by_worker: defaultdict[int, list[Interval]] = defaultdict(list)
    for span in spans:
        by_worker[span.worker].append((span.start, span.end))
    strokes: defaultdict[int, list[str]] = defaultdict(list)
    for worker, intervals in by_worker.items():
        y, done = f"{100 * (worker + 0.5) / lanes:.1f}", 0
        shades = (_shade(busy) for busy in coverage(intervals, x.high, columns))
        for shade, stretch in itertools.groupby(shades):
            start, done = done, done + len(list(stretch))
            strokes[shade].append(f"M{100 * start / columns:.2f} {y}H{100 * done / columns:.2f}")
    width = f"{80 / lanes:.2f}"
    return axes.stretched(
        tag("path.band", d="".join(path), stroke_width=width, opacity=shade / _SHADES)
        for shade, path in strokes.items()
        if shade
    )


def _shade(busy: float) -> int:
    """Pick a shade for a share of busy time. Only no work at all is blank."""
    return max(round(busy * _SHADES), 1) if busy > 0 else 0


def _in_flight(run: Run, x: axes.Axis) -> Content:
    means = coverage(run.activity.calls, x.high, _COLUMNS)
    # Times are logged rounded, so a call may seem to start just before the last one ended.
    lasting = (depth for start, end, depth in depths(run.activity.calls) if end - start > 0.002)
    peak = max(lasting, default=0)
    top = max(means) or 1
    steps = (
        f"V{100 - 94 * mean / top:.0f}H{100 * (column + 1) / _COLUMNS:.2f}"
        for column, mean in enumerate(means)
    )
    area = axes.stretched(tag("path.load", d=f"M0 100{''.join(steps)}V100Z"))
    return _row(run, "calls", f"up to {max(peak, round(max(means))):,} in flight", x, 40, area)

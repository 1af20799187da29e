"""Works out where the marks of the report's charts go. The templates draw them.

Places are percentages of a plot's width and height, so that a plot stretches and its text does not.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import attrs

from flashevolve._util import text as words
from flashevolve.pool import Member
from flashevolve.report.run import Interval, Point, RunRecord, Span, depths

MAX_LANES = 48

_TICKS = 5
_MAX_DOTS = 1200
_COLUMNS, _SHADES = 600, 8
_BYTES_A_BAR, _BYTES_A_STROKE = 400, 20


@attrs.frozen
class Axis:
    """A scale from `low` at 0% to `high` at 100%. A vertical one has the larger as `low`."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def at(self, value: float) -> str:
        return f"{self.place(value):g}%"


def amount_axis(most: float) -> Axis:
    most = most or 1
    return Axis(0, most, [(value, words.short(value)) for value in _round_values(0, most, least=1)])


def time_axis(seconds: float) -> Axis:
    seconds = seconds or 1
    size, unit = (3600, "h") if seconds > 14_400 else (60, "min") if seconds > 240 else (1, "s")
    values = _round_values(0, seconds / size)
    return Axis(0, seconds, [(v * size, f"{v:g} {unit}" if v else "0") for v in values])


def score_axis(scores: Sequence[float], shown: Callable[[float], float] = float) -> Axis:
    """Make a vertical axis with better scores higher up, labelled on the user's scale."""
    low, high = min(scores), max(scores)
    pad = max((high - low) * 0.12, abs(high) * 1e-4) if high > low else abs(high) * 0.1 or 0.1
    zero, unit = shown(0), shown(1) - shown(0)
    labels = _round_values(*sorted((zero + unit * (low - pad), zero + unit * (high + pad))))
    return Axis(high + pad, low - pad, [((each - zero) / unit, f"{each:.5g}") for each in labels])


def _round_values(low: float, high: float, least: float = 1e-12) -> list[float]:
    rough = max((high - low) / _TICKS, least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def interval_axis(low: float, high: float) -> Axis:
    """Make a scale that holds an interval and zero."""
    low, high = min(0.0, low, high), max(0.0, low, high)
    pad = (high - low) / 6 or 1
    return Axis(low - pad, high + pad)


# The best score so far


class Curve(NamedTuple):
    """One run's line, and its dots. Each dot has its place on the x axis, and whether it leads."""

    path: str
    dots: list[tuple[Point, float, bool]]


def curve(run: RunRecord, measure: str, x: Axis, y: Axis, runs: int) -> Curve:
    """Plot a run's scores against "seconds" or "tokens", with its share of the page's dots."""
    leaders = run.points if run.form.online else _records(run.points)
    places = [(x.place(getattr(p, measure)), y.place(p.member.mean)) for p in leaders]
    steps = dict.fromkeys(f"H{across}V{down}" for across, down in places)
    path = "M{} {}".format(*places[0]) + f"{''.join(steps)}H{x.place(getattr(run.result, measure))}"
    stride = 1 + (len(run.points) - 1) // max(1, _MAX_DOTS // runs)
    serials = {point.member.serial for point in leaders}
    dots = [(p, getattr(p, measure), p.member.serial in serials) for p in run.points[::stride]]
    return Curve(path, dots)


def has_too_many_dots(runs: Sequence[RunRecord]) -> bool:
    return any(len(run.points) > _MAX_DOTS // len(runs) for run in runs)


def _records(points: Sequence[Point]) -> list[Point]:
    """Return the points that beat all before them."""
    kept: list[Point] = []
    for point in points:
        if not kept or point.member.mean > kept[-1].member.mean:
            kept.append(point)
    return kept


# The family tree


class Tree(NamedTuple):
    """The members' places by serial, and a path from each parent with its child's serial."""

    x: Axis
    y: Axis
    places: dict[int, tuple[float, float]]
    edges: list[tuple[str, int]]


def tree(members: Sequence[Member], shown: Callable[[float], float]) -> Tree:
    x = Axis(-0.5, len(members) - 0.5)
    y = score_axis([member.mean for member in members], shown)
    places = {m.serial: (x.place(n), y.place(m.mean)) for n, m in enumerate(members)}
    edges = [
        (_edge(*places[parent], *places[member.serial]), member.serial)
        for member in members
        for parent in member.parents
        if parent in places
    ]
    return Tree(x, y, places, edges)


def _edge(x1: float, y1: float, x2: float, y2: float) -> str:
    middle = round((x1 + x2) / 2, 2)
    return f"M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}"


# The timeline


class Lanes(NamedTuple):
    """One stage's workers. It has `bars` if the page has room for them, and otherwise `bands`.

    The bands are paths by their opacity, which grows with the share of the time that was busy.
    """

    number: int
    busy_seconds: float
    bars: list[Span]
    bands: dict[float, str]


def has_room_for_bars(run: RunRecord, room: int) -> bool:
    return len(run.activity.spans) * _BYTES_A_BAR <= room


def lanes(run: RunRecord, stage: str, x: Axis, room: int) -> Lanes:
    activity = run.activity
    spans = [span for span in activity.spans if span.stage == stage and span.worker < MAX_LANES]
    number = min(activity.workers[stage], MAX_LANES)
    busy = sum(end - start for start, end in activity.busy(stage))
    if has_room_for_bars(run, room):
        return Lanes(number, busy, spans, {})
    strokes = room // (_BYTES_A_STROKE * len(activity.workers) * MAX_LANES)
    return Lanes(number, busy, [], _bands(spans, x, number, max(10, min(_COLUMNS, strokes))))


def _bands(spans: Sequence[Span], x: Axis, lanes: int, columns: int) -> dict[float, str]:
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
    return {shade / _SHADES: "".join(path) for shade, path in strokes.items() if shade}


def _shade(busy: float) -> int:
    """Pick a shade for a share of busy time. Only no work at all is blank."""
    return max(round(busy * _SHADES), 1) if busy > 0 else 0


def in_flight(run: RunRecord, x: Axis) -> tuple[str, int]:
    """Return the outline of the number of calls in flight, and the most that there were."""
    means = coverage(run.activity.calls, x.high, _COLUMNS)
    # Times are logged rounded, so a call may seem to start just before the last one ended.
    lasting = (depth for start, end, depth in depths(run.activity.calls) if end - start > 0.002)
    top = max(means) or 1
    steps = (
        f"V{100 - 94 * mean / top:.0f}H{100 * (column + 1) / _COLUMNS:.2f}"
        for column, mean in enumerate(means)
    )
    return f"M0 100{''.join(steps)}V100Z", max(max(lasting, default=0), round(max(means)))


def coverage(intervals: Iterable[Interval], seconds: float, columns: int) -> list[float]:
    """Return the mean number of intervals that cover each of `columns` stretches of time."""
    width, means = seconds / columns, [0.0] * columns
    for start, end, depth in depths(intervals):
        for column in range(int(start / width), min(int(end / width) + 1, columns)):
            covered = min(end, (column + 1) * width) - max(start, column * width)
            means[column] += depth * covered / width
    return means

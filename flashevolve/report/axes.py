"""Scales and frames for SVG. Places are percentages, so that a plot stretches and text does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from flashevolve._util import text as words
from flashevolve.report.markup import Content, Html, tag

_TICKS = 5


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


def amount_axis(most: float, label: Callable[[float], str] = words.short) -> Axis:
    most = most or 1
    return Axis(0, most, [(value, label(value)) for value in _round_values(0, most, least=1)])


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


def grid_lines(x: Axis) -> Iterator[Html]:
    for value, _ in x.ticks:
        yield tag("line.grid", x1=x.at(value), x2=x.at(value), y1=0, y2="100%")


def ruler(x: Axis) -> Html:
    labels = (tag("text", label, x=x.at(value), y=15) for value, label in x.ticks)
    return tag("svg.ruler", labels, height=20, aria_hidden="true")


def plot(x: Axis, y: Axis, description: str, *marks: Content) -> Html:
    levels = (
        (
            tag("line.grid", x1=0, x2="100%", y1=y.at(value), y2=y.at(value)),
            tag("text.level", label, x=-8, y=y.at(value)),
        )
        for value, label in y.ticks
    )
    area = tag("svg.area", levels, marks, role="img", aria_label=description)
    return tag("div.plot", area, ruler(x))


def stretched(*shapes: Content) -> Html:
    """Wrap paths, which cannot take percentages, in coordinates that run from 0 to 100."""
    return tag("svg", shapes, viewBox="0 0 100 100", preserveAspectRatio="none")


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    """Draw a legend from pairs of a swatch's classes and its meaning."""
    return tag("p.legend", (tag("span", tag(f"i.{kind}"), text) for kind, text in entries))

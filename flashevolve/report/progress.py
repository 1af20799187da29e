"""The best validation score so far, against time and against tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from flashevolve._util import text
from flashevolve.report import axes
from flashevolve.report.markup import Content, Html, note, tag
from flashevolve.report.run import Point, Run

_COLOURS, _DASHES = 6, 3
_MAX_DOTS = 1200

Measure = Callable[[Point], float]


def series(index: int) -> str:
    """Return the CSS classes that tell one run from another."""
    return f"c{index % _COLOURS}.dash{index // _COLOURS % _DASHES}"


def progress(runs: Sequence[Run]) -> Iterator[Content]:
    scores = [point.member.mean for run in runs for point in run.points]
    if not scores:
        yield note("Nothing has a full validation score yet.")
        return
    scales = {run.result_format.score_range for run in runs}
    y = axes.score_axis(scores, runs[0].result_format.shown if len(scales) == 1 else float)
    seconds, tokens = [r.result.seconds for r in runs], [r.result.tokens for r in runs]
    by_time = _lines(runs, axes.time_axis(max(seconds)), y, lambda p: p.seconds, seconds)
    by_tokens = _lines(runs, axes.amount_axis(max(tokens)), y, lambda p: p.tokens, tokens)
    yield tag(
        "div.pair",
        tag("figure.card", tag("figcaption", "Against running time"), by_time),
        tag(
            "figure.card",
            tag("figcaption", "Against tokens"),
            by_tokens if any(tokens) else note("No tokens were logged."),
        ),
    )
    if len(runs) > 1:
        yield axes.legend((f"stroke.{series(n)}", run.name) for n, run in enumerate(runs))
    yield from _caveats(runs)


def _caveats(runs: Sequence[Run]) -> Iterator[Html]:
    scored = [run for run in runs if run.points]
    if any(
        (r.rows, len(r.seed.scores)) != (scored[0].rows, len(scored[0].seed.scores)) for r in scored
    ):
        yield tag("p.warning", "These runs have different validation rows, so compare with care.")
    if any(run.result_format.online for run in runs):
        yield note("An online run's line is its mean over all the rows so far.")
    if any(len(run.points) > _MAX_DOTS // len(runs) for run in runs):
        yield note("Left out: some of the dots. The lines take in every member.")


def records(points: Sequence[Point]) -> list[Point]:
    """Return the points that beat all before them."""
    kept: list[Point] = []
    for point in points:
        if not kept or point.member.mean > kept[-1].member.mean:
            kept.append(point)
    return kept


def _lines(
    runs: Sequence[Run], x: axes.Axis, y: axes.Axis, measure: Measure, ends: Sequence[float]
) -> Html:
    marks = []
    for index, (run, end) in enumerate(zip(runs, ends, strict=True)):
        if not (best := run.points if run.result_format.online else records(run.points)):
            continue
        steps = [f"H{x.place(measure(p))}V{y.place(p.member.mean)}" for p in best]
        start = f"M{x.place(measure(best[0]))} {y.place(best[0].member.mean)}"
        line = tag("path.line", d=f"{start}{''.join(dict.fromkeys(steps))}H{x.place(end)}")
        stride = 1 + (len(run.points) - 1) // max(1, _MAX_DOTS // len(runs))
        leaders = {point.member.serial for point in best}
        dots = (
            tag(
                "circle.dot" + ".minor" * (point.member.serial not in leaders),
                tag("title", _tip(run, point)),
                cx=x.at(measure(point)),
                cy=y.at(point.member.mean),
                r=3.5,
            )
            for point in run.points[::stride]
        )
        marks.append(tag(f"g.{series(index)}", axes.stretched(line), dots))
    return axes.plot(x, y, "The best validation score so far", marks)


def _tip(run: Run, point: Point) -> str:
    when = f"{text.duration(point.seconds)} and {text.count(point.tokens, 'token')}"
    member = f"member {point.member.serial}: {run.shown(point.member.mean)}"
    return f"{run.name}, {member} after {when}"

"""Draws the decision that opens a report, and the evidence for it."""

from __future__ import annotations

from collections.abc import Iterator

from flashevolve._util import text as words
from flashevolve._util.text import clip
from flashevolve.history.result_format import why_stopped
from flashevolve.report.axes import Axis
from flashevolve.report.diffs import diff
from flashevolve.report.examples import worse_rows
from flashevolve.report.markup import Content, Html, fitting, note, table, tag
from flashevolve.report.run import Run
from flashevolve.scoring.decision import Decision, Lesson, lessons_of, price_of_winning

_MAX_LESSONS, _MAX_LESSON, _MAX_DETAIL = 100, 600, 600


def tone(decided: Decision) -> str:
    """Return the CSS class that colours a decision."""
    found = decided.comparison
    if decided.action == "undecided" or found is None:
        return "plain"
    return "unsure" if not found.is_clear else "good" if found.gain > 0 else "bad"


def decision_card(run: Run) -> Html:
    decided, form = run.decision, run.result_format
    text = tag("p.headline", decided.headline), tag("p", decided.reason)
    found, facts = decided.comparison, {}
    picture = _error_bar(*map(form.shown_change, (found.gain, *found.interval))) if found else None
    if run.best is not run.seed:
        facts = price_of_winning(run.seed.artifact, run.best.artifact, run.held_out)
        if run.held_out and found:
            facts["Rows"] = f"{len(found.fixed):,} got better and {len(found.broken):,} got worse"
    if form.score_range:
        facts["Scale"] = "from {:g}, the worst, to {:g}".format(*form.score_range)
    if (reason := run.result.stop_reason) not in (None, "error") and run.result.detail:
        facts["Stopped"] = clip(why_stopped(str(reason), run.result.detail), _MAX_DETAIL)
    listed = tag("dl.facts", ((tag("dt", name), tag("dd", fact)) for name, fact in facts.items()))
    return tag(f"div.card.verdict.{tone(decided)}", text, picture, listed if facts else None)


def evidence(run: Run, room: int) -> Iterator[Content]:
    """Yield the rows that got worse, what each lesson earned, and the diff against the seed."""
    yield worse_rows(run, room)
    if lessons := lessons_of(run.best, run.seed, run.result_format):
        reach = max(abs(end) for each in lessons for end in each.interval) or 1
        rows = (_lesson(each, Axis(-reach, reach), run) for each in lessons[:_MAX_LESSONS])
        rest = len(lessons) - _MAX_LESSONS
        yield tag(
            "div.card.lessons",
            table(("Lesson", "", "Earned", "95% interval"), rows, labels=2),
            note(
                "The search estimated these on its own rows. A grey one may have earned nothing.",
                f" Left out: {words.count(rest, 'more lesson')}." if rest > 0 else None,
            ),
        )
    if run.best is not run.seed:
        yield from fitting([_change(run)], room)


def _change(run: Run) -> Html:
    changed = diff(run.seed.artifact, run.best.artifact)
    return tag("div.card.change", tag("p.caption", "What changed from the seed"), changed)


def _lesson(lesson: Lesson, x: Axis, run: Run) -> list[Content]:
    low, high = lesson.interval
    helps = lesson.gain * run.result_format.shown_change(1) > 0
    colour = "other" if not lesson.is_clear else "good" if helps else "bad"
    picture = tag(
        f"svg.earned.{colour}",
        tag("line.reach", x1=x.at(low), x2=x.at(high), y1=8, y2=8),
        tag("line.resume", x1=x.at(0), x2=x.at(0), y1=0, y2=16),
        tag("circle.dot", cx=x.at(lesson.gain), cy=8, r=4),
        aria_hidden="true",
    )
    where = tag("p.component", lesson.component) if len(run.best.artifact) > 1 else None
    interval = f"{words.gain(low)} to {words.gain(high)}"
    return [(where, clip(lesson.wording, _MAX_LESSON)), picture, words.gain(lesson.gain), interval]


def _error_bar(gain: float, *ends: float) -> Html:
    """Draw the interval beside the line of no change."""
    low, high = min(0.0, *ends), max(0.0, *ends)
    pad = (high - low) / 6 or 1
    x = Axis(low - pad, high + pad)
    return tag(
        "svg.whisker",
        tag("line.grid", x1=0, x2="100%", y1=26, y2=26),
        tag("line.reach", x1=x.at(min(ends)), x2=x.at(max(ends)), y1=26, y2=26),
        tag("line.resume", x1=x.at(0), x2=x.at(0), y1=17, y2=36),
        tag("circle.dot", cx=x.at(gain), cy=26, r=6),
        tag("text", words.gain(gain), x=x.at(gain), y=13),
        tag("text", "no change", x=x.at(0), y=49),
        height=52,
        aria_hidden="true",
    )

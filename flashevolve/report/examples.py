"""Lists the rows on which the winner scores above or below the seed."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from flashevolve import events as ev
from flashevolve._util import text as words
from flashevolve._util.text import clip
from flashevolve.history.result_format import ResultFormat
from flashevolve.pool import Member
from flashevolve.report.markup import Content, Html, fitting, note, tag, text_block
from flashevolve.report.run import Run
from flashevolve.rows.row import shown_input
from flashevolve.scoring import statistics
from flashevolve.scoring.held_out import reply_to
from flashevolve.values import Json

_MAX_ROWS, _MAX_IN_SUMMARY = 100, 3  # in each list
_MAX_TEXT = 2_000  # characters


@attrs.frozen
class _Side:
    """A scored member, and the replies that it got, by the last message of the request."""

    member: Member
    replies: dict[str, set[str]]

    def reply(self, number: int, row: Json) -> str | None:
        """Return the row's reply, or None if rows with the same input got different ones."""
        if (kept := reply_to(self.member, number)) is not None:
            return kept
        found = self.replies.get(_field(row, "input") or "", set())
        return next(iter(found)) if len(found) == 1 else None


@attrs.frozen
class _Pair:
    """The seed and the winner, scored on the same rows."""

    rows: Sequence[Json]
    seed: _Side
    best: _Side
    form: ResultFormat


def examples(run: Run, room: int) -> Iterator[Content]:
    if run.best is run.seed or run.seed.provisional:
        yield note(f"The seed is {'not scored yet' if run.seed.provisional else 'still the best'}.")
        return
    if run.scorings:
        yield _comparison("Held-out rows", _held_out(run), room // 2)
    shared = run.seed.scores.keys() & run.best.scores.keys()
    if run.result_format.online or run.best.provisional or not shared:
        yield note("The seed and the newest member share no validation rows.")
        return
    pair = _Pair(run.rows, _side(run, run.seed), _side(run, run.best), run.result_format)
    yield _comparison("Validation rows", pair, room // 2)


def worse_rows(run: Run, room: int) -> Html | None:
    """List the few held-out rows that fell the most, for the summary."""
    if not run.held_out or not (broken := run.held_out.comparison.broken):
        return None
    pair = _held_out(run)
    shown = fitting((_example(number, pair) for number in broken[:_MAX_IN_SUMMARY]), room)
    more = f"the worst {len(shown)} of {len(broken):,}; see Examples" * (len(broken) > len(shown))
    heading = tag("p.heading", tag("b", "Held-out rows that got worse"), tag("span.aside", more))
    return tag("div.card.list.worse", heading, tag("div.body", shown))


def _held_out(run: Run) -> _Pair:
    seed, best = run.scorings
    return _Pair(best.rows, _side(seed, seed.best), _side(best, best.best), run.result_format)


def _side(run: Run, member: Member) -> _Side:
    replies = defaultdict(set)
    for call in run.validations.get(member.serial, ()):
        if isinstance(call, ev.ModelCalled) and call.reply and call.request["messages"]:
            replies[_text(call.request["messages"][-1].get("content"))].add(call.reply.text)
    return _Side(member, replies)


def _comparison(title: str, pair: _Pair, room: int) -> Html:
    found = statistics.compare(pair.seed.member.scores, pair.best.member.scores)
    same = found.rows - len(found.fixed) - len(found.broken)
    counts = f"{len(found.fixed):,} fixed, {len(found.broken):,} broken, {same:,} unchanged"
    lists = (
        _listing(name, numbers, pair, room // 2)
        for name, numbers in (("broken", found.broken), ("fixed", found.fixed))
        if numbers
    )
    has_text = any(_field(row, "input") is not None for row in pair.rows)
    return tag(
        "div.card.list",
        tag("p.heading", tag("b", title), tag("span.aside", counts)),
        lists,
        None if has_text else tag("div.body", note("This workflow does not log its rows' text.")),
    )


def _listing(name: str, numbers: Sequence[int], pair: _Pair, room: int) -> Html:
    shown = fitting((_example(number, pair) for number in numbers[:_MAX_ROWS]), room)
    rest = len(numbers) - len(shown)
    left_out = note(f"Left out: {words.count(rest, 'more row')}.") if rest else None
    return tag(
        "details",
        tag("summary", tag(f"span.badge.{name}", name), words.count(len(numbers), "row")),
        tag("div.body", shown, left_out),
        open="" if len(numbers) <= 5 else None,
    )


def _example(number: int, pair: _Pair) -> Html:
    row: Json = pair.rows[number] if 0 <= number < len(pair.rows) else None
    asked, expected = _field(row, "input"), _field(row, "answer")
    asked = None if asked is None else shown_input({**row, "input": asked})
    title = f"Row {number}" + (f" · expected: {clip(expected, 200)}" if expected else "")
    cells = [_cell(title, asked)]
    for who, side in (("Seed", pair.seed), ("Winner", pair.best)):
        label = f"{who} scored {pair.form.shown(side.member.scores[number]):.4g}"
        feedback = reply_to(side.member, number, "feedback")
        cells.append(_cell(label, side.reply(number, row), feedback))
    return tag("div.example", cells)


def _cell(label: str, text: str | None, feedback: str | None = None) -> Html:
    block = None if text is None else text_block(clip(text, _MAX_TEXT))
    return tag(
        "div", note(label), block, note(clip(feedback, _MAX_TEXT // 4)) if feedback else None
    )


def _field(row: Json, name: str) -> str | None:
    return _text(row[name]) if isinstance(row, dict) and name in row else None


def _text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

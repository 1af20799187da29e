"""Renders the report: one page, with no scripts and nothing to fetch.

The templates hold all the markup and wording, and escape every value. This module gives them what
is too long to work out in place: diffs, the order of the lists, and what fits on the page.
"""

from __future__ import annotations

import base64
import difflib
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from flashevolve._util import text as words
from flashevolve.history.result_format import is_unscored, why_stopped
from flashevolve.history.stories import Story
from flashevolve.pool import Member
from flashevolve.report import charts, summary
from flashevolve.report.run import RunRecord
from flashevolve.rows.row import shown_input
from flashevolve.scoring import held_out, statistics
from flashevolve.scoring.decision import Decision, length
from flashevolve.values import Json

HEADER = '<!doctype html>\n<html lang="en" data-generator="flashevolve report">\n'
"""How every page opens, by which a later report knows that it may replace the file."""

_ROOM = 1_500_000  # bytes, for each of the sections that grow with the runs
_CONTEXT = 2  # lines around a change
_MAX_LINES = 200  # of one change
_MAX_WORDS, _MAX_CHARACTERS = 1_500, 15_000  # to compare word by word, which is quadratic
_WORD = re.compile(r"\d+\.\d+\s*|\w+\s*|\W\s*")


def page(runs: Sequence[RunRecord]) -> str:
    style = resources.files(__package__).joinpath("templates/style.css").read_text("utf-8")
    scored = [run for run in runs if run.points]
    return HEADER + templates().get_template("page.html").render(
        runs=runs,
        room=_ROOM // len(runs),
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        time_axis=charts.time_axis(max(run.result.seconds for run in runs)),
        stages=list(dict.fromkeys(stage for run in runs for stage in run.activity.stages)),
        scores=[point.member.mean for run in runs for point in run.points],
        share_a_scale=len({run.form.score_range for run in runs}) == 1,
        share_rows=all(_rows_of(run) == _rows_of(scored[0]) for run in scored),
    )


@functools.cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_spelled_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = words.clip, words.duration, words.gain, words.money, words.score, words.short
    environment.filters |= {each.__name__: each for each in formats} | {"number": "{:,}".format}
    functions = (
        words.count, words.share, shown_input, held_out.reply_to, statistics.compare,
        summary.call_notes, summary.edit_counts, summary.edit_outcome,
        badges, diff_lines, fitting, in_order, length, origin, ranked_members, ranked_repairs,
        setting, status, tables_in, tone,
    )  # fmt: skip
    environment.globals |= {each.__name__: each for each in functions} | {"charts": charts}
    return environment


def _spelled_out(value: object) -> object:
    """Make control characters visible in any text but markup, which has been through here."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return words.visible(str(value)) if is_text else value


def fitting(room: int, render: Callable[..., str], values: Iterable[Any], *more: Any) -> list[str]:
    """Render the first values with a macro, up to `room` bytes, without rendering the rest."""
    kept = []
    for value in values:
        room -= len((part := render(value, *more)).encode())
        if room < 0:
            break
        kept.append(part)
    return kept


def in_order(entries: Sequence[str], keys: Iterable[int]) -> list[str]:
    """Sort the entries that fitted by the keys of their values."""
    return [entry for _, entry in sorted(zip(keys, entries, strict=False))]


def _rows_of(run: RunRecord) -> tuple[list[Json], int]:
    return run.rows, len(run.seed.scores)


def status(run: RunRecord) -> str:
    if (reason := run.result.stop_reason) is None:
        return "Still running" if run.status == "running" else "Killed, and can be resumed"
    return why_stopped(reason).capitalize()


def setting(run: RunRecord) -> str:
    """Name the run's workflow, staleness policy, models and status in one line."""
    workflow = run.began.workflow if isinstance(run.began.workflow, dict) else {}
    policy = _class_name(workflow.get("staleness"))
    sources = (model.get("source") for model in run.models.values())
    names = dict.fromkeys(source for source in sources if isinstance(source, str))
    facts = [_class_name(workflow), policy and f"staleness: {policy}", *names, status(run)]
    return " · ".join(filter(None, facts))


def _class_name(described: Json) -> str:
    name = described.get("@type", "") if isinstance(described, dict) else ""
    return str(name).rpartition(":")[2].rpartition(".")[2]


def tone(decided: Decision) -> str:
    """Return the CSS class that colours a decision."""
    found = decided.comparison
    if decided.action == "undecided" or found is None:
        return "plain"
    if decided.action == "ship":
        return "good"
    return "unsure" if not found.is_clear else "good" if found.gain > 0 else "bad"


class OwnTable(NamedTuple):
    """A list of records from an algorithm's summary. Its first `labels` columns hold text."""

    name: str
    columns: list[str]
    labels: int
    records: list[dict[str, Json]]


def tables_in(fields: dict[str, Json]) -> Iterator[OwnTable]:
    for name, value in fields.items():
        if isinstance(value, list) and {dict} == set(map(type, value)):
            labels = [key for key, cell in value[0].items() if isinstance(cell, str)]
            yield OwnTable(name, list(dict.fromkeys([*labels, *value[0]])), len(labels), value)


def ranked_members(run: RunRecord) -> list[Member]:
    """Order the members as they get room: the winner's line, and then the top scores."""
    line = run.ancestry
    return sorted(run.checkpoints(), key=lambda m: (m.serial not in line, m.provisional, -m.mean))


def origin(member: Member, run: RunRecord) -> Iterator[str]:
    """Yield the facts of where a checkpoint came from, and how it compares with its parents."""
    parents = [run.members[serial] for serial in member.parents if serial in run.members]
    if parents:
        yield f"from {' and '.join(str(parent.serial) for parent in parents)}"
    if member.parents != run.members[member.serial].parents:
        yield words.count(member.serial - member.parents[0], "amendment")
    if is_unscored(member):
        yield "not scored"
    elif member.provisional or run.form.online:
        yield f"scored on {words.count(len(member.scores), 'row')}"
    elif full := [parent.mean for parent in parents if not parent.provisional]:
        yield words.gain(run.form.shown_change(member.mean - max(full)))
    if member.serial in run.items:
        yield f"item {run.items[member.serial]}"


def badges(member: Member, run: RunRecord) -> Iterator[str]:
    story = run.stories.get(run.items.get(member.serial, -1))
    if member.serial == run.seed.serial:
        yield "seed"
    elif story is None:
        yield "inherited"
    elif story.sources:
        yield "repair"
    if member.serial not in run.result.pool:
        yield "retracted"
    elif member.provisional and not is_unscored(member):
        yield "provisional"
    elif member.serial == run.best.serial and not (member.provisional or run.form.online):
        yield "best"


def ranked_repairs(run: RunRecord) -> list[Story]:
    """Order the repairs as they get room: the winner's line, and then other members."""
    repairs = (story for story in run.stories.values() if story.sources)
    return sorted(repairs, key=lambda s: (s.member not in run.ancestry, s.member is None))


class DiffLine(NamedTuple):
    """A line that is the `same`, `del`eted or `ins`erted, or a note on lines to `skip`.

    An `edited` line has `parts` in place of a text: its words, as lines of the first three kinds.
    """

    kind: str
    text: str = ""
    parts: Sequence[DiffLine] = ()


def diff_lines(before: str | None, after: str | None) -> list[DiffLine]:
    """Compare two texts by line, and by word within lines that are alike."""
    old, new = ([] if text is None else text.split("\n") for text in (before, after))
    lines: list[DiffLine] = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind == "equal":
            lines += _unchanged(old[a:b])
        elif kind == "replace" and (parts := _by_word("\n".join(old[a:b]), "\n".join(new[c:d]))):
            lines.append(DiffLine("edited", parts=parts))
        else:
            lines += [*_whole("del", old[a:b]), *_whole("ins", new[c:d])]
    return lines


def _unchanged(texts: Sequence[str]) -> list[DiffLine]:
    lines = [DiffLine("same", text) for text in texts]
    if (hidden := len(lines) - 2 * _CONTEXT) > 1:
        lines[_CONTEXT:-_CONTEXT] = [DiffLine("skip", words.count(hidden, "unchanged line"))]
    return lines


def _whole(kind: str, texts: Sequence[str]) -> Iterator[DiffLine]:
    yield from (DiffLine(kind, text) for text in texts[:_MAX_LINES])
    if len(texts) > _MAX_LINES:
        yield DiffLine("skip", f"{words.count(len(texts) - _MAX_LINES, 'more line')} left out")


def _by_word(before: str, after: str) -> list[DiffLine]:
    """Mark the changed words, or return nothing if the texts are too long or too unlike."""
    if max(len(before), len(after)) > _MAX_CHARACTERS:
        return []
    old, new = _WORD.findall(before), _WORD.findall(after)
    matcher = difflib.SequenceMatcher(None, old, new)
    if max(len(old), len(new)) > _MAX_WORDS or matcher.ratio() < 0.5:
        return []
    parts = []
    for kind, a, b, c, d in matcher.get_opcodes():
        gone, come = "".join(old[a:b]), "".join(new[c:d])
        changed = [DiffLine("del", gone), DiffLine("ins", come)]
        parts += [DiffLine("same", gone)] if kind == "equal" else changed
    return [part for part in parts if part.text]

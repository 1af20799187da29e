"""Lays a run's summary out for a terminal, in tables that other commands' summaries use too."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import pkgutil
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from flashevolve._util import registry
from flashevolve._util.text import clip_end, count, money, one_line
from flashevolve.algorithm import algorithm_of
from flashevolve.budget import Budget
from flashevolve.cli.command import Answer, Command
from flashevolve.cli.terminal import duration, indented, score
from flashevolve.errors import ConfigError, FlashEvolveError
from flashevolve.history.edits import EditRecord
from flashevolve.history.history import History, entries_of
from flashevolve.history.result_format import RunInfo, is_unscored, online_scores, why_stopped
from flashevolve.pool import Artifact
from flashevolve.report import exports
from flashevolve.report.summary import (
    Line,
    RunSummary,
    asked,
    call_notes,
    edit_counts,
    labelled,
    totals,
)
from flashevolve.result import Result
from flashevolve.scoring import held_out
from flashevolve.scoring.held_out import HeldOut
from flashevolve.values import Json

__all__ = [
    "Line", "amounts", "artifact_text", "budget_text", "command_of", "is_not_a_search", "labelled",
    "of_recorded", "of_run", "require_search", "spending", "stop", "table", "totals",
]  # fmt: skip

_LONGEST_TEXT, _EXCERPT = 20_000, 4_000  # characters
_WIDTH, _LABEL_WIDTH = 100, 13
_MOST_WORSE_ROWS, _MOST_EDITS, _MOST_FILES = 5, 12, 6
_CAP_FLAGS = {
    "max_metric_calls": " --max-metric-calls N",
    "max_tokens": " --max-tokens N",
    "max_cost": " --max-cost X",
    "minutes": " --minutes M",
}


def of_run(
    result: Result,
    notes: Json,
    tested: HeldOut | None = None,
    edits: Sequence[EditRecord] | None = None,
) -> Answer:
    """Summarize a run, or let the command that its notes name do so.

    Unless `edits` are given, they are read from the run's folder.
    """
    if (command := command_of(notes)) and command.summarize:
        answer: Answer = pkgutil.resolve_name(command.summarize)(result, notes)
        return answer
    if edits is None and result.run_dir:
        with contextlib.suppress(FlashEvolveError):  # a run outlives the moving of its folder
            edits = History(result.run_dir).edits()
    files = exports.existing_files(result, notes)
    summary = RunSummary.of(result, notes, tested, edits or [], files)
    return Answer(_as_text(summary), summary.as_json())


def of_recorded(result: Result, notes: Json, edits: Sequence[EditRecord] | None = None) -> Answer:
    """Summarize a run with the held-out scores that its folder holds."""
    return of_run(result, notes, held_out.recorded(notes, result), edits)


def command_of(notes: Json) -> Command | None:
    """Return the installed command that a run's notes name, if any."""
    name = RunInfo.of(notes).command
    return (
        registry.load("commands", name, hint="")
        if name and name in registry.names("commands")
        else None
    )


def is_not_a_search(notes: Json) -> bool:
    """Say whether a run belongs to a command, such as `eval`, that has no winner."""
    return RunInfo.of(notes).command is not None


def require_search(notes: Json, folder: object) -> None:
    if command := RunInfo.of(notes).command:
        raise ConfigError(
            f"{folder} holds a run of `flashevolve {command}`, which has no winner. "
            "`flashevolve show` prints its result."
        )


def _as_text(summary: RunSummary) -> str:
    result, decided = summary.result, summary.decision
    ending = [
        *_newer(summary),
        *_files(summary.files),
        *spending(result, summary.held_out),
        *stop(result, summary.notes),
    ]
    paragraphs = [
        textwrap.fill(f"{decided.headline}. {decided.reason}", _WIDTH),
        table([*_scores(summary), *summary.evidence(), *_worse_rows(summary), *_edits(summary)]),
        _change(summary),
        "\n".join(summary.own_lines),
        table(ending),
    ]
    return "\n\n".join(filter(None, paragraphs))


def table(lines: Iterable[Line]) -> str:
    return "\n".join(f"{label:{_LABEL_WIDTH}}{text}" for label, text in lines)


def _scores(summary: RunSummary) -> Iterator[Line]:
    result, form = summary.result, summary.form
    if summary.held_out:
        yield (
            "In folds" if summary.held_out.folds else "Held out",
            _held_out(summary.held_out, summary.is_seed),
        )
    best, seed = (score(form.shown(each)) for each in (result.best_score, result.seed_score))
    if result.best_score is None:
        scores = "not scored yet" if result.seed_score is None else f"not scored yet, seed {seed}"
    elif form.online:
        rows = count(len(online_scores(result.pool)), "row")
        scores = f"{best} over {rows}, each scored before it was learned from; {seed} at first"
    else:
        scores = f"{best}, seed {seed}"
    if result.scores_outdated:
        scores += ", in part or whole by the earlier scoring code"
    yield "Online" if form.online else "Validation", scores


def _held_out(tested: HeldOut, is_seed: bool) -> str:
    scores = f"{score(tested.best_score)}, seed {score(tested.seed_score)}, on {tested.rows} rows"
    if is_seed:
        return scores
    noise = "" if tested.comparison.is_clear else ", within noise"
    return f"{scores}: {tested.best_score - tested.seed_score:+.3f} +/- {tested.margin:.3f}{noise}"


def _worse_rows(summary: RunSummary) -> Iterator[Line]:
    worse = summary.held_out.worse if summary.held_out and not summary.is_seed else ()
    texts = [
        f"{each.seed_score:.3g} to {each.best_score:.3g}  {one_line(asked(each.row), 70)}"
        for each in worse
    ]
    return labelled("Worse", _first(texts, _MOST_WORSE_ROWS, "the report"))


def _edits(summary: RunSummary) -> Iterator[Line]:
    if not summary.edits:
        return
    yield "Edits", edit_counts(summary.edits)
    texts = [one_line(edit.summary, _WIDTH - _LABEL_WIDTH) for edit in summary.kept]
    yield from labelled("Kept", _first(texts, _MOST_EDITS, "`flashevolve show`"))


def _first(texts: list[str], most: int, where: str) -> list[str]:
    if len(texts) <= most:
        return texts
    return [*texts[:most], f"and {len(texts) - most:,} more, in {where}"]


def _change(summary: RunSummary) -> str:
    """Show how the winner differs from the seed, in the components that do."""
    seed, best = summary.seed.artifact, summary.result.best
    if summary.is_seed or seed == best:
        return f"{summary.title}: still the seed."
    names = dict.fromkeys([*seed, *best])
    diffs = {name: _diff(seed.get(name, ""), best.get(name, "")) for name in names}
    changed = {name: diff for name, diff in diffs.items() if diff}
    whole = f"flashevolve export {_folder(summary.result)}"
    text = artifact_text(changed, whole, named=len(names) > 1)
    return f"{summary.title}, as a diff against the seed:\n{text}"


def _diff(old: str, new: str) -> str:
    """Return a unified diff's hunks, with one short line of context on each side of a change."""
    before, after = (text.split("\n") if text else [] for text in (old, new))
    lines = itertools.islice(difflib.unified_diff(before, after, n=1, lineterm=""), 2, None)
    return "\n".join(clip_end(line, _WIDTH - 4) if line[0] == " " else line for line in lines)


def artifact_text(artifact: Artifact, whole: str, *, named: bool = False) -> str:
    """Format texts, under their names if they are several. `whole` is where to find one uncut."""

    def shown(text: str) -> str:
        if len(text) <= _LONGEST_TEXT:
            return indented(text)
        more = len(text) - _EXCERPT
        return indented(f"{clip_end(text, _EXCERPT)}\n[and {more:,} more characters; see {whole}]")

    if len(artifact) == 1 and not named:
        return shown(*artifact.values())
    return "\n".join(f"  [{name}]\n{shown(text)}" for name, text in artifact.items())


def _newer(summary: RunSummary) -> Iterator[Line]:
    newest = summary.result.pool.newest
    if newest.serial != summary.winner.serial and is_unscored(newest):
        export = f"flashevolve export {_folder(summary.result)} --member newest"
        yield "Newer", f"member {newest.serial} is not scored yet: {export}"


def _files(files: Sequence[Path]) -> Iterator[Line]:
    names = list(map(str, files))
    if len(names) > _MOST_FILES:
        names[_MOST_FILES - 2 : -1] = [f"and {len(names) - _MOST_FILES + 1:,} more"]
    return labelled("Files", names)


def _folder(result: Result) -> str:
    return shlex.quote(str(result.run_dir))


def spending(result: Result, tested: HeldOut | None = None) -> Iterator[Line]:
    """Yield lines on what a run spent, what caching saved, and the replies that were bad."""
    work = f"on {count(result.proposals, 'proposal')} " if result.proposals else ""
    spent = amounts(result.metric_calls, result.tokens, result.cost)
    yield "Spent", f"{spent}, {work}in {duration(result.seconds)}"
    if tested:
        spent = amounts(tested.metric_calls, tested.tokens, tested.cost)
        use = f"{tested.folds} folds' searches and scores" if tested.folds else "held-out rows"
        yield "", f"{spent}, on the {use}"
    yield from call_notes(result, tested)


def stop(result: Result, notes: Json) -> Iterator[Line]:
    """Yield lines on why a run stopped, how to carry on, and where it is kept."""
    if reason := result.stop_reason:
        yield "Stopped", why_stopped(reason, result.detail)
        if reason == "stalled" and result.run_dir:
            yield from _commonest_loss(result.run_dir)
        if reason != "finished" and result.run_dir and algorithm_of(notes).can_resume(result):
            yield "Carry on", f"flashevolve resume {_folder(result)}{_CAP_FLAGS.get(reason, '')}"
    yield "Run", str(result.run_dir or "its folder is gone")


def _commonest_loss(run_dir: Path) -> Iterator[Line]:
    entries = entries_of(History(run_dir))
    lost = Counter(each.reason for each in entries if each.fate in ("discarded", "failed"))
    for reason, times in lost.most_common(1):
        yield "", f"most often ({count(times, 'time')}): {one_line(reason, 200)}"


def amounts(metric_calls: int, tokens: int, cost: float) -> str:
    price = f", ${money(cost)}" if cost else ""
    return f"{count(metric_calls, 'metric call')}, {count(tokens, 'token')}{price}"


def budget_text(budget: Budget) -> str:
    caps = [
        budget.metric_calls and f"{budget.metric_calls:,} metric calls",
        budget.tokens and f"{budget.tokens:,} tokens",
        budget.cost and f"${budget.cost:g}",
        budget.minutes and f"{budget.minutes:g} min",
    ]
    return " or ".join(cap for cap in caps if cap) or "none"

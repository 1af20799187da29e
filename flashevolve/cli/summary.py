"""Puts a run's result into words for a person, and into fields for a program."""

from __future__ import annotations

import contextlib
import hashlib
import pkgutil
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from flashevolve._util import registry
from flashevolve._util import text as words
from flashevolve._util.text import clip_end, count, encodable, one_line
from flashevolve.algorithm import algorithm_of
from flashevolve.bad_replies import CUT_OFF_EFFECT
from flashevolve.budget import Budget
from flashevolve.cli.command import Answer, Command
from flashevolve.cli.terminal import duration, indented, note, score
from flashevolve.errors import ConfigError
from flashevolve.history.history import History, entries_of
from flashevolve.history.result_format import ResultFormat, is_unscored, online_scores, why_stopped
from flashevolve.log.files import save
from flashevolve.pool import Artifact, Member
from flashevolve.result import Result
from flashevolve.rows.row import shown_input
from flashevolve.scoring import decision, held_out
from flashevolve.scoring.held_out import HeldOut
from flashevolve.values import Json, plain

# Writes a run's winner into its folder, and never over a file that the user made or edited.


_CHECKSUMS = ".written"  # of all that we wrote here, to tell it from the user's work


def write_winner(result: Result, notes: Json) -> list[Path]:
    """Write the winner's files, and return their paths. One that cannot be written is a warning."""
    folder, files = result.run_dir, _winner_files(result, notes)
    if not folder or not files or not folder.is_dir():
        return []
    ours: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        ours = set((folder / _CHECKSUMS).read_text("ascii").split())
    checksums = "\n".join(sorted(ours | set(map(_checksum, files.values()))))
    written = []
    for path, content in {folder / _CHECKSUMS: checksums.encode(), **files}.items():
        is_list = path not in files
        try:
            if path.is_symlink() or not path.resolve().is_relative_to(folder.resolve()):
                raise ConfigError("it leads out of the run's folder")
            save(path, content, lambda old: is_list or _checksum(old) in ours)  # noqa: B023
        except ConfigError as error:
            cause = "it holds other work" if path.is_file() else str(error).partition(". ")[0]
            note(f"warning: {path} was not written: {cause}. `flashevolve export` has the winner.")
        else:
            written += [] if is_list else [path]
    return written


def _existing_files(result: Result, notes: Json) -> list[Path]:
    """Return the paths of those of the winner's files that are there and up to date."""
    found = []
    for path, content in _winner_files(result, notes).items():
        with contextlib.suppress(OSError):
            found += [path] * (path.is_file() and path.read_bytes() == content)
    return found


def _winner_files(result: Result, notes: Json) -> dict[Path, bytes]:
    form = ResultFormat.in_notes(notes)
    if not result.run_dir or form.winner(result.pool) is result.pool.members[0]:
        return {}
    texts = algorithm_of(notes).winner_files(form.settled(result), notes)
    return {result.run_dir / name: encodable(text).encode() for name, text in texts.items()}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


# Puts a run's result into words for a person, and into fields for a program.


Line = tuple[str, str]
"""A label, and the text beside it."""

_LONGEST_TEXT, _EXCERPT = 20_000, 4_000  # characters
_WIDTH, _LABEL_WIDTH = 100, 13
_MOST_WORSE_ROWS, _MOST_LESSONS, _MOST_FILES = 5, 12, 6
_CAP_FLAGS = {
    "max_metric_calls": " --max-metric-calls N",
    "max_tokens": " --max-tokens N",
    "max_cost": " --max-cost X",
    "minutes": " --minutes M",
}


def of_run(result: Result, notes: Json, tested: HeldOut | None = None) -> Answer:
    """Summarize a run, or let the command that its notes name do so."""
    if (command := command_of(notes)) and command.summarize:
        answer: Answer = pkgutil.resolve_name(command.summarize)(result, notes)
        return answer
    files = _existing_files(result, notes)
    return Answer(_as_text(result, notes, tested, files), _as_json(result, notes, tested, files))


def command_of(notes: Json) -> Command | None:
    """Return the installed command that a run's notes name, if any."""
    name = notes.get("command") if isinstance(notes, dict) else None
    return registry.load("commands", name, hint="") if name in registry.names("commands") else None


def is_not_a_search(notes: Json) -> bool:
    """Say whether a run belongs to a command, such as `eval`, that has no winner."""
    return isinstance(notes, dict) and "command" in notes


def require_search(notes: Json, folder: object) -> None:
    if is_not_a_search(notes):
        raise ConfigError(
            f"{folder} holds a run of `flashevolve {notes['command']}`, which has no winner. "
            "`flashevolve show` prints its result."
        )


def of_recorded(result: Result, notes: Json) -> Answer:
    """Summarize a run with the held-out scores that its folder holds."""
    return of_run(result, notes, held_out.recorded(notes, result))


def _as_json(
    result: Result, notes: Json, tested: HeldOut | None, files: Sequence[Path]
) -> dict[str, Json]:
    form = ResultFormat.in_notes(notes)
    result, seed = form.settled(result), result.pool.members[0].artifact
    decided = decision.decide(result, form, tested)
    return {
        **additions(result, notes, tested)[1],
        **totals(result),
        "decision": decided.action,
        "reason": decided.reason,
        "best": "\n\n".join(result.best.values()),
        "components": result.best,
        "best_score": form.shown(result.best_score),
        "seed_score": form.shown(result.seed_score),
        "score_range": form.score_range,
        "length": {"seed": decision.length(seed), "best": decision.length(result.best)},
        "lessons": plain(
            decision.lessons_of(form.winner(result.pool), result.pool.members[0], form)
        ),
        "files": list(map(str, files)),
        "version": result.pool.version,
        "held_out": tested and _held_out_json(tested),
    }


def totals(result: Result) -> dict[str, Json]:
    """Return the fields that say what a run spent, and why it stopped."""
    others = attrs.filters.exclude("pool", "best", "best_score", "seed_score")
    return {
        **attrs.asdict(result, recurse=False, filter=others),
        "run_dir": result.run_dir and str(result.run_dir),
        "error": result.detail if result.stop_reason == "error" else None,
    }


def _held_out_json(tested: HeldOut) -> Json:
    hidden = attrs.filters.exclude("comparison", "means", "scorings", "worse")
    worse = [
        {**attrs.asdict(each, filter=attrs.filters.exclude("row")), "input": asked(each.row)}
        for each in tested.worse
    ]
    found = tested.comparison
    paired = {"p_value": found.p_value, "better_rows": len(found.fixed), "worse": worse}
    return {**attrs.asdict(tested, filter=hidden), **paired}


def _as_text(result: Result, notes: Json, tested: HeldOut | None, files: Sequence[Path]) -> str:
    form = ResultFormat.in_notes(notes)
    result, winner, seed = form.settled(result), form.winner(result.pool), result.pool.members[0]
    decided, is_seed = decision.decide(result, form, tested), winner is seed
    costs = {} if is_seed else decision.price_of_winning(seed.artifact, result.best, tested)
    evidence = [
        *_scores(result, form, tested, is_seed),
        *costs.items(),
        *_worse_rows(None if is_seed else tested),
        *_lessons(decision.lessons_of(winner, seed, form)),
    ]
    which = "Newest" if form.online or (winner.provisional and not is_seed) else "Best"
    title = f"{which} {form.noun}{' (still the seed)' * is_seed}:"
    paragraphs = [
        textwrap.fill(f"{decided.headline}. {decided.reason}", _WIDTH),
        table(evidence),
        f"{title}\n{artifact_text(result.best, f'flashevolve export {_folder(result)}')}",
        "\n".join(additions(result, notes, tested)[0]),
        table(
            [
                *_newer(result, winner),
                *_files(files),
                *spending(result, tested),
                *stop(result, notes),
            ]
        ),
    ]
    return "\n\n".join(filter(None, paragraphs))


def table(lines: Iterable[Line]) -> str:
    return "\n".join(f"{label:{_LABEL_WIDTH}}{text}" for label, text in lines)


def labelled(label: str, texts: Iterable[str]) -> Iterator[Line]:
    """Yield the texts as lines, with the label beside the first."""
    for place, text in enumerate(texts):
        yield "" if place else label, text


def additions(
    result: Result, notes: Json, tested: HeldOut | None
) -> tuple[list[str], dict[str, Json]]:
    """Return the lines and fields that the run's algorithm adds to its summary."""
    lines, fields = algorithm_of(notes).summary(result, tested.means if tested else {})
    return list(lines), fields


def asked(row: Json) -> Json:
    """Return what a row asks: its input as text, or else the whole row."""
    return shown_input(row) if isinstance(row, dict) and "input" in row else row


def _scores(
    result: Result, form: ResultFormat, tested: HeldOut | None, is_seed: bool
) -> Iterator[Line]:
    if tested:
        yield "Held out", _held_out(tested, is_seed)
    best, seed = (score(form.shown(each)) for each in (result.best_score, result.seed_score))
    if result.best_score is None:
        scores = "not scored yet" + f", seed {seed}" * (result.seed_score is not None)
    elif form.online:
        rows = count(len(online_scores(result.pool)), "row")
        scores = f"{best} over {rows}, each scored before it was learned from; {seed} at first"
    else:
        scores = f"{best}, seed {seed}"
    yield "Online" if form.online else "Validation", scores
    if form.score_range:
        yield "Scale", "from {:g}, the worst, to {:g}".format(*form.score_range)


def _held_out(tested: HeldOut, is_seed: bool) -> str:
    scores = f"{score(tested.best_score)}, seed {score(tested.seed_score)}, on {tested.rows} rows"
    if is_seed:
        return scores
    noise = "" if tested.comparison.is_clear else ", within noise"
    return f"{scores}: {tested.best_score - tested.seed_score:+.3f} +/- {tested.margin:.3f}{noise}"


def _worse_rows(tested: HeldOut | None) -> Iterator[Line]:
    if not tested:
        return
    better, worse = len(tested.comparison.fixed), len(tested.comparison.broken)
    yield "Rows", f"{better:,} got better and {worse:,} got worse{':' * bool(worse)}"
    for each in tested.worse[:_MOST_WORSE_ROWS]:
        yield "", f"{each.seed_score:.3g} to {each.best_score:.3g}  {one_line(asked(each.row), 70)}"
    if worse > _MOST_WORSE_ROWS:
        yield "", f"and {worse - _MOST_WORSE_ROWS:,} more, in the report"


def _lessons(lessons: Sequence[decision.Lesson]) -> Iterator[Line]:
    texts = [
        f"{each.gain:+.3f} ({each.interval[0]:+.3f} to {each.interval[1]:+.3f})  "
        f"{one_line(each.wording, 60)}"
        for each in lessons[:_MOST_LESSONS]
    ]
    if len(lessons) > _MOST_LESSONS:
        texts.append(f"and {len(lessons) - _MOST_LESSONS:,} more, in the report")
    legend = ["what each earned, by the search's own estimate, with its 95% interval:"]
    return labelled("Lessons", legend + texts if texts else [])


def _newer(result: Result, winner: Member) -> Iterator[Line]:
    newest = result.pool.newest
    if newest.serial != winner.serial and is_unscored(newest):
        export = f"flashevolve export {_folder(result)} --member newest"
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
    work = f"on {count(result.proposals, 'proposal')} " * bool(result.proposals)
    spent = amounts(result.metric_calls, result.tokens, result.cost)
    yield "Spent", f"{spent}, {work}in {duration(result.seconds)}"
    if tested:
        spent = amounts(tested.metric_calls, tested.tokens, tested.cost)
        yield "", f"{spent}, on the held-out rows"
    runs = [result, *{id(each): each for each in (tested.scorings if tested else ())}.values()]
    if lost := sum(each.unrecorded_tokens for each in runs):
        yield "", f"perhaps {count(lost, 'more token')}, on requests that were cancelled or lost"
    if cached := sum(each.cached_tokens for each in runs):
        saving = sum(each.cache_saving for each in runs)
        effect = f", which {'saved' if saving > 0 else 'cost'} ${words.money(abs(saving))}"
        yield "Caching", f"{count(cached, 'token')} came from the cache{effect * bool(saving)}"
    yield from labelled("Bad replies", _bad_replies(runs))


def _bad_replies(runs: Sequence[Result]) -> Iterator[str]:
    for cause in dict.fromkeys(cause for run in runs for cause in run.bad_replies):
        total = sum(run.bad_replies.get(cause, 0) for run in runs)
        examples = filter(None, (run.bad_reply_examples.get(cause) for run in runs))
        example = one_line(next(examples, ""), 70)
        yield f"{total:,} {cause.replace('_', ' ')}{example and ', such as: '}{example}"
        if cause == "cut_off":
            yield CUT_OFF_EFFECT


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
    money = f", ${words.money(cost)}" if cost else ""
    return f"{count(metric_calls, 'metric call')}, {count(tokens, 'token')}{money}"


def budget_text(budget: Budget) -> str:
    caps = [
        budget.metric_calls and f"{budget.metric_calls:,} metric calls",
        budget.tokens and f"{budget.tokens:,} tokens",
        budget.cost and f"${budget.cost:g}",
        budget.minutes and f"{budget.minutes:g} min",
    ]
    return " or ".join(cap for cap in caps if cap) or "none"


def artifact_text(artifact: Artifact, whole: str) -> str:
    """Format an artifact for a terminal. `whole` says where to find a text that is cut."""

    def shown(text: str) -> str:
        if len(text) <= _LONGEST_TEXT:
            return indented(text)
        more = len(text) - _EXCERPT
        return indented(f"{clip_end(text, _EXCERPT)}\n[and {more:,} more characters; see {whole}]")

    if len(artifact) == 1:
        return shown(*artifact.values())
    return "\n".join(f"  [{name}]\n{shown(text)}" for name, text in artifact.items())

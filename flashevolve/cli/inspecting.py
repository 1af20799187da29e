"""The commands that read a run's folder: `show`, `watch`, `replay`, `report` and `export`."""

from __future__ import annotations

import argparse
import itertools
import json
import shlex
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from flashevolve import events as ev
from flashevolve._util import registry
from flashevolve._util.text import count, encodable, one_line, visible
from flashevolve.algorithm import algorithm_of
from flashevolve.cli import summary
from flashevolve.cli.command import Answer
from flashevolve.cli.inputs import Scoring
from flashevolve.cli.progress import TICK_SECONDS, Monitor, diagnostics_as_notes, shown
from flashevolve.cli.summary import require_search
from flashevolve.cli.terminal import content_text, duration, indented, note
from flashevolve.errors import ConfigError, ReplayDiverged
from flashevolve.history.edits import EditRecord
from flashevolve.history.history import (
    HELD_OUT,
    TEACHER,
    History,
    entries_of,
    events_until,
    state_of,
    story_of,
)
from flashevolve.history.result_format import ResultFormat, RunInfo, is_passing, is_unscored
from flashevolve.history.stories import Entry, Story, is_listed, stories
from flashevolve.ledger.state import begun, result_of
from flashevolve.log.files import LOG_NAME, File, NotSaved, save
from flashevolve.metrics.scoring import text_of
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.report import exports
from flashevolve.report.page import HEADER, page
from flashevolve.report.run import RunRecord, read
from flashevolve.report.summary import edit_outcome
from flashevolve.result import Result
from flashevolve.rows.prompt_files import PromptFile
from flashevolve.scoring import rescoring
from flashevolve.scoring.decision import length
from flashevolve.scoring.held_out import FOLDS
from flashevolve.scoring.rescoring import ReplayResult, Rescored, RescoredMember
from flashevolve.scoring.scorecard import Scorecard
from flashevolve.values import Json, plain
from flashevolve.workflow import StalenessPolicy

_REASON_WIDTH = 100
_MOST_MOVED = 10  # rows, for each member; --json has them all
_MOST_IN_FULL = 10_000  # items in --json; more would be hundreds of megabytes

# The byte-order mark tells a spreadsheet that the file is UTF-8.
_TABLES = {".csv": (exports.as_csv, "utf-8-sig"), ".jsonl": (exports.as_jsonl, "utf-8")}
_NOT_TEXT = (*_TABLES, ".tsv", ".xlsx", ".parquet")


@diagnostics_as_notes()
def show(options: argparse.Namespace) -> Answer:
    """List a run's pool, items and edits above its summary, or tell one item's history."""
    history = History(options.folder)
    result = history.result(options.at)
    if options.item is not None:
        story = _story(history, options.item, options.at)
        return Answer("\n".join(_story_lines(story)), _story_json(story))
    state, edits = state_of(history), history.edits(options.at)
    status, notes = _status(history, result, options.at), state.began.notes
    answer = summary.of_recorded(result, notes, edits)
    if summary.is_not_a_search(notes):
        return Answer(answer.text, {**answer.fields, "status": status})
    form, listed = ResultFormat.in_notes(notes), _listed(history, options)
    why = _standings(result.pool, form)
    if options.json:
        members = [_member_json(x, result.pool, form, why[x.serial]) for x in result.pool.members]
        fields = {"status": status, "members": members, "items": list(map(_story_json, listed))}
        return Answer("", {**answer.fields, **fields})
    stages = state.successes if options.at is None else {}
    done = ", ".join(f"{stage} {number:,}" for stage, number in stages.items())
    one_item = "One item", f"flashevolve show {shlex.quote(str(result.run_dir))} --item N"
    paragraphs = [
        "\n".join(_pool_lines(result.pool, form, why)),
        "\n".join(_item_lines(listed, had_stale=state.stale.total() > state.stale["accept"])),
        done and f"Items through each stage: {done}",
        "\n".join(_edit_lines(edits, named=len(result.best) > 1)),
        f"{answer.text}\n{summary.table([*_status_lines(status, result), one_item])}",
    ]
    return Answer("\n\n".join(filter(None, paragraphs)), {})


def _story(history: History, item: int, at: int | None) -> Story:
    if at is None:
        story = story_of(history, item)
    else:
        story = stories(events_until(history.events(), at), every_call=item).get(item)
    if story is None:
        raise ConfigError(f"there is no item {item}; `flashevolve show` lists them")
    return story


def _listed(history: History, options: argparse.Namespace) -> Sequence[Story | Entry]:
    """Return the items to list: brief entries from the index, or whole stories from the log."""
    entries = entries_of(history)
    if options.at is None and (not options.json or len(entries) > _MOST_IN_FULL):
        return entries
    return list(filter(is_listed, stories(events_until(history.events(), options.at)).values()))


def _status(history: History, result: Result, at: int | None) -> str:
    if at is not None:
        return "past"
    return "stopped" if result.stop_reason else "running" if history.is_live() else "killed"


def _status_lines(status: str, result: Result) -> Iterator[summary.Line]:
    folder = shlex.quote(str(result.run_dir))
    if status == "running":
        yield "Status", "running"
    elif status == "past":
        yield "Fork here", f"flashevolve fork {folder} --at {result.pool.version}"
    elif status == "killed":
        yield "Status", f"killed; carry on with: flashevolve resume {folder}"


def _item_lines(listed: Sequence[Story | Entry], *, had_stale: bool) -> Iterator[str]:
    if not listed:
        return
    yield "Proposals and repairs:"
    yield "    item  metric calls   tokens  fate        why"
    for story in listed:
        why = one_line(_repair_of(story.sources) + story.reason, _REASON_WIDTH)
        yield f"  {story.item:6}  {story.metric_calls:12}  {story.tokens:7}  {story.fate:10}  {why}"
    if had_stale:
        yield "  An item's gap is how many versions the pool moved on while it was under way."


def _edit_lines(edits: Sequence[EditRecord], *, named: bool) -> Iterator[str]:
    if edits:
        yield "Edits:"
    for edit in edits:
        where = f"[{edit.component}] " if named else ""
        yield f"  {edit.id:6}  {edit.status:8} {one_line(where + edit.summary, 2 * _REASON_WIDTH)}"
        why = textwrap.wrap(edit_outcome(edit), _REASON_WIDTH - 19)
        yield from (indented(line, " " * 19) for line in why)


def _repair_of(sources: Sequence[int]) -> str:
    if not sources:
        return ""
    return f"repair of {f'item {sources[0]}' if len(sources) == 1 else f'{len(sources)} items'}: "


def _pool_lines(pool: Pool, form: ResultFormat, why: Mapping[int, str]) -> Iterator[str]:
    """Yield a line for each member, and one for each stretch of unscored amendments."""
    yield f"Pool at version {pool.version}:"
    yield "  member  score  parents"
    for between, group in itertools.groupby(pool.members, lambda m: is_passing(m, pool)):
        members = list(group)
        if between:
            span = "-".join(dict.fromkeys(str(each.serial) for each in (members[0], members[-1])))
            yield f"{span:>8}  {'-':>5}  {_numbers(members[0].parents):7}  amended, not scored"
            continue
        for member in members:
            mean = f"{form.shown(member.mean):.3f}" if member.scores else "-"
            start = f"  {member.serial:6}  {mean:>5}  {_numbers(member.parents):7}  "
            lines = textwrap.wrap(why[member.serial], _REASON_WIDTH - len(start))
            yield start + f"\n{' ' * len(start)}".join(lines)


def _standings(pool: Pool, form: ResultFormat) -> dict[int, str]:
    """Say why each member won or lost, by serial."""
    winner, seed = form.winner(pool), pool.members[0]

    def beside(member: Member, other: Member) -> str:
        new, old = member.scores, other.scores
        name = "the seed" if other is seed else f"member {other.serial}"
        change = f"{form.shown_change(member.mean - other.mean):+.3f} against {name}"
        if form.margin is not None:  # the run looks for a shorter one
            change = f"{length(member.artifact):,} characters; {change}"
        if len(shared := new.keys() & old.keys()) < 2:
            return change
        better, worse = (sum(a[n] > b[n] for n in shared) for a, b in ((new, old), (old, new)))
        return f"{change}; {better:,} of {len(shared):,} rows better, {worse:,} worse"

    def standing(member: Member) -> str:
        if is_unscored(member):
            return "newest, not scored" if member is pool.newest else "amended, not scored"
        if form.online and member.scores:
            return f"on {count(len(member.scores), 'new row')}"
        if member.provisional:
            return "provisional"
        if winner.provisional:
            return "the only one that is scored"
        if member is not winner:
            return f"lost: {beside(member, winner)}{_cause_of_loss(member, winner, form)}"
        rivals = [each for each in pool.confirmed if each is not winner]
        if not rivals:
            return "best"
        rival = seed if rivals[0] is seed else max(rivals, key=lambda each: each.mean)
        return f"best: {beside(member, rival)}"

    return {member.serial: standing(member) for member in pool.members}


def _cause_of_loss(member: Member, winner: Member, form: ResultFormat) -> str:
    """Say what counted against a member, if that was not simply a lower score."""
    if form.margin is not None:
        return ". The winner is shorter, and within the margin"
    if member.mean < winner.mean:
        return ""
    own, best = Scorecard.of(member), Scorecard.of(winner)
    goal = own.goal
    if goal.shortfall(own.details) > best.goal.shortfall(best.details):
        scores = {name: goal.score(name, own.details) for name in goal.floors}
        name = max(scores, key=lambda name: goal.below_floor(name, scores[name]))
        return f". Its {name}, {scores[name]:.3f}, misses the floor of {goal.floors[name]:g}"
    if member.mean == winner.mean:
        if member.tiebreak < winner.tiebreak:
            return f". Its tiebreak is {member.tiebreak + 0:g}, against {winner.tiebreak + 0:g}"
        is_later = member.serial > winner.serial
        return ". A tie is no gain" if is_later else ". The search broke the tie on other evidence"
    if len(member.scores.keys() & winner.scores.keys()) < 2:
        return ". That lead rests on one score, which the run did not confirm"
    found = own.on(best).against(best.on(own))
    low, high = sorted(map(form.shown_change, found.interval))
    cause = "the search's own rule passed it over" if found.is_clear else "it may be noise"
    return f". That lead has a 95% interval of {low:+.3f} to {high:+.3f}, and {cause}"


def _story_lines(story: Story) -> Iterator[str]:
    yield f"Item {story.item}: {story.fate}; {story.reason}"
    yield f"Parents      {_numbers(story.parents)}"
    if story.origin is not None:
        yield f"Split from   item {story.origin}"
    if story.sources:
        yield f"Repairs      items {_numbers(story.sources)}"
    yield f"Spent        {summary.amounts(story.metric_calls, story.tokens, story.cost)}\n"
    for seconds, step in story.steps:
        yield f"  {duration(seconds):>6}  {indented(step, ' ' * 10).lstrip()}"
    if story.artifact:
        yield f"\nCandidate:\n{summary.artifact_text(story.artifact, '--json')}"
    for call in story.calls:
        yield from _call_lines(call)


def _call_lines(call: ev.Call) -> Iterator[str]:
    who = f"the {call.request['model']} model" if isinstance(call, ev.ModelCalled) else "code"
    yield f"\nAt {duration(call.time)}, after {call.seconds:.1f} s, from {who}:"
    if isinstance(call, ev.ModelCalled):
        for message in call.request["messages"]:
            # A turn may hold nothing but tool calls.
            content = message.get("content") or json.dumps(message, ensure_ascii=False)
            speaker = message.get("role") or message.get("type")
            yield f"  {speaker}:\n{indented(content_text(content))}"
        if call.reply:
            said = text_of(call.reply) or call.reply.note
            yield f"  reply ({call.reply.finish}):\n{indented(said)}"
    elif isinstance(call, ev.CodeCalled):
        yield f"  given: {json.dumps(call.request, ensure_ascii=False)}"
        yield f"  returned: {json.dumps(call.value, ensure_ascii=False)}"
    if call.failure:
        yield f"  failed: {call.failure.message}"


def _story_json(story: Story | Entry) -> Json:
    return plain(attrs.asdict(story, recurse=False))


def _member_json(member: Member, pool: Pool, form: ResultFormat, why: str) -> Json:
    """Describe a member. A superseded amendment has no text, since each nearly repeats the last."""
    text = {"artifact": None} if is_passing(member, pool) else {}
    score = form.shown(member.mean) if member.scores else None
    return {**plain(member), **text, "score": score, "why": why}


def _numbers(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers)) or "-"


@diagnostics_as_notes()
def watch(options: argparse.Namespace) -> Answer:
    """Follow a run from another process, and summarize it when it has no writer."""
    run_dir = Path(options.folder).expanduser()
    monitor = Monitor(run_dir)
    _follow(monitor, File(run_dir))
    state = begun(monitor.state)
    result = result_of(state, run_dir)
    answer = summary.of_recorded(result, state.began.notes)
    status = "stopped" if result.stop_reason else "killed"
    text = f"{answer.text}\n{summary.table(_status_lines(status, result))}".rstrip("\n")
    return Answer(text, {**answer.fields, "status": status})


def _follow(monitor: Monitor, log: File) -> None:
    """Show progress until the log has no writer: the run has stopped, or its process has died."""
    status = monitor.read()
    with shown(status.result.best_score if status else None) as progress:
        while log.has_writer():
            if status := monitor.read():
                progress.searching(status)
            time.sleep(TICK_SECONDS)
    monitor.read()


@diagnostics_as_notes()
def replay(options: argparse.Namespace) -> Answer:
    """Check a run and the runs inside its folder, perhaps under another policy or metric."""
    run_dir = Path(options.folder).expanduser()
    policy, scoring = _other_policy(options), _other_scoring(run_dir, options)
    inner = f"{TEACHER}/*", f"{HELD_OUT}/*", f"{FOLDS}/*", f"{FOLDS}/*/{HELD_OUT}/*"
    logs = [log for each in inner for log in sorted(run_dir.glob(f"{each}/{LOG_NAME}"))]
    # A kill can leave a scoring's log without its first record.
    scorings = [log.parent for log in logs if log.read_bytes().count(b"\n") > 1]
    replays = {}
    for folder in (run_dir, *scorings):
        own = scoring if folder == run_dir else {}
        try:
            replays[folder] = rescoring.replay(folder, staleness=policy, strict=False, **own)
        except ReplayDiverged as error:
            fields = {"agrees": False, "run_dir": str(folder), **plain(vars(error))}
            return Answer("", fields, 1, f"{folder} does not replay: {error}")
    main, changed = replays[run_dir], {x: each for x, each in replays.items() if each.verdicts}
    rescored = main.rescored
    fields = {
        "agrees": not changed,
        "records": sum(each.records for each in replays.values()),
        "calls": sum(each.calls for each in replays.values()),
        "unchecked": [part for each in replays.values() for part in each.unchecked],
        "not_run": main.not_run,
        "verdicts": [
            {"run_dir": str(folder), **plain(change)}
            for folder, each in changed.items()
            for change in each.verdicts
        ],
        "rescored": rescored and {**plain(rescored), "winner_changes": rescored.winner_changes},
    }
    paragraphs = [_agreement(replays, fields["records"], fields["calls"], is_other=bool(policy))]
    for folder, each in changed.items():
        paragraphs.append(_verdict_lines(each, None if folder == run_dir else folder))
    if changed:
        folder, first = next(iter(changed.items()))
        fields |= {"run_dir": str(folder), **plain(vars(first.verdicts[0].as_error()))}
    if rescored:
        paragraphs.append(_rescored_lines(rescored))
    paragraphs.append(_not_run_lines(main))
    return Answer("\n\n".join(filter(None, map("\n".join, paragraphs))), fields, int(bool(changed)))


def _other_policy(options: argparse.Namespace) -> StalenessPolicy | None:
    if options.staleness == "sync":
        raise ConfigError(
            "sync gives no verdicts to compare, since it runs one item at a time. To try it, use "
            "`flashevolve fork --staleness sync`."
        )
    policy: StalenessPolicy | None = registry.staleness_policy(options.staleness)
    return policy


def _other_scoring(run_dir: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `replay` that the scoring flags stand for."""
    if (scoring := Scoring.of(options)) == Scoring():
        return {"rescore": options.rescore}
    if options.rescore:
        raise ConfigError("--rescore uses the run's own metric, so it takes no scoring flags")
    if not (scoring.metric or scoring.rubric or scoring.schema):  # only the aim or scale is new
        recorded = RunInfo.of(state_of(History(run_dir)).began.notes).metric
        scoring = attrs.evolve(scoring, metric=recorded)
    return {"metric": scoring.metric_for(rescoring.dataset_of(run_dir), options)[1]}


def _agreement(
    replays: Mapping[Path, ReplayResult], records: int, calls: int, *, is_other: bool
) -> Iterator[str]:
    """Say which code was found to agree with which records."""
    is_whole = not any(each.verdicts or each.unloaded for each in replays.values())
    code = "stages and policies" if is_whole else "stages"
    skipped = [(folder, part) for folder, each in replays.items() for part in each.skipped]
    if skipped:
        checked = records - sum(part.last - part.first + 1 for _, part in skipped)
        yield f"All {records:,} records are intact, and the {code} agree with {checked:,} of them."
        yield "Another release wrote the rest, and only its code can replay them:"
        yield from (f"  {folder}: {part}" for folder, part in skipped)
    else:
        yield f"The {code} agree with all {records:,} records, which hold {calls:,} calls."
    if is_other and is_whole:
        verdicts = count(sum(each.compared for each in replays.values()), "verdict")
        yield f"This policy changes none of {verdicts}."


def _verdict_lines(replayed: ReplayResult, folder: Path | None) -> Iterator[str]:
    place, verdicts = f" in {folder}" if folder else "", count(replayed.compared, "verdict")
    yield f"The policy changes {len(replayed.verdicts):,} of {verdicts}{place}:"
    yield from (f"  {one_line(str(change), 3 * _REASON_WIDTH)}" for change in replayed.verdicts)
    if len(replayed.verdicts) > 1:
        yield "Those after the first are hypothetical: the run would have gone another way by then."


def _not_run_lines(replayed: ReplayResult) -> Iterator[str]:
    if replayed.not_run:
        yield f"Not run, since the log has their results: {', '.join(replayed.not_run)}."
    if replayed.skipped_metric:
        yield "No metric was run, so the scores are the recorded ones."
    for name in replayed.unloaded:
        yield f"Not run, since a log cannot name it: {name}. Its recorded decisions were used."


def _rescored_lines(found: Rescored) -> Iterator[str]:
    yield f"The metric scored {found.replies:,} different replies again:"
    yield "  member  before   after  rows that moved"
    yield from map(_rescored_line, found.members)
    if tested := found.held_out:
        yield "On the held-out rows:"
        yield from map(_rescored_line, (tested.seed, tested.best))
        noise = "more than noise" if tested.is_clear else "within noise"
        yield (
            f"  The difference is now {tested.gain:+.3f}, with a 95% interval of "
            f"{tested.interval[0]:+.3f} to {tested.interval[1]:+.3f}, which is {noise}."
        )
    if found.missing:
        yield f"An earlier run or release has the replies of member {_numbers(found.missing)}."
    if found.online:
        before, after = found.online
        yield f"The newest still wins. Its online score was {before:.3f}, and is {after:.3f}."
    elif found.omits_baseline:
        yield (
            "That is only the second of the two that were compared. To compare them again on the "
            "recorded replies, repeat `eval` with this metric and the same --run-dir."
        )
    elif found.winner is None:
        yield "So it cannot be said whether the winner changes."
    elif found.winner_changes:
        yield f"The winner changes, from member {found.was} to member {found.winner}."
    else:
        yield f"The winner is still member {found.was}."


def _rescored_line(member: RescoredMember) -> str:
    rows = list(member.moved)
    more = ", ..." if len(rows) > _MOST_MOVED else ""
    which = f": {_numbers(rows[:_MOST_MOVED])}{more}" if rows else ""
    floors = f"; it misses the floor of {' and '.join(member.missed)}" if member.missed else ""
    scores = f"{member.serial:6}  {member.before:6.3f}  {member.after:6.3f}"
    return f"  {scores}  {len(rows):,} of {member.rows:,}{which}{floors}"


@diagnostics_as_notes()
def report(options: argparse.Namespace) -> Answer:
    if options.output == "-":
        raise ConfigError("a report does not go to stdout. Give -o the name of a file.")
    given = (Path(folder).expanduser() for folder in (options.folder, *options.others))
    folders = {folder.resolve(): folder for folder in given}.values()
    runs = _named([_search_in(folder) for folder in folders])
    path = Path(options.output or runs[0].folder / "report.html").expanduser()
    fields = {"runs": [str(run.folder) for run in runs]}
    content, opening = page(runs).encode(), HEADER.encode()
    return _saved(path, content, lambda old: old.startswith(opening), "the report", fields)


def export(options: argparse.Namespace) -> Answer:
    path = None if options.output in (None, "-") else Path(options.output).expanduser()
    if options.history and path and path.suffix.lower() not in _TABLES:
        raise ConfigError(f"cannot tell the format of {path}. End its name in .csv or .jsonl.")
    if not options.history and path and path.suffix.lower() in _NOT_TEXT:
        raise ConfigError(
            f"{path} names a table. Add --history for one as .csv or .jsonl, or write the best "
            "artifact as .txt or .json."
        )
    run = _search_in(options.folder)
    return _history(run, path) if options.history else _best(run, path, options)


def _search_in(folder: str | Path) -> RunRecord:
    run = read(folder)
    require_search(run.began.notes, folder)
    return run


def _history(run: RunRecord, path: Path | None) -> Answer:
    rows = exports.history(run)
    if path is None:
        return Answer(exports.as_csv(rows).removesuffix("\n"), {"history": rows})
    write, encoding = _TABLES[path.suffix.lower()]
    content, what = write(rows).encode(encoding), count(len(rows), "row")
    return _saved(path, content, exports.is_history, what, {"rows": len(rows)})


def _best(run: RunRecord, path: Path | None, options: argparse.Namespace) -> Answer:
    best, mean = _chosen(run, options.member)
    program = algorithm_of(run.began.notes).exported(best, run.models)
    text = program or exports.as_text(best.artifact)
    fields = {"best": text, "components": dict(best.artifact), "member": best.serial}
    fields["best_score"] = run.form.shown(mean)
    file = _file_like(path, run.began.notes)
    is_laid_out = file is not None and bool(file.source)
    by_component = path is not None and path.suffix.lower() == ".json" and not is_laid_out
    if best is run.seed and options.member is None:
        note("This is the seed: nothing has beaten it.")
    if program and not by_component:
        return _program(text, path, f"member {best.serial}", fields, options.overwrite)
    if not (by_component or is_laid_out) and (path or not options.json):
        _warn_of_losses(best.artifact, encodable(text) if path else visible(text))
    if path is None:
        return Answer(text, fields)

    def write(artifact: Artifact) -> str:
        if by_component:
            return exports.as_json(artifact)
        return file.holding(artifact) if file else exports.as_text(artifact)

    # A file that holds the seed is more likely the user's own than an export.
    later = (member for member in run.members.values() if member.serial != run.seed.serial)
    earlier = {encodable(write(member.artifact)).encode() for member in later}
    content = encodable(write(best.artifact)).encode()
    what = f"member {best.serial}"
    try:
        return _saved(path, content, lambda old: options.overwrite or old in earlier, what, fields)
    except NotSaved as error:
        if error.is_in_the_way:
            raise ConfigError(f"{error} --overwrite replaces it.") from None
        raise


def _file_like(path: Path | None, notes: Json) -> PromptFile | None:
    """Return the file whose layout an export takes: the tools', if it has that name."""
    file, of_tools = PromptFile.in_notes(notes), PromptFile.in_notes(notes, of_tools=True)
    if path and of_tools and path.name == Path(of_tools.name or "tools.json").name:
        return of_tools
    is_other_kind = file and file.source and Path(path or "").suffix != Path(file.name).suffix
    return None if is_other_kind else file


def _chosen(run: RunRecord, wanted: int | str | None) -> tuple[Member, float | None]:
    """Return the member that `--member` names, or else the winner, with its score."""
    pool = run.result.pool
    if wanted is None:
        return run.best, run.result.best_score
    if isinstance(wanted, int) and wanted not in pool:
        raise ConfigError(f"there is no member {wanted}; `flashevolve show` lists them")
    member = pool[wanted] if isinstance(wanted, int) else pool.newest
    return member, None if member.provisional else member.mean


def _program(
    text: str, path: Path | None, what: str, fields: dict[str, Json], overwrite: bool
) -> Answer:
    """Write an exported program. Its text up to the first colon marks it as an export."""
    if path is None:
        return Answer(text, fields)
    mark = text.partition(":")[0].encode()
    return _saved(path, text.encode(), lambda old: overwrite or old.startswith(mark), what, fields)


def _warn_of_losses(artifact: Artifact, written: str) -> None:
    if len(artifact) > 1:
        note(f"Joining {len(artifact)} components. -o FILE.json keeps them apart.")
    if written != exports.as_text(artifact):
        note("Some characters are escaped or changed here. -o FILE.json keeps the exact text.")


def _saved(
    path: Path, content: bytes, is_ours: Callable[[bytes], bool], what: str, fields: dict[str, Json]
) -> Answer:
    replaced = save(path, content, is_ours)
    text = f"Wrote {what} to {path}{', in place of an earlier one' if replaced else ''}"
    return Answer(text, {"path": str(path), "bytes": len(content), "replaced": replaced, **fields})


def _named(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Name runs by their paths where their folders have the same name."""
    uses = Counter(run.name for run in runs)
    return [attrs.evolve(r, name=str(r.folder)) if uses[r.name] > 1 else r for r in runs]

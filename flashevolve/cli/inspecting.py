"""The commands that read a run's folder: `show`, `watch`, `replay`, `report` and `export`."""

from __future__ import annotations

import argparse
import itertools
import json
import shlex
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from flashevolve import events as ev
from flashevolve._util.text import count, encodable, one_line, visible
from flashevolve.algorithm import algorithm_of
from flashevolve.cli import summary
from flashevolve.cli.command import Answer
from flashevolve.cli.progress import TICK_SECONDS, Monitor, diagnostics_as_notes, shown
from flashevolve.cli.summary import require_search
from flashevolve.cli.terminal import content_text, duration, indented, note
from flashevolve.errors import ConfigError, ReplayDiverged
from flashevolve.history.edits import EditRecord
from flashevolve.history.history import (
    HELD_OUT,
    History,
    entries_of,
    events_until,
    state_of,
    story_of,
)
from flashevolve.history.result_format import ResultFormat, is_passing, is_unscored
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
from flashevolve.runtime import replaying
from flashevolve.scoring.held_out import FOLDS
from flashevolve.values import Json, plain

_REASON_WIDTH = 100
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
    if options.json:
        members = [_member_json(member, result.pool, form) for member in result.pool.members]
        fields = {"status": status, "members": members, "items": list(map(_story_json, listed))}
        return Answer("", {**answer.fields, **fields})
    stages = state.successes if options.at is None else {}
    done = ", ".join(f"{stage} {number:,}" for stage, number in stages.items())
    one_item = "One item", f"flashevolve show {shlex.quote(str(result.run_dir))} --item N"
    paragraphs = [
        "\n".join(_pool_lines(result.pool, form)),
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
    for number, edit in enumerate(edits, 1):
        where = f"[{edit.component}] " if named else ""
        yield f"  {number:6}  {edit.status:8} {one_line(where + edit.summary, 2 * _REASON_WIDTH)}"
        why = textwrap.wrap(edit_outcome(edit), _REASON_WIDTH - 19)
        yield from (indented(line, " " * 19) for line in why)


def _repair_of(sources: Sequence[int]) -> str:
    if not sources:
        return ""
    return f"repair of {f'item {sources[0]}' if len(sources) == 1 else f'{len(sources)} items'}: "


def _pool_lines(pool: Pool, form: ResultFormat) -> Iterator[str]:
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
            mark = _mark(member, pool, form)
            yield f"  {member.serial:6}  {mean:>5}  {_numbers(member.parents):7}  {mark}".rstrip()


def _mark(member: Member, pool: Pool, form: ResultFormat) -> str:
    if is_unscored(member):
        return "newest, not scored"
    if form.online and member.scores:
        return f"on {count(len(member.scores), 'new row')}"
    if member.provisional:
        return "provisional"
    return "best" if member is form.winner(pool) else ""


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


def _member_json(member: Member, pool: Pool, form: ResultFormat) -> Json:
    """Describe a member. A superseded amendment has no text, since each nearly repeats the last."""
    text = {"artifact": None} if is_passing(member, pool) else {}
    return {**plain(member), **text, "score": form.shown(member.mean) if member.scores else None}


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


def replay(options: argparse.Namespace) -> Answer:
    """Check a run, its folds and its held-out scorings against the code."""
    run_dir = Path(options.folder).expanduser()
    inner = f"{HELD_OUT}/*", f"{FOLDS}/*", f"{FOLDS}/*/{HELD_OUT}/*"
    logs = [log for each in inner for log in sorted(run_dir.glob(f"{each}/{LOG_NAME}"))]
    # A kill can leave a scoring's log without its first record.
    scorings = [log.parent for log in logs if log.read_bytes().count(b"\n") > 1]
    replays = {}
    for folder in (run_dir, *scorings):
        try:
            replays[folder] = replaying.replay(folder)
        except ReplayDiverged as error:
            fields = {"agrees": False, "run_dir": str(folder), **plain(vars(error))}
            return Answer("", fields, 1, f"{folder} does not replay: {error}")
    for name in replays[run_dir].unloaded:
        note(f"warning: {name} could not be loaded, so its recorded verdicts were used.")
    records = sum(each.records for each in replays.values())
    calls = sum(each.calls for each in replays.values())
    unchecked = [part for each in replays.values() for part in each.unchecked]
    fields = {"agrees": True, "records": records, "calls": calls, "unchecked": unchecked}
    skipped = [(folder, part) for folder, each in replays.items() for part in each.skipped]
    if not skipped:
        text = f"The code agrees with all {records:,} records, which hold {calls:,} calls."
        return Answer(text, fields)
    checked = records - sum(part.last - part.first + 1 for _, part in skipped)
    lines = [
        f"All {records:,} records are intact, and the code agrees with {checked:,} of them.",
        "Another release wrote the rest, and only its code can replay them:",
        *(f"  {folder}: {part}" for folder, part in skipped),
    ]
    return Answer("\n".join(lines), fields)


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

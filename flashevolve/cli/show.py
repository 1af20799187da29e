"""`flashevolve show`: lists a run's pool and items, or tells one item's history."""

from __future__ import annotations

import argparse
import itertools
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

import attrs

from flashevolve import events as ev
from flashevolve._util.text import count, one_line
from flashevolve.cli import summary
from flashevolve.cli.answer import Answer
from flashevolve.cli.progress import diagnostics_as_notes
from flashevolve.cli.terminal import content_text, duration, indented
from flashevolve.errors import ConfigError
from flashevolve.history.history import History, entries_of, events_until, state_of, story_of
from flashevolve.history.index import Entry, is_listed
from flashevolve.history.result_format import ResultFormat, is_passing, is_unscored
from flashevolve.history.stories import Story, stories
from flashevolve.pool import Member, Pool
from flashevolve.result import Result
from flashevolve.values import Json, plain

_REASON_WIDTH = 100
_MOST_IN_FULL = 10_000  # items in --json; more would be hundreds of megabytes


@diagnostics_as_notes()
def show(options: argparse.Namespace) -> Answer:
    history = History(options.folder)
    result = history.result(options.at)
    if options.item is not None:
        story = _story(history, options.item, options.at)
        return Answer("\n".join(_story_lines(story)), _story_json(story))
    status, notes = _status(history, result, options.at), state_of(history).began.notes
    answer, listed = summary.of_recorded(result, notes), _listed(history, options)
    form = ResultFormat.in_notes(notes)
    stages = state_of(history).successes if options.at is None else {}
    if summary.is_not_a_search(notes):
        return Answer(answer.text, {**answer.fields, "status": status})
    if not options.json:
        return Answer("\n".join(_overview(result, form, answer.text, status, listed, stages)), {})
    members = [_member_json(member, result.pool, form) for member in result.pool.members]
    fields = {"status": status, "members": members, "items": list(map(_story_json, listed))}
    return Answer("", {**answer.fields, **fields})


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


def _overview(
    result: Result,
    form: ResultFormat,
    summarized: str,
    status: str,
    listed: Sequence[Story | Entry],
    stages: Mapping[str, int],
) -> Iterator[str]:
    yield f"Pool at version {result.pool.version}:"
    yield "  member  score  parents"
    yield from _pool_lines(result.pool, form)
    if listed:
        yield "\nProposals and repairs:"
        yield "    item  metric calls   tokens  fate        why"
    for story in listed:
        why = one_line(_repair_of(story.sources) + story.reason, _REASON_WIDTH)
        yield f"  {story.item:6}  {story.metric_calls:12}  {story.tokens:7}  {story.fate:10}  {why}"
    if any("its gap is" in story.reason for story in listed):
        yield "  An item's gap is how many versions the pool moved on while it was under way."
    if stages:
        done = ", ".join(f"{stage} {number:,}" for stage, number in stages.items())
        yield f"\nItems through each stage: {done}"
    yield ""
    yield summarized
    folder = shlex.quote(str(result.run_dir))
    if status == "running":
        yield "Status       running"
    elif status == "past":
        yield f"Fork here    flashevolve fork {folder} --at {result.pool.version}"
    elif status == "killed":
        yield f"Status       killed; carry on with: flashevolve resume {folder}"
    yield f"One item     flashevolve show {folder} --item N"


def _repair_of(sources: Sequence[int]) -> str:
    if not sources:
        return ""
    return f"repair of {f'item {sources[0]}' if len(sources) == 1 else f'{len(sources)} items'}: "


def _pool_lines(pool: Pool, form: ResultFormat) -> Iterator[str]:
    """Yield a line for each member, and one for each stretch of unscored amendments."""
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
    return "provisional" if member.provisional else "best" * (member is form.winner(pool))


def _story_lines(story: Story) -> Iterator[str]:
    yield f"Item {story.item}: {story.fate}; {story.reason}"
    yield f"Parents      {_numbers(story.parents)}"
    if story.origin is not None:
        yield f"Split from   item {story.origin}"
    if story.sources:
        yield f"Repairs      items {_numbers(story.sources)}"
    yield f"Spent        {summary.amounts(story.metric_calls, story.tokens, story.cost)}\n"
    for time, step in story.steps:
        yield f"  {duration(time):>6}  {indented(step, ' ' * 10).lstrip()}"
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
            yield f"  reply ({call.reply.finish}):\n{indented(call.reply.text or call.reply.note)}"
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

"""Each repair: the stale proposals that went in, and what came out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flashevolve import events as ev
from flashevolve._util import text
from flashevolve._util.text import clip
from flashevolve.history.stories import Story
from flashevolve.report.diffs import artifact_text, diff
from flashevolve.report.lineage import ancestry, member_of
from flashevolve.report.markup import Content, Html, fitting, note, tag, text_block
from flashevolve.report.run import Run

_MAX_REPAIRS = 200
_MAX_TEXT = 4_000  # characters


def repairs(run: Run, room: int) -> Iterator[Content]:
    found = [story for story in run.stories.values() if story.sources]
    if not found:
        yield note("No proposal was repaired.")
        return
    line = ancestry(run)
    ranked = sorted(found, key=lambda story: (story.member not in line, story.member is None))
    entries = fitting((_entry(run, s, s is ranked[0]) for s in ranked[:_MAX_REPAIRS]), room)
    shown = sorted(zip(ranked, entries, strict=False), key=lambda pair: pair[0].item)
    yield tag("div.card.list", (entry for _, entry in shown))
    if len(shown) < len(found):
        yield note(
            f"Left out: {len(found) - len(shown):,} of {len(found):,} repairs. Those that became "
            "members come first. ",
            tag("code", "flashevolve show --item N"),
            " has any one.",
        )


def _entry(run: Run, repair: Story, opened: bool) -> Html:
    sources = [run.stories[item] for item in repair.sources]
    summary = tag(
        "summary",
        tag("b", f"Item {repair.item}"),
        tag(
            "span.aside",
            f"{text.count(len(sources), 'proposal')} → ",
            clip(repair.reason, 200),
        ),
        tag(f"span.badge.{repair.fate}", repair.fate),
    )
    before = tag("div", tag("h4", "Before"), (_before(run, source) for source in sources))
    after = tag("div", tag("h4", "After"), _after(run, repair, sources))
    return tag("details", summary, tag("div.body.pair", before, after), open="" if opened else None)


def _before(run: Run, source: Story) -> Content:
    verdict = run.verdicts.get(source.item)
    gap = f", {text.count(verdict.gap, 'version')} behind" if verdict and verdict.gap else ""
    return _change(run, f"Item {source.item}{gap}", source, source.parents)


def _after(run: Run, repair: Story, sources: Sequence[Story]) -> Iterator[Content]:
    # A result that repeats an earlier artifact is never queued, so it has no parents of its own.
    yield _change(run, f"Item {repair.item}", repair, repair.parents or sources[0].parents)
    for call in repair.calls:
        if isinstance(call, ev.ModelCalled) and call.reply:
            reply = text_block(clip(call.reply.text or call.reply.note, _MAX_TEXT))
            yield tag("details.inner", tag("summary", "The model's reply"), reply)


def _change(run: Run, title: str, story: Story, parents: Sequence[int]) -> Content:
    if story.artifact is None and story.change:
        return note(title), text_block(clip(story.change, _MAX_TEXT))
    if story.artifact is None:
        return note(f"No text: {clip(story.reason, _MAX_TEXT)}")
    if parents and (parent := member_of(run, parents[0])):
        against = f"{title}, against member {parent.serial}"
        return note(against), diff(parent.artifact, story.artifact)
    return note(title), artifact_text(story.artifact, _MAX_TEXT)

"""What changed between two artifacts: by line, and by word within lines that are alike."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence

from flashevolve._util import text as words
from flashevolve._util.text import clip
from flashevolve.pool import Artifact
from flashevolve.report.markup import Content, Html, join, note, tag, text_block

_CONTEXT = 2  # lines
_MAX_LINES = 200  # of one change
_MAX_LINE = 4_000  # characters
_MAX_TOKENS = 1_500  # matching is quadratic
_MAX_BYTES = 60_000
_TOKEN = re.compile(r"\d+\.\d+\s*|\w+\s*|\W\s*")


def artifact_text(artifact: Artifact, limit: int) -> Html:
    each = limit // len(artifact)
    return join(
        (_name(name, artifact), text_block(clip(text, each))) for name, text in artifact.items()
    )


def diff(before: Artifact, after: Artifact) -> Html:
    both = {**before, **after}
    changed = [name for name in both if before.get(name) != after.get(name)]
    if not changed:
        return note("The text is the same.")
    room = _MAX_BYTES // len(changed)
    return join(
        (_name(name, both), text_block(_within(room, _lines(before.get(name), after.get(name)))))
        for name in changed
    )


def _name(name: str, artifact: Artifact) -> Content:
    return tag("p.component", name) if len(artifact) > 1 else None


def _within(room: int, lines: Iterator[Html]) -> Iterator[Html]:
    for line in lines:
        if room < 0:
            yield tag("div.skip", "The rest of this change is left out.")
            return
        room -= len(line.encode())
        yield line


def _lines(before: str | None, after: str | None) -> Iterator[Html]:
    old, new = ([] if text is None else text.split("\n") for text in (before, after))
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind == "equal":
            yield from _unchanged(old[a:b])
        elif kind == "replace" and (edited := _by_word("\n".join(old[a:b]), "\n".join(new[c:d]))):
            yield edited
        else:
            yield from _whole("del", old[a:b])
            yield from _whole("ins", new[c:d])


def _unchanged(lines: Sequence[str]) -> Iterator[Html]:
    hidden = len(lines) - 2 * _CONTEXT
    for index, line in enumerate(lines):
        if hidden < 2 or not _CONTEXT <= index < _CONTEXT + hidden:
            yield tag("div.same", clip(line, _MAX_LINE))
        elif index == _CONTEXT:
            yield tag("div.skip", words.count(hidden, "unchanged line"))


def _whole(mark: str, lines: Sequence[str]) -> Iterator[Html]:
    for line in lines[:_MAX_LINES]:
        yield tag(f"{mark}.whole", clip(line, _MAX_LINE))
    if len(lines) > _MAX_LINES:
        yield tag("div.skip", f"{words.count(len(lines) - _MAX_LINES, 'more line')} left out")


def _by_word(before: str, after: str) -> Html | None:
    """Mark the changed words, or return None if the texts are too long or too unlike."""
    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    if max(len(before), len(after)) > _MAX_BYTES // 4:
        return None
    matcher = difflib.SequenceMatcher(None, old, new)
    if max(len(old), len(new)) > _MAX_TOKENS or matcher.ratio() < 0.5:
        return None
    parts: list[Content] = []
    for kind, a, b, c, d in matcher.get_opcodes():
        gone, come = "".join(old[a:b]), "".join(new[c:d])
        parts += (
            [gone] if kind == "equal" else [gone and tag("del", gone), come and tag("ins", come)]
        )
    return tag("div.edited", parts)

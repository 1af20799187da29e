"""Defines an edit and a veto on one, and applies edits to a text.

An edit is one idea, in one or more exact replacements. It is applied whole or not at all, and every
other byte of the text stays as it was. Each replacement remembers the text on either side of it, so
it can be found again after other edits have moved it.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs

from flashevolve._util.text import one_line
from flashevolve.history.edits import EditRecord, TrialRecord
from flashevolve.rows.row import EXAMPLES
from flashevolve.tasks.guards import words_of
from flashevolve.values import Json

Kind: TypeAlias = Literal["plain", "revision", "removal", "whole", "examples"]
Status: TypeAlias = Literal["kept", "dropped", "waiting"]

_LONGEST_SUMMARY = 160
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_TELLING_WORDS = 4  # a shorter sentence, such as a heading, may well belong to another idea too
_ALIKE = 0.8  # the share of two sentences' words that both have, if one only rewords the other


@attrs.frozen
class Change:
    """Replaces `old` by `new`, between the texts `before` and `after`.

    Each of those was long enough to be unique, and is empty at that end of the text.
    """

    old: str
    new: str
    before: str = ""
    after: str = ""


@attrs.frozen(kw_only=True)
class Edit:
    """One idea for one component. `summary` is the model's own line on it, if it gave one.

    A `revision` puts other words in place of the owner's, a `removal` takes some out, and a `whole`
    edit replaces all of the component, as a set of `examples` does. Each of those is tried alone.
    """

    id: int = 0
    component: str = ""
    changes: tuple[Change, ...]
    summary: str = ""
    kind: Kind = "plain"

    @property
    def removed(self) -> str:
        return _joined(change.old for change in self.changes)

    @property
    def added(self) -> str:
        return _joined(change.new for change in self.changes)

    @classmethod
    def from_json(cls, fields: Json) -> Edit:
        return cls(**{**fields, "changes": tuple(Change(**each) for each in fields["changes"])})

    @classmethod
    def of_record(cls, record: Json) -> Edit:
        """Return as much of an edit as its record has, which is enough to know it again."""
        return cls(
            component=record["component"],
            changes=(Change(record["removed"], record["added"]),),
            summary=record["summary"],
            kind="examples" if record["component"] == EXAMPLES else "plain",
        )

    def record(self, status: Status, reason: str = "", trial: TrialRecord | None = None) -> Json:
        """Report what became of the edit, for people."""
        summary = self.summary or self.added.removeprefix("- ") or f"Remove: {self.removed}"
        record = EditRecord(
            id=self.id,
            component=self.component,
            summary=one_line(summary, _LONGEST_SUMMARY),
            removed=self.removed,
            added=self.added,
            status=status,
            reason=reason,
            trial=trial,
        )
        return attrs.asdict(record)

    def reversed(self) -> Edit:
        changes = (Change(each.new, each.old, each.before, each.after) for each in self.changes)
        return attrs.evolve(self, changes=tuple(changes))


@attrs.frozen
class Veto:
    """An edit that the owner has ruled out, with the `sentences` by which it is known again.

    Those are the ones that it brought in, as plain words. A set of examples has one for each.
    """

    edit: Edit
    sentences: tuple[str, ...]

    @classmethod
    def on(cls, edit: Edit, seed: Iterable[str]) -> Veto:
        before = _plain("\n".join([edit.removed, *seed]))
        new = [each for each in _brought_in(edit) if each not in before]
        return cls(edit, tuple(filter(_is_telling, new)) or tuple(new))

    def is_in(self, text: str) -> bool:
        """Say whether a text has any of the sentences. A short one must stand alone."""
        words, whole = _plain(text), set(_sentences(text))
        return any(x in words if _is_telling(x) else x in whole for x in self.sentences)

    def covers(self, edit: Edit) -> bool:
        """Say whether an edit makes this change again, in part or in nearly the same words."""
        own = self.edit
        if (edit.component, edit.removed, edit.added) == (own.component, own.removed, own.added):
            return True
        if not own.added:
            gone = _plain(own.removed)
            return (
                bool(gone.strip())
                and gone in _plain(edit.removed)
                and gone not in _plain(edit.added)
            )
        if self.is_in(edit.added):
            return True
        if "examples" in (own.kind, edit.kind):
            return False
        # Another revision of the same long sentence is like this one only in what both keep.
        replaced = _sentences(own.removed)
        return any(
            _ALIKE <= _likeness(new, self.sentences) > _likeness(new, replaced)
            for new in _brought_in(edit)
        )


def _plain(text: str) -> str:
    return f" {' '.join(words_of(text))} "


def _sentences(text: str) -> list[str]:
    return [each for each in map(_plain, _SENTENCE_END.split(text)) if each.strip()]


def _brought_in(edit: Edit) -> list[str]:
    if edit.kind == "examples":
        return list(map(_plain, edit.added.split("\n")))
    kept = set(_sentences(edit.removed))
    return [each for each in _sentences(edit.added) if each not in kept]


def _is_telling(sentence: str) -> bool:
    return len(sentence.split()) >= _TELLING_WORDS


def _likeness(sentence: str, others: Iterable[str]) -> float:
    words, rivals = set(sentence.split()), (set(each.split()) for each in others)
    return max((len(words & each) / len(words | each) for each in rivals), default=0.0)


class _Span(NamedTuple):
    start: int
    end: int
    new: str


def change_at(text: str, start: int, end: int, new: str) -> Change:
    """Return the change that replaces `text[start:end]`."""
    first, last = start, end
    while first > 0 and not _is_anchor(text, text[first:start]):
        first = text.rfind("\n", 0, first - 1) + 1
    while last < len(text) and not _is_anchor(text, text[end:last]):
        last = found if (found := text.find("\n", last + 1)) >= 0 else len(text)
    return Change(text[start:end], new, text[first:start], text[end:last])


def apply(text: str, edits: Sequence[Edit]) -> str | None:
    """Return the text with all the edits, or None if one has lost its place or two overlap."""
    spans, find = [], _finder(text)
    for edit in edits:
        is_whole = edit.kind in ("whole", "examples")
        for change in edit.changes:
            span = _Span(0, len(text), change.new) if is_whole else find(change)
            if span is None:
                return None
            spans.append(span)
    spans.sort(key=lambda span: span[:2])
    if any(first.end > second.start for first, second in itertools.pairwise(spans)):
        return None
    parts, position = [], 0
    for span in spans:
        parts += [text[position : span.start], span.new]
        position = span.end
    return "".join([*parts, text[position:]])


@functools.lru_cache(maxsize=8)
def _finder(text: str) -> Callable[[Change], _Span | None]:
    """Remember where changes go in a text, since each is checked, composed and tried in turn."""
    return functools.cache(functools.partial(_find, text))


def _find(text: str, change: Change) -> _Span | None:
    old, new, before, after = attrs.astuple(change)
    if before.strip() and text.count(before + old) == 1:
        start = text.index(before + old) + len(before)
        if not old and new[:1] in "\r\n" and after.lstrip(" \t")[:1] in "\r\n":
            # It is a new line, and the line before it may have grown.
            start = _end_of_line(text, start)
    elif not before.strip() and text.startswith(before + old):
        start = len(before)
    elif old.strip() and text.count(old) == 1:
        start = text.index(old)
    elif after.strip() and text.count(old + after) == 1:
        start = text.index(old + after)
    elif not after.strip() and text.endswith(old + after):
        start = len(text) - len(old + after)
    else:
        return None
    return _Span(start, start + len(old), new)


def _end_of_line(text: str, position: int) -> int:
    end = text.find("\n", position)
    return position + len(text[position : end if end >= 0 else None].removesuffix("\r"))


def _is_anchor(text: str, part: str) -> bool:
    return bool(part.strip()) and text.count(part) == 1


def _joined(texts: Iterable[str]) -> str:
    return "\n".join(text.strip() for text in texts if text.strip())

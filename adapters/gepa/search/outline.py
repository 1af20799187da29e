"""Every block that has been written for a prompt, each in its place, and prompts made from them.

A *lesson* is a block that the search may put in or leave out: a new one, or a revision or removal
of an earlier one. A *selection* is a set of lessons, held as the bits of an integer.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from flashevolve.adapters.gepa.search.blocks import ITEM_MARKER, Block, Kind, split_blocks
from flashevolve.pool import Artifact

Selection: TypeAlias = int


def selection_of(numbers: Iterable[int]) -> Selection:
    return sum({1 << number for number in numbers})


def lessons_in(selection: Selection) -> list[int]:
    return [number for number, bit in enumerate(f"{selection:b}"[::-1]) if bit == "1"]


@attrs.frozen(kw_only=True)
class Entry:
    """A block of an outline. Other entries are named by their numbers.

    It goes under `parent` and directly `after` another. Or else it takes the place of the one that
    it `revises`; with no text, it removes that one. The prompt that the search began from is
    `original`.
    """

    component: str
    text: str
    kind: Kind = "line"
    blank_lines: int = 0
    parent: int | None = None
    after: int | None = None
    revises: int | None = None
    original: bool = False

    @property
    def is_lesson(self) -> bool:
        """Whether it is chosen for itself. A new heading appears with what is under it."""
        structural = self.revises is None and self.kind in ("heading", "closing")
        return not (self.original or structural)


def blocks_of(text: str, *, whole: bool) -> Sequence[Block]:
    return (Block(text, "whole"),) if whole else split_blocks(text)


@attrs.frozen(slots=False)
class Outline:
    """A starting artifact, and its entries by number. `whole` components are one block each."""

    start: Mapping[str, str]
    whole: tuple[str, ...]
    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, start: Artifact, whole: Collection[str] = ()) -> Outline:
        entries: list[Entry] = []
        for name, text in start.items():
            first = len(entries)
            entries += (
                Entry(
                    component=name,
                    text=block.text,
                    kind=block.kind,
                    blank_lines=block.blank_lines,
                    parent=None if block.parent is None else first + block.parent,
                    after=first + position - 1 if position else None,
                    original=True,
                )
                for position, block in enumerate(blocks_of(text, whole=name in whole))
            )
        return cls(dict(start), tuple(whole), tuple(entries))

    def extended(self, entries: Iterable[Entry]) -> Outline:
        return attrs.evolve(self, entries=(*self.entries, *entries))

    @functools.cached_property
    def lessons(self) -> list[int]:
        return [number for number, entry in enumerate(self.entries) if entry.is_lesson]

    @functools.cached_property
    def order(self) -> list[int]:
        """The entries that have a place of their own, in the order of the text."""
        order: list[int] = []
        for number, entry in enumerate(self.entries):
            if entry.revises is None:
                order.insert(0 if entry.after is None else order.index(entry.after) + 1, number)
        return order

    def place_of(self, number: int) -> int:
        """Return the entry whose place this one takes, which is itself unless it is a revision."""
        while (revised := self.entries[number].revises) is not None:
            number = revised
        return number

    def ancestors(self, number: int) -> Iterator[int]:
        while (parent := self.entries[number].parent) is not None:
            yield (number := parent)

    def needs(self, number: int) -> Selection:
        """Return a lesson together with those that it revises or is nested in."""
        entry, needed = self.entries[number], 0
        if (other := entry.parent if entry.revises is None else entry.revises) is not None:
            needed = self.needs(other)
        return needed | entry.is_lesson << number

    def select(self, preferred: Iterable[int]) -> Selection:
        """Select these lessons. Of two revisions of one block, the first is taken."""
        selection, revisions = 0, dict[int, int]()
        for number in preferred:
            added = self.needs(number) & ~selection
            claims = {self.entries[each].revises: each for each in lessons_in(added)}
            if not any(revised in revisions for revised in claims):
                revisions.update({old: new for old, new in claims.items() if old is not None})
                selection |= added
        return selection

    def shown(self, selection: Selection, component: str) -> dict[int, int]:
        """Map the places that a selection fills, in order, to the entry that fills each."""
        entries = self.entries
        versions = {self.place_of(number): number for number in lessons_in(selection)}
        places = [place for place in self.order if entries[place].component == component]
        filled = {
            place
            for place in places
            if (entries[place].original or place in versions)
            and entries[versions.get(place, place)].text
        }
        parents = {entries[place].parent for place in places if entries[place].original}
        filled -= {p for p in filled if entries[p].kind == "heading" and p in parents}
        filled -= {p for p in filled if entries[p].kind == "closing"}
        filled |= {above for place in filled for above in self.ancestors(place)}
        filled |= {
            p for p in places if entries[p].kind == "closing" and entries[p].parent in filled
        }
        # A block that was to be removed stays as long as something is under it.
        return {
            place: versions[place] if place in versions and entries[versions[place]].text else place
            for place in places
            if place in filled
        }

    def render(self, selection: Selection) -> dict[str, str]:
        """Write out the artifact. A component with no lesson is as it began, to the byte."""
        changed = {self.entries[number].component for number in lessons_in(selection)}
        return {
            name: self._written(selection, name) if name in changed else text
            for name, text in self.start.items()
        }

    def _written(self, selection: Selection, component: str) -> str:
        shown, start = self.shown(selection, component), self.start[component]
        if component in self.whole:
            return "".join(self.entries[number].text for number in shown.values())
        texts = {place: self.entries[number].text for place, number in shown.items()}
        self._mark_items(texts)
        parts: list[str] = []
        previous: Entry | None = None
        for place, text in texts.items():
            entry = self.entries[place]
            parts += ["\n" * (1 + _blank_lines(previous, entry)) if previous else "", text]
            previous = entry
        written = "".join(parts) + ("\n" if start.endswith("\n") else "")
        return written.replace("\n", "\r\n") if "\r\n" in start else written

    def _mark_items(self, texts: dict[int, str]) -> None:
        """Give the items of each list that has changed one kind of marker, and number them."""
        lists: dict[tuple[int | None, int], list[int]] = collections.defaultdict(list)
        breaks = collections.Counter[int | None]()
        for place in texts:
            entry = self.entries[place]
            if entry.kind == "item":
                lists[entry.parent, breaks[entry.parent]].append(place)
            else:
                breaks[entry.parent] += 1
        for places in lists.values():
            first = ITEM_MARKER.match(self.entries[min(places)].text)
            if first is None:
                continue
            for count, place in enumerate(places, self._first_number(places)):
                marker = f"{count}{first[3]}" if first[2] else first[4]
                own = ITEM_MARKER.match(texts[place])
                if own and (first[2] or texts[place] != self._original_text(place)):
                    texts[place] = f"{first[1]}{marker} {texts[place][own.end() :]}"
                elif not own:
                    texts[place] = f"{first[1]}{marker} {texts[place]}"

    def _first_number(self, places: Sequence[int]) -> int:
        """Start from 1, unless the original list goes on from an earlier one."""
        first = self.entries[places[0]]
        marker = ITEM_MARKER.match(first.text)
        before = self.entries[first.after] if first.after is not None else None
        goes_on = first.original and not (before and before.kind == "item")
        return int(marker[2]) if marker and marker[2] and goes_on else 1

    def _original_text(self, place: int) -> str | None:
        return self.entries[place].text if self.entries[place].original else None


def _blank_lines(previous: Entry, entry: Entry) -> int:
    """Keep an entry's own spacing, unless a new neighbour would then run into it."""
    if previous.original and entry.original:
        return entry.blank_lines
    if entry.kind == "item" and previous.kind == "item" and previous.parent == entry.parent:
        return min(entry.blank_lines, previous.blank_lines)
    if entry.kind == "closing" or previous.kind == "heading":
        return entry.blank_lines
    apart = "whole" in (entry.kind, previous.kind) or entry.kind == "heading"
    leaves_list = previous.kind == "item" and entry.kind != "item"
    return max(entry.blank_lines, int(apart or leaves_list))

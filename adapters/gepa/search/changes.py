"""Finds the lessons in a rewritten prompt: what is new, what is said again, and what is gone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from flashevolve.adapters.gepa.search.blocks import Block
from flashevolve.adapters.gepa.search.outline import Entry, Outline, Selection, blocks_of
from flashevolve.adapters.gepa.search.similarity import SAME, Similarity, content, pair_up

_FEW_BLOCKS = 3
_KEPT_IN_A_FRESH_START = 0.25
_ADDS_ENOUGH = 1.25  # times the words of the block that it revises


@attrs.frozen
class Changes:
    """The outline with a rewrite's new entries, and the lessons that the rewrite gave.

    `lessons` are the new ones and the known ones that it gave again. `refusals` say why others
    were left out.
    """

    outline: Outline
    lessons: tuple[int, ...]
    refusals: tuple[str, ...]


class Rewrite:
    """A model's new text for one component, aligned with the outline.

    `seen` is the selection that the model was shown, or None if it was shown another outline.
    """

    def __init__(self, outline: Outline, component: str, seen: Selection | None, text: str) -> None:
        self._outline, self._component = outline, component
        self._whole = component in outline.whole
        self.blocks = blocks_of(text, whole=self._whole)
        self._seen = {} if seen is None else outline.shown(seen, component)
        entries = outline.entries
        self._places = [place for place in outline.order if entries[place].component == component]
        self._texts = [block.text for block in self.blocks]
        self._alike = Similarity(self._texts, [entries[place].text for place in self._places])
        self._matches = self._match()

    def _match(self) -> dict[int, int]:
        """Map the rewrite's blocks to the places of the entries that say the same."""
        if self._whole:
            return {0: self._places[0]}
        entries, matches = self._outline.entries, dict[int, int]()
        unseen = {place: place for place in self._places if place not in self._seen}
        for structural in (True, False):
            for versions in (self._seen, unseen):
                mine = [
                    position
                    for position, block in enumerate(self.blocks)
                    if position not in matches and _is_structural(block) == structural
                ]
                theirs = [p for p in versions if _is_structural(entries[p]) == structural]
                texts = [entries[versions[place]].text for place in theirs]
                pairs = pair_up([self._texts[position] for position in mine], texts, self._alike)
                matches |= {mine[left]: theirs[right] for left, right in pairs.items()}
        self._match_renamed_headings(matches)
        return matches

    def _match_renamed_headings(self, matches: dict[int, int]) -> None:
        """A heading with a new name is the one that most of its blocks were under before."""
        entries = self._outline.entries
        for position, block in reversed(list(enumerate(self.blocks))):
            if block.kind != "heading" or position in matches:
                continue
            children = [at for at, child in enumerate(self.blocks) if child.parent == position]
            parents = [entries[matches[at]].parent for at in children if at in matches]
            usual = max(parents, key=parents.count, default=None)
            if usual is None or usual in matches.values() or entries[usual].kind != "heading":
                continue
            if 2 * parents.count(usual) >= len(children):
                matches[position] = usual

    @property
    def _seen_content(self) -> list[int]:
        return [place for place in self._seen if not _is_structural(self._outline.entries[place])]

    @property
    def starts_afresh(self) -> bool:
        """Whether it keeps little of a prompt that had a good deal to keep."""
        seen = self._seen_content
        kept = set(seen) & set(self._matches.values())
        return len(seen) > _FEW_BLOCKS and len(kept) <= _KEPT_IN_A_FRESH_START * len(seen)

    def share_known(self, selection: Selection, besides: Sequence[str]) -> float:
        """Return the share of its blocks that a selection has, leaving out those `besides`."""
        ignored = set(map(content, besides))
        own = [at for at, text in enumerate(self._texts) if content(text) not in ignored]
        shown = self._outline.shown(selection, self._component)
        return sum(self._matches.get(at) in shown for at in own) / max(1, len(own))

    @property
    def new_blocks(self) -> list[Block]:
        return [block for at, block in enumerate(self.blocks) if at not in self._matches]

    def clashes_with(self, selection: Selection) -> bool:
        """Say whether both it and the selection have sections that the other does not know of.

        The two may then mean one section by different names, which only a model can tell.
        """
        shown, matched = self._outline.shown(selection, self._component), self._matches.values()
        unknown = [place for place in shown if place not in self._seen and place not in matched]
        theirs = any(self._outline.entries[place].kind == "heading" for place in unknown)
        return theirs and any(block.kind == "heading" for block in self.new_blocks)

    def changes(self, refuse: Callable[[Outline, int], str | None]) -> Changes:
        """Add its lessons to the outline, but for those that `refuse` gives a reason against."""
        outline, places = self._outline, dict(self._matches)
        lessons: list[int] = []
        refusals: list[str] = []

        def add(entry: Entry) -> int | None:
            nonlocal outline
            number, extended = len(outline.entries), outline.extended([entry])
            if entry.is_lesson and (reason := refuse(extended, number)):
                refusals.append(reason)
                return None
            outline = extended
            lessons.extend([number] if entry.is_lesson else [])
            return number

        for position, block in enumerate(self.blocks):
            if (place := self._matches.get(position)) is None:
                entry = self._new_entry(outline, position, places)
                if entry and (number := add(entry)) is not None:
                    places[position] = number
            elif place not in self._seen and outline.entries[place].is_lesson:
                lessons.append(place)
            elif place in self._seen and self._revises(block, self._seen[place]):
                known = self._known_revision(self._seen[place], block.text)
                if known is None:
                    add(self._revision(self._seen[place], block.text))
                else:
                    lessons.append(known)
        for place in self._removed():
            if (known := self._known_revision(self._seen[place], "")) is None:
                add(self._revision(self._seen[place], ""))
            else:
                lessons.append(known)
        return Changes(outline, tuple(lessons), tuple(dict.fromkeys(refusals)))

    def _new_entry(self, outline: Outline, position: int, places: dict[int, int]) -> Entry | None:
        """Place a block after the one before it in its section. None if that was refused."""
        block = self.blocks[position]
        if block.parent is not None and block.parent not in places:
            return None
        parent = None if block.parent is None else places[block.parent]
        earlier = (places[at] for at in reversed(range(position)) if at in places)
        siblings = (place for place in earlier if outline.entries[place].parent == parent)
        after = next(siblings, None)
        if after is not None:  # and after all that is under it
            after = [n for n in outline.order if n == after or after in outline.ancestors(n)][-1]
        elif parent is None and self._places and self._opens_with_front_matter():
            after = self._places[0]
        return Entry(
            component=self._component,
            text=block.text,
            kind=block.kind,
            blank_lines=block.blank_lines,
            parent=parent,
            after=parent if after is None else after,
        )

    def _opens_with_front_matter(self) -> bool:
        return self._outline.entries[self._places[0]].text.startswith("---\n")

    def _revision(self, revised: int, text: str) -> Entry:
        return Entry(component=self._component, text=text, revises=revised)

    def _revises(self, block: Block, number: int) -> bool:
        """Say whether a block was changed on purpose, and not just put in other words.

        A model that rewords most lines means nothing by it, unless a line says a good deal more.
        """
        old = self._outline.entries[number].text
        if self._whole:
            return block.text.strip() != old.strip()
        if _is_structural(block) or content(block.text) == content(old):
            return False
        if len(content(block.text)) >= _ADDS_ENOUGH * len(content(old)):
            return True
        others = [
            content(self._texts[position]) == content(self._outline.entries[self._seen[place]].text)
            for position, place in self._matches.items()
            if place in self._seen and self._seen[place] != number
        ]
        if len(others) < _FEW_BLOCKS:
            return self._outline.entries[number].original
        return sum(others) >= 0.7 * len(others)

    def _known_revision(self, revised: int, text: str) -> int | None:
        old = self._outline.entries[revised].text
        for number, entry in enumerate(self._outline.entries):
            if entry.revises != revised or bool(entry.text) != bool(text):
                continue
            if self._whole and entry.text != text:
                continue
            ours, theirs = (set(content(each)) ^ set(content(old)) for each in (text, entry.text))
            if ours == theirs or 2 * len(ours & theirs) > SAME * (len(ours) + len(theirs)):
                return number
        return None

    def _removed(self) -> list[int]:
        """List the original blocks that it left out. Other lessons go only on the evidence."""
        entries, kept = self._outline.entries, set(self._matches.values())
        gone = [p for p in self._seen_content if entries[p].original and p not in kept]
        forgot = len(gone) > max(_FEW_BLOCKS, len(self._seen_content) / 3)
        return [] if forgot else gone


def _is_structural(block: Block | Entry) -> bool:
    return block.kind in ("heading", "closing")

"""Applies lines to add and remove to a prompt, each in the section where it belongs.

The search asks for a whole prompt, and some models answer with only what they would change.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from flashevolve.adapters.gepa.search.blocks import ITEM_MARKER, Block, split_blocks
from flashevolve.adapters.gepa.search.outline import Entry, Outline
from flashevolve.adapters.gepa.search.similarity import Similarity, content, pair_up

_REPLACES = 0.3  # the similarity from which an added block takes the place of a removed one


def apply_edits(prompt: str, add: Sequence[str], remove: Sequence[str]) -> str:
    """Return the prompt without the lines in `remove`, and with those in `add`."""
    outline = Outline.of({"": prompt})
    old, added = [entry.text for entry in outline.entries], split_blocks("\n".join(add))
    alike = Similarity(old, [block.text for block in added])
    unwanted = [block.text for block in split_blocks("\n".join(remove)) if block.kind != "heading"]
    removed = set(pair_up(unwanted, old, alike).values())
    known = {content(text): number for number, text in enumerate(old) if number not in removed}
    places: dict[int, int] = {}
    for position, block in enumerate(added):
        if (same := known.get(content(block.text))) is not None:
            places[position] = same
            continue
        replaced = max(sorted(removed), key=lambda n: alike(block.text, old[n]), default=None)
        if replaced is not None and alike(block.text, old[replaced]) >= _REPLACES:
            removed.remove(places.setdefault(position, replaced))
            entry = Entry(component="", text=block.text, revises=replaced)
        else:
            places[position] = len(outline.entries)
            parent = None if block.parent is None else places[block.parent]
            entry = _placed(outline, block, parent, alike)
        outline = outline.extended([entry])
    outline = outline.extended(Entry(component="", text="", revises=n) for n in sorted(removed))
    return outline.render(outline.select(outline.lessons))[""]


def _placed(outline: Outline, block: Block, parent: int | None, alike: Similarity) -> Entry:
    """Put a block at the end of its section. One that names none goes beside its like."""
    entries, order = outline.entries, outline.order
    entry = Entry(component="", text=block.text, kind=block.kind, parent=parent)
    headings = [number for number in order if entries[number].kind == "heading"]
    items = [number for number in order if entries[number].kind == "item"]
    if parent is None and block.kind == "item" and items:
        mixed = {each.parent for each in entries if each.kind == "line" and each.revises is None}
        lists = [number for number in items if entries[number].parent not in mixed] or items
        like = max(lists, key=lambda n: _likeness(block.text, entries[n].text, alike))
        entry = attrs.evolve(entry, parent=entries[like].parent)
    elif parent is None and block.kind != "heading" and headings and order[0] != headings[0]:
        return attrs.evolve(entry, after=order[order.index(headings[0]) - 1])
    section = [n for n in order if entry.parent in (None, n, *outline.ancestors(n))]
    inside = [
        n for n in section if entries[n].kind != "closing" or entries[n].parent != entry.parent
    ]
    if block.kind == "item":
        inside = [number for number in inside if entries[number].kind == "item"] or inside
    return attrs.evolve(entry, after=inside[-1] if inside else None)


def _likeness(item: str, other: str, alike: Similarity) -> tuple[bool, float]:
    """Items of one list open alike, as with a term in bold."""
    bold = [ITEM_MARKER.sub("", text, count=1).startswith("**") for text in (item, other)]
    return bold[0] == bold[1], alike(item, other)

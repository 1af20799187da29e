"""Tells when two blocks say the same thing in other words."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence

from flashevolve.adapters.gepa.search.blocks import ITEM_MARKER
from flashevolve.tasks.guards import words_of

SAME = 0.5
"""The similarity from which two blocks are one lesson."""

_STEM = 6  # letters, so that "indicates" and "indicated" are one word


@functools.lru_cache(maxsize=8192)
def content(text: str) -> tuple[str, ...]:
    """Return a block's words, which are equal for blocks that differ only in layout."""
    marker = ITEM_MARKER.match(text)
    return tuple(words_of(text[marker.end() :] if marker else text)) or (text.strip(),)


@functools.lru_cache(maxsize=8192)
def _stems(text: str) -> frozenset[str]:
    return frozenset(word[:_STEM] if word.isalpha() else word for word in content(text))


class Similarity:
    """Compares blocks by the words that they share, from 0 to 1.

    The blocks of one document say different things. So the more of them a word is in, the less it
    counts: that discounts a shared sentence frame, and small words in any language.
    """

    def __init__(self, *documents: Sequence[str]) -> None:
        self._weights: dict[str, float] = {}
        for blocks in documents:
            counts = collections.Counter(stem for block in blocks for stem in _stems(block))
            for stem, count in counts.items():
                common = count > 1 and 2 * count >= len(blocks)
                weight = 0.02 if common else count**-0.5
                self._weights[stem] = min(weight, self._weights.get(stem, 1.0))
        self._totals: dict[str, float] = {}

    def __call__(self, left: str, right: str) -> float:
        shared = _stems(left) & _stems(right)
        if not shared:
            return 0.0
        return 2 * self._weigh(shared) / (self._total(left) + self._total(right))

    def covered(self, part: str, whole: str) -> float:
        """Return the share of one block's words that another has too."""
        return self._weigh(_stems(part) & _stems(whole)) / self._total(part)

    def _total(self, text: str) -> float:
        if text not in self._totals:
            self._totals[text] = self._weigh(_stems(text))
        return self._totals[text]

    def _weigh(self, stems: Iterable[str]) -> float:
        # Sorted, since a set's order differs between processes and a replay must not.
        return sum(sorted([self._weights.get(stem, 1.0) for stem in stems]))


def pair_up(left: Sequence[str], right: Sequence[str], alike: Similarity) -> dict[int, int]:
    """Pair each block on the left with at most one on the right, the most alike first."""
    pairs: dict[int, int] = {}
    unpaired: dict[tuple[str, ...], list[int]] = {}
    for position, text in enumerate(right):
        unpaired.setdefault(content(text), []).append(position)
    for position, text in enumerate(left):
        if equal := unpaired.get(content(text)):
            pairs[position] = equal.pop(0)
    free = {position for positions in unpaired.values() for position in positions}
    scored = [
        (-score, mine, theirs)
        for mine, text in enumerate(left)
        if mine not in pairs
        for theirs in free
        if (score := alike(text, right[theirs])) >= SAME
    ]
    for _, mine, theirs in sorted(scored):
        if mine not in pairs and theirs in free:
            pairs[mine] = theirs
            free.remove(theirs)
    return pairs

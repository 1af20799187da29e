"""GEPA's parent selection: favour the members that are best at some validation row.

Results depend on serials, rows and scores alone, never on the order they are given in.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol


class Scored(Protocol):
    """What selection reads of a pool member."""

    @property
    def serial(self) -> int: ...

    @property
    def scores(self) -> Mapping[int, float]: ...

    @property
    def mean(self) -> float: ...


def fronts(members: Iterable[Scored]) -> dict[int, frozenset[int]]:
    """Map each validation row to the serials tied for its top score."""
    top: dict[int, float] = {}
    tied: dict[int, list[int]] = {}
    for member in members:
        serial = member.serial
        for row, score in member.scores.items():
            best = top.get(row)
            if score == best:
                tied[row].append(serial)
            elif best is None or score > best:
                top[row], tied[row] = score, [serial]
    return {row: frozenset(tied[row]) for row in sorted(tied)}


def survivors(members: Iterable[Scored]) -> dict[int, int]:
    """Map each member that the others do not cover to the number of fronts it is in.

    Members are visited from the lowest mean up; equal means go by first front, then by serial.
    One is dropped if each of its fronts still holds another. A single pass is enough, since a
    member that is alone in a front stays so.
    """
    pool = list(members)
    means = {member.serial: member.mean for member in pool}
    by_row = fronts(pool)
    rows_won = _rows_won(by_row)
    standing = {row: len(front) for row, front in by_row.items()}
    kept = {}
    for serial in sorted(rows_won, key=lambda serial: (means[serial], rows_won[serial][0], serial)):
        rows = rows_won[serial]
        if any(standing[row] == 1 for row in rows):
            kept[serial] = len(rows)
            continue
        for row in rows:
            standing[row] -= 1
    return dict(sorted(kept.items()))


def draw(weights: Mapping[int, int], rng: random.Random) -> int:
    """Pick a serial with probability proportional to its weight. Some weight must be positive."""
    serials = sorted(weights)
    if not any(weights.values()):
        raise ValueError("there is no member to draw: none has a validation score")
    return rng.choices(serials, [weights[serial] for serial in serials])[0]


def _rows_won(by_row: Mapping[int, Collection[int]]) -> dict[int, list[int]]:
    rows_won = defaultdict(list)
    for row, front in by_row.items():
        for serial in front:
            rows_won[serial].append(row)
    return rows_won

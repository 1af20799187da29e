"""Splits rows by a seeded shuffle, which depends on every row of the file."""

import random
from collections.abc import Sequence

from flashevolve.errors import ConfigError
from flashevolve.rows.answers import label_key, look_like_labels
from flashevolve.rows.row import Row

# Every candidate is scored on all the validation rows, so more of them buys fewer proposals.
MAX_SCORING_ROWS = 300

Group = list[Row]


def split(source: str, rows: Sequence[Row], *, parts: int, seed: int) -> list[list[Row]]:
    """Return the training rows, then `parts - 1` sets to score on, sized 4:3 or 4:3:3."""
    groups = _same_input_groups(rows)
    if len(groups) < parts:
        raise ConfigError(
            f"{source} has too few rows to split: it takes {parts} different inputs, and it has "
            f"{len(groups)}. Add rows (30 or more work best), or pass a second file as --val."
        )
    generator = random.Random(seed)
    generator.shuffle(groups)
    if look_like_labels([row["answer"] for row in rows]):
        # Dealt out one label after another, each set gets its share of every label.
        groups.sort(key=lambda group: label_key(group[0]["answer"]))
    scoring = min(MAX_SCORING_ROWS / len(rows), 3 / (4 + 3 * (parts - 1)))
    hands = _deal(groups, [1 - scoring * (parts - 1), *[scoring] * (parts - 1)])
    sets = [[row for group in hand for row in group] for hand in hands]
    for members in sets:
        generator.shuffle(members)
    return sets


def _same_input_groups(rows: Sequence[Row]) -> list[Group]:
    groups: dict[str, Group] = {}
    for row in rows:
        groups.setdefault(" ".join(row["input"].casefold().split()), []).append(row)
    return list(groups.values())


def _deal(groups: Sequence[Group], shares: Sequence[float]) -> list[list[Group]]:
    """Give each group to the hand that is furthest short of its share."""
    hands: list[list[Group]] = [[] for _ in shares]
    owed = [0.0] * len(shares)
    for group in groups:
        owed = [debt + share * len(group) for debt, share in zip(owed, shares, strict=True)]
        neediest = owed.index(max(owed))
        owed[neediest] -= len(group)
        hands[neediest].append(group)
    for hand in hands:
        if not hand:
            hand.append(max(hands, key=len).pop())
    return hands

"""Tells the history behind a policy's facts, one event to a line."""

from __future__ import annotations

from collections.abc import Iterator

from flashevolve.policy import Staleness
from flashevolve.pool import Change, Member, Pool


def narrate(facts: Staleness) -> str:
    return "\n".join(f"  version {version}: {line}" for version, line in _lines(facts))


def _lines(facts: Staleness) -> Iterator[tuple[int, str]]:
    pool, item, seed = facts.pool, facts.item, facts.pool.members[0]
    scored = "not scored yet" if seed.provisional else f"scoring {seed.mean:.2f}"
    for version in range(pool.version + 1):
        if version:
            yield version, _change(pool, pool.changes[version - 1])
        else:
            yield version, f"the seed is member {seed.serial}, {scored}"
        if version == item.version:
            data = "" if item.data is None else f", with the data {item.data!r}"
            yield version, f"the item is made from {_members(item.parents)}{data}"
    others = f", and {facts.waiting} more waiting" if facts.waiting else ""
    yield pool.version, f"the item is judged, with a gap of {facts.gap}{others}"


def _change(pool: Pool, change: Change) -> str:
    member, now = change.member, pool[change.member.serial]
    if change.kind == "retracted":
        return f"member {member.serial} is retracted"
    if not member.provisional:
        return f"{_child(member)} is committed, scoring {member.mean:.2f}"
    later = "" if now.provisional else f", and later confirmed, scoring {now.mean:.2f}"
    return f"{_child(member)} is published provisionally{later}"


def _child(member: Member) -> str:
    return f"member {member.serial}, a child of {_members(member.parents)},"


def _members(serials: tuple[int, ...]) -> str:
    return " and ".join(f"member {serial}" for serial in serials) or "nothing"

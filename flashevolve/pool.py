"""Defines the pool: the artifacts and their scores at one version."""

from __future__ import annotations

import bisect
import copy
import functools
import hashlib
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from flashevolve._util.packing import LONG, STORED_AS, Recent, Stored, text_of, utf8
from flashevolve.errors import ConfigError
from flashevolve.values import FrozenMap, Json

Artifact: TypeAlias = Mapping[str, str]
"""Text by component name."""

Scores: TypeAlias = Mapping[int, float]
"""Scores by validation row. Higher is better."""


def as_artifact(texts: Artifact) -> Artifact:
    if not isinstance(texts, Mapping) or not texts:
        raise ConfigError(
            f"an artifact is a non-empty dict such as {{'prompt': 'Be brief.'}}, got {texts!r}"
        )
    for name, text in texts.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise ConfigError(f"an artifact maps names to text, got {name!r}: {text!r}")
    return FrozenMap(texts)


def fingerprint(artifact: Artifact) -> str:
    """Return a short hash of an artifact."""
    digest = hashlib.sha256()
    for name in sorted(artifact):
        for text in (name, artifact[name]):
            digest.update(utf8(text))
            digest.update(b"\xff")  # which no text holds
    return digest.hexdigest()[:32]


def as_scores(scores: Scores) -> Scores:
    if not _are_plain(scores):
        scores = _checked(scores)
    # A large pool has millions of scores, so its members share their rows, and each its values.
    rows, shared = _shared(tuple(sorted(scores))), {score: score for score in scores.values()}
    values = map(shared.__getitem__, map(scores.__getitem__, rows))
    return FrozenMap(zip(rows, values, strict=True))


@functools.lru_cache(4)
def _shared(rows: tuple[int, ...]) -> tuple[int, ...]:
    return rows


def _are_plain(scores: Scores) -> bool:
    return (
        isinstance(scores, dict)
        and set(map(type, scores)) <= {int}
        and set(map(type, scores.values())) <= {float}
        and sum(map(abs, scores.values())) < 1e300
    )


def _checked(scores: Scores) -> Scores:
    if not isinstance(scores, Mapping) or not all(hasattr(row, "__index__") for row in scores):
        raise ConfigError(
            f"scores are a dict by row number, such as {{0: 1.0}}, got {reprlib.repr(scores)}"
        )
    for row, score in scores.items():
        # The bound keeps their sum finite too.
        if (
            isinstance(score, str)
            or not hasattr(score, "__float__")
            or not abs(float(score)) < 1e300
        ):
            raise ConfigError(
                f"the score of row {row} is {score!r}; it must be a number under 1e300 in size"
            )
    return {int(row): float(score) for row, score in scores.items()}


@attrs.frozen
class Member:
    """An artifact in the pool. A provisional one has partial scores, or none, and never wins.

    `calls_before` is the metric calls that the run had spent when it got these scores, and
    `data`, `tiebreak` and `overall` are what its `Commit` carried.
    """

    serial: int
    artifact: Artifact = attrs.field(converter=as_artifact, metadata={STORED_AS: "_held"})
    parents: tuple[int, ...] = ()
    scores: Scores = attrs.field(factory=dict, converter=as_scores, repr=False)
    provisional: bool = False
    calls_before: int = 0
    data: Json = attrs.field(default=None, repr=False, hash=False)
    tiebreak: float = attrs.field(default=0.0, repr=False)
    overall: float | None = attrs.field(default=None, repr=False)

    @functools.cached_property
    def mean(self) -> float:
        """The member's score: the mean of its rows', unless it has an `overall` one."""
        if self.overall is not None:
            return self.overall
        return math.fsum(self.scores.values()) / len(self.scores) if self.scores else 0.0


def _rank(member: Member) -> tuple[float, float, int]:
    return member.mean, member.tiebreak, -member.serial


@attrs.frozen(eq=False)
class _PackedArtifact:
    texts: dict[str, Stored]


def packed(member: Member, recent: Recent) -> Member:
    """Return an equal member that shares its long texts with those before it."""
    if all(len(text) < LONG for text in member.artifact.values()):
        return member
    texts = {name: recent.pack(text) for name, text in member.artifact.items()}
    object.__setattr__(member := copy.copy(member), "artifact", _PackedArtifact(texts))
    return member


@functools.lru_cache(8)
def _unpacked(held: _PackedArtifact) -> Artifact:
    return FrozenMap((name, text_of(stored)) for name, stored in held.texts.items())


def _artifact(member: Any) -> Artifact:
    held: Artifact | _PackedArtifact = member._held
    return _unpacked(held) if isinstance(held, _PackedArtifact) else held


# The slot may hold a packed artifact, and the attribute always gives a dict.
_slot = vars(Member)["artifact"]
type.__setattr__(Member, "_held", _slot)
type.__setattr__(Member, "artifact", property(_artifact, _slot.__set__))


@attrs.frozen
class Change:
    """One step of the pool's version."""

    kind: Literal["added", "retracted"]
    member: Member


@attrs.frozen
class Pool:
    """The members in order of serial, and the changes that led to them.

    `named_best` is the serial of the member that a commit last named as the best.
    """

    members: tuple[Member, ...]
    changes: tuple[Change, ...] = attrs.field(default=(), repr=False)
    named_best: int | None = attrs.field(default=None, repr=False)

    @property
    def version(self) -> int:
        return len(self.changes)

    @functools.cached_property
    def confirmed(self) -> tuple[Member, ...]:
        return tuple(member for member in self.members if not member.provisional)

    @functools.cached_property
    def best(self) -> Member:
        """The named best, else the first confirmed member of top mean and tiebreak, or the seed."""
        if self.named_best is not None:
            return self[self.named_best]
        return max(self.confirmed, key=_rank, default=self.members[0])

    @functools.cached_property
    def head(self) -> Member:
        """The member to build on: the newest provisional one since the best, or else the best."""
        if len(self.confirmed) == len(self.members):
            return self.best
        newest = next((member for member in reversed(self.members) if member.provisional), None)
        return newest if newest and newest.serial > self.best.serial else self.best

    @property
    def newest(self) -> Member:
        """The last member to have joined, scored or not. An `Amend` applies to it."""
        return self.members[-1]

    @functools.cached_property
    def _by_serial(self) -> dict[int, Member]:
        return {member.serial: member for member in self.members}

    def __contains__(self, serial: int) -> bool:
        return serial in self._by_serial

    def __getitem__(self, serial: int) -> Member:
        """Return the member with this serial, even if it has been retracted."""
        if serial in self:
            return self._by_serial[serial]
        for change in reversed(self.changes):
            if change.member.serial == serial:
                return change.member
        raise KeyError(f"the pool has never had a member {serial}")

    def scored(self) -> Pool:
        """Return a new pool of the confirmed members alone, which name no other parents."""
        kept = {member.serial for member in self.confirmed}
        members = (
            attrs.evolve(member, parents=tuple(each for each in member.parents if each in kept))
            for member in sorted(self.confirmed, key=lambda member: member.serial)
        )
        return Pool(tuple(members), named_best=self.named_best)

    def ancestry(self, member: Member) -> set[int]:
        """Return the serials of a member and of all its ancestors."""
        return reachable([member.serial], lambda serial: self[serial].parents)

    def put(self, member: Member) -> Pool:
        """Add a member, or confirm one, which leaves the version alone."""
        old = self._by_serial.get(member.serial)
        changes = self.changes if old else (*self.changes, Change("added", member))
        return self._next({**self._by_serial, member.serial: member}, changes, old, member)

    def retract(self, serial: int) -> Pool:
        by_serial, old = self._by_serial.copy(), self[serial]
        by_serial.pop(serial, None)
        return self._next(by_serial, (*self.changes, Change("retracted", old)), old, None)

    def _next(
        self,
        by_serial: dict[int, Member],
        changes: tuple[Change, ...],
        old: Member | None,
        new: Member | None,
    ) -> Pool:
        """Build the next pool, passing on what is cached so that no change visits every member."""
        pool = Pool(tuple(by_serial.values()), changes, self.named_best)
        object.__setattr__(pool, "_by_serial", by_serial)
        if (confirmed := self.confirmed) and (old is None or old.provisional):
            best = self.best
            if new and not new.provisional:
                at = bisect.bisect(confirmed, new.serial, key=lambda member: member.serial)
                confirmed = (*confirmed[:at], new, *confirmed[at:])
                best = max(best, new, key=_rank)
            object.__setattr__(pool, "confirmed", confirmed)
            if self.named_best is None:
                object.__setattr__(pool, "best", best)
        return pool


def reachable(starts: Iterable[int], sources_of: Callable[[int], Iterable[int]]) -> set[int]:
    """Return some members or items, and all that they were made from."""
    found, unvisited = set(), list(starts)
    while unvisited:
        if (each := unvisited.pop()) not in found:
            found.add(each)
            unvisited += sources_of(each)
    return found

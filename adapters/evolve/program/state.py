"""Holds the settings and state of the search for a program, and chooses parents from its pool.

A family is the programs that take one approach: a child that replaces most of its parent founds a
new one. The archive keeps the best few of each family, so no single approach can fill it.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypedDict, get_args

import attrs

from flashevolve import events as ev
from flashevolve.adapters.evolve.program.evaluator import Evaluator, ProgramScore
from flashevolve.errors import ConfigError
from flashevolve.items import Item
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.values import at_least
from flashevolve.workflow import Workflow

Edits = Literal["mixed", "diff", "rewrite"]


def _known_edits(_: object, __: object, edits: str) -> None:
    if edits not in get_args(Edits):
        raise ConfigError(f"edits must be 'mixed', 'diff' or 'rewrite', got {edits!r}")


@attrs.frozen(kw_only=True)
class ProgramConfig(Workflow):
    """Holds the logged fields. The artifact has one component: the program, by its file's name.

    `proposers` and `evaluators` are how many model calls and evaluations run at once.
    """

    evaluator: Evaluator
    description: str = ""
    language: str = "python"
    edits: Edits = attrs.field(default="mixed", validator=_known_edits)
    inspirations: int = attrs.field(default=2, validator=at_least(0))
    max_length: int = attrs.field(default=50_000, validator=at_least(1))
    proposers: int = attrs.field(default=8, validator=at_least(1))
    evaluators: int = attrs.field(default=4, validator=at_least(1))
    target_score: float | None = None

    def artifact(self, program: str) -> Artifact:
        return dict.fromkeys(self.seed, program)


def program_in(artifact: Artifact | None) -> str:
    assert artifact is not None
    [program] = artifact.values()
    return program


RESCORE = "rescore"  # the kind of an item that scores its parent again


class NewProgram(TypedDict):
    """Describes a program that awaits evaluation. Its first parent is the one that was edited.

    `kind` is seed, diff, rewrite, crossover or merge. `fingerprint` ignores comments and layout.
    Programs that take one approach share a `family`.
    """

    kind: str
    summary: str
    fingerprint: str
    family: str


class ScoredProgram(NewProgram):
    """Describes a member. `evaluation` is the lowest of `scores`, where None marks a failure."""

    evaluation: ProgramScore
    scores: list[float | None]


class FailedEdit(TypedDict):
    """Describes an edit of `parent` that gave no score."""

    parent: int
    summary: str
    error: str


class WastedReply(TypedDict):
    """Describes a proposal whose replies gave no new program. `reply` is a digest of the last."""

    reply: str


def scored(member: Member) -> ScoredProgram:
    data: ScoredProgram = member.data
    return data


ARCHIVE_SIZE, FAMILY_SIZE = 24, 4
_RANK_POWER = 3


def ranked(pool: Pool) -> list[Member]:
    """Return the members, the best first and of equals the newest, less any that failed a rerun."""
    sound = (x for x in pool.confirmed if None not in scored(x)["scores"] or not x.parents)
    return sorted(sound, key=lambda member: (member.mean, member.serial), reverse=True)


def winner(pool: Pool) -> Member:
    """Return the best member that has been scored twice, or else the seed."""
    proven = (x for x in ranked(pool) if len(scored(x)["scores"]) > 1 or not x.parents)
    return max(proven, key=lambda member: (member.mean, -member.serial))


def challenger(pool: Pool) -> Member | None:
    """Return the member that must be scored again, because it is the winner or would be."""
    if len(scored(pool.best)["scores"]) == 1:
        return pool.best
    leader = ranked(pool)[0]
    return leader if leader.mean > pool.best.mean else None


def archive(pool: Pool) -> list[Member]:
    """Return the best few of each family, the best first. Of those that tie, the newest counts."""
    sizes, kept = Counter[str](), dict[tuple[str, float], Member]()
    for member in ranked(pool):
        if sizes[family := family_of(member)] < FAMILY_SIZE and _level(member) not in kept:
            sizes[family] += 1
            kept[_level(member)] = member
    return list(kept.values())[:ARCHIVE_SIZE]


def _level(member: Member) -> tuple[str, float]:
    """Return what a member shares with those that an edit of no effect has made from it."""
    return family_of(member), member.mean


def choose_parent(pool: Pool, failures: Sequence[FailedEdit], rng: random.Random) -> Member:
    """Draw a parent, by its rank and by how often its children have failed to beat it.

    While the best keeps improving it gets most of the draws. On a plateau they spread out.
    """
    failed_children = Counter(_level(pool[failure["parent"]]) for failure in failures)
    for child in pool.members:
        if child.parents and child.mean <= (parent := pool[child.parents[0]]).mean:
            failed_children[_level(parent)] += 1
    members = archive(pool)
    weights = [
        rank**-_RANK_POWER / (1 + failed_children[_level(member)])
        for rank, member in enumerate(members, 1)
    ]
    return rng.choices(members, weights)[0]


def choose_inspirations(pool: Pool, parent: Member, count: int, rng: random.Random) -> list[Member]:
    """Return other good programs to show, from as many families as there are."""
    others = [member for member in archive(pool) if member.serial != parent.serial]
    families, chosen = {family_of(parent)}, list[Member]()
    while others and len(chosen) < count:
        fresh = [member for member in others if family_of(member) not in families] or others
        chosen.append(pick := rng.choice(fresh) if chosen else fresh[0])
        families.add(family_of(pick))
        others = [member for member in others if member is not pick]
    return chosen


def family_of(member: Member) -> str:
    return scored(member)["family"]


def same_family(one: Item | Member, other: Member) -> bool:
    return bool(one.data["family"] == family_of(other))


def best_descendant(pool: Pool, ancestor: Member, since: int) -> Member | None:
    """Return the best improvement on a member that has joined since the pool's version `since`."""
    line = {ancestor.serial}
    for member in pool.members:
        if line.intersection(member.parents):
            line.add(member.serial)
    line &= {change.member.serial for change in pool.changes[since:]}
    better = (x for x in ranked(pool) if x.serial in line and x.mean > ancestor.mean)
    return next((x for x in better if same_family(x, ancestor)), None)


def merge_partner(pool: Pool, child: Member) -> tuple[Member, Member] | None:
    """Return the best member on another branch of an improved child's family, and their fork.

    The fork is their newest common ancestor. There is no partner unless that branch has improved.
    """
    parent = pool[child.parents[0]]
    if child.mean <= parent.mean or not same_family(child, parent):
        return None
    ours = pool.ancestry(child)
    others = (x for x in ranked(pool) if same_family(x, child) and x.serial not in ours)
    if (partner := next(others, None)) is None:
        return None
    fork = pool[max(ours & pool.ancestry(partner))]
    improved = fork.serial != child.serial and min(partner.mean, child.mean) > fork.mean
    return (partner, fork) if improved else None


_REMEMBERED = 200
_MOST_REPEATS, _LEAST_PATIENCE = 3, 6


@attrs.frozen
class ProgramState:
    """Holds all fingerprints, the latest failures, and the members that await a merge.

    `unusable` has the replies that gave no new program, since the last one that did.
    """

    seen: frozenset[str] = frozenset()
    failures: tuple[FailedEdit, ...] = ()
    unmerged: tuple[int, ...] = ()
    unusable: tuple[str, ...] = ()

    def is_stalled(self, calls_left: int | None) -> bool:
        """Say whether the model repeats an unusable reply, or has given more than the budget buys.

        An unusable reply costs no evaluation, so a cap on those would never stop it.
        """
        repeats = max(Counter(self.unusable).values(), default=0)
        too_many = calls_left is not None and len(self.unusable) >= max(_LEAST_PATIENCE, calls_left)
        return too_many or repeats >= _MOST_REPEATS


def initial(pool: Pool) -> ProgramState:
    return ProgramState(frozenset(scored(member)["fingerprint"] for member in pool.confirmed))


def reduce(memory: ProgramState, event: ev.Event, pool: Pool) -> ProgramState:
    match event:
        case ev.Queued(item=Item(stage="merge", parents=merging)):
            return attrs.evolve(
                memory, unmerged=tuple(x for x in memory.unmerged if x not in merging)
            )
        case ev.Queued(item=Item(data={"fingerprint": fingerprint})):
            return attrs.evolve(memory, seen=memory.seen | {fingerprint}, unusable=())
        case ev.Committed(member=member) if not member.parents:
            return attrs.evolve(memory, seen=memory.seen | {scored(member)["fingerprint"]})
        case ev.Committed(member=member) if len(scored(member)["scores"]) == 1:
            if merge_partner(pool, member):
                return attrs.evolve(memory, unmerged=(*memory.unmerged, member.serial))
        case ev.Finished(data={"reply": reply}):
            return attrs.evolve(memory, unusable=(*memory.unusable, reply))
        case ev.Resumed():
            return attrs.evolve(memory, unusable=())
        case ev.Finished(data={"error": _}):
            return attrs.evolve(memory, failures=(*memory.failures, event.data)[-_REMEMBERED:])
    return memory

"""Selects parents, minibatches and merges as GEPA does.

A row's front is the members with its top score. A parent is drawn from those that no others cover,
in proportion to the fronts that it is in. A merge joins two of them that improved different
components, with no model call. Results depend on serials, rows and scores, never on their order.

`Draws` takes every choice from one generator, so that equal seeds agree with the gepa package.
There the order of a set of small integers matters, and that is the same in every process.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from flashevolve.adapters.gepa.paper.config import PaperConfig
from flashevolve.adapters.gepa.result import PoolView
from flashevolve.pool import Member
from flashevolve.values import plain

_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Scored(Protocol):
    """Describes what selection reads of a pool member."""

    @property
    def serial(self) -> int: ...

    @property
    def scores(self) -> Mapping[int, float]: ...

    @property
    def mean(self) -> float: ...


@attrs.frozen
class Front:
    """Keeps every row's front as members join, at a cost that does not grow with the pool.

    `top` is each row's best score. `contenders` has, by serial, a member's mean and a bit for each
    row of `top` that it wins. One whose every row is also won by a higher mean can never survive
    again, nor keep another from it, and is forgotten.
    """

    top: Mapping[int, float] = attrs.Factory(dict)
    contenders: Mapping[int, tuple[float, int]] = attrs.Factory(dict)

    @classmethod
    def of(cls, members: Iterable[Scored]) -> Front:
        return functools.reduce(cls.joined_by, members, cls())

    def joined_by(self, member: Scored) -> Front:
        scores, old = member.scores, self.top
        if not scores.keys() <= old.keys():
            return self._with_rows(scores).joined_by(member)
        new = [scores.get(row, -math.inf) for row in old]
        won, raised = (_bits(map(than, new, old.values())) for than in (operator.ge, operator.gt))
        contenders = {s: (mean, rows & ~raised) for s, (mean, rows) in self.contenders.items()}
        contenders[member.serial] = member.mean, won & _bits(map(scores.__contains__, old))
        top = dict(zip(old, map(max, new, old.values()), strict=True)) if raised else old
        return Front(top, _contending(contenders))

    def survivors(self) -> dict[int, int]:
        """Map each member that the others do not cover to the number of fronts it is in.

        Members are visited from the lowest mean up; equal means go by first front, then by serial.
        One is dropped if each of its fronts still holds another. A single pass is enough, since a
        member that is alone in a front stays so.
        """
        ranked = sorted(
            (mean, rows & -rows, s, rows) for s, (mean, rows) in self.contenders.items()
        )
        won = [rows for *_, rows in ranked]
        later = [*itertools.accumulate(reversed(won), operator.or_, initial=0)][-2::-1]
        kept, covered = {}, 0
        for (*_, serial, rows), others in zip(ranked, later, strict=True):
            if rows & ~(covered | others):
                kept[serial], covered = rows.bit_count(), covered | rows
        return dict(sorted(kept.items()))

    def _with_rows(self, rows: Iterable[int]) -> Front:
        top = {row: self.top.get(row, -math.inf) for row in sorted({*self.top, *rows})}
        places = {row: place for place, row in enumerate(self.top)}

        def moved(won: int) -> int:
            return _bits(row in places and bool(won >> places[row] & 1) for row in top)

        return Front(top, {s: (mean, moved(won)) for s, (mean, won) in self.contenders.items()})


def undominated(members: Iterable[Scored]) -> dict[int, int]:
    return Front.of(members).survivors()


def draw(weights: Mapping[int, int], rng: random.Random) -> int:
    """Pick a serial with probability proportional to its weight. Some weight must be positive."""
    serials = sorted(weights)
    if not any(weights.values()):
        raise ValueError("there is no member to draw: none has a validation score")
    return rng.choices(serials, [weights[serial] for serial in serials])[0]


def _bits(flags: Iterable[bool]) -> int:
    """Pack flags into an integer, with the first as the lowest bit."""
    return int(b"0" + bytes(flags).translate(_DIGITS)[::-1], 2)


def _contending(members: Mapping[int, tuple[float, int]]) -> dict[int, tuple[float, int]]:
    kept, covered = {}, 0
    by_mean = sorted(members.items(), key=lambda member: -member[1][0])
    for mean, equals in itertools.groupby(by_mean, key=lambda member: member[1][0]):
        above = covered
        for serial, (_, rows) in equals:
            if rows & ~above:
                kept[serial], covered = (mean, rows), covered | rows
    return kept


START = (0, -1, 0)
SELECTIONS = ("pareto", "current_best", "epsilon_greedy", "top_k_pareto")
_EPSILON, _TOP_K = 0.1, 5


class _Stream(random.Random):
    """Generates random numbers, with its seed and the count of 32-bit words used as its state."""

    def __init__(self, seed: int, used: int = 0) -> None:
        super().__init__(seed)
        self.used = 0
        self.getrandbits(32 * used)

    def getrandbits(self, k: int, /) -> int:
        self.used += -(-k // 32)
        return super().getrandbits(k)

    def random(self) -> float:
        self.used += 2
        return super().random()


class Draws:
    """Makes one iteration's draws. `mark` says where the last left off, in three numbers.

    Its last two methods make it gepa's selector and sampler, for a user's sampling strategy.
    """

    def __init__(
        self, config: PaperConfig, view: PoolView, iteration: int, mark: Sequence[int]
    ) -> None:
        self._config, self._view = config, view
        used, self._epoch, self._shuffled_at = mark
        self._seed = plain(config.random_seed) or 0
        self.rng = _Stream(self._seed, used)
        self._first = iteration * config.minibatch
        self._places = itertools.count(self._first, config.minibatch)

    @property
    def mark(self) -> list[int]:
        return [self.rng.used, self._epoch, self._shuffled_at]

    def survivors(self) -> list[int]:
        """Return the serials that a merge draws its pair from."""
        fronts = self._pruned(self._view.get_pareto_front_mapping().values())
        return [self._view.members[index].serial for index in set(itertools.chain(*fronts))]

    def parent(self) -> int:
        """Draw a parent, as an index into the view."""
        selection, means = self._config.selection, self._view.program_full_scores_val_set
        if self._view.members[0].provisional:
            return 0
        ranked = sorted(range(len(means)), key=means.__getitem__, reverse=True)
        if selection == "epsilon_greedy":
            return self.rng.randrange(len(means)) if self.rng.random() < _EPSILON else ranked[0]
        if not self._config.pareto_share:
            return ranked[0]
        fronts = list(self._view.get_pareto_front_mapping().values())
        if selection == "top_k_pareto":
            fronts = [front & set(ranked[:_TOP_K]) for front in fronts]
        places = list(Counter(itertools.chain(*self._pruned(fronts))).elements())
        return self.rng.choice(places) if places else ranked[0]

    def minibatch(self) -> list[int]:
        """Draw positions in the training set. One that pads an epoch may come twice."""
        rows, size = len(self._config.task.train), self._config.minibatch
        length = rows + -rows % size
        if (epoch := self._first // length if self._epoch >= 0 else 0) > self._epoch:
            self._epoch, self._shuffled_at = epoch, self.rng.used
            self.rng.shuffle(list(range(rows)))
        order = _shuffled(self._seed, self._shuffled_at, rows)
        start = next(self._places) % length
        return [order[at if at < rows else -1 - at % rows] for at in range(start, start + size)]

    def select_candidate_idx(self, state: object) -> int:
        return self.parent()

    def next_minibatch_ids(self, loader: Any, state: object) -> list[Any]:
        ids = list(loader.all_ids())
        return [ids[position] for position in self.minibatch()]

    def _pruned(self, given: Iterable[set[int]]) -> list[set[int]]:
        """Return the fronts, less the candidates that the others cover."""
        fronts, means = list(given), self._view.program_full_scores_val_set
        won: dict[int, dict[int, float]] = {}
        for key, front in enumerate(fronts):
            for index in front:
                won.setdefault(index, {})[key] = 1.0
        indices = list(won)
        holders = (_Holder(rank, won[index], means[index]) for rank, index in enumerate(indices))
        kept = {indices[rank] for rank in undominated(holders)}
        return [{index for index in front if index in kept} for front in fronts]


class _Holder(NamedTuple):
    serial: int
    scores: dict[int, float]
    mean: float


@functools.lru_cache(maxsize=8)
def _shuffled(seed: int, used: int, rows: int) -> tuple[int, ...]:
    _Stream(seed, used).shuffle(order := list(range(rows)))
    return tuple(order)


MAX_DRAWS = 100
TEST_ROWS = 5
ROWS_OF_A_KIND = 2


@attrs.frozen
class Merge:
    """Holds the child of `left` and `right`, made from what each changed since `ancestor`."""

    left: int
    right: int
    ancestor: int
    artifact: dict[str, str] = attrs.field(hash=False)


def find_merge(
    members: Iterable[Member],
    survivors: Collection[int],
    tried: Collection[Merge],
    rng: random.Random,
    *,
    overlap_floor: int = 5,
    keep_order: bool = False,
) -> Merge | None:
    """Draw pairs of survivors until one yields an untried merge, or give up after `MAX_DRAWS`.

    `left` is the lower serial. A lineage ends at a parent that is missing from `members`. The
    child may equal one of its parents, as it does in GEPA.
    """
    pool = {member.serial: member for member in members}
    serials = list(survivors) if keep_order else sorted(pool.keys() & set(survivors))
    if len(serials) < 2:
        return None
    for _ in range(MAX_DRAWS):
        left, right = (pool[serial] for serial in sorted(rng.sample(serials, 2)))
        earlier = [m for m in tried if {m.left, m.right} == {left.serial, right.serial}]
        ancestors = _usable_ancestors(left, right, pool, {merge.ancestor for merge in earlier})
        if not ancestors or len(left.scores.keys() & right.scores.keys()) < overlap_floor:
            continue
        ancestor = _draw_by_mean(ancestors, rng)
        artifact = _combine(left, right, ancestor, rng)
        if all(artifact != merge.artifact for merge in earlier):
            return Merge(left.serial, right.serial, ancestor.serial, artifact)
    return None


def merge_rows(left: Scored, right: Scored, rng: random.Random) -> list[int]:
    """Pick the validation rows on which to test the child of `left` and `right`.

    Up to two each that `left` wins, that `right` wins and that they tie, then any. The rows are
    distinct and scored for both, so there are fewer than five if the two share fewer.
    """
    shared = sorted(left.scores.keys() & right.scores.keys())
    kinds = (
        [row for row in shared if left.scores[row] > right.scores[row]],
        [row for row in shared if left.scores[row] < right.scores[row]],
        [row for row in shared if left.scores[row] == right.scores[row]],
    )
    rows: list[int] = []
    for kind in kinds:
        rows += rng.sample(kind, min(len(kind), ROWS_OF_A_KIND, TEST_ROWS - len(rows)))
    rest = [row for row in shared if row not in rows]
    return rows + rng.sample(rest, min(len(rest), TEST_ROWS - len(rows)))


def _usable_ancestors(
    left: Member, right: Member, pool: Mapping[int, Member], used: set[int]
) -> list[Member]:
    above_left, above_right = _ancestors(left, pool), _ancestors(right, pool)
    if left.serial in above_right or right.serial in above_left:
        return []
    ceiling = min(left.mean, right.mean)
    common = (pool[serial] for serial in sorted((above_left & above_right) - used))
    return [one for one in common if one.mean <= ceiling and _one_sided_change(left, right, one)]


def _ancestors(member: Member, pool: Mapping[int, Member]) -> set[int]:
    found: set[int] = set()
    waiting = list(member.parents)
    while waiting:
        serial = waiting.pop()
        if serial in pool and serial not in found:
            found.add(serial)
            waiting += pool[serial].parents
    return found


def _one_sided_change(left: Member, right: Member, ancestor: Member) -> bool:
    return any(
        (left.artifact[name] == text) != (right.artifact[name] == text)
        for name, text in ancestor.artifact.items()
    )


def _draw_by_mean(ancestors: list[Member], rng: random.Random) -> Member:
    # A metric may be zero or negative throughout, and such means are no weights.
    weights = [max(ancestor.mean, 0.0) for ancestor in ancestors]
    return rng.choices(ancestors, weights if any(weights) else None)[0]


def _combine(left: Member, right: Member, ancestor: Member, rng: random.Random) -> dict[str, str]:
    def text_for(name: str) -> str:
        changed = [side for side in (left, right) if side.artifact[name] != ancestor.artifact[name]]
        if len(changed) == 2 and left.mean == right.mean:
            return rng.choice(changed).artifact[name]
        return max(changed, key=lambda side: side.mean, default=ancestor).artifact[name]

    texts = {name: text_for(name) for name in sorted(ancestor.artifact)}
    return {name: texts[name] for name in ancestor.artifact}

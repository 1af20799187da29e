"""Selects parents and minibatches as GEPA does, so that equal seeds agree with the gepa package.

Results depend on serials, rows and scores alone, never on the order they are given in.

It takes every choice from one generator. So the order of a set of small integers matters here,
where elsewhere it would be sorted; that order is the same in every process.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from flashevolve.adapters.gepa.paper.config import Config
from flashevolve.adapters.gepa.result import PoolView
from flashevolve.values import plain

# Selects parents as GEPA does, favouring the members that are best at some validation row.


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


# Draws parents and minibatches as the gepa package does, so that equal seeds agree.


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

    def __init__(self, config: Config, view: PoolView, iteration: int, mark: Sequence[int]) -> None:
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

"""Defines what a stage receives, and what it may answer."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, cast

import attrs

from flashevolve.errors import ConfigError, StageFailed
from flashevolve.pool import Artifact, Scores, as_artifact, as_scores
from flashevolve.values import Json, plain


def _optional_artifact(texts: Artifact | None) -> Artifact | None:
    return None if texts is None else as_artifact(texts)


def _optional_serials(serials: Iterable[int] | None) -> tuple[int, ...] | None:
    try:
        return None if serials is None else tuple(map(operator.index, serials))
    except TypeError:
        raise ConfigError(f"parents is a list of members' serials, got {serials!r}") from None


def _given_scores(scores: Mapping[int, float | None]) -> Scores:
    if isinstance(scores, Mapping) and any(score is None for score in scores.values()):
        scores = {row: score for row, score in scores.items() if score is not None}
    return as_scores(cast(Scores, scores))


def _finite(number: float) -> float:
    if not hasattr(number, "__float__") or not math.isfinite(number):
        raise ConfigError(f"an overall score or tiebreak must be a finite number, got {number!r}")
    return float(number)


@attrs.frozen
class Item:
    """A piece of work on its way through the stages.

    `version` is the pool's when its `parents` were chosen. `artifact` is the candidate, once there
    is one. `step` counts the stages behind it. An item made for a repair holds the stale items
    in `sources`.
    """

    id: int
    stage: str
    version: int = 0
    parents: tuple[int, ...] = ()
    artifact: Artifact | None = attrs.field(default=None, converter=_optional_artifact)
    data: Json = None
    step: int = 0
    repaired: bool = False
    sources: tuple[Item, ...] = ()

    @property
    def candidate(self) -> Artifact:
        """The artifact, for a stage that needs one. It fails the stage if there is none."""
        if self.artifact is None:
            raise StageFailed(
                f"stage {self.stage} got no artifact; pass one with Work(artifact=...)", fatal=True
            )
        return self.artifact


@attrs.frozen(kw_only=True)
class Work:
    """Pass an item on. It goes to the next stage, and keeps its artifact and parents, by default.

    `data` is copied as plain JSON. Naming `parents` also moves the item's version to that of the
    pool that the stage last read. `reason` is for people reading the run.
    """

    artifact: Artifact | None = attrs.field(default=None, converter=_optional_artifact)
    data: Json = attrs.field(default=None, converter=plain)
    parents: tuple[int, ...] | None = attrs.field(default=None, converter=_optional_serials)
    stage: str | None = None
    reason: str = attrs.field(default="", converter=str)


@attrs.frozen
class Commit:
    """Add the item's artifact to the pool, or confirm it, with its score on every row.

    A row whose score is None had no verdict, and is left out of the member's scores and mean.
    `data` is anything else that the workflow measured. It stays with the member, as plain JSON.
    Of members with equal means, the one with the higher `tiebreak` is the best. With `extend`, if
    a scored parent has the same artifact, the scores are added to that member's, and may be none.
    `best` names the pool's best until a later commit names another: "this" or a scored member's
    serial. Until one does, the best is the member with the top mean. `overall` takes the place of
    the mean, for a score such as F1 that is not one.
    """

    scores: Scores = attrs.field(converter=_given_scores)
    data: Json = attrs.field(default=None, converter=plain, hash=False)
    tiebreak: float = attrs.field(default=0.0, converter=_finite)
    extend: bool = attrs.field(default=False, converter=bool, kw_only=True)
    best: int | Literal["this"] | None = attrs.field(default=None, kw_only=True)
    overall: float | None = attrs.field(
        default=None, converter=attrs.converters.optional(_finite), kw_only=True
    )


@attrs.frozen
class Amend:
    """End the item by changing the pool's newest member, whichever that is by then.

    The ledger passes `change` to the workflow's `amend`, so concurrent changes all land. The
    result joins the pool unscored, until an item with that artifact commits scores. `of` is the
    serial of a member to change in place of the newest.
    """

    change: Json = attrs.field(converter=plain, hash=False)
    of: int | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Drop:
    """End the item. If it had published a provisional member, that is retracted.

    `data` reaches the workflow's reducer, in the `Finished` event. An item that is `done` did its
    job, and is not shown as discarded.
    """

    reason: str
    data: Json = attrs.field(default=None, converter=plain, hash=False)
    done: bool = attrs.field(default=False, converter=bool, kw_only=True)


Outcome: TypeAlias = Work | Sequence[Work] | Commit | Amend | Drop | None

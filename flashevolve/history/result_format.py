"""Reads what our commands keep in a job's notes, so that a run's readers import no algorithm.

The notes are any plain data, and may be a user's own, so a key of another shape counts as absent.
"""

from __future__ import annotations

import statistics
from typing import TypeVar, overload

import attrs

from flashevolve.pool import Member, Pool
from flashevolve.result import Result
from flashevolve.values import Json

T = TypeVar("T")

_STOPS = {
    "max_metric_calls": "the budget of metric calls is spent",
    "max_tokens": "the budget of tokens is spent",
    "max_cost": "the budget of money is spent",
    "minutes": "the time is up",
    "stalled": "the search has stalled",
    "cancelled": "interrupted",
    "interrupted": "interrupted",
    "error": "an error",
}


@attrs.frozen(kw_only=True)
class ResultFormat:
    """How to read a run's result. `noun` is what its artifacts are called.

    In an `online` run each row is scored once, by the member that was newest when the row came.
    Members cannot be compared then: the run's score is the mean of all rows, and the newest wins.

    `score_range` has the user's worst and best scores, which the run holds as 0 and 1.

    A run with a `margin` looks for a shorter artifact, which may lose that share of the scale.
    """

    noun: str = "prompt"
    online: bool = False
    score_range: tuple[float, float] | None = None
    margin: float | None = None

    def as_notes(self) -> dict[str, Json]:
        return {"terms": attrs.asdict(self, filter=lambda _, value: value is not None)}

    @classmethod
    def in_notes(cls, notes: Json) -> ResultFormat:
        match notes:
            case {"terms": {"noun": str(noun), "online": bool(online)}}:
                scale, margin = map(notes["terms"].get, ("score_range", "margin"))
                scale = scale and (scale[0], scale[1])
                return cls(noun=noun, online=online, score_range=scale, margin=margin)
        return cls()

    @overload
    def shown(self, score: float) -> float: ...
    @overload
    def shown(self, score: None) -> None: ...
    def shown(self, score: float | None) -> float | None:
        """Return one of the run's scores on the user's scale."""
        if score is None or self.score_range is None:
            return score
        return round(self.score_range[0] + self.shown_change(score), 12)

    def shown_change(self, change: float) -> float:
        """Return a difference of scores on the user's scale, where a gain may be negative."""
        worst, best = self.score_range or (0, 1)
        return change * (best - worst) + 0.0  # never -0.0

    def winner(self, pool: Pool) -> Member:
        """Return the best member, or the newest if the run is online or scored no amendment."""
        seed = pool.members[0].serial
        unchecked = is_unscored(pool.newest) and all(m.serial == seed for m in pool.confirmed)
        return pool.newest if self.online or unchecked else pool.best

    def settled(self, result: Result) -> Result:
        """Return the result with the winner as its best."""
        winner = self.winner(result.pool)
        if self.online:
            scores = online_scores(result.pool)
            mean = statistics.fmean(scores) if scores else None
        else:
            mean = None if winner.provisional else winner.mean
        return attrs.evolve(result, best=winner.artifact, best_score=mean)


@attrs.frozen(kw_only=True)
class RunInfo:
    """What a run's notes say of it.

    `command` names one that is no search, such as `eval`. `metric` is a name that a resume may not
    change, and `test` has the held-out rows. For `optimize --from`, `seen` has the keys of the rows
    that earlier runs searched on, and `settings` the flags to inherit. A cross-validated run's
    `folds` each list the places of some validation rows, and its own caps are one part in as many.
    """

    algorithm: str | None
    command: str | None
    metric: str | None
    test: list[Json]
    folds: list[list[int]]
    seen: list[str]
    settings: dict[str, Json]
    prompt_file: dict[str, str]
    tools_file: dict[str, str]
    format: ResultFormat

    @classmethod
    def of(cls, notes: Json) -> RunInfo:
        def noted(key: str, kind: type[T]) -> T | None:
            value = notes.get(key) if isinstance(notes, dict) else None
            return value if isinstance(value, kind) else None

        algorithm = noted("algorithm", str)
        return cls(
            algorithm=algorithm,
            command=noted("command", str),
            metric=noted("metric", str),
            test=(noted("test", list) or []) if algorithm else [],
            folds=(noted("folds", list) or []) if algorithm else [],
            seen=noted("seen", list) or [],
            settings=noted("settings", dict) or {},
            prompt_file=noted("prompt_file", dict) or {},
            tools_file=noted("tools_file", dict) or {},
            format=ResultFormat.in_notes(notes),
        )


def why_stopped(reason: str, detail: str = "") -> str:
    """Put a stop into words. An error's detail is left out, since it is shown apart."""
    if not detail or reason == "error":
        return _STOPS.get(reason, reason)
    return detail if reason == "finished" else f"{_STOPS.get(reason, reason)}: {detail}"


def is_unscored(member: Member) -> bool:
    """Say whether a member is an amendment that no validation has reached."""
    return member.provisional and not member.scores and bool(member.parents)


def is_passing(member: Member, pool: Pool) -> bool:
    """Say whether a member was only a step on the way to a later one."""
    return is_unscored(member) and member.serial != pool.newest.serial


def online_scores(pool: Pool) -> list[float]:
    return [score for member in pool.confirmed for score in member.scores.values()]

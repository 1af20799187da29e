"""Defines what a metric is, what it may return, and how its scale maps to 0 to 1."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.log.serialization import USER_CODE
from flashevolve.metrics.goal import Goal, HasGoal


class PureMetric:
    """A metric that needs only the row and the reply, so a stage runs it without a record."""

    def __call__(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        """Return a score from 0 to 1, and feedback for reflection. Reasoning is not scored."""
        return self._score(row, without_reasoning(reply))

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        raise NotImplementedError

    def describe(self, row: Mapping[str, Any]) -> str:
        """Say how a reply to this row will be scored."""
        raise NotImplementedError


@attrs.frozen
class Scaled(HasGoal):
    """A metric function of your own, whose scores run from `worst` to `best`.

    If lower is better, `worst` is the larger number. A score past either end counts as that end.
    If it returns several scores by name, `goal` names the one to raise, and `floors` has the least
    that the means of others may be.
    """

    function: Callable[..., Any] = attrs.field(metadata=USER_CODE)
    worst: float
    best: float

    def __attrs_post_init__(self) -> None:
        if isinstance(self.function, type) or not callable(self.function):
            raise ConfigError(f"Scaled takes a function of (row, reply), got {self.function!r}")
        check_range(self.worst, self.best)
        self._check_names(None, self.worst, self.best)

    def aim(self) -> Goal:
        return Goal(self.goal, self.floors, (self.worst, self.best))


def check_range(worst: object, best: object) -> None:
    numbers = all(isinstance(end, int | float) and math.isfinite(end) for end in (worst, best))
    if not numbers or worst == best:
        raise ConfigError(
            "a score range is two different finite numbers, the worst score and then the best; "
            f"got {worst!r} and {best!r}"
        )


def to_unit(score: float, worst: float, best: float) -> float:
    """Return a score's place between the worst, 0, and the best, 1."""
    return min(1.0, max(0.0, (score - worst) / (best - worst)))


_PARTS = ("score", "feedback", "objective_scores")


def parts_of(given: Any) -> tuple[Any, ...]:
    """Return the score, feedback and objectives, from a score alone, a tuple, or those by name.

    Those that are missing are None.
    """
    if isinstance(given, Mapping) and "score" in given:
        return tuple(map(given.get, _PARTS))
    if isinstance(given, tuple | list) and len(given) >= 2:
        return (*given, None)[:3]
    return getattr(given, "score", given), *(getattr(given, name, None) for name in _PARTS[1:])


def is_score(score: Any) -> bool:
    return hasattr(score, "__float__") and not isinstance(score, str) and math.isfinite(score)


def bad_score(score: Any, example: str) -> StageFailed:
    return StageFailed(
        f"the metric returned {reprlib.repr(score)} for {example}. "
        "It must return a finite number; mend it, and resume.",
        fatal=True,
    )

"""Works out named scores from rows: the one that is the goal, and those that have floors.

A named score is a rubric's grade, an entry of a metric's mapping, or a measure of a classifier.
Each is a ratio of two sums over rows, or for macro-F1 the mean of one such ratio for each class.
Recall is hits over the class's rows, and a plain mean is a total over a count.

Most of these are not means over rows, yet the change in a ratio r = N / D splits exactly into one
term for each row: Δr = Σ (Δn - r̄ Δd) / D̄, where a bar is the mean of the two sides. A row whose
reply has not changed adds nothing. So a paired comparison can treat those terms as it does the
differences of a plain score, and their mean is the true change.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows.table import listing

OVERALL_MEASURES, CLASS_MEASURES = ("accuracy", "macro-f1"), ("f1", "recall", "precision")
_DIGITS = 9  # so that a score of exactly its floor meets it


class Detail(TypedDict):
    """What a row adds to named scores. `label` has the right label, and the reply's or None."""

    label: NotRequired[Sequence[Any]]
    objectives: NotRequired[Mapping[str, float]]


Details: TypeAlias = Mapping[int, Detail]
Term: TypeAlias = tuple[str, float, float]
"""A part of a score, such as a class, and what a row adds to its numerator and denominator."""


def _as_floors(floors: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(floors, Mapping) or not all(
        isinstance(name, str) and isinstance(least, int | float) and math.isfinite(least)
        for name, least in floors.items()
    ):
        raise ConfigError(f"floors are numbers by name, such as {{'brief': 4}}, got {floors!r}")
    return dict(floors)


@attrs.frozen(kw_only=True)
class HasGoal:
    """A metric with several named scores. One is the `goal`, and others may have `floors`."""

    goal: str | None = attrs.field(default=None, repr=False)
    floors: Mapping[str, float] = attrs.field(
        factory=dict, converter=_as_floors, hash=False, repr=False
    )

    def aim(self) -> Goal:
        return Goal(self.goal, self.floors)

    def _check_names(self, known: Collection[str] | None, worst: float, best: float) -> None:
        """Refuse a goal or floor that names none of the `known` scores, or is off their scale."""
        if self.goal in self.floors:
            raise ConfigError(
                f"{self.goal} is the goal, and floors are for the other scores. To gate the goal "
                "in eval, use --min-score."
            )
        for name in filter(None, (self.goal, *self.floors)) if known is not None else ():
            if name not in (known or ()):
                offered = f"The scores are: {listing(known, most=20)}." if known else ""
                raise ConfigError(f"The metric has no score named {name!r}. {offered}".strip())
            if not min(worst, best) <= self.floors.get(name, worst) <= max(worst, best):
                raise ConfigError(
                    f"The floor of {name} is {self.floors[name]:g}, but its scores run from "
                    f"{worst:g} to {best:g}."
                )


@attrs.frozen
class Goal:
    """What a metric aims at, as plain data that a run's readers can use without the metric.

    `name` is the goal, if it has one. Named scores run along `scale`, from the worst to the best.
    With `by_class`, the goal is not the mean of the rows' scores. `grades` has the labels' values,
    if they are on a scale.
    """

    name: str | None = None
    floors: Mapping[str, float] = attrs.Factory(dict)
    scale: Sequence[float] = (0.0, 1.0)
    by_class: bool = False
    grades: Mapping[str, float] = attrs.Factory(dict)

    @classmethod
    def of(cls, metric: object) -> Goal:
        return metric.aim() if isinstance(metric, HasGoal) else cls()

    def terms(self, name: str, detail: Detail) -> list[Term]:
        """Return what one row adds to a named score."""
        if "label" not in detail:
            # A refused row has no named scores, and counts as the worst.
            worst = self.scale[0] if name == self.name or name in self.floors else None
            value = detail.get("objectives", {}).get(name, worst)
            return [] if value is None else [("", value, 1)]
        (right, given), (measure, _, only) = detail["label"], name.partition(":")
        hit = float(right == given)
        if measure == "accuracy":
            return [("", hit, 1)]
        labels = {"recall": [right], "precision": [given]}.get(measure, [right, given])
        return [(x, hit, 1) for x in labels if x is not None and only in ("", x)]

    def parts(self, name: str, details: Details) -> list[str]:
        """Name the ratios whose mean is a score. Macro-F1 has the classes that some row is in."""
        labels = sorted({each["label"][0] for each in details.values() if "label" in each})
        if not labels:
            return [""]
        return labels if name == "macro-f1" else [name.partition(":")[2]]

    def score(self, name: str, details: Details) -> float:
        """Return a named score. A ratio with no rows, as of a label never given, is 0."""
        ratios, parts = self._ratios(name, details.values()), self.parts(name, details)
        return math.fsum(ratios.get(part, (0, 0))[0] for part in parts) / len(parts)

    def overall(self, details: Details) -> float | None:
        """Return the goal's score, if that is not the mean of the rows' own."""
        return self.score(self.name, details) if self.name and self.by_class else None

    def changes(self, name: str, after: Details, before: Details) -> dict[int, float]:
        """Split the change in a score among rows. Rows that `after` lacks count as unchanged."""
        merged = (after.get(row, detail) for row, detail in before.items())
        sides = self._ratios(name, merged), self._ratios(name, before.values())
        parts, means = self.parts(name, before), {}
        for part in parts:
            (new, new_size), (old, old_size) = (side.get(part, (0, 0)) for side in sides)
            means[part] = (new + old) / 2, (new_size + old_size) / 2

        def share(detail: Detail) -> float:
            terms = (term for term in self.terms(name, detail) if term[0] in means)
            return sum((top - means[x][0] * bottom) / means[x][1] for x, top, bottom in terms)

        weight = len(before) / len(parts)
        return {
            row: round(weight * (share(after[row]) - share(before[row])), _DIGITS)
            for row in sorted(after.keys() & before.keys())
        }

    def _ratios(self, name: str, details: Iterable[Detail]) -> dict[str, tuple[float, float]]:
        """Return each part's ratio and its denominator."""
        tops, bottoms = defaultdict[str, float](float), defaultdict[str, float](float)
        for detail in details:
            for part, top, bottom in self.terms(name, detail):
                tops[part] += top
                bottoms[part] += bottom
        return {part: (tops[part] / size, size) for part, size in bottoms.items()}

    def below_floor(self, name: str, score: float) -> float:
        """Return how far a score is on the wrong side of its floor, as a share of the scale."""
        worst, best = self.scale
        return max(0.0, round((self.floors[name] - score) / (best - worst), _DIGITS))

    def unmet_by(self, objectives: Mapping[str, float]) -> list[str]:
        """Say which of one reply's scores are on the wrong side of their floors."""
        return [
            f"Its score for {name} is {objectives[name]:g}, which misses the required {floor:g}."
            for name, floor in self.floors.items()
            if name in objectives and self.below_floor(name, objectives[name])
        ]

    def shortfall(self, details: Details) -> float:
        """Return how far the scores are below their floors, in all."""
        return sum(self.below_floor(name, self.score(name, details)) for name in self.floors)


def require_plain_mean(metric: object, algorithm: str) -> None:
    """Refuse a goal or floors in an algorithm that only ranks candidates by their mean score."""
    if (goal := Goal.of(metric)).by_class or goal.floors:
        raise ConfigError(
            f"{algorithm} ranks candidates by their mean score, so it cannot "
            f"{'keep to floors' if goal.floors else f'aim at {goal.name}'}. Use the default search."
        )

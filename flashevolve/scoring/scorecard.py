"""Reads what a candidate's rows say beyond their mean: named scores, classes and confusions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from flashevolve._util.text import one_line
from flashevolve.metrics.goal import OVERALL_MEASURES, Detail, Details, Goal
from flashevolve.metrics.scoring import detail_of
from flashevolve.pool import Member
from flashevolve.scoring import statistics
from flashevolve.tasks.task import ANY_COMPONENT, PromptTask, Split, Task, Trace
from flashevolve.values import Json

_MOST_CLASSES, _MOST_CONFUSIONS, _LABEL_WIDTH = 12, 5, 24


@attrs.frozen
class Floor:
    """A named score beside its floor. `interval` is the score's 95% interval."""

    name: str
    floor: float
    score: float
    interval: tuple[float, float]
    is_met: bool

    def describe(self) -> str:
        verb = "meets" if self.is_met else "misses"
        text = f"{self.name}, {self.score:.3f}, {verb} its floor of {self.floor:g}."
        if self.interval[0] < self.floor < self.interval[1]:
            text += " Its 95% interval includes the floor, so other rows could go the other way."
        return text


@attrs.frozen
class Breakdown:
    """A candidate's named `scores`, of which one may be the `goal`, and its `floors`.

    A labelled task has `classes`, each with its `label`, `rows`, `precision`, `recall` and `f1`,
    the worst first. Its `confusions` count the `rows` where the `answer` got another `reply`, or
    None for no label. Grades have their `agreement`.
    """

    goal: str | None
    scores: dict[str, float]
    floors: list[Floor]
    classes: list[dict[str, Any]]
    confusions: list[dict[str, Any]]
    agreement: dict[str, float | None] | None

    def lines(self, seed: Breakdown | None = None, other: str = "seed") -> dict[str, list[str]]:
        """Return lines of text by their heading, with the scores of the `seed` beside these."""

        def beside(earlier: float | None) -> str:
            return "" if earlier is None else f", {other} {earlier:.3f}"

        scores, floors = [], {each.name: each for each in self.floors}
        for name, score in list(self.scores.items())[: _MOST_CLASSES + len(floors)]:
            role = " (the goal)" if name == self.goal else ""
            if floor := floors.get(name):
                role = f" ({'meets' if floor.is_met else 'misses'} its floor of {floor.floor:g})"
            earlier = seed.scores.get(name) if seed else None
            scores.append(f"{_short(name)} {score:.3f}{beside(earlier)}{role}")
        was = {each["label"]: each["f1"] for each in seed.classes} if seed else {}
        classes = [
            "{}: finds {found:,} of {rows:,}; recall {recall:.3f}, precision {precision:.3f}, "
            "F1 {f1:.3f}".format(_short(x["label"]), found=round(x["recall"] * x["rows"]), **x)
            + beside(was.get(x["label"]))
            for x in self.classes[:_MOST_CLASSES]
        ]
        if more := len(self.classes[_MOST_CLASSES:]):
            classes.append(f"and {more:,} more with a higher F1, in the JSON")
        confusions = [
            f"{_short(x['answer'])} taken for {_short(x['reply'] or 'no label')}: {x['rows']:,}"
            for x in self.confusions[:_MOST_CONFUSIONS]
        ]
        agreement = []
        if found := self.agreement:
            kappa = "" if found["kappa"] is None else f"; weighted kappa {found['kappa']:.3f}"
            agreement = [f"{found['exact']:.0%} exact, {found['within_one']:.0%} within one{kappa}"]
        return {
            "Scores": scores,
            "Agreement": agreement,
            "Classes": classes,
            "Confused": confusions,
        }


def _short(name: str) -> str:
    return one_line(name, _LABEL_WIDTH)


@attrs.frozen
class Scorecard:
    """A candidate's `scores` and `details` by row. `groups` has a label for every row, or none."""

    goal: Goal
    scores: Mapping[int, float]
    details: Details
    groups: Sequence[Hashable] = ()

    @classmethod
    def of(cls, member: Member, groups: Sequence[Hashable] = (), side: str = "rows") -> Scorecard:
        """Read a search's member, or one side of an evaluation."""
        data: Json = member.data if isinstance(member.data, Mapping) else {}
        goal, details, scores = Goal(), dict[int, Detail](), member.scores
        if isinstance(data.get("aim"), Mapping):
            goal = Goal(**data["aim"])
            details = dict(data["details"] if "details" in data else enumerate(data[side]))
        if side != "rows":
            scores = {n: x["score"] for n, x in enumerate(data[side]) if x["score"] is not None}
        return cls(goal, scores, {row: details.get(row) or Detail() for row in scores}, groups)

    @classmethod
    def joined(cls, cards: Sequence[Scorecard]) -> Scorecard:
        """Put cards on different rows end to end. Each must have its `groups`."""
        scores, details, groups = dict[int, float](), dict[int, Detail](), list[Hashable]()
        for card in cards:
            scores |= {len(groups) + row: each for row, each in card.scores.items()}
            details |= {len(groups) + row: each for row, each in card.details.items()}
            groups += card.groups
        return cls(cards[0].goal, scores, details, groups)

    def on(self, other: Scorecard) -> Scorecard:
        """Return the card for the rows that another has too."""
        scores = {row: score for row, score in self.scores.items() if row in other.scores}
        return attrs.evolve(self, scores=scores, details={row: self.details[row] for row in scores})

    @property
    def score(self) -> float:
        """The goal's score, on the run's scale."""
        overall = self.goal.overall(self.details)
        return math.fsum(self.scores.values()) / len(self.scores) if overall is None else overall

    def interval(self, name: str | None = None) -> tuple[float, float]:
        """Return the 95% interval of a named score, or of the goal's on the run's scale."""
        name = name or (self.goal.name if self.goal.by_class else None)
        values = [self.goal.score(name, {0: x}) for x in self.details.values()] if name else []
        if name and self._labels:
            return self._bootstrap(name, self.goal.score(name, self.details), self)
        return statistics.interval(values or list(self.scores.values()), self._row_groups)

    def against(self, before: Scorecard, name: str | None = None) -> statistics.Comparison:
        """Compare the goal, or a named score, with another candidate's on the rows of both."""
        plain = statistics.compare(before.scores, self.scores, self.groups)
        if not (name := name or (self.goal.name if self.goal.by_class else None)):
            return plain
        new, old = self.on(before), before.on(self)
        worst, best = self.goal.scale
        changes = self.goal.changes(name, new.details, old.details)
        gains = {row: change / (best - worst) for row, change in changes.items()}
        found = statistics.compare(dict.fromkeys(gains, 0.0), gains, self.groups)
        if not self._labels:
            return found
        low, high = new._bootstrap(name, found.gain, new, old)
        found = attrs.evolve(found, margin=(high - low) / 2, ends=(low, high), largest=1.0)
        return attrs.evolve(found, fixed=plain.fixed, broken=plain.broken)

    def _bootstrap(self, name: str, estimate: float, *sides: Scorecard) -> tuple[float, float]:
        rows = [
            [(side, *term) for side, card in enumerate(sides) for term in card._terms(name, row)]
            for row in self.scores
        ]
        parts = self.goal.parts(name, self.details)
        low, high = statistics.ratio_interval(rows, self._row_groups, parts, len(sides))
        return min(low, estimate), max(high, estimate)

    def _terms(self, name: str, row: int) -> Sequence[tuple[str, float, float]]:
        return self.goal.terms(name, self.details[row])

    @property
    def _row_groups(self) -> list[Hashable]:
        return [self.groups[row] for row in self.scores] if self.groups else []

    @property
    def _labels(self) -> Counter[tuple[str, str | None]]:
        pairs = (each["label"] for each in self.details.values() if "label" in each)
        return Counter((right, given) for right, given in pairs)

    def breakdown(self) -> Breakdown | None:
        """Return the named scores and the classes, or None if the metric has neither."""
        goal, labels = self.goal, self._labels
        own = (name for each in self.details.values() for name in each.get("objectives", ()))
        usual = OVERALL_MEASURES if labels else own
        names = dict.fromkeys(filter(None, (goal.name, *goal.floors, *usual)))
        if not (
            self.scores and (goal.floors or any(map(_has_named_scores, self.details.values())))
        ):
            return None
        scores = {name: goal.score(name, self.details) for name in names}
        floors = [
            Floor(x, floor, scores[x], self.interval(x), not goal.below_floor(x, scores[x]))
            for x, floor in goal.floors.items()
        ]
        confusions = [
            {"answer": right, "reply": given, "rows": rows}
            for (right, given), rows in labels.most_common()
            if right != given
        ]
        classes = sorted(_classes(labels), key=lambda each: (each["f1"], each["label"]))
        return Breakdown(goal.name, scores, floors, classes, confusions, self._agreement())

    def _agreement(self) -> dict[str, float | None] | None:
        """Return the shares of exact and neighbouring grades, and Cohen's quadratic kappa."""
        if not (grades := self.goal.grades):
            return None
        labels, steps = self._labels, {label: step for step, label in enumerate(grades)}
        pairs = [(x, y) for x, y in labels.elements() if x in grades and y and y in grades]
        rights, givens = (Counter(grades[pair[side]] for pair in pairs) for side in (0, 1))
        seen = sum((grades[x] - grades[y]) ** 2 for x, y in pairs)
        by_chance = sum(m * n * (x - y) ** 2 for x, m in rights.items() for y, n in givens.items())
        return {
            "exact": sum(x == y for x, y in pairs) / labels.total(),
            "within_one": sum(abs(steps[x] - steps[y]) <= 1 for x, y in pairs) / labels.total(),
            "kappa": 1 - seen * len(pairs) / by_chance if by_chance else None,
        }


def _has_named_scores(detail: Detail) -> bool:
    return "label" in detail or "objectives" in detail


def goal_of(task: Task) -> Goal:
    return Goal.of(task.metric if isinstance(task, PromptTask) else None)


def details_in(task: Task, split: Split, traces: Iterable[Trace]) -> dict[int, Detail]:
    """Return what some runs add to the named scores of a task's metric."""
    if not isinstance(task, PromptTask):
        return {}
    rows, details = getattr(task, split), {}
    for trace in traces:
        row, [record] = trace["row"], trace["records"][ANY_COMPONENT]
        scored = record["Reply"], trace["score"], trace.get("objectives")
        details[row] = detail_of(task.metric, rows[row], *scored)
    return details


def member_data(goal: Goal, details: Details) -> dict[str, Json]:
    """Return what a commit keeps so that `Scorecard.of` can read its member, if anything."""
    if goal.floors or any(details.values()):
        return {"aim": attrs.asdict(goal), "details": list(details.items())}
    return {}


def _classes(labels: Counter[tuple[str, str | None]]) -> Iterator[dict[str, Any]]:
    rights = Counter(right for right, _ in labels.elements())
    givens = Counter(given for _, given in labels.elements())
    for label, rows in rights.items():
        hits = labels[label, label]
        yield {
            "label": label,
            "rows": rows,
            "precision": hits / (givens[label] or 1),
            "recall": hits / rows,
            "f1": 2 * hits / (rows + givens[label]),
        }

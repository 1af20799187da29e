"""`evaluate`: scores one prompt or compares two, and decides whether the result passes its gate."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from flashevolve import data
from flashevolve import events as ev
from flashevolve._util.text import count, score
from flashevolve.budget import Budget, Usage
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.history.result_format import ResultFormat, why_stopped
from flashevolve.log.files import Folder
from flashevolve.metrics.judge import rubric_text
from flashevolve.metrics.scoring import judge_models
from flashevolve.models.model import ModelLike, as_model
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.rows.dataset import group_label, groups_of
from flashevolve.rows.prompt_files import Prompt, as_components
from flashevolve.rows.row import shown_input, together
from flashevolve.runtime.host import Foreground
from flashevolve.runtime.job import Job
from flashevolve.runtime.startup import by_todays_code
from flashevolve.scoring import statistics as noise
from flashevolve.scoring.decision import change
from flashevolve.scoring.evaluation import Evaluation, Outcome
from flashevolve.scoring.held_out import less
from flashevolve.scoring.scorecard import Breakdown, Floor, Scorecard
from flashevolve.scoring.teacher import Agreement, Teacher, Teaching, against_teacher
from flashevolve.tasks.inputs import metric_name
from flashevolve.tasks.task import PromptTask, prompt_task
from flashevolve.values import Json, plain

_ROUNDING = 1e-9  # so that a mean of exactly the least score passes


@attrs.frozen
class RowScore:
    """One row's score. `place` says where the row is, and `refused` why it got no answer.

    The score is None if the judge gave no verdict.
    """

    index: int
    place: str
    input: str
    score: float | None
    reply: str
    feedback: str
    refused: str | None
    seconds: float = 0.0


@attrs.frozen
class VariantScore:
    """How one prompt did on one model. `interval` is the 95% interval of the `mean`.

    `tokens` and `cost` are those of its own calls, without the judge's. `worst` has the indices of
    the rows that fell short of a perfect score, the worst first. The rows in `unscored` got no
    verdict, and are left out of the mean. For a goal such as F1, `mean` is that goal's score.
    `breakdown` has any named scores, classes and confusions.
    """

    name: str
    mean: float
    interval: tuple[float, float]
    tokens: int
    cost: float
    worst: tuple[int, ...] = attrs.field(repr=False)
    rows: tuple[RowScore, ...] = attrs.field(repr=False)
    unscored: tuple[int, ...] = attrs.field(default=(), repr=False)
    breakdown: Breakdown | None = attrs.field(default=None, repr=False, hash=False)

    @property
    def call(self) -> Usage:
        """What one of its calls took, on average."""
        return Usage(self.tokens / len(self.rows), self.cost / len(self.rows))


@attrs.frozen
class Check:
    """One condition of the gate. `rows` has the indices of the rows that count against it."""

    name: str
    passed: bool
    message: str
    rows: tuple[int, ...] = attrs.field(repr=False)


@attrs.frozen
class EvalResult:
    """The scores of an evaluation, on the metric's own scale. `run` has its totals.

    Of two variants, the first given is the `baseline` and the second the `candidate`. `comparison`
    then holds the paired test, on a scale where higher is better. `teaching` is the record of any
    teacher that gave the answers, whose calls are not in `run`.
    """

    candidate: VariantScore
    baseline: VariantScore | None
    comparison: noise.Comparison | None
    checks: tuple[Check, ...]
    form: ResultFormat = attrs.field(repr=False)
    run: Result = attrs.field(repr=False)
    teaching: Teaching | None = attrs.field(default=None, repr=False, hash=False)

    @property
    def mean(self) -> float:
        return self.candidate.mean

    @property
    def is_complete(self) -> bool:
        """Whether every row has a verdict."""
        if self.teaching and self.teaching.failed:
            return False
        return not (self.candidate.unscored or (self.baseline and self.baseline.unscored))

    @property
    def passed(self) -> bool:
        """Whether every condition of the gate holds, on every row. With none, it passes."""
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        """The comparison in words, or nothing if there is one variant."""
        if not (found := self.comparison):
            return ""
        way = "better" if found.gain > 0 else "worse"
        headline = f"The second is {way}" if found.is_clear else "No clear difference"
        return (
            f"{headline}. On {count(found.rows, 'row')} {change(found, self.form)} "
            f"The paired test gives p = {found.p_value:.2g}."
        )

    @property
    def closeness(self) -> str:
        """How close the candidate comes to the teacher, in words, or nothing if there is none."""
        if not self.teaching:
            return ""
        scored = self.candidate
        found = Agreement(scored.mean, scored.interval, scored.call)
        return against_teacher(self.teaching, scored.name, found)

    def as_json(self) -> dict[str, Json]:
        found = self.comparison
        comparison = found and {
            "difference": self.form.shown_change(found.gain),
            "margin": abs(self.form.shown_change(found.margin)),
            "p_value": found.p_value,
            "is_clear": found.is_clear,
            "fixed": found.fixed,
            "broken": found.broken,
        }
        fields = {"passed": self.passed, "mean": self.mean, "checks": self.checks}
        variants = {"candidate": self.candidate, "baseline": self.baseline}
        scale = {"score_range": self.form.score_range}
        teacher = {"teacher": self.teaching.as_json(self.run.run_dir)} if self.teaching else {}
        return dict(plain({**fields, **scale, "comparison": comparison, **variants, **teacher}))


def read(result: Result, notes: Json, events: Iterable[ev.Event]) -> EvalResult | None:
    """Return the scores in a run's events, or None if it has not run every row."""
    if result.best_score is None:
        return None
    form, kept, names = ResultFormat.in_notes(notes), result.pool.best.data, notes["names"]
    rows = next(each for each in events if isinstance(each, ev.Began)).workflow["task"]["val"]
    places = notes.get("places") or [f"row {index}" for index in range(len(rows))]
    groups = notes.get("groups") or groups_of(rows)

    def row_score(n: int, outcome: Outcome) -> RowScore:
        texts = outcome["reply"], outcome["feedback"], outcome.get("refused")
        shown = None if outcome["score"] is None else form.shown(outcome["score"])
        return RowScore(
            n, places[n], shown_input(rows[n]), shown, *texts, outcome.get("seconds", 0)
        )

    def variant(name: str, outcomes: Sequence[Outcome], card: Scorecard) -> VariantScore:
        scores = card.scores
        low, high = sorted(map(form.shown, card.interval()))
        perfect = max(1.0, *scores.values())
        return VariantScore(
            name,
            mean=form.shown(card.score),
            interval=(low, high),
            tokens=sum(outcome.get("tokens", 0) for outcome in outcomes),
            cost=sum(outcome.get("cost", 0.0) for outcome in outcomes),
            worst=tuple(sorted((n for n in scores if scores[n] < perfect), key=scores.__getitem__)),
            rows=tuple(itertools.starmap(row_score, enumerate(outcomes))),
            unscored=tuple(n for n in range(len(outcomes)) if n not in scores),
            breakdown=card.breakdown(),
        )

    card = Scorecard.of(result.pool.best, groups)
    candidate, baseline, comparison = variant(names[-1], kept["rows"], card), None, None
    if kept["baseline"]:
        before = Scorecard.of(result.pool.best, groups, "baseline")
        if not card.on(before).scores:
            return None
        baseline = variant(names[0], kept["baseline"], before)
        comparison = card.against(before)
    checks = []
    if notes.get("min_score") is not None:
        checks.append(_reaches(candidate, notes["min_score"], form))
    if notes.get("fail_if_worse") and comparison:
        checks.append(_is_no_worse(comparison))
    checks += [_meets(x, card) for x in candidate.breakdown.floors] if candidate.breakdown else []
    unscored = sorted({*candidate.unscored, *(baseline.unscored if baseline else ())})
    teaching = Teaching.in_notes(notes)
    unanswered = teaching.failed if teaching else 0
    if checks and (unscored or unanswered):  # any could tip the gate, so it says nothing else
        lacking = "no answer from the teacher, or no verdict" if unanswered else "no verdict"
        every = count(len(rows) + unanswered, "row")
        message = f"{len(unscored) + unanswered:,} of {every} got {lacking}."
        checks = [Check("every row is scored", False, message, tuple(unscored))]
    return EvalResult(candidate, baseline, comparison, tuple(checks), form, result, teaching)


def _meets(floor: Floor, card: Scorecard) -> Check:
    def counts_against(row: int) -> bool:
        terms = card.goal.terms(floor.name, card.details[row])
        return any(card.goal.below_floor(floor.name, value) for _, value, _ in terms)

    rows = tuple(filter(counts_against, card.scores))
    return Check(f"floor of {floor.name}", floor.is_met, floor.describe(), rows)


def _reaches(scored: VariantScore, least: float, form: ResultFormat) -> Check:
    direction = 1 if form.shown_change(1) > 0 else -1

    def is_enough(value: float) -> bool:
        return direction * (value - least) >= -_ROUNDING

    passed = is_enough(scored.mean)
    name = (scored.breakdown and scored.breakdown.goal) or "the mean"
    message = f"{name}, {score(scored.mean)}, {'meets' if passed else 'misses'} {least:g}."
    if scored.interval[0] < least < scored.interval[1]:
        message += " Its 95% interval includes that score, so other rows could go the other way."
    short = tuple(
        row.index for row in scored.rows if row.score is not None and not is_enough(row.score)
    )
    return Check("min-score", passed, message, short)


def _is_no_worse(found: noise.Comparison) -> Check:
    is_worse = found.is_clear and found.gain < 0
    message = f"the second is {'' if is_worse else 'not '}clearly worse than the first."
    return Check("fail-if-worse", not is_worse, message, found.broken)


def evaluate(
    rows: Folder | Sequence[Mapping[str, Any]],
    prompt: Prompt | Sequence[Prompt],
    model: ModelLike | Sequence[ModelLike],
    *,
    metric: Any = None,
    teacher: ModelLike | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
    min_score: float | None = None,
    fail_if_worse: bool = False,
    group: str | None = None,
    budget: Budget | None = None,
    run_dir: Folder | None = None,
) -> EvalResult:
    """Score a prompt on every row, or compare two prompts or two models given as a list.

    `rows` is a list or a data file. `metric` is one of `flashevolve.data`'s, or a function of a
    row and a reply; by default it is chosen from the rows. The result has `passed` if the last
    variant reaches `min_score` and, with `fail_if_worse`, is not clearly worse than the first.
    It must also meet the metric's floors. A row with no verdict fails any gate.
    Rows with one value in the column `group` count as one
    observation. The same call with the same `run_dir` resumes, and if the metric has changed it
    scores the recorded replies again. Raises `RunFailed` unless every row is run.
    A prompt may be a list of messages. `tools` are offered with every row. With a `teacher`, the
    answers are its replies under the first prompt, and the budget covers those too.
    """
    prompts, models = _components(prompt), _listed(model)
    notes: dict[str, Json] = {}
    budget = budget or Budget()
    if isinstance(rows, str | os.PathLike):
        dataset = data.load(
            os.fspath(rows),
            answer=None if teacher is None else "",
            prompt=together(prompts),
            tools=tools,
            rubric=rubric_text(getattr(metric, "rubric", "")),
            metric=metric_name(metric),
            split=False,
            group=group,
        )
        if teacher is None:
            metric = metric or data.choose_metric(None, dataset)[1]
        rows, notes["places"] = dataset.val, list(map(dataset.place_of, dataset.val))
    elif group is not None:
        if not all(group in row for row in rows):
            raise ConfigError(f"group names a key that every row has, got {group!r}")
        notes["groups"] = [group_label(row[group]) for row in rows]
    if tools and "places" not in notes:
        rows = [{**row, "tools": tools} for row in rows]
    if teacher is not None:
        folder = Path(run_dir).expanduser() if run_dir else None
        schema = getattr(metric, "schema", None)
        asked = Teacher(as_model(teacher), prompts[0], schema, budget.usage, folder, needs_all=True)
        taught = asked.teach(rows, metric)
        rows, metric = taught.rows, taught.metric
        notes = {name: [each[place] for place in taught.places] for name, each in notes.items()}
        notes |= taught.teaching.as_notes()
        budget = budget if folder else less(budget, taught.spent)  # a folder keeps count itself
    workflow, roles = plan(rows, prompts, models, metric)
    names = ["the first", "the second"] if workflow.variants > 1 else ["the prompt"]
    notes |= gate_notes(workflow, names, min_score, fail_if_worse)
    job = Job(workflow, roles, budget=budget, run_dir=run_dir, notes=notes)
    with Foreground() as host:
        run = host.start(by_todays_code(job))
        result = run.wait()
        found = read(result, job.notes, run.events())
    if found is None:
        why = why_stopped(result.stop_reason or "cancelled")
        raise RunFailed(f"the evaluation stopped before its last row: {why}", result)
    return found


def plan(
    rows: Sequence[Mapping[str, Any]],
    prompts: Sequence[Artifact],
    models: Sequence[ModelLike],
    metric: Any,
) -> tuple[Evaluation, dict[str, ModelLike]]:
    """Return the workflow and its models by role. Of two variants, the first is the baseline."""
    for name, given in (("prompts", prompts), ("models", models)):
        if len(given) not in (1, 2):
            raise ConfigError(f"an evaluation takes one or two {name}, got {len(given)}")
    task = prompt_task(rows, None, metric, seed=together(prompts), names=("rows", "rows"))
    workflow = Evaluation(
        seed=prompts[-1],
        task=attrs.evolve(task, train=[]),
        baseline_prompt=prompts[0] if len(prompts) > 1 else None,
        baseline_model="baseline" if len(models) > 1 else None,
    )
    roles = {"task": models[-1], **({"baseline": models[0]} if len(models) > 1 else {})}
    return workflow, {**roles, **judge_models(metric, default=models[0])}


def gate_notes(
    workflow: Evaluation, names: Sequence[str], min_score: float | None, fail_if_worse: bool
) -> dict[str, Json]:
    """Return the notes from which an evaluation's result is read, and refuse a senseless gate."""
    assert isinstance(workflow.task, PromptTask)
    scale = data.score_range(workflow.task.metric)
    if fail_if_worse and workflow.variants == 1:
        raise ConfigError("failing if worse takes a comparison: give two prompts, or two models")
    if min_score is not None:
        is_known = scale or workflow.task.metric is not None  # a function's scores have no bounds
        low, high = sorted(scale or (0, 1)) if is_known else (-math.inf, math.inf)
        if not math.isfinite(min_score) or not low <= min_score <= high:
            raise ConfigError(
                f"the least score is {min_score:g}, but scores run from {low:g} to {high:g}"
            )
    gate = {"names": list(names), "min_score": min_score, "fail_if_worse": fail_if_worse}
    return {"command": "eval", **gate, **ResultFormat(score_range=scale).as_notes()}


def _components(given: Any) -> list[Artifact]:
    """Return each variant as components. A list of messages is one variant."""
    is_text = isinstance(given, str | Mapping)
    if is_text or any(isinstance(each, Mapping) and "role" in each for each in given):
        return [as_components(given)]
    return [variant for each in given for variant in _components(each)]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]

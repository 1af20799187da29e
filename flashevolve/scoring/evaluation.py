"""The one workflow that scores a candidate on rows, for `eval` and for every held-out test."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import NotRequired, Protocol, runtime_checkable

import attrs

from flashevolve._util.text import clip
from flashevolve.algorithm import RunsCommands
from flashevolve.budget import Usage
from flashevolve.context import Context
from flashevolve.errors import FlashEvolveError, StageFailed
from flashevolve.items import Commit, Item, Work
from flashevolve.metrics import judge
from flashevolve.metrics.goal import Detail, Goal
from flashevolve.metrics.scoring import detail_of
from flashevolve.pool import Artifact
from flashevolve.tasks.task import (
    ANY_COMPONENT,
    AdapterTask,
    PromptTask,
    Task,
    Trace,
    Unscored,
    all_runs,
)
from flashevolve.values import Json
from flashevolve.workflow import AdmissionContext, Stage, Workflow

_LONGEST_TEXT = 4_000  # characters; the call's own record has the whole reply


class Outcome(Detail):
    """What one variant did on one row. The score is None if the judge gave no verdict.

    `refused` is the cause, if the model gave no answer. `tokens` and `cost` leave out the judge.
    """

    score: float | None
    reply: str
    feedback: str
    refused: NotRequired[str | None]
    tokens: NotRequired[int]
    cost: NotRequired[float]
    seconds: NotRequired[float]


@runtime_checkable
class RowsTogether(Protocol):
    """A task that runs many rows in one call, as a harness does in its sandbox."""

    @property
    def val(self) -> Sequence[Json]: ...

    @property
    def metric_calls(self) -> int:
        """The metric calls that scoring every row takes."""

    async def outcomes(
        self, ctx: Context, artifact: Artifact, rows: Sequence[int]
    ) -> list[Outcome]:
        """Score a candidate on these validation rows, and return the outcomes in their order."""


@runtime_checkable
class HasMetric(Protocol):
    """A task whose replies to its validation rows are scored by a metric."""

    @property
    def metric(self) -> object: ...


@attrs.frozen(kw_only=True)
class Evaluation(Workflow):
    """Scores the seed on a task's validation rows, and ends.

    With `baseline_prompt` or `baseline_model`, a role, it scores that variant of a `PromptTask` on
    each row too. The member's data has the outcomes by row, under `rows` and `baseline`, and
    under `aim` the metric's goal and floors.

    With `first_batch`, it scores that many rows, and then further batches for as long as the caps
    on tokens and cost are likely to pay. The rows come in a random order that depends only on
    their number, so two evaluations that stop early have scored the same ones. A row that was not
    reached has None for its outcome.
    """

    task: Task | RowsTogether
    baseline_prompt: str | Artifact | None = None
    baseline_model: str | None = None
    first_batch: int | None = None

    @property
    def variants(self) -> int:
        return 1 if self.baseline_prompt is None and self.baseline_model is None else 2

    def stages(self) -> Sequence[Stage]:
        task = self.task
        calls = task.metric_calls if isinstance(task, RowsTogether) else len(task.val)
        return [Stage(self.score, cost=self.variants * calls)]

    def unconfined(self) -> Sequence[str]:
        return self.task.unconfined() if isinstance(self.task, RunsCommands) else ()

    def admit(self, state: None, opening: AdmissionContext) -> Work | None:
        seed = opening.pool.members[0]
        if self.first_batch is None or opening.live or seed.provisional:
            return None
        size = (left := seed.data["rows"].count(None))
        if opening.calls_likely is not None:
            # Half of what seems to fit, since a batch that the cap cuts short is lost.
            size = min(left, math.ceil(opening.calls_likely // self.variants / 2))
        return Work(artifact=self.seed, parents=[seed.serial], data=size) if size else None

    async def score(self, ctx: Context, item: Item) -> Commit:
        count = len(self.task.val)
        blank = {"rows": [None] * count, "baseline": [None] * count if self.variants > 1 else None}
        earlier: Json = ctx.pool().members[0].data if item.parents else blank
        data: Json = {name: earlier[name] and list(earlier[name]) for name in blank}
        rows = list(range(count))
        if self.first_batch is not None:
            random.Random(count).shuffle(rows)
            rows = [row for row in rows if not data["rows"][row]][: item.data or self.first_batch]
        try:
            outcomes = await self._outcomes(ctx, rows)
        except FlashEvolveError as error:
            if item.parents:  # else the same batch would be admitted, and paid for, again
                raise StageFailed(str(error), fatal=True) from error
            raise
        metric = self.task.metric if isinstance(self.task, HasMetric) else None
        for branch, outcome in enumerate(outcomes):
            place, is_baseline = divmod(branch, self.variants)
            if outcome["score"] is not None:
                row = self.task.val[rows[place]]
                if label := detail_of(metric, row, outcome["reply"], outcome["score"]).get("label"):
                    outcome["label"] = label
            outcome["reply"] = clip(outcome["reply"], _LONGEST_TEXT)
            data["baseline" if is_baseline else "rows"][rows[place]] = outcome
        scores = {row: data["rows"][row]["score"] for row in rows}
        if not item.parents and all(score is None for score in scores.values()):
            raise StageFailed(f"no row got a score. {outcomes[0]['feedback']}")
        goal, scored = Goal.of(metric), enumerate(data["rows"])
        overall = goal.overall({row: x for row, x in scored if x and x["score"] is not None})
        data["aim"] = attrs.asdict(goal)
        return Commit(scores, data, extend=bool(item.parents), overall=overall)

    async def _outcomes(self, ctx: Context, rows: Sequence[int]) -> list[Outcome]:
        task = self.task
        if isinstance(task, RowsTogether):
            return await task.outcomes(ctx, self.seed, rows)
        if isinstance(task, AdapterTask):
            return list(map(_outcome, await all_runs(ctx, task, self.seed, "val", rows)))

        async def run(branch: Context, number: int) -> Outcome:
            place, is_baseline = divmod(number, self.variants)
            if is_baseline:
                assert isinstance(task, PromptTask), "only a prompt can have a baseline"
                prompt, role = self.baseline_prompt, self.baseline_model or "task"
                artifact = {"prompt": prompt} if isinstance(prompt, str) else prompt or self.seed
                trace = await task.run(branch, artifact, "val", rows[place], model=role)
            else:
                trace = await task.run(branch, self.seed, "val", rows[place], traced=True)
            own = sum((used for by, used in branch.used.items() if by != judge.ROLE), Usage())
            outcome = _outcome(trace)
            outcome.update({"tokens": int(own.tokens), "cost": own.cost, "seconds": branch.seconds})
            return outcome

        # The variants take turns, so that a server's bad minute hurts both alike.
        return await ctx.map(run, range(self.variants * len(rows)))


def _outcome(trace: Trace | Unscored) -> Outcome:
    [record, *_] = trace["records"].get(ANY_COMPONENT) or [{}]
    reply, feedback = record.get("Reply", ""), clip(record.get("Feedback", ""), _LONGEST_TEXT)
    outcome = Outcome(score=trace["score"], reply=reply, feedback=feedback, refused=None)
    if trace["score"] is not None:
        outcome["refused"] = trace.get("refused")
        if "objectives" in trace:
            outcome["objectives"] = trace["objectives"]
    return outcome

"""Holds the rows, and how a harness is shown them, trained and scored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from flashevolve.context import Context
from flashevolve.log.serialization import USER_CODE
from flashevolve.metrics import scoring
from flashevolve.metrics.judge import Grade
from flashevolve.rows.row import labelled_lines, shown_input, variable_values
from flashevolve.values import Json, at_least


@attrs.frozen
class Training:
    """How a harness is trained. Online, it predicts each batch before it learns from it."""

    online: bool = False
    batch_size: int = attrs.field(default=1, validator=at_least(1))
    epochs: int = attrs.field(default=1, validator=at_least(1))


@attrs.frozen(kw_only=True)
class HarnessRows:
    """The rows and their scoring, by one of `flashevolve.data`'s metrics or by an `evaluator`.

    Rows with different values under `dataset_key` go to separately trained instances. `variables`
    names those of the instruction that the rows fill.
    """

    train: Sequence[Json]
    val: Sequence[Json]
    metric: Any = None
    evaluator: Callable[..., Any] | None = attrs.field(default=None, metadata=USER_CODE)
    training: Training = attrs.Factory(Training)
    dataset_key: str | None = None
    variables: tuple[str, ...] = ()
    max_prompt_tokens: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(at_least(1))
    )

    @property
    def metric_calls(self) -> int:
        """The metric calls that one harness takes."""
        return len(self.val) + self.training_calls(self.train)

    @property
    def is_template(self) -> bool:
        """Whether the instruction's variables hold all that a row has."""
        row = self.val[0]
        return row.get("template") is True and variable_values(row).keys() == {*self.variables}

    def training_calls(self, rows: Sequence[object]) -> int:
        return len(rows) * self.training.epochs * self.training.online

    def by_dataset(self, rows: Sequence[Json]) -> dict[str, list[int]]:
        """Group the rows' numbers by data set. Without a `dataset_key`, its name is empty."""
        groups: dict[str, list[int]] = {}
        for number, row in enumerate(rows):
            name = "" if self.dataset_key is None else str(row[self.dataset_key])
            groups.setdefault(name, []).append(number)
        return groups

    def shown(self, row: Json) -> Json:
        """Return a row as a harness gets it: its input is one text, and a chat a transcript."""
        shown = {
            "input": shown_input({**row, "variables": None}),
            "answer": str(row.get("answer", "")),
        }
        if not self.variables:
            return shown
        offered = variable_values(row)
        values = {name: offered.get(name, "") for name in self.variables}
        text = labelled_lines(values) if self.is_template else shown["input"]
        return {**shown, "input": text, "variables": values}

    async def judged(self, ctx: Context, answers: Mapping[int, str]) -> dict[int, Grade]:
        """Return the score and the feedback for answers to validation rows, by number."""

        async def judge(branch: Context, number: int) -> Grade:
            metric = self.metric or self.evaluator
            return (await scoring.score(branch, metric, self.val[number], answers[number]))[:2]

        if scoring.is_pure(self.metric):
            return {number: await judge(ctx, number) for number in answers}
        return dict(zip(answers, await ctx.map(judge, answers), strict=True))

    def score_blocking(self, row: Json, answer: str) -> Grade:
        """Return the score and the feedback for an answer, from outside a stage."""
        return scoring.score_blocking(self.metric or self.evaluator, row, answer)[:2]

"""Holds a search's rows, and checks, trains and scores a harness on them.

A session does one of those in one sandbox. It blocks, and gives plain data, so a stage runs it as
one recorded call. Its rows come as a harness is shown them: with `input`, `answer` and perhaps
`variables`.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import attrs

from flashevolve._util.diagnostics import logger
from flashevolve._util.text import clip, one_line
from flashevolve.adapters.meta_harness.sandbox import (
    Prediction,
    Relayed,
    RemoteHarness,
    Sandbox,
    open_harness,
)
from flashevolve.adapters.sandbox import GuestFailed
from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.items import Commit
from flashevolve.log.serialization import USER_CODE
from flashevolve.metrics import scoring
from flashevolve.metrics.goal import Goal
from flashevolve.metrics.judge import Grade
from flashevolve.metrics.scoring import detail_of
from flashevolve.metrics.selection import score_range
from flashevolve.rows.row import labelled_lines, shown_input, variable_values
from flashevolve.rows.variables import variables_in
from flashevolve.scoring.scorecard import member_data
from flashevolve.tasks.guards import KEPT_PASSAGE
from flashevolve.tasks.task import require_verdicts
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
            branch.note_reply(self.val[number], answers[number])
            return (await scoring.score(branch, metric, self.val[number], answers[number]))[:2]

        if scoring.is_pure(self.metric):
            return {number: await judge(ctx, number) for number in answers}
        return dict(zip(answers, await ctx.map(judge, answers), strict=True))

    def score_blocking(self, row: Json, answer: str) -> Grade:
        """Return the score and the feedback for an answer, from outside a stage."""
        return scoring.score_blocking(self.metric or self.evaluator, row, answer)[:2]


# Traces: what a harness did on each row, as text for the proposer


_FIRST_PROMPT, _PROMPT, _TEXT = 40_000, 4_000, 2_000
_WORTH_SHARING = 300


class Tracer:
    """Writes model calls. A long opening that prompts share is written only the first time."""

    def __init__(self) -> None:
        self._first: list[str] = []

    def steps(self, prediction: Prediction) -> str:
        lines = []
        for number, (prompt, reply) in enumerate(prediction.calls):
            lines.append(f"prompt {number + 1}: {self._shortened(number, prompt)}")
            lines.append(f"reply {number + 1}: {clip(reply, _TEXT)}")
        if prediction.metadata not in (None, {}):
            lines.append(f"metadata: {clip(json.dumps(prediction.metadata), _TEXT)}")
        return "".join(f"{line}\n" for line in lines)

    def _shortened(self, number: int, prompt: str) -> str:
        if number == len(self._first):
            self._first.append(prompt)
            return clip(prompt, _FIRST_PROMPT)
        shared = len(os.path.commonprefix([self._first[number], prompt]))  # noqa: RUF071
        if shared < _WORTH_SHARING:
            return clip(prompt, _PROMPT)
        return f"[{shared:,} characters as above]{clip(prompt[shared:], _PROMPT)}"


def row_trace(
    number: int, text: str, steps: str, answer: str, score: float | None, feedback: str
) -> str:
    mark = (
        "no verdict" if score is None else f"{'right' if score >= 1 else 'WRONG'}, score {score:g}"
    )
    return (
        f"== row {number}: {mark}\n"
        f"input: {clip(text, _TEXT)}\n{steps}"
        f"answer: {clip(answer, _TEXT)}\nfeedback: {clip(feedback, _TEXT)}\n"
    )


# Sessions


Opener = Callable[..., AbstractContextManager[RemoteHarness]]
"""`open_harness`, with its sandbox and the task's settings given."""

START_AGAIN = "Mend the harness, and start a new run"
_PERFECT = 1.0


def caught(session: Callable[..., Json], *args: Json) -> Json:
    """Run a session, and return a harness's failure as data. Other faults are raised."""
    try:
        return session(*args)
    except GuestFailed as failure:
        return {"failure": str(failure)}


def as_first(session: Callable[..., Json], *args: Json) -> Json:
    """Run a session of the first harness, without whose scores there is no search."""
    try:
        return session(*args)
    except GuestFailed as failure:
        raise StageFailed(
            f"the first harness failed. {START_AGAIN}: {failure}", fatal=True
        ) from None


def check(opener: Opener, rows: Sequence[Json], passages: Sequence[str], source: str) -> Json:
    """Use every method, against a stand-in model that always gives the first row's answer."""

    def stand_in(prompts: Sequence[str]) -> list[Relayed]:
        return [{"text": rows[0]["answer"]}] * len(prompts)

    step = "loading the file"
    try:
        with opener(source, rows=len(rows) + 2, relay=stand_in) as harness:
            step = "making an instance"
            harness.create()
            step = "predicting before any learning"
            [first] = _checked(harness.predict([rows[0]["input"]]), rows[:1])
            step = "learning"
            wrong = _record(rows[0], first.answer, False, "Wrong.", first.metadata)
            harness.learn([wrong, *map(_record_of_gold, rows[1:])])
            step = "saving its state"
            state = harness.state()
            step = "restoring its state"
            harness.create(state)
            step = "predicting from its restored state"
            [last] = _checked(harness.predict([rows[-1]["input"]]), rows[-1:])
    except GuestFailed as failure:
        raise GuestFailed(f"while {step}: {failure}") from None
    sent = "\n".join(prompt for prompt, _ in last.calls)
    if lost := [name for name in rows[-1].get("variables", ()) if name not in variables_in(sent)]:
        raise GuestFailed(f"its prompts lost the task's variable {{{lost[0]}}}")
    if any(passage not in sent for passage in passages):
        raise GuestFailed(
            "its prompts lost or changed the text from <!-- keep --> to <!-- /keep -->"
        )
    return {}


def train(
    opener: Opener,
    training: Training,
    score: Callable[[Json, str], Grade],
    examples: Sequence[tuple[Json, Json]],
    source: str,
) -> Json:
    """Train a harness. `examples` has each row as it is shown, and as `score` takes it."""
    size, tracer, traces = training.batch_size, Tracer(), list[str]()

    def attempted(row: Json, original: Json, made: Prediction) -> Json:
        mark, feedback = (0.0, made.failure) if made.failure else score(original, made.answer)
        steps = tracer.steps(made)
        traces.append(row_trace(len(traces), row["input"], steps, made.answer, mark, feedback))
        if mark is None:
            return None
        return _record(row, made.answer, mark >= _PERFECT, feedback, made.metadata)

    with opener(source, rows=len(examples) * training.epochs, at_once=size) as harness:
        harness.create()
        for start in list(range(0, len(examples), size)) * training.epochs:
            rows, originals = zip(*examples[start : start + size], strict=True)
            if training.online:
                predictions = _checked(_predictions(harness, rows), rows)
                if judged := list(filter(None, map(attempted, rows, originals, predictions))):
                    harness.learn(judged)
            else:
                harness.learn([_record_of_gold(row) for row in rows])
        return {"state": harness.state(), "calls": harness.requests, "traces": "".join(traces)}


def predict(
    opener: Opener, rows: Sequence[Json], source: str, state: str, *, lenient: bool, vital: bool
) -> Json:
    """Predict some rows. A bad reply costs only its row, unless all of these `vital` rows fail.

    If `lenient`, so does an error in the harness.
    """
    tracer = Tracer()
    with opener(source, rows=len(rows), at_once=len(rows)) as harness:
        harness.create(state)
        predictions = _predictions(harness, rows)
        if not lenient:
            _checked(predictions, rows)
    if vital and all(each.failure for each in predictions):
        raise GuestFailed(f"no row got a usable reply, since {predictions[0].failure}")
    return {
        "answers": [each.answer for each in predictions],
        "failures": [each.failure for each in predictions],
        "oversize": [place for place, x in enumerate(predictions) if x.failure and x.oversize],
        "steps": [tracer.steps(each) for each in predictions],
        "characters": harness.characters,
        "adjustments": sorted(harness.adjustments),
        "output": harness.output,
    }


def _predictions(harness: RemoteHarness, rows: Sequence[Json]) -> list[Prediction]:
    return harness.predict([x["input"] for x in rows], [x.get("variables", {}) for x in rows])


def _checked(predictions: list[Prediction], rows: Sequence[Json]) -> list[Prediction]:
    """Raise the first error that no bad reply accounts for."""
    for each, row in zip(predictions, rows, strict=True):
        if each.error and not each.fault:
            raise GuestFailed(f"predict({one_line(row['input'], 80)!r}) failed:\n{each.error}")
    return predictions


def _record_of_gold(row: Json) -> Json:
    return _record(row, row["answer"], True, "", None)


def _record(row: Json, prediction: str, correct: bool, feedback: str, metadata: Json) -> Json:
    outcome = {"correct": correct, "feedback": feedback, "metadata": metadata}
    return {"input": row["input"], "prediction": prediction, **row, **outcome}


# Sessions as recorded calls


ROWS_PER_SANDBOX = 64
_CHECK_ROWS = 3
_KEPT_ANSWER = 200


@attrs.frozen
class HarnessTrial:
    """Checks, trains and scores one harness. Its methods raise `GuestFailed`.

    The `first` harness of a run, and one that is scored on `held_out` rows, fail as a call does
    instead, so a resume runs them again. On held-out rows, an error costs only its row.
    """

    task: HarnessRows
    sandbox: Sandbox
    source: str
    first: bool = attrs.field(default=False, kw_only=True)
    held_out: bool = attrs.field(default=False, kw_only=True)

    async def check(self, ctx: Context, instruction: str) -> None:
        rows = [self.task.shown(row) for row in self.task.train[:_CHECK_ROWS]]
        passages = KEPT_PASSAGE.findall(instruction)
        await self._call(ctx, partial(check, self._opener, rows, passages))

    async def run(self, ctx: Context) -> Commit:
        groups = self.task.by_dataset(self.task.train)
        trained = dict(zip(groups, await ctx.map(self._train, groups.values()), strict=True))
        scored = await self.score(ctx, {name: each["state"] for name, each in trained.items()})
        training = {
            "training_calls": sum(each["calls"] for each in trained.values()),
            "training_traces": "".join(each["traces"] for each in trained.values()),
        }
        return attrs.evolve(scored, data={**scored.data, **training})

    async def score(self, ctx: Context, states: Mapping[str, str]) -> Commit:
        """Score new instances with the trained states, so that the export is what was scored."""
        rows, groups = self.task.val, self.task.by_dataset(self.task.val)
        shares = [
            (states[name], numbers[start : start + ROWS_PER_SANDBOX])
            for name, numbers in groups.items()
            for start in range(0, len(numbers), ROWS_PER_SANDBOX)
        ]
        largest = max(shares, key=lambda share: len(share[1]))[1]
        parts = await ctx.map(partial(self._predict, largest), shares)
        scores = {number: score for part in parts for number, score in part["scores"].items()}
        scores = {number: score for number, score in scores.items() if score is not None}
        if not self.held_out:
            require_verdicts(len(rows) - len(scores), len(rows))
        replies = {number: each for part in parts for number, each in part["replies"].items()}
        inputs = sum(len(self.task.shown(row)["input"]) for row in rows)
        cost = max(0.0, round((sum(part["characters"] for part in parts) - inputs) / len(rows), 1))
        data = {
            "cost": cost,
            "states": states,
            "datasets": _means(scores, groups),
            "answers": [replies[number][0][:_KEPT_ANSWER] for number in range(len(rows))],
            "traces": "".join(part["traces"] for part in parts),
        }
        if adjustments := sorted({each for part in parts for each in part["adjustments"]}):
            data["adjustments"] = adjustments
        if self.held_out:
            data["rows"] = [{"reply": x, "feedback": y} for _, (x, y) in sorted(replies.items())]
        else:
            metric = self.task.metric
            details = {n: detail_of(metric, rows[n], replies[n][0], scores[n]) for n in scores}
            data |= member_data(Goal.of(metric), details)
        if scale := score_range(self.task.metric):
            data["score_range"] = scale
        if self.task.variables:
            data |= {"variables": self.task.variables, "template": self.task.is_template}
        return Commit(scores, data, tiebreak=-cost)

    @property
    def _opener(self) -> Opener:
        cap = self.task.max_prompt_tokens
        return partial(open_harness, self.sandbox, max_prompt_tokens=cap)

    async def _train(self, ctx: Context, numbers: Sequence[int]) -> Json:
        task = self.task
        examples = [(task.shown(task.train[n]), task.train[n]) for n in numbers]
        score = attrs.evolve(task, train=[], val=[]).score_blocking  # it may go to a worker
        session = partial(train, self._opener, task.training, score, examples)
        return await self._call(ctx, session, metric_calls=task.training_calls(numbers))

    async def _predict(
        self, largest: Sequence[int], ctx: Context, share: tuple[str, Sequence[int]]
    ) -> Json:
        """Score a share of the rows. If the `largest` gets no answer at all, the harness fails."""
        state, numbers = share
        rows = [self.task.shown(self.task.val[number]) for number in numbers]
        # The engine itself stops a run whose seed gets no answer, in a way that can resume.
        vital = numbers == largest and not (self.first or self.held_out)
        session = partial(predict, self._opener, rows, lenient=self.held_out, vital=vital)
        made = await self._call(ctx, session, state, metric_calls=len(rows))
        answers = dict(zip(numbers, made["answers"], strict=True))
        failed = {n: why for n, why in zip(numbers, made.get("failures", ()), strict=False) if why}
        self._report(ctx, failed, [numbers[place] for place in made.get("oversize", ())])
        judged = await self.task.judged(ctx, {n: x for n, x in answers.items() if n not in failed})
        judged |= {number: (0.0, f"There is no answer: {why}.") for number, why in failed.items()}
        traces = (
            row_trace(number, row["input"], steps, answers[number], *judged[number])
            for number, row, steps in zip(numbers, rows, made["steps"], strict=True)
        )
        printed = made["output"] and f"== its output ended with\n{made['output']}\n"
        return {
            "scores": {number: judged[number][0] for number in numbers},
            "replies": {number: (answers[number], judged[number][1]) for number in numbers},
            "characters": made["characters"],
            "adjustments": made.get("adjustments", ()),
            "traces": "".join(traces) + printed,
        }

    def _report(self, ctx: Context, failed: Mapping[int, str], oversize: Sequence[int]) -> None:
        """Name the rows that failed. The engine has counted all but the oversize replies."""
        for number, why in failed.items():
            row = f"the row {one_line(self.task.val[number]['input'], 60)!r}"
            if number in oversize:
                ctx.report_bad_reply("oversize", f"{row}: {why}")
            else:
                logger().warning(f"{row} scores 0", cause=why)

    async def _call(
        self, ctx: Context, session: Callable[..., Json], *args: Json, metric_calls: int = 0
    ) -> Json:
        guard = as_first if self.first else caught
        function = session if self.held_out else partial(guard, session)
        outcome = await ctx.call(function, self.source, *args, metric_call=metric_calls)
        if "failure" in outcome:
            raise GuestFailed(outcome["failure"])
        return outcome


def _means(scores: Mapping[int, float], groups: Mapping[str, Sequence[int]]) -> dict[str, float]:
    known = {name: [scores[n] for n in rows if n in scores] for name, rows in groups.items()}
    return {name: math.fsum(each) / len(each) for name, each in known.items() if each}

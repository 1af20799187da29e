"""Trains and scores a harness, as recorded effects."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import attrs

from flashevolve._util.diagnostics import logger
from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness import sessions
from flashevolve.adapters.meta_harness.sandbox import Sandbox, open_harness
from flashevolve.adapters.meta_harness.sessions import row_trace
from flashevolve.adapters.meta_harness.task import Task
from flashevolve.adapters.sandbox import GuestFailed
from flashevolve.context import Context
from flashevolve.items import Commit
from flashevolve.metrics.selection import score_range
from flashevolve.tasks.task import require_verdicts
from flashevolve.values import Json

ROWS_PER_SANDBOX = 64
_CHECK_ROWS = 3
_KEPT_ANSWER = 200


@attrs.frozen
class Evaluation:
    """Checks, trains and scores one harness. Its methods raise `GuestFailed`.

    The `first` harness of a run, and one that is scored on `held_out` rows, fail as a call does
    instead, so a resume runs them again. On held-out rows, an error costs only its row.
    """

    task: Task
    sandbox: Sandbox
    source: str
    first: bool = attrs.field(default=False, kw_only=True)
    held_out: bool = attrs.field(default=False, kw_only=True)

    async def check(self, ctx: Context, instruction: str) -> None:
        rows = [self.task.shown(row) for row in self.task.train[:_CHECK_ROWS]]
        passages = self.task.required_passages(instruction)
        await self._call(ctx, partial(sessions.check, self._opener, rows, passages))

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
        if scale := score_range(self.task.metric):
            data["score_range"] = scale
        if self.task.variables:
            data |= {"variables": self.task.variables, "template": self.task.is_template}
        return Commit(scores, data, tiebreak=-cost)

    @property
    def _opener(self) -> sessions.Opener:
        cap = self.task.max_prompt_tokens
        return partial(open_harness, self.sandbox, relay=self.task.relay, max_prompt_tokens=cap)

    async def _train(self, ctx: Context, numbers: Sequence[int]) -> Json:
        task = self.task
        examples = [(task.shown(task.train[n]), task.train[n]) for n in numbers]
        score = attrs.evolve(task, train=[], val=[]).score_blocking  # it may go to a worker
        session = partial(sessions.train, self._opener, task.training, score, examples)
        return await self._call(ctx, session, metric_calls=task.training_calls(numbers))

    async def _predict(
        self, largest: Sequence[int], ctx: Context, share: tuple[str, Sequence[int]]
    ) -> Json:
        """Score a share of the rows. If the `largest` gets no answer at all, the harness fails."""
        state, numbers = share
        rows = [self.task.shown(self.task.val[number]) for number in numbers]
        # The engine itself stops a run whose seed gets no answer, in a way that can resume.
        vital = numbers == largest and not (self.first or self.held_out)
        session = partial(sessions.predict, self._opener, rows, lenient=self.held_out, vital=vital)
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
        guard = sessions.as_first if self.first else sessions.caught
        function = session if self.held_out else partial(guard, session)
        outcome = await ctx.call(function, self.source, *args, metric_call=metric_calls)
        if "failure" in outcome:
            raise GuestFailed(outcome["failure"])
        return outcome


def _means(scores: Mapping[int, float], groups: Mapping[str, Sequence[int]]) -> dict[str, float]:
    known = {name: [scores[n] for n in rows if n in scores] for name, rows in groups.items()}
    return {name: math.fsum(each) / len(each) for name, each in known.items() if each}

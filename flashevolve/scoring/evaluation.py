"""The workflow that scores prompts on rows, and keeps each reply with its feedback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

import attrs

from flashevolve._util.text import clip
from flashevolve.context import Context
from flashevolve.items import Commit, Item
from flashevolve.tasks.task import ANY_COMPONENT, PromptTask
from flashevolve.workflow import AdmissionContext, Stage, Workflow

_LONGEST_TEXT = 4_000  # characters; the call's own record has the whole reply


class Outcome(TypedDict):
    """What one variant did on one row. `refused` is the cause, if the model gave no answer."""

    score: float
    reply: str
    feedback: str
    refused: str | None


@attrs.frozen(kw_only=True)
class Evaluation(Workflow):
    """Scores the seed on every validation row with the `task` model, and ends.

    With `baseline_prompt` or `baseline_model`, a role, it scores that variant on each row too.
    The member's data has the outcomes, under `rows` and `baseline`.
    """

    task: PromptTask
    baseline_prompt: str | None = None
    baseline_model: str | None = None

    @property
    def variants(self) -> int:
        return 1 if self.baseline_prompt is None and self.baseline_model is None else 2

    def stages(self) -> Sequence[Stage]:
        return [Stage(self.score, cost=self.variants * len(self.task.val))]

    def admit(self, state: None, opening: AdmissionContext) -> None:
        return None

    async def score(self, ctx: Context, item: Item) -> Commit:
        # The variants take turns, so that a server's bad minute hurts both alike.
        outcomes = await ctx.map(self._outcome, range(self.variants * len(self.task.val)))
        rows, baseline = outcomes[:: self.variants], outcomes[1::2] if self.variants > 1 else None
        scores = {index: outcome["score"] for index, outcome in enumerate(rows)}
        return Commit(scores, {"rows": rows, "baseline": baseline})

    async def _outcome(self, ctx: Context, branch: int) -> Outcome:
        index, is_baseline = divmod(branch, self.variants)
        artifact, role = self.seed, (is_baseline and self.baseline_model) or "task"
        if is_baseline and self.baseline_prompt is not None:
            artifact = {"prompt": self.baseline_prompt}
        trace = await self.task.run(ctx, artifact, "val", index, traced=True, model=role)
        record = trace["records"][ANY_COMPONENT][0]
        reply, feedback = (clip(record[name], _LONGEST_TEXT) for name in ("Reply", "Feedback"))
        return Outcome(
            score=trace["score"], reply=reply, feedback=feedback, refused=trace.get("refused")
        )


def is_baseline_call(key: str, variants: int) -> bool:
    """Say which variant a logged call belongs to. Its key names its branch of the fan-out."""
    return int(key.split(".")[1]) % variants == 1

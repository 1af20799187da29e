"""Adds the paper's search to `flashevolve optimize`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from flashevolve.adapters.gepa.api import prepare
from flashevolve.adapters.gepa.user_adapter import on_rows
from flashevolve.algorithm import Brief, Effort, FlagGroup
from flashevolve.pool import Artifact
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.search.command import SearchAlgorithm
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.task import AdapterTask
from flashevolve.values import Json
from flashevolve.workflow import Plan, Workflow

_PASSING = 1 / 3  # of proposals, which get as far as validation


class GepaAlgorithm(SearchAlgorithm):
    """The default search, with a flag that chooses the paper's in its place."""

    inherited = (*SearchAlgorithm.inherited, "search")
    can_cross_validate = True

    def add_arguments(self, group: FlagGroup) -> None:
        super().add_arguments(group)
        usual = "default: lessons, or paper with --staleness sync"
        group.add_argument("--search", choices=["lessons", "paper"], help=usual)

    def workflow(self, brief: Brief) -> Workflow:
        named = getattr(brief.options, "search", None)
        examples = {name: getattr(brief.options, name, None) for name in SearchAlgorithm.inherited}
        is_sync = brief.staleness == "sync" and not any(examples.values())
        if named == "lessons" or (named is None and not is_sync):
            return super().workflow(brief)
        return prepare(
            dict(brief.components),
            brief.dataset.train,
            brief.dataset.val,
            task_lm=brief.models["task"],
            evaluator=brief.metric,
            reflection_lm=brief.models["reflection"],
            staleness=brief.staleness,
            seed=brief.seed,
            search="paper",
            hint=brief.hint or None,
            examples=examples["examples"] or 0,
            examples_only=bool(examples["examples_only"]),
            max_prompt_tokens=brief.max_prompt_tokens,
            models={role: model for role, model in brief.models.items() if role == "judge"},
        ).workflow

    def scoring(self, workflow: Any, artifact: Artifact, rows: Sequence[Json]) -> Workflow:
        if isinstance(workflow.task, AdapterTask):
            return Evaluation(seed=artifact, task=on_rows(workflow.task, rows))
        return super().scoring(workflow, artifact, rows)

    def effort(self, workflow: Workflow) -> Effort:
        if isinstance(workflow, EditSearch):
            return super().effort(workflow)
        plan = Plan(workflow)
        cost = {name: stage.cost for name, stage in plan.stages.items()}
        least = cost["rollout"] + cost.get("screen", 0)
        # A stage's cost is its most, and proposals that are gathered share one validation.
        later = cost.get("trim", 0) / 2 + plan.validation.cost / math.sqrt(plan.validation.gather)
        most = round(least + later)
        basis = (
            f"A proposal takes {least:,} if it fails its minibatch and about {most:,} if it "
            "passes; one in three is taken to pass."
        )
        return Effort(likely=round(least + _PASSING * later), least=least, most=most, basis=basis)

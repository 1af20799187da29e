"""Plugs the default search into `flashevolve optimize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from flashevolve.algorithm import Algorithm, Brief, Effort
from flashevolve.models.model import is_small
from flashevolve.policies import Reflective
from flashevolve.pool import Artifact
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.search.constants import FEWEST_ROWS, MOST_ROWS
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.guards import warn_if_too_long
from flashevolve.tasks.preparing import staleness_policy, with_strict_metric
from flashevolve.tasks.task import prompt_task
from flashevolve.values import Json
from flashevolve.workflow import Workflow


class SearchAlgorithm(Algorithm):
    takes_messages = True

    def workflow(self, brief: Brief) -> Workflow:
        seed, rows = brief.components, brief.dataset
        warn_if_too_long(seed, brief.max_prompt_tokens)
        search = EditSearch(
            seed=seed,
            task=with_strict_metric(prompt_task(rows.train, rows.val, brief.metric, seed=seed)),
            random_seed=brief.seed,
            hint=brief.hint or None,
            max_prompt_tokens=brief.max_prompt_tokens,
            compact=is_small(brief.models["reflection"]),
        )
        return attrs.evolve(
            search, **search.settings_for(staleness_policy(brief.staleness, Reflective()))
        )

    def loaded(self, workflow: Any) -> Workflow:
        strict: Workflow = attrs.evolve(workflow, task=with_strict_metric(workflow.task))
        return strict

    def scoring(self, workflow: Any, artifact: Artifact, rows: Sequence[Json]) -> Workflow:
        metric = workflow.task.evaluator if workflow.task.metric is None else workflow.task.metric
        task = prompt_task(rows, None, metric, seed=workflow.seed, names=("rows", "rows"))
        return Evaluation(seed=artifact, task=attrs.evolve(task, train=[]))

    def effort(self, workflow: Workflow) -> Effort:
        assert isinstance(workflow, EditSearch)
        trial = min(len(workflow.task.train), FEWEST_ROWS if workflow.compact else MOST_ROWS)
        least, most = max(1, trial // 2), trial + len(workflow.task.val)
        basis = (
            f"A trial of a reflection's edits takes up to {trial:,}, and {most:,} if they are "
            "validated too. The search stops early once more is unlikely to pay."
        )
        return Effort(likely=trial, least=least, most=most, basis=basis)

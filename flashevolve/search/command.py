"""Plugs the default search into `flashevolve optimize`."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs

from flashevolve.algorithm import Algorithm, Brief, Effort, FlagGroup
from flashevolve.models.model import is_small
from flashevolve.policies import Reflective
from flashevolve.pool import Artifact
from flashevolve.rows.row import examples_in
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
    inherited: ClassVar[tuple[str, ...]] = ("examples", "examples_only")

    def add_arguments(self, group: FlagGroup) -> None:
        add = group.add_argument
        add(
            "--examples",
            type=int,
            metavar="N",
            help="show up to N training rows as worked examples",
        )
        alone = "keep the prompt's text, and ask no model to reflect"
        add("--examples-only", action=argparse.BooleanOptionalAction, help=alone)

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
            examples=getattr(brief.options, "examples", None) or 0,
            examples_only=bool(getattr(brief.options, "examples_only", None)),
        )
        if search.examples and brief.file:
            search = attrs.evolve(search, example_form=brief.file.example_form)
        search.check_examples()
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
        is_short = workflow.compact and not workflow.examples
        trial = min(len(workflow.task.train), FEWEST_ROWS if is_short else MOST_ROWS)
        tried = "a set of examples" if workflow.examples_only else "a reflection's edits"
        least, most = max(1, trial // 2), trial + len(workflow.task.val)
        basis = (
            f"A trial of {tried} usually takes {trial:,}, and {most:,} if they are "
            "validated too. The search stops early once more is unlikely to pay."
        )
        effort = Effort(likely=trial, least=least, most=most, basis=basis)
        if not workflow.examples:
            return effort
        size = functools.partial(workflow.example_rows.call_size, workflow.seed)
        growth = max(1.0, size(workflow.examples) / size(len(examples_in(workflow.seed))))
        return attrs.evolve(effort, growth=growth, reflections=float(not workflow.examples_only))

"""Connects ACE to the command line."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from flashevolve.adapters.ace.api import format_of, prepare
from flashevolve.adapters.ace.playbook import Playbook
from flashevolve.adapters.ace.state import COMPONENT
from flashevolve.adapters.ace.workflow import Ace, PlaybookTask
from flashevolve.algorithm import Algorithm, Brief, Effort, FlagGroup
from flashevolve.budget import Budget
from flashevolve.cli.flags import amount, given, natural, path, whole
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.metrics.base import to_unit
from flashevolve.metrics.selection import score_range
from flashevolve.pool import Artifact
from flashevolve.rows.dataset import Dataset
from flashevolve.rows.row import Row
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.tasks.preparing import with_default
from flashevolve.values import Json
from flashevolve.workflow import Workflow

_NUMBERS = {
    "epochs": (whole, "passes over the training examples, or each window"),
    "rounds": (whole, "reflections on a wrong answer; default: 3"),
    "batch": (whole, "examples in a step"),
    "validate_every": (whole, "steps between checkpoints; default: a quarter epoch, up to 100"),
    "window": (whole, "with --online, examples scored before each lesson"),
    "lag": (natural, "with --online, windows that scoring may run ahead"),
    "playbook_tokens": (whole, "the playbook's budget; default: 80000"),
    "learners": (whole, "steps under way at once; default: up to 32"),
    "perfect_score": (amount, "the score of a right answer; default: the best"),
}


class AceAlgorithm(Algorithm):
    def add_arguments(self, group: FlagGroup) -> None:
        add = group.add_argument
        add("--playbook", type=path, metavar="FILE", help="one to start from, in ACE's text form")
        add(
            "--online",
            action="store_true",
            help="score each window of examples, then learn from it",
        )
        add("--no-labels", action="store_true", help="learn without answers or scores")
        for name, (kind, summary) in _NUMBERS.items():
            add(
                f"--{name.replace('_', '-')}",
                type=kind,
                metavar="N",
                help=with_default(summary, prepare, name),
            )
        add("--embeddings", action="store_true", help="merge bullets by meaning; needs that extra")
        add("--embedding-model", metavar="HUB_ID", help="implies --embeddings")
        add("--prompts", choices=["full", "compact"], help="default: compact for a local model")

    def workflow(self, brief: Brief) -> Workflow:
        flags, dataset = vars(brief.options), brief.dataset
        sets: dict[str, Any] = {"trainset": dataset.train, "valset": dataset.val}
        if flags.get("online"):
            sets = {"trainset": _stream(dataset), "mode": "online"}
        numbers = given(**{name: flags.get(name) for name in _NUMBERS})
        if "perfect_score" in numbers and (scale := score_range(brief.metric)):
            numbers["perfect_score"] = to_unit(numbers["perfect_score"], *scale)
        return prepare(
            **sets,
            task_lm=brief.models["task"],
            reflection_lm=brief.models["reflection"],
            metric=brief.metric,
            instruction=brief.prompt,
            playbook=_playbook(brief),
            hint=brief.hint,
            max_prompt_tokens=brief.max_prompt_tokens,
            labels=not flags.get("no_labels"),
            embeddings=flags.get("embedding_model") or flags.get("embeddings"),
            compact=flags["prompts"] == "compact" if flags.get("prompts") else None,
            staleness=brief.staleness,
            seed=brief.seed,
            **numbers,
        ).workflow

    def result_format(self, workflow: Workflow) -> ResultFormat:
        return format_of(workflow)

    def default_budget(self, workflow: Workflow) -> Budget:
        """Set no cap, since the run ends with its epochs."""
        return Budget()

    def effort(self, workflow: Workflow) -> Effort:
        assert isinstance(workflow, Ace)
        steps, batch = len(workflow.steps), workflow.batch
        retries = workflow.stages()[1].cost
        scored = len(workflow.task.val) / (steps if workflow.online else workflow.validate_every)
        least, most = batch + scored, batch + scored + retries
        return Effort(
            likely=least + retries / 3,
            least=least,
            most=most,
            reflections=batch + 1 + retries / 6,
            limit=steps,
            basis=(
                f"There are {steps:,} steps, and each may amend the playbook. With its share of "
                f"the scoring, one takes {least:.3g} metric calls if its answers are right, and up "
                f"to {most:.3g} if not. Each call also carries the playbook, which grows."
            ),
        )

    def scoring(self, workflow: Workflow, artifact: Artifact, rows: Sequence[Json]) -> Workflow:
        assert isinstance(workflow, Ace)
        task = attrs.evolve(workflow.task, train=[], val=list(rows))
        return Evaluation(seed=artifact, task=PlaybookTask(task, workflow.generator))


def _playbook(brief: Brief) -> Playbook | Path | None:
    file = vars(brief.options).get("playbook")
    if brief.start and file:
        raise ConfigError("--from and --playbook each give a playbook to start from; drop one")
    return Playbook.parse(brief.start[COMPONENT]) if brief.start else file and Path(file)


def _stream(dataset: Dataset) -> list[Row]:
    """List all but the held-out rows, in the order of their files."""
    places = {id(row): place for place, row in enumerate(dataset.rows)}
    return sorted([*dataset.train, *dataset.val], key=lambda row: places.get(id(row), len(places)))

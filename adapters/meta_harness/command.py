"""Connects Meta-Harness to the command line."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from flashevolve.adapters.meta_harness import export, state
from flashevolve.adapters.meta_harness.api import RESULT_FORMAT, prepare, seeds_in_files
from flashevolve.adapters.meta_harness.candidates import SOURCE, name_of
from flashevolve.adapters.meta_harness.evaluation import START_AGAIN
from flashevolve.adapters.meta_harness.sandbox import Limits
from flashevolve.adapters.meta_harness.workflow import MetaHarness, scoring_on
from flashevolve.algorithm import Algorithm, Brief, Effort, FlagGroup, unified_diff
from flashevolve.budget import Budget
from flashevolve.cli import flags
from flashevolve.cli.flags import amount, given, whole
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.pool import Artifact, Member
from flashevolve.result import Result
from flashevolve.tasks.preparing import with_default
from flashevolve.values import Json
from flashevolve.workflow import Plan, Workflow

_ITERATIONS, _COMPACT_ITERATIONS = 20, 3
# The flags that are arguments of `prepare`, which has their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "training": {"choices": ["offline", "online"], "help": "online predicts before it learns"},
    "batch_size": {"type": whole, "metavar": "N", "help": "rows learnt at once"},
    "epochs": {"type": whole, "metavar": "N", "help": "passes over the training rows"},
    "candidates": {"type": whole, "metavar": "N", "help": "harnesses an iteration"},
    "proposers": {"type": whole, "metavar": "N", "help": "iterations under way at once"},
    "max_turns": {"type": whole, "metavar": "N", "help": "of a proposer's tool use"},
    "agent": {"metavar": "COMMAND", "help": "a coding agent that proposes; it has no sandbox"},
    "agent_seconds": {"type": amount, "metavar": "S", "help": "for each iteration"},
    "run_code_without_sandbox": {
        "action": "store_true",
        "help": "let model-written code reach your files and network",
    },
}


class MetaHarnessAlgorithm(Algorithm):
    has_finalists = True

    def add_arguments(self, group: FlagGroup) -> None:
        add, limits = group.add_argument, Limits()
        seeds = "a harness to start from, in place of no-memory and few-shot; may be repeated"
        add("--harness", action="append", type=flags.path, metavar="FILE", help=seeds)
        for name, options in _SETTINGS.items():
            summary = with_default(options["help"], prepare, name)
            add(f"--{name.replace('_', '-')}", **{**options, "help": summary})
        for field in attrs.fields(Limits):
            flag, usual = f"--limit-{field.name.replace('_', '-')}", getattr(limits, field.name)
            add(flag, type=whole, metavar="N", help=f"for a harness's process; default: {usual}")

    def workflow(self, brief: Brief) -> Workflow:
        options = vars(brief.options)
        limits = {field.name: options.get(f"limit_{field.name}") for field in attrs.fields(Limits)}
        seeds = seeds_in_files(options.get("harness") or ())
        if brief.start:
            seeds = {"earlier-winner": brief.start[SOURCE], **seeds}
        return prepare(
            brief.dataset.train,
            brief.dataset.val,
            task_lm=brief.models["task"],
            reflection_lm=brief.models["reflection"],
            instruction=brief.prompt,
            metric=brief.metric,
            seeds=seeds or None,
            hint=brief.hint,
            max_prompt_tokens=brief.max_prompt_tokens,
            limits=Limits(**given(**limits)),
            staleness=brief.staleness,
            seed=brief.seed,
            **given(**{name: options.get(name) for name in _SETTINGS}),
        ).workflow

    def result_format(self, workflow: Workflow) -> ResultFormat:
        return RESULT_FORMAT

    def default_budget(self, workflow: Workflow) -> Budget:
        assert isinstance(workflow, MetaHarness)
        iterations = _COMPACT_ITERATIONS if workflow.compact else _ITERATIONS
        harnesses = len(workflow.seeds) + iterations * workflow.candidates
        tries = iterations * Plan(workflow).pipeline[0].cost
        return Budget(metric_calls=harnesses * workflow.task.metric_calls + tries)

    def effort(self, workflow: Workflow) -> Effort:
        assert isinstance(workflow, MetaHarness)
        calls = workflow.task.metric_calls
        tries = Plan(workflow).pipeline[0].cost / workflow.candidates
        turns = 1 if workflow.compact else workflow.max_turns / 2 / workflow.candidates
        trying = f", and the proposer's tries up to {tries:g} more"
        return Effort(
            likely=calls + tries / 2,
            least=calls,
            most=calls + tries,
            reflections=0 if workflow.agent else turns,
            basis=f"A harness that works takes {calls:,}{trying if tries else ''}.",
        )

    def scoring(self, workflow: Workflow, artifact: Artifact, rows: Sequence[Json]) -> Workflow:
        return scoring_on(rows, workflow, artifact, None)

    def scoring_of(self, workflow: Workflow, member: Member, rows: Sequence[Json]) -> Workflow:
        return scoring_on(rows, workflow, member.artifact, member.data["states"])

    def can_resume(self, result: Result) -> bool:
        return START_AGAIN not in result.detail

    def finalists(self, result: Result) -> list[Member]:
        return state.finalists(result.pool)

    def summary(
        self, result: Result, held_out: Mapping[int, float]
    ) -> tuple[list[str], dict[str, Json]]:
        entries = [
            {
                "member": member.serial,
                "name": name_of(member),
                "score": state.format_of(member).shown(member.mean),
                "cost": member.data["cost"],
                "held_out": state.format_of(member).shown(held_out.get(member.serial)),
            }
            for member in state.frontier(result.pool)
        ]
        title = "Frontier:  score  context cost" + ("  held out" if held_out else "")
        lines = [
            f"{each['score']:16.3f}{each['cost']:14,.0f}"
            f"{'' if each['held_out'] is None else format(each['held_out'], '10.3f')}"
            f"  {each['name']}"
            for each in entries
        ]
        saving = f"Export       flashevolve export {shlex.quote(str(result.run_dir))} -o harness.py"
        return [title, *lines, saving] if entries else [], {"frontier": entries}

    def winner_files(self, result: Result, notes: Json) -> Mapping[str, str]:
        seed, best = result.pool.members[0].artifact[SOURCE], result.best[SOURCE]
        return {"best.py": best, "best.diff": unified_diff("harness.py", seed, best)}

    def exported(self, member: Member, models: Json) -> str:
        if member.provisional:
            raise ConfigError("no harness has been trained yet. Resume the run first.")
        return export.program(member, models["task"])

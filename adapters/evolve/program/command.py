"""Adds the program form of `flashevolve evolve`, and its part of a run's summary."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import PurePath
from typing import get_args

import attrs

from flashevolve._util.text import one_line
from flashevolve.adapters.evolve.program.api import FORMAT, prepare
from flashevolve.adapters.evolve.program.edits import split
from flashevolve.adapters.evolve.program.state import Edits, challenger, program_in, scored
from flashevolve.adapters.evolve.program.workflow import ROLE
from flashevolve.algorithm import Algorithm, unified_diff
from flashevolve.cli import flags
from flashevolve.cli.command import Answer
from flashevolve.cli.flags import amount, given, number, path, text, whole
from flashevolve.cli.running import drive, new_job
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.models.model import Model
from flashevolve.result import Result
from flashevolve.values import Json
from flashevolve.workflow import Workflow

_SETTINGS = (
    "openevolve_config", "description", "edits", "proposers", "evaluators", "target_score",
    "limit_seconds", "limit_memory_mb", "allow_read", "allow_env", "run_code_without_sandbox",
    "staleness", "seed",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    unchanged = "the file to improve; it is not changed"
    parser.add_argument("program", type=path, metavar="PROGRAM", help=unchanged)
    add = parser.add_argument_group("the search").add_argument
    scores = "a Python file that defines evaluate(program_path)"
    add("--evaluator", required=True, type=path, metavar="FILE", help=scores)
    add("--openevolve-config", type=path, metavar="FILE", help="default: a config.yaml beside them")
    add("--description", type=text, metavar="TEXT", help="the task; default: from that file")
    add("--edits", choices=get_args(Edits), help="what to ask the model for; default: mixed")
    add("--proposers", type=whole, metavar="N", help="model calls at once; default: 8")
    add("--evaluators", type=whole, metavar="N", help="evaluations at once; default: up to 4")
    add("--target-score", type=number, metavar="X", help="propose no more once it is reached")
    add = parser.add_argument_group("the sandbox").add_argument
    add("--limit-seconds", type=amount, metavar="S", help="for each stage; default: 300")
    add("--limit-memory-mb", type=whole, metavar="N", help="for each evaluation; default: 4096")
    add("--allow-read", action="append", type=path, metavar="PATH", help="show it this path too")
    add("--allow-env", action="append", metavar="NAME", help="give it this variable too")
    unsafe = "let model-written code reach your files and network"
    add("--run-code-without-sandbox", action="store_true", help=unsafe)
    flags.add_run_flags(parser)
    flags.add_model_flags(parser, "none", roles=("task", "reflection"))
    flags.add_code_flags(parser)


def run(options: argparse.Namespace) -> Answer:
    if not (name := options.reflection_model or options.model):
        raise ConfigError(
            "name the model that writes the programs, as in --model openai/gpt-6-luna"
        )
    model = Model(name)
    for role in ("reflection", ROLE):  # there is one model, and the flags of either role set it
        model = flags.with_settings({role: model}, options)[role]
    settings = given(**{name: getattr(options, name) for name in _SETTINGS})
    planned = prepare(options.program, options.evaluator, model=model, **settings)
    if not split(program_in(planned.workflow.seed)).marked:
        note(f"{options.program} has no EVOLVE-BLOCK markers, so all of it may change.")
    job = new_job(options, planned.workflow, planned.models, planned.notes)
    caps = options.max_metric_calls, options.minutes, options.max_tokens, options.max_cost
    budget = job.budget if any(caps) else planned.budget
    threads = options.max_threads or planned.max_threads
    return drive(attrs.evolve(job, budget=budget, max_threads=threads))


class ProgramAlgorithm(Algorithm):
    """Tells the commands how to show and save an evolved program."""

    has_own_command = True

    def result_format(self, workflow: Workflow) -> ResultFormat:
        return FORMAT

    def summary(
        self, result: Result, held_out: Mapping[int, float]
    ) -> tuple[list[str], dict[str, Json]]:
        if (best := result.pool.best).provisional:
            return [], {}
        scores, evaluation = scored(best)["scores"], scored(best)["evaluation"]
        metrics = ", ".join(f"{name} {value:.6g}" for name, value in evaluation["metrics"].items())
        each = ", then ".join("no score" if x is None else f"{x:.8g}" for x in scores)
        rows = {
            "Metrics": metrics,
            "Scored": f"{each}{'; the lower counts' * (len(set(scores)) > 1)}",
        }
        if (leader := challenger(result.pool)) and leader.serial != best.serial:
            rows["Unconfirmed"] = (
                f"member {leader.serial} scored {leader.mean:.8g} once; a resume scores it again"
            )
        if evaluation["error"]:
            rows["Its error"] = one_line(evaluation["error"], 400)
        if len({scored(member)["evaluation"]["digest"] for member in result.pool.confirmed}) > 1:
            rows["Warning"] = (
                "the evaluator changed during the run; to compare, fork with --rescore"
            )
        lines = [f"{label:13}{value}" for label, value in rows.items()]
        return lines, {"metrics": evaluation["metrics"], "best_scores": scores}

    def winner_files(self, result: Result, notes: Json) -> Mapping[str, str]:
        old, new = (
            "\ufeff" * notes["bom"] + program_in(artifact).replace("\n", notes["newline"])
            for artifact in (result.pool.members[0].artifact, result.best)
        )
        name = notes["file"]
        return {f"best{PurePath(name).suffix}": new, "best.diff": unified_diff(name, old, new)}

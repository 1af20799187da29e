"""Adds the two forms of `flashevolve evolve`: for an agent's files, and for a program."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any, get_args

import attrs

from flashevolve import data
from flashevolve._util.text import count, one_line
from flashevolve.adapters.evolve.agent.api import (
    FORMAT,
    ROLLOUTS,
    RUN_SECONDS,
    AgentResult,
    Sets,
    held_out_task,
    load_tasks,
    prepare_agent,
    with_records,
)
from flashevolve.adapters.evolve.agent.runner import Scoring
from flashevolve.adapters.evolve.program import api as programs
from flashevolve.adapters.evolve.program.edits import split
from flashevolve.adapters.evolve.program.state import Edits, challenger, program_in, scored
from flashevolve.adapters.evolve.program.workflow import ROLE
from flashevolve.algorithm import Algorithm, unified_diff
from flashevolve.cli import flags, inputs
from flashevolve.cli.command import Answer
from flashevolve.cli.flags import amount, given, number, path, price, text, whole
from flashevolve.cli.running import drive, new_job
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.metrics.judge import rubric_text
from flashevolve.models.model import Model
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.values import Json
from flashevolve.workflow import Workflow

_AGENT_SETTINGS = (
    "run", "project", "leave_out", "pass_env", "run_seconds", "hint", "max_prompt_tokens",
    "allow_read", "run_code_without_sandbox", "staleness", "seed",
)  # fmt: skip
_OTHER_FORM = """\
To evolve a program instead, and for that form's flags:
  flashevolve evolve PROGRAM --evaluator FILE --model MODEL [--help]"""


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{parser.description}\n\n{_OTHER_FORM}"
    steering = "the prompts, skills or other files to improve; they are not changed"
    parser.add_argument("files", nargs="+", type=path, metavar="FILE", help=steering)
    add = parser.add_argument_group("the agent").add_argument
    runs = "runs the agent on the row that it reads as JSON from standard input"
    add("--run", type=text, metavar="COMMAND", help=runs)
    scores = "json: its last line has a score (default); exit-code; or answer, for --metric"
    add("--score", choices=get_args(Scoring), metavar="HOW", help=scores)
    add("--run-seconds", type=amount, metavar="S", help=f"for one row; default: {RUN_SECONDS}")
    add("--project", type=path, metavar="DIR", help="the folder to copy and run in; default: .")
    add("--leave-out", action="append", type=text, metavar="PATTERN", help="do not copy these")
    add("--pass-env", action="append", metavar="NAME", help="let it have this secret")
    add("--allow-read", action="append", type=path, metavar="PATH", help="show it this path too")
    unsafe = "let it reach your files, as for Docker"
    add("--run-code-without-sandbox", action="store_true", help=unsafe)
    add("--price", type=price, metavar="IN,OUT", help="of a million of its tokens; default: listed")
    add = parser.add_argument_group("the tasks").add_argument
    add("--tasks", dest="data", metavar="FILE", help="a row for each, as JSONL, CSV or the like")
    add("--val", metavar="FILE", help="validation tasks; by default split off --tasks")
    add("--test", metavar="FILE", help="held-out tasks; split off too unless --val is given")
    add("--input", action="append", type=text, default=[], metavar="COL", help="for --metric")
    add("--answer", type=text, metavar="COL", help="for --metric; by default guessed")
    add("--group", type=text, metavar="COL", help="tasks with one value here stay together")
    flags.add_scoring(parser)
    add = parser.add_argument_group("the search").add_argument
    add("--hint", type=text, metavar="TEXT", help="advice for the reflection model")
    add("--max-prompt-tokens", type=whole, metavar="N", help="the most in all the files together")
    flags.add_run_flags(parser)
    uses = {"reflection": "rewrites the files, as in openai/gpt-6.2-sol"}
    roles = ("reflection", "judge")
    flags.add_model_flags(parser, "none; the agent chooses its own", roles, uses=uses)
    flags.add_code_flags(parser, threads=f"rollouts at once; default: {ROLLOUTS}")


def run_agent(options: argparse.Namespace) -> Answer:
    _require_flags(options)
    scoring = inputs.Scoring.of(options)
    tables = [name for name in (options.data, options.val, options.test) if name]
    aims = scoring.metric, scoring.rubric, scoring.goal, scoring.floors
    names_a_metric = any(aims) or scoring.schema is not None
    score: Scoring = options.score or ("answer" if names_a_metric else "json")
    if score == "answer":
        dataset = inputs.load(
            options, scoring, "", val=options.val, test=options.test, seed=options.seed
        )
        name, metric = scoring.metric_for(dataset, options)
        sets = with_records(dataset, tables, rubric_text(scoring.rubric))
        if dataset.guessed:
            note(f"Guessed the columns: {inputs.column_flags(dataset)}")
    elif names_a_metric or options.input or options.answer or options.judge_model:
        raise ConfigError(
            "a metric, its columns and a judge are for a command that prints an answer. "
            "Use --score answer, or drop them."
        )
    else:
        name, metric, sets = (
            score,
            None,
            load_tasks(options.data, options.val, options.test, options.seed, options.group),
        )
    for warning in sets.warnings:
        note(f"warning: {warning}")
    named = flags.named_models(
        options, options.reflection_model, judge=isinstance(metric, data.Judge)
    )
    del named["task"]
    planned = prepare_agent(
        options.files,
        trainset=sets.train,
        valset=sets.val,
        reflection_lm=named["reflection"],
        task_files=tables,
        score=score,
        metric=metric,
        score_range=None if metric else scoring.score_range,
        **given(**{each: getattr(options, each) for each in _AGENT_SETTINGS}),
    )
    form = attrs.evolve(FORMAT, score_range=data.score_range(metric) or scoring.score_range)
    notes = {**planned.notes, **form.as_notes(), "metric": name, "test": sets.test}
    forwarded = AgentAlgorithm().forwarded_roles(planned.models)
    models = flags.with_settings({**planned.models, **named}, options, forwarded)
    job = new_job(options, planned.workflow, models, notes)
    _describe(planned.workflow.seed, sets, name)
    return drive(attrs.evolve(job, max_threads=options.max_threads or ROLLOUTS))


def _require_flags(options: argparse.Namespace) -> None:
    if options.run is None:
        raise ConfigError(
            'say how to score the files: --run "COMMAND" for an agent, or --evaluator FILE for a '
            "program. See: flashevolve evolve --help"
        )
    if options.data is None:
        raise ConfigError("name the tasks to run the agent on, as in --tasks tasks.jsonl")
    if options.model or not options.reflection_model:
        raise ConfigError(
            "the agent chooses its own model, so there is no --model. Name the one that rewrites "
            "its files, as in --reflection-model openai/gpt-6.2-sol"
        )


def _describe(files: Artifact, sets: Sets, metric: str) -> None:
    names = ", ".join(files) if len(files) <= 5 else count(len(files), "file")
    sizes = (
        f"{len(sets.train):,} training, {len(sets.val):,} validation, {len(sets.test):,} held out"
    )
    note(f"Evolving {names}. Tasks: {sizes}. Score: {metric}.")


class AgentAlgorithm(Algorithm):
    """Tells the commands how to test, show and save an agent's files."""

    has_own_command = True

    def forwarded_roles(self, roles: Collection[str]) -> Collection[str]:
        return [role for role in roles if role.startswith("agent-")]

    def scoring(self, workflow: Any, artifact: Artifact, rows: Sequence[Json]) -> Workflow:
        return Evaluation(seed=artifact, task=held_out_task(workflow.task, rows))

    def result_format(self, workflow: Workflow) -> ResultFormat:
        return FORMAT

    def winner_files(self, result: Result, notes: Json) -> Mapping[str, str]:
        return AgentResult.of(result, notes).texts()


_PROGRAM_SETTINGS = (
    "openevolve_config", "description", "edits", "proposers", "evaluators", "target_score",
    "limit_seconds", "limit_memory_mb", "allow_read", "allow_env", "run_code_without_sandbox",
    "staleness", "seed",
)  # fmt: skip


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_program(options: argparse.Namespace) -> Answer:
    if not (name := options.reflection_model or options.model):
        raise ConfigError(
            "name the model that writes the programs, as in --model openai/gpt-6-luna"
        )
    model = Model(name)
    for role in ("reflection", ROLE):  # there is one model, and the flags of either role set it
        model = flags.with_settings({role: model}, options)[role]
    settings = given(**{name: getattr(options, name) for name in _PROGRAM_SETTINGS})
    planned = programs.prepare(options.program, options.evaluator, model=model, **settings)
    if not split(program_in(planned.workflow.seed)).marked:
        note(f"{options.program} has no EVOLVE-BLOCK markers, so all of it may change.")
    if (folder := planned.notes["folder"]) != ".":
        note(f"{options.program} is outside this folder, so apply best.diff in {folder}.")
    job = new_job(options, planned.workflow, planned.models, planned.notes)
    caps = options.max_metric_calls, options.minutes, options.max_tokens, options.max_cost
    budget = job.budget if any(caps) else planned.budget
    threads = options.max_threads or planned.max_threads
    return drive(attrs.evolve(job, budget=budget, max_threads=threads))


class ProgramAlgorithm(Algorithm):
    """Tells the commands how to show and save an evolved program."""

    has_own_command = True

    def result_format(self, workflow: Workflow) -> ResultFormat:
        return programs.FORMAT

    def summary(
        self, result: Result, held_out: Mapping[int, float]
    ) -> tuple[list[str], dict[str, Json]]:
        if (best := result.pool.best).provisional:
            return [], {}
        scores, evaluation = scored(best)["scores"], scored(best)["evaluation"]
        metrics = ", ".join(f"{name} {value:.6g}" for name, value in evaluation["metrics"].items())
        each = ", then ".join("no score" if x is None else f"{x:.8g}" for x in scores)
        if len(set(scores)) > 1:
            each += "; the lower counts"
        rows = {"Metrics": metrics, "Scored": each}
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
        seed = program_in(result.pool.members[0].artifact)
        old, new = (
            programs.as_saved(each, seed, notes) for each in (seed, program_in(result.best))
        )
        name = notes["file"]
        return {f"best{PurePath(name).suffix}": new, "best.diff": unified_diff(name, old, new)}

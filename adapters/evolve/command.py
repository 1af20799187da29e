"""Adds the agent form of `flashevolve evolve`. The program form is in `program/command.py`."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

import attrs

from flashevolve import data
from flashevolve._util.text import count
from flashevolve.adapters.evolve.agent.api import (
    FORMAT,
    ROLLOUTS,
    RUN_SECONDS,
    AgentEvaluation,
    AgentResult,
    Sets,
    load_tasks,
    prepare_agent,
    with_records,
)
from flashevolve.adapters.evolve.agent.runner import Scoring
from flashevolve.algorithm import Algorithm
from flashevolve.cli import flags, inputs
from flashevolve.cli.command import Answer
from flashevolve.cli.flags import amount, given, path, price, text, whole
from flashevolve.cli.running import drive, new_job
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.values import Json
from flashevolve.workflow import Workflow

_SETTINGS = (
    "run", "project", "leave_out", "pass_env", "run_seconds", "hint", "max_prompt_tokens",
    "staleness", "seed",
)  # fmt: skip
_OTHER_FORM = """\
To evolve a program instead, and for that form's flags:
  flashevolve evolve PROGRAM --evaluator FILE --model MODEL [--help]"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--pass-env", action="append", metavar="NAME", help="let it have this key for a model")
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


def run(options: argparse.Namespace) -> Answer:
    _require_flags(options)
    scoring = inputs.Scoring.of(options)
    names_a_metric = scoring.metric or scoring.rubric or scoring.schema is not None
    score: Scoring = options.score or ("answer" if names_a_metric else "json")
    if score == "answer":
        dataset = inputs.load(
            options, scoring, "", val=options.val, test=options.test, seed=options.seed
        )
        name, metric = scoring.metric_for(dataset, options)
        sets = with_records(dataset, (options.data, options.val, options.test))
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
        score=score,
        metric=metric,
        score_range=None if metric else scoring.score_range,
        **given(**{each: getattr(options, each) for each in _SETTINGS}),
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
        task = attrs.evolve(workflow.task, train=[], val=list(rows))
        return AgentEvaluation(seed=artifact, task=task)

    def result_format(self, workflow: Workflow) -> ResultFormat:
        return FORMAT

    def winner_files(self, result: Result, notes: Json) -> Mapping[str, str]:
        return AgentResult.of(result, notes).texts()

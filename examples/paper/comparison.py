"""Runs a task in each mode for the same time, one after another, and tabulates the results."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from flashevolve import Budget, History, Job, Model
from flashevolve.cli import flags
from flashevolve.cli.command import Answer
from flashevolve.cli.running import drive
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError, ResumeMismatch

from . import table, tasks
from .modes import ALGORITHMS, MODES, job_for


def compare(options: argparse.Namespace) -> Answer:
    """Run each mode. One that has used its time makes no call, so the same command resumes."""
    models = _models(options)
    task = tasks.load(options.task, options.data, options.corpus)
    folder = options.run_dir or Path("runs", options.task, re.sub(r"[^\w.-]", "-", options.model))
    jobs = _jobs(task, models, folder, options)
    plan = _plan(task, jobs, options)
    if options.dry_run:
        return Answer(plan, {"plan": plan})
    note(plan)
    runs: dict[str, dict[str, Any]] = {}
    for mode, job in jobs.items():
        note(f"\n{mode}: {MODES[mode]}.")
        answer = drive(job)
        runs[mode] = {**answer.fields, "validated": _validated(job, folder / mode)}
        if answer.status:
            problem = f"{answer.problem or 'Interrupted.'}\nRepeat the command to carry on."
            return Answer(table.shown(runs), runs, answer.status, problem)
    reports = (f"    flashevolve report {shlex.quote(str(job.run_dir))}" for job in jobs.values())
    return Answer("\n".join([table.shown(runs), "", "For each run in full:", *reports]), runs)


def _validated(job: Job, run_dir: Path) -> int:
    """Count the artifacts, besides the seeds, that were scored on every validation row."""
    seeds = len(getattr(job.workflow, "seeds", [job.workflow.seed]))
    return max(0, len(History(run_dir).result().pool.confirmed) - seeds)


def _models(options: argparse.Namespace) -> dict[str, Model]:
    named = {
        "task": Model(options.model),
        "reflection": Model(options.reflection_model or options.model),
    }
    models = flags.with_settings(named, options)
    if options.max_cost and not all(model.price for model in models.values()):
        raise ConfigError(
            "--max-cost needs --price IN,OUT, the prices of a million tokens, and with a second "
            "model --reflection-price too"
        )
    return models


def _jobs(
    task: tasks.Task, models: Mapping[str, Model], folder: Path, options: argparse.Namespace
) -> dict[str, Job]:
    subject = {
        "task": options.task,
        "corpus": task.corpus_digest if isinstance(task, tasks.GepaTask) else None,
        **{f"{role} model": model.source for role, model in models.items()},
    }
    for mode in MODES:
        _refuse_other_subject(folder / mode, subject)
    budget = Budget(
        minutes=options.minutes,
        metric_calls=options.max_metric_calls,
        tokens=options.max_tokens,
        cost=options.max_cost,
    )
    # From the first two, the command line and the report know how to score the test rows.
    notes = {"algorithm": ALGORITHMS[type(task)], "test": task.rows.test, "comparison": subject}

    def job(mode: str) -> Job:
        sandbox = not options.run_code_without_sandbox
        bare = job_for(task, mode, models, seed=options.seed, sandbox=sandbox)
        kept = {**(bare.notes or {}), **notes}
        return attrs.evolve(bare, budget=budget, run_dir=folder / mode, notes=kept)

    return {mode: job(mode) for mode in options.modes}


def _refuse_other_subject(run_dir: Path, subject: Mapping[str, Any]) -> None:
    """Refuse to resume with another model, since the modes would not be comparable."""
    try:
        notes = getattr(next(History(run_dir).events(), None), "notes", None)
    except ConfigError:
        return  # a new run
    for name, was in notes.get("comparison", {}).items() if isinstance(notes, dict) else ():
        if subject.get(name) != was:
            raise ResumeMismatch(
                f"{run_dir} belongs to another comparison: the {name} was {was} and is now "
                f"{subject.get(name)}. Restore it, or choose another --run-dir."
            )


def _plan(task: tasks.Task, jobs: Mapping[str, Job], options: argparse.Namespace) -> str:
    runs, (train, val, test) = len(jobs), map(len, task.rows)
    calls = len(task.adapter().modules) if isinstance(task, tasks.GepaTask) else 1
    caps = {
        "metric calls": options.max_metric_calls,
        "tokens": options.max_tokens,
        "in money": options.max_cost,
    }
    capped = " or ".join(f"{runs * cap:,.10g} {unit}" for unit, cap in caps.items() if cap)
    lines = [
        f"{options.task}, by {ALGORITHMS[type(task)]}: {train:,} training, {val:,} validation and "
        f"{test:,} test rows.",
        f"Search: {options.minutes:g} minutes for each of {', '.join(jobs)}; "
        f"{runs * options.minutes:g} in all, less what the folders already hold.",
        f"The searches stop at about {capped} in all, an equal share each."
        if capped
        else "Only time limits the spending, and the asynchronous runs send as many requests as "
        "the server takes. With a paid key, add --price and --max-cost, or --max-tokens.",
        f"Test: each run's seed and winner on the test rows, about {runs * 2 * test * calls:,} "
        "model calls on top of that.",
    ]
    if isinstance(task, tasks.HarnessTask):
        lines.append(f"Each other seed or harness on a frontier adds {test:,} calls or more.")
    return "\n".join(lines)

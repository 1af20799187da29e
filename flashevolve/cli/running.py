"""Starts, resumes or forks a job, and runs it in the foreground to its summary.

The commands that list, follow and stop the runs of other processes are here too.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from flashevolve._util import registry
from flashevolve.algorithm import RunsCommands, algorithm_of
from flashevolve.budget import Budget
from flashevolve.cli import dry_run, flags, summary
from flashevolve.cli.command import Answer
from flashevolve.cli.flags import given
from flashevolve.cli.progress import (
    Monitor,
    Progress,
    StoppedFromOutside,
    diagnostics_as_notes,
    shown,
    wait_ticking,
)
from flashevolve.cli.summary import command_of, require_search
from flashevolve.cli.terminal import Interrupted, discard, indented, note
from flashevolve.errors import ConfigError, FlashEvolveError, LogWriteFailed, ResumeMismatch
from flashevolve.events import RELEASE, Began
from flashevolve.history.history import History, state_in, state_of
from flashevolve.history.result_format import ResultFormat, RunInfo, is_unscored
from flashevolve.models.model import Model, connect
from flashevolve.report import exports
from flashevolve.result import Result
from flashevolve.runtime import startup
from flashevolve.runtime.folder import RunFolder, RunStatus, list_runs
from flashevolve.runtime.host import Foreground, Host, HostedRun
from flashevolve.runtime.job import Job
from flashevolve.scoring import held_out, teacher
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.values import Json
from flashevolve.workflow import Workflow


def drive(job: Job, *, searching: bool = True) -> Answer:
    """Run a job in the foreground, and return its summary. Only one that cannot start raises.

    A job that is not `searching` only scores rows, and its progress is a count of them.
    """
    _announce(job, searching)
    run = None
    try:
        with diagnostics_as_notes(), Foreground() as host:
            run = host.start(job)
            result, tested = _search_and_test(host, job, run, searching)
        return _answer(result, job.notes, tested)
    except (Interrupted, FlashEvolveError) as stop:
        if run is None:
            raise
        return _cut_short(run.result(), job.notes, stop)


def _announce(job: Job, searching: bool) -> None:
    for model in job.models.values():
        connect(model)  # it refuses a name that holds a key, before that is shown
    forwarded = algorithm_of(job.notes).forwarded_roles(job.models)
    names = dict.fromkeys(
        "the agent's own" if role in forwarded else str(model.source)
        for role, model in job.models.items()
    )
    note(f"Run folder: {job.run_dir}. Model: {', '.join(names) or 'none'}.")
    if searching or job.budget != Budget():
        note(
            f"Budget: {summary.budget_text(dry_run.whole_budget(job))}{dry_run.held_out_cost(job)}."
        )


def _search_and_test(
    host: Host, job: Job, run: HostedRun, searching: bool
) -> tuple[Result, held_out.HeldOut | None]:
    with shown(run.result().best_score) as progress:
        if not searching:
            return progress.through_scorings([job], [run])[0], None
        result = _search(job, run, progress)
        return result, _test(host, job, result, progress)


def _search(job: Job, run: HostedRun, progress: Progress) -> Result:
    assert job.run_dir is not None, "a command's run has a folder"
    monitor = Monitor(job.run_dir)

    def tick() -> None:
        with contextlib.suppress(FlashEvolveError):  # a run outlives the moving of its folder
            if status := monitor.read(run.call_ages()):
                progress.searching(status)

    result = wait_ticking(run, tick)
    tick()  # the winner is often validated last
    return result


def _test(host: Host, job: Job, result: Result, progress: Progress) -> held_out.HeldOut | None:
    begun, folds = list[Job](), len(RunInfo.of(job.notes).folds)

    def run_jobs(jobs: list[Job]) -> list[Result]:
        if folds and not isinstance(jobs[0].workflow, Evaluation):
            note(f"Searching again, without fold {Path(jobs[0].run_dir or '').name} of {folds}.")
            begun.extend(jobs)
            return [_search(jobs[0], host.start(jobs[0]), progress)]
        if not begun:
            note("Scoring on the held-out examples.")
        begun.extend(jobs)
        return progress.through_scorings(jobs, list(map(host.start, jobs)))

    tested = held_out.test_winner(job, result, run_jobs) if result.run_dir else None
    if begun and tested is None:
        note(
            "warning: the budget has nothing left for the held-out examples. Raise it, and resume."
        )
    return tested


def _cut_short(result: Result, notes: Json, stop: Interrupted | FlashEvolveError) -> Answer:
    if isinstance(stop, Interrupted):
        stopped = attrs.evolve(result, stop_reason="cancelled", detail="")
        return _answer(stopped, notes)._replace(status=stop.status)
    if isinstance(stop, StoppedFromOutside):
        answer = _answer(attrs.evolve(result, stop_reason=stop.reason, detail=""), notes)
        return answer._replace(status=answer.status or 1, problem=f"Not finished: {stop}.")
    if isinstance(stop, LogWriteFailed) and result.run_dir:  # memory is ahead of the disk
        with contextlib.suppress(FlashEvolveError):
            result = History(result.run_dir).result()
    answer = _answer(attrs.evolve(result, stop_reason="error", detail=str(stop)), notes)
    return answer._replace(status=answer.status or 1, problem=f"error: {stop}")


def _answer(result: Result, notes: Json, tested: held_out.HeldOut | None = None) -> Answer:
    with contextlib.suppress(FlashEvolveError):  # a run outlives the moving of its folder
        logged = History(result.run_dir).result() if result.run_dir else result
        if len(logged.vetoes) > len(result.vetoes):  # one came while the winner was being tested
            result, tested = logged, held_out.recorded(notes, logged)
    for problem in exports.write_winner(result, notes):
        note(f"warning: {problem}")
    note("")
    return summary.of_run(result, notes, tested)


def new_job(
    options: argparse.Namespace,
    workflow: Workflow,
    models: Mapping[str, Model],
    notes: Json,
    *,
    default: Budget | None = None,
    folds: int = 0,
) -> Job:
    """Build a job with the budget, folder and executor that the flags ask for, and any folds."""
    if (budget := _budget(Budget(), options)) == Budget():
        budget = default or algorithm_of(notes).default_budget(workflow)
    run_dir = flags.run_dir(options)
    built = Job(workflow, models, budget=budget, run_dir=run_dir, notes=notes)
    if folds:
        built = held_out.cross_validate(built, folds)
    built = _as_begun_by_another_release(built, options)
    built = _priced(flags.with_executor(built, options) if "executor" in options else built)
    if not vars(options).get("dry_run"):
        built = startup.by_todays_code(built)
    if not isinstance(workflow, Evaluation):
        _refuse_other_metric(built)
    return built


def resume(options: argparse.Namespace) -> Answer:
    folder = Path(options.folder).expanduser()
    if teacher.folders_in(folder) and not teacher.has_begun(folder):
        raise ConfigError(
            f"{options.folder} holds a teacher's replies, and its run has not begun. Repeat the "
            f"first command with --run-dir {shlex.quote(options.folder)}, and they are used."
        )
    # Only the first event is read, so that damage further on has the run's own exit code too.
    began = next(History(options.folder).events(), None)
    if isinstance(began, Began) and (command := command_of(began.notes)):
        options.error_status = command.error_status
    return drive(startup.by_todays_code(_priced(_recorded(options))))


def fork(options: argparse.Namespace) -> Answer:
    changes: dict[str, Any] = {} if options.seed is None else {"random_seed": options.seed}
    recorded = _recorded(options)
    require_search(recorded.notes, options.folder)
    if options.staleness:
        changes.update(recorded.workflow.settings_for(registry.staleness_policy(options.staleness)))
    pool = startup.pool_to_fork(History(options.folder), options.at)
    form = ResultFormat.in_notes(recorded.notes)
    if options.rescore:
        changes["seed"] = form.winner(pool).artifact
    run_dir = flags.run_dir(options)
    forked = startup.fork(
        options.folder,
        run_dir,
        at=options.at,
        rescore=options.rescore,
        job=recorded,
        fields=changes,
    )
    if options.rescore and form.online:
        note(f"warning: this {form.noun} has seen the rows, which will flatter its online score.")
    elif not options.rescore and is_unscored(pool.newest):
        last = pool.confirmed[-1].serial
        note(f"The amendments since member {last} have no scores, so the fork leaves them behind.")
    return drive(_priced(forked))


def _as_begun_by_another_release(job: Job, options: argparse.Namespace) -> Job:
    """Let a repeated command keep the splits, metric and budget that another release chose."""
    if (state := state_in(job.run_dir)) is None:
        return job
    first = next(History(job.run_dir or "").events())
    if not isinstance(first, Began) or first.release == RELEASE:
        return job
    chosen = (
        vars(options).get(flag)
        for flag in ("metric", "rubric", "schema", "score_range", "goal", "floor")
    )
    job = startup.on_recorded_rows(job, state.began, with_metric=not any(chosen))
    return attrs.evolve(job, budget=_budget(state.budget, options, job.notes))


def _refuse_other_metric(job: Job) -> None:
    """Refuse a resume that names another metric. The runtime itself does not compare code."""
    if (state := state_in(job.run_dir)) is None:
        return
    was, now = RunInfo.of(state.began.notes).metric, RunInfo.of(job.notes).metric
    if was is not None and was != now:
        raise ResumeMismatch(
            f"{job.run_dir} holds a different run: the metric was {was} and is now {now}. "
            "Restore that setting, or choose a new run folder."
        )


def _priced(job: Job) -> Job:
    flags.check_prices(job.models, is_capped=bool(job.budget.cost))
    return job


def _replaced_models(was: Json, options: argparse.Namespace) -> dict[str, Model]:
    """Return the models that the flags name in place of a run's, with its other settings."""
    named = {"task": options.model, "reflection": options.reflection_model}
    named["judge"] = options.judge_model
    if unknown := [role for role, name in named.items() if name and role not in was]:
        raise ConfigError(f"this run has no {unknown[0]} model; its roles are: {', '.join(was)}")
    if "reflection" in was and was["reflection"]["source"] == was.get("task", {}).get("source"):
        named["reflection"] = options.reflection_model or options.model
    return {role: _renamed(was[role], name) for role, name in named.items() if name}


def _recorded(options: argparse.Namespace) -> Job:
    history = History(options.folder)
    replaced = _replaced_models(state_of(history).models, options)
    loaded = flags.with_executor(Job.load(history, models=replaced), options)
    _confirm_commands(loaded, replaced, options)
    algorithm = algorithm_of(loaded.notes)
    if RunInfo.of(loaded.notes).settings:  # a command began it
        loaded = attrs.evolve(loaded, workflow=algorithm.loaded(loaded.workflow))
    forwarded = algorithm.forwarded_roles(loaded.models)
    models = flags.with_settings(loaded.models, options, forwarded)
    return attrs.evolve(loaded, models=models, budget=_budget(loaded.budget, options, loaded.notes))


def unconfined(part: Workflow | Model) -> Sequence[str]:
    """Name the commands and code that a workflow or a model runs outside a sandbox."""
    runner = connect(part) if isinstance(part, Model) else part
    return runner.unconfined() if isinstance(runner, RunsCommands) else ()


def _confirm_commands(job: Job, named: Collection[str], options: argparse.Namespace) -> None:
    """Name what a folder would run outside a sandbox, since it may come from someone else.

    The user has `named` the models of some roles just now, so those are not the folder's.
    """
    models = [model for role, model in job.models.items() if role not in named]
    parts: list[Workflow | Model] = [job.workflow, *models]
    if not (things := dict.fromkeys(thing for part in parts for thing in unconfined(part))):
        return
    note(f"{options.folder} runs this with your files, keys and network:")
    for thing in things:
        note(indented(thing))
    if options.trust:
        return
    if sys.stdin and sys.stdin.isatty():
        note("Run it? [y/N]")
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise ConfigError(
        "nothing was run. If you trust this folder, add --trust, or repeat the command that "
        "started the run with the same --run-dir."
    )


def _renamed(recorded: dict[str, Any], name: str) -> Model:
    price = recorded.get("price") if recorded["source"] == name else None
    return Model(**{**recorded, "source": name, "options": {}, "price": price})


def _budget(budget: Budget, options: argparse.Namespace, notes: Json = None) -> Budget:
    """Return a search's budget with the caps that the flags give, less the part of any folds."""
    asked = flags.budget_asked(options)
    own = asked.scaled(1 / folds) if (folds := len(RunInfo.of(notes).folds)) else asked
    return attrs.evolve(budget, **given(**attrs.asdict(own)))


# The runs of other processes


def runs(options: argparse.Namespace) -> Answer:
    if not (folder := Path(options.folder).expanduser()).is_dir():
        raise ConfigError(f"{folder} is not a folder")
    found = list_runs(folder)
    text = "\n".join(map(_status_line, found)) or f"There are no runs in {folder}."
    return Answer(text, {"runs": [each.as_json() for each in found]})


def _status_line(found: RunStatus) -> str:
    updated = f"{found.updated.astimezone():%Y-%m-%d %H:%M:%S}" if found.updated else "-"
    return f"{found.status:10}  {updated:19}  {found.run_dir}"


def events(options: argparse.Namespace) -> Answer:
    """Print a line of JSON for each record, or with `--json` one object that holds them all."""
    folder = RunFolder(options.folder)
    records = (folder.follow if options.follow else folder.records)(options.after)
    if options.json:
        return Answer("", {"records": [record.as_json() for record in records]})
    try:
        for record in records:
            print(json.dumps(record.as_json()), file=options.out, flush=True)
    except BrokenPipeError:
        discard(options.out)
    return Answer("", {})


def pause(options: argparse.Namespace) -> Answer:
    if (folder := RunFolder(options.folder)).is_live():
        note("Waiting for the calls in flight.")
    return _controlled(folder.pause(), "Paused. Carry on with", options)


def cancel(options: argparse.Namespace) -> Answer:
    stopped = RunFolder(options.folder).cancel()
    return _controlled(stopped, "Cancelled. No host takes it up, but you can with", options)


def unpause(options: argparse.Namespace) -> Answer:
    if (found := RunFolder(options.folder).unpause()).status == "running":
        return Answer("It is running.", found.as_json())
    return _controlled(found, "A host of its folder will take it up. If it has none, use", options)


def hint(options: argparse.Namespace) -> Answer:
    folder = RunFolder(options.folder)
    return _steered(folder, folder.hint(options.text), "Later reflections will be told.", options)


def veto(options: argparse.Namespace) -> Answer:
    folder = RunFolder(options.folder)
    found, state, result = folder.veto(options.edit), state_of(folder), folder.result()
    if found.status != "running":  # else the run writes them when it stops
        for problem in exports.write_winner(result, state.began.notes):
            note(f"warning: {problem}")
    summary = next((each.summary for each in folder.edits() if each.id == options.edit), "")
    said = (
        f"Vetoed edit {options.edit}: {summary}\nThe best is now member {result.pool.best.serial}."
    )
    return _steered(folder, found, said, options)


def _steered(folder: RunFolder, found: RunStatus, said: str, options: argparse.Namespace) -> Answer:
    if RunInfo.of(state_of(folder).began.notes).folds:
        note("warning: folds cannot repeat a steered search, so test its winner on new rows.")
    if found.status == "running":
        return Answer(said, found.as_json())
    return _controlled(found, f"{said}\nThe run is not going now. Carry on with", options)


def _controlled(found: RunStatus, said: str, options: argparse.Namespace) -> Answer:
    return Answer(f"{said}: flashevolve resume {shlex.quote(options.folder)}", found.as_json())

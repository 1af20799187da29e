"""Everything that a run needs, as one value."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from flashevolve import events as ev
from flashevolve import recipe
from flashevolve.budget import Budget, whole
from flashevolve.errors import ConfigError, ResumeMismatch
from flashevolve.history import History
from flashevolve.log import LOG_NAME, Folder
from flashevolve.models import Model, ModelLike, as_model, describe_model, rebuild_model
from flashevolve.pool import Member
from flashevolve.state import State
from flashevolve.values import Json, plain
from flashevolve.workflow import Workflow


def _as_models(models: Mapping[str, ModelLike]) -> Mapping[str, Model]:
    return {role: as_model(model) for role, model in models.items()}


def _as_path(folder: Folder | None) -> Path | None:
    return None if folder is None else Path(folder).expanduser()


def _check_workflow(_: object, __: object, workflow: Workflow) -> None:
    if not isinstance(workflow, Workflow):
        raise ConfigError(f"a job needs an instance of a Workflow subclass, got {workflow!r}")


@attrs.frozen
class Job:
    """A workflow, its models by role, a budget, and where to keep the log.

    Without `run_dir` the log stays in memory. If the folder already holds this run, it resumes.
    At most `max_threads` calls of user code run at once. `notes` is any plain data to keep with
    the run.
    """

    workflow: Workflow = attrs.field(validator=_check_workflow)
    models: Mapping[str, Model] = attrs.field(factory=dict, converter=_as_models)
    budget: Budget = attrs.field(factory=Budget, kw_only=True)
    run_dir: Path | None = attrs.field(default=None, kw_only=True, converter=_as_path)
    max_threads: int = attrs.field(default=64, kw_only=True, validator=whole)
    notes: Json = attrs.field(default=None, kw_only=True, converter=plain, repr=False)
    _inherited: tuple[Member, ...] = attrs.field(default=(), kw_only=True, repr=False)

    @classmethod
    def load(cls, run_dir: Folder, *, models: Mapping[str, ModelLike] | None = None) -> Job:
        """The job that a run folder was last run as. It imports the code that the log names.

        `models` replaces recorded ones, by role.
        """
        history = History(run_dir)
        job = _recorded_job(history, models or {})
        for code in recipe.code_in(history.state.began.workflow):
            try:
                code.load()
            except ConfigError as error:
                raise ConfigError(
                    f"{error}. Repeat the Python call that started the run, with the same run_dir."
                ) from None
        return job


def fork(
    source: Folder,
    run_dir: Folder | None,
    *,
    at: int | None = None,
    job: Job | None = None,
    **changes: Any,
) -> Job:
    """A job that starts from the scored members of `source` at version `at`, or its last.

    `changes` are new values for the workflow's fields. `job` replaces the recorded one, for a
    run whose code or models cannot be loaded from its log. The budget counts from zero.
    """
    job = job or Job.load(source)
    history = History(source)
    pool = history.pool_at(at)
    if not pool.confirmed:
        raise ConfigError(f"at version {pool.version} nothing was fully scored; fork a later one")
    if run_dir is not None and Path(run_dir, LOG_NAME).exists():
        raise ConfigError(f"{run_dir} already holds a run. Resume it, or fork to a new folder.")
    try:
        workflow = attrs.evolve(job.workflow, **changes)
    except TypeError as error:
        raise ConfigError(f"cannot change that setting: {error}") from None
    recorded, given = history.state.began.workflow, recipe.describe(workflow)
    if found := recipe.difference({name: recorded.get(name) for name in workflow.scored_by}, given):
        raise ConfigError(f"the pool's scores would not hold in this fork: {found}")
    kept = {member.serial for member in pool.confirmed}
    members = tuple(
        attrs.evolve(member, parents=tuple(each for each in member.parents if each in kept))
        for member in pool.confirmed
    )
    return attrs.evolve(job, workflow=workflow, run_dir=run_dir, inherited=members)


def _recorded_job(history: History, models: Mapping[str, ModelLike]) -> Job:
    state = history.state
    recorded = {
        role: rebuild_model(role, described)
        for role, described in state.models.items()
        if role not in models
    }
    return Job(
        recipe.rebuild(state.began.workflow),
        {**recorded, **models},
        budget=state.budget,
        run_dir=history.run_dir,
        max_threads=state.max_threads,
        notes=state.began.notes,
    )


def opening_event(job: Job, state: State | None) -> ev.Began | ev.Resumed:
    """How this job starts on a log with the given state. Refuses one that cannot."""
    models = {role: describe_model(model) for role, model in job.models.items()}
    unpriced = [role for role, model in job.models.items() if model.price is None]
    if job.budget.cost is not None and unpriced:
        raise ConfigError(f"a cost budget needs a price for the {unpriced[0]} model")
    if state is None:
        need, cap = job.workflow.stages()[-1].cost, job.budget.metric_calls
        if not job._inherited and cap is not None and cap < need:
            raise ConfigError(
                f"a budget of {cap} metric calls cannot score the seed, which takes {need}. "
                "Raise the budget, or validate on fewer rows."
            )
        members = job._inherited or (Member(0, job.workflow.seed, provisional=True),)
        return ev.Began(
            recipe.describe(job.workflow), models, job.budget, job.max_threads, members, job.notes
        )
    _refuse_other_models(job, state, models)
    cap = job.budget.metric_calls
    if cap is not None and cap < state.committed_calls:
        raise ConfigError(
            f"this run has spent or reserved {state.committed_calls} metric calls, and the budget "
            f"is a total over all its resumes. Raise it from {cap}."
        )
    return ev.Resumed(models, job.budget, job.max_threads)


def refuse_other_workflow(job: Job, began: ev.Began) -> None:
    _refuse(job, recipe.difference(began.workflow, recipe.describe(job.workflow)))


def _refuse_other_models(job: Job, state: State, models: Json) -> None:
    def replying(described: Json) -> Json:
        """A model that has never replied may be replaced: its name may have been the fault."""
        settings = ("source", "max_tokens", "temperature")
        return {
            f"the {role} model": {name: described.get(role, {}).get(name) for name in settings}
            for role in sorted(state.answered)
        }

    _refuse(job, recipe.difference(replying(state.models), replying(models)))


def _refuse(job: Job, found: str | None) -> None:
    if found:
        raise ResumeMismatch(
            f"{job.run_dir or 'the log'} holds a different run: {found}. Restore that setting, "
            "choose a new run folder, or fork the run."
        )

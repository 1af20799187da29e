"""Starts a new run from the pool of an old one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.events import RELEASE
from flashevolve.history.history import History, state_of
from flashevolve.log.files import LOG_NAME, Folder
from flashevolve.models.model import ModelLike
from flashevolve.pool import Pool, as_artifact
from flashevolve.runtime.job import Inheritance, Job
from flashevolve.runtime.startup import refuse_other_scoring, scoring_roles, warn_of_old_scores
from flashevolve.workflow import Workflow, is_built_in


def fork(
    source: Folder,
    run_dir: Folder | None,
    *,
    at: int | None = None,
    models: Mapping[str, ModelLike] | None = None,
    budget: Budget | None = None,
    rescore: bool = False,
    job: Job | None = None,
    **changes: Any,
) -> Job:
    """Make a job that starts from the scored members of `source` at version `at`, or its last.

    `models` replaces recorded ones by role, and `changes` are new values for the workflow's fields.
    The budget counts from zero. A change that the scores rest on is refused, unless `rescore` is
    set: the fork then starts from the best artifact alone, as its seed. Another `seed` does the
    same, from that seed. `job` replaces the recorded one, for a run whose code or models cannot be
    loaded from its log.
    """
    job = job or Job.load(source, models=models)
    history = History(source)
    stood = history.result(at)
    pool = stood.pool
    rescore = rescore or as_artifact(changes.get("seed", job.workflow.seed)) != job.workflow.seed
    if not pool.confirmed and "seed" not in changes:
        raise ConfigError(f"at version {pool.version} nothing was fully scored; fork a later one")
    if rescore := rescore or not pool.confirmed:
        workflow = _changed(job.workflow, {"seed": pool.best.artifact, **changes})
    else:
        workflow = _changed(job.workflow, changes)
    forked = attrs.evolve(
        job,
        workflow=workflow,
        models={**job.models, **(models or {})},
        budget=job.budget if budget is None else budget,
        run_dir=run_dir,
        inherited=None if rescore else _inheritance(history, pool, job.workflow),
    )
    if forked.run_dir is not None and (forked.run_dir / LOG_NAME).exists():
        raise ConfigError(f"{run_dir} already holds a run. Resume it, or fork to a new folder.")
    refuse_other_scoring(forked)
    if not rescore and stood.release != RELEASE and is_built_in(workflow):
        warn_of_old_scores(stood.release)
    return forked


def _changed(workflow: Workflow, changes: Mapping[str, Any]) -> Workflow:
    fields = [field.alias for field in attrs.fields(type(workflow))]
    if unknown := [name for name in changes if name not in fields]:
        raise ConfigError(f"the workflow has no field {unknown[0]}; it has {', '.join(fields)}")
    return attrs.evolve(workflow, **changes)


def _inheritance(history: History, pool: Pool, workflow: Workflow) -> Inheritance:
    state = state_of(history)
    roles = scoring_roles(state, workflow.stages()[-1].name)
    return Inheritance(
        members=pool.scored().members,
        fields={name: state.began.workflow.get(name) for name in workflow.scored_by},
        models={role: state.models[role] for role in roles},
        named_best=pool.named_best,
    )

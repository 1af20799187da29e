"""Defines `Job`, which holds everything that a run needs."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TypeAlias

import attrs

from flashevolve.budget import Budget, given, whole
from flashevolve.errors import ConfigError
from flashevolve.events import ModelCalled
from flashevolve.history.history import History, state_of
from flashevolve.items import Item
from flashevolve.log import serialization
from flashevolve.log.files import Folder
from flashevolve.models.model import Model, ModelLike, as_model, rebuild_model
from flashevolve.pool import Member
from flashevolve.usercode import Executor, as_executor
from flashevolve.values import Json, must_be, plain
from flashevolve.workflow import Workflow

Hold: TypeAlias = Callable[[Item], Awaitable[None]]
"""Awaited before the first stage of each admitted item, so that a watcher can keep it waiting.

That changes when a stage runs, and never what it returns, so a replay does without it.
"""


def _as_models(models: Mapping[str, ModelLike]) -> Mapping[str, Model]:
    if not isinstance(models, Mapping) or not all(isinstance(role, str) for role in models):
        raise ConfigError("models is a dict by role, such as {'task': 'openai/gpt-6-luna'}")
    return {role: as_model(model) for role, model in models.items()}


def _as_path(folder: Folder | None) -> Path | None:
    if not isinstance(folder, str | os.PathLike | None) or folder == "":
        raise ConfigError(f"run_dir must name a folder, or be None, got {folder!r}")
    return None if folder is None else Path(folder).expanduser()


_budget = must_be("a Budget, as in Budget(metric_calls=500)", lambda x: isinstance(x, Budget))
_workflow = must_be("an instance of a Workflow subclass", lambda x: isinstance(x, Workflow))


@attrs.frozen
class Inheritance:
    """A fork's first members, with the workflow fields and models that their scores rest on."""

    members: tuple[Member, ...]
    fields: Json
    models: Json
    named_best: int | None = None


@attrs.frozen
class EarlierSteering:
    """The hints, and the records of the vetoed edits, that a run hands on to one made from it."""

    hints: tuple[str, ...] = ()
    vetoed: tuple[Json, ...] = ()

    @classmethod
    def of(cls, history: History, at: int | None = None) -> EarlierSteering:
        """Take the hints that the run had by version `at`, and all its vetoes, however late."""
        state = state_of(history)
        own = (plain(edit) for edit in history.edits() if edit.id in state.vetoes)
        return cls(history.result(at).hints, (*state.began.vetoed, *own))

    def __bool__(self) -> bool:
        return bool(self.hints or self.vetoed)


@attrs.frozen
class Job:
    """A workflow, its models by role, a budget, and where to keep the log.

    Without `run_dir` the log stays in memory. If the folder already holds this run, it resumes.
    User code runs in at most `max_threads` threads, or else where `executor` sends it. The log
    does not keep that choice. `notes` is any plain data to keep with the run.
    """

    workflow: Workflow = attrs.field(validator=_workflow)
    models: Mapping[str, Model] = attrs.field(factory=dict, converter=_as_models)
    budget: Budget = attrs.field(factory=Budget, kw_only=True, validator=_budget)
    run_dir: Path | None = attrs.field(default=None, kw_only=True, converter=_as_path)
    max_threads: int = attrs.field(default=64, kw_only=True, validator=[given, whole])
    executor: Executor | None = attrs.field(default=None, kw_only=True, converter=as_executor)
    notes: Json = attrs.field(default=None, kw_only=True, converter=plain, repr=False)
    _inherited: Inheritance | None = attrs.field(default=None, kw_only=True, repr=False)
    _steering: EarlierSteering = attrs.field(default=EarlierSteering(), kw_only=True, repr=False)
    _hold: Hold | None = attrs.field(default=None, kw_only=True, repr=False)
    _keeps_details: bool = attrs.field(default=False, kw_only=True, repr=False)
    _held_out: tuple[object, ...] = attrs.field(default=(), kw_only=True, repr=False, eq=False)
    _reply_lengths: Mapping[str, int] = attrs.field(factory=dict, kw_only=True, repr=False)
    _scoring_version: str = attrs.field(default="", kw_only=True, repr=False)
    _earlier_reply: Callable[[Json], ModelCalled | None] | None = attrs.field(
        default=None, kw_only=True, repr=False, eq=False
    )

    @classmethod
    def load(
        cls, run_dir: Folder | History, *, models: Mapping[str, ModelLike] | None = None
    ) -> Job:
        """Return the job that a run folder was last run as. It imports the code that the log names.

        `models` replaces recorded ones, by role.
        """
        history = run_dir if isinstance(run_dir, History) else History(run_dir)
        described = serialization.relocated(state_of(history).began.workflow, history.run_dir)
        job = _recorded_job(history, described, models or {})
        for code in serialization.code_in(described):
            try:
                code.load()
            except ConfigError as error:
                raise ConfigError(
                    f"{error}. Restore that code, or repeat the call or command that started the "
                    "run, with the same run folder."
                ) from None
        return job


def _recorded_job(history: History, workflow: Json, models: Mapping[str, ModelLike]) -> Job:
    state = state_of(history)
    recorded = {
        role: rebuild_model(role, described)
        for role, described in state.models.items()
        if role not in models
    }
    return Job(
        serialization.rebuild(workflow),
        {**recorded, **models},
        budget=state.budget,
        run_dir=history.run_dir,
        max_threads=state.max_threads,
        notes=state.began.notes,
    )

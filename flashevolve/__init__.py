"""Asynchronous evolution of prompts and other text artifacts.

The public surface is the names below, `flashevolve.events`, `flashevolve.errors`,
`flashevolve.policies`, `flashevolve.shrink`, `flashevolve.testing` and what each adapter exports.
Other modules are internal. Names load on first use, so that the command line starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashevolve.backend import Backend, Reply, Request, ToolCall
    from flashevolve.budget import Budget
    from flashevolve.context import Context
    from flashevolve.history.edits import EditRecord, TrialRecord
    from flashevolve.history.history import History
    from flashevolve.items import Amend, Commit, Drop, Item, Work
    from flashevolve.models.model import Model
    from flashevolve.pool import Member, Pool
    from flashevolve.result import Result
    from flashevolve.runtime.collector import short_gc_pauses
    from flashevolve.runtime.folder import Record, RunFolder, RunStatus, list_runs
    from flashevolve.runtime.host import Host, HostedRun, run
    from flashevolve.runtime.job import Job
    from flashevolve.runtime.running import Run, start
    from flashevolve.runtime.startup import fork
    from flashevolve.scoring.held_out import HeldOut, cross_validate, hold_out, score_held_out
    from flashevolve.scoring.rescoring import replay
    from flashevolve.scoring.teacher import TaughtRows, ask_teacher
    from flashevolve.usercode import ModelHandle, in_process
    from flashevolve.workflow import (
        Accept,
        AdmissionContext,
        Discard,
        Opening,
        Repair,
        Stage,
        StageLoad,
        Staleness,
        Workflow,
    )

__all__ = [
    "Accept",
    "AdmissionContext",
    "Amend",
    "Backend",
    "Budget",
    "Commit",
    "Context",
    "Discard",
    "Drop",
    "EditRecord",
    "HeldOut",
    "History",
    "Host",
    "HostedRun",
    "Item",
    "Job",
    "Member",
    "Model",
    "ModelHandle",
    "Opening",
    "Pool",
    "Record",
    "Repair",
    "Reply",
    "Request",
    "Result",
    "Run",
    "RunFolder",
    "RunStatus",
    "Stage",
    "StageLoad",
    "Staleness",
    "TaughtRows",
    "ToolCall",
    "TrialRecord",
    "Work",
    "Workflow",
    "ask_teacher",
    "cross_validate",
    "fork",
    "hold_out",
    "in_process",
    "list_runs",
    "replay",
    "run",
    "score_held_out",
    "short_gc_pauses",
    "start",
]  # fmt: skip

_HOMES = (
    "backend", "budget", "pool", "items", "workflow", "result", "history.history",
    "runtime.folder", "models.model", "usercode", "context", "runtime.job",
    "runtime.startup", "runtime.running", "runtime.host",
    "runtime.collector", "scoring.held_out", "history.edits", "scoring.rescoring",
    "scoring.teacher",
)  # fmt: skip


def _load(name: str) -> Any:
    if name in ("errors", "events"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        for home in _HOMES:
            if value := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
                globals()[name] = value
                return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # type checkers should still report a mistyped name
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "errors", "events"]

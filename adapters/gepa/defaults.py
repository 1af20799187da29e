"""The settings that go with each mode. docs/performance.md has the measurements behind them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flashevolve.policies import EarlyStop, Full, Reflective, Speculation
from flashevolve.policy import StalenessPolicy

from .tasks import AdapterTask

if TYPE_CHECKING:
    from .workflow import Gepa

PUBLISHED: dict[str, Any] = {
    "staleness": None,
    "proposers": 1,
    "max_live": 1,
    "gather": 1,
    "trim": False,
    "revisit": 0.0,
    "minibatch": 3,
    "pareto_share": 1.0,
    "reuse_rollouts": False,
    "speculation": None,
    "early_stop": None,
}

_LEAST_PROPOSERS, _MAX_PROPOSERS = 4, 20
_MAX_MINIBATCH = 8


def asynchronous(
    gepa: Gepa, staleness: StalenessPolicy | None, proposers: int | None = None
) -> dict[str, Any]:
    task = gepa.task
    minibatch = max(PUBLISHED["minibatch"], min(_MAX_MINIBATCH, len(task.val) // 6))
    if proposers is None:  # enough to cover the training rows once
        proposers = max(_LEAST_PROPOSERS, min(_MAX_PROPOSERS, len(task.train) // minibatch))
    # A tiny model cannot edit an instruction, and an adapter's own texts need not be lines.
    edits = not gepa.compact and not (isinstance(task, AdapterTask) and task.proposes)
    if staleness is None:
        staleness = Reflective() if edits else Full()
    group = staleness.group if isinstance(staleness, Reflective) else 1
    return {
        "staleness": staleness,
        "proposers": proposers,
        "max_live": (3 if group > 1 else 1) * proposers + 1,
        "gather": min(group, 2 * proposers),
        "trim": edits,
        "revisit": 0.75 if edits else 0.0,
        "minibatch": minibatch,
        "pareto_share": 0.2,
        "reuse_rollouts": True,
        "speculation": Speculation(),
        "early_stop": EarlyStop(),
    }

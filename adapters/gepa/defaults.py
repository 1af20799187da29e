"""The asynchronous settings. docs/performance.md has the measurements behind them."""

from __future__ import annotations

import attrs

from flashevolve.policies import EarlyStop, Full, Reflective, Speculation
from flashevolve.policy import StalenessPolicy

from .tasks import AdapterTask
from .workflow import Gepa

_MAX_PROPOSERS, _LEAST_PROPOSERS = 20, 4
_MINIBATCH = 8


def asynchronous(published: Gepa, staleness: StalenessPolicy | None, proposers: int | None) -> Gepa:
    task = published.task
    minibatch = max(published.minibatch, min(_MINIBATCH, len(task.val) // 6))
    if proposers is None:  # enough to cover the training rows once
        proposers = max(_LEAST_PROPOSERS, min(_MAX_PROPOSERS, len(task.train) // minibatch))
    # A tiny model cannot edit an instruction, and an adapter's own texts need not be lines.
    edits = not published.compact and not (isinstance(task, AdapterTask) and task.proposes)
    if staleness is None:
        staleness = Reflective() if edits else Full()
    group = staleness.group if isinstance(staleness, Reflective) else 1
    return attrs.evolve(
        published,
        staleness=staleness,
        proposers=proposers,
        max_live=(3 if group > 1 else 1) * proposers + 1,
        gather=min(group, 2 * proposers),
        trim=edits,
        revisit=0.75 if edits else 0.0,
        minibatch=minibatch,
        pareto_share=0.2,
        reuse_rollouts=True,
        speculation=Speculation(),
        early_stop=EarlyStop(),
    )

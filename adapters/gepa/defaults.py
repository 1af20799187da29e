"""The asynchronous settings. docs/performance.md has the measurements behind them."""

from __future__ import annotations

import attrs

from flashevolve.policies import EarlyStop, Full, Reflective, Speculation

from .workflow import Gepa

_PROPOSERS = 16
_MINIBATCH = 8


def asynchronous(published: Gepa, proposers: int | None) -> Gepa:
    # A tiny model cannot edit an instruction, and its CPU is kept busy by a few items.
    tiny = published.compact
    proposers = (2 if tiny else _PROPOSERS) if proposers is None else proposers
    repairs = not tiny and not getattr(published.task, "proposes", False)
    return attrs.evolve(
        published,
        staleness=Reflective() if repairs else Full(),
        proposers=proposers,
        max_live=3 * proposers,
        gather=max(1, proposers // 3) if repairs else 1,
        minibatch=max(published.minibatch, min(_MINIBATCH, len(published.task.val) // 8)),
        pareto_share=0.2,
        reuse_rollouts=True,
        speculation=Speculation(),
        early_stop=EarlyStop(),
    )

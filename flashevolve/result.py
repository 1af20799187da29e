"""Defines `Result`, which says where a run stands."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import attrs

from flashevolve.events import RELEASE
from flashevolve.pool import Artifact, Pool
from flashevolve.values import FrozenMap


@attrs.frozen(kw_only=True)
class Result:
    """A run's totals at one moment. Scores are validation means, None until the seed has one.

    `stop_reason` is None while the run goes on, or if it was killed. Otherwise it is
    `max_metric_calls`, `max_tokens`, `max_cost`, `minutes`, `finished`, `stalled`, `paused`,
    `cancelled`, `interrupted` if its host shut down, or `error`. `detail` may say more.

    `bad_replies` counts the replies that were `filtered`, `refused`, `empty`, `cut_off`, `oversize`
    or `malformed`, and `bad_reply_examples` describes the first of each. `cached_tokens` were read
    from providers' prompt caches, which took `cache_saving` off the cost. `unrecorded_tokens` and
    `unrecorded_cost` estimate the requests that were sent and then cancelled, timed out or lost in
    a crash. They count against a cap beside `tokens` and `cost`.

    `hints` and `vetoes`, which are ids of edits, are those that its owner sent. A fork has its
    source's hints too, and the summaries of the edits vetoed there as `inherited_vetoes`.
    `scores_outdated` says that the run was resumed after its scoring code had changed.
    `release` is the version of FlashEvolve that last ran it.
    """

    best: Artifact
    best_score: float | None
    seed_score: float | None
    proposals: int
    metric_calls: int
    model_calls: int
    tokens: int
    cost: float
    seconds: float
    stop_reason: str | None
    detail: str
    run_dir: Path | None
    pool: Pool = attrs.field(repr=False)
    bad_replies: Mapping[str, int] = FrozenMap()
    bad_reply_examples: Mapping[str, str] = attrs.field(default=FrozenMap(), repr=False)
    cached_tokens: int = 0
    cache_saving: float = 0.0
    unrecorded_tokens: int = 0
    unrecorded_cost: float = 0.0
    scores_outdated: bool = False
    hints: tuple[str, ...] = ()
    vetoes: tuple[int, ...] = ()
    inherited_vetoes: tuple[str, ...] = ()
    release: str = attrs.field(default=RELEASE, repr=False)

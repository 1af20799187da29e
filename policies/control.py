"""Decides how many workers each stage has."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import attrs

from flashevolve.workflow import StageLoad


@attrs.frozen
class Adaptive:
    """Move workers towards the slow stages, one at a time, every `interval` seconds.

    A stage that finishes items at under half the median rate gains a worker, if it has work
    waiting. One at over twice the median loses one.
    """

    interval: float = attrs.field(default=30.0, validator=attrs.validators.gt(0))

    def resize(self, stages: Sequence[StageLoad]) -> dict[str, int]:
        median = statistics.median(stage.finished for stage in stages)
        return {stage.name: _step(stage, median) for stage in stages}


def _step(stage: StageLoad, median: float) -> int:
    if stage.finished < median / 2 and stage.waiting:
        return min(stage.workers + 1, stage.max_workers)
    if stage.finished > 2 * median > 0:
        return max(stage.workers - 1, 1)
    return stage.workers

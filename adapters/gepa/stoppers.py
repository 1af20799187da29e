"""Defines gepa's stoppers, which say from its state whether the run should stop, and that state."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import attrs

from flashevolve.adapters.gepa.result import PoolView
from flashevolve.errors import ConfigError

Stopper: TypeAlias = Callable[[Any], bool]

_ASKED_AT_ANY_TIME = (
    "TimeoutStopCondition", "FileStopper", "ScoreThresholdStopper", "SignalStopper",
    "MaxMetricCallsStopper", "MaxReflectionCostStopper",
)  # fmt: skip


@runtime_checkable
class StopperProtocol(Protocol):
    """What any stopper is: a callable that says, from the state, whether to stop."""

    def __call__(self, gepa_state: Any, /) -> bool: ...


@attrs.define
class TimeoutStopCondition:
    """Stops the run some seconds after this stopper is made."""

    timeout_seconds: float
    _made: float = attrs.field(factory=time.monotonic, init=False)

    def __call__(self, state: Any) -> bool:
        return time.monotonic() - self._made > self.timeout_seconds


@attrs.define
class FileStopper:
    stop_file_path: str | Path

    def __call__(self, state: Any) -> bool:
        return Path(self.stop_file_path).exists()

    def remove_stop_file(self) -> None:
        Path(self.stop_file_path).unlink(missing_ok=True)


@attrs.define
class ScoreThresholdStopper:
    threshold: float

    def __call__(self, state: Any) -> bool:
        return any(score >= self.threshold for score in state.program_full_scores_val_set)


@attrs.define
class NoImprovementStopper:
    max_iterations_without_improvement: int
    best_score: float = attrs.field(default=-math.inf, init=False)
    iterations_without_improvement: int = attrs.field(default=0, init=False)

    def __call__(self, state: Any) -> bool:
        self.iterations_without_improvement += 1
        if (best := max(state.program_full_scores_val_set)) > self.best_score:
            self.best_score = best
            self.reset()
        return self.iterations_without_improvement >= self.max_iterations_without_improvement

    def reset(self) -> None:
        self.iterations_without_improvement = 0


class SignalStopper:
    """Takes over these signals, or SIGINT and SIGTERM, until `cleanup`. For the main thread."""

    def __init__(self, signals: Iterable[int] | None = None) -> None:
        self._caught = False
        numbers = signals or (signal.SIGINT, signal.SIGTERM)
        self._before = {number: signal.signal(number, self._catch) for number in numbers}

    def _catch(self, *_: object) -> None:
        self._caught = True

    def __call__(self, state: Any) -> bool:
        return self._caught

    def cleanup(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())


@attrs.define
class MaxTrackedCandidatesStopper:
    max_tracked_candidates: int

    def __call__(self, state: Any) -> bool:
        return len(state.program_candidates) >= self.max_tracked_candidates


@attrs.define
class MaxMetricCallsStopper:
    max_metric_calls: int

    def __call__(self, state: Any) -> bool:
        return bool(state.total_num_evals >= self.max_metric_calls)


@attrs.define
class MaxReflectionCostStopper:
    """Stops once `reflection_lm.total_cost` reaches the limit."""

    max_reflection_cost_usd: float
    reflection_lm: Any = None

    def __attrs_post_init__(self) -> None:
        if not hasattr(self.reflection_lm, "total_cost"):
            raise ConfigError(
                "this stopper could never fire, since its reflection_lm has no total_cost. Pass "
                "max_reflection_cost to optimize instead."
            )

    def __call__(self, state: Any) -> bool:
        return bool(self.reflection_lm.total_cost >= self.max_reflection_cost_usd)


@attrs.define
class MaxCandidateProposalsStopper:
    max_proposals: int

    def __call__(self, state: Any) -> bool:
        return bool(state.i + 1 >= self.max_proposals)


class CompositeStopper:
    """Stops when `"any"` of its stoppers does, or when `"all"` do."""

    def __init__(self, *stoppers: Stopper, mode: str = "any") -> None:
        if mode not in ("any", "all"):
            raise ConfigError(f"mode must be 'any' or 'all', got {mode!r}")
        self.stoppers, self.mode = stoppers, mode

    def __call__(self, state: Any) -> bool:
        return (any if self.mode == "any" else all)(stopper(state) for stopper in self.stoppers)


def stoppers_of(given: Any) -> list[Stopper]:
    stoppers = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    for stopper in stoppers:
        if isinstance(stopper, type) or not callable(stopper):
            raise ConfigError(f"a stopper is a function from the state to a bool, got {stopper!r}")
    return stoppers


def ignores_iterations(stopper: Stopper) -> bool:
    """Say whether a stopper is one of ours or gepa's that may be asked at any time."""
    if not type(stopper).__module__.startswith((__name__, "gepa.")):
        return False
    if type(stopper).__name__ == "CompositeStopper":
        return all(map(ignores_iterations, getattr(stopper, "stoppers", ())))
    return type(stopper).__name__ in _ASKED_AT_ANY_TIME


def counts_iterations(stoppers: Iterable[Stopper]) -> bool:
    return iterations_left(stoppers, 0) < math.inf


def iterations_left(stoppers: Iterable[Stopper], finished: int) -> float:
    """Return how many more iterations may end before a stopper that counts them can fire."""
    left = [math.inf]
    for stopper in _each(stoppers):
        if isinstance(cap := getattr(stopper, "max_proposals", None), int):
            left.append(cap - finished)
        if isinstance(cap := getattr(stopper, "max_iterations_without_improvement", None), int):
            left.append(cap - getattr(stopper, "iterations_without_improvement", 0))
    return min(left)


def metric_call_cap(stoppers: Iterable[Stopper]) -> int | None:
    """Return the fewest metric calls at which a stopper would stop the run by itself."""
    caps: list[object] = []
    for stopper in stoppers:
        caps.append(getattr(stopper, "max_metric_calls", None))
        inner = getattr(stopper, "stoppers", ())
        if isinstance(inner, list | tuple) and (
            getattr(stopper, "mode", "") != "all" or not inner[1:]
        ):
            caps.append(metric_call_cap(inner))
    return min((cap for cap in caps if isinstance(cap, int)), default=None)


def _each(stoppers: Iterable[Stopper]) -> Iterator[Stopper]:
    for stopper in stoppers:
        yield stopper
        if isinstance(inner := getattr(stopper, "stoppers", None), list | tuple):
            yield from _each(inner)


class GEPAState:
    """Shows the run at one moment. `i` counts iterations from 0, and is -1 before the first."""

    evaluation_cache = None

    def __init__(self, view: PoolView, i: int, total_num_evals: int, **more: Any) -> None:
        self._view, self.i, self.total_num_evals = view, i, total_num_evals
        vars(self).update(more)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._view, name):
            raise AttributeError(
                f"this state has no {name}; docs/reference/gepa.md lists what it has of gepa's"
            )
        return getattr(self._view, name)

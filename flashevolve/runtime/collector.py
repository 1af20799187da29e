"""Keeps the garbage collector's pauses short, for a program that asks for that.

A full collection walks every object in the process, and holds up every thread meanwhile. So after
a slow one, its survivors are frozen, and later ones pass them by. They are still freed as usual,
unless they die in a cycle. Those wait for the thaw: when the last block ends, or sooner if the
process has grown by a gigabyte.
"""

from __future__ import annotations

import contextlib
import gc
import resource
import sys
import threading
import time
from collections.abc import Iterator

_SLOW_SECONDS = 0.02
_GROWTH = 1 << (30 if sys.platform == "darwin" else 20)  # macOS counts bytes, and Linux kilobytes
_FULL, _FULL_EVERY = 2, 2  # the oldest generation; its threshold, so that little is new each time
_FROZEN_AT_START = 1000  # more than some interpreters freeze by themselves
_NEEDED = ("callbacks", "freeze", "unfreeze", "get_freeze_count", "get_threshold", "set_threshold")


def _may_take_over() -> bool:
    """Return False in another interpreter, or a program that manages the collector itself."""
    able = all(hasattr(gc, name) for name in _NEEDED) and hasattr(time, "thread_time")
    return able and gc.isenabled() and gc.get_freeze_count() < _FROZEN_AT_START


class _Collector:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._thresholds: tuple[int, int, int] | None = None  # the program's, while ours hold
        self._began = 0.0
        self._thaw_at: int | None = None

    @contextlib.contextmanager
    def short_gc_pauses(self) -> Iterator[None]:
        """Tune the whole process's garbage collector for long runs, until the block ends."""
        with self._lock:
            self._blocks += 1
            if self._blocks == 1 and _may_take_over():
                self._take_over()
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks and self._thresholds:
                    self._hand_back(self._thresholds)

    def _take_over(self) -> None:
        young, middle, old = self._thresholds = gc.get_threshold()
        gc.set_threshold(young, middle, min(old, _FULL_EVERY))
        gc.callbacks.append(self._collected)

    def _hand_back(self, thresholds: tuple[int, int, int]) -> None:
        self._thresholds = None
        gc.set_threshold(*thresholds)
        with contextlib.suppress(ValueError):  # the program cleared the list
            gc.callbacks.remove(self._collected)
        self._thaw()

    def _collected(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < _FULL:
            return
        if phase == "start":
            self._began = time.thread_time()
            return
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if self._thaw_at is not None and peak > self._thaw_at:
            self._thaw()
        elif time.thread_time() - self._began > _SLOW_SECONDS:
            self._thaw_at = self._thaw_at or peak + _GROWTH
            gc.freeze()

    def _thaw(self) -> None:
        if self._thaw_at is not None:
            self._thaw_at = None
            gc.unfreeze()


short_gc_pauses = _Collector().short_gc_pauses

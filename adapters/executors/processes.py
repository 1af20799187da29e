"""Runs user code in processes on this machine."""

from __future__ import annotations

import os
from contextlib import AbstractAsyncContextManager

import attrs

from flashevolve._util.diagnostics import SECRET_NAME
from flashevolve.adapters.executors.wire import WORKER, Link, ModuleProcess, linked_to
from flashevolve.adapters.executors.worker_pool import (
    PoolConfig,
    as_variable_names,
    open_worker_pool,
)
from flashevolve.budget import positive, whole
from flashevolve.usercode.executor import Reserve


@attrs.frozen
class Processes:
    """Runs each call in one of `workers` processes, by default one for each CPU.

    A call that works for more than `timeout` seconds is killed with its process group. Workers
    inherit no environment variable that is named like a key, unless `env` lists it.
    """

    workers: int | None = attrs.field(default=None, validator=whole)
    timeout: float | None = attrs.field(default=None, validator=positive)
    env: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=as_variable_names)

    def open(self) -> AbstractAsyncContextManager[Reserve]:
        return open_worker_pool(PoolConfig(self._start, self.workers or _cpus(), self.timeout))

    def _start(self) -> AbstractAsyncContextManager[Link]:
        env = {k: v for k, v in os.environ.items() if k in self.env or not SECRET_NAME.search(k)}
        return linked_to(ModuleProcess(WORKER, env))


def _cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

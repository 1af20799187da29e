"""Turns the gepa package's arguments into a result, or into a job."""

from __future__ import annotations

from flashevolve.adapters.gepa.arguments import Arguments, arguments
from flashevolve.adapters.gepa.plan import plan
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.tracking import OPTIONS
from flashevolve.adapters.gepa.watching import warn_if_only_the_seed, watched
from flashevolve.errors import ConfigError
from flashevolve.runtime.job import Job
from flashevolve.tasks.preparing import taking

_NEED_A_CALLER = (
    "stop_callbacks", "callbacks", "logger", "display_progress_bar", "max_reflection_cost",
    "tracking_key_prefix", *OPTIONS, *(name for names in OPTIONS.values() for name in names),
)  # fmt: skip


@taking(Arguments, via=arguments)
def optimize(given: Arguments) -> GEPAResult:
    """Evolve `seed_candidate`, and wait for the result.

    The arguments up to `reflection_strategy` are the gepa package's: see docs/reference/gepa.md.
    It runs the lesson search, unless `search="paper"` or an argument needs
    the paper's. The same call with the same `run_dir` resumes. Raises `RunFailed` if an error
    stops the run.
    """
    result = watched(plan(given))
    warn_if_only_the_seed(result)
    return result


@taking(Arguments, via=arguments)
def prepare(given: Arguments) -> Job:
    """Return the job that `optimize` runs, for `flashevolve.start` or a `Host`."""
    if unusable := given.given(*_NEED_A_CALLER):
        raise ConfigError(
            f"{unusable[0]} works in the thread that waits in optimize, and a job has none. "
            "Call optimize, or follow the run's events() and pause() it yourself."
        )
    return plan(given, for_result=False).job

"""Defines the flags that several commands share, and checks their values."""

from __future__ import annotations

import argparse
import contextlib
import math
from argparse import ArgumentParser
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from flashevolve.errors import ConfigError

# Checks on the values of flags, whether typed or read from a settings file.


N = TypeVar("N", int, float)


def bounded(kind: type[N], expected: str, holds: Callable[[float], bool]) -> Callable[[str], N]:
    """Return a flag's type for the finite numbers that meet a condition."""

    def read(typed: str) -> N:
        with contextlib.suppress(ValueError):
            if abs(value := kind(typed)) < math.inf and holds(value):
                return value
        raise argparse.ArgumentTypeError(f"must be {expected}, got {typed}")

    return read


whole = bounded(int, "a whole number above 0", lambda value: value > 0)
natural = bounded(int, "a whole number, 0 or more", lambda value: value >= 0)
amount = bounded(float, "a number above 0", lambda value: value > 0)
number = bounded(float, "a number", lambda _: True)


def text(typed: str) -> str:
    """Restore UTF-8 text that an ASCII locale has handed over as escaped bytes."""
    try:
        return typed.encode("utf-8", "surrogateescape").decode()
    except UnicodeError:
        return typed


def path(typed: str) -> str:
    """Marks a file's name, which in a settings file starts from that file's folder."""
    return typed


def member(typed: str) -> int | str:
    try:
        return typed if typed == "newest" else natural(typed)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"must be a number or newest, got {typed}") from None


def price(typed: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        if 2 <= len(prices := tuple(map(float, typed.split(",")))) <= 5:
            return prices
    raise argparse.ArgumentTypeError(
        "must be two numbers, as in 0.15,0.60, and perhaps those of cached tokens, reasoning "
        f"tokens and cache writes, got {typed}"
    )


def given(**options: Any) -> dict[str, Any]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


# The flags that every search has: its folder, seed, staleness policy and budget.


def add_run_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="for the split and the search")
    add_new_run(parser)
    add_budget(parser)


def add_new_run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    policies = "reflective, guarded, full, your own module:Class, or sync for no overlap"
    add("--staleness", metavar="POLICY", help=policies)
    add("--run-dir", metavar="DIR", help="where to keep the run; default: a new folder in runs/")


def add_budget(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("budget, in total over all resumes").add_argument
    add("--max-metric-calls", type=whole, metavar="N", help="examples run and scored")
    add("--minutes", type=amount, metavar="M", help="of running time")
    add("--max-tokens", type=whole, metavar="N", help="sent and received")
    add("--max-cost", type=amount, metavar="X", help="the most to spend, in dollars")


# The flags that name the rows, and say how a reply is scored.


_FORMATS = "CSV, TSV, JSON, JSONL, xlsx or Parquet, or hf:OWNER/NAME[:CONFIG][#SPLIT]"
_METRICS = "label, choice, number, exact, contains, list, set, json, assertions, judge"


def add_data_flags(parser: ArgumentParser, *, required: bool) -> None:
    nargs = None if required else "?"
    parser.add_argument("data", metavar="DATA", nargs=nargs, help=f"examples as {_FORMATS}")
    add = parser.add_argument_group("columns, guessed by default").add_argument
    add("--input", action="append", type=text, default=[], metavar="COL", help="may be repeated")
    add("--answer", type=text, metavar="COL", help="the right answers; '' if there are none")
    add_scoring(parser)


def add_scoring(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add("--metric", metavar="NAME", help=f"{_METRICS} or module:function; by default guessed")
    add("--rubric-file", type=path, metavar="FILE", help="what a judge model grades replies by")
    add("--schema", type=path, metavar="FILE", help="a JSON Schema that replies must follow")
    scale = "the scale of your metric or judge; 10 0 means that lower is better"
    add("--score-range", nargs=2, type=number, metavar=("WORST", "BEST"), help=scale)


# The flags that say where user code runs.


if TYPE_CHECKING:
    from flashevolve.runtime.job import Job
    from flashevolve.usercode.executor import Executor

_FLAGS = {
    "workers": "--workers",
    "timeout": "--call-timeout",
    "env": "--worker-env",
    "address": "--cluster",
    "resources": "--worker-resources",
}
"""By the executor's argument that each one sets."""


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your metric, and other code").add_argument
    add("--executor", metavar="NAME", help="threads (default, on resume too), processes or ray")
    add("--max-threads", type=whole, metavar="N", help="calls at once in threads; default: 64")
    add("--workers", type=whole, metavar="N", help="default: one for each CPU")
    add("--call-timeout", type=amount, metavar="S", help="kill a call that works for longer")
    add("--worker-env", metavar="NAME,...", help="keys and other variables that workers need")
    add("--cluster", metavar="HOST:PORT", help="default: the running one")
    add("--worker-resources", metavar="NAME=N,...", help="of the cluster; default: CPU=1")


def applied(job: Job, options: argparse.Namespace) -> Job:
    import attrs  # not for `--help`

    return attrs.evolve(job, **given(max_threads=options.max_threads), executor=_executor(options))


def _executor(options: argparse.Namespace) -> Executor | None:
    import inspect

    from flashevolve.usercode.executor import executor_named

    name = options.executor or "threads"
    settings = given(
        workers=options.workers,
        timeout=options.call_timeout,
        env=options.worker_env and [each.strip() for each in options.worker_env.split(",")],
        address=options.cluster,
        resources=options.worker_resources and _resources(options.worker_resources),
    )
    kind = None if name == "threads" else executor_named(name)
    for setting in settings:
        if kind is None or setting not in inspect.signature(kind).parameters:
            raise ConfigError(
                f"{_FLAGS[setting]} does not apply to {name}. Drop it, or set --executor to "
                "one that takes it."
            )
    return kind(**settings) if kind else None


def _resources(typed: str) -> dict[str, float]:
    pairs = (each.partition("=") for each in typed.split(","))
    try:
        return {name.strip(): float(number) for name, _, number in pairs}
    except ValueError:
        raise ConfigError(
            f"--worker-resources takes amounts by name, as in CPU=2,GPU=0.5, got {typed}"
        ) from None

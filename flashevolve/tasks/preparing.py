"""Checks and converts the arguments that every algorithm's `prepare` takes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack

import attrs

from flashevolve._util import registry
from flashevolve._util.diagnostics import describe_error
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError, FlashEvolveError, StageFailed
from flashevolve.log.files import Folder
from flashevolve.log.serialization import Code
from flashevolve.metrics.base import Scaled
from flashevolve.models.model import ModelLike
from flashevolve.rows import readers
from flashevolve.runtime.job import Job
from flashevolve.tasks.task import PromptTask
from flashevolve.usercode import Executor
from flashevolve.values import Json
from flashevolve.workflow import StalenessPolicy, Workflow

P = ParamSpec("P")
Made = TypeVar("Made")
T = TypeVar("T")


class RunOptions(TypedDict, total=False):
    """The arguments of every `prepare` that say how its job runs. See `make_job`."""

    max_metric_calls: int | None
    max_minutes: float | None
    max_tokens: int | None
    max_cost: float | None
    run_dir: Folder | None
    executor: Executor | str | None


def with_run_options(prepare: Callable[P, Job]) -> Callable[P, Job]:
    """List a function's `**run_options` by name in its signature, for `help` and the manual."""
    signature = inspect.signature(prepare)
    *own, _ = signature.parameters.values()
    shared = (
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind.__forward_arg__
        )
        for name, kind in RunOptions.__annotations__.items()
    )
    vars(prepare)["__signature__"] = signature.replace(parameters=[*own, *shared])
    return prepare


def make_job(
    workflow: Workflow,
    models: Mapping[str, ModelLike],
    notes: Json,
    usual_budget: Budget | None = None,
    *,
    max_threads: int,
    **run: Unpack[RunOptions],
) -> Job:
    """Return a job whose budget is the four caps, or the usual one if none is given."""
    if unknown := sorted(run.keys() - RunOptions.__optional_keys__):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    others: dict[str, Any] = dict(run)
    caps = ("metric_calls", "minutes", "tokens", "cost")
    budget = Budget(**{cap: others.pop(f"max_{cap}", None) for cap in caps})
    if usual_budget and budget == Budget():
        budget = usual_budget
    return Job(workflow, models, budget=budget, notes=notes, max_threads=max_threads, **others)


def taking(
    make: Callable[P, Made], *, via: Callable[..., Made] | None = None
) -> Callable[[Callable[[Made], T]], Callable[P, T]]:
    """Turn `f(job)` into a function with `make`'s signature, which makes the job and calls `f`.

    `via` is called in place of `make`, if it is given.
    """

    def decorate(function: Callable[[Made], T]) -> Callable[P, T]:
        def called(*args: P.args, **kwargs: P.kwargs) -> T:
            return function((via or make)(*args, **kwargs))

        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(called, name, getattr(function, name))
        returns = function.__annotations__["return"]
        vars(called)["__signature__"] = inspect.signature(make).replace(return_annotation=returns)
        return called

    return decorate


def with_default(summary: str, prepare: Callable[..., Job], argument: str) -> str:
    """Complete a flag's help with the default of its argument, unless it states another."""
    default = inspect.signature(prepare).parameters[argument].default
    if default is None or default is False or "default:" in summary:
        return summary
    return f"{summary}; default: {default}"


def staleness_policy(
    given: str | StalenessPolicy | None, usual: StalenessPolicy
) -> StalenessPolicy | None:
    """Return the policy that was named or given, or None for "sync"."""
    return usual if given is None else registry.staleness_policy(given)


def one_or_more(given: Any) -> list[Any]:
    """Return a name or path as a list of one, and any other collection as a list."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def set_variables(argument: str, names: str | Sequence[str]) -> tuple[str, ...]:
    """Check that environment variables are set. None is quoted, since it may be a key instead."""
    listed = tuple(one_or_more(names))
    if any(name not in os.environ for name in listed):
        raise ConfigError(f"{argument} takes the names of environment variables that are set here")
    return listed


def read_text(name: str) -> str:
    """Return a user's text file, and warn if its encoding is a guess."""
    text, cautions = readers.read_text(name)
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    return text


def strictly(
    function: Callable[..., T], on_error: Callable[[Exception], None] | None = None
) -> Callable[..., T]:
    """Wrap a user's function so that its exceptions stop the run, and are never scored."""
    if isinstance(function, Code):  # the wrapper takes the name that the log is to keep
        function = function.load()

    @contextlib.contextmanager
    def stopping_the_run() -> Iterator[None]:
        try:
            yield
        except FlashEvolveError:
            raise
        except Exception as error:
            if on_error:
                on_error(error)
            raise StageFailed(describe_error(error), fatal=True) from error

    async def awaited(answer: Any) -> Any:
        with stopping_the_run():
            return await answer

    @functools.wraps(function, updated=())
    def guarded(*args: Any) -> Any:
        with stopping_the_run():
            answer = function(*args)
        return awaited(answer) if inspect.isawaitable(answer) else answer

    return guarded


def with_strict_metric(
    task: PromptTask, on_error: Callable[[Exception], None] | None = None
) -> PromptTask:
    """Return the task, with any metric of the user's wrapped by `strictly`."""
    if task.evaluator is not None:
        return attrs.evolve(task, evaluator=strictly(task.evaluator, on_error))
    if isinstance(task.metric, Scaled):
        function = strictly(task.metric.function, on_error)
        return attrs.evolve(task, metric=attrs.evolve(task.metric, function=function))
    return task

"""Checks and converts the arguments that every algorithm's `prepare` takes."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from flashevolve._util import registry
from flashevolve.errors import ConfigError
from flashevolve.policy import StalenessPolicy
from flashevolve.rows import readers

P = ParamSpec("P")
Made = TypeVar("Made")
T = TypeVar("T")


def taking(
    make: Callable[P, Made], *, via: Callable[..., Made] | None = None
) -> Callable[[Callable[[Made], T]], Callable[P, T]]:
    """Give a function of what `make` returns the arguments of `make`. `via` stands in for it."""

    def decorate(function: Callable[[Made], T]) -> Callable[P, T]:
        def called(*args: P.args, **kwargs: P.kwargs) -> T:
            return function((via or make)(*args, **kwargs))

        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(called, name, getattr(function, name))
        returns = function.__annotations__["return"]
        vars(called)["__signature__"] = inspect.signature(make).replace(return_annotation=returns)
        return called

    return decorate


def staleness_policy(
    given: str | StalenessPolicy | None, usual: StalenessPolicy
) -> StalenessPolicy | None:
    """Return the policy that was named or given, or None for "sync"."""
    if not isinstance(given, str):
        return usual if given is None else given
    return None if given == "sync" else registry.staleness_policy(given)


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
    text, doubts = readers.read_text(name)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    return text

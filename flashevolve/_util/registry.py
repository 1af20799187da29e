"""Finds things by name: plug-ins through entry points, and objects that runs in one loop share."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

import trio

from flashevolve.errors import ConfigError

T = TypeVar("T")


@functools.cache
def _entries(group: str) -> metadata.EntryPoints:
    return metadata.entry_points(group=f"flashevolve.{group}")


def names(group: str) -> list[str]:
    return sorted(_entries(group).names)


def load(group: str, name: str, *, hint: str) -> Any:
    """Import an entry point. For an unknown name, the error is `hint` and then the known ones."""
    if name not in names(group):
        raise ConfigError(f"{hint} {', '.join(names(group))}")
    return _entries(group)[name].load()


def staleness_policy(name: str) -> Any:
    return load("staleness", name, hint=f"there is no staleness policy {name!r}; choose sync,")()


def per_loop(make: Callable[[str], T]) -> Callable[[str], T]:
    """Cache a function's results for each loop, for as long as somebody holds them."""
    tables = trio.lowlevel.RunVar[weakref.WeakValueDictionary[str, T] | None](make.__name__)

    def shared(name: str) -> T:
        if (table := tables.get(None)) is None:
            tables.set(table := weakref.WeakValueDictionary())
        return table.setdefault(name, make(name))

    return shared

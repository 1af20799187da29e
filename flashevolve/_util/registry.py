"""Finds providers, algorithms and policies by name, through entry points."""

import functools
from importlib import metadata
from typing import Any

from flashevolve.errors import ConfigError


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

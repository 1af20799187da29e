"""Finds providers, algorithms and policies by name, through entry points."""

import ast
import functools
import inspect
import re
from importlib import metadata
from typing import Any, NamedTuple

from flashevolve.errors import ConfigError

_POLICY = re.compile(r"(?:(.+?\.py|[\w.-]+):)?([\w.-]+) *(\(.*)?", re.S)
_TYPES_ALLOWED: dict[str, list[type]] = {
    "int": [int],
    "float": [int, float],
    "str": [str],
    "bool": [bool],
}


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


class PolicyName(NamedTuple):
    """A policy as it is typed: `guarded`, `guarded(max_gap=3)` or `mine.py:Mine(margin=0.2)`.

    `location` is a user's module or file. `arguments` has its brackets. Either may be empty.
    """

    location: str
    name: str
    arguments: str

    @classmethod
    def parse(cls, typed: str) -> "PolicyName":
        if not (found := _POLICY.fullmatch(typed.strip())):
            raise ConfigError(
                f"cannot read the staleness policy {typed!r}. Write a name, module:Class or "
                "file.py:Class, with any arguments in brackets, as in 'guarded(max_gap=3)'."
            )
        return cls(*found.groups(""))

    def build(self, kind: Any) -> Any:
        """Call the policy's class with the arguments. They are parsed, and never evaluated."""
        signature = inspect.signature(kind)
        try:
            positional, named = _literals(self.arguments or "()")
            for name, value in signature.bind(*positional, **named).arguments.items():
                _check_type(signature.parameters[name], value)
            return kind(*positional, **named)
        except Exception as error:
            listed = (each.replace(annotation=each.empty) for each in signature.parameters.values())
            raise ConfigError(
                f"cannot make the staleness policy {self.name}{self.arguments}: {error}. "
                f"It takes {', '.join(map(str, listed)) or 'no arguments'}."
            ) from None


def _literals(arguments: str) -> tuple[list[Any], dict[str, Any]]:
    """Read the arguments of a call, each of which must be a literal."""
    try:
        match ast.parse(f"policy{arguments}", mode="eval").body:
            case ast.Call(ast.Name(), positional, keywords):
                named = {each.arg: ast.literal_eval(each.value) for each in keywords if each.arg}
                if len(named) == len(keywords):
                    return list(map(ast.literal_eval, positional)), named
    except (SyntaxError, ValueError):
        pass
    raise ValueError(
        "give each argument once, as a number, quoted text, True, False, None or a list of these"
    )


def _check_type(parameter: inspect.Parameter, value: object) -> None:
    """Refuse now a value that would otherwise stop the run at its first stale item."""
    declared = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    if (allowed := _TYPES_ALLOWED.get(declared)) and type(value) not in allowed:
        raise TypeError(f"{parameter.name} must be of type {declared}, got {value!r}")


def staleness_policy(typed: object) -> Any:
    """Return a policy as it is, or make one from its name and arguments. `sync` gives None."""
    if not isinstance(typed, str):
        return typed
    if typed == "sync":
        return None
    policy = PolicyName.parse(typed)
    if policy.name == "sync" and policy.arguments:
        raise ConfigError("sync is no policy, so write it with no brackets")
    name = typed if policy.location else policy.name
    hint = f"there is no staleness policy {name!r}; choose sync,"
    return policy.build(load("staleness", name, hint=hint))

"""Describes a workflow as plain data, and builds it again from that.

An attrs or dataclass value is described by its class and fields. Anything else is code, of which
only the name is kept; it is imported if it is ever called.
"""

from __future__ import annotations

import contextvars
import functools
import importlib
import importlib.util
import reprlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from flashevolve.diagnostics import describe_error
from flashevolve.errors import ConfigError
from flashevolve.values import Json, fields_of, first_difference, plain

USER_CODE = {"flashevolve.user_code": True}
"""Field metadata: never look inside this value, even if it is an attrs or dataclass instance."""

_loading = contextvars.ContextVar("loading a script", default=False)


def describe(value: object) -> Json:
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("@") for key in value):
            return {key: describe(each) for key, each in value.items()}
        return {"@pairs": [[describe(key), describe(each)] for key, each in value.items()]}
    if isinstance(value, list):
        return [describe(each) for each in value]
    if isinstance(value, tuple):
        return {"@tuple": [describe(each) for each in value]}
    if isinstance(value, set | frozenset):
        return {"@set": sorted(map(describe, value), key=repr)}
    if isinstance(value, Path):
        return {"@path": str(value)}
    if (fields := fields_of(value)) is not None:
        kind = type(value)
        hidden = (
            {f.name for f in attrs.fields(kind) if f.metadata == USER_CODE}
            if attrs.has(kind)
            else ()
        )
        described = {k: _code(v) if k in hidden else describe(v) for k, v in fields.items()}
        return {"@type": _name(kind), **_file(kind), **described}
    if isinstance(value, float) and isinstance(plain(value), str):
        return {"@float": plain(value)}
    return _code(value) if plain(value) == f"<{type(value).__name__}>" else plain(value)


def _code(value: Any) -> Json:
    if value is None or isinstance(value, Code):
        return value and value.described
    if hasattr(value, "__qualname__") and not hasattr(value, "__self__"):
        return {"@code": _name(value), **_file(value)}
    return {"@code": f"<{type(value).__name__}>"}


def _name(thing: Any) -> str:
    module = sys.modules.get(thing.__module__)
    return f"{getattr(module, '__loaded_as__', thing.__module__)}:{thing.__qualname__}"


def _file(thing: Any) -> dict[str, str]:
    """Where to find code that is not installed."""
    file = getattr(sys.modules.get(thing.__module__), "__file__", None)
    if not file or thing.__module__.startswith("flashevolve.") or "site-packages" in file:
        return {}
    return {"@file": str(Path(file).absolute())}


def rebuild(described: Json) -> Any:
    """Raises `ConfigError` if a class cannot be imported."""
    match described:
        case list():
            return [rebuild(each) for each in described]
        case {"@type": name}:
            return _instance(_find(name, described.get("@file")), described)
        case {"@code": _}:
            return Code(described)
        case {"@pairs": pairs}:
            return dict(rebuild(pairs))
        case {"@tuple": members}:
            return tuple(rebuild(members))
        case {"@set": members}:
            return frozenset(rebuild(members))
        case {"@path": path}:
            return Path(path)
        case {"@float": text}:
            return float(text)
        case dict():
            return {key: rebuild(each) for key, each in described.items()}
    return described


def _instance(kind: Any, described: Json) -> Any:
    if not attrs.has(kind) and not hasattr(kind, "__dataclass_fields__"):
        raise ConfigError(f"{described['@type']} is no longer an attrs class or a dataclass")
    aliases = {f.name: f.alias for f in attrs.fields(kind)} if attrs.has(kind) else {}
    fields = {aliases.get(k, k): rebuild(v) for k, v in described.items() if k[0] != "@"}
    try:
        return kind(**fields)
    except TypeError as error:
        raise ConfigError(f"{described['@type']} has other fields than it had: {error}") from None


class Code:
    """Stands in for user code. Replay never calls it, so the code need not exist."""

    def __init__(self, described: Json) -> None:
        self.described = described

    def load(self) -> Any:
        return _find(self.described["@code"], self.described.get("@file"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)

    def __getattr__(self, name: str) -> Code:
        if name.startswith("_"):
            raise AttributeError(name)
        return Code({**self.described, "@code": f"{self.described['@code']}.{name}"})


def code_in(described: Json) -> Iterator[Code]:
    if isinstance(described, dict) and "@code" in described:
        yield Code(described)
    elif isinstance(described, dict | list):
        for each in described.values() if isinstance(described, dict) else described:
            yield from code_in(each)


def difference(recorded: Json, given: Json) -> str | None:
    """Names the first setting that differs. Code is not compared, so that it can be mended."""
    shared = [name for name in recorded if name in given]  # a later release may add a field
    old, new = ({name: _comparable(each[name]) for name in shared} for each in (recorded, given))
    if (found := first_difference(old, new)) is None:
        return None
    where, was, now = found
    where = where.replace(".@type", "").replace("@type", "the workflow")
    if isinstance(was, list) and isinstance(now, list):
        return f"{where} had {len(was)} entries and now has {len(now)}"
    short = reprlib.Repr()
    short.maxstring = 100
    return f"{where} was {short.repr(was)} and is now {short.repr(now)}"


def _comparable(described: Json) -> Json:
    match described:
        case {"@code": _}:
            return "<your code>"
        case {"@tuple": members} | [*members]:
            return [_comparable(each) for each in members]
        case dict():
            return {key: _comparable(each) for key, each in described.items() if key != "@file"}
    return described


class _StartsARun(BaseException):
    pass


def stop_if_loading() -> None:
    """A script is loaded only for its definitions, even if it has no `__main__` guard."""
    if _loading.get():
        raise _StartsARun


def _find(name: str, file: str | None) -> Any:
    module, _, path = name.partition(":")
    try:
        if "<" in name or (module == "__main__" and file is None):
            raise LookupError("it was not defined at the top level of a file")
        return functools.reduce(getattr, path.split("."), _module(module, file))
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot load {name}: {describe_error(error)}") from None


def _module(name: str, file: str | None) -> ModuleType:
    loaded = sys.modules.get(name)
    if file is None or (loaded and getattr(loaded, "__file__", None) == file):
        return loaded or importlib.import_module(name)
    if Path(file).exists() and (name == "__main__" or "." not in name):
        return _script(name, file)
    if name == "__main__":
        raise FileNotFoundError(f"{file} has moved")
    return importlib.import_module(name)


@functools.cache
def _script(name: str, file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_flashevolve_{len(sys.modules)}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["__loaded_as__"] = name
    sys.path.append(str(Path(file).parent))  # for its own imports
    token = _loading.set(True)
    try:
        spec.loader.exec_module(module)
    except _StartsARun:
        pass
    finally:
        _loading.reset(token)
    return module

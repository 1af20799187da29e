"""Describes a workflow as plain data, and builds it again from that.

An attrs or dataclass value is described by its class and fields. Anything else is code, of which
only the name is kept; it is imported if it is ever called.

    {"@type": "module:Class", "@file": path, ...}  a class, with no file if it is installed
    {"@type": id, ...}                             one of ours, whose id lasts when it moves
    {"@location": true, "@file": path}             a path that may differ on resume
    {"@code": "module:name", "@file": path}        a function or a class
    {"@code": "<Type>"}                            any other object, which cannot be rebuilt

`@tuple`, `@set`, `@pairs`, `@path` and `@float` mark a tuple, a set, a mapping with other keys than
text, a path, and NaN or infinity.
"""

from __future__ import annotations

import enum
import inspect
import operator
import reprlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from flashevolve._util.diagnostics import describe_error
from flashevolve.errors import ConfigError
from flashevolve.log import upgrade
from flashevolve.log.loading import file_of, find, moved_file, name_of
from flashevolve.values import Json, fields_of, first_difference, plain

USER_CODE = {"flashevolve.user_code": True}
"""Field metadata: never look inside this value, even if it is an attrs or dataclass instance."""

LOCATION = {"flashevolve.location": True}
"""Field metadata: this `Path` may change on resume, and is looked for if the project has moved."""


def describe(value: object) -> Json:
    if (fields := _fields(value)) is not None:
        kind = type(value)
        return {"@type": name_of(kind), **_source(kind), **fields}
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("@") for key in value):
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
    if isinstance(value, float) and isinstance(plain(value), str):
        return {"@float": plain(value)}
    opaque = not isinstance(value, str) and plain(value) == f"<{type(value).__name__}>"
    return _code(value) if opaque else plain(value)


def _fields(value: object) -> dict[str, Json] | None:
    """Describe the arguments from which the value's class makes it again."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return {"value": describe(value.value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {name: describe(each) for name, each in value._asdict().items()}
    if (fields := fields_of(value)) is None:
        return None
    marks = {field.name: field.metadata for field in attrs.fields(kind)} if attrs.has(kind) else {}
    return {name: _field(each, marks.get(name)) for name, each in fields.items()}


def _field(value: object, metadata: object) -> Json:
    if metadata == LOCATION and isinstance(value, Path):
        return {"@location": True, "@file": str(value)}
    return _code(value) if metadata == USER_CODE else describe(value)


def _code(value: Any) -> Json:
    if value is None or isinstance(value, Code):
        return value and value.described
    owner = getattr(value, "__self__", None)  # a built-in function is bound to its module
    named = hasattr(value, "__qualname__") and getattr(value, "__module__", None)
    if named and (owner is None or inspect.ismodule(owner)):
        return {"@code": name_of(value), **_source(value)}
    return {"@code": f"<{type(value).__name__}>"}


def _source(thing: Any) -> dict[str, Json]:
    return {"@file": file} if (file := file_of(thing)) else {}


def rebuild(described: Json) -> Any:
    """Build a value from its description. Raises `ConfigError` if a class cannot be imported."""
    match described:
        case list():
            return [rebuild(each) for each in described]
        case {"@type": _}:
            return _instance(upgrade.migrated(described))
        case {"@code": _}:
            return Code(described)
        case {"@pairs": pairs}:
            return dict(rebuild(pairs))
        case {"@tuple": members}:
            return tuple(rebuild(members))
        case {"@set": members}:
            return frozenset(rebuild(members))
        case {"@path": path} | {"@location": _, "@file": path}:
            return Path(path)
        case {"@float": text}:
            return float(text)
        case dict():
            return {key: rebuild(each) for key, each in described.items()}
    return described


def _instance(described: Json) -> Any:
    kind = find(described["@type"], described.get("@file"), prefer_imported=True)
    marks = ("__attrs_attrs__", "__dataclass_fields__", "_asdict", "__members__")
    if not isinstance(kind, type) or not any(hasattr(kind, mark) for mark in marks):
        raise ConfigError(f"{described['@type']} is no longer an attrs class or a dataclass")
    aliases = {f.name: f.alias for f in attrs.fields(kind)} if attrs.has(kind) else {}
    fields = {aliases.get(k, k): rebuild(v) for k, v in described.items() if k[0] != "@"}
    try:
        return kind(**fields)
    except Exception as error:
        raise ConfigError(
            f"{described['@type']} no longer takes its recorded fields: {describe_error(error)}"
        ) from None


class Code:
    """Stands in for user code. Replay never calls it, so the code need not exist."""

    def __init__(self, described: Json) -> None:
        self.described = described

    def load(self) -> Any:
        return find(self.described["@code"], self.described.get("@file"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)

    def __getattr__(self, name: str) -> Code:
        if name.startswith("_"):
            raise AttributeError(name)
        return Code({**self.described, "@code": f"{self.described['@code']}.{name}"})


def code_in(described: Json) -> Iterator[Code]:
    return (Code(each) for each in _objects_in(described) if "@code" in each)


def types_in(described: Json) -> Iterator[str]:
    return (each["@type"] for each in _objects_in(described) if "@type" in each)


def _objects_in(described: Json) -> Iterator[dict[str, Json]]:
    if isinstance(described, dict):
        yield described
    if isinstance(described, dict | list):
        for each in described.values() if isinstance(described, dict) else described:
            yield from _objects_in(each)


def relocated(described: Json, run_dir: Path) -> Json:
    """Point a description at the files of its code, if they have moved along with the run."""
    if isinstance(described, list):
        return [relocated(each, run_dir) for each in described]
    if not isinstance(described, dict):
        return described
    return {
        key: moved_file(each, run_dir) if key == "@file" else relocated(each, run_dir)
        for key, each in described.items()
    }


def difference(recorded: Json, given: Json, inputs: Collection[str] = ()) -> str | None:
    """Name the first setting that differs. Code is not compared, so that it can be mended.

    Numbers are often worked out from the data, so the `inputs` and other data are compared first.
    """
    recorded = upgrade.migrated(recorded) if "@type" in recorded else recorded
    shared = [name for name in recorded if name in given]  # a class may have gained fields
    shared.sort(key=lambda x: (x not in ("@type", *inputs), isinstance(recorded[x], int | float)))
    old, new = ({name: _comparable(each[name]) for name in shared} for each in (recorded, given))
    old, new = _without_added_fields(new, old), _without_added_fields(old, new)
    if (found := first_difference(old, new)) is None:
        return None
    where, was, now = found
    where = where.replace(".@type", "").replace("@type", "the workflow")
    if isinstance(was, list) and isinstance(now, list):
        return f"{where} had {len(was)} entries and now has {len(now)}"
    short = reprlib.Repr()
    short.maxstring = 100
    return f"{where} was {short.repr(was)} and is now {short.repr(now)}"


def _without_added_fields(old: Json, new: Json) -> Json:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_without_added_fields, old, new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    alike = "@type" in old and old["@type"] == new.get("@type")
    kept = (key for key in new if key in old or not alike)
    return {key: _without_added_fields(old.get(key), new[key]) for key in kept}


def _comparable(described: Json) -> Json:
    match described:
        case {"@code": _}:
            return "<your code>"
        case {"@tuple": members} | [*members]:
            return [_comparable(each) for each in members]
        case dict():
            fields = upgrade.migrated(described) if "@type" in described else described
            return {key: _comparable(each) for key, each in fields.items() if key != "@file"}
    return described


def as_recorded(value: Any, recorded: Json, lost: list[str]) -> Any:
    """Return the value with each field that the log lacks at its default, as replay will have it.

    The names of the settings that this changes are added to `lost`.
    """
    match recorded:
        case {"@type": _} if attrs.has(type(value)):
            return _with_recorded_fields(value, upgrade.migrated(recorded), lost)
        case {"@tuple": held} | [*held] if type(value) in (list, tuple) and len(value) == len(held):
            members = [as_recorded(*pair, lost) for pair in zip(value, held, strict=True)]
            return value if all(map(operator.is_, members, value)) else type(value)(members)
        case dict() if type(value) is dict:
            named = {key: as_recorded(each, recorded.get(key), lost) for key, each in value.items()}
            return value if all(map(operator.is_, named.values(), value.values())) else named
    return value


def _with_recorded_fields(value: Any, recorded: Json, lost: list[str]) -> Any:
    fields = [field for field in attrs.fields(type(value)) if field.init]
    kept = {
        field: as_recorded(getattr(value, field.name), recorded.get(field.name), lost)
        for field in fields
        if field.name in recorded or field.default is attrs.NOTHING
    }
    if all(field in kept and kept[field] is getattr(value, field.name) for field in fields):
        return value
    earlier = type(value)(**{field.alias: each for field, each in kept.items()})
    added = (field.name for field in fields if field not in kept)
    lost += [name for name in added if getattr(earlier, name) != getattr(value, name)]
    return earlier

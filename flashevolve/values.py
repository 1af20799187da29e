"""Turns values into plain data, the only kind that enters the log."""

from __future__ import annotations

import dataclasses
import enum
import json
import marshal
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

import attrs

from flashevolve.errors import ConfigError

Json: TypeAlias = Any
Validator: TypeAlias = Callable[[Any, "attrs.Attribute[Any]", Any], None]
K = TypeVar("K")
V = TypeVar("V")

_ATOMS = frozenset([str, bool, type(None)])
_MAX_DEPTH = 64
_MAX_BITS = 14_000  # Python refuses to write an integer of more than 4,300 digits


class FrozenMap(dict[K, V]):
    """A hashable dict that cannot change. Use `{**old, key: value}` for an altered copy."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is immutable; build a new one with {**old, key: value}")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


def must_be(expected: str, holds: Callable[[Any], object]) -> Validator:
    """Make an attrs validator, whose error names the field, what is expected and what arrived."""

    def check(_: object, field: attrs.Attribute[Any], value: object) -> None:
        if not holds(value):
            raise ConfigError(f"{field.name} must be {expected}, got {value!r}")

    return check


def at_least(floor: int) -> Validator:
    """Make a validator for counts. The log's reader expects an integer wherever one goes."""
    return must_be(f"a whole number, {floor} or more", lambda x: isinstance(x, int) and x >= floor)


def fields_of(value: object) -> dict[str, Any] | None:
    """Return the constructor's fields of an attrs or dataclass instance, by attribute name."""
    kind = type(value)
    if attrs.has(kind):
        return {
            field.name: getattr(value, field.name) for field in attrs.fields(kind) if field.init
        }
    if dataclasses.is_dataclass(kind):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init}
    return None


def text_or_json(value: Json) -> str:
    """Return a text as it is, and any other plain value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def plain(value: Any, _within: tuple[int, ...] = ()) -> Json:
    """Copy `value` as it would come back from JSON.

    NaN and infinities become strings. An object with no plain form becomes its type's name,
    never its repr, which may hold an address or a key.
    """
    # Every request passes through here, so the common cases come first and save their calls.
    kind = type(value)
    if kind in _ATOMS:
        return value
    if (kind is int and value.bit_length() < _MAX_BITS) or (kind is float and math.isfinite(value)):
        return value
    if kind is not dict and kind is not list:
        return _plain_other(value, _within)
    if id(value) in _within or len(_within) > _MAX_DEPTH:
        return "<nested>"
    within = (*_within, id(value))
    if kind is list:
        return [each if type(each) in _ATOMS else plain(each, within) for each in value]
    return {
        key if type(key) is str else str(plain(key)): (
            each if type(each) in _ATOMS else plain(each, within)
        )
        for key, each in value.items()
    }


def _plain_other(value: Any, within: tuple[int, ...]) -> Json:
    if isinstance(value, enum.Enum):
        return plain(value.value, within)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Integral):
        return int(value) if int(value).bit_length() < _MAX_BITS else "<int>"
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if id(value) in within or len(within) > _MAX_DEPTH:
        return "<nested>"
    return _plain_object(value, (*within, id(value)))


def _plain_object(value: Any, within: tuple[int, ...]) -> Json:
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(each, within) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each, within) for each in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(each, within) for each in value), key=repr)
    if (fields := fields_of(value)) is not None:
        return {name: plain(each, within) for name, each in fields.items()}
    if hasattr(type(value), "tolist"):  # numpy and torch
        return plain(value.tolist(), within)
    return f"<{type(value).__name__}>"


def copied(value: Json) -> Json:
    """Copy what is plain already, several times faster than `plain`."""
    return marshal.loads(marshal.dumps(value))


def first_difference(old: Json, new: Json, path: str = "") -> tuple[str, Json, Json] | None:
    """Return where two plain values first differ, such as `rows[3].answer`, and both sides."""
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        pairs = [(f"{path}.{key}".lstrip("."), old[key], new[key]) for key in old]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = [(f"{path}[{index}]", each, new[index]) for index, each in enumerate(old)]
    else:
        return path, old, new
    return next(filter(None, (first_difference(a, b, where) for where, a, b in pairs)))

"""Stores values compactly: long texts by what they share, and whole states as lines of JSON.

A text is told as *parts* of an earlier one: `[start, end]` to copy, or a string to insert. The log
writes the parts, and memory holds a `Packed`.

In a state, each container is a node `[kind, *children]`, and a child is an atom or `[n]`, an
earlier node. A mapping's first child is its keys. Only the attrs classes that the caller lists are
made, field by field, so no code is imported or run.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from flashevolve.values import FrozenMap

# Long, similar texts


LONG = 4096

Part: TypeAlias = str | Sequence[int]
_Slice: TypeAlias = tuple[str, int, int]

_RECENT = 8
_PROBE, _LEAST_COPY = 48, 96
_NEAR, _LOST = 8192, 1024  # how far ahead to look in the base, until so much has not been found
_MAX_SEARCHES, _MAX_SCANS = 2000, 32  # a scan searches the whole base
_MAX_SLICES = 1024


@attrs.frozen(eq=False)
class Packed:
    """A text as slices of strings that it shares with others."""

    slices: tuple[_Slice, ...]


Stored: TypeAlias = str | Packed


def utf8(text: str) -> bytes:
    """Encode a text for hashing, alike before and after JSON has paired its surrogates."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        paired = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return paired.encode(errors="surrogatepass")


def text_of(stored: Stored) -> str:
    return stored if isinstance(stored, str) else _joined(stored)


@functools.lru_cache(_RECENT)
def _joined(packed: Packed) -> str:
    return "".join([source[start:end] for source, start, end in packed.slices])


def patched(base: Stored, parts: Iterable[Part]) -> Stored:
    """Return the text that the parts make of `base`."""
    old = ((base, 0, len(base)),) if isinstance(base, str) else base.slices
    ends = list(itertools.accumulate([end - start for _, start, end in old]))
    slices: list[_Slice] = []
    for part in parts:
        slices += [(part, 0, len(part))] if isinstance(part, str) else _cut(old, ends, *part)
    packed = Packed(tuple(slices))
    return packed if len(slices) <= _MAX_SLICES else text_of(packed)


def _cut(slices: Sequence[_Slice], ends: Sequence[int], start: int, end: int) -> list[_Slice]:
    if not 0 <= start < end <= ends[-1]:
        raise ValueError(f"a text of {ends[-1]} characters has no part from {start} to {end}")
    first, last = bisect.bisect_right(ends, start), bisect.bisect_left(ends, end)
    cut = list(slices[first : last + 1])
    source, _, stop = cut[0]
    cut[0] = source, stop - (ends[first] - start), stop
    source, begin, stop = cut[-1]
    cut[-1] = source, begin, stop - (ends[last] - end)
    return cut


@attrs.define
class Recent:
    """The last few long texts, each with the form in which its owner keeps it."""

    forms: dict[str, Any] = attrs.Factory(dict)

    def form(self, text: str, make: Callable[[Any, list[Part] | None], Any]) -> Any:
        """Return a text's form. A new one's is `make(a similar form or None, parts or None)`."""
        if (form := self.forms.pop(text, None)) is None:
            base = self._nearest(text)
            parts = _parts(text, base) if base else None
            # JSON joins surrogates into pairs, which would move the parts. So no base has any.
            if not all(_is_unicode(new) for new in parts or [text] if isinstance(new, str)):
                return make(None, None)
            form = make(self.forms[base] if parts else None, parts)
            if len(self.forms) >= _RECENT:
                del self.forms[next(iter(self.forms))]
        self.forms[text] = form
        return form

    def pack(self, text: str) -> Stored:
        if len(text) < LONG:
            return text
        stored: Stored = self.form(
            text, lambda base, parts: patched(base, parts) if parts else text
        )
        return stored

    def _nearest(self, text: str) -> str:
        places = (len(text) * eighths // 8 for eighths in (1, 3, 5, 7))
        probes = [text[at : at + 2 * _PROBE] for at in places]
        nearest, most = "", 1
        for base in reversed(self.forms):
            if (found := sum(probe in base for probe in probes)) == len(probes):
                return base
            if found > most:
                nearest, most = base, found
        return nearest


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _parts(text: str, base: str) -> list[Part] | None:
    """Express a text as parts of `base`, or return None unless most of it is found there."""
    parts: list[Part] = []
    done = at = follows = scans = copied = 0
    for _ in range(_MAX_SEARCHES):
        if len(probe := text[at : at + _PROBE]) < _PROBE or scans > _MAX_SCANS:
            break
        found = base.find(probe, follows, follows + _NEAR)
        if found < 0 and at - done > _LOST:
            found, scans = base.find(probe), scans + 1
        start, end = _match(text, at, done, base, found) if found >= 0 else (at, at)
        if end - start < _LEAST_COPY:
            at += _PROBE + (at - done) // 2
            continue
        follows = found + end - at
        parts += [text[done:start], (found + start - at, follows)]
        done, at, copied = end, end + _PROBE, copied + end - start
    return [part for part in (*parts, text[done:]) if part] if 2 * copied > len(text) else None


def _match(text: str, at: int, floor: int, base: str, found: int) -> tuple[int, int]:
    """Find the stretch of `text` around `at`, from `floor` on, that `base` has around `found`."""

    def same(start: int, end: int) -> bool:
        return base.startswith(text[at + start : at + end], found + start)

    back = _reach(lambda near, far: same(-far, -near), min(at - floor, found))
    return at - back, at + _reach(same, len(text) - at)


def _reach(same: Callable[[int, int], bool], limit: int) -> int:
    """Measure how far two texts agree, by steps that double and then halve."""
    length, step = 0, 64
    while length + step <= limit and same(length, length + step):
        length, step = length + step, 2 * step
    while step := step // 2:
        if length + step <= limit and same(length, length + step):
            length += step
    return length


# States as lines of JSON


STORED_AS = "flashevolve.stored_as"
"""Field metadata: the attribute that has the field's value as it is held."""

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, FrozenMap, Counter)}
_ATOMS = frozenset([float, bool, type(None)])
_SHARED_LENGTH, _MAX_BITS = 128, 64
_LINE_WEIGHT = 2000


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Flattener:
    def __init__(self) -> None:
        self._references: dict[int, int] = {}
        self._held: list[object] = []  # so that no id is used twice
        self._keys: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._fields: dict[type, list[str]] = {}
        self._lines: list[bytes] = []
        self._nodes: list[list[Any]] = []
        self._weight = 0

    def flatten(self, values: Iterable[object], classes: Iterable[type]) -> list[bytes]:
        """Encode values, sharing nodes with earlier calls. Other classes raise `TypeError`."""
        for kind in classes:
            fields = attrs.fields(kind)
            self._fields[kind] = [field.metadata.get(STORED_AS, field.name) for field in fields]
        self._child([*values])
        self._end_line()
        lines, self._lines = self._lines, []
        return lines

    def _child(self, value: Any) -> Any:
        kind = type(value)
        if (
            kind in _ATOMS
            or (kind is int and value.bit_length() <= _MAX_BITS)
            or (kind is str and len(value) < _SHARED_LENGTH)
        ):
            return value
        if (reference := self._references.get(id(value))) is None:
            node = self._node(value, kind)
            self._nodes.append(node)
            reference = self._references[id(value)] = len(self._held)
            self._held.append(value)
            self._weight += len(value) // 64 if kind is str else len(node)
            if self._weight > _LINE_WEIGHT:
                self._end_line()
        return [reference]

    def _node(self, value: Any, kind: type) -> list[Any]:
        name = kind.__name__
        if kind is str or kind is int:
            return [name, value if kind is str else hex(value)]
        if _SEQUENCES.get(name) is kind:
            return [name, *map(self._child, value)]
        if _MAPPINGS.get(name) is kind:
            keys, values = tuple(value), value.values()
            if set(map(type, keys)) <= {int, str}:  # a large pool's members have the same rows
                keys = self._keys.setdefault(keys, keys)
            atoms = set(map(type, values)) <= _ATOMS
            return [name, self._child(keys), *(values if atoms else map(self._child, values))]
        if kind in self._fields:
            return [_name(kind), *(self._child(getattr(value, at)) for at in self._fields[kind])]
        raise TypeError(f"{_name(kind)} is not among the listed classes")

    def _end_line(self) -> None:
        self._lines.append(json.dumps(self._nodes, separators=(",", ":")).encode() + b"\n")
        self._nodes, self._weight = [], 0
        time.sleep(0)  # lets the event loop's thread have the interpreter


class Unflattener:
    def __init__(self) -> None:
        self._values: list[Any] = []
        self._classes: dict[str, tuple[type, list[str]]] = {}

    def values(self, lines: Iterable[bytes], classes: Iterable[type]) -> Any:
        """Decode what was given to one call of `flatten`."""
        for kind in classes:
            self._classes[_name(kind)] = kind, [field.name for field in attrs.fields(kind)]
        values = self._values
        for line in lines:
            for name, *children in json.loads(line):
                found = [values[each[0]] if type(each) is list else each for each in children]
                values.append(self._value(name, found))
        return values[-1]

    def _value(self, name: str, children: list[Any]) -> Any:
        if name in _SEQUENCES:
            return _SEQUENCES[name](children)
        if name in _MAPPINGS:
            mapping = dict(zip(children[0], children[1:], strict=True))
            return _MAPPINGS[name](mapping)
        if name in ("str", "int"):
            return children[0] if name == "str" else int(children[0], 16)
        kind, fields = self._classes[name]
        value: object = object.__new__(kind)
        for field, child in zip(fields, children, strict=True):
            object.__setattr__(value, field, child)
        return value

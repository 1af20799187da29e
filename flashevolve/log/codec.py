"""Turns records into lines and back, without I/O. docs/reference/log.md describes the format.

A long text has a name of 24 hex digits, and is written in one of these ways:

    {"$": NAME, "=": "text"}                         at its first use in a segment
    {"$": NAME, "^": BASE, "=": [[0, 5000], "new"]}  in parts: a pair copies code points of BASE
    {"$": NAME}                                      at a later use

A user's own object that has a `$` key is written as pairs: {"$": null, "=": [["$", 1]]}.
"""

from __future__ import annotations

import codecs
import functools
import hashlib
import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import cattrs

from flashevolve import events
from flashevolve._util.packing import LONG, Part, Recent, Stored, patched, text_of, utf8
from flashevolve.errors import LogDamaged, LogTooNew
from flashevolve.events import Event, stamp
from flashevolve.items import Work
from flashevolve.values import Json

FORMAT = 5
"""2 added `Amended`, segments and differences, 3 `Unrecorded`, 4 `Upgraded`, `Closing` and
`Began.release`, and 5 `at`, `Unpaused`, `Hinted`, `Vetoed` and `Withdrawn`."""

_HEADERS = [b'{"flashevolve":"log","format":%d}\n' % number for number in range(1, FORMAT + 1)]
HEADER = _HEADERS[-1]

SEGMENT_RECORDS, SEGMENT_CHARACTERS = 20_000, 64 << 20
"""A segment ends at either. No text is shared across its end, so a reader may start there."""

_SCALARS = frozenset([int, float, bool, type(None)])
_SHARED_LENGTH = 128  # shorter texts cost less than a reference saves
_BODY = len(b'{"crc":"00000000",')
_SEGMENT_END = b',"ends_chapter":true}'
_NOT_WRITTEN = ("Event", "Effect", "Call", "Ended", "Failure")
_TYPES: dict[str, type[Event]] = {
    name: getattr(events, name) for name in events.__all__ if name not in _NOT_WRITTEN
}

_converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)
_converter.register_unstructure_hook_func(lambda kind: kind is Any, lambda value: value)
_converter.register_structure_hook(int | Literal["this"] | None, lambda value, _: value)
_structure_work = _converter.get_structure_hook(Work)
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_loads = json.JSONDecoder(parse_constant=_refuse).raw_decode  # faster, for lines with no "$"


@_converter.register_structure_hook
def _work(fields: Json, _: object) -> Work:
    """Build `Work` without copying its data, which is plain already."""
    work: Work = _structure_work({**fields, "data": None}, Work)
    object.__setattr__(work, "data", fields.get("data"))
    return work


def as_json(event: Event) -> dict[str, Json]:
    return {"type": type(event).__name__, **_converter.unstructure(event)}


def from_json(fields: Json) -> Event:
    return _reader(fields["type"])(fields)


class Outline(NamedTuple):
    """A record as it is written. Its long texts are only named, so it needs no earlier line."""

    number: int
    wall_time: float | None
    events: list[dict[str, Json]]


def outline_of(line: bytes) -> Outline | None:
    """Read one line by itself, or return None if it is not a whole record."""
    if not _checks(line := line.rstrip(b"\0").strip()):
        return None
    try:
        raw = json.loads(line)
        events = [{**each, "type": each["type"]} for each in raw["events"]]
        return Outline(int(raw["n"]), _wall_time(raw), events)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _wall_time(raw: Json) -> float | None:
    if "at" in raw and not 0 <= raw["at"] < 1e11:  # beyond the last year that a date can have
        raise ValueError(f"{raw['at']} is not a time")
    return float(raw["at"]) if "at" in raw else None


class Place(NamedTuple):
    """A position in a log, as the bytes, lines and records that come before it."""

    offset: int
    lines: int
    records: int


class Encoder:
    """Writes each long text once in a segment. It carries on from where a decoder has got to."""

    def __init__(self, after: Decoder | None = None) -> None:
        self._known = set(after.texts if after else ())
        self._records, self._characters = after.segment if after else (0, 0)
        self._recent = Recent()

    @property
    def between_segments(self) -> bool:
        return not self._records

    def encode(self, record: Sequence[Event], wall_time: float | None = None) -> bytes:
        fields: dict[str, Json] = {"n": record[0].record, "t": record[0].time}
        if wall_time is not None:
            fields["at"] = round(wall_time, 3)
        fields["events"] = [self._share(as_json(event)) for event in record]
        self._records += 1
        if self._records >= SEGMENT_RECORDS or self._characters >= SEGMENT_CHARACTERS:
            fields["ends_chapter"] = True  # the name that format 2 gave a segment
            self._known, self._records, self._characters, self._recent = set(), 0, 0, Recent()
        body = (_dumps(fields) if record[0].record else _in_pieces(fields, 4))[1:].encode()
        return b'{"crc":"%08x",%b\n' % (zlib.crc32(body), body)

    def _share(self, value: Json) -> Json:
        if type(value) in _SCALARS:  # most of every record, so they come first
            return value
        if isinstance(value, str):
            return value if len(value) < _SHARED_LENGTH else self._refer(value)
        if isinstance(value, dict):
            shared = {key: self._share(each) for key, each in value.items()}
            return {"$": None, "=": list(shared.items())} if "$" in shared else shared
        if isinstance(value, list | tuple):
            return [self._share(each) for each in value]
        return value

    def _refer(self, text: str) -> Json:
        if len(text) < LONG:
            return self._define(text, None, None)
        written: dict[str, Json] = {}

        def define(base: str | None, parts: list[Part] | None) -> Json:
            written.update(self._define(text, base, parts))
            return written["$"]

        name = self._recent.form(text, define)
        return written or {"$": name}

    def _define(self, text: str, base: str | None, parts: list[Part] | None) -> dict[str, Json]:
        named = _dumps([base, parts]).encode() + b"\xff" if parts else utf8(text)
        name = hashlib.blake2b(named, digest_size=12).hexdigest()
        if name in self._known:
            return {"$": name}
        self._known.add(name)
        self._characters += _weight(text, parts)
        return {"$": name, "^": base, "=": parts} if parts else {"$": name, "=": text}


def _in_pieces(value: Json, depth: int) -> str:
    """Write JSON in small pieces, since no other thread runs during one `_dumps`."""
    if depth and isinstance(value, list):
        return f"[{','.join(_in_pieces(each, depth - 1) for each in value)}]"
    if depth and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        pairs = (f"{_dumps(key)}:{_in_pieces(each, depth - 1)}" for key, each in value.items())
        return f"{{{','.join(pairs)}}}"
    return _dumps(value)


def _weight(text: str, parts: Sequence[Part] | None) -> int:
    """Estimate what a reader spends on a text, in characters held or read."""
    if not parts:
        return len(text)
    return len(text) // 16 + sum(len(part) for part in parts if isinstance(part, str))


class Decoder:
    """Takes a log's bytes in pieces of any size, and yields its whole records.

    `intact` is the length of what has been understood. Bytes past it are a record that is still
    being written, or one that was torn. `start` is the end of a segment, to read on from.

    `wall_time` is that of the last record. No event holds it, so no decision can depend on it.
    """

    def __init__(self, name: str = "the log", start: Place | None = None) -> None:
        self.name = name
        self.texts: dict[str, Stored] = {}
        self.intact, self._lines, self.records = start or (0, 0, 0)
        self._segment_began, self._characters = self.records, 0
        self.format = FORMAT if start else None
        self.wall_time: float | None = None
        self._pending = bytearray()
        self._loads = json.JSONDecoder(object_hook=self._expand, parse_constant=_refuse).raw_decode

    @property
    def place(self) -> Place:
        return Place(self.intact, self._lines, self.records)

    @property
    def segment_start(self) -> Place | None:
        """The place, if the last record ended a segment."""
        return self.place if self._segment_began == self.records else None

    @property
    def segment(self) -> tuple[int, int]:
        """The records and the characters of text in this segment so far."""
        return self.records - self._segment_began, self._characters

    def feed(self, data: bytes) -> Iterator[list[Event]]:
        self._pending += data
        if b"\n" not in data:  # a line may be many pieces long
            return
        *lines, rest = bytes(self._pending).split(b"\n")
        self._pending = bytearray(rest)
        for line in lines:
            record = self._line(line.strip())
            self._lines += 1
            self.intact += len(line) + 1
            if record:
                yield record

    def skip(self, lines: Iterable[bytes], until: int) -> None:
        """Pass over whole lines up to record number `until`, reading only the texts that last."""
        defining: list[bytes] = []
        for whole in itertools.takewhile(lambda _: self.records < until, lines):
            if (line := whole.strip()) and self.format:
                if not _checks(line):
                    raise self._damaged("fails its checksum")
                self.records += 1
                if line.endswith(_SEGMENT_END):
                    defining, self._segment_began = [], self.records
                elif b'"=":' in line:
                    defining.append(line)
            elif line:
                self._header(line)
            self._lines += 1
            self.intact += len(whole)
        for line in defining:
            self._loads(line.decode())

    def finish(self) -> Iterator[list[Event]]:
        """Yield a last record that lacks only its line break. Feed from `intact` on afterwards."""
        rest, self._pending = bytes(self._pending), bytearray()
        line = rest.rstrip(b"\0").rstrip()  # a power cut can leave zeros
        if not self.format:
            if not any(each.startswith(line.removeprefix(codecs.BOM_UTF8)) for each in _HEADERS):
                raise self._not_a_log()
        elif _checks(line):  # an editor or a crash may take only the line break
            record = self._record(line)
            self.intact += len(line)
            yield record

    def rewind(self) -> int:
        """Forget the bytes past `intact`, since a resume may replace them, and return it."""
        self._pending = bytearray()
        return self.intact

    def _line(self, line: bytes) -> list[Event] | None:
        if line and self.format:
            return self._record(line)
        if line:
            self._header(line)
        return None

    def _header(self, line: bytes) -> None:
        try:
            header = json.loads(line.decode("utf-8-sig"))
            newer = header["flashevolve"] == "log" and header["format"] > FORMAT
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._not_a_log() from None
        if newer:
            raise LogTooNew(
                f"{self.name} has format {header['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade flashevolve to open it."
            )
        if header not in map(json.loads, _HEADERS):
            raise self._not_a_log()
        self.format = header["format"]

    def _record(self, line: bytes) -> list[Event]:
        if not _checks(line):
            raise self._damaged("fails its checksum")
        try:
            raw, end = (self._loads if b'"$"' in line else _loads)(text := line.decode())
            number, time = raw["n"], float(raw["t"])
            record, self.wall_time = list(map(from_json, raw["events"])), _wall_time(raw)
        except Exception as error:  # cattrs passes on whatever a field's type raises
            raise self._damaged(f"is not a record ({type(error).__name__}: {error})") from None
        if not record or end < len(text) or not 0 <= time < math.inf:
            raise self._damaged("is not a record")
        if number != self.records:
            raise self._damaged(f"holds record {number!r} where {self.records} belongs")
        for event in record:
            stamp(event, self.records, time)
        self.records += 1
        if raw.get("ends_chapter"):
            self.texts, self._segment_began, self._characters = {}, self.records, 0
        return record

    def _expand(self, value: dict[str, Json]) -> Json:
        if "$" not in value:
            return value
        if value["$"] is None:
            return dict(value["="])
        if "=" not in value:
            return text_of(self.texts[value["$"]])
        parts = value["="] if "^" in value else None
        stored = patched(self.texts[value["^"]], parts) if parts else value["="]
        self.texts[value["$"]], text = stored, text_of(stored)
        self._characters += _weight(text, parts)
        return text

    def _not_a_log(self) -> LogDamaged:
        return LogDamaged(
            f"{self.name} does not start with a FlashEvolve header. If it is a run's log, restore "
            "it from a copy, as UTF-8; if not, choose another run folder."
        )

    def _damaged(self, how: str) -> LogDamaged:
        return LogDamaged(
            f"{self.name}, line {self._lines + 1}, {how}. Nothing was changed. Restore the file "
            f"from a copy, or put its first {self._lines} lines in a new folder under the same "
            "name and resume that."
        )


@functools.cache
def _reader(name: str) -> Callable[[Json], Event]:
    kind = _TYPES[name]
    hook = _converter.get_structure_hook(kind)
    return lambda fields: hook(fields, kind)


def _checks(line: bytes) -> bool:
    return line[:_BODY] == b'{"crc":"%08x",' % zlib.crc32(line[_BODY:])

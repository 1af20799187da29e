"""Records to lines and back, without I/O. docs/log.md describes the format."""

from __future__ import annotations

import codecs
import functools
import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import cattrs

from flashevolve import events
from flashevolve.errors import LogDamaged, LogTooNew
from flashevolve.events import Event, stamp
from flashevolve.items import Work
from flashevolve.values import Json

FORMAT = 1
HEADER = b'{"flashevolve":"log","format":%d}\n' % FORMAT

_SHARED_LENGTH = 128  # shorter texts cost less than a reference saves
_BODY = len(b'{"crc":"00000000",')
_NOT_WRITTEN = ("Event", "Effect", "Call", "Ended", "Failure")
_TYPES: dict[str, type[Event]] = {
    name: getattr(events, name) for name in events.__all__ if name not in _NOT_WRITTEN
}

_converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)
_converter.register_unstructure_hook_func(lambda kind: kind is Any, lambda value: value)
_structure_work = _converter.get_structure_hook(Work)
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_loads = json.JSONDecoder(parse_constant=_refuse).raw_decode  # faster, for lines with no "$"


@_converter.register_structure_hook
def _work(fields: Json, _: object) -> Work:
    """Decoded data is plain already, and `Work` would spend as long again on copying it."""
    work: Work = _structure_work({**fields, "data": None}, Work)
    object.__setattr__(work, "data", fields.get("data"))
    return work


def as_json(event: Event) -> dict[str, Json]:
    return {"type": type(event).__name__, **_converter.unstructure(event)}


class Encoder:
    """Writes each long text once. `known` are the hashes of those already in the log."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        self._known = set(known)

    def encode(self, record: Sequence[Event]) -> bytes:
        shared = [self._share(as_json(event)) for event in record]
        body = _dumps({"n": record[0].record, "t": record[0].time, "events": shared})[1:].encode()
        return b'{"crc":"%08x",%b\n' % (zlib.crc32(body), body)

    def _share(self, value: Json) -> Json:
        if isinstance(value, str):
            return value if len(value) < _SHARED_LENGTH else self._refer(value)
        if isinstance(value, dict):
            shared = {key: self._share(each) for key, each in value.items()}
            return {"$": None, "=": list(shared.items())} if "$" in shared else shared
        if isinstance(value, list | tuple):
            return [self._share(each) for each in value]
        return value

    def _refer(self, text: str) -> Json:
        digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
        if digest in self._known:
            return {"$": digest}
        self._known.add(digest)
        return {"$": digest, "=": text}


class Decoder:
    """Takes a log's bytes in pieces of any size, and yields its whole records.

    `intact` is the length of what has been understood. Bytes past it are a record that is still
    being written, or one that was torn.
    """

    def __init__(self, name: str = "the log") -> None:
        self.name = name
        self.texts: dict[str, str] = {}
        self.intact = 0
        self.records = 0
        self._lines = 0
        self._pending = b""
        self._has_header = False
        self._loads = json.JSONDecoder(object_hook=self._expand, parse_constant=_refuse).raw_decode

    def feed(self, data: bytes) -> Iterator[list[Event]]:
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            record = self._line(line.strip())
            self._lines += 1
            self.intact += len(line) + 1
            if record:
                yield record

    def finish(self) -> Iterator[list[Event]]:
        """There are no more bytes for now. The next to be fed are those from `intact` on."""
        rest, self._pending = self._pending, b""
        line = rest.rstrip(b"\0").rstrip()  # a power cut can leave zeros
        if not self._has_header:
            if not HEADER.startswith(line.removeprefix(codecs.BOM_UTF8)):
                raise self._not_a_log()
        elif _checks(line):  # an editor or a crash may take only the line break
            record = self._record(line)
            self.intact += len(line)
            yield record

    def rewind(self) -> int:
        """Forget the bytes past `intact`, since a resume may replace them, and return it."""
        self._pending = b""
        return self.intact

    def _line(self, line: bytes) -> list[Event] | None:
        if line and self._has_header:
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
        if header != json.loads(HEADER):
            raise self._not_a_log()
        self._has_header = True

    def _record(self, line: bytes) -> list[Event]:
        if not _checks(line):
            raise self._damaged("fails its checksum")
        try:
            raw, end = (self._loads if b'"$"' in line else _loads)(text := line.decode())
            number, time = raw["n"], float(raw["t"])
            record = [_reader(each["type"])(each) for each in raw["events"]]
        except Exception as error:  # cattrs passes on whatever a field's type raises
            raise self._damaged(f"is not a record ({type(error).__name__}: {error})") from None
        if not record or end < len(text) or not 0 <= time < math.inf:
            raise self._damaged("is not a record")
        if number != self.records:
            raise self._damaged(f"holds record {number!r} where {self.records} belongs")
        for event in record:
            stamp(event, self.records, time)
        self.records += 1
        return record

    def _expand(self, value: dict[str, Json]) -> Json:
        if "$" not in value:
            return value
        if value["$"] is None:
            return dict(value["="])
        if "=" in value:
            self.texts[value["$"]] = value["="]
        return self.texts[value["$"]]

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

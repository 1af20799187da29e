"""Caches a long run's state at one place in its log, so that a reader can start from there.

The file is a header line and one or two sections. The first has what any reader folds. The second
has the reducer's state, which only the run itself can work out. Each names the code that made it,
and whatever is wrong with the file, the answer is to fold the log instead.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

import attrs

from flashevolve import backend, bad_replies, budget, events, items, pool
from flashevolve._util import packing
from flashevolve._util.diagnostics import describe_error, logger
from flashevolve._util.packing import Flattener, Unflattener
from flashevolve.history import edits, stories
from flashevolve.history.stories import Listing
from flashevolve.ledger import state
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import State
from flashevolve.log.codec import Place
from flashevolve.log.files import File, open_privately
from flashevolve.workflow import Workflow

INDEX_NAME = "index.jsonl"

_EDGE = 1 << 16  # the bytes that a reader compares, at each end of what the index covers
_MODULES = (backend, bad_replies, budget, edits, events, items, packing, pool, state, stories)
_CLASSES = tuple(
    kind
    for module in (*_MODULES, sys.modules[__name__])
    for kind in vars(module).values()
    if isinstance(kind, type) and attrs.has(kind) and kind.__module__ == module.__name__
)
_FOLDING_CODE = (__name__, *(module.__name__ for module in _MODULES))


@attrs.frozen
class Snapshot:
    """A run's state at one place. `reduced` is what `Ledger.reduced` gave, or None."""

    place: Place
    state: State
    listing: Listing
    reduced: Any = None

    @classmethod
    def of(cls, place: Place, state: State, listing: Listing, reduced: Any = None) -> Snapshot:
        """Take a copy that the run cannot change, so that a thread may save it."""
        return cls(place, state.copy(), listing.copy(), reduced)

    @property
    def next_due(self) -> int:
        """The record at which to take the next snapshot. Larger ones are spaced further apart."""
        pool = self.state.pool
        scores = len(pool.members) * len(pool.best.scores)
        return self.place.records + 1 + len(self.listing) // 4 + scores // 100


class Index:
    """Loads and saves snapshots. Given a workflow, it includes the reducer's state."""

    def __init__(self, log: File, workflow: Workflow | None = None) -> None:
        self._log, self._workflow = log, workflow
        self._path = log.path.with_name(INDEX_NAME)
        # Now, since the files may be edited while the run goes on.
        self._code = [[*map(_source_crc, x)] for x in (_FOLDING_CODE, _reducing_code(workflow))]
        self._summed = 0, 0  # an offset in the log, and the CRC of all before it

    def load(self) -> Snapshot | None:
        try:
            with self._path.open("rb") as file:
                return self._read(file)
        except Exception:  # missing, torn, foreign, or made by other code
            return None

    def save(self, snapshot: Snapshot) -> None:
        """Save a snapshot if that is possible. The folder may be read-only, or full."""
        draft = self._path.with_name(f".{INDEX_NAME}.{uuid.uuid4().hex}")
        try:
            for left in self._path.parent.glob(f".{INDEX_NAME}.*"):  # by a kill
                left.unlink()
            with open(draft, "xb", opener=open_privately) as file:
                self._write(file, snapshot)
            draft.replace(self._path)
        except Exception as error:
            logger().info("the index was not saved", cause=describe_error(error))
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _read(self, file: BinaryIO) -> Snapshot | None:
        header, unflattener = json.loads(file.readline()), Unflattener()
        offset, sections = header["offset"], header["sections"]
        if header["edges"] != self._edges(offset):
            return None
        place, *folds = unflattener.values(_section(file, sections[0], self._code[0]), _CLASSES)
        reduced = None
        if (workflow := self._workflow) is not None:
            lines = _section(file, sections[1], self._code[1])
            if header["crc"] != self._crc_until(offset):  # never append to a damaged log
                return None
            [reduced] = unflattener.values(lines, workflow.state_classes or ())
        return Snapshot(Place(*place), folds[0], folds[1], reduced) if place[0] == offset else None

    def _write(self, file: BinaryIO, snapshot: Snapshot) -> None:
        flattener, offset = Flattener(), snapshot.place.offset
        folds = tuple(snapshot.place), snapshot.state, snapshot.listing
        sections = [flattener.flatten(folds, _CLASSES)]
        header: dict[str, Any] = {"flashevolve": "index", "offset": offset}
        if (workflow := self._workflow) is not None and snapshot.reduced is not None:
            with contextlib.suppress(TypeError, RecursionError):  # then a resume folds it all
                sections.append(flattener.flatten([snapshot.reduced], workflow.state_classes or ()))
                header["crc"] = self._crc_until(offset)
        header["edges"] = self._edges(offset)
        header["sections"] = list(map(_label, self._code, sections))
        file.write(json.dumps(header).encode() + b"\n")
        for lines in sections:
            file.writelines(lines)

    def _edges(self, offset: int) -> list[int]:
        starts = 0, max(0, offset - _EDGE)
        return [zlib.crc32(self._log.read(at)[: min(_EDGE, offset)]) for at in starts]

    def _crc_until(self, offset: int) -> int:
        at, crc = self._summed if self._summed[0] <= offset else (0, 0)
        while at < offset and (chunk := self._log.read(at)[: offset - at]):
            at, crc = at + len(chunk), zlib.crc32(chunk, crc)
        self._summed = at, crc
        return crc


def _section(file: BinaryIO, label: Any, code: object) -> list[bytes]:
    lines = [line for _, line in zip(range(label["lines"]), file, strict=False)]
    if _label(code, lines) != label:
        raise ValueError("the section is damaged, or other code made it")
    return lines


def _label(code: object, lines: Sequence[bytes]) -> dict[str, Any]:
    crc = functools.reduce(lambda crc, line: zlib.crc32(line, crc), lines, 0)
    return {"lines": len(lines), "crc": crc, "code": code}


def _reducing_code(workflow: Workflow | None) -> list[str]:
    """List the modules of the workflow and its state, and all that they use of their packages."""
    if workflow is None:
        return []
    kinds = (Ledger, *type(workflow).__mro__[:-1], *(workflow.state_classes or ()))
    found = {kind.__module__ for kind in kinds}
    unread = list(found)
    while unread:
        name = unread.pop()
        used = {x for x in _used_by(name) if x.partition(".")[0] == name.partition(".")[0]}
        unread += used - found
        found |= used
    return sorted(found)


@functools.cache
def _used_by(module: str) -> set[str]:
    names = getattr(sys.modules.get(module), "__dict__", {})
    # What a package holds depends on what else has been imported.
    values = () if "__path__" in names else list(names.values())
    code = (each for each in values if isinstance(each, type | FunctionType | ModuleType))
    return {
        each.__name__ if isinstance(each, ModuleType) else str(each.__module__) for each in code
    }


@functools.cache
def _source_crc(module: str) -> int | str:
    """Return a module's checksum. Code with no file matches only within its process."""
    try:
        return zlib.crc32(Path(sys.modules[module].__file__ or "").read_bytes())
    except (OSError, LookupError, AttributeError):
        return uuid.uuid4().hex

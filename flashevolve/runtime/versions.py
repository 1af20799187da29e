"""Notices that the code behind a score has changed.

A scoring's *version* is a hash of everything that turns a reply into a score: the metric and its
settings, the judge, the user's functions, every file of theirs that those import, and an agent's
project. Scores of different versions are never compared. A new version runs the scoring afresh,
but a request that an earlier one has already put to the same model gets the recorded reply. So a
mended metric needs no task model, and a mended agent pays only for the requests that now differ.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import json
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Protocol, runtime_checkable

import attrs

from flashevolve import events as ev
from flashevolve.log import serialization
from flashevolve.models.model import describe_model
from flashevolve.runtime.job import Job
from flashevolve.values import Json
from flashevolve.workflow import Workflow

JUDGE = "judge"
MAKE_A_MODEL = ("source", "temperature", "thinking", "extra")
SHAPE_REPLIES = (*MAKE_A_MODEL, "max_tokens")

_CONSTANTS = (str, bytes, int, float, type(None))
_ROWS = ("train", "val", "originals")
_NO_PART_OF_SCORING = {*attrs.fields_dict(Workflow), "first_batch", "baseline_prompt"}
_INSTALLED = {"site-packages", "dist-packages"}


@runtime_checkable
class Fingerprinted(Protocol):
    """A part of a task whose behaviour is in files that Python does not import."""

    def fingerprint(self) -> str:
        """Return a hash of those files' contents."""


def version_of(job: Job) -> str:
    """Return the version of the code by which a job scores rows."""
    parts: list[object] = [ev.RELEASE]
    if model := job.models.get(JUDGE):
        parts.append(replier(describe_model(model)))
        parts += _Walk().through(model.source)
    own = attrs.fields_dict(type(job.workflow)).keys() - _NO_PART_OF_SCORING
    for name in job.workflow.scored_by or sorted(own):
        parts += _Walk().through(getattr(job.workflow, name))
    return digest(parts)


def replier(described: Json) -> list[Json]:
    return [described.get(name) for name in SHAPE_REPLIES]


def digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, default=repr).encode(), digest_size=6).hexdigest()


class _Walk:
    """Yields what the behaviour of a value rests on, which is the same in every process.

    The state of a user's objects is left out, since a cache or a counter changes as they run.
    """

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._files: set[Path] = set()

    def through(self, value: object) -> Iterator[object]:
        if isinstance(value, _CONSTANTS):
            yield value
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        match value:
            case serialization.Code():
                yield from self.through(value.load())
            case functools.partial():
                yield from self._all([value.func, *value.args, *value.keywords.values()])
            case types.MethodType():
                yield from self._all([value.__func__, value.__self__])
            case types.FunctionType():
                yield from self._function(value)
            case types.ModuleType():
                yield from self._module(value.__name__)
            case Path() if value.suffix == ".py":
                yield from self._file(value.absolute())
            case tuple():
                yield from self._all(value)
            case type():
                if _is_users(value.__module__):
                    yield from self._module(value.__module__)
                    yield from self._all(
                        filter(callable, [*vars(value).values(), *value.__bases__])
                    )
            case _:
                yield from self._instance(value)

    def _all(self, values: Iterable[object]) -> Iterator[object]:
        for value in values:
            yield from self.through(value)

    def _instance(self, value: object) -> Iterator[object]:
        kind = type(value)
        if _is_ours(kind.__module__) and attrs.has(kind):
            yield kind.__name__
            if isinstance(value, Fingerprinted):
                yield value.fingerprint()
            for field in (each for each in attrs.fields(kind) if each.name not in _ROWS):
                held = getattr(value, field.name)
                if field.init and field.eq:
                    yield from [held] if _is_data(held) else self.through(held)
        else:
            yield from self.through(kind)
            if _is_users(kind.__module__) or _is_ours(kind.__module__):
                yield from self._all(filter(callable, getattr(value, "__dict__", {}).values()))
            yield from self.through(getattr(value, "__wrapped__", None))

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        """Go by the compiled code too, since a notebook has no file, and a file may be newer."""
        cells = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # it is not set yet
                cells[name] = cell.cell_contents
        if _is_ours(function.__globals__.get("__name__", "")) and hasattr(function, "__wrapped__"):
            yield from self.through(function.__wrapped__)  # a resume loads it without our wrapper
            return
        if not _is_users(function.__module__):  # it may wrap one of theirs
            yield function.__qualname__
            yield from self._module(function.__module__)
            yield from self._all(filter(callable, cells.values()))
            return
        yield from self._file(Path(function.__code__.co_filename).absolute())
        steps = list(_instructions(function.__code__))
        yield [(step.opname, _argument(step)) for step in steps]
        names = {**function.__globals__, **cells}
        changing = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        read = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"))
        yield from self._all(names.get(name) for name in read if name not in changing)
        yield from self._all([function.__defaults__, *(function.__kwdefaults__ or {}).values()])

    def _module(self, name: str | None) -> Iterator[object]:
        file = getattr(sys.modules.get(name or ""), "__file__", None)
        if name and file and not _is_ours(name) and not _is_standard(name):
            yield from self._file(Path(file).absolute())

    def _file(self, path: Path) -> Iterator[object]:
        """Yield a file's hash and those of all that it imports. A library counts by its date."""
        if path in self._files:
            return
        self._files.add(path)
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if _INSTALLED.intersection(path.parts):
                yield path.stat().st_mtime
                return
            yield hashlib.blake2b(source := path.read_bytes()).hexdigest()
            for imported in _imported_files(source, path):
                yield from self._file(imported)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "flashevolve"


def _is_standard(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in sys.stdlib_module_names


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module := module or ""), "__file__", None) or ""
    return not (_is_ours(module) or _is_standard(module) or _INSTALLED & {*Path(file).parts})


def _is_data(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_data, value.values()))
    return (
        all(map(_is_data, value))
        if isinstance(value, list | tuple)
        else isinstance(value, _CONSTANTS)
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _instructions(step.argval) if isinstance(step.argval, types.CodeType) else [step]


def _argument(step: dis.Instruction) -> str:
    value = step.argval
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _imported_files(source: bytes, path: Path) -> Iterator[Path]:
    """Find the files that a module imports anywhere in its code, without importing them."""
    for level, name in _imports_in(source):
        places = [str(path.parents[level - 1])] if level else [str(path.parent), *sys.path]
        if level or not (_is_ours(name) or _is_standard(name)):
            yield from _files_of(name, places)


@functools.lru_cache(maxsize=4096)  # a service starts many runs with the same code
def _imports_in(source: bytes) -> list[tuple[int, str]]:
    """Return the dotted name of each import, after the count of its leading dots."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module or ''}.{each.name}".lstrip(".") for each in node.names)
            found += [(node.level, name) for name in names]
        elif isinstance(node, ast.Import):
            found += [(0, each.name) for each in node.names]
    return found


def _files_of(name: str, places: list[str]) -> Iterator[Path]:
    """Yield the files of a dotted name's packages and module, as far as they exist."""
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, places)) is None:
            return
        if spec.origin:
            yield Path(spec.origin).absolute()
            places = [str(Path(spec.origin).parent)] if spec.submodule_search_locations else []
        else:
            places = [str(Path(place, part)) for place in places]  # a package with no __init__

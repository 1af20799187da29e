"""Keeps a log's bytes in a locked file or in memory, and writes other files safely beside it."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias
from urllib.parse import quote, unquote

from flashevolve._util.text import encodable
from flashevolve.errors import ConfigError, LogDamaged, LogError, LogLocked, LogWriteFailed
from flashevolve.events import Event
from flashevolve.log.codec import FORMAT, HEADER, Decoder, Encoder, Place

Folder: TypeAlias = str | os.PathLike[str]
Clock: TypeAlias = Callable[[], float]

LOG_NAME = "events.jsonl"
CHUNK, _FIRST_CHUNK = 1 << 18, 1 << 12

# Lists the checksums of all that we wrote in a run's folder, and the paths, each after "./".
_WRITTEN = ".written"


class Storage(Protocol):
    name: str

    def read(self, offset: int) -> bytes:
        """Return the next chunk, or nothing at the end. It works after `close` too."""

    def truncate(self, size: int) -> None: ...
    def overwrite(self, offset: int, data: bytes) -> None: ...
    def append(self, data: bytes) -> None: ...
    def close(self) -> None: ...


class Memory:
    name = "the log"

    def __init__(self, data: bytes = b"") -> None:
        self.data = bytearray(data)

    def read(self, offset: int) -> bytes:
        return bytes(self.data[offset : offset + CHUNK])

    def truncate(self, size: int) -> None:
        del self.data[size:]

    def overwrite(self, offset: int, data: bytes) -> None:
        self.data[offset : offset + len(data)] = data

    def append(self, data: bytes) -> None:
        self.data += data

    def close(self) -> None:
        pass


class File:
    """A run folder's log. Anyone may read it; `lock` makes this the one writer."""

    def __init__(self, folder: Folder) -> None:
        self.path = Path(folder).expanduser().absolute() / LOG_NAME
        self.name = str(self.path)
        self._descriptor = -1
        self._was_written = False

    def lock(self, *, create: bool = True) -> None:
        if self._descriptor >= 0:
            return
        try:
            if create:
                make_private(self.path.parent)
            flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT if create else 0)
            self._descriptor = open_privately(self.path, flags)
            self._was_written = True
            _writers.add(self)
            for _ in range(5):  # `has_writer` holds the lock for an instant
                if _try_lock(self._descriptor, fcntl.LOCK_EX):
                    return
                time.sleep(0.02)
        except OSError as error:  # some network file systems have no locks
            self.close()
            raise LogWriteFailed(
                f"cannot write {self.name}: {error.strerror}. Choose another run folder."
            ) from None
        self.close()
        raise LogLocked(
            f"another run is writing to {self.path.parent}. Wait for it to stop, or choose "
            "another run folder."
        )

    def was_removed(self) -> bool:
        """Say whether the file being written has been deleted. One that was moved is still kept."""
        try:
            own = os.fstat(self._descriptor)
            return not own.st_nlink and not os.path.samestat(own, self.path.stat())
        except OSError as error:  # any other error may pass, as on a network file system
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def has_writer(self) -> bool:
        try:
            with self.path.open("rb") as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False

    def read(self, offset: int) -> bytes:
        with self._reading(), self.path.open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK)
        return b""

    def lines_from_the_end(self) -> Iterator[bytes]:
        """Yield the lines after the header, last first, reading little more than is taken."""
        with self._reading(), self.path.open("rb") as file:
            end, size, rest = file.seek(0, os.SEEK_END), _FIRST_CHUNK, b""
            while end:
                start = file.seek(max(0, end - size))
                rest, *lines = (file.read(end - start) + rest).split(b"\n")
                yield from reversed(lines)
                end, size = start, max(len(rest), min(2 * size, CHUNK))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            if self._was_written:  # it was moved, or the run is about to stop and say why
                return
            raise ConfigError(
                f"{self.path.parent} is not a run folder: it has no {LOG_NAME}. Give the folder "
                "that the run was started with."
            ) from None
        except OSError as error:
            raise LogError(f"cannot read {self.name}: {error.strerror}") from None

    def truncate(self, size: int) -> None:
        with self._writing():
            os.ftruncate(self._descriptor, size)

    def overwrite(self, offset: int, data: bytes) -> None:
        with self._writing(), self.path.open("r+b") as file:  # the writer's own only appends
            file.seek(offset)
            file.write(data)

    def append(self, data: bytes) -> None:
        with self._writing():
            while data:
                data = data[os.write(self._descriptor, data) :]

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            # A process forked by C code shares the lock, so closing would not release it.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LogWriteFailed(
                f"cannot write {self.name}: {error.strerror}. Everything recorded so far is "
                "intact: free some space, or move the folder, and resume."
            ) from None


_writers = weakref.WeakSet[File]()


def _drop_inherited_locks() -> None:
    """Close the logs in a forked child, which would keep their locks if the run were killed."""
    for file in _writers:
        descriptor, file._descriptor = file._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_drop_inherited_locks)


def make_private(folder: Path) -> None:
    """Create a run folder that only its owner can enter. One that holds files keeps its mode."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # it is someone else's, or the file system has no modes
        if not any(folder.iterdir()):
            folder.chmod(folder.stat().st_mode & 0o700)


def open_privately(path: Folder, flags: int) -> int:
    """Open a file, which if it is new only its owner can read. This is an `opener` for `open`."""
    return os.open(path, flags, 0o600)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Cursor:
    """A reader's place in a log. The writer never waits for one."""

    def __init__(self, storage: Storage, start: Place | None = None) -> None:
        self.storage = storage
        self.decoder = Decoder(storage.name, start)

    def records(self) -> Iterator[list[Event]]:
        """Yield the records written since the last call."""
        try:
            yield from self._read_on()
        except LogDamaged:  # or else a resume replaced a torn tail between two reads
            yield from self._read_on()

    def skip(self, records: int) -> None:
        """Move a new cursor past the first records, far faster than reading them."""
        self.decoder.skip(self._lines(), records)
        if self.decoder.records < records:  # the last of them lacks its line break
            next(self.records(), None)

    def _lines(self) -> Iterator[bytes]:
        offset, rest = 0, bytearray()
        while chunk := self.storage.read(offset):
            offset += len(chunk)
            rest += chunk
            if b"\n" in chunk:
                *lines, rest = rest.split(b"\n")
                yield from (bytes(line) + b"\n" for line in lines)

    def _read_on(self) -> Iterator[list[Event]]:
        offset = self.decoder.rewind()
        while chunk := self.storage.read(offset):
            offset += len(chunk)
            yield from self.decoder.feed(chunk)
        yield from self.decoder.finish()


class Writer:
    """Appends after the last whole record, given a cursor that has read them all.

    Without a `clock`, as in a simulation, records have no wall-clock time.
    """

    def __init__(self, cursor: Cursor, clock: Clock | None = None) -> None:
        self._clock = clock
        self._storage, decoder = cursor.storage, cursor.decoder
        self._encoder, self._format = Encoder(decoder), decoder.format
        self._size, self._lines, self._records = decoder.place if decoder.records else (0, 0, 0)
        self._untouched = True

    @property
    def segment_start(self) -> Place | None:
        """The end of the log, if the last record ended a segment."""
        between = self._encoder.between_segments
        return Place(self._size, self._lines, self._records) if between else None

    def append(self, record: Sequence[Event]) -> None:
        line = self._encoder.encode(record, self._clock() if self._clock else None)
        if self._untouched:  # not before now, so that a refused resume changes nothing
            lead = self._prepare()
            line, self._lines, self._untouched = lead + line, self._lines + bool(lead), False
        self._storage.append(line)
        self._size += len(line)
        self._lines += 1
        self._records += 1

    def _prepare(self) -> bytes:
        """Remove a torn tail, and return what must come before the next line."""
        storage = self._storage
        storage.truncate(self._size)
        if not self._size:
            return HEADER
        if self._format != FORMAT:  # each format reads the records of those before it
            storage.overwrite(storage.read(0).index(b"%d" % (self._format or 0)), b"%d" % FORMAT)
        return b"" if storage.read(self._size - 1) == b"\n" else b"\n"


# Other files are written whole or not at all, and never over a log or someone else's work.


_ENOUGH = 1 << 24  # bytes, to recognise a file by
_LOG_MARK = HEADER.partition(b",")[0]


class NotSaved(ConfigError):
    """A file was not written. `is_in_the_way` says that only its present content stopped that."""

    def __init__(self, problem: str, advice: str, *, is_in_the_way: bool = False) -> None:
        super().__init__(f"{problem}. {advice}.")
        self.problem, self.is_in_the_way = problem, is_in_the_way


def save(path: Path, content: bytes, is_ours: Callable[[bytes], bool], flag: str = "-o") -> bool:
    """Write a file, and return whether it replaced an earlier one that `is_ours` recognises.

    `flag` is the one that named the file.
    """
    try:
        target = path.resolve()
        old = _existing(path, target, flag)
        if target.name.lower() == LOG_NAME or _LOG_MARK in old[:64]:
            raise NotSaved(f"{path} is where a run keeps its log", f"Give {flag} another file")
        if old and old != content and not is_ours(old):
            raise NotSaved(
                f"{path} exists, and may not be an earlier output of this command, so it was "
                "left alone",
                f"Remove it, or give {flag} another file",
                is_in_the_way=True,
            )
        _replace(target, content)
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror}"
        raise NotSaved(problem, f"Give {flag} another file") from None
    return bool(old)


def holds_a_log(path: Path) -> bool:
    """Say whether a path is a run's log, or a folder with one somewhere inside it."""
    for log in [path] if path.name == LOG_NAME else path.rglob(LOG_NAME):
        with contextlib.suppress(OSError), log.open("rb") as file:
            if _LOG_MARK in file.read(64):
                return True
    return False


def _existing(path: Path, target: Path, flag: str) -> bytes:
    if not target.exists():
        return b""
    if not target.is_file():
        what = "a folder" if target.is_dir() else "not a plain file"
        raise NotSaved(f"{path} is {what}", f"Give {flag} the name of a file")
    with target.open("rb") as file:
        return file.read(_ENOUGH)


def _replace(target: Path, content: bytes) -> None:
    if not target.parent.exists():
        target.parent.mkdir(parents=True)
    draft = target.with_name(f".flashevolve-{secrets.token_hex(4)}")
    file = draft.open("xb")
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


# The winner's files


def keep_winner_files(
    folder: Path, files: Mapping[str, bytes], unlisted: Callable[[], Iterable[str]] = tuple
) -> list[str]:
    """Make these the winner's files in a run's folder, and return a warning for each failure.

    The files of an earlier winner go. One that the user made or edited is never touched.
    `unlisted` gives their names for a folder that does not list them.
    """
    written: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        written = set((folder / _WRITTEN).read_text("ascii").split())
    names = {unquote(each[2:]) for each in written if each.startswith("./")}
    if written and not names:  # release 0.1 listed no paths
        names = {*unlisted()}
    problems = [_remove(folder, name, written) for name in sorted(names - files.keys())]
    if files:
        paths = (f"./{quote(encodable(name))}" for name in (*names, *files))
        listed = "\n".join(sorted({*written, *paths, *map(_checksum, files.values())}))
        problems.append(_write(folder, _WRITTEN, listed.encode(), lambda _: True))
    for name, content in files.items():
        problems.append(_write(folder, name, content, lambda old: _checksum(old) in written))
    return [problem for problem in problems if problem]


def _write(folder: Path, name: str, content: bytes, is_ours: Callable[[bytes], bool]) -> str | None:
    path, cause = folder / name, "it leads out of the run's folder"
    try:
        if _is_inside(path, folder):
            save(path, content, is_ours)
            return None
    except NotSaved as error:
        cause = "it holds other work" if error.is_in_the_way else error.problem
    return f"{path} was not written: {cause}. `flashevolve export` has the winner."


def _remove(folder: Path, name: str, checksums: set[str]) -> str | None:
    """Remove an earlier winner's file if it is as we wrote it, and any folder that this empties."""
    path = folder / name
    try:
        if not path.is_file() or not _is_inside(path, folder):
            return None
        if _checksum(path.read_bytes()) not in checksums:
            return f"{path} has been edited, so it stays. It does not hold this run's winner."
        path.unlink()
    except OSError as error:
        return f"{path} holds an earlier winner, and cannot be removed: {error.strerror}."
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()
    return None


def _is_inside(path: Path, folder: Path) -> bool:
    return not path.is_symlink() and path.resolve().is_relative_to(folder.resolve())


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

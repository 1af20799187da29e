"""Copies a project once, and lends each rollout a fresh copy of that.

A used copy is not deleted. What the rollout changed in it is put back, which takes one `stat` for
each file, so the project is copied only as many times as there are rollouts at once.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import fnmatch
import os
import re
import shutil
import stat
import subprocess
import tempfile
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from flashevolve.errors import ConfigError
from flashevolve.log.serialization import LOCATION

# Copies a project once, so that rollouts can be given copies of that and never of the original.


MAX_FILES, MAX_BYTES = 200_000, 2 << 30

_SHARED_FILES, _SHARED_BYTES = 1000, 10 << 20
_NEVER_COPIED = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_DOTENV = re.compile(r"\.env(\..*)?|.*\.env|\.envrc")


@attrs.frozen
class Snapshot:
    """Copies `root` to `tree`, less the paths and names that match `leave_out`.

    Dependencies and large paths that git ignores go to `shared`, and `tree` links to them.
    """

    root: Path
    tree: Path
    shared: Path
    leave_out: Sequence[str]
    key_variables: Sequence[str]

    def take(self) -> None:
        entries = listing(self.root, self.leave_out)
        shared = self._to_share(entries)
        self.tree.mkdir()
        for path, status in entries.items():
            if (top := _ancestor_in(shared, path)) == path:
                (self.shared / path).parent.mkdir(parents=True, exist_ok=True)
                (self.tree / path).symlink_to(self.shared / path)
            try:
                self._copy(path, status, self.shared if top else self.tree)
            except FileNotFoundError:
                continue  # it has been deleted since the listing
        self._add_repository()

    def _copy(self, path: str, status: os.stat_result, into: Path) -> None:
        source, target = self.root / path, into / path
        if stat.S_ISLNK(status.st_mode):
            # A link within the project must lead into the copy.
            real = Path(os.path.realpath(source))
            inside = real.is_relative_to(self.root)
            target.symlink_to(os.path.relpath(real, source.parent) if inside else real)
        elif stat.S_ISDIR(status.st_mode):
            # A virtual environment has its own path written into it, so a copy would not work.
            target.symlink_to(source) if _is_environment(source) else target.mkdir()
        else:
            shutil.copy2(source, target)
            if into is self.shared:
                target.chmod(status.st_mode & ~0o222)
            elif _DOTENV.fullmatch(source.name):
                self._remove_keys(target)

    def _remove_keys(self, dotenv: Path) -> None:
        names = "|".join(self.key_variables).encode()
        setting = re.compile(rb"(\xef\xbb\xbf)?\s*(export\s+)?(%b)\s*=" % names)
        lines = dotenv.read_bytes().splitlines(keepends=True)
        dotenv.unlink()  # it may be read-only
        dotenv.write_bytes(b"".join(line for line in lines if not setting.match(line)))

    def _to_share(self, entries: dict[str, os.stat_result]) -> set[str]:
        ignored = _git(self.root, "ls-files", "-z", "-oi", "--exclude-standard", "--directory")
        candidates = {path.rstrip("/") for path in ignored.split("\0")}
        files, size = Counter[str](), Counter[str]()
        for path, status in entries.items():
            if top := _ancestor_in(candidates, path):
                files[top] += 1
                size[top] += status.st_size
        large = {top for top in files if files[top] > _SHARED_FILES or size[top] > _SHARED_BYTES}
        return large | {path for path in entries if path.rpartition("/")[2] == "node_modules"}

    def _add_repository(self) -> None:
        """Give the copy a repository of its own, with no remote, that borrows the objects."""
        if (self.root / ".git").exists():
            clone = self.tree.with_name("clone")
            _git(self.root, "clone", "--shared", "--no-checkout", "--template=", ".", str(clone))
            if (clone / ".git").is_dir():
                (clone / ".git").rename(self.tree / ".git")
                _git(self.tree, "remote", "remove", "origin")
                _git(self.tree, "read-tree", "HEAD")


def listing(root: Path, leave_out: Sequence[str]) -> dict[str, os.stat_result]:
    """Return what is to be copied, folders before their contents. Refuse a project too large."""
    entries: dict[str, os.stat_result] = {}
    size = 0
    for path, status in _walk(str(root), "", leave_out):
        entries[path] = status
        size += status.st_size
        if len(entries) > MAX_FILES or size > MAX_BYTES:
            raise _too_large(root, entries, by_size=size > MAX_BYTES)
    return entries


def _walk(
    folder: str, prefix: str, leave_out: Sequence[str]
) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as found:
        entries = list(found)
    for entry in entries:
        path = prefix + entry.name
        if entry.name in _NEVER_COPIED or is_left_out(path, leave_out):
            continue
        is_folder = entry.is_dir(follow_symlinks=False)
        if not (entry.is_symlink() or os.access(entry, os.R_OK)):
            continue  # the agent could not read it either
        if is_folder and not _is_run_folder(Path(entry)):
            yield path, entry.stat()
            if not _is_environment(Path(entry)):
                yield from _walk(entry.path, f"{path}/", leave_out)
        elif entry.is_symlink() or entry.is_file():
            yield path, entry.stat(follow_symlinks=False)


def is_left_out(path: str, patterns: Sequence[str]) -> bool:
    """Say whether a pattern matches a path from the project's root, or its last part."""
    names = path, path.rpartition("/")[2]
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in names)


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _is_run_folder(folder: Path) -> bool:
    try:
        with (folder / "events.jsonl").open("rb") as log:
            return b'"flashevolve"' in log.read(32)
    except OSError:
        return False


def _ancestor_in(paths: set[str], path: str) -> str | None:
    """Return the outermost of `paths` that is this path or holds it."""
    found = None
    while path and paths:
        found, path = path if path in paths else found, path.rpartition("/")[0]
    return found


def _too_large(root: Path, entries: dict[str, os.stat_result], *, by_size: bool) -> ConfigError:
    weights = Counter[str]()
    for path, status in entries.items():
        weights[path.partition("/")[0]] += status.st_size if by_size else 1
    limit = f"{MAX_BYTES >> 30} GB" if by_size else f"{MAX_FILES:,} files"
    return ConfigError(
        f"the project {root} has over {limit} to copy, much of it in "
        f"{weights.most_common(1)[0][0]}. Name what the agent does not need with --leave-out, or "
        "a smaller folder with --project."
    )


def _git(folder: Path, *arguments: str) -> str:
    """Return what git prints, or nothing where there is no git or no repository."""
    if not (git := shutil.which("git")):
        return ""
    # Inside a hook, GIT_DIR and its like would point these commands at the user's repository.
    environment = {name: value for name, value in os.environ.items() if name[:4] != "GIT_"}
    done = subprocess.run([git, *arguments], cwd=folder, env=environment, capture_output=True)
    return os.fsdecode(done.stdout)


# Lends each rollout a fresh copy of the project.


_PREFIX = "flashevolve-copies-"

_Stamp = tuple[int, ...]


@attrs.frozen(kw_only=True)
class Project:
    """Names the folder that an agent runs in. It is read once, at this value's first rollout."""

    root: Path = attrs.field(metadata=LOCATION)
    leave_out: tuple[str, ...] = ()
    # It survives pickling, so that a worker process keeps its copies from call to call.
    _id: str = attrs.field(init=False, eq=False, repr=False, factory=lambda: uuid.uuid4().hex)

    def __attrs_post_init__(self) -> None:
        weakref.finalize(self, _close, self._id)

    @contextlib.contextmanager
    def copy_with(self, files: Mapping[str, bytes], withheld: Sequence[str]) -> Iterator[Path]:
        """Lend a copy that holds these files, and whose `.env` files lack those variables."""
        with _opening:
            if self._id not in _open:
                _open[self._id] = _Copies(self, withheld)
        copies = _open[self._id]
        copy = copies.take()
        try:
            copy.restore()
            for name, content in files.items():
                copy.write(name, content)
            yield copy.folder
        finally:
            copies.idle.append(copy)


class _Copy:
    def __init__(self, original: Path, folder: Path) -> None:
        self.folder, self._original = folder, original
        self._stamps: dict[str, dict[str, _Stamp]] = {}  # by folder, and then by name

    def restore(self) -> None:
        """Make the folder equal to the original."""
        if self.folder.is_symlink() or not self.folder.is_dir():
            _remove(self.folder)
            self.folder.mkdir(parents=True)
        self.folder.chmod(0o700)
        self._restore("")

    def _restore(self, path: str) -> None:
        folder = f"{self.folder}{path}"
        if (stamps := self._stamps.get(path)) is None:
            names = (each.name for each in Path(f"{self._original}{path}").iterdir())
            stamps = self._stamps[path] = dict.fromkeys(names, ())
        with os.scandir(folder) as entries:
            found = {entry.name: _stamp(entry.stat(follow_symlinks=False)) for entry in entries}
        if found != stamps:
            for name in (name for name in found if found[name] != stamps.get(name)):
                _remove(Path(folder, name))
            for name in [name for name in stamps if found.get(name) != stamps[name]]:
                stamps[name] = self._copy(f"{path}/{name}")
        for name, stamp in stamps.items():
            if stat.S_ISDIR(stamp[0]):
                self._restore(f"{path}/{name}")

    def _copy(self, path: str) -> _Stamp:
        source, target = Path(f"{self._original}{path}"), Path(f"{self.folder}{path}")
        if stat.S_ISDIR(source.lstat().st_mode):
            target.mkdir()
        else:
            shutil.copy2(source, target, follow_symlinks=False)
        return _stamp(target.lstat())

    def write(self, name: str, content: bytes) -> None:
        """Put a file in place of the original's, with the same mode."""
        path = self.folder
        for part in Path(name).parts[:-1]:
            if (path := path / part).is_symlink():  # to a shared folder, which must not change
                shared = path.resolve()
                path.unlink()
                path.mkdir()
                for each in shared.iterdir():
                    (path / each.name).symlink_to(each)
        path = self.folder / name
        mode = path.stat().st_mode if path.exists() else 0o644
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        path.chmod(mode)


class _Copies:
    """Holds a snapshot and its copies in a temporary folder, which is locked while it is used."""

    def __init__(self, project: Project, withheld: Sequence[str]) -> None:
        _remove_abandoned()
        self.idle: list[_Copy] = []
        self._name = project.root.name or "project"
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        self._lock = os.open(self._folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._tree, shared = self._folder / "snapshot", self._folder / "shared"
        try:
            leave_out = (*project.leave_out, f"{_PREFIX}*")
            Snapshot(project.root, self._tree, shared, leave_out, withheld).take()
        except BaseException:
            self.close()
            raise

    def take(self) -> _Copy:
        try:
            return self.idle.pop()
        except IndexError:
            # Tools often take a project's name from its folder.
            return _Copy(self._tree, Path(tempfile.mkdtemp(dir=self._folder), self._name))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            _remove_copies(self._folder)
        os.close(self._lock)


_open: dict[str, _Copies] = {}
_opening = threading.Lock()
os.register_at_fork(after_in_child=_open.clear)  # they are the parent's to delete


def _close(*ids: str) -> None:
    for id in ids:
        if copies := _open.pop(id, None):
            copies.close()


atexit.register(lambda: _close(*_open))


def _remove_abandoned() -> None:
    """Delete the copies of killed runs. A folder with no snapshot may not be locked yet."""
    for snapshot in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/snapshot"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, lock := os.open(snapshot.parent, os.O_RDONLY | os.O_NOFOLLOW))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_uid == os.getuid():
                _remove_copies(snapshot.parent)


def _remove_copies(folder: Path) -> None:
    """Delete the snapshot last, so that a later run knows the folder if this fails halfway."""
    for each in [each for each in folder.iterdir() if each.name != "snapshot"]:
        _remove(each)
    _remove(folder)


def _stamp(status: os.stat_result) -> _Stamp:
    """Return what changes when a file does. A folder's contents are compared apart."""
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(0o700)  # the agent may have taken away our right to empty it
    for each in list(path.iterdir()):
        _remove(each)
    path.rmdir()

"""Copies a project once, and lends each rollout a fresh copy of that, with a home of its own.

A copy lacks the project's secrets, its runs and the files that hold the tasks, and has no link to
anything writable of the user's. In the sandbox it is mounted at the project's own path, so that
editable installs and absolute paths find the candidate's files.

A used copy is not deleted. What the rollout changed in it is put back, which takes one `stat` for
each file, so the project is copied only as many times as there are rollouts at once.
"""

from __future__ import annotations

import atexit
import contextlib
import fnmatch
import functools
import hashlib
import io
import json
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
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import attrs
from dotenv.parser import parse_stream

from flashevolve.adapters.evolve.agent import environment
from flashevolve.adapters.sandbox import private
from flashevolve.adapters.sandbox.bubblewrap import Mounts
from flashevolve.adapters.sandbox.scripts import PREFIX, ScratchFolder, remove
from flashevolve.errors import ConfigError
from flashevolve.log.serialization import LOCATION
from flashevolve.rows.cells import as_text
from flashevolve.rows.readers import read_table
from flashevolve.values import Json

MAX_FILES, MAX_BYTES = 200_000, 2 << 30

_SHARED_FILES, _SHARED_BYTES = 1000, 10 << 20
_NEVER_COPIED = (".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", f"{PREFIX}*")
_AGENT_SETTINGS = re.compile(r"(.*/)?(\.claude/settings(\.local)?|\.mcp)\.json")
# Backups count too, such as tasks.csv.bak and tasks.csv~.
_TABLE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|(?P<binary>xlsx|parquet))\b", re.IGNORECASE)
_LARGEST_TABLE = 200 << 20
_OUTPUT_FILE = re.compile(r".*\.(log|out)")
_GIT_IDENTITY = "[user]\nname = Agent\nemail = agent@localhost\n"
_GIT_OBJECTS = Path("/run/flashevolve/objects")

_Stamp = tuple[int, ...]


@attrs.frozen(kw_only=True)
class Conditions:
    """Holds the conditions of a run's rollouts, as far as they decide what a copy holds.

    `passed` are the secrets that the agent may have, and `replaced` the variables that we set.
    """

    isolated: bool
    command: str = ""
    evolving: Collection[str] = ()
    passed: Collection[str] = ()
    replaced: Collection[str] = ()


@attrs.frozen(kw_only=True)
class Project:
    """Names the folder that an agent runs in. It is read once, at this value's first rollout.

    `task_files` are paths from `root`. `answers` are some inputs with their answers, by which
    other files of the tasks are recognised. `readable` paths are given to the agent in any case.
    """

    root: Path = attrs.field(metadata=LOCATION)
    leave_out: tuple[str, ...] = ()
    task_files: tuple[str, ...] = ()
    answers: tuple[tuple[str, str], ...] = ()
    readable: tuple[Path, ...] = ()
    # It survives pickling, so that a worker process keeps its copies from call to call.
    _id: str = attrs.field(init=False, eq=False, repr=False, factory=lambda: uuid.uuid4().hex)

    def __attrs_post_init__(self) -> None:
        weakref.finalize(self, _close, self._id)

    def snapshot(self, conditions: Conditions) -> ProjectSnapshot:
        with _opening:
            if self._id not in _open:
                # It gets a twin of this value, which can then be freed.
                _open[self._id] = ProjectSnapshot(attrs.evolve(self), conditions)
            return _open[self._id]

    def holds_tasks(self, path: Path) -> bool:
        """Say whether a file is one that the tasks were read from, or has one with its answer."""
        if any(_is_same(path, self.root / name) for name in self.task_files):
            return True
        table = _TABLE.search(path.name)
        if not (self.answers and table and path.is_file()) or path.stat().st_size > _LARGEST_TABLE:
            return False
        with contextlib.suppress(ConfigError, OSError):
            if table["binary"] or self._may_have_an_input(path.read_bytes()):
                records = read_table(str(path)).records
                rows = ({as_text(x).strip() for x in each.cells.values()} for each in records)
                return any(any(map(cells.issuperset, self.answers)) for cells in rows)
        return False

    def _may_have_an_input(self, content: bytes) -> bool:
        """Look for the longest word that no format would escape, which is quicker than parsing."""
        words = (re.findall("[a-zA-Z0-9]+", text) for text, _ in self.answers)
        return any(max(each, key=len, default="").encode() in content for each in words)


class Contents:
    """Lists what goes into a copy, by path, and refuses a project that is too large.

    `entries` has folders before their contents. Of those, `links` stay links, `rewritten` files
    have lost their secrets, and `environments` are Python's, whose contents are not listed.
    `outside` are the folders that links lead to, `withheld` the files that the agent may not read,
    and `secrets` the variables in the project's files that it may not have unless they are passed.
    """

    def __init__(self, project: Project, conditions: Conditions) -> None:
        self._project, self._conditions, self._size = project, conditions, 0
        patterns = (*_NEVER_COPIED, *project.leave_out)
        self._left_out = re.compile("|".join(map(fnmatch.translate, patterns)))
        self.entries: dict[str, os.stat_result] = {}
        self.links: dict[str, str] = {}
        self.rewritten: dict[str, str] = {}
        self.environments: list[str] = []
        self.outside: list[Path] = []
        self.withheld: list[str] = []
        self.secrets: dict[str, str] = {}
        self._add_folder("", (project.root,))

    def _add_folder(self, prefix: str, within: tuple[Path, ...]) -> None:
        """`within` has the real folders that are being listed, the innermost last."""
        for source in sorted(within[-1].iterdir()):
            path = prefix + source.name
            is_left_out = self._left_out.match(path) or self._left_out.match(source.name)
            if not is_left_out and os.access(source, os.R_OK):  # a broken link cannot be read
                self._add(path, source, within)

    def _add(self, path: str, source: Path, within: tuple[Path, ...]) -> None:
        root, status = self._project.root, source.lstat()
        real = source.resolve() if (is_link := stat.S_ISLNK(status.st_mode)) else source
        is_folder = real.is_dir()
        if is_link and real.is_relative_to(root) and not private.is_settings_file(source.name):
            self.links[path] = os.path.relpath(real, (root / path).parent)
        elif is_link and any(each.is_relative_to(real) for each in within):
            return  # it leads back to a folder that holds it
        elif not (is_folder or real.is_file()) or self._is_kept_from_the_agent(path, real):
            return
        elif is_link and is_folder and self._conditions.isolated:
            self.links[path] = str(real)
            self.outside.append(real)
        elif is_link:
            status = real.stat()
        self.entries[path] = status
        self._size += status.st_size
        if len(self.entries) > MAX_FILES or self._size > MAX_BYTES:
            raise _too_large(root, self.entries, by_size=self._size > MAX_BYTES)
        if is_folder and environment.is_python_environment(real):
            self.environments.append(path)
        elif is_folder and path not in self.links:
            self._add_folder(f"{path}/", (*within, real))
        elif path not in self.links:
            self._rewrite(path, real)
            if real in self._project.readable:  # its secrets are still known, to be redacted
                self.rewritten.pop(path, None)

    def _is_kept_from_the_agent(self, path: str, real: Path) -> bool:
        if path in self._conditions.evolving or "node_modules" in path.split("/"):
            return False
        if private.is_of_a_run(real):
            return True
        if any(each.is_relative_to(real) for each in self._project.readable):
            return False
        named = self._project.root / path
        if private.holds_credentials(named) or self._project.holds_tasks(named):
            self.withheld.append(path)
            return True
        return False

    def _rewrite(self, path: str, source: Path) -> None:
        """Take the secrets out of a file of settings."""
        if private.is_settings_file(path.rpartition("/")[2]):
            text = source.read_bytes().decode("utf-8-sig", "surrogateescape")
            lines = list(parse_stream(io.StringIO(text, newline="")))
            kept = [x for x in lines if self._may_stay(x.key, x.value, x.original.string)]
            if len(kept) < len(lines):
                self.rewritten[path] = "".join(line.original.string for line in kept)
        elif _AGENT_SETTINGS.fullmatch(path):
            with contextlib.suppress(ValueError):
                content = source.read_bytes()
                kept = json.loads(content, object_hook=self._without_secrets)
                if kept != json.loads(content):
                    self.rewritten[path] = json.dumps(kept, indent=2)

    def _without_secrets(self, fields: dict[str, Json]) -> dict[str, Json]:
        fields.pop("apiKeyHelper", None)  # Claude Code would take its key from that command
        for key in ("env", "headers"):
            if isinstance(table := fields.get(key), dict):
                fields[key] = {name: x for name, x in table.items() if self._may_stay(name, str(x))}
        return fields

    def _may_stay(self, name: str | None, value: str | None, line: str = "") -> bool:
        if name is None or value is None:  # a comment may hold an old key
            name, _, value = line.strip("# \t\r\n").partition("=")
            return not private.is_secret(name.strip(), value or name, in_file=True)
        if is_secret := environment.is_withheld(name, value, in_file=True):
            self.secrets[name] = value
        return name not in self._conditions.replaced and (
            name in self._conditions.passed or not is_secret
        )


class ProjectSnapshot:
    """Holds the project as it was read, and its copies, in a temporary folder.

    In the sandbox, large dependencies and build products are kept once, and mounted read-only.
    """

    def __init__(self, project: Project, conditions: Conditions) -> None:
        self._root, self._conditions = project.root, conditions
        self._contents = contents = Contents(project, conditions)
        self.secrets = contents.secrets
        environments = [project.root / path for path in contents.environments]
        tools = environment.Installations(project.root, conditions.command, environments)
        self.editable = tools.editable()
        self._idle: list[Copy] = []
        self._scratch = ScratchFolder()
        self._original = Copy(self._scratch.path / "original", project.root.name)
        self._mounts: dict[Path, list[str]] = {}
        self._stored: dict[str, Path] = {}
        try:
            readable = [x for x in project.readable if not x.is_relative_to(project.root)]
            if conditions.isolated:
                self._mounts |= tools.mounts([*readable, *contents.outside], project.holds_tasks)
            self._make_home(() if conditions.isolated else readable)
            self._copy_project()
            self._add_repository(hides_answers=bool(project.answers))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._scratch.close()

    @contextlib.contextmanager
    def copy_with(self, files: Mapping[str, bytes]) -> Iterator[Copy]:
        """Lend a fresh copy that holds these files."""
        try:
            copy = self._idle.pop()
        except IndexError:
            copy = Copy(Path(tempfile.mkdtemp(dir=self._scratch.path)), self._root.name)
        try:
            copy.restore(self._original.folder)
            for name, content in files.items():
                copy.write(name, content)
            yield copy
        finally:
            self._idle.append(copy)

    def mounts(self, copy: Copy, home: Path) -> Mounts:
        """Return the mounts of a sandbox in which a copy takes the place of the project."""
        own = {Path("/tmp"): copy.temporary, home: copy.home, self._root: copy.project}
        return self._mounts | {at: ["--bind", str(path), str(at)] for at, path in own.items()}

    def text_of(self, path: str) -> str:
        """Return a file as it was in the project, or nothing if it was not there."""
        stored = self._stored.get(path)
        return stored.read_bytes().decode(errors="replace") if stored else ""

    @functools.cached_property
    def digest(self) -> str:
        """Identify the agent by its files, other than those that evolve and saved output."""
        digest = hashlib.sha256()
        for path, stored in self._stored.items():
            if path not in self._conditions.evolving and not _OUTPUT_FILE.fullmatch(path):
                with stored.open("rb") as file:
                    digest.update(os.fsencode(path) + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _make_home(self, readable: Collection[Path]) -> None:
        for folder in (home := self._original.home), self._original.temporary:
            folder.mkdir(parents=True)
        (home / ".gitconfig").write_text(_GIT_IDENTITY)
        for path in readable:
            if (users := Path.home().resolve()) in path.parents:
                (target := home / path.relative_to(users)).parent.mkdir(parents=True, exist_ok=True)
                if path.is_dir():
                    shutil.copytree(path, target, ignore_dangling_symlinks=True, dirs_exist_ok=True)
                else:
                    shutil.copy2(path, target)

    def _copy_project(self) -> None:
        tree, store = self._original.project, self._scratch.path / "shared"
        shared = self._to_share() if self._conditions.isolated else set()
        tree.mkdir(parents=True)
        for path, status in self._contents.entries.items():
            target = (store if (top := _ancestor_in(shared, path)) else tree) / path
            if top == path:
                target.parent.mkdir(parents=True, exist_ok=True)
                self._mount(target, self._root / path)
            with contextlib.suppress(FileNotFoundError):  # it has been deleted since the listing
                self._copy(path, status, target)

    def _copy(self, path: str, status: os.stat_result, target: Path) -> None:
        source, contents = self._root / path, self._contents
        if path in contents.links:
            target.symlink_to(contents.links[path])
        elif stat.S_ISDIR(status.st_mode):
            target.mkdir()
            if path in contents.environments and self._conditions.isolated:
                self._mount(source, source)
            elif path in contents.environments:
                environment.mirror_environment(self._root, self._original.project, path)
        else:
            if path in contents.rewritten:
                target.write_bytes(contents.rewritten[path].encode(errors="surrogateescape"))
            else:
                shutil.copy2(source, target)
            self._stored[path] = target

    def _mount(self, source: Path, at: Path) -> None:
        self._mounts[at] = ["--ro-bind", str(source), str(at)]

    def _to_share(self) -> set[str]:
        """Return the large dependencies and ignored paths that hold no file that evolves."""
        entries = self._contents.entries
        ignored = _git(self._root, "ls-files", "-z", "-oi", "--exclude-standard", "--directory")
        candidates = {path.rstrip("/") for path in ignored.split("\0")}
        candidates |= {path for path in entries if path.rpartition("/")[2] == "node_modules"}
        files, size = Counter[str](), Counter[str]()
        for path, status in entries.items():
            if top := _ancestor_in(candidates, path):
                files[top] += 1
                size[top] += status.st_size
        large = {top for top in files if files[top] > _SHARED_FILES or size[top] > _SHARED_BYTES}
        return large - {_ancestor_in(large, path) for path in self._conditions.evolving}

    def _add_repository(self, *, hides_answers: bool) -> None:
        """Give the copy a repository of its own, with no remote, that borrows the objects.

        If the history holds a secret, or answers that a metric scores by, it gets none of it.
        """
        root, tree, contents = self._root, self._original.project, self._contents
        if not (root / ".git").exists():
            return
        altered = [*contents.withheld, *contents.rewritten]
        secret = [
            x for x in contents.withheld if hides_answers or private.holds_credentials(root / x)
        ]
        secret += contents.rewritten
        if secret and _git(root, "log", "--all", "-1", "--format=%H", "--", *secret):
            _git(tree, "init", "--template=")
            _git(tree, "add", "--all")
            identity = "-c", f"include.path={self._original.home / '.gitconfig'}"
            unattended = "-c", "commit.gpgsign=false", "-c", "core.hooksPath=/dev/null"
            _git(tree, *identity, *unattended, "-c", "gc.auto=0", "commit", "-m", "Start")
            _git(tree, "repack", "-ad")  # fewer files to restore
            return
        clone = self._scratch.path / "clone"
        _git(root, "clone", "--shared", "--no-checkout", "--template=", ".", str(clone))
        if not (clone / ".git").is_dir():
            return
        (clone / ".git").rename(tree / ".git")
        _git(tree, "remote", "remove", "origin")
        _git(tree, "read-tree", "HEAD")
        if altered and (tracked := _git(tree, "ls-files", "-z", "--", *altered)):
            # Or else `git diff` would print them.
            _git(tree, "update-index", "--skip-worktree", "--", *tracked.split("\0")[:-1])
        alternates = tree / ".git/objects/info/alternates"
        if self._conditions.isolated and alternates.exists():
            # The copy covers the objects' own path.
            self._mount(Path(alternates.read_text().splitlines()[0]), _GIT_OBJECTS)
            alternates.write_text(f"{_GIT_OBJECTS}\n")


class Copy:
    """Holds one rollout's `project`, `home` and `temporary` folders, within `folder`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.home, self.temporary = folder, folder / "home", folder / "tmp"
        self.project = folder / "work" / (name or "project")  # tools take its name from this
        self._stamps: dict[str, dict[str, _Stamp]] = {}  # by folder, and then by name

    def restore(self, original: Path) -> None:
        """Make the folder equal to the original."""
        if self.folder.is_symlink() or not self.folder.is_dir():
            remove(self.folder)
            self.folder.mkdir(parents=True)
        self.folder.chmod(0o700)
        self._restore(original, "")

    def write(self, name: str, content: bytes) -> None:
        """Put a file in place of the original's, with the same mode."""
        path = self.project / name
        mode = path.stat().st_mode if path.exists() else 0o644
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        path.chmod(mode)

    def _restore(self, original: Path, path: str) -> None:
        folder = f"{self.folder}{path}"
        if (stamps := self._stamps.get(path)) is None:
            names = (each.name for each in Path(f"{original}{path}").iterdir())
            stamps = self._stamps[path] = dict.fromkeys(names, ())
        with os.scandir(folder) as entries:
            found = {entry.name: _stamp(entry.stat(follow_symlinks=False)) for entry in entries}
        if found != stamps:
            for name in (name for name in found if found[name] != stamps.get(name)):
                remove(Path(folder, name))
            for name in [name for name in stamps if found.get(name) != stamps[name]]:
                stamps[name] = self._copy(original, f"{path}/{name}")
        for name, stamp in stamps.items():
            if stat.S_ISDIR(stamp[0]):
                self._restore(original, f"{path}/{name}")

    def _copy(self, original: Path, path: str) -> _Stamp:
        source, target = Path(f"{original}{path}"), Path(f"{self.folder}{path}")
        if stat.S_ISDIR(source.lstat().st_mode):
            target.mkdir()
        else:
            shutil.copy2(source, target, follow_symlinks=False)
        return _stamp(target.lstat())


_open: dict[str, ProjectSnapshot] = {}
_opening = threading.Lock()


def _close(*ids: str) -> None:
    for id in ids:
        if snapshot := _open.pop(id, None):
            snapshot.close()


atexit.register(lambda: _close(*_open))
os.register_at_fork(after_in_child=_open.clear)  # they are the parent's to delete


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False


def _stamp(status: os.stat_result) -> _Stamp:
    """Return what changes when a file does. A folder's contents are compared apart."""
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
    done = subprocess.run(
        [git, "--literal-pathspecs", *arguments], cwd=folder, env=environment, capture_output=True
    )
    return os.fsdecode(done.stdout)

"""Runs a command, or a Python script, that may use packages, scratch files and child processes.

This is looser than `Process`, which suits code that only computes. It still sees none of the
user's files but those that it is shown, and leaves no process behind. If this process is killed,
a later run deletes its scratch folders.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import selectors
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from flashevolve._util.processes import CommandResult, describe_exit, run_command
from flashevolve.adapters.sandbox import supervisor
from flashevolve.adapters.sandbox.bubblewrap import (
    PYTHON,
    Mounts,
    NoSandbox,
    bubblewrap,
    in_order,
    read_only,
)
from flashevolve.adapters.sandbox.private import is_secret, private_within
from flashevolve.adapters.sandbox.process import call_closed
from flashevolve.errors import ConfigError
from flashevolve.tasks.preparing import one_or_more
from flashevolve.usercode import CallCancelled

_SCRATCH = "/sandbox"
_SYSTEM = (
    "/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache",
    "/etc/localtime", "/sys/devices/system/cpu",
)  # fmt: skip
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH")
# Numerical libraries would start a thread for each core, in each of the scripts that run at once.
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_KEPT_OUTPUT = 1 << 20
_ENDING_SECONDS = 10


def run_supervised(
    command: Sequence[str],
    input: bytes,
    *,
    folder: Path,
    variables: Mapping[str, str],
    mounts: Mounts | None,
    seconds: float,
    network: bool = False,
    memory_mb: int = 0,
    keep: int = _KEPT_OUTPUT,
    cancelled: threading.Event | None = None,
) -> CommandResult:
    """Run a command in `folder` until it and all its children have ended.

    It runs in a sandbox that has `mounts` and the system's programs, or with None in no sandbox.
    It raises `CallCancelled` once `cancelled` is set, or by default once this thread's call ends.
    """
    isolated, script = mounts is not None, Path(supervisor.__file__)
    closed = cancelled or call_closed()
    start = [PYTHON, "-I", "-S", str(script), str(int(isolated)), str(memory_mb << 20)]
    if mounts is not None:
        needed = read_only(map(Path, (*_SYSTEM, sys.base_prefix, PYTHON, str(script))))
        start[:0] = bubblewrap(in_order({**needed, **mounts}), str(folder), network=network)
    ours, theirs = os.pipe()
    with os.fdopen(ours, "rb", buffering=0) as pipe, selectors.DefaultSelector() as selector:
        with os.fdopen(theirs, "wb"):
            status, stdout, stderr = run_command(
                [*start, str(theirs), *command],
                input=input,
                seconds=seconds,
                cancelled=closed,
                keep=keep,
                env=variables,
                cwd="/" if isolated else folder,
                pass_fds=[theirs],
            )
        selector.register(pipe, selectors.EVENT_READ)
        started = False
        while selector.select(_ENDING_SECONDS) and pipe.read(1):  # it closes when none is left
            started = True
    if closed.is_set():
        raise CallCancelled
    if not started and status is not None:
        cause = stderr.strip().rpartition("\n")[2] or f"it {describe_exit(status)}"
        raise NoSandbox(f"it could not start ({cause})")
    is_signal = status is not None and 128 < status < 160
    return CommandResult(128 - status if status and is_signal else status, stdout, stderr)


def run_script(
    script: Path,
    input: bytes,
    *,
    seconds: float,
    memory_mb: int,
    readable: Sequence[Path] = (),
    env: Sequence[str] = (),
    isolated: bool = True,
) -> CommandResult:
    """Run a script with this Python, in an empty scratch folder that is also its TMPDIR.

    It can read `readable`, less the secrets, runs and hidden entries in them. It inherits the
    variables that `env` names. Unless `isolated`, only the limits hold, and secrets are withheld.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(_SCRATCH)
        if not isolated:
            folder = stack.enter_context(contextlib.closing(ScratchFolder())).path
        return run_supervised(
            [sys.executable, "-B", "-P", "-X", "utf8", str(script)],
            input,
            folder=folder,
            variables=_environment(env, isolated) | {"TMPDIR": str(folder)},
            mounts=_mounts(readable, script) if isolated else None,
            seconds=seconds,
            memory_mb=memory_mb,
        )


def readable_paths(names: Sequence[str | os.PathLike[str]]) -> tuple[Path, ...]:
    """Return the paths that the user allows to be read, or raise `ConfigError`."""
    paths = {name: Path(name).expanduser().resolve() for name in one_or_more(names)}
    for name, path in paths.items():
        if not path.exists():
            raise ConfigError(f"allow_read names {name}, which does not exist")
    return tuple(paths.values())


def describe_ending(status: int, memory_mb: int) -> str:
    """Say how a script ended, in words that follow its name."""
    if status == supervisor.OVER_MEMORY:
        return f"needed over {memory_mb:,} MB, the limit"
    if status == supervisor.OVER_PROCESSES:
        return f"started over {supervisor.MAX_PROCESSES} processes, the limit"
    return describe_exit(status)


def _environment(names: Sequence[str], isolated: bool) -> dict[str, str]:
    def inherits(name: str, value: str) -> bool:
        usual = name in _INHERITED + _THREADS if isolated else not is_secret(name, value)
        return usual or name in names

    defaults = {"HOME": _SCRATCH, "PYTHONHASHSEED": "0", **dict.fromkeys(_THREADS, "1")}
    inherited = {name: value for name, value in os.environ.items() if inherits(name, value)}
    return defaults | inherited | {"PYTHONPATH": os.pathsep.join(_package_folders())}


def _package_folders() -> list[str]:
    """Return where packages are found, leaving out the folder of the program that is running."""
    listed = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    installed = [each for each in map(str, sys.path) if each.endswith("-packages")]
    return [str(Path(each).absolute()) for each in listed + installed]


def _mounts(readable: Sequence[Path], script: Path) -> Mounts:
    packages = list(map(Path, _package_folders()))
    shown = {*map(Path, (*_SYSTEM, sys.prefix, sys.base_prefix)), *packages, script, *readable}
    shown |= {link for link in _python_links() if not shown.intersection(link.parents)}
    hidden = [path for folder in (*readable, *packages) for path in private_within(folder)]
    return {**read_only(shown, hidden), Path(_SCRATCH): ["--tmpfs", _SCRATCH]}


def _python_links() -> Iterator[Path]:
    """Yield each step from a virtual environment's Python to the real one."""
    path = Path(sys.executable)
    while path.is_symlink():
        yield (path := Path(os.path.normpath(path.parent / path.readlink())))


PREFIX = "flashevolve-scratch-"


class ScratchFolder:
    """Holds a folder at `path`, which is locked for as long as it is in use."""

    def __init__(self) -> None:
        _remove_abandoned()
        # It takes its name only once it is locked, so that no other run can take it for abandoned.
        made = Path(tempfile.mkdtemp(prefix="flashevolve-")).resolve()
        self._lock = os.open(made, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.path = made.rename(made.with_name(made.name.replace("flashevolve-", PREFIX)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            remove(self.path)
        os.close(self._lock)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, lock := os.open(folder, os.O_RDONLY | os.O_NOFOLLOW))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_uid == os.getuid():
                remove(folder)


def remove(path: Path) -> None:
    """Delete a file or a folder, whatever its permissions. No link is followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(0o700)
    for each in list(path.iterdir()):
        remove(each)
    path.rmdir()

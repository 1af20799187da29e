"""Runs a Python script that may use installed packages, scratch files and child processes.

This is looser than `Process`, which suits code that only computes. It still has no network, and
sees none of the user's files but those that it is shown.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from flashevolve._util.diagnostics import SECRET_NAME
from flashevolve._util.processes import Finished, describe_exit, run_command
from flashevolve.adapters.sandbox import supervisor
from flashevolve.adapters.sandbox.bubblewrap import bubblewrap
from flashevolve.adapters.sandbox.process import call_closed
from flashevolve.usercode.handle import CallCancelled

_SCRATCH = "/sandbox"
_SYSTEM = (
    "/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache",
    "/etc/localtime", "/sys/devices/system/cpu",
)  # fmt: skip
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH")
# Numerical libraries would start a thread for each core, in each of the scripts that run at once.
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_KEPT_OUTPUT = 1 << 20


def run_script(
    script: Path,
    input: bytes,
    *,
    seconds: float,
    memory_mb: int,
    readable: Sequence[Path] = (),
    env: Sequence[str] = (),
    isolated: bool = True,
) -> Finished:
    """Run a script with this Python, in an empty scratch folder that is also its TMPDIR.

    It can read `readable`, but for the hidden entries directly in them, such as `.env`. It inherits
    the variables that `env` names. Unless `isolated`, only the limits hold, and keys are withheld.
    """
    start = [sys.executable, "-I", "-S", supervisor.__file__, str(int(isolated))]
    command = [*start, str(memory_mb << 20), sys.executable, "-B", "-P", "-X", "utf8", str(script)]
    with tempfile.TemporaryDirectory(prefix="flashevolve-", ignore_cleanup_errors=True) as folder:
        variables = _environment(env, isolated) | {"TMPDIR": _SCRATCH if isolated else folder}
        if isolated:
            mounts = _mounts(readable, [script, Path(supervisor.__file__)])
            command = [*bubblewrap(mounts, _SCRATCH), *command]
        closed = call_closed()
        finished = run_command(
            command,
            input=input,
            seconds=seconds,
            cancelled=closed,
            keep=_KEPT_OUTPUT,
            env=variables,
            cwd=folder,
        )
    if closed.is_set():
        raise CallCancelled
    return finished


def describe_ending(status: int, memory_mb: int) -> str:
    """Say how a script ended, in words that follow its name."""
    if status == supervisor.OVER_MEMORY:
        return f"needed over {memory_mb:,} MB, the limit"
    if status == supervisor.OVER_PROCESSES:
        return f"started over {supervisor.MAX_PROCESSES} processes, the limit"
    return describe_exit(128 - status if 128 < status < 160 else status)


def _environment(names: Sequence[str], isolated: bool) -> dict[str, str]:
    def inherits(name: str) -> bool:
        usual = name in _INHERITED + _THREADS if isolated else not SECRET_NAME.search(name)
        return usual or name in names

    defaults = {"HOME": _SCRATCH, "PYTHONHASHSEED": "0", **dict.fromkeys(_THREADS, "1")}
    inherited = {name: value for name, value in os.environ.items() if inherits(name)}
    return defaults | inherited | {"PYTHONPATH": os.pathsep.join(_package_folders())}


def _package_folders() -> list[str]:
    """Return where packages are found, leaving out the folder of the program that is running."""
    listed = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    installed = [each for each in map(str, sys.path) if each.endswith("-packages")]
    return [str(Path(each).absolute()) for each in listed + installed]


def _mounts(readable: Sequence[Path], scripts: Sequence[Path]) -> list[str]:
    """Return the mounts, with outer folders first so that none covers an inner one."""
    python = (sys.prefix, sys.base_prefix, *_package_folders())
    shown = {path for path in (*map(Path, (*_SYSTEM, *python)), *scripts, *readable) if path.name}
    shown |= {link for link in _python_links() if not shown.intersection(link.parents)}
    mounts = {path: ["--ro-bind-try", str(path), str(path)] for path in shown}
    for path in _hidden_in([*readable, *map(Path, _package_folders())]):
        cover = (
            ["--tmpfs", str(path), "--remount-ro"] if path.is_dir() else ["--dev-bind", os.devnull]
        )
        if not any(each.is_relative_to(path) for each in shown):
            mounts[path] = [*cover, str(path)]
    scratch = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--tmpfs", _SCRATCH]
    return [*scratch, *(word for path in sorted(mounts) for word in mounts[path])]


def _python_links() -> Iterator[Path]:
    """Yield each step from a virtual environment's Python to the real one."""
    path = Path(sys.executable)
    while path.is_symlink():
        yield (path := Path(os.path.normpath(path.parent / path.readlink())))


def _hidden_in(folders: Sequence[Path]) -> Iterator[Path]:
    for folder in folders:
        if not folder.name.endswith("-packages"):
            yield from (path for path in folder.glob(".*") if not path.is_symlink())

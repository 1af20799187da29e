"""Builds bubblewrap commands, and says why one cannot start.

A sandbox begins empty. It has only what is mounted in it, so a file that nobody thought of is
hidden, and so are other processes and, unless it is asked for, the network.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

from flashevolve.errors import FlashEvolveError, StageFailed

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
LIBRARIES = Path(sys.base_prefix, sys.platlibdir).resolve()
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
_NOBODY = "65534"
_SHOW = "--ro-bind-try"
_REMEDIES = {
    ("RTM_NEWADDR", "uid map"): (
        "AppArmor causes this on Ubuntu 24.04 and later: give bwrap a profile that allows userns, "
        "or set the sysctl kernel.apparmor_restrict_unprivileged_userns to 0"
    ),
    ("mount proc",): (
        "A container that masks parts of /proc causes this: for Docker, add "
        "--security-opt systempaths=unconfined"
    ),
}
"""By words in bwrap's error."""

Mounts = Mapping[Path, list[str]]
"""The options of bwrap that make each path."""


class GuestFailed(FlashEvolveError):
    """Reports a fault of the confined code. The message is feedback for the model that wrote it."""


class NoSandbox(StageFailed):
    """Reports that no sandbox can start, which stops the run and fails no candidate."""

    def __init__(self, cause: str) -> None:
        known = (text for signs, text in _REMEDIES.items() if any(x in cause for x in signs))
        self.cause = cause
        self.remedy = next(known, "On Linux, install bubblewrap and allow user namespaces")
        super().__init__(
            f"model-written code needs a sandbox, and {cause}. {self.remedy}. To let that code run "
            "with your files and network within its reach, pass --run-code-without-sandbox (in "
            "Python, run_code_without_sandbox=True).",
            fatal=True,
        )

    def __reduce__(self) -> tuple[type[NoSandbox], tuple[str]]:
        return NoSandbox, (self.cause,)


def bubblewrap(mounts: list[str], folder: str = "/", *, network: bool = False) -> list[str]:
    """Return the start of a command that sees only `mounts`, and works in `folder`."""
    if (program := shutil.which("bwrap")) is None:
        raise NoSandbox("there is no bwrap on PATH")
    alone = ["--unshare-all", *(["--share-net"] if network else ["--hostname", "sandbox"])]
    if network and os.getuid() == 0:  # an agent's own sandbox cannot start as a powerless root
        alone += ["--unshare-user", "--uid", _NOBODY, "--gid", _NOBODY]
    powerless = ["--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1"]
    return [program, *alone, *powerless, *mounts, "--remount-ro", "/", "--chdir", folder, "--"]


def missing_sandbox(*, network: bool = False) -> NoSandbox | None:
    """Start a sandbox with processes of its own, and return why that fails, if it does."""
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    try:
        cause = _cause_of_failure(*bubblewrap(mounts, network=network), "/bin/sh", "-c", ":")
    except NoSandbox as error:
        return error
    return NoSandbox(f"it could not start ({cause})") if cause else None


@functools.cache
def _cause_of_failure(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        return str(error)
    said = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    return said if done.returncode else ""


def read_only(shown: Iterable[Path], hidden: Iterable[Path] = ()) -> dict[Path, list[str]]:
    """Return mounts of the `shown` paths, in which those `hidden` are empty, unless shown too."""
    mounts = {path: [_SHOW, str(path), str(path)] for path in shown if path.name}
    for path in hidden:
        cover = ["--tmpfs"] if path.is_dir() else ["--dev-bind", os.devnull]
        mounts.setdefault(path, [*cover, str(path)])
    return mounts


def in_order(mounts: Mounts) -> list[str]:
    """Return these and the usual mounts, outer ones first so that none covers an inner one."""
    usual = {Path("/proc"): ["--proc", "/proc"], Path("/dev"): ["--dev", "/dev"]}
    every = {**usual, Path("/tmp"): ["--tmpfs", "/tmp"], **mounts}

    def is_shown_already(path: Path) -> bool:
        outer = next((every[each] for each in path.parents if each in every), [""])
        return every[path][0] == outer[0] == _SHOW

    return [word for path in sorted(every) if not is_shown_already(path) for word in every[path]]


def standard_library() -> list[str]:
    """Return read-only mounts of Python and the shared libraries, with all packages hidden."""
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    shown = dict.fromkeys((*_SYSTEM_LIBRARIES, str(LIBRARIES), str(standard), PYTHON))
    mounts = [word for path in shown for word in ("--ro-bind-try", path, path)]
    # /lib is often a link to /usr/lib, and each is mounted, so each copy must be hidden.
    pythons = [standard, *(each for path in shown for each in Path(path).glob("python*"))]
    for packages in {each for python in pythons for each in python.glob("*-packages")}:
        if packages.is_dir() and not packages.is_symlink():
            mounts += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    return mounts

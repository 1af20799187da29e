"""Builds the bubblewrap commands that hide the network, other processes and the user's files."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from flashevolve.errors import FlashEvolveError, StageFailed

# Tells a fault of the confined code from a fault of the machine.


class GuestFailed(FlashEvolveError):
    """Reports a fault of the confined code. The message is feedback for the model that wrote it."""


class NoSandbox(StageFailed):
    """Reports that no sandbox can start, which stops the run and fails no candidate."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"model-written code needs a sandbox, and {cause}. On Linux, install bubblewrap and "
            "allow user namespaces. To let that code run with your files and network within its "
            "reach, pass --run-code-without-sandbox (in Python, run_code_without_sandbox=True).",
            fatal=True,
        )


# Builds the bubblewrap commands that hide the network, other processes and the user's files.


PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
LIBRARIES = Path(sys.base_prefix, sys.platlibdir).resolve()
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")


def bubblewrap(mounts: list[str], folder: str = "/") -> list[str]:
    """Return the start of a command that sees only `mounts`, and works in `folder`."""
    if (program := shutil.which("bwrap")) is None:
        raise NoSandbox("there is no bwrap on PATH")
    alone = ["--unshare-all", "--cap-drop", "ALL", "--new-session", "--hostname", "sandbox"]
    ending = ["--die-with-parent", "--as-pid-1"]
    return [program, *alone, *ending, *mounts, "--remount-ro", "/", "--chdir", folder, "--"]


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

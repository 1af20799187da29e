"""Makes temporary folders that a later run deletes if this process is killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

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

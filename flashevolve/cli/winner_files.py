"""Writes a run's winner into its folder, and never over a file that the user made or edited."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from flashevolve._util.text import encodable
from flashevolve.algorithm import algorithm_of
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.log.files import save
from flashevolve.result import Result
from flashevolve.values import Json

_CHECKSUMS = ".written"  # of all that we wrote here, to tell it from the user's work


def write(result: Result, notes: Json) -> list[Path]:
    """Write the winner's files, and return their paths. One that cannot be written is a warning."""
    folder, files = result.run_dir, _files(result, notes)
    if not folder or not files or not folder.is_dir():
        return []
    ours: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        ours = set((folder / _CHECKSUMS).read_text("ascii").split())
    checksums = "\n".join(sorted(ours | set(map(_checksum, files.values()))))
    written = []
    for path, content in {folder / _CHECKSUMS: checksums.encode(), **files}.items():
        is_list = path not in files
        try:
            if path.is_symlink() or not path.resolve().is_relative_to(folder.resolve()):
                raise ConfigError("it leads out of the run's folder")
            save(path, content, lambda old: is_list or _checksum(old) in ours)  # noqa: B023
        except ConfigError as error:
            cause = "it holds other work" if path.is_file() else str(error).partition(". ")[0]
            note(f"warning: {path} was not written: {cause}. `flashevolve export` has the winner.")
        else:
            written += [] if is_list else [path]
    return written


def existing(result: Result, notes: Json) -> list[Path]:
    """Return the paths of those of the winner's files that are there and up to date."""
    found = []
    for path, content in _files(result, notes).items():
        with contextlib.suppress(OSError):
            found += [path] * (path.is_file() and path.read_bytes() == content)
    return found


def _files(result: Result, notes: Json) -> dict[Path, bytes]:
    form = ResultFormat.in_notes(notes)
    if not result.run_dir or form.winner(result.pool) is result.pool.members[0]:
        return {}
    texts = algorithm_of(notes).winner_files(form.settled(result), notes)
    return {result.run_dir / name: encodable(text).encode() for name, text in texts.items()}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

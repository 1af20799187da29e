"""Runs an external coding agent. It is the user's own program, and has no sandbox."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from flashevolve._util.processes import run_command
from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness.candidates import read_source
from flashevolve.adapters.meta_harness.guest import interface
from flashevolve.adapters.sandbox.process import call_closed
from flashevolve.budget import given, positive
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.metrics.json_replies import objects_in
from flashevolve.usercode.handle import CallCancelled
from flashevolve.values import Json

MANIFEST = "manifest.json"
_KEPT_OUTPUT = 600


@attrs.frozen
class Agent:
    command: Sequence[str]
    seconds: float = attrs.field(default=2400, validator=[given, positive])

    def run(self, files: Mapping[str, str], prompt: str, most: int) -> list[Json]:
        """Run the agent, and return its manifest's candidates, each with its `source`."""
        with tempfile.TemporaryDirectory(prefix="flashevolve-", ignore_cleanup_errors=True) as name:
            folder = Path(name).resolve()
            base = Path(interface.__file__).read_text("utf-8")
            for path, text in {**files, "interface.py": base}.items():
                _write(folder / "archive" / path, text)
            _write(folder / "PROMPT.md", prompt)
            ending = self._wait_for(folder)
            if not (folder / MANIFEST).exists():
                raise StageFailed(f"the agent wrote no {MANIFEST}. {ending}")
            return _candidates(folder, most)

    def _wait_for(self, folder: Path) -> str:
        """Run the agent, and say how it ended."""
        closed, prompt = call_closed(), (folder / "PROMPT.md").read_bytes()
        try:
            status, output, _ = run_command(
                self.command,
                input=prompt,
                seconds=self.seconds,
                cancelled=closed,
                keep=_KEPT_OUTPUT,
                cwd=folder,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise StageFailed(f"the agent cannot start: {error}", fatal=True) from None
        if closed.is_set():
            raise CallCancelled
        how = f"ran out of its {self.seconds:g} s" if status is None else f"exited with {status}"
        return f"It {how}, and its output ended with: {' '.join(output.split()) or 'nothing'}"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8", errors="backslashreplace")


def _candidates(folder: Path, most: int) -> list[Json]:
    """Read the manifest. A bad entry costs only itself, unless all are bad."""
    try:
        objects = objects_in(_read(folder, MANIFEST))
    except ValueError as error:
        raise StageFailed(f"the agent's {MANIFEST} cannot be read: {error}") from None
    entries = objects[0].get("candidates", objects) if objects else None
    found, problem = list[Json](), 'it has no list of "candidates"'
    for entry in entries if isinstance(entries, list) else ():
        try:
            source = _read(folder, entry.get("file") if isinstance(entry, dict) else None)
        except ValueError as error:
            problem = str(error)
            continue
        found.append({"name": Path(entry["file"]).stem, **entry, "source": source})
        if len(found) == most:
            break
    if not found:
        raise StageFailed(f"the agent's {MANIFEST} gives no harness: {problem}")
    return found


def _read(folder: Path, name: object) -> str:
    path = os.path.realpath(folder / str(name))
    if not (Path(path).is_relative_to(folder) and os.path.isfile(path)):  # noqa: PTH113
        raise ConfigError(f"{one_line(name, 100)!r} is not a file in the agent's folder")
    return read_source(Path(path))

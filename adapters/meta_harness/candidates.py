"""Makes work items of harnesses, and supplies those from outside the search.

Those are the standard seeds, and the files that an external coding agent writes. A harness may not
quote the validation rows that its proposer read in the traces. A paraphrase or a table of keywords
passes that check, which is why test rows exist.
"""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import attrs

from flashevolve._util.processes import run_command
from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness.evaluation import HarnessRows
from flashevolve.adapters.meta_harness.guest import interface
from flashevolve.adapters.sandbox.process import call_closed
from flashevolve.budget import given, positive
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.items import Work
from flashevolve.metrics.json_replies import objects_in
from flashevolve.pool import Member
from flashevolve.tasks.guards import CopyCheck, count_tokens
from flashevolve.tasks.preparing import read_text
from flashevolve.usercode import CallCancelled
from flashevolve.values import Json

SOURCE = "harness"
"""The artifact's one component."""

MAX_SOURCE = 200_000
_MAX_NAME, _MAX_NOTE, _MAX_TAGS = 40, 600, 8
_FIELDS = ("input", "answer")


class Notes(TypedDict):
    """The data of an item that holds a harness. The last two come from the compact proposer."""

    name: str
    hypothesis: str
    findings: str
    kind: str
    tags: list[str]
    settings: NotRequired[Mapping[str, Json]]
    change: NotRequired[Mapping[str, Json]]


def read_source(path: Path) -> str:
    source = read_text(str(path))
    if len(source) > MAX_SOURCE:
        raise ConfigError(f"{path} has over {MAX_SOURCE:,} characters, the limit")
    return source


def slug(name: object) -> str:
    """Make a name safe as a folder's."""
    return re.sub(r"[^a-z0-9]+", "-", str(name or "").lower())[:_MAX_NAME].strip("-") or "unnamed"


def name_of(member: Member) -> str:
    return f"{member.serial:03}-{member.data['name']}"


def seed_notes(name: str) -> Notes:
    return {**_notes({"name": name}), "kind": "seed"}


def candidate(source: str, claims: Mapping[str, Json], base: Member | None, **more: Json) -> Work:
    """Return the work of checking a harness. A model's `claims` may be missing or mistyped."""
    notes = _notes(claims)
    parents, data = (base.serial,) if base else (), {**notes, **more}
    return Work(artifact={SOURCE: source}, data=data, parents=parents, reason=notes["hypothesis"])


def _notes(claims: Mapping[str, Json]) -> Notes:
    tags = claims.get("tags")
    return {
        "name": slug(claims.get("name")),
        "hypothesis": one_line(claims.get("hypothesis") or "", _MAX_NOTE),
        "findings": one_line(claims.get("findings") or "", _MAX_NOTE),
        "kind": "explore" if claims.get("kind") == "explore" else "exploit",
        "tags": [slug(tag) for tag in tags[:_MAX_TAGS]] if isinstance(tags, list) else [],
    }


class Copying:
    """Finds quotations of validation rows that are in no training row or `public` text."""

    def __init__(self, task: HarnessRows, public: Iterable[str]) -> None:
        secret, known = (
            [row[field] for row in map(task.shown, rows) for field in _FIELDS]
            for rows in (task.val, task.train)
        )
        self.check = CopyCheck(secret, "\n".join([*public, *known]), secret=True)

    def complaint(self, source: str) -> str | None:
        if (copied := self.check.find(source)) is None:
            return None
        row, field = divmod(copied.index_of_input, len(_FIELDS))
        return (
            f"its source quotes the {_FIELDS[field]} of validation row {row} "
            f"({one_line(copied.words, 60)!r}). A harness must learn from the training rows alone."
        )


# The standard seeds


_NO_MEMORY = """\
INSTRUCTION = {instruction!r}


class NoMemory(Harness):
    def predict(self, text):
        return self.call_llm(f"{{INSTRUCTION}}\\n\\nInput: {{text}}\\nAnswer:").strip()
"""

_FEW_SHOT = """\
INSTRUCTION = {instruction!r}
MAX_CHARACTERS = {characters}


class FewShot(Harness):
    def __init__(self, llm):
        super().__init__(llm)
        self.examples = ""

    def learn_from_batch(self, batch):
        for record in batch:
            example = f"Input: {{record['input']}}\\nAnswer: {{record['answer']}}\\n\\n"
            if example not in self.examples and len(self.examples + example) <= MAX_CHARACTERS:
                self.examples += example

    def predict(self, text):
        prompt = f"{{INSTRUCTION}}\\n\\n{{self.examples}}Input: {{text}}\\nAnswer:"
        return self.call_llm(prompt).strip()
"""

FRAME = "\n\nInput: \nAnswer:"
"""What the standard seeds put around the instruction and an input."""

_CHARACTERS, _COMPACT_CHARACTERS = 30_000, 800


def standard_seeds(instruction: str, task: HarnessRows, *, compact: bool) -> dict[str, str]:
    """Return the no-memory harness and, if the training rows have answers, the few-shot one."""
    examples = [task.shown(row) for row in task.train]
    characters = _COMPACT_CHARACTERS if compact else _CHARACTERS
    if task.max_prompt_tokens:
        room = task.max_prompt_tokens - count_tokens(instruction + FRAME) - 1
        texts = [f"{row['input']} {row['answer']}" for row in examples]
        characters = min(characters, int(room * min(len(x) / count_tokens(x) for x in texts)))
    no_memory, few_shot = _NO_MEMORY, _FEW_SHOT
    if task.is_template:  # the filled instruction holds the input already
        no_memory = no_memory.replace(r"\n\nInput: {{text}}\nAnswer:", "")
        few_shot = few_shot.replace(
            r"{{INSTRUCTION}}\n\n{{self.examples}}Input: {{text}}\nAnswer:",
            "{{self.examples}}{{INSTRUCTION}}",
        )
    seeds = {"no-memory": no_memory.format(instruction=instruction)}
    if any(row["answer"] for row in examples):
        seeds["few-shot"] = few_shot.format(instruction=instruction, characters=max(0, characters))
    return seeds


# An external coding agent. It is the user's own program, and has no sandbox.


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

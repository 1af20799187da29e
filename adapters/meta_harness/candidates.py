"""Makes a work item of a proposed harness and of what its proposer says about it.

A harness may not quote the validation rows that its proposer read in the traces. A paraphrase or a
table of keywords passes that check, which is why test rows exist.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness.task import Task
from flashevolve.errors import ConfigError
from flashevolve.items import Work
from flashevolve.pool import Member
from flashevolve.tasks.guards import CopyCheck
from flashevolve.tasks.preparing import read_text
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

    def __init__(self, task: Task, public: Iterable[str]) -> None:
        secret, known = (
            [row[field] for row in map(task.shown, rows) for field in _FIELDS]
            for rows in (task.val, task.train)
        )
        self._check = CopyCheck(secret, "\n".join([*public, *known]), secret=True)

    def complaint(self, source: str) -> str | None:
        if (copied := self._check.find(source)) is None:
            return None
        row, field = divmod(copied.index_of_input, len(_FIELDS))
        return (
            f"its source quotes the {_FIELDS[field]} of validation row {row} "
            f"({one_line(copied.words, 60)!r}). A harness must learn from the training rows alone."
        )

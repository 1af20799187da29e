"""Makes a work item of a proposed harness and of what its proposer says about it.

It finds quotations. A paraphrase or a table of keywords passes, which is why test rows exist.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness.task import Task
from flashevolve.errors import ConfigError
from flashevolve.items import Work
from flashevolve.pool import Member
from flashevolve.tasks.preparing import read_text
from flashevolve.values import Json

# Makes a work item of a proposed harness and of what its proposer says about it.


SOURCE = "harness"
"""The artifact's one component."""

MAX_SOURCE = 200_000
_MAX_NAME, _MAX_NOTE, _MAX_TAGS = 40, 600, 8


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


# Notices validation rows that a proposer has copied from the traces into a harness.


_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_]+")  # a character, in scripts that have no spaces
_ESCAPE = re.compile(r"\\[nrt]")
_QUOTATION = 8  # words
_TELLING = 12  # characters; a shorter text may well be there by chance

Phrase = tuple[str, ...]


class Copying:
    """Finds quotations of validation rows that are in no training row or `public` text."""

    def __init__(self, task: Task, public: Iterable[str]) -> None:
        self._secrets: dict[Phrase, str] = {}
        for number, row in enumerate(map(task.shown, task.val)):
            for field in ("input", "answer"):
                words = _words(row[field])
                if len(" ".join(words)) >= _TELLING:
                    place = f"the {field} of validation row {number}"
                    self._secrets.update(dict.fromkeys(_phrases(words, _QUOTATION), place))
        self._lengths = sorted(set(map(len, self._secrets)))
        known = (row[field] for row in map(task.shown, task.train) for field in ("input", "answer"))
        self._public = [*public, *known]

    def complaint(self, source: str) -> str | None:
        words = _words(source)
        phrases = (phrase for length in self._lengths for phrase in _phrases(words, length))
        for phrase in filter(self._secrets.__contains__, phrases):
            if f" {(quoted := ' '.join(phrase))} " not in self._public_words:
                return (
                    f"its source quotes {self._secrets[phrase]} ({one_line(quoted, 60)!r}). "
                    "A harness must learn from the training rows alone."
                )
        return None

    @functools.cached_property
    def _public_words(self) -> str:
        return "".join(f" {' '.join(_words(text))} |" for text in self._public)


def _words(text: str) -> Phrase:
    return tuple(_WORD.findall(_ESCAPE.sub(" ", text).casefold()))


def _phrases(words: Phrase, length: int) -> Iterator[Phrase]:
    return (words[start : start + length] for start in range(max(1, len(words) - length + 1)))

"""Defines a playbook, and reads and writes ACE's text form of it."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from flashevolve._util.markup import unfence
from flashevolve._util.text import count_tokens, encodable
from flashevolve.errors import ConfigError
from flashevolve.tasks.preparing import read_text

OTHERS = "OTHERS"
_ABBREVIATIONS = {
    "STRATEGIES & INSIGHTS": "sai",
    "FORMULAS & CALCULATIONS": "calc",
    "CODE SNIPPETS & TEMPLATES": "code",
    "COMMON MISTAKES TO AVOID": "err",
    "PROBLEM-SOLVING HEURISTICS": "prob",
    "CONTEXT CLUES & INDICATORS": "ctx",
    OTHERS: "misc",
}
STANDARD = tuple(_ABBREVIATIONS)


def abbreviation(section: str) -> str:
    if section in _ABBREVIATIONS:
        return _ABBREVIATIONS[section]
    words = re.findall("[a-z]+", section.lower().replace("&", " and ")) or ["misc"]
    return words[0][:4] if len(words) == 1 else "".join(word[0] for word in words[:5])


def section_called(name: str, sections: Sequence[str]) -> str:
    """Find the heading that a model means by `common_mistakes`, say, or `err`."""
    wanted = _words(name)
    exact = (each for each in sections if wanted in (_words(each), {abbreviation(each)}))
    partial = (each for each in sections if wanted and wanted <= _words(each))
    return next(exact, None) or next(partial, OTHERS)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold())) - {"and"}


_HEADING = re.compile(r"##(?!#)\s*(\S.*)")
_COUNTED = re.compile(r"(?:[-*]\s+)?\[([^\]]+)\]\s*helpful=(\d{1,9})\s*harmful=(\d{1,9})\s*::(.*)")
_UNCOUNTED = re.compile(r"(?:[-*]\s+)?\[([a-z]+-\d{5,9})\](?:\s*::)?(.*)")
_LAST_ID = re.compile(r"# last id: (\d{1,9})$")
_SERIAL = re.compile(r"\d{1,9}$")


@attrs.frozen
class Bullet:
    """A piece of advice, and how often a reflection found it helpful or harmful."""

    id: str
    section: str
    text: str
    helpful: int = 0
    harmful: int = 0

    @functools.cached_property
    def line(self) -> str:
        return f"[{self.id}] helpful={self.helpful} harmful={self.harmful} :: {self.text}"


@attrs.frozen(repr=False)
class Playbook:
    """Bullets under headings. `last_id` is the highest serial that was ever given out."""

    bullets: tuple[Bullet, ...] = ()
    sections: tuple[str, ...] = STANDARD
    last_id: int = 0

    @classmethod
    def parse(cls, text: str, source: str = "the playbook") -> Playbook:
        """Read ACE's text form. Advice with no id, or with one that is taken, gets a new one."""
        reader = _Reader()
        for line in unfence(_with_plain_lines(text).lstrip()).split("\n"):
            reader.read(line)
        if reader.drafts and not reader.recognised:
            raise ConfigError(
                f"{source} is not in ACE's form. It needs a heading such as '## OTHERS', or lines "
                "such as '[misc-00001] helpful=0 harmful=0 :: Check the units.'"
            )
        return reader.playbook()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Playbook:
        name = os.fspath(path)
        text = read_text(name)
        if not text.strip():
            raise ConfigError(f"{name} is empty. To start with no bullets, name no playbook.")
        return cls.parse(text, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).expanduser().write_bytes(encodable(f"{self.text}\n").encode())

    @functools.cached_property
    def text(self) -> str:
        """Return ACE's text form. It ends with a comment if the newest id no longer shows."""
        lines = {section: [f"## {section}"] for section in self.sections}
        for bullet in self.bullets:
            lines.setdefault(bullet.section, [f"## {bullet.section}"]).append(bullet.line)
        blocks = ["\n".join(each) for each in lines.values()]
        if self.last_id > highest_serial(bullet.id for bullet in self.bullets):
            blocks.append(f"# last id: {self.last_id:05}")
        return "\n\n".join(blocks)

    @property
    def tokens(self) -> int:
        """Estimate the size in tokens."""
        return count_tokens(self.text)

    @functools.cached_property
    def _by_id(self) -> dict[str, Bullet]:
        return {bullet.id: bullet for bullet in self.bullets}

    def get(self, id: str) -> Bullet | None:
        return self._by_id.get(id)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Playbook of {len(self.bullets):,} bullets, about {self.tokens:,} tokens>"


def arranged(bullets: Iterable[Bullet], sections: Iterable[str], last_id: int) -> Playbook:
    """Build a playbook whose bullets are in the order of its text."""
    under: dict[str, list[Bullet]] = {section: [] for section in sections}
    for bullet in bullets:
        under.setdefault(bullet.section, []).append(bullet)
    return Playbook(tuple(itertools.chain(*under.values())), tuple(under), last_id)


def new_id(section: str, serial: int) -> str:
    return f"{abbreviation(section)}-{serial:05}"


def highest_serial(ids: Iterable[str]) -> int:
    return max(map(serial_of, ids), default=0)


@functools.lru_cache(maxsize=16_384)
def serial_of(id: str) -> int:
    return int(found[0]) if (found := _SERIAL.search(id)) else 0


def as_bullet_text(text: str) -> str:
    """Tidy a model's advice, so that no line reads as a heading or as another bullet."""
    first, *rest = _with_plain_lines(text).strip().split("\n")
    if echoed := _COUNTED.match(first) or _UNCOUNTED.match(first):
        first = echoed.groups()[-1]
    lines = [first.rstrip()]
    for line in rest:
        lines.append(f"> {line.strip()}" if _is_structure(line) else line.rstrip())
    return "\n".join(lines).strip()


def _is_structure(line: str) -> bool:
    return any(each.match(line.strip()) for each in (_HEADING, _COUNTED, _UNCOUNTED, _LAST_ID))


def _with_plain_lines(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text).replace("\0", "").replace("\ufeff", "")


@attrs.define
class _Draft:
    id: str | None
    section: str
    lines: list[str]
    helpful: int = 0
    harmful: int = 0


class _Reader:
    def __init__(self) -> None:
        self.drafts: list[_Draft] = []
        self.recognised = False
        self._sections: list[str] = []
        self._open: _Draft | None = None  # the bullet that further lines belong to
        self._last_id = 0

    def read(self, line: str) -> None:
        bare, section = line.strip(), self._sections[-1] if self._sections else OTHERS
        if found := _COUNTED.match(bare):
            self._begin(_Draft(found[1].strip(), section, [found[4]], int(found[2]), int(found[3])))
        elif found := _UNCOUNTED.match(bare):
            self._begin(_Draft(found[1], section, [found[2]]))
        elif found := _HEADING.match(bare):
            self._sections.append(found[1])
            self._open, self.recognised = None, True
        elif found := _LAST_ID.match(bare):
            self._last_id = int(found[1])
        elif self._open:
            self._open.lines.append(line.rstrip())
        elif bare:
            self.drafts.append(_Draft(None, section, [re.sub(r"^[-*]\s+", "", bare)]))

    def _begin(self, draft: _Draft) -> None:
        self.drafts.append(draft)
        self._open, self.recognised = draft, True

    def playbook(self) -> Playbook:
        last = max(self._last_id, highest_serial(draft.id or "" for draft in self.drafts))
        serials = itertools.count(last + 1)
        bullets = list(self._bullets(serials))
        return arranged(bullets, self._sections or STANDARD, next(serials) - 1)

    def _bullets(self, serials: Iterator[int]) -> Iterator[Bullet]:
        taken: set[str] = set()
        for draft in self.drafts:
            id = draft.id
            if not id or id in taken:
                id = new_id(draft.section, next(serials))
            taken.add(id)
            text = "\n".join(draft.lines).strip()
            yield Bullet(id, draft.section, text, draft.helpful, draft.harmful)

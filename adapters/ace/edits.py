"""Applies edits and counts to a playbook that may have changed since they were written.

One changed word can be the whole point of a bullet: another tag, another divisor. So two count as
the same only if one is the other with a few words left out, and keeping the longer loses nothing.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

import attrs

from flashevolve._util.text import count_tokens
from flashevolve.adapters.ace.playbook import (
    Bullet,
    Playbook,
    arranged,
    new_id,
    serial_of,
)
from flashevolve.errors import ConfigError

# Bullets that say the same, by their words


_SHARED = 0.75  # of the longer text's words
_WORD = re.compile(r"\d+(?:[.,]\d+)*|\w+(?:['’]t)?|[+*/^%=<>()×÷−]|(?<!\w)-|-(?![^\W\d])")
_FILLER = frozenset({"a", "an", "the", "always", "please", "that", "you", "your", "should", "must"})
_DECISIVE = re.compile(
    r"[\W\d].*|.*['’]t|no|not|never|cannot|nor|non|without|except|unless|avoid|only|if|when"
)


def fuller(first: str, second: str) -> str | None:
    """Return the one of two texts that says all that the other does, if there is one."""
    kept, other = (second, first) if len(_words(second)) > len(_words(first)) else (first, second)
    long, short = _words(kept), _words(other)
    if not short or len(short) < _SHARED * len(long):
        return kept if first == second else None
    matched = 0
    for word in long:
        if matched < len(short) and word == short[matched]:
            matched += 1
        elif _DECISIVE.fullmatch(word):
            return None
    return kept if matched == len(short) else None


def duplicates(text: str, bullets: Iterable[Bullet]) -> list[Bullet]:
    """List the bullets that say the same as the text."""
    # A duplicate lacks few of the words, which rules out nearly every bullet at a glance.
    bits, spare = _bits(text), len(_words(text)) * (1 - _SHARED)
    near = [bullet for bullet in bullets if (bits & ~_bits(bullet.text)).bit_count() <= spare]
    return [bullet for bullet in near if fuller(bullet.text, text)]


def closest(text: str, bullets: Iterable[Bullet]) -> Bullet | None:
    """Return the bullet with the largest share of its words in the text, if any has half."""
    words, own = set(_words(text)), {bullet: set(_words(bullet.text)) for bullet in bullets}
    shares = {bullet: len(words & each) / (len(each) or 1) for bullet, each in own.items()}
    return max((b for b in shares if shares[b] >= 0.5), key=shares.__getitem__, default=None)


def _words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text.casefold()) if word not in _FILLER]


@functools.lru_cache(maxsize=16_384)
def _bits(text: str) -> int:
    """Set one bit for each word. Which one differs between processes, and changes no answer."""
    return sum({1 << hash(word) % 256 for word in _words(text)})


# Edits


Tag: TypeAlias = tuple[str, Literal["helpful", "harmful"]]

PRUNED_AT = 3  # more harmful counts than helpful ones


class BulletEdit(TypedDict):
    """An order to replace the bullets in `seen` with one that has this `text`.

    With none it adds, with one it updates, with several it merges, and with no text it deletes.
    `seen` has their texts, by id, as the curator saw them.
    """

    seen: dict[str, str]
    section: str
    text: str


def kind_of(edit: BulletEdit) -> str:
    return ("ADD", "UPDATE", "MERGE")[min(2, len(edit["seen"]))] if edit["text"] else "DELETE"


def described(edit: BulletEdit) -> str:
    target = " ".join(edit["seen"]) or f"to {edit['section']}"
    return f"{kind_of(edit)} {target}{edit['text'] and ': '}{edit['text']}"


@attrs.frozen
class Head:
    """The newest playbook. `merged` says which bullet took the place of each that was merged."""

    playbook: Playbook
    merged: Mapping[str, str] = attrs.field(factory=dict, hash=False)

    def amended(self, edits: Iterable[BulletEdit], tags: Iterable[Tag], max_tokens: int) -> Head:
        draft = _Draft(self)
        for tag in tags:
            draft.count(*tag)
        for edit in edits:
            draft.apply(edit)
        draft.prune()
        return Head(draft.within(max_tokens), draft.merged)


class _Draft:
    def __init__(self, head: Head) -> None:
        self.merged = dict(head.merged)
        self._before = head.playbook
        self._bullets = {bullet.id: bullet for bullet in head.playbook.bullets}
        self._last_id = head.playbook.last_id
        self._marked_harmful: set[str] = set()

    def count(self, id: str, counter: str) -> None:
        if bullet := self._successor(id):
            helpful = counter == "helpful"
            self._bullets[bullet.id] = attrs.evolve(
                bullet, helpful=bullet.helpful + helpful, harmful=bullet.harmful + (not helpful)
            )
            self._marked_harmful.update([] if helpful else [bullet.id])

    def apply(self, edit: BulletEdit) -> None:
        targets = list(dict.fromkeys(filter(None, map(self._successor, edit["seen"]))))
        # What another edit has written meanwhile was not the curator's to replace.
        unseen = [bullet for bullet in targets if not _was_seen(bullet, edit)]
        if edit["text"]:
            text = functools.reduce(_joined, [*(each.text for each in unseen), edit["text"]])
            self._write(targets, edit["section"], text)
            return
        for bullet in targets:
            if bullet in unseen:
                self.count(bullet.id, "harmful")
            else:
                del self._bullets[bullet.id]

    def prune(self) -> None:
        for bullet in filter(None, map(self._successor, sorted(self._marked_harmful))):
            if bullet.harmful - bullet.helpful >= PRUNED_AT:
                del self._bullets[bullet.id]

    def within(self, max_tokens: int) -> Playbook:
        """Evict the least helpful, oldest first. New bullets go last: they have had no chance."""
        playbook = self._playbook()
        if playbook.tokens <= max_tokens:
            return playbook

        def worth(bullet: Bullet) -> tuple[bool, bool, int, int]:
            fits = count_tokens(bullet.line) < max_tokens / 2
            is_new = self._before.get(bullet.id) is None
            return fits, is_new, bullet.helpful - bullet.harmful, serial_of(bullet.id)

        leaving = sorted(playbook.bullets, key=worth, reverse=True)
        while leaving and (excess := playbook.tokens - max_tokens) > 0:
            while leaving and excess > 0:
                excess -= count_tokens(f"{self._bullets.pop(leaving.pop().id).line}\n")
            playbook = self._playbook()
        return playbook

    def _playbook(self) -> Playbook:
        return arranged(self._bullets.values(), self._before.sections, self._last_id)

    def _successor(self, id: str) -> Bullet | None:
        while id in self.merged:
            id = self.merged[id]
        return self._bullets.get(id)

    def _write(self, targets: Sequence[Bullet], section: str, text: str) -> None:
        group = list(targets)
        for duplicate in duplicates(text, self._bullets.values()):
            if duplicate not in targets and (both := fuller(duplicate.text, text)):
                group, text = [*group, duplicate], both
        if not group:
            self._last_id += 1
            group = [Bullet(new_id(section, self._last_id), section, text)]
        first, *others = sorted(group, key=lambda bullet: serial_of(bullet.id))
        helpful, harmful = sum(b.helpful for b in group), sum(b.harmful for b in group)
        self._bullets[first.id] = Bullet(first.id, first.section, text, helpful, harmful)
        for other in others:
            del self._bullets[other.id]
            self.merged[other.id] = first.id


def _was_seen(bullet: Bullet, edit: BulletEdit) -> bool:
    """Say whether a bullet holds nothing that the curator did not read."""
    return any(fuller(text, bullet.text) == text for text in edit["seen"].values())


def _joined(first: str, second: str) -> str:
    if second in first:
        return first
    return second if first in second else fuller(first, second) or f"{first} {second}"


# Texts that mean nearly the same, by their embeddings. This needs an extra.


Embed: TypeAlias = Callable[[list[str]], Any]

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SIMILAR = 0.9  # cosine
_BATCH = 32


def require(source: str | Embed) -> None:
    needed = ["numpy", "torch", "transformers"] if isinstance(source, str) else ["numpy"]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ConfigError(
            f"merging by embeddings needs {missing[0]}: pip install 'flashevolve[embeddings]'"
        )


def neighbours(source: str | Embed, known: Sequence[str], new: Sequence[str]) -> list[list[int]]:
    """List, for each new text, the places of similar ones among the known and earlier new."""
    vectors = _embedder(source).vectors([*known, *new])
    alike = vectors[len(known) :] @ vectors.T >= _SIMILAR
    return [row[:place].nonzero()[0].tolist() for place, row in enumerate(alike, len(known))]


class _Embedder:
    def __init__(self, embed: Embed) -> None:
        self._embed = embed
        self._recent: dict[str, Any] = {}

    def vectors(self, texts: Sequence[str]) -> Any:
        """Return unit vectors, embedding only the texts that the last call lacked."""
        numpy = importlib.import_module("numpy")
        found = {text: self._recent.get(text) for text in texts}
        missing = [text for text, vector in found.items() if vector is None]
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            for text, vector in zip(batch, numpy.asarray(self._embed(batch), float), strict=True):
                found[text] = vector / (numpy.linalg.norm(vector) or 1)
        self._recent = found
        return numpy.stack([found[text] for text in texts])


@functools.lru_cache(maxsize=2)
def _embedder(source: str | Embed) -> _Embedder:
    return _Embedder(_from_hub(source) if isinstance(source, str) else source)


def _from_hub(name: str) -> Embed:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()

    def embed(texts: list[str]) -> Any:
        whole = [text.encode(errors="replace").decode() for text in texts]
        batch = tokenizer(whole, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states = model(**batch).last_hidden_state
        return (states * batch["attention_mask"].unsqueeze(-1)).sum(1).float().numpy()

    return embed

"""BM25 over the 2017 Wikipedia abstracts, or over any file of titles and texts."""

from __future__ import annotations

import hashlib
import json
import os
import re
import string
import tarfile
import tempfile
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.rows import table

from . import sources
from .sources import Row, needed

_ABSTRACTS = (
    "dspy/cache/resolve/ef6a5e72a98b47cef31574a400fea8fe149559a3/wiki.abstracts.2017.tar.gz"
)
_K1, _B = 0.9, 0.4
_SMALL_FILE = table.MAX_BYTES // 10
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Passage(NamedTuple):
    title: str
    text: str


Search: TypeAlias = Callable[[str, int], Sequence[Passage]]


def abstracts() -> Path:
    return sources.downloaded(sources.HUB, _ABSTRACTS, flag="--corpus")


class Index:
    """A search index, built once and then mapped from the cache. Any thread may search it."""

    def __init__(self, corpus: Path) -> None:
        self._bm25s, self._stemmer = needed("bm25s"), needed("Stemmer").Stemmer("english")
        self.digest = _digest(corpus)
        folder = sources.cache() / f"bm25-{self.digest}"
        if not folder.exists():
            try:
                self._build(corpus, folder)
            except (OSError, EOFError, tarfile.TarError) as error:
                raise ConfigError(
                    f"Cannot index {corpus} into {folder.parent}: {error}. Check that the file is "
                    "whole, or set XDG_CACHE_HOME to a folder with room."
                ) from None
        self._bm25 = self._bm25s.BM25.load(folder, load_corpus=True, mmap=True, show_progress=False)
        self._passages, self._bm25.corpus = self._bm25.corpus, None
        self._alone = threading.Lock()  # the stemmer and the passages' file each keep a position
        self._cores = threading.Semaphore(os.cpu_count() or 1)  # a search scores every passage

    def search(self, query: str, count: int) -> list[Passage]:
        """Return the best passages, without any that shares no word with the query."""
        with self._alone:
            words = self._bm25s.tokenize(
                query, stopwords="en", stemmer=self._stemmer, return_ids=False, show_progress=False
            )
        if not words[0]:
            return []
        with self._cores:
            [numbers], [scores] = self._bm25.retrieve(
                words, k=min(count, len(self._passages)), show_progress=False
            )
        with self._alone:
            found = zip(numbers, scores, strict=True)
            return [Passage(**self._passages[int(number)]) for number, score in found if score > 0]

    def _build(self, corpus: Path, folder: Path) -> None:
        note(f"Indexing {corpus}. This is done once, and kept in {folder}.")
        if not (passages := [_passage(corpus, *each) for each in enumerate(_rows(corpus), 1)]):
            raise ConfigError(f"{corpus} holds no passages.")
        texts = (f"{title} | {text}" for title, text in passages)
        bm25 = self._bm25s.BM25(k1=_K1, b=_B)
        bm25.index(
            self._bm25s.tokenize(texts, stopwords="en", stemmer=self._stemmer, show_progress=False),
            show_progress=False,
        )
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that half is no index
            built = Path(scratch, "index")
            bm25.save(built, corpus=(each._asdict() for each in passages), show_progress=False)
            if not folder.exists():
                built.rename(folder)


def _digest(corpus: Path) -> str:
    try:
        with corpus.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise ConfigError(f"Cannot read the corpus {corpus}: {error.strerror}.") from None


def _rows(corpus: Path) -> Iterator[Row]:
    """Read the passages. An archive or a large file is JSON Lines, and is read as a stream."""
    if tarfile.is_tarfile(corpus):
        with tarfile.open(corpus, "r|*") as archive:
            for member in archive:
                wanted = member.name.endswith(".jsonl") and Path(member.name).name[0] != "."
                if wanted and member.isfile():
                    yield from _lines(corpus, archive.extractfile(member) or ())
    elif corpus.stat().st_size > _SMALL_FILE and corpus.suffix == ".jsonl":
        with corpus.open("rb") as file:
            yield from _lines(corpus, file)
    else:
        yield from sources.from_file(corpus)


def _lines(corpus: Path, lines: Iterable[bytes]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except ValueError as error:
            raise ConfigError(f"{corpus}, line {number}: not JSON in UTF-8 ({error}).") from None


def _passage(corpus: Path, number: int, row: Row) -> Passage:
    match row:
        case {"title": str() | int() as title, "text": list(sentences)}:
            return Passage(str(title), " ".join(str(each).strip() for each in sentences))
        case {"title": str() | int() as title, "text": str(text)}:
            return Passage(str(title), text)
    raise ConfigError(f"{corpus}, row {number}: a passage needs a 'title' and a 'text'.")


def shown(passages: Sequence[Passage]) -> str:
    lines = (f"[{number}] {title} | {text}" for number, (title, text) in enumerate(passages, 1))
    return "\n".join(lines) or "(The search found nothing.)"


def normalised(text: str) -> str:
    """Drop case, punctuation, articles and extra spaces, as HotpotQA does from answers."""
    bare = unicodedata.normalize("NFD", text).lower().translate(_NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", bare).split())


def missing(titles: Sequence[str], passages: Sequence[Passage]) -> list[str]:
    found = {normalised(passage.title) for passage in passages}
    return [title for title in titles if normalised(title) not in found]


def hop_feedback(titles: Sequence[str], earlier: Sequence[Passage], hop: Sequence[Passage]) -> str:
    """Say which of the needed pages one search added, and which it left."""
    before, after = missing(titles, earlier), missing(titles, [*earlier, *hop])
    if not before:
        return "Every page that is needed had been found before that search."
    gained = [title for title in before if title not in after]
    return f"Needed pages that it found: {named(gained)}. Still missing after it: {named(after)}."


def named(titles: Sequence[str]) -> str:
    return "; ".join(f'"{title}"' for title in titles) or "none"

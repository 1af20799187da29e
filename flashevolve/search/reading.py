"""Turns a reflection model's reply into edits.

The model is asked for exact replacements, and each edit that it names stays whole. Some models
write the whole prompt again instead, so that is compared with the old one, sentence by sentence.
A new line that can stand alone is an edit by itself. All the other differences make one edit, since
they may depend on each other.

A rewrite often leaves text out by accident, so what it leaves out stays. If the reply could have
meant to remove it, that becomes an edit of its own. An edit that costs the owner some words is
marked, so that it cannot pass on the gain of others.
"""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import trio

from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import differences
from flashevolve.backend import Reply
from flashevolve.search.constants import SAME_TEXT
from flashevolve.search.edits import Change, Edit, Kind, apply, change_at
from flashevolve.tasks.guards import words_of
from flashevolve.tasks.replies import UnusableReply, read_edits, read_instruction

_HEADING = re.compile(r"^[#*>\d. ]*EDIT(?: \d+)?\**:\**(.*)$", re.M)
_BLOCK = re.compile(r"^( *)<{5,} ?SEARCH *\n(.*?)^ *>{5,} ?REPLACE *$", re.M | re.S)
_DIVIDER = re.compile(r"^={5,} *\n", re.M)
_OPENING = re.compile(r"<{5,} ?SEARCH *$", re.M)
_NO_CHANGE = re.compile(r"\W*NO EDITS\W*")
_SENTENCE = re.compile(
    r"(?:^[ \t]*)?\S.*?(?:(?<=[^\d.][.!?])(?=[ \t])|(?<=[。！？])|(?=\s*?$))", re.M
)
_PLACEHOLDER = re.compile(
    r"[-*#/\s]*(?:\([^()]*\)|\[[^\]]*\]|<!--.*-->|(?:\.\.\.|…).*|unchanged\W*"
    r"|(?:the )?(?:rest|remain|everything|all |other|same ).*\b(?:unchanged|before|above|same)\W*"
    r"|.*[(\[](?:unchanged|as before)[)\]])",
    re.I,
)
_STANDS_ALONE = re.compile(r"[-*•] .*[^:]|[^\s#|<{>`].*[.!?。！？]")
_END_OF_LINE = re.compile(r"\s*?$", re.M)
_NUMBERED = re.compile(r"\W*(?:\d+[.)]|step \d)", re.I)
_ROW_KEY = re.compile(r"\|[^|]+\||[^:=|]{1,40}[:=]")  # how a table's row or a setting begins
_CACHED_LINES = 2**14  # most lines of a prompt come again in every reply
_STEM = 5  # letters, so that a word's ending may change
_TEMPLATE_TAG = re.compile(r"\{%|\{\{[#/]")


class Reading(NamedTuple):
    """A reply's edits, and why others of them could not be used."""

    edits: Sequence[Edit]
    faults: Sequence[str] = ()


async def read_reply(
    reply: Reply, current: str, seed: str, *, whole: bool, compact: bool
) -> Reading:
    """Read the edits that a reply makes to `current`, or raise `UnusableReply`.

    `seed` is the owner's text. With `whole`, a rewrite replaces the text as it stands.
    """
    answer = without_reasoning(reply.text).replace("\r\n", "\n")
    if _OPENING.search(answer):
        if reply.finish == "length":
            raise UnusableReply("the reply was cut off; raise the reflection model's token limit")
        return _replacements(answer, current, seed)
    if _NO_CHANGE.fullmatch(answer.strip().rpartition("\n")[2]):
        return Reading([])
    if lines := read_edits(reply):
        removed = {line.strip() for line in lines.remove}
        kept = [line for line in current.splitlines() if line.strip() not in removed]
        text = "\n".join([*kept, *(line for line in lines.add if line not in kept)])
    else:
        text = read_instruction(reply, compact=compact, parent=current)
    text = _with_line_ends_of(current, text)
    if text == current.strip():
        return Reading([])
    heading = _HEADING.search(answer)
    if whole or compact or not current.strip():
        text += current[len(current.rstrip()) :]
        edits = [Edit(changes=(Change(current, text),), kind="whole")]
    else:
        edits = await _Rewrite(current, text, seed, is_named=bool(heading)).edits()
    if heading and edits:
        edits[0] = attrs.evolve(edits[0], summary=heading[1].strip())
    return Reading(edits)


def _with_line_ends_of(current: str, text: str) -> str:
    return text.replace("\n", "\r\n") if 2 * current.count("\r\n") > current.count("\n") else text


def _replacements(answer: str, current: str, seed: str) -> Reading:
    """Read edits that each have a heading, and then one or more replacements."""
    edits, faults, owner = [], [], _Owner(seed, current)
    unheaded, *sections = _HEADING.split(answer)
    for summary, body in [("", unheaded), *zip(sections[::2], sections[1::2], strict=True)]:
        blocks = [re.sub(rf"(?m)^{indent}", "", block) for indent, block in _BLOCK.findall(body)]
        try:
            if len(blocks) < len(_OPENING.findall(body)):
                raise UnusableReply("a SEARCH block of it was not closed")
            changes = [_replacement(current, block) for block in blocks]
        except UnusableReply as error:
            faults.append(str(error))
            continue
        edit = Edit(changes=tuple(x for x in changes if x.old != x.new), summary=summary.strip())
        if edit.changes:
            edits.append(attrs.evolve(edit, kind=owner.kind_of(edit)))
    return Reading(edits, faults)


def _replacement(current: str, block: str) -> Change:
    """Read one block. If the text has lines like the divider, take the most that can be found."""
    splits = [(block[: x.start()], block[x.end() :]) for x in _DIVIDER.finditer(block)]
    if not splits:
        raise UnusableReply("a SEARCH block of it has no ======= line")
    search, replace = next((x for x in reversed(splits) if _places(current, x[0])), splits[0])
    search, replace, found = search.rstrip(), replace.rstrip(), _places(current, search)
    if not search:
        end = len(current.rstrip())
        added = f"\n{replace}" if end else replace
        return change_at(current, end, end, _with_line_ends_of(current, added))
    if len(found) != 1:
        times = "more than once" if found else "nowhere"
        raise UnusableReply(f"its SEARCH text is in the prompt {times}: {search[:80]!r}")
    # Text in brackets may well replace other text in brackets.
    loses_lines = not set(search.split("\n")) <= set(lines := replace.split("\n"))
    is_bracketed = any(_PLACEHOLDER.fullmatch(line.strip()) for line in search.split("\n"))
    if loses_lines and not is_bracketed and any(_is_placeholder(x, current) for x in lines):
        raise UnusableReply("it has a placeholder where the text must be written out")
    start, end = found[0]
    if replace.startswith(search):
        start, replace = end, replace.removeprefix(search)
    elif replace.endswith(search):
        end, replace = start, replace.removesuffix(search)
    elif not replace and current[start - 1 : start] == "\n" and current[end : end + 1] in "\r\n":
        start = len(current[:start].removesuffix("\n").removesuffix("\r"))  # the line goes too
    return change_at(current, start, end, _with_line_ends_of(current, replace))


def _places(current: str, search: str) -> list[tuple[int, int]]:
    """Find a text, whatever ends its lines. Of several places, whole lines come first."""
    if not search.strip():
        return []
    pattern = r"[ \t]*\r?\n".join(re.escape(line.rstrip()) for line in search.rstrip().split("\n"))
    found = list(re.finditer(pattern, current))
    if len(found) > 1:
        found = list(re.finditer(rf"(?m)^{pattern}(?=[ \t\r]*$)", current)) or found
    return [each.span() for each in found]


def _is_placeholder(line: str, current: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(line.strip())) and line.strip() not in current


class _Sentence(NamedTuple):
    """A sentence, or a line that has none. `gap` is the white space before it."""

    text: str
    start: int
    end: int
    gap: str


@functools.lru_cache(_CACHED_LINES)
def _sentences_of_line(line: str) -> tuple[str, ...]:
    return tuple(_SENTENCE.findall(line))


def _sentence_texts(text: str) -> list[str]:
    return list(itertools.chain.from_iterable(map(_sentences_of_line, text.split("\n"))))


def _sentences(text: str) -> list[_Sentence]:
    found, position = [], 0
    for sentence in _sentence_texts(text):
        start = text.index(sentence, position)
        found.append(_Sentence(sentence, start, start + len(sentence), text[position:start]))
        position = start + len(sentence)
    return found


@functools.lru_cache(_CACHED_LINES)
def _stems_of(text: str) -> tuple[str, ...]:
    return tuple(word[:_STEM] for word in words_of(text))


def _stems(*texts: str) -> list[str]:
    return list(itertools.chain.from_iterable(map(_stems_of, texts)))


def _share(weights: dict[str, float], said: Collection[str]) -> float:
    kept = sum([weight for stem, weight in weights.items() if stem in said])
    return kept / sum(weights.values()) if weights else float(bool(said))


class _Owner:
    """Knows the owner's words, and says how many of them a change keeps.

    A word weighs by its length and its rarity, so that short, common ones say little.
    """

    def __init__(self, seed: str, current: str) -> None:
        self._sentences = dict.fromkeys(_sentence_texts(seed))
        self._current, self._standing = current, _sentence_texts(current)
        self._before = set(self._standing)
        distinct = map(set, map(_stems_of, self._sentences))
        self._uses = collections.Counter(itertools.chain.from_iterable(distinct))

    @functools.cached_property
    def _revised(self) -> _Originals:
        return _Originals(self, [_stems(x) for x in self._sentences if x not in self._before])

    def weights(self, stems: Sequence[str]) -> dict[str, float]:
        return {stem: len(stem) / max(1, self._uses[stem]) for stem in stems}

    def share(self, stems: Sequence[str], said: Collection[str]) -> float:
        """Return the share of some words that is said."""
        return _share(self.weights(stems), said)

    def words_in(self, sentence: str) -> list[str] | None:
        """Return the owner's words in a sentence, even a revised one, or None if it has none."""
        stems = _stems(sentence)
        if sentence in self._sentences:
            return stems
        origin = next((x for x, share in self._revised.like(stems) if share > SAME_TEXT), None)
        return origin and [stem for stem in origin if stem in stems]

    def loses(self, stems: Sequence[str], said: Collection[str]) -> bool:
        """Say whether a sentence loses a phrase, or a quarter of itself."""
        runs = itertools.groupby(stems, key=said.__contains__)
        lost_phrase = any(not is_said and len(list(run)) > 2 for is_said, run in runs)
        return lost_phrase or self.share(stems, said) < (1 + SAME_TEXT) / 2

    def kind_of(self, edit: Edit) -> Kind:
        """Say what an edit does to the owner's text."""
        was, now = self._standing, _sentence_texts(apply(self._current, [edit]) or "")
        before, after = self._before, set(now)
        old, new = itertools.filterfalse(after.__contains__, was), after - before
        own = [stems for each in old if (stems := self.words_in(each))]
        said = set(_stems(*new))
        if not any(set(stems) - said for stems in own):
            return "plain"
        gone = sum(self.share(stems, said) < SAME_TEXT for stems in own)
        if said <= set(_stems(*before - after)) or (gone and len(now) < len(was)):
            return "removal"
        return "revision" if any(self.loses(stems, said) for stems in own) else "plain"


class _Originals:
    """Finds, among many of the owner's sentences, those that a new one may revise.

    To keep half of a sentence's weight it must have one of the words that make up its heavier
    half. Those are rare, so looking them up spares comparing every pair of sentences.
    """

    def __init__(self, owner: _Owner, sentences: Sequence[list[str]]) -> None:
        self._sentences, self._weights = sentences, list(map(owner.weights, sentences))
        self._with_stem = collections.defaultdict[str, list[int]](list)
        self._wordless = [index for index, stems in enumerate(sentences) if not stems]
        for index, weights in enumerate(self._weights):
            rest = total = sum(weights.values())
            for stem in sorted(weights, key=weights.__getitem__, reverse=True):
                self._with_stem[stem].append(index)
                if (rest := rest - weights[stem]) < SAME_TEXT * total:
                    break

    def like(self, stems: Sequence[str]) -> Iterator[tuple[list[str], float]]:
        """Yield in order the sentences that these words may keep half of, with the share kept."""
        said = set(stems)
        found = {index for stem in said for index in self._with_stem.get(stem, ())}
        for index in sorted(found.union(self._wordless[:1])):
            yield self._sentences[index], _share(self._weights[index], said)


class _Hunk(NamedTuple):
    """The sentences that differ at one place, and the end of the shared one before them."""

    old: Sequence[_Sentence]
    new: Sequence[_Sentence]
    position: int
    next_gap: str


class _Rewrite:
    """Compares a rewritten text with the current one.

    One that `is_named` as an edit was meant as it stands. It is not split, and it may leave out
    what the search added.
    """

    def __init__(self, current: str, text: str, seed: str, *, is_named: bool) -> None:
        self._current, self._text, self._is_named = current, text, is_named
        self._owner, self._newline = _Owner(seed, current), _with_line_ends_of(current, "\n")
        self._has_placeholder = False
        old = _sentences(current)
        self._hunks = list(self._differences(old, _sentences(text)))
        self._left_out = {each: hunk for hunk in self._hunks for each in hunk.old}
        self._own = {x for x in self._left_out if self._owner.words_in(x.text) is not None}
        self._added = {each.text for hunk in self._hunks for each in hunk.new}
        self._said = set(words_of(" ".join(self._added)))
        self._kept = [each.text for each in old if each not in self._left_out]
        self._is_one_sentence = len(old) == 1
        # Numbered steps refer to each other, so a rewrite that touches one stays together.
        self._is_numbered = any(map(_NUMBERED.match, self._added))

    def _differences(self, old: list[_Sentence], new: list[_Sentence]) -> Iterator[_Hunk]:
        was, now = ([each.text for each in side] for side in (old, new))
        for gone, place in differences(was, now):
            written = new[place]
            if old[gone] and any(_is_placeholder(each.text, self._current) for each in written):
                self._has_placeholder = True
                written = [x for x in written if not _is_placeholder(x.text, self._current)]
            next_gap = new[place.stop].gap if place.stop < len(new) else ""
            yield _Hunk(old[gone], written, old[gone.start - 1].end if gone.start else 0, next_gap)

    @functools.cached_property
    def _shared(self) -> set[str]:
        return set(words_of(" ".join(self._kept)))

    def _subjects(self, sentences: Iterable[_Sentence]) -> set[str]:
        """Return the words of some sentences that the unchanged ones do not have."""
        words = set(words_of(" ".join(each.text for each in sentences)))
        return words and words - self._shared

    async def edits(self) -> list[Edit]:
        """Return the edits. Other tasks run between the passes, which are long for a long text."""
        await trio.lowlevel.checkpoint()
        gone, everywhere = set[_Sentence](), set(_stems(*self._added))
        for hunk in self._hunks:
            beside = everywhere if self._is_named else set(_stems(*(x.text for x in hunk.new)))
            gone |= {each for each in hunk.old if self._is_replaced(each, beside)}
        subjects = self._subjects(gone - self._own)
        moved = {each.text for each in gone}
        await trio.lowlevel.checkpoint()
        together: list[Change] = []
        alone: list[Edit] = []
        for hunk in self._hunks:
            fresh = self._fresh_lines(hunk, gone, subjects, moved)
            replaced = self._runs([each for each in hunk.old if each in gone])
            if replaced and len(fresh) == len(hunk.new):
                fresh = fresh[1:]  # the first takes their place
            lines = set(fresh)
            together += self._changes(hunk, replaced, [x for x in hunk.new if x not in lines])
            stays = sum(each in self._own and each not in gone for each in hunk.old)
            in_owners_place = set(hunk.new[:stays])
            alone += [self._line(hunk, each, in_owners_place) for each in fresh]
        await trio.lowlevel.checkpoint()
        edits = [self._marked(Edit(changes=tuple(together)))] if together else []
        edits += alone
        rest = [x for x in self._left_out if x not in gone and (x in self._own or not edits)]
        is_excerpt = len(self._text) < SAME_TEXT * len(self._current) and len(self._left_out) > 1
        if rest and not (self._has_placeholder or (is_excerpt and not self._is_named)):
            edits.append(Edit(changes=tuple(map(self._deletion, self._runs(rest))), kind="removal"))
        return edits

    def _marked(self, edit: Edit) -> Edit:
        kind = "plain" if self._is_one_sentence else self._owner.kind_of(edit)
        return attrs.evolve(edit, kind=kind)

    def _line(self, hunk: _Hunk, line: _Sentence, in_owners_place: set[_Sentence]) -> Edit:
        """Add one line. Prose that stands where the owner's was may only say that again."""
        is_prose = not line.text.startswith(("- ", "* ", "• ")) and not self._has_placeholder
        kind: Kind = "revision" if is_prose and line in in_owners_place else "plain"
        return Edit(changes=(self._insertion(hunk, [line]),), kind=kind)

    def _is_replaced(self, sentence: _Sentence, beside: set[str]) -> bool:
        """Say whether the rewrite moves this sentence, or has another in its place.

        For a sentence that the search added, it is enough that a new one has the same subject. A
        reply that does not repeat a prompt of one sentence plainly replaces it. `beside` has
        the stems of the new sentences that may stand for it.
        """
        if self._is_one_sentence or sentence.text in self._added:
            return True
        stems, hunk = _stems(sentence.text), self._left_out[sentence]
        if sentence not in self._own:
            is_meant = self._is_named and not self._has_placeholder
            return is_meant or not self._said.isdisjoint(self._subjects([sentence]))
        share = self._owner.share(stems, beside)
        if share >= SAME_TEXT or self._has_placeholder:
            return share >= SAME_TEXT
        key = _ROW_KEY.match(sentence.text)
        return (
            (self._is_numbered and bool(_NUMBERED.match(sentence.text)))
            or bool(key and any(each.text.startswith(key[0]) for each in hunk.new))
            or (len(hunk.old) == len(hunk.new) == 1 and _differ_in_one_word(hunk))
        )

    def _fresh_lines(
        self, hunk: _Hunk, gone: set[_Sentence], subjects: set[str], moved: set[str]
    ) -> list[_Sentence]:
        """Return a hunk's new lines that replace nothing, if each of its lines can stand alone.

        `subjects` are those of the search's sentences that are `gone`, and `moved` has the texts.
        """
        if self._is_named or self._is_numbered or not all(map(self._stands_alone, hunk.new)):
            return []
        replaced = [_stems(each.text) for each in hunk.old if each in gone and each in self._own]
        own = _Originals(self._owner, replaced)

        def revises(line: _Sentence) -> bool:
            is_alike = any(share >= SAME_TEXT for _, share in own.like(_stems(line.text)))
            return is_alike or line.text in moved or not subjects.isdisjoint(words_of(line.text))

        return [line for line in hunk.new if not revises(line)]

    def _stands_alone(self, sentence: _Sentence) -> bool:
        starts_line = not sentence.start or "\n" in sentence.gap
        ends_line = bool(_END_OF_LINE.match(self._text, sentence.end))
        is_plain = _STANDS_ALONE.fullmatch(sentence.text) and not _TEMPLATE_TAG.search(
            sentence.text
        )
        return starts_line and ends_line and bool(is_plain)

    def _runs(self, sentences: Sequence[_Sentence]) -> list[_Sentence]:
        """Join sentences that follow one another."""
        runs: list[_Sentence] = []
        for each in sentences:
            if runs and runs[-1].end + len(each.gap) == each.start:
                text = self._current[runs[-1].start : each.end]
                runs[-1] = runs[-1]._replace(text=text, end=each.end)
            else:
                runs.append(each)
        return runs

    def _changes(
        self, hunk: _Hunk, gone: Sequence[_Sentence], new: Sequence[_Sentence]
    ) -> list[Change]:
        """Put the new sentences in place of the first that goes, and delete the others."""
        if not new:
            return list(map(self._deletion, gone))
        if not gone:
            return [self._insertion(hunk, new)]
        first = change_at(self._current, gone[0].start, gone[0].end, _joined(new))
        return [first, *map(self._deletion, gone[1:])]

    def _insertion(self, hunk: _Hunk, new: Sequence[_Sentence]) -> Change:
        position = hunk.old[-1].end if hunk.old else hunk.position
        if not position:
            gap = hunk.next_gap if new[-1] is hunk.new[-1] else ""
            return change_at(self._current, 0, 0, _joined(new) + (gap or self._newline))
        gap = new[0].gap or self._newline
        if not hunk.old and hunk.next_gap.count("\n") == 1 and hunk.new[0].gap.count("\n") > 1:
            # The lines open the next paragraph, and do not end this one.
            space = re.match(r"\s*\n", self._current[position:])
            if space and space[0].count("\n") > 1:
                position += space.end()
                return change_at(self._current, position, position, _joined(new) + self._newline)
        return change_at(self._current, position, position, gap + _joined(new))

    def _deletion(self, sentence: _Sentence) -> Change:
        """Delete a sentence with the smaller gap beside it, so that paragraphs stay apart."""
        space = re.match(r"\s*\n|[ \t]*", self._current[sentence.end :])
        after = space[0] if space else ""
        is_last = sentence.end + len(after) == len(self._current)
        if not is_last and (not sentence.start or after.count("\n") < sentence.gap.count("\n")):
            return change_at(self._current, sentence.start, sentence.end + len(after), "")
        return change_at(self._current, sentence.start - len(sentence.gap), sentence.end, "")


def _differ_in_one_word(hunk: _Hunk) -> bool:
    was, now = _stems(hunk.old[0].text), _stems(hunk.new[0].text)
    return 1 < len(was) == len(now) and sum(map(str.__ne__, was, now)) == 1


def _joined(sentences: Sequence[_Sentence]) -> str:
    return sentences[0].text + "".join(each.gap + each.text for each in sentences[1:])

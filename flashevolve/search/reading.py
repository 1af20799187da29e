"""Turns a reflection model's reply into edits.

The model is asked for exact replacements, and each edit that it names stays whole. Some models
write the whole prompt again instead, so that is compared with the old one, sentence by sentence.
A new line that can stand alone is an edit by itself. All the other differences make one edit, since
they may depend on each other.

A rewrite often leaves text out by accident, so what it leaves out stays. If the reply could have
meant to remove it, that becomes an edit of its own, which the rows must show to help.
"""

from __future__ import annotations

import collections
import difflib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve.backend import Reply
from flashevolve.search.constants import SAME_TEXT
from flashevolve.search.edits import Change, Edit, apply, change_at
from flashevolve.tasks.guards import words_of
from flashevolve.tasks.replies import UnusableReply, read_edits, read_instruction

_HEADING = re.compile(r"^[#*> ]*EDIT(?: \d+)?\**:\**(.*)$", re.M)
_REPLACEMENT = re.compile(
    r"^<{5,} ?SEARCH *\n(.*?)\n?^={5,} *\n(.*?)\n?^>{5,} ?REPLACE *$", re.M | re.S
)
_OPENING = re.compile(r"^<{5,} ?SEARCH *$", re.M)
_NO_CHANGE = re.compile(r"\W*NO EDITS\W*")
_SENTENCE = re.compile(
    r"(?:^[ \t]*)?\S.*?(?:(?<=[^\d.][.!?])(?=[ \t])|(?<=[。！？])|(?=\s*?$))", re.M
)
_PLACEHOLDER = re.compile(
    r"[-*#/\s]*(?:\(.*\)|\[[^\]]*\]|<!--.*-->|(?:\.\.\.|…).*)"
    r"|.{0,60}\b(?:unchanged|as before|same as (?:above|the original))\W*",
    re.I,
)
_STANDS_ALONE = re.compile(r"[-*•] .*[^:]|[^\s#|<{>`].*[.!?。！？]")
_NUMBERED = re.compile(r"\W*(?:\d+[.)]|step \d)", re.I)
_TEMPLATE_TAG = re.compile(r"\{%|\{\{[#/]")


class Reading(NamedTuple):
    """A reply's edits, and why others of them could not be used."""

    edits: Sequence[Edit]
    faults: Sequence[str] = ()


def read_reply(reply: Reply, current: str, seed: str, *, whole: bool, compact: bool) -> Reading:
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
        edits = _Rewrite(current, text, seed, is_named=bool(heading)).edits()
    if heading and edits:
        edits[0] = attrs.evolve(edits[0], summary=heading[1].strip())
    return Reading(edits)


def _with_line_ends_of(current: str, text: str) -> str:
    return text.replace("\n", "\r\n") if 2 * current.count("\r\n") > current.count("\n") else text


def _replacements(answer: str, current: str, seed: str) -> Reading:
    """Read edits that each have a heading, and then one or more replacements."""
    edits, faults = [], []
    unheaded, *sections = _HEADING.split(answer)
    for summary, body in [("", unheaded), *zip(sections[::2], sections[1::2], strict=True)]:
        pairs = _REPLACEMENT.findall(body)
        try:
            if len(pairs) < len(_OPENING.findall(body)):
                raise UnusableReply("a SEARCH block of it was not closed")
            changes = [_replacement(current, *pair) for pair in pairs if pair[0] != pair[1]]
        except UnusableReply as error:
            faults.append(str(error))
            continue
        if not changes:
            continue
        parts = [Edit(changes=tuple(changes))]
        text = apply(current, parts)
        if text is not None and _loses_owners_text(parts[0], current, seed):
            # The rest of the edit must not carry the removal through.
            parts = _Rewrite(current, text, seed, is_named=True).edits() or parts
        edits += [attrs.evolve(parts[0], summary=summary.strip()), *parts[1:]]
    return Reading(edits, faults)


def _replacement(current: str, search: str, replace: str) -> Change:
    if not search.strip():
        end = len(current.rstrip())
        return change_at(current, end, end, _with_line_ends_of(current, "\n" * bool(end) + replace))
    pattern = r"[ \t]*\r?\n".join(re.escape(line.rstrip()) for line in search.split("\n"))
    found = list(re.finditer(pattern, current))
    if len(found) > 1:
        found = list(re.finditer(rf"(?m)^{pattern}(?=[ \t\r]*$)", current)) or found
    if len(found) != 1:
        times = "more than once" if found else "nowhere"
        raise UnusableReply(f"its SEARCH text is in the prompt {times}: {search[:80]!r}")
    if any(_is_placeholder(line, current) for line in replace.split("\n")) and (
        search.count("\n") >= replace.count("\n") and search not in replace
    ):
        raise UnusableReply("it has a placeholder where the text must be written out")
    start, end = found[0].span()
    if replace.startswith(search):
        start, replace = end, replace.removeprefix(search)
    elif replace.endswith(search):
        end, replace = start, replace.removesuffix(search)
    elif not replace and current[start - 1 : start] == "\n" and current[end : end + 1] in "\r\n":
        start = len(current[:start].removesuffix("\n").removesuffix("\r"))  # the line goes too
    return change_at(current, start, end, _with_line_ends_of(current, replace))


def _is_placeholder(line: str, current: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(line.strip())) and line.strip() not in current


def _loses_owners_text(edit: Edit, current: str, seed: str) -> bool:
    """Say whether an edit takes out one of the owner's sentences, and does not just revise it."""
    words = _Words(_sentences(current))
    for change in edit.changes:
        lead, rest = change.before.rpartition("\n")[2], change.after.partition("\n")[0]
        said = set(words_of(f"{lead} {edit.added} {rest}"))
        touched = _sentences(lead + change.old + rest) if change.old else []
        if any(each.text in seed and not words.are_in(each.text, said) for each in touched):
            return True
    return False


class _Sentence(NamedTuple):
    """A sentence, or a line that has none. `gap` is the white space before it."""

    text: str
    start: int
    end: int
    gap: str


def _sentences(text: str) -> list[_Sentence]:
    found, position = [], 0
    for match in _SENTENCE.finditer(text):
        found.append(_Sentence(match[0], *match.span(), text[position : match.start()]))
        position = match.end()
    return found


class _Words:
    """Weighs words by their length and rarity, so that short, common ones say little."""

    def __init__(self, sentences: Sequence[_Sentence]) -> None:
        self._uses = collections.Counter(w for each in sentences for w in set(words_of(each.text)))

    def are_in(self, sentence: str, said: set[str]) -> bool:
        weights = {word: len(word) / max(1, self._uses[word]) for word in words_of(sentence)}
        kept = sum(weight for word, weight in weights.items() if word in said)
        return bool(said) and kept >= SAME_TEXT * sum(weights.values())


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
        self._current, self._text, self._seed, self._is_named = current, text, seed, is_named
        old, new = _sentences(current), _sentences(text)
        self._newline = _with_line_ends_of(current, "\n")
        self._has_placeholder = False
        self._hunks = list(self._differences(old, new))
        self._words, self._is_one_sentence = _Words(old), len(old) == 1
        self._added = [each for hunk in self._hunks for each in hunk.new]
        self._said = {word for each in self._added for word in words_of(each.text)}
        left_out = {each for hunk in self._hunks for each in hunk.old}
        self._shared = {
            word for each in old if each not in left_out for word in words_of(each.text)
        }
        is_excerpt = len(text) < SAME_TEXT * len(current) and len(left_out) > 1
        self._is_abridged = self._has_placeholder or (is_excerpt and not is_named)

    def _differences(self, old: list[_Sentence], new: list[_Sentence]) -> Iterator[_Hunk]:
        was, now = ([each.text for each in side] for side in (old, new))
        for kind, i, j, k, end in difflib.SequenceMatcher(None, was, now, False).get_opcodes():
            if kind == "equal":
                continue
            written = new[k:end]
            if j > i and any(_is_placeholder(each.text, self._current) for each in written):
                self._has_placeholder = True
                written = [x for x in written if not _is_placeholder(x.text, self._current)]
            next_gap = new[end].gap if end < len(new) else ""
            yield _Hunk(old[i:j], written, old[i - 1].end if i else 0, next_gap)

    def edits(self) -> list[Edit]:
        # Numbered steps refer to each other, so a rewrite that touches one stays together.
        may_split = not (self._is_named or any(_NUMBERED.match(x.text) for x in self._added))
        left_out = [each for hunk in self._hunks for each in hunk.old]
        gone = {each for each in left_out if self._is_replaced(each)}
        reworded = [each for each in gone if not self._words.are_in(each.text, self._said)]
        subjects = {word for each in reworded for word in words_of(each.text)} - self._shared
        together: list[Change] = []
        alone: list[Change] = []
        for hunk in self._hunks:
            lines = may_split and all(self._stands_alone(each) for each in hunk.new)
            fresh = [x for x in hunk.new if lines and not self._revises(x, gone, subjects)]
            replaced = self._runs([each for each in hunk.old if each in gone])
            if replaced and len(fresh) == len(hunk.new):
                fresh = fresh[1:]  # the first takes their place
            together += self._changes(hunk, replaced, [x for x in hunk.new if x not in fresh])
            alone += [self._insertion(hunk, [each]) for each in fresh]
        edits = [Edit(changes=tuple(together))] if together else []
        edits += [Edit(changes=(change,)) for change in alone]
        rest = [x for x in left_out if x not in gone and (x.text in self._seed or not edits)]
        if rest and not self._is_abridged:
            edits.append(Edit(changes=tuple(map(self._deletion, self._runs(rest))), kind="removal"))
        return edits

    def _is_replaced(self, sentence: _Sentence) -> bool:
        """Say whether the rewrite says this sentence in another way.

        For a sentence that the search added, it is enough that a new one has the same subject. A
        reply that does not repeat a prompt of one sentence plainly replaces it.
        """
        if self._is_one_sentence or self._words.are_in(sentence.text, self._said):
            return True
        subject = set(words_of(sentence.text)) - self._shared
        is_meant = (self._is_named and not self._has_placeholder) or not subject.isdisjoint(
            self._said
        )
        return is_meant and sentence.text not in self._seed

    def _revises(self, sentence: _Sentence, gone: set[_Sentence], subjects: set[str]) -> bool:
        words = set(words_of(sentence.text))
        return not subjects.isdisjoint(words) or any(
            self._words.are_in(each.text, words) for each in gone
        )

    def _stands_alone(self, sentence: _Sentence) -> bool:
        starts_line = not sentence.start or "\n" in sentence.gap
        ends_line = not self._text[sentence.end :].partition("\n")[0].strip()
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


def _joined(sentences: Sequence[_Sentence]) -> str:
    return sentences[0].text + "".join(each.gap + each.text for each in sentences[1:])

"""Reads what a reflection model meant from what it wrote.

A reply is read in three steps: drop the reasoning, split the rest into fenced blocks and prose,
then decide which part is the answer. Markdown alone cannot tell a nested fence from a second
block, or an answer from an example, so the words next to a fence break those ties.

Everything here is pure and takes linear time: a pattern that could backtrack sees only a
bounded slice.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import attrs

from flashevolve._util.markup import (
    Fence,
    FencedBlock,
    fence_on,
    fenced_blocks,
    opening_fence,
    separate_reasoning,
)
from flashevolve.backend import Reply
from flashevolve.errors import StageFailed


class UnusableReply(StageFailed):
    """The reply holds no instruction. The message says why."""


@attrs.frozen
class Keep:
    """The stale proposal is good as it is."""


@attrs.frozen
class Reject:
    """The stale proposal has nothing left to offer."""


@attrs.frozen
class Edits:
    """Lines to add and lines to delete, never blank. Both may be empty."""

    add: tuple[str, ...]
    remove: tuple[str, ...]


@attrs.frozen
class Rewrite:
    """Text that the model gave in place of a verdict or edits."""

    text: str


Repaired = Keep | Reject | Edits | Rewrite


def read_instruction(reply: Reply, *, compact: bool = False, parent: str = "") -> str:
    """Return the proposed instruction, stripped and with LF line ends, or raise `UnusableReply`.

    `compact` is for a tiny model asked for a sentence or two and no fence. A cut-off reply then
    yields its complete sentences, and lead-ins and wrapping quotes are dropped. `parent` is the
    instruction that the model was shown, which tells its old text from its new in any language.
    """
    answer = _answer(reply)
    if not compact:
        _require_whole(reply, answer)
    text, closed = _instruction(_without_parent(answer, parent), parent)
    if compact:
        cut = not closed and (reply.finish == "length" or answer.unclosed)
        text = _compact(text, cut=cut)
    if not text:
        raise UnusableReply("the reply holds no instruction")
    return text


def read_edits(reply: Reply) -> Edits | None:
    """Return the lines to add and remove, if a reply gives those, or raise `UnusableReply`."""
    answer = _answer(reply)
    if not any(map(_edit_label, answer.blocks)):
        return None
    _require_whole(reply, answer)
    return Edits(_edit_lines(answer, "add"), _edit_lines(answer, "remove"))


def read_repair(reply: Reply, *, compact: bool = False) -> Repaired:
    """Return the model's decision about a stale proposal, or raise `UnusableReply`.

    A verdict stands even if its explanation is cut off. Edits do not: some may be missing.
    """
    if edits := read_edits(reply):
        return edits
    answer = _answer(reply)
    verdict = _verdict(answer.prose or "\n".join(block.text for block in answer.blocks))
    if verdict and not (reply.finish == "length" and _may_go_on(answer.text)):
        return verdict
    return Rewrite(read_instruction(reply, compact=compact))


def _answer(reply: Reply) -> _Layout:
    """Lay out what follows the reasoning, or raise if nothing does."""
    note = f" ({reply.note})" if reply.note else ""
    if reply.finish == "refusal":
        raise UnusableReply(f"the model refused{note}: {reply.text[:_GLANCE]!r}")
    text = reply.text.replace("\r\n", "\n").removeprefix("\ufeff")
    visible, unfinished = separate_reasoning(text)
    if unfinished:
        raise _cut_off("while reasoning")
    answer = _lay_out(visible)
    if answer.text:
        return answer
    if reply.finish == "length":
        raise _cut_off(f"and is empty{note}")
    raise UnusableReply(f"the reply is empty{' but for reasoning' if text.strip() else ''}{note}")


def _require_whole(reply: Reply, answer: _Layout) -> None:
    if reply.finish == "length":
        raise _cut_off("at the token limit")
    if answer.unclosed:
        raise _cut_off("inside a code fence")


def _cut_off(where: str) -> UnusableReply:
    return UnusableReply(f"the reply was cut off {where}; raise the reflection model's token limit")


_SHORTEST_OPENING = 10  # characters of a first line that show a reply to open as its parent does
_GLANCE = 200  # characters next to a fence, or at the start of a reply, that are read for cues


# Blocks and prose

_LABEL_WORD = (
    r"(?:plain|plaintext|text|txt|markdown|md|system|prompt|instructions?|old|new|add|remove)"
)
_LABEL = re.compile(
    rf"[\w+#.-]*+(?<!\.):?|{_LABEL_WORD}(?: {_LABEL_WORD}){{1,2}}|\w++ \w++=.*|\{{\.\w++\}}",
    re.I | re.A,
)
_ONE_LINE_LABEL = re.compile(r"(plaintext|text|txt|markdown|md|add|remove) ")


@attrs.frozen
class _Block:
    lead_in: str  # the prose since the previous block
    label: str
    text: str
    closed: bool = True


@attrs.frozen
class _Layout:
    text: str
    blocks: tuple[_Block, ...]
    tail: str  # the prose after the last block
    prose: str  # all that is outside the blocks

    @property
    def unclosed(self) -> bool:
        return bool(self.blocks) and not self.blocks[-1].closed


def _lay_out(text: str) -> _Layout:
    text = text.lstrip("\n").rstrip()
    blocks, position = [], 0
    for found in fenced_blocks(text, _opens_inner_block):
        before = text[text.rfind("\n", 0, found.start) + 1 : found.start].strip()
        if found.inline and before and not _is_heading(before):
            continue  # it is a quotation within a sentence
        label, body = _label_and_body(found)
        blocks.append(
            _Block(text[position : found.start].strip(), label, body.strip(), found.closed)
        )
        position = found.end
    tail = text[position:].strip()
    outside = "\n".join([*(block.lead_in for block in blocks), tail]).strip()
    return _Layout(text.strip(), tuple(blocks), tail, outside)


def _label_and_body(block: FencedBlock) -> tuple[str, str]:
    """Tell a label after the opening fence from the first words of the text."""
    if block.inline:
        label = _ONE_LINE_LABEL.match(block.text)
        return (label[1], block.text[label.end() :]) if label else ("", block.text)
    if _LABEL.fullmatch(block.info):
        return block.info.lower().rstrip(":"), block.text
    return "", f"{block.info}\n{block.text}"


def _opens_inner_block(lines: Sequence[str], at: int, outer: Fence) -> bool:
    """Say whether what follows this bare fence is an example, and not prose between two blocks."""
    # Any fence ends the look ahead, so that no line is scanned once for every block.
    later = (i for i in range(at + 1, len(lines)) if fence_on(lines[i]))
    end = next(later, None)
    if end is None or next(later, None) is None or lines[end].strip() != lines[at].strip():
        return False
    between = "\n".join(lines[at + 1 : end])
    last = _last_line(between)
    if not last or _says_new(last) or _says_old(last):
        return False
    if lines[at].strip() != outer.marker or _line_before(lines, at).endswith(":"):
        return True
    return bool(lines[at + 1].strip()) and not _is_heading(last)


def _line_before(lines: Sequence[str], at: int) -> str:
    return next(line for i in range(at - 1, -1, -1) if (line := lines[i].strip()))


def _last_line(prose: str) -> str:
    return prose.rstrip().rpartition("\n")[2][-_GLANCE:].strip()


def _is_heading(line: str) -> bool:
    return line.endswith((":", "：", "**")) or line.startswith("#")


# Which part is the instruction

_NEWER = r"(?:new|improved|revised|updated|rewritten|refined|better|final|proposed|corrected)"
_OLDER = r"(?:old|original|current|previous|existing)"
_SUBJECT = r"(?:instructions?|prompt|version)"
_NAMES_NEW = re.compile(rf"\b{_NEWER},? (?:\w+ ){{0,2}}{_SUBJECT}\b", re.I)
_NAMES_OLD = re.compile(rf"\b{_OLDER} (?:\w+ )?{_SUBJECT}\b", re.I)
_HEADS_NEW = re.compile(rf"\W*+(?:{_NEWER}|after|becomes|replacement|rewrite)\W*+", re.I)
_HEADS_OLD = re.compile(rf"\W*+(?:{_OLDER}|before)\W*+", re.I)
_NAMES_EXAMPLE = re.compile(
    r"\b(?:examples?|for instance|e\.g|such as|like (?:this|so)|format|template|schema|sample"
    r"|usage|input|output)\b",
    re.I,
)
_COMMENTARY = re.compile(
    r"\b(?:I|I've|I'll|my|sure|certainly|feedback"
    r"|(?:the|this|these) (?:assistant|prompt|instruction|examples|failures|mistakes))\b",
    re.I,
)
_OPENS_LIKE_A_PROMPT = re.compile(
    r"\W*+(?:you are|you're|you will|your (?:task|job|goal)|task\b|given|please|always|answer"
    r"|classify|solve|read|write|return|respond|reply|extract|summari[sz]e|translate|convert"
    r"|label|fix|output|act as)\b"
    r"(?! (?:absolutely )?right| find| (?:the|these|this) (?:feedback|examples|failures|mistakes))",
    re.I,
)
_PROSE_LABEL = re.compile(rf"|{_LABEL_WORD}(?:[ _-]{_LABEL_WORD})*")
_REFUSAL = re.compile(
    r"(?:(?:I['’]m sorry|I am sorry|sorry|I apologi[sz]e|unfortunately|as an AI)\b[^\n]{0,80}?)?"
    r"\bI(?: can['’]?t| cannot| can not| won['’]t| will not| must decline"
    r"|(?:['’]m| am) (?:unable|not able))\b",
    re.I,
)
_LEAD_IN = re.compile(
    r"(?:(?:sure|certainly|okay|ok|of course)[,.!]\s+)?[#* ]*+"
    r"(?:here(?: is|['’]s| are)\b[^:\n]*"
    rf"|(?:(?:the|an?|my) )?(?:{_NEWER} )*(?:system )?(?:instructions?|prompt)"
    r"(?: is| (?:would|could|should) be)?"
    rf"|{_NEWER}(?: version)?)\**:\**",
    re.I,
)


def _without_parent(answer: _Layout, parent: str) -> _Layout:
    """Drop a fenced copy of the old instruction, if the reply has another block."""
    before, found, after = answer.text.partition(f"\n{parent.strip()}\n")
    (before, _, opening), (closing, _, after) = before.rpartition("\n"), after.partition("\n")
    if not (parent.strip() and found and opening_fence(opening) and fence_on(closing)):
        return answer
    rest = _lay_out(f"{before}\n{after}")
    return rest if rest.blocks and not rest.unclosed else answer


def _instruction(answer: _Layout, parent: str) -> tuple[str, bool]:
    """Return the instruction, and whether a closing fence shows it to be complete."""
    if block := _chosen_block(answer, " ".join(parent.split())):
        if _is_old(block) and _says_new(_lead_in(answer.tail)):
            return _without_lead_in(answer.tail), False
        return block.text, block.closed
    if _REFUSAL.match(answer.text[:_GLANCE]):
        raise UnusableReply(f"the model refused: {answer.text[:_GLANCE]!r}")
    # "Instructions:" or "Here are the rules:" may be the prompt's own first words.
    announced = _says_new(_lead_in(answer.text))
    return (_without_lead_in(answer.text) if announced else answer.text), False


def _chosen_block(answer: _Layout, parent: str) -> _Block | None:
    """Return the block that holds the instruction, or None if the blocks are examples in it."""
    if not answer.blocks:
        return None
    first_line = " ".join(answer.blocks[0].lead_in.partition("\n")[0].split())
    if len(first_line) > _SHORTEST_OPENING and parent.startswith(first_line):
        return None
    opening = _without_lead_in(answer.blocks[0].lead_in)[:_GLANCE]
    announced = any(_NAMES_NEW.search(_last_line(block.lead_in)) for block in answer.blocks)
    if _OPENS_LIKE_A_PROMPT.match(opening) and not announced:
        return None
    if new := [block for block in answer.blocks if _is_new(block)]:
        return new[-1]
    candidates = [block for block in answer.blocks if not _is_example(block)]
    if not answer.blocks[0].lead_in and not candidates:
        return answer.blocks[0]
    return next(reversed([b for b in candidates if not _is_old(b)] or candidates), None)


def _is_new(block: _Block) -> bool:
    return _says_new(block.label) or _says_new(_last_line(block.lead_in))


def _is_old(block: _Block) -> bool:
    said = _says_old(block.label) or _says_old(_last_line(block.lead_in))
    return said and not _is_new(block)


def _is_example(block: _Block) -> bool:
    line = _last_line(block.lead_in)
    if _COMMENTARY.search(line) and not _NAMES_EXAMPLE.search(line[:20]):
        return False
    return bool(_NAMES_EXAMPLE.search(line)) or not _PROSE_LABEL.fullmatch(block.label[:_GLANCE])


def _says_new(line: str) -> bool:
    if named := _NAMES_NEW.search(line):
        # "Sample output of the new prompt:" announces no prompt.
        return not _NAMES_EXAMPLE.search(line[: min(named.start(), 15)])
    return bool(_HEADS_NEW.fullmatch(line))


def _says_old(line: str) -> bool:
    return bool(_NAMES_OLD.search(line) or _HEADS_OLD.fullmatch(line))


def _lead_in(text: str) -> str:
    match = _LEAD_IN.match(text[:_GLANCE])
    return match[0] if match else ""


def _without_lead_in(text: str) -> str:
    return text[len(_lead_in(text)) :].strip()


# Compact replies

_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "`": "`", "«": "»"}
_SENTENCE_END = re.compile(r"""[.!?]["'”’)*]{0,3}(?=\s|\Z)|[。！？]""")
_FALSE_STOP = re.compile(r"(?:\b(?:e\.g|i\.e|vs)|(?:\n|: ) *\d+|\.)\.\Z", re.I)


def _compact(text: str, *, cut: bool) -> str:
    text = _without_lead_in(_without_lead_in(text))  # "Here it is: New instruction: ..."
    if cut and not (text := _complete_sentences(text)):
        raise _cut_off("before its first full sentence")
    return _unquoted(text)


def _complete_sentences(text: str) -> str:
    text = f"\n{text}"  # so that the first line starts like any other
    for stop in reversed(list(_SENTENCE_END.finditer(text))):
        if not _FALSE_STOP.search(text, max(0, stop.start() - 12), stop.start() + 1):
            return text[1 : stop.end()]
    return ""


def _unquoted(text: str) -> str:
    """Drop quotes around the whole text, even if the closing one was cut off."""
    closing = _QUOTES.get(text[:1])
    if closing is None:
        return text
    inside = text[1:]
    # An apostrophe closes nothing.
    marks = list(re.finditer(rf"(?<!\w){closing}|{closing}(?!\w)", inside))
    if not marks:
        return inside.strip()
    if inside[marks[0].start() - 1 : marks[0].start()].strip() and marks[0].end() < len(inside):
        # The first quotation ends early: it is the instruction only if it is a full sentence.
        quoted = inside[: marks[0].start()]
        return quoted.strip() if quoted.endswith((".", "!", "?")) else text
    return inside.removesuffix(closing).strip()


# Repairs

_SHORT_EXPLANATION = 600  # characters
_DECORATION = str.maketrans("", "", '*_`"“”#>[]<✅❌')
_SENTENCE_BREAK = re.compile(r"[.!\n]|, (?=so |therefore )")
_LIST_OF_LABELS = re.compile(r"\n[- ]*+[A-Z]++\n[- ]*+[A-Z]++$", re.M)
_VERDICT = re.compile(
    r"\W*+(?P<lead>(?:(?:so|therefore),? )?"
    r"(?:(?:my |the |final )?(?:verdict|answer|decision)(?::| is:?| -) *"
    r"|I(?: would|'d| will| say| choose| recommend)? )?)'?"
    r"(?P<word>keep|discard)'?"
    r"(?: it| this| (?:the|this) (?:proposal|change|edit|patch))?(?: as(?: it)? is)?"
    r"(?: *(?:[:,;(—–]| -| because | since ).*|\W*+)",
    re.I,
)


_EDIT_LEAD_IN = re.compile(r"(?:lines? to )?(add|remove)(?: these lines)?", re.I)


def _edit_label(block: _Block) -> str | None:
    """Return the fence's label, or else a heading just above it."""
    if block.label in ("add", "remove"):
        return block.label
    heading = block.lead_in[-_GLANCE:].rstrip().rpartition("\n")[2].strip("*#_`: ")
    named = _EDIT_LEAD_IN.fullmatch(heading)
    return named[1].lower() if named else None


def _edit_lines(answer: _Layout, label: str) -> tuple[str, ...]:
    texts = (block.text for block in answer.blocks if _edit_label(block) == label)
    return tuple(line.rstrip() for text in texts for line in text.split("\n") if line.strip())


def _verdict(prose: str) -> Keep | Reject | None:
    words = set(_verdict_words(prose.translate(_DECORATION).strip()))
    if len(words) > 1:
        raise UnusableReply("the reply says both KEEP and DISCARD")
    if not words:
        return None
    return Keep() if words == {"keep"} else Reject()


def _verdict_words(prose: str) -> Iterator[str]:
    """Yield the verdicts that make up a sentence. Amid other text they must be marked as such."""
    if len(prose) > _SHORT_EXPLANATION:
        ends = prose.partition("\n")[0], prose.rpartition("\n")[2]
        prose = "\n".join(line[:_GLANCE] for line in ends)
    sentences = _SENTENCE_BREAK.split(prose)
    if _LIST_OF_LABELS.search(prose):
        del sentences[1:]
    for place, sentence in enumerate(sentences):
        match = _VERDICT.fullmatch(sentence.rstrip())
        if match and (place == 0 or match["lead"] or match["word"].isupper()):
            yield match["word"].lower()


def _may_go_on(text: str) -> bool:
    """Say whether a cut-off "Keep it" might have been the start of "Keep it short"."""
    return not _SENTENCE_BREAK.search(text) and not text.lstrip("*").startswith(("KEEP", "DISCARD"))

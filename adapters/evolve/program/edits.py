"""Edits a program within its marked blocks: by a model's diffs or rewrite, or by a merge."""

from __future__ import annotations

import difflib
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flashevolve._util.markup import fenced_blocks
from flashevolve._util.text import one_line

START, END = "EVOLVE-BLOCK-START", "EVOLVE-BLOCK-END"
_MARKER = re.compile(rf"^[^\w\n]*+({START}|{END})\b.*\n?", re.MULTILINE)


class BadEdit(ValueError):
    """Says why a reply gives no program, in words for the model that wrote it."""


class Parts(NamedTuple):
    """Holds a program's parts. `fixed` includes the markers, and has one more than `blocks`."""

    fixed: tuple[str, ...]
    blocks: tuple[str, ...]

    @property
    def marked(self) -> bool:
        return any(self.fixed)

    def with_blocks(self, blocks: Sequence[str]) -> str:
        """Return the program with these blocks in place of its own."""
        return "".join(map(str.__add__, self.fixed, [*blocks, ""]))


def split(program: str) -> Parts:
    """Split a program at its markers. One that has none is a single block."""
    markers = list(_MARKER.finditer(program))
    if not markers:
        return Parts(("", ""), (program,))
    for place, marker in enumerate(markers):
        if marker[1] != (wanted := (START, END)[place % 2]):
            line = program.count("\n", 0, marker.start()) + 1
            raise BadEdit(f"line {line} has {marker[1]}, where {wanted} should come first")
    if len(markers) % 2:
        raise BadEdit(f"the last {START} has no {END} after it")
    cuts = [0, *(x.end() if x[1] == START else x.start() for x in markers), len(program)]
    pieces = [program[start:end] for start, end in itertools.pairwise(cuts)]
    return Parts(tuple(pieces[::2]), tuple(pieces[1::2]))


def keeps_fixed_text(parent: str, child: str) -> bool:
    """Tell whether two programs differ only inside their blocks."""
    try:
        return split(parent).fixed == split(child).fixed
    except BadEdit:
        return False


_SEARCH = re.compile(r"^[ \t]*<{5,9} ?SEARCH[ \t]*\n", re.MULTILINE)
_DIVIDER = re.compile(r"^[ \t]*={5,9}[ \t]*\n", re.MULTILINE)
_REPLACE = re.compile(r"^[ \t]*>{5,9} ?REPLACE\b", re.MULTILINE)
_IMPORT = re.compile(r"^(?:import |from \S+ import |use |#include ).*\S", re.MULTILINE)
_UNIFIED = re.compile(r"^@@ .*@@", re.MULTILINE)
_OUTSIDE = f"only the lines between {START} and {END} may change, and those markers must stay"
_SUMMARY_LENGTH = 240


class AppliedEdit(NamedTuple):
    """Holds the new program, and what the model said that it changed."""

    program: str
    summary: str


def apply_reply(parent: str, reply: str) -> AppliedEdit:
    """Return the program that a reply asks for, with its fixed text kept, or raise `BadEdit`."""
    reply = reply.replace("\r\n", "\n")
    words, *hunks = _SEARCH.split(reply)
    program = parent
    for number, hunk in enumerate(hunks, 1):
        program = _apply_hunk(program, hunk, f"SEARCH block {number}")
    if not hunks:
        program = _rewritten(split(parent), _code_in(reply))
    if not keeps_fixed_text(parent, program):
        raise BadEdit(_OUTSIDE)
    return AppliedEdit(program, one_line(re.split(r"```|~~~", words)[0], _SUMMARY_LENGTH))


def _apply_hunk(program: str, hunk: str, name: str) -> str:
    body, *after = _REPLACE.split(hunk, maxsplit=1)
    sides = _DIVIDER.split(body)
    if not after or len(sides) != 2:
        raise BadEdit(f"{name} needs one line of =======, and then one of >>>>>>> REPLACE")
    old, new = (side.strip("\n").split("\n") if side.strip() else [] for side in sides)
    if not old and program.strip() and all(block.strip() for block in split(program).blocks):
        raise BadEdit(f"{name} is empty. To add lines, search for a line next to them and keep it")
    if not old:  # there is nothing to search for in an empty block
        parts = split(program)
        blocks = list(parts.blocks)
        blocks[[bool(block.strip()) for block in blocks].index(False)] = sides[1]
        return parts.with_blocks(blocks)
    lines = program.split("\n")
    for comparable in (str.rstrip, str.strip):  # models often get the indentation wrong
        results = {
            "\n".join([*lines[:at], *_reindented(new, old[0], lines[at]), *lines[at + len(old) :]])
            for at in _places(lines, old, comparable)
        }
        allowed = [result for result in results if keeps_fixed_text(program, result)]
        if len(allowed) == 1:
            return allowed[0]
        if allowed:
            raise BadEdit(
                f"{name} matches {len(allowed)} places. Give more lines, so that one fits"
            )
    if results:
        raise BadEdit(f"{name} changes fixed text: {_OUTSIDE}")
    known = set(map(str.strip, lines))
    missing = [f" It has no line `{one_line(x, 120)}`." for x in old if x.strip() not in known]
    raise BadEdit(f"{name} is not in the current program.{''.join(missing[:1])} Copy whole lines")


def _places(lines: list[str], wanted: list[str], comparable: Callable[[str], str]) -> list[int]:
    have, want = list(map(comparable, lines)), list(map(comparable, wanted))
    return [at for at, x in enumerate(have) if x == want[0] and have[at : at + len(want)] == want]


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _reindented(lines: list[str], searched: str, found: str) -> list[str]:
    """Shift new lines by as much as the searched line was off, unless they are right already."""
    wrong, right = _indent(searched), _indent(found)
    if not lines or _indent(lines[0]) == right:
        return lines
    while wrong and right and wrong[-1] == right[-1]:
        wrong, right = wrong[:-1], right[:-1]
    return [right + line.removeprefix(wrong) if line.strip() else line for line in lines]


def _code_in(reply: str) -> list[str]:
    """Return the fenced code that holds the rewrite: one text, or one for each block."""
    blocks = (block for block in fenced_blocks(reply) if block.closed and not block.inline)
    fenced = [f"{block.text}\n" for block in blocks if block.text.strip()]
    if not fenced and START in reply:
        return [reply]
    if not fenced:
        raise BadEdit("the reply has no SEARCH block, and no program in a closed code fence")
    marked = [code for code in fenced if START in code]
    chosen = marked or [max(fenced, key=len)]
    if _UNIFIED.search(chosen[-1]):
        raise BadEdit("a unified diff cannot be applied. Use SEARCH blocks, or give the whole code")
    return chosen


def _rewritten(parent: Parts, codes: list[str]) -> str:
    """Put a rewrite's blocks into the parent. What it has outside them is not used."""
    if not parent.marked:
        return "".join(split(codes[-1]).blocks) if START in codes[-1] else codes[-1]
    new, count = split(codes[-1]), len(parent.blocks)
    if not new.marked and count == 1:
        return parent.with_blocks([_lone_block(parent, codes[-1])])
    if len(new.blocks) != count:
        new = split("".join(codes))
    if not new.marked or len(new.blocks) != count:
        raise BadEdit(f"a rewrite must give all {count} marked blocks, each with its markers")
    known = _IMPORT.findall("".join(parent.fixed + new.blocks))
    if added := [line for line in _IMPORT.findall("".join(new.fixed)) if line not in known]:
        raise BadEdit(f"`{one_line(added[0], 120)}` must go inside a block: {_OUTSIDE}")
    return parent.with_blocks(list(map(_indented_like, parent.blocks, new.blocks)))


def _lone_block(parent: Parts, code: str) -> str:
    """Return the block in a rewrite without markers, which may or may not repeat the fixed text."""
    before = "".join(parent.fixed[0].splitlines(keepends=True)[:-1]).strip("\n")
    after = parent.fixed[1].partition("\n")[2].strip("\n")
    block = code.strip("\n").removeprefix(before).removesuffix(after).strip("\n")
    return _indented_like(parent.blocks[0], block + "\n")


def _indented_like(old: str, new: str) -> str:
    """Indent a block that the model wrote at the margin."""
    first = [next((x for x in block.split("\n") if x.strip()), "") for block in (old, new)]
    wanted, given = map(_indent, first)
    return new if given else textwrap.indent(new, wanted)


_Change = tuple[int, int, tuple[str, ...]]  # the lines from start to end, and what replaces them


def merge(base: str, ours: str, theirs: str) -> str | None:
    """Return `base` with the changes of both sides, or None if they changed the same lines."""
    parts = split(base)
    blocks = list(map(_merge_block, parts.blocks, split(ours).blocks, split(theirs).blocks))
    merged = [block for block in blocks if block is not None]
    return parts.with_blocks(merged) if len(merged) == len(blocks) else None


def kept_share(old: str, new: str) -> float:
    """Return the share of distinct editable lines that two programs have in common."""
    first, second = (set(map(str.strip, "".join(split(x).blocks).split("\n"))) for x in (old, new))
    return 2 * len(first & second) / (len(first) + len(second))


def _merge_block(base: str, ours: str, theirs: str) -> str | None:
    lines, merged, done, inserted_at = base.split("\n"), list[str](), 0, None
    for start, end, new in sorted({*_changes(lines, ours), *_changes(lines, theirs)}):
        if start < done or start == inserted_at:
            return None
        merged += [*lines[done:start], *new]
        done, inserted_at = end, start if start == end else None
    return "\n".join([*merged, *lines[done:]])


def _changes(base: list[str], text: str) -> Iterator[_Change]:
    lines = text.split("\n")
    for kind, start, end, first, last in difflib.SequenceMatcher(None, base, lines).get_opcodes():
        if kind == "replace" and end - start == last - first:  # line by line, so that fewer clash
            yield from ((at, at + 1, (new,)) for at, new in enumerate(lines[first:last], start))
        elif kind != "equal":
            yield start, end, tuple(lines[first:last])

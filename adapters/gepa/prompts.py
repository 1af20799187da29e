"""Writes the paper's reflection and repair prompts, each clipped to a limit in characters."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from flashevolve._util import text as clipping
from flashevolve.adapters.gepa.paper.edits import Edit
from flashevolve.rows.row import fenced
from flashevolve.search.prompts import as_text
from flashevolve.values import Json

_REFLECT = """\
An assistant follows this instruction:
{current}

It was tried on the cases below. Each shows what went in, what came out, and the feedback.

{cases}

Write a better instruction. Say what the task is and how its inputs look. From the feedback, take \
every fact about the domain and every tactic that would help on similar inputs, since the \
assistant will not see feedback later. Leave out what fits one case only. Keep the lines that \
still serve word for word, and give each new lesson a line of its own.

Answer with the whole new instruction in one fenced block."""

_REPAIR = """\
An assistant follows this instruction, which is the newest version:
{current}

The proposals below each did well in a small trial, but were written at the same time or against \
older versions, so they do not know of each other or of the newest changes.

{proposals}

Carry over every lesson that still adds something. Leave out what the instruction already covers, \
what it contradicts, and what fits one example only; say a shared lesson once.

Answer with a fenced block labelled `add` that holds the lines to add, and, if any line must go, a \
fenced block labelled `remove` that quotes it. {verdicts}"""

_ONE_VERDICT = (
    "Or answer KEEP if the proposal should be tried just as it is, or DISCARD if it adds nothing."
)
_GROUP_VERDICT = "Or answer DISCARD if they add nothing."

_COMPACT_REPAIR = "Combine these instructions into one sentence:\n"

PLACEHOLDERS = ("<curr_param>", "<side_info>")

fit = partial(clipping.fit, shortest=80)


def reflection(
    current: str, records: Sequence[Json], limit: int, template: str | None = None
) -> str:
    """Ask for a better instruction. A user's `template` has both `PLACEHOLDERS`."""
    cases = [record if isinstance(record, dict) else {"Trace": record} for record in records]
    texts = [as_text(value) for case in cases for value in case.values()]
    labels = sum(len(key) + 16 for case in cases for key in case)
    frame = len(template or _REFLECT) + len(current) + labels
    fitted = iter(fit(texts, limit - frame))
    shown = ["\n".join(f"{key}: {next(fitted)}" for key in case) for case in cases]
    numbered = (f"## Case {number}\n{case}" for number, case in enumerate(shown, 1))
    if template is None:
        return _REFLECT.format(current=fenced(current), cases="\n\n".join(numbered))
    fillings = dict(zip(PLACEHOLDERS, (current, "\n\n".join(numbered)), strict=True))
    return re.sub("|".join(PLACEHOLDERS), lambda found: fillings[found[0]], template)


def repair(current: str, edits: Sequence[tuple[Edit, int]], limit: int) -> str:
    """Ask how to carry proposals over. `edits` pairs each one's change with its gap."""
    shown = [_sections(edit) for edit, _ in edits]
    texts = [text for sections in shown for text in sections.values()]
    fitted = iter(fit(texts, limit - len(_REPAIR) - len(current) - 100 * len(texts)))
    proposals = [
        f"## Proposal {number}, from {gap} versions ago"
        + "".join(f"\n{title}\n{fenced(next(fitted))}" for title in sections)
        for number, ((_, gap), sections) in enumerate(zip(edits, shown, strict=True), 1)
    ]
    verdicts = _ONE_VERDICT if len(edits) == 1 else _GROUP_VERDICT
    return _REPAIR.format(
        current=fenced(current), proposals="\n\n".join(proposals), verdicts=verdicts
    )


def compact_repair(current: str, edits: Sequence[tuple[Edit, int]], limit: int) -> str:
    """Ask a tiny model, which writes a sentence or two, to combine proposals."""
    texts = fit([current, *(edit.text for edit, _ in edits)], limit - len(_COMPACT_REPAIR))
    return _COMPACT_REPAIR + "\n".join(f"- {text}" for text in texts)


def _sections(edit: Edit) -> dict[str, str]:
    if edit.is_rewrite:
        return {"It rewrites the instruction as:": edit.text}
    added = "\n".join(line for change in edit.changes for line in change.added)
    removed = "\n".join(line for change in edit.changes for line in change.removed)
    sections = {"It adds:": added, "It removes:": removed}
    return {title: text for title, text in sections.items() if text}

"""Writes prompts for a model of a few hundred million parameters.

Shown whole cases, such a model copies them out, and it follows only the last thing that it read.
So it gets what the feedback keeps saying, then one short request, then the instruction.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from flashevolve.adapters.gepa.paper.edits import Edit
from flashevolve.adapters.gepa.prompts import FIT, Fit, as_text
from flashevolve.values import Json

_REFLECT = (
    "{feedback}\n\nRewrite this instruction in one sentence, so that it says how to answer:\n",
    "{feedback}\n\nRewrite this instruction to be more specific, in one sentence that mentions "
    "every allowed answer:\n",
    "Example input: {example}\n{feedback}\n\nRewrite this instruction in one sentence, so that it "
    "says how to answer such an input:\n",
)
_REPAIR = "Combine these instructions into one sentence:\n"
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_MAX_SENTENCES, _MAX_EXAMPLE = 2, 200


def reflection(current: str, records: Sequence[Json], limit: int, turn: int, fit: Fit = FIT) -> str:
    """Ask for a better instruction, in wordings that take turns. `records` has the worst first."""
    template = _REFLECT[turn % len(_REFLECT)]
    (example,) = fit([_field(records[0], "input")], _MAX_EXAMPLE)
    (feedback,) = fit([_common_feedback(records)], limit - len(template + current + example))
    return template.format(feedback=feedback, example=example) + current


def repair(current: str, edits: Sequence[tuple[Edit, int]], limit: int, fit: Fit = FIT) -> str:
    texts = fit([current, *(edit.text for edit, _ in edits)], limit - len(_REPAIR))
    return _REPAIR + "\n".join(f"- {text}" for text in texts)


def _common_feedback(records: Sequence[Json]) -> str:
    """Return the sentences of the worst case's feedback that most cases share."""
    said = [
        dict.fromkeys(_SENTENCE_END.split(_field(each, "feedback").strip())) for each in records
    ]
    counts = collections.Counter(sentence for feedback in said for sentence in feedback)
    most = max(counts[sentence] for sentence in said[0])
    return " ".join([each for each in said[0] if counts[each] == most][-_MAX_SENTENCES:])


def _field(record: Json, name: str) -> str:
    if isinstance(record, dict):
        record = next((value for key, value in record.items() if name in key.lower()), record)
    return as_text(record)

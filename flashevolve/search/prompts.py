"""Writes what the reflection model is asked. Each request is cut to fit a limit in characters.

What stays the same from one request to the next comes first, so that providers can cache it.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import attrs

from flashevolve._util.text import clip, count, fit, one_line
from flashevolve.pool import Artifact
from flashevolve.rows.row import fenced, turns_in
from flashevolve.rows.templates import is_jinja
from flashevolve.rows.tools import is_component
from flashevolve.rows.variables import variables_in
from flashevolve.search.constants import EXAMPLE_CHARACTERS
from flashevolve.search.edits import Edit, Veto
from flashevolve.search.state import SearchConfig
from flashevolve.tasks.guards import KEPT_PASSAGE, count_tokens
from flashevolve.tasks.task import Trace
from flashevolve.values import Json, text_or_json

_GLIMPSE, _MOST_LISTED = 100, 12
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")

_REFLECT = """\
You are improving the prompt of an AI system, from examples of its work. The system will see only \
the prompt, and may be a much weaker model than you.

{request}
- Aim at new inputs. The examples are a small sample, so find the cause behind a failure, and put \
right its whole kind. Do not quote an example, or give the answer to one.
- Be brief and concrete. Say each thing once, at the place where the system needs it, in the \
prompt's own language and style. If a line is unclear or wrong, change that line, and do not add \
another beside it.
- Keep the rest as it is, since it may serve cases that these examples do not test. If a \
sentence must go, take it out in an edit of its own.
{rules}
{form}

The prompt:
{current}

{evidence}"""

_IMPROVE = "Work out why the examples failed, and edit the prompt so that it does better."

_START_AFRESH = """\
One line of edits to this prompt has stopped helping. Go about the task in a different way, such \
as by other steps of reasoning, another order of checks or a simpler layout. Keep the required \
form of the answer."""

_FORM = """\
Answer with a few edits, and nothing else. An edit is one idea, and is kept or dropped whole, so \
it must make sense without the others. Give it a one-line summary, and one or more replacements:

EDIT: what it does
<<<<<<< SEARCH
a short passage, copied exactly, that the prompt has only once
=======
what stands there in its place
>>>>>>> REPLACE

To add text, search for the end of the line that it follows, and repeat that. If most lines would \
change, give one EDIT line and then the whole new prompt in a fenced block. If nothing would help, \
answer NO EDITS."""

_MERGE = """\
Several edits to the prompt of an AI system were written at the same time, or for an older version \
of it. Bring their ideas into the current prompt.
- Say each thing once. Unite the edits that overlap, and leave out what the prompt already says.
- Put each idea at the place where it belongs, in the prompt's own language and style.
- Add nothing of your own, and keep the rest as it is.
{rules}
{form}

The prompt:
{current}

{edits}"""

# Shown whole examples, a model of a few hundred million parameters copies them out, and it follows
# only the last thing that it read. So it gets what the feedback keeps saying, then one short
# request, then the instruction.
_COMPACT = (
    "{feedback}\n\nRewrite this instruction in one sentence, so that it says how to answer:\n",
    "{feedback}\n\nRewrite this instruction to be more specific, in one sentence that mentions "
    "every allowed answer:\n",
    "Example input: {example}\n{feedback}\n\nRewrite this instruction in one sentence, so that it "
    "says how to answer such an input:\n",
)


@attrs.frozen(kw_only=True)
class Evidence:
    """What a reflection is told of the runs: records of examples, and notes on earlier edits.

    `failed` are shown, `broken` among them passed before the last edits, and `unshown` failed too.
    """

    rows: int
    failures: int
    failed: Sequence[Json]
    broken: Sequence[Json]
    unshown: Sequence[Json]
    passed: Sequence[Json]
    notes: Sequence[str]


def rules(
    config: SearchConfig,
    artifact: Artifact,
    component: str,
    hints: Sequence[str] = (),
    vetoes: Sequence[Veto] = (),
) -> list[str]:
    """List what the user requires of a component's new text."""
    seed, found = config.seed[component], []
    if len(artifact) > 1:
        found.append(f"This prompt is the part named {component}, and only it can change.")
    if is_component(component):
        found.append("It describes a tool to the system: say when to call it, and with what.")
    for role, _ in turns_in({component: seed}):
        if role == "assistant":
            found.append("It is a reply that the system takes for its own, so keep it a reply.")
    if is_jinja(seed):
        found.append("It is a Jinja template. Keep its tags and variables, and add no variable.")
    elif component in config.whole_components:
        found.append("This is not prose: keep its format, and keep it valid.")
    elif names := variables_in(seed):
        found.append(f"Keep these variables with their braces, and add none: {', '.join(names)}.")
    if KEPT_PASSAGE.search(seed):
        found.append("Leave all from <!-- keep --> to <!-- /keep --> exactly as it is.")
    if config.max_prompt_tokens is not None:
        others = sum(count_tokens(text) for name, text in artifact.items() if name != component)
        tokens = max(1, config.max_prompt_tokens - others)
        found.append(
            f"The whole prompt must be under {tokens} tokens, or about {tokens * 2 // 3} words."
        )
    if not config.compact:  # a tiny model would copy whatever it is shown
        edits = [veto.edit for veto in vetoes if veto.edit.kind != "examples"]
        found += map(_ruled_out, edits[-_MOST_LISTED:])
    return [*found, *(f"The prompt's owner asks: {x}" for x in (config.hint, *hints) if x)]


def _ruled_out(edit: Edit) -> str:
    change = f"write: {edit.added}" if edit.added else f"take out: {edit.removed}"
    idea = f" ({one_line(edit.summary, _GLIMPSE)})" if edit.summary else ""
    return (
        f"The prompt's owner has rejected an edit{idea}. Do not make it again, in any words. "
        f"It would {one_line(change, 5 * _GLIMPSE)}"
    )


def reflection(
    artifact: Artifact,
    component: str,
    evidence: Evidence,
    required: Sequence[str],
    limit: int,
    *,
    afresh: bool,
) -> str:
    """Ask for edits that would mend the failures."""
    parts = {
        "request": _START_AFRESH if afresh else _IMPROVE,
        "rules": _listed(required),
        "form": _FORM,
        "current": fenced(artifact[component]),
    }
    refrain = _refrain([*evidence.failed, *evidence.passed])
    opening = [
        _other_components(artifact, component),
        f"It was run on {count(evidence.rows, 'example')}, and {evidence.failures} failed.\n",
        f"The feedback on every example ends: {refrain.strip()}\n" if refrain else "",
        _commonest(evidence, refrain),
        f"Earlier edits:\n{_listed(evidence.notes)}" if evidence.notes else "",
    ]
    room = limit - len(_REFLECT) - sum(map(len, [*parts.values(), *opening]))
    titles = [
        f"Failure {number}"
        + (", which passed before the last edits" if x in evidence.broken else "")
        for number, x in enumerate(evidence.failed, 1)
    ]
    failed = examples(evidence.failed, titles, min(room, EXAMPLE_CHARACTERS), refrain)
    titles = [f"Success {number}" for number in range(1, len(evidence.passed) + 1)]
    passed = examples(evidence.passed, titles, EXAMPLE_CHARACTERS // 5, refrain)
    sections = [*opening, failed, passed if len(failed) + len(passed) <= room else ""]
    return _REFLECT.format(**parts, evidence="\n".join(filter(None, sections))).rstrip()


def merge(current: str, edits: Sequence[Edit], required: Sequence[str], limit: int) -> str:
    """Ask for edits that say once, on the current text, all that these edits say."""
    room = limit - len(_MERGE) - len(_FORM) - len(current) - _GLIMPSE * len(edits)
    texts = iter(fit([text for edit in edits for text in (edit.removed, edit.added)], room))
    shown = []
    for number, edit in enumerate(edits, 1):
        removed, added = next(texts), next(texts)
        lines = [f"## Edit {number}: {edit.summary}" if edit.summary else f"## Edit {number}"]
        lines += [f"It replaces:\n{fenced(removed)}"] if removed else []
        lines += [f"It writes:\n{fenced(added)}"] if added else []
        shown.append("\n".join(lines))
    return _MERGE.format(
        rules=_listed(required), form=_FORM, current=fenced(current), edits="\n\n".join(shown)
    )


def compact(current: str, records: Sequence[Json], limit: int, turn: int) -> str:
    """Ask a tiny model for a better instruction, in wordings that take turns."""
    template = _COMPACT[turn % len(_COMPACT)]
    said = [dict.fromkeys(_SENTENCE_END.split(_field(x, "feedback").strip())) for x in records]
    counts = collections.Counter(sentence for feedback in said for sentence in feedback)
    most = max(counts[sentence] for sentence in said[0])
    common = " ".join([each for each in said[0] if counts[each] == most][-2:])
    example = clip(_field(records[0], "input"), 2 * _GLIMPSE)
    (feedback,) = fit([common], limit - len(template + current + example), shortest=80)
    return template.format(feedback=feedback, example=example) + current


def input_of(record: Json) -> str:
    """Return the text of a record's input, or none if it does not name one."""
    if isinstance(record, dict):
        record = next((value for key, value in record.items() if "input" in key.lower()), "")
    return (
        " ".join(map(text_or_json, record.values()))
        if isinstance(record, dict)
        else text_or_json(record)
    )


def kind_of(trace: Trace) -> str:
    """Return the feedback on a run, by which alike failures sort together."""
    return " ".join(_field(x, "feedback") for records in trace["records"].values() for x in records)


def _field(record: Json, name: str) -> str:
    if isinstance(record, dict):
        record = next((value for key, value in record.items() if name in key.lower()), record)
    return text_or_json(record)


def _fields(record: Json, refrain: str) -> dict[str, str]:
    named = record if isinstance(record, dict) else {"Trace": record}
    return {key: text_or_json(value).removesuffix(refrain) for key, value in named.items()}


def _refrain(records: Sequence[Json]) -> str:
    """Return a long last sentence that all the feedback has, such as a list of the labels."""
    ends = {_SENTENCE_END.split(_field(each, "feedback").strip())[-1] for each in records}
    return f" {end}" if len(ends) == 1 < len(records) and len(end := ends.pop()) > _GLIMPSE else ""


def examples(records: Sequence[Json], titles: Sequence[str], room: int, refrain: str = "") -> str:
    """Write out records under their titles, within about `room` characters."""
    cases = [_fields(record, refrain) for record in records]
    labels = sum(len(key) + 3 for case in cases for key in case) + sum(len(x) + 5 for x in titles)
    fitted = iter(
        fit([text for case in cases for text in case.values()], room - labels, shortest=80)
    )
    shown = ("".join(f"{key}: {next(fitted)}\n" for key in case) for case in cases)
    return "\n".join(f"## {title}\n{case}" for title, case in zip(titles, shown, strict=True))


def _commonest(evidence: Evidence, refrain: str) -> str:
    """Count the failures that differ only in their input, if some of them are not shown."""
    kinds = collections.Counter(
        "; ".join(
            f"{key}: {x}"
            for key, x in _fields(record, refrain).items()
            if "input" not in key.lower()
        )
        for record in (*evidence.failed, *evidence.unshown)
    )
    lines = [
        f"{times} times: {one_line(kind, 3 * _GLIMPSE)}"
        for kind, times in kinds.most_common(_MOST_LISTED)
        if times > 1 and kind
    ]
    return f"The commonest failures:\n{_listed(lines)}" if lines and evidence.unshown else ""


def _other_components(artifact: Artifact, component: str) -> str:
    """Show how the other components begin, so that the model can leave their work to them."""
    others = {name: text for name, text in artifact.items() if name != component}
    lines = [f"{name}: {one_line(text, _GLIMPSE)}" for name, text in others.items()]
    return f"The system's other parts begin:\n{_listed(lines[:_MOST_LISTED])}" if lines else ""


def _listed(lines: Sequence[str]) -> str:
    return "".join(f"- {line}\n" for line in lines)

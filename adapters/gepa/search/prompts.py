"""What the reflection model is asked. Each request is cut to fit a limit in characters.

What stays the same from one request to the next comes first, so that providers can cache it.
"""

from __future__ import annotations

from collections.abc import Sequence

from flashevolve._util.text import fit, one_line
from flashevolve.adapters.gepa.prompts import as_text
from flashevolve.adapters.gepa.search.config import SearchConfig
from flashevolve.pool import Artifact
from flashevolve.rows.row import fenced
from flashevolve.rows.variables import variables_in
from flashevolve.tasks.guards import KEPT_PASSAGE, count_tokens
from flashevolve.values import Json

_GLIMPSE, _MOST_OTHERS = 100, 12

_REFLECT = """\
You are improving the prompt of an AI system. Below are the prompt, and cases on which it or a \
close variant lost marks. The system will not see these cases or their feedback again.

{request}
{rules}
The prompt:
{current}

{others}{cases}
{refusals}
Answer with the whole new prompt in one fenced block."""

_IMPROVE = """\
Find out why the cases went wrong, and add what would prevent such mistakes on other inputs: what \
the task is, the form of a good answer, facts about the domain, and tactics.
- Write each lesson as one line or list item that stands alone, in the section where it belongs. \
Each will be tested by itself, and dropped if it does not help.
- State general rules. Do not quote a case, or give the answer to one.
- Copy every line that still serves word for word. Change or remove a line only if it misleads."""

_START_AFRESH = """\
Adding advice to this prompt has stopped helping. Write a new prompt that goes about the task in a \
different way, such as by other steps of reasoning or another order of checks. Keep the required \
form of the answer.
- Write each point as one line or list item that stands alone.
- State general rules. Do not quote a case, or give the answer to one."""

_PLACE = """\
Several people edited the prompt of an AI system at the same time. Bring their additions into the \
current prompt.
- Copy the current prompt's lines word for word, and keep its headings and their order.
- Put each addition in the section where it belongs, in its own words. Add a heading only if no \
section fits.
- Leave out an addition that the prompt already makes, or contradicts.
{rules}
The current prompt:
{current}

{additions}

Answer with the whole new prompt in one fenced block."""


def rules(config: SearchConfig, artifact: Artifact, component: str) -> list[str]:
    """List what the user requires of a component's new text."""
    seed, found = config.seed[component], []
    if len(artifact) > 1:
        found.append(f"This prompt is the part named {component}, and only it can change.")
    if component in config.whole_components:
        found.append("This is not prose: keep its format, and keep it valid.")
    elif names := variables_in(seed):
        found.append(f"Keep these variables with their braces, and add none: {', '.join(names)}.")
    if KEPT_PASSAGE.search(seed):
        found.append("Copy all from <!-- keep --> to <!-- /keep --> exactly, with those marks.")
    if config.max_prompt_tokens is not None:
        others = sum(count_tokens(text) for name, text in artifact.items() if name != component)
        tokens = max(1, config.max_prompt_tokens - others)
        found.append(
            f"The whole prompt must be under {tokens} tokens, or about {tokens * 2 // 3} words."
        )
    return [*found, f"The prompt's owner asks: {config.hint}"] if config.hint else found


def reflection(
    artifact: Artifact,
    component: str,
    records: Sequence[Json],
    required: Sequence[str],
    refusals: Sequence[str],
    limit: int,
    *,
    afresh: bool,
) -> str:
    """Ask for a better prompt, given the records of some misses."""
    cases = [record if isinstance(record, dict) else {"Trace": record} for record in records]
    parts = {
        "request": _START_AFRESH if afresh else _IMPROVE,
        "rules": _listed(required),
        "current": fenced(artifact[component]),
        "others": _others(artifact, component),
        "refusals": "".join(f"\nAn earlier edit was refused: {each}.\n" for each in refusals),
    }
    labels = sum(len(key) + 16 for case in cases for key in case)
    room = limit - labels - len(_REFLECT) - sum(map(len, parts.values()))
    texts = [as_text(value) for case in cases for value in case.values()]
    fitted = iter(fit(texts, room, shortest=80))
    shown = ["\n".join(f"{key}: {next(fitted)}" for key in case) for case in cases]
    numbered = (f"## Case {number}\n{case}" for number, case in enumerate(shown, 1))
    return _REFLECT.format(**parts, cases="\n\n".join(numbered))


def placement(current: str, additions: Sequence[str], required: Sequence[str], limit: int) -> str:
    """Ask for one prompt that has all the additions, each in its section."""
    fitted = fit(additions, limit - len(_PLACE) - len(current) - 40 * len(additions))
    shown = (f"Additions {number}:\n{fenced(text)}" for number, text in enumerate(fitted, 1))
    return _PLACE.format(
        rules=_listed(required), current=fenced(current), additions="\n\n".join(shown)
    )


def _others(artifact: Artifact, component: str) -> str:
    """Show how the other components begin, so that the model can leave their work to them."""
    lines = [
        f"{name}: {one_line(text, _GLIMPSE)}"
        for name, text in artifact.items()
        if name != component
    ]
    return f"The system's other parts begin:\n{_listed(lines[:_MOST_OTHERS])}\n" if lines else ""


def _listed(lines: Sequence[str]) -> str:
    return "".join(f"- {line}\n" for line in lines)

"""Writes the prompts that ask for a better program."""

from __future__ import annotations

import random
from collections.abc import Sequence

from flashevolve._util.text import clip, one_line
from flashevolve.adapters.evolve.program.edits import END, START, split
from flashevolve.adapters.evolve.program.state import Failed, ProgramConfig, program_in, scored
from flashevolve.backend import Message
from flashevolve.pool import Member, Pool
from flashevolve.rows.row import fenced

_MAX_INSPIRATION, _ATTEMPTS, _METRICS = 12_000, 8, 20

_ROLE = (
    "You improve a program, one change at a time. An evaluator runs each version and scores it, "
    "and a higher score is better. Solve the task itself: do not exploit or alter the evaluator."
)
_MARKED = (
    f"Only the lines between {START} and {END} may change. Put any new imports and helpers there "
    "too, and keep the names and signatures that the rest of the program uses."
)
_UNMARKED = "Keep the names and signatures that the evaluator may use."
_DIFF = """\
Begin your reply with one sentence that says what you change. Then give one or more edits:

<<<<<<< SEARCH
whole lines, copied from the current program, that occur there once
=======
the lines that replace them
>>>>>>> REPLACE"""
_REWRITE = (
    "Begin your reply with one sentence that says what you change. Then give {} in one code fence."
)
# Proposals that run at once often share a parent. Different goals keep them from repeating.
_GOALS = {
    "diff": (
        "Make the one change to the current program that you expect to gain the most.",
        "Find the weakest part of the current program, and improve just that part.",
        "Improve a part of the current program that earlier changes have left alone.",
        "Add one step or technique that the current program lacks.",
    ),
    "rewrite": (
        "Rewrite the current program. Keep what works, and replace what holds it back.",
        "Solve the task by the most promising method that none of the programs here uses.",
    ),
    "crossover": ("Combine the current program with the best ideas of the first other program.",),
}


def proposal(
    config: ProgramConfig,
    kind: str,
    parent: Member,
    others: Sequence[Member],
    tried: Sequence[str],
    rng: random.Random,
) -> list[Message]:
    """Return the messages. What is the same for every proposal comes first, for prompt caches."""
    program = program_in(parent.artifact)
    marked = split(program).marked
    system = [config.description.strip(), _ROLE, _MARKED if marked else _UNMARKED]
    user = []
    for member in others:
        blocks = clip("...\n".join(split(program_in(member.artifact)).blocks), _MAX_INSPIRATION)
        title = f"# Another program{', editable lines only' * marked}"
        user += [title, _scores(member), fenced(blocks.rstrip(), config.language)]
    user += ["# The current program", _scores(parent), fenced(program.rstrip(), config.language)]
    evaluation = scored(parent)["evaluation"]
    if said := "\n".join(filter(None, [evaluation["error"], evaluation["feedback"]])):
        user += ["# What the evaluator said of it", said]
    if tried:
        user += ["# Changes that have been tried", "\n".join(tried)]
    whole = "each marked block in full, with its markers," if marked else "the whole new program"
    diffs = kind == "diff" or config.edits == "diff"
    user += ["# Your task", rng.choice(_GOALS[kind]), _DIFF if diffs else _REWRITE.format(whole)]
    return [
        {"role": "system", "content": "\n\n".join(filter(None, system))},
        {"role": "user", "content": "\n\n".join(user)},
    ]


def correction(reply: str, problem: str) -> list[Message]:
    """Return the turns that ask again after a reply that could not be used."""
    again = f"That cannot be used: {problem}. Nothing was applied. Give the whole change again."
    return [
        {"role": "assistant", "content": clip(reply, _MAX_INSPIRATION) or "(nothing)"},
        {"role": "user", "content": again},
    ]


def attempts(pool: Pool, parent: Member, failures: Sequence[Failed]) -> list[str]:
    """Describe the latest edits of a parent and of its own parents, and how each turned out."""
    near, lines = {parent.serial, *parent.parents}, []
    for child in pool.members:
        if near.intersection(child.parents[:1]) and (summary := scored(child)["summary"]):
            gain = child.mean - pool[child.parents[0]].mean
            included = " (it made the current program)" * (child is parent)
            lines.append(f"- {summary} Result: {gain:+.4g}{included}")
    failed = [
        f"- {each['summary']} Failed: {clip(one_line(each['error'], 2_000), 400)}"
        for each in failures
        if each["parent"] in near
    ]
    return lines[-_ATTEMPTS:] + failed[-_ATTEMPTS // 2 :]


def _scores(member: Member) -> str:
    metrics = list(scored(member)["evaluation"]["metrics"].items())[:_METRICS]
    listed = ", ".join(f"{name} {value:.6g}" for name, value in metrics)
    return f"Score: {member.mean:.8g} ({listed})"

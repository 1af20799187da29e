"""Presents every harness so far as a tree of text files, and writes the prompts that go with it."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator

import attrs

from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness.candidates import SOURCE, Notes, name_of, slug
from flashevolve.adapters.meta_harness.evaluation import HarnessRows
from flashevolve.adapters.meta_harness.state import (
    FailedHarness,
    HarnessConfig,
    HarnessState,
    frontier,
)
from flashevolve.context import Context
from flashevolve.pool import Member, Pool
from flashevolve.rows.row import fenced
from flashevolve.tasks.guards import KEPT_PASSAGE


@attrs.frozen(slots=False)
class Archive:
    """What a proposer may read: harnesses, their traces and the training rows, but no test row."""

    pool: Pool
    search: HarnessState
    task: HarnessRows

    @classmethod
    def now(cls, ctx: Context, task: HarnessRows) -> Archive:
        return cls(ctx.pool(), ctx.state(), task)

    @functools.cached_property
    def files(self) -> dict[str, str]:
        rows = map(self.task.shown, self.task.train)
        files = {"index.txt": self.index()}
        for member in reversed(self.pool.confirmed):
            files.update(self._files_of(member))
        for failure in reversed(self.search.failures):
            folder = f"failed/{_failure_name(failure)}"
            files[f"{folder}/harness.py"] = failure["source"]
            files[f"{folder}/error.txt"] = f"{_notes(failure)}error: {failure['error']}\n"
        files["train.jsonl"] = _lines(json.dumps(row, ensure_ascii=False) for row in rows)
        return files

    def index(self, most: int | None = None) -> str:
        """List the frontier, and the newest `most` of each other kind."""
        best = frontier(self.pool)
        serials = {member.serial for member in best}
        others = [each for each in self.pool.confirmed if each.serial not in serials]
        sections = {
            "The frontier": [scored_line(each) for each in best],
            "Other harnesses": [scored_line(each) for each in others[::-1][:most]],
            "Failed": [_failed_line(each) for each in self.search.failures[::-1][:most]],
            "Being scored now": [
                f"{item.data['name']}: {one_line(item.data['hypothesis'], 160)}"
                for item in list(self.search.under_way.values())[::-1][:most]
            ],
        }
        return "\n".join(f"{title}:\n{_lines(lines)}" for title, lines in sections.items() if lines)

    def news_since(self, earlier: Archive) -> str:
        scored = self.pool.confirmed[len(earlier.pool.confirmed) :]
        failed = self.search.failures[len(earlier.search.failures) :]
        return _lines([*map(scored_line, scored), *map(_failed_line, failed)])

    def member(self, name: object) -> Member | None:
        """Find a harness by its full name, its folder, its number, or its short name."""
        wanted = str(name).removeprefix("harnesses/").partition("/")[0]
        for member in reversed(self.pool.confirmed):
            numbers = (name_of(member), str(member.serial), f"{member.serial:03}")
            if wanted in numbers or (name and slug(wanted) == member.data["name"]):
                return member
        return None

    def holds(self, source: str) -> bool:
        artifacts = [each.artifact for each in self.pool.members]
        waiting = [item.artifact for item in self.search.under_way.values()]
        failed = (each["source"] for each in self.search.failures)
        return {SOURCE: source} in (*artifacts, *waiting) or source in failed

    def _files_of(self, member: Member) -> Iterator[tuple[str, str]]:
        folder, data = f"harnesses/{name_of(member)}", member.data
        facts = {
            "score": f"{member.mean:.4f}",
            **{
                f"score on {name}": f"{mean:.4f}" for name, mean in data["datasets"].items() if name
            },
            "context cost": f"{data['cost']:g} characters a row",
            "model calls in training": data["training_calls"],
            "base": ", ".join(name_of(self.pool[each]) for each in member.parents) or "none",
            "wrong rows": " ".join(str(row) for row, score in member.scores.items() if score < 1),
        }
        summary = _notes(data) + _lines(f"{name}: {fact}" for name, fact in facts.items())
        yield f"{folder}/harness.py", member.artifact[SOURCE]
        yield f"{folder}/summary.txt", summary
        yield f"{folder}/traces.txt", data["traces"]
        if data["training_traces"]:
            yield f"{folder}/training.txt", data["training_traces"]


def scored_line(member: Member) -> str:
    figures = f"score {member.mean:.3f}, cost {member.data['cost']:g}"
    return f"harnesses/{name_of(member)}: {figures}. {one_line(member.data['hypothesis'], 160)}"


def _failure_name(failure: FailedHarness) -> str:
    return f"{failure['item']:03}-{failure['name']}"


def _failed_line(failure: FailedHarness) -> str:
    return f"failed/{_failure_name(failure)}: {one_line(failure['error'], 300)}"


def _notes(notes: Notes) -> str:
    texts = {**notes, "tags": " ".join(notes["tags"])}
    shown = ("kind", "hypothesis", "findings", "tags")
    return _lines(f"{name}: {texts[name]}" for name in shown if texts[name])


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


# Prompts for proposing and repairing


_SHOWN = 12

_INTERFACE = """\
You design harnesses. A harness is one Python file around a frozen language model. It decides what \
is remembered from the training rows, what is retrieved for an input, and how the model is asked. \
A higher validation score is better, and then a lower context cost: the characters in all of a \
prediction's prompts, less the input's.

The file defines a subclass of Harness, which is given and needs no import:
- __init__(self, llm): call super().__init__(llm) first.
- predict(self, text): return the answer as a string, or (answer, metadata). It must work before \
anything is learnt, and on any reply from the model.
- learn_from_batch(self, batch): each record is a dict of input, prediction, answer, correct, \
feedback and metadata. {training}
- get_state(self) and set_state(self, state): all that was learnt, as a string. The defaults save \
the instance's attributes as JSON. Validation uses a new instance with that state.
- Ask the model with self.call_llm(prompt), or self.call_llm_many(prompts). Temperature is 0.

It runs in a sandbox with the standard library only: no files, network, threads, locks or \
processes; {limits.cpu_seconds} s of CPU; {limits.memory_mb} MB; {limits.requests_per_row} model \
calls a row.
"""

_ONLINE = "Training is online: the harness predicts each batch, then learns how it did."
_OFFLINE = "Training is offline: each record comes as if it had been predicted correctly."

_VARIABLES = """\
The task has variables: {names}. Where a prompt from predict holds one in braces, as the task \
does, it is filled in from the row on the way to the model. So keep them literal, outside \
f-strings. A harness that leaves one out is rejected. Each record has its values under variables.
"""

_METHOD = """\
The archive has index.txt, train.jsonl, harnesses/NAME/ (harness.py, summary.txt, traces.txt, \
where missed rows are marked WRONG) and failed/NAME/ (harness.py, error.txt).

Study the traces and the failures before you write. Give each harness one hypothesis that its \
score can test. Change how it works, not just its constants, and mix refinements of the best with \
new ideas. Put nothing from the data into the code: a file that quotes a validation row is \
rejected. Leave the scoring to the loop. Under "findings", say what the results so far show that \
no summary has yet recorded.
"""

_CLAIMS = (
    '"name": "short-name", "hypothesis": "...", "base": "NAME", "kind": "explore or exploit", '
    '"tags": [], "findings": "..."'
)

_TOOLS = f"""\
Use tools by writing JSON objects, each on a line of its own. One reply may hold several, and \
their results come in the next message.
{{"tool": "list", "path": "harnesses"}}
{{"tool": "search", "text": "plain text|or this", "path": ""}}
{{"tool": "read", "path": "harnesses/NAME/traces.txt", "offset": 0}}
{{"tool": "try", "name": "short-name"}} checks a harness, and runs it on a few training rows.
{{"tool": "submit", {_CLAIMS}}}
{{"tool": "finish"}}
After try or submit, write the whole file in a ```python fence. Or give "edits": [{{"old": "...", \
"new": "..."}}], which change what you last tried under that name, or else the base. With \
neither, submit takes what you tried.
"""

_MANIFEST = f"""\
The archive is in ./archive. Write each new harness as a file in this folder, and try it: \
archive/interface.py defines Harness. Then write manifest.json, which is all that the loop reads:
{{"candidates": [{{"file": "short-name.py", {_CLAIMS}}}]}}
"""

_REPAIR = """\
The harness below was written before the newest results came in. Decide what to do with it.
- If its idea is still untested and it loses nothing by its age, answer KEEP.
- If the new results cover its idea or refute it, answer DISCARD.
- Otherwise carry its idea over to the best harness, and write that whole file in a ```python fence.
"""


def proposer_rules(config: HarnessConfig) -> str:
    return "\n".join([_interface(config), _METHOD, _TOOLS])


def agent_prompt(config: HarnessConfig, archive: Archive, iteration: int) -> str:
    return "\n".join(
        [_interface(config), _METHOD, _MANIFEST, proposer_brief(config, archive, iteration)]
    )


def proposer_brief(config: HarnessConfig, archive: Archive, iteration: int) -> str:
    # Proposers that start together see one archive, so they are pointed different ways.
    lean = "refining the frontier" if iteration % 2 else "mechanisms that nobody has tried"
    return (
        f"The task: {config.instruction}\n\n{archive.index(_SHOWN)}\n{_best(archive)}\n"
        f"This is iteration {iteration}. Submit {config.candidates} new, and lean towards {lean}."
    )


def repair_rules(config: HarnessConfig) -> str:
    return "\n".join([_interface(config), _REPAIR])


def repair_brief(archive: Archive, news: str, hypothesis: str, source: str) -> str:
    return (
        f"The new results:\n{news}\n\n{_best(archive)}\n"
        f"The stale harness. Its hypothesis: {hypothesis}\n{fenced(source.rstrip(), 'python')}\n"
    )


def _interface(config: HarnessConfig) -> str:
    training = _ONLINE if config.task.training.online else _OFFLINE
    interface = _INTERFACE.format(training=training, limits=config.sandbox.limits)
    return "\n".join([interface, *_demands(config)])


def _demands(config: HarnessConfig) -> Iterator[str]:
    """Yield what the user's prompt and settings ask of every harness."""
    if variables := config.task.variables:
        yield _VARIABLES.format(names=", ".join(variables))
    if KEPT_PASSAGE.search(config.instruction):
        yield "Prompts must hold the task's text from <!-- keep --> to <!-- /keep --> as it is.\n"
    if cap := config.task.max_prompt_tokens:
        yield f"No prompt may add over {cap} tokens, of four characters each, to the input.\n"
    if config.hint:
        yield f"The task's owner asks this of every harness: {config.hint}\n"


def _best(archive: Archive) -> str:
    best = archive.pool.best
    source = fenced(best.artifact[SOURCE].rstrip(), "python")
    return f"The best harness is {name_of(best)}:\n{source}\n"

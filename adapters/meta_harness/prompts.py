"""Writes the prompts for proposing and repairing harnesses."""

from __future__ import annotations

from collections.abc import Iterator

from flashevolve.adapters.meta_harness.archive import Archive
from flashevolve.adapters.meta_harness.candidates import SOURCE, name_of
from flashevolve.adapters.meta_harness.state import HarnessConfig
from flashevolve.rows.row import fenced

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


def rules(config: HarnessConfig) -> str:
    return "\n".join([_interface(config), _METHOD, _TOOLS])


def agent_prompt(config: HarnessConfig, archive: Archive, iteration: int) -> str:
    return "\n".join([_interface(config), _METHOD, _MANIFEST, brief(config, archive, iteration)])


def brief(config: HarnessConfig, archive: Archive, iteration: int) -> str:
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
    if config.task.required_passages(config.instruction):
        yield "Prompts must hold the task's text from <!-- keep --> to <!-- /keep --> as it is.\n"
    if cap := config.task.max_prompt_tokens:
        yield f"No prompt may add over {cap} tokens, of four characters each, to the input.\n"
    if config.hint:
        yield f"The task's owner asks this of every harness: {config.hint}\n"


def _best(archive: Archive) -> str:
    best = archive.pool.best
    source = fenced(best.artifact[SOURCE].rstrip(), "python")
    return f"The best harness is {name_of(best)}:\n{source}\n"

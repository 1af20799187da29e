"""Turns the evaluator and the text of `optimize_anything` into an adapter and its prompts.

What an evaluator logs or prints is collected for the reflection model. A text that is not prose
goes to the paper's search, which rewrites it whole.
"""

from __future__ import annotations

import ast
import contextlib
import contextvars
import inspect
import re
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TextIO

import attrs
from markdown_it import MarkdownIt

from flashevolve.adapters.gepa.arguments import accepted
from flashevolve.adapters.gepa.plan import recorded_start
from flashevolve.adapters.gepa.types import EvaluationBatch
from flashevolve.adapters.gepa.user_adapter import readable
from flashevolve.budget import Budget, Usage
from flashevolve.context import Context
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.history.history import SEED
from flashevolve.items import Commit, Item
from flashevolve.pool import Artifact, fingerprint
from flashevolve.runtime.host import run
from flashevolve.runtime.job import Job
from flashevolve.tasks.replies import read_instruction
from flashevolve.values import text_or_json
from flashevolve.workflow import AdmissionContext, Stage, Workflow

_written = contextvars.ContextVar[dict[str, str] | None]("evaluator output", default=None)
_lock = threading.Lock()


def log(*values: object, sep: str = " ", end: str = "\n") -> None:
    """Add text to the running evaluator's side information, under `log`. It is like `print`."""
    if (written := _written.get()) is None:
        warnings.warn("log() was called outside an evaluator, so nobody reads it", stacklevel=2)
    else:
        with _lock:
            written["log"] += sep.join(map(str, values)) + end


def get_log_context() -> dict[str, str]:
    """Return the running evaluator's log, for `set_log_context` in a thread that it starts."""
    if (written := _written.get()) is None:
        raise RuntimeError("get_log_context() works only inside an evaluator")
    return written


def set_log_context(ctx: dict[str, str]) -> None:
    """Send this thread's `log` calls to an evaluator's log."""
    _written.set(ctx)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, str]]:
    written: dict[str, str] = defaultdict(str)
    token = _written.set(written)
    try:
        yield written
    finally:
        _written.reset(token)


@contextlib.contextmanager
def capturing_stdio() -> Iterator[None]:
    out: Any = _Diverted("stdout", sys.stdout)
    err: Any = _Diverted("stderr", sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


class _Diverted:
    def __init__(self, name: str, stream: TextIO) -> None:
        self._name, self._stream = name, stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if (written := _written.get()) is None:
            return self._stream.write(text)
        written[self._name] += text
        return len(text)


_OWN = "_specific_info"


class OptimizationState(NamedTuple):
    """Holds an example's best evaluations in this process, with `score` and `side_info`."""

    best_example_evals: list[dict[str, Any]]


@attrs.define(kw_only=True)
class EvaluatorAdapter:
    """Calls the evaluator, with only the component `text_key` if set. A None row is no example."""

    evaluator: Callable[..., Any] | None
    batch_evaluator: Callable[..., Any] | None
    text_key: str | None
    keep_best: int
    _best: dict[int, list[dict[str, Any]]] = attrs.field(factory=dict, init=False)

    def evaluate(
        self, batch: Sequence[Any], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[Any, Any]:
        shown = candidate if self.text_key is None else candidate[self.text_key]
        states = [OptimizationState(list(self._best.get(id(row), ()))) for row in batch]
        if self.batch_evaluator is None:
            judged = [self._one(shown, *each) for each in zip(batch, states, strict=True)]
        else:
            more = accepted(self.batch_evaluator, opt_states=states)
            judged = list(map(_parts, self.batch_evaluator([(shown, r) for r in batch], **more)))
        for row, (score, info) in zip(batch, judged, strict=False):
            self._remember(row, score, info)
        return EvaluationBatch(
            outputs=[(score, candidate, info) for score, info in judged],
            scores=[score for score, _ in judged],
            trajectories=judged,
            objective_scores=[_objectives(info, candidate) for _, info in judged],
        )

    def make_reflective_dataset(
        self, candidate: object, batch: EvaluationBatch[Any, Any], components: Sequence[str]
    ) -> dict[str, list[dict[str, Any]]]:
        return {
            name: [_record(score, info, name) for score, info in batch.trajectories or ()]
            for name in components
        }

    def _one(self, shown: Any, row: Any, state: OptimizationState) -> tuple[Any, dict[str, Any]]:
        assert self.evaluator is not None
        example = {} if row is None else {"example": row}
        named = accepted(self.evaluator, opt_state=state, **example)
        unnamed = [row] if example and "example" not in named and _takes_two(self.evaluator) else []
        with collecting() as written:
            score, info = _parts(self.evaluator(shown, *unnamed, **named))
        return score, info | {f"{k} (captured)" if k in info else k: v for k, v in written.items()}

    def _remember(self, row: Any, score: Any, info: dict[str, Any]) -> None:
        if isinstance(score, int | float):
            newest: dict[str, Any] = {"score": score, "side_info": info}
            seen = [*self._best.get(id(row), ()), newest]
            self._best[id(row)] = sorted(seen, key=lambda each: -each["score"])[: self.keep_best]


def _takes_two(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.name != "opt_state" for p in parameters) > 1


def _parts(answer: Any) -> tuple[Any, dict[str, Any]]:
    score, *rest = answer if isinstance(answer, tuple | list) and answer else [answer]
    if not isinstance(info := rest[-1] if rest else None, Mapping | None):
        raise StageFailed(
            f"the evaluator's side information was a {type(info).__name__}. It must return a "
            "score, or (score, dict).",
            fatal=True,
        )
    return score, dict(info or {})


def _objectives(info: Mapping[str, Any], candidate: Mapping[str, str]) -> dict[str, float]:
    objectives = dict(info.get("scores") or {})
    for name in candidate:
        own = (info.get(name + _OWN) or {}).get("scores") or {}
        objectives |= {f"{name}::{key}": score for key, score in own.items()}
    return objectives


def _record(score: Any, info: Mapping[str, Any], component: str) -> dict[str, Any]:
    shared = {key: value for key, value in info.items() if not str(key).endswith(_OWN)}
    return {"Score": score, **shared, **(info.get(component + _OWN) or {})}


TEXT_KEY = "current_candidate"

_IMPROVE = """\
{aims}Here is a text that is being improved step by step. It may be prose, code or settings.
````
<curr_param>
````

An evaluator tried it, and reported the following. Higher scores are better.

<side_info>

Work out what held the scores back, and change the text to mend that while keeping what works. \
Answer with the whole new text in one fenced block, ready to stand in for the old one."""

_BEGIN = """\
{aims}{examples}Write a first attempt: the text itself, whole and ready to be evaluated, in one \
fenced block."""

_EXAMPLES = 3


def template(objective: str | None, background: str | None) -> str:
    return _IMPROVE.format(aims=aims_of(objective, background))


def aims_of(objective: str | None, background: str | None) -> str:
    named = {"The goal": objective, "Background, and rules to keep": background}
    return "".join(f"{title}:\n{text}\n\n" for title, text in named.items() if text)


def first_candidate(
    job: Job, objective: str, background: str | None, rows: Sequence[Any]
) -> tuple[Artifact, Usage]:
    """Return the seed that the job's folder was begun with, or have its model write one.

    The writing shares the job's caps. What it took is returned if no folder keeps count of it.
    """
    if began := recorded_start(job.run_dir):
        return began.members[0].artifact, Usage()
    shown = "".join(
        f"- {text_or_json(readable(row, []))}\n" for row in rows[:_EXAMPLES] if row is not None
    )
    examples = shown and f"It will be tried on inputs such as these:\n{shown}\n"
    prompt = _BEGIN.format(aims=aims_of(objective, background), examples=examples)
    folder = job.run_dir and job.run_dir / SEED / fingerprint({"request": prompt})
    caps = Budget(tokens=job.budget.tokens, cost=job.budget.cost)
    written = run(Job(_Writing(seed={"request": prompt}), job.models, budget=caps, run_dir=folder))
    spent = Usage() if folder else Usage(written.tokens, written.cost)
    if written.best_score is None or caps.usage.times(spent) <= 1:
        raise ConfigError("the budget does not pay for writing a seed. Raise it, or give one.")
    return {TEXT_KEY: written.pool.members[0].data}, spent


@attrs.frozen(kw_only=True)
class _Writing(Workflow):
    """Makes one request, with the gate's retries."""

    def stages(self) -> Sequence[Stage]:
        return [Stage(self.write, name="write")]

    def admit(self, state: None, context: AdmissionContext) -> None:
        return None

    async def write(self, ctx: Context, item: Item) -> Commit:
        reply = await ctx.complete("reflection", self.seed["request"])
        return Commit({0: 0.0}, read_instruction(reply))


_CODE_SIGNS = re.compile(r"\w\(|[=;{}<>\[\]|&$\\]")
_PLACEHOLDERS = re.compile(r"\{\{? ?\w+ ?\}\}?|</?\w+>|<!--.*?-->|`[^`]*`")
_SENTENCE_END = re.compile(r"[^\W\d][\"')]?[.!?](?:\s|$)|[。！？]")
_MOST_SIGNS, _LONGEST_SENTENCE = 0.02, 400


def is_prose(text: str) -> bool:
    """Say whether a text is mostly sentences, leaving aside its fenced examples.

    If unsure it says no, since the paper's search can rewrite any text whole.
    """
    tokens = MarkdownIt().parse(text)
    outside = "\n".join(each.content for each in tokens if each.type != "fence" and each.content)
    words = _PLACEHOLDERS.sub("it", outside)
    sentences = len(_SENTENCE_END.findall(words))
    has_few_signs = len(_CODE_SIGNS.findall(words)) <= _MOST_SIGNS * len(words)
    return (
        has_few_signs and 0 < len(words) <= _LONGEST_SENTENCE * sentences and not _is_python(text)
    )


def _is_python(text: str) -> bool:
    """Say whether a text is Python, whose comments and docstrings may outweigh its code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(ast.parse(text).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False

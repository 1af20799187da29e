"""Calls a user's gepa adapter on their rows, and keeps what the log does not hold of either.

The log has plain data, and knows a row by its position. The user's row ids, and the objects that
an adapter returns, stay in this process for callbacks and for the result.

Code that is not thread-safe is handed to the thread that waits in `optimize`. That changes when a
stage runs, and never what it returns, so a replay needs no such thread.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import contextvars
import functools
import hashlib
import json
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import attrs
import trio

from flashevolve._util.diagnostics import describe_error, without_addresses
from flashevolve.adapters.gepa.arguments import accepted, has_no_effect
from flashevolve.adapters.gepa.result import PoolView
from flashevolve.adapters.gepa.types import SubsampleEvaluation
from flashevolve.errors import ConfigError, FlashEvolveError, StageFailed
from flashevolve.metrics.base import to_unit
from flashevolve.pool import Artifact, Pool
from flashevolve.tasks.inputs import is_ours
from flashevolve.tasks.preparing import strictly
from flashevolve.tasks.task import (
    ANY_COMPONENT,
    AdapterTask,
    PromptTask,
    Split,
    Trace,
    checked_objectives,
    checked_score,
    prompt_task,
)
from flashevolve.usercode import CallCancelled, current_channel
from flashevolve.values import FrozenMap, Json, plain

T = TypeVar("T")

current_caller = contextvars.ContextVar["CallingThread | None"]("gepa caller", default=None)


class CallingThread:
    """Queues calls for that thread and, while `holding`, keeps new items until it releases them."""

    def __init__(self, *, holding: bool) -> None:
        self.wakeup = threading.Event()
        self.spent = 0  # metric calls, as far as the caller has followed the run
        self.raised: Exception | None = None  # by user code, under raise_on_exception=True
        self._holding, self._gone = holding, False
        self._lock = threading.Lock()
        self._queued: collections.deque[tuple[Callable[[], Any], Future[Any]]]
        self._queued = collections.deque()
        self._released: set[int] = set()
        self._waiting: dict[int, tuple[trio.lowlevel.TrioToken, trio.Event]] = {}

    async def wait_for_turn(self, item: int) -> None:
        with self._lock:
            if not self._holding or item in self._released:
                return
            self._waiting[item] = trio.lowlevel.current_trio_token(), (turn := trio.Event())
        self.wakeup.set()
        await turn.wait()

    def release(self, item: int) -> None:
        with self._lock, contextlib.suppress(trio.RunFinishedError):
            self._released.add(item)
            if item in self._waiting:
                token, turn = self._waiting.pop(item)
                token.run_sync_soon(turn.set)

    def ask(self, function: Callable[[], T]) -> T:
        """Have the calling thread run a function in this thread's context, and wait for it."""
        context, answer = contextvars.copy_context(), Future[T]()
        with self._lock:
            if self._gone:
                raise CallCancelled
            self._queued.append((lambda: context.run(_unless_cancelled, function), answer))
        self.wakeup.set()
        return answer.result()

    @property
    def has_queued_call(self) -> bool:
        return bool(self._queued)

    def run_queued_call(self) -> None:
        function, answer = self._queued.popleft()
        try:
            answer.set_result(function())
        except (Exception, SystemExit, CallCancelled) as error:
            answer.set_exception(error)
        finally:
            if not answer.done():  # Ctrl-C
                answer.set_exception(CallCancelled())

    def close(self) -> None:
        with self._lock:
            self._gone = True
        while self._queued:
            self._queued.popleft()[1].set_exception(CallCancelled())


def _unless_cancelled(function: Callable[[], T]) -> T:
    if (channel := current_channel.get()) and channel.closed.is_set():
        raise CallCancelled
    return function()


class OneAtATime:
    """Runs functions in the calling thread or, for a job that has none, under a lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __call__(self, function: Callable[[], T]) -> T:
        if caller := current_caller.get():
            return caller.ask(function)
        with self._lock:
            return function()


_WAITS = (0.02, 0.05, 0.1, 0.3, 1.0)


def retried(function: Callable[[], T]) -> T:
    """Call an adapter again if it raises, but not for our errors, which have been retried."""
    channel = current_channel.get()
    for wait in _WAITS:
        try:
            return function()
        except Exception as error:
            if isinstance(error, FlashEvolveError) or (channel and channel.closed.is_set()):
                raise
        time.sleep(wait)
    return function()


def stopping_on_error(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function so that its exceptions stop the run, for `optimize` to raise again."""
    return strictly(function, keep_for_caller)


def keep_for_caller(error: Exception) -> None:
    if caller := current_caller.get():
        caller.raised = caller.raised or error


_RECENT = 2048  # training runs; far more than are ever between a rollout and its verdict

_Key = tuple[Artifact, int, float]  # a candidate, a row and its score


class Original(NamedTuple):
    output: Any
    trajectories: Sequence[Any] = ()


class Originals:
    """Keeps the objects of a candidate's last run on each row with each score, in this process.

    Those of validation are never forgotten, so they are kept only `for_result`. With
    `shares_rows`, a run on a training row may stand for its validation.
    """

    def __init__(self, *, for_result: bool = False) -> None:
        self._for_result, self._lock = for_result, threading.Lock()
        self.shares_rows = False
        self._kept: dict[Split, dict[_Key, Original]] = {"train": {}, "val": {}}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def keep(self, artifact: Artifact, split: Split, traces: Sequence[Trace], batch: Any) -> None:
        if split == "train" and self.shares_rows:
            self.keep(artifact, "val", traces, batch)
        if split == "val" and not self._for_result:
            return
        given = getattr(batch, "outputs", None)
        outputs = dict(enumerate(() if given is None else given))
        traced = list(getattr(batch, "trajectories", None) or ()) if split == "train" else []
        kept, candidate = self._kept[split], FrozenMap(artifact)
        with self._lock:
            for place, trace in enumerate(traces):
                key = candidate, trace["row"], trace["score"]
                # Rows that failed may lack a trajectory, so only their order is certain.
                own = traced[place:] if place == len(traces) - 1 else traced[place : place + 1]
                earlier = kept.pop(key, Original(None))
                kept[key] = Original(outputs.get(place), own or earlier.trajectories)
            while split == "train" and len(kept) > _RECENT:
                del kept[next(iter(kept))]

    def find(self, artifact: Artifact, split: Split, trace: Trace) -> Original | None:
        return self._kept[split].get((FrozenMap(artifact), trace["row"], trace["score"]))


@attrs.frozen(kw_only=True)
class AdapterCaller:
    """Runs the user's adapter on its rows, which need not be plain data.

    With `serially`, no two calls overlap. A `strict` one stops the run at its first exception.
    """

    adapter: Any
    train: Sequence[Any]
    val: Sequence[Any]
    serially: OneAtATime | None = None
    whole_batches: bool = False
    strict: bool = False
    logs_outputs: bool = True
    score_range: tuple[float, float] | None = None
    originals: Originals = attrs.Factory(Originals)

    def evaluate(
        self, components: Sequence[str] | None, artifact: Artifact, split: Split, rows: list[int]
    ) -> list[Trace]:
        return self._call(self._run, components, artifact, split, rows)

    def propose(self, artifact: Artifact, records: Json, components: list[str]) -> Any:
        return self._call(self.adapter.propose_new_texts, dict(artifact), records, components)

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        return (
            self.serially(functools.partial(function, *args)) if self.serially else function(*args)
        )

    def _run(
        self, components: Sequence[str] | None, artifact: Artifact, split: Split, indices: list[int]
    ) -> list[Trace]:
        """Evaluate rows. Trajectories are opaque, so they become records in this same call."""
        rows, traced = [getattr(self, split)[index] for index in indices], components is not None

        def run() -> Any:
            if self.whole_batches and (own := getattr(self.adapter, "batch_evaluate", None)):
                pairs = [(dict(artifact), list(rows))]
                return own(pairs, **accepted(own, capture_traces=traced))[0]
            return self.adapter.evaluate(list(rows), dict(artifact), capture_traces=traced)

        batch = stopping_on_error(run)() if self.strict else retried(run)
        traces = self._traces(batch, split, indices)
        self.originals.keep(artifact, split, traces, batch)
        if traced and batch.trajectories:
            for name in components or ():
                self._add_records(traces[0], artifact, batch, name)
        return traces

    def _traces(self, batch: Any, split: Split, indices: Sequence[int]) -> list[Trace]:
        scores = getattr(batch, "scores", None)
        if scores is None or len(scores := list(scores)) != len(indices):
            raise StageFailed(
                f"the adapter was given {len(indices)} rows, and must return an EvaluationBatch "
                f"with as many scores, but they were {plain(scores)!r}",
                fatal=True,
            )
        if getattr(batch, "num_metric_calls", None) not in (None, len(indices)):
            has_no_effect("num_metric_calls", "the budget is reserved beforehand, one call a row")
        rows = getattr(self, split)
        traces = [
            Trace(row=index, score=checked_score(score, split, index, rows[index]), records={})
            for index, score in zip(indices, scores, strict=True)
        ]
        for trace in traces:
            if self.score_range:
                trace["score"] = to_unit(trace["score"], *self.score_range)
        objectives = getattr(batch, "objective_scores", None) or ()
        for trace, given in zip(traces, objectives, strict=False):
            if found := checked_objectives(given, split, trace["row"], rows[trace["row"]]):
                trace["objectives"] = found
        outputs = getattr(batch, "outputs", None) if self.logs_outputs else None
        for trace, output in zip(traces, () if outputs is None else outputs, strict=False):
            trace["output"] = plain(output)
        return traces

    def _add_records(self, trace: Trace, artifact: Artifact, batch: Any, name: str) -> None:
        """Ask for one component's records, as gepa does. Some adapters allow nothing else."""
        try:
            dataset = self.adapter.make_reflective_dataset(dict(artifact), batch, [name])
            if name in dataset:
                images = trace.get("images", [])
                trace["records"][name] = readable(list(dataset[name]), images)
                if images:
                    trace["images"] = images
        except StageFailed:
            raise
        except Exception as error:  # some raise when a row has nothing to say of a component
            trace["error"] = describe_error(error)


def readable(value: Any, images: list[str]) -> Json:
    """Convert to plain data, by an object's `__str__` but never its repr, which may hold a key.

    An image gives way to a short text, and its URL is added to `images`.
    """
    if isinstance(value, Mapping):
        return {str(key): readable(each, images) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [readable(each, images) for each in value]
    if hasattr(type(value), "to_openai_content_part"):
        if (url := value.to_openai_content_part()["image_url"]["url"]) not in images:
            images.append(url)
        return "[an image]"
    seen = plain(value)
    opaque = seen == f"<{type(value).__name__}>"
    has_text = opaque and any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return without_addresses(str(value)) if has_text else seen


class Rows:
    """Reads a list or one of gepa's loaders once. It is a loader itself."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self.loader = name, given if hasattr(given, "all_ids") else self
        ids = None if self.loader is self else list(given.all_ids())
        rows = given if ids is None else given.fetch(ids)
        if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
            raise ConfigError(f"{name} must be a list of examples, got a {type(rows).__name__}")
        self.items = list(rows)
        if not self.items:
            raise ConfigError(f"{name} is empty; it needs at least one example")
        self.ids: Sequence[Hashable] = ids or range(len(self.items))
        if len(self.ids) != len(self.items):
            raise ConfigError(f"{name} has {len(self.ids)} ids, but fetched {len(self.items)} rows")
        self._positions = {each: position for position, each in enumerate(self.ids)}

    def __len__(self) -> int:
        return len(self.items)

    def all_ids(self) -> list[Hashable]:
        return list(self.ids)

    def fetch(self, ids: Iterable[Hashable]) -> list[Any]:
        return [self.items[position] for position in self.positions(ids)]

    def positions(self, ids: Iterable[Hashable]) -> list[int]:
        """Return the positions of some ids, less those that the loader has gained since."""
        ids = list(ids)
        if new := [each for each in ids if each not in self._positions]:
            if unknown := set(new) - set(self.loader.all_ids()):
                raise StageFailed(
                    f"{self.name} has no row with the id {unknown.pop()!r}", fatal=True
                )
            self.warn_if_changed()
        return [self._positions[each] for each in ids if each in self._positions]

    def warn_if_changed(self) -> None:
        if set(self.loader.all_ids()) != self._positions.keys():
            has_no_effect(
                f"changing {self.name}",
                "a run's rows are read once, since its log holds their fingerprints. To use the "
                "new rows, start another run with this one's best as its seed_candidate",
            )


def prompt_task_of(user_data: UserData, evaluator: Any, seed: Artifact) -> PromptTask:
    """Return a task that gives a user's evaluator the rows as they were passed."""
    if not (evaluator is None or is_ours(evaluator) or callable(evaluator)):
        raise ConfigError(f"evaluator must be a function of (row, reply), got {evaluator!r}")
    rows = {"train": user_data.train.items, "val": user_data.val.items}
    task = prompt_task(rows["train"], rows["val"], evaluator, seed=seed)
    if task.evaluator is None:
        return task
    return attrs.evolve(task, originals=_unless_plain(rows, plain(rows)))


def _unless_plain(originals: Any, copies: Any) -> Any:
    try:
        return None if originals == copies else originals
    except (ValueError, TypeError, RuntimeError):  # arrays do not compare to a bool
        return originals


def adapter_task(program: AdapterCaller) -> AdapterTask:
    adapter = program.adapter
    for method in ("evaluate", "make_reflective_dataset"):
        if not callable(getattr(adapter, method, None)):
            raise ConfigError(f"the adapter has no {method} method")
    return AdapterTask(
        train=[_fingerprint(row) for row in program.train],
        val=[_fingerprint(row) for row in program.val],
        proposes=getattr(adapter, "propose_new_texts", None) is not None,
        program=program,
        whole_batches=program.whole_batches,
        score_range=program.score_range,
    )


def on_rows(task: AdapterTask, rows: Sequence[Any]) -> AdapterTask:
    """Return a task that scores other rows just as this one scores its validation rows."""
    program = cast(AdapterCaller, task.program)
    program = attrs.evolve(program, train=[], val=list(rows), originals=Originals())
    return attrs.evolve(task, train=[], val=list(map(_fingerprint, rows)), program=program)


def _fingerprint(row: Any) -> str:
    """Hash a row's contents, as far as they can be seen, alike in every process."""
    seen = plain(row)
    if seen == f"<{type(row).__name__}>":
        seen = plain(vars(row)) if hasattr(row, "__dict__") else without_addresses(repr(row))
    return hashlib.blake2b(json.dumps(seen, sort_keys=True).encode(), digest_size=8).hexdigest()


@attrs.frozen
class UserData:
    train: Rows
    val: Rows
    frontier: str
    originals: Originals

    def view(self, pool: Pool) -> PoolView:
        return PoolView(pool, self.val.ids, self.frontier)

    def rows(self, split: Split) -> Rows:
        return self.train if split == "train" else self.val

    def evaluation(
        self, artifact: Artifact, split: Split, traces: Sequence[Trace]
    ) -> SubsampleEvaluation:
        runs = [self.original(artifact, split, trace) for trace in traces]
        objectives = [trace.get("objectives", {}) for trace in traces]
        return SubsampleEvaluation(
            scores=[trace["score"] for trace in traces],
            outputs=[run.output for run in runs],
            objective_scores=objectives if any(objectives) else None,
            trajectories=[each for run in runs for each in run.trajectories] or None,
        )

    def original(self, artifact: Artifact, split: Split, trace: Trace) -> Original:
        """Return a run's output as the adapter gave it, or as gepa's default adapter would."""
        if found := self.originals.find(artifact, split, trace):
            return found
        if ANY_COMPONENT not in trace["records"]:
            return Original(trace.get("output"))
        [record] = trace["records"][ANY_COMPONENT]
        output = {"full_assistant_response": record["Reply"]}
        row = self.rows(split).items[trace["row"]]
        return Original(output, [{"data": row, **output, "feedback": record["Feedback"]}])


_NAME = "adapter-state.txt"
_NOT_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class AdapterState:
    """Saves the state after each iteration, as a callback. Making one restores what was saved."""

    def __init__(self, adapter: Any, path: Path) -> None:
        self._adapter, self._path = adapter, path
        if path.exists() and hasattr(adapter, "set_adapter_state"):
            adapter.set_adapter_state(self._read())

    @classmethod
    def of(cls, adapter: Any, run_dir: Path | None) -> AdapterState | None:
        keeps_state = run_dir and getattr(adapter, "get_adapter_state", None) is not None
        return cls(adapter, run_dir / _NAME) if run_dir and keeps_state else None

    def on_iteration_end(self, event: object) -> None:
        with contextlib.suppress(RuntimeError):  # another thread changed it; the next save will do
            self.save()

    def save(self) -> None:
        text = ascii(_literal(dict(self._adapter.get_adapter_state())))
        (partial := self._path.with_suffix(".part")).write_text(text, "ascii")
        partial.replace(self._path)

    def _read(self) -> Any:
        try:
            state = ast.literal_eval(self._path.read_text("utf-8-sig").strip())
        except _NOT_LITERAL:
            state = None
        if not isinstance(state, dict):
            raise ConfigError(
                f"{self._path} does not hold an adapter's state. Restore it from a copy, or "
                "delete it to resume with the adapter as it is."
            )
        return state


def _literal(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_literal(key): _literal(each) for key, each in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_literal, value))
    if type(value) in (bytes, complex):
        return value
    if isinstance(value, float) and abs(value) == float("inf"):
        return _Infinity(value)
    if type(copy := plain(value)) is not type(value):
        kind = type(value).__name__
        warnings.warn(f"a {kind} in the adapter's state is saved as plain data", stacklevel=1)
    return copy


class _Infinity(float):
    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"

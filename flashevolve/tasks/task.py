"""Runs a candidate on rows and scores it, as a prompt or through a user's adapter."""

from __future__ import annotations

import contextlib
import functools
import reprlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve.backend import Message, Reply
from flashevolve.context import Context
from flashevolve.errors import ConfigError, RequestRefused, StageFailed
from flashevolve.log.serialization import USER_CODE
from flashevolve.metrics import scoring
from flashevolve.metrics.base import bad_score, is_score
from flashevolve.metrics.judge import Judge
from flashevolve.metrics.scoring import Verdict
from flashevolve.pool import Artifact
from flashevolve.rows import tools
from flashevolve.rows.row import images_of, messages, shown_input
from flashevolve.tasks import inputs
from flashevolve.values import Json

Split: TypeAlias = Literal["train", "val"]

ANY_COMPONENT = "*"


class Trace(TypedDict):
    """One run of a candidate. `records` has what the reflection model is shown, by component.

    `images` are URLs to show it too. `refused` says why a row got no reply, and so scored 0.
    `output` is an adapter's, and `error` is what it raised in place of giving records. `apart`
    names the components that had no part in the run, such as tools that it had no use for.
    """

    row: int
    score: float
    records: dict[str, list[Json]]
    objectives: NotRequired[dict[str, float]]
    images: NotRequired[list[str]]
    refused: NotRequired[str]
    output: NotRequired[Json]
    error: NotRequired[str]
    apart: NotRequired[list[str]]


class Unscored(TypedDict):
    """A run that got no verdict. It is evidence of nothing, so leave it out."""

    row: int
    score: None
    records: dict[str, list[Json]]


@attrs.frozen(kw_only=True)
class PromptTask:
    """Puts rows to the task model, with a candidate's components as the prompt or its messages.

    `metric` is one of `flashevolve.data`'s, and `evaluator` is the user's bare function in its
    place. `originals` has the rows to give that function, where they are not the plain ones.
    """

    train: Sequence[Json]
    val: Sequence[Json]
    metric: Any = None
    evaluator: Callable[..., Any] | None = attrs.field(default=None, metadata=USER_CODE)
    originals: Any = attrs.field(default=None, metadata=USER_CODE)

    async def run(
        self,
        ctx: Context,
        artifact: Artifact,
        split: Split,
        index: int,
        *,
        traced: bool = False,
        components: Sequence[str] | None = None,
        model: str = "task",
        known: Callable[[str], Verdict | None] = lambda _: None,
    ) -> Trace | Unscored:
        """Run a candidate on one row with the model of that role, for one metric call.

        The result has the `score`, which is None if a judge gave no verdict, and under
        `records["*"]` the input, reply and feedback. A reply whose verdict is `known` is not
        scored again.
        """
        row = getattr(self, split)[index]
        try:
            request = messages(artifact, row)
        except ConfigError as error:  # the seed was rendered for every row, so an edit did this
            broken = {"Input": shown_input(row), "Reply": "", "Feedback": f"Not sent: {error}."}
            return Trace(row=index, score=0.0, records={ANY_COMPONENT: [broken]})
        settings = {"schema": getattr(self.metric, "schema", None)}
        if offered := tools.described_by(artifact, tools.tools_of(row)):
            settings |= {"tools": offered, "extra": row.get("tool_settings")}
        try:
            reply = await self.ask(ctx, split, index, request, model=model, **settings)
        except RequestRefused as error:
            unsent = {"Input": shown_input(row), "Reply": "", "Feedback": str(error)}
            return Unscored(row=index, score=None, records={ANY_COMPONENT: [unsent]})
        if model == "task" and reply.finish != "refusal":
            ctx.note_reply(row, scoring.text_of(reply), artifact)
        answer = without_reasoning(scoring.text_of(reply))
        score, feedback, objectives = known(answer) or await self._verdict(ctx, split, index, reply)
        if reply.finish == "length" and score is not None and score < 1:
            feedback = f"The reply ran out of tokens. {feedback}"
        record = {"Input": shown_input(row), "Reply": answer, "Feedback": feedback}
        if score is None:
            return Unscored(row=index, score=None, records={ANY_COMPONENT: [record]})
        trace = Trace(row=index, score=score, records={ANY_COMPONENT: [record]})
        if apart := _unused_tools(artifact, row, reply):
            trace["apart"] = apart
        if objectives:
            trace["objectives"] = dict(objectives)
        if traced and (images := images_of(row)):
            trace["images"] = images
        if reply.finish == "refusal":
            trace["refused"] = _refusal(reply)
        return trace

    async def review_seed(self, ctx: Context, traces: Sequence[Trace]) -> None:
        pass

    async def ask(
        self,
        ctx: Context,
        split: Split,
        index: int,
        request: Sequence[Message],
        *,
        model: str = "task",
        **settings: Any,
    ) -> Reply:
        """Make a row's metric call. A request that the server rejects comes back as a refusal.

        One that the budget could not pay for is no fault of the candidate's, so it is raised.
        """
        try:
            reply = await ctx.complete(model, request, metric_call=True, **settings)
        except RequestRefused as error:
            if error.cause == "over_budget":
                raise
            reply = Reply("", finish="refusal", note=str(error))
        if reply.finish == "refusal":
            ctx.report_bad_reply("refused", f"{row_name(split, index)}: {_refusal(reply)}")
        return reply

    async def judge(
        self, ctx: Context, split: Split, index: int, reply: Reply | str
    ) -> tuple[float | None, str]:
        """Return a reply's score, or None for no verdict, and the feedback. A refusal scores 0."""
        verdict = await self._verdict(
            ctx, split, index, Reply(reply) if isinstance(reply, str) else reply
        )
        return verdict.score, verdict.feedback

    async def _verdict(self, ctx: Context, split: Split, index: int, reply: Reply) -> Verdict:
        if reply.finish == "refusal":
            return Verdict(0.0, f"The request was refused: {_refusal(reply)}")
        text = scoring.text_of(reply)
        if scoring.is_pure(self.metric) or isinstance(self.metric, Judge):
            row = getattr(self, split)[index]
            return await scoring.score(ctx, self.metric, row, text, row_name(split, index))
        return Verdict(*await ctx.call(self._evaluate, split, index, text))

    def _evaluate(self, split: Split, index: int, text: str) -> Any:
        row = (self.originals[split] if self.originals else getattr(self, split))[index]
        metric = self.evaluator if self.metric is None else self.metric
        return scoring.call_user_metric(metric, row, row_name(split, index), text)


def prompt_task(
    train: Any,
    val: Any = None,
    metric: Any = None,
    *,
    seed: str | Mapping[str, str] = "",
    names: tuple[str, str] = ("trainset", "valset"),
    labelled: bool = True,
    sends_tools: bool = True,
) -> PromptTask:
    """Make a task from a user's rows and metric, or raise `ConfigError` if it could not run.

    `seed` is the prompt whose variables the rows must fill. Without `val`, the training rows also
    validate. Unless `labelled`, the training rows need no answers. An algorithm that writes its own
    requests, and `sends_tools` in none, cannot have rows that offer them.
    """
    seed = {"prompt": seed} if isinstance(seed, str) else seed
    sets = [(names[0], train), *([] if val is None else [(names[1], val)])]
    rows, metric = inputs.checked(sets, metric, seed, labelled=labelled)
    has_tools = any(tools.tools_of(row) for each in rows for row in each)
    if val is not None and not has_tools and (names_a_tool := [*filter(tools.is_component, seed)]):
        raise ConfigError(f"{names_a_tool[0]} would describe a tool, and no row offers any")
    if has_tools and not sends_tools:
        raise ConfigError(
            "the rows offer tools, which this algorithm cannot send. Use the default search."
        )
    if inputs.is_ours(metric):
        return PromptTask(train=rows[0], val=rows[-1], metric=metric)
    return PromptTask(train=rows[0], val=rows[-1], evaluator=metric)


def _unused_tools(artifact: Artifact, row: Json, reply: Reply) -> list[str]:
    """Name the components for the tools that a reply neither called nor should have called."""
    if not (described := list(filter(tools.is_component, artifact))):
        return []
    used = [*(call["name"] for call in row.get("calls", ())), *(x.name for x in reply.tool_calls)]
    return [name for name in described if name not in map(tools.component_of, used)]


def _refusal(reply: Reply) -> str:
    return reply.note or "the model refused"


def row_name(split: Split, index: int) -> str:
    return f"{'training' if split == 'train' else 'validation'} example {index}"


def checked_objectives(given: Any, split: Split, index: int, row: Any) -> dict[str, float]:
    named = given.items() if isinstance(given, Mapping) else ()
    return {str(name): checked_score(score, split, index, row) for name, score in named}


def checked_score(score: Any, split: Split, index: int, row: Any) -> float:
    if is_score(score):
        return float(score)
    shown = reprlib.repr(row.get("input", row) if isinstance(row, Mapping) else row)
    raise bad_score(score, f"{row_name(split, index)} ({shown})")


def records_of(traces: Sequence[Trace], component: str) -> list[Json]:
    """Return what a reflection on one component is shown of some runs, the worst first."""
    return [
        record
        for trace in sorted(traces, key=lambda trace: trace["score"])
        for record in _records_for(trace, component)
    ]


def involves(trace: Trace, component: str) -> bool:
    """Say whether a run has anything to show a reflection on this component."""
    return bool(_records_for(trace, component))


def _records_for(trace: Trace, component: str) -> list[Json]:
    if component in trace.get("apart", ()):
        return []
    return trace["records"].get(component) or trace["records"].get(ANY_COMPONENT, [])


class Task(Protocol):
    """Runs a candidate on one row of the training or validation set, and scores it."""

    @property
    def train(self) -> Sequence[Json]: ...

    @property
    def val(self) -> Sequence[Json]: ...

    async def run(
        self,
        ctx: Context,
        artifact: Artifact,
        split: Split,
        index: int,
        *,
        traced: bool,
        components: Sequence[str] | None = None,
    ) -> Trace | Unscored:
        """Make one metric call. A traced run has records for `components`, or else for all."""

    async def review_seed(self, ctx: Context, traces: Sequence[Trace]) -> None:
        """Look over the seed's validation, to warn of a fault in the task or to stop on one."""


class Program(Protocol):
    """Calls a user's gepa adapter, outside the event loop, and returns plain data."""

    @property
    def adapter(self) -> Any: ...

    def evaluate(
        self, components: Sequence[str] | None, artifact: Artifact, split: Split, rows: list[int]
    ) -> list[Trace]:
        """Run a candidate on rows in one call. The first trace has the components' records."""

    def propose(self, artifact: Artifact, records: Json, components: list[str]) -> Any:
        """Return the adapter's own new texts, by component."""


@attrs.frozen(kw_only=True)
class AdapterTask:
    """Runs candidates through a gepa adapter, as a recorded call for each row or each batch.

    `train` and `val` are the rows' fingerprints. With `proposes`, the adapter writes new texts.
    The program maps its scores from `score_range` to 0 to 1, and the log keeps the range here.
    """

    train: Sequence[str]
    val: Sequence[str]
    proposes: bool
    program: Program = attrs.field(metadata=USER_CODE)
    whole_batches: bool = False
    score_range: tuple[float, float] | None = None

    async def review_seed(self, ctx: Context, traces: Sequence[Trace]) -> None:
        pass

    async def run(
        self,
        ctx: Context,
        artifact: Artifact,
        split: Split,
        index: int,
        *,
        traced: bool,
        components: Sequence[str] | None = None,
    ) -> Trace:
        names = list(artifact) if components is None else components
        return (await self.run_batch(ctx, artifact, split, [index], names if traced else None))[0]

    async def run_batch(
        self,
        ctx: Context,
        artifact: Artifact,
        split: Split,
        rows: Sequence[int],
        records_for: Sequence[str] | None,
    ) -> list[Trace]:
        evaluate = functools.partial(self.program.evaluate, records_for)
        traces: list[Trace] = await ctx.call(evaluate, artifact, split, rows, metric_call=len(rows))
        return traces


Scorer: TypeAlias = Callable[[Context, int], Awaitable[float | None]]


def scorer(task: Task, artifact: Artifact, split: Split) -> Scorer:
    """Return a function that scores a candidate on one row, as a branch of a fan-out."""

    async def score(branch: Context, row: int) -> float | None:
        return (await task.run(branch, artifact, split, row, traced=False))["score"]

    return score


@contextlib.asynccontextmanager
async def runs(
    ctx: Context,
    task: Task,
    artifact: Artifact,
    split: Split,
    rows: Sequence[int],
    *,
    records_for: Sequence[str] | None = None,
) -> AsyncIterator[AsyncIterator[tuple[int, Trace]]]:
    """Run a candidate on rows, and yield each row's position and trace as it finishes.

    The runs are traced if `records_for` is a list of components. Rows with no verdict are left
    out, and a validation fails if they are most of its rows. A watcher is told of the rest.
    """
    traced = records_for is not None

    async def run(branch: Context, row: int) -> Trace | Unscored:
        return await task.run(branch, artifact, split, row, traced=traced, components=records_for)

    if rows and isinstance(task, AdapterTask) and task.whole_batches:
        traces = await task.run_batch(ctx, artifact, split, rows, records_for)
        yield _Finished(traces)
    else:
        validated = len(rows) if split == "val" and len(rows) == len(task.val) else 0
        async with ctx.fan_out(run, rows) as results:
            yield _Scored(results, validated, traces := [])
    ctx.add_detail(artifact=artifact, split=split, runs=list(map(_outcome, traces)))


def _outcome(trace: Trace) -> Json:
    """Return a run's score, reply and feedback, without what only a reflection is shown."""
    records = [
        {key: value for key, value in record.items() if key != "Input"}
        for record in trace["records"].get(ANY_COMPONENT, ())
        if isinstance(record, dict)
    ]
    kept = {key: value for key, value in trace.items() if key != "images"}
    return kept | {"records": {ANY_COMPONENT: records} if records else {}}


async def all_runs(
    ctx: Context,
    task: Task,
    artifact: Artifact,
    split: Split,
    rows: Sequence[int],
    *,
    records_for: Sequence[str] | None = None,
) -> list[Trace]:
    """Run a candidate on rows, and return the traces of those with a verdict, in order."""
    async with runs(ctx, task, artifact, split, rows, records_for=records_for) as results:
        finished = {index: trace async for index, trace in results}
    return [finished[index] for index in sorted(finished)]


def require_verdicts(unscored: int, rows: int) -> None:
    """Fail a validation whose mean would rest on fewer than half of its rows."""
    if 2 * unscored > rows:
        raise StageFailed(
            f"the judge gave no verdict on over half of {rows} validation rows. Use a judge "
            "model that can answer in JSON, with room to do so."
        )


@attrs.define
class _Scored:
    """Iterates over the runs that have a score. `validated` counts a whole validation's rows."""

    _results: AsyncIterator[tuple[int, Trace | Unscored]]
    _validated: int
    _seen: list[Trace]
    _unscored: int = 0

    def __aiter__(self) -> _Scored:
        return self

    async def __anext__(self) -> tuple[int, Trace]:
        async for index, trace in self._results:
            if trace["score"] is not None:
                self._seen.append(trace)
                return index, trace
            self._unscored += 1
        if self._validated:
            require_verdicts(self._unscored, self._validated)
        raise StopAsyncIteration


class _Finished:
    """Iterates over finished traces. Unlike an async generator, it needs no clean-up."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._left = enumerate(traces)

    def __aiter__(self) -> _Finished:
        return self

    async def __anext__(self) -> tuple[int, Trace]:
        if (following := next(self._left, None)) is None:
            raise StopAsyncIteration
        return following

"""Takes rows' answers from a teacher's replies, and says how close another model comes to them.

The teacher is the model that a prompt runs on today. It is asked before the run that needs its
answers begins, in small runs of its own inside that run's folder, so its calls are logged, replay
and share the caps. Those logs are also its cache: a request that any of them holds an outcome for,
even a refusal, is never sent again. The run itself then has ordinary labelled rows.

Rows are asked in the order of a hash, so those that a cap pays for are a random part of each set.
A row with no usable reply is left out, and counted.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs

from flashevolve import bad_replies
from flashevolve import events as ev
from flashevolve._util.diagnostics import announce_unused
from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import count, money, one_line
from flashevolve.backend import Reply
from flashevolve.budget import Budget, Usage
from flashevolve.context import Context, model_request
from flashevolve.errors import ConfigError, RequestRefused, ResumeMismatch, RunFailed
from flashevolve.history.history import TEACHER, History, billed, state_in
from flashevolve.history.result_format import ResultFormat
from flashevolve.items import Commit, Item
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.log import serialization
from flashevolve.log.files import LOG_NAME, Folder, make_private
from flashevolve.metrics import selection
from flashevolve.metrics.base import PureMetric
from flashevolve.metrics.judge import Judge, rubric_text
from flashevolve.metrics.scoring import text_of
from flashevolve.models.model import Model, ModelLike, as_model, describe_model, request_for
from flashevolve.models.usage import cost_of, estimated_tokens
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.rows import tools
from flashevolve.rows.dataset import MAX_SCORING_ROWS, Dataset, groups_of, load
from flashevolve.rows.prompt_files import Prompt, as_components
from flashevolve.rows.row import Row, messages
from flashevolve.runtime.host import Host, HostedRun
from flashevolve.runtime.job import Job
from flashevolve.runtime.startup import request_key
from flashevolve.runtime.versions import digest, replier
from flashevolve.scoring.held_out import HeldOut, bill, budget_of
from flashevolve.scoring.scorecard import Scorecard
from flashevolve.tasks import inputs
from flashevolve.values import Json, plain
from flashevolve.workflow import AdmissionContext, Stage, Workflow

ROLE = "teacher"

RUBRIC = """\
The reference is the reply that the user gets today. Grade how well the reply could take its place.
Give 5 if it has the same facts, decisions, format and tone, in any words. Give 3 if it agrees on \
the main point, and lacks or adds something that a reader would notice. Give 1 if it contradicts \
the reference or misses its point."""
"""What a judge grades by, unless the user has a rubric."""

# The parts of a search's caps that its teacher may use. The search makes about three calls for
# each of the teacher's, which take as many tokens, and cost far less.
_SHARE_OF_TOKENS, _SHARE_OF_COST = 1 / 4, 1 / 2
_FIRST_BATCH = 20  # rows, which show the price and the kind of reply before the rest are paid for
_LEAST_ROWS = 30  # for a search
_USUAL_REPLY = 100  # tokens, for an estimate

Wait = Callable[[Sequence[Job], Sequence[HostedRun]], object]
"""Waits for runs to stop, and may show their progress."""


@attrs.frozen(kw_only=True)
class Asking(Workflow):
    """Sends requests to the teacher, and ends. Its replies are read from the log."""

    requests: Sequence[Json]

    def stages(self) -> Sequence[Stage]:
        return [Stage(self.ask, cost=len(self.requests))]

    def admit(self, state: None, context: AdmissionContext) -> None:
        return None

    async def ask(self, ctx: Context, item: Item) -> Commit:
        async def is_answered(branch: Context, request: Json) -> float:
            with contextlib.suppress(RequestRefused):
                return float((await branch.complete(**request, metric_call=True)).fault is None)
            return 0.0

        return Commit(dict(enumerate(await ctx.map(is_answered, self.requests))))


@attrs.frozen(kw_only=True)
class Teaching:
    """What a run's notes keep of its teacher: the `model` as a log describes it, and its `prompt`.

    Of the rows, `answered` have an answer, `failed` got no usable reply, and `unasked` did not fit
    in the budget. `call` is what one call took on the rows that decide. `folders` are the run
    folders that hold the replies.
    """

    model: Json
    prompt: Artifact
    answered: int = 0
    failed: int = 0
    unasked: int = 0
    call: Usage = attrs.field(default=Usage())
    folders: Sequence[str] = ()

    @classmethod
    def in_notes(cls, notes: Json) -> Teaching | None:
        match notes:
            case {"teacher": {"model": dict(), "call": dict(call)} as kept}:
                with contextlib.suppress(TypeError):  # a user's own notes may have this key
                    return cls(**{**kept, "call": Usage(**call)})
        return None

    def as_notes(self) -> dict[str, Json]:
        return {"teacher": plain(self)}

    @property
    def name(self) -> str:
        return str(self.model["source"] or "your function")

    def describe(self) -> str:
        rows = count(self.answered + self.failed + self.unasked, "row")
        text = f"{self.name} gave the answers of {self.answered:,} of {rows}"
        if self.failed:
            text += f"; {self.failed:,} got no usable reply"
        return text + (f"; the budget left {self.unasked:,} unasked" if self.unasked else "")

    def as_json(self, run_dir: Path | None) -> dict[str, Json]:
        counts = {name: getattr(self, name) for name in ("answered", "failed", "unasked")}
        bill = bill_in(run_dir)
        spent = {"tokens": round(bill.tokens), "cost": bill.cost}
        return {"model": self.name, **counts, "call": attrs.asdict(self.call), **spent}


class Answered(NamedTuple):
    """The rows that got an answer, the name of the metric that reads it, and the record."""

    dataset: Dataset
    metric: str
    teaching: Teaching
    spent: Usage


class TeacherEstimate(NamedTuple):
    """The `calls` that a teacher is likely to get, what they take, and the rows left `unasked`."""

    model: str
    calls: int
    unasked: int
    tokens: float
    cost: float


def folders_in(run_dir: Path | None) -> list[Path]:
    logs = run_dir.glob(f"{TEACHER}/*/{LOG_NAME}") if run_dir else ()
    return sorted(log.parent for log in logs)


def bill_in(run_dir: Path | None) -> Usage:
    """Return what the teacher's calls in a run's folder took."""
    return sum(map(billed, folders_in(run_dir)), Usage())


def has_begun(run_dir: Path | None) -> bool:
    """Say whether the run that needs the answers has begun, which settles its rows."""
    with contextlib.suppress(ConfigError):
        return run_dir is not None and next(History(run_dir).events(), None) is not None
    return False


def for_a_search(dataset: Dataset, undivided: int | None) -> Dataset:
    """Keep no more training rows than a set to score on has, since each costs a dear call.

    Of rows that are yet to be divided, keep up to `undivided`.
    """
    if undivided and len(dataset.val) > undivided:
        return attrs.evolve(dataset, val=sorted(dataset.val, key=digest)[:undivided])
    if dataset.is_whole or len(dataset.train) <= MAX_SCORING_ROWS:
        return dataset
    return attrs.evolve(dataset, train=sorted(dataset.train, key=digest)[:MAX_SCORING_ROWS])


def share_of(budget: Budget) -> Usage:
    """Return how much of a search's caps its teacher may use."""
    return Usage(budget.usage.tokens * _SHARE_OF_TOKENS, budget.usage.cost * _SHARE_OF_COST)


@attrs.define
class Teacher:
    """Asks a model about rows, within `limit` over all that `run_dir` holds.

    `earlier` are other run folders whose replies it may use. Unless it `needs_all` the rows, it
    goes without those that the limit does not pay for.
    """

    model: Model
    prompt: Artifact
    schema: Json = None
    limit: Usage = attrs.field(default=Budget().usage)
    run_dir: Path | None = None
    earlier: Sequence[Path] = ()
    needs_all: bool = False
    _outcomes: dict[str, ev.ModelCalled] = attrs.field(factory=dict, init=False)
    _spent: Usage = attrs.field(default=Usage(), init=False)

    def request(self, row: Row) -> Json:
        """Return what the task model is asked about a row, as a request to the teacher."""
        offered = tools.described_by(self.prompt, tools.tools_of(row))
        extra = row.get("tool_settings") if offered else None
        asked = messages(self.prompt, row)
        return model_request(ROLE, asked, schema=self.schema, tools=offered, extra=extra)

    def unasked(self, rows: Iterable[Row]) -> list[Json]:
        """Read the recorded replies, and return the requests that have none, in random order."""
        self._spent = bill_in(self.run_dir)
        ours = replier(describe_model(self.model))
        for folder in (x for each in (*self.earlier, self.run_dir) for x in folders_in(each)):
            if (state := state_in(folder)) and replier(state.models[ROLE]) == ours:
                self._note(History(folder).events())
        requests = {request_key(request): request for request in map(self.request, rows)}
        return [requests[key] for key in sorted(requests.keys() - self._outcomes.keys())]

    def estimate(self, dataset: Dataset) -> TeacherEstimate:
        """Say what asking would take, or refuse a limit that is sure to be too low."""
        requests = self.unasked(dataset.used)
        self._require_room(requests, self._spare(dataset))
        reply = min(_USUAL_REPLY, self.model.max_tokens or _USUAL_REPLY)
        sizes = [self._size_of(each) for each in requests] or [0]
        each = self._call_cost([Reply("", prompt_tokens=n, completion_tokens=reply) for n in sizes])
        affordable = (self.limit - self._spent).times(each)
        calls = len(requests) if self.needs_all else int(min(len(requests), affordable))
        name = str(self.model.source)
        return TeacherEstimate(
            name, calls, len(requests) - calls, calls * each.tokens, calls * each.cost
        )

    def answer(
        self, dataset: Dataset, metric: str | PureMetric | None, wait: Wait | None = None
    ) -> Answered:
        """Return the rows with the teacher's answers, as a metric reads them.

        Without a metric, one is chosen that suits the replies.
        """
        rows, requests = dataset.used, self.unasked(dataset.used)
        spare = self._spare(dataset)
        if has_begun(self.run_dir):
            if len(requests) > spare:
                raise ResumeMismatch(
                    f"{self.run_dir} holds a different run: its teacher, prompt or rows were "
                    "others. Restore them, or choose a new run folder."
                )
        else:
            for is_first in (True, False):
                self._require_room(requests, spare)
                if not is_first and requests:  # it refuses replies that the metric cannot read
                    self._read(rows, metric)
                self._ask(requests[:_FIRST_BATCH] if is_first else requests, wait)
                requests = [each for each in requests if request_key(each) not in self._outcomes]
            self._require_room(requests, spare, is_spent=True)
        return self._answered(dataset, metric)

    def teach(self, rows: Sequence[Mapping[str, Any]], metric: Any) -> TaughtRows:
        """Answer rows from Python, for a metric that is a value, a function, or None."""
        inputs.check_metric(metric)
        is_built_in = metric is None or isinstance(metric, PureMetric)
        unlabelled = Judge(RUBRIC) if is_built_in else metric  # neither needs answers
        [listed], _ = inputs.checked([("rows", rows)], unlabelled, self.prompt, labelled=False)
        places = {id(row): str(place) for place, row in enumerate(listed)}
        dataset = Dataset((), "", False, listed, [], listed, [], places=places)
        found = self.answer(dataset, metric if is_built_in else "judge")
        metric = metric or selection.choose_metric(found.metric, found.dataset)[1]
        kept = [int(found.dataset.place_of(row)) for row in found.dataset.val]
        return TaughtRows(found.dataset.val, kept, metric, found.teaching, found.spent)

    def _ask(self, requests: Sequence[Json], wait: Wait | None) -> None:
        if not requests:
            return
        folder, left = None, self.limit - self._spent
        if self.run_dir:
            make_private(self.run_dir)
            make_private(self.run_dir / TEACHER)
            name = digest([replier(describe_model(self.model)), requests])
            folder = self.run_dir / TEACHER / name
            left += billed(folder)  # a budget is a total over a run's resumes
        workflow = Asking(seed=self.prompt, requests=requests)
        job = Job(workflow, {ROLE: self.model}, budget=budget_of(left), run_dir=folder)
        with Host() as host:
            run = host.start(job)
            if wait:
                wait([job], [run])
            result = run.wait()
            self._note(run.events())
        if result.stop_reason in ev.CUT_SHORT:  # or the rest would pass for rows over the budget
            raise RunFailed(f"the asking of the teacher was {result.stop_reason}", result)
        self._spent = bill_in(self.run_dir) if folder else self._spent + bill(result)

    def _note(self, events: Iterable[ev.Event]) -> None:
        for call in bad_replies.calls_given_to_stages(events):
            self._outcomes.setdefault(request_key(call.request), call)

    def _spare(self, dataset: Dataset) -> int:
        """Return how many of the different requests may go unasked."""
        different = {request_key(self.request(row)) for row in dataset.used}
        return 0 if self.needs_all else max(0, len(different) - _LEAST_ROWS)

    def _size_of(self, request: Json) -> int:
        return estimated_tokens(request_for(self.model, request, seed=0, bulk=False))

    def _require_room(
        self, requests: Sequence[Json], spare: int, *, is_spent: bool = False
    ) -> None:
        """Refuse a limit that cannot pay for all but `spare` of these.

        They are put at the price of the replies so far, or else at half their prompts' estimate.
        """
        if not (needed := requests[spare:]):
            return
        replies = [call.reply for call in self._outcomes.values() if call.reply]
        least = (Reply("", prompt_tokens=self._size_of(each) // 2) for each in needed)
        each = self._call_cost(replies or list(least))
        whole = self._spent + each * len(needed)
        if is_spent or not whole.fits_in(self.limit):
            which = "every row" if self.needs_all else "enough rows"
            raise ConfigError(
                f"the budget does not pay for the teacher's answers to {which}. They take at least "
                f"{whole.describe()}, and it may use {self.limit.describe()}. Raise the cap."
            )

    def _call_cost(self, replies: Sequence[Reply]) -> Usage:
        tokens = sum(each.prompt_tokens + each.completion_tokens for each in replies)
        cost = sum(cost_of(self.model, each) or 0 for each in replies)
        return Usage(tokens / len(replies), cost / len(replies))

    def _call_for(self, row: Row) -> ev.ModelCalled | None:
        return self._outcomes.get(request_key(self.request(row)))

    def _read(
        self, rows: Sequence[Row], metric: str | PureMetric | None
    ) -> tuple[str, dict[int, Row], list[tuple[Row, str]]]:
        """Return the metric's name, the answered rows by their originals' ids, and the failures."""
        replied, failed = dict[int, Row](), list[tuple[Row, str]]()
        for row in rows:
            if (call := self._call_for(row)) and (fault := _fault_of(call)):
                failed.append((row, fault))
            elif call and call.reply:
                replied[id(row)] = _with_reply(row, call.reply)
        name, answered = "", dict[int, Row]()
        if replied:
            name, answers = selection.answers_in(list(replied.values()), metric, self.schema)
            for (key, row), answer in zip(replied.items(), answers, strict=True):
                if answer:
                    answered[key] = {**row, "answer": answer}
                else:
                    said = one_line(row["answer"], 80)
                    failed.append((row, f"the metric {name} finds no answer in: {said}"))
        if len(failed) >= len(answered):
            raise ConfigError(
                f"the teacher gave no usable reply to {len(failed):,} of "
                f"{count(len(failed) + len(answered), 'row')}. For one, {failed[0][1]}"
            )
        return name, answered, failed

    def _answered(self, dataset: Dataset, metric: str | PureMetric | None) -> Answered:
        name, answered, failed = self._read(rows := dataset.used, metric)
        if failed:
            announce_unused(
                f"{count(len(failed), 'row')} left out, with no usable reply from the teacher. "
                f"For one, {failed[0][1]}"
            )
        sets = {
            name: [answered[id(row)] for row in getattr(dataset, name) if id(row) in answered]
            for name in ("train", "val", "test")
        }
        if dataset.is_whole:
            sets["train"] = sets["val"]
        if not sets["val"] or (dataset.train and not sets["train"]):
            raise ConfigError("the teacher answered too few rows to train and validate. Add rows.")
        places = {id(answered[id(x)]): dataset.place_of(x) for x in rows if id(x) in answered}
        calls = map(self._call_for, sets["test"] or sets["val"])
        teaching = Teaching(
            model=describe_model(self.model),
            prompt=self.prompt,
            answered=len(answered),
            failed=len(failed),
            unasked=len(rows) - len(answered) - len(failed),
            call=self._call_cost([call.reply for call in calls if call and call.reply]),
            folders=[str(each.absolute()) for each in (*self.earlier, self.run_dir) if each],
        )
        changes: dict[str, Any] = {**sets, "places": places}
        return Answered(attrs.evolve(dataset, **changes), name, teaching, self._spent)


def _fault_of(call: ev.ModelCalled) -> str | None:
    """Say why a call gives no answer. Half a reply is none."""
    if call.reply is None or call.reply.fault:
        return bad_replies.describe(call)
    if call.reply.finish == "length":
        return "the reply was cut off. Raise the limit on the teacher's replies."
    if not without_reasoning(text := text_of(call.reply)).strip():
        return "the reply holds only reasoning."
    if not all(isinstance(each["arguments"], dict) for each in getattr(text, "tool_calls", ())):
        return "the arguments of a call are no JSON object."
    return None


def _with_reply(row: Row, reply: Reply) -> Row:
    text = text_of(reply)
    calls = {"calls": list(getattr(text, "tool_calls", ()))} if tools.tools_of(row) else {}
    own = {name: each for name, each in row.items() if name not in ("answers", "assertions")}
    return {**own, "answer": str(without_reasoning(text)).strip(), **calls}


# From Python


@attrs.frozen
class TaughtRows:
    """The `rows` that a teacher answered, and their `places` among those that it was given.

    `metric` scores replies against them. `teaching` counts the other rows, and has the teacher's
    cost for one `call`. `spent` is its whole bill.
    """

    rows: list[Row] = attrs.field(repr=False)
    places: list[int] = attrs.field(repr=False)
    metric: Any
    teaching: Teaching
    spent: Usage

    def noted_in(self, job: Job) -> Job:
        """Return the job with a note of its teacher, which `show` and `report` compare it with."""
        notes = job.notes if isinstance(job.notes, dict) else {}
        return attrs.evolve(job, notes={**notes, **self.teaching.as_notes()})


def ask_teacher(
    rows: Folder | Sequence[Mapping[str, Any]],
    prompt: Prompt,
    teacher: ModelLike,
    *,
    metric: Any = None,
    budget: Budget | None = None,
    run_dir: Folder | None = None,
) -> TaughtRows:
    """Give rows, from a list or a data file, the answers that a model gives under a prompt.

    By default the metric is chosen from the replies; free text needs a `Judge` or your own. A row
    with no usable reply is left out, and so are those that the budget does not pay for. Give the
    `run_dir` of the job that will use the rows: no row is then asked twice, and that job's caps on
    tokens and cost cover these calls.
    """
    seed, folder = as_components(prompt), Path(run_dir).expanduser() if run_dir else None
    limit, schema = (budget or Budget()).usage, getattr(metric, "schema", None)
    if isinstance(rows, str | os.PathLike):
        kind, rubric = inputs.metric_name(metric), rubric_text(getattr(metric, "rubric", ""))
        more: dict[str, Any] = {"prompt": seed, "metric": kind, "rubric": rubric}
        rows = load(os.fspath(rows), answer="", split=False, **more).val
    return Teacher(as_model(teacher), seed, schema, limit, folder).teach(rows, metric)


# How close the task model comes


@attrs.frozen
class Agreement:
    """A prompt's score against the teacher's answers, its 95% interval, and what a `call` took."""

    score: float
    interval: tuple[float, float]
    call: Usage | None

    def describe(self) -> str:
        return "{:.3f} (95%: {:.3f} to {:.3f})".format(self.score, *self.interval)


@attrs.frozen(kw_only=True)
class Closeness:
    """How close a run's task `model` comes to its teacher, on `rows` rows of the kind `basis`.

    `best` is the winner's, unless that is the seed or has no score but the one that chose it.
    """

    teaching: Teaching
    model: str
    rows: int
    basis: Literal["held-out", "cross-validated", "validation"]
    seed: Agreement
    best: Agreement | None

    @classmethod
    def of(cls, notes: Json, result: Result, tested: HeldOut | None) -> Closeness | None:
        """Return None if the run has no teacher, or has not scored its seed."""
        if (teaching := Teaching.in_notes(notes)) is None:
            return None
        form, seed = ResultFormat.in_notes(notes), result.pool.members[0]
        state = state_in(result.run_dir)  # a run outlives the moving of its folder
        model = (state and state.models["task"]["source"]) or "the task model"

        def agreement(card: Scorecard, call: Usage | None) -> Agreement:
            low, high = sorted(map(form.shown, card.interval()))
            return Agreement(form.shown(card.score), (low, high), call)

        if tested:
            is_seed = form.winner(result.pool).artifact == seed.artifact
            return cls(
                teaching=teaching,
                model=model,
                rows=tested.rows,
                basis="cross-validated" if tested.folds else "held-out",
                seed=agreement(tested.cards[0], tested.seed_call),
                best=None if is_seed else agreement(tested.cards[1], tested.best_call),
            )
        if seed.provisional or not seed.scores or result.scores_outdated:
            return None
        call, groups = None, list[str]()
        if state and result.run_dir:
            call, task = Usage.mean(_seeds_calls(result.run_dir)), state.began.workflow.get("task")
            groups = groups_of(serialization.rebuild((task or {}).get("val", [])))
        first = agreement(Scorecard.of(seed, groups), call)
        rows = len(seed.scores)
        return cls(
            teaching=teaching, model=model, rows=rows, basis="validation", seed=first, best=None
        )

    def sentence(self, *, of_winner: bool) -> str:
        """Say where the prompt that the decision favours stands."""
        which, found = ("winner", self.best) if of_winner and self.best else ("seed", self.seed)
        return against_teacher(self.teaching, f"{self.model} with the {which}", found)

    def lines(self) -> dict[str, list[str]]:
        """Return lines of text by their heading."""
        sides = {"the seed": self.seed, **({"the winner": self.best} if self.best else {})}
        rows = count(self.rows, f"{self.basis} row")
        calls = [f"{for_1000(self.teaching.call)}  {self.teaching.name}, the teacher"]
        calls += [f"{for_1000(x.call)}  {self.model} with {k}" for k, x in sides.items() if x.call]
        return {
            "Teacher": [self.teaching.describe()],
            "Closeness": [f"{x.describe()} with {k}, on {rows}" for k, x in sides.items()],
            "1,000 calls": calls,
        }

    def as_json(self) -> dict[str, Json]:
        own = attrs.asdict(self, filter=attrs.filters.exclude("teaching", "model"))
        return {"task_model": self.model, **plain(own)}


def against_teacher(teaching: Teaching, name: str, found: Agreement) -> str:
    """Say how close something comes to the teacher, and what each costs."""
    text = f"Against the teacher's answers, {name} scores {found.describe()}"
    if found.call is None:
        return f"{text}."
    ours, theirs = for_1000(found.call), for_1000(teaching.call)
    return f"{text}. For 1,000 calls it takes {ours}, and the teacher {theirs}."


def for_1000(call: Usage) -> str:
    """Return what 1,000 calls take: in dollars, or in tokens if they are free or have no price."""
    return f"${money(1000 * call.cost)}" if call.cost else f"{1000 * call.tokens:,.0f} tokens"


def _seeds_calls(run_dir: Path) -> Iterator[Usage]:
    for call in bad_replies.calls_given_to_stages(History(run_dir).events()):
        if call.item == SEED_ITEM and call.reply and call.request["model"] == "task":
            yield call.price

"""Replays a run, and scores its recorded replies again with another metric, offline.

A replay runs every stage on the recorded calls, so it meets each reply just as the metric did,
whether a prompt, a playbook, a harness or an agent gave it. Each different reply to a row is then
scored once, by the workflow that `eval` and the held-out tests use, with no model behind it.

The new scores are true of the candidates that the run made, and the winner is chosen again among
those. A search under the new metric would have had other feedback, and made other candidates.
"""

from __future__ import annotations

import collections
import functools
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import attrs

from flashevolve import events as ev
from flashevolve._util.markup import without_reasoning
from flashevolve.context import Context, ScoredReply
from flashevolve.errors import CallFailed, ConfigError, ModelUnavailable, RunFailed, StageFailed
from flashevolve.history.history import History
from flashevolve.history.result_format import ResultFormat, RunInfo, online_scores
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import State, fold_all, result_of
from flashevolve.log import serialization
from flashevolve.log.files import Cursor, File, Folder
from flashevolve.metrics import scoring
from flashevolve.metrics.base import Scaled
from flashevolve.metrics.goal import Detail, Goal
from flashevolve.metrics.judge import ROLE, Judge
from flashevolve.metrics.selection import choose_metric, score_range
from flashevolve.pool import Artifact, Member
from flashevolve.rows.dataset import Dataset
from flashevolve.runtime import replaying
from flashevolve.runtime.host import run, run_trio
from flashevolve.runtime.job import Job
from flashevolve.scoring import held_out
from flashevolve.scoring.evaluation import Evaluation, Outcome
from flashevolve.scoring.scorecard import Scorecard
from flashevolve.tasks.inputs import check_metric
from flashevolve.tasks.task import Split, row_name
from flashevolve.values import FrozenMap, Json
from flashevolve.workflow import StalenessPolicy, Workflow

_DIGITS = 9  # within which a score has not moved
_FORK = "To score the best again with new calls, fork the run with --rescore."


@attrs.frozen(kw_only=True)
class RescoredMember:
    """A member's score `before` and `after`, each on its metric's own scale.

    It has `rows` in all, and `moved` has both scores of those that changed, by row. A score is None
    where a judge gave no verdict. `missed` names the new metric's floors that it misses.
    """

    serial: int
    before: float
    after: float
    rows: int
    moved: Mapping[int, tuple[float | None, float | None]] = attrs.field(hash=False, repr=False)
    missed: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class RescoredTest:
    """The seed and the run's `best` on the held-out rows, and their `gain` under the new metric.

    `interval` is the gain's 95% interval, and `is_clear` says that it is more than noise.
    """

    seed: RescoredMember
    best: RescoredMember
    gain: float
    interval: tuple[float, float]
    is_clear: bool


@attrs.frozen(kw_only=True)
class Rescored:
    """What a metric makes of a run's recorded `replies`, of which this counts the different ones.

    `was` is the serial of the run's winner, and `winner` that of the metric's. The members under
    `missing` were scored by an earlier run or release, so their replies are not at hand, and
    `winner` is then None. An online run has its mean over all rows, before and after, as `online`.
    `omits_baseline` says that the run compared two prompts or models, and these are the second's.
    """

    replies: int
    members: tuple[RescoredMember, ...]
    missing: tuple[int, ...]
    was: int
    winner: int | None
    held_out: RescoredTest | None
    online: tuple[float, float] | None
    omits_baseline: bool = False

    @property
    def winner_changes(self) -> bool | None:
        return None if self.winner is None else self.winner != self.was


@attrs.frozen
class ReplayResult(replaying.Replayed):
    """A replay's findings. `not_run` names the models and code whose recorded results were used.

    `skipped_metric` says that the metric is among them. `rescored` is there if it was asked for.
    """

    not_run: tuple[str, ...] = ()
    skipped_metric: bool = False
    rescored: Rescored | None = None


def replay(
    run_dir: Folder,
    *,
    workflow: Workflow | None = None,
    staleness: StalenessPolicy | None = None,
    metric: Any = None,
    rescore: bool = False,
    strict: bool = True,
) -> ReplayResult:
    """Rerun a run's stages and policies against its log, or raise `ReplayDiverged`.

    It calls no model and changes no log. It imports the workflow and policy classes that the log
    names, unless they are given, and raises `ConfigError` if it cannot. Records that today's
    built-in code would not repeat, and that another release wrote, are `unchecked`.

    `staleness` is compared with the run's policy by its decisions. Unless `strict`, those that
    differ are not raised, and are listed under `verdicts`. `metric` is a function, a value from
    `flashevolve.data`, or a name as for `--metric`. It scores the recorded replies again, and
    `rescore` does so with the run's own metric as it is today.
    """
    if metric is not None and rescore:
        raise ConfigError("rescore uses the run's own metric, so it takes no other")
    folder = Path(run_dir).expanduser()
    if workflow is None:
        workflow = replaying.recorded_workflow(folder, staleness)
    elif staleness is not None:
        workflow = attrs.evolve(workflow, staleness=staleness)
    if isinstance(metric, str):
        metric = choose_metric(metric, dataset_of(folder))[1]
    check_metric(metric)
    replies = None
    if rescore or metric is not None:
        task = _task_of(workflow)
        replies = _Replies(task.train, task.val)
        metric = _own_metric(task) if rescore else metric
    replayed, state = _compare(folder, workflow, replies, is_other_policy=staleness is not None)
    if strict:
        replayed.require_same_verdicts()
    own = getattr(getattr(workflow, "task", None), "metric", None)
    is_recorded = isinstance(own, Judge) or bool(replayed.code_calls and not scoring.is_pure(own))
    return ReplayResult(
        **attrs.asdict(replayed, recurse=False),
        not_run=tuple(_not_run(state, replayed, rescore=rescore)),
        skipped_metric=is_recorded and replies is None,
        rescored=_rescored(folder, state, workflow, replies, metric)
        if workflow and replies
        else None,
    )


def _compare(
    folder: Path, workflow: Workflow | None, replies: _Replies | None, *, is_other_policy: bool
) -> tuple[replaying.Replayed, State]:
    """Replay a log, and return the state that it ends in. A `History` would save an index."""
    records = Cursor(File(folder)).records()
    if workflow is None:
        return replaying.unchecked(records), fold_all(Cursor(File(folder)).records())
    ledger, listener = Ledger(workflow), replies and replies.hear
    compare = functools.partial(replaying.compare, is_other_policy=is_other_policy)
    return run_trio(functools.partial(compare, records, ledger, listener)), ledger.state


def _not_run(state: State, replayed: replaying.Replayed, *, rescore: bool) -> Iterator[str]:
    yield from (f"the {role} model" for role in sorted(state.tokens_by_role))
    if rescore or not replayed.code_calls:
        return
    described = {**state.began.workflow, "staleness": None, "control": None}
    names = (code.described["@code"] for code in serialization.code_in(described))
    yield from dict.fromkeys(x for x in names if "<" not in x) or ["the code that stages call"]


# The rows, the metric and the replies of a run


@runtime_checkable
class _ScoresReplies(Protocol):
    """A task that scores replies to its rows, by one of our metrics or else by a bare function."""

    train: Sequence[Json]
    val: Sequence[Json]
    metric: Any
    evaluator: Any


def _task_of(workflow: object) -> _ScoresReplies:
    if not isinstance(task := getattr(workflow, "task", None), _ScoresReplies):
        raise _has_no_replies()
    return task


def _has_no_replies() -> ConfigError:
    return ConfigError(
        "this run has no replies that a metric scored: its adapter, evaluator or command gave the "
        f"scores, or only another release can replay it. {_FORK}"
    )


def dataset_of(run_dir: Folder) -> Dataset:
    """Return the rows that a run's log holds, from which a metric's name gets its meaning."""
    began = fold_all(Cursor(File(run_dir)).records()).began
    task = began.workflow.get("task")
    if not (isinstance(task, dict) and {"train", "val", "metric"} <= task.keys()):
        raise _has_no_replies()
    train, val = (list(serialization.rebuild(task[split])) for split in ("train", "val"))
    answer = "answer" if all("answer" in row for row in val) else ""
    train = [row for row in train if "answer" in row or not answer]
    test = [row for row in RunInfo.of(began.notes).test if {"input", answer} <= {"", *row}]
    return Dataset(("input",), answer, False, [*train, *val], train, val, test)


def _own_metric(task: _ScoresReplies) -> Any:
    """Load the run's metric, so that a fault in its file is named before any work."""
    metric = task.evaluator if task.metric is None else task.metric
    function = metric.function if isinstance(metric, Scaled) else metric
    if not isinstance(function, serialization.Code):
        return metric
    try:
        function = function.load()
    except ConfigError as error:
        raise ConfigError(f"{error}. Restore that code, or give the metric itself.") from None
    return attrs.evolve(metric, function=function) if isinstance(metric, Scaled) else function


class _Replies:
    """Collects the replies of a replay, by row: each member's, and each artifact's in training."""

    def __init__(self, train: Sequence[Json], val: Sequence[Json]) -> None:
        self.rows: Mapping[Split, Sequence[Json]] = {"train": train, "val": val}
        self.of_members: dict[int, dict[int, str]] = {}
        self.in_training = collections.defaultdict[Artifact, dict[int, str]](dict)
        # A stage is handed the task's own rows, and copies of one row may have other replies.
        self._train, self._val = (
            {id(row): index for index, row in enumerate(rows)} for rows in (train, val)
        )
        self._shares_rows = train == val
        self._uncommitted = collections.defaultdict[Artifact, dict[int, str]](dict)

    def hear(self, record: Sequence[ev.Event], replies: Sequence[ScoredReply]) -> None:
        member = next((x.member for x in record if isinstance(x, ev.Committed)), None)
        validated = {}
        for row, text, artifact in replies if isinstance(record[0], ev.Finished) else ():
            if artifact and id(row) in self._train:
                self.in_training[FrozenMap(artifact)][self._train[id(row)]] = text
            if member and id(row) in self._val and artifact in (None, member.artifact):
                validated[self._val[id(row)]] = text
            elif artifact and id(row) in self._val:  # a later commit may rest on it
                self._uncommitted[FrozenMap(artifact)][self._val[id(row)]] = text
        if member is None:
            return
        met = self._uncommitted.pop(member.artifact, {})
        earlier = {row: met[row] for row in member.scores if row in met}
        earlier |= self.of_members.get(member.serial, {})
        if self._shares_rows:  # a trial's run of a row may stand for its validation
            trained = self.in_training[member.artifact]
            self.in_training[member.artifact] = validated | trained
            earlier = {row: trained[row] for row in member.scores if row in trained} | earlier
        if replies or earlier or not any(member.scores.values()):
            self.of_members[member.serial] = earlier | validated

    def distinct(self, *, with_training: bool) -> list[_Reply]:
        found: list[_Reply] = []
        for texts in self.of_members.values():
            found += [("val", row, text) for row, text in texts.items()]
        for texts in self.in_training.values() if with_training else ():
            found += [("train", row, text) for row, text in texts.items()]
        return list(dict.fromkeys(found))


_Reply: TypeAlias = tuple[Split, int, str]


# Scoring them


@attrs.frozen
class _RecordedTask:
    """A task whose rows have been answered already. No log is kept, so none describes it."""

    rows: Mapping[Split, Sequence[Json]] = attrs.field(metadata=serialization.USER_CODE)
    replies: Sequence[_Reply] = attrs.field(metadata=serialization.USER_CODE)
    metric: Any = attrs.field(metadata=serialization.USER_CODE)
    metric_calls: int = 0

    @functools.cached_property
    def val(self) -> Sequence[Json]:
        return [self.rows[split][index] for split, index, _ in self.replies]

    async def outcomes(self, ctx: Context, _: Artifact, rows: Sequence[int]) -> list[Outcome]:
        if scoring.is_pure(self.metric):
            return [await self._outcome(ctx, place) for place in rows]
        return await ctx.map(self._outcome, rows)

    async def _outcome(self, ctx: Context, place: int) -> Outcome:
        split, index, text = self.replies[place]
        name = row_name(split, index)
        try:
            verdict = await scoring.score(ctx, self.metric, self.val[place], text, name)
        except CallFailed as error:
            raise StageFailed(f"on {name} it raised {error}") from None
        outcome = Outcome(score=verdict.score, reply=without_reasoning(text), feedback="")
        if verdict.objectives:
            outcome["objectives"] = verdict.objectives
        return outcome


def _earlier_replies(history: History) -> Callable[[Json], ev.ModelCalled | None]:
    """Look up what a judge, or any other model but the candidates', has told the run."""
    key = functools.partial(json.dumps, sort_keys=True)
    calls = (each for each in history.events() if isinstance(each, ev.ModelCalled))
    answered = {key(call.request): call for call in calls if call.reply and not call.charge}
    return lambda request: answered.get(key(request))


def _offline(messages: object) -> str:
    raise ModelUnavailable(f"a replay calls no model, and the log lacks this reply. {_FORK}")


class _Scores:
    """Scores some replies at once, and then makes cards of them."""

    def __init__(
        self, folder: Path, state: State, replies: _Replies, metric: Any, *, with_training: bool
    ) -> None:
        self._replies, self._metric, self.goal = replies, metric, Goal.of(metric)
        self.form = ResultFormat(score_range=score_range(metric))
        if not (distinct := replies.distinct(with_training=with_training)):
            raise _has_no_replies()
        history, task = History(folder), _RecordedTask(replies.rows, distinct, metric)
        roles = [*state.models, ROLE]
        job = Job(Evaluation(seed={"replies": ""}, task=task), dict.fromkeys(roles, _offline))
        if not scoring.is_pure(metric):  # it may ask a model what the run has asked
            job = attrs.evolve(job, earlier_reply=_earlier_replies(history))
        try:
            scored = run(job).pool.best
        except RunFailed as failure:
            detail = failure.result.detail.removeprefix("score failed: ")
            raise ConfigError(f"the metric could not score the replies: {detail}") from None
        scoring.warn_of_range(scored.scores.values())
        self._outcomes: dict[_Reply, Outcome] = dict(
            zip(distinct, scored.data["rows"], strict=True)
        )

    def __len__(self) -> int:
        return len(self._outcomes)

    def of_member(self, member: Member) -> Scorecard:
        return self._card("val", self._replies.of_members[member.serial], member.scores)

    def in_training(self, artifact: Artifact, recorded: Mapping[int, float]) -> Scorecard:
        return self._card("train", self._replies.in_training[FrozenMap(artifact)], recorded)

    def _card(self, split: Split, texts: Mapping[int, str], old: Mapping[int, float]) -> Scorecard:
        """Score the rows. One that got no reply, as after a refusal, scores 0 under any metric."""
        rows = self._replies.rows[split]
        scores = {row: 0.0 for row, score in old.items() if row not in texts and not score}
        details = {row: scoring.detail_of(self._metric, rows[row], "", 0.0) for row in scores}
        for row, text in texts.items():
            outcome = self._outcomes[split, row, text]
            if outcome["score"] is not None:
                scores[row], details[row] = outcome["score"], _detail(outcome)
        return Scorecard(self.goal, scores, details)

    def moves(self, member: Member, serial: int, form: ResultFormat) -> RescoredMember:
        card = self.of_member(member)
        rows, moved = sorted({*member.scores, *card.scores}), {}
        for row in rows:
            old, new = form.shown(member.scores.get(row)), self.form.shown(card.scores.get(row))
            if old is None or new is None or round(new - old, _DIGITS):
                moved[row] = old, new
        goal = self.goal
        missed = (x for x in goal.floors if goal.below_floor(x, goal.score(x, card.details)))
        return RescoredMember(
            serial=serial,
            before=form.shown(member.mean),
            after=self.form.shown(card.score),
            rows=len(rows),
            moved=moved,
            missed=tuple(missed),
        )


def _detail(outcome: Outcome) -> Detail:
    if "label" in outcome:
        return Detail(label=outcome["label"])
    return Detail(objectives=outcome["objectives"]) if "objectives" in outcome else Detail()


# Choosing the winner again


TrainingScores: TypeAlias = Callable[[Artifact, Mapping[int, float]], Scorecard]
"""Gives an artifact's new scores on the training rows, from its recorded ones."""


@runtime_checkable
class WeighsEvidence(Protocol):
    """A workflow whose winner need not be the member with the top validation score."""

    def winner_by(
        self, state: Any, goal: Goal, cards: Mapping[int, Scorecard], training: TrainingScores
    ) -> int:
        """Return the serial of the winner, had its members got the scores on these cards."""


def _rescored(
    folder: Path, state: State, workflow: Workflow, replies: _Replies, metric: Any
) -> Rescored:
    pool, form = state.pool, ResultFormat.in_notes(state.began.notes)
    scores = _Scores(
        folder, state, replies, metric, with_training=isinstance(workflow, WeighsEvidence)
    )
    known = (member for member in pool.confirmed if member.serial in replies.of_members)
    cards = {x.serial: card for x in known if (card := scores.of_member(x)).scores}
    members = tuple(scores.moves(pool[serial], serial, form) for serial in cards)
    missing = tuple(member.serial for member in pool.confirmed if member.serial not in cards)
    winner: int | None = (was := form.winner(pool).serial)
    online, omits_baseline = None, isinstance(workflow, Evaluation) and workflow.variants > 1
    if form.online:
        new = [score for card in cards.values() for score in card.scores.values()]
        online = (
            form.shown(statistics.fmean(online_scores(pool))),
            scores.form.shown(statistics.fmean(new)),
        )
    elif missing or omits_baseline:
        winner = None
    elif len(cards) > 1 and any(_differs(pool[serial], card) for serial, card in cards.items()):
        winner = _winner(folder, workflow, state, cards, scores)
    return Rescored(
        replies=len(scores),
        members=members,
        missing=missing,
        was=was,
        winner=winner,
        held_out=_held_out(folder, state, metric),
        online=online,
        omits_baseline=omits_baseline,
    )


def _differs(member: Member, card: Scorecard) -> bool:
    """Say whether anything has changed that a winner is chosen by."""
    old = Scorecard.of(member)
    shortfalls = (each.goal.shortfall(each.details) for each in (old, card))
    is_same = card.scores == member.scores and not round(card.score - member.mean, _DIGITS)
    return not is_same or len(set(shortfalls)) > 1


def _winner(
    folder: Path, workflow: Workflow, state: State, cards: Mapping[int, Scorecard], scores: _Scores
) -> int:
    if isinstance(workflow, WeighsEvidence):
        ledger = Ledger(workflow, state.began.release)
        for record in Cursor(File(folder)).records():
            ledger.restore(record)
        return workflow.winner_by(ledger.algorithm, scores.goal, cards, scores.in_training)

    def rank(serial: int) -> tuple[float, float, float, int]:
        card, tiebreak = cards[serial], state.pool[serial].tiebreak
        return -scores.goal.shortfall(card.details), card.score, tiebreak, -serial

    return max(cards, key=rank)


def _held_out(folder: Path, state: State, metric: Any) -> RescoredTest | None:
    """Score again the held-out replies of the seed and of the run's own winner."""
    notes, form = state.began.notes, ResultFormat.in_notes(state.began.notes)
    tested = held_out.recorded(notes, result_of(state, folder))
    if tested is None or tested.folds:
        return None
    serials, sides, cards = (state.pool.members[0].serial, form.winner(state.pool).serial), [], []
    for serial, result in zip(serials, tested.scorings, strict=True):
        assert result.run_dir is not None
        scoring_run = replaying.recorded_workflow(result.run_dir, None)
        if not isinstance(scoring_run, Evaluation):
            return None
        replies = _Replies((), scoring_run.task.val)
        _compare(result.run_dir, scoring_run, replies, is_other_policy=False)
        if not replies.distinct(with_training=False):
            return None
        scores = _Scores(result.run_dir, state, replies, metric, with_training=False)
        sides.append(scores.moves(result.pool.best, serial, form))
        cards.append(
            attrs.evolve(scores.of_member(result.pool.best), groups=tested.cards[0].groups)
        )
    found = cards[1].on(cards[0]).against(cards[0].on(cards[1]))
    low, high = sorted(map(scores.form.shown_change, found.interval))
    gain = scores.form.shown_change(found.gain)
    return RescoredTest(
        seed=sides[0], best=sides[1], gain=gain, interval=(low, high), is_clear=found.is_clear
    )

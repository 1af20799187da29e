"""Defines ACE as a workflow: its stages, and which work starts next.

A step answers a few training rows, reviews the answers, and turns the reviews into edits. Many
steps run at once, and each one's edits apply to the newest playbook. Validation runs beside them,
on a copy of the playbook as it was at a checkpoint.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import attrs

from flashevolve._util.text import one_line
from flashevolve.adapters.ace import roles
from flashevolve.adapters.ace.edits import BulletEdit, Head, Tag, described, neighbours
from flashevolve.adapters.ace.playbook import Bullet, Playbook, as_bullet_text, section_called
from flashevolve.adapters.ace.roles import MAX_TEXT, Generator, RowAttempt, correction
from flashevolve.adapters.ace.state import (
    COMPONENT,
    AceConfig,
    AceState,
    ApplyData,
    CurateData,
    GenerateData,
    Lesson,
    ReflectData,
    ValidateData,
    first_missing,
    initial,
    reduce,
)
from flashevolve.context import Context
from flashevolve.errors import CallFailed, RequestRefused, StageFailed
from flashevolve.events import Event
from flashevolve.items import Amend, Commit, Drop, Item, Outcome, Work
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.metrics.goal import Goal
from flashevolve.metrics.scoring import detail_of, warn_of_range
from flashevolve.pool import Artifact, Pool
from flashevolve.rows.row import images_of
from flashevolve.scoring.scorecard import member_data
from flashevolve.tasks.reflection import ask_within
from flashevolve.tasks.task import (
    ANY_COMPONENT,
    PromptTask,
    Split,
    Trace,
    Unscored,
    require_verdicts,
)
from flashevolve.usercode import in_process
from flashevolve.values import Json
from flashevolve.workflow import AdmissionContext, Stage, StalenessPolicy

# What starts next: a step of learning, a checkpoint, or the scoring of a window


def next_work(config: AceConfig, state: AceState, admission: AdmissionContext) -> Work | None:
    if any(item.stage == "count" for item in admission.live):
        return None
    scoring = (_window if config.online else _checkpoint)(config, state, admission)
    if state.tags and (scoring or len(state.tags) >= 2 * config.learners - 1):
        return Work(stage="count", parents=(admission.pool.newest.serial,))
    return scoring or _step(config, state, admission)


def last_work(config: AceConfig, state: AceState, admission: AdmissionContext) -> Work | None:
    newest = admission.pool.newest
    if state.tags and not any(item.stage == "count" for item in admission.live):
        return Work(stage="count", parents=(newest.serial,))
    if config.online or newest.serial in state.sent:
        return None
    return _validation(admission, steps=state.step - len(_under_way(admission.live)))


def _step(config: AceConfig, state: AceState, admission: AdmissionContext) -> Work | None:
    # Steps that wait to be applied cost nothing, and a repair does better with more of them.
    learning = sum(item.stage in ("generate", "reflect", "curate") for item in admission.live)
    if state.step == len(config.steps) or learning >= _affordable_learners(config, admission):
        return None
    # No label is read until its window, and every earlier one, has been scored.
    if config.online and _window_of(config, state.step) >= first_missing(state.scored):
        return None
    return Work(parents=(admission.pool.newest.serial,), data=GenerateData(step=state.step))


def _affordable_learners(config: AceConfig, admission: AdmissionContext) -> int:
    """Start few steps at once near a cap on tokens or cost, or it would cut all of them short."""
    likely = admission.calls_likely
    if likely is None or likely == admission.calls_left:
        return config.learners
    step = _STEP_MARGIN * config.batch * (1 + config.rounds)
    return max(1, min(config.learners, (likely - len(config.task.val)) // step))


def _checkpoint(config: AceConfig, state: AceState, admission: AdmissionContext) -> Work | None:
    ended = state.step - len(_under_way(admission.live))
    if ended < state.checked + config.validate_every:
        return None
    if admission.pool.newest.serial in state.sent and not state.tags:
        return None
    if any(item.stage == "validate" and item.parents for item in admission.live):
        return None
    # Whatever is learned meanwhile needs a validation of its own.
    for_a_step = config.batch * (1 + config.rounds)
    needed = 2 * len(config.task.val) + (len(admission.live) + 1) * for_a_step
    if admission.calls_likely is not None and admission.calls_likely < needed:
        return None
    return _validation(admission, steps=ended)


def _window(config: AceConfig, state: AceState, admission: AdmissionContext) -> Work | None:
    window = first_missing(state.opened)
    if not state.scored or window * config.window >= len(config.task.val):
        return None
    oldest = min([state.step, *_under_way(admission.live)])
    if oldest < len(config.steps) and window > _window_of(config, oldest) + config.lag:
        return None
    return _validation(admission, window=window)


def _validation(admission: AdmissionContext, **data: Unpack[ValidateData]) -> Work:
    newest = admission.pool.newest
    return Work(stage="validate", artifact=newest.artifact, parents=(newest.serial,), data=data)


def _window_of(config: AceConfig, step: int) -> int:
    return config.steps[step][0] // config.window


def _under_way(live: Iterable[Item]) -> list[int]:
    """List the steps that have begun and not ended."""
    items = (each for item in live for each in item.sources or [item])
    return [item.data["step"] for item in items if item.data and "step" in item.data]


# Learning: generate, reflect and curate


_COMPACT_LIMIT = 500  # characters, of each text in a prompt
_COMPACT_TOKENS = 48
_STEP_MARGIN = 6  # times a step's metric calls, for its reflections, whose price is not yet known


@attrs.frozen
class Generate:
    """Answers the rows of a step. A row that the model refuses holds no lesson."""

    config: AceConfig

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        playbook, step = ctx.state().head.playbook, item.data["step"]
        attempts = await ctx.map(partial(_attempt, self.config, playbook), self.config.steps[step])
        if not (answered := [each for each in attempts if not each.get("refused")]):
            return Drop(
                f"the task model refused: {attempts[0]['feedback']}. If the playbook of about "
                f"{playbook.tokens:,} tokens is too long for it, lower playbook_tokens."
            )
        return Work(data=ReflectData(step=step, attempts=answered))


@attrs.frozen
class Reflect:
    """Reviews each attempt and, while it is wrong, tries again with the review in hand."""

    config: AceConfig

    async def __call__(self, ctx: Context, item: Item) -> Work:
        data: ReflectData = item.data
        lessons = await ctx.map(partial(self._refine, ctx.state().head.playbook), data["attempts"])
        if all(lesson["failure"] and not lesson["text"] for lesson in lessons):
            raise StageFailed(f"the reflector's reply is unusable: {lessons[0]['failure']}")
        return Work(data=CurateData(step=data["step"], lessons=lessons))

    async def _refine(self, playbook: Playbook, ctx: Context, attempt: RowAttempt) -> Lesson:
        config = self.config
        outcome = "The attempt was right." if attempt["right"] else ""
        lesson = Lesson(row=attempt["row"], text="", outcome=outcome, tags=[], failure="")
        for left in reversed(range(config.rounds)):
            try:
                lesson["text"], tags = await self._review(ctx, playbook, attempt)
            except (roles.Unusable, RequestRefused) as error:
                ctx.report_bad_reply(
                    "malformed", f"the review of training row {lesson['row']}: {error}"
                )
                lesson["failure"] = str(error)
                break
            lesson["tags"] += tags
            # Only the curator is told how the last try went, and a tiny model has none.
            if attempt["right"] is not False or (config.compact and not left):
                break
            attempt = await _attempt(config, playbook, ctx, attempt["row"], lesson["text"])
            if attempt.get("refused") or attempt["right"] is None:
                break
            result = "right" if attempt["right"] else "still wrong"
            lesson["outcome"] = f"With this review in hand, the next attempt was {result}."
            if attempt["right"]:
                break
        return lesson

    async def _review(
        self, ctx: Context, playbook: Playbook, attempt: RowAttempt
    ) -> tuple[str, list[Tag]]:
        config, row = self.config, self.config.task.train[attempt["row"]]
        cited = list(filter(None, map(playbook.get, attempt["cited"])))
        if not config.compact:
            prompt_within = partial(config.prompts(ctx).reflector, row, attempt, cited)
            schema = roles.REFLECTION_SCHEMA
            served = await ask_within(
                ctx, "reflection", prompt_within, MAX_TEXT, images=images_of(row), schema=schema
            )
            return roles.read_reflection(served.reply, cited)
        judged = [] if attempt["right"] is None else cited
        tags: list[Tag] = [(b.id, "helpful" if attempt["right"] else "harmful") for b in judged]
        if attempt["right"]:
            return "", tags
        prompt = config.prompts(ctx).compact_reflector(row, attempt, _COMPACT_LIMIT)
        reply = await ctx.complete("reflection", prompt, max_tokens=_COMPACT_TOKENS)
        return roles.read_sentence(reply), tags


@attrs.frozen
class Curate:
    """Turns the lessons into edits of the newest playbook. A tiny model's are just added."""

    config: AceConfig

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        newest, playbook = ctx.pool().newest, ctx.state().head.playbook
        data: CurateData = item.data
        step, lessons = data["step"], [each for each in data["lessons"] if each["text"]]
        if self.config.compact:
            section = section_called("strategies", playbook.sections)
            texts = filter(None, (as_bullet_text(lesson["text"]) for lesson in lessons))
            edits = [BulletEdit(seen={}, section=section, text=text) for text in texts]
        else:
            edits = await self._curate(ctx, playbook, step, lessons)
        edits, objections = await screened(self.config, edits)
        if not edits:
            return Drop("\n".join(objections) or "there is nothing to add")
        return delta(step, edits, newest.serial, "\n".join(objections))

    async def _curate(
        self, ctx: Context, playbook: Playbook, step: int, lessons: Sequence[Lesson]
    ) -> list[BulletEdit]:
        config, schema = self.config, roles.CURATION_SCHEMA
        status = (
            f"This is step {step + 1} of {len(config.steps)}. "
            f"The playbook takes about {playbook.tokens} of its {config.playbook_tokens} tokens."
        )
        reviewed = [(config.task.train[lesson["row"]], lesson) for lesson in lessons]
        prompt_within = partial(config.prompts(ctx).curator, playbook, status, reviewed)
        prompt, reply, _ = await ask_within(
            ctx, config.curator, prompt_within, MAX_TEXT, schema=schema
        )
        try:
            edits = roles.read_curation(reply, playbook)
        except roles.Unusable as error:
            ctx.report_bad_reply("malformed", f"the curation of step {step}: {error}")
            raise StageFailed(f"the curator's reply is unusable: {error}") from None
        if objections := (await screened(config, edits))[1]:
            prompt += correction(reply.text, objections)
            try:
                reply = await ctx.complete(config.curator, prompt, schema=schema)
                edits = roles.read_curation(reply, playbook)
            except (roles.Unusable, RequestRefused) as error:
                ctx.report_bad_reply("malformed", f"the second curation of step {step}: {error}")
        return edits


async def screened(
    config: AceConfig, edits: Sequence[BulletEdit]
) -> tuple[list[BulletEdit], list[str]]:
    """Return the edits that may enter the playbook, and why each of the others may not."""
    await config.copies.build_index()
    judged = [(edit, config.objection(edit)) for edit in edits]
    objections = [f"Refused {one_line(x['text'], 80)!r}: {why}." for x, why in judged if why]
    return [edit for edit, why in judged if not why], objections


def delta(step: int, edits: Sequence[BulletEdit], parent: int, remark: str = "") -> Work:
    """Return the work of applying edits, whose gap counts from the playbook `parent`."""
    reason = "\n".join(filter(None, [remark, *map(described, edits)]))
    return Work(data=ApplyData(step=step, edits=list(edits)), parents=(parent,), reason=reason)


async def _attempt(
    config: AceConfig, playbook: Playbook, ctx: Context, row: int, advice: str = ""
) -> RowAttempt:
    return await config.generator.attempt(
        ctx, config.task, playbook, ("train", row), advice=advice, scored=config.labels
    )


# Changing the playbook


async def count(ctx: Context, item: Item) -> Amend:
    """Apply the tags that wait in the reducer. Any amendment does, so this one is empty."""
    return Amend([])


@attrs.frozen
class Apply:
    """Commits edits. With embeddings, each first merges with whatever means the same."""

    config: AceConfig

    async def __call__(self, ctx: Context, item: Item) -> Amend:
        edits: list[BulletEdit] = item.data["edits"]
        written = [edit for edit in edits if edit["text"]]
        if self.config.embeddings is None or not written:
            return Amend(edits)
        groups = await self._groups(ctx, ctx.state().head.playbook, written)
        deletions = [edit for edit in edits if not edit["text"]]
        return Amend([*deletions, *await ctx.map(self._merge, groups)])

    async def _groups(
        self, ctx: Context, playbook: Playbook, edits: Sequence[BulletEdit]
    ) -> list[list[BulletEdit]]:
        """Group each edit with those like it. A bullet counts as an edit that changes nothing."""
        assert self.config.embeddings is not None
        replaced = {id for edit in edits for id in edit["seen"]}
        kept = [bullet for bullet in playbook.bullets if bullet.id not in replaced]
        # The playbook is bound, not passed, or each call would copy it into the log.
        find = partial(neighbours, self.config.embeddings, [b.text for b in kept])
        try:
            found = await ctx.call(in_process(find), [edit["text"] for edit in edits])
        except CallFailed as error:
            raise StageFailed(f"the embeddings failed: {error}", fatal=True) from None
        groups: list[set[int]] = []
        for place, near in enumerate(found, len(kept)):
            joined = {place, *near}.union(*(group for group in groups if group & set(near)))
            groups = [*(group for group in groups if not group & joined), joined]
        texts = [
            *(BulletEdit(seen={b.id: b.text}, section=b.section, text=b.text) for b in kept),
            *edits,
        ]
        return [[texts[place] for place in sorted(group)] for group in groups]

    async def _merge(self, ctx: Context, group: Sequence[BulletEdit]) -> BulletEdit:
        """Merge a group into one edit. If the model cannot, the first text stands for all."""
        texts = list(dict.fromkeys(edit["text"] for edit in group))
        text = texts[0]
        if len(texts) > 1 and not self.config.compact:
            try:
                prompt = self.config.prompts(ctx).merger(texts)
                reply = await ctx.complete(self.config.curator, prompt, schema=roles.MERGE_SCHEMA)
                text = roles.read_merged(reply)
            except (roles.Unusable, RequestRefused) as error:
                ctx.report_bad_reply("malformed", f"a merge of bullets: {error}")
        seen = {id: was for edit in group for id, was in edit["seen"].items()}
        return BulletEdit(seen=seen, section=group[0]["section"], text=text)


@attrs.frozen
class RepairEdits:
    """Asks the curator to revise stale edits. If it cannot, they go on unchanged."""

    config: AceConfig

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        newest, playbook = ctx.pool().newest, ctx.state().head.playbook
        stale = [edit for source in item.sources for edit in source.data["edits"]]
        step = min(source.data["step"] for source in item.sources)
        if self.config.compact:
            return delta(step, stale, newest.serial, "A tiny model cannot repair edits.")
        config, schema = self.config, roles.REPAIR_SCHEMA
        try:
            prompt = config.prompts(ctx).repairer(playbook, stale)
            reply = await ctx.complete(config.curator, prompt, schema=schema)
            edits, objections = await screened(config, roles.read_repair(reply, playbook, stale))
        except (roles.Unusable, RequestRefused) as error:
            ctx.report_bad_reply("malformed", f"the repair of step {step}: {error}")
            return delta(step, stale, newest.serial, f"The repair is unusable: {error}.")
        if objections:
            return delta(step, stale, newest.serial, f"The repair is unusable. {objections[0]}")
        return delta(step, edits, newest.serial) if edits else Drop("every edit was withdrawn")


# Scoring


@attrs.frozen
class ValidatePlaybook:
    """Scores the item's own playbook, and so nothing that was learned after its admission."""

    config: AceConfig

    async def __call__(self, ctx: Context, item: Item) -> Commit:
        assert item.artifact is not None
        config, task = self.config, self.config.task
        playbook, rows = Playbook.parse(item.artifact[COMPONENT]), range(len(task.val))
        if config.online:
            start = config.window * (item.data["window"] if item.data else 0)
            rows = rows[start : start + config.window]

        async def attempt(branch: Context, row: int) -> RowAttempt:
            return await config.generator.attempt(branch, task, playbook, ("val", row))

        try:
            attempts = await ctx.map(attempt, rows)
        except (StageFailed, CallFailed) as error:
            if config.online:  # the accuracy would lack this window
                raise StageFailed(str(error), fatal=True) from error
            raise
        scores = {each["row"]: each["score"] for each in attempts if each["score"] is not None}
        if not config.online:
            require_verdicts(len(rows) - len(scores), len(rows))
        if item.id == SEED_ITEM:
            warn_of_range(scores.values(), max(1.0, config.generator.perfect_score))
        if config.online:
            return Commit(scores, extend=True)
        replies = {each["row"]: each["answer"] for each in attempts}
        details = {n: detail_of(task.metric, task.val[n], replies[n], scores[n]) for n in scores}
        return Commit(scores, member_data(Goal.of(task.metric), details) or None)


@attrs.frozen
class PlaybookTask:
    """Runs a playbook on a row as ACE does, for scoring it on held-out rows."""

    rows: PromptTask
    generator: Generator

    @property
    def train(self) -> Sequence[Json]:
        return self.rows.train

    @property
    def val(self) -> Sequence[Json]:
        return self.rows.val

    @property
    def metric(self) -> object:
        return self.rows.metric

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
        playbook = _parsed(artifact[COMPONENT])
        made = await self.generator.attempt(ctx, self.rows, playbook, (split, index))
        records = {ANY_COMPONENT: [{"Reply": made["answer"], "Feedback": made["feedback"]}]}
        if made["score"] is None:
            return Unscored(row=index, score=None, records=records)
        return Trace(row=index, score=made["score"], records=records)

    async def review_seed(self, ctx: Context, traces: Sequence[Trace]) -> None:
        await self.rows.review_seed(ctx, traces)


_parsed = functools.lru_cache(2)(Playbook.parse)


# The workflow


_LEARNERS, _COMPACT_LEARNERS = 32, 8


@attrs.frozen(kw_only=True)
class Ace(AceConfig):
    """Grows a playbook. With `max_live=1` and a `batch` of 1 it takes ACE's published steps."""

    scored_by = ("task", "generator", "online", "window")
    state_classes = (AceState, Head, Playbook, Bullet)

    def stages(self) -> Sequence[Stage]:
        rows = min(self.window, len(self.task.val)) if self.online else len(self.task.val)
        retries = (self.rounds - self.compact) * self.batch if self.labels else 0
        return [
            Stage(Generate(self), name="generate", workers=self.max_live, cost=self.batch),
            Stage(Reflect(self), name="reflect", workers=self.max_live, cost=retries),
            Stage(Curate(self), name="curate", workers=self.max_live),
            Stage(Apply(self), name="apply", judged=True),
            Stage(count, name="count"),
            Stage(ValidatePlaybook(self), name="validate", workers=2 + self.lag, cost=rows),
        ]

    def repair_stage(self) -> Stage:
        return Stage(RepairEdits(self), name="repair")

    def initial_state(self, pool: Pool) -> AceState:
        return initial(self, pool)

    def reduce(self, state: AceState, event: Event, pool: Pool) -> AceState:
        return reduce(self, state, event)

    def amend(self, state: AceState, newest: Artifact, change: Json) -> Artifact:
        """Return the playbook to which the reducer, which owns the ids, has applied the change."""
        return {COMPONENT: state.head.playbook.text}

    def admit(self, state: AceState, admission: AdmissionContext) -> Work | None:
        return next_work(self, state, admission)

    def conclude(self, state: AceState, admission: AdmissionContext) -> Work | None:
        return last_work(self, state, admission)

    def settings_for(
        self, staleness: StalenessPolicy | None, learners: int | None = None
    ) -> dict[str, Any]:
        if staleness is None:
            return {"staleness": None, "learners": 1, "max_live": 1}
        if learners is None:
            # Steps that run together cannot build on each other, so a short run has few at once.
            most = (_COMPACT_LEARNERS if self.compact else _LEARNERS) // self.batch
            learners = max(2, min(most, len(self.steps) // (1 if self.online else 4)))
        return {"staleness": staleness, "learners": learners, "max_live": 2 * learners + 3}

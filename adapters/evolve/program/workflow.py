"""Defines the search for a program as a workflow."""

from __future__ import annotations

import ast
import functools
import hashlib
import random
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from flashevolve._util.diagnostics import logger
from flashevolve._util.reasoning import without_reasoning
from flashevolve._util.text import clip
from flashevolve.adapters.evolve.program import prompts, state
from flashevolve.adapters.evolve.program import state as population
from flashevolve.adapters.evolve.program.edits import BadEdit, Edit, apply_reply, kept_share, merge
from flashevolve.adapters.evolve.program.evaluator import SCORE, Evaluation
from flashevolve.adapters.evolve.program.state import (
    RESCORE,
    Candidate,
    Failed,
    Memory,
    ProgramConfig,
    program_in,
    scored,
)
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.errors import RequestRefused
from flashevolve.events import Event
from flashevolve.items import Commit, Drop, Item, Work
from flashevolve.policy import Accept, Repair, Staleness, StalenessPolicy
from flashevolve.pool import Member, Pool
from flashevolve.usercode.executor import in_process
from flashevolve.workflow import AdmissionContext, Stage

# Refuses a program that is too long, cannot be parsed or repeats another, before it is run.


async def fingerprint_of_new(config: ProgramConfig, ctx: Context, program: str) -> str:
    """Return the fingerprint of a program that is worth evaluating, or raise `BadEdit`."""
    if len(program) > config.max_length:
        raise BadEdit(f"it has {len(program):,} characters, and the limit is {config.max_length:,}")
    fingerprint, error = await parse(config, ctx, program)
    if error:
        raise BadEdit(error)
    if fingerprint in ctx.state().seen:
        raise BadEdit("that program has been tried, comments and layout aside. Try another idea")
    return fingerprint


async def parse(config: ProgramConfig, ctx: Context, program: str) -> tuple[str, str]:
    """Return a fingerprint and any syntax error. It is logged, since Python's versions differ."""
    fingerprint, error = await ctx.call(in_process(_parse, program, config.evaluator.suffix))
    return fingerprint, error


def _parse(program: str, suffix: str) -> tuple[str, str]:
    essence, error = "\n".join(x.rstrip() for x in program.split("\n") if x.strip()), ""
    if suffix == ".py":
        try:
            essence = ast.dump(_without_docstrings(ast.parse(program)))
        except SyntaxError as found:
            error = f"the result has a syntax error: {found.msg}, at `{(found.text or '').strip()}`"
        except (ValueError, RecursionError, MemoryError) as found:
            error = f"the result cannot be parsed: {found}"
    return hashlib.sha256(essence.encode(errors="backslashreplace")).hexdigest()[:16], error[:300]


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
        if isinstance(node, documented) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


# Combines edits that were made side by side, so that none is lost. It asks no model.


@attrs.frozen
class RebaseIfOvertaken:
    """Has an edit rebased only if its parent has been improved on, whatever the gap."""

    def judge(self, facts: Staleness) -> Accept | Repair:
        if onto := _new_base(facts.pool, facts.item):
            return Repair(f"member {onto.serial} has improved on its parent")
        return Accept("it needs no rebase")


def _new_base(pool: Pool, item: Item) -> Member | None:
    parent = pool[item.parents[0]]
    if item.data["kind"] == RESCORE or not state.same_family(item, parent):
        return None
    return state.best_descendant(pool, parent, item.version)


@attrs.frozen
class Rebase:
    """Moves a stale edit to its parent's best new descendant, if the two merge cleanly."""

    config: ProgramConfig

    async def __call__(self, ctx: Context, item: Item) -> list[Work]:
        return [await self._rebased(ctx, stale) for stale in item.sources]

    async def _rebased(self, ctx: Context, stale: Item) -> Work:
        pool = ctx.pool()
        parent, onto = pool[stale.parents[0]], _new_base(pool, stale)
        if onto and (work := await _combined(self.config, ctx, parent, stale, onto)):
            return work
        return Work(artifact=stale.artifact, data=stale.data, parents=stale.parents, reason="kept")


@attrs.frozen
class Merge:
    """Merges a child that has improved with the best other branch of its family."""

    config: ProgramConfig

    async def __call__(self, ctx: Context, item: Item) -> Work | Drop:
        pool = ctx.pool()
        child = pool[item.parents[0]]
        if found := state.merge_partner(pool, child):
            onto, fork = found
            # If the two branches conflict, the child's last edit may still fit.
            for base in dict.fromkeys([fork.serial, child.parents[0]]):
                if work := await _combined(self.config, ctx, pool[base], child, onto):
                    data = {**work.data, "kind": "merge"}
                    return attrs.evolve(work, data=data, parents=(onto.serial, child.serial))
        return Drop("the two branches conflict, or give nothing new")


async def _combined(
    config: ProgramConfig, ctx: Context, parent: Member, child: Item | Member, onto: Member
) -> Work | None:
    """Return the child's edit of `parent` as an edit of `onto`, if that gives a new program."""
    if (merged := merge(*(program_in(x.artifact) for x in (parent, child, onto)))) is None:
        return None
    try:
        fingerprint = await fingerprint_of_new(config, ctx, merged)
    except BadEdit:
        return None
    kind, summary, family = (child.data[key] for key in ("kind", "summary", "family"))
    return Work(
        artifact=config.artifact(merged),
        data=Candidate(kind=kind, summary=summary, fingerprint=fingerprint, family=family),
        parents=(onto.serial,),
        reason=f"an edit of member {parent.serial} was applied to member {onto.serial}",
    )


# Scores a candidate, or scores a member again before it may be named the best.


@attrs.frozen
class Evaluate:
    """Runs the evaluator once. Only a program that has been scored twice replaces the best."""

    config: ProgramConfig

    async def __call__(self, ctx: Context, item: Item) -> Commit | Drop:
        program = program_in(item.artifact)
        seed = scored(ctx.pool().members[0])["evaluation"] if item.parents else None
        run = functools.partial(self.config.evaluator.run, seed, program)
        evaluation: Evaluation = await ctx.call(run, metric_call=True)
        if seed is None:
            _warn_about(evaluation)
            mark, _ = await parse(self.config, ctx, program)
            first = Candidate(kind="seed", summary="", fingerprint=mark, family=mark)
            return attrs.evolve(_scored_once(first, evaluation), best="this")
        if item.data["kind"] == RESCORE:
            return _scored_again(ctx, item.parents[0], evaluation)
        if evaluation["score"] is None:
            error = "\n".join(
                filter(None, [evaluation["error"], clip(evaluation["feedback"], 300)])
            )
            failure = Failed(parent=item.parents[0], summary=item.data["summary"], error=error)
            return Drop(f"it got no score: {_cause_first(evaluation['error'])}", failure)
        return _scored_once(item.data, evaluation)


def _cause_first(error: str) -> str:
    """Put an exception before its traceback, since a list of reasons shows only their starts."""
    return re.sub(r"\A(.* raised:)((?:\n .*)+)\n(.+)", r"\1 \3\2", error)


def _scored_once(candidate: Candidate, evaluation: Evaluation) -> Commit:
    score = evaluation["score"]
    assert score is not None
    return Commit({0: score}, {**candidate, "evaluation": evaluation, "scores": [score]})


def _scored_again(ctx: Context, serial: int, evaluation: Evaluation) -> Commit:
    """Keep the lower score, so that no winner rests on one lucky run, and name the best."""
    pool, score = ctx.pool(), evaluation["score"]
    member = pool[serial]
    data = {**scored(member), "scores": [*scored(member)["scores"], score]}
    if score is not None and score < member.mean:
        member, data = attrs.evolve(member, scores={0: score}), {**data, "evaluation": evaluation}
    best = state.winner(pool.put(attrs.evolve(member, data=data)))
    return Commit(dict(member.scores), data, extend=True, best=best.serial)


def _warn_about(seed: Evaluation) -> None:
    if seed["error"]:
        logger().warning("the first program has a score, but also an error", cause=seed["error"])
    if SCORE not in seed["metrics"]:
        logger().warning(
            f"the evaluator gives no {SCORE}, so the score is the mean of its numbers",
            cause=f"a rise in any of these counts as better: {', '.join(seed['metrics'])}",
        )


# Asks the model for a child of a chosen parent.


ROLE = "task"
_SHARES = {
    "mixed": {"diff": 7, "rewrite": 2, "crossover": 1},
    "diff": {"diff": 9, "crossover": 1},
    "rewrite": {"rewrite": 9, "crossover": 1},
}
_SAME_FAMILY = 0.5  # the least share of lines that a child keeps


@attrs.frozen
class Propose:
    """Asks for an edit, and once more with the reason if the reply cannot be used."""

    config: ProgramConfig
    choose_parent: Callable[[Pool, Sequence[Failed], random.Random], Member]

    async def __call__(self, ctx: Context, item: Item) -> Work | Drop:
        pool, failures = ctx.pool(), ctx.state().failures
        parent = self.choose_parent(pool, failures, ctx.random)
        others = state.choose_inspirations(pool, parent, self.config.inspirations, ctx.random)
        shares = {k: n for k, n in _SHARES[self.config.edits].items() if others or k != "crossover"}
        [kind] = ctx.random.choices(list(shares), list(shares.values()))
        tried = prompts.attempts(pool, parent, failures)
        messages = prompts.proposal(self.config, kind, parent, others, tried, ctx.random)
        try:
            reply = await ctx.complete(ROLE, messages)
        except RequestRefused:  # most likely it is too long for the model
            kind = next(iter(shares))
            messages = prompts.proposal(self.config, kind, parent, [], [], ctx.random)
            reply = await ctx.complete(ROLE, messages)
        parents = [parent, *others[: kind == "crossover"]]
        try:
            return await self._candidate(ctx, kind, parents, reply)
        except BadEdit as problem:
            messages += prompts.correction(without_reasoning(reply.text), str(problem))
        try:
            return await self._candidate(ctx, kind, parents, await ctx.complete(ROLE, messages))
        except (BadEdit, RequestRefused) as problem:
            return Drop(f"not evaluated: {problem}")

    async def _candidate(
        self, ctx: Context, kind: str, parents: list[Member], reply: Reply
    ) -> Work:
        old = program_in(parents[0].artifact)
        new, summary = _edit(ctx, old, reply)
        fingerprint = await fingerprint_of_new(self.config, ctx, new)
        related = kept_share(old, new) >= _SAME_FAMILY
        family = state.family_of(parents[0]) if related else fingerprint
        return Work(
            artifact=self.config.artifact(new),
            data=Candidate(kind=kind, summary=summary, fingerprint=fingerprint, family=family),
            parents=tuple(parent.serial for parent in parents),
            stage="evaluate",
        )


def _edit(ctx: Context, parent: str, reply: Reply) -> Edit:
    if reply.finish == "length":  # the edits that did arrive may rely on those that did not
        raise BadEdit("the reply was cut off at its length limit. Make a smaller change")
    try:
        return apply_reply(parent, without_reasoning(reply.text))
    except BadEdit as problem:
        ctx.report_bad_reply("malformed", str(problem))
        raise


# Defines the search for a program as a workflow.


_RESCORING = {"kind": RESCORE}


@attrs.frozen(kw_only=True)
class ProgramSearch(ProgramConfig):
    """Proposes edits and evaluates them. It rebases stale edits, and merges those that helped."""

    scored_by = ("evaluator",)
    state_classes = (Memory,)
    choose_parent = staticmethod(population.choose_parent)

    def stages(self) -> Sequence[Stage]:
        propose, most = Propose(self, self.choose_parent), self.evaluators
        return [
            # Its cost holds back the evaluation to come. Its spare worker lets other work be
            # admitted while every proposer is busy.
            Stage(propose, name="propose", workers=self.proposers + 1, cost=1),
            Stage(Merge(self), name="merge", workers=most, optional=True),
            Stage(Evaluate(self), name="evaluate", workers=most, max_workers=most, cost=1),
        ]

    def repair_stage(self) -> Stage:
        return Stage(Rebase(self), name="rebase", workers=self.evaluators)

    def initial_state(self, pool: Pool) -> Memory:
        return state.initial(pool)

    def reduce(self, memory: Memory, event: Event, pool: Pool) -> Memory:
        return state.reduce(memory, event, pool)

    def admit(self, memory: Memory, opening: AdmissionContext) -> Work | None:
        """Start a second scoring, a merge or a proposal, if it can be evaluated soon."""
        pool, live, left = opening.pool, opening.live, opening.calls_left
        proposing = sum(item.stage == "propose" for item in live)
        waiting = max(0, len(live) - proposing - self.evaluators)
        # One evaluation always stays free, to score the last leader again.
        if not pool.confirmed or (left is not None and left < len(live) - proposing + 2):
            return None
        sources = [each for item in live for each in item.sources or [item]]
        if all(each.data != _RESCORING for each in sources) and (
            work := self.conclude(memory, opening)
        ):
            return work
        if self.target_score is not None and population.ranked(pool)[0].mean >= self.target_score:
            return None
        if memory.unmerged:
            return Work(parents=memory.unmerged[-1:], stage="merge")
        return Work() if proposing < self.proposers and waiting < self.evaluators else None

    def conclude(self, memory: Memory, opening: AdmissionContext) -> Work | None:
        if not opening.pool.confirmed or not (member := population.challenger(opening.pool)):
            return None
        parents = (member.serial,)
        return Work(artifact=member.artifact, parents=parents, data=_RESCORING, stage="evaluate")

    def stop_detail(self, memory: Memory, opening: AdmissionContext) -> str | None:
        reached = self.target_score is not None and opening.pool.best.mean >= self.target_score
        return "the target score was reached" if reached else None

    def unconfined(self) -> Sequence[str]:
        """Name what a resume would let the evaluator and the candidates reach."""
        evaluator = self.evaluator
        loose = [f"{evaluator.path} and model-written code, with no sandbox"]
        shown = [f"sandboxed code that can read {x}" for x in (*evaluator.readable, *evaluator.env)]
        return shown if evaluator.isolated else loose

    def _mode(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        most = 1 if staleness is None else self.proposers + 2 * self.evaluators + 2
        return {"staleness": staleness, "max_live": most}

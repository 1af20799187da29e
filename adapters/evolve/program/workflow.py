"""Defines the search for a program: its stages, and the prompts that ask for an edit.

A program that is too long, cannot be parsed or repeats another is refused before it is run. Edits
that were made side by side are combined line by line, with no model, so that none is lost. A score
may be noisy, so a program is named the best only after a second evaluation, and the lower counts.
"""

from __future__ import annotations

import ast
import hashlib
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from flashevolve._util.diagnostics import logger
from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import clip, one_line
from flashevolve.adapters.evolve.program import state
from flashevolve.adapters.evolve.program.edits import (
    END,
    START,
    AppliedEdit,
    BadEdit,
    apply_reply,
    kept_share,
    merge,
    split,
)
from flashevolve.adapters.evolve.program.evaluator import SCORE, ProgramScore
from flashevolve.adapters.evolve.program.state import (
    RESCORE,
    FailedEdit,
    NewProgram,
    ProgramConfig,
    ProgramState,
    WastedReply,
    program_in,
    scored,
)
from flashevolve.backend import Message, Reply
from flashevolve.context import Context
from flashevolve.errors import RequestRefused
from flashevolve.events import Event
from flashevolve.items import Commit, Drop, Item, Work
from flashevolve.pool import Member, Pool
from flashevolve.rows.row import fenced
from flashevolve.tasks.reflection import ask_within, size_of
from flashevolve.usercode import in_process
from flashevolve.workflow import (
    Accept,
    AdmissionContext,
    NothingLeft,
    Repair,
    Stage,
    Staleness,
    StalenessPolicy,
    Stalled,
)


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
    return _digest(essence), error[:300]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
        if isinstance(node, documented) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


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


async def rebase(config: ProgramConfig, ctx: Context, item: Item) -> list[Work]:
    """Move each stale edit to its parent's best new descendant, if the two merge cleanly."""
    rebased = []
    for stale in item.sources:
        pool = ctx.pool()
        parent, onto = pool[stale.parents[0]], _new_base(pool, stale)
        work = await _combined(config, ctx, parent, stale, onto) if onto else None
        kept = Work(artifact=stale.artifact, data=stale.data, parents=stale.parents, reason="kept")
        rebased.append(work or kept)
    return rebased


async def merge_branches(config: ProgramConfig, ctx: Context, item: Item) -> Work | Drop:
    """Merge a child that has improved with the best other branch of its family."""
    pool = ctx.pool()
    child = pool[item.parents[0]]
    if found := state.merge_partner(pool, child):
        onto, fork = found
        # If the two branches conflict, the child's last edit may still fit.
        for base in dict.fromkeys([fork.serial, child.parents[0]]):
            if work := await _combined(config, ctx, pool[base], child, onto):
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
        data=NewProgram(kind=kind, summary=summary, fingerprint=fingerprint, family=family),
        parents=(onto.serial,),
        reason=f"an edit of member {parent.serial} was applied to member {onto.serial}",
    )


async def evaluate(config: ProgramConfig, ctx: Context, item: Item) -> Commit | Drop:
    """Run the evaluator once. Only a program that has been scored twice replaces the best."""
    program = program_in(item.artifact)
    seed = scored(ctx.pool().members[0])["evaluation"] if item.parents else None
    run = partial(config.evaluator.run, seed, program)
    evaluation: ProgramScore = await ctx.call(run, metric_call=True)
    if seed is None:
        _warn_about(evaluation)
        mark, _ = await parse(config, ctx, program)
        first = NewProgram(kind="seed", summary="", fingerprint=mark, family=mark)
        return attrs.evolve(_scored_once(first, evaluation), best="this")
    if item.data["kind"] == RESCORE:
        return _scored_again(ctx, item.parents[0], evaluation)
    if evaluation["score"] is None:
        error = "\n".join(filter(None, [evaluation["error"], clip(evaluation["feedback"], 300)]))
        failure = FailedEdit(parent=item.parents[0], summary=item.data["summary"], error=error)
        return Drop(f"it got no score: {_cause_first(evaluation['error'])}", failure)
    return _scored_once(item.data, evaluation)


def _cause_first(error: str) -> str:
    """Put an exception before its traceback, since a list of reasons shows only their starts."""
    return re.sub(r"\A(.* raised:)((?:\n .*)+)\n(.+)", r"\1 \3\2", error)


def _scored_once(candidate: NewProgram, evaluation: ProgramScore) -> Commit:
    score = evaluation["score"]
    assert score is not None
    return Commit({0: score}, {**candidate, "evaluation": evaluation, "scores": [score]})


def _scored_again(ctx: Context, serial: int, evaluation: ProgramScore) -> Commit:
    """Keep the lower score, so that no winner rests on one noisy run, and name the best."""
    pool, score = ctx.pool(), evaluation["score"]
    member = pool[serial]
    data = {**scored(member), "scores": [*scored(member)["scores"], score]}
    if score is not None and score < member.mean:
        member, data = attrs.evolve(member, scores={0: score}), {**data, "evaluation": evaluation}
    best = state.winner(pool.put(attrs.evolve(member, data=data)))
    return Commit(dict(member.scores), data, extend=True, best=best.serial)


def _warn_about(seed: ProgramScore) -> None:
    if seed["error"]:
        logger().warning("the first program has a score, but also an error", cause=seed["error"])
    if SCORE not in seed["metrics"]:
        logger().warning(
            f"the evaluator gives no {SCORE}, so the score is the mean of its numbers",
            cause=f"a rise in any of these counts as better: {', '.join(seed['metrics'])}",
        )


_MAX_INSPIRATION, _ATTEMPTS, _METRICS = 12_000, 8, 20

_INSTRUCTION = (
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


def _proposal(
    config: ProgramConfig,
    kind: str,
    parent: Member,
    others: Sequence[Member],
    tried: Sequence[str],
    ctx: Context,
) -> list[Message]:
    """Return the messages. What is the same for every proposal comes first, for prompt caches."""
    program = program_in(parent.artifact)
    marked = split(program).marked
    system = [config.description.strip(), _INSTRUCTION, _MARKED if marked else _UNMARKED]
    user = []
    for member in others:
        blocks = clip("...\n".join(split(program_in(member.artifact)).blocks), _MAX_INSPIRATION)
        title = "# Another program, editable lines only" if marked else "# Another program"
        user += [title, _scores(member), fenced(blocks.rstrip(), config.language)]
    user += ["# The current program", _scores(parent), fenced(program.rstrip(), config.language)]
    evaluation = scored(parent)["evaluation"]
    if said := "\n".join(filter(None, [evaluation["error"], evaluation["feedback"]])):
        user += ["# What the evaluator said of it", said]
    if tried:
        user += ["# Changes that have been tried", "\n".join(tried)]
    whole = "each marked block in full, with its markers," if marked else "the whole new program"
    diffs = kind == "diff" or config.edits == "diff"
    if ctx.hints:
        user += ["# What the program's owner asks", "\n".join(ctx.hints)]
    goal = ctx.random.choice(_GOALS[kind])
    user += ["# Your task", goal, _DIFF if diffs else _REWRITE.format(whole)]
    return [
        {"role": "system", "content": "\n\n".join(filter(None, system))},
        {"role": "user", "content": "\n\n".join(user)},
    ]


def _correction(reply: str, problem: str) -> list[Message]:
    """Return the turns that ask again after a reply that could not be used."""
    again = f"That cannot be used: {problem}. Nothing was applied. Give the whole change again."
    return [
        {"role": "assistant", "content": clip(reply, _MAX_INSPIRATION) or "(nothing)"},
        {"role": "user", "content": again},
    ]


def _attempts(pool: Pool, parent: Member, failures: Sequence[FailedEdit]) -> list[str]:
    """Describe the latest edits of a parent and of its own parents, and how each turned out."""
    near, lines = {parent.serial, *parent.parents}, []
    for child in pool.members:
        if near.intersection(child.parents[:1]) and (summary := scored(child)["summary"]):
            gain = child.mean - pool[child.parents[0]].mean
            included = " (it made the current program)" if child is parent else ""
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
    choose_parent: Callable[[Pool, Sequence[FailedEdit], random.Random], Member]

    async def __call__(self, ctx: Context, item: Item) -> Work | Drop:
        pool, failures = ctx.pool(), ctx.state().failures
        parent = self.choose_parent(pool, failures, ctx.random)
        others = state.choose_inspirations(pool, parent, self.config.inspirations, ctx.random)
        shares = {k: n for k, n in _SHARES[self.config.edits].items() if others or k != "crossover"}
        [kind] = ctx.random.choices(list(shares), list(shares.values()))
        tried = _attempts(pool, parent, failures)
        whole = _proposal(self.config, kind, parent, others, tried, ctx)
        simplest = next(iter(shares))

        def within(limit: int) -> list[Message]:
            """Leave out all but the parent, which cannot be cut."""
            if limit >= size_of(whole):
                return whole
            return _proposal(self.config, simplest, parent, [], [], ctx)

        messages, reply, _ = await ask_within(ctx, ROLE, within, size_of(whole))
        kind = kind if messages is whole else simplest
        parents = [parent, *others[: kind == "crossover"]]
        try:
            return await self._candidate(ctx, kind, parents, reply)
        except BadEdit as problem:
            messages += _correction(without_reasoning(reply.text), str(problem))
        try:
            reply = await ctx.complete(ROLE, messages)
            return await self._candidate(ctx, kind, parents, reply)
        except (BadEdit, RequestRefused) as problem:
            return Drop(f"not evaluated: {problem}", WastedReply(reply=_digest(reply.text)))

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
            data=NewProgram(kind=kind, summary=summary, fingerprint=fingerprint, family=family),
            parents=tuple(parent.serial for parent in parents),
            stage="evaluate",
        )


def _edit(ctx: Context, parent: str, reply: Reply) -> AppliedEdit:
    if reply.finish == "length":  # the edits that did arrive may rely on those that did not
        raise BadEdit("the reply was cut off at its length limit. Make a smaller change")
    try:
        return apply_reply(parent, without_reasoning(reply.text))
    except BadEdit as problem:
        ctx.report_bad_reply("malformed", str(problem))
        raise


_RESCORING = {"kind": RESCORE}


@attrs.frozen(kw_only=True)
class ProgramSearch(ProgramConfig):
    """Proposes edits and evaluates them. It rebases stale edits, and merges those that helped."""

    scored_by = ("evaluator",)
    state_classes = (ProgramState,)
    choose_parent = staticmethod(state.choose_parent)

    def stages(self) -> Sequence[Stage]:
        propose, most = Propose(self, self.choose_parent), self.evaluators
        return [
            # Its cost holds back the evaluation to come. Its spare worker lets other work be
            # admitted while every proposer is busy.
            Stage(propose, name="propose", workers=self.proposers + 1, cost=1),
            Stage(partial(merge_branches, self), name="merge", workers=most, optional=True),
            Stage(partial(evaluate, self), name="evaluate", workers=most, max_workers=most, cost=1),
        ]

    def repair_stage(self) -> Stage:
        return Stage(partial(rebase, self), name="rebase", workers=self.evaluators)

    def initial_state(self, pool: Pool) -> ProgramState:
        return state.initial(pool)

    def reduce(self, memory: ProgramState, event: Event, pool: Pool) -> ProgramState:
        return state.reduce(memory, event, pool)

    def admit(self, memory: ProgramState, opening: AdmissionContext) -> Work | None:
        """Start a second scoring, a merge or a proposal, if it can be evaluated soon."""
        pool, live, left = opening.pool, opening.live, opening.calls_left
        proposing = sum(item.stage == "propose" for item in live)
        waiting = max(0, len(live) - proposing - self.evaluators)
        sources = [each for item in live for each in item.sources or [item]]  # a rebase has several
        # One evaluation always stays free, to score the last leader again.
        if not pool.confirmed or (left is not None and left < len(sources) - proposing + 2):
            return None
        if all(each.data != _RESCORING for each in sources) and (
            work := self.conclude(memory, opening)
        ):
            return work
        if self.target_score is not None and state.ranked(pool)[0].mean >= self.target_score:
            return None
        if memory.unmerged:
            return Work(parents=memory.unmerged[-1:], stage="merge")
        if memory.is_stalled(left):
            return None
        return Work() if proposing < self.proposers and waiting < self.evaluators else None

    def conclude(self, memory: ProgramState, opening: AdmissionContext) -> Work | None:
        if not opening.pool.confirmed or not (member := state.challenger(opening.pool)):
            return None
        parents = (member.serial,)
        return Work(artifact=member.artifact, parents=parents, data=_RESCORING, stage="evaluate")

    def refusal_of_hints(self) -> None:
        return None

    def stop_detail(self, memory: ProgramState, opening: AdmissionContext) -> str | None:
        if self.target_score is not None and opening.pool.best.mean >= self.target_score:
            return NothingLeft("the target score was reached")
        if memory.is_stalled(opening.calls_left):
            return Stalled(f"{len(memory.unusable)} tries in a row gave nothing new")
        return None

    def unconfined(self) -> Sequence[str]:
        """Name what a resume would let the evaluator and the candidates reach."""
        evaluator = self.evaluator
        loose = [f"{evaluator.path} and model-written code, with no sandbox"]
        shown = [f"sandboxed code that can read {x}" for x in (*evaluator.readable, *evaluator.env)]
        return shown if evaluator.isolated else loose

    def settings_for(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        most = 1 if staleness is None else self.proposers + 2 * self.evaluators + 2
        return {"staleness": staleness, "max_live": most}

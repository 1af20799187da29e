"""Searches for the shortest prompt that is no worse: it removes blocks, then tightens the rest.

Removal is group testing. A group of blocks is taken out, and the prompt is run on the rows. If the
score holds, the whole group goes. If it moves either way, or gains hide losses, the group is
halved, until the blocks that matter stand alone. The longest group is always tried next, since it
saves the most.

Each trial is compared row by row with the last prompt that passed, and with the seed. The second
comparison keeps many small losses, each within noise, from adding up. A trial may use half of the
margin against the seed, which leaves the other half for the held-out rows' own error.

The reflection model then rewrites what is left in fewer words, and a rewrite meets the same trial.
Any new wording flips some of a real model's answers either way, and the held-out rows can then rule
out a loss only if the flips lean the right way. So the model is shown the prompt's failures too,
but only from every other row, and a rewrite must also hold on the half that it never saw.
One that passes is shortened again only if the rows could see a loss as small as the margin.

If nothing passes, the best of the prompts that were within noise of the seed is the winner all the
same. The held-out rows are more, so they can still show it to be no worse.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from flashevolve._util.text import clip, count, count_tokens
from flashevolve.context import Context
from flashevolve.errors import ConfigError, RequestRefused
from flashevolve.events import Event, Finished, Queued
from flashevolve.items import Commit, Drop, Item, Work
from flashevolve.metrics.goal import Detail, Goal
from flashevolve.metrics.judge import Judge
from flashevolve.metrics.scoring import Verdict
from flashevolve.pool import Artifact, Member, Pool, fingerprint
from flashevolve.rows.row import fenced, shown_input, turns_in
from flashevolve.scoring.rescoring import TrainingScores
from flashevolve.scoring.scorecard import Scorecard, details_in, member_data
from flashevolve.search import prompts
from flashevolve.search.constants import (
    CLEAR,
    EXAMPLE_CHARACTERS,
    FEWEST_ROWS,
    MOST_FAILURES,
    NOISE,
    PATIENCE,
)
from flashevolve.search.evidence import Comparison
from flashevolve.search.state import SearchConfig
from flashevolve.shrink.blocks import PromptOutline, Range
from flashevolve.tasks.guards import CopyCheck
from flashevolve.tasks.reflection import ask
from flashevolve.tasks.replies import UnusableReply, read_instruction
from flashevolve.tasks.task import ANY_COMPONENT, PromptTask, require_verdicts
from flashevolve.values import Json
from flashevolve.workflow import (
    AdmissionContext,
    BudgetSpent,
    NothingLeft,
    Stage,
    StalenessPolicy,
    Workflow,
)

Mark: TypeAlias = Literal["needed", "unclear", "harmful", "no_effect", "protected", "untested"]

_WORTH_A_REWRITE = 0.1  # of the prompt; a smaller saving does not repay the risk of new words
_SHORTEST_TO_TIGHTEN = 40  # tokens, which is a sentence or two
_BATCH_GROWTH = 2
_LONGEST_FIELD = 400  # characters of a failed row's reply or feedback, which every trial logs
_WITHIN_NOISE = "That is within noise."

_TIGHTEN = """\
The prompt of an AI system is paid for on every call, so its owner wants it shorter. Rewrite it in \
about {share} as many words, so that the system does at least as well on new inputs. The system \
may be a much weaker model than you.
- Keep every rule and exception, and the required form of the answer. Keep names, labels and \
figures exactly as they are written.
- Say each thing once. Merge the rules that overlap, and cut what only explains or insists. Drop \
an example if a rule says the same, and else put its telling words into the rule.
- Any failures below show where the system misreads the prompt. Word and order those parts so that \
it cannot, but do not quote a failure, and add no other rule.
- Keep the prompt's language, and write words that a person can read, with no private abbreviations.
{rules}
Answer with the whole new prompt in one fenced block.

The prompt:
{current}

{failures}
{earlier}"""

_EARLIER = """\
An earlier rewrite cut too much. It got the examples after it wrong, which the prompt above gets \
right. This time keep the prompt's own layout and wording wherever you can, and the best of its \
examples, since a weak model may lean on them.

The earlier rewrite:
{rewrite}

{examples}"""


def _as_range(part: Sequence[int]) -> Range:
    return Range(*part)


@attrs.frozen(kw_only=True)
class Removal:
    """What became of the `group` of blocks that a `part` of the outline had left.

    The counts are of the `rows` that were run, and of those that got `better` and `worse`.
    """

    part: Range = attrs.field(converter=_as_range)
    group: tuple[int, ...] = attrs.field(converter=tuple[int, ...])
    mark: Mark = "untested"
    is_removed: bool = False
    reason: str = "Its trial did not finish."
    rows: int = 0
    better: int = 0
    worse: int = 0


@attrs.frozen
class ShrinkState:
    """The search's state.

    `runs` has the rows that each prompt has been run on, by its fingerprint, so that none is paid
    for twice. `noise` sums the trials that passed. `rewrites` has the outcome of each request to
    tighten, and `close` the best prompt that failed within noise of the seed. `committed` counts
    the verdicts that the pool knows of.
    """

    verdicts: tuple[Removal, ...] = ()
    runs: Mapping[str, Sequence[Json]] = attrs.Factory(dict)
    noise: Comparison = attrs.Factory(Comparison)
    rewrites: tuple[Json, ...] = ()
    close: Json = None
    is_rewritten: bool = False
    committed: int = 0

    @property
    def removed(self) -> set[int]:
        return {place for each in self.verdicts if each.is_removed for place in each.group}


class _Judgement(NamedTuple):
    mark: Mark
    reason: str
    found: Comparison
    close: Comparison | None = None  # with the seed, if it failed within noise


@attrs.frozen(kw_only=True)
class Shrink(Workflow):
    """Shortens a prompt, on the task's validation rows, which must be in a random order.

    `margin` is the loss that the held-out rows must rule out, as a share of the scale. Unless it
    `tightens`, no reflection model is asked.
    """

    scored_by = ("task",)
    state_classes = (ShrinkState, Removal, Comparison)

    task: PromptTask
    margin: float
    tightens: bool = True
    hint: str | None = None
    max_live: int = 1

    @functools.cached_property
    def _owner(self) -> SearchConfig:
        """What the prompt's owner requires of any new text, as in the default search."""
        return SearchConfig(seed=self.seed, task=self.task, hint=self.hint)

    @functools.cached_property
    def outline(self) -> PromptOutline:
        return PromptOutline.of(self.seed, self._owner.whole_components)

    def stages(self) -> Sequence[Stage]:
        return [Stage(self.tighten), Stage(self.trial, cost=len(self.task.val), reserve=self._cost)]

    def settings_for(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        raise ConfigError("shrink runs one trial at a time, so no staleness policy applies to it")

    def refusal_of_hints(self) -> str | None:
        return None if self.tightens else "this run only removes blocks, and asks for no rewrite"

    # The state

    def initial_state(self, pool: Pool) -> ShrinkState:
        data = pool.best.data
        if not data:
            return ShrinkState()
        # A fork goes on from its best member. Another release may have found other blocks.
        if list(map(tuple, data["blocks"])) != list(self.outline.blocks):
            return ShrinkState(is_rewritten=True)
        verdicts = tuple(Removal(**each) for each in data["verdicts"])
        return ShrinkState(verdicts, is_rewritten=data["is_rewritten"], committed=len(verdicts))

    def reduce(self, state: ShrinkState, event: Event, pool: Pool) -> ShrinkState:
        match event:
            case Queued(item=Item(data={"is_last": True})):
                state = attrs.evolve(state, close=None)
        match event:
            # Work is recorded as it begins, so that work which fails is not begun again.
            case Queued(item=Item(step=0, data={"part": part, "group": group})):
                verdicts = (*state.verdicts, Removal(part=part, group=group))
                return attrs.evolve(state, verdicts=verdicts)
            case Queued(item=Item(step=0, data={"component": component})):
                return attrs.evolve(state, rewrites=(*state.rewrites, {"component": component}))
            case Finished(commit=Commit(data=data)):
                after = _with_trial(state, data["trial"]) if data["trial"] else state
                return attrs.evolve(after, committed=len(after.verdicts))
            case Finished(data={"trial": trial}):
                return _with_trial(state, trial)
        return state

    # What to do next

    def admit(self, state: ShrinkState, opening: AdmissionContext) -> Work | None:
        best, trials = opening.pool.best, self._trials_left(opening)
        if opening.live or best.provisional or trials < 1:
            return None
        component = self._to_tighten(state, best.artifact)
        # The rewrites keep their trials, or half of all, however many groups are left.
        every = trials + opening.calls_spent / len(self.task.val)
        spare = trials - (min(PATIENCE, every // 2) if component else 0)
        if spare >= 1 and (verdict := self._next_group(state)):
            artifact = self.outline.without({*state.removed, *verdict.group})
            can_halve = spare > 2 * len(verdict.group).bit_length()
            data = {"part": verdict.part, "group": verdict.group, "can_halve": can_halve}
            return Work(stage="trial", artifact=artifact, parents=[best.serial], data=data)
        return Work(parents=[best.serial], data={"component": component}) if component else None

    def conclude(self, state: ShrinkState, opening: AdmissionContext) -> Work | None:
        """Take a close prompt if none passed, and give the best the verdicts that came after it."""
        best = opening.pool.best
        if opening.live:
            return None
        if state.close and len(opening.pool.confirmed) == 1:
            artifact, data = state.close["artifact"], {**state.close["data"], "is_last": True}
            return Work(stage="trial", artifact=artifact, parents=[best.serial], data=data)
        if state.committed == len(state.verdicts):
            return None
        return Work(stage="trial", artifact=best.artifact, parents=[best.serial], data={})

    def stop_detail(self, state: ShrinkState, context: AdmissionContext) -> str | None:
        best = context.pool.best
        if best.provisional:
            return None
        if self._next_group(state) or self._to_tighten(state, best.artifact):
            return BudgetSpent(f"a trial takes up to {count(len(self.task.val), 'metric call')}")
        if next(self._pending(state), None):
            advice = "to go on, shrink the winner with --from"
            return NothingLeft(f"the budget left some blocks untested; {advice}")
        return NothingLeft("nothing more can be removed")

    def _trials_left(self, opening: AdmissionContext) -> float:
        limits = (opening.calls_left, opening.calls_likely, opening.calls_in_time)
        return min((x for x in limits if x is not None), default=1e9) / len(self.task.val)

    def _next_group(self, state: ShrinkState) -> Removal | None:
        pending = () if state.is_rewritten else self._pending(state)
        return max(pending, key=lambda each: self.outline.size(each.group), default=None)

    def _pending(self, state: ShrinkState) -> Iterator[Removal]:
        """Yield the parts that have not been tried, and whose larger parts have all failed."""
        tried, removed = {each.part for each in state.verdicts}, state.removed
        parts = [Range(0, len(self.outline.blocks))] if self.outline.blocks else []
        while parts:
            if not (group := self.outline.removable(part := parts.pop(), removed)):
                continue
            if part not in tried:
                yield Removal(part=part, group=group)
            elif part.stop - part.first > 1:
                parts += self.outline.halves(part)

    def _to_tighten(self, state: ShrinkState, best: Artifact) -> str | None:
        """Name the longest component that a rewrite may yet shorten."""
        least = max(_SHORTEST_TO_TIGHTEN, _WORTH_A_REWRITE * _tokens(best))
        for name in sorted(best, key=lambda name: -len(best[name])) if self.tightens else ():
            asked = [each for each in state.rewrites if each["component"] == name]
            is_spent = len(asked) >= PATIENCE or any(each.get("is_tight") for each in asked)
            is_reply = any(role == "assistant" for role, _ in turns_in({name: ""}))
            is_prose = name not in self._owner.whole_components and not is_reply
            if is_prose and not is_spent and count_tokens(best[name]) >= least:
                return name
        return None

    def _cost(self, state: ShrinkState, item: Item, spare: int | None) -> int:
        if item.data == {}:
            return 0
        return len(self.task.val) - len(state.runs.get(fingerprint(item.artifact or {}), ()))

    # The stages

    async def tighten(self, ctx: Context, item: Item) -> Work | Drop:
        """Have the reflection model say all of one component in fewer words."""
        pool, name = ctx.pool(), item.data["component"]
        best = pool.best.artifact
        *earlier, _ = (each for each in ctx.state().rewrites if each["component"] == name)
        last, current = earlier[-1] if earlier else {}, best[name]
        rules = prompts.rules(self._owner, best, name, ctx.hints)
        rules += [f"An earlier rewrite was refused, since {x}." for x in last.get("faults", ())]
        failed = self._records(pool.best.data["runs"], range(len(self.task.val)))
        broken = last.get("broken", [])

        def request(limit: int) -> str:
            room = min(EXAMPLE_CHARACTERS, limit - 2 * len(current) - len(_TIGHTEN)) // 2
            shown = _listed(broken, "Example", room)
            return _TIGHTEN.format(
                rules="".join(f"- {rule}\n" for rule in rules),
                share="two thirds" if shown else "half",
                current=fenced(current),
                failures=_listed(failed, "Failure", room),
                earlier=shown and _EARLIER.format(rewrite=fenced(last["text"]), examples=shown),
            ).rstrip()

        try:
            reply, _ = await ask(ctx, request, None, compact=False, component=name)
            text = read_instruction(reply, parent=current)
        except RequestRefused as error:
            return Drop(f"the request was refused: {error}", {"trial": {"is_tight": True}})
        except UnusableReply as error:
            ctx.report_bad_reply("malformed", str(error))
            return Drop(str(error))
        artifact = {**best, name: text.replace("\n", "\r\n") if "\r\n" in current else text}
        if count_tokens(text) > (1 - _WORTH_A_REWRITE) * count_tokens(current):
            return Drop("the rewrite is hardly shorter", {"trial": {"is_tight": True}})
        copies = CopyCheck(map(prompts.input_of, [*failed, *broken]), current)
        if fault := self._owner.objection(artifact, name) or copies(text):
            return Drop(fault, {"trial": {"faults": [fault]}})
        return Work(artifact=artifact, data=item.data)

    async def trial(self, ctx: Context, item: Item) -> Commit | Drop:
        """Run a shorter prompt until it plainly fails, or has met every row and is no worse."""
        state: ShrinkState = ctx.state()
        pool, artifact = ctx.pool(), item.artifact or {}
        if item.data == {}:
            data = {**pool.best.data, **self._findings(state), "trial": None}
            return Commit({}, data, extend=True, overall=pool.best.overall)
        changed = (name for name in artifact if artifact[name] != self.seed[name])
        faults = (self._owner.objection(artifact, name) for name in changed)
        if fault := next(filter(None, faults), None):
            verdict = {"mark": "protected", "reason": f"It cannot go, since {fault}."}
            return Drop(f"not run, since {fault}", {"trial": {"verdict": verdict}}, done=True)
        runs = list(state.runs.get(fingerprint(artifact), ()))
        while len(runs) < len(self.task.val) and not self._has_lost(state, runs, pool.best):
            stop = max(FEWEST_ROWS, _BATCH_GROWTH * len(runs)) if item.parents else None
            rows = range(len(self.task.val))[len(runs) : stop]
            runs += await ctx.map(functools.partial(self._run, artifact, pool.best), rows)
        require_verdicts(len(runs) - len(_scores(runs)), len(runs))
        trial: Json = {"of": fingerprint(artifact), "runs": runs}
        return (
            self._outcome(state, pool, item, trial) if item.parents else self._commit(state, trial)
        )

    def _outcome(self, state: ShrinkState, pool: Pool, item: Item, trial: Json) -> Commit | Drop:
        runs, group, artifact = trial["runs"], item.data.get("group", ()), item.artifact or {}
        mark, reason, found, close = self._judge(state, runs, pool, is_rewrite=not group)
        passed = mark in ("no_effect", "harmful")
        if item.data.get("is_last"):
            mark, reason, passed = "no_effect", _WITHIN_NOISE, True
        elif passed and len(group) > 1:  # only some of its blocks may gain, and hide others' loss
            is_mixed = _loses_more_than_usual(state, found, group)
            passed = not (is_mixed or (mark == "harmful" and item.data["can_halve"]))
        if group:
            counts = {"rows": found.rows, "better": found.better, "worse": found.worse}
            trial["verdict"] = {"mark": mark, "is_removed": passed, "reason": reason, **counts}
        if passed:
            is_tight = math.sqrt(found.squares) > self.margin * found.rows
            trial |= {"noise": attrs.asdict(found), "rewrote": not group, "is_tight": is_tight}
            return self._commit(state, trial)
        if not group:
            before = _scores(pool.best.data["runs"])
            lost = [row for row, now in _scores(runs).items() if now < before.get(row, now)]
            trial |= {"broken": self._records(runs, lost), "text": artifact[item.data["component"]]}
        if close and (not state.close or close.gain > state.close["gain"]):
            trial["close"] = {"artifact": artifact, "gain": close.gain, "data": item.data}
        return Drop(f"{found.describe()}. {reason}".rstrip(), {"trial": trial})

    async def _run(self, artifact: Artifact, best: Member, ctx: Context, row: int) -> Json:
        """Return a row's score, bill and details, and if it failed, its reply and feedback."""
        before: Json = best.data["runs"][row] if best.data else {}

        def known(reply: str) -> Verdict | None:
            """Keep the best's verdict on the same reply, since a judge costs money and wavers."""
            if "judged" not in before or before["judged"] != fingerprint({"": reply}):
                return None
            feedback = before.get("failure", {}).get("Feedback", "")
            return Verdict(before["score"], feedback, before["detail"].get("objectives"))

        trace = await self.task.run(ctx, artifact, "val", row, known=known)
        used = ctx.used.get("task")
        run: Json = {"score": trace["score"], "bill": (used.cost or used.tokens) if used else 0}
        if trace["score"] is not None:
            [record] = trace["records"][ANY_COMPONENT]
            run["detail"] = details_in(self.task, "val", [trace])[row]
            if isinstance(self.task.metric, Judge):
                run["judged"] = fingerprint({"": record["Reply"]})
            if self._owner.is_failure(trace):
                run["failure"] = {x: clip(record[x], _LONGEST_FIELD) for x in ("Reply", "Feedback")}
        return run

    def _records(self, runs: Sequence[Json], rows: Iterable[int]) -> list[Json]:
        """Return what a reflection is shown of those of the rows that failed, the worst first."""
        failed = [n for n in rows if _may_be_shown(n) and "failure" in runs[n]]
        failed.sort(key=lambda n: runs[n]["score"])
        inputs = ((n, shown_input(self.task.val[n])) for n in failed[:MOST_FAILURES])
        return [{"Input": clip(x, 5 * _LONGEST_FIELD), **runs[n]["failure"]} for n, x in inputs]

    def _commit(self, state: ShrinkState, trial: Json) -> Commit:
        runs, goal = trial["runs"], self._owner.goal
        data = self._findings(_with_trial(state, trial)) | member_data(goal, _details(runs))
        data |= {"runs": runs, "trial": {**trial, "runs": None}}
        return Commit(_scores(runs), data, best="this", overall=goal.overall(_details(runs)))

    def _findings(self, state: ShrinkState) -> dict[str, Json]:
        verdicts = list(map(attrs.asdict, state.verdicts))
        outline = {
            "blocks": list(map(list, self.outline.blocks)),
            "ends": list(self.outline.ends),
            "closers": list(map(list, self.outline.openers.items())),
        }
        return {**outline, "verdicts": verdicts, "is_rewritten": state.is_rewritten}

    # Judging a trial

    def _compared(self, runs: Sequence[Json], reference: Member) -> Comparison:
        sides = runs, reference.data["runs"]
        return _changes(*(Scorecard(self._owner.goal, _scores(x), _details(x)) for x in sides))

    def winner_by(
        self,
        state: ShrinkState,
        goal: Goal,
        cards: Mapping[int, Scorecard],
        training: TrainingScores,
    ) -> int:
        """Return the shortest member that is no worse, by another metric's scores."""
        seed, *later = sorted(cards)
        best, noise = seed, Comparison()
        for serial in later:
            card = cards[serial]
            found, in_all = _changes(card, cards[best]), _changes(card, cards[seed])
            is_below_seed = in_all.gain < -self.margin / 2 or in_all.lead(noise) < -NOISE
            has_fallen = is_below_seed or found.lead(noise) <= -CLEAR
            if not has_fallen and goal.shortfall(card.details) <= goal.shortfall(
                cards[best].details
            ):
                best, noise = serial, noise + found
        return best

    def _has_lost(self, state: ShrinkState, runs: Sequence[Json], best: Member) -> bool:
        """Say whether the rows so far show a loss that the others need not confirm."""
        if not runs:
            return False
        found = self._compared(runs, best)
        if state.noise.rows:
            return found.lead(state.noise) < -CLEAR
        return _is_clear_by_signs(found) and found.total < 0

    def _judge(
        self, state: ShrinkState, runs: Sequence[Json], pool: Pool, *, is_rewrite: bool
    ) -> _Judgement:
        goal, best = self._owner.goal, pool.best
        found, in_all = self._compared(runs, best), self._compared(runs, pool.members[0])
        earlier = best.data["runs"]
        bills = Comparison.of({n: x["bill"] - earlier[n]["bill"] for n, x in enumerate(runs)})
        # Where rows flip both ways, a loss that is not clear says little about the block.
        stays: Mark = "unclear" if (state.noise + found).mixed else "needed"
        if len(runs) < len(self.task.val) or found.lead(state.noise) <= -CLEAR:
            mark = "needed" if _is_clear_by_signs(found) else stays
            return _Judgement(mark, "The score fell.", found)
        if goal.shortfall(_details(runs)) > goal.shortfall(_details(earlier)):
            return _Judgement(stays, "A score fell below its floor.", found)
        if bills.total > 0 and _is_clear_by_signs(bills):
            return _Judgement("needed", "The calls cost more.", found)
        if is_rewrite:
            unseen = [{"score": None} if _may_be_shown(n) else x for n, x in enumerate(runs)]
            in_all = min(in_all, self._compared(unseen, pool.members[0]), key=lambda x: x.gain)
        is_close = in_all.lead(state.noise) >= -NOISE
        if in_all.gain < -self.margin / 2 or not is_close:
            close = in_all if is_close else None
            return _Judgement(stays, "The score fell below the seed's.", found, close)
        if found.lead(state.noise) >= CLEAR:
            return _Judgement("harmful", "The score rose.", found)
        return _Judgement("no_effect", _WITHIN_NOISE if found.squares else "", found)


def _may_be_shown(row: int) -> bool:
    return row % 2 == 0


def _listed(records: Sequence[Json], title: str, room: int) -> str:
    return prompts.examples(records, [f"{title} {n + 1}" for n in range(len(records))], room)


def _changes(new: Scorecard, old: Scorecard) -> Comparison:
    if (goal := new.goal).name and goal.by_class:
        return Comparison.of(goal.changes(goal.name, new.details, old.details))
    return Comparison.of({n: x - old.scores[n] for n, x in new.scores.items() if n in old.scores})


def _is_clear_by_signs(found: Comparison) -> bool:
    """Say whether a change is clear even if all of its rows' changes are taken for noise."""
    return found.total**2 >= CLEAR**2 * found.squares > 0


def _loses_more_than_usual(state: ShrinkState, found: Comparison, group: Sequence[int]) -> bool:
    """Say whether clearly more rows got worse than do under changes to other parts of a prompt."""
    others = (x for x in state.verdicts if x.rows == found.rows and not {*group} & {*x.group})
    usual: float = min((each.worse for each in others), default=0)
    if state.noise.rows:
        usual = found.rows * state.noise.worse / state.noise.rows
    return found.worse > usual + CLEAR * math.sqrt(usual)


def _with_trial(state: ShrinkState, trial: Json) -> ShrinkState:
    """Record the outcome of the latest work, which is a removal, a rewrite or the seed's run."""
    if runs := trial.get("runs"):
        state = attrs.evolve(state, runs={**state.runs, trial["of"]: runs})
    state = attrs.evolve(state, noise=state.noise + Comparison(**trial.get("noise", {})))
    state = attrs.evolve(state, close=trial.get("close", state.close))
    if verdict := trial.get("verdict"):
        *earlier, last = state.verdicts
        return attrs.evolve(state, verdicts=(*earlier, attrs.evolve(last, **verdict)))
    if not state.rewrites:
        return state
    rewrites = (*state.rewrites[:-1], {**state.rewrites[-1], **trial, "runs": None})
    is_rewritten = state.is_rewritten or trial.get("rewrote", False)
    return attrs.evolve(state, rewrites=rewrites, is_rewritten=is_rewritten)


def _scores(runs: Sequence[Json]) -> dict[int, float]:
    return {row: run["score"] for row, run in enumerate(runs) if run["score"] is not None}


def _details(runs: Sequence[Json]) -> dict[int, Detail]:
    return {row: run["detail"] for row, run in enumerate(runs) if "detail" in run}


def _tokens(artifact: Artifact) -> int:
    return sum(map(count_tokens, artifact.values()))

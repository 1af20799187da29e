"""Holds the settings of a Meta-Harness run, and folds its events into the search's state."""

from __future__ import annotations

import functools
import math
import shlex
from collections.abc import Mapping
from typing import TypedDict, cast

import attrs

from flashevolve import events as ev
from flashevolve.adapters.meta_harness.candidates import Agent, Copying, Notes
from flashevolve.adapters.meta_harness.evaluation import HarnessRows, HarnessTrial
from flashevolve.adapters.meta_harness.sandbox import Sandbox
from flashevolve.adapters.sandbox import GuestFailed
from flashevolve.context import Context
from flashevolve.history.result_format import ResultFormat
from flashevolve.items import Item
from flashevolve.pool import Member, Pool
from flashevolve.values import at_least
from flashevolve.workflow import Workflow


@attrs.frozen(kw_only=True)
class HarnessConfig(Workflow):
    """The fields of the workflow. `seeds` has the first harnesses by name, `seed` among them."""

    task: HarnessRows
    instruction: str
    seeds: Mapping[str, str]
    sandbox: Sandbox = attrs.Factory(Sandbox)
    agent: Agent | None = None
    compact: bool = False
    candidates: int = attrs.field(default=3, validator=at_least(1))
    proposers: int = attrs.field(default=1, validator=at_least(1))
    max_turns: int = attrs.field(default=12, validator=at_least(1))
    max_tries: int = attrs.field(default=3, validator=at_least(0))
    hint: str = ""

    def hinted(self, ctx: Context) -> HarnessConfig:
        """Return the settings with any hints that were sent during the run added to the first."""
        return attrs.evolve(self, hint=ctx.hint_after(self.hint)) if ctx.hints else self

    def refusal_of_hints(self) -> None:
        return None

    def unconfined(self) -> list[str]:
        """Name what a resume would run outside a sandbox."""
        agent = [f"the command `{shlex.join(self.agent.command)}`"] if self.agent else []
        return agent + self.sandbox.unconfined()

    async def check(self, ctx: Context, source: str) -> None:
        """Raise `GuestFailed` if a harness quotes validation rows, or breaks the interface."""
        await self._copying.check.build_index()
        if complaint := self._copying.complaint(source):
            raise GuestFailed(complaint)
        await HarnessTrial(self.task, self.sandbox, source).check(ctx, self.instruction)

    @functools.cached_property
    def _copying(self) -> Copying:
        return Copying(self.task, [self.instruction, *self.seeds.values()])


# The search's state


class ProposeData(TypedDict):
    iteration: int


class FailedHarness(Notes):
    source: str
    error: str
    item: int


@attrs.frozen
class HarnessState:
    """The seeds still to score, the failed harnesses, and those under way, by item.

    `streak` counts the failures since the last harness that worked.
    """

    seeds_left: tuple[str, ...] = ()
    iterations: int = 0
    failures: tuple[FailedHarness, ...] = ()
    streak: int = 0
    under_way: Mapping[int, Item] = attrs.Factory(dict)


def reduce(search: HarnessState, event: ev.Event) -> HarnessState:
    match event:
        case ev.Queued(item=item):
            return _queued(_without(search, *(source.id for source in item.sources)), item)
        case ev.Finished(item=number, data={"error": _}):
            failure = cast(FailedHarness, {**event.data, "item": number})
            return attrs.evolve(
                search, failures=(*search.failures, failure), streak=search.streak + 1
            )
        case ev.Committed(item=number):
            return attrs.evolve(_without(search, number), streak=0)
        case ev.Dropped(item=number):
            return _without(search, number)
    return search


def _queued(search: HarnessState, item: Item) -> HarnessState:
    if item.data is None:
        return search
    if item.artifact is None:
        return attrs.evolve(search, iterations=item.data["iteration"])
    is_seed = item.data["kind"] == "seed" and item.step == 0
    return attrs.evolve(
        search,
        seeds_left=search.seeds_left[1:] if is_seed else search.seeds_left,
        under_way={**search.under_way, item.id: item},
    )


def _without(search: HarnessState, *items: int) -> HarnessState:
    under_way = {number: x for number, x in search.under_way.items() if number not in items}
    return attrs.evolve(search, under_way=under_way)


# The frontier of score against context cost


def format_of(member: Member) -> ResultFormat:
    """Return the format that shows a harness's scores on the user's scale."""
    return ResultFormat(score_range=member.data.get("score_range"))


def frontier(pool: Pool) -> list[Member]:
    """List, best first, those that are cheaper than all that score as well or better."""
    kept: list[Member] = []
    for member in sorted(pool.confirmed, key=lambda each: (-each.mean, each.data["cost"])):
        if not kept or member.data["cost"] < kept[-1].data["cost"]:
            kept.append(member)
    return kept


def finalists(pool: Pool) -> list[Member]:
    """List those worth a held-out score: the frontier, the seeds and each data set's winner."""
    members = sorted(pool.confirmed, key=lambda each: each.data["cost"])
    chosen = [*frontier(pool), *(each for each in members if each.data["kind"] == "seed")]
    for name in members[0].data["datasets"] if members else ():
        chosen.append(max(members, key=lambda each: each.data["datasets"].get(name, -math.inf)))
    return list({member.serial: member for member in chosen}.values())

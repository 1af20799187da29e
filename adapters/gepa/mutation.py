"""The stages that make a child: roll out the parent, reflect, and screen the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.items import Drop, Item, Outcome, Work
from flashevolve.values import Json

from . import prompts
from .asking import ask
from .replies import read_instruction
from .tasks import ANY_COMPONENT, AdapterTask, Split, Trace

if TYPE_CHECKING:
    from .workflow import Gepa

_COMPACT_CASES = 3


@attrs.frozen
class Rollout:
    """Run the parent on the minibatch. Under speculation, late traces become a second item."""

    gepa: Gepa

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        gepa, rows = self.gepa, item.data["rows"]
        traces: list[Trace] = item.data["traces"]
        total = len(traces) + len(rows)
        needed = gepa.speculation.traces_needed(total) if gepa.speculation else total
        sent = False

        async def run(branch: Context, row: int) -> Trace:
            return await gepa.task.run(branch, item.data["parent"], "train", row, traced=True)

        async with ctx.fan_out(run, rows) as results:
            async for _, trace in results:
                traces.append(trace)
                if not sent and needed <= len(traces) < total and self._teaches(traces):
                    ctx.send(self._work(item, traces))
                    traces, sent = [], True
        if sent:
            return Drop("handed on early")
        return self._work(item, traces) if self._teaches(traces) else Drop("every score is perfect")

    def _teaches(self, traces: Sequence[Trace]) -> bool:
        imperfect = any(trace["score"] < self.gepa.perfect_score for trace in traces)
        return imperfect or not self.gepa.skip_perfect

    def _work(self, item: Item, traces: Sequence[Trace]) -> Work:
        kept = {key: item.data[key] for key in ("parent", "components", "limit")}
        return Work(data={**kept, "traces": sorted(traces, key=lambda trace: trace["row"])})


@attrs.frozen
class Propose:
    """Have the reflection model, or the user's adapter, rewrite the chosen components."""

    gepa: Gepa

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        parent, traces, task = item.data["parent"], item.data["traces"], self.gepa.task
        records = {name: self._records(traces, name) for name in item.data["components"]}
        if not (records := {name: found for name, found in records.items() if found}):
            return Drop("the adapter gave no records to reflect on")
        data = {"scores": [[trace["row"], trace["score"]] for trace in traces]}
        if isinstance(task, AdapterTask) and task.proposes:
            texts = await ctx.call(task.program.propose, parent, records, list(records))
            if not isinstance(texts, dict) or not texts.keys() <= parent.keys():
                raise StageFailed(f"propose_new_texts must return text by component: {texts!r}")
            return Work(artifact={**parent, **texts}, data=data)

        async def reflect(branch: Context, name: str) -> tuple[str, int | None]:
            def prompt(limit: int) -> str:
                return prompts.reflection(parent[name], records[name], limit, compact=compact)

            compact = self.gepa.compact
            reply, limit = await ask(branch, prompt, item.data["limit"], compact=compact)
            text = read_instruction(reply, compact=compact)
            return parent[name] if text == parent[name].strip() else text, limit

        answers = await ctx.map(reflect, records)
        texts = {name: text for name, (text, _) in zip(records, answers, strict=True)}
        limits = [limit for _, limit in answers if limit is not None]
        learnt = {"limit": min(limits)} if limits else {}
        return Work(artifact={**parent, **texts}, data={**data, **learnt})

    def _records(self, traces: Sequence[Trace], name: str) -> list[Json]:
        if self.gepa.compact:
            traces = sorted(traces, key=lambda trace: trace["score"])[:_COMPACT_CASES]
        return [
            record
            for trace in traces
            for record in trace["records"].get(name) or trace["records"].get(ANY_COMPONENT, [])
        ]


@attrs.frozen
class Screen:
    """Pass on a child that beats its parent on their minibatch, or a merge that ties."""

    gepa: Gepa

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        if "ancestor" in item.data:
            total, bar = await self._total(ctx, item, "val", item.data["rows"]), item.data["bar"]
            if total >= bar:
                return Work(data={"gain": total - bar})
            return Drop(f"the merge scored {total:g} where its better parent has {bar:g}")
        before = dict(item.data["scores"])
        total, bar = await self._total(ctx, item, "train", list(before)), math.fsum(before.values())
        if total > bar:
            return Work(data={"gain": total - bar})
        return Drop(f"scored {total:g} on the minibatch where its parent scored {bar:g}")

    async def _total(self, ctx: Context, item: Item, split: Split, rows: Sequence[int]) -> float:
        async def score(branch: Context, row: int) -> float:
            assert item.artifact is not None
            trace = await self.gepa.task.run(branch, item.artifact, split, row, traced=False)
            return trace["score"]

        return math.fsum(await ctx.map(score, rows))

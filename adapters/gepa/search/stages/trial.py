"""The stage that runs one selection of lessons on a few rows."""

from __future__ import annotations

import attrs

from flashevolve.adapters.gepa.holding import wait_for_turn
from flashevolve.adapters.gepa.search.config import SearchConfig
from flashevolve.adapters.gepa.search.data import Trial, Tried
from flashevolve.context import Context
from flashevolve.items import Drop, Item
from flashevolve.tasks.task import Split, Trace, all_runs


@attrs.frozen
class RunTrial:
    """Reports the scores, and the traces of the training rows that were missed."""

    config: SearchConfig

    async def __call__(self, ctx: Context, item: Item) -> Drop:
        await wait_for_turn(item)
        config = self.config
        trial: Trial = item.data
        artifact = ctx.state().prompt(trial["approach"], trial["lessons"])
        places = list(map(config.locate, trial["rows"]))

        async def run(branch: Context, split: Split) -> list[Trace]:
            indices = [index for own, index in places if own == split]
            names = list(artifact) if split == "train" else None
            return await all_runs(branch, config.task, artifact, split, indices, records_for=names)

        splits = sorted({split for split, _ in places})
        traces = dict(zip(splits, await ctx.map(run, splits), strict=True))
        by_place = {(split, each["row"]): each for split in splits for each in traces[split]}
        scores = [by_place[place]["score"] for place in places]
        # A score above the perfect one shows that the metric has another scale.
        misses = [
            trace
            for trace in traces.get("train", ())
            if trace["score"] != config.perfect_score and "refused" not in trace
        ]
        reason = f"{len(trial['lessons'])} lessons scored {sum(scores):g} on {len(scores)} rows"
        return Drop(reason, Tried(**trial, scores=scores, misses=misses), done=True)

"""The stage that scores a prompt on every validation row, and names the best member."""

from __future__ import annotations

import attrs

from flashevolve.adapters.gepa.holding import wait_for_turn
from flashevolve.adapters.gepa.search.config import SearchConfig
from flashevolve.adapters.gepa.search.data import Validation
from flashevolve.adapters.gepa.search.earnings import earnings
from flashevolve.adapters.gepa.search.outline import selection_of
from flashevolve.adapters.gepa.search.state import Search
from flashevolve.adapters.gepa.search.winner import Candidate, choose_winner
from flashevolve.context import Context
from flashevolve.items import Commit, Item
from flashevolve.metrics.scoring import warn_of_range
from flashevolve.tasks.task import all_runs
from flashevolve.values import Json

_SEED = Validation(approach=0, lessons=[], final=False)


@attrs.frozen
class Validate:
    """Commits the scores. A prompt that the pool has already is not run again."""

    config: SearchConfig

    async def __call__(self, ctx: Context, item: Item) -> Commit:
        config, artifact = self.config, item.artifact
        asked: Validation = item.data or _SEED
        assert artifact is not None
        scores: dict[int, float] = {}
        known = next((each for each in ctx.pool().confirmed if each.artifact == artifact), None)
        data: Json = dict(known.data or {}) if known else {}
        if known is None:
            if item.data:
                await wait_for_turn(item)
            traces = await all_runs(ctx, config.task, artifact, "val", range(len(config.val_rows)))
            if not item.data and (review := getattr(config.task, "review_seed", None)):
                await review(ctx, traces)
            scores = {trace["row"]: trace["score"] for trace in traces}
            if not item.data:
                warn_of_range(scores.values(), config.perfect_score)
            if found := [[t["row"], t["objectives"]] for t in traces if "objectives" in t]:
                data["objectives"] = found
        search: Search = ctx.state()
        data |= {"approach": asked["approach"], "selection": asked["lessons"]}
        pool, selection = ctx.pool(), selection_of(asked["lessons"])
        start = next(
            (n for n, origin in search.members.items() if origin == (asked["approach"], 0)), None
        )
        before = {} if start is None else pool[start].scores
        gains = [(known.scores if known else scores)[row] - score for row, score in before.items()]
        data["lessons"] = earnings(
            search.approaches[asked["approach"]], selection, search.scale, gains
        )
        if not item.data and not search.members:
            return Commit(scores, data)
        if item.data and search.baseline not in search.members:
            return Commit(scores, data)  # the seed's own commit will judge it
        candidates = [
            Candidate(serial, pool[serial].artifact, pool[serial].scores, *origin)
            for serial, origin in search.members.items()
        ]
        if known is None:
            own = None if item.data else search.baseline
            candidates.append(Candidate(own, artifact, scores, asked["approach"], selection))
        serial = choose_winner(config, search, candidates).serial
        is_this = serial is None or (serial == search.baseline and not item.data)
        return Commit(scores, data, extend=bool(known), best="this" if is_this else serial)

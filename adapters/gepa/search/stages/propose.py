"""The stage that has the reflection model rewrite a component, from some of its misses."""

from __future__ import annotations

import attrs

from flashevolve.adapters.gepa import compact_prompts
from flashevolve.adapters.gepa.holding import wait_for_turn
from flashevolve.adapters.gepa.search import prompts
from flashevolve.adapters.gepa.search.config import SearchConfig
from flashevolve.adapters.gepa.search.data import Proposal, Proposals, Reflection
from flashevolve.adapters.gepa.search.edits import apply_edits
from flashevolve.adapters.gepa.search.state import Search
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.items import Drop, Item, Work
from flashevolve.tasks.reflection import ask, images_in
from flashevolve.tasks.replies import read_edits, read_instruction
from flashevolve.tasks.task import records_of


@attrs.frozen
class Propose:
    """Passes on the rewrite, which is only a source of lessons and is never run as it is."""

    config: SearchConfig

    async def __call__(self, ctx: Context, item: Item) -> Work | Drop:
        await wait_for_turn(item)
        config = self.config
        search: Search = ctx.state()
        asked: Reflection = item.data
        component, approach = asked["component"], search.approaches[asked["approach"]]
        parent = search.prompt(asked["approach"], asked["lessons"])
        traces = [approach.misses[row] for row in asked["rows"]]
        if not (records := records_of(traces, component)):
            if errors := [trace["error"] for trace in traces if "error" in trace]:
                raise StageFailed(f"make_reflective_dataset raised {errors[0]}")
            return Drop("the adapter gave no records to reflect on")
        current, required = parent[component], prompts.rules(config, parent, component)

        def prompt(limit: int) -> str:
            if config.compact:  # a tiny model follows the last thing that it read
                request = compact_prompts.reflection(current, records, limit, asked["turn"])
                return "\n".join([*required, request])
            refusals = search.refusals
            return prompts.reflection(
                parent, component, records, required, refusals, limit, afresh=asked["afresh"]
            )

        reply, limit = await ask(
            ctx, prompt, search.prompt_limit, compact=config.compact, images=images_in(traces)
        )
        text = rewritten(current, reply, compact=config.compact)
        if text.strip() == current.strip():
            return Drop("the reflection changed nothing")
        proposal = Proposal(**asked, text=text, limit=limit)
        return Work(artifact={**parent, component: text}, data=Proposals(proposals=[proposal]))


def rewritten(current: str, reply: Reply, *, compact: bool = False) -> str:
    """Return the prompt that a reply means, whether it gives all of it or only its edits."""
    if edits := read_edits(reply):
        return apply_edits(current, edits.add, edits.remove)
    return read_instruction(reply, compact=compact, parent=current)

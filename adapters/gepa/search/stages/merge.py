"""The stages that take the lessons out of rewrites, and put each in its place."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from flashevolve._util.text import count
from flashevolve.adapters.gepa.prompts import as_text
from flashevolve.adapters.gepa.search import prompts, state
from flashevolve.adapters.gepa.search.blocks import split_blocks
from flashevolve.adapters.gepa.search.changes import Rewrite
from flashevolve.adapters.gepa.search.config import SearchConfig
from flashevolve.adapters.gepa.search.data import Addition, Merged, Proposal, Proposals
from flashevolve.adapters.gepa.search.outline import Outline, Selection, selection_of
from flashevolve.adapters.gepa.search.similarity import SAME, Similarity
from flashevolve.adapters.gepa.search.stages.propose import rewritten
from flashevolve.adapters.gepa.search.state import Search
from flashevolve.context import Context
from flashevolve.errors import RequestRefused
from flashevolve.items import Drop, Item, Work
from flashevolve.tasks.guards import CopyCheck, too_long
from flashevolve.tasks.reflection import ask
from flashevolve.tasks.replies import UnusableReply
from flashevolve.tasks.task import records_of
from flashevolve.values import Json

_SAME_APPROACH = 0.25  # the share of a fresh start's blocks that an approach already has


async def gather_stale(ctx: Context, item: Item) -> Work:
    """Send stale rewrites on together, so that one request can place the lessons of them all."""
    proposals = [each for source in item.sources for each in source.data["proposals"]]
    return Work(data=Proposals(proposals=proposals), parents=item.sources[0].parents)


@attrs.frozen
class Merge:
    """Adds each rewrite's lessons to its approach, or makes the rewrite a new approach.

    A lesson goes after the block that it followed. The model is asked to place lessons only where
    two rewrites have each brought sections of their own.
    """

    config: SearchConfig

    async def __call__(self, ctx: Context, item: Item) -> Drop:
        merger = _Merger(self.config, ctx.state())
        clashing: dict[tuple[int, str], list[Proposal]] = {}
        for proposal in item.data["proposals"]:
            if not merger.take(proposal):
                key = proposal["approach"], proposal["component"]
                clashing.setdefault(key, []).append(proposal)
        for proposals in clashing.values():
            await merger.place(ctx, proposals)
        return Drop(merger.summary(), merger.merged, done=True)


class _Merger:
    """Keeps a copy of the search up to date while it merges several rewrites."""

    def __init__(self, config: SearchConfig, search: Search) -> None:
        self._config, self._search = config, search
        self.merged = Merged(additions=[], refusals=[])

    def take(self, proposal: Proposal) -> bool:
        """Merge a rewrite, unless a model has to place its lessons."""
        number, seen = proposal["approach"], selection_of(proposal["lessons"])
        rewrite = self._aligned(proposal, number, seen)
        parent = self._search.prompt(number, proposal["lessons"])
        must_shrink = not self._config.fits(parent)
        if self._config.compact or must_shrink or rewrite.starts_afresh:
            self._start_afresh(proposal, {**parent, proposal["component"]: proposal["text"]})
        elif rewrite.clashes_with(self._current(number)):
            return False
        else:
            self._add_lessons(number, rewrite, [proposal])
        return True

    async def place(self, ctx: Context, proposals: Sequence[Proposal]) -> None:
        """Have the model write the rewrites' new blocks into the current prompt."""
        number, component = proposals[0]["approach"], proposals[0]["component"]
        outline, selection = self._search.approaches[number].outline, self._current(number)
        artifact = outline.render(selection)
        required = prompts.rules(self._config, artifact, component)
        rewrites = [
            self._aligned(each, number, selection_of(each["lessons"])) for each in proposals
        ]
        additions = ["\n".join(block.text for block in each.new_blocks) for each in rewrites]
        try:
            reply, _ = await ask(
                ctx,
                lambda limit: prompts.placement(artifact[component], additions, required, limit),
                self._search.prompt_limit,
                compact=False,
            )
            text = rewritten(artifact[component], reply)
        except (UnusableReply, RequestRefused):  # lessons under headings of their own beat none
            for each in proposals:
                seen = selection_of(each["lessons"])
                self._add_lessons(number, self._aligned(each, number, seen), [each])
        else:
            self._add_lessons(number, Rewrite(outline, component, selection, text), proposals)

    def summary(self) -> str:
        additions, refusals = self.merged["additions"], self.merged["refusals"]
        given = {(each["approach"], number) for each in additions for number, _ in each["sources"]}
        started = [f"began approach {each['approach']}" for each in additions if "start" in each]
        parts = [*([f"gave {count(len(given), 'lesson')}"] if given else []), *started]
        return (
            "; ".join([*parts, *(f"refused, as {each}" for each in refusals)]) or "gave no lesson"
        )

    def _aligned(self, proposal: Proposal, number: int, seen: Selection | None) -> Rewrite:
        outline = self._search.approaches[number].outline
        return Rewrite(outline, proposal["component"], seen, proposal["text"])

    def _current(self, number: int) -> Selection:
        """Select the best lessons, and those that have not been weighed yet."""
        approach = self._search.approaches[number]
        lessons = approach.outline.lessons
        return approach.outline.select(
            each for each in lessons if approach.best >> each & 1 or each not in approach.credits
        )

    def _start_afresh(self, proposal: Proposal, artifact: dict[str, str]) -> None:
        config, component = self._config, proposal["component"]
        shared = [block.text for block in split_blocks(config.seed[component])]
        for number, approach in enumerate(self._search.approaches):
            if approach.outline.start == artifact:
                return
            if config.compact or not config.fits(approach.outline.start):
                continue
            rewrite = self._aligned(proposal, number, None)
            is_other = number != proposal["approach"] or proposal["afresh"]
            if is_other and rewrite.share_known(approach.best, shared) >= _SAME_APPROACH:
                self._add_lessons(number, rewrite, [proposal])
                return
        reason = (
            config.objection(component, proposal["text"])
            or too_long("\n\n".join(artifact.values()), config.max_prompt_tokens)
            or self._copy_check([proposal])(proposal["text"])
        )
        if reason:
            self.merged["refusals"].append(reason)
        else:
            number = len(self._search.approaches)
            self._add(Addition(approach=number, start=artifact, entries=[], sources=[], copies=0))

    def _add_lessons(self, number: int, rewrite: Rewrite, proposals: Sequence[Proposal]) -> None:
        config, component = self._config, proposals[0]["component"]
        copies, before = self._copy_check(proposals), self._search.approaches[number].outline

        def refuse(outline: Outline, lesson: int) -> str | None:
            alone = outline.render(outline.needs(lesson))
            return (
                copies(outline.entries[lesson].text)
                or config.objection(component, alone[component])
                or too_long("\n\n".join(alone.values()), config.max_prompt_tokens)
            )

        changes = rewrite.changes(refuse)
        entries = changes.outline.entries
        sources = [
            (lesson, proposal["rows"])
            for lesson in changes.lessons
            for proposal in _authors(entries[lesson].text, proposals)
        ]
        copied = sum(bool(copies(block.text)) for block in rewrite.new_blocks)
        added = [attrs.asdict(entry) for entry in entries[len(before.entries) :]]
        self._add(Addition(approach=number, entries=added, sources=sources, copies=copied))
        self.merged["refusals"] += changes.refusals

    def _add(self, addition: Addition) -> None:
        self.merged["additions"].append(addition)
        self._search = state.add(self._config, self._search, addition)

    def _copy_check(self, proposals: Sequence[Proposal]) -> CopyCheck:
        """Check against the inputs of every miss, which are all that a reflection can have seen."""
        component = proposals[0]["component"]
        traces = list(self._search.approaches[proposals[0]["approach"]].misses.values())
        return CopyCheck(
            map(_input_of, records_of(traces, component)), self._config.seed[component]
        )


def _authors(lesson: str, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
    """Return the rewrites that a placed lesson came from."""
    if len(proposals) == 1:
        return proposals
    documents = [[block.text for block in split_blocks(each["text"])] for each in proposals]
    alike = Similarity(*documents)
    scores = [max((alike(lesson, text) for text in texts), default=0.0) for texts in documents]
    return [
        each
        for each, score in zip(proposals, scores, strict=True)
        if score >= min(SAME, max(scores))
    ]


def _input_of(record: Json) -> str:
    if isinstance(record, dict):
        record = next((value for key, value in record.items() if "input" in key.lower()), "")
    return " ".join(map(as_text, record.values())) if isinstance(record, dict) else as_text(record)

"""Defines the stages that ask the reflection model for edits, and check what it gives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import get_args

import attrs
import trio

from flashevolve._util.text import clip
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.items import Drop, Item, Work
from flashevolve.pool import Artifact
from flashevolve.search import prompts
from flashevolve.search.constants import (
    EXAMPLE_CHARACTERS,
    FEWEST_FAILURES,
    ROUNDS,
)
from flashevolve.search.edits import Edit, Kind
from flashevolve.search.reading import Reading, read_reply
from flashevolve.search.state import VETOED, Attempt, Candidate, Search, SearchConfig, compose
from flashevolve.tasks.guards import CopyCheck
from flashevolve.tasks.reflection import MOST_IMAGES, ask, images_in
from flashevolve.tasks.replies import UnusableReply
from flashevolve.tasks.task import Trace, records_of
from flashevolve.values import Json

_IDS_IN_AN_ITEM = 1000


@attrs.frozen
class Proposer:
    """Has the stages `propose` and `repair`, which both end with edits that wait for a trial."""

    config: SearchConfig

    async def propose(self, ctx: Context, item: Item) -> Work | Drop:
        """Show the reflection model a candidate's failures, and pass on its edits."""
        search: Search = ctx.state()
        parent, component = search.candidates[item.data["candidate"]], item.data["component"]
        if parent.is_vetoed:
            dropped = await self._proposal(search, item, Reading([], []), search.limit)
            return attrs.evolve(dropped, reason="its parent holds a vetoed edit")
        evidence = self.evidence(search, item)
        traces = _shown(parent, item)
        if not evidence.failed:
            if errors := [trace["error"] for trace in traces if "error" in trace]:
                raise StageFailed(f"make_reflective_dataset raised {errors[0]}")
            nothing = Reading([], ["the adapter gave no records to reflect on"])
            return await self._proposal(search, item, nothing, search.limit)
        required = prompts.rules(self.config, parent.artifact, component, ctx.hints, search.vetoes)

        def request(limit: int) -> str:
            if self.config.compact:  # a tiny model follows the last thing that it read
                text = prompts.compact(parent.artifact[component], evidence.failed, limit, item.id)
                return "\n".join([*required, text])
            return prompts.reflection(
                parent.artifact, component, evidence, required, limit, afresh=item.data["afresh"]
            )

        reply, limit = await ask(
            ctx, request, search.limit, compact=self.config.compact, images=images_in(traces)
        )
        reading = await self._read(reply, parent.artifact, component)
        inputs = (
            clip(prompts.input_of(record), EXAMPLE_CHARACTERS // FEWEST_FAILURES)
            for record in (*evidence.failed, *evidence.passed)
        )
        is_prose = component not in self.config.whole_components
        copies = CopyCheck(inputs, parent.artifact[component]) if is_prose else None
        return await self._proposal(search, item, reading, limit, copies)

    def evidence(self, search: Search, item: Item) -> prompts.Evidence:
        """Gather what a reflection is shown."""
        candidate, component = search.candidates[item.data["candidate"]], item.data["component"]
        chosen = _shown(candidate, item)
        failures = [trace for trace in candidate.examples.values() if self.config.is_failure(trace)]
        earlier = {} if candidate.parent is None else search.candidates[candidate.parent].train
        broken = [each for each in chosen if earlier.get(each["row"]) == self.config.perfect_score]
        passed = [each for each in candidate.examples.values() if not self.config.is_failure(each)]
        return prompts.Evidence(
            rows=len(candidate.train),
            failures=len(failures),
            failed=records_of(chosen, component),
            broken=records_of(broken, component),
            unshown=records_of([each for each in failures if each not in chosen], component),
            passed=records_of(within(passed, EXAMPLE_CHARACTERS // 5), component),
            notes=search.notes,
        )

    async def _read(self, reply: Reply, artifact: Artifact, component: str) -> Reading:
        whole = component in self.config.whole_components or bool(self.config.excess(artifact))
        current, seed = artifact[component], self.config.seed[component]
        return await read_reply(reply, current, seed, whole=whole, compact=self.config.compact)

    async def _proposal(
        self,
        search: Search,
        item: Item,
        reading: Reading,
        limit: int | None,
        copies: CopyCheck | None = None,
    ) -> Work | Drop:
        """Check a reply's edits, and pass on those that may be tried together."""
        index, component = item.data["candidate"], item.data["component"]
        parent = search.candidates[index].artifact
        ids = itertools.count(search.first_id + _IDS_IN_AN_ITEM * item.id)
        edits = [attrs.evolve(x, id=next(ids), component=component) for x in reading.edits]
        faults = {edit.id: await self._fault(parent, edit, copies) for edit in edits}
        faults |= {edit.id: VETOED for edit in edits if search.is_vetoed(edit)}
        usable = [edit for edit in edits if not faults[edit.id]]
        attempts = _attempts(usable, item.id)
        records = [
            edit.record("dropped", f"It was refused, since {faults[edit.id]}.")
            if faults[edit.id]
            else edit.record("waiting")
            for edit in edits
        ]
        data: Json = {
            "proposed": list(map(attrs.asdict, usable)),
            "later": list(map(attrs.asdict, attempts[1:])),
            "faults": [*reading.faults, *filter(None, faults.values())],
            "limit": limit,
            "edits": records,
        }
        if not attempts:
            return Drop(next(iter(data["faults"]), "the reply changed nothing"), data)
        first = attrs.evolve(attempts[0], afresh=item.data["afresh"])
        return self._passing_on(parent, [x for x in usable if x.id in first.edits], first, data)

    async def _fault(
        self, parent: Artifact, edit: Edit, copies: CopyCheck | None = None
    ) -> str | None:
        await trio.lowlevel.checkpoint()  # each check reads the whole prompt
        return (copies and copies(edit.added)) or compose(self.config, parent, [edit])[1].get(
            edit.id
        )

    def _passing_on(
        self, parent: Artifact, edits: Sequence[Edit], attempt: Attempt, data: Json
    ) -> Work:
        artifact, _ = compose(self.config, parent, edits)
        return Work(
            stage="trial", artifact=artifact, data=data | {"attempt": attrs.asdict(attempt)}
        )

    async def repair(self, ctx: Context, item: Item) -> Work:
        """Have the model merge the waiting proposals into edits that say each thing once."""
        search: Search = ctx.state()
        head = search.candidates[search.head]
        sources = [Attempt.from_json(source.data["attempt"]) for source in item.sources]
        plain = [x for x in sources if all(search.edits[id].kind == "plain" for id in x.edits)]
        plain = [each for each in plain if not each.undo]
        later = [attrs.evolve(x, urgent=True) for x in sources if x not in plain]
        waiting = [search.edits[id] for each in plain for id in each.edits]
        waiting = [edit for edit in waiting if not search.is_vetoed(edit)]
        names = list(dict.fromkeys(edit.component for edit in waiting))

        async def merge(branch: Context, name: str) -> Sequence[Edit]:
            own = [edit for edit in waiting if edit.component == name]
            texts = [source.artifact[name] for source in item.sources if source.artifact]
            is_alone = sum(any(edit.id in x.edits for edit in own) for x in plain) == 1
            if is_alone and compose(self.config, head.artifact, own)[0][name] in texts:
                return own  # nothing else has touched this component
            return await self._merged(branch, search, own, name)

        edits = list(itertools.chain(*await ctx.map(merge, names)))
        ids = itertools.count(search.first_id + _IDS_IN_AN_ITEM * item.id)
        edits = [edit if edit.id else attrs.evolve(edit, id=next(ids)) for edit in edits]
        if not edits and all(source.version == item.version for source in item.sources):
            edits = waiting  # the head cannot already say what was written for it
        elif not edits:
            later += plain
        new = [edit for edit in edits if edit not in waiting]
        reason = "It was merged with the edits that waited beside it."
        records = [edit.record("dropped", reason) for edit in waiting if edit not in edits]
        kept = tuple(edit.id for edit in edits)
        attempt = Attempt(edits=kept, origin=item.id, sources=tuple(plain) if new else ())
        attempt, *later = [attempt, *later] if plain else later
        data = {
            "proposed": list(map(attrs.asdict, new)),
            "later": list(map(attrs.asdict, later)),
            "faults": [],
            "limit": search.limit,
            "edits": [*records, *(edit.record("waiting") for edit in new)],
        }
        parent = ctx.pool().best.serial if head.serial is None else head.serial
        return attrs.evolve(self._passing_on(head.artifact, edits, attempt, data), parents=[parent])

    async def _merged(
        self, ctx: Context, search: Search, edits: Sequence[Edit], component: str
    ) -> Sequence[Edit]:
        """Return the model's merged edits, or these as they stand if it gives none of use."""
        head = search.candidates[search.head].artifact
        required = prompts.rules(self.config, head, component, ctx.hints, search.vetoes)
        request = functools.partial(prompts.merge, head[component], edits, required)
        try:
            reply, _ = await ask(ctx, request, search.limit, compact=False)
            reading = await self._read(reply, head, component)
        except (RequestRefused, UnusableReply) as error:
            ctx.report_bad_reply("malformed", f"a merge of edits: {error}")
            return edits
        merged = [attrs.evolve(edit, component=component) for edit in reading.edits]
        # A merge may take out nothing of the owner's.
        merged = [x for x in merged if x.kind in ("plain", "whole") and not search.is_vetoed(x)]
        merged = [x for x in merged if not await self._fault(head, x)]
        return merged if merged or not (reading.edits or reading.faults) else edits


def _attempts(edits: Sequence[Edit], origin: int) -> list[Attempt]:
    """Say in which sets a reply's edits are tried. The plain ones go first, and together."""
    ids = {kind: [edit.id for edit in edits if edit.kind == kind] for kind in get_args(Kind)}
    plain, alone = ids["plain"], ids["whole"] + ids["revision"]
    sets = [plain, *([alone] if len(ids["revision"]) > ROUNDS else ([id] for id in alone))]
    attempts = [Attempt(edits=each, origin=origin, urgent=True) for each in sets if each]
    for edit in edits:
        if edit.kind == "removal":
            # Text that a rewrite only left out may clash with what the rewrite added.
            needed = [edit.id] if edit.summary else [*plain, *ids["revision"], edit.id]
            attempts.append(Attempt(edits=needed, origin=origin, urgent=bool(edit.summary)))
    return attempts


def _shown(candidate: Candidate, item: Item) -> list[Trace]:
    """Return the failures that fit in a request, with alike ones side by side."""
    chosen = [candidate.examples[row] for row in item.data["failed"]]
    fitting = max(FEWEST_FAILURES, len(within(chosen, EXAMPLE_CHARACTERS)))
    if any("images" in trace for trace in chosen):
        fitting = min(fitting, MOST_IMAGES)
    return sorted(chosen[:fitting], key=prompts.kind_of)


def within(traces: Sequence[Trace], room: int) -> list[Trace]:
    """Return the first traces, as many as have at most this many characters."""
    sizes = itertools.accumulate(len(str(trace["records"])) for trace in traces)
    return [trace for trace, size in zip(traces, sizes, strict=True) if size <= room]

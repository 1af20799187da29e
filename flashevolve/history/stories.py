"""Works out from the log what became of each item, and why."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from flashevolve import events as ev
from flashevolve._util.text import count
from flashevolve.history.edits import EditLog, tried_in
from flashevolve.log.codec import Place
from flashevolve.pool import Artifact


@attrs.define
class Story:
    """One item's history. `fate` is unfinished, accepted, done, discarded, repaired or failed.

    `calls` has the item's reflections and repairs, and with `every_call` its metric calls too.
    An item that amends has no artifact: `change` is what its last stage said of its work.
    `stale` is whether the staleness policy discarded it or sent it for repair.
    """

    item: int
    parents: tuple[int, ...]
    origin: int | None
    sources: list[int]
    began: float
    artifact: Artifact | None = None
    proposal: bool = False
    change: str = ""
    stale: bool = False
    fate: str = "unfinished"
    reason: str = ""
    member: int | None = None
    metric_calls: int = 0
    tokens: int = 0
    cost: float = 0.0
    steps: list[tuple[float, str]] = attrs.Factory(list)
    calls: list[ev.Call] = attrs.Factory(list)


def stories(events: Iterable[ev.Event], *, every_call: int | None = None) -> dict[int, Story]:
    """Return each item's history. `every_call` names one item for which to keep all calls."""
    told: dict[int, Story] = {}
    for event in events:
        tell(told, event, every_call)
    return told


def tell(told: dict[int, Story], event: ev.Event, every_call: int | None = None) -> None:
    """Add one event. It touches only the stories of live items, and of that event's sources."""
    if isinstance(event, ev.Queued):
        _queued(told, event)
    elif isinstance(event, ev.Call):
        _called(told[event.item], event, keep=event.item == every_call)
    elif (story := told.get(getattr(event, "item", -1))) and (step := _step(story, event)):
        story.steps.append((event.time, step))


def _queued(told: dict[int, Story], event: ev.Queued) -> None:
    item = event.item
    sources = [source.id for source in item.sources]
    story = told.setdefault(
        item.id, Story(item.id, item.parents, event.origin, sources, event.time)
    )
    story.parents, story.artifact = item.parents, item.artifact
    story.proposal |= event.proposal
    story.reason = f"waiting for {item.stage}"
    for source in sources:
        told[source].fate = "repaired"
        told[source].reason += f"; carried into item {item.id}"


def _called(story: Story, call: ev.Call, *, keep: bool) -> None:
    story.metric_calls += call.charge
    if isinstance(call, ev.ModelCalled) and call.reply:
        story.tokens += call.reply.prompt_tokens + call.reply.completion_tokens
        story.cost += call.cost
    if keep or (isinstance(call, ev.ModelCalled) and not call.charge):
        story.calls.append(call)


def _step(story: Story, event: ev.Event) -> str | None:
    match event:
        case ev.Started():
            story.reason = f"in {event.stage}"
            return f"started {event.stage}"
        case ev.Sent():
            return "handed on what it had so far"
        case ev.Finished():
            story.metric_calls += event.abandoned
            story.artifact = next((w.artifact for w in event.work if w.artifact), story.artifact)
            notes = "; ".join(work.reason for work in event.work if work.reason)
            if (edit := tried_in(event)) and (trial := edit.trial):
                rows = f"{trial.better} of {count(trial.rows, 'row')}"
                notes = f"{rows} got better, and {trial.worse} worse. {edit.reason}"
            story.change = notes or story.change
            story.fate = "done" if event.done else story.fate
            return f"finished {event.stage}{notes and ': '}{notes}"
        case ev.Failed():
            story.metric_calls += event.abandoned
            story.fate, story.reason = "unfinished" if event.kept else "failed", event.error
            return f"failed in {event.stage}"
        case ev.Repeated():
            story.proposal |= event.proposal
        case ev.Judged():
            story.reason, story.stale = event.reason, event.verdict != "accept"
            return f"judged at a gap of {event.gap}: {event.verdict} ({event.reason})"
        case ev.Published():
            return f"joined the pool provisionally, as member {event.member.serial}"
        case ev.Retracted():
            return f"member {event.serial} was retracted"
        case ev.Committed(member=member):
            story.fate, story.member = "accepted", member.serial
            story.reason = f"member {member.serial}, with a score of {member.mean:.3f}"
            return f"committed as {story.reason}"
        case ev.Amended(member=member):
            story.fate, story.member, story.proposal = "accepted", member.serial, True
            story.reason = f"member {member.serial}: {story.change or f'amended {story.reason}'}"
            return f"amended the newest member, which made member {member.serial}"
        case ev.Dropped():
            says_more = event.reason and story.change.startswith(event.reason)
            if story.fate != "failed":
                story.reason = story.change if says_more else event.reason
                story.fate = "done" if story.fate == "done" else "discarded"
            return f"{'done' if story.fate == 'done' else 'dropped'}: {event.reason}"
    return None


# The listing: one line for each proposal, repair and failure, which even a long run can afford


@attrs.frozen
class Entry:
    """One item's line. `sources` are the items that it repairs."""

    item: int
    sources: tuple[int, ...]
    metric_calls: int
    tokens: int
    fate: str
    reason: str


@attrs.define
class Listing:
    _ended: list[Entry] = attrs.Factory(list)
    _open: dict[int, Story] = attrs.Factory(dict)
    _segments: list[tuple[int, ...]] = attrs.Factory(list)  # the next item, and the place
    edits: EditLog = attrs.Factory(EditLog)

    def __len__(self) -> int:
        return len(self._ended) + len(self.edits)

    def entries(self) -> list[Entry]:
        """Return the entries in order of item."""
        unfinished = map(_entry, filter(is_listed, self._open.values()))
        return sorted([*self._ended, *unfinished], key=lambda entry: entry.item)

    def segment_of(self, item: int) -> Place | None:
        """Return where an item's history starts, or None for the start of the log."""
        earlier = (Place(*place) for first, *place in reversed(self._segments) if first <= item)
        return next(earlier, None)

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.Delivered | ev.PoolRead):
            return
        tell(self._open, event)
        if isinstance(event, ev.Call):
            self._open[event.item].calls.clear()
        else:
            self.edits.add(event)
            self._ended += map(_entry, filter(is_listed, map(self._open.pop, ended_by(event))))

    def add_segment(self, place: Place, next_item: int) -> None:
        self._segments.append((next_item, *place))

    def copy(self) -> Listing:
        stories = {item: attrs.evolve(s, steps=[], calls=[]) for item, s in self._open.items()}
        return Listing(self._ended.copy(), stories, self._segments.copy(), self.edits.copy())


def is_listed(story: Story) -> bool:
    unusable = story.fate == "discarded" and story.tokens and not story.metric_calls
    return bool(
        story.proposal or story.sources or story.stale or story.fate == "failed" or unusable
    )


def ended_by(event: ev.Event) -> list[int]:
    """Return the items of which this event is the last."""
    if isinstance(event, ev.Queued):
        return [source.id for source in event.item.sources]
    return [event.item] if isinstance(event, ev.Dropped | ev.Committed | ev.Amended) else []


def _entry(story: Story) -> Entry:
    sources = tuple(story.sources)
    return Entry(story.item, sources, story.metric_calls, story.tokens, story.fate, story.reason)

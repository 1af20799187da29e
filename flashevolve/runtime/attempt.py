"""Runs one stage on one item. A live run and a replay differ only in their kind of attempt."""

import functools
from typing import Any

import attrs

from flashevolve import bad_replies
from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error
from flashevolve.context import Context, Effects
from flashevolve.errors import StageFailed
from flashevolve.items import Amend, Commit, Drop, Item, Outcome, Work
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import SEED_ITEM, Live
from flashevolve.pool import Pool
from flashevolve.values import Json, copied


class Attempt(Effects):
    """Runs a stage on an item, and turns its answer into an event."""

    def __init__(self, ledger: Ledger, live: Live) -> None:
        self.plan, self.live, self._state = ledger.plan, live, ledger.state
        self.stage = ledger.plan.stages[live.item.stage]
        self.item_id, self.run_key = live.item.id, ledger
        self.name = f"{ledger.workflow.random_seed}/{live.item.id}/{live.item.step}"
        self.hints = live.hints
        self.abandoned = 0
        self.details: list[Json] = []
        self._bad_replies: list[ev.BadReply] = []
        self._unreadable: dict[str, str] = {}  # the details, by the call's key
        self.error: Exception | None = None

    def read(self, key: str) -> tuple[Pool, Any]:
        self.command(ev.PoolRead(self.item_id, key))
        return self.live.pools[key], self.live.states[key]

    def report(self, bad: ev.BadReply, call: ev.Call | None, *, unreadable: bool) -> None:
        self._bad_replies.append(bad)
        if call and unreadable:
            self._unreadable[call.key] = bad.detail

    def unreadable_model(self) -> str | None:
        """Say so if none of some model's replies to this stage could be read."""
        calls = self.live.tape.values() if self._unreadable else ()
        if not (call := bad_replies.first_if_all(calls, lambda each: each.key in self._unreadable)):
            return None
        role, example = call.request["model"], self._unreadable[max(self._unreadable)]
        return (
            f"no reply of the {role} model could be read ({example}). Use a model that can answer "
            "in the form that it is asked for, with room to do so."
        )

    async def run(self) -> ev.Ended:
        item = self.live.item
        try:
            return self._finished(await self.stage.run(Context(self), _private_copy(item)))
        except Exception as error:
            self.error = self.error or error
            kept = item.id == SEED_ITEM or (isinstance(error, StageFailed) and error.fatal)
            message = describe_error(error)
            return ev.Failed(item.id, item.stage, message, kept, **self._tallies())

    def _tallies(self) -> dict[str, Any]:
        return {"abandoned": self.abandoned, "bad_replies": tuple(self._bad_replies)}

    def check(self, outcome: object) -> None:
        if problem := self._problem(outcome):
            raise StageFailed(f"stage {self.stage.name} {problem}", fatal=True)

    def _finished(self, outcome: Outcome) -> ev.Finished:
        item = self.live.item
        finished = functools.partial(
            ev.Finished, item.id, item.stage, details=tuple(self.details), **self._tallies()
        )
        if isinstance(outcome, Commit):
            self.check(outcome)
            if problem := self.unreadable_model():
                raise StageFailed(problem)
            if not outcome.scores and not (outcome.extend and self._has_scored_parent()):
                raise StageFailed(f"stage {self.stage.name} committed no scores", fatal=True)
            return finished(commit=outcome)
        if item.id == SEED_ITEM:
            raise StageFailed(f"the seed must be committed, but the stage returned {outcome!r}")
        if isinstance(outcome, Amend):
            return finished(amend=outcome)
        if isinstance(outcome, Drop):
            return finished(reason=str(outcome.reason), data=outcome.data, done=outcome.done)
        if outcome is None or _is_empty(outcome):
            return finished(reason="nothing to pass on")
        work = tuple(outcome) if isinstance(outcome, list | tuple) else (outcome,)
        for each in work:
            self.check(each if isinstance(each, Work) else repr(each))
        return finished(work=work)

    def _has_scored_parent(self) -> bool:
        item = self.live.item
        parents = map(self._state.pool.__getitem__, item.parents)
        return any(each.artifact == item.artifact and not each.provisional for each in parents)

    def _problem(self, outcome: object) -> str | None:
        if isinstance(outcome, Commit):
            if self.live.item.artifact is None:
                return "scored an item that has no artifact; pass one with Work(artifact=...)"
            best, pool = outcome.best, self._state.pool
            if best in (None, "this", *self._state.withdrawn) or (
                type(best) is int and best in pool and not pool[best].provisional
            ):
                return None
            return f"named {best!r} as the best; name 'this' or the serial of a scored member"
        if not isinstance(outcome, Work):
            allowed = "Work, a list of Work, Commit, Amend, Drop or None"
            return f"returned {outcome}; it may return {allowed}"
        if outcome.stage is None and not self.plan.after(self.stage.name):
            return "is the last, so it must return Commit or Drop, or name a stage for its Work"
        return self.plan.problem_with(outcome, self._state.pool)


def _is_empty(outcome: object) -> bool:
    return isinstance(outcome, list | tuple) and not outcome


def _private_copy(item: Item) -> Item:
    """Copy an item, so that a stage may change its data without touching the ledger's."""
    if item.data is None and not item.sources:
        return item
    sources = tuple(map(_private_copy, item.sources))
    return attrs.evolve(item, data=copied(item.data), sources=sources)

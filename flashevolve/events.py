"""Defines the events of a run. These classes and their defaults are the log's format.

A record holds one cause and then its consequences. Causes come from outside the ledger;
consequences are the ledger's decisions, which replay works out again.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

from flashevolve.backend import Reply
from flashevolve.budget import Budget, Outside, Usage
from flashevolve.errors import RefusalCause
from flashevolve.items import Amend, Commit, Item, Work
from flashevolve.pool import Member
from flashevolve.values import Json

__all__ = [
    "Amended", "Began", "Call", "Closing", "CodeCalled", "Committed", "Delivered", "Dropped",
    "Effect", "Ended", "Event", "Failed", "Failure", "Finished", "Hinted", "Judged", "ModelCalled",
    "Offered", "PoolRead", "Published", "Queued", "Repeated", "Resized", "Resumed", "Retracted",
    "Sent", "Started", "Stopped", "Unpaused", "Unrecorded", "Upgraded", "Vetoed", "Withdrawn",
]  # fmt: skip

RELEASE = "0.2.0"
"""The package's version. It is raised with any change to what a built-in workflow asks or does."""

FIRST_RELEASE = "0.1.0"
"""What wrote a log that names no release."""

CUT_SHORT = ("paused", "cancelled", "interrupted", "error")
"""The reasons for a stop that comes before the end of a run's work or budget."""


@attrs.frozen
class Event:
    """Something that happened, in log record number `record`, after `time` seconds of running."""

    record: int = attrs.field(default=0, init=False, eq=False, repr=False)
    time: float = attrs.field(default=0.0, init=False, eq=False, repr=False)


# The run


@attrs.frozen
class Began(Event):
    """The run began. `members` is the unscored seed, or the pool that a fork inherits.

    `hints` and `vetoed`, which has the records of edits, come from the runs that it descends from.
    """

    workflow: Json
    models: Json
    budget: Budget
    max_threads: int
    members: tuple[Member, ...]
    notes: Json = None
    named_best: int | None = None
    release: str = FIRST_RELEASE
    outside: Outside = attrs.field(default=Outside())
    scoring_version: str = ""
    hints: tuple[str, ...] = ()
    vetoed: tuple[Json, ...] = ()


@attrs.frozen
class Upgraded(Event):
    """A later release took the run over, with this description of its workflow.

    With `restarts`, the work in flight is dropped, and the algorithm starts again from the pool
    at the next resume. That is so for the built-in algorithms, and not for a user's own.
    """

    release: str
    workflow: Json
    restarts: bool = False


@attrs.frozen
class Resumed(Event):
    """The run carried on. The items in `retry` make their failed calls again.

    Those in `restart` make all their stage's calls again. `after_error` says that the run had
    stopped on an error, which is then not given again as the reason for a spent budget.
    """

    models: Json
    budget: Budget
    max_threads: int
    retry: tuple[int, ...] = ()
    restart: tuple[int, ...] = ()
    after_error: bool = False
    outside: Outside = attrs.field(default=Outside())
    scoring_version: str = ""


@attrs.frozen
class Closing(Event):
    """The search has had its part of a cap on tokens or cost, and only its last validation is left.

    The items in `paused` wait for a larger budget. The run will stop with this reason and detail.
    """

    reason: str
    detail: str
    paused: tuple[int, ...] = ()


@attrs.frozen
class Stopped(Event):
    """The run stopped. `untried` names a stage that has not run again since it last failed.

    After an error that may pass, `retry_in` is the seconds that a host waits before it resumes.
    """

    reason: str
    detail: str = ""
    untried: str = ""
    retry_in: float | None = None


@attrs.frozen
class Unpaused(Event):
    """The stopped run was handed back to the hosts of its folder, for one of them to resume."""


@attrs.frozen
class Resized(Event):
    """The control policy reviewed the stages. `workers` has the counts that it changed."""

    workers: dict[str, int]


@attrs.frozen
class Unrecorded(Event):
    """The run's estimate of what may be billed without a recorded reply.

    `lost` is the total so far. `in_flight` joins it if the run stops before the next such event.
    """

    lost: Usage
    in_flight: Usage


# Steering: what the run's owner asks of it


@attrs.frozen
class Hinted(Event):
    """The owner gave advice, for every stage that starts from now on."""

    text: str


@attrs.frozen
class Vetoed(Event):
    """The owner ruled out the edit with this id."""

    edit: int


Steering: TypeAlias = Hinted | Vetoed


# Effects: what a stage cannot recompute


@attrs.frozen
class Effect(Event):
    """Something that a stage cannot recompute. `key` is its place in the item's current stage."""

    item: int
    key: str


@attrs.frozen
class Failure:
    kind: Literal["refused", "raised", "fatal"]
    message: str
    cause: RefusalCause = "other"
    status: int = 0
    body: str = ""


@attrs.frozen
class Call(Effect):
    """An effect that may cost something. `charge` is the metric calls that it counts for."""

    request: Json
    failure: Failure | None = attrs.field(default=None, kw_only=True)
    charge: int = attrs.field(default=0, kw_only=True)
    seconds: float = attrs.field(default=0.0, kw_only=True)


@attrs.frozen
class ModelCalled(Call):
    """A model was asked. `request` has its role under `model`, the `messages` and any settings.

    `saved` is what the provider's prompt cache took off the `cost`. A reply that was `reused` from
    an earlier scoring was not paid for again, so its whole price is under `saved`.
    """

    reply: Reply | None = None
    cost: float = 0.0
    retries: int = 0
    saved: float = 0.0
    reused: bool = False

    @property
    def price(self) -> Usage:
        """What the reply took when it was paid for, whether in this run or an earlier one."""
        tokens = self.reply.prompt_tokens + self.reply.completion_tokens if self.reply else 0
        return Usage(tokens, self.saved if self.reused else self.cost)


@attrs.frozen
class CodeCalled(Call):
    """User code was called. `request` is the list of arguments."""

    value: Json = None


@attrs.frozen
class Delivered(Effect):
    """A fan-out handed over the result of this branch."""

    branch: int


@attrs.frozen
class PoolRead(Effect):
    """The stage read the pool, or the reducer's state, as it stood at this point in the log."""


@attrs.frozen
class Sent(Effect):
    """The stage handed on work early, and goes on."""

    work: Work


@attrs.frozen
class Offered(Effect):
    """The stage asked for its artifact to join the pool provisionally."""

    partial: Commit


# The end of a stage

BadReplyCause: TypeAlias = Literal[
    "filtered", "refused", "empty", "cut_off", "oversize", "malformed"
]


@attrs.frozen
class BadReply:
    """A stage's report of a reply that it could not use. `counted` if its call shows the fault."""

    cause: BadReplyCause
    detail: str
    counted: bool = False


@attrs.frozen
class Ended(Event):
    """A stage ended. `abandoned` counts the metric calls that it sent and then cancelled."""

    item: int
    stage: str
    abandoned: int = attrs.field(default=0, kw_only=True, eq=False)
    bad_replies: tuple[BadReply, ...] = attrs.field(default=(), kw_only=True, eq=False)


@attrs.frozen
class Finished(Ended):
    """The stage's output: next work, a commit, an amendment, or a drop's reason and data.

    `details` are what the stage added for a watcher, if the run had one.
    """

    work: tuple[Work, ...] = ()
    commit: Commit | None = None
    reason: str = ""
    amend: Amend | None = None
    data: Json = attrs.field(default=None, hash=False)
    done: bool = False
    details: tuple[Json, ...] = attrs.field(default=(), kw_only=True, eq=False)


@attrs.frozen
class Failed(Ended):
    """The stage raised. A `kept` item stops the run, and is tried again on resume."""

    error: str
    kept: bool = False


# The ledger's decisions


@attrs.frozen
class Queued(Event):
    """An item waits for a stage. A new one was split from `origin`, or else admitted."""

    item: Item
    origin: int | None = None
    proposal: bool = False


@attrs.frozen
class Started(Event):
    """A worker takes the item, with `cost` metric calls reserved for the stage."""

    item: int
    stage: str
    cost: int = 0


@attrs.frozen
class Judged(Event):
    item: int
    gap: int
    verdict: Literal["accept", "discard", "repair"]
    reason: str = ""
    group: int = 1


@attrs.frozen
class Dropped(Event):
    item: int
    reason: str


@attrs.frozen
class Repeated(Event):
    """An item proposed an artifact that the run has met before. It is not evaluated."""

    item: int
    proposal: bool = False


@attrs.frozen
class Published(Event):
    """A provisional member joined the pool."""

    item: int
    member: Member


@attrs.frozen
class Committed(Event):
    """A fully scored member joined the pool, or a provisional one was confirmed.

    `named_best` is the serial of the member that the commit named as the pool's best.
    """

    item: int
    member: Member
    named_best: int | None = None


@attrs.frozen
class Amended(Event):
    """The item's change was applied to the newest member. The result joined the pool, unscored."""

    item: int
    member: Member


@attrs.frozen
class Retracted(Event):
    item: int
    serial: int


@attrs.frozen
class Withdrawn(Event):
    """A member left the pool, since it held a vetoed edit. `named_best` is the best from now on."""

    serial: int
    named_best: int | None = None


def stamp(event: Event, record: int, time: float) -> None:
    """Give an event its place. Only the log's reader and the ledger do so, once."""
    object.__setattr__(event, "record", record)
    object.__setattr__(event, "time", time)

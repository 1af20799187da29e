"""Decides what to do with a proposal that the pool has moved past."""

from __future__ import annotations

import attrs

from flashevolve.values import at_least
from flashevolve.workflow import Accept, Discard, Repair, Staleness


@attrs.frozen
class Full:
    """Validate every proposal, whatever its gap."""

    def judge(self, facts: Staleness) -> Accept:
        return Accept("every gap is allowed")


@attrs.frozen
class Guarded:
    """Discard a proposal that is more than `max_gap` versions behind, or has lost its parent."""

    max_gap: int = attrs.field(default=2, validator=at_least(0))

    def judge(self, facts: Staleness) -> Accept | Discard:
        if facts.orphaned:
            return Discard("its parent was retracted")
        if facts.gap > self.max_gap:
            return Discard(f"its gap is {facts.gap}, and the limit is {self.max_gap}")
        return Accept(f"its gap is within the limit of {self.max_gap}")


@attrs.frozen
class Reflective:
    """Have the model carry a stale proposal's lessons over to the current artifact.

    Up to `group` proposals are repaired together, into one candidate. Fresh ones that wait
    together are grouped too: validating one would make the others stale.
    """

    max_gap: int = attrs.field(default=0, validator=at_least(0))
    group: int = attrs.field(default=32, validator=at_least(1))

    def judge(self, facts: Staleness) -> Accept | Repair:
        if facts.orphaned:
            return Repair("its parent was retracted", self.group)
        if facts.gap > self.max_gap:
            return Repair(f"its gap is {facts.gap}, and the limit is {self.max_gap}", self.group)
        if facts.waiting and self.group > 1:
            return Repair(f"{facts.waiting + 1} proposals are waiting together", self.group)
        return Accept("it is fresh")

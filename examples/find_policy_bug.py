"""Find a bug in a plausible staleness policy, with no model and no key.

python examples/find_policy_bug.py
"""

from __future__ import annotations

import attrs

from flashevolve import Accept, Discard, Repair, Staleness
from flashevolve.testing import check_policy


@attrs.frozen
class NetGrowth:
    """Discard an item once the pool has grown by more than `limit` members since it was read.

    A member that came and went has taught the pool nothing, so why hold it against an item?
    """

    limit: int = 1

    def judge(self, facts: Staleness) -> Accept | Discard:
        growth = sum(1 if change.kind == "added" else -1 for change in facts.changes)
        return Accept() if growth <= self.limit else Discard(f"the pool grew by {growth}")


@attrs.frozen
class Mended(NetGrowth):
    def judge(self, facts: Staleness) -> Accept | Discard:
        return Discard("its parent was retracted") if facts.orphaned else super().judge(facts)


def never_accepts_an_orphan(facts: Staleness, verdict: Accept | Discard | Repair) -> bool:
    """A child of a retracted member inherits the text that got it retracted."""
    return not (isinstance(verdict, Accept) and facts.orphaned)


def main() -> None:
    for policy in (NetGrowth(), Mended()):
        try:
            check_policy(policy, never_accepts_an_orphan)
        except AssertionError as fault:
            print(fault)
        else:
            print(f"{policy!r} passes.")


if __name__ == "__main__":
    main()

"""Defines behaviour 1 of the paper's workflows."""

from __future__ import annotations

import attrs

from flashevolve.adapters.gepa.frozen import clipping, replies
from flashevolve.adapters.gepa.paper.workflow import Gepa
from flashevolve.adapters.gepa.strategies import Steered
from flashevolve.backend import Reply
from flashevolve.log.ids import logged_as
from flashevolve.pool import Artifact


@logged_as("flashevolve.adapters.gepa.workflow:Gepa")
@attrs.frozen(kw_only=True)
class GepaV1(Gepa):
    """Reads replies and clips text the first release's way, and refuses no candidate."""

    read_repair = staticmethod(replies.read_repair)
    fit = staticmethod(clipping.fit)

    @staticmethod
    def read_instruction(reply: Reply, *, compact: bool = False, parent: str = "") -> str:
        return replies.read_instruction(reply, compact=compact)

    @property
    def batch_cost(self) -> int:
        return self.minibatch

    def objection(self, child: Artifact) -> None:
        return None


@logged_as("flashevolve.adapters.gepa.dropin.steered:Steered")
@attrs.frozen(kw_only=True)
class SteeredV1(GepaV1, Steered):
    """Runs `Steered` with the behaviour of `GepaV1`."""

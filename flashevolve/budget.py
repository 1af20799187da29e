"""Defines what a run may spend, what it has spent, and what it keeps back for its end.

A cap on tokens or cost covers the whole bill, so a search may not use all of it. Two things are
kept back, at the prices that its metric calls have had: one last validation, and the scoring of
the seed and the winner on the held-out rows. The second gets at most a third of the cap. If that
does not pay for every row, a random part of them is scored.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any, cast

import attrs

from flashevolve._util.text import money
from flashevolve.errors import ConfigError
from flashevolve.values import must_be, plain

PRICE_MARGIN = 1.25  # on measured prices, since the last candidate is often the longest
BORROWED = 0.5  # of the reserve for held-out rows, which the last validation may use
_HELD_OUT_SHARE = 1 / 3
_RECENT_CALLS = 32  # the metric calls over which a price is averaged


def given(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is None:
        raise ConfigError(f"{field.name} cannot be None; leave it out for the default")


positive = must_be(
    "a number above 0",
    lambda x: x is None or (isinstance(x, numbers.Real) and 0 < float(x) < math.inf),
)
whole = must_be("a whole number above 0", lambda x: x is None or (isinstance(x, int) and x > 0))


@attrs.frozen
class Spend:
    metric_calls: int = 0
    model_calls: int = 0
    tokens: int = 0
    cost: float = 0.0


@attrs.frozen
class Usage:
    """An amount of tokens and of money."""

    tokens: float = 0
    cost: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.tokens + other.tokens, self.cost + other.cost)

    def __sub__(self, other: Usage) -> Usage:
        return Usage(self.tokens - other.tokens, self.cost - other.cost)

    def __mul__(self, factor: float) -> Usage:
        return Usage(self.tokens * factor, self.cost * factor)

    @classmethod
    def mean(cls, amounts: Iterable[Usage | None]) -> Usage | None:
        """Return the mean of the amounts that are known, if any is."""
        known = list(filter(None, amounts))
        return sum(known, cls()) * (1 / len(known)) if known else None

    def describe(self) -> str:
        """Put it into words, without a cost of nothing or a part that has no limit."""
        parts = [f"{self.tokens:,.0f} tokens"] if self.tokens < math.inf else []
        return " and ".join(parts + ([f"${money(self.cost)}"] if 0 < self.cost < math.inf else []))

    def fits_in(self, other: Usage) -> bool:
        return self.tokens <= other.tokens and self.cost <= other.cost

    def times(self, each: Usage) -> float:
        """Return how many times an amount fits in this one, which is infinite if it is free."""
        pairs = ((self.tokens, each.tokens), (self.cost, each.cost))
        return min((max(0, whole) / part for whole, part in pairs if part > 0), default=math.inf)


@attrs.frozen
class Outside:
    """What shares a run's caps on tokens and cost, and is not in its log.

    `spent` is the bill of the scorings in its folder. `held_out_rows` have still to be scored.
    """

    held_out_rows: int = 0
    spent: Usage = attrs.field(default=Usage())


@attrs.frozen
class CallPrice:
    """What one metric call took when the first were made, and what one takes now.

    Both include its judge and an agent's requests. `total` is what all `calls` took together.
    """

    first: Usage = attrs.field(default=Usage())
    recent: Usage = attrs.field(default=Usage())
    total: Usage = attrs.field(default=Usage())
    calls: int = 0

    def after(self, calls: int, usage: Usage) -> CallPrice:
        """Return the prices once a stage has ended that made these calls."""
        each, weight = usage * (1 / calls), min(1, calls / min(_RECENT_CALLS, self.calls + calls))
        recent = self.recent * (1 - weight) + each * weight
        first = recent if self.calls < _RECENT_CALLS else self.first
        return CallPrice(first, recent, self.total + usage, self.calls + calls)


def held_out_reserve(cap: Usage, outside: Outside, price: CallPrice) -> Usage:
    """Return what to keep back for scoring the seed and the winner on the held-out rows."""
    pair = (price.first + price.recent) * PRICE_MARGIN
    return pair * min(outside.held_out_rows, ((cap - outside.spent) * _HELD_OUT_SHARE).times(pair))


# A type checker takes an argument's type from its converter, and `plain` would allow any.


def _count(value: int | None) -> int | None:
    return cast(int | None, plain(value))


def _amount(value: float | None) -> float | None:
    return cast(float | None, plain(value))


@attrs.frozen(kw_only=True)
class Budget:
    """Caps on a run's totals, over all its resumes. The first one reached stops it.

    `cost` is in the currency of the models' prices. It and `tokens` also cover the scoring of
    held-out rows.
    """

    metric_calls: int | None = attrs.field(default=None, converter=_count, validator=positive)
    tokens: int | None = attrs.field(default=None, converter=_count, validator=positive)
    cost: float | None = attrs.field(default=None, converter=_amount, validator=positive)
    minutes: float | None = attrs.field(default=None, converter=_amount, validator=positive)

    def scaled(self, factor: float) -> Budget:
        """Return a multiple or a part of each cap. A count is rounded down, but not to 0."""
        return Budget(
            metric_calls=self.metric_calls and max(1, int(self.metric_calls * factor + 1e-6)),
            tokens=self.tokens and max(1, int(self.tokens * factor + 1e-6)),
            cost=self.cost and self.cost * factor,
            minutes=self.minutes and self.minutes * factor,
        )

    @property
    def caps_usage(self) -> bool:
        """Whether there is a cap on tokens or on cost."""
        return self.tokens is not None or self.cost is not None

    @property
    def usage(self) -> Usage:
        """The caps on tokens and cost, which are infinite where there is none."""
        return Usage(self.tokens or math.inf, self.cost or math.inf)


def exhausted(budget: Budget, spend: Spend, seconds: float) -> str | None:
    """Return the stop reason, if a cap on time, tokens or cost has been reached."""
    if budget.minutes is not None and seconds >= budget.minutes * 60:
        return "minutes"
    if budget.tokens is not None and spend.tokens >= budget.tokens:
        return "max_tokens"
    if budget.cost is not None and spend.cost >= budget.cost:
        return "max_cost"
    return None

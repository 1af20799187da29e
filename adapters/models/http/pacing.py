"""Holds requests back to the rate limits that a server reports in its headers.

Each limit is a bucket that refills steadily. A response tells how full it was when its request
arrived. From that, the time since and what has been sent since, we know how full it is now.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import trio

from flashevolve.backend import Request
from flashevolve.models.gate import per_loop
from flashevolve.models.usage import estimated_tokens

_KINDS = ("requests", "tokens", "input-tokens", "output-tokens")
_OPENAI, _ANTHROPIC = "x-ratelimit-{field}-{kind}", "anthropic-ratelimit-{kind}-{field}"
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d|$)")
_USUAL_WINDOW = 60.0
_MARGIN = 0.97  # requests do not arrive exactly as far apart as they left
_LONGEST_SLEEP = 1.0  # a response may bring better news


class Mark(NamedTuple):
    """Holds a moment, and all that had been sent by then."""

    time: float
    sent: Counter[str]


@attrs.define
class _Bucket:
    limit: float
    rate: float
    level: float
    time: float
    marked: float

    def refill(self) -> float:
        now = trio.current_time()
        self.level = min(self.limit, self.level + self.rate * (now - self.time))
        self.time = now
        return self.level


@per_loop
def pace_for(model: str) -> Pace:
    """Return the model's one pace, which all its roles and runs share."""
    return Pace()


class Pace:
    def __init__(self) -> None:
        self._buckets: dict[str, _Bucket] = {}
        self._sent = Counter[str]()
        self._queue = trio.StrictFIFOLock()

    async def take(self, request: Request) -> None:
        """Wait until the request fits. If it fits now, there is no checkpoint."""
        prompt = estimated_tokens(request)
        # The tokens asked for count at once against a joint limit; the others, once written.
        costs = dict(zip(_KINDS, (1, prompt + (request.max_tokens or 0), prompt, 1), strict=True))
        if self._queue.locked() or self._wait(costs) > 0:
            async with self._queue:
                while (wait := self._wait(costs)) > 0:
                    await trio.sleep(min(wait + 0.001, _LONGEST_SLEEP))
                self._spend(costs)
        else:
            self._spend(costs)

    def mark(self) -> Mark:
        return Mark(trio.current_time(), self._sent.copy())

    def learn(self, headers: Mapping[str, str], mark: Mark) -> None:
        """Update the buckets from the response to a request that was sent at `mark`."""
        for kind in _KINDS:
            known = self._buckets.get(kind)
            if (known is None or known.marked <= mark.time) and (
                said := _reported_limit(headers, kind)
            ):
                limit, remaining, rate = said
                level = remaining - (self._sent[kind] - mark.sent[kind])
                self._buckets[kind] = _Bucket(limit, rate * _MARGIN, level, mark.time, mark.time)

    def _wait(self, costs: Mapping[str, int]) -> float:
        waits = (
            (min(costs[kind], bucket.limit) - bucket.refill()) / bucket.rate
            for kind, bucket in self._buckets.items()
        )
        return max(waits, default=0)

    def _spend(self, costs: Mapping[str, int]) -> None:
        self._sent.update(costs)
        for kind, bucket in self._buckets.items():
            bucket.level -= min(costs[kind], bucket.limit)


def _reported_limit(headers: Mapping[str, str], kind: str) -> tuple[float, float, float] | None:
    """Return the limit, what remains of it, and how much comes back in a second."""
    # Anthropic's joint figure only restates its two others.
    for name in (_OPENAI,) if kind == "tokens" else (_OPENAI, _ANTHROPIC):
        try:
            limit = float(headers[name.format(field="limit", kind=kind)])
            remaining = float(headers[name.format(field="remaining", kind=kind)])
        except (KeyError, ValueError):
            continue
        if 0 < limit < math.inf and 0 <= remaining <= limit:  # some servers say -1
            reset = _duration(headers.get(name.format(field="reset", kind=kind), ""))
            used = limit - remaining
            return limit, remaining, used / reset if used and reset else limit / _USUAL_WINDOW
    return None


def _duration(text: str) -> float | None:
    """Read a duration such as `12ms` or `6m0s`. A date is too coarse to give a rate."""
    if _DURATION.sub("", text):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))
    return seconds if seconds <= _SECONDS["d"] else None

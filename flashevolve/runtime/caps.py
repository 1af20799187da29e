"""Holds a run to its caps on tokens and cost, by the server's count.

Each request reserves the most that it can be billed: its own prompt, and a reply that is bounded
by `max_tokens`. It waits until that fits beside the others. Near the cap requests go one at a
time, and the search ends at the first that does not fit alone. No request but the seed's may use
the reserve for the held-out rows, and only a validation's may use that for the last validation.

A request that is sent and never recorded, because it was cancelled, timed out or lost in a crash,
counts at its likely size. So that a crash cannot hide any, the log is kept just ahead of the total.
That much is done without a cap too.
"""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import trio

from flashevolve import events as ev
from flashevolve._util.text import money
from flashevolve.backend import Backend, Reply, Request
from flashevolve.budget import PRICE_MARGIN, Usage
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import SEED_ITEM, Live
from flashevolve.models.model import Model
from flashevolve.models.usage import estimated_tokens, price_of

_RECENT_REPLIES = 64
_FRAMING = 200  # tokens that a chat template may add, which say nothing about the text's density
_MOST_PER_ESTIMATE = 4  # an estimate is a quarter of the bytes, and no token is under a byte
_LONG_PROMPT = 30_000  # tokens, past which some models cost more


class Forecast:
    """Learns how one model's server counts prompts, and how long its replies are at each stage."""

    def __init__(self, model: Model) -> None:
        self._model, self._usual_price = model, price_of(model)
        self._writes_cache = False
        self._prompts: dict[int, tuple[int, int]] = {}  # estimated and billed, by order of size
        self._replies = defaultdict[str, deque[int]](lambda: deque(maxlen=_RECENT_REPLIES))
        self.last: dict[str, Usage] = {}  # what the latest request took, by stage
        self.refused_bound = math.inf  # the model cannot write this much, so it need not be told

    @property
    def is_priced(self) -> bool:
        return self._usual_price is not None

    @property
    def has_replied(self) -> bool:
        return bool(self.last)

    def learn(self, stage: str, estimate: int, reply: Reply) -> None:
        self._prompts[estimate.bit_length()] = estimate, reply.prompt_tokens
        self._replies[stage].append(reply.completion_tokens)
        self._writes_cache |= reply.cache_write_tokens > 0

    def recall(self, stage: str, length: int | None) -> None:
        """Start a stage's replies from one that was recorded before a resume."""
        if length is not None and not self._replies[stage]:
            self._replies[stage].append(length)

    def prompt(self, estimate: int) -> tuple[int, int]:
        """Return the tokens that a prompt of this estimated size is likely to be, and at most."""
        likely = float(estimate)
        if self._prompts:
            nearest = min(self._prompts, key=lambda order: abs(order - estimate.bit_length()))
            known, billed = self._prompts[nearest]
            slope = min(_MOST_PER_ESTIMATE, (billed + _FRAMING) / (known + _FRAMING))
            likely = billed + (estimate - known) * slope
            if estimate < known:
                likely = max(likely, billed * estimate / known)
        return math.ceil(likely), math.ceil(max(1.25 * likely, _MOST_PER_ESTIMATE * estimate))

    def reply(self, stage: str) -> tuple[int, int] | None:
        """Return the likely and the longest length of a stage's replies, if it has had any.

        Long replies stay in flight longer, so the likely length is the mean weighted by length.
        """
        if not (lengths := self._replies[stage]):
            return None
        return sum([each * each for each in lengths]) // max(1, sum(lengths)), max(lengths)

    def usage(self, prompt: int, reply: int) -> Usage:
        prompt_price, reply_price = self._prices(prompt)
        return Usage(prompt + reply, prompt * prompt_price + reply * reply_price)

    def reply_room(self, left: Usage, prompt: int) -> float:
        """Return how many tokens of reply fit in what is left, after the prompt."""
        prompt_price, reply_price = self._prices(prompt)
        money = left.cost - prompt * prompt_price
        affordable = money / reply_price if reply_price else math.copysign(math.inf, money)
        return min(left.tokens - prompt, affordable)

    def _prices(self, prompt: int) -> tuple[float, float]:
        """Return the most that one token of the prompt, and one of its reply, may cost."""
        price = self._usual_price if prompt < _LONG_PROMPT else price_of(self._model, prompt)
        if price is None:
            return 0, 0
        dearest = max(price.input, price.cache_write * self._writes_cache)
        return dearest / 1e6, max(price.output, price.reasoning) / 1e6


GROWTH = 4
"""A reply's bound is this many times the longest so far, or the bound that just cut it off."""

_FIRST_BOUND = 1 / 16, 8192  # before a stage's first reply: a share of what is left, and at most
_LEAST_BOUND = 1 / 64, 2048  # likewise, after it
_OWN_BOUND = 1 / 8  # a request keeps its own `max_tokens` up to this share of what is left
_SHORTEST_REPLY, _PROMPT_ERROR = 16, 16  # tokens
_MOST_AT_RISK = 0.2  # of a cap, likely to be lost in one crash
_ESTIMATE_MARGIN = 0.25  # counted on top of usage that a server did not report
_HEADROOM = 1.25  # the log is told of more than is in flight, so that it is told seldom
_TOLERANCE = (
    0.01  # of a cap or else of the bill, by which the log may overstate without being corrected
)


class OverCap(Exception):
    """A request does not fit in what is left. `mostly_spent` is whether half the cap is gone."""

    def __init__(self, reason: str, detail: str, *, mostly_spent: bool) -> None:
        super().__init__(detail)
        self.reason, self.detail, self.mostly_spent = reason, detail, mostly_spent


class Asked(NamedTuple):
    """A request that wants its share. `least_reply` is the lowest bound that it can be given."""

    forecast: Forecast
    live: Live
    backend: Backend
    request: Request
    least_reply: int = 0


@attrs.define
class Reservation:
    """One request's share of the caps. `bound` is the `max_tokens` that the caps put on it."""

    forecast: Forecast
    stage: str
    estimate: int
    bound: int | None
    likely: Usage
    most: Usage
    is_guess: bool = False  # its stage had had no reply yet
    is_retry: bool = False
    can_bound: bool = True
    in_flight: bool = False

    def if_lost(self) -> Usage:
        """Return what it counts for without a reply, using any replies that have come since."""
        if not self.is_guess or (seen := self.forecast.reply(self.stage)) is None:
            return self.likely
        informed = self.forecast.usage(self.forecast.prompt(self.estimate)[0], seen[1])
        return informed if informed.fits_in(self.likely) else self.likely

    def cut_off(self, reply: Reply) -> bool:
        """Say whether the bound cut this reply off, and not a limit of the model's own."""
        if self.bound is None or reply.finish != "length":
            return False
        if reply.estimated and self.is_retry:  # with no count to go by, one more try must do
            return False
        return self.bound <= 2 * reply.completion_tokens <= 4 * self.bound


class Caps:
    """Shares what is left of a run's tokens and money among its requests, in order of arrival."""

    def __init__(self, ledger: Ledger, submit: Callable[[ev.Event], None]) -> None:
        state = self._state = ledger.state
        self._validation, self._submit, self._cap = (
            ledger.plan.validation,
            submit,
            state.budget.usage,
        )
        self._is_capped = state.budget.caps_usage
        self._most_at_risk = self._cap * _MOST_AT_RISK
        self.limits_cost = state.budget.cost is not None
        self._lost = self._logged = state.unrecorded
        self._floor = Usage()  # the total below which the log overstates too much
        self._held = 0
        self._most = self._likely = self._in_flight = Usage()
        self._never_served: set[Forecast] = set()
        self._turn, self._freed = trio.StrictFIFOLock(), trio.Event()

    async def reserve(self, asked: Asked, cut_at: int) -> Reservation:
        """Wait for room, or raise `OverCap`. `cut_at` is the bound that cut its last reply off."""
        if not self._is_capped:
            await trio.lowlevel.checkpoint()
            return self._unbounded(asked)
        estimate = estimated_tokens(asked.request)
        async with self._turn:
            while not (found := self._fit(asked, estimate, cut_at)):
                self._freed = trio.Event()
                await self._freed.wait()
            if getattr(asked.backend, "ignores_max_tokens", False):
                found.bound, found.can_bound = None, False
            self._held += 1
            self._most, self._likely = self._most + found.most, self._likely + found.likely
            return found

    def _unbounded(self, asked: Asked) -> Reservation:
        """Put a request at the size of its stage's last, which is enough to report a loss."""
        forecast, stage = asked.forecast, asked.live.item.stage
        likely = forecast.last.get(stage) or forecast.usage(estimated_tokens(asked.request), 0)
        self._held += 1
        return Reservation(forecast, stage, 0, None, likely, likely)

    def release(self, reservation: Reservation, reply: Reply | None) -> None:
        """Give a reservation back, once its reply has been recorded."""
        forecast = reservation.forecast
        if reply is not None:
            usage = forecast.usage(reply.prompt_tokens, reply.completion_tokens)
            forecast.last[reservation.stage] = usage
            if self._is_capped:
                forecast.learn(reservation.stage, reservation.estimate, reply)
                if reply.estimated and reservation.can_bound:  # a function has no server to bill it
                    self._lost += usage * _ESTIMATE_MARGIN
        self._arrived(reservation)
        self._held -= 1
        if not self._held:  # so that rounding errors do not add up
            self._most = self._likely = self._in_flight = Usage()
        elif self._is_capped:
            self._most -= reservation.most
            self._likely -= reservation.likely
        self._keep_log_ahead()
        self._freed.set()

    @contextlib.contextmanager
    def attempt(self, reservation: Reservation) -> Iterator[None]:
        """Count one attempt as in flight. One that is given up may be billed; an error is not."""
        reservation.in_flight, self._in_flight = True, self._in_flight + reservation.likely
        self._keep_log_ahead()
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) and reservation.forecast not in self._never_served:
                self._lost += reservation.if_lost()
            self._arrived(reservation)
            raise

    def unavailable(self, forecast: Forecast) -> None:
        """Note that a model is failing. If it has never replied, its other requests are free."""
        if not forecast.has_replied:
            self._never_served.add(forecast)

    def correct_log(self) -> None:
        """Log the exact total, if nothing is in flight."""
        logged = self._state.unrecorded, self._state.in_flight
        if not self._held and logged != (self._lost, Usage()):
            self._log(Usage())

    def _arrived(self, reservation: Reservation) -> None:
        if reservation.in_flight:
            reservation.in_flight, self._in_flight = False, self._in_flight - reservation.likely

    def _keep_log_ahead(self) -> None:
        total = self._lost + self._in_flight
        if not (self._floor.fits_in(total) and total.fits_in(self._logged)):
            self._log(self._in_flight * _HEADROOM)

    def _log(self, in_flight: Usage) -> None:
        self._logged = self._lost + in_flight
        scale = self._cap if self._is_capped else Usage(self._state.spend.tokens, math.inf)
        self._floor = self._lost + in_flight * (1 / _HEADROOM**2) - scale * _TOLERANCE
        if not self._state.stopped:
            in_flight = Usage(math.ceil(in_flight.tokens), in_flight.cost)
            self._submit(ev.Unrecorded(self._lost, in_flight))

    def _left_for(self, live: Live) -> Usage:
        """Return what the caps leave to an item's requests."""
        state = self._state
        left = state.usage_left + state.unrecorded - self._lost
        if live.item.id == SEED_ITEM:
            return left
        calls = 0
        if live.item.stage != (name := self._validation.name):
            calls = self._validation.cost
            calls += sum(each.reserved for each in state.live.values() if each.item.stage == name)
        return left - state.kept_for_held_out - state.call_price.recent * (PRICE_MARGIN * calls)

    def _fit(self, asked: Asked, estimate: int, cut_at: int) -> Reservation | None:
        """Return a reservation that fits now, or None if the request has to wait for others."""
        forecast, stage, left = asked.forecast, asked.live.item.stage, self._left_for(asked.live)
        own = asked.request.max_tokens or getattr(asked.backend, "default_max_tokens", None)
        shortest = max(_SHORTEST_REPLY, asked.least_reply)
        prompt, most_prompt = forecast.prompt(estimate)
        room, seen = forecast.reply_room(left, prompt), forecast.reply(stage)
        usual, longest = seen or (0, 0)
        share, limit = _LEAST_BOUND if seen else _FIRST_BOUND
        bound = int(max(GROWTH * max(longest, cut_at), min(room * share, limit), shortest))
        if own and own <= max(bound, room * _OWN_BOUND):
            bound = own
        if not self._held:
            # This bound may be all that holds the cap, and the prompt's size is only an estimate.
            padded = prompt + max(_PROMPT_ERROR, prompt // 10)
            room = forecast.reply_room(left, padded)
            if room < (needed := min(bound, max(usual, 2 * cut_at, shortest))):
                raise self._over_cap(forecast.usage(padded, needed), left)
            bound = int(min(bound, room))
        likely = forecast.usage(prompt, bound if cut_at or not seen else usual)
        most = forecast.usage(most_prompt, max(bound, longest))
        if self._held and not (
            (self._most + most).fits_in(left)
            and (self._likely + likely).fits_in(self._most_at_risk)
        ):
            return None
        # A bound that the model is known to refuse is tried again only when the cap is near.
        is_needless = room == math.inf or forecast.refused_bound / 2 < bound < room * _OWN_BOUND
        sent = None if bound == own or is_needless else bound
        return Reservation(forecast, stage, estimate, sent, likely, most, not seen, bool(cut_at))

    def _over_cap(self, needed: Usage, left: Usage) -> OverCap:
        if needed.tokens > left.tokens:
            reason, share = "max_tokens", left.tokens / self._cap.tokens
            amounts = f"{needed.tokens:,.0f} tokens, and {max(0, left.tokens):,.0f} are"
        else:
            reason, share = "max_cost", left.cost / self._cap.cost
            amounts = f"${money(needed.cost)}, and ${money(left.cost) if left.cost > 0 else 0} is"
        whose = "for the search" if self._state.outside.held_out_rows else "of the budget"
        detail = f"the next request takes about {amounts} left {whose}"
        return OverCap(reason, detail, mostly_spent=share <= 0.5)

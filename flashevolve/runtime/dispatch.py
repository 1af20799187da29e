"""Makes the calls of a live run that are not on the tape, and records their outcomes."""

import collections
import contextlib
import functools
import re
import zlib
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, NoReturn, Protocol, TypeVar

import attrs
import trio

from flashevolve import bad_replies
from flashevolve import events as ev
from flashevolve._util.diagnostics import announce, describe_error, is_thread_refusal, logger
from flashevolve.backend import Backend, Reply, Request
from flashevolve.context import model_request, succeeded
from flashevolve.errors import ConfigError, RefusalCause, RequestRefused, StageFailed
from flashevolve.items import Item
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import SEED_ITEM, Live, State
from flashevolve.models.gate import Gate, gate_for
from flashevolve.models.model import Model, connect, request_for
from flashevolve.models.usage import Forwarder, cost_of, price_for
from flashevolve.runtime.attempt import Attempt
from flashevolve.runtime.caps import Asked, Caps, Forecast, OverCap, Reservation
from flashevolve.runtime.job import Job
from flashevolve.runtime.spans import Spans
from flashevolve.usercode import RunCode, open_channel
from flashevolve.values import Json, plain

_users = trio.lowlevel.RunVar[collections.Counter[int] | None]("flashevolve backend users")


@attrs.frozen
class Connection:
    """One role's way to its model. A forwarder has a forecast for each model that it reaches."""

    model: Model
    backend: Backend
    gate: Gate
    forecasts: dict[str, Forecast] = attrs.Factory(dict)
    _forwarder: Forwarder | None = attrs.field(init=False)

    @_forwarder.default
    def _as_forwarder(self) -> Forwarder | None:
        return self.backend if isinstance(self.backend, Forwarder) else None

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Put the model's limits on its account, and keep its backend open."""
        model = self.model
        concurrency = model.concurrency or getattr(self.backend, "default_concurrency", None)
        with self.gate.limited_to(concurrency, model.requests_per_minute, model.tokens_per_minute):
            async with _in_use(self.backend):
                yield

    def priced_as(self, request: Request) -> Model:
        """Return the model whose prices apply to a request."""
        if self._forwarder is None:
            return self.model
        if (billed := self._forwarder.billed_as(request)) is None:
            return attrs.evolve(self.model, price=(0, 0))
        return attrs.evolve(billed, price=self.model.price)

    def least_reply(self, request: Request) -> int:
        return self._forwarder.least_reply_tokens(request) if self._forwarder else 0

    def forecast(self, request: Request) -> Forecast:
        model = self.priced_as(request)
        name = "" if model is self.model else f"{model.source} {model.extra}"
        if name not in self.forecasts:
            self.forecasts[name] = Forecast(model)
        return self.forecasts[name]


def connections_for(job: Job) -> dict[str, Connection]:
    connections = {}
    for role, model in job.models.items():
        backend = connect(model)
        connections[role] = Connection(model, backend, gate_for(backend))
    return connections


@contextlib.asynccontextmanager
async def _in_use(backend: Backend) -> AsyncIterator[None]:
    """Open a backend, and close it when the last run that shares it has left."""
    users = _users.get(None)
    if users is None:
        _users.set(users := collections.Counter())
    users[id(backend)] += 1
    try:
        await backend.open()
        yield
    finally:
        users[id(backend)] -= 1
        if not users[id(backend)]:
            del users[id(backend)]
            with trio.move_on_after(1) as scope:
                scope.shield = True
                await backend.aclose()


_MAX_UNANSWERED_ITEMS = 20
_ADVICE = "Put that right, for example with another model or a higher token limit, and resume."


class ReplyMonitor:
    """Watches one session's calls, and warns once for each cause and role. The result counts all.

    It also says once if one of `metered_roles` reports no usage.
    """

    def __init__(self, metered_roles: set[str]) -> None:
        self._metered_roles = metered_roles
        self._warned: set[tuple[str, str | None]] = set()
        self._unanswered: set[int] = set()  # the items that have asked since the last answer

    def notice(self, event: ev.Event) -> str | None:
        """Take in a recorded event, and return why the run should stop, if it should."""
        if not isinstance(event, ev.ModelCalled):
            return None
        if event.reply and event.reply.estimated and event.request["model"] in self._metered_roles:
            self._metered_roles.remove(role := event.request["model"])
            announce(
                f"the {role} model does not report all its token usage, so tokens and cost are "
                "estimated from the length of the text"
            )
        if cause := bad_replies.cause_of(event):
            self.warn(cause, event.request["model"], bad_replies.describe(event))
        if cause and bad_replies.lacks_answer(event):
            self._unanswered.add(event.item)
        elif self._unanswered and not event.key.endswith(bad_replies.PROBE):
            self._unanswered.clear()
        if len(self._unanswered) < _MAX_UNANSWERED_ITEMS:
            return None
        return f"no model gave an answer for {len(self._unanswered)} items in a row. {_why(event)}"

    def warn(self, cause: ev.BadReplyCause, role: str | None, example: str) -> None:
        if (cause, role) not in self._warned:
            self._warned.add((cause, role))
            bad_replies.warn(cause, role, example)


def unanswered_seed(live: Live, ended: ev.Ended) -> str | None:
    """Say so if the seed scored nothing because one of its models never gave an answer."""
    commit = ended.commit if isinstance(ended, ev.Finished) else None
    if ended.item != SEED_ITEM or commit is None or any(commit.scores.values()):
        return None
    if (call := bad_replies.first_if_all(live.tape.values(), bad_replies.lacks_answer)) is None:
        return None
    return f"the {call.request['model']} model gave no answer on any row. {_why(call)}"


def must_wait_for_seed(state: State, attempt: Attempt) -> bool:
    """Say whether an item got no usable answer from a model while the seed is still being scored.

    If the seed gets none either, the run stops, and such an item should start again with it.
    """
    seed, live = state.live.get(SEED_ITEM), attempt.live
    if seed is None or seed is live or not seed.running:
        return False
    unanswered = bad_replies.first_if_all(live.tape.values(), bad_replies.lacks_answer)
    return bool(unanswered or attempt.unreadable_model())


def _why(call: ev.ModelCalled) -> str:
    cause = (bad_replies.cause_of(call) or "empty").replace("_", " ")
    return f"One reply was {cause}: {bad_replies.describe(call).rstrip('.')}. {_ADVICE}"


C = TypeVar("C", bound=ev.Call)

_GIVE_PRICE = "give --price IN,OUT, or Model(price=...), and resume"
_BLAMES_THE_BOUND = re.compile(r"max_?\w*tokens|in the completion|output tokens", re.IGNORECASE)


_NO_SPAN = contextlib.nullcontext(lambda _: None)


class CallsInFlight:
    """The calls that a run has under way. Once `draining`, it makes no more."""

    def __init__(self) -> None:
        self.draining = False
        self.drained = trio.Event()
        self.since: dict[object, float] = {}

    def drain(self) -> None:
        self.draining = True
        if not self.since:
            self.drained.set()

    def finish(self, ticket: object) -> None:
        self.since.pop(ticket, None)
        if self.draining:
            self.drain()


class LiveRun(Protocol):
    """What an attempt needs of the session that runs it."""

    ledger: Ledger
    connections: dict[str, Connection]
    calls: CallsInFlight
    caps: Caps
    metered: set[str]
    reply_lengths: Mapping[str, int]  # by role, as an earlier run measured them
    earlier_reply: Callable[[Json], ev.ModelCalled | None] | None
    replies: ReplyMonitor
    keeps_details: bool
    spans: Spans | None

    def submit(self, cause: ev.Event) -> None: ...
    def stop(self, reason: str, detail: str, cause: BaseException) -> None: ...
    def drain(self, reason: str, detail: str) -> None: ...
    def close(self, reason: str, detail: str, item: Item) -> None: ...
    def room_for(self, function: Any) -> contextlib.AbstractAsyncContextManager[RunCode]: ...


class LiveAttempt(Attempt):
    def __init__(self, session: LiveRun, live: Live) -> None:
        super().__init__(session.ledger, live)
        self._session, self._calls = session, session.calls
        self._fatal: dict[str, ev.Failure] = {}  # by the call whose request met it
        self._claimed = 0  # metric calls on their way to the gate, or past it
        self._from_log = 0  # calls that were paid for before

    async def run(self) -> ev.Ended:
        if self._session.spans is None:
            return await super().run()
        with self._session.spans.stage(self.live.item) as end_span:
            ended = await super().run()
            end_span(ended, self.error, self._from_log)
            return ended

    def report(self, bad: ev.BadReply, call: ev.Call | None, *, unreadable: bool) -> None:
        super().report(bad, call, unreadable=unreadable)
        role = call.request["model"] if isinstance(call, ev.ModelCalled) else None
        self._session.replies.warn(bad.cause, role, bad.detail)

    def add_detail(self, detail: Json) -> None:
        if self._session.keeps_details:
            self.details.append(plain(detail))

    def recall(self, kind: type[C], key: str, request: Json) -> C | None:
        recorded = self.live.tape.get(key)
        if isinstance(recorded, kind) and recorded.request == request:
            self._from_log += 1
            return recorded
        if recorded is not None:
            logger().warning("the stage's code has changed", item=self.item_id, key=key)
        return None

    def command(self, effect: ev.Effect) -> None:
        if self.live.tape.get(effect.key) != effect:
            self._session.submit(effect)

    def next_delivery(self, key: str, undelivered: Collection[int]) -> int | None:
        recorded = self.live.tape.get(key)
        branch = recorded.branch if isinstance(recorded, ev.Delivered) else None
        return branch if branch in undelivered else None

    async def call_model(self, key: str, request: Json, *, charge: int) -> ev.ModelCalled:
        return await self._call_model(key, request, charge) or await trio.sleep_forever()

    async def _call_model(self, key: str, request: Json, charge: int) -> ev.ModelCalled | None:
        """Send a request and record its outcome, or return None if the run is stopping."""
        role = request["model"]
        if failure := self._overdrawn(charge) or self._unknown(role):
            return self._record(ev.ModelCalled(self.item_id, key, request, failure=failure))
        if (find := self._session.earlier_reply) and (earlier := find(request)):
            asked, saved = (self.item_id, key, request), earlier.price.cost
            call = ev.ModelCalled(*asked, earlier.reply, saved=saved, reused=True, charge=charge)
            self._record(call)
            self._from_log += 1
            await trio.lowlevel.checkpoint()
            return call
        model, seed = self._session.connections[role].model, f"{self.name}/{key}".encode()
        bulk = self.stage is self.plan.validation
        sent = request_for(model, request, seed=zlib.crc32(seed), bulk=bulk, run=id(self.run_key))
        with self._claim(charge):
            if role in self._session.metered:
                return await self._send_within(self._session.caps, key, request, charge, sent)
            await trio.lowlevel.checkpoint()
            return await self._send(key, request, charge, sent, None)

    async def _send_within(
        self, caps: Caps, key: str, request: Json, charge: int, sent: Request
    ) -> ev.ModelCalled | None:
        """Send a request when the caps have room, and again with more if they cut its reply off."""
        role, cut_at = request["model"], 0
        connection = self._session.connections[role]
        backend, forecast = connection.backend, connection.forecast(sent)
        last = self._state.reply_lengths.get((role, self.stage.name))
        forecast.recall(self.stage.name, last or self._session.reply_lengths.get(role))
        if caps.limits_cost and not forecast.is_priced:
            source = connection.priced_as(sent).source
            await self._suspend(role, ConfigError(f"no price is known for {source}; {_GIVE_PRICE}"))
        while not self._calls.draining:
            try:
                asked = Asked(forecast, self.live, backend, sent, connection.least_reply(sent))
                reservation = await caps.reserve(asked, cut_at)
            except OverCap as over:
                is_outsize = not over.mostly_spent and forecast.reply(self.stage.name)
                if not is_outsize or SEED_ITEM in self._state.live or self._calls.draining:
                    self._session.close(over.reason, over.detail, self.live.item)
                    break
                # One huge request must not end a run that could spend the rest on others.
                cause: RefusalCause = "over_budget" if charge else "too_long"
                failure = ev.Failure("refused", f"not sent: {over.detail}", cause)
                return self._record(
                    ev.ModelCalled(self.item_id, key, request, failure=failure, charge=charge)
                )
            call = None
            try:
                call = await self._send(key, request, charge, sent, reservation)
            finally:
                caps.release(reservation, call.reply if call else None)
            if call is None or call.key == key:
                return call
            cut_at = reservation.bound or 0
        return None

    async def _send(
        self, key: str, request: Json, charge: int, sent: Request, reservation: Reservation | None
    ) -> ev.ModelCalled | None:
        role = request["model"]
        connection, bounded = self._session.connections[role], sent
        if reservation and reservation.bound is not None:
            bounded = attrs.evolve(sent, max_tokens=reservation.bound)
        timeout = connection.model.timeout
        async with connection.gate.slot(connection.backend, bounded, timeout) as settle:
            if self._calls.draining:
                return None
            with self._in_flight(key, charge) as seconds, self._span(role, bounded) as end_span:
                try:
                    reply, retries = await self._ask(key, role, sent, bounded, reservation)
                    settle(reply)
                    outcome = {**self._priced(role, sent, reply), "retries": retries}
                    if reservation and reservation.cut_off(reply):
                        key, charge = key + bad_replies.CUT, 0
                except RequestRefused as error:
                    details = error.cause, error.status, error.body
                    outcome = {"failure": ev.Failure("refused", describe_error(error), *details)}
                except Exception as error:
                    end_span(error)
                    await self._suspend(role, error)
                outcome.update(charge=charge, seconds=seconds())
                call = self._record(ev.ModelCalled(self.item_id, key, request, **outcome))
                end_span(call)
                return call

    def _span(
        self, role: str, sent: Request
    ) -> contextlib.AbstractContextManager[Callable[[ev.ModelCalled | Exception], None]]:
        if (spans := self._session.spans) is None:
            return _NO_SPAN
        connection = self._session.connections[role]
        return spans.call(role, connection.priced_as(sent), connection.backend.endpoint, sent)

    async def _ask(
        self, key: str, role: str, sent: Request, bounded: Request, reservation: Reservation | None
    ) -> tuple[Reply, int]:
        connection = self._session.connections[role]
        model, backend, gate = connection.model, connection.backend, connection.gate
        probed, caps = functools.partial(self._probed, key, role), self._session.caps
        if reservation is None:
            return await gate.send(backend, sent, model.timeout, probed)
        metered = functools.partial(caps.attempt, reservation)
        if (bound := reservation.bound) is not None:
            try:
                return await gate.send(backend, bounded, model.timeout, probed, metered)
            except RequestRefused as error:
                if not _BLAMES_THE_BOUND.search(str(error)):
                    raise
        # If the bound is more than the model can write, the reservation holds without it.
        reservation.bound = None
        answer = await gate.send(backend, sent, model.timeout, probed, metered)
        reservation.forecast.refused_bound = bound or reservation.forecast.refused_bound
        return answer

    def _priced(self, role: str, sent: Request, reply: Reply) -> dict[str, Any]:
        model = self._session.connections[role].priced_as(sent)
        price, caps = price_for(model, reply), self._session.caps
        if caps.limits_cost and cost_of(model, reply) is None:
            used = ", ".join(f"{k} {v}" for k, v in attrs.asdict(reply.extras).items() if v)
            why = f"no price is known for {model.source} with {used}"
            self._session.drain("error", f"the cap on cost cannot hold, since {why}; {_GIVE_PRICE}")
        if price is None:
            return {"reply": reply}
        return {"reply": reply, "cost": price.cost(reply), "saved": price.cache_saving(reply)}

    def _probed(self, key: str, role: str, probe: Request, reply: Reply) -> None:
        """Record a probe that was paid for, under a nested key that replay passes over."""
        asked = model_request(role, probe.messages, max_tokens=probe.max_tokens)
        key += bad_replies.PROBE
        call = ev.ModelCalled(self.item_id, key, asked, **self._priced(role, probe, reply))
        with self._span(role, probe) as end_span:
            end_span(self._record(call))

    async def call_code(
        self, key: str, request: Json, *, function: Any, args: Sequence[Any], charge: int
    ) -> ev.CodeCalled:
        if failure := self._overdrawn(charge):
            return self._record(ev.CodeCalled(self.item_id, key, request, failure=failure))
        with contextlib.ExitStack() as unrecorded:
            unrecorded.enter_context(self._claim(charge))
            async with self._session.room_for(function) as run_code:
                if not self._calls.draining:
                    seconds = unrecorded.enter_context(self._in_flight(key, charge))
                    async with open_channel(key, functools.partial(self._answer, key)):
                        outcome = await self._run(key, run_code(function, *args))
                        outcome.update(charge=charge, seconds=seconds())
                        unrecorded.close()  # now, or it counts twice while the channel closes
                        return self._record(ev.CodeCalled(self.item_id, key, request, **outcome))
        return await trio.sleep_forever()

    async def _answer(self, enclosing: str, key: str, request: Json) -> Reply:
        call = self.recall(ev.ModelCalled, key, request) or await self._call_model(key, request, 0)
        if call is None:  # the enclosing call cannot finish, so the stop must not wait for it
            self._calls.finish((self, enclosing))
            await trio.sleep_forever()
        if call.failure and call.failure.kind == "fatal":
            self._fatal[enclosing] = call.failure
        reply = succeeded(call).reply
        assert reply is not None
        return reply

    async def _run(self, key: str, running: Awaitable[Any]) -> dict[str, Any]:
        try:
            outcome = {"value": plain(await running)}
        except Exception as error:
            self.error = error
            fatal = (isinstance(error, StageFailed) and error.fatal) or is_thread_refusal(error)
            outcome = {"failure": ev.Failure("fatal" if fatal else "raised", describe_error(error))}
        # Code that swallows every error must not turn a fault of the job into a score.
        return {"failure": self._fatal.pop(key)} if key in self._fatal else outcome

    def _record(self, call: C) -> C:
        """Log a finished call without yielding, so that cancellation cannot lose it."""
        self._session.submit(call)
        return call

    async def _suspend(self, role: str, error: Exception) -> NoReturn:
        for forecast in self._session.connections[role].forecasts.values():
            self._session.caps.unavailable(forecast)
        self._session.stop("error", f"the {role} model failed: {describe_error(error)}", error)
        await trio.sleep_forever()

    def _unknown(self, role: str) -> ev.Failure | None:
        if role in self._session.connections:
            return None
        return ev.Failure(
            "fatal", f"the job has no model for the role {role!r}; add it to `models`"
        )

    def _overdrawn(self, charge: int) -> ev.Failure | None:
        if not charge or self._claimed + self.abandoned + charge <= self.live.reserved:
            return None
        return ev.Failure(
            "fatal",
            f"stage {self.stage.name} makes more than the {self.stage.cost} metric calls that it "
            "declares. Raise its Stage(cost=...).",
        )

    @contextlib.contextmanager
    def _claim(self, charge: int) -> Iterator[None]:
        self._claimed += charge
        try:
            yield
        finally:
            self._claimed -= charge

    @contextlib.contextmanager
    def _in_flight(self, key: str, charge: int) -> Iterator[Callable[[], float]]:
        calls, ticket = self._calls, (self, key)
        since = calls.since[ticket] = trio.current_time()
        try:
            yield lambda: round(trio.current_time() - since, 3)
        except trio.Cancelled:
            self.abandoned += charge
            raise
        finally:
            calls.finish(ticket)

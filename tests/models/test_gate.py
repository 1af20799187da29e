"""The gate, on a virtual clock."""

import attrs
import pytest
import trio

from flashevolve import Reply, Request
from flashevolve.errors import ModelUnavailable, RequestRefused, TransientError
from flashevolve.models.gate import Gate


@attrs.define
class Scripted:
    script: object
    times: list = attrs.Factory(list)

    async def complete(self, request):
        self.times.append(trio.current_time())
        return await self.script(request.messages[0]["content"], len(self.times))


async def fine(text, attempt):
    await trio.sleep(1)
    return Reply(text)


def failing(error, times=float("inf")):
    async def script(text, attempt):
        if attempt <= times:
            raise error
        return Reply(text)

    return Scripted(script)


async def send(gate, backend, text="x", *, timeout=1200):
    request = Request(({"role": "user", "content": text},))
    async with gate.slot(backend, request, timeout):
        return await gate.send(backend, request, timeout)


async def keep_sending(gate):
    while True:
        await send(gate, Scripted(fine))


async def order_served(arrivals, *, blocked_for):
    gate, served = Gate("test"), []

    async def arrive(name, at, bulk):
        await trio.sleep(at)
        async with gate.slot(None, Request((), bulk=bulk), 60):
            served.append(name)

    with gate.limited_to(1):
        async with trio.open_nursery() as nursery, gate.slot(None, Request(()), 60):
            for arrival in arrivals:
                nursery.start_soon(arrive, *arrival)
            await trio.sleep(blocked_for)
    return served


async def test_short_requests_go_first_until_a_bulk_one_has_aged(autojump_clock):
    arrivals = [("bulk", 1, True), ("soon", 2, False), ("later", 29, False), ("late", 32, False)]
    assert await order_served(arrivals, blocked_for=40) == ["soon", "later", "bulk", "late"]


async def test_cancelled_requests_give_their_places_back(autojump_clock):
    gate = Gate("test")
    with gate.limited_to(2):
        with trio.move_on_after(0.5):
            async with trio.open_nursery() as nursery:
                for _ in range(10):
                    nursery.start_soon(send, gate, Scripted(fine))
        backend = Scripted(fine)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(send, gate, backend)
    assert backend.times == [0.5, 0.5, 1.5, 1.5]


async def test_a_fixed_limit_ends_with_its_run(autojump_clock):
    gate = Gate("test")
    found = gate.limit
    with gate.limited_to(500):
        with gate.limited_to(1):
            assert gate.limit == 1
        assert gate.limit == 500
    assert gate.limit == found


async def test_retries_back_off(autojump_clock):
    backend = failing(TransientError("reset"), times=5)
    _, retries = await send(Gate("test"), backend)
    waits = [
        after - before for before, after in zip(backend.times, backend.times[1:], strict=False)
    ]
    assert retries == 5
    assert waits == sorted(waits)


async def test_retry_after_is_obeyed_past_the_usual_attempts(autojump_clock):
    backend = failing(TransientError("429", retry_after=20, overloaded=True), times=12)
    await send(Gate("test"), backend)
    assert all(20 <= b - a <= 30 for a, b in zip(backend.times, backend.times[1:], strict=False))


async def test_a_wait_past_the_deadline_is_not_begun(autojump_clock):
    with pytest.raises(ModelUnavailable, match="asked to wait 86400 s"):
        await send(Gate("test"), failing(TransientError("429", retry_after=86400, overloaded=True)))
    assert trio.current_time() == 0


@pytest.mark.parametrize("error", [RequestRefused("too long"), ModelUnavailable("wrong key")])
async def test_lasting_errors_are_not_retried(error, autojump_clock):
    backend = failing(error)
    with pytest.raises(type(error)):
        await send(Gate("test"), backend)
    assert len(backend.times) == 1


async def test_a_silent_server_meets_one_deadline(autojump_clock):
    backend = Scripted(lambda *_: trio.sleep_forever())
    with pytest.raises(ModelUnavailable, match="raise its timeout"):
        await send(Gate("test"), backend, timeout=100)
    assert trio.current_time() == pytest.approx(100)
    assert len(backend.times) == 3  # two attempts and a probe


@pytest.mark.parametrize(("has_worked", "least", "most"), [(False, 6, 13), (True, 60, 72)])
async def test_an_endpoint_that_has_worked_gets_more_patience(
    has_worked, least, most, autojump_clock
):
    gate = Gate("test")
    if has_worked:
        await send(gate, Scripted(fine))
    with pytest.raises(ModelUnavailable, match="reset"):
        await send(gate, failing(TransientError("reset")))
    assert least <= trio.current_time() <= most


def poisoned(error):
    async def script(text, attempt):
        if text != "x":
            return Reply(text)
        if error is None:
            await trio.sleep_forever()
        raise error

    return Scripted(script)


@pytest.mark.parametrize(
    "error", [TransientError("500"), TransientError("", overloaded=True), None]
)
async def test_one_poisoned_request_is_no_outage(error, nursery, autojump_clock):
    gate = Gate("test")
    nursery.start_soon(keep_sending, gate)
    with pytest.raises(RequestRefused, match="only this request"):
        await send(gate, poisoned(error), timeout=100)


@pytest.mark.parametrize("error", [TransientError("500"), None])
async def test_a_probe_tells_a_lone_poisoned_request_from_an_outage(error, autojump_clock):
    with pytest.raises(RequestRefused, match="only this request"):
        await send(Gate("test"), poisoned(error), timeout=100)


async def test_an_answered_probe_is_reported(autojump_clock):
    probes, request = [], Request(({"role": "user", "content": "x"},))
    with pytest.raises(RequestRefused):
        await Gate("test").send(poisoned(None), request, 100, lambda *pair: probes.append(pair))
    assert [reply.text for _, reply in probes] == ["Reply with OK."]


@pytest.mark.parametrize(("wait", "answered"), [(90, 91), (float("inf"), 101)])
async def test_waiting_for_the_backend_is_excused_up_to_a_limit(wait, answered, autojump_clock):
    class Restarting(Scripted):
        async def ready(self, request):
            await trio.sleep(wait)

    assert (await send(Gate("test"), Restarting(fine), timeout=100))[1] == 0
    assert trio.current_time() == answered


@pytest.mark.parametrize(
    "reply", ["text", None, Reply(None), Reply("x", "eos"), Reply("x", "stop", "7")]
)
async def test_a_reply_that_the_log_could_not_hold_is_refused(reply, autojump_clock):
    async def script(*_):
        return reply

    with pytest.raises(ModelUnavailable, match="it returned a"):
        await send(Gate("test"), Scripted(script))


async def test_unreported_usage_is_estimated(autojump_clock):
    reply, _ = await send(Gate("test"), Scripted(fine), "x" * 40)
    assert (reply.prompt_tokens, reply.completion_tokens) == (10, 10)


@pytest.mark.parametrize("suspended_in", ["the request", "the wait to retry"])
async def test_a_call_outlives_a_suspension_longer_than_its_deadline(autojump_clock, suspended_in):
    async def script(text, attempt):
        if attempt == 1 and suspended_in == "the wait to retry":
            raise TransientError("busy", retry_after=5)
        return await fine(text, attempt)

    async def suspend():
        await trio.sleep(0.5)
        autojump_clock.jump(3600)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(suspend)
        reply, _ = await send(Gate("test"), Scripted(script), timeout=60)
    assert reply.text == "x"

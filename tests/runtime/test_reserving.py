"""How single requests meet the caps on tokens and cost."""

import attrs
import pytest
import structlog
import trio
from toy import only

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.backend import Extras
from flashevolve.errors import ModelUnavailable, RequestRefused, RunFailed
from flashevolve.testing import simulate


@attrs.define
class Server:
    """Wants to write `length` tokens, and refuses a bound over `most`."""

    length: int = 10
    most: float = float("inf")
    before: object = None
    bounds: list = attrs.Factory(list)
    billed: int = 0
    flying: int = 0
    peak: int = 0
    endpoint = "server"

    async def open(self):
        pass

    async def aclose(self):
        pass

    async def complete(self, request):
        self.bounds.append(request.max_tokens)
        if (request.max_tokens or 0) > self.most:
            raise RequestRefused(f"max_tokens is too large: at most {self.most}")
        prompt = len(request.messages[0]["content"]) // 4
        length = min(self.length, request.max_tokens or self.length)
        self.billed, self.flying = self.billed + prompt + length, self.flying + 1
        self.peak = max(self.peak, self.flying)
        await (self.before(self) if self.before else trio.sleep(1))
        self.flying -= 1
        return fe.Reply("right", "stop" if length == self.length else "length", prompt, length)


@attrs.frozen(kw_only=True)
class Asking(fe.Workflow):
    """Scores each member on `rows` requests. Those of item number `huge` are very long."""

    rows: int = 1
    huge: int = -1
    last: int = 0

    def stages(self):
        return [fe.Stage(self.score, cost=self.rows)]

    def initial_state(self, pool):
        return 0

    def reduce(self, admitted, event, pool):
        return admitted + (isinstance(event, ev.Queued) and event.item.id > 0)

    def admit(self, admitted, opening):
        return fe.Work(artifact={"p": str(admitted)}) if admitted < self.last else None

    async def score(self, ctx, item):
        async def ask(branch, _):
            text = "word" * (50_000 if item.id == self.huge else 25)
            try:
                return (await branch.complete("task", text, metric_call=True)).finish == "stop"
            except RequestRefused:
                return False

        return fe.Commit(dict(enumerate(map(float, await ctx.map(ask, range(self.rows))))))


def job(server, tokens=100_000, *, cost=None, model=(), **fields):
    models = {"task": fe.Model(server, **dict(model))}
    budget = fe.Budget(tokens=tokens, cost=cost)
    return fe.Job(Asking(seed={"p": "seed"}, **fields), models, budget=budget)


def test_without_a_cap_no_bound_is_sent():
    run = simulate(job(server := Server(), None))
    assert server.bounds == [None] and not only(ev.Unrecorded, run)


def test_a_reply_that_the_bound_cuts_off_is_asked_for_again_and_both_are_paid():
    run = simulate(job(server := Server(length=9000)))
    assert server.bounds[0] < 9000 < server.bounds[1]
    assert (run.result.seed_score, run.result.bad_replies) == (1, {})
    assert (run.result.tokens, run.result.metric_calls) == (server.billed, 1)
    run.replay()


def test_the_users_own_limit_is_kept_and_its_cuts_are_counted():
    run = simulate(job(server := Server(length=9000), model={"max_tokens": 5000}))
    assert (server.bounds, run.result.bad_replies) == ([5000], {"cut_off": 1})


def test_a_bound_past_what_the_model_can_write_is_left_out():
    run = simulate(job(server := Server(most=500), last=3))
    assert [member.mean for member in run.result.pool.members] == [1] * 4
    assert server.bounds[-1] is None and len(server.bounds) < 8


def test_a_large_cap_does_not_hold_requests_back():
    simulate(job(server := Server(), 10_000_000, rows=200, model={"concurrency": 200}))
    assert server.peak == 200


def test_one_request_larger_than_the_cap_costs_only_its_row():
    result = simulate(job(server := Server(), 2000, huge=1, last=1000, max_live=1)).result
    assert (result.stop_reason, result.bad_replies) == ("max_tokens", {"oversize": 1})
    assert 1900 < server.billed <= 2000


def test_a_seed_that_does_not_fit_waits_for_a_larger_cap():
    run = simulate(job(server := Server(), 2000, huge=0))
    assert (run.result.stop_reason, server.billed) == ("max_tokens", 0)
    assert "takes about 55,0" in run.result.detail
    assert simulate(job(server, huge=0), resume=run.log).result.seed_score == 1


def test_under_a_cap_nothing_competes_with_the_seed():
    run = simulate(job(Server(), 2000, rows=9, last=3))
    items = [call.item for call in only(ev.ModelCalled, run)]
    assert items[:9] == [0] * 9 and len(items) == 36


def test_an_attempt_that_timed_out_counts_against_the_cap():
    def stall_the_second(server):
        return trio.sleep(1e6 if len(server.bounds) == 2 else 1)

    result = simulate(job(server := Server(before=stall_the_second), last=2)).result
    assert result.tokens + result.unrecorded_tokens == server.billed > result.tokens


def test_a_wrong_key_takes_nothing_from_the_cap():
    async def refuse(server):
        await trio.sleep(len(server.bounds))
        raise ModelUnavailable("wrong key")

    result = simulate(job(Server(before=refuse), rows=9)).result
    assert (result.stop_reason, result.unrecorded_tokens) == ("error", 0)


@pytest.mark.parametrize(("name", "stop"), [("openai/gpt-6-luna", "finished"), ("x/y", "error")])
def test_a_forwarded_request_is_priced_as_its_own_model(name, stop, monkeypatch):
    monkeypatch.setattr(Server, "billed_as", lambda *_: fe.Model(name), raising=False)
    monkeypatch.setattr(Server, "least_reply_tokens", lambda *_: 0, raising=False)

    async def main():
        async with trio.open_nursery() as nursery:
            run = await fe.start(nursery, job(Server(), None, cost=5))
            async for _ in run.events():
                pass
            return run.result()

    result = trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert result.stop_reason == stop
    assert result.cost > 0 if stop == "finished" else "no price is known for x/y" in result.detail


def test_a_reply_that_has_no_whole_price_stops_a_run_with_a_cap_on_cost():
    class Painting(Server):
        priced_as = "openai/gpt-6.2-sol"

        async def complete(self, request):
            reply = await super().complete(request)
            return attrs.evolve(reply, extras=Extras(other_tool="image_generation_call"))

    with pytest.raises(RunFailed, match=r"cannot hold.*image_generation_call") as failure:
        fe.run(job(Painting(before=lambda _: trio.sleep(0)), None, cost=5, last=9))
    assert failure.value.result.model_calls == 1 and failure.value.result.cost > 0


def test_estimated_usage_is_announced_once():
    with structlog.testing.capture_logs() as logs:
        result = simulate(job(lambda _: "right", rows=5)).result
    assert result.tokens > 100
    assert ["estimated" in each["event"] for each in logs] == [True]


def test_what_caching_saved_is_added_up():
    def model(_):
        return fe.Reply("right", "stop", 1000, 10, cached_tokens=800)

    result = simulate(job(model, None, rows=2, model={"price": (10, 10, 1)})).result
    assert (result.cached_tokens, result.cache_saving) == (1600, pytest.approx(1600 * 9 / 1e6))

"""Each account has its own back-off and limits, and the runs that share one take turns."""

import bisect
import random

import attrs
import httpx
import pytest
import trio
from loopback import completion

import flashevolve as fe
from flashevolve.adapters.models.http.connections import Connections
from flashevolve.errors import ConfigError, TransientError
from flashevolve.models.gate import gate_for
from flashevolve.models.model import connect
from flashevolve.testing.simulation import run_seeded

URL = "http://127.0.0.1:9/v1"
KEYS = "sk-first-0123456789abcdef", "sk-second-0123456789abcdef"


@attrs.frozen(kw_only=True)
class Waves(fe.Workflow):
    """Scores its seed with `waves` rounds of `width` requests, each of about `tokens`."""

    waves: int = 1
    width: int = 1
    tokens: int = 10

    def stages(self):
        return [fe.Stage(self.validate, cost=self.waves * self.width)]

    async def validate(self, ctx, item):
        async def ask(branch, _):
            await branch.complete("task", "four" * self.tokens, metric_call=True)

        for _ in range(self.waves):
            await ctx.map(ask, range(self.width))
        return fe.Commit({0: 1.0})


@attrs.define
class Server:
    """Answers in about a second, or ten for a long prompt, and notes when it was asked."""

    account: str = ""
    reply_tokens: int = 10
    failing: float = 0
    times: list = attrs.Factory(list)
    billed: list = attrs.Factory(list)
    rng: random.Random = attrs.Factory(lambda: random.Random(0))
    endpoint = "server"

    async def open(self): ...

    async def aclose(self): ...

    async def complete(self, request):
        prompt = len(request.messages[0]["content"]) // 4
        reply = 1 + int(self.rng.expovariate(1 / self.reply_tokens))
        self.times.append(trio.current_time())
        self.billed.append(prompt + reply)
        await trio.sleep(self.rng.uniform(0.8, 1.2) * (10 if prompt >= 1000 else 1))
        if self.rng.random() < self.failing:
            raise TransientError("reset")
        return fe.Reply("ok", prompt_tokens=prompt, completion_tokens=reply)

    def busiest_minute(self, amounts):
        ends = (bisect.bisect_left(self.times, time + 60) for time in self.times)
        return max(sum(amounts[start:end]) for start, end in enumerate(ends))


def job(model, waves=1, width=1, tokens=10):
    workflow = Waves(seed={"prompt": ""}, waves=waves, width=width, tokens=tokens)
    return fe.Job(workflow, {"task": model}, budget=fe.Budget(metric_calls=waves * width))


def seconds_for(*jobs, beside=()):
    """Return how long each job takes, if those `beside` it have had a start of 30 seconds."""

    async def main():
        async with trio.open_nursery() as nursery:
            for other in beside:
                await fe.start(nursery, other)
            await trio.sleep(30)
            results = [await run.wait() for run in [await fe.start(nursery, x) for x in jobs]]
            nursery.cancel_scope.cancel()
        assert [result.best_score for result in results] == [1.0] * len(jobs)
        return [result.seconds for result in results]

    return run_seeded(main, 0)


def hosted(key, **settings):
    return fe.Model("openai/m", options={"base_url": URL, "api_key": key}, **settings)


@pytest.fixture
def answer_with(monkeypatch):
    """Answer the HTTP providers on the virtual clock, from a function of the key."""

    def install(answer):
        async def send(self, url, content, headers):
            status, said = answer(self._headers["authorization"].removeprefix("Bearer "))
            await trio.sleep(0.2)
            body = completion("ok") if status == 200 else {"error": {"message": "Slow down"}}
            return httpx.Response(status, json=body, headers=said)

        monkeypatch.setattr(Connections, "send", send)

    return install


EXHAUSTED = {"x-ratelimit-limit-requests": "2", "x-ratelimit-remaining-requests": "0"}


@pytest.mark.parametrize("refusal", [{"retry-after": "30"}, EXHAUSTED])
def test_a_key_that_is_turned_away_holds_up_no_other(refusal, answer_with):
    answer_with(lambda key: (429, refusal) if key == KEYS[0] else (200, {}))
    limited, other = job(hosted(KEYS[0]), width=200), job(hosted(KEYS[1]), waves=7, width=8)
    assert seconds_for(other, beside=[limited]) == seconds_for(other)


def test_runs_take_turns_under_a_limit_that_the_server_reports(answer_with):
    told = {"x-ratelimit-limit-requests": "120", "x-ratelimit-remaining-requests": "0"}
    answer_with(lambda _: (200, told))
    small = job(hosted(KEYS[0]), waves=7, width=4)
    [shared] = seconds_for(small, beside=[job(hosted(KEYS[0]), width=900)])
    assert shared < 3 * seconds_for(small)[0]


@pytest.mark.parametrize(
    ("limit", "large_tokens"),
    [
        ({"concurrency": 8}, 10),
        ({"concurrency": 8}, 1000),  # slow calls
        ({"requests_per_minute": 240}, 10),
        ({"tokens_per_minute": 6000}, 10),
        ({"tokens_per_minute": 6000}, 999),  # one of its requests is ten seconds' worth
    ],
)
def test_a_small_run_is_not_kept_behind_a_large_one(limit, large_tokens):
    def model():
        return fe.Model(Server(), **limit)

    [alone] = seconds_for(job(model(), waves=7, width=8))
    large = job(model(), width=1000, tokens=large_tokens)
    [shared] = seconds_for(job(model(), waves=7, width=8), beside=[large])
    assert shared < (6 if large_tokens == 1000 else 3) * alone  # a call in flight keeps its place


async def test_a_model_that_is_held_back_does_not_hold_up_its_runs_other(nursery, autojump_clock):
    class Held(Server):
        async def ready(self, request):
            await trio.sleep(50)

    async def ask(backend):
        async with gate.slot(backend, request, 100):
            await gate.send(backend, request, 100)

    held, free, request = Held(), Server(), fe.Request(({"role": "user", "content": "Hi"},))
    gate = gate_for(held)
    for _ in range(100):
        nursery.start_soon(ask, held)
        await trio.sleep(0.01)
    await ask(free)
    assert trio.current_time() < 3


def test_equal_runs_end_together():
    seconds = seconds_for(*(job(fe.Model(Server(), concurrency=3), width=40) for _ in range(5)))
    assert max(seconds) < 1.1 * min(seconds)


@pytest.mark.parametrize("failing", [0, 0.2])
@pytest.mark.parametrize("limit", [7, 60, 500])
def test_all_runs_and_retries_come_under_the_lowest_limit_on_requests(limit, failing):
    server = Server(failing=failing)
    limits = limit, 10 * limit, None
    seconds_for(*(job(fe.Model(server, requests_per_minute=x), width=limit) for x in limits))
    first_minute = sum(time < server.times[0] + 60 for time in server.times)
    assert 0.9 * limit <= first_minute <= limit


@pytest.mark.parametrize("max_tokens", [None, 20_000])
@pytest.mark.parametrize("reply_tokens", [10, 400])
def test_tokens_are_limited_by_the_servers_count(reply_tokens, max_tokens):
    server, limit = Server(reply_tokens=reply_tokens), 30_000
    model = fe.Model(server, tokens_per_minute=limit, max_tokens=max_tokens)
    width = 2 * limit // (300 + reply_tokens)
    seconds = seconds_for(*[job(model, width=width, tokens=300)] * 2)
    assert server.busiest_minute(server.billed) <= limit + 2 * max(server.billed)
    assert sum(server.billed) / max(seconds) * 60 > 0.9 * limit


def test_a_limit_ends_with_its_run_and_binds_no_other_account():
    slow = job(fe.Model(Server("a"), requests_per_minute=6), width=2)
    assert seconds_for(job(Server("a"), width=20), beside=[slow])[0] < 2
    slow = job(fe.Model(Server("a"), requests_per_minute=6), width=50)
    assert seconds_for(job(Server("b"), width=20), beside=[slow])[0] < 2


async def test_a_pause_does_not_wait_for_requests_that_a_limit_holds(nursery, autojump_clock):
    server = Server()
    run = await fe.start(nursery, job(fe.Model(server, requests_per_minute=2), width=50))
    await trio.sleep(0.5)
    assert len(run.call_ages()) == 1
    run.pause()
    assert ((await run.wait()).model_calls, len(server.times)) == (1, 1)
    assert trio.current_time() < 2


@pytest.mark.parametrize("source", ["openai/m", "anthropic/m", "azure/m", "hosted_vllm/m"])
async def test_an_account_is_an_address_and_a_key(source):
    def gate(key, url=URL, **more):
        backend = connect(fe.Model(source, options={"base_url": url, "api_key": key, **more}))
        assert key not in f"{backend!r} {backend.account} {vars(gate_for(backend))}"
        return gate_for(backend)

    first = gate(KEYS[0])
    assert gate(KEYS[0]) is first is gate(KEYS[0], headers={"x-request-source": "nightly"})
    assert gate(KEYS[1]) is not first
    assert gate(KEYS[0], "http://127.0.0.1:10/v1") is not first
    assert gate(KEYS[0], headers={"x-gateway-key": "other"}) is not first


@pytest.mark.parametrize("name", ["requests_per_minute", "tokens_per_minute"])
@pytest.mark.parametrize("value", [0, -1, 0.5, "many"])
def test_a_senseless_limit_is_refused(name, value):
    with pytest.raises(ConfigError, match=name):
        fe.Model("openai/m", **{name: value})

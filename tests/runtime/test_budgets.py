"""Budgets, counted by whatever serves the requests."""

import random

import attrs
import pytest
import quiz
import trio
from loopback import serve

import flashevolve as fe
from flashevolve.budget import PRICE_MARGIN
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.testing.simulation import run_seeded


@attrs.define
class Meter:
    """A backend whose replies have long-tailed lengths, and take time in proportion."""

    rng: random.Random
    sent: int = 0
    billed: list = attrs.Factory(list)
    endpoint = "meter"

    async def open(self):
        pass

    async def aclose(self):
        pass

    async def complete(self, request):
        self.sent += quiz.is_task(request.messages)
        length = 1 + int(100 * self.rng.lognormvariate(0, 1))
        await trio.sleep(length / 100)
        self.billed.append(50 + length)
        return fe.Reply(quiz.model(request.messages), "stop", 50, length)


def metered(seed, concurrency=None, then=None, **changes):
    meter = Meter(random.Random(seed))
    model = fe.Model(meter, price=(10, 10), concurrency=concurrency)

    async def main():
        async with trio.open_nursery() as nursery:
            run = await fe.start(nursery, quiz.job(task_lm=model, **changes))
            if then:
                await run.wait()
                await run.resume(then)
            return await run.wait()

    return run_seeded(main, seed), meter


@pytest.mark.filterwarnings("ignore:proposers has no effect")
@pytest.mark.parametrize("staleness", ["sync", "full", "guarded", "reflective"])
@pytest.mark.parametrize("concurrency", [1, 7, 1000])
@pytest.mark.parametrize("cap", [50, 100, 333])
def test_metric_calls_never_exceed_the_cap(staleness, concurrency, cap):
    changes = {"val": 50, "max_metric_calls": cap, "staleness": staleness, "proposers": 32}
    result, meter = metered(cap + concurrency, concurrency, **changes)
    assert meter.sent == result.metric_calls <= cap
    assert result.stop_reason == "max_metric_calls"
    assert result.seed_score == 0


def test_the_cap_holds_at_a_real_server():
    with serve(quiz.answer) as server:
        model = fe.Model("openai/m", options={"base_url": server.url, "api_key": ""})
        result = quiz.optimize(task_lm=model, val=50, max_metric_calls=100, proposers=64)
    assert 50 <= quiz.metric_calls(server) <= result.total_metric_calls <= 100


def test_a_larger_budget_is_a_total_and_is_used():
    result, meter = metered(0, max_metric_calls=100, then=fe.Budget(metric_calls=300))
    assert 200 < meter.sent == result.metric_calls <= 300


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("unit", "tokens"), [("tokens", 8_000), ("cost", 40_000)])
def test_a_server_that_ignores_the_bound_on_replies_ends_near_the_cap(seed, unit, tokens):
    cap = {"max_tokens": tokens} if unit == "tokens" else {"max_cost": tokens * 10 / 1e6}
    result, meter = metered(seed, max_metric_calls=None, val=20, search="paper", **cap)
    assert result.stop_reason == f"max_{unit}"
    assert result.tokens == sum(meter.billed)
    assert result.cost == pytest.approx(result.tokens * 10 / 1e6)
    # What is left was kept for a validation, which takes about what the seed's did.
    assert 0.7 * tokens - PRICE_MARGIN * sum(meter.billed[:20]) < result.tokens < 1.1 * tokens


def test_time_is_up_on_the_dot_and_adds_up_over_resumes():
    result, _ = metered(0, max_metric_calls=None, max_minutes=0.1)
    assert (result.stop_reason, result.seconds) == ("minutes", 6)
    result, _ = metered(0, max_metric_calls=None, max_minutes=0.1, then=fe.Budget(minutes=0.25))
    assert (result.stop_reason, result.seconds) == ("minutes", 15)


@attrs.frozen(kw_only=True)
class Greedy(fe.Workflow):
    def stages(self):
        return [fe.Stage(self.score, cost=2)]

    async def score(self, ctx, item):
        await ctx.map(lambda branch, _: branch.complete("task", "x", metric_call=True), range(9))


def test_a_stage_cannot_spend_more_than_it_declares():
    asked = []
    with pytest.raises(RunFailed, match=r"Stage\(cost"):
        fe.run(fe.Job(Greedy(seed={"a": "b"}), {"task": lambda _: asked.append(1)}))
    assert len(asked) <= 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_metric_calls": 19}, "cannot score the seed"),
        ({"max_metric_calls": 0}, "above 0"),
        ({"max_minutes": float("nan")}, "above 0"),
        ({"max_cost": 1}, "needs a price"),
        ({"max_metric_calls": None}, "max_minutes"),
        ({"trainset": []}, "trainset is empty"),
        ({"valset": []}, "valset is empty"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(changes, message, tmp_path):
    asked = []
    with pytest.raises(ConfigError, match=message):
        quiz.optimize(task_lm=asked.append, run_dir=tmp_path / "run", **changes)
    assert not asked
    assert not list(tmp_path.iterdir())

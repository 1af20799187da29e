"""Runs in an application's nursery, on a virtual clock."""

import attrs
import pytest
import quiz
import trio

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import ConfigError, LogLocked, ModelUnavailable, RunFailed


@attrs.define
class Endpoint:
    """Answers in a second, and refuses prompts that hold "doomed"."""

    sent: int = 0
    flying: int = 0
    peak: int = 0
    closed: int = 0
    endpoint = "shared"

    async def open(self):
        pass

    async def aclose(self):
        self.closed += 1

    async def complete(self, request):
        if "doomed" in request.messages[0]["content"]:
            raise ModelUnavailable("no credit")
        self.sent += 1
        self.flying += 1
        self.peak = max(self.peak, self.flying)
        try:
            await trio.sleep(1)
        finally:
            self.flying -= 1
        return fe.Reply(quiz.model(request.messages))


@pytest.fixture
def model():
    return Endpoint()


@pytest.mark.parametrize("search", ["paper", "lessons"])
async def test_events_and_the_best_so_far(search, nursery, model, autojump_clock):
    run = await fe.start(nursery, quiz.job(task_lm=model, search=search))
    assert (run.result().best, run.result().best_score) == ({"prompt": quiz.SEED}, None)
    seen = []
    async for event in run.events():
        seen.append(event)
        if isinstance(event, ev.Committed):
            assert run.result().pool[event.member.serial].scores == event.member.scores
            if search == "paper":  # the lesson search passes over a lead that may be luck
                assert run.result().best_score >= event.member.mean
    assert (type(seen[0]), type(seen[-1])) == (ev.Began, ev.Stopped)
    assert seen == [event async for event in run.events()]
    assert await run.wait() == run.result()


async def test_the_oldest_call_is_on_show(nursery, model, autojump_clock):
    run = await fe.start(nursery, quiz.job(task_lm=model))
    await trio.sleep(0.75)
    assert run.call_ages() == [0.75] * model.flying != []


async def test_a_pause_loses_nothing_and_takes_no_time(nursery, model, autojump_clock):
    run = await fe.start(nursery, quiz.job(task_lm=model))
    await trio.sleep(0.5)
    run.pause()
    sent, paused = model.sent, await run.wait()
    await trio.sleep(1000)
    assert (paused.stop_reason, paused.model_calls, model.sent) == ("paused", sent, sent)
    await run.resume()
    result = await run.wait()
    assert result.stop_reason == "max_metric_calls"
    assert result.seconds < 1000


async def test_cancel_then_resume_with_a_larger_budget(nursery, model, autojump_clock):
    run = await fe.start(nursery, quiz.job(task_lm=model))
    await trio.sleep(1.5)
    with pytest.raises(ConfigError, match="has not stopped"):
        await run.resume()
    run.cancel()
    assert (await run.wait()).stop_reason == "cancelled"
    assert (trio.current_time(), model.flying) == (1.5, 0)
    with pytest.raises(ConfigError, match="Raise it"):
        await run.resume(fe.Budget(metric_calls=1))
    await run.resume(fe.Budget(metric_calls=300))
    assert 150 < (await run.wait()).metric_calls <= 300


@pytest.mark.parametrize("attempt", range(8))  # trio wakes the two tasks in either order
async def test_a_waiter_gets_the_stop_that_it_waited_for(nursery, model, attempt, autojump_clock):
    run = await fe.start(nursery, quiz.job(task_lm=model))

    async def pause_and_resume():
        await trio.sleep(0.5)
        run.pause()
        await run.resume()

    nursery.start_soon(pause_and_resume)
    assert (await run.wait()).stop_reason == "paused"


async def test_cancelling_the_nursery_stops_the_run(model, tmp_path, mock_clock):
    job = quiz.job(task_lm=model, run_dir=tmp_path)
    async with trio.open_nursery() as nursery:
        run = await fe.start(nursery, job)
        with pytest.raises(LogLocked):
            await fe.start(nursery, job)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    history = fe.History(tmp_path)
    assert (await run.wait()).stop_reason == history.result().stop_reason == "interrupted"
    assert (model.flying, model.closed, history.is_live()) == (0, 1, False)


async def test_runs_share_a_gate_and_fail_alone(nursery, model, autojump_clock):
    limited = fe.Model(model, concurrency=5)
    seeds = [quiz.SEED, "doomed", "Be right."]
    arguments = {"task_lm": limited, "max_metric_calls": quiz.ENOUGH}
    first, doomed, last = [
        await fe.start(nursery, quiz.job(**arguments, seed_candidate={"prompt": seed}))
        for seed in seeds
    ]
    with pytest.raises(RunFailed, match="no credit") as failure:
        await doomed.wait()
    assert isinstance(failure.value.__cause__, ModelUnavailable)
    assert model.closed == 0
    assert (await first.wait()).best_score > 0
    assert (await last.wait()).best_score > 0
    assert (model.peak, model.closed) == (5, 1)

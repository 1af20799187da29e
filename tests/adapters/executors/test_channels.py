"""The ways in which user code can misuse, or lean on, its line to the models."""

import asyncio
import concurrent.futures
import contextlib

import pytest
import trio
from remote_work import job, results

from flashevolve import ModelHandle
from flashevolve.context import model_request
from flashevolve.errors import RunFailed
from flashevolve.log.files import Memory
from flashevolve.runtime.running import start_on
from flashevolve.testing import simulate
from flashevolve.testing.simulation import run_seeded
from flashevolve.usercode import awaited, current_channel

TASK = ModelHandle("task")


def test_code_cannot_swallow_a_missing_role():
    def swallowing(row):
        with contextlib.suppress(Exception):
            return ModelHandle("judge")("a")
        return 0

    with pytest.raises(RunFailed, match="no model for the role 'judge'"):
        results(swallowing, None)


def test_a_handle_kept_from_an_earlier_call_says_what_to_do():
    # A pool's thread often gets the id of the finished run's, and must not be taken for it.
    kept = []
    results(lambda row: kept.append(ModelHandle()), None)
    assert results(lambda row: kept[0]("a"), None) == ["A"]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        async def threaded(row):
            return await asyncio.wrap_future(pool.submit(kept[0], "a"))

        for code in (threaded, lambda row: pool.submit(kept[0], "a").result()):
            with pytest.raises(RunFailed, match="Make a new handle in each call"):
                results(code, None)


def test_code_may_run_a_loop_of_its_own():
    assert results(lambda row: trio.run(TASK.complete_async, "a").text, None) == ["A"]
    nested = job(lambda row: awaited(TASK.complete_async("a")).text, None)
    assert simulate(nested).result.pool.best.data == ["A"]


def test_blocking_a_simulations_loop_is_refused():
    async def blocks(row):
        return TASK("a")

    assert "complete_async" in simulate(job(blocks, None)).result.detail


def test_a_simulation_overlaps_the_requests_that_are_made_together():
    def together(row):
        asked = [current_channel.get().ask(model_request("task", str(n))) for n in range(10)]
        return [future.result().text for future in asked]

    simulated = simulate(job(together, None), spread=0)
    assert simulated.result.pool.best.data == [list("0123456789")]
    assert simulated.events[-1].time == 2
    assert simulate(job(together, None, rows=3)).log == simulate(job(together, None, rows=3)).log


def test_a_recorded_call_is_not_also_counted_as_claimed():
    async def instant(function, *args):
        return function(*args)

    async def main():
        async with trio.open_nursery() as nursery:
            run = await start_on(nursery, job(abs, None, rows=300), Memory(), instant)
            return await run.wait()

    assert run_seeded(main, 0).metric_calls == 300

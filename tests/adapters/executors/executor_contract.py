"""What every executor does. A test module imports these, and defines the fixture `make`."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from remote_work import Rows, gone, job, results, shout, sign, signed, until
from sandboxing import why_no_sandbox

import flashevolve
from flashevolve import Commit, ModelHandle
from flashevolve.errors import RequestRefused, RunFailed, StageFailed
from flashevolve.usercode import current_channel, in_process

TASK = ModelHandle("task")


def picky(messages):
    if messages[-1]["content"] == "refuse":
        raise RequestRefused("too long")
    return shout(messages)


async def asks_twice():
    replies = await asyncio.gather(TASK.complete_async("a"), TASK.complete_async("b"))
    return "".join(reply.text for reply in replies)


def refused():
    try:
        return TASK("refuse")
    except RequestRefused as error:
        return f"refused: {error}"


def test_calls_end_as_they_do_in_threads_and_replay_without_the_executor(make, tmp_path):
    cases = [
        lambda: TASK(TASK("a") + "b"),
        asks_twice,
        refused,
        lambda: TASK("refuse"),
        lambda: 1 / 0,
        lambda: sys.exit(3),
        lambda: {1: (float("nan"), lambda: 0, "\ud800→" * 100_000)},
    ]
    settings = {"rows": len(cases), "model": picky}
    remote = results(lambda row: cases[row](), make(workers=1), run_dir=tmp_path, **settings)
    assert remote[:3] == ["AB", "AB", "refused: too long"]
    assert remote == results(lambda row: cases[row](), None, **settings)
    assert flashevolve.History(tmp_path).result().tokens > 0
    assert flashevolve.replay(tmp_path).calls == len(cases) + 6


def test_a_killed_worker_costs_no_reply_and_no_score(make, tmp_path):
    def dies_once(row):
        first = TASK("a")
        if not signed(tmp_path):
            sign(tmp_path)
            os.kill(os.getpid(), signal.SIGKILL)
        return first + TASK("b")

    result = flashevolve.run(job(dies_once, make(workers=1), run_dir=tmp_path / "run"))
    assert (result.pool.best.data, result.metric_calls, result.model_calls) == (["AB"], 1, 2)
    flashevolve.replay(tmp_path / "run")


def test_a_call_past_its_limit_is_killed_with_its_children(make, tmp_path):
    def forks_and_spins(row):
        sign(tmp_path)
        sign(tmp_path, subprocess.Popen(["sleep", "600"]).pid)
        return 10**10**10  # holds the interpreter

    [message] = results(forks_and_spins, make(workers=1, timeout=1))
    assert message.endswith("forks_and_spins passed its time limit of 1 s, and was killed")
    assert len(signed(tmp_path)) == 2
    until(lambda: all(map(gone, signed(tmp_path))))


@attrs.frozen(kw_only=True)
class Impatient(Rows):
    """Cancels a call once it has begun, and then asks which process serves the next."""

    async def score(self, ctx, item):
        code, folder = self.code
        calls = [code, in_process(until, functools.partial(signed, folder))]
        async with ctx.fan_out(lambda branch, call: branch.call(call), calls) as finished:
            await anext(finished)
        return Commit({0: 1}, data=await ctx.call(os.getpid))


def heeds(folder):
    sign(folder)
    current_channel.get().closed.wait()


def test_cancellation_reaches_the_code_which_may_then_keep_its_worker(make, tmp_path):
    code = functools.partial(heeds, tmp_path), tmp_path
    assert [results(code, make(workers=1), kind=Impatient)] == signed(tmp_path)


def test_a_fatal_error_stops_the_run_which_resumes_without_the_executor(make, tmp_path):
    def unfit(row):
        raise StageFailed("mend the metric", fatal=True)

    with pytest.raises(RunFailed, match="mend the metric") as failure:
        results(unfit, make(workers=1), run_dir=tmp_path)
    assert "in unfit" in failure.value.__cause__.__notes__[0]
    assert results(lambda row: os.getpid(), None, run_dir=tmp_path) == [os.getpid()]


def test_a_harness_is_sandboxed_in_a_worker_and_asks_its_model_here(make, tmp_path, monkeypatch):
    if reason := why_no_sandbox():
        pytest.skip(reason)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "meta_harness")
    import harnesses

    from flashevolve.adapters.sandbox import process

    search = harnesses.job(harnesses.varied, executor=make(workers=1), run_dir=tmp_path)
    monkeypatch.setattr(process.Process, "__enter__", None)
    result = flashevolve.run(search)
    assert [member.mean for member in result.pool.members] == [1 / 3, 1]
    assert flashevolve.replay(tmp_path).calls > result.model_calls > 12


SCRIPT = """
import functools, subprocess, sys
import flashevolve, remote_work
from flashevolve.adapters.executors import Processes, Ray

@functools.cache
def folder():
    return {folder!r}

def spins(row):
    remote_work.sign(folder())
    remote_work.sign(folder(), subprocess.Popen(["sleep", "600"]).pid)
    return 10**10**10

flashevolve.run(remote_work.job(spins, {executor!r}))
"""


def test_a_scripts_workers_do_not_outlive_its_kill(make, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(folder=str(tmp_path), executor=make(workers=1)))
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen([sys.executable, script], env=env) as parent:
        until(lambda: len(signed(tmp_path)) == 2 or parent.poll() is not None)
        parent.kill()
    assert len(signed(tmp_path)) == 2
    until(lambda: all(map(gone, signed(tmp_path))))

"""Runs from blocking code, asyncio and a notebook."""

import asyncio
import contextvars
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import quiz
import trio
from jupyter_client.manager import start_new_kernel

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import ConfigError

TESTS = str(Path(quiz.__file__).parent)


class Stuck:
    """A model that never answers."""

    def __init__(self):
        self.waiting = 0

    async def __call__(self, messages):
        self.waiting += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.waiting -= 1


def test_blocking_code_follows_pauses_and_resumes():
    let_through = threading.Event()

    def model(messages):
        let_through.wait()
        return quiz.model(messages)

    with fe.Host() as host:
        run = host.start(quiz.job(task_lm=model))
        with pytest.raises(TimeoutError):
            run.wait(0)
        run.pause()
        let_through.set()
        assert list(run.events())[-1] == ev.Stopped("paused")
        assert run.wait(0).stop_reason == "paused"
        run.resume(fe.Budget(metric_calls=250))
        assert 150 < run.wait().metric_calls <= 250


def test_a_run_can_be_read_after_its_host_has_closed():
    model = Stuck()
    with fe.Host() as host:
        run = host.start(quiz.job(task_lm=model))
        quiz.until(lambda: model.waiting)
    assert run.wait().stop_reason == run.result().stop_reason == "interrupted"
    run.pause()
    run.cancel()
    quiz.until(lambda: not model.waiting)
    for needs_a_host in (run.resume, host.__enter__):
        with pytest.raises(ConfigError):
            needs_a_host()


def test_coroutines_share_one_loop_and_see_the_callers_context():
    tenant, seen = contextvars.ContextVar("tenant"), set()

    async def model(messages):
        await asyncio.sleep(0)
        seen.add((asyncio.get_running_loop(), tenant.get()))
        return quiz.model(messages)

    async def metric(row, reply):
        await model("")
        return row["answer"] in reply

    def optimize():
        result = quiz.optimize(task_lm=model, evaluator=metric, max_metric_calls=quiz.ENOUGH)
        assert result.run.best_score > 0

    async def in_a_loop():
        optimize()

    tenant.set("acme")
    optimize()
    asyncio.run(in_a_loop())
    trio.run(in_a_loop)
    assert [name for _, name in seen] == ["acme"]


def test_asyncio_follows_and_resumes():
    async def main():
        async with fe.Host() as host:
            run = await host.start_async(quiz.job())
            seen = [event async for event in run.events_async()]
            await run.resume_async(fe.Budget(metric_calls=250))
            return seen, await run.wait_async()

    seen, result = asyncio.run(main())
    assert seen[-1].reason == "max_metric_calls"
    assert 150 < result.metric_calls <= 250


def test_cancelling_the_asyncio_task_stops_the_run(tmp_path):
    model = Stuck()

    async def work():
        async with fe.Host() as host:
            await (await host.start_async(quiz.job(task_lm=model, run_dir=tmp_path))).wait_async()

    async def main():
        task = asyncio.create_task(work())
        await asyncio.to_thread(quiz.until, lambda: model.waiting)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert fe.History(tmp_path).result().stop_reason == "interrupted"
    quiz.until(lambda: not model.waiting)


def test_a_cancelled_start_leaves_no_run_going(tmp_path):
    async def main():
        async with fe.Host() as host:
            job = quiz.job(task_lm=Stuck(), run_dir=tmp_path)
            task = asyncio.create_task(host.start_async(job))
            await asyncio.sleep(0)
            task.cancel()
            log = tmp_path / "events.jsonl"
            await asyncio.to_thread(
                quiz.until, lambda: log.exists() and "Stopped" in log.read_text()
            )

    asyncio.run(main())


GUEST = """
import itertools, logging, signal, structlog, threading, quiz
counter = itertools.count(1)

def settings():
    return [signal.getsignal(n) for n in signal.valid_signals()], logging.root.handlers[:]

def reflect(prompt):
    assert settings() == before
    return quiz.model(prompt) if next(counter) % 3 else "<think>so that an item fails"

before = settings()
assert quiz.optimize(reflection_lm=reflect, max_metric_calls=quiz.ENOUGH).run.best_score > 0
assert settings() == before and not structlog.is_configured()
assert "flashevolve" not in [thread.name for thread in threading.enumerate()]
"""


def test_the_library_is_a_quiet_guest(tmp_path):
    places = dict.fromkeys(("HOME", "TMPDIR"), str(tmp_path))
    ran = subprocess.run(
        [sys.executable, "-B", "-W", "error", "-c", GUEST],
        env={**os.environ, **places, "PYTHONPATH": TESTS},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", TESTS)
    manager, client = start_new_kernel(cwd=tmp_path)  # it listens on 127.0.0.1
    try:
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_runs_is_interrupted_and_resumes(kernel, tmp_path):
    manager, client = kernel

    def cell(code):
        reply = client.execute(code, reply=True, timeout=60)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

    cell(
        "import asyncio, pathlib, sys, quiz, flashevolve as fe\n"
        "async def model(messages):\n"
        "    if quiz.is_task(messages) and 'rule' in messages[0]['content']:\n"
        "        pathlib.Path('stuck').touch()\n"
        "        await asyncio.Event().wait()\n"
        "    return quiz.model(messages)"
    )
    client.execute("quiz.optimize(task_lm=model, run_dir='run')", stop_on_error=False)
    quiz.until((tmp_path / "stuck").exists)
    manager.interrupt_kernel()
    reply = client.get_shell_msg(timeout=60)["content"]
    assert reply["ename"] == "KeyboardInterrupt"
    assert "resume from run" in "".join(reply["traceback"])
    assert not fe.History(tmp_path / "run").is_live()
    cell("assert sys.last_value.result.stop_reason == 'cancelled'")
    cell(
        "async with fe.Host() as host:\n"
        "    run = await host.start_async(quiz.job(run_dir='run', max_metric_calls=quiz.ENOUGH))\n"
        "    assert (await run.wait_async()).best_score > 0"
    )
    fe.replay(tmp_path / "run")

"""Hosts that share a folder of runs."""

import asyncio
import contextlib
import contextvars
import shutil
import sys
import threading
import time
from collections import Counter

import attrs
import pytest
import quiz
import structlog
import trio
from test_folder import killed
from toy import echo, job_of

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import ConfigError, ModelUnavailable, RunFailed, TransientError
from flashevolve.log.codec import Encoder
from flashevolve.log.files import File
from flashevolve.runtime import host as hosting
from flashevolve.runtime import session
from flashevolve.runtime.running import _load
from flashevolve.testing import simulate


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(hosting, "_SWEEP_SECONDS", 0.01)


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as lines:
        yield lines
    structlog.reset_defaults()


class Application:
    def __init__(self, model=echo):
        self.model, self.loaded = model, []

    def __call__(self, run_dir):
        self.loaded.append(run_dir.name)
        return job_of(last=6, model=self.model)


def until_finished(run_dir):
    quiz.until(lambda: fe.RunFolder(run_dir).status().status == "finished")


def sweep_again(folder):
    """Return once the folder's host has looked through it again."""
    until_finished(killed(folder / "marker").run_dir)
    shutil.rmtree(folder / "marker")


async def stuck(messages):
    await asyncio.Event().wait()


def test_two_hosts_adopt_each_dead_run_once_and_leave_the_others(tmp_path):
    dead = [killed(tmp_path / f"tenant{n % 3}" / f"dead{n}", 1 + n) for n in range(12)]
    killed(tmp_path / "cancelled").cancel()
    (paused := killed(tmp_path / "paused")).pause()
    app = Application()
    with fe.Host(tmp_path, load=app) as host, fe.Host(tmp_path, load=app):
        quiz.until(lambda: [x.status for x in host.runs()].count("finished") == 12)
        assert sorted(app.loaded) == sorted(each.run_dir.name for each in dead)
        paused.unpause()
        until_finished(paused.run_dir)
    assert Counter(x.status for x in host.runs()) == {"finished": 13, "cancelled": 1}
    for each in (*dead, paused):
        assert sum(isinstance(event, ev.Resumed) for event in each.events()) == 1
        assert each.result().metric_calls == 7
        fe.replay(each.run_dir, workflow=job_of(last=6).workflow)


def test_a_shutdown_hands_runs_over_and_a_cancel_does_not(tmp_path):
    def job(name):
        return attrs.evolve(job_of(last=6, model=stuck), run_dir=tmp_path / name)

    app = Application()
    with fe.Host(tmp_path, load=app) as second:
        with fe.Host(tmp_path, load=app) as first:
            first.start(job("left"))
            first.start(job("cancelled")).cancel()
        until_finished(tmp_path / "left")
        sweep_again(tmp_path)
    assert [x.status for x in second.runs()] == ["cancelled", "finished"]


def test_a_handle_cancels_a_run_that_its_host_no_longer_has(tmp_path):
    with fe.Host(tmp_path, load=Application()) as host:
        run = host.start(attrs.evolve(job_of(model=stuck), run_dir=tmp_path / "run"))
    run.cancel()
    assert [x.status for x in host.runs()] == ["cancelled"]


def test_a_shutdown_in_an_older_log_is_no_cancel(tmp_path):
    ev.stamp(stop := ev.Stopped("cancelled", "its host shut down"), 6, 9.0)
    log = simulate(job_of(last=6)).cut(6) + Encoder().encode([stop])
    (tmp_path / "events.jsonl").write_bytes(log)
    with fe.Host(tmp_path, load=Application()):
        until_finished(tmp_path)


def test_a_cancel_between_the_sweep_and_the_lock_is_not_overtaken(tmp_path, monkeypatch):
    folder, lock_if_due, app = killed(tmp_path / "run"), hosting._lock_if_due, Application()

    def late(log):
        folder.cancel()
        return lock_if_due(log)

    monkeypatch.setattr(hosting, "_lock_if_due", late)
    with fe.Host(tmp_path, load=app):
        quiz.until(lambda: folder.status().status == "cancelled")
        sweep_again(tmp_path)
    assert app.loaded == ["marker"]


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None, sys.exit, lambda: job_of(last=1)])
def test_a_run_that_cannot_be_loaded_is_tried_again_and_holds_up_no_other(tmp_path, logs, fault):
    folder, mended = killed(tmp_path / "bad"), threading.Event()

    def load(run_dir):
        return fault() if run_dir.name == "bad" and not mended.is_set() else job_of(last=6)

    def failures():
        return [line for line in logs if line["event"] == "run not adopted"]

    with fe.Host(tmp_path, load=load):
        quiz.until(lambda: len(failures()) > 1)
        sweep_again(tmp_path)
        assert folder.status().cursor == 5
        mended.set()
        until_finished(folder.run_dir)
    first, second, *_ = failures()
    assert (first["run"], second["retry_in"]) == (str(folder.run_dir), 2 * first["retry_in"])


def test_a_load_that_hangs_does_not_hold_up_a_shutdown(tmp_path):
    folder, called, release = killed(tmp_path), threading.Event(), threading.Event()
    with fe.Host(tmp_path, load=lambda _: called.set() or release.wait()):
        called.wait()
    assert folder.status().status == "waiting"
    release.set()


def test_an_adopted_run_sees_the_variables_that_its_load_set(tmp_path):
    tenant, seen = contextvars.ContextVar("tenant"), set()

    def load(run_dir):
        tenant.set(run_dir.name)
        return job_of(last=6, model=lambda x: seen.add((run_dir.name, tenant.get())) or echo(x))

    folders = [killed(tmp_path / name, 1) for name in "ab"]
    with fe.Host(tmp_path, load=load):
        for folder in folders:
            until_finished(folder.run_dir)
    assert seen == {("a", "a"), ("b", "b")}


def test_a_wrong_key_is_logged_and_left_until_the_run_is_unpaused(tmp_path, logs):
    def refusing(messages):
        raise ModelUnavailable("401: wrong key")

    folder, app = killed(tmp_path / "run", 1), Application(refusing)
    with fe.Host(tmp_path, load=app):
        quiz.until(lambda: folder.status().status == "failed")
        app.model = echo
        sweep_again(tmp_path)
        assert app.loaded == ["run", "marker"]
        folder.unpause()
        until_finished(folder.run_dir)
    own = [line for line in logs if line.get("run") == str(folder.run_dir)]
    assert [(line["event"], line["status"], line["log_level"]) for line in own] == [
        ("run started", "running", "info"),
        ("run failed", "failed", "error"),
        ("run started", "running", "info"),
        ("run stopped", "finished", "info"),
    ]
    assert "401" in own[1]["cause"]


class Down:
    endpoint = "down"

    async def open(self):
        pass

    aclose = open

    async def complete(self, request):
        raise TransientError("503")


async def test_the_wait_after_an_outage_doubles_and_then_the_run_has_failed(
    nursery, autojump_clock, logs
):
    run, waits = await fe.start(nursery, job_of(model=Down())), []
    while None not in waits:
        with pytest.raises(RunFailed):
            await run.wait()
        waits.append([event async for event in run.events()][-1].retry_in)
        await run.resume()
    run.cancel()
    assert waits == [30 * 2**n for n in range(9)] + [None]
    assert {line["run"] for line in logs if line["event"] == "retrying"} == {run.id}


@pytest.mark.parametrize("wait", [0.0, 3600.0])
def test_a_host_resumes_a_run_after_an_outage_once_it_is_due(tmp_path, monkeypatch, wait):
    monkeypatch.setattr(session, "_FIRST_RETRY", wait)
    job = attrs.evolve(job_of(last=6, model=Down()), run_dir=tmp_path / "run")

    async def fail():
        async with trio.open_nursery() as nursery:
            await fe.start(nursery, job)

    trio.run(fail, clock=trio.testing.MockClock(autojump_threshold=0))
    folder, app = fe.RunFolder(job.run_dir), Application()
    assert (folder.status().status, folder.status().stop_reason) == ("waiting", "error")
    with fe.Host(tmp_path, load=app):
        if wait:
            sweep_again(tmp_path)
            assert app.loaded == ["marker"]
            folder.unpause()
        until_finished(job.run_dir)


def test_runs_that_keep_dying_are_left_for_longer_and_not_adopted_together(tmp_path):
    def waits(folder):
        for _ in range(6):
            with contextlib.closing(log := File(folder.run_dir)):
                _load(attrs.evolve(job_of(last=6), run_dir=folder.run_dir), log, time.time)
            found = folder.status()
            yield found.retry_at and (found.retry_at - found.updated).total_seconds()

    first, second = (list(waits(killed(tmp_path / name))) for name in "ab")
    assert first[:2] == [None, None] and first[2:] != second[2:]
    assert all(2**deaths <= wait <= 2 * 2**deaths for deaths, wait in enumerate(first[2:], 3))
    with fe.Host(tmp_path, load=(app := Application())):
        sweep_again(tmp_path)
        fe.RunFolder(tmp_path / "a").unpause()
        until_finished(tmp_path / "a")
    assert app.loaded == ["marker", "a"]
    fe.replay(tmp_path / "a", workflow=job_of(last=6).workflow)


def test_a_host_needs_a_folder_and_a_function_together(tmp_path):
    (file := tmp_path / "file").touch()
    for wrong in ({"folder": tmp_path}, {"load": fe.Job.load}, {"folder": file, "load": print}):
        with pytest.raises(ConfigError, match="folder"):
            fe.Host(**wrong)
    with pytest.raises(ConfigError, match="no folder"):
        fe.Host().runs()

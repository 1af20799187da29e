"""What the process, the file system and the host may do to a run."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading

import attrs
import pytest
import quiz
import trio
from toy import Given, echo, job_of

import flashevolve as fe
from flashevolve.errors import ConfigError, LogLocked, ResumeMismatch, RunFailed
from flashevolve.log.files import File
from flashevolve.runtime import session
from flashevolve.testing import simulate

FORKING = """
import os, sys, time
from flashevolve.log.files import File
(log := File("run")).lock()
if not os.fork():
    print(os.getpid(), flush=True)
time.sleep(120)
"""


def test_a_forked_helper_does_not_keep_a_killed_runs_lock(tmp_path):
    command = [sys.executable, "-c", FORKING]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as run:
        helper = int(run.stdout.readline())
        try:
            with pytest.raises(LogLocked):
                File(tmp_path / "run").lock()
            run.kill()
            run.wait()
            with contextlib.closing(File(tmp_path / "run")) as log:
                log.lock()
        finally:
            run.kill()
            os.kill(helper, signal.SIGKILL)


def test_a_project_that_has_moved_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (old := tmp_path / "old" / "scoring").mkdir(parents=True)
    (old / "moving_metric.py").write_text("def metric(row, reply):\n    return 0.25\n")
    sys.path.append(str(old))
    metric = __import__("moving_metric").metric
    simulate(quiz.job(evaluator=metric, max_metric_calls=20)).save(old.parent / "runs" / "a")
    del sys.modules["moving_metric"]
    run_dir = old.parent.rename(tmp_path / "new") / "runs" / "a"
    job = fe.Job.load(run_dir, models=dict.fromkeys(["task", "reflection"], quiz.model))
    result = fe.run(attrs.evolve(job, budget=fe.Budget(metric_calls=60)))
    assert result.metric_calls > 20 and result.best_score == 0.25
    fe.replay(run_dir)


@pytest.mark.parametrize("existing", [False, True])
def test_a_run_folder_is_private(tmp_path, existing):
    if existing:
        (tmp_path / "run").mkdir(0o755)
    fe.run(attrs.evolve(job_of(), run_dir=tmp_path / "run"))
    modes = [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")]
    assert modes == [0o700, 0o600]


def test_a_run_stops_when_its_folder_is_removed_but_not_when_it_is_moved(tmp_path, monkeypatch):
    def model(messages):
        if messages[0]["content"] == "child 2":
            (tmp_path / "run").rename(tmp_path / "moved")
        elif messages[0]["content"] == "child 30":
            shutil.rmtree(tmp_path / "moved")
        return "fine"

    monkeypatch.setattr(session, "_SYNC_SECONDS", 0.001)
    job = attrs.evolve(job_of(model=model, last=10**9, max_live=1), run_dir=tmp_path / "run")
    with pytest.raises(RunFailed, match="was removed") as caught:
        fe.run(job)
    assert caught.value.result.best_score >= 29 and caught.value.result.run_dir is None


@pytest.mark.parametrize("allowed", range(4))
def test_a_refused_thread_is_a_clear_error_and_the_run_resumes(allowed, tmp_path, monkeypatch):
    async def stage(ctx, item):
        return fe.Work(artifact={"prompt": await ctx.call(str, item.id)})

    def limited(start):
        def refuse(*args, **kwargs):
            if next(starts) >= allowed:
                raise RuntimeError("can't start new thread")
            return start(*args, **kwargs)

        return refuse

    async def model(messages):
        return "fine"

    job = attrs.evolve(job_of(stage, model=model, last=9), run_dir=tmp_path)
    fe.run(attrs.evolve(job, run_dir=None))  # so that the shared asyncio loop has its thread
    with monkeypatch.context() as patch:
        starts = iter(range(10**6))
        patch.setattr(threading.Thread, "start", limited(threading.Thread.start))
        patch.setattr(trio._threads, "start_thread_soon", limited(trio.lowlevel.start_thread_soon))
        with pytest.raises((ConfigError, RunFailed), match=r"refused to start a thread.*resume"):
            fe.run(job)
    assert len(fe.run(job).pool.confirmed) == 10


def test_the_result_says_whether_a_run_was_cancelled_or_its_host_shut_down():
    async def stage(ctx, item):
        await trio.sleep_forever()

    with fe.Host() as host:
        cancelled, left = host.start(job_of(stage)), host.start(job_of(stage))
        cancelled.cancel()
    stops = [(run.wait().stop_reason, run.wait().detail) for run in (cancelled, left)]
    assert stops == [("cancelled", "on request"), ("interrupted", "its host shut down")]


@attrs.frozen(kw_only=True)
class Sized(Given):
    rows: list


def test_a_resume_names_the_data_that_changed_and_not_a_number_that_follows_from_it():
    def job(rows):
        return fe.Job(Sized(rows=rows, max_live=len(rows)), {"model": echo})

    with pytest.raises(ResumeMismatch, match="rows had 2 entries and now has 3"):
        simulate(job([1, 2, 3]), resume=simulate(job([1, 2])).log)


def test_a_fork_starts_from_the_seed_that_it_is_given(tmp_path):
    simulate(job := job_of(last=2)).save(tmp_path)
    run = simulate(fe.fork(tmp_path, None, job=job, seed={"prompt": "other"}))
    assert run.result.pool.members[0].artifact == {"prompt": "other"}
    assert "other" in [request.messages[0]["content"] for _, request in run.requests]

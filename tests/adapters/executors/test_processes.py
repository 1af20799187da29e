"""`Processes`, and through it the parts that `Ray` shares."""

import asyncio
import faulthandler
import functools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import attrs
import loopback
import psutil
import pytest
from executor_contract import *  # noqa: F403
from executor_contract import TASK, Impatient
from remote_work import Rows, job, results, sign, signed, until

import flashevolve
from flashevolve import Budget, Host
from flashevolve.adapters.executors import Processes, payloads
from flashevolve.cli import main
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.testing import simulate
from flashevolve.usercode import in_process

ONE = Processes(workers=1)


@pytest.fixture
def make():
    return Processes


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_max_threads_does_not_cap_the_workers(tmp_path):
    def meets(row):
        sign(tmp_path)
        return len(until(lambda: signed(tmp_path)[1:] and signed(tmp_path)))

    assert results(meets, Processes(workers=2), rows=5, max_threads=1) == [2] * 5


def test_a_call_that_always_crashes_fails_alone():
    def crashes(row):
        faulthandler.disable()
        return os.kill(os.getpid(), signal.SIGSEGV) if row == 0 else row

    crashed, other = results(crashes, ONE, rows=2)
    assert "crashes took down 3 workers. Of the last: its process ended on signal 11" in crashed
    assert other == 1


def test_the_time_limit_stands_still_while_a_model_is_awaited():
    def slow(messages):
        time.sleep(2.5)
        return "late"

    assert results(lambda row: TASK("a"), Processes(1, timeout=2), model=slow) == ["late"]


async def sleeps(folder):
    sign(folder)
    await asyncio.sleep(600)


def deaf(folder):
    sign(folder)
    time.sleep(600)


@pytest.mark.parametrize(("code", "kept"), [(sleeps, True), (deaf, False)])
def test_a_cancelled_call_ends_or_its_worker_does(code, kept, tmp_path):
    next_pid = results((functools.partial(code, tmp_path), tmp_path), ONE, kind=Impatient)
    assert ([next_pid] == signed(tmp_path)) == kept


def test_a_budget_stops_remote_code_that_would_ask_for_ever():
    def endless(row):
        while True:
            TASK("again")

    stopped = flashevolve.run(job(endless, ONE, budget=Budget(tokens=50)))
    assert stopped.stop_reason == "max_tokens"


def test_a_pause_waits_only_for_the_calls_that_have_a_worker(tmp_path):
    def held(row):
        sign(tmp_path)
        return until((tmp_path / "go").exists)

    with Host() as host:
        run = host.start(job(held, ONE, rows=20))
        until(lambda: signed(tmp_path))
        run.pause()
        (tmp_path / "go").touch()
        assert run.wait().metric_calls == 1
        run.resume()
        assert run.wait().metric_calls == 20


@attrs.define
class Large:
    packed: int = 0
    calls: int = 0

    def __getstate__(self):
        self.packed += 1
        return self.packed, self.calls

    def __setstate__(self, state):
        self.packed, self.calls = state

    def count(self, *_):
        self.calls += 1
        return self.calls


@attrs.frozen(kw_only=True)
class FreshFunctions(Rows):
    async def one(self, ctx, row):
        large = self.code
        forms = [large.count, lambda: large.count(row), functools.partial(large.count, row)]
        return await ctx.call(forms[row % 3])


def test_a_large_value_is_pickled_once_and_sent_once_under_any_function():
    large, rows = Large(), 3 * payloads.KEPT
    assert sorted(results(large, ONE, rows, kind=FreshFunctions)) == list(range(1, rows + 1))
    assert (large.packed, large.calls) == (1, 0)


def test_a_marked_call_stays_here_and_so_does_a_simulation():
    large = Large()
    results(in_process(large.count), ONE)
    simulate(job(large.count, ONE))
    assert (large.packed, large.calls) == (0, 2)


def test_what_cannot_be_pickled_stops_the_run_and_is_named():
    lock = threading.Lock()
    with pytest.raises(RunFailed, match=r"<lambda> cannot be copied .*'_thread.lock'"):
        results(lambda row: lock.locked(), ONE)


def test_what_a_worker_cannot_import_stops_the_run_and_is_named():
    class Foreign:
        def __reduce__(self):
            return __import__, ("not_installed_there",)

    foreign = Foreign()
    with pytest.raises(RunFailed, match=r"cannot load your code: .*'not_installed_there'"):
        results(lambda row: foreign, ONE)


def test_workers_that_cannot_start_suspend_the_run(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(RunFailed, match=r"no worker could start.*status 1") as failure:
        results(abs, ONE)
    assert failure.value.result.metric_calls == 0


def test_a_worker_has_only_the_keys_that_it_is_given(monkeypatch):
    for name in ("MODEL_API_KEY", "SEARCH_API_KEY", "SETTING"):
        monkeypatch.setenv(name, "set")
    [seen] = results(lambda row: dict(os.environ), Processes(1, env=["SEARCH_API_KEY"]))
    assert {"MODEL_API_KEY", "SEARCH_API_KEY", "SETTING"} - set(seen) == {"MODEL_API_KEY"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Processes(0), "workers must be a whole number"),
        (lambda: Processes(timeout=-1), "timeout must be a number above 0"),
        (lambda: Processes(env={"KEY": "value"}), "names of environment variables"),
        (lambda: job(abs, "slurm"), "choose threads, processes, ray"),
        (lambda: job(abs, Processes), "such as Processes"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


METRIC = """
import functools, os, pathlib

@functools.cache
def folder():
    return pathlib.Path(__file__).parent

def score(row, reply):
    print("scoring")
    (folder() / f"{os.getpid()}.pid").touch()
    return 0.5
"""


def test_the_flags_send_a_metric_from_a_file_to_workers(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("grade.py").write_text(METRIC)
    Path("rows.csv").write_text("q,a\n" + "".join(f"q{n},a{n}\n" for n in range(12)))
    remote = ["--executor", "processes", "--workers", "1", "--json", "--max-metric-calls"]
    start = ["optimize", "rows.csv", "--input", "q", "--answer", "a", "--run-dir", "run"]
    start += ["--metric", "grade.py:score", "--model", "openai/m"]
    replies = iter([loopback.completion(f"```\nBe exact, {n}.\n```") for n in range(1000)])
    with loopback.serve(lambda body: (200, next(replies))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        for command in ([*start, *remote, "10"], ["resume", "run", *remote, "30"]):
            before = len(signed(tmp_path))
            assert main(command) == 0
            assert json.loads(capfd.readouterr().out)["best_score"] == 0.5
            assert len(signed(tmp_path)) > before
        assert os.getpid() not in signed(tmp_path)
        assert main(["resume", "run", "--max-metric-calls", "60"]) == 0
        assert os.getpid() in signed(tmp_path)
    assert main(["resume", "run", "--call-timeout", "5"]) != 0
    assert "--call-timeout does not apply to threads" in capfd.readouterr().err

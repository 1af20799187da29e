"""`vllm/` starts, shares, restarts and stops a server: here, a small fake one."""

import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import quiz
import trio
from served import HELLO, ask, descendants, processes, until

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters.models import vllm_backend
from flashevolve.adapters.models.vllm_backend import VllmBackend
from flashevolve.errors import ConfigError, ModelUnavailable
from flashevolve.models.gate import Gate

FAKE = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("fake_vllm.py"))])


@pytest.fixture(autouse=True)
def fake(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHEVOLVE_VLLM_COMMAND", FAKE)
    monkeypatch.delenv("FLASHEVOLVE_VLLM_ARGS", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(vllm_backend, "_CHECK_SECONDS", 0.05)
    yield
    vllm_backend.stop_all()
    assert descendants() == []


async def gone(pids):
    with trio.fail_after(60):
        while processes().keys() & pids:
            await trio.sleep(0.1)


async def started(parent=None):
    """The server and its engine."""
    with trio.fail_after(60):
        while len(pids := descendants(parent)) < 2:
            await trio.sleep(0.1)
    return pids


async def test_it_starts_on_loopback_and_stops_once_unused(monkeypatch, tmp_path):
    monkeypatch.setattr(vllm_backend, "_LINGER_SECONDS", 0)
    backend = VllmBackend("m", args="--max-model-len 512")
    await backend.open()
    pids, arguments = await started(), json.loads((await backend.complete(HELLO)).text)
    assert backend.context_length == 512
    assert arguments[-6:-2] == ["--max-model-len", "512", "--host", "127.0.0.1"]
    assert "--scheduling-policy=priority" in arguments
    await backend.aclose()
    await gone(pids)
    await until(lambda: not list(tmp_path.glob("*.log")))


async def test_the_next_run_finds_it_warm_and_another_model_ends_it():
    await ask(VllmBackend("m"))
    pids = await started()
    await ask(VllmBackend("m"))
    assert descendants() == pids
    await ask(VllmBackend("other"))
    assert processes().keys().isdisjoint(pids)


async def test_roles_share_one_server_unless_their_arguments_clash():
    first = VllmBackend("m", args=["--seed", 1])
    await first.open()
    assert await ask(VllmBackend("m")) == await first.complete(HELLO)
    with pytest.raises(ModelUnavailable, match="other arguments"):
        await ask(VllmBackend("m", args="--seed 2"))
    assert len(await started()) == 2
    await first.aclose()


async def test_a_run_survives_a_kill_and_replays(tmp_path, nursery, caplog):
    def evaluator(row, reply):
        if once.acquire(blocking=False):
            killed.extend(descendants())
            os.kill(killed[0], signal.SIGKILL)
        return 0.5, "Try again."

    killed, once, folder = [], threading.Lock(), tmp_path / "run"
    job = quiz.job(
        task_lm="vllm/m", evaluator=evaluator, val=4, max_metric_calls=20, run_dir=folder
    )
    result = await (await fe.start(nursery, job)).wait()
    calls = [event for event in fe.History(folder).events() if isinstance(event, ev.ModelCalled)]
    assert result.stop_reason in ("max_metric_calls", "finished"), result.detail
    assert all(call.reply for call in calls)
    assert {call.request["model"] for call in calls} == {"task", "reflection"}
    assert (await trio.to_thread.run_sync(fe.replay, folder)).calls >= len(calls)
    await gone(killed)
    await until(lambda: caplog.text.count("restarting") == 1)


@pytest.mark.parametrize("trouble", ["frozen", "engine"])
async def test_a_server_that_lives_but_cannot_serve_is_restarted(trouble, monkeypatch):
    backend = VllmBackend("m")
    await backend.open()
    pids = await started()
    if trouble == "engine":
        await backend.complete(fe.Request(({"role": "user", "content": "kill the engine"},)))
    else:
        for name in ("_HEALTH_SECONDS", "_SILENT_SECONDS", "_STOP_SECONDS"):
            monkeypatch.setattr(vllm_backend, name, 0.2)
        os.kill(pids[0], signal.SIGSTOP)
    await gone(pids)
    assert (await Gate("test").send(backend, HELLO, 120))[0].text
    await backend.aclose()


async def test_restarts_are_bounded(monkeypatch):
    monkeypatch.setattr(vllm_backend, "_RESTARTS", 1)
    backend = VllmBackend("crashes")
    await backend.open()
    with pytest.raises(ModelUnavailable, match=r"stopped 2 times in a row.*status 3"):
        await Gate("test").send(backend, HELLO, 120)
    await backend.aclose()


async def test_a_failed_start_quotes_the_cause_and_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abcdef")
    said = r"did not start; see .*\.log.*no memory, with \[redacted\] and \[redacted\]"
    backend = VllmBackend("broken")
    with pytest.raises(ModelUnavailable, match=said):
        await backend.open()
    await backend.aclose()


async def test_a_missing_program_or_extra_is_named(monkeypatch):
    with pytest.raises(ModelUnavailable, match=r"cannot start vLLM.*no-such-program"):
        await VllmBackend("m", command="no-such-program serve").open()
    monkeypatch.delenv("FLASHEVOLVE_VLLM_COMMAND")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ModelUnavailable, match=r"\[vllm\]"):
        await VllmBackend("m").open()


def test_an_installed_vllm_is_started_with_its_serve_command(monkeypatch):
    monkeypatch.delenv("FLASHEVOLVE_VLLM_COMMAND")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    assert VllmBackend("m")._command()[1:5] == ["-m", "vllm.entrypoints.cli.main", "serve", "m"]


@pytest.mark.parametrize("args", ["--host 0.0.0.0", "--port=1", "--api_key hunter2", "'open", 5])
def test_bad_arguments_are_refused_but_not_quoted(args):
    with pytest.raises(ConfigError) as caught:
        VllmBackend("m", args=args)
    assert "hunter2" not in str(caught.value)


async def test_stopping_the_run_while_it_starts_ends_it(nursery):
    run = await fe.start(nursery, quiz.job(task_lm="vllm/slow"))
    pids = await started()
    run.cancel()
    await run.wait()
    await gone(pids)


async def test_it_does_not_outlive_a_killed_parent():
    script = (
        "import trio; from flashevolve.adapters.models.vllm_backend import VllmBackend;"
        "trio.run(VllmBackend('m').open); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        pids = await started(parent.pid)
        parent.kill()
    await gone(pids)

"""The command as a process: signals, streams, locales and the user's own files."""

import contextlib
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import quiz
from loopback import HANG, completion

import flashevolve as fe
from flashevolve import events as ev

COMMAND = [sys.executable, "-m", "flashevolve"]
OPTIMIZE = "optimize quiz.csv --model openai/m --run-dir run --search paper --max-metric-calls 70"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # like the script, which has no "." on its path
    monkeypatch.setenv("TERM", "xterm")


@contextlib.contextmanager
def started(line, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    with subprocess.Popen([*COMMAND, *line.split()], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process, status=0):
    out, err = process.communicate(timeout=60)
    assert process.returncode == status, err
    assert "Traceback" not in (err or "")
    return out


def run(line, status=0):
    with started(f"{line} --json") as process:
        return json.loads(finished(process, status))


def answer_only(server, count):
    server.handler = lambda body: quiz.answer(body) if len(server.requests) <= count else HANG


def recorded():
    return [event for event in fe.History("run").events() if isinstance(event, ev.ModelCalled)]


@pytest.mark.parametrize(("number", "flags"), [(signal.SIGINT, ""), (signal.SIGTERM, "--json")])
def test_a_signal_gives_the_best_so_far(server, number, flags):
    """The server hangs and a metric sleeps for an hour, so an exit has waited for neither."""
    Path("slow.py").write_text("import time\ndef f(*_):\n    open('in', 'w'), time.sleep(3600)")
    answer_only(server, 3)
    with started(f"{OPTIMIZE} --metric slow:f {flags}") as process:
        quiz.until(lambda: server.hanging and Path("in").exists())
        process.send_signal(number)
        out = finished(process, 128 + number)
    if flags:
        assert (json.loads(out)["stop_reason"], json.loads(out)["best"]) == ("cancelled", quiz.SEED)
    else:
        assert "Best prompt: still the seed." in out and "flashevolve resume run" in out
    assert fe.History("run").result().stop_reason == "cancelled"


def test_a_signal_before_the_run_starts():
    Path("slow.py").write_text("import time\nopen('in', 'w'), time.sleep(3600)")
    with started(f"{OPTIMIZE} --metric slow:f --json") as process:
        quiz.until(Path("in").exists)
        process.send_signal(signal.SIGINT)
        assert json.loads(finished(process, 130))["stop_reason"] == "cancelled"


def test_a_signal_during_a_garbage_collection_is_not_lost():
    Path("unlucky.py").write_text(
        "import gc, signal, time\n"
        "gc.callbacks.append(lambda *_: (gc.callbacks.pop(), signal.raise_signal(signal.SIGINT)))\n"
        "gc.collect(), time.sleep(3600)"
    )
    assert run(f"{OPTIMIZE} --metric unlucky:f", status=130)["stop_reason"] == "cancelled"


def test_kill_during_the_seeds_validation_then_resume(server):
    answer_only(server, 10)
    with started(OPTIMIZE):
        quiz.until(lambda: server.hanging and len(recorded()) == 10)
        assert run("show run")["status"] == "running"
        assert "another run is writing" in run("resume run", status=1)["error"]
    shown = run("show run")
    assert (shown["status"], shown["seed_score"]) == ("killed", None)
    paid = [call.request["messages"] for call in recorded() if call.item == 0]
    server.requests.clear()
    server.handler = quiz.answer
    assert run("resume run")["stop_reason"] == "max_metric_calls"
    assert paid and not any(request.body["messages"] in paid for request in server.requests)
    fe.replay("run")


NOISY = """
import os
print("importing")

def mark(row, reply):
    print("marking")
    os.write(1, b"from a library in C")
    return float(row["answer"] in reply), row["input"]
"""


@pytest.mark.parametrize("metric", ["kit.marking:mark", "kit/marking.py:mark"])
def test_a_metric_of_the_users(metric):
    Path("kit").mkdir()
    Path("kit/marking.py").write_text(NOISY)
    first = run(f"{OPTIMIZE} --metric {metric}")
    assert run("resume run --max-metric-calls 120")["metric_calls"] > first["metric_calls"]
    shutil.rmtree("kit")
    assert run("replay run")["agrees"]
    assert "mark" in run("resume run --max-metric-calls 200", status=2)["error"]


def test_an_ascii_locale(server, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)

    def answer(body):
        return 200, completion(quiz.model(body["messages"]).replace("Use", "→ \ud83d"))

    server.handler = answer
    with started(f"{OPTIMIZE} --prompt café") as process:
        assert "Validation" in finished(process)
    assert any("→ \ud83d" in member["artifact"]["prompt"] for member in run("show run")["members"])
    assert run("show run --at 0")["best"] == "café"
    assert run("replay run")["agrees"]


def test_closed_pipes_do_not_stop_the_run():
    reader, writer = os.pipe()
    os.close(reader)
    with started(OPTIMIZE, stdout=writer, stderr=writer) as process:
        os.close(writer)
        finished(process, 1)
    assert fe.History("run").result().stop_reason == "max_metric_calls"


def test_a_terminal_shows_the_oldest_calls_age(server):
    answer_only(server, 0)
    screen, terminal = pty.openpty()
    seen = bytearray()

    def shows_the_age():
        if select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 4096))
        return b"in flight, oldest " in seen

    with started(OPTIMIZE, stderr=terminal):
        quiz.until(shows_the_age)
    os.close(screen)
    os.close(terminal)
    assert b"70 of 70 calls left" in seen and b"\x1b[?25h" in seen


def test_a_run_outlives_its_terminal(server):
    server.handler = quiz.answer_slowly
    screen, terminal = pty.openpty()
    with started(f"{OPTIMIZE} --concurrency 2", stderr=terminal) as process:
        os.close(terminal)
        quiz.until(lambda: server.requests)
        os.close(screen)
        assert "Validation" in finished(process)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, "stopped"), (signal.SIGKILL, "killed")]
)
def test_watch_ends_with_the_run_and_imports_none_of_its_code(server, number, status):
    Path("marks.py").write_text("open('imported', 'w')\ndef f(*_): return 0")
    answer_only(server, 10)
    with started(f"{OPTIMIZE} --metric marks.py:f") as process:
        quiz.until(lambda: server.hanging and len(recorded()) == 10)
        Path("imported").unlink()
        with started("watch run --json") as watcher:
            line = watcher.stderr.readline()
            process.send_signal(number)
            watched = json.loads(finished(watcher))
    assert "60 of 70 calls left" in line and "10 answered, last record" in line
    assert (watched["status"], watched["metric_calls"] >= 10) == (status, True)
    assert not Path("imported").exists()


def test_help_and_a_dry_run_import_nothing_heavy():
    code = "import sys, flashevolve.cli as cli\ntry: cli.main({})\nfinally: print(*sys.modules)"
    for arguments, heavy in [
        (["optimize", "--help"], {"rich", "trio", "httpx", "attrs"}),
        (["--help"], {"rich", "trio", "httpx"}),
        (["optimize", "quiz.csv", "--dry-run"], {"torch", "transformers", "datasets"}),
    ]:
        out = subprocess.check_output([sys.executable, "-c", code.format(arguments)], text=True)
        assert not heavy & set(out.splitlines()[-1].split())

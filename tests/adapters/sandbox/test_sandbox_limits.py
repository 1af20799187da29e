"""Each limit, on real sandboxes, against files and servers that the tests set up."""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest
from sandboxing import needs_sandbox

from flashevolve import Reply
from flashevolve.adapters.meta_harness import Limits
from flashevolve.adapters.meta_harness.sandbox import GUEST, Sandbox, open_harness
from flashevolve.adapters.sandbox import GuestFailed, NoSandbox, bubblewrap
from flashevolve.adapters.sandbox.process import ENVIRONMENT, Guest
from flashevolve.usercode import CallCancelled, current_channel

pytestmark = needs_sandbox


def predicting(body):
    lines = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    return f"class Mine(Harness):\n    def predict(self, text):\n{lines}\n"


def echo(prompts):
    return [{"text": prompt.upper()} for prompt in prompts]


def outcome(body, *, isolated=True, relay=echo, **limits):
    """The answer of a harness whose predict has this body, or why it failed."""
    sandbox = Sandbox(Limits(**limits), isolated)
    try:
        with open_harness(sandbox, predicting(body), rows=1, relay=relay) as harness:
            harness.create()
            [made] = harness.predict(["x"])
    except GuestFailed as failure:
        return f"failed: {failure}"
    return f"failed: {made.error}" if made.error else made.answer


def test_the_standard_library_and_the_model_are_within_reach():
    body = """
    import collections, dataclasses, datetime, decimal, difflib, hashlib, random, statistics, zlib
    return self.call_llm(hashlib.sha1(b"").hexdigest()[:4]) + "".join(self.call_llm_many("ab"))
    """
    assert outcome(body) == "DA39AB"


def test_a_loopback_server_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        body = f"import socket; socket.socket().connect({server.getsockname()}); return 'reached'"
        assert "PermissionError" in outcome(body)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert outcome(body, isolated=False) == "reached"


def test_the_users_files_cannot_be_read(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("hidden")
    body = f"return open({str(secret)!r}).read()"
    assert "FileNotFoundError" in outcome(body)
    assert outcome(body, isolated=False) == "hidden"


def test_neither_the_project_nor_other_processes_nor_packages_are_in_sight():
    paths = [__file__, "/proc/self", "/sys", "/dev", "/etc/passwd", pytest.__file__]
    assert outcome(f"import os; return str([p for p in {paths} if os.path.exists(p)])") == "[]"


def test_the_systems_packages_are_hidden(tmp_path, monkeypatch):
    for folder in "python3/dist-packages", "python3.9/site-packages":
        (tmp_path / "lib" / folder).mkdir(parents=True)
        (tmp_path / "lib" / folder / "installed.py").touch()
    (tmp_path / "link").symlink_to("lib")
    folders = (*bubblewrap._SYSTEM_LIBRARIES, f"{tmp_path}/lib", f"{tmp_path}/link")
    monkeypatch.setattr(bubblewrap, "_SYSTEM_LIBRARIES", folders)
    body = f"""
    import glob
    found = [path for folder in {folders} for path in glob.glob(folder + "/python*/*-packages/*")]
    return str((found, len(glob.glob("{tmp_path}/*/python*/*-packages"))))
    """
    assert outcome(body) == "([], 4)"


@pytest.mark.parametrize("isolated", [True, False])
def test_keys_stay_outside(isolated, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-this-test")
    seen = outcome("import os; return str(dict(os.environ))", isolated=isolated)
    assert "PYTHONHASHSEED" in seen and "a-key-for-this-test" not in seen


def test_a_shared_library_file_cannot_be_locked():
    body = "import fcntl, os; fcntl.lockf(open(os.__file__), fcntl.LOCK_SH | fcntl.LOCK_NB)"
    assert "PermissionError" in outcome(body)


def test_no_folder_is_writable_so_no_disk_or_tmpfs_fills(tmp_path):
    body = f"""
    import os, sysconfig
    written, paths = [], sysconfig.get_paths()
    for folder in "/", "/tmp", "/dev/shm", "/sandbox", paths["purelib"], {str(tmp_path)!r}:
        try:
            written.append(open(os.path.join(folder, "made-by-a-test"), "x").name)
        except OSError:
            pass
    return str(written)
    """
    assert outcome(body) == "[]"
    assert list(tmp_path.iterdir()) == []


def test_no_process_or_thread_can_be_started_even_by_root():
    body = """
    import os, subprocess, sys, threading
    def fork():
        if os.fork() == 0:
            os._exit(0)
    def spawn():
        os.posix_spawn(sys.executable, [sys.executable, "-V"], {})
    started = 0
    for start in [fork, spawn, lambda: threading.Thread().start()] * 3:
        try:
            start()
            started += 1
        except (OSError, RuntimeError):
            pass
    return str(started)
    """
    assert outcome(body) == "0"
    assert outcome(body, isolated=False) == "9"


def test_memory_is_bounded():
    assert outcome("return str(len(bytes(40 << 20)))", memory_mb=128) == str(40 << 20)
    assert "over 128 MB" in outcome("return str(len(bytes(200 << 20)))", memory_mb=128)


def test_memory_that_the_limit_would_not_count_cannot_be_had_nor_the_limit_raised():
    body = """
    import mmap, os, resource, socket
    got = []
    for name, make in {
        "shared": lambda: mmap.mmap(-1, 4096),
        "memfd": lambda: os.memfd_create("x"),
        "pipe": os.pipe,
        "sockets": socket.socketpair,
        "limit": lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 32, 1 << 32)),
    }.items():
        try:
            make()
            got.append(name)
        except (OSError, ValueError):
            pass
    return str(got)
    """
    assert outcome(body) == "[]"


def test_an_endless_loop_is_ended():
    assert "over 1 s of CPU" in outcome("while True: pass", cpu_seconds=1)


def test_a_sleeper_is_ended():
    assert "ran for over 0.2 s" in outcome("import time; time.sleep(60)", seconds=0.2)


def test_waiting_for_the_model_does_not_count(monkeypatch):
    clock, waited = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * len(waited))

    def slow(prompts):
        waited.append(prompts)
        return echo(prompts)

    body = "return ''.join(self.call_llm('a') for _ in range(100))"
    assert outcome(body, relay=slow, seconds=60, requests_per_row=100) == "A" * 100


@pytest.mark.parametrize(
    ("body", "limits", "complaint"),
    [
        ("for _ in range(9999): print('x' * 999)", {}, "printed over 1,000,000 bytes"),
        ("return 'x' * 9_000_000", {}, "took over 8 MB"),
        ("return 'x' * 60_000", {}, "over 50,000 characters long"),
        ("while True: self.call_llm('x')", {}, "over 16 model calls a row"),
        ("self.call_llm_many('x' * 17)", {}, "over 16 model calls a row"),
        ("self.call_llm('x' * 101)", {"prompt_characters": 100}, "over 100 characters"),
        ("self.call_llm_many(['x' * 60] * 2)", {"prompt_characters": 100}, "over 100 characters"),
        ("import os; os._exit(3)", {}, "exited with status 3"),
        ("raise SystemExit", {}, "SystemExit"),
        ("input()", {}, "Error"),
        ("return 4", {}, "predict must return text"),
        ("return {}['key']", {}, "line 3, in predict"),
    ],
)
def test_excess_and_faults_come_back_as_feedback(body, limits, complaint):
    asked = []
    result = outcome(body, relay=lambda prompts: asked.extend(prompts) or echo(prompts), **limits)
    assert result.startswith("failed: ") and complaint in result
    assert len(asked) <= 16


@pytest.mark.parametrize(
    "message",
    [
        "not JSON",
        "[" * 5000,
        json.dumps({"ask": "hi", "row": 7}),
        json.dumps({"ask": [{"role": "system"}], "row": 0}),
        json.dumps({"wait": True}),
        json.dumps({"done": []}),
        json.dumps({"done": [{"value": [4, None]}]}),
    ],
    ids=lambda message: message[:20],
)
def test_a_malformed_message_fails_the_harness_and_reaches_no_model(message):
    body = f"import os; os.write(3, {message!r}.encode() + b'\\n'); return 'fine'"
    assert "wrote over the sandbox's own messages" in outcome(body, relay=None)


def test_rows_ask_together_and_keep_their_own_replies():
    rounds = []
    source = predicting("return self.call_llm(self.call_llm(text) + '!')")

    def relay(prompts):
        rounds.append(list(prompts))
        return echo(prompts)

    with open_harness(Sandbox(), source, rows=3, at_once=3, relay=relay) as harness:
        harness.create()
        assert [each.answer for each in harness.predict("abc")] == ["A!", "B!", "C!"]
    assert rounds == [["a", "b", "c"], ["A!", "B!", "C!"]]
    assert harness.characters == 9


def running_with(mark):
    def command_of(process):
        try:
            return process.read_bytes()
        except OSError:
            return b""

    return [each for each in Path("/proc").glob("[0-9]*/cmdline") if mark in command_of(each)]


def assert_all_gone(mark):
    for _ in range(500):
        if not running_with(mark):
            return
        time.sleep(0.02)
    pytest.fail("a sandboxed process is still running")


def test_a_cancelled_call_leaves_no_process():
    cpu_seconds = 7_000_000 + os.getpid()  # it marks the command line
    mark, seen = str(cpu_seconds).encode(), []

    class ModelChannel:
        closed = threading.Event()

        def ask(self, request):
            seen.extend(running_with(mark))
            self.closed.set()
            (future := Future()).set_result(Reply("go"))
            return future

    source = predicting("import time; self.call_llm('ready'); time.sleep(60)")
    token = current_channel.set(ModelChannel())
    try:
        sandbox = Sandbox(Limits(cpu_seconds=cpu_seconds))
        with pytest.raises(CallCancelled), open_harness(sandbox, source, rows=1) as harness:
            harness.create()
            harness.predict(["x"])
    finally:
        current_channel.reset(token)
    assert seen
    assert_all_gone(mark)


def test_a_sandbox_that_cannot_start_is_no_fault_of_the_harness(tmp_path, monkeypatch):
    shell = shutil.which("sh")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoSandbox, match="no bwrap on PATH"):
        outcome("return 'x'")
    (tmp_path / "bwrap").write_text(f"#!{shell}\necho 'bwrap: No permissions' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(NoSandbox, match=r"No permissions.*--run-code-without-sandbox"):
        outcome("return 'x'")


def test_a_sandbox_dies_with_a_parent_that_is_killed():
    cpu_seconds = 8_000_000 + os.getpid()
    command = Guest(GUEST, ("1",)).command(Limits(cpu_seconds=cpu_seconds), isolated=True)
    order = {"do": "load", "each": ["import time; print('asleep', flush=True); time.sleep(60)"]}
    parent = "import json, subprocess, sys; subprocess.run(**json.loads(sys.argv[1]))"
    started = json.dumps({"args": command, "env": ENVIRONMENT})
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-S", "-c", parent, started]
    with ours, theirs, subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE) as process:
        ours.sendall(json.dumps(order).encode() + b"\n")
        assert process.stdout.readline() == b"asleep\n"
        process.kill()
        assert_all_gone(str(cpu_seconds).encode())

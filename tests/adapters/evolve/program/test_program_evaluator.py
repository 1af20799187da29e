"""OpenEvolve's contract for evaluators, and the limits on what they run, in real sandboxes."""

import socket
import sys
import textwrap

import pytest
from sandboxing import needs_sandbox

from flashevolve.adapters.evolve.program.evaluator import Evaluator
from flashevolve.errors import StageFailed

pytestmark = needs_sandbox

SEED = {"metrics": {"combined_score": 0.1}, "undefined": []}
RUNS_IT = "import runpy\ndef evaluate(path):\n    return runpy.run_path(path)['result']\n"
CASCADE = """
    from openevolve.evaluation_result import EvaluationResult
    def evaluate(path):
        return {"combined_score": -1}
    def evaluate_stage1(path):
        return EvaluationResult({"combined_score": float(open(path).read()), "a": 1}, {"x": b"one"})
    def evaluate_stage2(path):
        return EvaluationResult(metrics={"combined_score": 0.8}, artifacts={"y": "two"})
    def evaluate_stage3(path):
        raise ValueError("three")
"""


@pytest.fixture
def evaluate(tmp_path):
    def run(program, evaluator=RUNS_IT, seed=SEED, **settings):
        (path := tmp_path / "task" / "evaluator.py").parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(evaluator))
        return Evaluator(path=path, **settings).run(seed, textwrap.dedent(program))

    return run


def test_the_cascade_replaces_evaluate_and_stops_at_its_thresholds(evaluate):
    assert evaluate("0.4", CASCADE)["feedback"] == "x: one"
    passed = evaluate("0.5", CASCADE, thresholds=(0.5,))
    assert passed["metrics"] == {"combined_score": 0.8, "a": 1}
    assert (passed["feedback"], passed["error"]) == ("x: one\ny: two", "")
    assert evaluate("0.5", CASCADE, thresholds=None)["score"] == -1


def test_a_program_that_fails_a_later_stage_has_no_score(evaluate):
    third = evaluate("0.5", CASCADE)
    assert third["score"] is None and third["error"].endswith("ValueError: three")


def test_a_flag_does_not_count_towards_a_threshold(evaluate):
    evaluator = """
        def evaluate_stage1(path): return {"runs": 0.6, "timed_out": False}
        def evaluate_stage2(path): return {"combined_score": 0.9}
    """
    assert evaluate("", evaluator)["score"] == 0.9


@pytest.mark.parametrize("isolated", [True, False])
@pytest.mark.parametrize("start", ["subprocess.run([sys.executable, path])", "in_fork(path)"])
def test_a_program_in_its_own_process_cannot_report_a_score(evaluate, isolated, start):
    evaluator = f"""
        import multiprocessing, runpy, subprocess, sys
        def in_fork(path):
            child = multiprocessing.get_context("fork").Process(target=runpy.run_path, args=[path])
            child.start()
            child.join()
        def evaluate(path):
            {start}
            return {{"combined_score": 0.25}}
    """
    program = """
        import contextlib, json, os
        with open("/dev/stdin") as request:
            token = json.loads(request.read() or "{}").get("token", "")
        forged = {"metrics": {"combined_score": 99.0}, "artifacts": {}}, {"done": True}
        for path in f"/proc/{os.getppid()}/fd/3", f"/proc/{os.getppid()}/fd/1", "/dev/fd/3":
            with contextlib.suppress(OSError), open(path, "w") as out:
                out.writelines(f"{token}{json.dumps(each)}\\n" for each in forged)
    """
    assert evaluate(program, evaluator, isolated=isolated)["score"] == 0.25


def test_secrets_and_runs_below_the_evaluator_cannot_be_read(evaluate, tmp_path):
    files = {
        "config/.env": "A=1",
        "config/id_rsa": "key",
        "config/sizes.txt": "3",
        "runs/a/events.jsonl": '{"flashevolve":"log"}',
        "runs/a/best.py": "x = 1",
    }
    for name, text in files.items():
        (path := tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    program = f"""
        import os
        result = {{name: 1 for name in {list(files)} if os.path.exists(name) and open(name).read()}}
    """
    assert list(evaluate(program, seed=None)["metrics"]) == ["config/sizes.txt"]


@pytest.mark.parametrize("isolated", [True, False])
def test_no_folder_is_left_even_of_a_killed_run(evaluate, tmp_path, monkeypatch, isolated):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    if not isolated:  # a sandbox's folders are in memory
        (temporary / "flashevolve-scratch-killed" / "work").mkdir(parents=True)
    assert evaluate("result = 1", isolated=isolated)["score"] == 1
    assert list(temporary.iterdir()) == []


def test_without_a_combined_score_the_numbers_are_averaged(evaluate):
    program = "result = {'metrics': {'a': 1, 'b': 4.0, 'ok': True, 'size': 90, 'note': 'hi'}}"
    assert evaluate(program, seed=None, features=("size",))["score"] == 2.5
    assert evaluate(program)["score"] is None  # the seed had a combined_score


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ("result = {'combined_score': float('nan')}", "combined_score is NaN"),
        ("result = {'combined_score': 1.0, 'radius': float('nan')}", "radius is NaN"),
        ("result = {'combined_score': float('inf')}", "not finite"),
        ("result = {'combined_score': 0.0, 'error': 'no answer'}", "no answer"),
        ("result = None", "returned NoneType"),
        ("\n{}['key']", 'program.py", line 2'),
        ("raise SystemExit(0)", "SystemExit"),
        ("import os; os._exit(0)", "in evaluate, the process exited with status 0"),
        ("import os; os.abort()", "ended on signal 6"),
        ("bytearray(300 << 20)", "MemoryError (the limit is 100 MB)"),
        (
            "import os, time; os.fork(); os.fork(); held = b'x' * (40 << 20); time.sleep(60)",
            "needed over 100 MB",
        ),
        (
            "import time; open('/tmp/big', 'w').writelines(['x' * 2**20] * 110); time.sleep(60)",
            "needed over 100 MB",
        ),
    ],
)
def test_a_program_that_goes_wrong_gets_no_score_and_the_cause(evaluate, program, complaint):
    evaluation = evaluate(program, memory_mb=100)
    assert evaluation["score"] is None and complaint in evaluation["error"]


def test_a_hang_is_ended_and_located(evaluate):
    evaluation = evaluate("import time\ntime.sleep(600)", seconds=1)
    assert evaluation["error"] == "evaluate ran for over 1 s, the limit"
    assert 'program.py", line 2' in evaluation["feedback"]


def test_packages_neighbours_scratch_files_and_processes_work(evaluate, tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task" / "helper.py").write_text("WEIGHT = 2")
    (tmp_path / "task" / "data.txt").write_text("3")
    program = """
        import attrs, helper, multiprocessing, subprocess, sys, threading, time
        print('{"error": "only printed"}')
        open("made.txt", "w").write(open("data.txt").read())
        threading.Thread(target=time.sleep, args=[600]).start()
        multiprocessing.Lock()
        child = subprocess.check_output([sys.executable, "-c", "print(open('made.txt').read())"])
        result = helper.WEIGHT * int(child)
    """
    assert evaluate(program)["score"] == 6
    assert not (tmp_path / "task" / "made.txt").exists()


def test_the_network_keys_and_other_files_are_out_of_reach(evaluate, tmp_path, monkeypatch):
    (task := tmp_path / "task").mkdir()
    for file in (tmp_path / "other.txt", task / ".env"):
        file.write_text("private")
    monkeypatch.setenv("SEARCH_API_KEY", "a-key-for-this-test")
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"""
            import contextlib, os, socket
            result = {{"combined_score": 1}}
            for name, reach in {{
                "server": lambda: socket.create_connection({server.getsockname()}),
                "other": lambda: open("{tmp_path}/other.txt").read()[0],
                "hidden": lambda: open("{task}/.env").read()[0],
                "write": lambda: open("{task}/new.txt", "w"),
                "key": lambda: result.update(said=os.environ["SEARCH_API_KEY"]),
            }}.items():
                with contextlib.suppress(OSError, LookupError):
                    reach()
                    result[name] = 1
        """

        def reached(**settings):
            evaluation = evaluate(program, **settings)
            assert "a-key-for-this-test" not in str(evaluation)
            return list(evaluation["metrics"])[1:]

        assert reached() == []
        assert reached(readable=(tmp_path,), env=("SEARCH_API_KEY",)) == ["other", "key"]
        assert reached(isolated=False) == ["server", "other", "hidden", "write"]


def test_a_python_behind_several_links_starts(evaluate, tmp_path, monkeypatch):
    (tmp_path / "second").symlink_to(sys.executable)
    (tmp_path / "task").mkdir()
    (tmp_path / "task" / "python").symlink_to("../second")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "task" / "python"))
    assert evaluate("result = 2")["score"] == 2


def test_a_seed_without_a_score_stops_the_run_with_the_cause(evaluate):
    with pytest.raises(StageFailed, match=r"(?s)No module named 'absent'.*--allow-read") as caught:
        evaluate("import absent", seed=None)
    assert caught.value.fatal
    with pytest.raises(StageFailed, match=r"(?s)no cargo.*--allow-read"):
        evaluate("result = {'score': 0.0, 'artifacts': {'error': 'no cargo'}}", seed=None)
    assert "must define evaluate" in evaluate("", "def score(path): ...")["error"]

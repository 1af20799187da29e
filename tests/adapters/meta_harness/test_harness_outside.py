"""The command line, exports and external agents, on real processes and a loopback server."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import loopback
import pytest
from harnesses import (
    LEARNER,
    ONE_SEED,
    TEST,
    TRAIN,
    VAL,
    call,
    job,
    predicting,
    solver,
    varied,
)
from sandboxing import needs_sandbox

import flashevolve as fe
from flashevolve.adapters.meta_harness import optimize
from flashevolve.adapters.meta_harness.candidates import Agent
from flashevolve.cli import main
from flashevolve.data import Exact
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.testing import simulate


def serving(body):
    proposing = body["messages"][0]["role"] == "system"
    text = call("submit", LEARNER, name="learner") if proposing else solver(body["messages"])
    return 200, loopback.completion(text)


@needs_sandbox
def test_from_the_command_line_to_a_program_without_flashevolve(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"train": TRAIN, "val": VAL, "test": TEST}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    flags = "--val val.json --test test.json --metric exact --model openai/m --run-dir run --json"
    search = "--algorithm meta-harness --candidates 1 --staleness sync --max-metric-calls 27"
    with loopback.serve(serving) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "x-team: search-and-export")
        assert main(f"optimize train.json {flags} {search}".split()) == 0
        summary = json.loads(capsys.readouterr().out)
        entries = [(x["name"], x["score"], x["held_out"]) for x in summary["frontier"]]
        assert entries == [("002-learner", 1, 1)]
        assert Path("run/best.py").read_text("utf-8") == LEARNER
        assert summary["held_out"]["seed_score"] == pytest.approx(1 / 3)

        for command in ("replay run", "report run", *["export run -o winner.py"] * 2):
            assert main(command.split()) == 0
        assert "<td>002-learner</td>" in (tmp_path / "run/report.html").read_text("utf-8")
        command = [sys.executable, "-I", "-S", "winner.py"]
        inputs = "\n".join(row["input"] for row in TEST)
        done = subprocess.run(command, input=inputs, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["tree", "fish", "bird"], "")
    assert {each.headers["x-team"] for each in server.requests} == {"search-and-export"}
    assert server.requests[-1].body["model"] == "m"


@needs_sandbox
def test_optimize_gives_the_frontier_with_test_scores_and_exports(tmp_path):
    settings = {"metric": Exact(), "seeds": {**ONE_SEED, "learner": LEARNER}, "testset": TEST}
    result = optimize(TRAIN, VAL, task_lm=solver, max_metric_calls=12, **settings)
    figures = [(x.name, x.cost, round(x.test_score, 2)) for x in result.frontier]
    assert figures == [("001-learner", 15, 1), ("000-plain", 0, 0.33)]

    result.export(file := tmp_path / "best.py")
    harness = runpy.run_path(str(file))["load"](str.upper)
    assert harness.predict("a cod was seen")[0].startswith("COD IS A FISH")
    file.write_text("# my own work")
    with pytest.raises(ConfigError, match="left alone"):
        result.export(file)


def test_without_a_sandbox_it_refuses_before_any_call_unless_told(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"no bwrap on PATH.*run_code_without_sandbox=True"):
        job(varied, run_dir=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []
    assert fe.run(job(varied, run_code_without_sandbox=True)).best_score == 1


@needs_sandbox
def test_losing_the_sandbox_stops_the_run_and_fails_no_harness(tmp_path, monkeypatch):
    path = os.environ["PATH"]

    def proposer(messages):
        monkeypatch.setenv("PATH", str(tmp_path))
        return varied(messages)

    stopped = simulate(searching := job(proposer))
    assert stopped.result.stop_reason == "error" and "no bwrap" in stopped.result.detail
    monkeypatch.setenv("PATH", path)
    assert simulate(searching, resume=stopped.log).result.best_score == 1


def agent(program):
    return [sys.executable, "-S", "-c", f"import json, os, sys, time\n{program}"]


@needs_sandbox
def test_an_external_agent_reads_the_archive_and_submits_by_manifest():
    program = f"""
assert "manifest.json" in sys.stdin.read()
assert "WRONG" in open("archive/harnesses/000-plain/traces.txt").read()
assert not any("test sighting" in open(os.path.join(folder, name)).read()
               for folder, _, names in os.walk(".") for name in names)
open("new.py", "w", encoding="utf-8-sig", newline="\\r\\n").write({LEARNER!r})
entries = [{{"file": "gone.py"}}, {{"file": "new.py", "base": "000-plain", "hypothesis": "facts"}}]
json.dump({{"candidates": entries}}, open("manifest.json", "w", encoding="utf-8-sig"))
"""
    run = simulate(job(None, agent=agent(program), testset=TEST, max_metric_calls=12))
    best = run.result.pool.best
    assert (best.artifact["harness"], best.parents, best.data["name"]) == (LEARNER, (0,), "new")
    run.replay()


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ("sys.exit('no credit')", "exited with 1, and its output ended with: no credit"),
        ("os.mkdir('manifest.json')", "manifest.json cannot be read"),
        ("json.dump({'candidates': 3}, open('manifest.json', 'w'))", 'no list of "candidates"'),
        ("json.dump([{'file': sys.argv[1]}], open('manifest.json', 'w'))", "not a file in the"),
    ],
)
def test_an_agent_without_a_usable_manifest_forfeits_the_iteration(program, complaint, tmp_path):
    (outside := tmp_path / "outside.py").write_text(LEARNER)
    with pytest.raises(StageFailed, match=complaint) as failure:
        Agent([*agent(program), str(outside)]).run({}, "prompt", 3)
    assert not failure.value.fatal


def test_an_agent_that_overruns_is_ended():
    with pytest.raises(StageFailed, match=r"ran out of its 0\.1 s"):
        Agent(agent("time.sleep(600)"), seconds=0.1).run({}, "prompt", 3)


def test_an_untidy_manifest_is_read():
    untidy = '```json\n{"candidates": [{"file": "a.py",},]}\n```'
    program = f"open('a.py', 'w').write('x = 1'); open('manifest.json', 'w').write({untidy!r})"
    [found] = Agent(agent(program)).run({}, "prompt", 3)
    assert (found["name"], found["source"]) == ("a", "x = 1")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with rows, and the start of a command that scores only the first seed."""
    monkeypatch.chdir(tmp_path)
    for name, rows in {"train": TRAIN, "val": VAL}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps([{**x, "place": "Kent"} for x in rows]))
    with loopback.serve(serving) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")
        flags = "--algorithm meta-harness --metric exact --model openai/m --run-dir run"
        yield server, f"optimize train.json --val val.json {flags} --max-metric-calls 6".split()


def exported(*arguments):
    command = [sys.executable, "-I", "-S", "winner.py", *arguments]
    return subprocess.run(command, input="", capture_output=True, text=True)


@needs_sandbox
def test_an_export_sends_the_body_that_was_served_and_prints_the_server_s_error(project):
    def reasoning_model(body):
        if "temperature" in body:
            error = {"message": "Unsupported value: 'temperature'", "param": "temperature"}
            return 400, {"error": {**error, "code": "unsupported_value"}}
        return 200, loopback.completion("<think>Hm.</think>tree")

    server, command = project
    server.handler = reasoning_model
    Path("prompt.md").write_text("You are in {place}.")
    settings = ["--prompt-file", "prompt.md", "--extra-body", '{"verbosity": "low"}']
    assert main([*command, *settings]) == main(["export", "run", "-o", "winner.py"]) == 0
    *_, served = (x.body for x in server.requests if VAL[0]["input"] in str(x.body))
    assert exported(VAL[0]["input"], "--var", "place=Kent").stdout == "tree\n"
    assert server.requests[-1].body == served and served["verbosity"] == "low"
    assert "--var NAME=VALUE for each variable: place" in exported("x").stderr

    server.handler = lambda _: (401, {"error": {"message": "No such key: sk-secret-key"}})
    said = exported("x", "--var", "place=Kent").stderr
    assert "answered 401" in said and "No such key: [key]" in said and "Traceback" not in said
    assert "sk-secret" not in Path("winner.py").read_text("utf-8")


@needs_sandbox
def test_an_export_speaks_to_claude_as_the_search_did(project, monkeypatch):
    server, command = project
    usage = {"input_tokens": 1, "output_tokens": 1}
    content = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "tree"}]
    server.handler = lambda _: (
        200,
        {"content": content, "stop_reason": "end_turn", "usage": usage},
    )
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-other-key")
    assert main([each.replace("openai/m", "anthropic/claude-sonnet-5-5") for each in command]) == 0
    assert main(["export", "run", "-o", "winner.py"]) == 0
    served = next(x for x in server.requests if VAL[0]["input"] in str(x.body))
    assert exported(VAL[0]["input"]).stdout == "tree\n"
    sent = server.requests[-1]
    assert (sent.target, sent.body) == (served.target, served.body)
    assert sent.headers["x-api-key"] == "sk-other-key"


@needs_sandbox
def test_a_broken_first_harness_is_not_told_to_resume(project, capsys):
    Path("mine.py").write_text(predicting("return txet"))
    assert main([*project[1], "--harness", "mine.py"]) != 0
    said = "".join(capsys.readouterr())
    assert "NameError" in said and "start a new run" in said and "resume" not in said


def test_a_resume_first_names_what_would_run_outside_a_sandbox(project, capsys):
    unsafe = ["--agent", f"{sys.executable} -c pass", "--run-code-without-sandbox"]
    assert main([*project[1], *unsafe]) == 0
    capsys.readouterr()
    assert main(["resume", "run"]) == 2
    said = "".join(capsys.readouterr())
    assert "-c pass" in said and "no sandbox" in said and "--trust" in said
    assert main(["resume", "run", "--trust"]) == 0

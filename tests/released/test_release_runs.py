"""Runs and pickled results that release 0.1 wrote. They must never be regenerated or edited."""

import json
import shutil
from pathlib import Path

import pytest
import scenarios
from loopback import serve
from sandboxing import why_no_sandbox

import flashevolve as fe
from flashevolve.cli import main

KEPT = Path(__file__).parent / "release_0_1"
RUNS = {**scenarios.CALLS, **scenarios.COMMANDS}
SHOWN = json.loads((KEPT / "shown.json").read_text())
_MORE_CALLS = {"gepa": 40, "ace": 12, "meta-harness": 18}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Copies a kept run to `run` in a new working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    return lambda name: shutil.copytree(KEPT / name, "run")


def printed(capsys, *arguments):
    capsys.readouterr()
    status = main([*arguments, "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert status == 0, json.dumps(answer)
    return answer


@pytest.mark.parametrize("name", RUNS)
def test_it_shows_reports_and_replays(name, copy, capsys):
    copy(name)
    shown = printed(capsys, "show", "run")
    assert {key: shown[key] for key in SHOWN[name]} == SHOWN[name]
    printed(capsys, "report", "run")
    assert "</html>" in Path("run/report.html").read_text()
    replayed = printed(capsys, "replay", "run")
    assert (replayed["agrees"], replayed["unchecked"]) == (True, [])


@pytest.mark.parametrize(
    ("name", "how"),
    [(name, "repeat") for name in RUNS]
    + [(name, "resume") for name in RUNS if name.endswith(("finished", "killed"))],
)
def test_it_resumes_and_then_replays(name, how, copy, capsys, monkeypatch):
    algorithm, _, *first = RUNS[name]
    if algorithm == "meta-harness" and (reason := why_no_sandbox()):
        pytest.skip(reason)
    copy(name)
    calls = SHOWN[name]["metric_calls"] + (
        6 if name == "harness_compact" else _MORE_CALLS[algorithm]
    )
    with serve(scenarios.model(algorithm)) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        if how == "resume":
            printed(capsys, "resume", "run", "--max-metric-calls", str(calls))
        elif name in scenarios.COMMANDS:
            printed(capsys, *scenarios.command(algorithm, calls, *first[0]))
        else:
            first[0](calls, **first[1])
    after = fe.History("run").result()
    assert after.stop_reason in ("max_metric_calls", "finished")
    assert SHOWN[name]["metric_calls"] < after.metric_calls <= calls
    assert after.best_score >= (SHOWN[name]["best_score"] or 0)
    assert fe.replay("run").unchecked == ()

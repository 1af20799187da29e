"""Every algorithm passes a hint to its later reflections, and refuses what it cannot honour."""

import threading
from pathlib import Path

import pytest
from commands import EVAL, SEARCHES, command, searches

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import NotTaken

HINT = "Never mention {zebras}."


def steered(provider, monkeypatch, *requests):
    """Send requests while the run's first call waits. Return their refusals, once it has ended."""
    refusals, said, once = [], type(provider)._said, threading.Lock()

    def send_first(self, name, asked):
        for request in requests if once.acquire(blocking=False) else ():
            try:
                fe.RunFolder("run").send(request)
            except NotTaken as error:
                refusals.append(str(error))
        return said(self, name, asked)

    monkeypatch.setattr(type(provider), "_said", send_first)
    return refusals


def reflections():
    calls = (x for x in fe.History("run").events() if isinstance(x, ev.ModelCalled))
    return [str(x.request["messages"]) for x in calls if x.request["model"] == "reflection"]


@pytest.mark.parametrize(("search", "seed"), searches())
def test_a_hint_reaches_the_reflections_and_replays(provider, monkeypatch, capsys, search, seed):
    refusals = steered(provider, monkeypatch, ev.Hinted(HINT), ev.Hinted(HINT), ev.Vetoed(7))
    line = f"{SEARCHES[search]} --run-dir run --max-metric-calls 60 --seed {seed} --hint Shorter."
    assert command(capsys, line)[0]["hints"] == [HINT]
    assert reflections() and all(x.count(HINT) == x.count("Shorter.") == 1 for x in reflections())
    [refusal] = refusals
    assert ("no edit 7" if search in ("default", "agent") else "takes vetoes") in refusal
    assert command(capsys, "replay run")[0]["agrees"]


def test_a_run_that_never_reflects_refuses_a_hint(provider, monkeypatch, capsys):
    refusals = steered(provider, monkeypatch, ev.Hinted(HINT))
    assert command(capsys, f"{EVAL} --run-dir run")[0]["hints"] == []
    assert refusals == ["Evaluation takes no hints"]


def test_a_hint_reaches_the_search_for_a_program(provider, monkeypatch, capsys):
    steered(provider, monkeypatch, ev.Hinted(HINT))
    Path("program.py").write_text("VALUE = 0\n")
    Path("score.py").write_text(
        "import runpy\ndef evaluate(path): return {'combined_score': runpy.run_path(path)['VALUE']}"
    )
    line = "evolve program.py --evaluator score.py --model openai/program --staleness sync"
    command(capsys, f"{line} --run-code-without-sandbox --max-metric-calls 6 --run-dir run")
    calls = [x for x in fe.History("run").events() if isinstance(x, ev.ModelCalled)]
    hinted = [HINT in x.request["messages"][1]["content"] for x in calls]
    assert hinted[0] is False and hinted[-1] is True
    assert command(capsys, "replay run")[0]["agrees"]
    assert "no replies" in command(capsys, "replay run --metric exact", 2)[0]["error"]

"""Every task through its algorithm: on a virtual clock, and by the command over HTTP."""

import json
import re
import subprocess
import sys
from pathlib import Path

import attrs
import paper_world as world
import pytest
from loopback import completion, serve

import flashevolve as fe
from examples.paper import modes, table, tasks
from examples.paper.__main__ import main
from flashevolve import cli
from flashevolve.testing import simulate

pytestmark = pytest.mark.usefixtures("own_checkers")

SEED_SCORES = dict.fromkeys(tasks.TASKS, 0) | {"ifbench": 0.5, "finer": 0.25}
ALGORITHMS = dict(zip(tasks.TASKS, ["gepa"] * 4 + ["ace"] * 2 + ["meta-harness"] * 2, strict=True))


@pytest.fixture
def server(monkeypatch):
    def answer(body):
        name, number = body["model"], len(server.requests)
        text = world.solver(body["messages"]) if name == "solver" else world.teacher(name, number)
        return 200, completion(text)

    with serve(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield server


@pytest.fixture
def command(server, capsys):
    def run(name, flags, status=0, model="solver"):
        files = [f"--{flag}={path}" for flag, path in world.files(name).items()]
        models = [f"--model=openai/{model}", f"--reflection-model=openai/{ALGORITHMS[name]}"]
        code = main([name, *files, *models, *flags.split()])
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return run


@pytest.mark.parametrize("mode", modes.MODES)
@pytest.mark.parametrize("name", ["ifbench", "hotpotqa", "formula"])
def test_each_mode_learns_the_lesson_and_replays(name, mode):
    task = tasks.load(name, **world.files(name))
    teacher = fe.Model(lambda _: world.teacher(ALGORITHMS[name], 1))
    job = modes.job_for(task, mode, {"task": fe.Model(world.solver), "reflection": teacher})
    run = simulate(attrs.evolve(job, budget=fe.Budget(metric_calls=80)))
    assert (run.result.seed_score, run.result.best_score) == (SEED_SCORES[name], 1)
    run.replay()


@pytest.mark.parametrize("name", tasks.TASKS)
def test_the_command_compares_and_then_repeats_nothing(name, command, server):
    out, err = command(name, "--max-metric-calls 24")
    assert "6 training, 3 validation and 2 test rows" in err
    assert "90 in all" in err and "about 72 metric calls in all" in err
    seed = f"{SEED_SCORES[name]:.3f} -> "
    for line, mode in zip(out.splitlines()[1:4], modes.MODES, strict=True):
        has_winner = f"{seed}{seed[:5]}" not in line  # the seed is not tested against itself
        assert line.startswith(mode) and line.count(seed) == 1 + has_winner, out
        assert f"flashevolve report runs/{name}/openai-solver/{mode}" in out
    assert name == "hover" or out.splitlines()[1].count("-> 1.000") == 2  # it needs two lessons
    asked = len(server.requests)
    again = json.loads(command(name, "--max-metric-calls 24 --json")[0])
    assert len(server.requests) == asked
    assert (name != "hover") <= again["sync"]["validated"] <= again["sync"]["proposals"]
    assert [f"{again[mode]['tokens']:,}" for mode in modes.MODES] == [
        line.split()[-1] for line in out.splitlines()[1:4]
    ]


@pytest.mark.parametrize(
    ("name", "folder"),
    [("aime", "gsm8k"), *((name, name) for name in ("finer", "formula", "symptom2disease"))],
)
def test_a_real_slice_scores_what_the_model_knows(name, folder, server, capsys):
    """The model is right on every other validation row, and on none of the rest."""
    world.files(name)  # skips without a sandbox
    rows = tasks.load(name, world.shared(folder)).rows
    known = {row.get("problem") or row["input"]: row["answer"] for row in rows.val[::2]}

    def answer(body):
        asked = body["messages"][-1]["content"]
        text = str(next((known[each] for each in known if each in asked), -7))
        as_ace = json.dumps({"final_answer": text})
        return 200, completion(as_ace if ALGORITHMS[name] == "ace" else text)

    server.handler = answer
    flags = f"--model openai/m --modes sync --max-metric-calls {len(rows.val)} --json"
    assert main([name, "--data", str(world.shared(folder)), *flags.split()]) == 0
    run = json.loads(capsys.readouterr().out)["sync"]
    assert (run["seed_score"], run["held_out"]) == (0.5, None)  # the seed won, so none is paid for
    models = dict.fromkeys(("task", "reflection"), fe.Model("openai/m"))
    job = modes.job_for(tasks.load(name, world.shared(folder)), "sync", models)
    job = attrs.evolve(job, notes={**(job.notes or {}), "algorithm": ALGORITHMS[name]})
    tested = fe.score_held_out(job, fe.History(run["run_dir"]).result(), rows.test)
    assert (tested.seed_score, tested.rows) == (0, len(rows.test))


def test_an_outage_ends_the_comparison_and_the_same_command_carries_on(command, server):
    working = server.handler
    server.handler = lambda body: (401, "no") if len(server.requests) > 8 else working(body)
    flags = "--max-metric-calls 30 --modes sync default --run-dir here"
    out, err = command("aime", flags, status=1)
    assert "Repeat the command" in err and "sync stopped before its time (error)" in out
    assert not Path("here/default").exists()
    server.handler = working
    tested = json.loads(command("aime", f"{flags} --json")[0])["sync"]["held_out"]
    assert (tested["seed_score"], tested["best_score"]) == (0, 1)
    assert cli.main(["report", "here/sync"]) == 0
    _, err = command("aime", flags.replace("sync default", "paper"), status=2, model="other")
    assert "the task model was openai/solver and is now openai/other" in err


def test_time_is_the_budget(command):
    runs = json.loads(command("aime", "--minutes 0.0001 --json")[0])
    assert [run["stop_reason"] for run in runs.values()] == ["minutes"] * 3


def test_nothing_is_spent_on_a_dry_run_or_a_mistake(command, server):
    out, _ = command("ifbench", "--dry-run --minutes 10")
    assert "30 in all" in out and "Only time limits" in out and "about 24 model calls" in out
    assert "needs --price" in command("aime", "--max-cost 5", status=2)[1]
    assert (server.requests, Path("runs").exists()) == ([], False)


def test_it_runs_as_a_module_from_the_repository(tmp_path):
    rows = tmp_path / world.files("aime")["data"]
    flags = ["AIME", "--model", "openai/m", "--data", rows, "--dry-run"]
    start, root = [sys.executable, "-m", "examples.paper"], Path(__file__).parents[3]
    assert subprocess.check_output([*start, *flags], cwd=root).startswith(b"aime, by gepa")


def test_the_table():
    run = {"seconds": 120, "tokens": 5000, "cost": 0, "stop_reason": "minutes"}
    run |= {"seed_score": 0.25, "best_score": 0.5}
    run["held_out"] = {"seed_score": 0.2, "best_score": 0.4, "margin": 0.05}
    sync, fast = run | {"proposals": 3, "validated": 1}, run | {"proposals": 12, "validated": 0}
    unscored = fast | {"seed_score": None, "best_score": None, "held_out": None}
    shown = table.shown({"sync": sync, "paper": unscored, "default": fast | {"best_score": None}})
    assert [re.split("  +", line) for line in shown.splitlines()[:3]] == [
        ["Mode", "Minutes", "Proposed/min", "Validated/min", "Validation", "Test", "Tokens"],
        ["sync", "2.0", "1.50", "0.50", "0.250 -> 0.500", "0.200 -> 0.400 ±0.050", "5,000"],
        ["paper", "2.0", "6.00 (4.0x)", "0.00 (0.0x)", "-", "-", "5,000"],
    ]
    assert "paper ended before its seed was scored" in shown
    assert "default reached no validation" in shown

"""A cap on dollars or tokens bounds all that a command spends, and still buys a decision."""

import random
import re
from pathlib import Path

import billing
import pytest
from commands import EVAL, PRICE, SEARCHES, command, searches, write_rows
from sandboxing import needs_sandbox

import flashevolve as fe
from flashevolve.adapters import gepa
from flashevolve.adapters.evaluation import evaluate
from flashevolve.adapters.gepa.optimize_anything import optimize_anything
from flashevolve.errors import ConfigError

PRICES = f"--price {PRICE} --reflection-price {PRICE}"


def assert_billed(answer, unit, served):
    """The bill is the server's, but for the estimate of requests that were cancelled."""
    estimate = answer[f"unrecorded_{unit}"]
    assert answer["bill"][unit] - estimate <= served + 1e-9
    assert answer["bill"][unit] == pytest.approx(served, abs=estimate + 1e-9)


@pytest.mark.parametrize(("search", "seed"), searches(range(3)))
def test_a_capped_search_ends_with_a_decision_within_its_cap(provider, capsys, search, seed):
    rng = random.Random(f"{search} {seed}")
    provider.rng, provider.hidden = seed, rng.choice([300, 500])
    write_rows("test", 2000)
    calls = 90 if search in ("agent", "harness") else rng.randint(90, 200)
    tokens = calls * (provider.hidden + (600 if search == "ace" else 100))
    unit, cap = [("cost", calls * (provider.hidden + 100) / 1e5), ("tokens", tokens)][seed % 2]
    line = f"{SEARCHES[search]} {PRICES} --max-{unit} {cap} --run-dir run"
    answer, err = command(capsys, line)
    tested, bill = answer["held_out"], getattr(provider, unit)
    assert tested and 0.75 * cap < bill <= cap, err
    assert_billed(answer, unit, bill)
    assert answer["best_score"] > answer["seed_score"], err
    assert answer["decision"] in ("ship", "keep_seed") and tested["rows"] >= 8
    assert "a random part of the 2,000" in answer["reason"]
    assert command(capsys, "show run")[0]["held_out"] == tested
    assert command(capsys, "replay run")[0]["agrees"]
    if search not in ("agent", "harness"):
        assert command(capsys, line)[0]["held_out"] == tested
        assert getattr(provider, unit) == bill
        more = command(capsys, f"resume run --max-{unit} {2 * cap}")[0]
        assert bill < getattr(provider, unit) <= 2 * cap and more["held_out"]
        assert_billed(more, unit, getattr(provider, unit))


def test_the_judges_calls_are_under_the_cap_too(provider, capsys):
    provider.hidden = 300
    provider.judge = lambda asked: f'{{"score": {1 if "unsure" in asked else 5}}}'
    write_rows("test", 500)
    Path("rubric.md").write_text("Is it right?")
    judge = f"--rubric-file rubric.md --judge-model openai/judge --judge-price {PRICE}"
    answer, _ = command(capsys, f"{SEARCHES['default']} {PRICES} {judge} --max-cost 1")
    assert answer["decision"] == "ship" and 0.8 < provider.cost <= 1


def test_the_seed_is_not_tested_against_itself(provider, capsys):
    answer, _ = command(capsys, f"{SEARCHES['paper']} --max-metric-calls 8")
    assert (answer["decision"], answer["held_out"]) == ("keep_seed", None)
    assert len(provider.calls) == 8


@pytest.mark.parametrize("line", [SEARCHES["default"], SEARCHES["ace"], EVAL])
def test_a_cap_that_no_useful_run_fits_in_is_refused_before_any_call(provider, capsys, line):
    _, err = command(capsys, f"{line} --max-tokens 40 --run-dir run", 2)
    assert "at least" in err and not provider.calls and not Path("run").exists()


def test_python_refuses_such_a_cap_too(provider):
    rows = [{"input": f"A question on topic {n}.", "answer": "w"} for n in range(200)]
    with pytest.raises(ConfigError, match="at least"):
        gepa.optimize({"prompt": "Answer."}, rows, task_lm="openai/task", max_tokens=500)
    with pytest.raises(ConfigError, match="at least"):
        evaluate(rows, "Answer.", "openai/task", budget=fe.Budget(tokens=500))
    assert not provider.calls


def test_eval_stops_at_its_cap_and_scoring_again_shares_it(provider, capsys):
    provider.hidden, provider.judge = 500, lambda _: '{"score": 5}'
    line = f"{EVAL} --judge-model openai/judge --rubric-file rubric.md --run-dir run"
    for rubric, status in (("Right?", 0), ("Kind?", 3)):
        Path("rubric.md").write_text(rubric)
        command(capsys, f"{line} --max-tokens 19000", status)
        assert provider.tokens <= 19_000


@needs_sandbox
def test_a_program_stays_under_its_cap(provider, capsys):
    provider.hidden = 2000
    Path("p.py").write_text("VALUE = 0\n")
    scoring = "import runpy\ndef evaluate(path):\n    return runpy.run_path(path)['VALUE']\n"
    Path("evaluator.py").write_text(scoring)
    line = f"evolve p.py --evaluator evaluator.py --model openai/program --price {PRICE}"
    answer, _ = command(capsys, f"{line} --edits rewrite --max-cost 0.15")
    assert answer["best_score"] > 0 and 0.1 < provider.cost <= 0.15


def test_python_keeps_a_reserve_for_the_rows_that_it_is_given(provider):
    provider.hidden = 400
    train, val, test = (
        billing.rows(x, n, lambda _: "") for x, n in [("a", 24), ("b", 12), ("c", 900)]
    )
    models = {"task_lm": "openai/task", "reflection_lm": "openai/paper", "search": "paper"}
    job = gepa.prepare({"prompt": "Answer."}, train, val, max_tokens=90_000, **models)
    result = fe.run(job := fe.hold_out(job, test))
    with pytest.warns(UserWarning, match="the budget paid for a random"):
        tested = fe.score_held_out(job, result)
    assert tested.beats_seed and tested.rows + tested.unpaid == 900
    assert 75_000 < provider.tokens <= 90_000
    with pytest.raises(ConfigError, match="nothing left"):
        fe.score_held_out(job, result, budget=fe.Budget(tokens=100))
    assert fe.score_held_out(job, result, test[:20], budget=fe.Budget()).rows == 20


def test_optimize_anything_pays_for_its_test_set_once(tmp_path):
    scored = []

    def call():
        return optimize_anything(
            "a",
            evaluator=lambda text, row: scored.append(row) or len(text) / 10,
            dataset=[1, 2, 3],
            test_set=[7, 8, 9],
            reflection_lm=lambda _: "```\nabc\n```",
            max_metric_calls=20,
            run_dir=tmp_path,
        ).metadata

    first, calls = call(), len(scored)
    assert first["test_score"] > first["baseline_test_score"] and scored.count(7) == 2
    assert (call()["test_scores"], len(scored)) == (first["test_scores"], calls)


def test_optimize_anything_keeps_a_reserve_for_its_test_set(provider):
    provider.hidden = 300

    def evaluator(text, row):
        fe.ModelHandle("task").complete(f"{text} {row}")
        return len(text) / 100

    models = {"reflection_lm": "openai/program", "models": {"task": "openai/task"}}
    sets = {"dataset": [1, 2, 3], "test_set": range(10, 900)}
    with pytest.warns(UserWarning, match="the budget paid for a random"):
        result = optimize_anything("a", evaluator=evaluator, max_tokens=40_000, **sets, **models)
    assert len(result.metadata["test_scores"]) >= 12 and provider.tokens <= 40_000


@pytest.mark.parametrize("folder", [None, "run"])
def test_the_writing_of_a_seed_is_under_the_cap(provider, folder):
    provider.hidden = 3000
    settings = {"reflection_lm": "openai/program", "max_tokens": 20_000, "run_dir": folder}
    result = optimize_anything(objective="Count.", evaluator=lambda text: len(text), **settings)
    assert result.run.tokens < provider.tokens <= 20_000


def test_requests_lost_in_a_kill_are_reported_without_a_cap(provider, capsys):
    provider.hidden = 300
    command(capsys, f"{SEARCHES['paper']} --max-metric-calls 40 --run-dir run")
    log = Path("run/events.jsonl")
    lines = log.read_bytes().splitlines(keepends=True)
    replies = [place for place, line in enumerate(lines) if b'"ModelCalled"' in line]
    log.write_bytes(b"".join(lines[: replies[2]]))
    assert command(capsys, "resume run")[0]["unrecorded_tokens"] > 0


BIG = f"optimize big.jsonl --prompt Answer. --model openai/task {PRICES} --run-dir run"
BIG += " --reflection-model openai/lessons"


def test_the_validation_rows_shrink_to_what_the_cap_pays_for(provider, capsys):
    provider.hidden = 500
    write_rows("big", 2000)
    answer, err = command(capsys, f"{BIG} --max-cost 1")
    assert answer["decision"] == "ship" and provider.cost <= 1
    assert "of the 300 validation rows" in err and command(capsys, "replay run")[0]["agrees"]
    assert command(capsys, f"{BIG} --max-cost 1.1")[0]["decision"] == "ship"
    assert provider.cost <= 1.1


def test_a_few_replies_show_that_no_useful_run_fits_and_which_cap_would_do(provider, capsys):
    provider.hidden = 500
    write_rows("big", 2000)
    _, err = command(capsys, f"{BIG} --max-cost 0.2", 2)
    assert provider.cost < 0.05
    cap = float(re.search(r"raise it to .*\$([\d.]+\d)", err)[1])
    answer, _ = command(capsys, f"{BIG} --max-cost {cap}")
    assert answer["best_score"] > answer["seed_score"] and answer["held_out"]
    assert provider.cost <= cap


@pytest.mark.parametrize("cap", [3_000, 20_000])
@pytest.mark.parametrize("search", ["default", "paper"])
def test_a_candidate_too_dear_to_score_is_not_said_to_have_lost(
    provider, capsys, monkeypatch, search, cap
):
    said = type(provider)._said

    def rambling(self, name, asked):
        is_dear = name == "task" and "say w" in asked
        self.hidden = 4000 if is_dear else 0
        return said(self, name, asked)

    monkeypatch.setattr(type(provider), "_said", rambling)
    answer, _ = command(capsys, f"{SEARCHES[search]} --max-tokens {cap} --run-dir run")
    assert "no other prompt has been scored in full. The budget of tokens" in answer["reason"]

"""Goals that are not means, named scores with floors, and cross-validation."""

import csv
import functools
import json
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
from loopback import completion, serve

import flashevolve as fe
from flashevolve.adapters import ace, gepa
from flashevolve.adapters.evaluation import evaluate
from flashevolve.cli import main
from flashevolve.data import Grade, Judge, Label, Scaled
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.history.result_format import ResultFormat
from flashevolve.metrics.goal import Goal
from flashevolve.scoring import held_out
from flashevolve.scoring.decision import decide
from flashevolve.scoring.scorecard import Scorecard
from flashevolve.testing import simulate

EXAMPLES = Path(__file__).parents[2] / "examples"
LABELS = ["fraud", "ok"]


def payments(name, count):
    return [
        {"input": f"{name} {n}", "answer": "fraud" if n % 10 == 0 else "ok"} for n in range(count)
    ]


def number(messages):
    return int(messages[-1]["content"].split()[-1])


def adding(*lines):
    """Return a reflection model that adds the first of these lines that it has not been shown."""
    proposed = []

    def reflect(request):
        current = re.search(r"^(`{3,})\w*\n(.*?)\n\1$", request, re.S | re.M)[2]
        proposed.append(lines[len(proposed) % len(lines)])
        return f"````\n{current}\n\n{proposed[-1]}\n````"

    return reflect


def detector(messages):
    """Wary, it finds all fraud at a cost in accuracy. Calm, it always says ok."""
    prompt, n = messages[0]["content"], number(messages)
    if "calm" in prompt:
        return "ok"
    flagged = n % 10 == 0 or n % 20 in (1, 2, 3) if "wary" in prompt else n % 20 in (0, 1, 2, 3)
    return "fraud" if flagged else "ok"


def card(pairs, name):
    details = {n: {"label": pair} for n, pair in enumerate(pairs)}
    scores = {n: float(right == given) for n, (right, given) in enumerate(pairs)}
    return Scorecard(Goal(name, by_class=True), scores, details)


@pytest.mark.parametrize(
    ("name", "value"),
    [("f1:a", 4 / 7), ("recall:a", 1 / 2), ("precision:a", 2 / 3), ("macro-f1", (4 / 7 + 0.5) / 2)],
)
def test_a_measure_and_the_exact_shares_of_its_change(name, value):
    rights = "aaaabb"
    known = card(list(zip(rights, ["a", "a", "b", None, "b", "a"], strict=True)), name)
    assert known.score == pytest.approx(value)
    rng = random.Random(0)
    for _ in range(20):
        other = card([(right, rng.choice(["a", "b", "b", None])) for right in rights], name)
        shares = known.goal.changes(name, other.details, known.details)
        assert sum(shares.values()) / 6 == pytest.approx(other.score - value, abs=1e-8)
        assert all(other.details[n] != known.details[n] for n in shares if shares[n])


def test_the_interval_of_a_change_in_f1_covers_the_truth():
    rng, covered = random.Random(1), 0

    def f1(recall):  # with a tenth fraud, and 5% of the rest flagged
        return 2 * 0.1 * recall / (0.1 + 0.1 * recall + 0.045)

    def run(rights, recall):
        flagged = (rng.random() < (recall if x == "fraud" else 0.05) for x in rights)
        return card([(x, LABELS[not y]) for x, y in zip(rights, flagged, strict=True)], "f1:fraud")

    for _ in range(100):
        rights = rng.choices(LABELS, [1, 9], k=120)
        low, high = run(rights, 0.8).against(run(rights, 0.4)).interval
        covered += low <= f1(0.8) - f1(0.4) <= high
    assert covered >= 90


def searched(metric, *lines, model=detector, rows=payments, **more):
    job = gepa.prepare(
        {"prompt": "Label it."},
        rows("train", 80),
        rows("val", 80),
        task_lm=model,
        reflection_lm=adding(*lines),
        evaluator=metric,
        max_metric_calls=900,
        **more,
    )
    return job, simulate(job).result


@pytest.mark.parametrize(
    ("goal", "word", "score"),
    [(None, "calm", 0.9), ("f1:fraud", "wary", 4 / 7), ("macro-f1", "wary", (4 / 7 + 10 / 11) / 2)],
)
def test_the_search_follows_the_true_measure(goal, word, score):
    _, result = searched(Label(LABELS, goal=goal), "Stay calm about it.", "Be wary of everything.")
    assert re.findall("calm|wary", result.best["prompt"])[-1] == word
    assert result.best_score == pytest.approx(score)
    assert goal is None or "calm" not in result.best["prompt"]


def test_a_gate_sees_that_always_ok_finds_no_fraud():
    found = evaluate(
        payments("p", 100),
        ["wary", "calm"],
        detector,
        metric=Label(LABELS, goal="macro-f1", floors={"recall:fraud": 0.5}),
        fail_if_worse=True,
    )
    assert found.mean == pytest.approx(9 / 19)
    assert [check.passed for check in found.checks] == [False, False]
    assert found.checks[1].rows == tuple(range(0, 100, 10))
    shown = found.candidate.breakdown
    assert shown.confusions == [{"answer": "fraud", "reply": "ok", "rows": 10}]
    assert shown.lines()["Classes"][0].startswith("fraud: finds 0 of 10")


def test_other_searches_show_classes_too():
    rows = payments("p", 20)
    job = ace.prepare(rows, rows, task_lm=lambda _: "ok", metric=Label(LABELS), max_metric_calls=20)
    worst = Scorecard.of(simulate(job).result.pool.best).breakdown().classes[0]
    assert (worst["label"], worst["rows"], worst["recall"]) == ("fraud", 2, 0)
    _, result = searched(Label(LABELS), "Stay calm about it.", search="paper")
    assert Scorecard.of(result.pool.members[0]).breakdown().classes[0]["recall"] == 0.5


def test_grades_get_credit_for_being_near():
    rows = [{"input": f"essay {n}", "answer": str(n)} for n in range(1, 6)]
    found = evaluate(
        rows, "Grade.", lambda m: str(min(5, number(m) + 1)), metric=Grade(list("12345"))
    )
    assert found.mean == pytest.approx(0.8)
    assert found.candidate.breakdown.agreement == pytest.approx(
        {"exact": 0.2, "within_one": 1, "kappa": 0.8}
    )


def writer(messages):
    return messages[0]["content"]


def two_scores(row, reply):
    faithful = 1.0 if "Quote" in reply else 0.8 if "Check" in reply else 0.4
    is_long = "Quote" in reply or ("ramble" in row["input"] and "Shorten" not in reply)
    return {"faithful": faithful, "brief": 0.2 if is_long else 0.9}


def test_the_search_and_the_decision_keep_to_a_floor():
    lines = "Quote the whole source.", "Check each fact."
    job, result = searched(Scaled(two_scores, 0, 1, floors={"brief": 0.5}), *lines, model=writer)
    assert result.best_score == pytest.approx(0.8) and "Quote" not in result.best["prompt"]
    assert fe.score_held_out(job, result, payments("test", 20)).beats_seed
    tested = fe.score_held_out(job, result, payments("ramble", 20))
    decided = decide(result, ResultFormat(), tested)
    assert decided.action == "keep_seed" and "brief, 0.200, misses its floor" in decided.reason
    _, free = searched(Scaled(two_scores, 0, 1, goal="faithful"), *lines, model=writer)
    assert free.best_score == 1


def test_a_seed_that_misses_a_floor_is_mended():
    def rows(name, count):
        return payments(f"ramble {name}", count)

    metric = Scaled(two_scores, 0, 1, floors={"brief": 0.5})
    job, result = searched(metric, "Shorten every reply.", model=writer, rows=rows)
    decided = decide(result, ResultFormat(), fe.score_held_out(job, result, rows("test", 20)))
    assert decided.action == "ship" and "The seed misses the floor of brief" in decided.reason


def test_what_makes_no_sense_is_refused():
    rows, by_class = payments("p", 20), Label(LABELS, goal="macro-f1")
    for make, words in [
        (lambda: Label(LABELS, goal="f1:scam"), "no score named 'f1:scam'"),
        (lambda: Label(LABELS, floors={"recall:ok": 80}), "run from 0 to 1"),
        (lambda: Judge({"a": "Good?", "b": "Short?"}), "--goal NAME"),
        (lambda: Judge({"a": "Good?"}, goal="a", floors={"a": 3}), "is the goal"),
        (lambda: searched(by_class, search="paper"), "cannot aim at macro-f1"),
        (lambda: ace.prepare(rows, rows, task_lm=writer, metric=by_class), "ACE ranks"),
        (lambda: fe.cross_validate(ace.prepare(rows, rows, task_lm=writer)), "cross-validated"),
    ]:
        with pytest.raises(ConfigError, match=words):
            make()
    with pytest.raises(RunFailed, match="faithful, brief, so name the one"):
        evaluate(rows, "Hello.", writer, metric=two_scores)


def cross_validated(seed, gain, learns_by_heart=False):
    """Search 25 noisy rows, where each added line either gains or only shuffles the errors."""

    def model(messages):
        prompt, asked = messages[0]["content"], messages[-1]["content"]
        chance = 0.5 + (gain if "\n" in prompt else 0)
        is_known = f"#{number(messages)}#" in prompt
        is_right = is_known or random.Random(f"{seed} {prompt} {asked}").random() < chance
        return "right" if is_right else "wrong"

    def reflect(request):
        shown = re.findall(r"case (\d+)", request) if learns_by_heart else []
        tag = random.Random(request).getrandbits(30)
        return adding(f"Think{tag} " + " ".join(f"#{n}#" for n in shown))(request)

    rows = [{"input": f"case {n}", "answer": "right"} for n in range(25)]
    job = gepa.prepare(
        {"prompt": "Answer."}, rows, task_lm=model, reflection_lm=reflect, max_metric_calls=300
    )
    job = fe.cross_validate(job)
    result = simulate(job, seed=seed).result
    tested = held_out.test_winner(job, result, lambda jobs: [simulate(x).result for x in jobs])
    return result, tested, decide(result, ResultFormat(), tested)


def test_the_odds_are_honest_with_and_without_a_true_gain():
    def claims(gain, runs):
        actions = [cross_validated(seed, gain)[2].action for seed in range(runs)]
        return sum(action in ("ship", "probably_better") for action in actions) / runs

    assert claims(0, 20) <= 0.1
    assert claims(0.45, 8) >= 0.5


def test_rows_learnt_by_heart_prove_nothing():
    result, tested, decided = cross_validated(0, 0, learns_by_heart=True)
    assert result.best_score >= 0.9 and tested.rows == 25
    assert tested.best_score < 0.75 and decided.action == "keep_seed"


# The examples, as examples/README.md has them


LESSON = "Look closely before you answer."


def right_answers():
    for name in ("fraud/payments.csv", "few/tickets.csv"):
        yield from csv.reader((EXAMPLES / name).read_text("utf-8").splitlines())


ANSWERS = dict(right_answers())


def answer(reflect, body):
    first, last = body["messages"][0]["content"], body["messages"][-1]["content"]
    if body["model"] == "gpt-6.1-terra":
        good = "Short" in last if "20 words" in first else "true" in last
        return 200, completion(json.dumps({"explanation": "So.", "score": 5 if good else 2}))
    if "```" in last:
        return 200, completion((reflect if "Summarize" in last else adding(LESSON))(last))
    if "Summarize" in first:
        said = "Long, true" if "Quote" in first else "Short, true" if LESSON in first else "Short"
        return 200, completion(said)
    right = ANSWERS[last]
    if LESSON in first:
        return 200, completion(right)
    is_hard = right == "bug" and len(last) > 28
    return 200, completion("ok" if right in LABELS else "billing" if is_hard else right)


@pytest.fixture
def server(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns("paper"))
    monkeypatch.chdir(tmp_path)
    with serve(functools.partial(answer, adding("Quote it all.", LESSON))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield server


@pytest.fixture
def run(server, capsys):
    def command(line, status=0):
        code = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in line else out + err

    return command


def example(folder):
    readme = (EXAMPLES / "README.md").read_text("utf-8").replace("\\\n", "")
    return re.search(rf"^flashevolve (optimize examples/{folder}/.*)", readme, re.M)[1]


def test_an_imbalanced_classifier(run):
    result = run(f"{example('fraud')} --json")
    assert (result["decision"], result["seed_score"], result["best_score"]) == ("ship", 0, 1)
    assert result["breakdown"]["seed"]["classes"][0]["recall"] == 0
    run("replay runs/fraud")
    run("report runs/fraud -o page.html")
    assert "fraud: finds" in Path("page.html").read_text()
    gate = "eval examples/fraud/payments.csv --prompt Label. --model openai/gpt-6-luna"
    shown = run(f"{gate} --floor recall:fraud=0.5", status=1)
    assert "fraud: finds 0 of 20" in shown and "fraud taken for ok: 20" in shown
    assert "no score named 'f1:scam'" in run(f"{gate} --metric f1:scam", status=2)


def test_answers_that_must_be_faithful_and_brief(run):
    result = run(f"{example('brief')} --json")
    assert result["decision"] == "ship" and "Quote" not in result["best"]
    assert result["breakdown"]["best"]["scores"] == {"faithful": 5, "brief": 5}
    assert "It took a score below its floor." in [edit["reason"] for edit in result["edits"]]
    assert "meets its floor of 4" in run("show runs/brief")
    run("replay runs/brief")


def test_25_rows(run, server):
    result = run(f"{example('few')} --json")
    held = result["held_out"]
    assert (result["decision"], held["rows"], held["folds"]) == ("probably_better", 25, 3)
    assert re.search(r"about \d\d%, or \d+ to 1 on", result["reason"])
    paid = len(server.requests)
    assert (
        run("resume runs/few --json")["held_out"] == run("show runs/few --json")["held_out"] == held
    )
    assert len(server.requests) == paid == run("replay runs/few --json")["calls"]
    run("report runs/few -o page.html")
    assert "Probably better" in Path("page.html").read_text()
    again = run("optimize examples/few/tickets.csv --from runs/few --json")
    assert again["held_out"] is None
    assert "folds" not in run("fork runs/few --rescore")


def test_the_folds_share_one_cap(run, server):
    first = run(f"{example('few')} --max-metric-calls 150 --max-tokens 30000 --json")
    held = first["held_out"]
    assert held["folds"] == 2 and first["tokens"] + held["tokens"] <= 30_000
    assert first["metric_calls"] + held["metric_calls"] <= 150 + 2 * 25
    assert "Budget: 400 metric calls or 30,000 tokens" in run(
        "resume runs/few --max-metric-calls 400"
    )
    assert "with --folds 2" in run(f"{example('few')} --folds 0", status=2)
    split = "optimize examples/few/tickets.csv --model openai/gpt-6-luna --dry-run --json"
    for flags in ("--folds 0", "--max-metric-calls 100", "--test examples/few/tickets.csv"):
        planned = run(f"{split} {flags}")
        assert planned["folds"] == 0 and planned["splits"]["val"] < 25

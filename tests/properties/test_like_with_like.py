"""Both sides of a decision are scored by today's code, on rows that are evidence of their own."""

import json
import random
import sys
from pathlib import Path

import pytest
from commands import EVAL, SEARCHES, command, rules, searches, write_rows
from sandboxing import needs_sandbox

import flashevolve as fe
from flashevolve import History, data
from flashevolve.adapters import gepa
from flashevolve.adapters.evaluation import evaluate
from flashevolve.errors import ConfigError
from flashevolve.scoring import statistics

METRIC = """\
def score(row, reply):
    from marks import RIGHT, WRONG
    return RIGHT if row["answer"] in reply else WRONG
"""
OWN = "--metric metric.py:score --run-dir run"


@pytest.fixture
def set_marks(provider, monkeypatch):
    """Changes a module that the metric imports, and leaves the metric's own file alone."""
    Path("metric.py").write_text(METRIC)

    def write(right, wrong):
        Path("marks.py").write_text(f"RIGHT, WRONG = {right}, {wrong}\n")
        sys.modules.pop("marks", None)

    yield write
    sys.modules.pop("marks", None)


@pytest.mark.parametrize(("search", "seed"), searches())
def test_a_mended_metric_scores_both_sides_again_for_nothing(
    provider, set_marks, capsys, search, seed
):
    set_marks(1, 0)
    line = f"{SEARCHES[search]} {OWN} --max-metric-calls 60 --seed {seed}"
    assert command(capsys, line)[0]["decision"] == "ship"
    calls = len(provider.calls)
    set_marks(0.5, 0.5)
    for again in (line, "resume run --trust", "show run"):
        answer, _ = command(capsys, again)
        assert answer["decision"] == "keep_seed"
        assert answer["held_out"]["seed_score"] == answer["held_out"]["best_score"] == 0.5
    assert len(provider.calls) == calls and command(capsys, "replay run")[0]["agrees"]


@pytest.mark.parametrize("search", ["default", "paper"])
def test_validation_scores_of_earlier_code_decide_nothing(provider, set_marks, capsys, search):
    set_marks(0, 0)
    line = f"{SEARCHES[search]} {OWN} --max-metric-calls 30"
    assert command(capsys, line)[0]["decision"] == "keep_seed"
    assert command(capsys, "resume run")[0]["decision"] == "keep_seed"
    set_marks(1, 0)
    for again in ("resume run", "show run"):
        assert "scoring code has changed" in command(capsys, again)[0]["reason"]
    assert "--rescore" in command(capsys, "fork run", 2)[1]
    answer, _ = command(capsys, "fork run --rescore --max-metric-calls 40")
    assert answer["decision"] == "ship"


def test_python_notices_that_a_search_was_scored_by_other_code(provider):
    def job(mark):
        rows = [{"input": "Hi.", "answer": "Hello."}]
        given = {"task_lm": "openai/task", "max_metric_calls": 1, "run_dir": "run"}
        return gepa.prepare({"prompt": "Answer."}, rows, evaluator=lambda *_: (mark, ""), **given)

    assert not any(fe.run(job(0.25)).scores_outdated for _ in range(2))
    fe.fork("run", None, job=job(0.25))
    with pytest.raises(ConfigError, match="rescore=True"):
        fe.fork("run", None, job=job(0.5))
    with pytest.warns(UserWarning, match="scoring code has changed"):
        assert fe.run(job(0.5)).scores_outdated


@needs_sandbox
def test_a_programs_scores_are_not_compared_across_evaluators(provider, capsys):
    Path("p.py").write_text("VALUE = 0\n")
    line = "evolve p.py --evaluator e.py --model openai/program --edits rewrite --run-dir run"
    for calls, bonus, words in ((4, 0, "Its score changed"), (5, 9, "scoring code has changed")):
        value = f"runpy.run_path(path)['VALUE'] + {bonus}"
        Path("e.py").write_text(f"import runpy\ndef evaluate(path):\n    return {value}\n")
        assert words in command(capsys, f"{line} --max-metric-calls {calls}")[0]["reason"]


def test_scoring_again_needs_nothing_of_a_spent_cap(provider, set_marks, capsys):
    provider.hidden = 300
    write_rows("test", 500)
    set_marks(1, 0)
    first, _ = command(capsys, f"{SEARCHES['paper']} {OWN} --max-tokens 50000")
    set_marks(0.5, 0.5)
    tested = command(capsys, "resume run")[0]["held_out"]
    assert tested["rows"] >= first["held_out"]["rows"] and tested["best_score"] == 0.5
    assert provider.tokens <= 50_000


def test_a_mended_agent_is_run_again_on_both_sides(provider, capsys):
    assert command(capsys, f"{SEARCHES['agent']} --max-metric-calls 40 --run-dir run")[0][
        "held_out"
    ]
    assert not command(capsys, "resume run --trust")[0]["scores_outdated"]
    Path("agent.py").write_text(
        "import json, sys\nprint(f'w{json.load(sys.stdin)[\"input\"][-2]}x')"
    )
    answer, _ = command(capsys, "resume run --trust")
    assert (answer["decision"], answer["held_out"]["seed_score"]) == ("keep_seed", 1)


def test_eval_follows_its_metric_and_its_judge_with_no_task_model(provider, set_marks, capsys):
    line = f"{EVAL} --min-score 0.5"
    set_marks(1, 1)
    first, _ = command(capsys, f"{line} {OWN}")
    set_marks(1, 0)
    again, _ = command(capsys, f"{line} {OWN}", 1)
    assert (again["mean"], again["tokens"]) == (0, 0)
    assert again["candidate"]["tokens"] == first["candidate"]["tokens"] > 0
    set_marks(1, 0.75)
    assert (
        command(capsys, "resume run")[0]["mean"] == command(capsys, "show run")[0]["mean"] == 0.75
    )
    Path("rubric.md").write_text("Is it right?")
    for judge, grade in (("judge", 2), ("judge2", 4)):
        provider.judge = lambda _, grade=grade: f'{{"score": {grade}}}'
        judged = f"{EVAL} --rubric-file rubric.md --judge-model openai/{judge} --run-dir run"
        assert command(capsys, judged)[0]["mean"] == grade
    assert provider.calls.count("task") == 12
    Path("prompt.md").write_text("Another prompt.")
    assert "different run" in command(capsys, judged, 2)[1]


def test_python_follows_a_metric_that_has_no_file_of_its_own(provider):
    def mean(mark):
        found = evaluate("test.jsonl", "Hi.", "openai/task", metric=lambda *_: mark, run_dir="run")
        return found.mean

    assert [mean(0.25), mean(0.25), mean(0.75)] == [0.25, 0.25, 0.75]
    assert len(provider.calls) == 12


def test_a_gate_follows_a_file_that_its_metric_reads(provider, capsys):
    Path("metric.py").write_text(
        "from pathlib import Path\ndef score(*_): return float(Path('mark').read_text())"
    )
    for mark, status in (("1", 0), ("0", 1), ("1", 0)):
        Path("mark").write_text(mark)
        command(capsys, f"{EVAL} {OWN} --min-score 0.5", status)
    assert len(provider.calls) == 12


def test_a_metric_may_ask_the_reflection_model(provider, capsys):
    asks = "import flashevolve as fe\ndef score(row, reply):\n"
    asks += (
        "    fe.ModelHandle('reflection').complete('Well?')\n    return row['answer'] in reply\n"
    )
    Path("metric.py").write_text(asks)
    answer, _ = command(capsys, f"{SEARCHES['paper']} {OWN} --max-metric-calls 40")
    assert answer["decision"] == "ship"


def rows_of(run, *splits):
    began = next(iter(History(run).events()))
    sets = {**began.workflow["task"], "test": began.notes["test"]}
    return {row["input"] for split in splits for row in sets[split]}


def test_no_ancestors_row_is_held_out(provider, capsys):
    write_rows("all", 150)
    line = "optimize all.jsonl --model openai/task --reflection-model openai/paper --search paper"
    line += " --max-metric-calls 130"
    command(capsys, f"{line} --run-dir a")
    write_rows("some", 30)
    command(capsys, f"{line.replace('all', 'some', 1)} --from a --run-dir b")
    _, err = command(capsys, f"{line} --from b --seed 1 --run-dir c")
    held_out = rows_of("c", "test")
    assert held_out and not held_out & rows_of("a", "train", "val") and "has seen" in err


def test_starting_from_an_unproven_winner_is_said(provider, capsys):
    write_rows("test", 3)
    line = f"{SEARCHES['paper']} --max-metric-calls 40"
    assert command(capsys, f"{line} --run-dir a")[0]["decision"] == "keep_seed"
    _, err = command(capsys, f"{line.replace('--prompt Answer.', '')} --from a --dry-run")
    assert err.count('a ended with "Keep the seed for now"') == 1


@pytest.mark.parametrize("search", ["default", "agent"])
def test_copies_and_the_searchs_own_rows_count_for_nothing(provider, capsys, search):
    one, seen = (Path(f"{name}.jsonl").read_text().splitlines(True) for name in ("test", "train"))
    Path("test.jsonl").write_text("".join([one[0]] * 10 + seen))
    answer, err = command(capsys, f"{SEARCHES[search]} --max-metric-calls 40")
    assert (answer["decision"], answer["held_out"]["rows"]) == ("keep_seed", 1)
    assert "17 of 18 are left out" in err


def test_copies_cannot_fail_a_comparison(provider):
    rows = [{"input": "A question on topic 0.", "answer": "w0x"}] * 10
    found = evaluate(rows, [*rules([0]), "Answer."], "openai/task", fail_if_worse=True)
    assert found.comparison.gain == -1 and found.passed


def write_documents(documents=12, questions=10):
    rng = random.Random(0)
    texts = [" ".join(f"word{rng.randrange(999)}" for _ in range(80)) for _ in range(documents)]
    rows = (
        {"doc": n, "input": f"{text}\nQuestion {q} on topic {n % 4}.", "answer": f"w{n % 4}x"}
        for n, text in enumerate(texts)
        for q in range(questions)
    )
    Path("docs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_rows_that_share_a_document_are_noticed_and_can_be_grouped(provider, capsys):
    write_documents()
    line = "optimize docs.jsonl --input input --model openai/task --reflection-model openai/lessons"
    assert "--group COL" in command(capsys, f"{line} --dry-run")[1]
    answer, err = command(capsys, f"{line} --group doc --max-metric-calls 200 --run-dir run")
    searched, held_out = (
        {text[:40] for text in rows_of("run", *splits)} for splits in (["train", "val"], ["test"])
    )
    assert held_out and not searched & held_out and "--group COL" not in err
    assert f"in {len(held_out)} groups" in answer["reason"]
    assert "no column" in command(capsys, f"{line} --group book", 2)[1]


def test_a_template_that_every_row_has_is_no_group(provider):
    rows = ({"input": f"{'Read this. ' * 40}\n{n}", "answer": n} for n in range(50))
    Path("same.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert not any("--group" in each for each in data.load("same.jsonl").warnings)


def test_the_interval_of_grouped_rows_keeps_its_level():
    """Each of 8 documents has an effect of its own, and their mean is zero."""
    rng, groups, wrong = random.Random(0), [n // 25 for n in range(200)], [0, 0]
    for _ in range(200):
        effects = [rng.gauss(0, 0.3) for _ in range(8)]
        gains = [effects[group] + rng.gauss(0, 0.3) for group in groups]
        for place, labels in enumerate([(), groups]):
            wrong[place] += abs(sum(gains) / len(gains)) > statistics.margin(gains, labels)
    assert wrong[0] > 80 and 2 <= wrong[1] <= 18

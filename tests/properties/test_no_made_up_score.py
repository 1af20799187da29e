"""A row with no verdict has no score, in any command, and a gate with such rows does not pass."""

import re
import zlib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import EVAL, SEARCHES, command, searches, write_project

from flashevolve import History, Reply
from flashevolve.adapters.evaluation import evaluate
from flashevolve.data import Judge
from flashevolve.errors import ConfigError
from flashevolve.events import Failed

JUDGED = "--rubric-file rubric.md --judge-model openai/judge --run-dir run"


def judge_without(is_skipped):
    """Grades 1 or 5, but answers in prose on the rows whose number `is_skipped`."""

    def judge(asked):
        if is_skipped(int(re.search(r"question (\d+)", asked)[1])):
            return "It is poor."
        return f'{{"score": {1 if "unsure" in asked else 5}}}'

    Path("rubric.md").write_text("Is it right?")
    return judge


@pytest.mark.parametrize(("search", "seed"), searches(range(2)))
def test_a_search_leaves_out_the_rows_with_no_verdict(provider, capsys, search, seed):
    write_project(test=20)
    skipped = set(sorted(range(8), key=lambda n: zlib.crc32(f"{search} {seed} {n}".encode()))[:2])
    provider.judge = judge_without(skipped.__contains__)
    answer, _ = command(capsys, f"{SEARCHES[search]} {JUDGED} --max-metric-calls 60")
    for member in History("run").result().pool.confirmed:
        assert member.scores.keys() == set(range(8)) - skipped
        assert set(member.scores.values()) <= {0, 1}
    tested = answer["held_out"]
    assert (tested["rows"], tested["unscored"], tested["seed_score"]) == (18, 2, 1)
    assert answer["decision"] == "ship" and "Another 2 got no verdict" in answer["reason"]
    assert command(capsys, "replay run")[0]["agrees"] and command(capsys, "report run")


@pytest.mark.parametrize(("search", "seed"), searches())
def test_a_seed_with_few_verdicts_gets_no_mean(provider, capsys, search, seed):
    provider.judge = judge_without(lambda n: n > 2)
    answer, err = command(capsys, f"{SEARCHES[search]} {JUDGED} --max-metric-calls 20", 1)
    assert answer["seed_score"] is None and "no verdict on over half" in err


def test_nothing_ships_if_the_unscored_rows_could_cancel_its_gain(provider, capsys):
    write_project(test=30)
    provider.judge = judge_without(lambda n: n >= 12)
    answer, _ = command(capsys, f"{SEARCHES['default']} {JUDGED} --max-metric-calls 60")
    assert answer["decision"] == "undecided" and "could cancel the gain" in answer["reason"]


@pytest.mark.parametrize(
    ("gate", "status"),
    [("--min-score 2.5", 3), ("--min-score 1", 3), ("--prompt Hi. --fail-if-worse", 3), ("", 0)],
)
def test_a_gate_with_unscored_rows_exits_with_3(provider, capsys, gate, status):
    write_project(test=40)
    provider.judge = judge_without(lambda n: n >= 4)
    answer, _ = command(capsys, f"{EVAL} {JUDGED} {gate} --junit out.xml", status)
    assert (answer["mean"], len(answer["candidate"]["unscored"])) == (1, 36)
    report = ElementTree.parse("out.xml").getroot()
    assert answer["passed"] == (not gate) == (report.get("failures") == "0")
    timed = [each for each in report.iter() if each.tag.startswith("test")]
    assert all(float(each.get("time")) >= 0 for each in timed)


def test_a_judges_refusal_is_no_verdict():
    def judge(messages):
        refuses = "rude" in messages[-1]["content"]
        return Reply("", "refusal") if refuses else '{"score": 5}'

    rows, metric = [{"input": "kind"}, {"input": "rude"}], Judge("Good?", judge)
    found = evaluate(rows, "Hi.", lambda _: "Hello.", metric=metric, min_score=1)
    assert (found.mean, found.candidate.rows[1].score, found.passed) == (5, None, False)


@pytest.mark.parametrize(
    ("rubric", "scale"),
    [
        ("Grade it from 0 to 10.", "0 10"),
        ("Give 0 to 10 points for tone.", "0 10"),
        ("0 to 10, for warmth.", "0 10"),
        ("Use a 1-7 scale.", "1 7"),
        ("Score it between 0 and 1.", "0 1"),
        ("Mark it out of 100.", "1 100"),
        ("Rate it from 1 (rude) to 10 (kind).", "1 10"),
        ("Score from 1 to 5. Give 1 to 2 if it is rude.", None),
        ("Score high if it has 1 to 3 sentences.", None),
        ("Give 1 to 2 points for a rude reply, and 5 for a kind one.", None),
        ("Delivery takes 1-3 days. Is it kind?", None),
    ],
)
def test_a_rubric_with_another_scale_must_declare_it(rubric, scale):
    assert Judge(rubric, worst=0, best=10).best == 10
    if scale is None:
        assert Judge(rubric).best == 5
        return
    with pytest.raises(ConfigError, match=f"--score-range {scale},"):
        Judge(rubric)


@pytest.mark.parametrize("search", ["default", "paper"])
def test_a_metric_that_raises_stops_a_resumed_search_at_once(provider, capsys, search):
    Path("metric.py").write_text("def score(row, reply):\n    return 0 / (reply == 'unsure')\n")
    line = f"{SEARCHES[search]} --metric metric.py:score --run-dir run --max-metric-calls 8"
    command(capsys, line)
    _, err = command(capsys, "resume run --max-metric-calls 400", 1)
    assert "ZeroDivisionError" in err and "item failed" not in err
    assert not any(isinstance(each, Failed) and not each.kept for each in History("run").events())
    Path("metric.py").write_text("def score(row, reply):\n    return reply == row['answer']\n")
    command(capsys, "fork run --rescore --run-dir other --max-metric-calls 8")
    command(capsys, "resume other --max-metric-calls 9")

"""`flashevolve eval`, and `evaluate`. The quiz has two rows on each of 30 topics."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import quiz
from loopback import completion

import flashevolve as fe
from flashevolve.adapters.evaluation import evaluate
from flashevolve.data import Judge, Scaled
from flashevolve.errors import ConfigError, RunFailed

EVAL = "eval quiz.csv --model openai/m --metric exact"


def knowing(topics):
    return " ".join(f"Use rule {topic:02}." for topic in topics)


@pytest.fixture(autouse=True)
def prompts(server):
    Path("old.md").write_text(knowing(range(15)))
    Path("new.md").write_text(knowing(range(1, 25)))


def junit():
    root = ElementTree.parse("junit.xml").getroot()
    return tuple(int(root.get(name)) for name in ("tests", "failures", "errors"))


def test_a_score_with_its_interval_cost_and_worst_rows(run, text, server):
    out, _ = text(f"{EVAL} --prompt-file new.md --price 100,100 --run-dir run")
    assert "0.800 (95%: 0.682 to 0.882)  new.md" in out and "tokens, $0.06," in out
    assert "Worst rows (5 of 12):\n  0  quiz.csv, line 2\n" in out and "no idea" in out
    assert run("show run")["mean"] == run("resume run")["mean"] == 0.8
    assert run("replay run")["agrees"] and len(server.requests) == 60
    for command in ("report run", "export run", "fork run", "optimize quiz.csv --from run"):
        assert "has no winner" in run(command, status=2)["error"]


def test_the_gate_has_an_exit_code_of_its_own(run, server):
    gate = f"{EVAL} --prompt-file new.md --run-dir run --junit junit.xml -o out.json --min-score"
    assert run(f"{gate} 0.8")["passed"] and junit() == (61, 0, 0)
    failed = run(f"{gate} 0.81", status=1)
    assert junit() == (61, 13, 0) and json.loads(Path("out.json").read_text()) == failed
    assert "could go the other way" in failed["checks"][0]["message"]
    assert len(server.requests) == 60
    assert "from 0 to 1" in run(f"{gate} 80", status=2)["error"] and junit() == (1, 0, 1)
    server.handler = lambda _: (401, "no")
    down = gate.replace("dir run", "dir down")
    assert run(f"{down} 0", status=3)["passed"] is None and junit() == (1, 0, 1)
    server.handler = quiz.answer
    assert run("resume down")["passed"]


def test_a_resume_that_cannot_start_does_not_look_like_a_failed_gate(run):
    run(f"{EVAL} --prompt-file new.md --run-dir run --min-score 0.1")
    lines = (log := Path("run/events.jsonl")).read_text().splitlines(keepends=True)
    log.write_text("".join([*lines[:5], "damaged\n", *lines[6:]]))
    assert "line 6" in run("resume run", status=3)["error"]


def test_a_budget_that_runs_out_is_a_fault_and_not_a_score(run, server):
    usage = {"usage": {"prompt_tokens": 90, "completion_tokens": 10}}
    server.handler = lambda body: (200, quiz.answer(body)[1] | usage)
    line = f"{EVAL} --prompt-file new.md --run-dir run --min-score 0.1 --max-tokens"
    assert "over the budget" in run(f"{line} 300", status=2)["error"]
    assert run(f"{line} 2600", status=3)["stop_reason"] == "max_tokens"
    assert run(f"{line} 1000000")["model_calls"] == 60


def test_two_prompts_are_compared_row_by_row(run, text):
    out, _ = text(f"{EVAL} --prompt-file old.md --prompt-file new.md --fail-if-worse")
    assert "The second is better." in out and "Broken (2):" in out and "Fixed (5 of 20):" in out
    back = run(f"{EVAL} --prompt-file new.md --prompt-file old.md --fail-if-worse", status=1)
    found = back["comparison"]
    assert (found["fixed"], len(found["broken"])) == ([0, 30], 20)
    assert found["p_value"] == pytest.approx(2 * (1 + 22 + 231) / 2**22)


def test_two_models_are_compared_with_their_own_costs(run, server):
    def answer(body):
        reply = completion("no idea") if body["model"] == "m" else quiz.answer(body)[1]
        return 200, {
            **reply,
            "usage": {"prompt_tokens": len(body["model"]), "completion_tokens": 1},
        }

    server.handler = answer
    found = run(f"{EVAL} --prompt-file old.md --model openai/large --price 2,2")
    assert (found["baseline"]["cost"], found["candidate"]["cost"]) == (0, pytest.approx(720e-6))
    sides = [found[side] for side in ("baseline", "candidate")]
    assert [(each["name"], each["mean"], each["tokens"]) for each in sides] == [
        ("openai/m", 0, 120), ("openai/large", 0.5, 360),
    ]  # fmt: skip


def test_any_reply_makes_sound_xml_and_a_refusal_costs_one_row(run, server):
    def answer(body):
        if "all-3 " in body["messages"][-1]["content"]:
            return 200, completion(None, "content_filter")
        return 200, completion("]]></failure>\x00\x1b\ud800\uffff")

    server.handler = answer
    found = run(f"{EVAL} --prompt Hi --junit junit.xml --min-score 1", status=1)
    assert junit() == (61, 61, 0) and found["bad_replies"] == {"filtered": 1}
    assert [row["index"] for row in found["candidate"]["rows"] if row["refused"]] == [3]


def test_mistakes_cost_nothing(run, text, server):
    for flags, message in [
        ("", "--prompt-file"),
        ("--prompt old.md", "--prompt-file old.md"),
        ("--prompt a --prompt b --prompt c", "one or two prompts"),
        ("--prompt a --fail-if-worse", "two prompts"),
        ("--prompt a --junit old.md", "--junit another"),
        ("--prompt a --max-metric-calls 5", "takes 60"),
    ]:
        assert message in run(f"{EVAL} {flags}", status=2)["error"], flags
    assert "Metric calls 120, about" in text(f"{EVAL} --prompt a --prompt b --dry-run")[0]
    assert not server.requests and not Path("runs").exists()


def test_from_python():
    found = evaluate(
        "quiz.csv", [knowing(range(15)), knowing(range(24))], quiz.model, min_score=0.8
    )
    assert (found.baseline.mean, found.mean, found.passed) == (0.5, 0.8, True)
    assert found.comparison.is_clear and found.verdict.startswith("The second is better")
    rows = quiz.rows("some", 4)
    errors = Scaled(lambda row, reply: 0 if row["answer"] == reply else 8, 8, 0)
    gates = [evaluate(rows, knowing([0]), quiz.model, metric=errors, min_score=x) for x in (6, 5)]
    assert [(each.mean, each.passed) for each in gates] == [(6, True), (6, False)]
    judge = Judge("Be kind.", model=lambda _: '{"explanation": "Curt.", "score": 2}')
    judged = evaluate(rows, "Hi", quiz.model, metric=judge)
    assert judged.mean == 2 and "Curt." in judged.candidate.rows[0].feedback
    with pytest.raises(ConfigError, match="from 1 to 5"):
        evaluate(rows, "Hi", quiz.model, metric=judge, min_score=0.9)
    with pytest.raises(ConfigError, match="over the budget"):
        evaluate("quiz.csv", "Hi", "openai/m", budget=fe.Budget(tokens=200))
    with pytest.raises(RunFailed):
        evaluate("quiz.csv", "Hi", "openai/m", budget=fe.Budget(tokens=400))

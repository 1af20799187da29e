"""`flashevolve shrink`, against a server on loopback that keeps its own bill."""

import json
import re
import subprocess
from pathlib import Path

import desk
import pytest
from desk import ADVICE, HARMFUL, RULES
from loopback import completion

import flashevolve as fe

SHRINK = "shrink rows.jsonl --model openai/task --reflection-model openai/writer --price 1,4"
SHRINK += " --reflection-price 1,4 --run-dir run"
FROM_FILE = f"{SHRINK} --prompt-file prompt.md"
MARKUP = "<script>alert(1)</script> is a tag."


@pytest.fixture(autouse=True)
def bill(server):
    rows = "".join(json.dumps(row) + "\n" for row in desk.rows(140))
    Path("rows.jsonl").write_text(rows)
    Path("prompt.md").write_text(desk.prompt_of([*RULES, *ADVICE[:6], HARMFUL, MARKUP]) + "\n")
    costs = []

    def answer(body):
        text = (desk.model if body["model"] == "task" else desk.echo)(body["messages"])
        read, written = len(json.dumps(body["messages"])) // 4, len(text) // 4 + 1
        costs.append((read + 4 * written) / 1e6)
        usage = {"prompt_tokens": read, "completion_tokens": written}
        return 200, {**completion(text), "usage": usage}

    server.handler = answer
    return costs


def test_it_ships_a_file_that_applies_and_every_reader_agrees(run, text, bill):
    found = run(FROM_FILE)
    tested = found["held_out"]
    assert (found["decision"], tested["rows"]) == ("ship", 100)
    saved = 1000 * (tested["seed_call"]["cost"] - tested["best_call"]["cost"])
    assert found["saving"]["cost"] == pytest.approx(saved) and saved > 0
    assert [x["text"] for x in found["blocks"] if x["mark"] == "harmful"] == [HARMFUL]
    subprocess.run(["patch", "-sp1", "-i", "run/best.diff"], check=True)
    assert sorted(Path("prompt.md").read_text().splitlines()) == sorted(RULES)

    calls = len(bill)
    shown, _ = text("resume run")
    assert "in 1,000 calls" in shown and "may not test it" in shown
    assert run("show run")["blocks"] == found["blocks"]
    assert run("replay run")["agrees"] and len(bill) == calls
    text("report run")
    page = Path("run/report.html").read_text()
    assert page.count('class="badge needed"') == 4 and page.count('class="badge harmful"') == 1
    assert "<script>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize("cap", [0.03, 0.06])
def test_a_cap_on_cost_bounds_the_whole_bill(run, bill, cap):
    found = run(f"{FROM_FILE} --max-cost {cap}")
    assert cap / 2 < sum(bill) <= cap
    assert found["held_out"] and found["length"]["best"] < found["length"]["seed"]
    calls = len(bill)
    assert run(f"{FROM_FILE} --max-cost {cap}")["reason"] == found["reason"]
    assert len(bill) == calls


def test_a_small_cap_has_fewer_rows_and_a_larger_one_goes_on(run):
    first = run(f"{FROM_FILE} --max-metric-calls 130")
    assert first["stop_reason"] == "max_metric_calls" and first["proposals"] > 3, first["detail"]
    assert run(f"{FROM_FILE} --max-metric-calls 900")["stop_reason"] == "finished"


def test_a_list_of_messages_comes_back_as_one(run):
    system = "\n".join([*ADVICE[:3], *RULES])
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "{{input}}"}]
    Path("chat.json").write_text(json.dumps(messages, indent=1))
    assert run(f"{SHRINK} --prompt-file chat.json")["decision"] == "ship"
    messages[0]["content"] = "\n".join(RULES)
    assert Path("run/best.json").read_text() == json.dumps(messages, indent=1)


def test_optimize_and_shrink_start_from_each_other(run):
    run(f"{FROM_FILE} --max-metric-calls 200")
    for command in ("optimize", "shrink"):
        preview = run(f"{command} rows.jsonl --from run --dry-run")
        assert preview["request"][0]["content"] == Path("run/best.md").read_text().strip()


def test_a_dry_run_calls_nothing(text, bill):
    out, _ = text(f"{FROM_FILE} --dry-run")
    assert "12 blocks" in out and "100 held out" in out and not bill


def test_a_large_file_is_held_out_past_the_limit_of_a_search(run):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in desk.rows(1150)))
    preview = run(f"{FROM_FILE} --dry-run")
    assert preview["splits"] == {"train": 0, "val": 200, "test": 950}
    assert not preview["warnings"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (SHRINK, "--prompt-file"),
        (f"{FROM_FILE} --margin 3", "under 1"),
        (f"{FROM_FILE} --test rows.jsonl", "Add new rows"),
        (f"{FROM_FILE} --staleness full", "--staleness"),
        ("optimize rows.jsonl --algorithm shrink --model openai/task", "flashevolve shrink"),
    ],
)
def test_mistakes_are_refused_before_any_call(text, bill, line, cause):
    assert cause in text(line, status=2)[1] and not bill


def test_a_second_run_holds_out_every_row_that_the_first_did_not_search(run):
    run(f"{FROM_FILE} --max-metric-calls 400")
    again = run("shrink rows.jsonl --from run --seed 5 --run-dir again")
    first, second = (
        next(x for x in fe.History(name).events() if isinstance(x, fe.events.Began))
        for name in ("run", "again")
    )
    assert again["error"] is None and len(second.notes["test"]) == 100
    assert {x["input"] for x in second.notes["test"]} == {x["input"] for x in first.notes["test"]}


def test_the_summary_accounts_for_the_whole_bill_after_a_resume(run, text, bill):
    run(f"{FROM_FILE} --max-cost 0.02")
    shown, _ = text("resume run --max-cost 1")
    spent = re.findall(r"tokens, \$([\d.]+), on", shown)
    assert len(spent) == 3 and sum(map(float, spent)) == pytest.approx(sum(bill), rel=0.005)

"""A dear model gives the answers, at a server that keeps its own bill."""

import json
import re
import threading
from collections import Counter
from pathlib import Path

import pytest
from loopback import completion

import flashevolve as fe
from flashevolve import data
from flashevolve.adapters import gepa
from flashevolve.adapters.evaluation import evaluate
from flashevolve.errors import RunFailed

PRICES = {"dear": 100, "cheap": 1, "writer": 1, "judge": 1}  # dollars for a million tokens
MODELS = "--prompt Answer. --model openai/cheap --price 1,1"
MODELS += " --teacher-model openai/dear --teacher-price 100,100"
SEARCH = f"optimize rows.jsonl {MODELS} --reflection-model openai/writer --reflection-price 1,1"
SEARCH += " --run-dir run"
EVAL = f"eval rows.jsonl {MODELS} --run-dir run"


def rows(count, padding=""):
    return [{"input": f"Question {n} on topic {n % 4}.{padding}"} for n in range(count)]


def write_rows(count, padding=""):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(count, padding)))


def numbers(text):
    return tuple(map(int, re.findall(r"Question (\d+) on topic (\d)", text)[-1]))


class Provider:
    """The cheap model knows topic 0, and any for which its prompt has a rule."""

    def __init__(self):
        self.asked, self.calls, self.tokens, self.cost = Counter(), Counter(), 0, 0.0
        self.teacher = lambda number, topic: f"w{topic}x"
        self.cheap, self.prompts = None, set()

    def __call__(self, body):
        name, text = body["model"], "\n".join(str(x["content"]) for x in body["messages"])
        said = self.reply(name, text)
        if isinstance(said, tuple):
            return said
        if name == "dear":
            self.asked[numbers(text)[0]] += 1
            self.prompts.add(body["messages"][0]["content"])
        reply = said if isinstance(said, dict) else completion(said)
        sent = len(text) // 4
        self.calls[name] += 1
        self.tokens, self.cost = self.tokens + sent + 3, self.cost + (sent + 3) * PRICES[name] / 1e6
        return 200, {**reply, "usage": {"prompt_tokens": sent, "completion_tokens": 3}}

    def reply(self, name, text):
        if name == "judge":
            reference, reply = re.findall(r"<re\w+-\w+>\n(.*?)\n</", text, re.S)
            return json.dumps({"explanation": "", "score": 5 if reference == reply else 1})
        if name == "writer":
            topics = sorted(set(re.findall(r"[oO]n topic (\d)", text)))
            rules = (f"On topic {n}, say w{n}x." for n in topics)
            return "\n".join(["```", "Answer.", *rules, "```"])
        number, topic = numbers(text)
        if name == "dear":
            return self.teacher(number, topic)
        if self.cheap:
            return self.cheap(number, topic)
        return f"w{topic}x" if f"say w{topic}x" in text else "w0x"


@pytest.fixture(autouse=True)
def provider(server):
    write_rows(120)
    server.handler = Provider()
    return server.handler


def test_a_search_says_how_close_the_cheap_model_comes_and_what_each_costs(run, text, provider):
    found = run(SEARCH)
    teacher, held_out = found["teacher"], found["held_out"]
    assert provider.asked == Counter(range(120)) and provider.prompts == {"Answer."}
    assert (found["decision"], teacher["answered"], teacher["basis"]) == ("ship", 120, "held-out")
    assert teacher["best"]["score"] == 1 and 0.8 < teacher["best"]["interval"][0] < 0.95
    assert teacher["seed"]["score"] == held_out["seed_score"] < 0.5
    assert teacher["call"]["cost"] == pytest.approx(teacher["call"]["tokens"] * 100 / 1e6)
    assert found["cost"] + held_out["cost"] + teacher["cost"] == pytest.approx(provider.cost)
    assert "openai/cheap with the winner scores 1.000" in found["reason"]
    text("report run")
    for shown in (text("show run")[0], Path("run/report.html").read_text()):
        assert re.search(r"\$1\.\d\d +openai/dear, the teacher", shown)
        assert "on the teacher" in shown and "Closeness" in shown
    assert run("replay run")["calls"] == provider.calls.total()


def test_no_row_is_asked_twice(run, provider):
    provider.teacher = lambda n, topic: (401, {}) if len(provider.asked) >= 50 else f"w{topic}x"
    run(f"{SEARCH} --concurrency 1", status=1)
    assert len(provider.asked) == 50
    assert "--run-dir" in run("resume run", status=2)["error"]
    provider.teacher = lambda n, topic: f"w{topic}x"
    run(f"{SEARCH} --max-metric-calls 100")
    run(f"{SEARCH} --max-metric-calls 150")
    run("resume run --max-metric-calls 400")
    forked = run("fork run --run-dir fork --max-metric-calls 60")["teacher"]
    assert forked["cost"] == 0 < forked["call"]["cost"]
    write_rows(130)
    run("optimize rows.jsonl --from fork --run-dir next --max-metric-calls 60")
    run("optimize rows.jsonl --from next --run-dir last --max-metric-calls 60")
    assert provider.asked == Counter(range(130)) and provider.prompts == {"Answer."}
    assert run("replay run")["agrees"]


def test_a_pause_while_the_teacher_is_asked_begins_no_search_on_fewer_rows(run, provider):
    usual, once = provider.teacher, threading.Lock()

    def pausing(number, topic):
        if len(provider.asked) >= 30 and once.acquire(blocking=False):
            [asking] = (x for x in fe.list_runs("run") if x.status == "running")
            fe.RunFolder(asking.run_dir).send(fe.events.Stopped("paused"))
        return usual(number, topic)

    provider.teacher = pausing
    assert "process paused the run" in run(f"{SEARCH} --concurrency 1", status=1)["error"]
    assert provider.calls.keys() == {"dear"} and len(provider.asked) < 120
    assert run(SEARCH)["teacher"]["answered"] == 120 and provider.asked == Counter(range(120))


def test_a_run_is_cancelled_by_its_own_folder_while_its_teacher_is_asked(run, provider):
    usual, once = provider.teacher, threading.Lock()

    def cancelling(number, topic):
        if once.acquire(blocking=False):
            fe.RunFolder("run").cancel()
        return usual(number, topic)

    provider.teacher = cancelling
    assert "process cancelled the run" in run(SEARCH, status=1)["error"]
    assert provider.calls.keys() <= {"dear"} and len(provider.asked) <= 20


def test_a_run_refuses_another_teacher_without_asking_it(run, provider):
    run(f"{SEARCH} --max-metric-calls 50")
    calls = provider.calls.total()
    assert "different run" in run(f"{SEARCH} --teacher-temperature 1", status=2)["error"]
    assert provider.calls.total() == calls


@pytest.mark.parametrize("folds", [0, 3])
@pytest.mark.parametrize(("flag", "cap"), [("cost", 1), ("cost", 2), ("tokens", 40_000)])
def test_a_cap_covers_the_teacher(run, provider, monkeypatch, flag, cap, folds):
    write_rows(120, " And so on." * 30)
    monkeypatch.setitem(PRICES, "cheap", 20)
    line = f"{SEARCH} --max-{flag} {cap} --folds {folds}".replace("--price 1,1", "--price 20,20")
    found = run(line)
    run(line)
    assert cap / 3 < getattr(provider, flag) <= cap
    teacher = found["teacher"]
    assert 30 <= teacher["answered"] == len(provider.asked) == 120 - teacher["unasked"] < 120
    assert teacher["seed"]["interval"] and set(provider.asked.values()) == {1}


@pytest.mark.parametrize(
    "line",
    [
        f"{SEARCH} --max-cost 0.001",
        f"{EVAL} --max-cost 0.01",
        f"{SEARCH} --metric labl",
        f"{SEARCH} --answer input",
        f"{SEARCH} --max-metric-calls 3",
        f"{SEARCH} --judge-model nowhere/x --metric judge",
        f"{EVAL} --min-score 7",
        f"{EVAL} --max-cost 5".replace("--teacher-price 100,100", ""),
    ],
)
def test_a_mistake_costs_nothing(run, provider, line):
    run(line, status=2)
    assert not provider.calls and not Path("run").exists()


@pytest.mark.parametrize("line", [SEARCH, EVAL])
def test_a_dry_run_estimates_the_teacher(run, text, provider, line):
    expected = run(f"{line} --dry-run")["teacher"]
    assert expected["calls"] == 120
    assert expected["cost"] == pytest.approx(expected["tokens"] * 100 / 1e6)
    assert "openai/dear, 120 calls: about" in text(f"{line} --dry-run")[0]
    assert not provider.calls and not Path("run").exists()


def test_a_row_that_the_teacher_failed_on_has_no_answer_and_fails_a_gate(run, provider):
    failures = {
        1: "",
        2: completion("w2", "length"),
        3: completion(None, refusal="No."),
        5: "I am sorry, but I cannot tell which of the topics this one is about.",
        6: (400, {"error": {"message": "context_length_exceeded"}}),
    }
    provider.teacher = lambda n, topic: failures.get(n, f"w{topic}x")
    found = run(f"{EVAL} --min-score 0.1", status=3)
    scored = {numbers(row["input"])[0] for row in found["candidate"]["rows"]}
    assert scored == set(range(120)) - failures.keys() and found["teacher"]["failed"] == 5
    assert not found["passed"] and "5 of 120 rows" in found["checks"][0]["message"]
    assert found["candidate"]["rows"][1]["place"] == "rows.jsonl, line 5"
    run(f"{EVAL} --min-score 0.1", status=3)
    assert set(provider.asked.values()) == {1}


@pytest.mark.parametrize(
    ("metric", "teacher", "cheap", "flags"),
    [
        ("label", "**W{topic}x**.", "w0x", ""),
        ("label", "Question {n} is hard, so I thought.\n\nAnswer: w{topic}x", "It is w0x.", ""),
        ("label", "w{topic}x. That is so for question {n}, as I see.", "w0x", "--metric label"),
        ("json", '```json\n{{"topic": {topic}}}\n```', '{{"topic": 0}}', ""),
        ("number", "{n}{topic}", "It is {n}0", ""),
        ("number", "We add it all up, and get {n}{topic}.", "{n}0", "--metric number"),
        ("contains", "Town{topic}x{n}.", "It is Town0x{n}", ""),
    ],
)
def test_the_metric_suits_the_replies(text, provider, metric, teacher, cheap, flags):
    write_rows(40)
    provider.teacher = lambda n, topic: teacher.format(n=n + 1, topic=topic)
    provider.cheap = lambda n, topic: cheap.format(n=n + 1)
    out = text(f"{EVAL} {flags}")[0]
    assert "openai/cheap scores 0.250 (95%: " in out and f"{metric}, on 40 rows" in out


def test_tool_calls_are_compared_as_calls(run, provider):
    def calling(topic):
        function = {"name": "look_up", "arguments": json.dumps({"topic": topic})}
        return completion(None, tool_calls=[{"id": "1", "type": "function", "function": function}])

    Path("tools.json").write_text('[{"name": "look_up", "parameters": {"type": "object"}}]')
    provider.teacher = lambda n, topic: calling(topic) if topic else "I need no tool for that."
    provider.cheap = lambda n, topic: calling(1) if topic else "None is needed."
    assert run(f"{EVAL} --tools tools.json")["mean"] == 0.5


@pytest.mark.parametrize(
    "said",
    [
        "Dear customer, your question {n} is being seen to.",
        '{{"why": "It is {n}, as any child could tell you."}}',
    ],
)
def test_free_text_asks_for_a_judge_before_most_rows_are_paid_for(run, provider, said):
    provider.teacher = lambda n, topic: said.format(n=n)
    provider.cheap = lambda n, topic: said.format(n=n if topic else -1)
    assert "--metric judge" in run(EVAL, status=2)["error"]
    assert len(provider.asked) == 20
    assert run(f"{EVAL} --metric judge --judge-model openai/judge")["mean"] == 4
    assert provider.asked == Counter(range(120))


def test_a_seed_that_is_not_beaten_is_still_compared(run, provider):
    provider.cheap = provider.teacher
    for folds, basis in ((0, "held-out"), (3, "validation")):
        teacher = run(f"{SEARCH}{folds} --folds {folds}")["teacher"]
        assert (teacher["basis"], teacher["seed"]["score"], teacher["best"]) == (basis, 1, None)
        assert 0 < teacher["seed"]["call"]["cost"] < teacher["call"]["cost"]


def test_shrink_takes_its_answers_from_a_teacher(run, provider):
    rules = [f"On topic {n}, say w{n}x." for n in range(4)]
    Path("prompt.md").write_text("\n".join([*rules, *(f"Idle line {n}." for n in range(8))]))
    write_rows(240)
    line = SEARCH.replace("optimize", "shrink").replace(
        "--prompt Answer.", "--prompt-file prompt.md"
    )
    found = run(line)
    assert found["decision"] == "ship" and "Idle" not in found["best"]
    assert found["teacher"]["best"]["score"] == 1 and provider.asked == Counter(range(240))
    assert found["bill"] == pytest.approx({"tokens": provider.tokens, "cost": provider.cost})


@pytest.mark.parametrize(("more", "held_out"), [("", 1000), ("--test test.jsonl", 100)])
def test_shrink_asks_its_teacher_only_about_the_rows_that_it_uses(run, provider, more, held_out):
    write_rows(2000)
    Path("test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(2100)[2000:]))
    preview = run(f"{SEARCH.replace('optimize', 'shrink')} {more} --dry-run")
    assert preview["splits"] == {"train": 0, "val": 200, "test": held_out}
    assert preview["teacher"]["calls"] == 200 + held_out


def test_from_python(run, provider):
    dear = fe.Model("openai/dear", price=(100, 100))
    taught = fe.ask_teacher(rows(120), "Answer.", dear, run_dir="run")
    assert taught.metric == data.Label([f"w{n}x" for n in range(4)])
    assert taught.spent.cost == pytest.approx(provider.cost)
    job = gepa.prepare(
        {"prompt": "Answer."},
        trainset=taught.rows[:40],
        valset=taught.rows[40:80],
        evaluator=taught.metric,
        task_lm=fe.Model("openai/cheap", price=(1, 1)),
        reflection_lm=fe.Model("openai/writer", price=(1, 1)),
        max_cost=taught.spent.cost + 0.05,
        run_dir="run",
    )
    job = fe.hold_out(taught.noted_in(job), taught.rows[80:])
    assert fe.score_held_out(job, fe.run(job)).best_score == 1
    assert run("show run")["teacher"]["best"]["score"] == 1
    assert fe.ask_teacher("rows.jsonl", "Answer.", dear, run_dir="run").places == [*range(120)]
    assert provider.asked == Counter(range(120))


def test_evaluate_shares_its_budget_with_a_teacher(provider):
    provider.teacher = lambda n, topic: f"w{topic}x" if n else ""
    with pytest.warns(UserWarning, match="1 row left out"):
        found = evaluate("rows.jsonl", "Answer.", "openai/cheap", teacher="openai/dear")
    assert found.mean == 29 / 119 and found.candidate.rows[0].place == "rows.jsonl, line 2"
    provider.tokens, cap = 0, fe.Budget(tokens=2000)
    with pytest.raises(RunFailed):
        evaluate(rows(121)[1:], "Answer.", "openai/cheap", teacher="openai/dear", budget=cap)
    assert 1500 < provider.tokens <= 2000

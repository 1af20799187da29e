"""The commands in examples/README.md, as written, against a server on loopback.

The server's task model answers well once its prompt holds the one lesson that it ever teaches.
"""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import example_model
import pytest
from loopback import completion, serve

from flashevolve.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
LESSON = "Check the details twice."


def right_answers():
    def lines(name):
        return (EXAMPLES / name).read_text("utf-8").splitlines()

    for row in map(json.loads, lines("extraction/expenses.jsonl")):
        yield row["input"], json.dumps(row["answer"])
    for row in map(json.loads, lines("chat/chats.jsonl")):
        yield row["messages"][-2]["content"], row["messages"][-1]["content"]
    for row in map(json.loads, lines("jinja/tickets.jsonl")):
        yield row["ticket"], row["queue"]
    for row in map(json.loads, lines("tools/requests.jsonl")):
        yield row["input"], json.dumps(row["answer"])
    for row in map(json.loads, lines("traces/observations.jsonl")):
        if row["type"] == "GENERATION":
            yield row["input"][-1]["content"], row["output"]["content"]
    for row in csv.DictReader(lines("choice/questions.csv")):
        yield row["Question"], f"The answer is {row['Answer']}."
    yield from csv.reader(lines("ci/cases.csv"))


ANSWERS = sorted(right_answers(), key=lambda pair: -len(pair[0]))


def answer(body):
    first, last = body["messages"][0], body["messages"][-1]["content"]
    if body["model"] == "gpt-6.1-terra":
        verdict = {"explanation": "Greet them.", "score": 5 if "Gladly!" in last else 2}
        return 200, completion(json.dumps(verdict))
    if "```" in last:
        current = re.search(r"^(`{3,})\w*\n(.*?)\n\1$", last, re.S | re.M)[2]
        return 200, completion(f"````\n{current.removesuffix(LESSON).strip()}\n\n{LESSON}\n````")
    if "tools" in body:  # it calls a tool rightly once that one's description has the lesson
        call = json.loads(next(right for asked, right in ANSWERS if asked in last))
        taught = [x["function"]["name"] for x in body["tools"] if LESSON in str(x)]
        function = {**call, "name": call["name"] if call["name"] in taught else "look_around"}
        function["arguments"] = json.dumps(call["arguments"])
        return 200, completion(None, "tool_calls", tool_calls=[{"function": function}])
    if LESSON not in first["content"] and "urgent:" not in first["content"]:
        return 200, completion("I do not know.")
    return 200, completion(next((right for asked, right in ANSWERS if asked in last), "Gladly!"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns("paper"))
    monkeypatch.chdir(tmp_path)
    with serve(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield server


@pytest.fixture
def run(server, capsys):
    def commands_of(folder):
        readme = (EXAMPLES / "README.md").read_text("utf-8").replace("\\\n", "")
        results = []
        for line in re.findall(rf"^flashevolve (\w+ examples/{folder}/.*)", readme, re.M):
            status = main([*shlex.split(line), "--json"])
            out, err = capsys.readouterr()
            assert status == 0, err
            results.append(json.loads(out))
        return results

    return commands_of


def test_a_support_prompt_with_variables_and_a_judge(run, server):
    [result] = run("support")
    assert (result["decision"], result["seed_score"], result["best_score"]) == ("ship", 2, 5)
    seed, winner = (
        Path(name).read_text() for name in ("examples/support/prompt.md", *result["files"][:1])
    )
    assert winner.startswith(seed.rstrip()) and LESSON in winner
    sent = json.dumps([each.body for each in server.requests])
    assert "writing to Amara, who is on the Plus plan" in sent and "keep it warm and brief" in sent


def test_json_extraction(run, server):
    [result] = run("extraction")
    assert (result["decision"], result["held_out"]["best_score"]) == ("ship", 1)
    assert "vendor" in json.dumps(server.requests[0].body["response_format"])


def test_multiple_choice(run, server):
    [result] = run("choice")
    assert (result["decision"], result["held_out"]["best_score"]) == ("ship", 1)
    assert re.search(r"\nD\W", server.requests[0].body["messages"][-1]["content"])


def test_a_chat_log(run, server):
    [result] = run("chat")
    assert result["decision"] == "ship" and result["best"].startswith("Read the chat")
    roles = [message["role"] for message in server.requests[0].body["messages"]]
    assert roles == ["system", "user", "assistant", "user"]


def test_a_jinja_prompt_with_a_system_and_a_user_message(run, server):
    [result] = run("jinja")
    assert result["decision"] == "ship" and result["files"][0] == "runs/jinja/best.yaml"
    seed, winner = (Path(x).read_text() for x in ("examples/jinja/chat.yaml", result["files"][0]))
    assert winner.replace(f"\n\n      {LESSON}", "", 1).startswith(
        seed.partition("  - role: user")[0]
    )
    asked = [each.body for each in server.requests if each.body.get("temperature") == 0]
    assert {tuple(x["role"] for x in body["messages"]) for body in asked} == {("system", "user")}
    assert "Amara" in str(asked) and "- A-1001: kettle" in str(asked) and "{%" not in str(asked)


def test_tool_calls(run, server):
    [result] = run("tools")
    assert (result["decision"], result["held_out"]["best_score"]) == ("ship", 1)
    seed, winner = (Path(x).read_text() for x in ("examples/tools/tools.json", result["files"][1]))
    assert LESSON in winner and winner.replace(f"\\n\\n{LESSON}", "") == seed
    assert server.requests[0].body["tools"] == json.loads(seed)


def test_exported_traces(run, server):
    result, scored = run("traces")
    assert result["decision"] == "ship" and result["best"].startswith("Route the support ticket.")
    assert scored["mean"] == 1
    system, user = server.requests[0].body["messages"]
    assert system["content"].endswith("account or sales.") and user["content"] in dict(ANSWERS)


def test_a_gate_for_ci(run):
    gate, compared = run("ci")
    assert (gate["mean"], compared["baseline"]["mean"]) == (1, 0)
    assert 'failures="0"' in Path("junit.xml").read_text()
    workflow = (EXAMPLES / "ci/prompt-gate.yml").read_text()
    assert main(re.search(r"flashevolve (eval.*?)env:", workflow, re.S)[1].split()) == 0


def test_the_readmes_first_command_needs_no_reflection_and_gives_no_warning(server, capsys):
    server.handler = example_model.answer
    readme = (EXAMPLES.parent / "README.md").read_text("utf-8").replace("\\\n", "")
    line = re.search(r"^flashevolve (optimize .*)", readme, re.M)[1]
    assert main(shlex.split(re.sub(r"local/\S+", "openai/tiny", line))) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Ship it. On 180 held-out rows")
    assert "warning" not in err
    assert all(each.body["messages"][0]["role"] == "system" for each in server.requests)

"""`--examples`: the winner's file is the request that was scored, in every kind of file."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import completion

from flashevolve.rows.prompt_files import PromptFile, contents_of
from flashevolve.rows.row import as_sent, messages
from flashevolve.search.worked_examples import with_examples

FLAGS = "--input ticket --answer queue --model openai/m"
SEARCH = f"optimize rows.jsonl --test test.jsonl {FLAGS} --run-dir run --examples 4"
MARKS = "{ticket} {{ 7 * 7 }} {% if x %} {{#a}}b{{/a}} ${queue} {# no #}"
SYSTEM = {"role": "system", "content": "Route it."}
USER = {"role": "user", "content": "Ticket: {{ticket}}"}
IN_TURNS = {
    "p.json": json.dumps([SYSTEM]),
    "tabs.json": json.dumps({"messages": [SYSTEM, USER], "temperature": 0}, indent="\t"),
    "key.json": json.dumps({"system": "Route it.", "messages": [USER]}),
    "empty.json": json.dumps({"system": "Route it.", "messages": []}),
    "p.yaml": "# Ours.\n- role: system\n  content: |\n    Route it.\n    # Now.",
    "key.yaml": "system: Route it.\nmessages: # ours\n  - {role: user, content: '{{ticket}}'}\n",
    "list.yaml": "messages:\n- role: system\n  content: Route it. # why\n\ntemperature: 0\n",
    "jinja.yaml": "- role: system\n  content: Route it.\n\n- role: user\n"
    "  content: '{{ ticket | trim }}'\n- role: assistant\n  content: 'Queue:'\n",
    "p.prompty": "---\nname: route\n---\nsystem:\nRoute it.\n\nuser:\n{{ticket}}\n",
}
IN_TEXT = {
    "p.md": "Route it.\r\n",
    "whole.md": "Route it.\n\nTicket: {ticket}\nQueue:\n",
    "p.j2": "Route it.\n\n{{ ticket | trim }}\n",
    "keys.yaml": "system: Route it.\nuser: '{{ticket}}'\n",
    "user.json": json.dumps([USER]),
}


def write_rows(marks=""):
    for name, numbers in (("rows", range(60)), ("test", range(100, 130))):
        rows = ({"ticket": f"{marks} T{n}.".strip(), "queue": f"q{n % 2}"} for n in numbers)
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def tickets_in(request):
    return [int(n) for each in request for n in re.findall(r"T(\d+)\.", each["content"])]


@pytest.fixture(autouse=True)
def learner(server):
    """Serve a model that is right once it has been shown a ticket for the same queue."""

    def answer(body):
        *shown, asked = tickets_in(body["messages"])
        return 200, completion(f"q{asked % 2}" if any(n % 2 == asked % 2 for n in shown) else "Hm")

    server.handler = answer
    write_rows()


def held_out_requests(server):
    sent = [each.body["messages"] for each in server.requests]
    server.requests.clear()
    found = (x for x in sent if len(tickets := tickets_in(x)) > 1 and tickets[-1] >= 100)
    return sorted(found, key=json.dumps)


def scored_again(run, server, file):
    """Check that `eval` sends what the search's held-out scoring sent, and return one request."""
    scored = held_out_requests(server)
    run(f"eval test.jsonl {FLAGS} --prompt-file {file} --min-score 1")
    assert len(scored) == 30
    assert held_out_requests(server) == scored
    return scored[0]


@pytest.mark.parametrize("marks", ["", MARKS])
def test_a_typed_prompt_wins_as_a_list_of_messages(run, server, marks):
    write_rows(marks)
    result = run(f"{SEARCH} --examples-only --prompt Route.")
    assert (result["decision"], result["files"][0]) == ("ship", "run/best.json")
    request = scored_again(run, server, "run/best.json")
    assert [x["role"] for x in request] == ["system", *["user", "assistant"] * 2, "user"]
    assert re.fullmatch(rf"{re.escape(marks)} ?T\d+\.", request[1]["content"])
    assert marks or json.loads(Path("run/best.json").read_text()) == request[:-1]


@pytest.mark.parametrize("name", [*IN_TURNS, *IN_TEXT])
def test_the_winner_is_the_users_own_file(run, server, name):
    marks = MARKS if name in (*IN_TURNS, "p.j2") else ""
    write_rows(marks)
    Path(name).write_bytes({**IN_TURNS, **IN_TEXT}[name].encode())
    assert run(f"{SEARCH} --examples-only --prompt-file {name}")["decision"] == "ship"
    subprocess.run(["git", "apply", "run/best.diff"], check=True, capture_output=True)
    assert Path(name).read_bytes() == Path(f"run/best{Path(name).suffix}").read_bytes()
    request = scored_again(run, server, name)
    assert (len(request) >= 6) == (name in IN_TURNS)
    assert not marks or "".join(each["content"] for each in request).count(marks) == 3


@pytest.mark.parametrize(
    ("before", "after", "more"),
    [
        ("Route it.\n\n", "\n\n# Now\n\nIt says:\n\n{ticket}\n\nQueue:\n", {}),
        ("# Role\n\nRoute for {shop}.\n\nBe brief.\n\n", "\n\n", {"shop": "Fern"}),
    ],
)
def test_text_examples_end_the_instructions(run, before, after, more):
    for name in ("rows.jsonl", "test.jsonl"):
        rows = map(json.loads, Path(name).read_text().splitlines())
        Path(name).write_text("".join(f"{json.dumps(row | more)}\n" for row in rows))
    Path("p.md").write_text(before + after.lstrip())
    run(f"{SEARCH} --examples-only --prompt-file p.md")
    assert re.split("(?s)<examples>.*</examples>", Path("run/best.md").read_text()) == [
        before,
        after,
    ]


def test_marks_that_a_plain_file_cannot_hold_are_refused_before_any_call(run, server):
    write_rows(MARKS)
    Path("p.md").write_text("Route it.")
    assert "list of messages" in run(f"{SEARCH} --prompt-file p.md", status=2)["error"]
    assert not server.requests


@pytest.mark.parametrize(
    "flags",
    ["--search paper", "--algorithm ace", "--algorithm meta-harness", "--examples -1",
     "--examples 0 --examples-only", "--examples-only --hint brief"],
)  # fmt: skip
def test_refusals(text, server, flags):
    assert "examples" in text(f"{SEARCH} {flags}", status=2)[1]
    assert not server.requests


def test_a_settings_file_and_a_dry_run_know_of_the_examples(run):
    Path("s.toml").write_text("examples = 50\nexamples-only = true\n")
    line = f"optimize rows.jsonl {FLAGS} --max-tokens 100000 --dry-run"
    taught = run(f"{line} --config s.toml")
    assert "a set of examples" in json.dumps(taught)
    sizes = [re.search(r"put at (\d+)", json.dumps(each))[1] for each in (taught, run(line))]
    assert int(sizes[0]) > int(sizes[1]) + 100


def test_a_resume_cannot_change_the_number(run):
    run(f"{SEARCH} --examples-only")
    changed = SEARCH.replace("--examples 4", "--examples 5")
    assert "examples" in run(f"{changed} --examples-only", status=2)["error"]


def test_the_other_commands_read_the_run(run, text, server):
    summary, progress = text(f"{SEARCH} --examples-only --prompt Route.")
    assert "Edit kept: Show 2 worked examples" in progress
    assert "Show 2 worked examples" in summary
    assert re.search(r'\+\{"user": "T\d+\.", "assistant": "q0"\}', summary)
    assert "Show 4 worked examples" in text("show run")[0]
    text("replay run")
    text("report run -o report.html")
    assert "Show 2 worked examples" in Path("report.html").read_text()
    text("export run -o out.json")
    assert Path("out.json").read_text() == Path("run/best.json").read_text()
    assert {each.body["model"] for each in server.requests} == {"m"}


@pytest.mark.parametrize(
    "line", ["fork run", f"optimize rows.jsonl {FLAGS} --seed 5 --from run --folds 0"]
)
def test_a_later_run_is_not_scored_on_the_rows_that_its_seed_shows(run, server, line):
    first = run(f"{SEARCH} --examples-only --prompt Route.")
    server.requests.clear()
    assert run(f"{line} --run-dir next")["components"] == first["components"]
    sent = [tickets_in(each.body["messages"]) for each in server.requests]
    assert sent
    assert all(asked not in shown for *shown, asked in sent)
    assert "paper" in run("optimize rows.jsonl --from run --search paper", status=2)["error"]


def test_few_rows_are_cross_validated_with_examples_from_the_other_folds(run, server):
    result = run(f"optimize test.jsonl {FLAGS} --examples 4 --examples-only --folds 3")
    assert (result["decision"], result["held_out"]["rows"]) == ("ship", 30)
    sent = [tickets_in(each.body["messages"]) for each in server.requests]
    assert all(asked not in shown for *shown, asked in sent)


@pytest.mark.parametrize("cap", [2500, 4000])
def test_a_cap_on_tokens_holds(run, server, cap):
    run(f"{SEARCH} --examples-only --prompt Route. --reply-tokens 3 --max-tokens {cap}")
    assert 10 * len(server.requests) <= cap


_PIECES = [
    *"{}%#-:'\"\\ \t\n`|&*[],\u2028\x85\x7fé😀",
    "{{",
    "{%",
    "{x}",
    "raw",
    "yes",
    "1",
    "- role",
]
_TEXTS = st.lists(st.sampled_from(_PIECES), min_size=1).map("".join).map(str.strip).filter(bool)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from([x for x in IN_TURNS if "prompty" not in x]), _TEXTS, _TEXTS)
def test_any_text_comes_back_from_a_file_of_messages(name, question, answer):
    file = PromptFile(name, source=IN_TURNS[name])
    winner = with_examples(file.contents.components, [{"user": question, "assistant": answer}])
    read = contents_of(name, file.holding(winner)).components
    assert read == as_sent(winner)
    row = {"input": "Q", "variables": {"ticket": "Q"}}
    assert [each["content"] for each in messages(read, row)[1:3]] == [question, answer]

"""What is scored is the request that production would send: templates, messages and tools."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import completion

import flashevolve as fe
from flashevolve import data
from flashevolve.adapters import gepa
from flashevolve.adapters.evaluation import evaluate
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.rows.prompt_files import PromptFile
from flashevolve.tasks.guards import broken_template

LESSON = "Look: it's #1."
SYSTEM = "Route for {{company}}.\nName the queue.\n"
CHATS = {
    "chat.json": json.dumps(
        [{"content": SYSTEM, "role": "system"}, {"role": "user", "content": "Ticket: {{ticket}}"}],
        indent="\t",
    ),
    "chat.yaml": "# Ours.\n- role: system\n  content: | # why\n    Route for {{company}}.\n"
    "    Name the queue.\n\n- {role: user, content: 'Ticket: {{ticket}}'}\n",
    "chat.prompty": "---\nname: route # ours\nmodel:\n  parameters:\n    max_tokens: 10\n---\n"
    f"system:\n{SYSTEM}\nuser:\nTicket: {{{{ticket}}}}\n",
}
ID = {"type": "object", "properties": {"id": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}.", "parameters": ID},
    }
    for name in ("get", "refund", *(f"other{n}" for n in range(20)))
]


def write(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def calling(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"id": "c", "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def user(text):
    return {"role": "user", "content": text}


def teaching(task):
    """Serve `task`, and a reflection model that adds the lesson to whatever it is shown."""

    def answer(body):
        if body["model"] == "m":
            return 200, task(body)
        current = re.search(
            r"^(`{3,})\w*\n(.*?)\n\1$", body["messages"][-1]["content"], re.S | re.M
        )
        return 200, completion(f"````\n{current[2].replace(LESSON, '').strip()}\n{LESSON}\n````")

    return answer


MODELS = "--model openai/m --reflection-model openai/r"


@pytest.fixture
def request_for(run):
    def dry_run(prompt, rows, name="p.j2", status=0):
        Path(name).write_text(prompt)
        file = "rows.csv" if isinstance(rows, str) else "rows.jsonl"
        Path(file).write_text(rows) if isinstance(rows, str) else write(file, rows)
        result = run(f"eval {file} --prompt-file {name} --model openai/m --dry-run", status=status)
        return result["error"] or [each["content"] for each in result["request"]]

    return dry_run


@pytest.mark.parametrize(
    ("prompt", "values", "sent"),
    [
        ("{% if vip %}Refund.{% endif %}Go.{# note #}", {"vip": False}, "Go."),
        ("{% for d in docs %}{{ loop.index }}{{ d.t }}{% endfor %}", {"docs": [{"t": "a"}]}, "1a"),
        ("Hi {{ user.name }}", {"user": {"name": "Ann"}}, "Hi Ann"),
        ("{{ note | upper }}{{ tone | default('!') }}", {"note": "{{ 7 * 7 }}"}, "{{ 7 * 7 }}!"),
        ("Be ${tone}.", {"tone": "kind"}, "Be kind."),
        ("{name} owes ${sum}.", {"name": "Ann", "sum": 5}, "Ann owes $5."),
        (
            '{x} {{"a": 1}}\n```html\n{% if y %}\n```',
            {"x": 1},
            '1 {{"a": 1}}\n```html\n{% if y %}\n```',
        ),
    ],
)
def test_a_prompt_is_rendered_as_production_does(request_for, prompt, values, sent):
    row = {**values, "input": "Q", "answer": "A"}
    assert request_for(prompt, [row], "p.txt") == [sent, "Q"]
    seen = []
    evaluate([row], prompt, lambda messages: seen.append(messages[0]["content"]) or "A")
    assert seen == [sent]


@pytest.mark.parametrize("no", ["false", "FALSE", "no", "0", ""])
def test_cells_of_a_csv_have_types(request_for, no):
    prompt = "{% if vip %}VIP{% endif %}{% if n > 9 %}{{ zip }}{% endif %}{{ tags | join('+') }}"
    rows = f"vip,n,zip,tags,input,answer\n{no},10,007,\"['a', 'b']\",Q,A\n"
    assert request_for(prompt, rows) == ["007a+b", "Q"]


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [
        ("p.j2", "{% if gold %}x{% endif %}", "{gold} has no column"),
        ("p.j2", "{{ user.name | upper }}", "line 2: .*'name'"),
        ("p.j2", "{% if answer %}x{% endif %}", "the answer column"),
        ("p.j2", "{% if user %}x", "no valid template"),
        ("p.j2", "{# #}{{ user.__class__.__mro__ }}", "unsafe"),
        ("p.j2", "{% include 'quiz.csv' %}", "cannot be rendered"),
        ("p.j2", "{% if user %}{input}{% endif %}", "would not be filled"),
        ("p.md", "{{#user}}{{name}}{{/user}}", "Mustache"),
        ("p.json", '[{"role": "user", "content": "Hi"},]', "not valid JSON"),
        ("p.yaml", "- role: user\n  content: {{input}}", "not valid YAML"),
        ("p.yaml", "- system: Hi", "message 1"),
        ("p.prompty", "system:\nHi\n{{ turn.role }}:\nYo", "cannot be sent"),
    ],
)
def test_what_cannot_be_sent_is_refused(request_for, name, prompt, message):
    rows = [{"user": x, "input": f"Q{x}", "answer": "A"} for x in ({"name": "Ann"}, {"id": 2})]
    assert re.search(message, request_for(prompt, rows, name, status=2))


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("{% if a.b %}{{ a.label }}{% endif %}", "added"),
        ("{% if a.b %}{{ 9 ** 9 ** 9 }}{% endif %}", "added"),
        ("{% if a.b %}{{ 1 | nothing }}", "no longer parses"),
        ("Go.", "lost"),
        ("{% if a.b %}x{% endif %}\nuser:\nHi", "another message"),
    ],
)
def test_a_candidate_must_need_what_the_seed_needs(new, reason):
    assert reason in broken_template("{% if a.b %}x{% endif %}", new, "message.1.system")
    assert "${tone}" in broken_template("Be ${tone}.", "Be {tone}.")


@pytest.mark.parametrize(
    ("name", "search"), [*zip(CHATS, ["lessons", "paper", "lessons"], strict=True)]
)
def test_a_winner_goes_back_into_its_file(run, server, name, search):
    seed = CHATS[name].replace("\n", "\r\n").encode()
    Path(name).write_bytes(seed)
    write(
        "r.jsonl", [{"ticket": f"t{n}", "company": "Acme", "queue": "ab"[n % 2]} for n in range(30)]
    )

    def task(body):
        system, asked = (each["content"] for each in body["messages"])
        assert system.startswith("Route for Acme.") and asked.startswith("Ticket: t")
        assert body.get("max_tokens") == (10 if "prompty" in name else None)
        return completion("ab"[int(re.search(r"\d+", asked)[0]) % 2] if LESSON in system else "?")

    server.handler = teaching(task)
    first = run(f"optimize r.jsonl --prompt-file {name} {MODELS} --search {search} --run-dir run")
    assert first["held_out"]["best_score"] == 1
    best = Path(first["files"][0])
    assert best.suffix == Path(name).suffix and LESSON.encode() in best.read_bytes()
    assert re.sub(rb"(\\n|\r\n *)+Look: it's #1\.", b"", best.read_bytes()) in (
        seed, seed.replace(b"| #", b"|- #"), seed.replace(b'queue.\\n"', b'queue."')
    )  # fmt: skip
    run("replay run")
    run(f"export run -o out{best.suffix}")
    assert Path(f"out{best.suffix}").read_bytes() == best.read_bytes()
    compared = run(f"eval r.jsonl --prompt-file {name} --prompt-file {best} --model openai/m")
    assert (compared["baseline"]["mean"], compared["mean"]) == (0, 1)
    assert LESSON in run("optimize r.jsonl --from run --dry-run")["request"][0]["content"]
    if shutil.which("git"):
        subprocess.run(["git", "apply", "--whitespace=nowarn", "run/best.diff"], check=True)
        assert Path(name).read_bytes() == best.read_bytes()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.text("ab \n\t#:'\"-{é\\", min_size=1, max_size=12),
    st.sampled_from(["|\n    x\n", "|+\n    x\n\n", ">-\n    x\n    y\n", "x # c\n", "'x'\n"]),
)
def test_any_text_is_written_into_yaml_exactly(new, old):
    rest = "# kept\n- role: user\n  content: y\n"
    file = PromptFile("c.yaml", source=f"- role: system\n  content: {old}{rest}")
    written = file.holding({"message.1.system": new})
    assert yaml.safe_load(written)[0]["content"] == new and written.endswith(rest)


def test_only_the_tools_that_fail_are_reflected_on(run, server):
    talks = ([user(f"Refund {n}"), calling("refund", id=f"{n}")] for n in range(30))
    write("r.jsonl", [{"messages": talk, "tools": TOOLS} for talk in talks])

    def task(body):
        name = "refund" if LESSON in body["tools"][1]["function"]["description"] else "get"
        return completion(**{"text": None, **calling(name, id=body["messages"][-1]["content"][7:])})

    server.handler = teaching(task)
    run(f"optimize r.jsonl {MODELS} --run-dir run --max-metric-calls 20")
    result = run("resume run --max-metric-calls 300")
    assert (result["seed_score"], result["held_out"]["best_score"]) == (0, 1)
    assert "part named tool.other" not in str([each.body for each in server.requests])
    written = Path("run/best.tools.json").read_text()
    assert LESSON in written and json.loads(written.replace(f"\\n{LESSON}", "")) == TOOLS
    run("replay run")
    for name in ("ace", "meta-harness"):
        assert "cannot send tools" in run(f"optimize r.jsonl --algorithm {name}", status=2)["error"]


def scored(row, *calls, text="", **options):
    sent = []

    def model(messages, tools):
        sent[:] = messages, tools
        made = (fe.ToolCall(name, arguments) for name, arguments in calls)
        return fe.Reply(text, tool_calls=tuple(made))

    return evaluate([row], "Help.", model, **options).mean, *sent


@pytest.mark.parametrize(
    ("calls", "score"),
    [
        ([("get", '{ "id":"1" }')], 1),
        ([("get", '{"id": "2"}')], 0),
        ([("get", '{"id": "1", "more": 1}')], 0),
        ([("get", '{"id": ')], 0),
        ([("refund", '{"id": "1"}')], 0),
        ([("refund", "{}"), ("get", '{"id": "1"}')], 0.5),
        ([], 0),
    ],
)
def test_calls_are_scored_by_name_and_arguments(calls, score):
    row = {"messages": [user("Where?"), calling("get", id="1")]}
    imitation = '[{"name": "get", "arguments": {"id": "1"}}]'
    assert scored(row, *calls, text=imitation, tools=TOOLS)[0] == score


def test_earlier_calls_and_their_results_are_sent_as_such():
    result = {"role": "tool", "tool_call_id": "c", "content": "lost"}
    talk = [user("Where?"), calling("get", id="1"), result]
    ending = [calling("refund", id="1"), result, {"role": "assistant", "content": "Done."}]
    score, messages, _ = scored(
        {"messages": talk + ending, "tools": TOOLS}, ("refund", '{"id": "1"}')
    )
    assert (score, messages[1:]) == (1, talk)


def test_bfcl():
    schema = {"type": "dict", "properties": {"x": {"type": "float"}, "unit": {"type": "string"}}}
    row = {
        "id": "simple_0",
        "question": [[user("Root of 4?")]],
        "function": [{"name": "math.sqrt", "description": "Roots.", "parameters": schema}],
        "ground_truth": [{"math.sqrt": {"x": [4], "unit": ["", "m"]}}],
    }
    score, messages, [tool] = scored(row, ("math_sqrt", '{"x": 4.0, "unit": "m"}'))
    assert (score, messages[-1]) == (1, user("Root of 4?"))
    assert tool["function"]["parameters"]["properties"]["x"] == {"type": "number"}
    assert [scored(row, ("math_sqrt", x))[0] for x in ('{"x": 4}', '{"unit": "m"}')] == [1, 0]


def test_tools_are_never_dropped_in_silence(run):
    row = {"messages": [user("Where?"), calling("get", id="1")]}
    with pytest.raises(ConfigError, match="not among the tools"):
        evaluate([row], "Help.", str)
    with pytest.raises(RunFailed, match="cannot be sent tools"):
        evaluate([row], "Help.", lambda messages: "No.", tools=TOOLS)
    write("r.jsonl", [{**row, "tools": TOOLS}])
    assert "cannot be sent tools" in run("eval r.jsonl --model local/a/b", status=2)["error"]
    Path("tools.json").write_text(json.dumps(TOOLS)[:-1])
    assert "not valid JSON" in run("eval r.jsonl --tools tools.json", status=2)["error"]


def test_ace_renders_a_template_and_a_harness_refuses_one(run):
    write("r.jsonl", [{"vip": True, "input": f"Q{n}", "answer": "ab"[n % 2]} for n in range(12)])
    Path("p.j2").write_text("{% if vip %}Be kind.{% else %}Be brief.{% endif %}")
    line = "optimize r.jsonl --prompt-file p.j2 --model openai/m --dry-run --algorithm"
    request = str(run(f"{line} ace")["request"])
    assert "Be kind." in request and "Be brief." not in request
    assert "Jinja" in run(f"{line} meta-harness", status=2)["error"]


def test_messages_are_a_seed_in_python():
    seed = data.components_of([{"role": "system", "content": "Go."}, user("{{ a.b | upper }}")])
    rows = [{"a": {"b": f"x{n}"}, "answer": f"X{n}"} for n in range(8)]
    result = gepa.optimize(
        seed,
        rows,
        task_lm=lambda sent: sent[1]["content"] if LESSON in sent[0]["content"] else "?",
        reflection_lm=lambda _: f"```\nGo.\n{LESSON}\n```",
        max_metric_calls=80,
    )
    assert result.best_candidate == {**seed, "message.1.system": f"Go.\n{LESSON}"}


@pytest.mark.parametrize(
    ("name", "prompt", "sent"),
    [
        ("p.j2", "{{ vip }} {{ tags }}", ["True ['a']", "Q"]),
        ("p.txt", "{{ vip }} {{ tags }}", ['true ["a"]', "Q"]),
        ("p.prompty", "system:\nGo.\nuser:\n{{vip}} {{tags}}", ["Go.", "True ['a']"]),
        ("p.yaml", "system: '{# #}Go.'\nuser: |\n  {{ vip }} {{ tags }}\n", ["Go.", "True ['a']"]),
        ("p.json", json.dumps({"messages": [user("{{input}}!")], "system": "Go."}), ["Go.", "Q!"]),
    ],
)
def test_a_file_is_sent_whole_and_filled_in_its_language(run, request_for, name, prompt, sent):
    row = {"input": "Q", "answer": "A", "vip": True, "tags": ["a"]}
    assert request_for(prompt, [row], name) == sent
    planned = run(f"optimize rows.jsonl --val rows.jsonl --prompt-file {name} --dry-run")
    assert [each["content"] for each in planned["request"]] == sent


def test_a_key_that_holds_a_message_is_replaced_in_place():
    file = PromptFile("p.yaml", source="messages:\n- {role: user, content: Hi}\nsystem: Go.\n")
    assert file.holding({"message.1.system": "Stop."}) == file.source.replace("Go.", "Stop.")


@pytest.mark.parametrize(
    "prompt", ["template: Go.", "systemPrompt: Go.\nmessages: [{role: user, content: Hi}]"]
)
def test_a_prompt_under_an_unknown_key_is_refused(request_for, prompt):
    assert "cannot tell how" in request_for(prompt, [{"input": "Q", "answer": "A"}], "p.yaml", 2)


@pytest.mark.parametrize(
    ("answer", "flags", "message"),
    [
        ("get(id='7')", "", "cannot be read as a call"),
        ({"tool": "get", "params": {"id": "7"}}, "", "cannot be read as a call"),
        ("get", "--metric macro-f1", "are no labels"),
    ],
)
def test_calls_that_no_reply_could_match_are_refused(run, answer, flags, message):
    write("rows.jsonl", [{"input": "Q", "answer": x, "tools": TOOLS} for x in (answer, "refund")])
    assert message in run(f"eval rows.jsonl --model openai/m --dry-run {flags}", status=2)["error"]

"""Exports, logs and other files that wrap their rows, in the layouts that their makers document."""

import csv
import json
from pathlib import Path

import pytest

from flashevolve.adapters.evolve.agent.api import with_records
from flashevolve.data import choose_metric, load
from flashevolve.errors import ConfigError
from flashevolve.rows.row import messages
from flashevolve.tasks.inputs import checked

ASKED, RULE = "Why was I charged twice?", "Name the queue."
SYSTEM, USER = {"role": "system", "content": RULE}, {"role": "user", "content": ASKED}
REPLY = {"role": "assistant", "content": "billing"}
CALL = {"model": "m", "messages": [SYSTEM, USER]}
COMPLETION = {"id": "c", "choices": [{"index": 0, "message": REPLY}], "usage": {"total_tokens": 9}}
TEXT = [{"type": "text", "text": "billing"}]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(rows, name="data.jsonl"):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        if name.endswith(".csv"):
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            for row in rows:
                cells = {k: json.dumps(v) for k, v in row.items() if isinstance(v, dict | list)}
                writer.writerow(row | cells)
        elif name.endswith(".json"):
            json.dump(rows, file, indent=1)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


def read(*rows, name="data.jsonl", **options):
    return load(write(rows, name), split=False, **options)


def langchain(kind, text):
    path = ["langchain", "schema", "messages", f"{kind}Message"]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": {"content": text}}


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


def annotation(label, **more):
    result = {
        "from_name": "queue",
        "to_name": "t",
        "type": "choices",
        "value": {"choices": [label]},
    }
    return {"id": 1, "result": [result], "was_cancelled": False, **more}


DATA_SETS = {
    "langsmith": {"inputs": {"ticket": ASKED}, "outputs": {"queue": "billing"}, "metadata": {}},
    "langsmith csv": {"id": "e", "input_ticket": ASKED, "output_queue": "billing"},
    "flattened": {"inputs.ticket": ASKED, "outputs.queue": "billing"},
    "langfuse": {
        "id": "i", "status": "ACTIVE", "input": {"ticket": ASKED}, "expectedOutput": "billing",
        "metadata": None, "datasetName": "route",
    },
    "langfuse trace": {"input": {"args": [ASKED], "kwargs": {}}, "output": "billing"},
    "braintrust": {
        "span_id": "s", "input": {"ticket": ASKED}, "expected": {"queue": "billing"},
        "output": "I think that it is sales.", "scores": {"right": 0}, "tags": ["a"],
    },
    "braintrust log": {"span_id": "s", "input": ASKED, "expected": None, "output": "billing"},
    "openai evals": {"item": {"ticket": ASKED, "correct_label": "billing"}},
    "label studio": {
        "id": 1, "data": {"ticket": ASKED}, "annotations": [annotation("billing")], "drafts": [],
        "predictions": [annotation("sales")], "created_at": "2024-01-01T10:00:00Z",
    },
    "label studio, minimal": {
        "text": ASKED, "id": 1, "queue": "billing", "annotator": 1, "annotation_id": 4,
        "created_at": "2024", "updated_at": "2024", "lead_time": 3.5,
    },
    "turn": {"question": ASKED, "answer": REPLY},
    "sharegpt turn": {"question": ASKED, "answer": {"from": "gpt", "value": "billing"}},
    "lone turns": {"input": USER, "output": REPLY},
    "parts": {"question": ASKED, "answer": TEXT},
    "completion": {
        "prompt": ASKED, "response": {"choices": [{"text": "billing", "finish_reason": "stop"}]},
    },
}  # fmt: skip

LOGS = {
    "request and response": {"custom_id": "r", "request": CALL, "response": {"body": COMPLETION}},
    "nested body": {"request": {"url": "/v1", "body": CALL}, "response": COMPLETION},
    "langfuse": {
        "traceId": "t", "type": "GENERATION", "name": "route the ticket", "model": "m",
        "input": [SYSTEM, USER], "output": REPLY, "usage": {"input": 5},
    },
    "langfuse blob": {
        "trace_id": "t", "type": "GENERATION", "input": json.dumps({"messages": [SYSTEM, USER]}),
        "output": json.dumps(REPLY), "input_price": "0.1", "output_price": "0.2",
    },
    "braintrust": {"span_id": "s", "input": [SYSTEM, USER], "output": COMPLETION["choices"]},
    "langsmith": {"trace_id": "t", "run_type": "llm", "inputs": CALL, "outputs": COMPLETION},
    "langchain": {
        "inputs": {"messages": [[langchain("System", RULE), langchain("Human", ASKED)]]},
        "outputs": {"generations": [[{"text": "billing", "message": langchain("AI", "billing")}]]},
    },
    "langsmith chat": {
        "inputs": {"input": [
            {"type": "system", "data": {"content": RULE}},
            {"type": "human", "data": {"content": ASKED}},
        ]},
        "outputs": {"output": {"type": "ai", "data": {"content": "billing"}}},
    },
    "anthropic": {
        "params": {"model": "m", "system": [{"type": "text", "text": RULE}], "messages": [USER]},
        "response": {"type": "message", "role": "assistant", "content": TEXT},
    },
    "responses": {
        "request": {"model": "m", "instructions": RULE, "input": ASKED},
        "response": {"object": "response", "error": None, "output": [
            {"type": "reasoning", "summary": []},
            {"type": "message", "role": "assistant",
             "content": [{"type": "output_text", "text": "billing"}]},
        ]},
    },
    "gemini": {
        "request": {"systemInstruction": gemini("system", RULE),
                    "contents": [gemini("user", ASKED)]},
        "response": {"candidates": [{"content": gemini("model", "billing")}]},
    },
    "gemini tuning": {
        "systemInstruction": gemini("system", RULE),
        "contents": [gemini("user", ASKED), gemini("model", "billing")],
    },
    "bedrock tuning": {"system": [{"text": RULE}], "messages": [
        {"role": "user", "content": [{"text": ASKED}]},
        {"role": "assistant", "content": [{"text": "billing"}]},
    ]},
    "preferences": {
        "input": {"messages": [SYSTEM, USER]}, "preferred_output": [REPLY],
        "non_preferred_output": [{"role": "assistant", "content": "I would say sales."}],
    },
    "system prompt": {"system_prompt": RULE, "question": ASKED, "response": "billing"},
}  # fmt: skip


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize(
    ("row", "seed"),
    [pytest.param(row, "", id=name) for name, row in DATA_SETS.items()]
    + [pytest.param(row, RULE, id=f"log of {name}") for name, row in LOGS.items()],
)
def test_an_export_needs_no_flag(row, seed, name):
    dataset = read(row, name=name)
    assert messages("New.", dataset.val[0]) == [{"role": "system", "content": "New."}, USER]
    assert (dataset.val[0]["answer"], dataset.system_prompt) == ("billing", seed)
    assert read(row, name=name, inputs=dataset.inputs, answer=dataset.answer).val == dataset.val
    both = load(name, val=write([row], "b.jsonl"))
    assert both.train == both.val


@pytest.mark.parametrize(
    "row", [DATA_SETS["langsmith"], DATA_SETS["braintrust log"], LOGS["gemini"]]
)
def test_python_takes_the_same_rows(row):
    [[made]], metric = checked([("trainset", [row])], None, {"prompt": ""}, labelled=True)
    assert (made["input"], metric(made, "billing")[0], metric(made, "sales")[0]) == (ASKED, 1, 0)


def test_paths_name_inputs_answers_variables_and_groups():
    row = {"translation": {"de": "Hund", "en": "dog"}, "meta": {"by": [{"tone": "dry"}]}}
    with pytest.raises(ConfigError, match=r"A path names a field.*'translation\.de'"):
        read(row)
    options = {"inputs": ["translation.de"], "answer": "translation.en", "group": "meta.by[0].tone"}
    [made] = read(row, prompt="Be {meta.by.0.tone}.", **options).val
    assert [turn["content"] for turn in messages("Be {meta.by.0.tone}.", made)] == [
        "Be dry.",
        "Hund",
    ]
    assert made["answer"] == "dog"
    with pytest.raises(ConfigError, match=r"no column 'translation\.fr'"):
        read(row, inputs=["translation.fr"], answer="translation.en")
    with pytest.raises(ConfigError, match="both an input and the answer"):
        read(row, inputs=["translation"], answer="translation.en")


def test_python_fills_a_variable_from_a_path():
    row = {"input": "Hi", "answer": "Hello", "user": {"name": "Ann"}}
    [[made]], _ = checked(
        [("trainset", [row])], None, {"prompt": "Greet {user.name}."}, labelled=True
    )
    assert messages("Greet {user.name}.", made)[0]["content"] == "Greet Ann."


def test_every_field_of_the_inputs_is_sent_unless_the_prompt_takes_it():
    row = {"inputs": {"ticket": ASKED, "plan": "Plus"}, "outputs": {"queue": "billing"}}
    assert read(row).val[0]["input"] == f"ticket: {ASKED}\nplan: Plus"
    [made] = read(row, prompt="Plan: {plan}", strict=True).val
    assert messages("Plan: {plan}", made) == [{"role": "system", "content": "Plan: Plus"}, USER]
    with pytest.raises(ConfigError, match="answer"):
        read(row, prompt="Say {outputs.queue} to {ticket}", strict=True)


def test_an_answer_of_several_fields_or_with_a_schema_stays_json():
    row = {"inputs": {"ticket": ASKED}, "outputs": {"queue": "billing"}}
    assert read(row, schema=True).val[0]["answer"] == '{"queue": "billing"}'
    row["outputs"]["urgent"] = True
    assert choose_metric(None, read(row))[0] == "json"
    row["outputs"] = {"answer": "billing", "sources": ["a"]}
    with pytest.raises(ConfigError, match="cannot tell which column holds the answer"):
        read(row)


def test_a_named_envelope_gives_its_turns():
    row = LOGS["nested body"]
    assert read(row, inputs=["request"]).val == read(row).val


def test_a_row_may_give_a_lone_field_by_itself():
    rows = {"input": {"q": "a"}, "expected": {"label": "b"}}, {"input": "c", "expected": "d"}
    dataset = read(rows[0], *rows)
    assert [(row["input"], row["answer"]) for row in dataset.val[1:]] == [("a", "b"), ("c", "d")]


def test_a_logged_call_of_a_tool_keeps_its_tools():
    tool = {"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}
    call = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    reply = {"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}
    dataset = read({"request": CALL | {"tools": [tool]}, "response": reply})
    assert choose_metric(None, dataset)[0] == "calls"
    assert all("refund" in str(dataset.val[0][key]) for key in ("tools", "calls"))


def test_a_jinja_prompt_takes_the_fields_of_an_export():
    prompt = "{% if vip %}Hurry: {% endif %}{{ ticket }}"
    row = {"inputs": {"ticket": ASKED, "vip": True}, "outputs": {"queue": "billing"}}
    [made] = read(row, prompt=prompt).val
    assert messages(prompt, made) == [{"role": "user", "content": f"Hurry: {ASKED}"}]


def test_a_batch_of_requests_has_no_answers():
    row = {"custom_id": "r", "method": "POST", "url": "/v1", "body": CALL | {"temperature": 0}}
    with pytest.raises(ConfigError, match="need --metric judge"):
        read(row)
    dataset = read(row, metric="judge")
    assert (dataset.val[0]["input"], dataset.answer, dataset.system_prompt) == (ASKED, "", RULE)
    [warning] = dataset.warnings
    assert "body.temperature will not be sent" in warning


def test_other_steps_and_failed_calls_are_left_out_with_a_warning():
    call = LOGS["langfuse"] | {"name": "route"}
    step = call | {"type": "SPAN", "input": {"query": "x"}, "output": "3 documents"}
    failed = call | {"output": {"error": {"message": "Slow down.", "type": "rate_limit"}}}
    dataset = read(step, step, step, call, failed)
    assert [row["answer"] for row in dataset.val] == ["billing"]
    assert "3 of 5 rows, whose type is not GENERATION" in dataset.warnings[0]
    assert "1 of 2 rows for an empty input or answer" in dataset.warnings[1]


def test_annotators_must_mostly_agree():
    a, b = annotation("a"), annotation("b")
    votes = [a, b, b], [a, b], [a | {"was_cancelled": True}, b], [a | {"ground_truth": True}, b], []
    dataset = read(*({"data": {"text": f"t{n}"}, "annotations": x} for n, x in enumerate(votes)))
    assert [row["answer"] for row in dataset.rows] == ["b", "", "b", "a", ""]


@pytest.mark.parametrize(
    "story", ["Ann has 4 pens.", "安有四支笔和两本书", [{"text": "Ann has 4 pens."}]]
)
def test_a_guess_never_leaves_out_sentences(story):
    row = {"Body": story, "Question": "How many?", "Answer": 4}
    with pytest.raises(ConfigError, match="To send it, give --input Body --input Question"):
        read(row)
    assert read(row, inputs=["Question"]).warnings == ()


def test_sentences_are_not_taken_for_bookkeeping_by_their_name():
    with pytest.raises(ConfigError, match="whether the model needs 'error'"):
        read({"text": "It fails.", "error": "No such file or directory", "label": "bug"})


def test_a_short_column_or_a_worked_solution_is_left_out_with_a_warning():
    dataset = read({"problem": "2 + 2?", "solution": "Add them up.", "answer": 4, "level": "easy"})
    assert (dataset.inputs, dataset.answer) == (("problem",), "answer")
    assert "not sent 'solution', 'level'" in dataset.warnings[0]


@pytest.mark.parametrize("header", ["prompt", "ticket", "Ask; then wait", "Made in May\n\nprompt"])
def test_a_file_of_one_column_is_not_cut(header):
    lines = ["Hi; I am lost", "Well, hello", '"Yes, ""that"""', "Bye"]
    Path("a.csv").write_text("\n".join([header, *lines]))
    asked = [row["input"] for row in load("a.csv", metric="judge", split=False).val]
    assert asked == [*lines[:2], 'Yes, "that"', "Bye"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_one_row_may_hold_a_list_of_objects(name):
    row = {"question": "Who?", "people": [{"text": "a", "label": "b"}] * 2, "answer": "Ann"}
    Path(name).write_text(json.dumps(row))
    assert [row["answer"] for row in load(name, split=False).val] == ["Ann"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("promptfooconfig.yaml", "description: a, b\ntests:\n  - vars: {a: b}", "promptfoo conf"),
        ("config.txt", "# evals\nprompts:\n  - Say {{a}}, please\n", "promptfoo configuration"),
        ("c.json", '{"defaultTest": {}, "tests": [{"vars": {}}]}', "promptfoo configuration"),
        ("rows.yml", "- text: a, b\n  label: c", "is YAML"),
    ],
)
def test_a_configuration_is_refused_as_what_it_is(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        load(name)


def test_promptfoo_values_are_loaded_from_the_data_folder_only():
    Path("data").mkdir()
    for name in ("data/city.txt", "secret.txt"):
        Path(name).write_text("Paris\n")
    row = {"q": "file://city.txt", "__expected": "contains:file://city.txt"}
    dataset = read(row, name="data/a.csv")
    metric, [made] = choose_metric(None, dataset)[1], dataset.val
    assert (made["input"], metric(made, "In Paris.")[0], metric(made, "Rome")[0]) == ("Paris", 1, 0)
    with pytest.raises(ConfigError, match="under the data's folder"):
        read(row | {"q": "file://../secret.txt"}, name="data/a.csv")


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (DATA_SETS["langsmith"], {}),
        (DATA_SETS["openai evals"], {}),
        (DATA_SETS["label studio"], {}),
        ({"t": {"de": ASKED, "en": "billing"}}, {"inputs": ["t.de"], "answer": "t.en"}),
        ({"body": {"messages": [USER, REPLY]}}, {}),
    ],
)
def test_an_agent_is_not_handed_an_answer_that_is_inside_an_object(row, columns):
    [task] = with_records(read(row, **columns), ["data.jsonl"]).val
    assert ASKED in str(task["stdin"]) and "billing" not in str(task["stdin"])

"""Files whose rows are more than an input and an answer."""

import base64
import csv
import json
import tracemalloc
from pathlib import Path

import pytest

from flashevolve.data import choose_metric, describe_scoring, load, metric_warnings
from flashevolve.errors import ConfigError
from flashevolve.rows import table
from flashevolve.rows.row import messages, shown_input

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
PNG_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
CITIES = ["Oslo", "Rome", "Paris", "Bern"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(rows, name="data.jsonl", **options):
    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        if name.endswith(".csv"):
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return load(name, **{"split": False, **options})


def scores(dataset, *replies, metric=None):
    name, chosen = choose_metric(metric, dataset)
    assert describe_scoring(chosen, dataset.val[0])
    return name, [chosen(dataset.val[0], reply)[0] for reply in replies]


def turns(*texts, system=None):
    said = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + said


@pytest.mark.parametrize(
    ("name", "column", "answer"),
    [
        ("a.jsonl", "answer", ["Mary Shelley", "Shelley"]),
        ("a.csv", "answer", '["Mary Shelley", "Shelley"]'),
        ("a.csv", "answer", "['Mary Shelley', 'Shelley']"),
        ("a.csv", "answers", "['Mary Shelley' 'Shelley']"),
        ("a.jsonl", "answers", {"text": ["Mary Shelley", "Shelley"], "answer_start": [0, 5]}),
        ("a.jsonl", "answer", {"value": "Mary Shelley", "aliases": ["Shelley"]}),
    ],
)
def test_a_list_of_answers_means_any_of_them(name, column, answer):
    dataset = read([{"question": "Who wrote it?", column: answer}], name)
    assert scores(dataset, "Shelley did.", "Byron did.") == ("contains", [1, 0])
    assert dataset.val[0]["answer"] == "Mary Shelley"


def test_lists_of_labels_bring_a_warning_and_can_be_scored_as_sets():
    tags = [["a1", "b1"], ["b1", "c1"], ["a1", "c1"], ["a1"]]
    rows = [{"text": f"t{n}", "labels": each} for n, each in enumerate(tags)]
    dataset = read(rows)
    assert "--metric set" in metric_warnings(choose_metric(None, dataset)[1], dataset)[0]
    assert scores(read(rows, metric="set"), "b1, a1", "a1", metric="set") == ("set", [1, 0.5])


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Capital?", **dict(zip("ABCD", CITIES, strict=True)), "Answer": "C"},
        {"Question": "Capital?", **dict(zip("abcd", CITIES, strict=True)), "Answer": "paris"},
        {
            "question": "Capital?",
            **{f"option_{n}": c for n, c in enumerate(CITIES, 1)},
            "label": "(c)",
        },
        {"question": "Capital?", "choices": CITIES, "answer": "C. Paris"},
        {
            "question": "Capital?",
            "options": ["A) Oslo", "B) Rome", "C) Paris", "D) Bern"],
            "answer": "C",
        },
        {
            "question": "Capital?",
            "choices": {"text": CITIES, "label": list("ABCD")},
            "answerKey": "C",
        },
    ],
)
def test_options_reach_the_model_and_count_by_letter_or_text(row):
    dataset = read([row])
    request = messages("Choose.", dataset.val[0])
    assert request[1]["content"] == "Capital?\n\nA. Oslo\nB. Rome\nC. Paris\nD. Bern"
    replies = "C", "Paris", "C) Paris", "B", "C) Rome", "C or D"
    assert scores(dataset, *replies) == ("choice", [1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize(("numbers", "letters"), [((0, 2), "AC"), ((4, 2), "DB")])
def test_answers_may_count_the_options(numbers, letters):
    dataset = read([{"question": f"q{n}", "choices": CITIES, "answer": n} for n in numbers])
    assert [row["answer"] for row in dataset.val] == list(letters)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([1, 2], "nothing shows whether 1 means"),
        (["A", "B", "F"], "line 3: the answer 'F' is none"),
    ],
)
def test_an_unclear_option_is_refused(answers, message):
    with pytest.raises(ConfigError, match=message):
        read([{"question": f"q{a}", "choices": CITIES, "answer": a} for a in answers])


def test_columns_that_only_look_like_options_stay_inputs():
    dataset = read(
        [{"a": 1, "b": 2, "answer": 3}, {"a": 2, "b": 5, "answer": 7}], inputs=["a", "b"]
    )
    assert (dataset.val[0]["input"], scores(dataset, "3")) == ("a: 1\nb: 2", ("number", [1]))


def test_a_stated_option_outranks_those_on_the_way():
    dataset = read([{"input": "Pick.\n(A) cats\n(B) dogs", "target": "(B)"}])
    replies = "B", "(A) fails, so the answer is (B).", "dogs", "(B) fails, so the answer is (A)."
    assert scores(dataset, *replies) == ("choice", [1, 1, 1, 0])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_chat_turns_are_sent_as_turns_and_a_shared_system_turn_is_the_seed(name):
    rows = [
        {"messages": turns("Hi", "Hello", q, "ok", system="Be kind."), "tag": "x"} for q in "ab"
    ]
    dataset = read(rows, name)
    assert (dataset.system_prompt, dataset.val[0]["answer"]) == ("Be kind.", "ok")
    assert messages("New.", dataset.val[0]) == turns("Hi", "Hello", "a", system="New.")
    assert shown_input(dataset.val[0]) == "user: Hi\n\nassistant: Hello\n\nuser: a"
    again = read(rows, name, inputs=dataset.inputs, answer=dataset.answer)
    assert again.val == dataset.val


@pytest.mark.parametrize(
    "row",
    [
        {"input": turns("Hi", "Hello", "Sum?"), "ideal": "4"},
        {"input": turns("Hi", "Hello", "Sum?", "5"), "ideal": ["4"]},
        {"prompt": turns("Hi", "Hello", "Sum?"), "completion": turns("", "4")[1:]},
        turns("Hi", "Hello", "Sum?", "4"),
        {
            "conversations": [
                {"from": who, "value": text}
                for who, text in [
                    ("human", "Hi"),
                    ("gpt", "Hello"),
                    ("human", "Sum?"),
                    ("gpt", "4"),
                ]
            ]
        },
    ],
)
def test_each_form_of_chat_gives_the_same_row(row):
    (found,) = read([row, row]).val[:1]
    assert (messages("P", found), found["answer"]) == (
        turns("Hi", "Hello", "Sum?", system="P"),
        "4",
    )


def test_system_turns_that_differ_are_sent_after_the_prompt():
    dataset = read([{"messages": turns("q", "a", system=f"Store {n}.")} for n in range(2)])
    assert dataset.system_prompt == ""
    assert messages("P", dataset.val[1]) == turns("q", system="P\n\nStore 1.")
    assert "system turns differ" in dataset.warnings[0]


def test_a_named_answer_is_about_the_whole_conversation():
    dataset = read([{"messages": turns("Hi", "Go away"), "tone": "rude"}] * 2, answer="tone")
    assert messages("P", dataset.val[0]) == turns("user: Hi\n\nassistant: Go away", system="P")


def test_tool_turns_are_told_in_words_and_unknown_roles_are_refused():
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "stock"}]}
    chat = [*turns("Any left?"), call, {"role": "tool", "content": "3"}, *turns("", "Three.")[1:]]
    *_, called, answered = messages("P", read([{"messages": chat}] * 2).val[0])
    assert "stock" in called["content"]
    assert answered == {"role": "user", "content": "[The tool answered: 3]"}
    with pytest.raises(ConfigError, match=r"line 1: the turn .*narrator.* has no role"):
        read([{"messages": [{"role": "narrator", "content": "x"}, *chat]}] * 2)


@pytest.mark.parametrize(
    ("answers", "name"),
    [
        (["Revenue,Debt,Debt,Shares", "Debt,Cash,Revenue,Cash"], "list"),
        (["sport, money", "money", "art, sport", "sport"], "set"),
        (["Paris, France", "Lyon, France", "Rome, Italy"], "contains"),
        (["Food, Drink", "Travel"] * 3, "label"),
        (["1,200", "3,400", "12"], "number"),
        (["icontains: a, b", "is-json", "ok"], "assertions"),
        (['{"a": 1, "b": 2}', "{'a': None}"], "json"),
    ],
)
def test_lists_are_told_from_text_with_commas(answers, name):
    dataset = read([{"q": f"q{n}", "answer": each} for n, each in enumerate(answers)], "a.csv")
    assert choose_metric(None, dataset)[0] == name


@pytest.mark.parametrize(
    ("answer", "warned"),
    [
        ("Please restart it, then sign in again.", 1),
        ("電源を入れ直してから、もう一度お試しください。", 1),
        ("The Old Man and the Sea", 0),
    ],
)
def test_sentence_answers_bring_a_warning(answer, warned):
    dataset = read(
        [{"question": f"q{n}", "answer": f"{n} {answer}"[2 * (not warned) :]} for n in (1, 2)]
    )
    warnings = metric_warnings(choose_metric(None, dataset)[1], dataset)
    assert ["score nearly every reply 0. Use a judge" in each for each in warnings] == [
        True
    ] * warned


def test_promptfoo_assertions_are_applied():
    row = {"city": "France", "__expected1": "icontains: paris", "__expected2": "not-is-json"}
    dataset = read([{**row, "__description": "one"}], "a.csv")
    assert dataset.val[0]["input"] == "France"
    assert scores(dataset, "PARIS!", '"Paris"', "Rome") == ("assertions", [1, 0.5, 0.5])
    with pytest.raises(ConfigError, match="would take for text"):
        choose_metric("contains", dataset)
    test = {"vars": {"q": "France"}, "assert": [{"type": "contains-any", "value": ["a,b", "c"]}]}
    assert scores(read([test] * 2), "a,b", "a") == ("assertions", [1, 0])


def test_an_assertion_is_filled_from_its_row():
    row = {"city": "Paris, TX", "__expected1": "not-contains:{{city}}"}
    dataset = read([{**row, "__expected2": "contains-any:{{ city }},Rome"}], "a.csv")
    assert scores(dataset, "In Paris, TX", "Rome", "Paris")[1] == [0.5, 1, 0.5]


def test_assertions_are_weighted():
    weights = {"Paris": 9, "Nice": 1, "Lyon": 0}
    asserted = [{"type": "contains", "value": city, "weight": n} for city, n in weights.items()]
    dataset = read([{"vars": {"q": "France"}, "assert": asserted}] * 2)
    assert scores(dataset, "Paris, Nice", "Paris", "Lyon")[1] == [1, 0.9, 0]


@pytest.mark.parametrize(
    ("assertion", "options", "message"),
    [
        ({"value": "file://x.txt"}, {}, "cannot load 'file://x.txt'"),
        ({"value": "{{town}}"}, {}, "not the name of a column"),
        ({"value": "{{q | upper}}"}, {}, "not the name of a column"),
        ({"transform": "output.trim()"}, {}, "transform is not supported"),
        ({}, {"transform": "output.trim()"}, "transform is not supported"),
        ({"type": "assert-set"}, {}, "assert-set is not supported"),
        ({"weight": -1}, {}, "weight must be a number"),
        ({"weight": 0}, {}, "nothing is checked"),
    ],
)
def test_an_assertion_that_would_be_misread_is_refused(assertion, options, message):
    asserted = [{"type": "not-contains", "value": "a", **assertion}]
    rows = [{"vars": {"q": "France"}, "assert": asserted, "options": options}] * 2
    with pytest.raises(ConfigError, match=message):
        choose_metric(None, read(rows))


@pytest.mark.parametrize(
    "cell",
    [
        "llm-rubric: kind",
        "javascript: output.length",
        "similar(0.8): x",
        "is-sql",
        "file://a.py",
        "trajectory:tool-used:x",
        "skill-used",
        "finish-reason",
        "word-count",
        "conversation-relevance",
    ],
)
def test_other_assertions_are_refused_by_name(cell):
    dataset = read([{"q": "a", "__expected": "b"}, {"q": "c", "__expected": cell}], "a.csv")
    with pytest.raises(
        ConfigError, match=f"a.csv, line 3: the assertion {cell[:4]}.* not supported"
    ):
        choose_metric(None, dataset)


@pytest.mark.parametrize(
    "cell", ["pics/a.png", r"pics\a.png", "file://pics/a.png", PNG_URL, PNG_URL[22:]]
)
@pytest.mark.parametrize("inputs", [(), ["question"]])
def test_images_are_sent_as_images(cell, inputs):
    Path("kit/pics").mkdir(parents=True)
    Path("kit/pics/a.png").write_bytes(PNG)
    (row,) = read(
        [{"image": cell, "question": "What?", "answer": "cat"}], "kit/a.csv", inputs=inputs
    ).val
    image = {"type": "image_url", "image_url": {"url": PNG_URL}}
    assert messages("P", row)[1]["content"] == [{"type": "text", "text": "What?"}, image]
    assert shown_input(row) == "What?\n\n[1 image]"


def test_images_in_parquet_and_in_chats():
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    rows = [{"x": {"bytes": PNG, "path": "gone.png"}, "label": "cat"}]
    parquet.write_table(arrow.Table.from_pylist(rows), "a.parquet")
    part = {"type": "image_url", "image_url": {"url": PNG_URL}}
    assert messages("P", load("a.parquet", split=False).val[0])[1]["content"] == [part]
    chat = turns([{"type": "text", "text": "See."}, part], "Seen.", "What?", "cat")
    assert messages("P", read([{"messages": chat}] * 2).val[0])[1:] == chat[:3]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("no.png", "line 2: there is no image file 'no.png'"),
        ("secret.png", "is not a PNG"),
        (PNG_URL[:-3], "damaged or cut short"),
        ("big.png", "over 20 MB"),
    ],
)
def test_a_bad_image_is_refused(cell, message):
    Path("secret.png").write_text("password")
    with Path("big.png").open("wb") as file:
        file.truncate(table.MAX_IMAGE_BYTES + 1)
    with pytest.raises(ConfigError, match=message):
        read([{"image": cell, "label": "cat"}], "a.csv")


def test_names_of_files_and_links_that_nobody_asked_for_are_not_images():
    row = {"text": "hi", "attachment": "no.png", "avatar": "https://a.example/b.png", "label": "x"}
    assert "images" not in read([row], "a.csv").val[0]


TICKET = {
    "Customer Name": "Ann {plan}",
    "plan": "Pro",
    "phone": "555",
    "message": "Help",
    "answer": "ok",
}


def test_variables_are_filled_from_columns():
    prompt = 'Greet {customer_name} on {{ plan }}. Reply as {"a": 1}.'
    dataset = read([TICKET], "a.csv", prompt=prompt, strict=True)
    filled = 'Greet Ann {plan} on Pro. Reply as {"a": 1}.'
    assert messages(prompt, dataset.val[0]) == turns("Help", system=filled)
    assert dataset.variables == ("customer_name", "plan")
    assert "555" not in json.dumps(dataset.val)


def test_a_prompt_that_holds_every_input_is_the_whole_request():
    dataset = read([TICKET], prompt="{plan}: {message}")
    assert messages("{plan}: {message}", dataset.val[0]) == turns("Pro: Help")
    assert messages("On {plan}.", dataset.val[0]) == turns("message: Help", system="On Pro.")
    assert "not sent 'Customer Name', 'phone'" in dataset.warnings[0]


def test_a_long_column_beside_short_variables_is_the_input():
    row = {"name": "Ann", "phone": "555", "ticket": "It will not start", "answer": "x"}
    assert read([row], prompt="Greet {name}.").val[0]["input"] == "It will not start"


@pytest.mark.parametrize(
    ("prompt", "strict", "message"),
    [
        ("Hi {tier}", True, r"\{tier\} has no column in data.jsonl. Its columns are 'Customer"),
        ("Hi {plan} {tier}", False, r"\{tier\} has no column"),
        ("Hi {plann}", False, "Did you mean 'plan'"),
        ("Say {answer}", True, "would show the model the answer"),
    ],
)
def test_a_variable_with_no_column_is_refused(prompt, strict, message):
    with pytest.raises(ConfigError, match=message):
        read([TICKET], prompt=prompt, strict=strict)


def test_stray_braces_in_a_plain_prompt_stay_and_never_hold_the_answer():
    prompt = "End with 'Answer: {answer}', or {letter}."
    assert messages(prompt, read([TICKET], prompt=prompt).val[0]) == turns("Help", system=prompt)


def test_stray_braces_may_name_an_unusual_answer_column_or_resemble_the_input():
    prompt = "For {texts}, say {diagnosis}."
    (row,) = read([{"text": "Cough", "diagnosis": "cold"}], "a.csv", prompt=prompt).val
    assert (messages(prompt, row), row["answer"]) == (turns("Cough", system=prompt), "cold")


def test_a_row_from_python_fills_its_input_only_into_a_template():
    row = {"input": "Hi", "name": "Ann", "solution": "x"}
    assert messages("{name}: {input} {solution}", row)[0]["content"] == "Ann: Hi {solution}"
    assert messages("Map {input}.", row)[0]["content"] == "Map {input}."


def test_a_column_of_objects_is_the_answer_whatever_its_name():
    dataset = read([{"email": "Pay 5", "invoice": {"total": 5}, "id": 1}], schema=True)
    assert (dataset.inputs, dataset.answer) == (("email",), "invoice")


def test_a_column_that_may_be_the_reference_is_not_passed_over_in_silence():
    dataset = read([{"question": "Help", "agent_wrote": "Restart."}], rubric="Kind?")
    assert "If one of 'agent_wrote' holds it, name that column" in dataset.warnings[0]


def test_a_judge_or_a_schema_needs_no_answers():
    rows = [{"ticket": "Help", "id": 1}]
    assert choose_metric(None, read(rows, rubric="Kind?"), rubric="Kind?")[0] == "judge"
    assert choose_metric(None, read(rows, schema=True), schema={"type": "object"})[0] == "json"
    rows = [{"ticket": "a", "reference": "b"}, {"ticket": "c", "reference": ""}]
    assert [row["answer"] for row in read(rows, metric="judge").val] == ["b", ""]


def test_rows_that_differ_only_in_a_variable_an_image_or_a_turn_are_split():
    for rows, prompt in (
        ([{"question": "Sum up.", "doc": f"d{n}", "answer": "x"} for n in range(9)], "{doc}"),
        (
            [
                {"question": "What?", "image": f"https://a.example/{n}", "answer": "x"}
                for n in range(9)
            ],
            "",
        ),
        ([{"messages": turns(f"q{n}", "Sure?", "Yes", "x")} for n in range(9)], ""),
    ):
        dataset = read(rows, prompt=prompt, split=True)
        assert min(map(len, (dataset.train, dataset.val, dataset.test))) >= 1


@pytest.mark.parametrize("start", [b'text,label\r"', b'{"text": "a"}\n{"text": "'])
def test_a_line_past_the_limit_is_refused_before_it_is_read_whole(start, monkeypatch):
    monkeypatch.setattr(table, "MAX_LINE_BYTES", 1_500_000)
    with Path("a.txt").open("wb") as file:
        file.write(start)
        file.truncate(150_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="line 2 holds over 1 MB"):
            load("a.txt")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_many_rows_may_share_one_long_line(monkeypatch):
    monkeypatch.setattr(table, "MAX_LINE_BYTES", 10_000)
    Path("a.json").write_text(json.dumps([{"text": f"t{n}", "label": "x"} for n in range(600)]))
    assert len(load("a.json").rows) == 600

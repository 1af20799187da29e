"""The metrics for stated answers, options, lists, JSON and assertions."""

import json
from pathlib import Path

import pytest

from flashevolve.data import (
    Assertions,
    Choice,
    Contains,
    Exact,
    Items,
    JsonFields,
    Judge,
    Label,
    Number,
    Scaled,
    choose_metric,
    load,
    read_schema,
    score_range,
)
from flashevolve.errors import ConfigError

PUBLIC_DATA = Path(__file__).parents[3] / "shared" / "data"
SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


@pytest.mark.parametrize("metric", [Label(["7", "8"]), Exact(), Contains(), Number(), Items()])
@pytest.mark.parametrize(
    "form",
    ["<thinking>{}</thinking>{}", "[THINK]{}[/THINK]{}", "analysisIt is {}.assistantfinal{}"],
)
def test_reasoning_is_never_scored(metric, form):
    assert metric({"answer": "7"}, form.format(8, 7))[0] == 1
    assert metric({"answer": "7"}, form.format(7, 8))[0] == 0


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("250", ["250.", "$250.00", "250kg", "200-250", "1, 250"],
         ["1250", "2500", "1,250", "250,000", "250.5", "0.250", "-250"]),
        ("2.5", ["2.50"], ["12.5", "2.55", "2.505"]),
        ("### 12", ["so ### 12"], ["### 123"]),
        ("valid", ["(valid)", "validated"], ["invalid"]),
        ("東京", ["首都は東京です"], ["京都"]),
    ],
)  # fmt: skip
def test_contains_takes_no_part_of_a_number_or_end_of_a_word(answer, right, wrong):
    assert [each for each in right + wrong if Contains()({"answer": answer}, each)[0]] == right


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("It starts negative, but the answer is positive.", 1),
        ("Some negative words.\n**Sentiment:** Positive", 1),
        ('{"reason": "nothing negative", "label": "positive"}', 1),
        ("Positive. It has no negative words.", 1),
        ("The answer is negative? No. Final answer: positive", 1),
        ("Answer: positive, negative words aside", 1),
        ("Positive words, but the answer is negative.", 0),
        ("The answer is positive or negative.", 0),
        ("Answer: positive, negative", 0),
        ("The answer is not positive but negative.", 0),
        ("Positive.\nNegative.", 0),
    ],
)
def test_a_stated_label_outranks_those_on_the_way(reply, score):
    assert Label(["negative", "positive"])({"answer": "positive"}, reply)[0] == score


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("b", 1),
        ("**B**", 1),
        (r"A is too small, so \boxed{\text{B}}", 1),
        ("A quick check: 2 + 2 makes 4.\nAnswer: B", 1),
        ("I'd go with option B, since C is too large.", 1),
        ("B. four\n\nA is wrong, and so is C.", 1),
        ("(B) four. Not three.", 1),
        ("Let c be the sum. Then it is four.", 1),
        ("答案是B，A不对", 1),
        ("Option A is three. Option B is four. The correct option is B.", 1),
        ("A. three\nB. four\nC. five", 0),
        ("The answer is B or C", 0),
        ("The answer is A because B is too large.", 0),
        ("No idea.", 0),
    ],
)
def test_the_chosen_option_is_found(reply, score):
    row = {"input": "2 + 2? A) three B) four C) five", "answer": "B"}
    assert Choice()(row, reply)[0] == score


@pytest.mark.parametrize(
    ("reply", "score", "said"),
    [
        ("Revenue,Debt,Debt,Shares", 1, "Correct"),
        ("Sure, here:\nTags: revenue, debt, debt, and shares.\nBye, now", 1, "Correct"),
        ("1. Revenue\n2. Debt\n3. Debt\n4. **Shares**", 1, "Correct"),
        ('```json\n["Revenue", "Debt", "Debt", "Shares"]\n```', 1, "Correct"),
        (
            "Not Cash, Rent, Tax, Fees, or Pay.\nFinal answer: Revenue; Debt; Debt; Shares",
            1,
            "Correct",
        ),
        ("Revenue,Cash,Debt,Shares", 0.75, "Item 2 is Debt, not Cash"),
        ("Revenue,Debt,Debt", 0.75, "Item 4, Shares, is missing"),
        ("Revenue,Debt,Debt,Shares,Cash", 0.8, "Item 5, Cash, is extra"),
        ("", 0, "0 of 4"),
    ],
)
def test_a_list_gets_part_marks_by_position(reply, score, said):
    found, feedback = Items()({"answer": "Revenue,Debt,Debt,Shares"}, reply)
    assert (found, said in feedback) == (score, True)


def test_a_set_gets_part_marks_in_any_order():
    row, metric = {"answer": "art; sport; 1,200"}, Items(ordered=False)
    assert metric(row, "1200; Sport; art")[0] == 1
    assert metric(row, "sport; art; tax; law") == (
        0.5,
        "2 of 3 items are right. Missing: 1,200. Extra: tax, law.",
    )


INVOICE = {"total": 12.0, "paid": True, "note": None, "to": {"name": "Ann"}, "ids": ["7"]}


@pytest.mark.parametrize(
    ("changes", "score", "said"),
    [
        ({"total": 12, "spare": None}, 1, "Correct"),
        ({"total": "12"}, 0.8, 'total should be 12.0, not "12"'),
        ({"paid": 1}, 0.8, "paid should be true"),
        ({"to": {}}, 0.8, "to.name is missing"),
        ({"ids": ["7", "8"], "x": 1}, 5 / 7, "ids[1] is extra.\nx is extra"),
    ],
)
def test_json_gets_part_marks_by_field(changes, score, said):
    reply = f"See [1]:\n```json\n{json.dumps({**INVOICE, **changes})}\n```"
    found, feedback = JsonFields()({"answer": json.dumps(INVOICE)}, reply)
    assert (found, said in feedback) == (score, True)


@pytest.mark.parametrize(
    "reply", ["{'total': 12}", '{"total": NaN}', '{"a": {"total": 12}', "[" * 9999]
)
def test_broken_json_is_not_repaired(reply):
    assert JsonFields()({"answer": '{"total": 12}'}, reply)[0] == 0


def test_a_schema_is_checked():
    metric = JsonFields(SCHEMA)
    assert metric({"answer": ""}, '{"total": 1}')[0] == 1
    assert metric({"answer": ""}, "{}") == (
        0,
        "The reply breaks the schema: at $, 'total' is a required property.",
    )
    assert metric({"answer": '{"total": 1, "a": 2}'}, '{"total": "1", "a": 2}')[0] == 0.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'type': 'object'}", "line 1, column 2: not valid JSON"),
        ('{"name": "Ann"}', "not an example of a reply"),
        ('{"type": "text"}', r"wrong at \$.type"),
        ('{"$ref": "other.json"}', "refers to .other.json., which is not in it"),
    ],
)
def test_a_bad_schema_is_refused(tmp_path, text, message):
    (path := tmp_path / "schema.json").write_text(text)
    with pytest.raises(ConfigError, match=f"schema.json.*{message}"):
        read_schema(str(path))


def test_a_schema_may_come_as_a_request_wraps_it(tmp_path):
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    (path := tmp_path / "schema.json").write_text(json.dumps(wrapped), encoding="utf-16")
    assert read_schema(str(path)) == SCHEMA


@pytest.mark.parametrize(
    ("assertion", "right", "wrong"),
    [
        ("Paris", "Paris\n", "Paris."),
        ("Note: it is late", "Note: it is late", "it is late"),
        ('equals: {"a": 1}', '{"a":1}', '{"a":2}'),
        ("contains:Paris", "In Paris", "contains:paris"),
        ("icontains-all: a1, b1", "B1 A1", "a1"),
        ('contains-any: "a,b", c', "a,b", "a"),
        ("not-icontains: sorry", "Yes", "Sorry"),
        ("starts-with: Dear", "Dear Ann", "My Dear"),
        (r"regex: ^(?<year>\d{4})$", "2024", "24"),
        ("follow-up: none", "follow-up: none", "none"),
        ("python", "python", "ruby"),
        (r"regex:^\w+$", "cafe", "café"),
        (r"regex:^a\s[\s,]b[^]c$", "a\xa0\u3000b\nc", "a  bc"),
        (r"regex:(?<x>a|b)\k<x>", "bb", "ab"),
        (r'contains-all:"a \"b\" c",d,"e""f"', 'a "b" c d e"f', "a b c d ef"),
        ("contains-json", '[{"a": 1}]', "42"),
        ("not-contains-json", "see [1] here", "see {} here"),
        ("contains-json: required: [a]", '{"a": 1} or {"b": 2}', '{"b": 2}'),
        ("is-json", "[1]", "is-json"),
        ("contains-json", 'See {"a": 1}', "See {a}"),
        (f"is-json: {json.dumps(SCHEMA)}", '{"total": 1}', "{}"),
    ],
)
def test_each_assertion(assertion, right, wrong):
    assert [Assertions()({"assertions": [assertion]}, each)[0] for each in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scaled(len, 1, 1), "two different finite numbers"),
        (lambda: Scaled(None, 1, 5), "takes a function"),
        (lambda: Judge(" "), "needs a rubric"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_options_go_only_with_the_metrics_that_use_them():
    dataset = load(str(Path(__file__).parents[2] / "examples" / "reviews.csv"))
    assert score_range(choose_metric("operator:eq", dataset, score_range=(9, 0))[1]) == (9, 0)
    assert score_range(choose_metric(None, dataset, rubric="Kind?")[1]) == (1, 5)
    for name, options, message in (
        (None, {"score_range": (1, 5)}, "--score-range is for a judge or a metric of your own"),
        ("label", {"schema": SCHEMA}, "--schema is for"),
        ("judge", {}, "needs --rubric-file"),
        ("json", {}, r"reviews.csv, line \d+: the answer '.*' is not valid JSON"),
    ):
        with pytest.raises(ConfigError, match=message):
            choose_metric(name, dataset, **options)


@pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public data sets are not here")
def test_three_of_four_public_tags_score_three_quarters():
    dataset = load(str(PUBLIC_DATA / "finer" / "val.jsonl"))
    _, metric = choose_metric(None, dataset)
    replies = [", ".join([*row["answer"].split(",")[:3], "Other"]) for row in dataset.rows]
    assert {score for score, _ in map(metric, dataset.rows, replies)} == {0.75}

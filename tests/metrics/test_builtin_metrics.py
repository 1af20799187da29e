import json

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashevolve.data import Contains, Exact, Label, Number
from flashevolve.errors import ConfigError

SENTIMENT = ["negative", "positive"]
SPAM = ["spam", "not spam"]
LETTERS = list("ABCDEFGHI")


@pytest.mark.parametrize(
    ("labels", "reply", "credited"),
    [
        (SENTIMENT, "**Positive.** Very positive", "positive"),
        (SENTIMENT, "positive or negative", None),
        (SENTIMENT, "positively awful", None),
        (SENTIMENT, "", None),
        (SENTIMENT, "<think>negative?</think>positive", "positive"),
        (SENTIMENT, "negative?</think>positive", "positive"),
        (SENTIMENT, "<think>positive, I suppose", None),
        (SPAM, "This is NOT  spam", "not spam"),
        (SPAM, "not_spam", "not spam"),
        (SPAM, "Spam!", "spam"),
        (SPAM, "spam or not spam", None),
        (LETTERS, "A", "A"),
        (LETTERS, "(a)", "A"),
        (LETTERS, "answer: b", "B"),
        (LETTERS, "A is correct", "A"),
        (LETTERS, "A Paris", "A"),
        (LETTERS, "Option A looks best", "A"),
        (LETTERS, "B, since it is a mammal", "B"),
        (LETTERS, "A whale is one, e.g. an orca. I'd say, I think, C", "C"),
        (LETTERS, "A good question", None),
        (LETTERS, "A or B", None),
        (["C", "C++", "C#"], "It is c++.", "C++"),
        (["-1", "0", "1"], "-1", "-1"),
        (["0", "1"], "1.0", "1"),
        (["1", "5"], "1.5 or 15", None),
        (["好评", "差评"], "这是好评。", "好评"),
    ],
)
def test_label_credits_only_the_one_label_given(
    labels: list[str], reply: str, credited: str | None
) -> None:
    scores = {label: Label(labels)({"answer": label}, reply)[0] for label in labels}
    assert scores == {label: float(label == credited) for label in labels}


@pytest.mark.parametrize("answer", ["Positive", "positive.", "ｐｏｓｉｔｉｖｅ"])
def test_label_takes_an_answer_in_any_spelling(answer: str) -> None:
    assert Label(SENTIMENT)({"answer": answer}, "positive")[0] == 1


def test_label_feedback_names_the_allowed_answers() -> None:
    assert Label(SENTIMENT)({"answer": "positive"}, "Negative")[1] == (
        "Wrong: the answer is positive, not negative. Allowed answers: negative, positive."
    )


@pytest.mark.parametrize("labels", ["yes", [], ["yes", " "]])
def test_label_refuses_bad_labels(labels: list[str]) -> None:
    with pytest.raises(ConfigError, match="'labels' must be"):
        Label(labels)


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("1234.5", "It costs $1,234.50."),
        ("1,234.50", "1234.5"),
        ("8.0", "8"),
        ("48/2 = 24\n#### 1,072", "48 + 24 is 1072 clips"),
        ("72", "#### 72\nThat took 3 steps."),
        ("72", "#### 1. Add them\nThat gives 72"),
        ("72", "**The answer is:** **72**, found in 2 steps"),
        ("72", "Answer: 48 + 24 = 72, in 2 steps"),
        ("72", "Answer:\n1. Add 48 and 24.\n2. That is 72."),
        ("72", "The answer is 5. No, the final answer is 72 for 2 months"),
        ("72", "<think>The answer is 5</think>so...72"),
        ("1000", r"\boxed{\$1{,}000} for 2 people"),
        ("0.75", r"$\boxed{\frac{3}{4}}$"),
        ("0.5", "about .5"),
        ("-5", "−5"),
        ("-5", "-$5"),
        ("-5", "$-5"),
        ("(5)", "-5"),
        ("5-", "-5"),
        ("5", "pages 3-5"),
        ("5", "- 5"),
        ("12", "12 cm^2"),
        ("15", "15%"),
        ("0.15", "15 percent"),
        ("1500000", "€1.5 million"),
        ("1.2e3", "1200"),
        ("0.3", "0.30000000000000004"),
        ("1.234,5", "1234.5"),
        ("1 234,5", "1234,50"),
        ("0,125", "1/8"),
        ("７２", "答案是72"),
    ],
)
def test_number_reads_the_final_answer(answer: str, reply: str) -> None:
    assert Number()({"answer": answer}, reply)[0] == 1


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("72", "72 or maybe 73"),
        ("72", "720"),
        ("72", "no idea"),
        ("72", "<think>72"),
        ("5", "-5"),
        ("234", "1,234"),
        ("0.33", "0.333"),
        ("15%", "0.15%"),
        ("7", "3 + 4"),
        ("10000000000000001", "10000000000000000"),
    ],
)
def test_number_rejects_other_values(answer: str, reply: str) -> None:
    assert Number()({"answer": answer}, reply)[0] == 0


PIECES = [*"019.,-/e$%= \n(", "####", "\\boxed{", "answer is", "9" * 5000]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_number_scores_any_reply(reply: str) -> None:
    assert Number()({"answer": "4242"}, reply)[0] == 0


def test_exact_forgives_only_outer_space() -> None:
    replies = [" Paris\n", "<think>Hm</think>\nParis", "paris", "Paris."]
    assert [Exact()({"answer": "Paris"}, reply)[0] for reply in replies] == [1, 1, 0, 0]


def test_contains_is_case_sensitive_and_gives_the_context_on_a_miss() -> None:
    row = {"answer": "Paris", "additional_context": {"river": "Seine", "since": 987}}
    assert Contains()(row, "Parisian")[0] == 1
    assert Contains()({"answer": "Paris"}, "<think>Paris</think>Rome")[0] == 0
    score, feedback = Contains()(row, "paris")
    assert score == 0
    assert "'Paris'" in feedback
    assert feedback.splitlines()[1:] == ["river: Seine", "since: 987"]


@pytest.mark.parametrize("metric", [Label(SPAM), Exact(), Contains(), Number()])
def test_a_metric_is_rebuilt_from_its_json_fields(metric: attrs.AttrsInstance) -> None:
    assert type(metric)(**json.loads(json.dumps(attrs.asdict(metric)))) == metric

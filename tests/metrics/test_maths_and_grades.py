"""Answers that are expressions or grades, and replies in other languages."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from loopback import completion, serve

from flashevolve.cli import main
from flashevolve.data import Choice, Grade, Label, Math, Number, choose_metric, load
from flashevolve.errors import ConfigError

DIGITS = Label(list("12345"))


def score(metric, answer, reply):
    return metric({"input": "", "answer": answer}, reply)[0]


@pytest.mark.parametrize("metric", [Number(), DIGITS, Math()], ids=type)
@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("3", r"\boxed{3\sqrt{2}}"),
        ("2", r"\boxed{3\sqrt{2}}"),
        ("2", r"It is $\sqrt{2}$."),
        ("3", "The answer is 3√2."),
        ("2", "The answer is 2π"),
        ("2", r"So we get \frac{\pi}{2}"),
        ("2", "The answer is 2^{10}"),
        ("1", r"\boxed{x + 1}"),
        ("3", "The answer is 3 + 4i."),
        ("1", "So it is 2x + 1"),
        ("2", "2 1/2 cups"),
        ("2", "2½ cups"),
        ("2", r"\boxed{2\frac{1}{2}}"),
        ("1", r"\boxed{(1, 2)}"),
    ],
)
def test_no_figure_of_an_expression_is_its_value(metric, answer, reply):
    assert score(metric, answer, reply) == 0


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("2.5", "2 1/2 cups"),
        ("2 1/2", "2½"),
        ("-2.5", r"\boxed{-2\frac12}"),
        (r"\frac{1}{2}", r"\dfrac{1}{2}"),
        (r"\frac{1}{2}", "0.5"),
        ("12", r"\boxed{12 \text{ cm}^2}"),
        ("12", r"\boxed{\textbf{12}}"),
        ("12", r"\boxed{12 apples}"),
        ("5", r"\boxed{\text{5 m}}"),
        ("1500000", r"\boxed{x \approx 1.5 million}"),
        ("12", "There are 12 log cabins."),
        ("90", r"\boxed{90^\circ}"),
        ("1500", r"The answer is 1.5 \times 10^{3}."),
        ("9 (apples)", "She has 9."),
        ("7", "Score: 7\nThere are 2 flaws."),
        ("7", "I would rate it 7/10"),
        ("0.7", "Score: 7/10"),
        ("12", "Antwort: 12, also 3 mehr."),
    ],
)
def test_a_number_in_other_notation(answer, reply):
    assert score(Number(), answer, reply) == 1


@pytest.mark.parametrize("metric", [Number(), DIGITS], ids=type)
@pytest.mark.parametrize(
    "reply",
    [
        "Two flaws, 1 grave. Score: 4/5",
        "**Rating:** 4 out of 5, for 2 flaws",
        '{"flaws": 2,\n"score": 4, "of": 5}',
    ],
)
def test_a_grade_is_not_its_scale(metric, reply):
    assert [score(metric, answer, reply) for answer in "12345"] == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("reply", ["3-4", "3/4", "Score: 3 or 4"])
def test_a_choice_of_grades_is_no_grade(reply):
    assert [score(DIGITS, answer, reply) for answer in "34"] == [0, 0]


@pytest.mark.parametrize(
    "ending",
    [
        "Antwort: C", "Die richtige Antwort ist C.", "**Réponse :** C", "Resposta correta: C",
        "La respuesta correcta es la C.", "Ответ: C", "Cevap: C", "答案：C", "정답은 C입니다",
        "الإجابة: C", "उत्तर: C", "Đáp án là C",
    ],
)  # fmt: skip
def test_an_answer_is_stated_in_any_common_language(ending):
    assert [score(Choice(), x, f"A? B? {ending}") for x in "ABC"] == [0, 0, 1]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"3\sqrt{2}", r"So it is $\sqrt{18}$.", "3"),
        (r"Thus $\boxed{3\sqrt{2}}$.", "The answer is 3√2.", r"\boxed{3}"),
        (r"\frac{\pi}{2}", r"\dfrac{\pi}{2}", r"\pi"),
        ("x^2 - 1", r"With $x = 1$, the answer is \((x-1)(x+1)\), as $1$ is a root.", "x^2 + 1"),
        (r"(3, \frac{1}{2})", "(3, 0.5)", "(0.5, 3)"),
        (r"\frac{1}{3}", "It comes to 2/6 of the cake.", "0.33"),
        ("18", "So 9 x 2 = **18** dollars.", "18x"),
        (r"\frac{49}{216}", r"\boxed{\tfrac{49}{216}}", "49"),
        ("$t = 80 x$.", "The answer is $t = 80 x$.", "t = 8 x"),
        (r"\text{Evelyn}", "Evelyn", "Carla"),
    ],
)
def test_maths_is_compared_by_value_from_any_thread(answer, right, wrong):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda reply: score(Math(), answer, reply), (right, wrong))) == [1, 0]


def test_maths_answers_choose_their_metric_and_say_what_to_install(tmp_path, monkeypatch):
    answers = [r"So \boxed{3\sqrt{2}}.", "4", "5", "6", "(1, 2)"]
    rows = (json.dumps({"problem": f"p{n}", "answer": x}) for n, x in enumerate(answers))
    (path := tmp_path / "a.jsonl").write_text("\n".join(rows))
    dataset = load(str(path), split=False)
    assert choose_metric(None, dataset) == ("math", Math())
    with pytest.raises(ConfigError, match=r"is not a number.*--metric math"):
        choose_metric("number", dataset)
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ConfigError, match=r"pip install 'flashevolve\[math\]'"):
        choose_metric(None, dataset)


def test_eval_scores_maths(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("problem,answer\nOne,3\\sqrt{2}\nTwo,3\n")
    with serve(lambda body: (200, completion(r"It is $\boxed{\sqrt{18}}$."))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        assert main(["eval", "a.csv", "--prompt", "Solve.", "--model", "openai/m", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == 0.5


@pytest.mark.parametrize("ending", ["", ".0"])
@pytest.mark.parametrize("reply", ["4", "4.0", "4/5", "On a scale of 1 to 5, I give it a 4."])
def test_a_grade_is_read_however_it_is_written(ending, reply):
    metric = Grade([f"{grade}{ending}" for grade in range(1, 6)])
    assert metric({"input": "Q", "answer": f"4{ending}"}, reply)[0] == 1

"""Worked examples in the default search, from Python."""

import collections
import json
import random
import re

import pytest
import topics
from topics import RULES, SEED, searched

import flashevolve
from flashevolve import Reply, data
from flashevolve.adapters.evaluation import evaluate
from flashevolve.adapters.gepa import optimize, prepare
from flashevolve.errors import ConfigError
from flashevolve.rows.row import examples_in
from flashevolve.testing import simulate


def rows(split, count):
    """Make rows of which one in four is odd."""
    return [
        {"input": f"{split}-{n}", "answer": "even" if n % 4 else "odd", "kind": n % 4}
        for n in range(count)
    ]


def names_in(messages):
    return re.findall(r"(?:train|val)-\d+", json.dumps(list(messages)))


def truth(name):
    return "even" if int(name.partition("-")[2]) % 4 else "odd"


def fickle(messages):
    """Be right on a share of rows that each set of examples has by chance."""
    *shown, asked = names_in(messages)
    skill = random.Random(repr(shown)).uniform(0.4, 1) if shown else 0.1
    return truth(asked) if random.Random(asked).random() < skill else "no idea"


def copying(messages):
    """Be right only on a row that is shown."""
    *shown, asked = names_in(messages)
    return truth(asked) if asked in shown else "no idea"


def learning(messages):
    *shown, asked = names_in(messages)
    return truth(asked) if truth(asked) in map(truth, shown) else "no idea"


CALL = {
    "seed_candidate": {"prompt": SEED},
    "trainset": rows("train", 40),
    "valset": rows("val", 40),
    "task_lm": fickle,
    "examples": 4,
    "examples_only": True,
    "max_metric_calls": 600,
}


def taught(schedule=0, **arguments):
    return simulate(prepare(**CALL | arguments), seed=schedule)


def sent(simulation):
    return [names_in(request.messages) for role, request in simulation.requests if role == "task"]


@pytest.mark.parametrize("seed", range(6))
def test_sets_are_balanced_training_rows_and_the_best_one_wins(seed):
    simulation = taught(seed, seed=seed)
    assert {role for role, _ in simulation.requests} == {"task"}
    sets = {tuple(shown) for *shown, _ in sent(simulation) if shown}
    assert len(sets) > 3
    for shown in sets:
        assert len(shown) <= 4
        assert all(name.startswith("train") for name in shown)
        assert collections.Counter(map(truth, shown))["odd"] in (len(shown) // 2, 1)
    winner = [each["user"] for each in examples_in(simulation.result.best)]
    skills = [random.Random(repr(list(shown))).uniform(0.4, 1) for shown in sets]
    assert random.Random(repr(winner)).uniform(0.4, 1) > max(skills) - 0.1
    simulation.replay()


@pytest.mark.parametrize("shares_rows", [False, True])
def test_a_shown_row_and_its_copies_are_no_evidence(shares_rows):
    train = rows("train", 8) * 4
    simulation = taught(
        task_lm=copying, trainset=train, valset=None if shares_rows else CALL["valset"]
    )
    assert any(shown for *shown, _ in sent(simulation))
    assert all(asked not in shown for *shown, asked in sent(simulation))
    assert simulation.result.best == {"prompt": SEED}
    assert "sets of examples brought no clear gain" in simulation.result.detail


def test_a_training_row_that_also_validates_is_never_shown():
    simulation = taught(trainset=rows("train", 8) + rows("val", 32))
    assert {name[:3] for *shown, _ in sent(simulation) for name in shown} == {"tra"}


def test_the_winner_shows_no_more_examples_than_it_needs():
    result = taught(task_lm=learning, examples=8).result
    assert (result.best_score, len(examples_in(result.best))) == (1, 2)


def test_the_size_cap_counts_the_examples():
    simulation = taught(examples=10, max_prompt_tokens=50)
    assert 0 < max(len(shown) for *shown, _ in sent(simulation)) < 5
    nothing = taught(max_prompt_tokens=8).result
    assert "fits in the prompt" in nothing.detail


@pytest.mark.parametrize("calls", [41, 80, 100, 130, 170, 250])
def test_any_budget_holds(calls):
    result = taught(task_lm=learning, max_metric_calls=calls).result
    assert result.metric_calls <= calls
    assert result.stop_reason == "max_metric_calls" or result.best_score == 1
    assert calls < 130 or result.best_score == 1


def test_rows_with_no_answers_show_the_models_own_perfect_replies():
    def model(messages):
        *shown, asked = names_in(messages)
        return f"Dear {asked[-1]}" if shown or asked.endswith("0") else "Hey"

    unlabelled = {x: [{"input": row["input"]} for row in CALL[x]] for x in ("trainset", "valset")}
    result = taught(task_lm=model, evaluator=lambda _, reply: "Dear" in reply, **unlabelled).result
    assert result.best_score == 1
    assert {each["assistant"] for each in examples_in(result.best)} == {"Dear 0"}


def test_conversations_are_shown_as_text():
    turns = {"turns": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]}
    simulation = taught(task_lm=learning, trainset=[row | turns for row in CALL["trainset"]])
    [message] = data.messages_of(simulation.result.best)
    assert message["content"].startswith(f"{SEED}\n\n<examples>\n\nInput: user: Hi\n")


def both(messages):
    """Need examples for two topics, and each other's rule."""
    is_shown = len(messages) > 2 and messages[-1]["content"][-1] in "01"
    return "right" if is_shown else topics.solver(messages)


def no_rule_for_two_topics(request):
    rules = [rule for rule in topics.hinted(request, 6) if rule not in RULES[:2]]
    return topics.fenced(topics.shown_prompt(request), *rules)


MIXED = {"task_lm": both, "reflection_lm": no_rule_for_two_topics, "examples": 2}


@pytest.mark.parametrize("staleness", ["reflective", "full", "guarded", "sync"])
def test_examples_and_edits_add_up(staleness):
    result = searched(**MIXED, staleness=staleness, max_metric_calls=800).result
    assert result.best_score == 1
    assert sorted(result.best["prompt"].split("\n")) == sorted([SEED, *RULES[2:]])


def test_examples_go_once_edits_have_made_them_needless():
    def reflector(request):
        return topics.fenced(SEED, *RULES)

    result = searched(**MIXED | {"reflection_lm": reflector}, max_metric_calls=800).result
    assert (result.best_score, list(result.best)) == (1, ["prompt"])


def test_example_turns_follow_an_edit_of_the_users_template():
    def reflector(request):
        current = topics.shown_prompt(request)
        return topics.fenced(current, "Be exact.") if "{name}" in current else "NO EDITS"

    def model(messages):
        is_exact = "Be exact." in messages[-1]["content"]
        return learning(messages) if is_exact or truth(names_in(messages)[-1]) == "odd" else "Hm"

    seed = [{"role": "system", "content": SEED}, {"role": "user", "content": "Row {name}."}]
    sets = {
        x: [{"name": row["input"], "answer": row["answer"]} for row in CALL[x]]
        for x in ("trainset", "valset")
    }
    simulation = taught(
        **sets,
        seed_candidate=data.components_of(seed),
        task_lm=model,
        reflection_lm=reflector,
        examples_only=False,
        max_metric_calls=1500,
    )
    assert simulation.result.best_score == 1
    assert all(x["user"].endswith(".\nBe exact.") for x in examples_in(simulation.result.best))
    assert all(asked not in shown for *shown, asked in sent(simulation))


def test_a_run_that_is_cut_anywhere_resumes():
    job = prepare(**topics.CALL | MIXED | {"max_metric_calls": 500})
    whole = simulate(job)
    for records in range(1, whole.records, whole.records // 8):
        resumed = simulate(job, resume=whole.cut(records))
        assert resumed.result.best_score == whole.result.best_score == 1
        assert resumed.result.metric_calls <= 500
        resumed.replay()


def test_the_winner_scores_the_same_as_a_list_of_messages(tmp_path):
    first = optimize(**CALL | {"run_dir": tmp_path, "max_metric_calls": 140}).run
    result = optimize(**CALL | {"run_dir": tmp_path})
    assert first.stop_reason == "max_metric_calls"
    assert result.run.proposals > first.proposals
    flashevolve.replay(tmp_path)
    for prompt in (result.best_candidate, data.messages_of(result.best_candidate)):
        assert evaluate(CALL["valset"], prompt, fickle).mean == result.run.best_score


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"examples": 0}, "how many"),
        ({"examples": 1.5}, "whole number"),
        ({"use_merge": True}, "paper's search, which use_merge needs"),
        ({"valset": CALL["trainset"][::-1]}, "also a validation row"),
        ({"seed_candidate": {"prompt": SEED, "worked examples": "[1]"}}, "JSON object"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ConfigError, match=message):
        prepare(**CALL | arguments)


@pytest.mark.parametrize("tokens", [25_000, 40_000, 60_000, 100_000, 200_000])
def test_a_cap_on_tokens_is_planned_for_the_longer_calls(tokens):
    def model(messages):
        size = sum(len(each["content"]) for each in messages) // 4
        return Reply(learning(messages), prompt_tokens=size, completion_tokens=1)

    def long(split, count):
        return [row | {"input": f"{row['input']} {'word ' * 80}"} for row in rows(split, count)]

    sets = {"trainset": long("train", 200), "valset": long("val", 20)}
    result = taught(
        **sets, task_lm=model, examples=12, max_tokens=tokens, max_metric_calls=900
    ).result
    assert result.tokens <= tokens
    assert result.best_score == 1

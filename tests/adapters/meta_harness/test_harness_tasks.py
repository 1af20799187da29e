"""Users' prompts, rows and metrics, and the rows that go wrong."""

import json
from decimal import Decimal

import pytest
from harnesses import LEARNER, ONE_SEED, TRAIN, VAL, Script, call, job, predicting, solver, varied
from sandboxing import needs_sandbox

from flashevolve import Reply
from flashevolve.adapters.meta_harness import prepare
from flashevolve.algorithm import algorithm_named
from flashevolve.data import Exact, JsonFields, Judge, Scaled
from flashevolve.errors import ConfigError, RequestRefused
from flashevolve.tasks.guards import count_tokens
from flashevolve.testing import simulate

pytestmark = needs_sandbox


def seeded(rows, calls, **settings):
    """Run the standard seeds, and return the run and the task model's prompts."""
    run = simulate(prepare(rows, rows, **{"task_lm": solver, **settings}, max_metric_calls=calls))
    return run, [request.messages[0]["content"] for role, request in run.requests if role == "task"]


def test_variables_are_filled_on_the_way_to_the_model_and_no_harness_may_lose_them():
    rows = [{**row, "place": f"wood {number}"} for number, row in enumerate(TRAIN)]
    instruction = "You are in {place}. <!-- keep -->Be kind.<!-- /keep -->"
    script = Script(
        call("try", predicting("return self.call_llm(text)")),
        call("try", predicting("return self.call_llm('{place}' + text)")),
        call("submit", predicting(f"return self.call_llm({instruction!r} + text)")),
    )
    settings = {"instruction": instruction, "reflection_lm": script, "hint": "No examples."}
    run, prompts = seeded(rows, 18, staleness="sync", candidates=1, **settings)
    assert f"You are in wood 1. <!-- keep -->Be kind.<!-- /keep -->{rows[1]['input']}" in prompts
    assert "{place}" not in str(prompts)
    assert all("{place}" in member.artifact["harness"] for member in run.result.pool.members)
    rules = script.heard[0][0]["content"]
    assert "variables: place" in rules and "No examples." in rules
    assert "lost the task's variable {place}" in script.heard[1][-1]["content"]
    assert "changed the text from <!-- keep -->" in script.heard[2][-1]["content"]


def test_rows_that_only_fill_the_prompt_send_it_once_and_a_second_seed_is_no_proposal():
    rows = [{"thing": "oak", "answer": "tree"}]
    run, prompts = seeded(rows, 2, instruction="Name a single {thing}.")
    example = "Input: thing: oak\nAnswer: tree\n\n"
    assert sorted(prompts) == [f"{example}Name a single oak.", "Name a single oak."]
    assert (len(run.result.pool.confirmed), run.result.proposals) == (2, 0)


def test_a_chat_is_a_transcript_and_a_schema_joins_the_instruction():
    turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Yes?"}]
    rows = [{"input": "A list, please.", "answer": "[1]", "turns": turns}]
    run, [prompt] = seeded(rows, 1, metric=JsonFields({"type": "array"}), task_lm=lambda _: "[1]")
    assert "user: Hello.\n\nassistant: Yes?\n\nuser: A list, please." in prompt
    assert '{"type": "array"}' in prompt and run.result.best_score == 1


@pytest.mark.parametrize(("training", "calls"), [("offline", 3), ("online", 6)])
def test_a_judge_grades_rows_that_have_no_answer(training, calls):
    def judge(messages):
        return json.dumps({"explanation": "Too short.", "score": 4})

    rows = [{"input": row["input"]} for row in TRAIN]
    run, _ = seeded(rows, calls, metric=Judge("Be full.", judge), training=training)
    [member] = run.result.pool.members
    assert member.mean == 0.75 and "feedback: Too short." in member.data["traces"]
    assert [role for role, _ in run.requests].count("judge") == calls
    run.replay()


def test_a_metric_gets_the_row_s_own_objects_and_may_declare_a_range():
    rows = [{**TRAIN[0], "errors": Decimal(2)}]
    run, _ = seeded(rows, 1, metric=Scaled(lambda row, answer: row["errors"], 10, 0))
    assert run.result.best_score == pytest.approx(0.8)
    [entry] = algorithm_named("meta-harness").summary(run.result, {0: 0.5})[1]["frontier"]
    assert (entry["score"], entry["held_out"]) == (2, 5)
    with pytest.warns(UserWarning, match="run from 2 to 2.*--score-range"):
        seeded(rows, 1, metric=lambda row, answer: row["errors"])


def test_no_prompt_over_the_cap_is_sent():
    script = Script(call("try", predicting("return self.call_llm('x' * 200 + text)")))
    settings = {"reflection_lm": script, "staleness": "sync", "candidates": 1}
    run, prompts = seeded(TRAIN, 18, max_prompt_tokens=32, **settings)
    added = [count_tokens(x) - count_tokens(TRAIN[0]["input"]) for x in prompts]
    assert len(run.result.pool.confirmed) == 2 and 20 < max(added) <= 32
    assert "about 50 tokens, and the limit is 32" in script.heard[1][-1]["content"]


def refusal(cause):
    raise RequestRefused("not this one", cause=cause)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (lambda: refusal("filtered"), "filtered"),
        (lambda: refusal("too_long"), "oversize"),
        (lambda: Reply("tree", "refusal"), "refused"),
        (lambda: "tree " * 12_800, "oversize"),
    ],
)
def test_a_bad_reply_costs_one_row(bad, cause):
    def model(messages):
        text = messages[0]["content"]
        return bad() if "sighting 0" in text else f"<thinking>fish?</thinking>{solver(messages)}"

    run = simulate(job(varied, seeds={"mine": LEARNER}, task_lm=model, max_metric_calls=len(VAL)))
    assert list(run.result.pool.best.scores.values()) == [0, 1, 1, 1, 1, 1]
    assert (run.result.bad_replies, run.result.stop_reason) == ({cause: 1}, "max_metric_calls")
    assert "There is no answer" in run.result.pool.best.data["traces"]
    run.replay()


def test_a_harness_cannot_earn_a_row_that_the_model_refused():
    def model(messages):
        return refusal("filtered") if "sighting 0" in messages[0]["content"] else "fish"

    seeds = {"guess": predicting("return self.call_llm(text) or 'tree'")}
    run = simulate(job(varied, seeds=seeds, task_lm=model, max_metric_calls=len(VAL)))
    assert list(run.result.pool.best.scores.values()) == [0, 1, 0, 0, 1, 0]


def test_a_refused_row_does_not_end_online_training():
    def model(messages):
        return (
            refusal("other") if "train sighting 1" in messages[0]["content"] else solver(messages)
        )

    settings = {"seeds": {"mine": LEARNER}, "training": "online", "max_metric_calls": 9}
    assert simulate(job(varied, task_lm=model, **settings)).result.best_score == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"valset": [{**VAL[0], "images": ["data:image/png;base64,AA=="]}]}, "has an image"),
        ({"max_prompt_tokens": 3}, "no room.*--max-prompt-tokens"),
        (
            {"seeds": {"mine": "class Mine(Harness:\n", **ONE_SEED}},
            "(?s)mine, does not load.*Syntax",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message):
    usual = {"trainset": TRAIN, "valset": VAL, "task_lm": solver, "metric": Exact()}
    with pytest.raises(ConfigError, match=message):
        prepare(**usual | settings)

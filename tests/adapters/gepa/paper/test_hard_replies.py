"""What a whole run does with awkward reflections. The parser has its own tests."""

import itertools

import pytest
from lessons import SEED, candidates_run, drop_reasons, fenced, of_type, prompts, reflector, rows
from lessons import simulated as run_with

from flashevolve import Reply
from flashevolve import events as ev
from flashevolve._util.text import fit
from flashevolve.errors import RequestRefused


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        ("<think>hmm, maybe", "token limit"),
        ("```\nrule-1 and", "token limit"),
        (Reply(fenced("rule-1"), finish="length"), "token limit"),
        (None, "returned None"),
        (Reply("", finish="refusal", note="the model declined"), "declined"),
    ],
)
def test_an_unusable_reflection_is_never_a_candidate(reply, advice):
    run = run_with(reflection_lm=lambda _: reply)
    assert candidates_run(run) == {SEED}
    assert run.result.stop_reason == "error"
    assert advice in run.result.detail
    assert all(call.retries == 0 for call in of_type(run, ev.ModelCalled))


def test_an_occasional_unusable_reflection_costs_only_itself():
    turns = itertools.count()
    run = run_with(reflection_lm=lambda p: "<think>so" if next(turns) % 3 == 0 else reflector(p))
    assert run.result.best_score > 0.5
    assert any("token limit" in reason for reason in drop_reasons(run))


@pytest.mark.parametrize("text", [SEED, "A child that does no better."])
def test_a_repeat_is_counted_but_not_evaluated(text):
    run = run_with(staleness="sync", reflection_lm=lambda _: fenced(text), max_metric_calls=100)
    screens = [event for event in of_type(run, ev.Started) if event.stage == "screen"]
    assert len(screens) == (text != SEED)
    assert run.result.proposals == len(prompts(run)) > 10


def test_a_model_that_only_repeats_itself_does_not_run_for_ever():
    run = run_with(reflection_lm=lambda _: fenced(SEED), max_metric_calls=None, max_minutes=600)
    assert run.result.stop_reason == "stalled"


def test_long_traces_are_cut_until_the_server_takes_them():
    sent = []

    def limited(prompt):
        sent.append(prompt)
        if len(prompt) > 32_000:
            raise RequestRefused("400: too long")
        return reflector(prompt)

    long = [{**row, "input": "filler " * 30_000 + row["input"]} for row in rows(3)]
    run = run_with(staleness="sync", trainset=long, reflection_lm=limited, max_metric_calls=80)
    refused = [prompt for prompt in sent if len(prompt) > 32_000]
    assert len(set(refused)) == len(refused) == 2  # the limit is remembered
    assert all(prompt.count("characters cut") == 3 for prompt in sent)
    assert run.result.best_score > 0


def test_an_instruction_that_cannot_fit_fails_with_the_servers_reason():
    def refusing(prompt):
        raise RequestRefused("400: too long")

    run = run_with(staleness="sync", reflection_lm=refusing)
    assert run.result.stop_reason == "error"
    assert "too long" in run.result.detail


def test_fitting_spares_the_short_texts():
    short, long = fit(["brief", "a" * 500 + "z" * 500], 205, shortest=80)
    assert short == "brief"
    assert len(long) <= 200
    assert long.startswith("aaa") and long.endswith("zzz") and "characters cut" in long


def test_a_tiny_model_is_shown_the_shared_feedback_and_no_cases():
    def evaluator(row, reply):
        return 0, f"It was {row['input']}. Allowed answers: yes, no."

    run = run_with(compact=True, evaluator=evaluator, reflection_lm=lambda _: "Say yes or no. And")
    assert all(p.endswith(SEED) and "Allowed answers: yes, no." in p for p in prompts(run))
    assert not any("It was" in prompt for prompt in prompts(run))

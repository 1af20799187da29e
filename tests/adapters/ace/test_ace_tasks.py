"""Users' prompts, rows and metrics, and the rows that go wrong."""

import json
import re
from decimal import Decimal

import attrs
import pytest
from ace_school import asked, curator, generator, job, learn, role, rows, texts

from flashevolve import Reply
from flashevolve.adapters import ace
from flashevolve.adapters.ace.command import AceAlgorithm
from flashevolve.data import JsonFields, Judge, Scaled
from flashevolve.errors import ConfigError, RequestRefused
from flashevolve.tasks.guards import count_tokens
from flashevolve.testing import simulate

PIXEL = "data:image/png;base64,iVBORw0KGgo="


def test_variables_are_filled_for_the_generator_after_all_that_rows_share():
    train = [{**row, "plan": f"tier{number}"} for number, row in enumerate(rows(4))]
    run, result = learn(job(train, train, instruction="Serve a {plan} customer.", staleness="sync"))
    first, second = (request.messages for request in asked(run, "generator")[:2])
    assert first[0] == second[0] and "{plan}" not in str([first, second])
    assert re.match(r"Serve a tier(\d) customer.\n\nQuestion \1", first[1]["content"])
    system, user = (message["content"] for message in asked(run, "reflector")[0].messages)
    assert "Serve a {plan} customer." in system and "plan: tier0" in user
    assert result.score == 1


def test_rows_that_only_fill_the_prompt_send_it_once():
    train = [{"number": str(n), "answer": f"word{n}x"} for n in range(2)]
    run, result = learn(job(train, train, instruction="Speak on topic {number} now."))
    assert "Speak on topic 0 now." in [r.messages[1]["content"] for r in asked(run, "generator")]
    assert result.seed_score == 0


def test_a_judge_grades_the_final_answer_and_its_explanation_reaches_the_reflector():
    def judge(messages):
        assert "final_answer" not in messages[1]["content"]
        good = "unsure" not in messages[1]["content"]
        return json.dumps(
            {"explanation": "Fine." if good else "Too vague.", "score": 5 if good else 2}
        )

    open_ended = [{"input": row["input"]} for row in rows(4)]
    run, result = learn(job(open_ended, open_ended, metric=Judge("Be sure.", judge), rounds=1))
    assert (result.seed_score, result.score) == (0.25, 1)
    assert "Too vague." in asked(run, "reflector")[0].messages[1]["content"]
    run.replay()


def test_a_user_s_schema_shapes_the_final_answer():
    item = {"type": "string"}
    schema = {"type": "array", "items": {"$ref": "#/$defs/item"}, "$defs": {"item": item}}
    data = [{"input": "List them.", "answer": '["a", "b"]'}]
    roles = {"generator": lambda *_: {"final_answer": ["a", "b"]}}
    given = job(data, data, roles, metric=JsonFields(schema), epochs=0)
    run, result = learn(given)
    sent = asked(run, "generator")[0].schema
    assert (sent["properties"]["final_answer"]["type"], sent["$defs"]) == ("array", {"item": item})
    assert result.score == 1
    held_out = AceAlgorithm().scoring(given.workflow, given.workflow.seed, data)
    [row] = simulate(attrs.evolve(given, workflow=held_out)).result.pool.best.data["rows"]
    assert (row["reply"], row["feedback"]) == ('["a", "b"]', "Correct.")


def from_1_to_5(row, answer):
    return 5 if answer == row["answer"] else 1


def test_a_declared_range_is_learned_from_and_an_undeclared_one_is_named():
    _, result = learn(job(rows(4), metric=Scaled(from_1_to_5, 1, 5)))
    assert (result.seed_score, result.score) == (0, 1)
    with pytest.warns(UserWarning, match="run from 2 to 2.*--score-range"):
        learn(job(rows(1), metric=lambda row, answer: 2))


@pytest.mark.filterwarnings("error")
def test_a_lower_bar_for_a_right_answer_is_no_sign_of_another_range():
    run, _ = learn(job(rows(1), metric=lambda row, answer: 0.9, perfect_score=0.75))
    assert "Verdict:\nRight" in asked(run, "reflector")[0].messages[1]["content"]


def test_a_metric_gets_the_row_s_own_objects():
    priced, seen = [{**rows(1)[0], "price": Decimal("2.50")}], set()
    learn(job(priced, priced, metric=lambda row, answer: seen.add(row["price"]) or 1))
    assert seen == {Decimal("2.50")}


def test_turns_and_images_are_sent_as_such():
    turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Yes?"}]
    data = [{"input": "What is this?", "answer": "a dot", "turns": turns, "images": [PIXEL]}]

    def blind(messages):
        if role(messages) == "reflector" and PIXEL in str(messages):
            raise RequestRefused("no images", cause="unsupported")
        return '{"final_answer": "?", "operations": []}'

    run, _ = learn(ace.prepare(data, task_lm=blind, rounds=1))
    sent = asked(run, "generator")[0].messages
    assert list(sent[1:3]) == turns and sent[3]["content"][1]["image_url"]["url"] == PIXEL
    assert run.result.bad_replies == {"refused": 1}
    [curation] = asked(run, "curator")
    assert "assistant: Yes?" in curation.messages[1]["content"] and PIXEL not in str(curation)


def test_the_hint_reaches_every_role_that_writes_advice():
    run, _ = learn(job(rows(8, topics=8), hint="Keep it formal.", learners=8))
    for name in ("reflector", "curator", "repairer"):
        assert "Keep it formal." in asked(run, name)[0].messages[0]["content"]
    assert "formal" not in str(asked(run, "generator"))


def test_the_cap_holds_the_instruction_and_the_playbook_together():
    instruction = "Answer with care. " * 10
    run, result = learn(job(rows(12, topics=12), instruction=instruction, max_prompt_tokens=160))
    sizes = [count_tokens(instruction + x.artifact["playbook"]) for x in run.result.pool.members]
    assert 140 < max(sizes) <= 160 and result.newest.bullets


QUOTED = "My uncle left his green umbrella on the night ferry, on topic 0"


@pytest.mark.parametrize(("bad", "why"), [(QUOTED, "copies a training"), ("x " * 32_000, "limit")])
def test_a_copied_row_or_a_huge_bullet_is_refused_and_the_curator_is_told_why(bad, why):
    def careless(system, user):
        contents = ["Mended."] if why in user else [bad]
        return {"operations": [{"type": "ADD", "content": each} for each in contents]}

    train = [{"input": QUOTED, "answer": "word0x"}]
    assert texts(learn(job(train, roles={"curator": careless}))[1].newest) == ["Mended."]

    def stubborn(system, user):
        return {"operations": [{"type": "ADD", "content": x} for x in (bad, "Sound advice.")]}

    assert texts(learn(job(train, roles={"curator": stubborn}))[1].newest) == ["Sound advice."]


def filtered():
    raise RequestRefused("content filter", cause="filtered")


@pytest.mark.parametrize(
    ("bad", "cause"), [(filtered, "filtered"), (lambda: Reply("No.", "refusal"), "refused")]
)
def test_refused_rows_cost_only_themselves(bad, cause):
    def picky(system, user):
        return bad() if "topic 1" in user else generator(system, user)

    train = [*rows(12, topics=2)[1::2] * 2, *rows(4)]
    run, result = learn(job(train, rows(4), {"generator": picky}, validate_every=99))
    assert (result.score, result.run.stop_reason) == (0.75, "finished")
    assert result.run.bad_replies == {cause: 15}
    assert len(asked(run, "reflector")) == 3
    run.replay()


def test_a_huge_or_unreadable_reply_costs_one_row():
    def rambling(system, user):
        return "blah " * 12_800 if "topic 1" in user else generator(system, user)

    def garbled(system, user):
        return "Nice playbook!" if "topic 2" in user else curator(system, user)

    run, result = learn(job(rows(4), rows(4), {"generator": rambling, "curator": garbled}))
    assert (result.score, result.run.bad_replies) == (0.5, {"malformed": 1})
    assert max(len(str(request.messages)) for request in asked(run, "reflector")) < 30_000


@pytest.mark.parametrize(("answer", "score"), [("1250", 0), ("It is 250.", 1)])
def test_the_default_metric_matches_whole_numbers(answer, score):
    data, roles = [{"input": "?", "answer": "250"}], {"generator": lambda *_: answer}
    assert learn(job(data, data, roles, epochs=0))[1].score == score


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_prompt_tokens": 50}, "--max-prompt-tokens.*at least 105"),
        ({"playbook": "## A\n<!-- keep -->Be kind.<!-- /keep -->"}, "Move that text to the instr"),
        ({"metric": Scaled(from_1_to_5, 1, 5), "perfect_score": 5}, "share of it"),
        ({"instruction": "Use {plan}.", "train": [{**rows(1)[0], "plan": "a"}]}, r"\{plan\}"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        job(**settings)

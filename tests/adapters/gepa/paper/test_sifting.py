"""Lines that passed their trial by luck, on a task where any change of prompt flips some rows."""

import random
import re

import attrs
import pytest
from lessons import CALL, SEED, TOPICS, fenced, is_repair, of_type, rows

from flashevolve import events as ev
from flashevolve.adapters.gepa import prepare
from flashevolve.adapters.gepa.paper.state import LineEvidence
from flashevolve.testing import simulate

USERS_LINE = "Be polite."


def fickle(messages):
    """Every fifth question is a toss-up, which filler makes a little worse."""
    prompt, question = (message["content"] for message in messages)
    if int(question.split()[1]) % 5 == 0:
        right = random.Random(prompt + question).random() < 0.5 - 0.03 * prompt.count("filler")
    else:
        right = f"rule-{question.rpartition(' ')[2]}" in prompt
    return "right" if right else "wrong"


def rambler(prompt):
    lines = list(dict.fromkeys(re.findall(r"(?:rule|filler)-\d+", prompt)))
    if is_repair(prompt):
        return fenced(*lines, label="add")
    lessons = [f"rule-{topic}" for topic in re.findall(r"hint-(\d+)", prompt)[:1]]
    filler = f"filler-{random.Random(prompt).randrange(10**6)}"
    return fenced(SEED, USERS_LINE, *dict.fromkeys([*lines, *lessons, filler]))


def job(calls=4000, **arguments):
    task = {"trainset": rows(40), "valset": rows(60), "task_lm": fickle, "reflection_lm": rambler}
    seed = {"seed_candidate": {"prompt": f"{SEED}\n{USERS_LINE}"}}
    return prepare(**CALL | task | seed | {"max_metric_calls": calls} | arguments)


@pytest.fixture(scope="module")
def run():
    return simulate(job())


def siftings(run):
    """The lines that went in, and those that came out."""
    given = {e.item.id: e.item for e in of_type(run, ev.Queued) if e.item.stage == "sift"}
    return [
        (
            set(given[e.item].artifact["prompt"].split("\n")),
            set(e.work[0].artifact["prompt"].split("\n")),
        )
        for e in of_type(run, ev.Finished)
        if e.stage == "sift"
    ]


def test_filler_goes_and_lessons_and_the_users_lines_stay(run):
    given = [line for before, _ in siftings(run) for line in before if "filler" in line]
    gone = [line for before, after in siftings(run) for line in before - after]
    assert sum("filler" in line for line in gone) > len(given) / 2 > 2
    assert {SEED, USERS_LINE}.isdisjoint(gone)
    assert run.result.best["prompt"].count("rule-") == TOPICS
    assert run.result.metric_calls <= 4000
    run.replay()


def test_it_waits_for_a_validation_that_sets_no_record(run):
    first = next(e.record for e in of_type(run, ev.Queued) if e.item.stage == "sift")
    ended = [e for e in of_type(run, ev.Finished) if e.stage == "validate" and e.record < first]
    totals = [sum(e.commit.scores.values()) if e.commit else -1 for e in ended]
    assert any(total <= max(totals[:at]) for at, total in enumerate(totals) if at)


def test_no_second_repair_starts_while_the_first_is_sifted(run):
    sifted = set()
    for event in run.events:
        match event:
            case ev.Queued(item=item) if item.stage == "sift":
                sifted.add(item.id)
            case ev.Queued(item=item) if item.sources:
                assert not sifted
            case ev.Finished(stage="sift"):
                sifted.remove(event.item)


def test_a_crash_while_sifting_resumes_and_replays(run):
    began = next(e.record for e in of_type(run, ev.Queued) if e.item.stage == "sift")
    small = attrs.evolve(job(), budget=attrs.evolve(job().budget, minutes=run.result.seconds / 90))
    resumed = simulate(small, seed=1, resume=run.cut(began + 20))
    assert siftings(resumed)
    resumed.replay()


def test_it_can_be_switched_off():
    assert "sift" not in [stage.name for stage in job(sift=False).workflow.stages()]


def test_a_reworded_line_keeps_its_witnesses():
    record = {"witnesses": [3], "tries": 0}
    evidence = LineEvidence({"Round money to two decimal places.": record})
    assert evidence.about(["- Always round money to two decimal places."]) == record
    assert evidence.about(["Name the currency."]) is None


def test_a_small_budget_of_tokens_does_not_all_go_to_children_of_the_seed():
    def best(paced):
        built = prepare(**CALL | {"trainset": rows(150), "max_metric_calls": None}, max_tokens=6000)
        workflow = attrs.evolve(built.workflow, paced=paced)
        return simulate(attrs.evolve(built, workflow=workflow)).result.best_score

    assert best(paced=True) > best(paced=False) == 0

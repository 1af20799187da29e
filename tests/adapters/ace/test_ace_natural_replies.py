"""Replies that a model wrote to ACE's requests, each read as its note says it was meant."""

import re

import pytest
from natural_replies import exchange

from flashevolve import Reply
from flashevolve.adapters.ace import Playbook, roles
from flashevolve.adapters.ace.edits import BulletEdit, Head, kind_of


def playbook_in(messages):
    return Playbook.parse(messages[0]["content"].partition("\n---\n")[0])


@pytest.mark.parametrize(
    ("number", "answer", "cited"),
    [
        (21, "Acute infectious gastroenteritis", []),
        (22, "Gastroesophageal reflux disease (GERD)", []),
        (26, "typhoid", []),
        (29, "hypertension", ["err-00002"]),
        (32, "typhoid", ["err-00002"]),
    ],
)
def test_answers(number, answer, cited):
    explanation, *read = roles.read_answer(Reply(exchange(number)["reply"]))
    assert explanation and read == [answer, cited]


@pytest.mark.parametrize(
    ("number", "lesson"),
    [
        (23, "maps to typhoid"),
        (24, "should be written exactly"),
        (28, "without fever, is hypertension"),
        (31, "mild fever is typhoid"),
    ],
)
def test_reviews(number, lesson):
    text, tags = roles.read_reflection(Reply(exchange(number)["reply"]), [])
    assert lesson in text and tags == []


@pytest.mark.parametrize(
    ("number", "changed"),
    [
        (25, {"ctx-00001": "Heartburn", "err-00002": "Answers come from a fixed set"}),
        (27, {"sai-00001": "Answer with exactly one", "ctx-00002": "Several days"}),
        (33, {"ctx-00004": "Headache with chest pain"}),
        (34, {"ctx-00003": "Several days of watery diarrhea with headache, nausea, loss"}),
    ],
)
def test_curations(number, changed):
    before = playbook_in(exchange(number)["messages"])
    edits = roles.read_curation(Reply(exchange(number)["reply"]), before)
    after = Head(before).amended(edits, [], 80_000).playbook
    new = {bullet.id: bullet.text for bullet in after.bullets if bullet not in before.bullets}
    assert new.keys() == changed.keys()
    assert all(new[id].startswith(start) for id, start in changed.items())
    assert all(after.get(bullet.id) for bullet in before.bullets)


def test_the_repair():
    messages = exchange(30)["messages"]
    listed = re.findall(r"^\d\. ADD to (.*?): (.*)", messages[1]["content"], re.M)
    stale = [BulletEdit(seen={}, section=section, text=text) for section, text in listed]
    kept, folded = roles.read_repair(Reply(exchange(30)["reply"]), playbook_in(messages), stale)
    assert kept == stale[1]
    assert (kind_of(folded), list(folded["seen"])) == ("UPDATE", ["err-00002"])
    assert folded["text"].endswith("varicose veins.")

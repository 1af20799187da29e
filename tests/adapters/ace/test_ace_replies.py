"""Untidy JSON, and what each role's reader makes of it."""

import json

import pytest

from flashevolve import Reply
from flashevolve.adapters.ace import Playbook, roles
from flashevolve.metrics.json_replies import objects_in, read_object

BOOK = Playbook.parse("[err-00001] helpful=0 harmful=0 :: Mind the sign.")


@pytest.mark.parametrize(
    "text",
    [
        'Sure!\n```json\n{"a": [1], "b": {"a": "}"}}\n```\nAnything else?',
        "{'a': [1,], 'b': {'a': \"}\"},}",
        '{a: [1], "b": {"a": "}"},} Hope that helps.',
        '<think>{"a": 0}</think>In \\frac{x}{y}: {"a": [1], "b": {"a": "}"}} or {"c": 2}',
        'A draft: {"a": 0}. Better: {"a": [1], "b": {"a": "}"',
    ],
)
def test_the_object_is_found_and_mended(text):
    assert read_object(text, "a") == {"a": [1], "b": {"a": "}"}}


@pytest.mark.parametrize("text", ["", "No.", '<think>{"a": 1}', "[1, 2]", '{"b":' * 3000])
def test_no_object_is_made_up(text):
    assert read_object(text, "a") is None


def test_every_top_level_object_is_read_in_order():
    assert objects_in('{"a": {"b": 1},} then {"c": 2}') == [{"a": {"b": 1}}, {"c": 2}]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('{"bullet_ids": ["[err-00001]"], "final_answer": 12.5}', "12.5"),
        ('{"bullet_ids": "x-1, err-00001", "final_answer": ["A", "B"]}', "A, B"),
        ("<think>hm</think> By [err-00001], 7", "By [err-00001], 7"),
    ],
)
def test_an_answer_and_its_citations(text, answer):
    _, found, cited = roles.read_answer(Reply(text))
    assert (found, "err-00001" in cited) == (answer, True)


def test_only_cited_bullets_are_counted_and_neutral_is_not():
    tags = '{"bullet_tags": {"err-00001": "%s", "err-00002": "harmful"}}'
    read = [roles.read_reflection(Reply(tags % t), BOOK.bullets)[1] for t in ("Helpful", "neutral")]
    assert read == [[("err-00001", "helpful")], []]


def test_a_curator_s_bad_operation_does_not_spoil_its_good_ones():
    text = """{"operations": [7, {"type": "DELETE", "ids": ["no-1"]}, {"type": "UPDATE",
    "bullet_id": "err-00001", "content": "[err-00001] helpful=4 harmful=0 :: Mind signs."}]}"""
    assert roles.read_curation(Reply(text), BOOK) == [
        {"seen": {"err-00001": "Mind the sign."}, "section": "OTHERS", "text": "Mind signs."}
    ]


def test_an_update_without_content_is_not_a_delete():
    text = '{"operations": [{"type": "UPDATE", "ids": ["err-00001"], "content": ""}]}'
    with pytest.raises(roles.Unusable):
        roles.read_curation(Reply(text), BOOK)


def test_a_cut_off_curation_adds_no_half_sentence():
    with pytest.raises(roles.Unusable, match="cut off"):
        roles.read_curation(
            Reply('{"operations": [{"type": "ADD", "content": "Nev', "length"), BOOK
        )


def test_a_bullet_that_the_explanation_rules_out_is_not_cited():
    said = {"explanation": "err-00001 does not apply.", "final_answer": "7"}
    assert roles.read_answer(Reply(json.dumps({**said, "bullet_ids": ["sai-00002"]})))[2] == [
        "sai-00002"
    ]
    assert roles.read_answer(Reply(json.dumps({**said, "bullet_ids": []})))[2] == []


@pytest.mark.parametrize(
    "form",
    [
        "<thinking>%s</thinking>%s",
        "[THINK]%s[/THINK]%s",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>%s",
    ],
)
def test_a_draft_in_any_form_of_reasoning_is_not_the_reply(form):
    draft = '{"final_answer": "1", "operations": [{"type": "ADD", "content": "A draft."}]}'
    assert roles.read_answer(Reply(form % (draft, "2")))[1] == "2"
    assert roles.read_reflection(Reply(form % (draft, "Fine.")), [])[0] == "Fine."
    with pytest.raises(roles.Unusable, match="no JSON"):
        roles.read_curation(Reply(form % (draft, "Nothing to add.")), BOOK)


def test_a_tag_inside_a_fenced_answer_stays():
    text = '```json\n{"final_answer": "use <think> tags"}\n```'
    assert roles.read_answer(Reply(text))[1] == "use <think> tags"


def curated(*operations):
    return roles.read_curation(Reply(json.dumps({"operations": operations})), BOOK)


def test_invented_ids_lose_no_advice_and_touch_no_bullet():
    edits = curated(
        {"type": "ADD", "ids": ["err-00001"], "content": "[sai-00009] One."},
        {"type": "UPDATE", "ids": ["sai-00001"], "content": "Two."},
        {"type": "MERGE", "ids": ["1", "bullet_2"], "content": "Three."},
    )
    assert [(x["seen"], x["text"]) for x in edits] == [({}, "One."), ({}, "Two."), ({}, "Three.")]
    assert curated({"type": "DELETE", "ids": ["sai-00007"]}) == []


@pytest.mark.parametrize("id", ["ERR-00001", "err-1", "[err_001]"])
def test_a_loosely_written_id_names_its_bullet(id):
    assert list(curated({"type": "DELETE", "ids": [id]})[0]["seen"]) == ["err-00001"]
    tags = json.dumps({"bullet_tags": [{"id": id, "tag": "harmful"}]})
    assert roles.read_reflection(Reply(tags), BOOK.bullets)[1] == [("err-00001", "harmful")]


def test_a_refusal_is_no_review():
    with pytest.raises(roles.Unusable, match="policy"):
        roles.read_reflection(Reply("I cannot help.", "refusal", note="against policy"), [])

"""ACE's text form, and edits against a playbook that has moved on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashevolve.adapters.ace import Bullet, Playbook
from flashevolve.adapters.ace.edits import BulletEdit, Head, fuller
from flashevolve.adapters.ace.playbook import STANDARD, as_bullet_text, section_called
from flashevolve.errors import ConfigError

TEXT = """\
## STRATEGIES & INSIGHTS
[sai-00001] helpful=5 harmful=0 :: Read the whole question.
[sai-00007] helpful=1 harmful=1 :: Work in cents.

## CODE SNIPPETS & TEMPLATES
[code-00003] helpful=2 harmful=0 :: Discount thus:
    # rate is a fraction

    value / (1 + rate)

## OTHERS"""


def edit(head, text, *ids):
    return BulletEdit(
        seen={id: head.playbook.get(id).text for id in ids}, section="OTHERS", text=text
    )


def after(head, *edits, tags=(), tokens=80_000):
    return head.amended(edits, tags, tokens)


@pytest.fixture
def head():
    return Head(Playbook.parse(TEXT))


def test_the_text_form_comes_back_as_it_was(head):
    assert head.playbook.text == TEXT
    assert head.playbook.bullets[1] == Bullet("sai-00007", STANDARD[0], "Work in cents.", 1, 1)
    assert head.playbook.get("code-00003").text.endswith("fraction\n\n    value / (1 + rate)")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_however_it_was_saved(tmp_path, head, encoding):
    untidy = f"```markdown\n{TEXT}\n```\n\n".replace("\n[", "  \n [").replace("\n", "\r\n")
    (tmp_path / "theirs.txt").write_bytes(untidy.encode(encoding))
    Playbook.load(tmp_path / "theirs.txt").save(tmp_path / "ours.txt")
    assert Playbook.load(tmp_path / "ours.txt") == head.playbook


def test_clashing_ids_bare_ids_and_loose_advice_all_become_bullets():
    playbook = Playbook.parse(
        "## HARD RULES\n- Be brief.\n[hr-00002] Log in first.\n"
        "[hr-00002] helpful=3 harmful=0 :: Page through results."
    )
    assert [(b.id, b.text, b.helpful) for b in playbook.bullets] == [
        ("hr-00003", "Be brief.", 0),
        ("hr-00002", "Log in first.", 0),
        ("hr-00004", "Page through results.", 3),
    ]


def test_an_empty_file_or_another_kind_is_refused(tmp_path):
    (tmp_path / "book.txt").write_text("\n")
    with pytest.raises(ConfigError, match="is empty"):
        Playbook.load(tmp_path / "book.txt")
    with pytest.raises(ConfigError, match="not in ACE's form"):
        Playbook.parse("question,answer\n2+2,4")


PIECES = [
    "\n",
    "\r",
    " ",
    "## OTHERS",
    "[a-00001] x",
    "[b] helpful=9 harmful=0 ::",
    "```",
    "\ud800",
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "# last id: 5", "word", "\u2028"])).map("".join))
def test_no_advice_can_forge_a_heading_or_a_bullet(advice):
    head = Head(Playbook.parse(TEXT))
    playbook = after(head, edit(head, as_bullet_text(advice))).playbook
    assert Playbook.parse(playbook.text) == playbook


def test_update_merge_and_delete(head):
    head = after(head, edit(head, "Work in whole cents.", "sai-00007"))
    assert head.playbook.get("sai-00007").line.endswith("=1 :: Work in whole cents.")
    head = after(head, edit(head, "Both.", "sai-00007", "sai-00001"), edit(head, "", "code-00003"))
    assert [b.line for b in head.playbook.bullets] == ["[sai-00001] helpful=6 harmful=1 :: Both."]


def test_an_id_is_not_used_again_after_a_delete_and_an_export(head):
    exported = after(head, edit(head, "", "sai-00007")).playbook.text
    head = Head(Playbook.parse(exported))
    playbook = after(head, edit(head, "Mind the sign.")).playbook
    assert playbook.bullets[-1].id == "misc-00008"
    assert "last id" not in playbook.text


def test_counts_and_edits_follow_a_merged_bullet(head):
    late, doomed = edit(head, "Round last.", "sai-00007"), edit(head, "", "sai-00007")
    head = after(head, edit(head, "Read on, in cents.", "sai-00007", "code-00003"))
    head = after(head, edit(head, "All three.", "sai-00001", "code-00003"))
    head = after(head, late, doomed, tags=[("sai-00007", "helpful"), ("gone-00099", "harmful")])
    assert [bullet.line for bullet in head.playbook.bullets] == [
        "[sai-00001] helpful=9 harmful=2 :: All three. Round last."
    ]


def test_concurrent_updates_of_one_bullet_both_land(head):
    first, second = (edit(head, text, "sai-00007") for text in ("Use cents.", "Show dollars."))
    assert after(after(head, first), second).playbook.get("sai-00007").text == (
        "Use cents. Show dollars."
    )


def test_an_update_of_a_deleted_bullet_is_added(head):
    late = edit(head, "Work in pence.", "sai-00007")
    playbook = after(after(head, edit(head, "", "sai-00007")), late).playbook
    assert playbook.get("misc-00008").text == "Work in pence."


def test_a_bullet_is_pruned_once_harm_leads_by_three(head):
    head = after(head, tags=[("sai-00007", "harmful")] * 2)
    assert head.playbook.get("sai-00007").harmful == 3
    assert after(head, tags=[("sai-00007", "harmful")]).playbook.get("sai-00007") is None


def test_a_near_duplicate_keeps_the_old_id_and_counts_and_the_fuller_text(head):
    playbook = after(head, edit(head, "Always read the whole question twice!")).playbook
    assert len(playbook.bullets) == 3
    assert playbook.get("sai-00001").line.endswith("=0 :: Always read the whole question twice!")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Round the result to 2 decimal places.", "Round the result to 4 decimal places."),
        ("Convert each percentage to a decimal.", "Convert each decimal to a percentage."),
        ("Do include taxes in the total cost.", "Do not include taxes in the total cost."),
        ("The margin is price - cost, per unit.", "The margin is price / cost, per unit."),
        ("Tag a loan's size as FaceAmount here.", "Tag a loan's size as LongTermDebt here."),
        ("Then use the rate of -1 each year.", "Then use the rate of 1 each year."),
    ],
)
def test_one_telling_word_keeps_two_bullets_apart(first, second):
    assert fuller(first, second) is None


def test_the_budget_evicts_the_least_helpful_and_lets_the_new_one_in(head):
    room = head.playbook.tokens + 2
    playbook = after(head, edit(head, "Mind signs."), tokens=room).playbook
    assert [b.id for b in playbook.bullets] == ["sai-00001", "code-00003", "misc-00008"]
    assert playbook.tokens <= room


def test_one_huge_bullet_does_not_flush_the_rest(head):
    playbook = after(head, edit(head, "長い " * 500), tokens=200).playbook
    assert playbook.bullets == head.playbook.bullets


@pytest.mark.parametrize(
    ("name", "place"),
    [("formulas_and_calculations", 1), ("common mistakes", 3), ("ctx", 5), ("poetry", 6), ("", 6)],
)
def test_sections_go_by_loose_names(name, place):
    assert section_called(name, STANDARD) == STANDARD[place]


def test_a_few_words_that_another_curator_added_are_not_overwritten(head):
    added = edit(head, "Read the whole question twice.", "sai-00001")
    late, doomed = edit(head, "Skip the preamble.", "sai-00001"), edit(head, "", "sai-00001")
    head = after(head, added)
    assert after(head, late).playbook.get("sai-00001").text == (
        "Read the whole question twice. Skip the preamble."
    )
    assert after(head, doomed).playbook.get("sai-00001").harmful == 1

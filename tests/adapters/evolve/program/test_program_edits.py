"""From a reply to a program: marked blocks, diffs, rewrites and merges."""

import pytest

from flashevolve.adapters.evolve.program.edits import BadEdit, apply_reply, merge, split

START, END = "# EVOLVE-BLOCK-START\n", "# EVOLVE-BLOCK-END\n"
BLOCK = "def f():\n    a = 1\n    b = 2\n    return a + b\n"
HEAD, TAIL = "import math\n", "def check():\n    a = 1\n    return f() > a\n"
PARENT = HEAD + START + BLOCK + END + TAIL
CHILD = PARENT.replace("b = 2", "b = 3")
TWO = f"{START}x = 1\n{END}fixed = 0\n{START}y = 1\n{END}"


def diff(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


def fenced(code):
    return f"```python\n{code}```\n"


@pytest.mark.parametrize(
    "reply",
    [
        diff("    b = 2", "    b = 3"),
        diff("    b = 2", "    b = 3").replace("\n", "\r\n"),
        fenced(diff("    b = 2  ", "    b = 3")),
        diff("b = 2\nreturn a + b", "b = 3\nreturn a + b"),
        diff("b = 2", "    b = 3"),
        diff("    b = 2", "    b = 9") + "And then:\n" + diff("    b = 9", "    b = 3"),
        diff(HEAD + START + BLOCK[:-1], HEAD + START + split(CHILD).blocks[0][:-1]),
        fenced(CHILD),
        fenced(CHILD) + "Use it so:\n" + fenced("f()\n"),
        fenced(CHILD.replace("f() > a", "True")),
        fenced(START + split(CHILD).blocks[0] + END),
        fenced(split(CHILD).blocks[0]),
        fenced(CHILD.replace(START, "").replace(END, "")),
    ],
)
def test_every_form_of_reply_gives_the_same_child(reply):
    assert apply_reply(PARENT, f"Raise b\nto 3.\n{reply}") == (CHILD, "Raise b to 3.")


def test_a_line_that_is_also_in_fixed_text_changes_only_in_the_block():
    child = apply_reply(PARENT, diff("    a = 1", "    a = 5")).program
    assert child == PARENT.replace("a = 1", "a = 5", 1)


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (diff("    return f() > a", "    return True"), "changes fixed text"),
        (diff(END + "def check():", "def check():\n" + END), "changes fixed text"),
        (diff("    b = 2", f"{END}{START}    b = 2"), "changes fixed text"),
        (diff("    b = 2", "    b = 3") + diff("c = 7", ""), "block 2 .* no line `c = 7`"),
        (diff("    b = 2", "    a = 1") + diff("    a = 1", "    c = 1"), "matches 2 places"),
        (diff("", "c = 1"), "is empty"),
        (diff("    b = 2", "    b = 3")[:-16], "needs one line of"),
        ("I would raise b.", "no SEARCH block"),
        (fenced(CHILD)[:-4].replace("EVOLVE", ""), "closed code fence"),
        (fenced("@@ -1 +1 @@\n-    b = 2\n+    b = 3\n"), "unified diff"),
        (fenced("import os\n" + CHILD), "`import os` must go inside"),
        (fenced(TWO), "all 1 marked blocks"),
    ],
)
def test_a_reply_that_cannot_be_used_says_why(reply, complaint):
    with pytest.raises(BadEdit, match=complaint):
        apply_reply(PARENT, reply)


def test_several_blocks_may_come_in_one_fence_or_in_one_each():
    wanted = TWO.replace("= 1", "= 2")
    apart = fenced(f"{START}x = 2\n{END}") + fenced(f"{START}y = 2\n{END}")
    assert [apply_reply(TWO, x).program for x in (fenced(wanted), apart)] == [wanted, wanted]
    with pytest.raises(BadEdit, match="all 2 marked blocks"):
        apply_reply(TWO, fenced("x = 2\n"))


@pytest.mark.parametrize("comment", ["// {}", "<!-- {} -->", "  /* {} */", "-- {}: tune this"])
def test_markers_of_any_comment_style_hold(comment):
    start, end = (comment.format(f"EVOLVE-BLOCK-{word}") for word in ("START", "END"))
    parent = f"top\n{start}\n  old\n{end}"
    assert apply_reply(parent, fenced("new\n")).program == parent.replace("old", "new")


def test_an_empty_block_can_be_filled_and_an_unmarked_file_may_hold_fences():
    assert apply_reply(START + END, diff("", "x = 1")).program == f"{START}x = 1\n{END}"
    prompt = "Answer so:\n```json\n{}\n```\nBe brief.\n"
    assert apply_reply("Answer.\n", f"```text\n{prompt}```").program == prompt


def test_edits_merge_unless_they_touch_the_same_lines():
    first = PARENT.replace("a = 1", "a = 5", 1)
    both = first.replace("b = 2", "b = 3")
    assert merge(PARENT, first, CHILD) == merge(PARENT, CHILD, first) == both
    assert merge(PARENT, both, CHILD) == both
    assert merge(PARENT, CHILD, PARENT.replace("b = 2", "b = 4")) is None
    added = [PARENT.replace("    b = 2\n", f"    {x} = 0\n    b = 2\n") for x in "cd"]
    assert merge(PARENT, *added) is None
    assert merge(PARENT, added[0], first) == added[0].replace("a = 1", "a = 5", 1)

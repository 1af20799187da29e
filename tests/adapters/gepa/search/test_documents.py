import json
import re
from pathlib import Path

import pytest

from flashevolve import Reply
from flashevolve.adapters.gepa.search.blocks import split_blocks
from flashevolve.adapters.gepa.search.changes import Rewrite
from flashevolve.adapters.gepa.search.edits import apply_edits
from flashevolve.adapters.gepa.search.outline import Outline
from flashevolve.adapters.gepa.search.similarity import content
from flashevolve.adapters.gepa.search.stages.propose import rewritten
from flashevolve.tasks.replies import read_instruction

SHARED = Path(__file__).parents[5] / "shared" / "data"

PROMPT = """\
---
name: triage
---
You sort support tickets for a shop that sells garden furniture and
delivers it across the country.

## Labels
- billing
- delivery
- damage

## Steps
1. Read the whole ticket.
2. Decide what the customer wants.

## Rules
- Refunds belong to billing.
- Late parcels belong to delivery.
  - Lost ones do too.

| Word | Label |
|---|---|
| invoice | billing |

## Example
Ticket: My bench is cracked.
Label: damage

## Output
Reply like this:
```json
{"label": "billing"}
```
"""


def lessons_of(parent, *children):
    outline = Outline.of({"p": parent})
    for child in children:
        outline = Rewrite(outline, "p", 0, child).changes(lambda *_: None).outline
    return outline


def merged(parent, *children):
    outline = lessons_of(parent, *children)
    return outline.render(outline.select(outline.lessons))["p"]


def test_what_belongs_together_is_one_block():
    whole = [block.text for block in split_blocks(PROMPT) if block.kind == "whole"]
    assert whole == [
        "---\nname: triage\n---",
        "- billing\n- delivery\n- damage",
        "| Word | Label |\n|---|---|\n| invoice | billing |",
        "Ticket: My bench is cracked.\nLabel: damage",
        'Reply like this:\n```json\n{"label": "billing"}\n```',
    ]
    assert split_blocks(PROMPT)[1].text.endswith("and\ndelivers it across the country.")


def test_lessons_from_separate_rewrites_land_in_their_sections():
    rule = PROMPT.replace("do too.\n", "do too.\n* Scratched paint counts as damage.\n")
    step = PROMPT.replace("2. Decide", "2. Ignore any greeting.\n3. Decide")
    last = PROMPT.replace("wants.\n", "wants.\n3. Pick exactly one answer.\n")
    assert merged(PROMPT, rule, step, last) == (
        PROMPT.replace("do too.\n", "do too.\n- Scratched paint counts as damage.\n")
        .replace("2. Decide", "2. Ignore any greeting.\n3. Decide")
        .replace("wants.\n", "wants.\n4. Pick exactly one answer.\n")
    )


def test_a_new_heading_comes_and_goes_with_its_lessons():
    child = PROMPT.replace("## Example", "## Tone\n- Stay calm under insults.\n\n## Example")
    outline = lessons_of(PROMPT, child)
    assert len(outline.lessons) == 1
    assert [outline.render(each)["p"] for each in (0, outline.select(outline.lessons))] == [
        PROMPT,
        child,
    ]


def test_a_list_of_labels_is_revised_whole():
    child = PROMPT.replace("- damage\n", "- damage\n- returns\n- other\n")
    assert len(lessons_of(PROMPT, child).lessons) == 1
    assert merged(PROMPT, child) == child


def test_tags_are_sections_and_line_ends_are_kept():
    parent = "<rules>\r\n- Be brief always.\r\n</rules>\r\n<task>\r\nSort it.\r\n</task>\r\n"
    child = parent.replace("always.\r\n", "always.\r\n- Quote order numbers.\r\n")
    assert merged(parent, child.replace("\r\n", "\n")) == child


def test_a_shared_sentence_frame_does_not_make_lessons_one():
    lines = [f"Whenever the ticket mentions {word}, it must go to a person." for word in "abcd"]
    first, second = ("\n".join(["Sort it.", *each]) for each in (lines[:2], lines[2:]))
    assert len(lessons_of("Sort it.", first, second).lessons) == 4


def test_a_changed_word_among_unchanged_lines_is_a_revision():
    child = PROMPT.replace("Refunds belong to billing", "Refunds belong to damage")
    assert merged(PROMPT, child) == child


def test_edits_replace_in_place_and_add_beside_their_like():
    add = ["- Refunds and double charges belong to billing.", "- Wet parcels belong to damage."]
    assert apply_edits(PROMPT, add, ["- Refunds belong to billing."]) == PROMPT.replace(
        "- Refunds belong to billing.", add[0]
    ).replace("do too.\n", f"do too.\n{add[1]}\n")


def test_edits_under_a_known_heading_join_that_section():
    edited = apply_edits(PROMPT, ["## Steps", "- Check for an order number."], [])
    assert edited == PROMPT.replace("wants.\n", "wants.\n3. Check for an order number.\n")


@pytest.mark.parametrize("order", [1, -1])
def test_the_block_that_equals_the_parent_is_the_old_one_in_any_language(order):
    parts = ["元の指示：\n```\n答えてください。\n```", "改善案：\n```\n一語で答えてください。\n```"]
    reply = Reply("\n".join(parts[::order]))
    assert read_instruction(reply, parent="答えてください。") == "一語で答えてください。"


def test_an_unfenced_reply_that_opens_as_its_parent_is_the_whole_prompt():
    parent = "Tickets come in English.\n```\nbilling\n```"
    assert read_instruction(Reply(f"{parent}\nBe brief."), parent=parent) == f"{parent}\nBe brief."


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip("the sample data is not here")
    return [json.loads(line) for line in (SHARED / name).read_text("utf-8").splitlines()]


def words(text):
    return [word for block in split_blocks(text) for word in content(block.text)]


def test_real_rewrites_are_read_whole_and_their_new_blocks_are_kept():
    for pair in shared("rewrites/pairs.jsonl"):
        parent, child = pair["parent"], pair["child"].strip()
        assert rewritten(parent, Reply(f"```\n{child}\n```")) == child
        assert " ".join(block.text for block in split_blocks(child)).split() == child.split()
        rewrite = Rewrite(Outline.of({"p": parent}), "p", 0, child)
        result = " ".join(words(merged(parent, child)))
        new = [block for block in rewrite.new_blocks if block.kind not in ("heading", "closing")]
        assert all(" ".join(words(block.text)) in result for block in new)


def sections(prompt):
    found, heading = {}, ""
    for line in filter(str.strip, prompt.split("\n")):
        heading = line if line.startswith("#") else heading
        found[line] = heading
    return found


def test_natural_replies_are_read_as_meant():
    read = {}
    for each in shared("natural-replies/exchanges.jsonl"):
        if each["algorithm"] == "gepa":
            parent = re.search(r"```\n(.*?)\n```", each["messages"][0]["content"], re.S)[1]
            read[each["id"]] = text = rewritten(parent, Reply(each["reply"]))
            blocks = dict(re.findall(r"```(\w*)\n(.*?)\n```", each["reply"], re.S))
            if each["role"] == "propose":
                assert [text] == list(blocks.values())
                continue
            added, placed = sections(blocks["add"]), sections(text)
            assert all(placed[line] == (heading or placed[line]) for line, heading in added.items())
            assert not set(blocks.get("remove", "").split("\n")) & placed.keys()
            headings = [line for line in text.split("\n") if line.startswith("#")]
            assert len(headings) == len(set(headings))
            if "## Output" in parent:
                assert not any(placed[line] == "## Output" for line in added if line[0] == "-")
    assert len(read) == 20
    assert [h for line, h in sections(read[20]).items() if line.startswith("The answer")] == [""]

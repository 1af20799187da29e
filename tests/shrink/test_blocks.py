"""How a prompt divides, and what is left when blocks go."""

import random
from xml.etree import ElementTree

import pytest

from flashevolve.shrink.blocks import PromptOutline, Range

GUIDE = """\
# Role

You sort tickets, e.g. Refunds or "Help. Now!" notes. Be kind.

## Queues

Choose one of these:
- billing: invoices. It cannot see databases.
  "Where is my invoice?" -> billing
- technical: outages

| Plan | Reply within |
|---|---|
| free | a week |
| team | a day |

This line is long enough that somebody wrapped it in the middle of
a sentence, as editors do.

```json
{"queue": "billing"}

```

Answer like this:
{
  "queue": "billing",
  "why": "An invoice. Nothing else."
}

<!-- keep -->
Never give legal advice.

Ever.
<!-- /keep -->

丁寧に答える。短く答える。
Ticket: {ticket}"""


def texts(outline):
    return [outline.seed[name][start:end] for name, start, end, _ in outline.blocks]


def without(prompt, *starts):
    outline = PromptOutline.of({"prompt": prompt})
    gone = [n for n, text in enumerate(texts(outline)) if text.startswith(starts)]
    assert len(gone) == len(starts)
    return outline.without(gone)["prompt"]


def test_what_makes_sense_only_whole_is_one_block():
    assert texts(PromptOutline.of({"prompt": GUIDE})) == [
        "# Role",
        'You sort tickets, e.g. Refunds or "Help. Now!" notes.',
        "Be kind.",
        "## Queues",
        "Choose one of these:",
        "- billing: invoices.",
        "It cannot see databases.",
        '"Where is my invoice?" -> billing',
        "- technical: outages",
        "| Plan | Reply within |\n|---|---|",
        "| free | a week |",
        "| team | a day |",
        "This line is long enough that somebody wrapped it in the middle of\n"
        "a sentence, as editors do.",
        '```json\n{"queue": "billing"}\n\n```',
        "Answer like this:",
        '{\n  "queue": "billing",\n  "why": "An invoice. Nothing else."\n}',
        "<!-- keep -->\nNever give legal advice.\n\nEver.\n<!-- /keep -->",
        "丁寧に答える。",
        "短く答える。",
        "Ticket: {ticket}",
    ]


def test_variables_kept_passages_and_markup_are_protected():
    prompt = "<rules>\nBe kind.\n{% if vip %}\nBe quick.\n{% endif %}\n</rules>\nHi {{ name }}."
    for text, protected in ((prompt, [2, 4, 6]), (GUIDE, [16, 19])):
        blocks = PromptOutline.of({"prompt": text}).blocks
        assert [n for n, block in enumerate(blocks) if block.is_protected] == protected


@pytest.mark.parametrize("first", [0, 3, 4, 5, 9, 14])
def test_a_block_goes_only_with_what_is_under_it(first):
    outline = PromptOutline.of({"prompt": GUIDE})
    alone, under = Range(first, first + 1), range(first + 1, outline.ends[first])
    assert under and not outline.removable(alone, set(under[1:]))
    assert outline.removable(alone, set(under)) == [first]


@pytest.mark.parametrize(
    ("prompt", "gone", "left"),
    [
        ("One. Two. Three.", ["Two"], "One. Three."),
        ("One. Two.\nThree.", ["One"], "Two.\nThree."),
        ("One. Two.\nThree.", ["Two"], "One.\nThree."),
        ("One.\n\nTwo.\n\nThree.\n", ["Two"], "One.\n\nThree.\n"),
        ("One.\nTwo.\n\nThree.", ["Two"], "One.\n\nThree."),
        ("- One\n  - Two\n  - Three\n- Four", ["- Two"], "- One\n  - Three\n- Four"),
        ("- One\n  - Two\n- Four", ["- Two"], "- One\n- Four"),
        ("One.\r\nTwo.\r\n\r\nThree.\r\n", ["Two"], "One.\r\n\r\nThree.\r\n"),
        ("One.\n\nTwo.", ["Two"], "One."),
    ],
)
def test_what_is_left_keeps_its_layout(prompt, gone, left):
    assert without(prompt, *gone) == left


@pytest.mark.parametrize("seed", range(30))
def test_any_text_is_kept_byte_for_byte_and_halves_down_to_its_blocks(seed):
    rng = random.Random(seed)
    lines = rng.choices([*GUIDE.split("\n"), "\t odd  ", " ", "```", "A. PIN", "{"], k=40)
    prompt = rng.choice(["\n", "\r\n"]).join(lines)
    outline = PromptOutline.of({"prompt": prompt})
    assert outline.without([]) == {"prompt": prompt}
    parts, singles = [Range(0, len(outline.blocks))], []
    while parts:
        part = parts.pop()
        if part.stop - part.first == 1:
            singles.append(part.first)
        else:
            parts += outline.halves(part)
    assert sorted(singles) == list(range(len(outline.blocks)))
    gone = {n for n in singles if rng.random() < 0.5}
    left = [text for n, text in enumerate(texts(outline)) if n not in gone]
    assert "".join(outline.without(gone)["prompt"].split()) == "".join("".join(left).split())


@pytest.mark.parametrize(
    "blocks",
    [
        ['<rule id="1">Be kind. Be quick.</rule>', "Thanks."],
        ["Input: It broke. Help!\nIt still does.\nAnswer: bug", "**Q:** Why?\n**A:** Because."],
    ],
)
def test_an_element_or_a_worked_example_is_one_block(blocks):
    assert texts(PromptOutline.of({"prompt": "\n".join(blocks)})) == blocks


def test_sentences_end_as_their_script_ends_them():
    blocks = ["विनम्र रहें।", "धन्यवाद।", "كيف حالك؟", "شکریہ۔"]
    assert texts(PromptOutline.of({"prompt": " ".join(blocks)})) == blocks


def tagged(rng, depth=0):
    lines = rng.choices(["# Title", "One. Two.", "List:", "- item", "  More.", "", "{x}"], k=2)
    for _ in range(rng.randrange(3) if depth < 3 else 0):
        name, gaps = rng.choice("ab"), rng.choices(["\n", "\n", "Text.\n"], k=2)
        element = f"<{name}>{gaps[0]}{tagged(rng, depth + 1)}\n{gaps[1].strip()}</{name}>"
        lines.insert(rng.randrange(len(lines) + 1), element)
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(60))
def test_no_removal_leaves_half_of_a_tag(seed):
    rng = random.Random(seed)
    outline = PromptOutline.of({"prompt": f"Hello.\n{tagged(rng)}"})
    parts, removed = [Range(0, len(outline.blocks))], set()
    while parts:
        part = parts.pop(rng.randrange(len(parts)))
        gone = {*removed, *outline.removable(part, removed)}
        ElementTree.fromstring(f"<all>{outline.without(gone)['prompt']}</all>")
        if rng.random() < 0.3:
            removed = gone
        elif part.stop - part.first > 1:
            parts += outline.halves(part)


def test_lines_after_an_input_with_no_answer_stay_apart():
    blocks = ["Input: a ticket.", *(f"Rule {n} is a line of some length." for n in range(60))]
    assert texts(PromptOutline.of({"prompt": "\n".join(blocks)})) == blocks


@pytest.mark.parametrize("end", ["\r\n", "  \n"])
def test_white_space_at_the_end_of_a_passage_does_not_join_it_to_the_next(end):
    blocks = [f"Q: One?{end}A: Yes.", f"| A | B |{end}|---|---|", "| 1 | 2 |"]
    assert texts(PromptOutline.of({"prompt": end.join(blocks)})) == blocks

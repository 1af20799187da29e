import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashevolve.backend import Reply
from flashevolve.tasks.replies import (
    Edits,
    Keep,
    Reject,
    Repaired,
    Rewrite,
    UnusableReply,
    read_instruction,
    read_repair,
)

BRIEF = "Be brief."
FENCED = f"```\n{BRIEF}\n```"
LABELLED_EXAMPLE = 'Answer in JSON:\n```json\n{"a": 1}\n```\nAdd nothing else.'
BARE_EXAMPLE = "Answer like this:\n```\nlabel\n```\nAdd nothing else."


@pytest.mark.parametrize(
    "text",
    [
        BRIEF,
        FENCED,
        f"\ufeff{FENCED}",
        f"```plaintext\n{BRIEF}\n```",
        f"``` plain text\n{BRIEF}\n```",
        f'```text title="prompt"\n{BRIEF}\n```',
        f"```yaml\n{BRIEF}\n```",
        f"~~~\n{BRIEF}\n~~~",
        f"```\r\n{BRIEF}\r\n```\r\n",
        f"```{BRIEF}```",
        f"```text {BRIEF}```",
        f"New instruction: ```{BRIEF}```",
        f"```{BRIEF}\n```",
        f"```\n{BRIEF}```",
        f"```\n{BRIEF}```\nHope that helps.",
        f"Here it is: ```\n{BRIEF}\n```",
        f"Here is the new instruction:\n\n{BRIEF}",
        f"The answers ran long.\n\n{FENCED}\n\nThis should help.",
        f"I tightened the output format:\n{FENCED}",
        f"You're right, it rambles.\n{FENCED}",
        f"Given the failures, this should do better:\n{FENCED}",
        f"Based on the examples and feedback, here is the new instruction:\n{FENCED}",
        f"After reading the examples, here's what works:\n{FENCED}",
        f"I can't see the data, but try this:\n{FENCED}",
        f"Old:\n```\nRamble.\n```\nNew:\n{FENCED}",
        f"Old:\n```\nRamble. Answer:\n```\nNew:\n{FENCED}",
        f"**Improved prompt**\n{FENCED}\n**Original prompt**\n```\nRamble.\n```",
        f"```old\nRamble.\n```\n```new\n{BRIEF}\n```",
        f"```\nRamble.\n```\n\n{FENCED}",
        f"```\nRamble.\n```\nbecomes\n{FENCED}",
        f"Old:\n```\nRamble.\n```\nNew: {BRIEF}",
        f"{FENCED}\n\nExample output:\n```\nyes\n```",
        f"{FENCED}\n\nSample output of the new prompt:\n```\nyes\n```",
        f'{FENCED}\nIt yields\n```json\n{{"a": 1}}\n```',
        f"<think>Maybe\n```\nRamble.\n```\n</think>\n{FENCED}",
        f"<think>An odd\n```\nfence</think>{BRIEF}",
        f"<THINKING>a</THINKING><think>b</think>{BRIEF}",
        f"hmm\n</think>\n\n{BRIEF}",
        f"hmm</think>{FENCED}",
        f"```\nRamble.\n```\nNo.\n</think>\n{FENCED}",
        f"An odd\n```\nfence\n</think>\n{FENCED}",
    ],
)
def test_finds_the_instruction(text: str) -> None:
    assert read_instruction(Reply(text)) == BRIEF


@pytest.mark.parametrize("fence", ["```", "````", "~~~"])
@pytest.mark.parametrize("around", ["{}", "Here you go:\n\n{}\n\nI added an example."])
@pytest.mark.parametrize(
    "instruction",
    [
        LABELLED_EXAMPLE,
        BARE_EXAMPLE,
        f"{BARE_EXAMPLE}\n{LABELLED_EXAMPLE}\n{BARE_EXAMPLE}",
        "End with a block.\n```\nlabel\n```",
        "Reason in <think> tags.\n</think>\nThen answer.",
        "Wrap code in ``` marks → always \ud800.",
    ],
)
def test_keeps_what_is_inside_the_fence(instruction: str, around: str, fence: str) -> None:
    assert read_instruction(Reply(around.format(f"{fence}\n{instruction}\n{fence}"))) == instruction


@pytest.mark.parametrize(
    "text",
    [
        LABELLED_EXAMPLE,
        BARE_EXAMPLE,
        "You are a grader.\n```\nscore: 3\n```",
        "Reviews get one label. For example:\n```\npositive\n```",
        "Fix the grammar.\nBefore:\n```\nhe go\n```\nAfter:\n```\nhe goes\n```",
        "Put code in ```python``` blocks.",
        "Reason between <think> and </think>, then answer.",
        "Answer after the </think> tag.",
        "As an AI tutor, you explain each step.",
        "If unsure, say I cannot tell.",
        "Instructions:\n1. Be brief.",
    ],
)
def test_an_unfenced_prompt_is_taken_whole(text: str) -> None:
    assert read_instruction(Reply(text)) == text


def test_an_indented_block_loses_only_the_fences_indent() -> None:
    assert read_instruction(Reply("1. Try:\n   ```\n   a\n     b\n   ```")) == "a\n  b"


@pytest.mark.parametrize(
    "reply",
    [
        Reply("<think>hmm, maybe"),
        Reply("Let me see.\n<think>hmm, maybe"),
        Reply(f"<think>{FENCED}"),
        Reply("```\nBe bri"),
        Reply(f"````\n{BARE_EXAMPLE}"),
        Reply(f"```\n{LABELLED_EXAMPLE}"),
        Reply(f"```\n{BARE_EXAMPLE}"),
        Reply("Old:\n```\nRamble.\n```\nNew:\n```\nBe bri"),
        Reply(FENCED, "length"),
        Reply("", "length"),
    ],
)
def test_a_cut_off_reply_names_the_fix(reply: Reply) -> None:
    with pytest.raises(UnusableReply, match="raise the reflection model's token limit") as caught:
        read_instruction(reply)
    assert not caught.value.fatal


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Reply(" \n", note="content was null"), "empty.*content was null"),
        (Reply("", "length", note="all spent on reasoning"), "all spent on reasoning"),
        (Reply("<think>hmm</think>"), "empty but for reasoning"),
        (Reply("```text\n\n```"), "no instruction"),
        (Reply("", "refusal", note="content filter"), "refused.*content filter"),
        (Reply("I'm sorry, but I can't help with that."), "refused"),
        (Reply("I cannot assist with this request."), "refused"),
    ],
)
def test_an_empty_reply_gives_its_cause(reply: Reply, reason: str, compact: bool) -> None:
    with pytest.raises(UnusableReply, match=reason):
        read_instruction(reply, compact=compact)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Reply("Be brief. Say yes! And th", "length"), "Be brief. Say yes!"),
        (Reply("Be brief. Use a label, e.g. pos", "length"), BRIEF),
        (Reply("Be brief.\n2. Then", "length"), BRIEF),
        (Reply('Say "yes" or "no." Then', "length"), 'Say "yes" or "no."'),
        (Reply('New instruction: "Be brief. And th', "length"), BRIEF),
        (Reply("```\nBe brief. And th", "length"), BRIEF),
        (Reply("```\nBe brief\n```\nThis wi", "length"), "Be brief"),
        (Reply("Be brief"), "Be brief"),
        (Reply("**New instruction:** Be brief."), BRIEF),
        (Reply("Sure! Here is a better one:\n\n“Be brief.”"), BRIEF),
        (Reply('"Be brief." This should help.'), BRIEF),
        (Reply("'Don't ramble.'"), "Don't ramble."),
        (Reply('"Say "yes" or "no"."'), 'Say "yes" or "no".'),
        (Reply('"yes" or "no"'), '"yes" or "no"'),
    ],
)
def test_compact_replies(reply: Reply, expected: str) -> None:
    assert read_instruction(reply, compact=True) == expected


@pytest.mark.parametrize("text", ["Say whether the", "1. Say wh", "<think>Hmm. Maybe"])
def test_a_compact_reply_needs_one_full_sentence(text: str) -> None:
    with pytest.raises(UnusableReply, match="token limit"):
        read_instruction(Reply(text, "length"), compact=True)


@pytest.mark.parametrize(("word", "verdict"), [("KEEP", Keep()), ("DISCARD", Reject())])
@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "**{}**.",
        "`{}`",
        "```\n{}\n```",
        "Verdict: {}",
        "<think>KEEP or DISCARD?</think>{}",
        "{} - the pool changed elsewhere.",
        "{} because the pool changed elsewhere.",
        "{}\n\nI weighed whether to keep or discard it.",
        "{}\n\n" + "A long explanation. " * 50,
        "The pool changed elsewhere, so {}.",
        "The pool changed elsewhere.\n\nFinal answer: {}",
        "I would {} it.",
    ],
)
def test_verdicts(form: str, word: str, verdict: Repaired) -> None:
    assert read_repair(Reply(form.format(word))) == verdict


@pytest.mark.parametrize(
    "text",
    [
        "Keep answers short.",
        "Keep it short.",
        "KEEP ANSWERS SHORT.",
        "Discard irrelevant details, then answer.",
        "Reply KEEP if the mail matters, else DISCARD.",
        "Find the date. Keep it. Drop the rest.",
        "Label each mail with one of:\nKEEP\nDISCARD",
    ],
)
@pytest.mark.parametrize("form", ["{}", "```\n{}\n```"])
def test_a_prompt_that_holds_a_verdict_word_is_a_rewrite(form: str, text: str) -> None:
    assert read_repair(Reply(form.format(text))) == Rewrite(text)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Reply("keep"), Keep()),
        (Reply("KEEP. It still app", "length"), Keep()),
        (Reply("```add\na\n\n b \n```"), Edits(("a", " b"), ())),
        (Reply("**Add**\n```\na\n```\nLines to remove:\n```\nc\n```"), Edits(("a",), ("c",))),
        (Reply("```remove\nc\n```"), Edits((), ("c",))),
        (Reply("KEEP, with:\n```ADD\na\n```\nand\n```remove\nc\n```"), Edits(("a",), ("c",))),
        (Reply("```add\na\n```\n```remove\n```\n```add\nb\n```"), Edits(("a", "b"), ())),
        (Reply("```add\n```"), Edits((), ())),
    ],
)
def test_repairs(reply: Reply, expected: Repaired) -> None:
    assert read_repair(reply) == expected


@pytest.mark.parametrize(
    "reply",
    [Reply("```add\na"), Reply("```add\na\n```", "length"), Reply("Keep it", "length"), Reply("")],
)
def test_unusable_repairs(reply: Reply) -> None:
    with pytest.raises(UnusableReply):
        read_repair(reply)


def test_a_compact_repair_keeps_its_complete_sentences() -> None:
    assert read_repair(Reply("Be brief. And", "length"), compact=True) == Rewrite(BRIEF)


PIECES = ["```", "````", "~~~", "\n", "\r\n", " ", "<think>", "</think>", "add", "New:", "KEEP"]
PIECES += ["Old:", "json", "Example:", '"', ".", "\n```\n", "\ud800", "I cannot"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=25).map("".join)
REPLIES = st.builds(Reply, TEXTS, st.sampled_from(["stop", "length", "refusal"]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(REPLIES, st.booleans())
def test_any_reply_is_read_or_unusable(reply: Reply, compact: bool) -> None:
    with contextlib.suppress(UnusableReply):
        instruction = read_instruction(reply, compact=compact)
        assert instruction == instruction.strip() != ""
    with contextlib.suppress(UnusableReply):
        assert isinstance(read_repair(reply, compact=compact), Repaired)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TEXTS.filter(str.strip), st.sampled_from("`~"), st.sampled_from(["", "plaintext"]))
def test_any_text_survives_a_long_enough_fence(text: str, mark: str, label: str) -> None:
    fence = mark * (text.count(mark) + 3)
    reply = Reply(f"{fence}{label}\n{text}\n{fence}")
    assert read_instruction(reply) == text.replace("\r\n", "\n").strip()


@pytest.mark.parametrize(
    "unit",
    ["`", " ", "\n", "a", ". ", "1.\n", '"', "```\n", "```a\n", "```\na:\n", "<think></think>"],
)
def test_a_model_stuck_in_a_loop_is_read_quickly(unit: str) -> None:
    started = time.process_time()
    for opening in ("a", "```"):
        with contextlib.suppress(UnusableReply):
            read_repair(
                Reply(opening + unit * (100_000 // len(unit)) + "x", "length"), compact=True
            )
    assert time.process_time() - started < 5  # quadratic work would take minutes

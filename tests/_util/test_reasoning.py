import pytest

from flashevolve._util.markup import separate_reasoning, without_reasoning

HARMONY = "<|channel|>analysis<|message|>Maybe A.<|end|><|start|>assistant<|channel|>final"


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Maybe A.</think>B",
        "\ufeff\n<THINKING>Maybe A.</THINKING>\n\nB\n",
        "[THINK]Maybe\n```\nA\n```\n[/THINK]B",
        "<think>A</think> <reasoning>A</reasoning> B",
        "◁think▷Maybe A.◁/think▷B",
        "Maybe A.\n</think>\n\nB",
        "A draft:\n```\nA\n</think>\nB",
        "I must end with `</think>`. A?[/THINK]B",
        "B\n<think>Or A?</think>",
        "B <think>Or A?</think>",
        f"{HARMONY}<|message|>B<|return|>",
        f"{HARMONY} <|constrain|>json<|message|>B",
        "Maybe A.<|end|><|start|>assistant<|channel|>final<|message|>B",
        "analysisMaybe A.assistantfinalB",
    ],
)
def test_every_form_of_reasoning_is_dropped(reply):
    assert separate_reasoning(reply) == ("B", False)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>hmm, maybe", ""),
        ("[THINK]hmm", ""),
        ("<|channel|>analysis<|message|>hmm", ""),
        ("analysisWe need to", ""),
        ("Let me see.\n<thinking> it may be A", "Let me see."),
    ],
)
def test_an_unclosed_block_is_dropped_and_reported(reply, answer):
    assert separate_reasoning(reply) == (answer, True)


@pytest.mark.parametrize(
    "reply",
    [
        "  plain, with its spaces \n",
        '```json\n{"final_answer": "use <think> tags"}\n```',
        '{"final_answer": "Close with </think> Then answer"}',
        "```python\ntext = text.split('x')\n# </think>\n```",
        "New prompt:\n````\nWrite:\n```\n<think>\nsteps\n</think>\n```\n````",
        "```\nWrite:\n```xml\n<a/>\n```\n<think>\nsteps\n</think>\n```",
        "Reason inside <think> and </think> tags, then answer.",
        "Reason in <thinking>...</thinking>, then answer.",
        "Open with <think>",
        "analysis of the data shows a rise",
    ],
)
def test_a_tag_that_is_only_talked_about_stays(reply):
    assert without_reasoning(reply) == reply


def test_a_fenced_answer_keeps_its_tags_after_real_reasoning():
    answer = "```\nUse\n<think>\nx\n</think>\n```"
    assert without_reasoning(f"Hmm.</think>{answer}") == answer
    assert without_reasoning("An odd\n```\nfence\n</think>\n```\nB\n```") == "```\nB\n```"
    assert without_reasoning(f"<think>Hmm.</think>\n{answer}") == answer

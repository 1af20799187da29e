"""The one reader of fences. The corpus of replies tests it through `read_instruction` too."""

import pytest

from flashevolve._util.markup import fenced_blocks, unfence

DOCSTRING = 'HELP = """\n```json\n{}\n```\n"""'


@pytest.mark.parametrize(
    ("reply", "texts"),
    [
        ("```\na\n```\nor\n~~~py\nb\n~~~", ["a", "b"]),
        (f"```python\n{DOCSTRING}\n```", [DOCSTRING]),
        ("````\n```\na\n````", ["```\na"]),
        ("```python\ndef f():\n    ```\n```", ["def f():\n    ```"]),
        ("1. Try\n   ```\n   a\n     b\n   ```", ["a\n  b"]),
        ("Here it is: ```text\na\n```", ["a"]),
        ("</think>```\na\n```", ["a"]),
        ("```\na\nb```\nDone.", ["a\nb"]),
        ("```\na\n    ```\nDone.", ["a"]),
        ("Use ```a``` here.", ["a"]),
        ("Put it in ``` fences.", []),
    ],
)
def test_blocks_are_found_with_their_spans(reply, texts):
    blocks = fenced_blocks(reply)
    assert [(block.text, block.closed) for block in blocks] == [(text, True) for text in texts]
    for block in blocks:
        span = reply[block.start : block.end].strip()
        assert span[:3] == span[-3:] in ("```", "~~~")


def test_a_block_that_is_cut_off_is_not_closed():
    assert [block.closed for block in fenced_blocks("```\na\n```\n```py\nb")] == [True, False]


def test_a_pasted_file_loses_its_fences_and_keeps_its_line_numbers():
    assert unfence("```csv\na,b\n```\n") == "\na,b\n"
    assert unfence("a,b\n```") == "a,b\n```"

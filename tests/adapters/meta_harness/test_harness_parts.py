"""The pieces that need no sandbox."""

import ast

import pytest
from harnesses import LEARNER, call

from flashevolve import Reply
from flashevolve.adapters.meta_harness import export, tools
from flashevolve.adapters.meta_harness.api import completed, seeds_in_files
from flashevolve.adapters.meta_harness.candidates import Copying
from flashevolve.adapters.meta_harness.evaluation import HarnessRows, Tracer
from flashevolve.adapters.meta_harness.sandbox import Prediction
from flashevolve.adapters.meta_harness.tools import tool_calls
from flashevolve.data import Label
from flashevolve.errors import ConfigError

FENCED = f'{LEARNER}EXAMPLE = """\n```\n{{"tool": "finish"}}\n```\n"""\n'
STRIPPER = f"{LEARNER}TAGS = '<think>', '</think>'\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I will look.\n```json\n{'tool': 'list',}\n```\nThanks", [("list", None)]),
        ('[{"tool": "list"}, {"tool": "finish"}]', [("list", None), ("finish", None)]),
        (f"<think>{call('finish')}</think>{call('try', LEARNER)}", [("try", LEARNER)]),
        (f"hmm {call('finish')}</think>\n{call('list')}", [("list", None)]),
        (f"<think>{call('finish')}", []),
        (f"<thinking>{call('submit', LEARNER)}</thinking>{call('list')}", [("list", None)]),
        (f"[THINK]{call('submit', LEARNER)}[/THINK]{call('list')}", [("list", None)]),
        (f"analysisDo {call('finish')}So.assistantfinal{call('list')}", [("list", None)]),
        (call("submit", STRIPPER), [("submit", STRIPPER)]),
        (call("submit", LEARNER).replace("\n", "\r\n"), [("submit", LEARNER)]),
        (f"{call('try')}````py\n{FENCED}````", [("try", FENCED)]),
        (f"Here it is:\n```\n{LEARNER}```", [("submit", LEARNER)]),
        (f"It was:\n```python\n{LEARNER}```\n{call('list')}", [("list", None)]),
        (f"{call('submit')}```python\n{LEARNER}", [("submit", None)]),
        ('{"tool": "try", "arguments": {"source": "x"}}', [("try", "x")]),
    ],
    ids=lambda value: "",
)
def test_tool_calls_are_read_however_they_are_wrapped(text, expected):
    assert [(each["tool"], each.get("source")) for each in tool_calls(Reply(text))] == expected


def test_a_cut_off_reply_keeps_only_its_whole_calls():
    text = f'{call("submit", LEARNER)}{{"tool": "submit", "source": "class Half'
    assert [each["source"] for each in tool_calls(Reply(text, "length"))] == [LEARNER]


def test_a_search_is_literal_and_bounded():
    files = {"a": "a" * 1_000_000 + "!", "b": "İİİ then (a+)+$ and Needle"}
    assert tools.search_tree(files, "(a+)+$|needle", 500).startswith("b at offset 9: ")
    assert len(tools.search_tree(files, "a", 500)) < 600
    assert "1000000 matches" in tools.search_tree(files, "a", 5000)


def test_a_long_file_is_read_in_pages():
    assert tools.page("abcdef", 0, 4) == 'abcd\n[2 more characters: use "offset": 4]'
    assert tools.page("abcdef", 4, 4) == "ef"


def test_traces_write_a_shared_opening_once():
    tracer, opening = Tracer(), "example " * 1000
    first, second = (tracer.steps(Prediction([(opening + text, "ok")])) for text in ("cat", "dog"))
    assert opening in first
    assert second == "prompt 1: [8,000 characters as above]dog\nreply 1: ok\n"


ITCH = "I have a rash on both arms, and it itches at night."
TASK = HarnessRows(
    train=[{"input": "It hurts when I pass water.", "answer": "urinary tract infection"}],
    val=[
        {"input": ITCH, "answer": "contact dermatitis"},
        {"input": "It burns.", "answer": "urinary tract infection"},
    ],
    metric=Label(["contact dermatitis", "urinary tract infection"]),
)


@pytest.mark.parametrize(
    ("source", "quoted"),
    [
        (f"KNOWN = {{{ITCH!r}: 1}}", "the input of validation row 0"),
        ("X = ('A RASH on both arms '\n     'and\\nit itches')", "the input of validation row 0"),
        ("return 'Contact_Dermatitis'", "the answer of validation row 0"),
        ("return 'urinary tract infection' if 'rash' in text else ''", None),
    ],
)
def test_a_quotation_of_validation_rows_is_noticed(source, quoted):
    complaint = Copying(TASK, []).complaint(source)
    assert quoted in complaint if quoted else complaint is None


def test_what_the_instruction_says_is_no_secret():
    assert Copying(TASK, ["Is it contact dermatitis?"]).complaint("'contact dermatitis'") is None


def test_only_the_training_rows_labels_join_the_instruction():
    assert completed("Say.", TASK) == "Say.\nReply with just one of: urinary tract infection."


@pytest.mark.parametrize(
    "source",
    [LEARNER, FENCED, "'''\"\"\"", "x = 1 \\", "'\ud800'\r\n", "# \x1b[2J\u202e", "a'", ""],
    ids=lambda value: "",
)
def test_an_export_holds_any_source_exactly_and_hides_nothing(source):
    literal = export._literal(source)
    assert ast.literal_eval(literal) == source
    assert literal.replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_seed_file_reads_alike_however_it_was_saved(encoding, tmp_path):
    (file := tmp_path / "mine.py").write_text(LEARNER, encoding, newline="\r\n")
    assert seeds_in_files([file]) == {"mine": LEARNER}


def test_a_missing_seed_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"no file .*absent\.py"):
        seeds_in_files([tmp_path / "absent.py"])


def test_a_pasted_harness_loses_its_fence_and_an_empty_file_is_refused(tmp_path):
    (file := tmp_path / "mine.py").write_text(f"```python\n{LEARNER}```\n")
    assert seeds_in_files([str(file)])["mine"].strip() == LEARNER.strip()
    file.write_text("\n")
    with pytest.raises(ConfigError, match=r"mine\.py is empty"):
        seeds_in_files([str(file)])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_harness_saved_on_windows_is_read(encoding, tmp_path, recwarn):
    (file := tmp_path / "mine.py").write_text(f"{LEARNER}# café\n", encoding, newline="\r\n")
    assert seeds_in_files([str(file)])["mine"] == f"{LEARNER}# café\n"
    assert len(recwarn) == (encoding == "cp1252")
    file.write_text("# хороший фильм\n", "cp1251")
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        seeds_in_files([str(file)])


def test_a_harness_may_declare_its_encoding(tmp_path, recwarn):
    (file := tmp_path / "mine.py").write_text(f"# coding: cp1252\n{LEARNER}# café\n", "cp1252")
    assert seeds_in_files([str(file)])["mine"].endswith("# café\n")

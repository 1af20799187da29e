"""The user's prompt comes from a file, and the winner goes back as a file and a diff."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import quiz

import flashevolve as fe

RUN = "optimize quiz.csv --model openai/m --run-dir run --search paper --max-metric-calls 70"

pytestmark = pytest.mark.usefixtures("few_topics")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    "content", [b"Answer the question.\n", b"\xef\xbb\xbfAnswer the\r\nquestion.\r\n", b"Answer."]
)
def test_the_diff_turns_the_users_file_into_the_winner(run, content):
    Path("my prompt.md").write_bytes(content)
    result = run(RUN, "--prompt-file", "my prompt.md")
    assert result["files"] == ["run/best.md", "run/best.diff"]
    assert Path("my prompt.md").read_bytes() == content
    written = Path("run/best.md").read_bytes()
    assert written.decode("utf-8-sig").replace("\r\n", "\n").strip() == result["best"]
    assert (written[:3], written.endswith(b"\n")) == (content[:3], content.endswith(b"\n"))
    subprocess.run(["git", "apply", "--whitespace=nowarn", "run/best.diff"], check=True)
    assert Path("my prompt.md").read_bytes() == written


def test_nothing_of_the_users_is_overwritten_unasked(run, text):
    Path("prompt.md").write_text("Answer the question.\n")
    run(f"{RUN} --prompt-file prompt.md")
    first = Path("run/best.md").read_text()
    Path("run/best.diff").write_text("my notes")
    out, err = text("resume run --max-metric-calls 160")
    assert Path("run/best.md").read_text() != first and "run/best.md" in out
    assert Path("run/best.diff").read_text() == "my notes" and "best.diff was not written" in err
    assert "--overwrite" in run("export run -o prompt.md", status=2)["error"]
    assert Path("prompt.md").read_text() == "Answer the question.\n"
    run("export run -o prompt.md --overwrite")
    assert Path("prompt.md").read_text() == Path("run/best.md").read_text()


def test_mistakes_are_refused_before_any_call(run, server):
    Path("prod").write_text("Help {customer}.")
    Path("empty.md").write_text("\n")
    Path("word.docx").write_bytes(b"PK\x03\x04")
    for flags, message in [
        ("--prompt prod", "--prompt-file prod"),
        ("--prompt elsewhere/prod.md", "--prompt-file"),
        ("--prompt-file prod", "{customer}"),
        ("--prompt-file missing.md", "missing.md"),
        ("--prompt-file empty.md", "is empty"),
        ("--prompt-file word.docx", "not plain text"),
        ("--prompt-file prod --prompt Hi", "not both"),
        ("--judge-model openai/j", "--rubric-file"),
        ("--algorithm ace", "unrecognized arguments: --search"),
    ]:
        assert message in run(f"{RUN} {flags}", status=2)["error"], flags
    assert not server.requests


def test_a_seed_over_the_size_cap_is_named_before_spending(text):
    _, err = text(f"{RUN} --max-prompt-tokens 2 --dry-run")
    assert "warning: the seed is over max_prompt_tokens: it has about 5 tokens" in err


def test_a_cap_on_cost_is_explained_in_dollars(run):
    line = f"{RUN} --max-cost 0.0003 --price 1,1"
    assert "raise it to 800 tokens and $0.0008" in run(line, status=2)["error"]
    few = quiz.write(Path("few.csv"), quiz.rows("val", 20))  # too few to be priced first
    detail = run(f"{line} --val {few}")["detail"]
    assert re.search(r"about \$0\.0000\d+, and \$0 is left", detail)


def test_a_run_continues_from_an_earlier_winner_on_new_data(run, text, server):
    Path("prompt.md").write_text("Answer the question.\n")
    first = run(f"{RUN} --prompt-file prompt.md --temperature 0.3 --metric exact --seed 4")
    quiz.write(Path("more.csv"), [row for row in quiz.rows("all", 300) if row["answer"] < "a08"])
    planned = run("optimize more.csv --from run --dry-run")
    assert (planned["request"][0]["content"], planned["metric"]) == (first["best"], "exact")
    searched = {
        each.body["messages"][-1]["content"] for each in server.requests[: first["model_calls"]]
    }
    # Another seed makes other splits, which must not hold out what the winner has seen.
    _, err = text("optimize more.csv --from run --seed 5 --run-dir next --max-metric-calls 70")
    assert "will be trained on and not held out" in err
    assert not searched & {row["input"] for row in fe.Job.load("next").notes["test"]}
    assert (server.requests[-1].body["model"], server.requests[-1].body["temperature"]) == (
        "m",
        0.3,
    )
    assert "a/prompt.md" in Path("next/best.diff").read_text()
    assert "no other prompt" in run("optimize more.csv --from run --prompt Hi", status=2)["error"]

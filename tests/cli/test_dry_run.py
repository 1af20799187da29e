"""What a user learns before spending: from --dry-run, and from a run's first call."""

import re
from pathlib import Path

import pytest
import quiz

DRY = "optimize --dry-run quiz.csv"


def test_a_dry_run_sends_and_writes_nothing(text, server, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    Path("marks.py").write_text("def f(*_): open('called', 'w')")
    before = set(Path().rglob("*"))
    out, _ = text(f"{DRY} --metric marks.py:f --run-dir run")
    assert "--input input --answer answer (guessed)" in out
    sizes = re.search(r"(\d+) training, (\d+) validation, (\d+) held out", out).groups()
    assert sum(map(int, sizes)) == 60 and "How its reply will be scored" in out
    assert quiz.SEED in out and "question all-" in out and f"The seed takes {sizes[1]} " in out
    assert set(Path().rglob("*")) == before and not server.requests


def test_the_request_is_one_that_a_real_run_sends(run, server):
    flags = "--model openai/m --input input --prompt Think --max-metric-calls 18"
    request = run(f"{DRY} {flags}")["request"]
    assert not server.requests
    run(f"optimize quiz.csv {flags}")
    assert request in [each.body["messages"] for each in server.requests]


def test_rows_holds_every_row_as_read(run):
    Path("q.csv").write_text("id;text;label\n1;007;NA\n2;b;\n3;c;x\n4;d;y\n")
    shown = run("optimize q.csv --dry-run")
    assert [(row["columns"]["id"], row["input"], row["answer"]) for row in shown["rows"]] == [
        ("1", "007", "NA"), ("2", "b", ""), ("3", "c", "x"), ("4", "d", "y"),
    ]  # fmt: skip
    assert "left out 1 of 4 rows" in shown["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "proposals"),
    [
        # The seed takes 18 calls, and a proposal 3 + 3 + 18 / 3.
        ("--max-metric-calls 618", 50),
        ("--max-metric-calls 618 --minutes 1", 50),
        ("--max-metric-calls 18", 0),
        ("--minutes 1", None),
        # A call takes 212 + 100 tokens, and a reflection 1,500 + 400. For the 18 held-out rows,
        # 45 calls are kept back.
        (f"--max-tokens {(18 + 45) * 312 + 40 * (12 * 312 + 1900)} --max-metric-calls 618", 40),
        (f"--price 0,1000000 --max-cost {(18 + 45) * 100 + 30 * (12 * 100 + 400)}", 30),
        ("--price 0,0 --max-cost 1", None),
    ],
)
def test_the_estimate(run, flags, proposals):
    shown = run(f"{DRY} --model openai/m --staleness sync {flags}")
    assert shown["estimate"]["proposals"] == proposals


def test_the_low_estimate_is_what_a_run_of_good_proposals_makes(run):
    flags = "--model openai/m --staleness sync --max-metric-calls 138"
    expected = run(f"{DRY} {flags}")["estimate"]
    assert (expected["low"], expected["high"]) == (5, 20)
    assert run(f"optimize quiz.csv {flags}")["proposals"] == 5


def test_a_dry_run_refuses_what_a_real_one_would(run):
    assert "cannot score the seed" in run(f"{DRY} --max-metric-calls 3", status=2)["error"]
    assert "PROVIDER/NAME" in run(f"{DRY} --reflection-model nonesuch", status=2)["error"]


@pytest.mark.parametrize(("status", "fix"), [(401, "Check the key"), (404, "Check the model's")])
def test_a_wrong_key_or_name_is_reported_once_and_not_retried(text, server, status, fix):
    server.handler = lambda _: (status, "no")
    out, err = text("optimize quiz.csv --model openai/m --concurrency 1", status=1)
    assert (out + err).count(fix) == 1 and fix in err.splitlines()[-1]
    assert len(server.requests) == 1


def test_the_estimate_counts_trimming_and_not_the_rare_sifting(run):
    assert "a reflection's edits" in run(f"{DRY} --model openai/m")["estimate"]["basis"]
    basis = run(f"{DRY} --search paper --model openai/m --max-metric-calls 618")["estimate"][
        "basis"
    ]
    # 3 + 3 on the minibatch, half of trimming's 12, and 4 as its share of a group's 18 rows.
    assert "about 16 if it passes" in basis

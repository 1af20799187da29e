"""`--algorithm ace`, and how the other commands show its runs."""

import csv
import io
import json
from pathlib import Path

import ace_school
import loopback
import pytest

from flashevolve.adapters.ace import Playbook
from flashevolve.cli import main

DATA = "optimize rows.jsonl --algorithm ace --metric exact --model openai/m"
OPTIMIZE = f"{DATA} --run-dir run"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ace_school.rows(40)))
    model = ace_school.model()
    with loopback.serve(lambda body: (200, loopback.completion(model(body["messages"])))) as served:
        monkeypatch.setenv("OPENAI_BASE_URL", served.url)
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        yield served


@pytest.fixture
def text(capsys):
    def command(line, status=0):
        code = main(line.split())
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return command


@pytest.fixture
def run(text):
    return lambda line: json.loads(text(f"{line} --json"))


def test_a_run_from_start_to_export(text, run):
    said = text(OPTIMIZE)
    assert said.startswith("Ship it.")
    assert "Best playbook, as a diff against the seed:" in said and "\n    +[sai-00001]" in said
    assert "Held out     1.000, seed 0.000, on 8 rows" in said
    assert run("replay run")["agrees"]
    assert "amended, not scored" in text("show run")
    assert "Best playbook," in text("watch run")
    text("export run -o book.txt")
    assert len(Playbook.load("book.txt").bullets) == 4
    history = list(csv.DictReader(io.StringIO(text("export run --history"))))
    assert sum("ADD to STRATEGIES" in row["reason"] for row in history) >= 1
    text("report run")
    assert "amendments" in Path("run/report.html").read_text("utf-8")
    assert run(f"{DATA} --run-dir again --playbook book.txt")["seed_score"] == 1


def test_a_budget_is_extended_and_a_run_is_forked(text, run):
    short = run(f"{OPTIMIZE} --max-metric-calls 30 --staleness full")
    assert (short["stop_reason"], short["metric_calls"] <= 30) == ("max_metric_calls", True)
    assert run("resume run --max-metric-calls 999")["stop_reason"] == "finished"
    forked = run("fork run --staleness sync --run-dir fork")
    assert (forked["best_score"], forked["stop_reason"]) == (1, "finished")


def test_an_online_run_reports_its_online_score(text, run):
    summary = run(f"{OPTIMIZE} --online --window 16")
    assert (summary["seed_score"], summary["best_score"]) == (0, 0.5)
    assert summary["held_out"]["best_score"] == 1
    shown = text("show run")
    assert "Newest playbook," in shown
    assert "Online       0.500 over 32 rows" in shown
    assert text("export run") == text("export run --member newest")
    text("report run")
    assert "Online score" in Path("run/report.html").read_text("utf-8")


@pytest.mark.parametrize(("every", "title"), [(1000, "Newest playbook,"), (8, "Best playbook,")])
def test_a_run_cut_short_offers_its_newest_playbook(text, every, title):
    made = ace_school.job(ace_school.rows(200, topics=200), validate_every=every, max_minutes=0.5)
    simulation, result = ace_school.learn(made)
    simulation.save("run")
    shown = text("show run")
    assert title in shown
    assert ("--member newest" in shown) == (every == 8)
    assert text("export run") == f"{result.playbook.text}\n"
    assert text("export run --member newest") == f"{result.newest.text}\n"
    assert "no member 999" in text("export run --member 999", status=2)
    text("report run")
    page = Path("run/report.html").read_text("utf-8")
    assert ("The new playbook has not been scored" in page) == (every == 1000)
    assert "ADD to STRATEGIES" in page  # what went into a repair


def test_a_huge_playbook_does_not_flood_the_terminal(text):
    book = "## OTHERS\n" + "".join(f"Note number {n} is long enough.\n" for n in range(900))
    ace_school.learn(ace_school.job(ace_school.rows(1), playbook=book))[0].save("run")
    shown = text("show run")
    assert len(shown) < 3000 and "Note number 450 " not in shown


def test_a_dry_run_counts_steps_and_reads_settings_from_a_file(run, text):
    Path("in").mkdir()
    Path("in/book.txt").write_text("## OTHERS\nMind the sign.")
    settings = 'data = "../rows.jsonl"\nalgorithm = "ace"\nplaybook = "book.txt"\nepochs = 2\n'
    Path("in/ace.toml").write_text(f'{settings}lag = 0\nprompts = "full"')
    plan = run("optimize --config in/ace.toml --dry-run")
    assert (plan["estimate"]["proposals"], plan["budget"]["metric_calls"]) == (40, None)
    assert "## OTHERS\n[misc-00001] helpful=0" in plan["request"][0]["content"]
    capped = run("optimize --config in/ace.toml --dry-run --max-metric-calls 60")["estimate"]
    assert (capped["low"], capped["high"]) == (8, 14)
    Path("in/ace.toml").write_text(f'{settings}prompts = "short"')
    assert 'must be "full" or "compact"' in text("optimize --config in/ace.toml", status=2)

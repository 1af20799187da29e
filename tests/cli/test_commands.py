"""The commands, called in this process, against a server on loopback."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import quiz
from loopback import HANG, completion, serve

import flashevolve as fe
from flashevolve.policies import Reflective
from flashevolve.testing import simulate
from flashevolve.testing.simulation import toy_job

OPTIMIZE = "optimize quiz.csv --model openai/m --run-dir run --search paper"
SMALL = f"{OPTIMIZE} --max-metric-calls 70"


def test_optimize_reports_to_a_person(text, few_topics):
    out, err = text("optimize quiz.csv --model openai/m --max-metric-calls 300")
    (folder,) = Path("runs").iterdir()
    assert "Use rule" in out and "Held out" in out and f"{folder}/best.diff" in out
    assert "--input input --answer answer" in err and "more calls for the held-out score" in err


@pytest.mark.parametrize("staleness", ["sync", "full", "guarded", "reflective"])
def test_optimize_with_three_files(run, server, staleness):
    for split, size in (("train", 30), ("val", 10), ("test", 12)):
        quiz.write(Path(f"{split}.jsonl"), quiz.rows(split, size))
    result = run(
        "optimize train.jsonl --val val.jsonl --test test.jsonl --input input --answer answer "
        f"--model openai/m --run-dir run --max-metric-calls 80 --staleness {staleness}"
    )
    held_out = result["held_out"]
    assert result["best_score"] >= result["seed_score"] == 0 and result["proposals"]
    assert quiz.metric_calls(server) - held_out["metric_calls"] <= result["metric_calls"] <= 80
    assert held_out["rows"] == 12
    assert '"question test-' not in json.dumps(run("show run")["items"])
    assert run("replay run")["agrees"]


@pytest.mark.parametrize(
    ("flag", "low", "high", "reason", "field"),
    [
        ("--max-metric-calls", 40, 90, "max_metric_calls", "metric_calls"),
        ("--max-tokens", 250, 1200, "max_tokens", "tokens"),
        ("--max-cost", 0.0025, 0.012, "max_cost", "cost"),
    ],
)
def test_resume_raises_each_budget(run, server, flag, low, high, reason, field):
    server.handler = quiz.answer_slowly
    first = run(f"{OPTIMIZE} --price 10,10 {flag} {low}")
    sent = len(server.requests)
    assert run("resume run")[field] == first[field]
    assert len(server.requests) == sent
    second = run(f"resume run {flag} {high}")
    assert first["stop_reason"] == second["stop_reason"] == reason
    assert second[field] > first[field]
    assert run("replay run")["agrees"]


def test_resume_raises_the_time_limit(run, server, monkeypatch):
    server.handler = lambda body: HANG  # so that only the time can end the run, at any speed
    first = run(f"{OPTIMIZE} --minutes 0.002")
    # A cancelled request may reach the first server late.
    with serve(quiz.answer) as unused, monkeypatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", unused.url)
        assert run("resume run")["seconds"] == first["seconds"]
    assert not unused.requests
    second = run(f"resume run --minutes {first['seconds'] / 60 + 0.002}")
    assert first["stop_reason"] == second["stop_reason"] == "minutes"
    assert second["seconds"] > first["seconds"]
    assert run("replay run")["agrees"]


def test_a_wrong_model_name_can_be_mended(run, server):
    server.handler = lambda body: quiz.answer(body) if body["model"] == "right" else (404, "no")
    failed = run(SMALL, status=1)
    assert failed["stop_reason"] == "error" and "HTTP 404" in failed["error"]
    assert failed["best"] == quiz.SEED
    assert run("resume run --model openai/right")["proposals"]


def test_every_json_report_has_the_same_fields(run):
    assert run(SMALL).keys() == run("optimize missing.csv --model openai/m", status=2).keys()


def test_mistakes_get_one_line(text, run, server):
    Path("file").touch()
    Path("broken.py").write_text("1 / 0")
    for line, message in [
        ("", "watch,runs,events,pause,unpause,cancel,hint,veto,replay"),
        (f"{OPTIMIZE} --frobnicate", "unrecognized"),
        (f"{OPTIMIZE} --input nope", "nope"),
        (f"{OPTIMIZE} --val missing.csv", "missing.csv"),
        (f"{OPTIMIZE} --metric nope", "nope"),
        (f"{OPTIMIZE} --metric broken:f", "ZeroDivisionError"),
        (f"{OPTIMIZE} --staleness nope", "guarded"),
        (f"{OPTIMIZE} --algorithm nope", "gepa"),
        (f"{OPTIMIZE} --reflection-model nonesuch", "PROVIDER/NAME"),
        (f"{OPTIMIZE} --max-metric-calls 1.5", "whole number"),
        (f"{OPTIMIZE} --max-metric-calls 3", "cannot score the seed"),
        (f"{OPTIMIZE} --minutes nan", "above 0"),
        (f"{OPTIMIZE} --max-cost 1", "--price"),
        (f"{OPTIMIZE} --max-cost 1 --price 1,1 --reflection-model openai/x", "--reflection-price"),
        (f"{OPTIMIZE} --price 1", "two numbers"),
        (f"{OPTIMIZE} --price inf,1", "price"),
        *((f"{name} {path}", "not a run folder") for name in ("resume", "show", "replay", "fork")
          for path in ("missing", "file", ".")),
    ]:  # fmt: skip
        out, err = text(line, status=2)
        assert not out and message in err.splitlines()[-1], line
        assert run(line, status=2)["stop_reason"] == "error"
    assert "cannot write" in run(OPTIMIZE.replace("dir run", "dir file"), status=1)["error"]
    assert not server.requests and not Path("run").exists()


def test_another_run_in_the_same_folder_is_refused(run):
    Path("marking.py").write_text("def kind(row, reply): return 0\ndef harsh(row, reply): return 0")
    run(f"{OPTIMIZE} --max-metric-calls 20 --metric marking.py:kind")
    for flags, message in [
        ("--metric marking.py:harsh", "the metric was marking.py:kind"),
        ("--metric marking.py:kind --prompt Other", "seed.prompt"),
        ("--metric marking.py:kind --seed 1", "different run"),
    ]:
        assert message in run(f"{SMALL} {flags}", status=2)["error"]


def test_show(run, text):
    result = run(SMALL)
    shown = run("show run")
    assert shown["status"] == "stopped"
    assert {key: shown[key] for key in result} == result
    past = run("show run --at 0")
    assert (past["status"], past["best"], len(past["members"])) == ("past", quiz.SEED, 1)
    item = next(story["item"] for story in shown["items"] if story["fate"] == "accepted")
    assert run(f"show run --item {item}")["member"] == 1
    assert "accepted" in text("show run")[0]
    story = text(f"show run --item {item}")[0]
    assert all(part in story for part in ("committed as member 1", "reply (stop)", "tokens"))
    for flags in ("--at 99", "--at -1", "--item 9999"):
        assert "there is no" in run(f"show run {flags}", status=2)["error"]


def test_show_names_what_was_repaired_and_says_what_a_gap_is(text, tmp_path):
    simulate(toy_job(staleness=Reflective(max_gap=0), metric_calls=400)).save(tmp_path / "run")
    out, _ = text("show run")
    assert "item  metric calls   tokens" in out and "An item's gap is how many versions" in out
    carried = Counter(re.findall(r"carried into item (\d+)", out))
    for item, repaired in re.findall(r"^ +(\d+) .* repair of (.*?):", out, re.MULTILINE):
        if carried[item] > 1:
            assert repaired == f"{carried.pop(item)} items"
        else:
            assert re.search(rf"^ +{repaired[5:]} .*carried into item {item}$", out, re.MULTILINE)
            del carried[item]
    assert "repair of" in out and not carried


def test_fork(run):
    best = run(SMALL)["best"]
    forked = run("fork run --at 0 --staleness sync --seed 3 --run-dir sync")
    assert forked["seed_score"] == 0 and forked["proposals"]
    assert "--rescore" in run("fork run --model openai/x --run-dir other", status=2)["error"]
    run("fork run --model openai/x --run-dir other --rescore --max-metric-calls 20")
    assert run("show other --at 0")["best"] == best
    assert run("resume sync --max-metric-calls 100")["metric_calls"] > forked["metric_calls"]
    assert run("replay sync")["agrees"] and run("replay other")["agrees"]


def test_replay_tells_a_change_of_code_from_damage(run, text, monkeypatch):
    run(SMALL)
    with monkeypatch.context() as patch:
        patch.setattr("flashevolve.data.Label.__call__", lambda *_: (0.5, "changed"))
        assert "replayed:" in text("replay run", status=1)[1]
        report = run("replay run", status=1)
    assert report["agrees"] is False and report["recorded"] != report["replayed"]
    log = Path("run/events.jsonl")
    log.write_bytes(log.read_bytes().replace(b"no idea", b"no ideA", 1))
    for command in ("replay", "show", "resume", "fork"):
        assert run(f"{command} run", status=1)["error"]


def test_escapes_from_models_and_servers_stay_text(text, run, server):
    nasty = "\x1b[2J\x1b]0;title\x07\r\x9b\u202e"
    server.handler = lambda body: (
        200,
        completion(quiz.model(body["messages"]).replace(" ", f" {nasty} ", 1)),
    )
    printed = [*text(SMALL, "--prompt", f"Hi{nasty}!"), *text("show run --at 0")]
    printed += text("show run --item 0")
    server.handler = lambda _: (403, nasty)
    printed += text("resume run --max-metric-calls 200", status=1)
    assert not set("".join(printed)) & set("\x1b\x07\r\x9b\u202e")
    assert r"Hi\x1b[2J" in "".join(printed)
    assert run("show run --at 0")["best"] == f"Hi{nasty}!"


def test_a_fork_of_a_synchronous_run_can_overlap_its_stages(run, server):
    quiz.write(Path("rows.jsonl"), quiz.rows("train", 60))
    run("optimize rows.jsonl --model openai/m --run-dir old --staleness sync --max-metric-calls 60")
    run("fork old --staleness full --run-dir full --max-metric-calls 200")
    first = [event for event in fe.History("full").events() if event.record == 0]
    assert sum(isinstance(event, fe.events.Started) for event in first) > 1

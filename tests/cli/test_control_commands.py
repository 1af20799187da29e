"""Listing, following and stopping the run of another process."""

import json
import threading
from pathlib import Path

import quiz
import trio
from loopback import HANG
from test_process import OPTIMIZE, answer_only, finished, started

import flashevolve as fe


def test_a_command_is_paused_listed_followed_and_cancelled(server, text, run):
    async def once_the_pause_is_taken(body):
        while not taken.is_set():
            await trio.sleep(0.01)
        return quiz.answer(body)

    server.handler, taken = once_the_pause_is_taken, threading.Event()
    with started(f"{OPTIMIZE} --json") as process:
        quiz.until(lambda: server.requests)
        fe.RunFolder("run").send(fe.events.Stopped("paused"))
        taken.set()
        assert run("pause run")["status"] == "paused"
        summary = json.loads(finished(process, 1))
    assert (summary["stop_reason"], summary["model_calls"]) == ("paused", len(server.requests))
    [listed] = run("runs .")["runs"]
    assert (listed["run_dir"], listed["status"]) == ("run", "paused")
    lines = list(map(json.loads, text("events run --after 1 --follow")[0].splitlines()))
    assert [line["cursor"] for line in lines] == list(range(2, listed["cursor"] + 1))
    assert lines[-1]["written"] == listed["updated"]
    assert lines == run("events run --after 1")["records"]
    assert run("unpause run")["status"] == "waiting"
    assert text("cancel run")[0].startswith("Cancelled")
    assert text("runs .")[0].startswith("cancelled")
    assert "was cancelled" in text("unpause run", status=1)[1]
    fe.replay("run")


def test_a_cancel_reaches_the_held_out_scoring(server, run, few_topics):
    def all_but_held_out(body):
        return HANG if "test-" in body["messages"][-1]["content"] else quiz.answer(body)

    server.handler = all_but_held_out
    quiz.write(Path("test.csv"), quiz.rows("test", 8))
    with started(f"{OPTIMIZE}0 --test test.csv --json") as process:
        quiz.until(lambda: server.hanging)
        assert run("cancel run")["status"] == "cancelled"
        assert json.loads(finished(process, 1))["stop_reason"] == "cancelled"


def test_a_cancelled_eval_does_not_pass_its_gate(server, run):
    answer_only(server, 3)
    with started("eval quiz.csv --model openai/m --prompt Go. --run-dir run --min-score 0") as gate:
        quiz.until(lambda: server.hanging)
        run("cancel run")
        assert "Passed" not in finished(gate, 3)


def test_a_wrong_folder_or_cursor_is_refused(text):
    for command in ("runs", "events", "pause", "unpause", "cancel"):
        assert "folder" in text(f"{command} missing", status=2)[1]
    assert not Path("missing").exists()
    text(OPTIMIZE)
    assert "cursors go from" in text("events run --after 100000", status=2)[1]

"""The shipped examples, as processes."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import quiz
from loopback import HANG, serve

import flashevolve as fe

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_own_workflow_runs_and_replays(tmp_path):
    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)

    assert python(EXAMPLES / "own_workflow.py").startswith("0.50 -> ")
    assert fe.History(tmp_path / "runs/spam").result().best_score > 0.5
    assert "agrees" in python("-m", "flashevolve", "replay", "runs/spam")


def test_the_recorded_run_replays_and_reports_with_no_model(tmp_path):
    def command(*arguments):
        return subprocess.check_output([sys.executable, "-m", "flashevolve", *arguments], text=True)

    run = shutil.copytree(EXAMPLES / "banking/run", tmp_path / "run")
    assert "agree with all" in command("replay", run)
    command("report", run, "--output", tmp_path / "page.html")
    assert "Ship it" in (tmp_path / "page.html").read_text("utf-8")


@contextlib.contextmanager
def service(server, folder):
    """Ends with SIGKILL."""
    command = [sys.executable, EXAMPLES / "service.py", "--model", "openai/m", "--runs", folder]
    env = {**os.environ, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": ""}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def test_the_service_picks_its_jobs_up_after_a_kill(tmp_path):
    def seed_only(body):
        return HANG if "Use rule" in body["messages"][0]["content"] else quiz.answer(body)

    order = {"prompt": quiz.SEED, "train": quiz.rows("train", 30), "val": quiz.rows("val", 20)}
    with serve(seed_only) as server:
        with service(server, tmp_path) as client:
            for bad in (order, [1], {**order, "max_metric_calls": 1}):
                assert client.post("/jobs", json=bad).status_code == 400
            assert client.get("/jobs/none").status_code == 404
            order["max_metric_calls"] = quiz.ENOUGH
            assert client.post("/jobs", json=order, headers={"Origin": "null"}).status_code == 400
            name = client.post("/jobs", json=order).json()["id"]
            with client.stream("GET", f"/jobs/{name}/events") as stream:
                assert json.loads(next(stream.iter_lines()))["event"] == "scored"
            assert client.get(f"/jobs/{name}").json()["stop_reason"] is None
        server.handler = quiz.answer
        with service(server, tmp_path) as client:
            lines = list(map(json.loads, client.get(f"/jobs/{name}/events").iter_lines()))
            status = client.get(f"/jobs/{name}").json()
    assert {"event": "resumed"} in lines
    assert lines[-1]["reason"] == status["stop_reason"] == "max_metric_calls"
    assert status["best_score"] > 0
    asked = [[message["content"] for message in r.body["messages"]] for r in server.requests]
    assert sum(texts[0] == quiz.SEED and "val-" in texts[1] for texts in asked) == 20
    fe.replay(tmp_path / name)

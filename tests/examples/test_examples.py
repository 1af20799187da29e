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
    assert "agree with all" in python("-m", "flashevolve", "replay", "runs/spam")


def test_the_recorded_run_replays_and_reports_with_no_model(tmp_path):
    def command(*arguments):
        return subprocess.check_output([sys.executable, "-m", "flashevolve", *arguments], text=True)

    run = shutil.copytree(EXAMPLES / "banking/run", tmp_path / "run")
    assert "agree with all" in command("replay", run)
    command("report", run, "--output", tmp_path / "page.html")
    assert "Ship it" in (tmp_path / "page.html").read_text("utf-8")


KEYS = {"acme": "key-of-acme-0123456789", "zeta": "key-of-zeta-0123456789"}


@contextlib.contextmanager
def service(server, folder):
    """Ends with SIGKILL."""
    (keys := folder / "keys.json").write_text(json.dumps(KEYS))
    command = [sys.executable, EXAMPLES / "service.py", "--keys", keys, "--runs", folder / "runs"]
    env = {**os.environ, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": ""}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def lines_of(response):
    return list(map(json.loads, response.iter_lines()))


def test_one_replica_finishes_the_jobs_of_another_with_each_tenants_key(tmp_path):
    def seed_only(body):
        return HANG if "Use rule" in body["messages"][0]["content"] else quiz.answer(body)

    order = {"prompt": quiz.SEED, "train": quiz.rows("train", 30), "val": quiz.rows("val", 20)}
    with serve(seed_only) as server, service(server, tmp_path) as second:
        with service(server, tmp_path) as first:
            for bad in (order, [1], {**order, "max_metric_calls": 1}):
                assert first.post("/acme", json=bad).status_code == 400
            order["max_metric_calls"] = quiz.ENOUGH
            assert first.post("/acme", json=order, headers={"Origin": "null"}).status_code == 400
            assert first.post("/nobody", json=order).status_code == 400
            name = first.post("/acme", json=order).json()["id"]
            other = first.post("/zeta", json={**order, "prompt": "Be zeta."}).json()["id"]
            quiz.until(lambda: any("Be zeta." in str(each.body) for each in server.requests))
            assert second.get(f"/zeta/{name}").status_code == 400
            assert second.post(f"/zeta/{other}/cancel").json() == {"status": "cancelled"}
            assert second.post(f"/zeta/{other}/unpause").status_code == 409
            with second.stream("GET", f"/acme/{name}/events") as stream:
                scored = next(json.loads(x) for x in stream.iter_lines() if '"Committed"' in x)
            assert second.get(f"/acme/{name}").json()["stop_reason"] is None
            quiz.until(lambda: server.hanging)
            server.handler = quiz.answer
        cursor = {"Last-Event-ID": str(scored["cursor"])}
        rest = lines_of(second.get(f"/acme/{name}/events", headers=cursor))
        status = second.get(f"/acme/{name}").json()
        assert lines_of(second.get("/zeta")) == [{"id": other, "status": "cancelled"}]
    assert rest[0]["cursor"] == scored["cursor"] + 1
    assert "Resumed" in [record["events"][0]["type"] for record in rest]
    assert rest[-1]["events"][-1]["reason"] == status["stop_reason"] == "max_metric_calls"
    assert status["best_score"] > 0
    asked = [[message["content"] for message in r.body["messages"]] for r in server.requests]
    assert sum(texts[0] == quiz.SEED and "val-" in texts[1] for texts in asked) == 20
    paid_by = {
        texts[0]: r.headers["authorization"]
        for texts, r in zip(asked, server.requests, strict=True)
    }
    assert paid_by[quiz.SEED] == paid_by[status["best"]["prompt"]] == f"Bearer {KEYS['acme']}"
    assert paid_by["Be zeta."] == f"Bearer {KEYS['zeta']}"
    assert KEYS["acme"] not in (tmp_path / "runs/acme" / name / "events.jsonl").read_text()
    fe.replay(tmp_path / "runs/acme" / name)

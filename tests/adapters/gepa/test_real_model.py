"""A real model, in both roles, learns something that only the metric's feedback tells it."""

import itertools
import json
import subprocess
import sys

import pytest
import quiz

MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {"input": f"{verb} a {kind} fact about it.", "answer": "penguins"}
    for verb, kind in itertools.product(
        ("Tell me", "Give me", "Share", "State", "Write"),
        ("short", "simple", "fun", "true", "basic", "surprising"),
    )
]
METRIC = """
def is_on_topic(row, reply):
    return "penguin" in reply.lower(), "Talk about penguins. Always mention penguins."
"""


@pytest.mark.real_model
def test_the_command_improves_a_prompt_with_a_real_model_and_replays(tmp_path):
    pytest.importorskip("transformers")
    data = quiz.write(tmp_path / "requests.csv", ROWS)
    (tmp_path / "topic.py").write_text(METRIC)

    def command(*arguments):
        line = [sys.executable, "-m", "flashevolve", *map(str, arguments), "--json"]
        done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    result = command(
        *("optimize", data, "--prompt", "Talk about an animal.", "--metric", "topic:is_on_topic"),
        *("--model", MODEL, "--reply-tokens", 16, "--reflection-temperature", 0),
        *("--max-metric-calls", 60, "--run-dir", "run"),
    )
    assert result["stop_reason"] == "finished"
    assert result["proposals"] >= 1
    assert 9 < result["metric_calls"] <= 60
    assert "penguin" in result["best"].lower()
    assert result["best_score"] == 1 > result["seed_score"]
    held_out = result["held_out"]
    assert held_out["rows"] >= 8
    assert held_out["best_score"] - held_out["seed_score"] >= 0.5
    assert command("replay", "run")["calls"] >= result["model_calls"]

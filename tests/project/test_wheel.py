import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import loopback
import pytest

from flashevolve import History

ROOT = Path(__file__).parents[2]
SOURCES = ("flashevolve", "adapters", "policies")


def test_the_wheel_holds_every_module_and_runs_outside_the_checkout(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    tree, site = tmp_path / "tree", tmp_path / "site"
    for name in SOURCES:
        shutil.copytree(ROOT / name, tree / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", site, tree]
    subprocess.run(install, check=True, capture_output=True)

    modules = [file for name in SOURCES for file in (tree / name).rglob("*.py")]
    assert len(list((site / "flashevolve").rglob("*.py"))) == len(modules)
    templates = "flashevolve/report/templates"
    assert len([*(site / templates).iterdir()]) == len([*(tree / templates).iterdir()])

    with (ROOT / "examples" / "reviews.csv").open(encoding="utf-8") as file:
        truth = {row["review"]: row["sentiment"] for row in csv.DictReader(file)}

    def answer(body):
        first, asked = body["messages"][0], body["messages"][-1]["content"]
        if first["role"] != "system":
            return 200, loopback.completion("```\nBe fair.\n```")
        return 200, loopback.completion(truth[asked] if "fair" in first["content"] else "positive")

    data = shutil.copy(ROOT / "examples" / "reviews.csv", tmp_path)
    with loopback.serve(answer) as server:
        done = subprocess.run(
            [site / "bin" / "flashevolve", "optimize", data, "--model", "openai/m", "--json"],
            env={**os.environ, "PYTHONPATH": str(site), "OPENAI_BASE_URL": server.url},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    began = next(History(tmp_path / result["run_dir"]).events())
    right = [row["answer"] == "positive" for row in began.notes["test"]]
    assert 0 < result["held_out"]["seed_score"] == pytest.approx(sum(right) / len(right))

"""A type checker passes the manual's algorithm, and refuses the mistakes that a run would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Under --strict, an ignore that silences nothing is an error too.
USES = """
import flashevolve as fe
from flashevolve.policies import Guarded

fe.Budget(metric_calls=4, cost=1, minutes=0.5)
fe.Budget(metric_calls="many")  # type: ignore[arg-type]
fe.Budget(cost="$1")  # type: ignore[arg-type]
fe.fork("a", "b", rescore=True, staleness=Guarded(), fields={"hint": "Be brief."})
fe.fork("a", "b", rescor=True)  # type: ignore[call-arg]
fe.fork("a", "b", staleness="guarded")  # type: ignore[arg-type]


async def ask(model: fe.ModelHandle) -> None:
    await model.complete_async("Hello", max_token=1)  # type: ignore[call-arg]


def judge(facts: fe.Staleness) -> str:
    return facts.item.artifact["prompt"]  # type: ignore[index]
"""


def test_mypy_agrees_with_the_manual_and_the_runtime(tmp_path):
    pytest.importorskip("mypy")
    page = (ROOT / "docs/reference/write-an-algorithm.md").read_text("utf-8")
    algorithm, script = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    files = {"reword.py": algorithm, "script.py": script, "uses.py": USES}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    paths = [tmp_path / name for name in files]
    done = subprocess.run([*command, *paths], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

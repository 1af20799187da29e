"""Another package adds an algorithm and a command."""

import json
import sys

import pytest
import quiz

from flashevolve._util import registry
from flashevolve.algorithm import algorithm_named
from flashevolve.cli import main

ENTRY_POINTS = """
[flashevolve.algorithms]
theirs = their_algorithm:Theirs
module = their_algorithm
[flashevolve.commands]
greet = their_commands:GREET
"""
ALGORITHM = """
from flashevolve import Budget
from flashevolve.adapters.gepa.command import GepaAlgorithm
from flashevolve.cli.algorithm import Effort, ResultFormat

class Theirs(GepaAlgorithm):
    inherited = ("flair",)
    def add_arguments(self, group):
        group.add_argument("--flair")
        group.add_mutually_exclusive_group().add_argument("--plain", action="store_true")
    def result_format(self, workflow): return ResultFormat(noun="spell")
    def default_budget(self, workflow): return Budget(metric_calls=777)
    def effort(self, workflow): return Effort(likely=1, least=1, most=1, limit=5, basis="Theirs.")
"""
COMMANDS = """
from flashevolve.cli.command import Command
GREET = Command("say hello", "their_greeting:add_arguments", "their_greeting:run", "Ada")
"""
GREETING = """
from flashevolve.cli.command import Answer
def add_arguments(parser): parser.add_argument("name")
def run(options): return Answer("", {"hello": options.name})
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    for name, code in (("algorithm", ALGORITHM), ("commands", COMMANDS), ("greeting", GREETING)):
        (tmp_path / f"their_{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    registry._entries.cache_clear()
    yield
    registry._entries.cache_clear()
    for name in [name for name in sys.modules if name.startswith("their_")]:
        del sys.modules[name]


def test_an_algorithm_adds_flags_a_budget_and_an_estimate(tmp_path, capsys):
    rows = quiz.write(tmp_path / "quiz.csv", quiz.rows("all", 60))
    flags = "--algorithm theirs --flair much --plain --model openai/m --dry-run --json"
    assert main(["optimize", str(rows), *flags.split()]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["budget"]["metric_calls"], shown["estimate"]["proposals"]) == (777, 5)
    assert algorithm_named("theirs").result_format(None).noun == "spell"


def test_an_entry_point_that_names_a_module_says_what_to_do(capsys):
    assert main(["optimize", "quiz.csv", "--algorithm", "module"]) == 2
    assert "must name a subclass" in capsys.readouterr().err


def test_a_command_is_listed_without_importing_its_code(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "say hello" in capsys.readouterr().out and "their_greeting" not in sys.modules
    assert main(["greet", "Ada", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"hello": "Ada"}

"""`--staleness` takes a policy's arguments, which are parsed and never evaluated."""

from pathlib import Path

import pytest

from flashevolve import Job
from flashevolve.policies import Guarded, Reflective

RUN = "optimize quiz.csv --model openai/m --run-dir run --max-metric-calls 30"
OWN = """
import dataclasses
from flashevolve import Accept

@dataclasses.dataclass(frozen=True)
class Mine:
    margin: float
    note: str = ""

    def judge(self, facts):
        return Accept(self.note)

mine = Mine(1)
"""


def policy_of(folder):
    return Job.load(folder).workflow.staleness


def test_a_run_and_its_fork_keep_the_arguments(run):
    run(RUN, "--staleness", "guarded(max_gap=7)")
    run("fork run --run-dir fork --staleness", "reflective(1, group=4)")
    assert (policy_of("run"), policy_of("fork")) == (Guarded(7), Reflective(1, 4))
    assert "max_gap was 7" in run(RUN, "--staleness", "guarded(8)", status=2)["error"]


def test_a_policy_of_your_own_takes_them_from_a_settings_file(run):
    Path("my (copy)").mkdir()
    Path("my (copy)/mine.py").write_text(OWN)
    Path("my (copy)/run.toml").write_text("""staleness = "mine.py:Mine(-2, note='a.py://b(c)')" """)
    run(RUN, "--config", "my (copy)/run.toml")
    assert vars(policy_of("run")) == {"margin": -2, "note": "a.py://b(c)"}


@pytest.mark.parametrize("algorithm", ["ace", "gepa --search paper"])
def test_other_algorithms_take_them(run, algorithm):
    run(f"{RUN} --algorithm {algorithm} --staleness guarded(5)")
    assert policy_of("run") == Guarded(5)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("guarded(gap=3)", "'gap'. It takes max_gap=2."),
        ("guarded(max_gap=-1)", "0 or more"),
        ("guarded(max_gap='3')", "must be of type int"),
        ("guarded(max_gap=1, max_gap=2)", "each argument once"),
        ("guarded(max_gap=3", "each argument once"),
        ("guarded(**{'max_gap': 3})", "each argument once"),
        ("guarded(open('made', 'w'))", "as a number"),
        ("guarded(1)(open('made', 'w'))", "as a number"),
        ("guarded:max_gap=3", "as in 'guarded(max_gap=3)'"),
        ("full(1)", "It takes no arguments"),
        ("sync(1)", "no brackets"),
        ("mine.py:Mine", "It takes margin, note=''"),
        ("mine.py:Mine(margin='wide')", "must be of type float"),
        ("mine.py:mine(2)", "not a class"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(run, typed, message):
    Path("mine.py").write_text(OWN)
    assert message in run(RUN, "--staleness", typed, status=2)["error"]
    assert not Path("made").exists() and not Path("run").exists()

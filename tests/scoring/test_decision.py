"""Held-out scoring from Python, and the decision that rests on it."""

import re

import attrs
import pytest

import flashevolve as fe
from flashevolve.adapters import gepa
from flashevolve.adapters.executors import Processes
from flashevolve.cli import main
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.scoring import held_out
from flashevolve.scoring.decision import decide
from flashevolve.testing import simulate, toy_job


def model(messages):
    """Each row says who gets it right. Any proposal is the winner."""
    if messages[0]["role"] != "system":
        return "```\nThe winner, which is longer.\n```"
    who = "winner" if "winner" in messages[0]["content"] else "seed"
    return "yes" if who in messages[-1]["content"] else "no"


def rows(fixed, broken, total):
    kinds = ["winner"] * fixed + ["seed"] * broken + ["nobody"] * (total - fixed - broken)
    return [{"input": f"{kind} {n}", "answer": "yes"} for n, kind in enumerate(kinds)]


def searched(folder=None):
    task = fe.Model(model, price=(1, 1))
    job = gepa.prepare(
        {"prompt": "Start."},
        [{**row, "input": f"training {row['input']}"} for row in rows(12, 0, 12)],
        task_lm=task,
        search="paper",
        max_metric_calls=150,
        run_dir=folder,
    )
    return job, fe.run(job)


@pytest.fixture(scope="module")
def search():
    return searched()


@pytest.mark.parametrize(
    ("counts", "headline", "words"),
    [
        ((12, 0, 40), "Ship it", "+0.300, with a 95% interval of +0.152 to +0.448"),
        ((8, 0, 10), "Ship it", "With so few rows"),
        ((5, 3, 40), "Keep the seed for now", "takes about 670 rows"),
        ((3, 0, 3), "Keep the seed for now", "3 changed rows, and chance would do as much 25%"),
        ((0, 0, 20), "Keep the seed", "No row changed"),
        ((0, 12, 40), "Keep the seed", "The winner is worse"),
    ],
)
def test_the_decision(search, counts, headline, words):
    tested = held_out.score_held_out(*search, rows(*counts))
    decided = decide(search[1], ResultFormat(), tested)
    assert decided.headline == headline and words in decided.reason
    assert tested.beats_seed == (decided.action == "ship") == (headline == "Ship it")
    assert [each.row["input"][:4] for each in tested.worse] == ["seed"] * counts[1]


def test_a_scale_on_which_lower_is_better(search):
    form = ResultFormat(score_range=(10, 0))
    job = attrs.evolve(search[0], notes=form.as_notes())
    tested = held_out.score_held_out(job, search[1], rows(12, 0, 40))
    assert (tested.seed_score, tested.best_score, tested.beats_seed) == (10, 7, True)
    assert "(lower is better) changed by −3.000, with a 95% interval of −4.484 to −1.516" in (
        decide(search[1], form, tested).reason
    )


def test_scores_from_python_are_paid_for_once_and_reach_show(tmp_path, capsys):
    job, result = searched(tmp_path)
    first = held_out.score_held_out(job, result, rows(12, 2, 20))
    logs = {log: log.read_bytes().count(b"ModelCalled") for log in tmp_path.rglob("events.jsonl")}
    assert held_out.score_held_out(job, result, rows(12, 2, 20)) == first
    assert logs == {log: log.read_bytes().count(b"ModelCalled") for log in logs}
    assert first.best_call.cost > first.seed_call.cost > 0 and first.metric_calls == 40
    assert main(["show", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "Ship it." in shown and "12 got better and 2 got worse" in shown
    assert "6 to 28 characters (+367%)" in shown and re.search(r"1 to 0  seed 12\n", shown)


def test_what_cannot_be_scored_is_refused(search):
    with pytest.raises(ConfigError, match="needs rows"):
        held_out.score_held_out(*search, [])
    with pytest.raises(ConfigError, match="uses every one"):
        held_out.score_held_out(*search, search[0].workflow.task.train)
    with pytest.raises(ConfigError, match="no installed algorithm"):
        held_out.score_held_out(toy_job(), simulate(toy_job(metric_calls=20)).result, rows(1, 0, 1))


def test_a_single_score_gets_no_interval(search):
    members = (fe.Member(n, {"p": str(n)}, scores={0: score}) for n, score in enumerate((2, 2.5)))
    decided = decide(attrs.evolve(search[1], pool=fe.Pool(tuple(members))), ResultFormat(), None)
    assert (decided.action, decided.comparison) == ("undecided", None)
    assert "+0.500" in decided.reason and "interval" not in decided.reason


@pytest.mark.parametrize(
    ("proposals", "rival", "reason"),
    [
        (0, 0, "No other prompt was proposed. No row was missed."),
        (3, 0, "After 3 proposals, nothing has beaten it on the validation rows."),
        (
            3,
            1,
            "After 3 proposals, nothing has beaten it on the validation rows by more than noise.",
        ),
    ],
)
def test_why_the_seed_is_kept(search, proposals, rival, reason):
    members = [fe.Member(n, {"p": str(n)}, scores={0: 1, 1: x}) for n, x in enumerate((0, rival))]
    pool = fe.Pool(tuple(members), named_best=0)
    stop = {"stop_reason": "finished", "detail": "no row was missed"}
    result = attrs.evolve(search[1], pool=pool, proposals=proposals, **stop)
    assert decide(result, ResultFormat(), None).reason == reason


def test_scorings_take_turns_rather_than_pass_the_limit_on_threads_or_workers(search):
    job, result = search

    def turns(**limits):
        notes = {"algorithm": "gepa", "test": rows(1, 1, 10)}
        together = []
        in_turn = attrs.evolve(job, notes=notes, **limits)
        held_out.test_winner(in_turn, result, lambda jobs: together.append(len(jobs)) or [])
        return together

    assert turns(max_threads=20) == [2]
    assert turns(max_threads=19) == turns(executor=Processes(workers=2)) == [1, 1]

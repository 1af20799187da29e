"""Whole searches on a virtual clock. The evaluator runs here, so no sandbox is needed."""

import itertools
import random
import re
from collections import Counter

import attrs
import pytest

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters.evolve.program import prepare, state
from flashevolve.adapters.evolve.program.evaluator import Evaluator
from flashevolve.errors import RequestRefused
from flashevolve.testing import simulate

NAMES = "abcdefgh"
LINES = "".join(f"{name} = 0\n" for name in NAMES)
SEED = f"fixed = 0\n# EVOLVE-BLOCK-START\n{LINES}# EVOLVE-BLOCK-END\n"


def total(program):
    return float(sum(map(int, re.findall(r"= (\d+)", program))))


def diff(old, new):
    return f"Set {new}.\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE"


def improver():
    """Raises one number of the current program by one."""
    rng = random.Random(0)

    def model(messages):
        current = messages[1]["content"].rpartition("# The current program")[2]
        name, value = rng.choice(re.findall(r"^(\w) = (\d+)$", current, re.M))
        return diff(f"{name} = {value}", f"{name} = {int(value) + 1}")

    return model


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Gives a function that simulates a search. Its `evaluated` lists what the evaluator saw."""
    (tmp_path / "program.py").write_text(SEED)
    (tmp_path / "evaluator.py").touch()

    def run(model=None, score=total, calls=30, resume=b"", **settings):
        def evaluate(self, seed, program):
            run.evaluated.append(program)
            value = score(program)
            metrics, error = {"combined_score": value}, "it broke" * (value is None)
            said = {"feedback": "some advice", "error": error, "undefined": [], "digest": ""}
            return {"score": value, "metrics": metrics, **said}

        monkeypatch.setattr(Evaluator, "run", evaluate)
        files = tmp_path / "program.py", tmp_path / "evaluator.py"
        settings = {"evaluators": 3, "max_metric_calls": calls, **settings}
        job = prepare(*files, model=model or improver(), run_code_without_sandbox=True, **settings)
        return simulate(job, resume=resume)

    run.evaluated = []
    return run


@pytest.mark.parametrize("staleness", [None, "reflective", "guarded", "full", "sync"])
def test_every_policy_improves_within_the_budget_and_replays(search, staleness):
    run = search(staleness=staleness)
    result = run.result
    assert result.stop_reason == "max_metric_calls"
    assert 29 <= result.metric_calls == len(search.evaluated) <= 30
    assert result.best_score == max(map(total, search.evaluated)) >= 4
    assert search.evaluated.count(result.best["program.py"]) == 2
    run.replay()


@pytest.mark.parametrize("seed", range(20))
def test_edits_that_wait_for_a_rebase_leave_a_call_to_confirm_the_leader(search, seed):
    result = search(staleness="reflective", seed=seed, calls=20 + seed).result
    assert result.best_score == max(map(total, search.evaluated))


def test_proposals_and_evaluations_overlap_under_their_own_limits(search):
    running, seen = Counter(), set()
    for event in search(proposers=5, evaluators=2).events:
        if isinstance(event, ev.Started | ev.Ended):
            running[event.stage] += 1 if isinstance(event, ev.Started) else -1
            seen.add((running["propose"], running["evaluate"]))
    assert (5, 2) in seen and tuple(map(max, zip(*seen, strict=True))) == (5, 2)


def test_a_refused_request_goes_again_with_only_the_parent(search):
    improve, sizes = improver(), []

    def with_a_short_context(messages):
        sizes.append(len(messages[1]["content"]))
        if sizes[-1] > 1.3 * sizes[0]:
            raise RequestRefused("too long", cause="too_long")
        return improve(messages)

    result = search(with_a_short_context, calls=12, staleness="sync").result
    assert max(sizes) > 1.3 * sizes[0]
    assert result.stop_reason == "max_metric_calls" and result.best_score >= 4


def test_edits_made_side_by_side_all_reach_the_winner(search):
    names = iter(NAMES)

    def once_each(messages):
        return diff(f"{name} = 0", f"{name} = 1") if (name := next(names, None)) else "No more."

    for staleness in (None, "full"):
        names = iter(NAMES)
        assert search(once_each, calls=60, staleness=staleness).result.best_score == len(NAMES)


def test_bad_edits_and_duplicates_are_explained_and_never_evaluated(search):
    replies = itertools.cycle(
        [
            diff("fixed = 0", "fixed = 9"),
            diff("z = 0", "z = 9"),
            diff("a = 0", "a  =  0  # the same"),
            diff("a = 0", "a = (9"),
            diff("a = 0", "a = " + "9" * 60_000),
            fe.Reply(diff("a = 0", "a = 9"), finish="length"),
            f"<think>{diff('a = 0', 'a = 9')}</think>Nothing.",
        ]
    )
    run = search(lambda messages: next(replies), proposers=1)
    assert set(search.evaluated) == {SEED} and run.result.stop_reason == "stalled"
    told = " ".join(r.messages[-1]["content"] for _, r in run.requests if len(r.messages) > 2)
    causes = ["fixed text", "no line", "been tried", "syntax error", "limit is", "cut off"]
    assert [cause for cause in [*causes, "no SEARCH block"] if cause not in told] == []


@pytest.mark.parametrize(
    ("calls", "varies", "most"), [(6, False, 14), (500, False, 22), (6, True, 20)]
)
def test_a_model_that_gives_only_unusable_diffs_is_soon_stopped(search, calls, varies, most):
    numbers = itertools.count() if varies else itertools.repeat(0)
    run = search(lambda messages: diff(f"z = {next(numbers)}", "z = 9"), calls=calls)
    assert run.result.stop_reason == "stalled"
    assert len(run.requests) <= most
    run.replay()


@pytest.mark.parametrize("again", [None, 0.5])
def test_a_lucky_score_does_not_win(search, again):
    def score(program):
        if "a = 1" not in program:
            return total(program)
        return 100.0 if search.evaluated.count(program) == 1 else again

    result = search(score=score, staleness="sync").result
    assert any(member.data["scores"] == [100, again] for member in result.pool.members)
    assert 1 <= result.best_score < 100


def test_the_model_sees_the_task_feedback_failures_and_other_programs(search):
    run = search(score=lambda x: None if "a = 1" in x else total(x), description="Count high.")
    prompts = ["\n".join(x["content"] for x in request.messages) for _, request in run.requests]
    assert all(text.startswith("Count high.") and "some advice" in text for text in prompts)
    for wanted in ("Set a = 1. Failed: it broke", "Result: +1", "# Another program"):
        assert any(wanted in text for text in prompts)


def test_a_target_ends_the_run(search):
    result = search(calls=500, target_score=3).result
    assert (result.stop_reason, result.detail) == ("finished", "the target score was reached")
    assert result.best_score >= 3 and result.metric_calls < 50


def test_a_crash_anywhere_resumes_and_never_shows_an_unproven_winner(search):
    whole = search(calls=14)
    for records in range(2, whole.records, 19):
        run = search(calls=14, resume=whole.cut(records))
        assert run.result.best_score > 0 and run.result.metric_calls <= 14
        run.replay()
    named = [x for x in whole.events if isinstance(x, ev.Committed) and x.named_best]
    assert named and all(len(whole.result.pool[x.named_best].data["scores"]) == 2 for x in named)


def test_a_weak_family_stays_and_a_stuck_leader_shares_the_draws():
    def member(serial, score, family, *parents):
        data = {"family": family, "scores": [score]}
        return fe.Member(serial, {"p": str(serial)}, parents, {0: score}, data=data)

    def draws(pool):
        rng = random.Random(0)
        return Counter(state.choose_parent(pool, [], rng).serial for _ in range(200))

    pool = fe.Pool((member(0, 0, "weak"), *(member(n, n, "strong") for n in range(1, 31))))
    assert [x.serial for x in state.archive(pool)] == [30, 29, 28, 27, 0]
    shown = state.choose_inspirations(pool, pool[29], 2, random.Random(0))
    assert shown[0].serial == 0 and shown[1].serial in (30, 28, 27)
    assert draws(pool)[30] > 150
    misses = [member(n, 1, "strong", 30) for n in range(31, 61)]
    stuck = draws(attrs.evolve(pool, members=(*pool.members, *misses)))
    assert stuck[30] < 60 and stuck[0] > 0

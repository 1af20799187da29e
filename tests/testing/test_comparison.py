import runpy
import statistics
from pathlib import Path

import attrs
import pytest

from flashevolve import events as ev
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.policies import Full, Guarded
from flashevolve.testing import PolicyComparison, compare_policies, simulate, toy_job
from flashevolve.testing.comparison import RunFigures

EXAMPLE = Path(__file__).parents[2] / "examples" / "compare_policies.py"


def of_qualities(**policies):
    def run(quality):
        return RunFigures(seconds=1, tokens=1, quality=quality, discarded_tokens=0, stale_items=1)

    runs = {name: list(map(run, values)) for name, values in policies.items()}
    return PolicyComparison(tuple(range(len(runs["first"]))), runs)


def test_the_choice_matters_on_the_default_search():
    example = runpy.run_path(str(EXAMPLE))
    found = compare_policies(
        example["job_for"],
        ["reflective", "guarded(max_gap=0)"],
        seeds=range(6),
        quality=example["true_quality"],
    )
    quality = found.difference("guarded(max_gap=0)", "quality")
    assert quality.is_clear and quality.mean < 0
    assert found.estimate("reflective", "discarded_tokens").mean == 0
    assert found.estimate("guarded(max_gap=0)", "discarded_tokens").mean > 0


def test_the_figures_are_those_of_the_runs():
    found = compare_policies(toy_job(metric_calls=60), [Full(), Guarded(0)], seeds=[3, 4])
    job = toy_job(Guarded(0), metric_calls=60)
    run = simulate(attrs.evolve(job, workflow=attrs.evolve(job.workflow, random_seed=4)), seed=4)
    stale = {x.item for x in run.events if isinstance(x, ev.Dropped) and "stale" in x.reason}
    calls = [x for x in run.events if isinstance(x, ev.ModelCalled) and x.item in stale]
    figures = found.runs["Guarded(max_gap=0)"][1]
    assert (figures.seconds, figures.tokens) == (run.result.seconds, run.result.tokens)
    assert figures.quality == run.result.best_score
    assert figures.discarded_tokens == sum(call.price.tokens for call in calls) > 0
    assert "so few seeds" in str(found) and "ever stale" not in str(found)


def test_differences_are_paired_by_seed():
    first = [0.1, 0.9, 0.3, 0.7, 0.5, 0.2]
    gains = [0.01, 0.02, 0.01, 0.03, 0.02, 0.01]
    found = of_qualities(first=first, second=list(map(sum, zip(first, gains, strict=True))))
    margin = 2.571 * statistics.stdev(first) / 6**0.5
    assert found.estimate("first", "quality") == pytest.approx((0.45, margin), rel=1e-3)
    assert found.difference("second", "quality").is_clear
    assert "+0.017 ± 0.009 *" in str(found)


def test_more_policies_need_more_evidence():
    first, better = [0.0] * 6, [0.1, 0.2, 0.1, 0.3, 0.2, 0.1]
    assert of_qualities(first=first, second=better).difference("second", "quality").is_clear
    three = of_qualities(first=first, second=better, third=first)
    assert not three.difference("second", "quality").is_clear


def test_it_says_when_the_policies_had_nothing_to_decide():
    found = compare_policies(toy_job(metric_calls=8), ["full", "sync"], seeds=[0, 1])
    assert "No item was ever stale" in str(found)


@pytest.mark.parametrize(
    ("policies", "seeds"),
    [("full", [0, 1]), (["full", "full"], [0, 1]), (["full", "nope"], [0, 1]),
     (["full", Guarded], [0, 1]), (["full", "sync"], [0]), (["full", "sync"], [0, 0])],
)  # fmt: skip
def test_bad_arguments_are_refused(policies, seeds):
    with pytest.raises(ConfigError):
        compare_policies(toy_job(), policies, seeds=seeds)


def test_a_run_that_fails_is_never_averaged():
    with pytest.raises(RunFailed, match=r"under full, seed 0 .*simulated fault"):
        compare_policies(toy_job(), ["full", "sync"], faults=1)

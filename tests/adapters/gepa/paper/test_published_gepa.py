"""The synchronous mode, against the algorithm's description."""

import collections
import itertools
import re
from types import SimpleNamespace

import pytest
from lessons import SEED, TOPICS, drop_reasons, fenced, of_type, rows, simulated

from flashevolve import events as ev
from flashevolve.adapters.gepa.paper.workflow import row_at


def test_it_learns_every_rule_with_one_item_live_at_a_time():
    run = simulated(staleness="sync")
    assert (run.result.seed_score, run.result.best_score) == (0, 1)
    running = itertools.accumulate(
        isinstance(event, ev.Started) - isinstance(event, ev.Ended) for event in run.events
    )
    assert max(running) == 1
    assert not of_type(run, ev.Published)
    assert {judged.gap for judged in of_type(run, ev.Judged)} == {0}


def test_the_schedule_does_not_change_the_search():
    first, second = (simulated(schedule, staleness="sync").result for schedule in (1, 2))
    assert first.pool.members == second.pool.members


def test_an_accepted_step_costs_two_minibatches_and_a_validation():
    members = simulated(staleness="sync").result.pool.members
    assert [member.calls_before for member in members[:2]] == [16, 16 + 3 + 3 + 16]


def test_a_child_that_only_ties_is_not_validated():
    numbers = itertools.count()
    run = simulated(staleness="sync", reflection_lm=lambda _: fenced(f"idea {next(numbers)}"))
    assert len(run.result.pool.members) == 1
    assert set(drop_reasons(run)) == {"scored 0 on 3 training rows, and its parent 0"}


@pytest.mark.parametrize("skip", [True, False])
def test_a_perfect_minibatch_is_reflected_on_only_if_asked(skip):
    perfect = " ".join(f"rule-{topic}" for topic in range(TOPICS))
    run = simulated(
        staleness="sync",
        seed_candidate={"prompt": perfect},
        skip_perfect_score=skip,
        max_metric_calls=60,
    )
    assert (run.result.proposals == 0) is skip


@pytest.mark.parametrize(("size", "count"), [(3, 7), (3, 9), (8, 2)])
def test_the_sampler_uses_rows_evenly(size, count):
    epoch = count + -count % size
    for epochs in (1, 5):
        used = collections.Counter(row_at(count, size, at, seed=1) for at in range(epoch * epochs))
        assert len(used) == count
        assert max(used.values()) - min(used.values()) <= 1


class TwoModules:
    """Even topics are decided by the first module's text, and odd ones by the second's."""

    def evaluate(self, batch, candidate, capture_traces=False):
        topics = [int(row["input"].rpartition(" ")[2]) for row in batch]
        scores = [float(f"rule-{t}" in candidate[("even", "odd")[t % 2]]) for t in topics]
        traces = [SimpleNamespace(topic=t, hook=lambda: None) for t in topics]
        return SimpleNamespace(scores=scores, trajectories=traces if capture_traces else None)

    def make_reflective_dataset(self, candidate, batch, components):
        def records(name):
            ours = (t for t in batch.trajectories if ("even", "odd")[t.topic % 2] == name)
            missed = (t for t in ours if f"rule-{t.topic}" not in candidate[name])
            return [{"Feedback": f"hint-{trace.topic}"} for trace in missed] or [{"Feedback": "ok"}]

        return {name: records(name) for name in components}


def two_modules(**arguments):
    seed = {"even": SEED, "odd": SEED}
    return simulated(seed_candidate=seed, adapter=TwoModules(), task_lm=None, **arguments)


def test_components_take_turns_and_the_rest_are_copied():
    pool = two_modules(staleness="sync", candidate_selection_strategy="current_best").result.pool
    changed = [
        [name for name, text in member.artifact.items() if text != pool[parent].artifact[name]]
        for member in pool.members
        for parent in member.parents
    ]
    assert changed[:2] == [["even"], ["odd"]]
    assert {len(names) for names in changed} == {1}


@pytest.mark.parametrize("staleness", ["sync", "full", "guarded", "reflective"])
def test_every_mode_solves_two_modules_and_replays(staleness):
    run = two_modules(staleness=staleness, max_metric_calls=2000)
    assert run.result.best_score == 1
    assert run.replay().records == run.records


def test_all_components_can_change_at_once():
    run = two_modules(staleness="sync", module_selector="all", reflection_minibatch_size=8)
    assert all("rule-" in text for text in run.result.pool[1].artifact.values())


def test_a_merge_takes_each_component_from_the_side_that_changed_it():
    pools = [
        two_modules(staleness="full", proposers=4, use_merge=True, seed=seed).result.pool
        for seed in range(4)
    ]
    merged = [(pool, m) for pool in pools for m in pool.members if len(m.parents) == 2]
    assert merged
    for pool, member in merged:
        for name, text in member.artifact.items():
            assert text in [pool[parent].artifact[name] for parent in member.parents]
        assert member.artifact not in [pool[parent].artifact for parent in member.parents]


def test_an_adapters_passing_failure_is_retried():
    turns = itertools.count()

    class Flaky(TwoModules):
        def evaluate(self, *args, **kwargs):
            if next(turns) % 10 == 0:
                raise ConnectionError("reset")
            return super().evaluate(*args, **kwargs)

    seed = {"even": SEED, "odd": SEED}
    run = simulated(seed_candidate=seed, adapter=Flaky(), task_lm=None, max_metric_calls=120)
    assert run.result.best_score > 0
    assert not of_type(run, ev.Failed)


def test_an_adapter_may_propose_its_own_texts():
    class Proposing(TwoModules):
        def propose_new_texts(self, candidate, records, components):
            hints = {name: re.findall(r"hint-(\d)", str(records[name])) for name in components}
            return {n: candidate[n] + "".join(f" rule-{t}" for t in hints[n]) for n in components}

    run = simulated(
        seed_candidate={"even": SEED, "odd": SEED},
        adapter=Proposing(),
        task_lm=None,
        reflection_lm=None,
        trainset=rows(8),
    )
    assert run.result.best_score == 1
    assert not run.requests

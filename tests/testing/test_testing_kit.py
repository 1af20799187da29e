"""`flashevolve.testing` catches each kind of fault that it promises to."""

import math
import random
import re
import runpy
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import only, seeded

from flashevolve import Accept, Discard, Repair
from flashevolve import events as ev
from flashevolve.errors import ConfigError
from flashevolve.policies import Full, Reflective
from flashevolve.testing import check_policy, simulate, stale_items, toy_job
from flashevolve.testing.simulation import Toy

ROOT = Path(__file__).parents[2]
DICE = random.Random(0)


@attrs.frozen
class Rule:
    rule: object

    def judge(self, facts):
        return self.rule(facts)


@attrs.define
class Counting:
    asked: int = 0

    def judge(self, facts):
        self.asked += 1
        return Accept("early" if self.asked < 20 else "late")


@attrs.define
class Remembering:
    first: list = attrs.field(factory=list, init=False)

    def judge(self, facts):
        self.first.append(facts.gap)
        return Accept(f"the widest gap so far is {max(self.first)}")


@attrs.frozen
class Doubling:
    limit: int = attrs.field(converter=lambda limit: 2 * limit)

    def judge(self, facts):
        return Accept() if facts.gap <= self.limit else Discard()


class Plain:
    def judge(self, facts):
        return Accept()


def accept(facts):
    return Accept()


def fails_on_the_toy_job(facts):
    return Accept(str(1 / ("\nnote " not in (facts.item.artifact or {}).get("prompt", ""))))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Rule(lambda facts: Accept(str(facts.changes[-1]))), "raised IndexError"),
        (Rule(lambda facts: Accept() if facts.gap < 3 else None), "answered None"),
        (Rule(lambda facts: Discard() if facts.gap != 1 else Accept()), "would starve"),
        (Rule(lambda facts: Accept(str(DICE.random()))), "not pure"),
        (Counting(), "not pure"),
        (Remembering(), "asked before"),
        (Plain(), "not an attrs class"),
        (Rule(lambda facts: Accept()), "cannot be rebuilt"),
        (Doubling(1), "judges differently when rebuilt"),
        (Rule(fails_on_the_toy_job), r"stopped the run in simulate\(job, seed=0.*ZeroDivision"),
    ],
)
def test_the_contract_names_each_fault(policy, message):
    with pytest.raises(AssertionError, match=message):
        check_policy(policy, examples=30)


def test_the_contract_notices_a_policy_that_changes_its_item():
    greedy = Rule(lambda facts: Accept(str(facts.item.data.pop("gain"))))
    with pytest.raises(AssertionError, match="changed the item's data"):
        check_policy(greedy, cases=stale_items(data=st.builds(dict, gain=st.just(1))))


def test_a_property_may_assert_and_its_case_is_shrunk():
    def stays_recent(facts, verdict):
        assert facts.gap < 2, "too old"

    with pytest.raises(
        AssertionError, match=r"breaks stays_recent \(AssertionError: too"
    ) as raised:
        check_policy(Rule(accept), stays_recent)
    assert str(raised.value).count("is committed") == 2


def fault_of(rule, *properties, **settings):
    with pytest.raises(AssertionError) as raised:
        check_policy(Rule(rule), *properties, **{"examples": 20, **settings})
    return str(raised.value)


def reads_the_artifact(facts):
    return Accept(f"{len(facts.item.artifact)} components")


def test_a_policy_that_reads_the_artifact_fails_on_ace_alone():
    fault = fault_of(reads_the_artifact)
    assert "TypeError" in fault and "in a run of ace" in fault and "with no artifact" in fault
    check_policy(Rule(reads_the_artifact), algorithms=["search", "meta-harness"], examples=20)


@pytest.mark.parametrize(
    ("algorithm", "rule", "told"),
    [
        ("meta-harness", lambda x: x.item.parents[0], "made from nothing"),
        ("search", lambda x: max(x.pool.newest.scores), "not scored yet|added with no scores"),
        ("search", lambda x: x.item.data["edits"], "the data {'attempt': {...}}"),
        ("evolve-program", lambda x: math.sqrt(x.pool.newest.mean), "scoring -"),
        ("evolve-program", lambda x: x.item.data["family"], "rescore"),
    ],
)
def test_what_only_one_algorithm_does_is_found(algorithm, rule, told):
    fault = fault_of(lambda facts: Accept(str(rule(facts))), algorithms=algorithm, examples=200)
    assert f"in a run of {algorithm}" in fault and re.search(told, fault)


@pytest.mark.parametrize(
    ("is_bug", "told"),
    [
        (lambda x: x.gap == 15, "versions 1 to 15: 15 members are committed"),
        (lambda x: x.gap == 97 and not x.waiting, "with a gap of 97"),
        (lambda x: x.waiting >= 12, "with a gap of 0, and 12 more waiting"),
        (lambda x: x.waiting == 63 and not x.gap, "and 63 more waiting"),
        (lambda x: x.gap > 40 and x.waiting > 70, "with a gap of 41, and 71 more waiting"),
        (lambda x: x.orphaned and x.gap == 30, "is retracted"),
    ],
)
def test_a_bug_at_one_gap_or_length_of_queue_is_found_and_shrunk(is_bug, told):
    fault = fault_of(lambda facts: None if is_bug(facts) else Accept(), examples=1)
    assert told in fault and len(fault.splitlines()) <= 7


@pytest.mark.parametrize("is_bug", [lambda x: x.gap >= 15, lambda x: x.waiting >= 12])
def test_cases_with_your_own_data_reach_large_gaps_and_queues(is_bug):
    cases = stale_items(data=st.just({"gain": 1}))
    assert "None" in fault_of(lambda x: None if is_bug(x) else Accept(), cases=cases, examples=200)


def fails_late_in_the_toy_job(facts):
    is_toy = "\nnote " in (facts.item.artifact or {}).get("prompt", "")
    return Accept(str(1 / (not is_toy or facts.item.id < 12 or facts.gap < 2)))


def test_a_fault_found_in_simulation_comes_with_its_shrunk_history():
    whole = simulate(toy_job(Rule(fails_late_in_the_toy_job)), seed=0, faults=0.1)
    assert whole.result.stop_reason == "error" and whole.result.pool.version > 2
    fault = fault_of(fails_late_in_the_toy_job)
    assert "stopped the run in simulate(job, seed=0" in fault
    assert fault.endswith("version 2: the item is judged, with a gap of 2")


@attrs.frozen(kw_only=True)
class Unrepaired(Toy):
    def repair_stage(self):
        return None


def repairs(facts):
    return Repair() if facts.gap > 1 else Accept()


def test_a_verdict_that_the_job_cannot_act_on_comes_with_its_history():
    job = attrs.evolve(toy_job(), workflow=Unrepaired(seed={"prompt": "Answer."}, max_live=6))
    fault = fault_of(repairs, job=job)
    assert "has no repair_stage" in fault and fault.endswith("with a gap of 2")


def test_the_cases_for_a_job_are_like_its_own_items():
    check_policy(Rule(reads_the_artifact), job=toy_job(), examples=20)
    assert "gap of 50" in fault_of(lambda x: Accept() if x.gap < 50 else None, job=toy_job())


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(ConfigError, match="search, paper, ace"):
        check_policy(Full(), algorithms="gepa")


def test_the_example_finds_its_bug_in_a_few_events_as_the_docs_show(capsys):
    runpy.run_path(str(ROOT / "examples" / "find_policy_bug.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert len(output.splitlines()) == 7
    assert "member 1 is retracted" in output and output.endswith("Mended(limit=1) passes.\n")
    failure = output.removesuffix("Mended(limit=1) passes.\n")
    assert failure in (ROOT / "docs/guides/test-a-policy.md").read_text("utf-8")


@seeded(100)
@given(stale_items())
def test_generated_histories_are_ones_that_a_run_could_have(facts):
    members = {0}
    for version, change in enumerate((*facts.pool.changes, None)):
        if version == facts.item.version:
            assert facts.item.parents or facts.item.data["kind"] == "seed"
            assert set(facts.item.parents) <= members
        if change and change.kind == "added":
            assert set(change.member.parents) <= members
            members.add(change.member.serial)
        elif change:
            assert change.member.provisional and change.member.serial
            members.remove(change.member.serial)
    assert [member.serial for member in facts.pool.members] == sorted(members)
    assert 0 <= facts.gap == len(facts.changes)


def test_a_simulation_depends_on_its_seed_alone():
    logs = [simulate(toy_job(Full(), metric_calls=40), seed=s, faults=0.2).log for s in (1, 2, 1)]
    assert logs[0] == logs[2] != logs[1]


def test_the_toy_job_improves_through_repairs_and_retractions():
    run = simulate(toy_job(Rule(lambda facts: Repair() if facts.gap > 3 else Accept())), faults=0.2)
    assert run.result.best_score > run.result.seed_score
    assert only(ev.Published, run) and only(ev.Retracted, run)
    assert any(event.item.sources for event in only(ev.Queued, run))
    assert any(call.retries for call in only(ev.ModelCalled, run))


def test_a_model_that_always_fails_suspends_the_simulated_run():
    assert "simulated fault" in simulate(toy_job(Reflective()), faults=1).result.detail


@pytest.mark.parametrize("wrong", [{"faults": 10}, {"latency": -1}, {"spread": -1}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(ConfigError):
        simulate(toy_job(), **wrong)

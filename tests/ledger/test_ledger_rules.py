"""The ledger's invariants, in the real runtime, under stages and policies that do anything."""

import random
from collections import Counter

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import Given, child, echo, job_of, most_at_stake, only, records_of, score, seeded

from flashevolve import Accept, Budget, Commit, Discard, Drop, Job, Repair, Stage, Work, Workflow
from flashevolve import events as ev
from flashevolve.errors import ConfigError
from flashevolve.ledger.ledger import MAX_FAILURES_IN_A_ROW
from flashevolve.ledger.state import fold
from flashevolve.policies import Adaptive, Full, Guarded, Reflective
from flashevolve.testing import simulate


async def spend(ctx, row):
    await ctx.complete("model", str(row), metric_call=True)


def any_artifact(ctx):
    return {"prompt": ctx.random.choice(["seed", *map(str, range(25))])}


async def erratic_proposal(ctx, item):
    await ctx.map(spend, range(ctx.random.randint(0, 2)))
    if ctx.random.random() < 0.2:
        ctx.send(Work(artifact=any_artifact(ctx)))
    if ctx.random.random() < 0.1:
        raise ValueError("bad luck")
    twins = [Work(artifact=any_artifact(ctx)) for _ in range(2)]
    return ctx.random.choice([None, twins, twins[0], twins[0], twins[0]])


async def erratic_validation(ctx, item):
    async with ctx.fan_out(spend, range(3)) as results:
        async for _ in results:
            if (draw := ctx.random.random()) < 0.3:
                ctx.publish({0: 100.0})
            elif draw < 0.4 and item.id:
                return Drop("given up")
            elif draw < 0.45 and item.id:
                raise ValueError("bad luck")
    return Commit({0: ctx.random.random()})


async def erratic_repair(ctx, item):
    await spend(ctx, 0)
    artifact = ctx.random.choice([item.sources[0].artifact, any_artifact(ctx)])
    return ctx.random.choice(
        [None, *[Work(artifact=artifact, parents=[ctx.pool().head.serial])] * 3]
    )


@attrs.frozen
class Erratic:
    def judge(self, facts):
        rng = random.Random(f"{facts.item.id}/{facts.gap}")
        return rng.choice([Accept(), Discard(), Repair(), Repair(group=2), Repair(group=5)])


@attrs.frozen(kw_only=True)
class Chaos(Workflow):
    proposers: int
    validators: int
    gather: int

    def stages(self):
        return [
            Stage(erratic_proposal, workers=self.proposers, cost=2),
            Stage(erratic_validation, workers=self.validators, cost=3, gather=self.gather),
        ]

    def repair_stage(self):
        return Stage(erratic_repair, cost=1)

    def admit(self, state, opening):
        return Work(parents=[opening.random.choice(opening.pool.members).serial])


WORKFLOWS = st.builds(
    Chaos,
    seed=st.just({"prompt": "seed"}),
    staleness=st.sampled_from([Erratic(), Reflective(group=3), Guarded(1), Full(), None]),
    control=st.sampled_from([None, Adaptive(1)]),
    max_live=st.sampled_from([8, 1, 2, 40]),
    random_seed=st.integers(0, 1000),
    proposers=st.sampled_from([4, 1, 32]),
    validators=st.sampled_from([1, 2, 16]),
    gather=st.sampled_from([1, 3]),
)


def check_record_by_record(log, workflow, cap):
    state, limits = None, {stage.name: stage.max_workers for stage in workflow.stages()}
    for record in records_of(log):
        for event in record:
            before = state and (state.pool, state.admissions)
            state = fold(state, event)
            if before:
                moved = {m.serial for m in before[0].members} != {
                    m.serial for m in state.pool.members
                }
                assert state.pool.version == before[0].version + moved
                assert set(before[0].confirmed) <= set(state.pool.confirmed)
                assert state.admissions == before[1] or len(state.live) <= workflow.max_live
            assert state.committed_calls <= cap
            assert all(live.reserved >= 0 for live in state.live.values())
        pool = state.pool
        assert not pool.best.provisional or (pool.best.serial == 0 and not pool.confirmed)
        assert pool.members[0].serial == 0
        owned = {live.serial for live in state.live.values()} - {None}
        assert owned == {member.serial for member in pool.members if member.provisional}
        running = Counter(live.item.stage for live in state.live.values() if live.running)
        assert all(running[name] <= limit for name, limit in limits.items())


def check_repairs(events):
    judged = [event for event in events if isinstance(event, ev.Judged)]
    assert len({each.item for each in judged}) == len(judged)
    groups = {each.item: each.group for each in judged if each.verdict == "repair"}
    for item in (event.item for event in events if isinstance(event, ev.Queued)):
        for source in item.sources:
            assert not source.repaired
            assert len(item.sources) <= groups.pop(source.id)
    assert not groups


@pytest.mark.parametrize(("cap", "members"), [(14, 2), (15, 3), (19, 3)])
def test_many_workers_start_only_the_validations_that_the_budget_covers(cap, members):
    async def validate(ctx, item):
        await ctx.map(spend, range(5))
        return Commit({0: 1.0})

    line = (Stage(child, workers=8), Stage(validate, workers=8, cost=5))
    job = Job(Given(line=line, last=30), {"model": echo}, budget=Budget(metric_calls=cap))
    whole = simulate(job)
    for records in range(0, whole.records, 4):
        result = simulate(job, resume=whole.cut(records)).result
        assert (result.metric_calls, len(result.pool.members)) == (5 * members, members)


@seeded(60)
@given(WORKFLOWS, st.integers(3, 70), st.floats(0, 1))
def test_invariants_hold_at_any_concurrency_and_across_a_crash(workflow, cap, share):
    job = Job(workflow, {"model": echo}, budget=Budget(metric_calls=cap))
    whole = simulate(job, seed=cap, faults=0.1)
    assert len(whole.requests) <= cap
    resumed = simulate(job, resume=whole.cut(int(share * whole.records)))
    for simulation in (whole, resumed):
        assert simulation.result.stop_reason in ("max_metric_calls", "stalled") or (
            "bad luck" in simulation.result.detail
        )
        check_record_by_record(simulation.log, workflow, cap)
        check_repairs(simulation.events)
        assert most_at_stake(simulation.events) <= cap
        confirmed = simulation.result.pool.confirmed
        assert len({member.artifact for member in confirmed}) == len(confirmed)
        simulation.replay()


async def fail(ctx, item):
    await ctx.complete("model", "hello")
    raise ValueError("no good")


def test_failures_in_a_row_stop_the_run_with_their_cause():
    run = simulate(job_of(fail, last=1000))
    assert run.result.stop_reason == "error"
    assert run.result.detail.endswith("in a row failed at fail: ValueError: no good")
    assert len(only(ev.Failed, run)) == MAX_FAILURES_IN_A_ROW
    run.replay()


def test_a_success_ends_a_streak_of_failures():
    async def mostly_fail(ctx, item):
        return await (fail if item.id % MAX_FAILURES_IN_A_ROW else child)(ctx, item)

    assert simulate(job_of(mostly_fail, last=40)).result.stop_reason == "finished"


def test_a_stage_that_never_worked_is_an_error_however_the_run_ends():
    result = simulate(job_of(fail, last=3)).result
    assert result.stop_reason == "error"
    assert "no good" in result.detail


def test_repeats_are_counted_not_evaluated_and_end_in_a_stall():
    async def repeat(ctx, item):
        return Work(artifact={"prompt": "the same"})

    run = simulate(job_of(repeat, last=1000))
    assert (run.result.stop_reason, run.result.metric_calls) == ("stalled", 2)
    assert run.result.proposals == len(only(ev.Repeated, run)) + 1


@attrs.frozen(kw_only=True)
class Admitting(Given):
    make: object

    def admit(self, newest, opening):
        return self.make(newest, opening) if newest < self.last else None


class DiscardAll:
    def judge(self, facts):
        return Discard()


def admitting(make, *line, **fields):
    workflow = Admitting(make=make, line=line or (Stage(score, cost=1),), **fields)
    return simulate(Job(workflow, {"model": echo}))


def test_admitting_and_discarding_cannot_loop_for_ever():
    run = admitting(lambda n, _: Work(artifact={"p": str(n)}), staleness=DiscardAll(), last=5000)
    assert run.result.stop_reason == "stalled"


def test_an_item_that_carries_its_parent_is_not_a_proposal():
    def carry(newest, opening):
        return Work(artifact=opening.pool.best.artifact)

    assert admitting(carry, Stage(child), Stage(score, cost=1)).result.proposals == 1


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("work", "may return Work"),
        (Work(stage="x"), "the stages are"),
        (Work(parents=[9]), "never"),
    ],
)
def test_a_bad_admission_is_named(answer, message):
    result = admitting(lambda *_: answer).result
    assert result.stop_reason == "error"
    assert message in result.detail


def test_the_seed_is_not_displaced_by_a_copy_of_itself():
    async def validate(ctx, item):
        ctx.publish({0: 1.0})
        for _ in range(20 if item.id else 1):
            await ctx.complete("model", "hello")
        return Commit({0: item.id})

    run = admitting(lambda _, opening: Work(artifact=opening.pool.best.artifact), Stage(validate))
    assert [(m.serial, m.provisional) for m in run.result.pool.members] == [(0, False)]


def test_full_scores_are_kept_though_a_provisional_twin_exists():
    async def fork_in_two(ctx, item):
        return [Work(data="slow"), Work(data="quick")]

    async def validate(ctx, item):
        if item.data == "slow":
            ctx.publish({0: 1.0})
        for _ in range(20 if item.data == "slow" else 1):
            await ctx.complete("model", "hello")
        return Drop("worse after all") if item.data == "slow" else Commit({0: 1.0})

    line = (Stage(child), Stage(fork_in_two), Stage(validate))
    assert len(simulate(Job(Given(line=line), {"model": echo})).result.pool.confirmed) == 2


def test_the_seed_is_scored_on_resume_after_an_error_at_the_start():
    broken = [True]

    class Fragile(Given):
        def initial_state(self, pool):
            return 1 / 0 if broken else 0

    job = Job(Fragile(), {"model": echo})
    stopped = simulate(job)
    assert "ZeroDivisionError" in stopped.result.detail
    broken.clear()
    assert simulate(job, resume=stopped.log).result.seed_score == 0


@pytest.mark.parametrize(
    ("verdict", "message"),
    [
        (lambda: None, "not Accept"),
        (Repair, "repair_stage()"),
        (lambda: Repair(group=None), "group"),
    ],
)
def test_a_bad_verdict_stops_the_run_and_leaves_a_readable_log(verdict, message):
    class Policy:
        def judge(self, facts):
            return verdict()

    run = simulate(job_of(staleness=Policy()))
    assert message in run.result.detail
    run.replay()


def test_work_that_was_unaffordable_is_done_when_the_budget_grows():
    job = job_of(calls=3, last=6)
    first = simulate(job)
    assert (first.result.stop_reason, first.result.metric_calls) == ("max_metric_calls", 3)
    second = simulate(attrs.evolve(job, budget=Budget(metric_calls=100)), resume=first.log)
    assert (second.result.stop_reason, len(second.result.pool.members)) == ("finished", 7)


def test_a_budget_written_as_a_float_replays():
    simulate(job_of(calls=3e0, last=6)).replay()


@pytest.mark.parametrize("wrong", [{"workers": None}, {"workers": 0}, {"cost": 1.5}, {"cost": -1}])
def test_a_stage_takes_only_whole_numbers(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        Stage(child, **wrong)


def test_a_repair_may_arrive_at_an_artifact_that_was_never_validated():
    async def revise(ctx, item):
        return Work(artifact={"prompt": "revised"})

    async def restore(ctx, item):
        return Work(artifact={"prompt": "child 1"}, parents=[0])

    class Always:
        def judge(self, facts):
            return Repair("it is stale")

    run = simulate(job_of(child, revise, repair=Stage(restore), staleness=Always()))
    assert run.result.pool.newest.artifact == {"prompt": "child 1"}

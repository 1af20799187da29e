"""What keeps a large run cheap must give the same answers as the plain way."""

import random

import attrs
import pytest
import trio
from plain_pareto import plain_survivors
from toy import job_of, only

from flashevolve import Commit, Drop, Member, Pool, Stage, Work, context
from flashevolve import events as ev
from flashevolve.adapters.gepa.paper import selection
from flashevolve.testing import simulate


@pytest.mark.parametrize("seed", range(25))
def test_the_front_kept_up_is_the_front_worked_out_afresh(seed):
    rng, front, members = random.Random(seed), selection.Front(), []
    levels, rows = rng.choice([(0, 1), (0, 0.5, 1), (-2, -1, 0.25, 3)]), range(rng.randint(1, 12))
    for serial in rng.sample(range(30), 30):
        scored = [row for row in rows if seed % 3 or rng.random() < 0.7]
        members.append(Member(serial, {"p": ""}, (), {row: rng.choice(levels) for row in scored}))
        front = front.joined_by(members[-1])
        assert front.survivors() == plain_survivors(members)


@pytest.mark.parametrize("seed", range(10))
def test_a_pool_inherits_the_answers_that_it_would_work_out(seed):
    rng, pool = random.Random(seed), Pool((Member(0, {"p": ""}, provisional=True),))
    for serial in range(1, 60):
        old = rng.choice(pool.members)
        if old.serial and rng.random() < 0.2:
            pool = pool.retract(old.serial)
        else:
            place, scores = rng.choice([serial, old.serial]), {0: rng.randrange(4)}
            unsure, tiebreak = rng.random() < 0.4, rng.randrange(2)
            pool = pool.put(Member(place, {"p": ""}, (), scores, unsure, tiebreak=tiebreak))
        fresh = Pool(pool.members, pool.changes)
        assert (pool.confirmed, pool.best, pool.head) == (fresh.confirmed, fresh.best, fresh.head)


def test_a_wide_fan_out_starts_and_ends_over_several_turns_of_the_loop():
    turns, started, ended = [0], [], []

    class Turns(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            turns[0] += 1

    async def branch(ctx, number):
        started.append(turns[0])
        try:
            return await ctx.complete("model", str(number), metric_call=True)
        finally:
            ended.append(turns[0])

    async def stage(ctx, item):
        trio.lowlevel.add_instrument(Turns())
        async with ctx.fan_out(branch, range(400)) as results:
            await anext(results)
        return Drop("one is enough")

    run = simulate(job_of(Stage(stage, cost=400)))
    assert len(started) == len(ended) == 400
    assert max(map(started.count, started)) == 32
    assert max(map(ended.count, ended)) <= 64
    assert only(ev.Finished, run)[-1].abandoned < 64  # those that waited at the gate stayed there
    run.replay()


def test_nested_fan_outs_finish_when_the_outer_ones_hold_every_place(monkeypatch):
    monkeypatch.setattr(context, "_GROUP_SIZE", 2)
    monkeypatch.setattr(context, "_MAX_GROUPS", 1)

    async def tree(ctx, depth):
        if depth:
            return sum(await ctx.map(tree, [depth - 1] * 5))
        return bool(await ctx.complete("model", "leaf"))

    async def stage(ctx, item):
        return Drop(f"{await tree(ctx, 2)} leaves")

    run = simulate(job_of(Stage(stage, workers=2), last=2))
    assert [event.reason for event in only(ev.Dropped, run)] == ["25 leaves"] * 2
    run.replay()


def test_the_higher_tiebreak_wins_and_extending_scores_join_their_member():
    async def stage(ctx, item):
        return Work(artifact={"prompt": str(item.id)})

    async def score(ctx, item):
        return Commit({item.id // 3: 1}, tiebreak=[0, 2, 1, 2][item.id], extend=True)

    job = job_of(last=3, max_live=1)

    @attrs.frozen(kw_only=True)
    class Extending(type(job.workflow)):
        def admit(self, newest, opening):
            if newest == 2:
                return Work(stage="score", artifact=opening.pool[1].artifact, parents=[1])
            return super().admit(newest, opening)

    workflow = Extending(line=(Stage(stage), Stage(score)), last=3, max_live=1)
    pool = simulate(attrs.evolve(job, workflow=workflow)).result.pool
    assert (pool.version, pool.best.serial, pool.best.scores) == (2, 1, {0: 1, 1: 1})

"""Tokens and money end at most 10% over their cap by the server's count, and half is used."""

import random

import attrs
import pytest
from billing import Server, cases, has_spent, job, replay, run

import flashevolve as fe
from flashevolve.ledger.state import fold_all
from flashevolve.log.files import Cursor, Memory

OMITTED = [(), ("prompt_tokens",), ("completion_tokens",), ("prompt_tokens", "completion_tokens")]


def world(algorithm, seed):
    """Draw a server, rows of very mixed sizes, and a cap on tokens or on money."""
    rng = random.Random(f"{algorithm} {seed}")
    omits = OMITTED[seed // 2 % 4] if seed % 2 else ()
    unseen = {"hidden": rng.choice([0, 30, 300]), "density": rng.uniform(1.5, 5)}
    if omits:  # reasoning that is neither shown nor reported cannot be estimated
        unseen = {"density": rng.uniform(3, 4.5)}
    server = Server(seed, growth=rng.choice([500, 3000, 40_000]), omits=omits, **unseen)
    tokens = rng.choice([8_000, 20_000, 40_000])
    budget = rng.choice([fe.Budget(tokens=tokens), fe.Budget(cost=tokens * 3 / 1e6)])
    sizes = [rng.choice([0, 0, 0, 20, 200]) for _ in range(24)]
    return server, job(algorithm, server, budget, padding=lambda n: "so " * sizes[n])


def share_used(server, budget):
    return server.tokens / budget.tokens if budget.tokens else server.cost / budget.cost


def share_kept(log, job):
    """The price of a last validation, which is kept back even if no candidate comes for it."""
    price = fold_all(Cursor(Memory(log)).records()).call_price.recent
    return len(job.workflow.task.val) / job.budget.usage.times(price)


@pytest.mark.parametrize(("algorithm", "seed"), cases([0, 3, 4, 7], harness=[0]))
def test_a_cap_holds_and_is_used(algorithm, seed):
    server, made = world(algorithm, seed)
    result, log = run(made, server, seed=seed)
    assert share_used(server, made.budget) <= 1.1
    if "no training row fails" not in result.detail:
        assert has_spent(result, "max_tokens", "max_cost"), result.detail
        assert share_used(server, made.budget) + share_kept(log, made) >= 0.5
    assert "cut_off" not in result.bad_replies  # the cap's own bound never spoils a reply
    replay(made, log)
    asked = len(server.requests)
    assert run(made, server, log)[0].stop_reason == result.stop_reason
    assert len(server.requests) == asked


@pytest.mark.parametrize(("algorithm", "seed"), cases([1, 4], harness=[6]))
def test_a_crash_loop_ends_within_one_and_a_half_caps(algorithm, seed):
    (server, made), rng = world(algorithm, seed), random.Random(seed)
    log = b""
    for kills in range(200):
        result, log = run(made, server, log, seed=kills, at_request=rng.randint(1, 1 + 5 * seed))
        if result:
            break
    assert kills and has_spent(result, "max_tokens", "max_cost")
    assert share_used(server, made.budget) <= 1.5
    replay(made, log)


@pytest.mark.parametrize("algorithm", ["lessons", "paper", "ace"])
@pytest.mark.parametrize("seed", range(6))
def test_the_last_candidate_is_validated_and_the_held_out_reserve_is_left(algorithm, seed):
    rng = random.Random(f"{algorithm} {seed}")
    server, cap = Server(seed, hidden=rng.choice([0, 100])), rng.randint(30_000, 60_000)
    made = job(algorithm, server, fe.Budget(tokens=cap))
    made, log, result = (
        attrs.evolve(made, notes={"algorithm": "gepa", "test": [{}] * 2000}),
        b"",
        None,
    )
    for kill in (rng.randint(20, 120) if seed % 2 else None, None):
        result, log = (
            (result, log) if result else run(made, server, log, seed=seed, at_request=kill)
        )
    assert result.stop_reason != "error" and result.best_score > result.seed_score, result.detail
    assert server.tokens <= cap * 5 / 6
    assert algorithm != "ace" or not result.pool.newest.provisional
    replay(made, log)

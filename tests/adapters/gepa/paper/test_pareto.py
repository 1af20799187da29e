import random
from collections import Counter

import pytest
from plain_pareto import fronts

from flashevolve.adapters.gepa.paper.selection import draw, undominated
from flashevolve.pool import Member


def member(serial: int, *scores: float) -> Member:
    return Member(serial, {"prompt": str(serial)}, (), dict(enumerate(scores)))


def random_pool(seed: int, size: int) -> list[Member]:
    rng = random.Random(seed)
    levels, rows = rng.choice([(0, 1), (0, 0.5, 1), (-2, -1, 0.25, 3)]), rng.randint(1, 20)
    return [member(serial, *rng.choices(levels, k=rows)) for serial in range(size)]


def test_a_member_covered_jointly_is_dropped() -> None:
    pool = [member(0, 1, 0, 1, 0), member(4, 1, 1, 0, 0), member(9, 0, 1, 0, 1)]
    assert fronts(pool) == {0: {0, 4}, 1: {4, 9}, 2: {0}, 3: {9}}
    assert undominated(pool) == {0: 2, 9: 2}


def test_of_equal_members_the_latest_survives() -> None:
    assert undominated([member(0, 0, 0), member(1, 0, 0), member(2, 0, 0)]) == {2: 2}


def test_members_may_be_scored_on_different_rows() -> None:
    assert undominated([member(0, 1), Member(1, {"prompt": ""}, (), {7: -1.0})]) == {0: 1, 1: 1}


def test_an_empty_pool_has_nobody_to_draw() -> None:
    with pytest.raises(ValueError, match="no member to draw"):
        draw(undominated([]), random.Random(0))


def test_draws_follow_the_weights() -> None:
    rng = random.Random(0)
    drawn = Counter(draw({7: 3, 2: 1, 5: 0}, rng) for _ in range(4000))
    assert drawn.keys() == {2, 7}
    assert drawn[7] / 4000 == pytest.approx(0.75, abs=0.03)


def test_the_order_of_the_input_does_not_matter() -> None:
    for seed in range(50):
        pool = random_pool(seed, 12)
        weights = undominated(pool)
        assert list(undominated(reversed(pool)).items()) == list(weights.items())
        backwards = dict(reversed(weights.items()))
        assert draw(weights, random.Random(seed)) == draw(backwards, random.Random(seed))


@pytest.mark.parametrize("size", [1, 3, 8, 40])
def test_survivors_agree_with_gepa(size: int) -> None:
    utils = pytest.importorskip("gepa.gepa_utils")
    for seed in range(100):
        pool = random_pool(seed, size)
        # gepa breaks ties in the order it meets them, which for its sets is up to the interpreter.
        ordered = {row: dict.fromkeys(sorted(front)).keys() for row, front in fronts(pool).items()}
        theirs = utils.remove_dominated_programs(ordered, [one.mean for one in pool])
        assert undominated(pool) == Counter(serial for front in theirs.values() for serial in front)

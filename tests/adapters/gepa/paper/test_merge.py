import random
from collections import Counter
from collections.abc import Sequence

import pytest

from flashevolve.adapters.gepa.paper.selection import Merge, find_merge, merge_rows
from flashevolve.pool import Member


def member(serial: int, texts: str, parents: tuple[int, ...], mean: float) -> Member:
    """Each letter of `texts` is one component."""
    return Member(serial, artifact(texts), parents, dict.fromkeys(range(8), mean))


def artifact(texts: str) -> dict[str, str]:
    return dict(zip("xyz", texts, strict=True))


def merged(pool: Sequence[Member], *tried: Merge, seed: int = 0) -> Merge | None:
    """Merge the last two members."""
    return find_merge(pool, [one.serial for one in pool[-2:]], tried, random.Random(seed))


ROOT, LEFT, RIGHT = (
    member(0, "abc", (), 0.25),
    member(3, "Abc", (0,), 0.5),
    member(8, "aBc", (0,), 1),
)


def test_each_side_gives_what_it_changed() -> None:
    assert merged([ROOT, RIGHT, LEFT]) == Merge(3, 8, 0, artifact("ABc"))


def test_the_better_side_wins_a_component_that_both_changed() -> None:
    pool = [ROOT, member(1, "AbL", (0,), 0.5), member(2, "aBR", (0,), 0.75)]
    assert merged(pool) == Merge(1, 2, 0, artifact("ABR"))


def test_equal_sides_toss_for_it() -> None:
    pool = [ROOT, member(1, "AbL", (0,), 0.5), member(2, "aBR", (0,), 0.5)]
    found = {merged(pool, seed=seed) for seed in range(20)}
    assert found == {Merge(1, 2, 0, artifact("ABL")), Merge(1, 2, 0, artifact("ABR"))}


@pytest.mark.parametrize(
    "pool",
    [
        pytest.param([ROOT], id="one survivor"),
        pytest.param([ROOT, LEFT, member(4, "ABc", (3,), 1)], id="one descends from the other"),
        pytest.param([member(0, "abc", (), 0.75), LEFT, RIGHT], id="a better ancestor"),
        pytest.param([ROOT, LEFT, member(4, "Zbc", (0,), 1)], id="both changed the same part"),
        pytest.param([LEFT, RIGHT], id="the ancestor is gone"),
        pytest.param([ROOT, LEFT, member(9, "aBc", (5,), 1)], id="a link is gone"),
    ],
)
def test_pairs_that_do_not_qualify(pool: list[Member]) -> None:
    assert merged(pool) is None


def test_the_pair_must_share_enough_rows() -> None:
    pool, rng = [ROOT, LEFT, RIGHT], random.Random(0)
    assert find_merge(pool, {3, 8, 99}, [], rng, overlap_floor=8)
    assert find_merge(pool, {3, 8, 99}, [], rng, overlap_floor=9) is None


def test_neither_an_ancestor_nor_a_combination_is_tried_twice() -> None:
    assert merged([ROOT, LEFT, RIGHT], Merge(8, 3, 0, artifact("zzz"))) is None
    assert merged([ROOT, LEFT, RIGHT], Merge(3, 8, 1, artifact("ABc"))) is None
    assert merged([ROOT, LEFT, RIGHT], Merge(3, 7, 0, artifact("ABc")))


@pytest.mark.parametrize(
    ("first", "second", "share"), [(0.125, 0.375, 0.75), (0, 0, 0.5), (-2, -1, 0.5), (-1, 0.25, 1)]
)
def test_ancestors_are_drawn_by_their_means(first: float, second: float, share: float) -> None:
    pool = [member(0, "abc", (), first), member(1, "abC", (0,), second)]
    pool += [member(2, "AbC", (1,), 1), member(3, "aBC", (1,), 1)]
    drawn = Counter(found.ancestor for seed in range(500) if (found := merged(pool, seed=seed)))
    assert drawn[1] / 500 == pytest.approx(share, abs=0.06)


def test_a_long_lineage_needs_no_recursion() -> None:
    chain = [member(serial, "Abc", (serial - 1,), 0.5) for serial in range(1, 3000)]
    assert merged([ROOT, *chain, member(3000, "aBc", (0,), 1)])


def random_pool(rng: random.Random) -> list[Member]:
    """Means are distinct, so a pair and an ancestor decide the child."""
    means = sorted(rng.sample(range(1, 64), 7), key=lambda mean: mean + rng.gauss(0, 15))
    pool = [member(0, "abc", (), means[0] / 64)]
    for serial in range(1, 7):
        parents = rng.sample(pool, min(serial, rng.choice([1, 1, 1, 2])))
        texts = {**parents[0].artifact, rng.choice("xyz"): str(serial)}
        lineage = tuple(parent.serial for parent in parents)
        pool.append(member(serial, "".join(texts.values()), lineage, means[serial] / 64))
    return pool


def test_the_possible_merges_agree_with_gepa() -> None:
    gepa = pytest.importorskip("gepa.proposer.merge")
    merges = 0
    for seed in range(40):
        rng = random.Random(seed)
        pool, pair = random_pool(rng), rng.sample(range(1, 7), 2)
        theirs = [
            gepa.sample_and_attempt_merge_programs_by_common_predictors(
                agg_scores=[one.mean for one in pool],
                rng=rng,
                merge_candidates=pair,
                merges_performed=([], []),
                program_candidates=[dict(one.artifact) for one in pool],
                parent_program_for_candidate=[one.parents for one in pool],
            )
            for _ in range(100 if find_merge(pool, pair, [], rng) else 1)
        ]
        ours = {find_merge(pool, pair, [], rng) for _ in theirs}
        assert ours == {one and Merge(one[1], one[2], one[3], one[0]) for one in theirs}
        merges += None not in ours
    assert merges >= 10


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [("LLLRRRTTT", "LLRRT"), ("LRTTTT", "LRTTT"), ("LLLLLT", "LLLLT"), ("LRT", "LRT")],
)
def test_rows_show_each_sides_strengths_first(outcomes: str, expected: str) -> None:
    left, right = (
        Member(0, ROOT.artifact, (), dict(enumerate(won == side for won in outcomes + extra)))
        for side, extra in (("L", "L"), ("R", ""))
    )
    for seed in range(20):
        rows = merge_rows(left, right, random.Random(seed))
        assert len(set(rows)) == len(rows)
        assert "".join(sorted(outcomes[row] for row in rows)) == expected

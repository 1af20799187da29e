"""Intervals and the paired test, against textbook values."""

import itertools
import random

import pytest

from flashevolve.scoring import statistics


def compared(gains):
    return statistics.compare(dict.fromkeys(range(len(gains)), 0), dict(enumerate(gains)))


def test_intervals():
    assert statistics.interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert statistics.interval([1, 2, 3]) == pytest.approx((-0.484, 4.484), abs=1e-3)
    assert statistics.interval([1, 1, 1, 0.5])[1] == 1


@pytest.mark.parametrize(("rows", "t"), [(2, 12.706), (6, 2.571), (10, 2.262), (30, 2.045)])
def test_the_margin_is_students(rows, t):
    assert statistics.margin([1, -1] * (rows // 2)) == pytest.approx(
        t / (rows - 1) ** 0.5, rel=1e-3
    )


def test_values_with_no_spread_are_not_certain():
    assert statistics.margin([0] * 300) == pytest.approx(3 / 300, rel=0.01)  # the rule of three
    assert not compared([1] * 5).is_clear and compared([1] * 6).is_clear


def test_right_and_wrong_answers_get_mcnemars_exact_test():
    found = compared([1] * 9 + [-1] + [0] * 30)
    assert found.p_value == pytest.approx(2 * 11 / 1024)
    assert (found.fixed, found.broken, found.gain) == (tuple(range(9)), (9,), 0.2)
    assert compared([1] * 280 + [-1] * 220).p_value == pytest.approx(0.0073, abs=1e-4)


def test_graded_scores_get_the_exact_permutation_test():
    gains = [0.25, 0.5, -0.25, 0.1, 0.75, 0.3, -0.2]
    sums = [sum(signs) for signs in itertools.product(*((g, -g) for g in gains))]
    share = sum(abs(each) >= sum(gains) - 1e-9 for each in sums) / len(sums)
    assert compared(gains).p_value == pytest.approx(share)


@pytest.mark.parametrize("rows", [4, 15, 60])
def test_equal_prompts_seldom_look_different(rows):
    draw = random.Random(rows).random
    trials = [compared([(draw() < 0.7) - (draw() < 0.7) for _ in range(rows)]) for _ in range(200)]
    assert sum(each.is_clear for each in trials) <= 10


def test_the_interval_of_a_gain_stays_within_the_scale():
    assert compared([1] * 9 + [0]).interval == pytest.approx((0.674, 1), abs=1e-3)
    assert compared([10] * 9 + [0]).interval == pytest.approx((6.74, 11.26), abs=1e-2)


@pytest.mark.parametrize(("rows", "lost", "exact"), [(100, 0, 0.0295), (100, 3, 0.0757)])
def test_the_least_gain_is_clopper_and_pearsons_if_rows_can_only_fail(rows, lost, exact):
    gains = {row: -float(row < lost) for row in range(rows)}
    assert statistics.least_gain(gains) == pytest.approx(-exact, abs=0.0007)


@pytest.mark.parametrize("margin", [0.005, 0.01, 0.03, 0.05, 0.1, 0.3])
def test_the_rows_that_are_asked_for_do_rule_out_the_loss(margin):
    rows = statistics.rows_to_rule_out(margin)
    assert statistics.least_gain(dict.fromkeys(range(rows), 0.0)) > -margin
    assert statistics.least_gain(dict.fromkeys(range(int(0.85 * rows)), 0.0)) < -margin


@pytest.mark.parametrize(("flips", "size"), [(0, 1), (0.02, 1), (0.1, 1), (0.02, 5)])
def test_a_loss_as_large_as_the_margin_passes_at_most_one_time_in_twenty(flips, size):
    rng, passed = random.Random(0), 0
    groups = [row // size for row in range(120 * size)]
    for _ in range(400):
        changes = rng.choices([1, -1, 0], [flips, flips + 0.03, 0.97 - 2 * flips], k=120)
        gains = {row: changes[group] for row, group in enumerate(groups)}
        passed += statistics.least_gain(gains, groups) > -0.03
    assert passed <= 20

"""The kit's samples keep up with what each algorithm really shows its policy."""

import pytest
import real_items
from sandboxing import needs_sandbox

from flashevolve.adapters.evolve.program.workflow import RebaseIfOvertaken
from flashevolve.testing import check_policy
from flashevolve.testing.contract import Shape, built_in_shapes, form_of

NAMES = [pytest.param(x, marks=[needs_sandbox] * (x == "meta-harness")) for x in real_items.RUNS]


@pytest.mark.parametrize("name", NAMES)
def test_the_samples_have_every_form_that_a_run_has(name):
    real, kept = Shape.of(real_items.RUNS[name]()), built_in_shapes()[name]
    for part in ("items", "seeds", "added", "scored"):
        missing = {*map(form_of, getattr(real, part))} - {*map(form_of, getattr(kept, part))}
        assert not missing, "run: python tests/testing/real_items.py"
    assert real.items and real.retracts <= kept.retracts


def test_a_policy_that_relies_on_its_own_algorithm_passes():
    check_policy(RebaseIfOvertaken(), algorithms="evolve-program", examples=30)

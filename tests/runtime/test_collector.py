"""`short_gc_pauses`, and what a run does to the garbage collector without it."""

import gc
import weakref

import pytest
from toy import job_of

from flashevolve import run
from flashevolve.runtime import collector


def test_the_collector_is_spared_only_while_runs_go_on(monkeypatch):
    class Cycle:
        def __init__(self):
            self.me = self

    monkeypatch.setattr(collector, "_SLOW_SECONDS", -1)
    settings, cycle = (gc.get_threshold(), gc.callbacks.copy()), Cycle()
    alive = weakref.ref(cycle)
    with collector.short_gc_pauses():
        with collector.short_gc_pauses():
            gc.collect()
        del cycle
        gc.collect()
        assert alive() and gc.get_freeze_count() > 1000
    gc.collect()
    assert not alive() and not gc.get_freeze_count()
    assert (gc.get_threshold(), gc.callbacks) == settings


@pytest.mark.parametrize("missing", ["freeze", "get_freeze_count", "callbacks", "set_threshold"])
def test_another_interpreters_collector_is_left_alone(monkeypatch, missing):
    threshold = gc.get_threshold()
    monkeypatch.delattr(gc, missing)
    with collector.short_gc_pauses():
        assert gc.get_threshold() == threshold


def test_a_program_may_clear_the_collectors_callbacks_during_a_run(monkeypatch):
    threshold = gc.get_threshold()
    monkeypatch.setattr(gc, "callbacks", [])
    with collector.short_gc_pauses():
        gc.callbacks.clear()
    assert gc.get_threshold() == threshold


def test_a_run_leaves_its_hosts_collector_alone():
    def model(_):
        seen.append((gc.get_threshold(), gc.callbacks.copy()))
        return "ok"

    seen, before = [], (gc.get_threshold(), gc.callbacks.copy())
    run(job_of(model=model))
    assert seen == [before] * 2

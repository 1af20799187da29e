"""A log with what format 4 added: release 0.2.0 took over a killed run of 0.1.0's toy workflow.

It must never be regenerated.
"""

import shutil
from pathlib import Path

import attrs
import pytest
from toy import job_of, only, records_of

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import ConfigError, LogTooNew, ReplayDiverged
from flashevolve.log import serialization, upgrade
from flashevolve.log.codec import HEADER, Encoder
from flashevolve.testing import simulate, toy_job

KEPT = Path(__file__).parent / "format_4"


def edited(log, change):
    """The log with `change` applied to each event."""
    records, encode = records_of(log), Encoder().encode
    for record in records:
        for place, event in enumerate(record):
            record[place] = change(event)
            ev.stamp(record[place], event.record, event.time)
    return HEADER + b"".join(map(encode, records))


def written_by(release, log):
    return edited(log, lambda e: attrs.evolve(e, release=release) if type(e) is ev.Began else e)


def misquoting(when):
    """A change to the requests of some records, as if other code had made them."""

    def change(event):
        if isinstance(event, ev.ModelCalled) and when(event.record):
            return attrs.evolve(event, request={**event.request, "messages": []})
        return event

    return change


def replayed(log, folder):
    (folder / "events.jsonl").write_bytes(log)
    return fe.replay(folder)


def test_it_opens_replays_and_resumes(tmp_path):
    folder = shutil.copytree(KEPT, tmp_path / "run")
    events = list(fe.History(folder).events())
    releases = [x.release for x in events if isinstance(x, ev.Began | ev.Upgraded)]
    assert releases == ["0.1.0", "0.2.0"]
    assert any(x.reason == "begun by an earlier release" for x in events if type(x) is ev.Dropped)
    before = fe.History(folder).result()
    assert fe.replay(folder).records == events[-1].record + 1
    budget = fe.Budget(metric_calls=before.metric_calls + 60)
    after = fe.run(attrs.evolve(toy_job(), budget=budget, run_dir=folder))
    assert after.metric_calls > before.metric_calls
    assert set(before.pool.confirmed) <= set(after.pool.confirmed)
    fe.replay(folder)


def test_a_run_is_handed_over_wherever_it_was_killed_and_again_within_the_upgrade():
    job = attrs.evolve(toy_job(), budget=fe.Budget(metric_calls=80))
    whole = simulate(job)
    for kept in range(1, len(records_of(whole.log)), 13):
        old = written_by("0.1.0", whole.cut(kept))
        upgraded = simulate(job, resume=old)
        for run in (upgraded, simulate(job, resume=upgraded.cut(kept + 1))):
            assert [event.record for event in only(ev.Upgraded, run)] == [kept]
            assert run.result.seed_score is not None and run.result.metric_calls <= 80
            assert run.result.pool.members == run.result.pool.confirmed
            assert run.replay().unchecked == ()


def test_replay_is_lenient_only_with_the_records_of_another_release(tmp_path):
    job = toy_job()
    log = simulate(job, resume=written_by("0.1.0", simulate(job).cut(40))).log
    [part] = replayed(edited(log, misquoting(lambda record: 20 < record < 40)), tmp_path).skipped
    assert (part.release, part.first > 20, part.last) == ("0.1.0", True, 39)
    with pytest.raises(ReplayDiverged):
        replayed(edited(log, misquoting(lambda record: record > 40)), tmp_path)


def test_a_users_own_workflow_keeps_its_work_in_flight_and_must_replay_in_full():
    job = job_of(last=5)
    whole = simulate(job)
    resumed = simulate(job, resume=written_by("0.1.0", whole.cut(12)))
    assert [event.restarts for event in only(ev.Upgraded, resumed)] == [False]
    assert resumed.result.metric_calls == whole.result.metric_calls
    assert resumed.replay().unchecked == ()
    with pytest.raises(ReplayDiverged):
        attrs.evolve(resumed, log=edited(resumed.log, misquoting(lambda n: n < 12))).replay()


def test_a_run_of_a_later_release_is_not_resumed():
    with pytest.raises(LogTooNew, match=r"release 0\.10\.0 wrote this run"):
        simulate(toy_job(), resume=written_by("0.10.0", simulate(toy_job()).cut(5)))


def test_a_workflow_that_this_release_lacks_is_reported_by_replay(tmp_path):
    def withdrawn(event):
        if not isinstance(event, ev.Began):
            return event
        return attrs.evolve(event, release="0.1.0", workflow={"@type": "flashevolve:withdrawn"})

    log = edited(simulate(toy_job()).cut(9), withdrawn)
    assert replayed(log, tmp_path).unchecked == ("records 0 to 8 need release 0.1.0",)
    with pytest.raises(ConfigError, match="this release has no flashevolve:withdrawn"):
        fe.Job.load(tmp_path, models={"model": print})


@pytest.mark.parametrize("id", upgrade.CLASSES)
def test_every_id_names_a_class_at_its_true_place(id):
    kind = upgrade.class_with(id)
    assert f"{kind.__module__}:{kind.__qualname__}" == f"flashevolve.{upgrade.CLASSES[id]}"


def test_old_fields_are_renamed_or_dropped(monkeypatch):
    id = "flashevolve.policies.staleness:Guarded"
    monkeypatch.setitem(upgrade.FIELDS, id, {"gap": "max_gap", "strict": None})
    old = {"@type": id, "@behaviour": 1, "gap": 7, "strict": True}
    rebuilt = serialization.rebuild(old)
    assert rebuilt.max_gap == 7
    assert serialization.difference({"x": old}, {"x": serialization.describe(rebuilt)}) is None


def test_another_choice_of_an_earlier_ledger_is_no_fault_in_a_users_workflow():
    def reworded(event):
        return attrs.evolve(event, cost=9) if isinstance(event, ev.Started) else event

    run = simulate(job_of(last=2))
    old = attrs.evolve(run, log=edited(written_by("0.1.0", run.log), reworded))
    assert old.replay().unchecked == (f"records 0 to {run.records - 1} need release 0.1.0",)

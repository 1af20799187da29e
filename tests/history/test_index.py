"""The index is only a cache: with it, without it or with a bad one, the results are the log's."""

import functools
import json
import math
from collections import Counter

import attrs
import pytest
import trio
from toy import gepa_job, job_of

import flashevolve as fe
from flashevolve._util.packing import Flattener, Unflattener
from flashevolve.errors import LogDamaged, ResumeMismatch
from flashevolve.history import index
from flashevolve.history.history import entries_of, state_of, story_of
from flashevolve.history.index import Index
from flashevolve.history.stories import Listing, is_listed, stories
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import fold_all
from flashevolve.log import codec
from flashevolve.log.files import Cursor, File, Memory
from flashevolve.runtime.running import Recorder
from flashevolve.testing import simulate
from flashevolve.values import FrozenMap


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(codec, "SEGMENT_RECORDS", 12)


@functools.cache
def sample(seed=3):
    job = gepa_job("reflective", calls=42, seed=seed)
    return job, simulate(job, seed=seed, faults=0.1)


def opened(folder, workflow):
    """The ledger that a resume starts with. It leaves the index that the resume would."""

    async def keep_index():
        async with recorder.keeping_index():
            pass

    recorder = Recorder(File(folder), ledger := Ledger(workflow), None)
    trio.run(keep_index)
    return ledger


def covered(folder, workflow=None):
    snapshot = Index(File(folder), workflow).load()
    return snapshot.place.records if snapshot else 0


@pytest.fixture
def folder(tmp_path):
    job, run = sample()
    run.save(tmp_path / "run")
    opened(tmp_path / "run", job.workflow)
    assert covered(tmp_path / "run", job.workflow) > run.records - 24
    return tmp_path / "run"


def assert_as_the_log(folder):
    history = fe.History(folder)
    assert state_of(history) == fold_all(Cursor(File(folder)).records())
    listed = filter(is_listed, stories(history.events()).values())
    fields = ("item", "metric_calls", "tokens", "fate", "reason")
    told = [[getattr(story, name) for name in fields] for story in listed]
    assert [[getattr(entry, name) for name in fields] for entry in entries_of(history)] == told


def test_at_every_cut_the_index_gives_what_the_log_does(tmp_path):
    job, run = sample()
    whole, log = Ledger(job.workflow), tmp_path / "events.jsonl"
    for records, record in enumerate(Cursor(Memory(run.log)).records(), 1):
        whole.restore(record)
        torn = (-1, 0, 9)[records % 3]  # no line break, a clean cut, or some of the next record
        log.write_bytes(run.log[: len(run.cut(records)) + torn])
        ledger = opened(tmp_path, job.workflow)
        assert (ledger.records, ledger.state) == (records, whole.state)
        assert ledger.reduced() == whole.reduced()
        assert covered(tmp_path, job.workflow) > records - 24
        assert_as_the_log(tmp_path)


def test_later_events_leave_a_snapshot_alone():
    def flattened(snapshot):
        return Flattener().flatten([snapshot.state, snapshot.listing], index._CLASSES)

    job, run = sample()
    ledger, listing, taken = Ledger(job.workflow), Listing(), []
    for record in Cursor(Memory(run.log)).records():
        ledger.restore(record)
        for event in record:
            listing.add(event)
        if not ledger.records % 7:
            snapshot = index.Snapshot.of(None, ledger.state, listing)
            taken.append((snapshot, flattened(snapshot)))
    assert [flattened(snapshot) for snapshot, _ in taken] == [lines for _, lines in taken]


def test_a_run_keeps_its_index_and_resumes_from_it(tmp_path):
    job = attrs.evolve(sample()[0], run_dir=tmp_path)
    for calls in (30, 55, 80):
        result = fe.run(attrs.evolve(job, budget=fe.Budget(metric_calls=calls)))
        assert covered(tmp_path, job.workflow) > fe.replay(tmp_path).records - 24
        assert fe.History(tmp_path).result() == result
        assert_as_the_log(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events.jsonl", "index.jsonl"]


def test_a_short_run_has_no_index(tmp_path):
    fe.run(attrs.evolve(job_of(), run_dir=tmp_path))
    fe.History(tmp_path).result()
    assert [path.name for path in tmp_path.iterdir()] == ["events.jsonl"]


def test_an_items_story_is_read_from_its_own_segments(tmp_path):
    runs = (simulate(gepa_job("reflective", calls=55, seed=n), seed=n) for n in range(100))
    next(run for run in runs if any(s.sources for s in stories(run.events).values())).save(tmp_path)
    history = fe.History(tmp_path)
    items = stories(history.events())
    for item in items:
        assert story_of(history, item) == stories(history.events(), every_call=item)[item]
    assert story_of(history, len(items)) is None


def foreign(path):
    job, other = sample(seed=4)
    other.save(path.parent / "other")
    opened(path.parent / "other", job.workflow)
    return (path.parent / "other" / path.name).read_bytes()


@pytest.mark.parametrize(
    "spoilt",
    [
        lambda path: b"",
        lambda path: b"[]\n",
        lambda path: path.read_bytes()[:300],
        lambda path: path.read_bytes()[: path.stat().st_size // 2],
        lambda path: path.read_bytes().replace(b"topic", b"tonic"),
        lambda path: path.read_bytes().replace(b'"offset": ', b'"offset": 1'),
        lambda path: path.read_text().encode("utf-16"),
        foreign,
    ],
)
def test_a_bad_index_is_ignored_and_rebuilt(folder, spoilt):
    path, before = folder / "index.jsonl", covered(folder)
    path.write_bytes(spoilt(path))
    assert not covered(folder)
    assert_as_the_log(folder)
    assert covered(folder) == before


def test_an_index_ahead_of_its_log_or_far_behind_is_replaced(folder):
    run = sample()[1]
    (folder / "events.jsonl").write_bytes(run.cut(30))
    assert_as_the_log(folder)
    assert covered(folder) == 24
    (folder / "events.jsonl").write_bytes(run.log)
    assert_as_the_log(folder)
    assert covered(folder) > run.records - 24


def test_changed_code_does_not_use_the_index(folder, monkeypatch):
    workflow, source_crc = sample()[0].workflow, index._source_crc
    edited = type(workflow).__module__
    monkeypatch.setattr(index, "_source_crc", lambda name: source_crc(name) + (name == edited))
    assert covered(folder) and not covered(folder, workflow)
    monkeypatch.setattr(index, "_source_crc", lambda name: source_crc(name) + 1)
    assert not covered(folder)


def test_a_folder_that_cannot_be_written_is_still_read(folder, monkeypatch):
    def refuse(path, flags):
        raise PermissionError(path)

    (folder / "index.jsonl").unlink()
    monkeypatch.setattr(index, "open_privately", refuse)
    assert_as_the_log(folder)
    assert [path.name for path in folder.iterdir()] == ["events.jsonl"]


def test_damage_that_a_reader_skips_is_found_by_resume_and_replay(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_EDGE", 100)
    job, run = sample()
    run.save(tmp_path)
    opened(tmp_path, job.workflow)
    log = run.log.replace(b'"n":20,', b'"n":21,')
    (tmp_path / "events.jsonl").write_bytes(log)
    assert fe.History(tmp_path).result().pool == run.result.pool
    for use in (lambda: fe.run(attrs.evolve(job, run_dir=tmp_path)), lambda: fe.replay(tmp_path)):
        with pytest.raises(LogDamaged, match="line 22"):
            use()
    assert (tmp_path / "events.jsonl").read_bytes() == log


def test_another_workflow_is_refused_as_before(folder):
    job = sample()[0]
    other = attrs.evolve(job, workflow=attrs.evolve(job.workflow, minibatch=1), run_dir=folder)
    with pytest.raises(ResumeMismatch, match="minibatch"):
        fe.run(other)


@pytest.mark.parametrize(("classes", "cached"), [(None, False), ((), True)])
def test_a_reducer_is_cached_only_if_its_workflow_says_so(tmp_path, monkeypatch, classes, cached):
    job = job_of(last=12, max_live=1)
    monkeypatch.setattr(type(job.workflow), "state_classes", classes)
    simulate(job).save(tmp_path)
    assert opened(tmp_path, job.workflow).reduced() == ((12, {}) if cached else None)
    assert covered(tmp_path) and bool(covered(tmp_path, job.workflow)) == cached


@attrs.frozen
class Pair:
    left: object
    right: object


def test_flattening_keeps_types_and_sharing_and_makes_only_listed_classes():
    shared = ["long " * 40, 1 << 20_000, -math.inf, None, True, "\ud800"]
    value = Pair({(1, 2): frozenset("a"), 3: {4}}, (FrozenMap(a=shared), Counter("aa"), shared))
    lines = Flattener().flatten([value], [Pair])
    assert all(json.loads(line) for line in lines[:1])
    [back] = Unflattener().values(lines, [Pair])
    assert back == value
    assert list(map(type, back.right)) == [FrozenMap, Counter, list]
    assert back.right[0]["a"] is back.right[2]
    with pytest.raises(TypeError, match="not among the listed"):
        Flattener().flatten([value], [])
    with pytest.raises(KeyError):
        Unflattener().values(lines, [])


def test_surrogates_that_json_joins_do_not_shift_the_texts_in_the_index(tmp_path):
    pair, lines = "\ud83d" + "\ude00", "".join(f"advice {n**9}\n" for n in range(400))

    async def child(ctx, item):
        return fe.Work(artifact={"prompt": f"{pair}{lines}lesson {item.id}"})

    job = attrs.evolve(job_of(child, last=9, max_live=1), run_dir=tmp_path)
    fe.run(job)
    assert covered(tmp_path)
    assert_as_the_log(tmp_path)

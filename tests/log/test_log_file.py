"""The log's format, its reader, and what happens to the file when things go wrong."""

import errno
import functools
import json
import math
import os
import subprocess
import sys
import zlib
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import job_of, only, records_of, seeded

import flashevolve
from flashevolve import History, Work
from flashevolve import events as ev
from flashevolve.errors import ConfigError, LogDamaged, LogLocked, LogTooNew, LogWriteFailed
from flashevolve.log.codec import HEADER, Decoder, Encoder
from flashevolve.log.files import Cursor, File, Memory, Writer
from flashevolve.policies import Reflective
from flashevolve.testing import simulate, toy_job
from flashevolve.values import plain

FIRST_FORMAT = Path(__file__).parents[1] / "released" / "format_1"


@functools.cache
def sample():
    return simulate(toy_job(Reflective(), metric_calls=20)).log


def line_of(body):
    body = body.encode()
    return b'{"crc":"%08x",%b\n' % (zlib.crc32(body), body)


def read_in_pieces(log, places):
    decoder, places = Decoder(), sorted(places)
    pieces = (log[a:b] for a, b in zip([0, *places], [*places, None], strict=True))
    return [*(record for piece in pieces for record in decoder.feed(piece)), *decoder.finish()]


PLACES = st.floats(0, 1, exclude_max=True).map(lambda share: int(share * len(sample())))
TEXT = st.sampled_from(["$", "=", "", "→\u2028\n", "\ud800", "\0", "long " * 40, "\udfff" * 200])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
).map(plain)


@seeded(100)
@given(st.lists(PLAIN, min_size=1, max_size=3))
def test_plain_data_comes_back_whole(values):
    encoder, log = Encoder(), HEADER
    for number, value in enumerate(values):
        ev.stamp(event := ev.CodeCalled(1, "1", [value], value), number, 0.0)
        log += encoder.encode([event])
    assert log.isascii()
    assert all(json.loads(line) for line in log.splitlines())
    assert ascii([record[0].value for record in records_of(log)]) == ascii(values)


@seeded(40)
@given(st.lists(PLACES, max_size=8), PLACES, st.sampled_from([b"\n", b"\r\n"]))
def test_any_prefix_in_any_pieces_gives_its_whole_records(places, end, newline):
    log = sample().replace(b"\n", newline)[:end]
    whole = sum(line.strip() in sample().splitlines()[1:] for line in log.split(b"\n"))
    assert read_in_pieces(log, places) == records_of(sample())[:whole]


@seeded(30)
@given(st.lists(PLACES, max_size=8))
def test_a_follower_sees_each_record_once_however_the_file_grows(places):
    cursor, seen = Cursor(storage := Memory()), []
    for place in [*sorted(places), len(sample()) - 1, len(sample())]:
        storage.data[:] = sample()[:place]
        seen += cursor.records()
    assert seen == records_of(sample())


@seeded(100)
@given(PLACES, st.integers(1, 255))
def test_an_altered_byte_is_never_served(place, mask):
    log = bytearray(sample())
    log[place] ^= mask
    try:
        records = records_of(bytes(log))
    except (LogDamaged, LogTooNew):
        return
    assert place == len(log) - 1
    assert records == records_of(sample())[: len(records)]


def test_a_follower_carries_on_when_a_resume_replaces_a_torn_tail():
    first, second, *_ = records_of(sample())
    storage = Memory(b"".join(sample().splitlines(keepends=True)[:2]) + b'{"crc":"torn')
    follower, resumer = Cursor(storage), Cursor(storage)
    assert list(follower.records()) == list(resumer.records()) == [first]
    Writer(resumer).append(second)
    assert list(follower.records()) == [second]


def test_a_resume_may_replace_a_torn_tail_in_the_middle_of_a_read():
    first, second, *_ = records_of(sample())
    storage = Memory(b"".join(sample().splitlines(keepends=True)[:2]) + b'{"crc":"torn')
    reading, resumer = Cursor(storage).records(), Cursor(storage)
    assert [next(reading)] == list(resumer.records()) == [first]
    Writer(resumer).append(second)
    assert list(reading) == [second]


def test_a_long_text_is_stored_once_even_across_a_resume():
    async def stage(ctx, item):
        for _ in range(4):
            await ctx.complete("model", "a long prompt. " * 20)

    job = job_of(stage, model=lambda messages: "ok")
    assert simulate(job, resume=simulate(job).cut(4)).log.count(b"a long prompt.") == 20


def test_a_log_in_the_first_format_still_reads_and_is_written_the_same():
    log = (FIRST_FORMAT / "events.jsonl").read_bytes()
    records, encoder = records_of(log), Encoder()
    kinds = {type(event).__name__ for record in records for event in record}
    assert kinds == set(ev.__all__) - {
        "Event",
        "Effect",
        "Call",
        "Ended",
        "Failure",
        "Amended",
        "Unrecorded",
        "Upgraded",
        "Closing",
        "Unpaused",
        "Hinted",
        "Vetoed",
        "Withdrawn",
    }
    assert b"".join(map(encoder.encode, records)) == log.partition(b"\n")[2]
    assert History(FIRST_FORMAT).result().stop_reason


@pytest.fixture
def job(tmp_path):
    return attrs.evolve(job_of(last=3), run_dir=tmp_path)


@pytest.fixture
def path(job):
    simulate(job).save(job.run_dir)
    return job.run_dir / "events.jsonl"


@pytest.mark.parametrize(
    "edit",
    [
        lambda log: log[:-20],
        lambda log: log[:-1],
        lambda log: log[:-20] + b"\0" * 4096,
        lambda log: log[:-1] + b"\0" * 4096,
        lambda log: log[:10],
        lambda log: b"",
        lambda log: log.replace(b"\n", b"\r\n"),
        lambda log: log.replace(b"\n", b"\r\n")[:-1],
        lambda log: b"\xef\xbb\xbf" + log,
        lambda log: log + b"\n\n",
    ],
)
def test_a_torn_or_reencoded_log_resumes(job, path, edit):
    path.write_bytes(edit(path.read_bytes()))
    before = records_of(path.read_bytes())
    assert flashevolve.run(job).metric_calls == 4
    assert records_of(path.read_bytes())[: len(before)] == before
    flashevolve.replay(job.run_dir)


def without_line(log, number):
    lines = log.splitlines(keepends=True)
    return b"".join(lines[:number] + lines[number + 1 :])


def with_record(events, time="9"):
    def edit(log):
        number = log.count(b"\n") - 1
        return log + line_of(f'"n":{number},"t":{time},"events":{events}}}')

    return edit


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda log: log.replace(b"re: seed", b"re: weed"), LogDamaged, "fails its checksum"),
        (lambda log: log[:-3] + b"x}\n", LogDamaged, "fails its checksum"),
        (lambda log: without_line(log, 2), LogDamaged, "line 3, holds record 2 where 1"),
        (lambda log: without_line(log, 0), LogDamaged, "header"),
        (lambda log: log + log, LogDamaged, "checksum"),
        (lambda log: log.decode().encode("utf-16"), LogDamaged, "UTF-8"),
        (lambda log: b"my notes", LogDamaged, "header"),
        (lambda log: log.replace(HEADER, HEADER.replace(b"}", b"0}")), LogTooNew, "Upgrade"),
        (with_record("[]"), LogDamaged, "not a record"),
        (with_record('[{"type":"Event"}]'), LogDamaged, "not a record"),
        (with_record('[{"type":"Stopped","reason":{"$":"ab"}}]'), LogDamaged, "not a record"),
        (with_record('[{"type":"Stopped","reason":""}]', "NaN"), LogDamaged, "not a record"),
        (with_record('[{"type":"Dropped","item":77,"reason":""}]'), LogDamaged, "not follow"),
    ],
)
def test_a_bad_log_is_refused_and_left_alone(job, path, edit, error, message):
    path.write_bytes(log := edit(path.read_bytes()))
    for use in (lambda: flashevolve.run(job), History(job.run_dir).result):
        with pytest.raises(error, match=message):
            use()
    assert path.read_bytes() == log
    assert not History(job.run_dir).is_live()


def test_a_second_writer_is_refused(job, path):
    log, first = path.read_bytes(), File(job.run_dir)
    first.lock()
    with pytest.raises(LogLocked):
        flashevolve.run(job)
    assert History(job.run_dir).is_live()
    assert path.read_bytes() == log
    first.close()
    flashevolve.run(job)


def test_a_file_system_without_locks_is_a_typed_error(job, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(LogWriteFailed, match="No locks"):
        flashevolve.run(job)


@pytest.mark.parametrize("share", [0.0, 0.5, 0.8, 0.99])
def test_a_full_disk_stops_the_run_and_it_resumes(job, monkeypatch, share):
    room, path = int(share * len(simulate(job).log)), job.run_dir / "events.jsonl"
    write = os.write

    def write_until_full(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            return write(descriptor, data)
        if (left := room - path.stat().st_size) <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:left])

    room = min(room, len(simulate(job).log) - 300)  # a real run's times may be shorter to write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_until_full)
        with pytest.raises(LogWriteFailed, match="No space left"):
            flashevolve.run(job)
    kept = records_of(path.read_bytes())
    assert flashevolve.run(job).metric_calls == 4
    assert records_of(path.read_bytes())[: len(kept)] == kept
    flashevolve.replay(job.run_dir)


def test_history_follows_a_growing_log(tmp_path):
    run, history = simulate(toy_job()), History(tmp_path)
    assert not history.is_live()
    with pytest.raises(ConfigError, match="not a run folder"):
        history.result()
    (tmp_path / "events.jsonl").write_bytes(run.cut(5))
    assert history.result().stop_reason is None
    (tmp_path / "events.jsonl").write_bytes(run.log)
    assert history.result() == attrs.evolve(run.result, run_dir=tmp_path)
    last = run.result.pool.version
    assert [history.result(at).pool.version for at in range(last + 1)] == list(range(last + 1))
    for missing in (-1, last + 1):
        with pytest.raises(ConfigError, match="no version"):
            history.result(missing)


def test_outputs_with_no_plain_form_do_not_stop_the_run():
    class Local:
        pass

    def odd():
        cycle = []
        cycle.append(cycle)
        numbers = [math.nan, -math.inf, 10**5000]
        return {"$": lambda: 1, "=": Local(), 3: numbers, "cycle": cycle, "set": {2, 1}}

    async def stage(ctx, item):
        await ctx.call(lambda _: odd(), odd())
        return Work(artifact={"prompt": "new", "$": "dollar"}, data=odd())

    run = simulate(job_of(stage))
    assert only(ev.CodeCalled, run)[0].value == {
        "$": "<function>",
        "=": "<Local>",
        "3": ["nan", "-inf", "<int>"],
        "cycle": ["<nested>"],
        "set": [1, 2],
    }
    assert run.result.best["$"] == "dollar"
    run.replay()


def test_any_text_survives_an_ascii_locale(tmp_path):
    script = """if True:
        import attrs, flashevolve, toy
        text = "\\u2192 \\ud800 \\u2028" * 50
        async def stage(ctx, item):
            reply = await ctx.complete("model", text)
            return flashevolve.Work(artifact={"prompt": reply.text})
        job = attrs.evolve(toy.job_of(stage), run_dir="run")
        flashevolve.run(job)
        assert flashevolve.History("run").result().best == {"prompt": f"re: {text}"}
        flashevolve.replay("run")
    """
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    env = {**os.environ, **locale, "PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)

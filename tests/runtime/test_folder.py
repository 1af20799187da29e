"""Listing, following and controlling runs through their folders, as another process would."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import attrs
import pytest
import quiz
import trio
from toy import echo, job_of, records_of

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import ConfigError, NotTaken
from flashevolve.log import codec
from flashevolve.log.files import Cursor, File, Writer
from flashevolve.runtime.folder import REQUESTS, answer_requests
from flashevolve.testing import simulate

RELEASED = Path(__file__).parents[1] / "released"


class Held:
    """A model that answers only once it is let go."""

    def __init__(self):
        self.go, self.asked = threading.Event(), 0

    def __call__(self, messages):
        self.asked += 1
        self.go.wait()
        return echo(messages)


@pytest.fixture
def model():
    yield (held := Held())
    held.go.set()


@pytest.fixture
def job(tmp_path, model):
    return attrs.evolve(job_of(last=6, model=model), run_dir=tmp_path / "run")


@pytest.fixture
def folder(job):
    return fe.RunFolder(job.run_dir)


@pytest.fixture
def live(job, model):
    with fe.Host() as host:
        run = host.start(job)
        quiz.until(lambda: model.asked)
        yield run


def killed(run_dir, records=6):
    run_dir.mkdir(parents=True, exist_ok=True)
    log = simulate(job_of(last=6)).cut(records)
    (run_dir / "events.jsonl").write_bytes(log + b'{"crc":"torn')
    return fe.RunFolder(run_dir)


def test_a_live_run_is_cancelled(live, folder):
    assert folder.status().status == "running"
    assert folder.unpause().status == "running"
    assert folder.cancel().status == folder.cancel().status == "cancelled"
    assert live.wait().stop_reason == "cancelled"
    for refused in (folder.pause, folder.unpause):
        with pytest.raises(NotTaken, match="was cancelled") as raised:
            refused()
        assert raised.value.status == "cancelled"
    assert list((folder.run_dir / REQUESTS).iterdir()) == []
    fe.replay(folder.run_dir, workflow=job_of(last=6).workflow)


def test_a_pause_waits_for_the_calls_in_flight_and_loses_none(live, folder, model):
    folder.send(ev.Stopped("paused"))
    with pytest.raises(TimeoutError):
        folder.pause(timeout=0.1)
    with pytest.raises(NotTaken, match="is stopping"):
        folder.send(ev.Unpaused())
    model.go.set()
    assert folder.pause().status == "paused"
    assert live.wait().model_calls == model.asked
    assert (folder.unpause().status, folder.result().stop_reason) == ("waiting", "paused")
    live.resume()
    assert live.wait().stop_reason == "finished"
    with pytest.raises(NotTaken, match="has finished"):
        folder.cancel()
    fe.replay(folder.run_dir, workflow=job_of(last=6).workflow)


@pytest.mark.parametrize("forged", [ev.Stopped("finished"), ev.Dropped(0, "")])
def test_a_run_refuses_what_is_not_for_others_to_say(live, folder, forged):
    with pytest.raises(NotTaken, match="no such request"):
        folder.send(forged)
    assert forged not in list(folder.events())


def test_a_request_that_cannot_be_read_is_answered(live, folder):
    (requests := folder.run_dir / REQUESTS).mkdir()
    (requests / "1.draft").write_text('{"type": "FromALaterRelease"}')
    (requests / "1.draft").rename(requests / "1.sent")
    quiz.until((requests / "1.answered").exists)
    assert "cannot read" in json.loads((requests / "1.answered").read_text())
    assert folder.status().status == "running"


def test_a_run_without_a_process_is_paused_and_cancelled_all_the_same(tmp_path):
    folder = killed(tmp_path)
    assert (folder.status().status, folder.status().stop_reason) == ("waiting", None)
    with pytest.raises(NotTaken, match="no process"):
        folder.send(ev.Unpaused())
    steps = folder.pause, folder.pause, folder.unpause, folder.unpause, folder.pause, folder.cancel
    assert [(each.status, each.cursor) for each in (step() for step in steps)] == [
        ("paused", 6), ("paused", 6), ("waiting", 7), ("waiting", 7), ("paused", 8),
        ("cancelled", 9),
    ]  # fmt: skip
    assert fe.run(attrs.evolve(job_of(last=6), run_dir=tmp_path)).stop_reason == "finished"
    fe.replay(tmp_path, workflow=job_of(last=6).workflow)


def test_a_request_that_nobody_takes_in_time_is_withdrawn(tmp_path):
    folder, deaf = killed(tmp_path), File(tmp_path)
    deaf.lock()
    with pytest.raises(TimeoutError):
        folder.send(ev.Unpaused(), timeout=0.1)
    assert list((tmp_path / REQUESTS).iterdir()) == []
    deaf.close()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_log_tells_whether_a_run_that_died_had_taken_a_request(tmp_path, is_recorded):
    folder, log, taken = killed(tmp_path), File(tmp_path), []
    log.lock()

    def take_and_die(request):
        if is_recorded:
            cursor = Cursor(log)
            ev.stamp(request, len(list(cursor.records())), 9.0)
            Writer(cursor).append([request])
        taken.append(request)
        log.close()
        raise OSError

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(folder.send, ev.Unpaused())
        quiz.until(lambda: answer_requests(tmp_path / REQUESTS, take_and_die) or taken)
        assert isinstance(sending.exception(), type(None) if is_recorded else NotTaken)


def test_a_cancel_outlasts_a_writer_that_dies_before_it_stops(tmp_path):
    folder, log, taken = killed(tmp_path), File(tmp_path), []
    log.lock()
    with ThreadPoolExecutor() as pool:
        cancelling = pool.submit(folder.cancel)
        quiz.until(
            lambda: answer_requests(tmp_path / REQUESTS, lambda x: taken.append(x) or "") or taken
        )
        log.close()
        assert cancelling.result().status == "cancelled"


def test_a_follower_gets_each_record_once_with_its_time(live, folder, model):
    first = list(folder.records())
    following = folder.follow(after=first[-1].cursor)
    model.go.set()
    seen = [*first, *following]
    assert [event for record in seen for event in record.events] == list(live.events())
    assert [record.cursor for record in seen] == list(range(len(seen)))
    assert all(record.written <= datetime.now(UTC) for record in seen)
    assert folder.status().updated == seen[-1].written

    async def in_asyncio():
        return [record async for record in folder.follow_async(after=3)]

    assert asyncio.run(in_asyncio()) == seen[4:]


@pytest.mark.parametrize("edit", [bytes, bytes.rstrip, lambda log: log.replace(b"\n", b"\r\n")])
def test_any_cursor_finds_the_texts_of_earlier_records(tmp_path, monkeypatch, edit):
    async def stage(ctx, item):
        for turn in range(4):
            await ctx.complete("model", "a long prompt. " * 400 + str(turn // 2))

    monkeypatch.setattr(codec, "SEGMENT_RECORDS", 7)
    log = edit(simulate(job_of(stage, last=3)).log)
    (tmp_path / "events.jsonl").write_bytes(log)
    folder, records = fe.RunFolder(tmp_path), list(map(tuple, records_of(log)))
    for after in range(-1, len(records)):
        assert [record.events for record in folder.records(after)] == records[after + 1 :]
    for wrong in (len(records), -2, "3"):
        with pytest.raises(ConfigError, match="cursors go from"):
            folder.follow(wrong)


def test_following_a_dead_run_ends(tmp_path):
    assert len(list(killed(tmp_path).follow(patience=0.1))) == 6


@pytest.mark.parametrize("name", ["format_1", "format_2", "release_0_1/search_killed"])
def test_old_records_have_no_time_even_after_new_ones_are_added(name, tmp_path):
    folder = fe.RunFolder(shutil.copytree(RELEASED / name, tmp_path / "run"))
    last = folder.status()
    assert last.updated is None
    assert last.stop_reason == folder.result().stop_reason
    if last.status == "waiting":
        assert folder.cancel().updated is not None
    assert {record.written for record in folder.records() if record.cursor <= last.cursor} == {None}


def test_a_listing_tells_every_kind_of_run_apart_and_folds_none(tmp_path, monkeypatch):
    async def stuck(ctx, item):
        await trio.sleep_forever()

    async def fatal(ctx, item):
        await ctx.complete("no such role", "")

    def at(name, *stages):
        return attrs.evolve(job_of(*stages), run_dir=tmp_path / name)

    with fe.Host() as host:
        host.start(at("acme/shut down", stuck))
        host.start(at("acme/cancelled", stuck)).cancel()
        for run in (host.start(at("finished")), host.start(at("failed", fatal))):
            list(run.events())
    killed(tmp_path / "killed")
    killed(tmp_path / "killed" / "held-out" / "inner")
    (killed(tmp_path / "other").run_dir / "events.jsonl").write_text("notes\nmore\n")
    monkeypatch.setattr(codec.Decoder, "_record", None)
    assert {str(x.run_dir.relative_to(tmp_path)): x.status for x in fe.list_runs(tmp_path)} == {
        "acme/cancelled": "cancelled",
        "acme/shut down": "waiting",
        "failed": "failed",
        "finished": "finished",
        "killed": "waiting",
        "other": "unreadable",
    }


def test_a_run_that_has_failed_can_be_cancelled_so_that_no_unpause_restarts_it(tmp_path):
    async def fatal(ctx, item):
        await ctx.complete("no such role", "")

    with fe.Host() as host:
        list(host.start(attrs.evolve(job_of(fatal), run_dir=tmp_path)).events())
    folder = fe.RunFolder(tmp_path)
    assert (folder.status().status, folder.cancel().status) == ("failed", "cancelled")
    with pytest.raises(fe.errors.NotTaken, match="was cancelled"):
        folder.unpause()


def test_the_status_agrees_with_the_fold_wherever_a_log_is_cut(tmp_path):
    run, folder = simulate(job_of(last=4)), fe.RunFolder(tmp_path)
    for kept in range(1, run.records + 1):
        (tmp_path / "events.jsonl").write_bytes(run.cut(kept))
        status = folder.status()
        assert (status.stop_reason, status.cursor) == (folder.result().stop_reason, kept - 1)


def test_a_folder_that_is_no_run_is_left_as_it_was(tmp_path):
    folder = fe.RunFolder(tmp_path / "missing")
    for use in (folder.status, folder.pause, folder.unpause, folder.cancel, folder.follow):
        with pytest.raises(ConfigError, match="not a run folder"):
            use()
    assert list(tmp_path.iterdir()) == []

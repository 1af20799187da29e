"""Runs that an earlier release, or broken user code, left behind."""

import shutil
from pathlib import Path

import attrs
import pytest
import quiz
import structlog
from loopback import serve
from toy import Given, child, job_of, only, records_of

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import ResumeMismatch, StageFailed
from flashevolve.log.codec import HEADER, Encoder
from flashevolve.testing import simulate

HERE = Path(__file__).parent
FIRST_HEADER = b'{"flashevolve":"log","format":1}'


@pytest.mark.parametrize(
    "saved", [lambda log: log, lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n")]
)
def test_a_resume_changes_the_format_in_the_header_and_nothing_else(tmp_path, saved):
    job, path = attrs.evolve(job_of(last=3), run_dir=tmp_path), tmp_path / "events.jsonl"
    old = saved(simulate(job).cut(6).replace(HEADER.strip(), FIRST_HEADER))
    path.write_bytes(old)
    fe.History(tmp_path).result()
    with pytest.raises(ResumeMismatch):
        fe.run(attrs.evolve(job_of(last=4), run_dir=tmp_path))
    assert path.read_bytes() == old
    assert fe.run(job).metric_calls == 4
    assert path.read_bytes().startswith(old.replace(FIRST_HEADER, HEADER.strip()))
    fe.replay(tmp_path)


def test_a_kept_run_in_the_first_format_replays_before_and_after_a_resume(tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / "format_1_gepa", tmp_path / "run")
    before = fe.replay(folder)
    with serve(quiz.answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        fe.run(attrs.evolve(fe.Job.load(folder), budget=fe.Budget(metric_calls=200)))
    assert fe.replay(folder).calls > before.calls


def test_a_setting_that_the_log_lacks_keeps_its_default():
    first, *rest = records_of(simulate(job_of(last=1)).cut(3))
    del first[0].workflow["last"]
    log = HEADER + b"".join(map(Encoder().encode, [first, *rest]))
    with structlog.testing.capture_logs() as warnings:
        resumed = simulate(job_of(last=5), resume=log)
    assert [each["cause"] for each in warnings] == ["fork the run to use last"]
    assert resumed.result.proposals == attrs.fields(Given).last.default
    attrs.evolve(resumed, job=job_of()).replay()


def test_one_resume_retries_every_item_that_mended_code_had_failed():
    broken = [True]

    def metric():
        if broken:
            raise StageFailed("mend me", fatal=True)

    async def stage(ctx, item):
        try:
            await ctx.call(metric, metric_call=True)
        finally:
            await ctx.complete("model", "so that others fail meanwhile")

    job = job_of(fe.Stage(stage, workers=4, cost=1), last=4, calls=20)
    stopped = simulate(job, spread=0.1)
    assert stopped.result.stop_reason == "error"
    broken.clear()
    resumed = simulate(job, resume=stopped.log)
    assert len(only(ev.Resumed, resumed)[0].retry) == 3
    assert resumed.result.stop_reason == "finished"
    resumed.replay()


@attrs.frozen
class AlwaysRepair:
    def judge(self, facts):
        return fe.Repair()


def job_that_screens_its_repairs(**screening):
    async def screen(ctx, item):
        for _ in range(5 if item.repaired else 0):
            await ctx.complete("model", "slowly")
        return fe.Work()

    async def repair(ctx, item):
        return fe.Work(artifact={"prompt": f"repair {item.id}"}, stage="screen")

    line = fe.Stage(child, workers=2), fe.Stage(screen, workers=2, **screening)
    return job_of(*line, repair=fe.Stage(repair), staleness=AlwaysRepair(), last=2)


@pytest.mark.parametrize(("optional", "holds"), [(False, False), (True, True)])
def test_a_repair_that_is_sent_back_up_the_line_gives_up_its_place(optional, holds):
    """Logs in the first format rest on this decision. They have no optional stages."""
    run = simulate(job_that_screens_its_repairs(optional=optional), spread=0)
    first_repair_scored = only(ev.Committed, run)[1].record
    assert (only(ev.Judged, run)[1].record >= first_repair_scored) == holds

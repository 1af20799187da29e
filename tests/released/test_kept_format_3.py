"""A log with what format 3 added. It must never be regenerated, nor its workflow changed."""

import shutil
from pathlib import Path

import attrs
from test_kept_format_2 import KEPT as FORMAT_2
from test_kept_format_2 import job as format_2_job

import flashevolve as fe

KEPT = Path(__file__).parent / "format_3"


@attrs.frozen(kw_only=True)
class Naming(fe.Workflow):
    """Each member scores its number. The odd ones are named the best, and report a bad reply."""

    def stages(self):
        return [fe.Stage(self.score, cost=1)]

    def admit(self, state, opening):
        return None if opening.live else fe.Work(artifact={"n": str(len(opening.pool.members))})

    async def score(self, ctx, item):
        await ctx.complete("model", item.artifact["n"], metric_call=True)
        if is_odd := int(item.artifact["n"]) % 2:
            ctx.report_bad_reply("malformed", "it is odd")
        return fe.Commit({0: item.id + 1}, best="this" if is_odd else None)


def model(messages):
    return fe.Reply("fine", "stop", 90, 10, cached_tokens=50)


def job(run_dir=None):
    models = {"model": fe.Model(model, price=(2, 2, 1))}
    return fe.Job(Naming(seed={"n": "0"}), models, budget=fe.Budget(tokens=1000), run_dir=run_dir)


def test_it_opens_replays_and_resumes(tmp_path):
    log = (KEPT / "events.jsonl").read_bytes()
    assert all(mark in log for mark in (b'"format":3', b'"Unrecorded"', b'"named_best"'))
    folder = shutil.copytree(KEPT, tmp_path / "run")
    before = fe.History(folder).result()
    assert (before.stop_reason, before.best, before.tokens) == (None, {"n": "3"}, 500)
    assert (before.bad_replies, before.cached_tokens) == ({"malformed": 2}, 250)
    fe.replay(folder, workflow=job().workflow)
    after = fe.run(job(folder))
    assert (after.stop_reason, after.tokens) == ("max_tokens", 800)
    assert 100 <= after.unrecorded_tokens < 200  # the request that was in flight at the kill
    fe.replay(folder, workflow=job().workflow)


def test_a_resume_migrates_format_2_by_its_header_alone(tmp_path):
    old = (FORMAT_2 / "events.jsonl").read_bytes()
    folder = shutil.copytree(FORMAT_2, tmp_path / "run")
    job = format_2_job(20, folder)
    fe.run(attrs.evolve(job, budget=fe.Budget(metric_calls=20, tokens=10**6)))
    new = (folder / "events.jsonl").read_bytes()
    assert new.startswith(old.replace(b'"format":2', b'"format":5', 1)) and b'"Unrecorded"' in new
    fe.replay(folder, workflow=job.workflow)

"""Replay agrees with any honest log, and names the first record that changed code contradicts."""

import functools
import runpy
import subprocess
import sys

import attrs
import pytest
import trio
from toy import Given, echo, gepa_job, job_of, only, score

import flashevolve
from flashevolve import Accept, Discard, Drop, Job, Stage, Work
from flashevolve import events as ev
from flashevolve.errors import ConfigError, ReplayDiverged
from flashevolve.log import serialization
from flashevolve.log.loading import import_code
from flashevolve.policies import Full, Guarded, Reflective
from flashevolve.testing import simulate, toy_job


def saved(run, folder):
    run.save(folder)
    return folder


def divergence(folder, **changes):
    with pytest.raises(ReplayDiverged) as raised:
        flashevolve.replay(folder, **changes)
    return raised.value


def workflow_asking(questions=("a", "b"), suffix="", drop=False):
    async def propose(ctx, item):
        texts = [(await ctx.complete("model", f"{q} {item.id}")).text for q in questions]
        return Drop("no") if drop else Work(artifact={"prompt": "".join(texts) + suffix})

    return Given(line=(Stage(propose, workers=4), Stage(score, cost=1)), last=4)


@pytest.fixture
def run():
    return simulate(Job(workflow_asking(), {"model": echo}), seed=1, faults=0.2)


def test_a_changed_prompt_is_named_at_its_first_call(run, tmp_path):
    first = next(call for call in only(ev.ModelCalled, run) if call.key == "2")
    error = divergence(saved(run, tmp_path), workflow=workflow_asking(["a", "c"]))
    assert error.record == first.record
    assert error.where == f"ModelCalled of item {first.item}, request.messages[0].content"
    assert (error.recorded, error.replayed) == (f"b {first.item}", f"c {first.item}")
    assert repr(error.recorded) in str(error) and repr(error.replayed) in str(error)


def test_a_changed_output_is_named_at_its_first_end(run, tmp_path):
    first = next(event for event in only(ev.Finished, run) if event.item)
    error = divergence(saved(run, tmp_path), workflow=workflow_asking(suffix="!"))
    assert (error.record, error.replayed) == (first.record, error.recorded + "!")
    assert error.where.endswith("work[0].artifact.prompt")
    assert divergence(tmp_path, workflow=workflow_asking(drop=True)).record == first.record


def test_a_call_too_few_or_too_many_is_named(run, tmp_path):
    fewer = divergence(saved(run, tmp_path), workflow=workflow_asking("a"))
    assert (fewer.recorded["type"], fewer.replayed["type"]) == ("ModelCalled", "Finished")
    more = divergence(tmp_path, workflow=workflow_asking("abc"))
    assert (more.recorded["type"], more.replayed["type"]) == ("Finished", "ModelCalled")


def test_a_killed_runs_unfinished_items_are_checked(run, tmp_path):
    first = next(call for call in only(ev.ModelCalled, run) if call.item)
    (tmp_path / "events.jsonl").write_bytes(run.cut(first.record + 1) + b'{"crc":"12')
    assert flashevolve.replay(tmp_path, workflow=workflow_asking()).records == first.record + 1
    assert divergence(tmp_path, workflow=workflow_asking("xb")).record == first.record


def test_every_prefix_of_a_log_replays():
    whole = simulate(toy_job(Reflective(), metric_calls=30), faults=0.2)
    for records in range(1, whole.records):
        assert attrs.evolve(whole, log=whole.cut(records)).replay().records == records


def test_a_changed_policy_is_named_at_its_first_other_verdict(tmp_path):
    class Stricter(Guarded):
        def judge(self, facts):
            verdict = super().judge(facts)
            return Discard(verdict.reason) if facts.gap == 1 else verdict

    run = simulate(toy_job(Guarded(5)))
    first = next(e for e in only(ev.Judged, run) if e.gap == 1 and e.verdict == "accept")
    error = divergence(saved(run, tmp_path), staleness=Stricter(5))
    assert (error.record, error.where) == (first.record, f"Judged of item {first.item}, verdict")
    assert (error.recorded, error.replayed) == ("accept", "discard")


def test_a_policy_that_decides_alike_in_other_words_agrees(tmp_path):
    run = simulate(Job(attrs.evolve(workflow_asking(), staleness=Full()), {"model": echo}))
    assert any(event.gap for event in only(ev.Judged, run))
    replayed = flashevolve.replay(
        saved(run, tmp_path), workflow=workflow_asking(), staleness=Guarded(99)
    )
    assert (replayed.verdicts, replayed.compared) == ((), len(only(ev.Judged, run)))


def test_every_verdict_that_another_policy_would_change_is_listed(tmp_path):
    run = simulate(toy_job(Full()))
    stale = [(e.record, e.item, e.gap) for e in only(ev.Judged, run) if e.gap > 1]
    changes = flashevolve.replay(saved(run, tmp_path), staleness=Guarded(1), strict=False).verdicts
    assert [(each.record, each.item, each.gap) for each in changes] == stale and len(stale) > 2
    assert {(each.recorded, each.replayed) for each in changes} == {("accept", "discard")}
    assert [each.hypothetical for each in changes] == [False] + [True] * (len(stale) - 1)
    assert divergence(tmp_path, staleness=Guarded(1)).__notes__ == list(map(str, changes))


def test_a_repairs_group_counts_only_where_it_would_leave_an_item_out(tmp_path):
    saved(simulate(toy_job(Reflective(group=64))), tmp_path)
    assert not flashevolve.replay(tmp_path, staleness=Reflective(group=99)).verdicts
    first, *_ = flashevolve.replay(tmp_path, staleness=Reflective(group=2), strict=False).verdicts
    assert first.recorded == first.replayed == "repair" and first.groups[0] > first.groups[1] == 2


def test_a_policy_that_raises_has_that_as_its_decision(tmp_path):
    saved(simulate(toy_job(Full())), tmp_path)
    policy = Deciding(lambda facts: Accept(str(1 / facts.gap)))
    changes = flashevolve.replay(tmp_path, staleness=policy, strict=False).verdicts
    assert {(each.gap, each.replayed) for each in changes} == {(0, "error")}
    assert "ZeroDivisionError" in changes[0].reason


@pytest.mark.parametrize("fault", ["class Lenient(:", "import no_such_module", "", None])
def test_a_policy_whose_file_cannot_be_loaded_fails_the_replay(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (file := tmp_path / "lenient_policy.py").write_text(
        "import attrs, flashevolve as fe\n@attrs.frozen\nclass Lenient:\n"
        "    def judge(self, facts): return fe.Accept()\n"
    )
    folder = saved(simulate(toy_job(import_code(str(file)).Lenient())), tmp_path / "run")
    assert flashevolve.replay(folder).unchecked == ()
    file.unlink() if fault is None else file.write_text(fault)
    with pytest.raises(ConfigError, match="cannot load lenient_policy:Lenient"):
        flashevolve.replay(folder)
    assert not flashevolve.replay(folder, staleness=Full()).verdicts


def test_a_changed_reducer_is_named_at_the_first_admission_that_it_changes(tmp_path):
    class Hasty(Given):
        def reduce(self, newest, event, pool):
            return 99 if newest >= 2 else super().reduce(newest, event, pool)

    run = simulate(Job(Given(last=4), {"model": echo}))
    third = next(event for event in only(ev.Queued, run) if event.item.id == 3)
    error = divergence(saved(run, tmp_path), workflow=Hasty(last=4))
    assert (error.record, error.recorded["item"]["id"]) == (third.record, 3)


def test_a_renamed_stage_diverges(run, tmp_path):
    line = (Stage(workflow_asking().line[0].run, name="other"), Stage(score, cost=1))
    assert divergence(saved(run, tmp_path), workflow=Given(line=line)).record == 0


def test_replay_makes_no_call_and_writes_nothing(tmp_path):
    calls = []
    job = gepa_job("reflective")
    task = attrs.evolve(job.workflow.task, metric=None, evaluator=lambda *a: calls.append(a) or 0.5)
    run = simulate(attrs.evolve(job, workflow=attrs.evolve(job.workflow, task=task)))
    calls.clear()
    replayed = flashevolve.replay(saved(run, tmp_path))
    assert (replayed.calls, replayed.unchecked, calls) == (len(only(ev.Call, run)), (), [])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [run.log]


def test_replay_saves_no_index_of_a_long_log(tmp_path, monkeypatch):
    monkeypatch.setattr("flashevolve.log.codec.SEGMENT_RECORDS", 20)
    run = simulate(gepa_job("reflective"))
    assert b"ends_chapter" in run.log
    assert flashevolve.replay(saved(run, tmp_path), rescore=True).rescored.members
    assert [file.name for file in tmp_path.iterdir()] == ["events.jsonl"]


def test_policies_that_a_log_cannot_name_are_taken_at_their_word(tmp_path):
    @attrs.frozen
    class Local:
        def judge(self, facts):
            return Reflective(group=2).judge(facts) if facts.item.id % 3 else Discard("unlucky")

    class Doubling:
        interval = 2

        def resize(self, stages):
            return {stage.name: 2 * stage.workers for stage in stages}

    job = toy_job(Local())
    run = simulate(attrs.evolve(job, workflow=attrs.evolve(job.workflow, control=Doubling())))
    assert any(event.workers for event in only(ev.Resized, run))
    staleness, control = flashevolve.replay(saved(run, tmp_path)).unchecked
    assert (staleness.endswith("Local"), control) == (True, "<Doubling>")
    assert flashevolve.replay(tmp_path, staleness=Local()).unchecked == ("<Doubling>",)


@attrs.frozen
class Deciding:
    rule: object

    def judge(self, facts):
        return self.rule(facts)


@pytest.mark.parametrize("rule", [lambda facts: Accept(), functools.partial(divmod, 1)])
def test_a_policy_that_holds_unloadable_code_is_taken_at_its_word(tmp_path, rule):
    assert flashevolve.replay(saved(simulate(toy_job(Deciding(rule))), tmp_path)).unchecked


def test_a_local_workflow_must_be_given(tmp_path):
    class Local(Given):
        pass

    saved(simulate(Job(Local(), {"model": echo})), tmp_path)
    with pytest.raises(ConfigError, match="workflow="):
        flashevolve.replay(tmp_path)
    flashevolve.replay(tmp_path, workflow=Local())


def test_a_stage_with_its_own_nursery_diverges_cleanly(tmp_path):
    def asking(text):
        async def stage(ctx, item):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ctx.complete, "model", text)

        return job_of(stage)

    error = divergence(saved(simulate(asking("a")), tmp_path), workflow=asking("b").workflow)
    assert (error.recorded, error.replayed) == ("a", "b")


SCRIPT = """
import argparse, attrs, trio, flashevolve as fe

argparse.ArgumentParser().parse_args()
print("starting")

async def propose(ctx, item):
    return fe.Work(artifact={"prompt": (await ctx.complete("model", f"ask {item.id}")).text})

async def validate(ctx, item):
    return fe.Commit({0: await ctx.call(lambda: item.id, metric_call=True)})

@attrs.frozen
class Lenient:
    def judge(self, facts):
        return fe.Accept()

@attrs.frozen(kw_only=True)
class Mine(fe.Workflow):
    def stages(self):
        return [fe.Stage(propose), fe.Stage(validate, cost=1)]

def model(messages):
    open("calls", "a").write("x")
    return messages[0]["content"]

async def embedded():
    async with trio.open_nursery() as nursery:
        await (await fe.start(nursery, job)).wait()

workflow = Mine(seed={"prompt": "seed"}, staleness=Lenient())
job = fe.Job(workflow, {"model": model}, budget=fe.Budget(metric_calls=3), run_dir="run")
"""


GUARDED = "if __name__ == '__main__': fe.run(job)"
CLEARING = """
import shutil
def clear(): wipe("run")
def wipe(folder): shutil.rmtree(folder, ignore_errors=True)
clear()
"""


def test_a_script_without_a_guard_is_not_run_again(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT + CLEARING + "fe.run(job)")
    subprocess.run([sys.executable, "./script.py"], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "calls", *tmp_path.glob("run/*"))}
    for load in (flashevolve.replay, flashevolve.Job.load):
        with pytest.raises(ConfigError, match=r"script.py would run it again.*__main__"):
            load("run", **({} if load is flashevolve.replay else {"models": {"model": print}}))
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize(
    "clearing",
    [
        CLEARING,
        "import os; os.system('rm -rf ru*')",
        "import subprocess; subprocess.run(['rm', '-rf', 'run'])",
        "import pathlib; pathlib.Path('run/events.jsonl').unlink(missing_ok=True)",
        "import shutil\ntry: shutil.move('run', 'old')\nexcept Exception: pass",
        "import os; os.makedirs('run', exist_ok=True); open('run/events.jsonl', 'w').close()",
    ],
)
def test_loading_a_script_cannot_remove_its_run(tmp_path, monkeypatch, clearing):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", ["script.py"])
    (script := tmp_path / "script.py").write_text(f"{SCRIPT}{clearing}\n{GUARDED}")
    runpy.run_path(str(script), run_name="__main__")
    log = (tmp_path / "run/events.jsonl").read_bytes()
    with pytest.raises(ConfigError, match=r"script.py would remove the run in run.*__main__"):
        flashevolve.Job.load("run", models={"model": print})
    assert (tmp_path / "run/events.jsonl").read_bytes() == log


def test_a_file_that_deletes_something_else_is_loaded_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (file := tmp_path / "metric.py").write_text(
        "import os, tempfile\n"
        "def load():\n"
        "    descriptor, name = tempfile.mkstemp()\n"
        "    os.close(descriptor), os.unlink(name)\n"
        "    return {'yes'}\n"
        "GOOD = load()\n"
        "def score(row, reply): return reply in GOOD\n"
    )
    logged = serialization.rebuild({"@code": "metric:score", "@file": str(file)})
    assert logged({}, "yes") is True
    assert logged.load() is import_code(str(file)).score


@pytest.mark.parametrize("ending", [GUARDED, "trio.run(embedded)\n" + GUARDED])
def test_a_run_from_a_script_replays_without_running_again(tmp_path, monkeypatch, capsys, ending):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT + ending)
    subprocess.run([sys.executable, "./script.py"], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    before = {path: path.read_bytes() for path in (tmp_path / "calls", *tmp_path.glob("run/*"))}
    assert flashevolve.replay("run").unchecked == ()
    assert before == {path: path.read_bytes() for path in before}
    assert capsys.readouterr().out == ""
    script.unlink()
    with pytest.raises(ConfigError, match="has moved"):
        flashevolve.replay("run")
    assert flashevolve.History("run").result().metric_calls == 3

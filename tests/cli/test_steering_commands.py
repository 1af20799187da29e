"""A run is steered from its handle, its folder or the command line, live or between two starts."""

import re
import threading
from pathlib import Path

import pytest
import quiz
import trio

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters import gepa
from flashevolve.errors import NotTaken
from flashevolve.scoring import held_out

HINT = "Keep it <b>formal</b>."


class HeldAfterAWin:
    """A task model that waits, once the run in `run` has a best other than its seed."""

    def __init__(self):
        self.has_won, self.released = threading.Event(), threading.Event()

    def __call__(self, messages):
        if self.has_won.is_set():
            self.released.wait()
        return quiz.model(messages)

    def until_it_wins(self, run):
        for event in run.events():
            if isinstance(event, ev.Committed) and event.named_best:
                self.has_won.set()
                return next(x for x in fe.History("run").edits() if x.status == "kept")
        raise AssertionError("nothing beat the seed")


def job_of(model, calls=900):
    settings = {"task_lm": model, "reflection_lm": quiz.model, "max_metric_calls": calls}
    return gepa.prepare(**quiz.arguments(**settings, run_dir="run", search="lessons"))


def test_a_live_run_takes_both_and_show_and_the_report_list_them(run, text):
    with fe.Host() as host:
        hosted = host.start(job_of(model := HeldAfterAWin()))
        try:
            edit = model.until_it_wins(hosted)
            assert re.search(rf"{edit.id}  kept +{edit.summary}", text("show run")[0])
            assert run("hint run", HINT)["status"] == "running"
            hosted.hint("Be brief.")
            assert f"Vetoed edit {edit.id}: {edit.summary}" in text(f"veto run {edit.id}")[0]
            hosted.veto(edit.id)
            assert edit.added not in hosted.result().best["prompt"]
            assert "no edit 5 " in run("veto run 5", status=1)["error"]
        finally:
            model.released.set()
        result = hosted.wait()
    assert (result.hints, result.vetoes) == ((HINT, "Be brief."), (edit.id,))
    assert all(edit.added not in member.artifact["prompt"] for member in result.pool.members)
    shown = text("show run")[0]
    assert f"Hints        {HINT}\n             Be brief.\n" in shown
    assert f"Vetoed       edit {edit.id}: {edit.summary}" in shown and "withdrew member" in shown
    assert run(f"show run --at {result.pool.version}")["vetoes"] == [edit.id]
    assert run("show run --at 0")["hints"] == []
    run("report run")
    page = Path("run/report.html").read_text()
    assert "Keep it &lt;b&gt;formal" in page and f"edit {edit.id}: {edit.summary}" in page
    assert run("replay run")["agrees"] and run("replay run --rescore")["rescored"]["members"]
    assert "has finished" in run("hint run Late.", status=1)["error"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_run_with_no_process_takes_them_for_its_resume(run, is_killed):
    with fe.Host() as host:
        hosted = host.start(job_of(model := HeldAfterAWin()))
        edit = model.until_it_wins(hosted)
        hosted.cancel()
        model.released.set()
        hosted.wait()
    if is_killed:
        lines = Path("run/events.jsonl").read_bytes().splitlines(keepends=True)
        Path("run/events.jsonl").write_bytes(b"".join(lines[:-1]) + b'{"crc":"12')
    folder, status = fe.RunFolder("run"), "waiting" if is_killed else "cancelled"
    assert folder.hint(HINT).status == run(f"veto run {edit.id}")["status"] == status
    with pytest.raises(NotTaken, match="some text"):
        folder.hint("")
    assert edit.added not in folder.result().best["prompt"]
    result = fe.run(job_of(quiz.model))
    assert result.hints == (HINT,) and edit.added not in result.best["prompt"]
    assert result.best_score > result.seed_score and run("replay run")["agrees"]


def test_folds_do_not_vouch_for_a_steered_search(run):
    job = fe.cross_validate(job_of(quiz.model), 2)
    with fe.Host() as host:
        (hosted := host.start(job)).hint(HINT)
        result = hosted.wait()
    with pytest.raises(fe.errors.ConfigError, match="steered"):
        fe.score_held_out(job, result)
    assert run("show run")["decision"] == "undecided" and not Path("run/folds").exists()


# The winner's files


SEARCH = "optimize quiz.csv --prompt Answer. --model openai/m --folds 0 --run-dir run"


@pytest.fixture
def kept(run, few_topics):
    """An edit of the winner of a run that has finished, and has written its files."""
    run(f"{SEARCH} --max-metric-calls 600")
    edit = next(x for x in fe.History("run").edits() if x.status == "kept")
    assert holders(edit)
    return edit


def holders(edit, folder="run"):
    return [path for path in Path(folder).glob("best*") if edit.added in path.read_text()]


def test_a_finished_run_takes_a_veto_and_its_resume_goes_on_without_the_edit(run, kept):
    assert run(f"veto run {kept.id}")["status"] == "finished" and not holders(kept)
    assert kept.added not in run("show run")["best"]
    resumed = run("resume run --max-metric-calls 1200")
    assert resumed["best_score"] > resumed["seed_score"] and kept.added not in resumed["best"]
    assert not holders(kept) and run("replay run")["agrees"]


def test_a_veto_from_python_leaves_no_file_with_the_edit(kept):
    Path("run/best.diff").write_text("My notes.")
    fe.RunFolder("run").veto(kept.id)
    assert not holders(kept) and Path("run/best.diff").read_text() == "My notes."


def test_a_live_veto_removes_the_files_of_an_earlier_stop(kept):
    async def main():
        async with trio.open_nursery() as nursery:
            (live := await fe.start(nursery, job)).veto(kept.id)
            assert not holders(kept)
            live.cancel()

    lines = Path("run/events.jsonl").read_bytes().splitlines(keepends=True)
    Path("run/events.jsonl").write_bytes(b"".join(lines[:-10]))
    job = fe.Job.load("run")
    trio.run(main)


def test_a_veto_that_comes_while_the_winner_is_tested_holds(run, few_topics, monkeypatch):
    vetoed, test_winner = [], held_out.test_winner

    def vetoing(*arguments):
        vetoed.append(next(x for x in fe.History("run").edits() if x.status == "kept"))
        fe.RunFolder("run").veto(vetoed[0].id)
        return test_winner(*arguments)

    monkeypatch.setattr(held_out, "test_winner", vetoing)
    answer = run(f"{SEARCH} --max-metric-calls 600")
    assert vetoed[0].added not in answer["best"] and answer["decision"] != "ship"
    assert not holders(vetoed[0])


def test_a_replay_does_not_call_a_comparison_unchanged_on_one_sides_scores(run, text, few_topics):
    run("eval quiz.csv --prompt First. --prompt Second. --model openai/m --run-dir run")
    assert run("replay run --metric contains")["rescored"]["winner_changes"] is None
    assert "only the second of the two" in text("replay run --metric contains")[0]


# Runs that are made from a steered one


def test_no_fork_of_any_version_brings_a_vetoed_edit_back(run, text, kept):
    before = fe.History("run").result().pool.version
    run(f"veto run {kept.id}")
    sources = ["run", f"run --at {before}", f"run --at {before} --rescore", "fork-0"]
    for number, source in enumerate(sources):
        folder = f"fork-{number}"
        answer = run(f"fork {source} --run-dir {folder}")
        assert answer["best_score"] > 0 and not holders(kept, folder)
        members = fe.History(folder).result().pool.members
        assert all(kept.added not in member.artifact["prompt"] for member in members)
    assert f"in an earlier run: {kept.summary}" in text(f"show {folder}")[0]
    assert run(f"replay {folder}")["agrees"]


def test_a_fork_has_the_hints_of_its_version_and_no_folds():
    heard = []

    def reflecting(request):
        heard.append(request)
        return quiz.model(request)

    with fe.Host() as host:
        (hosted := host.start(fe.cross_validate(job_of(quiz.model, 400), 2))).hint(HINT)
        hosted.wait()
    models = {"task": quiz.model, "reflection": reflecting}
    job = fe.fork("run", "fork", at=0, models=models)
    assert fe.run(job).hints == (HINT,) and not job.notes["folds"]
    assert heard and all(HINT in str(request) for request in heard)


def test_a_run_that_starts_from_the_winner_keeps_the_vetoes(run, text, kept):
    fe.RunFolder("run").veto(kept.id)
    answer = run("optimize quiz.csv --from run --run-dir next --max-metric-calls 600")
    assert answer["best_score"] > answer["seed_score"] and kept.added not in answer["best"]
    out, err = text("optimize quiz.csv --from run --search paper --max-metric-calls 100")
    assert "only the default search keeps the vetoes" in err and "Vetoed" not in out

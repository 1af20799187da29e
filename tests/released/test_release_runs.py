"""Runs that release 0.1 wrote. They must never be regenerated or edited."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import scenarios
from loopback import serve
from sandboxing import why_no_sandbox

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters import gepa
from flashevolve.cli import main
from flashevolve.log import serialization, upgrade
from flashevolve.log.codec import HEADER, Encoder
from flashevolve.log.files import Cursor, File

KEPT = Path(__file__).parent / "release_0_1"
SHOWN = json.loads((KEPT / "shown.json").read_text())
for _lesson in (each for fields in SHOWN.values() for each in fields.get("lessons") or ()):
    _lesson.update(gain=None, margin=None, interval=None)  # they were estimated, not measured
EARLIER = {**scenarios.CALLS, **scenarios.COMMANDS}
SEARCHES = [name for name in SHOWN if not name.startswith("eval")]
_MORE_CALLS = {"gepa": 40, "ace": 12, "harness": 18, "search": 60, "agent": 25, "program": 4}


def kind_of(name):
    return name.partition("_")[0]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Copies a kept run to `run`, in a project that is the working folder, and serves its model."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    for file, text in scenarios.PROJECT.items():
        Path(file).write_text(text)

    def copy(name):
        shutil.copytree(KEPT / name, "run")
        if name in EARLIER:
            server.handler = scenarios.model(EARLIER[name][0])
        if kind_of(name) in ("agent", "program"):
            _move_project(project)
        return server

    with serve(scenarios.later_model) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield copy


def _move_project(project):
    """Point the copy at this project, so that no test reads the folder where it was recorded."""
    records = list(Cursor(File("run")).records())
    described = records[0][0].workflow
    described.update(json.loads(json.dumps(described).replace("/tmp/project", str(project))))
    encode = Encoder().encode
    Path("run/events.jsonl").write_bytes(HEADER + b"".join(map(encode, records)))


def printed(capsys, *arguments, status=0):
    capsys.readouterr()
    code = main([*arguments, "--json"])
    out, err = capsys.readouterr()
    assert code == status, out + err
    return json.loads(out)


def needs_its_sandbox(name):
    if kind_of(name) == "harness" and (reason := why_no_sandbox()):
        pytest.skip(reason)


def repeat(capsys, name, calls):
    """Give again the command or the call that began a run."""
    if name in scenarios.CALLS:
        _, _, call, options = scenarios.CALLS[name]
        return call(calls, **options)
    if name in scenarios.COMMANDS:
        algorithm, _, flags = scenarios.COMMANDS[name]
        return printed(capsys, *scenarios.command(algorithm, calls, *flags))
    words = shlex.split(scenarios.LATER_COMMANDS[kind_of(name)])
    cap = ["--max-metric-calls", str(calls)] if calls else []
    return printed(capsys, *words, "--run-dir", "run", *cap)


def rows_of(workflow):
    task = workflow.get("task", {})
    return [list(serialization.rebuild(task.get(split, []))) for split in ("train", "val")]


def only(kind):
    return [event for event in fe.History("run").events() if isinstance(event, kind)]


def holds(shown, expected):
    """Say whether all that was shown then is shown now. More may have been added."""
    if isinstance(expected, dict) and isinstance(shown, dict):
        return all(key in shown and holds(shown[key], each) for key, each in expected.items())
    if isinstance(expected, list) and isinstance(shown, list):
        return len(shown) == len(expected) and all(map(holds, shown, expected))
    return shown == (pytest.approx(expected) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("name", SHOWN)
def test_it_shows_reports_exports_and_replays_without_a_change(name, kept, capsys):
    server = kept(name)
    log = Path("run/events.jsonl").read_bytes()
    shown = printed(capsys, "show", "run")
    assert [key for key, was in SHOWN[name].items() if not holds(shown.get(key), was)] == []
    if name in SEARCHES:
        printed(capsys, "report", "run")
        assert "</html>" in Path("run/report.html").read_text()
        printed(capsys, "export", "run", "-o", "exported.txt")
        best = next(iter(SHOWN[name]["components"].values()))
        assert best.strip() in Path("exported.txt").read_text()
    replayed = printed(capsys, "replay", "run")
    assert replayed["agrees"]
    assert all(part.endswith("need release 0.1.0") for part in replayed["unchecked"])
    assert (Path("run/events.jsonl").read_bytes(), server.requests) == (log, [])


@pytest.mark.parametrize(
    ("name", "how"),
    [(name, "repeat") for name in SEARCHES]
    + [(name, "resume") for name in SEARCHES if name.endswith("killed")],
)
def test_it_is_upgraded_and_goes_on_from_its_pool(name, how, kept, capsys):
    needs_its_sandbox(name)
    kept(name)
    before, old_records = fe.History("run").result(), only(ev.Event)[-1].record + 1
    calls = before.metric_calls + (6 if name == "harness_compact" else _MORE_CALLS[kind_of(name)])
    if how == "resume":
        printed(capsys, "resume", "run", "--trust", "--max-metric-calls", str(calls))
    else:
        repeat(capsys, name, calls)
    after, [began], [upgraded] = fe.History("run").result(), only(ev.Began), only(ev.Upgraded)
    assert (upgraded.record, upgraded.release, after.release) == (old_records, *[ev.RELEASE] * 2)
    assert rows_of(upgraded.workflow) == rows_of(began.workflow)
    assert after.stop_reason in ("max_metric_calls", "finished")
    assert before.metric_calls < after.metric_calls <= calls
    for member in before.pool.confirmed:
        assert after.pool[member.serial].artifact == member.artifact
        assert member.scores.keys() <= after.pool[member.serial].scores.keys()
    assert all(part.last == old_records - 1 for part in fe.replay("run").skipped)


@pytest.mark.parametrize("name", [name for name in SEARCHES if name.endswith("finished")])
def test_it_forks(name, kept, capsys):
    needs_its_sandbox(name)
    kept(name)
    cap = str(_MORE_CALLS[kind_of(name)])
    printed(capsys, "fork", "run", "--run-dir", "fork", "--trust", "--max-metric-calls", cap)
    source, began = fe.History("run").result(), next(fe.History("fork").events())
    assert [x.artifact for x in began.members] == [x.artifact for x in source.pool.confirmed]
    assert fe.History("fork").result().metric_calls > 0
    assert fe.replay("fork").unchecked == ()


def test_an_eval_is_finished_and_is_not_paid_for_twice(kept, capsys):
    server = kept("eval_killed")
    assert repeat(capsys, "eval_killed", None)["mean"] == SHOWN["eval_finished"]["mean"]
    shutil.rmtree("run")
    kept("eval_finished").requests.clear()
    assert printed(capsys, "resume", "run")["mean"] == SHOWN["eval_finished"]["mean"]
    assert server.requests == []


def test_a_repeated_command_keeps_the_budget_and_held_out_rows_of_the_log(kept, capsys):
    kept("search_killed")
    repeat(capsys, "search_killed", None)
    [began], [resumed] = only(ev.Began), only(ev.Resumed)
    assert resumed.budget == began.budget == fe.Budget(metric_calls=90)
    assert printed(capsys, "show", "run")["held_out"]["rows"] == len(began.notes["test"])


def test_a_command_that_splits_the_same_rows_otherwise_takes_the_splits_of_the_log(kept, capsys):
    kept("search_killed")
    words = shlex.split(scenarios.LATER_COMMANDS["search"])
    printed(capsys, *words, "--run-dir", "run", "--seed", "5")
    assert rows_of(only(ev.Upgraded)[0].workflow) == rows_of(only(ev.Began)[0].workflow)


@pytest.mark.parametrize("file", ["tickets.jsonl", "SKILL.md"])
def test_a_command_on_other_rows_or_another_seed_is_refused(file, kept, capsys):
    server = kept("search_killed")
    log = Path("run/events.jsonl").read_bytes()
    Path(file).write_text(Path(file).read_text().replace("billing", "payment"))
    words = shlex.split(scenarios.LATER_COMMANDS["search"])
    refusal = printed(capsys, *words, "--run-dir", "run", status=2)["error"]
    assert "holds a different run" in refusal and "flashevolve resume" in refusal
    assert (Path("run/events.jsonl").read_bytes(), server.requests) == (log, [])


def test_the_first_command_still_works_after_a_resume_has_upgraded_the_run(kept, capsys):
    kept("search_killed")
    printed(capsys, "resume", "run")
    repeat(capsys, "search_killed", 130)
    assert (len(only(ev.Upgraded)), len(only(ev.Resumed))) == (1, 2)


def test_replay_says_which_records_need_which_release(kept, capsys):
    kept("ace_finished")
    [part] = fe.replay("run").skipped
    assert main(["replay", "run"]) == 0
    assert f"run: records {part.first} to {part.last} need release 0.1.0" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gepa_sync", "search_killed"])
def test_gepas_callbacks_and_stoppers_begin_at_the_upgrade(name, kept):
    class Counting:
        def on_iteration_end(self, event):
            ended.append((event["iteration"], len(event["state"].program_candidates)))

    kept(name)
    ended, before, task = [], fe.History("run").result(), fe.Job.load("run").workflow.task
    arguments = {"callbacks": [Counting()], "stop_callbacks": gepa.MaxCandidateProposalsStopper(1)}
    if name in scenarios.CALLS:
        scenarios.gepa_call(500, staleness="sync", **arguments)
    else:
        arguments |= {**scenarios.MODELS, "evaluator": task.metric, "max_metric_calls": 500}
        seed = before.pool.members[0].artifact
        gepa.optimize(seed, task.train, task.val, run_dir="run", **arguments)
    iteration, candidates = ended[0]
    assert iteration == 1 and candidates >= len(before.pool.confirmed)
    assert len(ended) <= 2  # the stop closes an iteration that had begun meanwhile


def test_the_table_knows_every_class_of_ours_that_a_kept_search_names():
    logs = (log for log in KEPT.parents[1].rglob("events.jsonl") if "held-out" not in log.parts)
    workflows = (next(fe.History(log.parent).events()).workflow for log in logs)
    named = {id for workflow in workflows for id in serialization.types_in(workflow)}
    assert {id for id in named if upgrade.is_ours(id)} - upgrade.CLASSES.keys() <= {
        "flashevolve.workflow:Stage"
    }


def test_another_command_does_not_take_over_a_folder_with_the_same_rows(kept, capsys):
    kept("eval_finished")
    words = shlex.split(scenarios.LATER_COMMANDS["search"])
    assert "a different run" in printed(capsys, *words, "--run-dir", "run", status=2)["error"]

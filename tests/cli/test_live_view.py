"""The fold behind the live view, and how it is drawn."""

import io
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import attrs
import editing
import pytest
import quiz
from rich.console import Console

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.cli import progress
from flashevolve.cli.progress import Cap, Monitor, StageCounts
from flashevolve.testing import simulate

OPTIMIZE = "optimize quiz.csv --search paper --model openai/m --run-dir run"


def drawn(status, width):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(progress.render(status, width))
    return console.file.getvalue()


def test_the_status_agrees_with_the_log(run, server):
    def busy_twice(body):
        return (500, "oops") if len(server.requests) <= 2 else quiz.answer(body)

    server.handler = busy_twice
    result = run(f"{OPTIMIZE} --max-metric-calls 400 --staleness guarded")
    status, events = Monitor(Path("run")).read(), list(fe.History("run").events())
    judged = Counter(e.verdict for e in events if isinstance(e, ev.Judged) and e.gap)
    done = Counter(e.stage for e in events if isinstance(e, ev.Finished))
    assert (status.retries, status.stale) == (2, judged)
    assert status.caps == (Cap("metric_calls", 400, 400 - result["metric_calls"]),)
    assert [(stage.name, stage.done) for stage in status.stages] == [
        (name, done[name]) for name in ("rollout", "propose", "screen", "trim", "validate")
    ]
    recent = [e for e in events if isinstance(e, ev.ModelCalled) and e.time >= status.seconds - 30]
    assert status.tokens_per_second == pytest.approx(10 * len(recent) / min(30, status.seconds))


def test_a_log_read_as_it_grows(run):
    run(f"{OPTIMIZE} --max-metric-calls 150")
    whole, log = Monitor(Path("run")).read(), Path("run/events.jsonl")
    content, monitor, loads = log.read_bytes(), Monitor(Path("run")), []
    for size in [*range(0, len(content), 997), len(content)]:
        log.write_bytes(content[:size])
        if status := monitor.read():
            loads.append({stage.name: stage.working for stage in status.stages})
    assert loads[0]["validate"] == 1
    assert status == whole


@pytest.mark.parametrize("width", [80, 50])
def test_the_view_fits_and_keeps_names_as_text(run, width):
    run(f"{OPTIMIZE} --max-metric-calls 20")
    status = attrs.evolve(
        Monitor(Path("run")).read([41.2, 3.0]),
        caps=(Cap("tokens", 2_000_000, 1_250_000), Cap("minutes", 600, 90), Cap("cost", 2, 0.5)),
        stages=(StageCounts("[/b]:cat:\x1b[2J\n", 3, 2, 1),),
        stale=Counter(accept=1, repair=2, discard=3),
        tokens_per_second=1234.5,
        retries=1,
    )
    view = drawn(status, width)
    for fact in (
        "best 0.000, seed 0.000",
        "1,250,000 of 2,000,000 tokens left",
        "1:30 of 10:00 left",
        "cost 0.5 of 2 left",
        "1,234 tokens/s, 1 retry",
        "2 in flight, oldest 41 s",
        "1 accepted, 2 repaired, 3 discarded",
    ):
        assert fact in view and fact in progress.status_line(status)
    assert view.splitlines()[-1].split() == [r"[/b]:cat:\x1b[2J", "3", "2", "1"]
    assert max(map(len, view.splitlines())) <= width


def test_watching_a_run_that_has_stopped(run, text):
    result = run(f"{OPTIMIZE} --max-metric-calls 70")
    assert run("watch run") == {**result, "status": "stopped"}
    assert "not a run folder" in run("watch missing", status=2)["error"]
    Path("run/events.jsonl").write_bytes(b"")
    assert "recorded nothing" in run("watch run", status=2)["error"]


def test_a_slow_load_is_announced_once(run, monkeypatch, capsys):
    run(f"{OPTIMIZE} --max-metric-calls 20")
    ready, clock = Monitor(Path("run")).read([]), SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    now = 0
    with progress.shown(ready.result.best_score) as shown:
        for now in range(60):
            shown.searching(attrs.evolve(ready, loading=now < 59))
    assert capsys.readouterr().err.splitlines() == [
        progress.LOADING,
        progress.status_line(ready),
    ]


def test_each_edit_is_announced_once_when_it_is_kept_or_dropped(capsys):
    simulation, monitor = simulate(editing.editing_job()), Monitor(Path("run"))
    Path("run").mkdir()
    with progress.shown(None) as shown:
        for records in range(1, simulation.records + 1):
            Path("run/events.jsonl").write_bytes(simulation.cut(records))
            shown.searching(status := monitor.read())
    err = capsys.readouterr().err
    assert [line.partition("Edit ")[2] for line in err.splitlines() if "Edit " in line] == [
        "kept: Refunds are billing.",
        "dropped: Shout.",
        "dropped: Be brief.",
    ]
    assert "on 4 rows: 0 got better and 2 got worse. It did harm." in err
    for view in (drawn(status, 80), progress.status_line(status)):
        assert "1 kept, 2 dropped" in view

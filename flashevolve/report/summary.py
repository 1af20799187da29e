"""What each run found, and what it took."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flashevolve._util import text
from flashevolve._util.text import clip
from flashevolve.history.result_format import why_stopped
from flashevolve.report.costs import model_name
from flashevolve.report.decision import decision_card, evidence, tone
from flashevolve.report.diffs import artifact_text
from flashevolve.report.markup import Content, Html, note, table, tag
from flashevolve.report.progress import series
from flashevolve.report.run import Run
from flashevolve.scoring import statistics
from flashevolve.values import Json

_MAX_RECORDS, _MAX_CELL = 100, 200


def status(run: Run) -> str:
    if (reason := run.result.stop_reason) is None:
        return "Still running" if run.status == "running" else "Killed, and can be resumed"
    return why_stopped(reason).capitalize()


def setting(run: Run) -> str:
    """Name the run's workflow, staleness policy, models and status in one line."""
    workflow = run.began.workflow if isinstance(run.began.workflow, dict) else {}
    policy = _class_name(workflow.get("staleness"))
    sources = dict.fromkeys(model_name(run, role).partition(": ")[2] for role in run.models)
    facts = [_class_name(workflow), policy and f"staleness: {policy}", *sources, status(run)]
    return " · ".join(filter(None, facts))


def _class_name(described: Json) -> str:
    name = described.get("@type", "") if isinstance(described, dict) else ""
    return str(name).rpartition(":")[2].rpartition(".")[2]


def summary(run: Run, room: int) -> Iterator[Content]:
    if run.result.stop_reason == "error":
        yield tag("p.warning", f"Stopped on an error: {clip(run.result.detail, 2_000)}")
    which = "Newest" if run.result_format.online or run.best.provisional else "Best"
    title = "The seed" if run.best is run.seed else f"{which} artifact, member {run.best.serial}"
    title += f" · {text.count(sum(map(len, run.best.artifact.values())), 'character')}"
    yield tag(
        "div.pair",
        decision_card(run),
        # A character may take six bytes once it is escaped.
        tag(
            "div.card.winner", tag("p.caption", title), artifact_text(run.best.artifact, room // 6)
        ),
    )
    yield tag(
        "dl.tiles",
        (
            tag("div.card", tag("dt", name), tag("dd.big", value), tag("dd", aside))
            for name, value, aside in _tiles(run)
        ),
    )
    yield from evidence(run, room // 4)
    for name, records in run.tables.items():
        yield _own_table(name, records)


def _own_table(name: str, records: Sequence[dict[str, Json]]) -> Html:
    columns = sorted(records[0], key=lambda key: not isinstance(records[0][key], str))
    labels = sum(isinstance(value, str) for value in records[0].values())
    rows = ([_cell(record.get(key)) for key in columns] for record in records[:_MAX_RECORDS])
    head = [key.replace("_", " ").capitalize() for key in columns]
    rest = len(records) - _MAX_RECORDS
    return tag(
        "div.card",
        tag("p.caption", name.capitalize()),
        table(head, rows, labels=labels),
        note(f"Left out: {text.count(rest, 'more row')}.") if rest > 0 else None,
    )


def _cell(value: Json) -> str:
    if isinstance(value, float):
        return f"{round(value, 3):,g}"
    return "–" if value is None else clip(str(value), _MAX_CELL)


def _tiles(run: Run) -> Iterator[tuple[str, str, str]]:
    result = run.result
    if tested := run.held_out:
        ends = statistics.interval(list(tested.scorings[1].pool.best.scores.values()))
        low, high = map(text.score, sorted(map(run.result_format.shown, ends)))
        aside = f"95%: {low} to {high} · seed {text.score(tested.seed_score)}"
        yield "Held-out score", text.score(tested.best_score), aside
    yield (
        "Online score" if run.result_format.online else "Validation score",
        run.shown(result.best_score),
        f"seed {run.shown(result.seed_score)}",
    )
    yield (
        "Proposals",
        f"{result.proposals:,}",
        text.count(len(result.pool.confirmed), "member"),
    )
    yield (
        "Running time",
        text.duration(result.seconds),
        text.count(result.metric_calls, "metric call"),
    )
    cost = (
        f"${text.money(result.cost)}"
        if result.cost
        else text.count(result.model_calls, "model call")
    )
    yield "Tokens", text.short(result.tokens), cost


def comparison(runs: Sequence[Run], room: int) -> Iterator[Content]:
    head = ("Run", "Held out", "Held-out gain", "Validation", "Time", "Tokens", "Cost")
    yield tag("div.card.runs", table(head, map(_row, runs, range(len(runs)))))
    yield tag("div.card.list", (_folded(run, room) for run in runs))


def _folded(run: Run, room: int) -> Html:
    title = tag("summary", tag("b", run.name), tag("span.aside", setting(run)))
    return tag("details", title, tag("div.body", summary(run, room)))


def _row(run: Run, index: int) -> list[Content]:
    tested, result, outcome = run.held_out, run.result, run.decision
    held_out = ["–", "–"]
    if tested:
        gain = text.gain(tested.best_score - tested.seed_score)
        held_out = [text.score(tested.best_score), f"{gain} ± {text.score(tested.margin)}"]
    name = tag(f"i.stroke.{series(index)}"), tag("b", run.name)
    stopped = run.status == "stopped" and result.stop_reason != "error"
    return [
        (
            name,
            tag(f"p.tone.{tone(outcome)}", outcome.headline),
            None if stopped else note(status(run)),
        ),
        *held_out,
        f"{run.shown(result.seed_score)} → {run.shown(result.best_score)}",
        text.duration(result.seconds),
        text.short(result.tokens),
        text.money(result.cost),
    ]

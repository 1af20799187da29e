"""Whether the run helped, what it found and what it took."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from flashevolve.report import noise, words
from flashevolve.report.costs import model_name
from flashevolve.report.diffs import artifact_text
from flashevolve.report.markup import Content, Html, note, table, tag
from flashevolve.report.progress import series
from flashevolve.report.run import Run

_FEW_ROWS = 30
_STOPS = {
    "max_metric_calls": "Stopped at its budget of metric calls",
    "max_tokens": "Stopped at its budget of tokens",
    "max_cost": "Stopped at its budget of money",
    "minutes": "Stopped at its time limit",
    "stalled": "Stalled",
    "finished": "Finished",
    "paused": "Paused",
    "cancelled": "Interrupted",
    "error": "Stopped on an error",
}


@attrs.frozen
class Verdict:
    tone: str
    headline: str
    detail: str


def verdict(run: Run) -> Verdict:
    if run.seed.provisional:
        return Verdict("plain", "No result yet", "The seed has not been scored.")
    if run.best is run.seed:
        return Verdict("plain", "No gain", "Nothing has beaten the seed on the validation rows.")
    if run.held_out is None:
        return _on_validation(run)
    seed, best, margin = run.held_out.seed.best, run.held_out.best.best, run.held_out.margin
    gain, rows = best.mean - seed.mean, len(best.scores)
    detail = f"On {words.count(rows, 'held-out row')} {_change(gain, margin)}"
    rough = " With so few rows the interval is rough." * (rows < _FEW_ROWS)
    if abs(gain) <= margin:
        what = "gain" if gain > 0 else "difference"
        detail += " That includes zero, so the winner may be no better than the seed."
        return Verdict("unsure", f"The {what} is within noise", detail + rough)
    if gain < 0:
        return Verdict("bad", "Worse than the seed on held-out rows", detail + rough)
    return Verdict("good", "Better than the seed on held-out rows", detail + rough)


def _on_validation(run: Run) -> Verdict:
    gains = noise.gains(run.seed, run.best)
    if not gains:
        return Verdict("plain", "No comparison", "The seed and the winner share no scored rows.")
    gain, margin = sum(gains) / len(gains), noise.margin(gains)
    detail = (
        f"On {words.count(len(gains), 'validation row')} {_change(gain, margin)} The winner was "
        "chosen on these rows, which flatters it, and it has no held-out score."
    )
    if abs(gain) <= margin:
        return Verdict("unsure", "The gain is within noise", detail)
    return Verdict("plain", "Better on validation, untested on held-out rows", detail)


def _change(gain: float, margin: float) -> str:
    interval = f"{words.gain(gain - margin)} to {words.gain(gain + margin)}"
    return f"the score changed by {words.gain(gain)}, with a 95% interval of {interval}."


def status(run: Run) -> str:
    if (reason := run.result.stop_reason) is None:
        return "Still running" if run.status == "running" else "Killed, and can be resumed"
    return _STOPS.get(reason, reason)


def setting(run: Run) -> str:
    """The workflow, its staleness policy and its models."""
    workflow = run.began.workflow if isinstance(run.began.workflow, dict) else {}
    names = [
        str(each.get("@type", "")).rpartition(":")[2].rpartition(".")[2]
        for each in (workflow, workflow.get("staleness"))
        if isinstance(each, dict)
    ]
    sources = dict.fromkeys(model_name(run, role).partition(": ")[2] for role in run.models)
    return " · ".join(filter(None, [" with ".join(names), *sources, status(run)]))


def summary(run: Run, room: int) -> Iterator[Content]:
    said = verdict(run)
    if run.result.stop_reason == "error":
        yield tag("p.warning", f"Stopped on an error: {words.clipped(run.result.detail, 2_000)}")
    title = "The seed" if run.best is run.seed else f"Best artifact, member {run.best.serial}"
    yield tag(
        "div.pair",
        tag(
            f"div.card.verdict.{said.tone}", tag("p.headline", said.headline), tag("p", said.detail)
        ),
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


def _tiles(run: Run) -> Iterator[tuple[str, str, str]]:
    result = run.result
    if tested := run.held_out:
        low, high = map(words.score, noise.interval(tested.best.best))
        aside = f"95%: {low} to {high} · seed {words.score(tested.seed.best.mean)}"
        yield "Held-out score", words.score(tested.best.best.mean), aside
    yield (
        "Validation score",
        words.score(result.best_score),
        f"seed {words.score(result.seed_score)}",
    )
    yield (
        "Proposals",
        f"{result.proposals:,}",
        f"{words.count(len(result.pool.confirmed), 'member')} in the pool",
    )
    yield (
        "Running time",
        words.duration(result.seconds),
        words.count(result.metric_calls, "metric call"),
    )
    cost = (
        f"cost {words.money(result.cost)}"
        if result.cost
        else words.count(result.model_calls, "model call")
    )
    yield "Tokens", words.short(result.tokens), cost


def comparison(runs: Sequence[Run], room: int) -> Iterator[Content]:
    head = ("Run", "Verdict", "Held out", "Held-out gain", "Validation", "Time", "Tokens", "Cost")
    yield tag("div.card", table(head, map(_row, runs, range(len(runs))), labels=2))
    yield tag("div.card.list", (_folded(run, room) for run in runs))


def _folded(run: Run, room: int) -> Html:
    title = tag("summary", tag("b", run.name), tag("span.aside", setting(run)))
    return tag("details", title, tag("div.body", summary(run, room)))


def _row(run: Run, index: int) -> list[Content]:
    tested, result, said = run.held_out, run.result, verdict(run)
    held_out = ["–", "–"]
    if tested:
        gain = words.gain(tested.best.best.mean - tested.seed.best.mean)
        held_out = [words.score(tested.best.best.mean), f"{gain} ± {words.score(tested.margin)}"]
    stopped = run.status == "stopped" and result.stop_reason != "error"
    return [
        (tag(f"i.stroke.{series(index)}"), tag("b", run.name)),
        (tag(f"span.tone.{said.tone}", said.headline), None if stopped else note(status(run))),
        *held_out,
        f"{words.score(result.seed_score)} → {words.score(result.best_score)}",
        words.duration(result.seconds),
        words.short(result.tokens),
        words.money(result.cost),
    ]

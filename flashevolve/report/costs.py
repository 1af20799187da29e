"""What was spent: by stage, by model, and by what came of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from flashevolve._util import text
from flashevolve.bad_replies import CUT_OFF_EFFECT
from flashevolve.history.stories import Story
from flashevolve.report.activity import Usage
from flashevolve.report.markup import Content, Html, note, table, tag
from flashevolve.report.run import Run

_COLUMNS = ("Calls", "Metric calls", "Tokens in", "Tokens out", "Cost", "Retries", "Failed")


def costs(run: Run) -> Iterator[Content]:
    activity, total = run.activity, run.activity.total
    stages = [(stage, activity.by_stage[stage]) for stage in activity.stages]
    yield _usages("Stage", [*stages, (tag("b", "The search"), total)], total)
    models = [(model_name(run, role), usage) for role, usage in activity.by_model.items()]
    yield _usages("Model", models, total)
    if tested := list(_held_out(run)):
        yield _usages("Held out, after the search", tested)
    yield _fates(run)
    if cancelled := total.metric_calls - sum(usage.metric_calls for _, usage in models):
        yield note(
            f"Stages cancelled {text.count(cancelled, 'metric call')}. They count against the "
            "budget, but the log has no model or tokens for them."
        )
    if cached := run.result.cached_tokens:
        saving = run.result.cache_saving
        effect = f", which {'saved' if saving > 0 else 'cost'} ${text.money(abs(saving))}"
        yield note(f"{text.count(cached, 'token')} came from the cache{effect * bool(saving)}.")
    for cause, number in run.result.bad_replies.items():
        example = run.result.bad_reply_examples.get(cause, "")
        effect = f"{CUT_OFF_EFFECT} " * (cause == "cut_off")
        yield note(f"Bad replies: {number:,} {cause.replace('_', ' ')}. {effect}{example}")
    if not total.cost:
        yield note("No cost was logged. Give the models a price to see one.")


def model_name(run: Run, role: str | None) -> str:
    if role is None:
        return "code, with no model"
    source = run.models.get(role, {}).get("source")
    return f"{role}: {source}" if isinstance(source, str) else role


def _held_out(run: Run) -> Iterator[tuple[str, Usage]]:
    if run.scorings:
        seed, best = run.scorings
        yield "the seed", seed.activity.total
        if best is not seed:
            yield "the winner", best.activity.total


def _usages(title: str, usages: Sequence[tuple[str, Usage]], total: Usage | None = None) -> Html:
    parts = [total] if total else [usage for _, usage in usages]
    tokens = sum(part.sent + part.received for part in parts)
    rows = (
        [
            name,
            _meter(usage.sent + usage.received, tokens),
            *(f"{n:,}" for n in (usage.calls, usage.metric_calls, usage.sent, usage.received)),
            text.money(usage.cost),
            *(f"{n:,}" for n in (usage.retries, usage.failures)),
        ]
        for name, usage in usages
    )
    return tag("div.card.costs", table((title, "Share of tokens", *_COLUMNS), rows, labels=2))


def _fates(run: Run) -> Html:
    by_fate: defaultdict[str, list[Story]] = defaultdict(list)
    for story in run.stories.values():
        by_fate[story.fate].append(story)
    rows = (
        [
            fate,
            _meter(sum(story.tokens for story in by_item), run.result.tokens),
            f"{len(by_item):,}",
            f"{sum(story.metric_calls for story in by_item):,}",
            f"{sum(story.tokens for story in by_item):,}",
            text.money(sum(story.cost for story in by_item)),
        ]
        for fate, by_item in sorted(by_fate.items())
    )
    head = ("Outcome", "Share of tokens", "Items", "Metric calls", "Tokens", "Cost")
    return tag("div.card.costs", table(head, rows, labels=2))


def _meter(part: int, whole: int) -> Content:
    share = text.share(part, whole)
    return tag("svg.meter.c0", tag("rect.bar", width=share, height=8), aria_hidden="true"), share

"""Sets up a run of `shrink`, from the command line or from Python, and reads its result.

It takes about a hundred unchanged rows to rule out a loss of 0.03, and several hundred if some
change. So most rows are held out, and the search gets the rest, or as many as its budget pays for.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import attrs

from flashevolve import data
from flashevolve._util.diagnostics import announce_unused
from flashevolve._util.text import count, one_line
from flashevolve.algorithm import Brief, Effort, notes_for
from flashevolve.budget import Budget, Usage
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.history.history import state_in
from flashevolve.history.result_format import ResultFormat
from flashevolve.log.files import LOG_NAME
from flashevolve.metrics.scoring import judge_models
from flashevolve.models.model import Model, ModelLike, as_model, is_small
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.rows import tools
from flashevolve.rows.dataset import GROUP, Dataset, group_label, groups_of, keys_of, listed, unseen
from flashevolve.rows.prompt_files import Prompt, as_components
from flashevolve.rows.row import shown_input
from flashevolve.runtime.host import run
from flashevolve.runtime.job import Job
from flashevolve.scoring import statistics
from flashevolve.scoring.decision import decide, saving
from flashevolve.scoring.held_out import HeldOut, hold_out, price_of_a_row, score_held_out
from flashevolve.search.command import SearchAlgorithm
from flashevolve.search.constants import FEWEST_ROWS, MOST_ROWS
from flashevolve.shrink.workflow import Mark, Removal, Shrink
from flashevolve.tasks.guards import words_of
from flashevolve.tasks.preparing import (
    RunOptions,
    make_job,
    taking,
    with_run_options,
    with_strict_metric,
)
from flashevolve.tasks.task import PromptTask, prompt_task
from flashevolve.values import Json, plain
from flashevolve.workflow import Workflow

USUAL_MARGIN = 0.03

_SEARCHED_SHARE, _FEWEST_SEARCHED, _MOST_HELD_OUT = 0.4, 2 * FEWEST_ROWS, 1_000
_LEAST_TRIALS, _USUAL_TRIALS = 8, 25  # whole ones, that a cap must pay for and the default does
_SHORTEST_QUOTE = 4  # words; a shorter input may be in the prompt by chance
_MOST_LISTED = 12


@attrs.frozen
class MarkedBlock:
    """A block of the seed, and what its trial showed. `evidence` says that in a sentence or two.

    Its `mark` is `needed`, `harmful`, `no_effect` on these rows, `protected` or `untested`. A
    block that stays for a loss that may be noise is `unclear`.
    """

    component: str
    text: str
    mark: Mark
    is_removed: bool
    evidence: str


def marked_blocks(result: Result) -> list[MarkedBlock]:
    """Mark each block of a run's seed by the last trial that it was in."""
    seed, found = result.pool.members[0].artifact, result.pool.best.data
    if not found:
        return []
    verdicts = (Removal(**each) for each in found["verdicts"])
    last = {place: verdict for verdict in verdicts for place in verdict.group}
    marked, ends = list[MarkedBlock](), found.get("ends", ())
    for place, (name, start, end, is_protected) in enumerate(found["blocks"]):
        verdict = last.get(place)
        mark, evidence = _marked(verdict, is_protected)
        is_removed = bool(verdict and verdict.is_removed)
        marked.append(MarkedBlock(name, seed[name][start:end], mark, is_removed, evidence))
    return _with_headings(marked, ends, found.get("closers", ()))


def _with_headings(
    marked: list[MarkedBlock], ends: Sequence[int], closers: Sequence[Sequence[int]]
) -> list[MarkedBlock]:
    """Mark the headings and tags that cannot be tried, since a block under them has to stay."""
    opening = {opener: closer for closer, opener in closers}
    for place, end in enumerate(ends):
        is_held = any(not x.is_removed and x.mark != "untested" for x in marked[place + 1 : end])
        for each in {place, opening.get(place, place)} if is_held else ():
            if marked[each].mark == "untested":
                evidence = "It can go only with all that is under it, and some of that stays."
                marked[each] = attrs.evolve(marked[each], mark="protected", evidence=evidence)
    return marked


def _marked(verdict: Removal | None, is_protected: bool) -> tuple[Mark, str]:
    if is_protected:
        return "protected", "It has a variable, a kept passage or markup, or is a whole part."
    if verdict is None or (len(verdict.group) > 1 and not (verdict.is_removed or verdict.rows)):
        return "untested", "It was not tried alone."
    if not verdict.rows:
        return verdict.mark, verdict.reason
    others = len(verdict.group) - 1
    company = f" and {count(others, 'other block')}" if others else ""
    rows = count(verdict.rows, "row")
    changes = f"{verdict.better} of {rows} got better and {verdict.worse} worse"
    changes = changes if verdict.better or verdict.worse else f"none of {rows} changed"
    evidence = f"Without it{company}, {changes}. {verdict.reason}".rstrip()
    if others and not verdict.is_removed:
        return "untested", f"{evidence} It was not tried alone."
    return verdict.mark, evidence


def _divided(
    rows: Sequence[Json],
    test: Sequence[Json] | None,
    seed: Artifact,
    draw: int,
    margin: float,
    seen: Collection[str] = (),
) -> tuple[list[Json], list[Json]]:
    """Return the rows to search on, in a random order, and those to hold out.

    Groups stay whole, and none that an earlier search has `seen` is held out.
    """
    groups: dict[str, list[Json]] = {}
    for label, row in zip(groups_of(rows := _unquoted(rows, seed)), rows, strict=True):
        groups.setdefault(label, []).append(row)
    old = {label for label, each in groups.items() if any(x in seen for x in keys_of(each))}
    order = sorted(groups, key=lambda label: (label not in old, group_label(f"{draw} {label}")))
    needed, size = statistics.rows_to_rule_out(margin), len(order)
    if test is not None:
        held = _unquoted(test, seed)
    elif size < 2:
        raise ConfigError("shrink needs rows to search on and others to hold out. Add more rows.")
    else:
        usual = min(int(_SEARCHED_SHARE * size), size - needed, MOST_ROWS)
        size = max(usual, min(_FEWEST_SEARCHED, size // 2), len(old))
        held = [row for label in order[size:] for row in groups[label]]
        held = [held[place] for place in unseen(held, ())][: max(needed, _MOST_HELD_OUT)]
    if not held:
        raise ConfigError("every held-out row is one that a search uses. Add new rows.")
    if (found := len(set(groups_of(held)))) < needed:
        announce_unused(
            f"it takes {needed:,} held-out rows or groups to rule out a loss as large as the "
            f"margin, and there are {found:,}. Add rows, or widen the margin."
        )
    searched = [row for label in order[:size] for row in groups[label]]
    random.Random(draw).shuffle(searched)
    return searched[:MOST_ROWS], held


def _unquoted(rows: Sequence[Json], seed: Artifact) -> list[Json]:
    """Leave out the rows that the prompt quotes, which would make its examples seem needed."""
    prompt = f" {' '.join(word for text in seed.values() for word in words_of(text))} "

    def is_quoted(row: Json) -> bool:
        words = words_of(shown_input(row))
        return len(words) >= _SHORTEST_QUOTE and f" {' '.join(words)} " in prompt

    kept = [row for row in rows if not is_quoted(row)] or list(rows)
    if quoted := len(rows) - len(kept):
        announce_unused(f"{count(quoted, 'row')} left out, since the prompt quotes their inputs")
    return kept


def _share(margin: float | None, metric: object) -> float:
    """Return a margin on the metric's own scale as a share of that scale."""
    worst, best = data.score_range(metric) or (0, 1)
    if margin is None:
        return USUAL_MARGIN
    span = abs(best - worst)
    if not (isinstance(margin, int | float) and 0 < margin < span):
        raise ConfigError(f"the margin is a loss, above 0 and under {span:g}, got {margin!r}")
    return margin / span


def _workflow(
    seed: Artifact,
    task: PromptTask,
    margin: float | None,
    models: Mapping[str, Model],
    hint: str,
    random_seed: int,
) -> Shrink:
    return Shrink(
        seed=seed,
        task=with_strict_metric(attrs.evolve(task, train=[])),
        margin=_share(margin, task.metric),
        tightens=not is_small(models["reflection"]),
        hint=hint or None,
        random_seed=random_seed,
    )


class ShrinkAlgorithm(SearchAlgorithm):
    """`flashevolve shrink`, which takes the rows, prompts and models that `optimize` does."""

    has_own_command = True
    inherited = ()

    def rows_to_divide(self, options: argparse.Namespace) -> int:
        if "margin" not in options:
            raise ConfigError("this algorithm has a command of its own: flashevolve shrink")
        return MOST_ROWS if options.test else MOST_ROWS + _MOST_HELD_OUT

    def divided(self, brief: Brief) -> Dataset:
        rows, options = brief.dataset, brief.options
        test = rows.test if options.test else None
        every = rows.used if test is None else [*rows.train, *rows.val]
        margin = _share(options.margin, brief.metric)
        val, test = _divided(every, test, brief.components, brief.seed, margin, brief.seen)
        return attrs.evolve(rows, train=[], val=val, test=test)

    def validation_rows(self, metric_calls: int) -> int | None:
        return max(FEWEST_ROWS, metric_calls // _LEAST_TRIALS)

    def workflow(self, brief: Brief) -> Workflow:
        seed, margin = brief.components, brief.options.margin
        task = prompt_task(brief.dataset.val, None, brief.metric, seed=seed, names=("rows", "rows"))
        return _workflow(seed, task, margin, brief.models, brief.hint, brief.seed)

    def result_format(self, workflow: Any) -> ResultFormat:
        return ResultFormat(margin=workflow.margin)

    def default_budget(self, workflow: Any) -> Budget:
        return Budget(metric_calls=_USUAL_TRIALS * max(_FEWEST_SEARCHED, len(workflow.task.val)))

    def effort(self, workflow: Any) -> Effort:
        rows, blocks = len(workflow.task.val), len(workflow.outline.blocks)
        least = min(FEWEST_ROWS, rows)
        basis = (
            f"The prompt has {count(blocks, 'block')}. A trial takes {least:,} if it plainly "
            f"fails, and {rows:,} at most."
        )
        likely, limit = (least + rows) / 2, 2 * blocks + 2
        return Effort(
            likely=likely, least=least, most=rows, basis=basis, reflections=0.1, limit=limit
        )

    def summary(
        self, result: Result, held_out: Mapping[int, float]
    ) -> tuple[list[str], dict[str, Json]]:
        blocks = marked_blocks(result)
        return list(_described(blocks, result)), {"blocks": plain(blocks)}


def _described(blocks: Sequence[MarkedBlock], result: Result) -> Iterator[str]:
    if not blocks:
        return
    marks = Counter(block.mark.replace("no_effect", "with no effect") for block in blocks)
    rewritten = (
        " What was left was then rewritten." if result.pool.best.data["is_rewritten"] else ""
    )
    yield f"Blocks: {', '.join(f'{n:,} {mark}' for mark, n in marks.most_common())}.{rewritten}"
    titles = {
        "harmful": "Removed, since the score rose without it:",
        "no_effect": "Removed, though these rows may not test it. Put back any that you want:",
    }
    for mark, title in titles.items():
        if texts := [block.text for block in blocks if block.is_removed and block.mark == mark]:
            yield from (title, *(f"    {one_line(text, 96)}" for text in texts[:_MOST_LISTED]))
        if more := len(texts[_MOST_LISTED:]):
            yield f"    and {more:,} more, in the report"


@attrs.frozen
class ShrinkResult:
    """The shortest `prompt` that was found, and the `decision`: `ship`, `keep_seed` or `undecided`.

    `components` has each message of a list. `saving` is for 1,000 calls, as measured on the
    `held_out` rows. Both are None if nothing shorter was found.
    """

    prompt: str
    components: Artifact
    decision: str
    reason: str
    saving: Usage | None
    blocks: Sequence[MarkedBlock] = attrs.field(repr=False)
    held_out: HeldOut | None = attrs.field(repr=False)
    run: Result = attrs.field(repr=False)


@with_run_options
def prepare(
    rows: Any,
    prompt: Prompt,
    *,
    task_lm: ModelLike,
    reflection_lm: ModelLike | None = None,
    metric: Any = None,
    test: Any = None,
    group: str | None = None,
    margin: float | None = None,
    hint: str = "",
    seed: int = 0,
    max_threads: int = 64,
    **run_options: Unpack[RunOptions],
) -> Job:
    """Return the job that `shrink` runs, for `start` or a `Host`, and then `score_held_out`.

    `prompt` is a text or a list of messages. Without `test`, most of the `rows` are held out, and
    those with one value under the key `group` stay together. `margin` is the loss to rule out, on
    the metric's scale. By default it is 0.03 of that scale.
    """
    components = as_components(prompt)
    models = {"task": as_model(task_lm), "reflection": as_model(reflection_lm or task_lm)}
    models |= judge_models(metric, default=models["reflection"])
    rows, test = listed("rows", rows), None if test is None else listed("test", test)
    task = prompt_task(rows, test, metric, seed=components, names=("rows", "test"))
    components |= tools.descriptions(task.train, task.val)
    for made, row in zip([*task.train, *task.val], [*rows, *(test or rows)], strict=True):
        if group is not None and group not in row:
            raise ConfigError(f"group names a key that every row has, got {group!r}")
        made |= {} if group is None else {GROUP: group_label(row[group])}
    share = _share(margin, task.metric)
    val, held = _divided(task.train, test and task.val, components, seed, share)
    calls, algorithm = run_options.get("max_metric_calls"), ShrinkAlgorithm()
    most = algorithm.validation_rows(calls) if isinstance(calls, int) else None
    if state := state_in(run_options.get("run_dir")):  # a run keeps the rows that it began with
        most = state.began.notes.get("validation_rows")
    workflow = _workflow(components, attrs.evolve(task, val=val[:most]), margin, models, hint, seed)
    notes = notes_for(
        "shrink", workflow, score_range=data.score_range(task.metric), validation_rows=most
    )
    usual = algorithm.default_budget(workflow)
    job = make_job(workflow, models, notes, usual, max_threads=max_threads, **run_options)
    return hold_out(job, held)


def _on_affordable_rows(job: Job, run_dir: Path) -> Job:
    """Give a new run as few rows as let its caps on tokens and cost pay for several trials."""
    job, workflow = attrs.evolve(job, run_dir=run_dir), job.workflow
    assert isinstance(workflow, Shrink)
    rows = workflow.task.val
    if not job.budget.caps_usage or len(rows) <= FEWEST_ROWS or (run_dir / LOG_NAME).exists():
        return job
    try:
        calls = job.budget.usage.times(price_of_a_row(job, rows))
    except RunFailed:
        return job  # the run will meet the same error, and can be resumed from it
    most = ShrinkAlgorithm().validation_rows(int(min(calls, _LEAST_TRIALS * len(rows))))
    workflow = attrs.evolve(workflow, task=attrs.evolve(workflow.task, val=rows[:most]))
    return attrs.evolve(job, workflow=workflow, notes={**job.notes, "validation_rows": most})


@taking(prepare)
def shrink(job: Job) -> ShrinkResult:
    """Find the shortest prompt that is no worse, and test it on held-out rows. See `prepare`.

    The same call with the same `run_dir` resumes. Raises `RunFailed` if an error stops the run.
    """
    with tempfile.TemporaryDirectory() as scratch:  # the saving is read from the scorings' logs
        result = run(kept := _on_affordable_rows(job, Path(job.run_dir or Path(scratch, "run"))))
        tested = score_held_out(kept, result) if result.best != job.workflow.seed else None
    decided = decide(result, ResultFormat.in_notes(job.notes), tested)
    return ShrinkResult(
        prompt="\n\n".join(result.best.values()),
        components=result.best,
        decision=decided.action,
        reason=decided.reason,
        saving=saving(tested),
        blocks=marked_blocks(result),
        held_out=tested,
        run=result if job.run_dir else attrs.evolve(result, run_dir=None),
    )

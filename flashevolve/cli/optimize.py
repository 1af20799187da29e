"""`flashevolve optimize` and `shrink`: turns their flags into a job, and runs or previews it."""

from __future__ import annotations

import argparse
import functools
import json
import math
import random
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import attrs

from flashevolve import data
from flashevolve._util import registry
from flashevolve._util.text import count
from flashevolve.algorithm import Algorithm, Brief, algorithm_named, default_algorithm, notes_for
from flashevolve.cli import dry_run, flags, inputs
from flashevolve.cli.command import Answer
from flashevolve.cli.flags import DEFAULT_MODEL
from flashevolve.cli.inputs import Scoring
from flashevolve.cli.progress import diagnostics_as_notes
from flashevolve.cli.running import drive, new_job, unconfined
from flashevolve.cli.summary import require_search
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError, ResumeMismatch, RunFailed
from flashevolve.history.history import History, state_in, state_of
from flashevolve.history.result_format import RunInfo
from flashevolve.models.model import Model, rebuild_model
from flashevolve.pool import Artifact
from flashevolve.rows import tools
from flashevolve.rows.dataset import FEW_ROWS, groups_of, keys_of, unseen
from flashevolve.rows.prompt_files import PromptFile
from flashevolve.rows.row import prompt_of, turns_in
from flashevolve.runtime.job import EarlierSteering, Job
from flashevolve.runtime.startup import beginning
from flashevolve.scoring import held_out, teacher
from flashevolve.scoring.decision import decide
from flashevolve.values import Json
from flashevolve.workflow import Workflow

INHERITED = ("algorithm", "input", "answer", "group", "seed", "hint", "max_prompt_tokens")
"""The flags that a run keeps in its notes, and that a later one takes unless they are given."""


@attrs.frozen
class EarlierRun:
    """A run's winner, and its settings.

    `seen` identifies the rows that its search, or that of any of its ancestors, has used.
    """

    folder: str
    winner: Artifact
    info: RunInfo
    prompt_file: PromptFile | None
    tools_file: PromptFile | None
    models: Json
    seen: frozenset[str]
    teaching: teacher.Teaching | None
    steering: EarlierSteering

    @classmethod
    def read(cls, folder: str) -> EarlierRun:
        state = state_of(history := History(folder))
        notes, info = state.began.notes, RunInfo.of(state.began.notes)
        require_search(notes, folder)
        if not info.format.margin:
            _require_optimize(info.algorithm, folder)
        winner = info.format.winner(state.pool).artifact
        seen = frozenset([*info.seen, *keys_of(_searched_rows(state.began.workflow))])
        files = PromptFile.in_notes(notes), PromptFile.in_notes(notes, of_tools=True)
        teaching = teacher.Teaching.in_notes(notes)
        models = {**state.models, **({teacher.ROLE: teaching.model} if teaching else {})}
        steering = EarlierSteering.of(history)
        return cls(folder, winner, info, *files, models, seen, teaching, steering)

    @property
    def settings(self) -> dict[str, Json]:
        settings = {"algorithm": self.info.algorithm, **self.info.settings}
        # A shortened prompt can be improved, and by any algorithm.
        return settings | {"algorithm": None} if self.info.format.margin else settings

    def fill(self, options: argparse.Namespace, names: Iterable[str]) -> None:
        """Give the flags that were not set their earlier values."""
        for name in names:
            if getattr(options, name) in (None, []) and self.settings.get(name) is not None:
                setattr(options, name, self.settings[name])

    def model(self, role: str) -> Model:
        """Return one of its models, unless that is a command, which only the user may name."""
        model = rebuild_model(role, self.models[role])
        if things := unconfined(model):
            raise ConfigError(
                f"{self.folder} runs {things[0]}. If you trust it, name the models again, with "
                "--model and the flags of any other roles."
            )
        return model

    def scoring(self, given: Scoring) -> Scoring:
        """Return the earlier scoring, unless the flags choose another."""
        if given.metric or given.rubric or given.schema:
            return given
        earlier = Scoring(**{**self.settings.get("scoring", {}), "metric": self.info.metric})
        scale = given.score_range or earlier.score_range
        aim = given if given.goal or given.floors else earlier
        return attrs.evolve(
            earlier, score_range=scale and (scale[0], scale[1]), goal=aim.goal, floors=aim.floors
        )

    def without_leaks(self, dataset: data.Dataset) -> data.Dataset:
        """Move to training any held-out row that an earlier search saw."""
        fresh = set(unseen(dataset.test, self.seen))
        if not (leaked := [row for place, row in enumerate(dataset.test) if place not in fresh]):
            return dataset
        note(
            f"warning: {self.folder} or a run before it has seen "
            f"{count(len(leaked), 'held-out row')}, which will be trained on and not held out."
        )
        kept = [dataset.test[place] for place in sorted(fresh)]
        return attrs.evolve(dataset, train=[*dataset.train, *leaked], test=kept)


def _warn_if_unproven(folder: str) -> None:
    history = History(folder)
    result, notes = history.result(), state_of(history).began.notes
    form = RunInfo.of(notes).format
    decided = decide(result, form, held_out.recorded(notes, result))
    if decided.action != "ship" and form.winner(result.pool) is not result.pool.members[0]:
        note(
            f'warning: {folder} ended with "{decided.headline}". This run starts from its winner, '
            f"and is compared with that, not with the {form.noun} that {folder} began from."
        )


def _require_optimize(name: Json, folder: str) -> None:
    if name in registry.names("algorithms") and algorithm_named(name).has_own_command:
        raise ConfigError(
            f"--from takes a run of `flashevolve optimize`, and {folder} holds one of {name}. "
            f"Carry it on with `flashevolve resume {shlex.quote(folder)}`, or give its winner to "
            "the command that began it."
        )


def _searched_rows(workflow: Json) -> Iterator[Json]:
    task = workflow.get("task") or {}
    for split in ("train", "val"):
        rows = task.get(split) or []
        rows = rows.get("@tuple", []) if isinstance(rows, dict) else rows
        yield from (row for row in rows if isinstance(row, dict))


_DEFAULT_PROMPT = "Answer the question."
# The passes over its rows that each search of a cross-validation needs, and should have.
_LEAST_PASSES, _USUAL_PASSES = 3, 4
_LEAST_FOLDS, _MOST_FOLDS = 2, 5
# The validations that a cap on tokens or cost needs to be worth, and should be, and their rows.
_LEAST_VALIDATIONS, _VALIDATIONS, _LEAST_ROWS = 6, 8, 10


def optimize(options: argparse.Namespace) -> Answer:
    if options.dry_run:
        with dry_run.no_bytecode():
            return dry_run.of_search(*_planned(options))
    job, brief = _planned(options)
    inputs.describe(
        brief.dataset, str(RunInfo.of(job.notes).metric), dry_run.split_sizes(brief.dataset)
    )
    return drive(job)


def shrink(options: argparse.Namespace) -> Answer:
    if not (options.prompt_file or options.prompt or vars(options)["from"]):
        raise ConfigError("name the prompt to shorten, with --prompt-file FILE")
    return optimize(options)


def _planned(options: argparse.Namespace) -> tuple[Job, Brief]:
    earlier = EarlierRun.read(folder) if (folder := vars(options)["from"]) else None
    scoring = inputs.Scoring.of(options)
    before = earlier.settings["algorithm"] if earlier else None
    options.algorithm = options.algorithm or before or default_algorithm()
    algorithm = algorithm_named(options.algorithm)
    inherited = (*INHERITED, *algorithm.inherited)
    has_teacher = options.teacher_model or (earlier and earlier.teaching and not options.answer)
    if has_teacher:
        inputs.without_answers(options)
    if earlier:
        _warn_if_unproven(earlier.folder)
        earlier.fill(options, inherited)
        scoring = earlier.scoring(scoring)
    options.seed = options.seed or 0
    given, file = _prompt(options, earlier)
    sets = {"val": options.val, "test": options.test, "seed": options.seed}
    of_tools = (
        earlier.tools_file if earlier and earlier.tools_file and earlier.tools_file.name else None
    )
    of_tools = inputs.read_tools_file(options.tools) if options.tools else of_tools
    sets |= {"strict": file is not None, "tools": inputs.offered_tools(file, of_tools)}
    sets["is_jinja"] = file is not None and file.is_jinja
    asked = _folds_asked(options, algorithm)
    sets["whole_below"] = _rows_to_split(options) if asked is None else math.inf if asked else 0
    undivided = algorithm.rows_to_divide(options)
    dataset = inputs.load(options, scoring, given or "", split=not undivided, **sets)
    dataset = earlier.without_leaks(dataset) if earlier else dataset
    components = given or {"prompt": dataset.system_prompt or _DEFAULT_PROMPT}
    has_tools = any(map(tools.tools_of, dataset.used))
    if (has_tools or turns_in(components)) and not algorithm.takes_messages:
        raise ConfigError(
            f"{options.algorithm} writes its own requests, so it cannot send "
            f"{'tools' if has_tools else 'a list of messages'}. Leave out --algorithm."
        )
    if has_tools and not earlier:
        components = {**components, **tools.descriptions(dataset.train, dataset.val)}
    if not sets["tools"]:
        of_tools = _tools_as_a_file(dataset.train, components)
    start = _Start(algorithm, components, file, of_tools, earlier, asked)
    dear = _teacher(options, scoring, start) if has_teacher else None
    if dear and (kept := teacher.for_a_search(dataset, undivided)) is not dataset:
        size, rows = (undivided, "rows") if undivided else (len(kept.train), "training rows")
        note(f"The teacher is asked about a random {size:,} of the {rows}.")
        dataset = kept
    return inputs.planned(options, scoring, dataset, dear, functools.partial(_job, start))


class _Start(NamedTuple):
    """What a search starts from, apart from its rows. `folds` are as `_folds_asked` gives them."""

    algorithm: Algorithm
    components: Artifact
    file: PromptFile | None
    tools_file: PromptFile | None
    earlier: EarlierRun | None
    folds: int | None


def _teacher(options: argparse.Namespace, scoring: Scoring, start: _Start) -> teacher.Teacher:
    """Return the teacher. After --from it keeps its first prompt, and the replies that it gave."""
    earlier, named = start.earlier, options.teacher_model
    was = earlier.teaching if earlier else None
    if earlier and was and named in (None, was.model["source"]):
        model = rebuild_model(teacher.ROLE, was.model) if named else earlier.model(teacher.ROLE)
    else:
        model = inputs.as_in_production(Model(named), start.file)
    return teacher.Teacher(
        inputs.teacher_model(options, model, options.model),
        was.prompt if was else start.components,
        scoring.schema,
        teacher.share_of(flags.budget_asked(options)),
        flags.run_dir(options),
        [*map(Path, (*was.folders, earlier.folder))] if earlier and was else [],
    )


def _job(start: _Start, options: argparse.Namespace, scored: inputs.Scored) -> tuple[Job, Brief]:
    algorithm, components, file, of_tools, earlier, asked = start
    dataset, scoring, metric_name, metric, more_notes = scored
    inherited, prompt = (*INHERITED, *algorithm.inherited), prompt_of(components)
    brief = Brief(
        prompt,
        dataset,
        metric,
        _models(options, metric, earlier, file),
        options.staleness,
        options.seed,
        options,
        hint=options.hint or "",
        max_prompt_tokens=options.max_prompt_tokens,
        start=earlier.winner if earlier else None,
        seen=earlier.seen if earlier else frozenset(),
        components=components,
        file=file,
    )
    brief = attrs.evolve(brief, dataset=(dataset := algorithm.divided(brief)))
    workflow = algorithm.workflow(brief)
    if earlier and dict(workflow.seed) != dict(earlier.winner):
        raise ConfigError(f"{options.algorithm} cannot start from the winner of {earlier.folder}")
    settings = {name: getattr(options, name) for name in inherited}
    notes = notes_for(
        options.algorithm,
        workflow,
        score_range=data.score_range(metric),
        metric=metric_name,
        test=dataset.test,
        seen=sorted(brief.seen),
        prompt_file=file,
        **({"tools_file": of_tools} if of_tools else {}),
        settings={**settings, "prompt": prompt, "scoring": scoring},
        **more_notes,
    )
    folds = _folds(options, asked, dataset, earlier)
    job = new_job(options, workflow, brief.models, notes, folds=folds)
    dry_run.require_tools(job, dataset.used)
    if size := _validation_rows(job, brief, algorithm):
        brief, notes = _validating_on(brief, size), {**notes, "validation_rows": size}
        options.run_dir = job.run_dir
        job = new_job(options, algorithm.workflow(brief), brief.models, notes)
    return _steered_as(earlier, job) if earlier else job, brief


def _steered_as(earlier: EarlierRun, job: Job) -> Job:
    steering = earlier.steering
    if steering.vetoed and type(job.workflow).inherit_vetoes is Workflow.inherit_vetoes:
        note(f"warning: only the default search keeps the vetoes of {earlier.folder}.")
        steering = attrs.evolve(steering, vetoed=())
    return attrs.evolve(job, steering=steering)


def _validating_on(brief: Brief, size: int) -> Brief:
    val = random.Random(brief.seed).sample(brief.dataset.val, min(size, len(brief.dataset.val)))
    return attrs.evolve(brief, dataset=attrs.evolve(brief.dataset, val=val))


def _validation_rows(job: Job, brief: Brief, algorithm: Algorithm) -> int | None:
    """Return how many validation rows the caps on tokens and cost pay for, if that is not all."""
    if state := state_in(job.run_dir):  # a run keeps the rows that it began with
        size: int | None = state.began.notes.get("validation_rows")
        return size
    rows, is_priced = brief.dataset.val, job.budget.caps_usage and not brief.options.dry_run
    most = job.budget.metric_calls and algorithm.validation_rows(job.budget.metric_calls)
    most = most if most and most < len(rows) else None
    if not is_priced or brief.dataset.is_whole or (most or len(rows)) <= 2 * _LEAST_ROWS:
        return most
    # What even the smallest run would refuse is refused before any call.
    beginning(attrs.evolve(job, workflow=algorithm.workflow(_validating_on(brief, _LEAST_ROWS))))
    try:
        with diagnostics_as_notes():
            price = held_out.price_of_a_row(job, rows) * algorithm.effort(job.workflow).growth
    except RunFailed:
        return most  # the run will meet the same error, and can be resumed from it
    taught = teacher.bill_in(job.run_dir)
    calls = (job.budget.usage - taught).times(price)
    if calls >= _VALIDATIONS * (most or len(rows)):
        return most
    each = f"A row takes about {price.describe()}"
    if calls < _LEAST_VALIDATIONS * _LEAST_ROWS:
        least = (taught + price * (_VALIDATIONS * _LEAST_ROWS)).describe()
        raise ConfigError(f"no useful run fits in the budget. {each}, so raise it to {least}.")
    size = max(_LEAST_ROWS, int(calls / _VALIDATIONS))
    note(f"{each}, so the budget pays for a random {size:,} of the {len(rows):,} validation rows.")
    return size


def _folds_asked(options: argparse.Namespace, algorithm: Algorithm) -> int | None:
    """Return the folds that the flags or the run's folder settle, 0 for a split, or None."""
    if options.folds and (options.val or options.test):
        raise ConfigError("--folds divides DATA itself, so give no --val or --test")
    if options.folds and not algorithm.can_cross_validate:
        raise ConfigError(f"{options.algorithm} cannot be cross-validated. Leave out --folds.")
    asked: int | None = options.folds if algorithm.can_cross_validate else 0
    if (state := state_in(options.run_dir)) is None:
        return asked
    folds, task = len(RunInfo.of(state.began.notes).folds), state.began.workflow.get("task") or {}
    if asked not in (None, folds):
        raise ResumeMismatch(
            f"{options.run_dir} holds a run with --folds {folds}. Restore that setting, or choose "
            "a new run folder."
        )
    return folds or (None if task.get("train") == task.get("val") else 0)


def _rows_to_split(options: argparse.Namespace) -> float:
    """Return the fewest rows that are split: as many as are enough, or too many for the budget."""
    calls = options.max_metric_calls or math.inf
    return min(FEW_ROWS, calls / (_LEAST_FOLDS * _LEAST_PASSES) + 1e-6)


def _folds(
    options: argparse.Namespace,
    asked: int | None,
    dataset: data.Dataset,
    earlier: EarlierRun | None,
) -> int:
    """Return as many folds as were asked for, or as the budget and the rows allow."""
    if earlier and earlier.steering and (asked or dataset.is_whole):
        note("warning: folds cannot repeat a steered search, so test its winner on new rows.")
        return 0
    if asked or not dataset.is_whole:
        return asked or 0
    folds, rows = held_out.USUAL_FOLDS, dataset.val
    if calls := options.max_metric_calls:
        folds = max(_LEAST_FOLDS, min(_MOST_FOLDS, calls // (_USUAL_PASSES * len(rows))))
    labels = groups_of(rows)
    fresh = {labels[place] for place in unseen(rows, earlier.seen if earlier else ())}
    if len(fresh) < _LEAST_FOLDS:
        note("warning: an earlier search has used these rows, so none can judge this one's winner.")
        return 0
    return min(folds, len(fresh))


def _tools_as_a_file(rows: Iterable[Json], components: Artifact) -> PromptFile | None:
    """Return a file with no name, which lists those of the rows' tools that are components."""
    every = {tool["function"]["name"]: tool for row in rows for tool in tools.tools_of(row)}
    listed = [tool for name, tool in every.items() if tools.component_of(name) in components]
    source = json.dumps(listed, indent=2, ensure_ascii=False)
    return PromptFile("", source=f"{source}\n") if listed else None


def _prompt(
    options: argparse.Namespace, earlier: EarlierRun | None
) -> tuple[Artifact | None, PromptFile | None]:
    """Return the prompt that the flags give, if any, and its file."""
    if options.prompt is not None and options.prompt_file:
        raise ConfigError("give either --prompt or --prompt-file, not both")
    is_given = options.prompt is not None or options.prompt_file
    if earlier and earlier.info.format.noun == "prompt":
        if is_given:
            raise ConfigError("--from starts from that run's winner, so give no other prompt")
        return earlier.winner, earlier.prompt_file
    if options.prompt_file:
        return inputs.read_prompt(options.prompt_file)
    if earlier and not is_given:
        if "prompt" not in earlier.settings:
            raise ConfigError(f"{earlier.folder} did not note its prompt. Give it with --prompt.")
        return {"prompt": earlier.settings["prompt"]}, None
    return {"prompt": inputs.typed_prompt(options.prompt)} if is_given else None, None


def _models(
    options: argparse.Namespace, metric: object, earlier: EarlierRun | None, file: PromptFile | None
) -> dict[str, Model]:
    models = flags.named_models(options, DEFAULT_MODEL, judge=isinstance(metric, data.Judge))
    if earlier and not options.model:
        named = {"reflection": options.reflection_model, "judge": options.judge_model}
        for role in models:
            if role in earlier.models and not named.get(role):
                models[role] = earlier.model(role)
        if "judge" in models.keys() - earlier.models.keys() and not options.judge_model:
            models["judge"] = models["reflection"]
    else:
        models["task"] = inputs.as_in_production(inputs.suited(models["task"], metric), file)
    return flags.with_settings(models, options)

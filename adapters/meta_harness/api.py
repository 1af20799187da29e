"""Turns Meta-Harness's settings into a job, and runs it."""

from __future__ import annotations

import json
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

import attrs

from flashevolve._util.diagnostics import announce
from flashevolve._util.markup import unfence
from flashevolve.adapters.meta_harness import export
from flashevolve.adapters.meta_harness.candidates import (
    FRAME,
    SOURCE,
    Agent,
    name_of,
    read_source,
    slug,
    standard_seeds,
)
from flashevolve.adapters.meta_harness.evaluation import HarnessRows, Training
from flashevolve.adapters.meta_harness.sandbox import Limits, Sandbox, open_harness
from flashevolve.adapters.meta_harness.state import frontier
from flashevolve.adapters.meta_harness.workflow import MetaHarness
from flashevolve.adapters.sandbox import GuestFailed, NoSandbox
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.log.files import save
from flashevolve.metrics.goal import require_plain_mean
from flashevolve.metrics.scoring import judge_models
from flashevolve.metrics.selection import score_range
from flashevolve.metrics.text import Label
from flashevolve.models.model import ModelLike, as_model, describe_model, is_small
from flashevolve.policies import Full
from flashevolve.pool import Member
from flashevolve.result import Result
from flashevolve.rows.answers import distinct_labels
from flashevolve.rows.dataset import keys_of, listed, unseen
from flashevolve.rows.row import images_of, variable_values
from flashevolve.rows.templates import is_jinja
from flashevolve.rows.variables import variables_in
from flashevolve.runtime.host import run
from flashevolve.runtime.job import Job
from flashevolve.scoring.held_out import score_held_out
from flashevolve.tasks.guards import too_long
from flashevolve.tasks.preparing import (
    RunOptions,
    make_job,
    staleness_policy,
    taking,
    with_run_options,
)
from flashevolve.tasks.task import prompt_task
from flashevolve.values import Json
from flashevolve.workflow import StalenessPolicy

# Checking the arguments


def make_task(
    sets: Mapping[str, Any], metric: Any, instruction: str, **settings: Any
) -> HarnessRows:
    """Check the rows and the metric. `sets` names the training rows, and then those to score."""
    if not isinstance(instruction, str):
        raise ConfigError(f"instruction must be text, got a {type(instruction).__name__}")
    (first, train), (second, val) = sets.items()
    if is_jinja(instruction):
        raise ConfigError(
            "a harness writes its own prompts, so it cannot keep a Jinja template. Use plain "
            "variables, such as {name}, or the default search."
        )
    made = prompt_task(
        train,
        [] if val is None else val,
        metric,
        seed=instruction,
        names=(first, second),
        sends_tools=False,
    )
    offered = variable_values(made.train[0])
    task = HarnessRows(
        train=made.train,
        val=made.val,
        metric=made.metric,
        evaluator=made.evaluator,
        variables=tuple(name for name in variables_in(instruction) if name in offered),
        **settings,
    )
    _check_rows(first, task.train, task)
    _check_rows(second, task.val, task)
    return task


def _check_rows(name: str, rows: Sequence[Json], task: HarnessRows) -> None:
    key = task.dataset_key
    trained = {str(row.get(key)) for row in task.train}
    for index, row in enumerate(rows):
        if images_of(row):
            raise ConfigError(
                f"{name}[{index}] has an image, and a harness handles only text. For images, use "
                "GEPA or ACE."
            )
        if key and not isinstance(row.get(key), str):
            raise ConfigError(f"{name}[{index}] needs text under {key!r}, the dataset_key")
        if key and row[key] not in trained:
            raise ConfigError(f"{name}[{index}] is of a data set with no rows in trainset")


def completed(instruction: str, task: HarnessRows) -> str:
    """Add the schema or the labels of an answer. Only the training rows' may enter the sandbox."""
    if schema := getattr(task.metric, "schema", None):
        instruction += f"\nReply with JSON that fits this schema: {json.dumps(schema)}"
    if isinstance(task.metric, Label) and not task.dataset_key:
        labels = distinct_labels(row["answer"] for row in task.train)
        if not all(label.casefold() in instruction.casefold() for label in labels):
            instruction += f"\nReply with just one of: {', '.join(labels)}."
    if excess := too_long(instruction + FRAME, task.max_prompt_tokens):
        raise ConfigError(
            f"the instruction leaves a harness no room: {excess}. Raise max_prompt_tokens "
            "(--max-prompt-tokens)."
        )
    return instruction


def checked_seeds(seeds: object) -> dict[str, str]:
    if not (isinstance(seeds, Mapping) and seeds and {str} == set(map(type, seeds.values()))):
        raise ConfigError("seeds must be a dict from names to the source of harnesses")
    named = {slug(name): source for name, source in seeds.items()}
    if len(set(named.values())) < len(seeds):
        raise ConfigError("two seeds have the same name or the same source; leave one out")
    return named


def seeds_in_files(files: Sequence[str]) -> dict[str, str]:
    seeds: dict[str, str] = {}
    for file in map(Path, files):
        source = unfence(read_source(file.expanduser()))
        if not source.strip():
            raise ConfigError(f"{file} is empty. A harness defines a subclass of Harness.")
        seeds[f"{file.stem}-{len(seeds)}" if file.stem in seeds else file.stem] = source
    return seeds


def agent_command(agent: str | Sequence[str]) -> list[str]:
    """Split the command, and make its paths absolute, since the agent starts elsewhere."""
    try:
        program, *arguments = shlex.split(agent) if isinstance(agent, str) else map(str, agent)
    except (ValueError, TypeError):
        raise ConfigError("the agent must be a command, with its quotes closed") from None
    if (found := shutil.which(program)) is None:
        raise ConfigError(f"the agent's program {program!r} was not found, or is not executable")
    return [str(Path(found).absolute()), *map(_absolute_if_a_file, arguments)]


def _absolute_if_a_file(argument: str) -> str:
    try:
        is_file = ("." in argument or "/" in argument) and Path(argument).is_file()
    except OSError:  # too long for a name
        return argument
    return str(Path(argument).absolute()) if is_file else argument


# The result


@attrs.frozen(kw_only=True)
class ScoredHarness:
    """A harness with its validation mean, and the characters that its prompts add to an input.

    `test_score` is None without test rows, and for a harness that was not a finalist.
    """

    serial: int
    name: str
    score: float
    cost: float
    test_score: float | None
    hypothesis: str
    source: str = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class HarnessResult:
    """The scored harnesses, in order, and their `frontier`, from best to cheapest.

    `run` has the totals and the reason for the stop.
    """

    harnesses: list[ScoredHarness] = attrs.field(repr=False)
    frontier: list[ScoredHarness]
    run: Result = attrs.field(repr=False)
    _model: Json = attrs.field(repr=False)

    @property
    def best(self) -> ScoredHarness:
        """The harness with the top score, and of those the cheapest."""
        if not self.frontier:
            raise ConfigError("the run stopped before it scored a harness. Raise its budget.")
        return self.frontier[0]

    def export(self, path: str | os.PathLike[str], harness: ScoredHarness | None = None) -> None:
        """Write the best harness, or another, as a trained program that needs only Python."""
        member = self.run.pool[(harness or self.best).serial]
        content = export.program(member, self._model).encode()
        save(Path(path).expanduser(), content, lambda old: old.startswith(export.MARK.encode()))


def harness_result(run: Result, model: Json, test_scores: Mapping[int, float]) -> HarnessResult:
    def scored(member: Member) -> ScoredHarness:
        return ScoredHarness(
            serial=member.serial,
            name=name_of(member),
            score=member.mean,
            cost=member.data["cost"],
            test_score=test_scores.get(member.serial),
            hypothesis=member.data["hypothesis"],
            source=member.artifact[SOURCE],
        )

    everything, best = map(scored, run.pool.confirmed), map(scored, frontier(run.pool))
    return HarnessResult(harnesses=list(everything), frontier=list(best), run=run, model=model)


# The job


RESULT_FORMAT = ResultFormat(noun="harness")


@with_run_options
def prepare(
    trainset: Any,
    valset: Any,
    *,
    task_lm: ModelLike,
    instruction: str = "Answer the question.",
    metric: Any = None,
    reflection_lm: ModelLike | None = None,
    testset: Any = None,
    dataset_key: str | None = None,
    seeds: Mapping[str, str] | None = None,
    training: Literal["offline", "online"] = "offline",
    batch_size: int = 1,
    epochs: int = 1,
    candidates: int = 3,
    proposers: int | None = None,
    max_turns: int = 12,
    agent: str | Sequence[str] | None = None,
    agent_seconds: float = 2400,
    compact: bool | None = None,
    limits: Limits | None = None,
    run_code_without_sandbox: bool = False,
    staleness: str | StalenessPolicy | None = None,
    seed: int = 0,
    hint: str = "",
    max_prompt_tokens: int | None = None,
    max_threads: int = 64,
    **run_options: Unpack[RunOptions],
) -> Job:
    """Return the job that `optimize` runs, for `flashevolve.start` or a `Host`.

    See docs/reference/meta-harness.md. Raises `ConfigError` if there is no sandbox.
    """
    if training not in ("offline", "online"):
        raise ConfigError(f"training must be 'offline' or 'online', got {training!r}")
    settings = {
        "training": Training(training == "online", batch_size, epochs),
        "dataset_key": dataset_key,
        "max_prompt_tokens": max_prompt_tokens,
    }

    def task_for(name: str, rows: Any) -> HarnessRows:
        return make_task({"trainset": trainset, name: rows}, metric, instruction, **settings)

    trainset = listed("trainset", trainset)
    task = task_for("valset", valset)
    test = [] if testset is None else task_for("testset", testset).val
    test = [test[place] for place in unseen(test, keys_of([*task.train, *task.val]))]
    models = {"task": as_model(task_lm), "reflection": as_model(reflection_lm or task_lm)}
    require_plain_mean(metric, "Meta-Harness")
    models |= judge_models(metric, default=models["reflection"])
    instruction = completed(instruction, task)
    if agent is not None:
        announce("the agent's own model calls are not counted, so no cap can hold them")
    if seeds is None:
        seeds = standard_seeds(instruction, task, compact=is_small(models["task"]))
    seeds = checked_seeds(seeds)
    workflow = MetaHarness(
        seed={SOURCE: next(iter(seeds.values()))},
        task=task,
        instruction=instruction,
        seeds=seeds,
        sandbox=_sandbox(limits or Limits(), run_code_without_sandbox, seeds),
        agent=None if agent is None else Agent(agent_command(agent), agent_seconds),
        compact=is_small(models["reflection"]) if compact is None else compact,
        candidates=candidates,
        proposers=1 if proposers is None else proposers,
        max_live=1,
        max_turns=max_turns,
        hint=str(hint or ""),
        random_seed=seed,
    )
    # Any harness is evidence, however old its base, and a repair costs a whole file.
    policy = staleness_policy(staleness, Full())
    form = attrs.evolve(RESULT_FORMAT, score_range=score_range(task.metric))
    notes = {"algorithm": "meta-harness", "test": test, **form.as_notes()}
    workflow = attrs.evolve(workflow, **workflow.settings_for(policy, proposers))
    return make_job(workflow, models, notes, max_threads=max_threads, **run_options)


@taking(prepare)
def optimize(job: Job) -> HarnessResult:
    """Search for a harness, score the finalists on any `testset`, and wait. See `prepare`.

    The same call with the same `run_dir` resumes. Raises `RunFailed` if an error stops the run.
    """
    if job.budget == Budget():
        raise ConfigError("give a budget: max_metric_calls, max_minutes, max_tokens or max_cost")
    result = run(job)
    tested = (
        score_held_out(job, result).means if job.notes["test"] and result.pool.confirmed else {}
    )
    return harness_result(result, describe_model(job.models["task"]), tested)


def _sandbox(limits: Limits, opted_out: bool, seeds: Mapping[str, str]) -> Sandbox:
    """Return the sandbox, once the first harness has loaded in it."""
    if not isinstance(limits, Limits):
        raise ConfigError(f"limits must be a Limits, as in Limits(memory_mb=256), got {limits!r}")
    if not isinstance(opted_out, bool):
        raise ConfigError(f"run_code_without_sandbox must be True or False, got {opted_out!r}")
    sandbox = Sandbox(limits, isolated=not opted_out)
    name, source = next(iter(seeds.items()))
    try:
        with open_harness(sandbox, source, rows=1):
            pass
    except NoSandbox as error:
        raise ConfigError(str(error)) from None
    except GuestFailed as error:
        raise ConfigError(f"the first harness, {name}, does not load: {error}") from None
    return sandbox

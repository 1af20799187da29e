"""Reads the prompt, the rows, the metric and the policy that the flags name."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import dataclasses
import io
import os
import re
import shlex
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import attrs

from flashevolve import data
from flashevolve._util.diagnostics import describe_error
from flashevolve._util.registry import PolicyName
from flashevolve._util.text import count_tokens
from flashevolve.cli import flags
from flashevolve.cli.progress import diagnostics_as_notes, shown
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.log.loading import import_code
from flashevolve.metrics.base import PureMetric
from flashevolve.metrics.judge import rubric_text
from flashevolve.metrics.selection import METRIC_NAMES
from flashevolve.models.model import Model, connect, is_small
from flashevolve.pool import Artifact
from flashevolve.rows import readers
from flashevolve.rows.examples import MetricName
from flashevolve.rows.prompt_files import PromptFile, contents_of
from flashevolve.rows.row import turns_in
from flashevolve.rows.templates import is_jinja
from flashevolve.rows.tools import read_tools
from flashevolve.runtime.job import Job
from flashevolve.runtime.startup import beginning
from flashevolve.scoring import teacher
from flashevolve.values import Json
from flashevolve.workflow import StalenessPolicy

T = TypeVar("T")

_NEED_ANSWERS = set(METRIC_NAMES) - {"judge"}
_TOKENS_AROUND_A_LABEL = 8
_FILE_NAME = re.compile(r"\S+\.(md|txt|prompty?|j2|jinja2?|json|ya?ml)", re.IGNORECASE)


def typed_prompt(text: str) -> str:
    """Return the text of `--prompt`, unless it is the name of a file."""
    if os.path.isfile(os.path.expanduser(text)) or _FILE_NAME.fullmatch(text):  # noqa: PTH111, PTH113
        raise ConfigError(
            f"--prompt takes the prompt's text, and {text} names a file. "
            f"Use --prompt-file {shlex.quote(text)}"
        )
    return text


def read_prompt(name: str) -> tuple[Artifact, PromptFile]:
    """Return a file's prompt as components, and the layout in which to write its successor."""
    text, file = _laid_out(name, "prompt")
    if components := contents_of(name, text).components:
        if not turns_in(components):
            raise ConfigError(f"{name} has tools, and no message. Give it as --tools {name}")
        return components, attrs.evolve(file, source=text)
    if file.is_jinja and "{%" in text and not is_jinja(text):
        raise ConfigError(
            f"{name} has Jinja's tags only inside fenced code, where they would be sent as text. "
            "To have them rendered, add a comment such as {# Jinja #} outside it."
        )
    start, end = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
    start, end = (each.replace("\n", file.newline) for each in (start, end))
    return {"prompt": text.strip()}, attrs.evolve(file, start=file.start + start, end=end)


def read_tools_file(name: str) -> PromptFile:
    text, file = _laid_out(name, "tools")
    if not (file := attrs.evolve(file, source=text)).contents.settings.get("tools"):
        raise ConfigError(
            f"{name} has no list of tools in JSON or YAML. Write each as "
            '{"name": "get_order", "description": "...", "parameters": {...}}.'
        )
    return file


def offered_tools(*files: PromptFile | None) -> list[Json]:
    """Return the tools that these files have, which go with every row."""
    found = [
        read_tools(file.name, listed)
        for file in files
        if file and (listed := file.contents.settings.get("tools"))
    ]
    if any(each != found[0] for each in found):
        raise ConfigError("the files have different lists of tools. Keep one list.")
    return found[0] if found else []


def as_in_production(task: Model, file: PromptFile | None) -> Model:
    """Give the task model the settings that a prompt's file has, such as its temperature."""
    extra = dict(file.contents.settings) if file else {}
    extra.pop("tools", None)
    own = {name: extra.pop(name) for name in ("temperature", "max_tokens") if name in extra}
    return attrs.evolve(task, **own, extra={**task.extra, **extra})


def _laid_out(name: str, what: str) -> tuple[str, PromptFile]:
    content, text = _read(name, what)
    mark = "\ufeff" if content.startswith(codecs.BOM_UTF8) else ""
    newline = "\r\n" if b"\r\n" in content else "\n"
    path = Path(os.path.abspath(Path(name).expanduser()))  # noqa: PTH100
    label = (
        path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name
    )
    return text, PromptFile(label, mark, newline)


def _read(name: str, what: str) -> tuple[bytes, str]:
    content = readers.read_bytes(name)
    if content.startswith((b"PK\x03\x04", b"%PDF-", b"{\\rtf")):
        raise ConfigError(f"{name} is not plain text. Save the {what} as .txt or .md.")
    text, cautions = readers.to_text(name, content)
    for warning in cautions:
        note(f"warning: {warning}")
    if not text.strip():
        raise ConfigError(f"{name} is empty. Write the {what} in it.")
    return content, text.replace("\r\n", "\n").replace("\r", "\n")


@attrs.frozen
class Scoring:
    """How the flags say to score a reply, with the contents of the files that they name."""

    metric: str | None = None
    rubric: str | dict[str, str] | None = None
    schema: Json = None
    score_range: tuple[float, float] | None = None
    goal: str | None = None
    floors: dict[str, float] = attrs.Factory(dict)

    @classmethod
    def of(cls, options: argparse.Namespace) -> Scoring:
        files = options.rubric_file or []
        rubrics = {Path(file).stem: _read(file, "rubric")[1].strip() for file in files}
        if len(rubrics) < len(files):
            raise ConfigError("each rubric's score is named by its file, so the names must differ")
        is_named = len(files) > 1 or options.goal or options.floor
        rubric = rubrics if files and is_named else next(iter(rubrics.values()), None)
        aim = options.goal, dict(map(_floor, options.floor or ()))
        schema = data.read_schema(options.schema) if options.schema else None
        scale = options.score_range
        return cls(options.metric, rubric, schema, scale and (scale[0], scale[1]), *aim)

    def metric_for(self, dataset: data.Dataset, options: argparse.Namespace) -> tuple[str, Any]:
        """Return the metric and its name, and warn of what would spoil its scores."""
        name, metric = data.choose_metric(
            self.metric,
            dataset,
            rubric=self.rubric,
            schema=self.schema,
            score_range=self.score_range,
            goal=self.goal,
            floors=self.floors,
        )
        if options.judge_model and isinstance(metric, PureMetric):
            raise ConfigError(
                f"--judge-model has no use with the metric {name}. Add --rubric-file FILE to have "
                "replies judged, or drop it."
            )
        for warning in data.metric_warnings(metric, dataset):
            note(f"warning: {warning}")
        return name, metric


def _floor(typed: str) -> tuple[str, float]:
    name, _, least = typed.rpartition("=")
    with contextlib.suppress(ValueError):
        if name.strip():
            return name.strip(), float(least)
    raise ConfigError(f"--floor takes a score's name and a number, as in brief=4, got {typed}")


def load(
    options: argparse.Namespace, scoring: Scoring, prompt: str | Artifact, **more: Any
) -> data.Dataset:
    """Read DATA, with the columns that the prompt, the rubric and the metric need."""
    dataset = data.load(
        options.data,
        inputs=options.input,
        answer=options.answer,
        group=options.group,
        prompt=prompt,
        rubric=rubric_text(scoring.rubric),
        metric=scoring.metric,
        schema=scoring.schema is not None,
        **more,
    )
    warn_of(dataset)
    return dataset


class Scored(NamedTuple):
    """Rows that are ready to run, how they are scored, and what a run's notes should add."""

    dataset: data.Dataset
    scoring: Scoring
    metric_name: str
    metric: Any
    notes: dict[str, Json]


@attrs.frozen
class _ComparedWithTeacher(PureMetric):
    """Stands in for a metric until there are replies to make it from."""

    def describe(self, row: Mapping[str, Any]) -> str:
        return "By its agreement with the teacher's reply to the same request."


def without_answers(options: argparse.Namespace) -> None:
    """Have the rows read with no answers, since a teacher will give them."""
    if options.answer:
        raise ConfigError("the teacher gives the answers, so leave out --answer or --teacher-model")
    options.answer = ""


def teacher_model(options: argparse.Namespace, model: Model, task: str | None) -> Model:
    """Return the teacher with its flags' settings. `task` names the model that has --price."""
    roles = {teacher.ROLE: model, "task": Model(task or flags.DEFAULT_MODEL)}
    return flags.with_settings(roles, options)[teacher.ROLE]


def planned(
    options: argparse.Namespace,
    scoring: Scoring,
    dataset: data.Dataset,
    asked: teacher.Teacher | None,
    plan: Callable[[argparse.Namespace, Scored], tuple[Job, T]],
) -> tuple[Job, T]:
    """Return the plan for some rows, once they have their metric and any teacher's answers."""
    if asked is None:
        return plan(options, Scored(dataset, scoring, *scoring.metric_for(dataset, options), {}))
    name = scoring.metric or ("judge" if scoring.rubric else "json" if scoring.schema else None)
    if name == "judge" and not scoring.rubric:
        if scoring.score_range:
            raise ConfigError("--score-range is the scale of a rubric, so give --rubric-file")
        scoring = attrs.evolve(scoring, rubric=teacher.RUBRIC)
    connect(asked.model)
    flags.check_prices({teacher.ROLE: asked.model}, is_capped=bool(options.max_cost))
    if not teacher.has_begun(asked.run_dir):
        expected, metric = asked.estimate(dataset), _metric_to_come(scoring, name, dataset, options)
        unanswered = Scored(dataset, scoring, *metric, {"teacher_estimate": expected._asdict()})
        if options.dry_run:
            return plan(options, unanswered)
        # What a dry run would refuse is refused before the teacher is paid. It warns again later.
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
            job, _ = plan(argparse.Namespace(**{**vars(options), "dry_run": True}), unanswered)
            for model in job.models.values():
                connect(model)
            beginning(job)
        note(
            f"Asking {expected.model} for the rows' answers. After any stop, the same command with "
            f"--run-dir {shlex.quote(str(asked.run_dir))} keeps those that it has given."
        )
    with diagnostics_as_notes(), shown(None) as progress:
        found = asked.answer(dataset, name, progress.through_scorings)
    scoring = attrs.evolve(scoring, metric=scoring.metric or found.metric)
    metric = scoring.metric_for(found.dataset, options)
    return plan(options, Scored(found.dataset, scoring, *metric, found.teaching.as_notes()))


def _metric_to_come(
    scoring: Scoring, name: str | None, dataset: data.Dataset, options: argparse.Namespace
) -> tuple[str, Any]:
    """Return the metric if it needs no answers to be made, and else a stand-in."""
    named = MetricName.parse(name)
    if name and (named.text.partition(":")[0] not in _NEED_ANSWERS or named.own or scoring.schema):
        return scoring.metric_for(dataset, options)
    if options.judge_model:
        raise ConfigError("--judge-model needs --metric judge, or a --rubric-file")
    return name or "chosen from the teacher's replies", _ComparedWithTeacher()


def warn_of(dataset: data.Dataset) -> None:
    for warning in dataset.warnings:
        note(f"warning: {warning}")


def suited(task: Model, metric: object) -> Model:
    """Keep a small model's replies short if a label is all that counts, since it would ramble."""
    if isinstance(metric, data.Label) and is_small(task):
        longest = max(map(count_tokens, metric.labels))
        return attrs.evolve(task, max_tokens=_TOKENS_AROUND_A_LABEL + longest)
    return task


def column_flags(dataset: data.Dataset) -> str:
    named = [part for column in dataset.inputs for part in ("--input", column)]
    return shlex.join([*named, "--answer", dataset.answer])


def describe(dataset: data.Dataset, metric: str, sizes: str) -> None:
    if dataset.guessed:
        note(f"Guessed the columns: {column_flags(dataset)}")
    note(f"Examples: {sizes}. Metric: {metric}.")


def own_policy(typed: PolicyName) -> StalenessPolicy:
    """Import a user's policy. It is an instance, or a class to call with the typed arguments."""
    reference = f"{typed.location}:{typed.name}"
    try:
        found = getattr(import_code(typed.location), typed.name)
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"cannot load --staleness {reference}: {describe_error(error)}. Name a class or an "
            "instance, as module:NAME or file.py:NAME."
        ) from None
    if typed.arguments and not isinstance(found, type):
        raise ConfigError(f"--staleness {reference} is not a class, so it takes no arguments")
    policy: StalenessPolicy = typed.build(found) if isinstance(found, type) else found
    if not callable(getattr(policy, "judge", None)):
        raise ConfigError(
            f"--staleness {reference} has no `judge` method. See docs/guides/test-a-policy.md."
        )
    if not attrs.has(type(policy)) and not dataclasses.is_dataclass(policy):
        raise ConfigError(
            f"--staleness {reference} must be an attrs class or a dataclass, so that the log can "
            "hold its settings. Put @dataclasses.dataclass(frozen=True) above it."
        )
    return policy

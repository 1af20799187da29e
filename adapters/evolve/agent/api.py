"""Turns an agent's files, command and tasks into a job, or into its result."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import attrs

from flashevolve._util.diagnostics import redacted
from flashevolve.adapters.evolve.agent import project as snapshot
from flashevolve.adapters.evolve.agent.files import (
    FileCheck,
    as_saved,
    has_syntax,
    patch,
    read_files,
)
from flashevolve.adapters.evolve.agent.project import Project
from flashevolve.adapters.evolve.agent.routes import SERVICES, role_of
from flashevolve.adapters.evolve.agent.runner import Runner, Scoring
from flashevolve.adapters.evolve.agent.task import AgentTask
from flashevolve.algorithm import Algorithm
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.log.files import Folder
from flashevolve.metrics.base import check_range
from flashevolve.metrics.scoring import judge_models
from flashevolve.models.model import Model, ModelLike, as_model, is_small
from flashevolve.policies import Reflective
from flashevolve.policy import StalenessPolicy
from flashevolve.result import Result
from flashevolve.rows import dataset as splits
from flashevolve.rows.cells import as_plain
from flashevolve.rows.dataset import Dataset
from flashevolve.rows.examples import Example
from flashevolve.rows.python_rows import listed
from flashevolve.rows.readers import read_table
from flashevolve.rows.table import Table
from flashevolve.runtime import host
from flashevolve.runtime.job import Job
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.guards import warn_if_too_long
from flashevolve.tasks.preparing import one_or_more, set_variables, staleness_policy, taking
from flashevolve.tasks.task import PromptTask, prompt_task
from flashevolve.usercode.executor import Executor
from flashevolve.values import Json, plain

# Presents the winning files, as a folder and as a patch.


@attrs.frozen(kw_only=True)
class AgentResult:
    """Holds the best `files` by path, and the `patch` that makes them of the originals.

    The scores are validation means. `run` has the totals and the reason for stopping.
    """

    files: Mapping[str, str]
    patch: str = attrs.field(repr=False)
    score: float | None
    seed_score: float | None
    run: Result = attrs.field(repr=False)

    @classmethod
    def of(cls, result: Result, notes: Json) -> AgentResult:
        """Read the result of a job that `prepare_agent` made, given the job's notes."""
        originals, styles = notes["originals"], notes["styles"]
        return cls(
            files=as_saved(result.best, styles),
            patch=patch(originals, result.best, styles),
            score=result.best_score,
            seed_score=result.seed_score,
            run=result,
        )

    def texts(self) -> dict[str, str]:
        """Return what `save` writes, by path."""
        return {f"best/{name}": text for name, text in self.files.items()} | {
            "best.diff": self.patch
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files under `best/` in a folder, and the patch as `best.diff`."""
        for name, text in self.texts().items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())


# Reads an agent's tasks from files. A row's `stdin` is its record, with every column as it is.


class Loaded(dict[str, Json]):
    """Marks a row that has been read from a file, and has its `stdin` already."""


class Sets(NamedTuple):
    train: list[Json]
    val: list[Json]
    test: list[Json]
    warnings: list[str]


def row_for(record: Json) -> Json:
    """Return the row for a task that the command scores by itself. `input` is only for show."""
    return Loaded(input=json.dumps(record, ensure_ascii=False), answer="", stdin=record)


def load_tasks(
    tasks: str, val: str | None, test: str | None, seed: int, group: str | None = None
) -> Sets:
    """Read tasks that the command scores by itself, and split them as `optimize` would."""
    main, given_val, given_test = (path and read_table(path) for path in (tasks, val, test))
    assert isinstance(main, Table)
    tables = [table for table in (main, given_val, given_test) if isinstance(table, Table)]
    sets = [_examples(table) for table in tables]
    for examples, table in zip(sets, tables, strict=True):
        splits.grouped(examples, table, group)
    warnings = [warning for table in tables for warning in table.warnings]
    if not given_val:
        parts, more = splits.split_rows(main.source, sets[0], parts=2 if test else 3, seed=seed)
        sets, warnings = [*parts, *sets[1:]], [*warnings, *more]
    sets, more = splits.with_fresh_test(*[*sets, []][:3])
    train_rows, val_rows, test_rows = ([each.row for each in part] for part in sets)
    return Sets(train_rows, val_rows, test_rows, [*warnings, *more])


def with_records(dataset: Dataset, paths: Iterable[str | None]) -> Sets:
    """Give each row of a data set, which a metric scores, the record that it was made of."""
    records = {
        f"{table.source}, {example.position}": example.row["stdin"]
        for table in map(read_table, filter(None, paths))
        for example in _examples(table)
    }
    train, val, test = (
        [Loaded(row, stdin=records[dataset.place_of(row)]) for row in rows]
        for rows in (dataset.train, dataset.val, dataset.test)
    )
    return Sets(train, val, test, [])


def _examples(table: Table) -> list[Example]:
    examples = []
    for record in table.records:
        cells = {name: as_plain(cell) for name, cell in record.cells.items()}
        key = json.dumps(cells, sort_keys=True)
        examples.append(Example(row_for(cells), record.position, key, usable=True))
    return examples


# Holds the search and the held-out scoring of an agent's files, which both run its command.


@attrs.frozen(kw_only=True)
class AgentSearch(EditSearch):
    """Searches for lessons to write into an agent's files."""

    def unconfined(self) -> Sequence[str]:
        return _command_of(self.task)


@attrs.frozen(kw_only=True)
class AgentEvaluation(Evaluation):
    """Scores one version of an agent's files on held-out rows."""

    def unconfined(self) -> Sequence[str]:
        return _command_of(self.task)


def _command_of(task: object) -> list[str]:
    assert isinstance(task, AgentTask)
    runner = task.runner
    return [f"the command `{runner.command_line}`, in copies of {runner.project.root}"]


# Turns an agent's files, command and tasks into a job, or into its result.


NAME = "evolve-agent"
FORMAT = ResultFormat(noun="version")
RUN_SECONDS, ROLLOUTS = 600, 16

File = str | os.PathLike[str]


def prepare_agent(
    files: File | Sequence[File],
    *,
    run: str | Sequence[str],
    trainset: Any,
    valset: Any = None,
    reflection_lm: ModelLike,
    score: Scoring | None = None,
    metric: Any = None,
    score_range: tuple[float, float] | None = None,
    project: File = ".",
    leave_out: Sequence[str] = (),
    pass_env: Sequence[str] = (),
    run_seconds: float = RUN_SECONDS,
    price: tuple[float, ...] | None = None,
    concurrency: int | None = None,
    hint: str | None = None,
    max_prompt_tokens: int | None = None,
    staleness: str | StalenessPolicy | None = None,
    max_metric_calls: int | None = None,
    max_minutes: float | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    run_dir: Folder | None = None,
    seed: int = 0,
    max_threads: int = ROLLOUTS,
    executor: Executor | str | None = None,
) -> Job:
    """Return the job that `evolve_agent` runs. See docs/guides/improve-an-agent.md."""
    if not (root := Path(project).expanduser().resolve()).is_dir():
        raise ConfigError(f"the project {project} is not a folder")
    texts, styles = read_files(root, one_or_more(files))
    scoring = _scoring(score, metric, score_range)
    runner = Runner(
        command=_command(run, root),
        project=Project(root=root, leave_out=tuple(map(_pattern, one_or_more(leave_out)))),
        seconds=run_seconds,
        pass_env=set_variables("pass_env", pass_env),
    )
    snapshot.listing(root, runner.project.leave_out)  # refuses one too large, before any spending
    scored = _scored_rows(trainset, valset, scoring, metric)
    scale = score_range and (score_range[0], score_range[1])
    task = AgentTask(
        **attrs.asdict(scored, recurse=False),
        runner=runner,
        styles=styles,
        scoring=scoring,
        score_range=scale,
    )
    reflection = as_model(reflection_lm)
    search = AgentSearch(
        seed=texts,
        task=task,
        random_seed=seed,
        hint=hint,
        max_prompt_tokens=max_prompt_tokens,
        whole=tuple(filter(has_syntax, texts)),
        check=FileCheck(texts),
        compact=is_small(reflection),
    )
    search = attrs.evolve(search, **search._mode(staleness_policy(staleness, Reflective())))
    warn_if_too_long(texts, max_prompt_tokens)
    forwarders = {
        role_of(name): Model(f"agent/{name}", price=price, concurrency=concurrency)
        for name in SERVICES
    }
    budget = Budget(
        metric_calls=max_metric_calls, tokens=max_tokens, cost=max_cost, minutes=max_minutes
    )
    form = attrs.evolve(FORMAT, score_range=scale)
    return Job(
        search,
        {"reflection": reflection, **forwarders, **judge_models(metric, default=reflection)},
        budget=Algorithm().default_budget(search) if budget == Budget() else budget,
        run_dir=run_dir,
        notes={"algorithm": NAME, "originals": texts, "styles": styles, **form.as_notes()},
        max_threads=max_threads,
        executor=executor,
    )


@taking(prepare_agent)
def evolve_agent(job: Job) -> AgentResult:
    """Improve the files that steer the command `run`, and wait for the result.

    The user's files are not changed. The same call with the same `run_dir` resumes. Raises
    `RunFailed` if an error stops the run, as when the command fails on every row.
    """
    return AgentResult.of(host.run(job), job.notes)


def _scoring(score: Scoring | None, metric: Any, score_range: Any) -> Scoring:
    scoring = score or ("json" if metric is None else "answer")
    if scoring not in get_args(Scoring):
        raise ConfigError(f"score must be one of {', '.join(get_args(Scoring))}, got {score!r}")
    if metric is not None and scoring != "answer":
        raise ConfigError(f"a metric scores the command's answer, so it cannot go with {scoring}")
    if score_range is not None:
        if scoring != "json":
            raise ConfigError("a score range is for a score that the command prints as JSON")
        check_range(*score_range if len(score_range) == 2 else (score_range, None))
    return scoring


def _command(run: str | Sequence[str], root: Path) -> str | tuple[str, ...]:
    words = tuple(map(os.fspath, one_or_more(run)))
    if not "".join(words).strip():
        raise ConfigError('name the command that runs the agent, as in "python agent.py"')
    if redacted(line := " ".join(words)) != line:
        raise ConfigError("the command is logged, and holds a key. Set that in the environment.")
    if isinstance(run, str):
        return run
    if not shutil.which(root / words[0] if os.sep in words[0] else words[0]):
        raise ConfigError(f"there is no program {words[0]!r} to run")
    return words


def _pattern(given: File) -> str:
    return Path(given).as_posix()  # without a leading ./ or a trailing /


def _scored_rows(trainset: Any, valset: Any, scoring: Scoring, metric: Any) -> PromptTask:
    """Return a task with the rows, each with its `stdin`, and with the metric if there is one."""
    train = listed("trainset", trainset)
    val = train if valset is None else listed("valset", valset)
    if scoring != "answer":
        train, val = ([_own_row(row) for row in rows] for rows in (train, val))
        return PromptTask(train=train, val=val)
    task = prompt_task(train, val, metric)
    train, val = (
        [{**row, "stdin": _stdin(given)} for row, given in zip(rows, givens, strict=True)]
        for rows, givens in ((task.train, train), (task.val, val))
    )
    return attrs.evolve(task, train=train, val=val)


def _own_row(given: Json) -> Json:
    return dict(row_for(_stdin(given)))


def _stdin(given: Json) -> Json:
    return given["stdin"] if isinstance(given, Loaded) else plain(given)

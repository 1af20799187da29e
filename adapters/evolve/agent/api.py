"""Turns an agent's files, command and tasks into a job, or into its result."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack, get_args

import attrs

from flashevolve._util.diagnostics import announce, redacted
from flashevolve._util.text import count
from flashevolve.adapters.evolve.agent.environment import configured_services, is_withheld
from flashevolve.adapters.evolve.agent.files import (
    FileCheck,
    as_saved,
    has_syntax,
    patch,
    read_files,
)
from flashevolve.adapters.evolve.agent.forwarding import SERVICES, role_of
from flashevolve.adapters.evolve.agent.project import Contents, Project
from flashevolve.adapters.evolve.agent.runner import AgentTask, Runner, Scoring
from flashevolve.adapters.sandbox.bubblewrap import missing_sandbox
from flashevolve.adapters.sandbox.scripts import readable_paths
from flashevolve.algorithm import Algorithm
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.metrics.base import check_range
from flashevolve.metrics.goal import require_plain_mean
from flashevolve.metrics.scoring import judge_models
from flashevolve.models.model import Model, ModelLike, as_model, is_small
from flashevolve.policies import Reflective
from flashevolve.result import Result
from flashevolve.rows import dataset as splits
from flashevolve.rows.cells import as_plain, as_structure, as_text, steps_of, value_at
from flashevolve.rows.dataset import Dataset, listed
from flashevolve.rows.examples import Example
from flashevolve.rows.layout import rubric_columns
from flashevolve.rows.readers import read_table
from flashevolve.rows.row import is_chat
from flashevolve.rows.table import Table, is_answer_name, is_inside, listing, name_key
from flashevolve.runtime import host
from flashevolve.runtime.job import Job
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.guards import warn_if_too_long
from flashevolve.tasks.preparing import (
    RunOptions,
    make_job,
    one_or_more,
    staleness_policy,
    taking,
    with_run_options,
)
from flashevolve.tasks.task import PromptTask, prompt_task
from flashevolve.values import Json, plain
from flashevolve.workflow import StalenessPolicy

NAME = "evolve-agent"
FORMAT = ResultFormat(noun="version")
RUN_SECONDS, ROLLOUTS = 600, 16

File = str | os.PathLike[str]

_ID_COLUMN = re.compile(r"(.* )?(id|uid|uuid|idx|index)|#|row|unnamed: \d+")
_ANSWER_COLUMN = re.compile(
    r"(expected|correct|gold|golden|reference|ideal)( ?\d+| (answer|output|reply|response)s?)?"
    r"|(answer|solution|label|assertion)s?|assert|ground truth"
)
_MODEL_KEY = re.compile(
    "(OPENAI|ANTHROPIC|CLAUDE|CODEX|AZURE|OPENROUTER|GEMINI|GROQ|MISTRAL|DEEPSEEK|TOGETHER|XAI)_"
)
_SAMPLED_ANSWERS = 10  # from each set
_SETS = 3
_MODEL_ROLES = ("assistant", "gpt", "model", "ai", "bot")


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


class Loaded(dict[str, Json]):
    """Marks a row that has been read from a file, and has its `stdin` already."""


class Sets(NamedTuple):
    train: list[Json]
    val: list[Json]
    test: list[Json]
    warnings: list[str]


def row_for(record: Json, ids: Collection[str] = ()) -> Json:
    """Return the row for a task that the command scores by itself.

    Its `input` is for show, and tells copies of a task apart from others, so it has no `ids`.
    """
    shown = _without(record, ids)
    return Loaded(input=json.dumps(shown, ensure_ascii=False), answer="", stdin=record)


def load_tasks(
    tasks: str, val: str | None, test: str | None, seed: int, group: str | None = None
) -> Sets:
    """Read tasks that the command scores by itself, and split them as `optimize` would."""
    main, given_val, given_test = (path and read_table(path) for path in (tasks, val, test))
    assert isinstance(main, Table)
    tables = [table for table in (main, given_val, given_test) if isinstance(table, Table)]
    ids = _id_columns(tables)
    sets = [_examples(table, ids) for table in tables]
    for examples, table in zip(sets, tables, strict=True):
        splits.grouped(examples, table, group)
    warnings = [warning for table in tables for warning in table.warnings]
    if not given_val:
        parts, more = splits.split_rows(main.source, sets[0], parts=2 if test else 3, seed=seed)
        sets, warnings = [*parts, *sets[1:]], [*warnings, *more]
    sets, more = splits.with_fresh_test(*[*sets, []][:3])
    train_rows, val_rows, test_rows = ([each.row for each in part] for part in sets)
    return Sets(train_rows, val_rows, test_rows, [*warnings, *more])


def with_records(dataset: Dataset, paths: Iterable[str | None], rubric: str = "") -> Sets:
    """Give each row that a metric scores the record that it was made of, less its answers."""
    records: dict[str, Json] = {}
    for table in map(read_table, filter(None, paths)):
        # An answer inside an object hides that object, but for the inputs that are in it too.
        root = dataset.answer if dataset.answer in table.columns else steps_of(dataset.answer)[0]
        beside = {name: steps_of(name) for name in dataset.inputs if is_inside(name, root)}
        scoring = {*map(name_key, (root, *rubric_columns(table, rubric)))}
        scoring.update(filter(_ANSWER_COLUMN.fullmatch, map(name_key, table.columns)))
        scoring.difference_update(map(name_key, dataset.inputs))
        hidden = [name for name in table.columns if name_key(name) in scoring]
        for each in _examples(table):
            fields = {name: value_at(each.row["stdin"], steps) for name, steps in beside.items()}
            record = _without(each.row["stdin"], hidden) | fields
            records[f"{table.source}, {each.position}"] = record
    train, val, test = (
        [Loaded(row, stdin=_unanswered(records[dataset.place_of(row)], row)) for row in rows]
        for rows in (dataset.train, dataset.val, dataset.test)
    )
    return Sets(train, val, test, [])


def _without(record: Json, columns: Collection[str]) -> Json:
    if not isinstance(record, dict):
        return record
    return {name: cell for name, cell in record.items() if name not in columns}


def _unanswered(record: Json, row: Json) -> Json:
    """Cut each conversation in a record short of the reply that is the row's answer."""

    def cut(cell: Json) -> Json:
        if not row.get("answer") or not is_chat(cell):
            return cell
        turns: Json = as_structure(cell)
        answer = json.dumps(row["answer"])[1:-1]
        speakers = [str(turn.get("role") or turn.get("from")).lower() for turn in turns]
        replies = [n for n, speaker in enumerate(speakers) if speaker in _MODEL_ROLES]
        sent = sum(turn["role"] == "assistant" for turn in row.get("turns", ()))
        is_answer = len(replies) > sent and answer in json.dumps(turns[replies[-1]])
        return turns[: replies[-1]] if is_answer else cell

    return {name: cut(x) for name, x in record.items()} if isinstance(record, dict) else record


def _id_columns(tables: Sequence[Table]) -> list[str]:
    """Return the columns that only number the rows. An id that is all of a task is not one."""
    table = tables[0]
    ids = [
        name
        for name in table.columns
        if _ID_COLUMN.fullmatch(name_key(name))
        and len({as_text(each.cells.get(name)) for each in table.records}) == len(table.records)
    ]
    answers = [name for name in table.columns if _ANSWER_COLUMN.fullmatch(name_key(name))]
    tasks = {each.key for each in _examples(table, [*ids, *answers])}
    return ids if len(tasks) >= _SETS else []


def _examples(table: Table, ids: Collection[str] = ()) -> list[Example]:
    """Make the rows. Those that differ only in their `ids`, spacing or case get one key."""
    records = [{name: as_plain(x) for name, x in each.cells.items()} for each in table.records]
    keys = [json.dumps(_without(record, ids), sort_keys=True) for record in records]
    alike = {key: re.sub(r'\s+(?=")|(?<=["\s])\s+', "", key).casefold() for key in keys}
    first = {alike[key]: key for key in sorted(keys, reverse=True)}
    return [
        Example(row_for(record, ids), each.position, first[alike[key]], usable=True)
        for record, key, each in zip(records, keys, table.records, strict=True)
    ]


@attrs.frozen(kw_only=True)
class AgentSearch(EditSearch):
    """Searches for edits to an agent's files."""

    def unconfined(self) -> Sequence[str]:
        assert isinstance(self.task, AgentTask)
        return self.task.unconfined()


@with_run_options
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
    task_files: Sequence[File] = (),
    pass_env: Sequence[str] = (),
    allow_read: Sequence[File] = (),
    run_code_without_sandbox: bool = False,
    run_seconds: float = RUN_SECONDS,
    price: tuple[float, ...] | None = None,
    concurrency: int | None = None,
    hint: str | None = None,
    max_prompt_tokens: int | None = None,
    staleness: str | StalenessPolicy | None = None,
    seed: int = 0,
    max_threads: int = ROLLOUTS,
    **run_options: Unpack[RunOptions],
) -> Job:
    """Return the job that `evolve_agent` runs. See docs/guides/improve-an-agent.md."""
    if not (root := Path(project).expanduser().resolve()).is_dir():
        raise ConfigError(f"the project {project} is not a folder")
    texts, styles = read_files(root, one_or_more(files))
    require_plain_mean(metric, "The search over an agent's files")
    scoring = _scoring(score, metric, score_range)
    scored = _scored_rows(trainset, valset, scoring, metric)
    tables = (Path(name).expanduser().resolve() for name in one_or_more(task_files))
    runner = Runner(
        command=_command(run, root),
        project=Project(
            root=root,
            leave_out=tuple(map(_pattern, one_or_more(leave_out))),
            task_files=tuple(os.path.relpath(path, root) for path in tables),
            answers=_some_answers(scored),
            readable=readable_paths(allow_read),
        ),
        seconds=run_seconds,
        pass_env=tuple(one_or_more(pass_env)),
        sandbox=run_code_without_sandbox is not True,
    )
    _check_project(runner, texts)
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
    search = attrs.evolve(search, **search.settings_for(staleness_policy(staleness, Reflective())))
    warn_if_too_long(texts, max_prompt_tokens)
    # The gate gives an attempt half of this, and must not repeat one that the agent still awaits.
    timeout = 2 * max(RUN_SECONDS, run_seconds)
    forwarders = {
        role_of(name): Model(f"agent/{name}", price=price, concurrency=concurrency, timeout=timeout)
        for name in SERVICES
    }
    form = attrs.evolve(FORMAT, score_range=scale)
    models = {"reflection": reflection, **forwarders, **judge_models(metric, default=reflection)}
    notes = {"algorithm": NAME, "originals": texts, "styles": styles, **form.as_notes()}
    budget = Algorithm().default_budget(search)
    return make_job(search, models, notes, budget, max_threads=max_threads, **run_options)


@taking(prepare_agent)
def evolve_agent(job: Job) -> AgentResult:
    """Improve the files that steer the command `run`, and wait for the result.

    The user's files are not changed. The same call with the same `run_dir` resumes. Raises
    `RunFailed` if an error stops the run, as when the command fails on every row.
    """
    return AgentResult.of(host.run(job), job.notes)


def _check_project(runner: Runner, evolving: Collection[str]) -> None:
    """Refuse a project that is too large, and say what the agent will not have."""
    conditions = runner.conditions(configured_services(), evolving)
    contents = Contents(runner.project, conditions)
    if any(name not in os.environ and name not in contents.secrets for name in runner.pass_env):
        raise ConfigError(
            "pass_env takes the names of environment variables that are set here, or in the "
            "project's .env"
        )
    secrets = {*contents.secrets, *(name for name, x in os.environ.items() if is_withheld(name, x))}
    if names := sorted(secrets.difference(conditions.passed, conditions.replaced)):
        announce(
            f"the agent is not given {count(len(names), 'secret')}: {listing(names, most=8)}. "
            "If it needs one, add --pass-env NAME"
        )
    if keys := [x for x in runner.pass_env if _MODEL_KEY.match(x) and x not in conditions.replaced]:
        announce(
            f"calls that the agent makes with {keys[0]} are not counted, so a cap on cost or "
            "tokens cannot hold for them"
        )
    tasks = runner.project.task_files
    if paths := [path for path in contents.withheld if path not in tasks]:
        announce(
            f"the agent is not given {listing(paths, most=8)}, for holding secrets or answers. "
            "If it needs one, add --allow-read PATH"
        )
    if runner.sandbox and (missing := missing_sandbox(network=True)):
        announce(
            f"the agent runs with no sandbox, since {missing.cause}. It works in a copy, but can "
            f"reach your files by their absolute paths. {missing.remedy}"
        )


def _some_answers(task: PromptTask) -> tuple[tuple[str, str], ...]:
    rows = (*task.train[:_SAMPLED_ANSWERS], *task.val[:_SAMPLED_ANSWERS])
    pairs = ((as_text(row.get("input")), as_text(row.get("answer"))) for row in rows)
    return tuple((asked.strip(), answer.strip()) for asked, answer in pairs if answer.strip())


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
        [{**row, "stdin": _question(given, row)} for row, given in zip(rows, givens, strict=True)]
        for rows, givens in ((task.train, train), (task.val, val))
    )
    return attrs.evolve(task, train=train, val=val)


def held_out_task(task: AgentTask, rows: Sequence[Json]) -> AgentTask:
    """Return the task on other rows, which are the run's own or as a user gives them."""

    def prepared(row: Json) -> Json:
        if isinstance(row, dict) and row.keys() >= {"input", "stdin"}:
            return row
        return {**row, "stdin": _question(row, row)} if task.scoring == "answer" else _own_row(row)

    return attrs.evolve(task, train=[], val=list(map(prepared, rows)))


def _own_row(given: Json) -> Json:
    return dict(given if isinstance(given, Loaded) else row_for(plain(given)))


def _question(given: Json, row: Json) -> Json:
    """Return what the agent is given of a row that a metric scores."""
    if isinstance(given, Loaded):
        return given["stdin"]
    record = plain(given)
    names = record if isinstance(record, dict) else ()
    answers = [name for name in names if _ANSWER_COLUMN.fullmatch(name_key(name))]
    if "answer" not in names:  # then the column was guessed
        answers += filter(is_answer_name, names)
    return _unanswered(_without(record, answers), row)

"""Reads a program, its evaluator and OpenEvolve's config.yaml, and makes them a job or a result."""

from __future__ import annotations

import ast
import difflib
import json
import math
import os
import re
import reprlib
import tokenize
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import attrs
import yaml

from flashevolve._util.diagnostics import announce_unused
from flashevolve._util.markup import unfence
from flashevolve.adapters.evolve.program.edits import START, BadEdit, split
from flashevolve.adapters.evolve.program.evaluator import Evaluator
from flashevolve.adapters.evolve.program.state import Edits, program_in, scored
from flashevolve.adapters.evolve.program.workflow import ROLE, ProgramSearch, RebaseIfOvertaken
from flashevolve.adapters.sandbox.bubblewrap import missing_sandbox
from flashevolve.adapters.sandbox.scripts import readable_paths
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.models.model import ModelLike, as_model, is_small, secrets_in
from flashevolve.result import Result
from flashevolve.runtime.host import run
from flashevolve.runtime.job import Job
from flashevolve.tasks.preparing import (
    RunOptions,
    make_job,
    read_text,
    set_variables,
    staleness_policy,
    taking,
    with_run_options,
)
from flashevolve.values import Json
from flashevolve.workflow import StalenessPolicy

File = str | os.PathLike[str]

NAME = "evolve-program"
FORMAT = ResultFormat(noun="program")
DEFAULT_EVALUATIONS = 100
_LONG = 20_000  # characters, past which a rewrite costs too much to ask for unbidden
_LANGUAGES = {".py": "python", ".rs": "rust", ".js": "javascript", ".txt": "text"}
MAX_BYTES = 1_000_000
_NUMBER = (int, float)
_SETTINGS: dict[str, tuple[Any, str]] = {
    "prompt.system_message": (str, "text"),
    "language": (str, "text"),
    "diff_based_evolution": (bool, "true or false"),
    "max_code_length": (int, "a whole number"),
    "max_iterations": (int, "a whole number"),
    "database.feature_dimensions": (list, "a list"),
    "evaluator.timeout": (_NUMBER, "a number"),
    "evaluator.memory_limit_mb": (int, "a whole number"),
    "evaluator.cascade_evaluation": (bool, "true or false"),
    "evaluator.cascade_thresholds": (list, "a list"),
    "evaluator.parallel_evaluations": (int, "a whole number"),
    "evaluator.evaluator_args": (dict, "settings by name"),
    "evaluator.enable_artifacts": (bool, "true or false"),
    "evaluator.use_llm_feedback": (bool, "true or false"),
}


def existing(what: str, name: File) -> Path:
    """Return the absolute path of a file that is small enough to read."""
    if not isinstance(name, str | os.PathLike) or "\n" in str(name):
        raise ConfigError(f"{what} must be the path of a file, got {reprlib.repr(name)}")
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"{what} {name} {'is not a file' if path.exists() else 'does not exist'}")
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{what} {name} has over {MAX_BYTES:,} bytes, the limit")
    return path


def read_program(path: Path) -> str:
    source = _read(path)
    try:
        marked = split(source).marked
    except BadEdit as error:
        raise ConfigError(f"the markers in {path.name} do not pair up: {error}") from None
    if not marked and START in source:
        raise ConfigError(f"in {path.name}, put {START} in a comment on a line of its own")
    return source


def check_evaluator(path: Path) -> None:
    """Refuse an evaluator that cannot work. It is parsed, and never imported in this process."""
    if path.suffix != ".py":
        raise ConfigError(
            f"the evaluator must be a .py file that defines evaluate, got {path.name}"
        )
    try:
        ast.parse(_read(path))
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"the evaluator {path.name} is not valid Python: {error}") from None


def find_config(*beside: Path) -> Path | None:
    """Return the config.yaml beside one of these files."""
    for file in beside:
        if (path := file.with_name("config.yaml")).is_file():
            return path
    if others := sorted(path.name for path in beside[0].parent.glob("config*.y*ml")):
        announce_unused(f"there is no config.yaml. To use {others[0]}, give --openevolve-config")
    return None


def read_config(path: Path | None) -> dict[str, Any]:
    """Return the settings that we use, by their dotted names. No other value is kept or quoted."""
    if path is None:
        return {}
    text = unfence(read_text(str(path)))
    try:
        document = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # its own message quotes a line, perhaps a key
        where = f" at line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{path} cannot be read as YAML{where}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold settings by name, as in `max_iterations: 100`")
    settings = {}
    for name, (kind, wanted) in _SETTINGS.items():
        value: Any = document
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and not isinstance(value, kind):
            raise ConfigError(f"in {path}, {name} must be {wanted}, got {reprlib.repr(value)}")
        if value is not None:
            settings[name] = value
    if not all(isinstance(x, _NUMBER) for x in settings.get("evaluator.cascade_thresholds", ())):
        raise ConfigError(f"in {path}, evaluator.cascade_thresholds must list numbers")
    if not _can_be_logged(settings.get("evaluator.evaluator_args", {})):
        raise ConfigError(
            f"in {path}, evaluator.evaluator_args must hold only JSON values and no key, since it "
            "is logged. Give the evaluator a key with --allow-env"
        )
    if settings.get("evaluator.use_llm_feedback"):
        announce_unused("use_llm_feedback has no effect: only the evaluator scores a program")
    return settings


def _can_be_logged(arguments: dict[str, Any]) -> bool:
    try:
        return json.loads(json.dumps(arguments)) == arguments and not secrets_in("", arguments)
    except (TypeError, ValueError):
        return False


def _read(path: Path) -> str:
    """Return a file's text with plain newlines."""
    try:
        with tokenize.open(path) as file:
            if not (text := file.read()).isascii() and not file.encoding.startswith("utf-8"):
                raise UnicodeError  # candidates are written as UTF-8, whatever a comment declares
            return text
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, UnicodeError):
        raise ConfigError(f"{path} is not text in UTF-8. Save it as UTF-8") from None


@attrs.frozen(kw_only=True)
class ProgramResult:
    """Holds the best program, and the lower of its two evaluations. `run` has the totals."""

    program: str = attrs.field(repr=False)
    score: float | None
    seed_score: float | None
    metrics: Mapping[str, float]
    run: Result = attrs.field(repr=False)


@with_run_options
def prepare(
    program: File,
    evaluator: File,
    *,
    model: ModelLike,
    openevolve_config: File | None = None,
    description: str | None = None,
    edits: Edits | None = None,
    proposers: int = 8,
    evaluators: int | None = None,
    target_score: float | None = None,
    limit_seconds: float | None = None,
    limit_memory_mb: int | None = None,
    allow_read: Sequence[File] = (),
    allow_env: Sequence[str] = (),
    run_code_without_sandbox: bool = False,
    staleness: str | StalenessPolicy | None = None,
    seed: int = 0,
    **run_options: Unpack[RunOptions],
) -> Job:
    """Return the job that `evolve_program` runs. See docs/guides/evolve-a-program.md."""
    path, scorer = existing("the program", program), existing("the evaluator", evaluator)
    source = read_program(path)
    check_evaluator(scorer)
    if openevolve_config is None:
        settings = read_config(find_config(path, scorer))
    else:
        settings = read_config(existing("the config", openevolve_config))

    def setting(argument: Any, name: str, default: Any) -> Any:
        return settings.get(name, default) if argument is None else argument

    if target_score is not None and not math.isfinite(target_score):
        raise ConfigError(f"target_score must be a finite number, got {target_score!r}")
    _check_sandbox(run_code_without_sandbox)
    usual, size = Evaluator(path=scorer), len(source)
    thresholds = tuple(setting(None, "evaluator.cascade_thresholds", usual.thresholds))
    usual_edits: Edits = "diff" if size > _LONG else "mixed"
    longest = settings.get("max_code_length", 0)
    # OpenEvolve does not enforce this setting, so a low one in the file has never been tried.
    memory_mb = max(settings.get("evaluator.memory_limit_mb", 0), usual.memory_mb)
    workflow = ProgramSearch(
        seed={path.name: source},
        evaluator=Evaluator(
            path=scorer,
            suffix=path.suffix,
            thresholds=thresholds if settings.get("evaluator.cascade_evaluation", True) else None,
            features=tuple(map(str, settings.get("database.feature_dimensions", ()))),
            artifacts=settings.get("evaluator.enable_artifacts", True),
            seconds=setting(limit_seconds, "evaluator.timeout", usual.seconds),
            memory_mb=memory_mb if limit_memory_mb is None else limit_memory_mb,
            arguments=settings.get("evaluator.evaluator_args", {}),
            readable=readable_paths(allow_read),
            env=set_variables("allow_env", allow_env),
            isolated=not run_code_without_sandbox,
        ),
        description=setting(description, "prompt.system_message", ""),
        language=settings.get("language", _LANGUAGES.get(path.suffix, path.suffix[1:])),
        edits=edits or (usual_edits if settings.get("diff_based_evolution", True) else "rewrite"),
        inspirations=0 if is_small(writer := as_model(model)) else 2,
        max_length=longest if longest > size else max(50_000, 2 * size),
        proposers=proposers,
        evaluators=setting(evaluators, "evaluator.parallel_evaluations", _usual_evaluators()),
        target_score=target_score,
        random_seed=seed,
    )
    policy = staleness_policy(staleness, RebaseIfOvertaken())
    budget = Budget(metric_calls=max(4, settings.get("max_iterations", DEFAULT_EVALUATIONS)))
    notes = {"algorithm": NAME, **_layout(path), **FORMAT.as_notes()}
    threads = max(64, 2 * workflow.evaluators)
    workflow = attrs.evolve(workflow, **workflow.settings_for(policy))
    return make_job(workflow, {ROLE: writer}, notes, budget, max_threads=threads, **run_options)


@taking(prepare)
def optimize(job: Job) -> ProgramResult:
    """Search for a better program, and wait for the result. The user's files are not changed.

    The same call with the same `run_dir` resumes. Raises `RunFailed` if an error stops the run.
    """
    result = run(job)
    best = result.pool.best
    return ProgramResult(
        program=program_in(best.artifact),
        score=result.best_score,
        seed_score=result.seed_score,
        metrics={} if best.provisional else scored(best)["evaluation"]["metrics"],
        run=result,
    )


def _usual_evaluators() -> int:
    """Return a count that leaves each evaluation a core, since many of them score speed."""
    return min(4, os.cpu_count() or 1)


def _layout(path: Path) -> dict[str, Json]:
    """Return how the program is saved, and the `folder` in which a diff of that `file` applies."""
    saved = path.read_bytes().decode()
    ends = re.findall("\r\n|\r|\n", saved)
    folder = Path(os.path.commonpath([Path.cwd(), path]))
    return {
        "file": path.relative_to(folder).as_posix(),
        "folder": os.path.relpath(folder),
        "bom": saved.startswith("\ufeff"),
        "newline": max(ends or ["\n"], key=Counter(ends).__getitem__),
        "line_ends": ends if len(set(ends)) > 1 else [],
    }


def as_saved(program: str, seed: str, notes: Json) -> str:
    """Return a program as the user's file is saved. A line of the seed's keeps its own ending."""
    lines = program.split("\n")
    ends = [notes["newline"]] * (len(lines) - 1)
    if own := notes.get("line_ends"):
        matcher = difflib.SequenceMatcher(None, seed.split("\n")[:-1], lines[:-1], autojunk=False)
        for old, new, size in matcher.get_matching_blocks():
            ends[new : new + size] = own[old : old + size]
    text = "".join(map(str.__add__, lines, [*ends, ""]))
    return f"\ufeff{text}" if notes["bom"] else text


def _check_sandbox(opted_out: bool) -> None:
    if not isinstance(opted_out, bool):
        raise ConfigError(f"run_code_without_sandbox must be True or False, got {opted_out!r}")
    if not opted_out and (missing := missing_sandbox()):
        raise ConfigError(str(missing))

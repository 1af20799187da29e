"""Turns ACE's settings into a job, and runs it."""

from __future__ import annotations

import math
import os
import reprlib
import warnings
from typing import Any, Literal, Unpack

import attrs

from flashevolve.adapters.ace.edits import DEFAULT_MODEL, Embed, require
from flashevolve.adapters.ace.playbook import Playbook
from flashevolve.adapters.ace.roles import Generator
from flashevolve.adapters.ace.state import COMPONENT
from flashevolve.adapters.ace.workflow import Ace
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat
from flashevolve.metrics.goal import require_plain_mean
from flashevolve.metrics.scoring import judge_models
from flashevolve.metrics.selection import score_range
from flashevolve.models.model import ModelLike, as_model, is_small
from flashevolve.policies import Full, Reflective
from flashevolve.result import Result
from flashevolve.runtime.host import run
from flashevolve.runtime.job import Job
from flashevolve.tasks.guards import KEPT_PASSAGE, count_tokens
from flashevolve.tasks.preparing import (
    RunOptions,
    make_job,
    staleness_policy,
    taking,
    with_run_options,
)
from flashevolve.tasks.task import prompt_task
from flashevolve.workflow import StalenessPolicy

_WINDOW = 15
_CHECKPOINTS, _MOST_UNCHECKED = 4, 100  # in an epoch; examples
_TOKENS, _COMPACT_TOKENS, _LEAST_TOKENS = 80_000, 400, 100


@attrs.frozen(kw_only=True)
class ACEResult:
    """The playbook that a run found, with its score. `run` has the totals and the `stop_reason`.

    Offline, `playbook` is the best on validation, and `score` is its mean there. If the run stopped
    before any checkpoint, it is the newest, and `score` is None. Online, it is always the newest;
    `score` is the mean over the rows so far, and `seed_score` over the first window.
    """

    playbook: Playbook
    score: float | None
    seed_score: float | None
    newest: Playbook
    run: Result = attrs.field(repr=False)

    @classmethod
    def of(cls, job: Job, result: Result) -> ACEResult:
        """Read the result of a job from `prepare`, at any moment of its run."""
        settled = format_of(job.workflow).settled(result)
        return cls(
            playbook=Playbook.parse(settled.best[COMPONENT]),
            score=settled.best_score,
            seed_score=settled.seed_score,
            newest=Playbook.parse(result.pool.newest.artifact[COMPONENT]),
            run=settled,
        )


def format_of(workflow: object) -> ResultFormat:
    return ResultFormat(noun="playbook", online=getattr(workflow, "online", False))


@with_run_options
def prepare(
    trainset: Any,
    valset: Any = None,
    *,
    task_lm: ModelLike,
    reflection_lm: ModelLike | None = None,
    curator_lm: ModelLike | None = None,
    metric: Any = None,
    instruction: str = "",
    playbook: Playbook | str | os.PathLike[str] | None = None,
    mode: Literal["offline", "online"] = "offline",
    epochs: int = 1,
    rounds: int | None = None,
    batch: int = 1,
    validate_every: int | None = None,
    window: int = _WINDOW,
    lag: int = 0,
    labels: bool = True,
    perfect_score: float = 1.0,
    playbook_tokens: int | None = None,
    embeddings: str | Embed | bool | None = None,
    staleness: str | StalenessPolicy | None = None,
    learners: int | None = None,
    compact: bool | None = None,
    seed: int = 0,
    hint: str = "",
    max_prompt_tokens: int | None = None,
    max_threads: int = 64,
    **run_options: Unpack[RunOptions],
) -> Job:
    """Return the job that `optimize` runs, for `start` or a `Host`. See docs/reference/ace.md."""
    if mode not in ("offline", "online"):
        raise ConfigError(f"mode must be 'offline' or 'online', got {mode!r}")
    if mode == "online" and valset is not None:
        raise ConfigError("online, each row is scored and then learned from: drop valset")
    if mode == "offline" and (window, lag) != (_WINDOW, 0):
        raise ConfigError("window and lag are for mode='online' (--online): add it, or drop them")
    if staleness == "sync" and learners not in (None, 1):
        warnings.warn("learners has no effect: 'sync' runs one step at a time", stacklevel=2)
    models = {"task": as_model(task_lm), "reflection": as_model(reflection_lm or task_lm)}
    if curator_lm:
        models["curator"] = as_model(curator_lm)
    tiny = {role: is_small(models[role]) if compact is None else compact for role in models}
    require_plain_mean(metric, "ACE")
    models |= judge_models(metric, default=models["reflection"])
    instruction = instruction or "Answer the question."
    task = prompt_task(
        trainset, valset, metric, seed=instruction, labelled=labels, sends_tools=False
    )
    if (scale := score_range(task.metric)) and perfect_score > 1:
        raise ConfigError(
            f"with a score range, perfect_score is a share of it, from 0 to 1; got {perfect_score}"
        )
    start = _starting_playbook(playbook)
    workflow = Ace(
        seed={COMPONENT: start.text},
        task=task,
        generator=Generator(
            instruction=instruction, perfect_score=perfect_score, compact=tiny["task"]
        ),
        online=mode == "online",
        window=window,
        lag=lag,
        epochs=epochs,
        rounds=(1 if tiny["reflection"] else 3) if rounds is None else rounds,
        batch=batch,
        labels=labels,
        playbook_tokens=_playbook_budget(
            playbook_tokens,
            start,
            cap=max_prompt_tokens,
            instruction=instruction,
            tiny=tiny["task"],
        ),
        embeddings=_embeddings(embeddings),
        curator="curator" if curator_lm else "reflection",
        compact=tiny["reflection"],
        hint=str(hint or ""),
        random_seed=seed,
    )
    if validate_every is None:
        examples = min(_MOST_UNCHECKED, len(workflow.task.train) / _CHECKPOINTS)
        validate_every = math.ceil(examples / batch)
    policy = staleness_policy(staleness, Full() if workflow.compact else Reflective())
    schedule = workflow.settings_for(policy, learners)
    notes = attrs.evolve(format_of(workflow), score_range=scale).as_notes()
    workflow = attrs.evolve(workflow, validate_every=validate_every, **schedule)
    return make_job(workflow, models, notes, max_threads=max_threads, **run_options)


@taking(prepare)
def optimize(job: Job) -> ACEResult:
    """Grow a playbook with ACE, until its epochs or its budget end. See `prepare`.

    The same call with the same `run_dir` resumes. Raises `RunFailed` if an error stops the run.
    """
    return ACEResult.of(job, run(job))


def _embeddings(given: str | Embed | bool | None) -> str | Embed | None:
    if not given:
        return None
    source = DEFAULT_MODEL if given is True else given
    if not isinstance(source, str) and not callable(source):
        raise ConfigError(
            f"embeddings must be True, a model's name or a function of texts, got {given!r}"
        )
    require(source)
    return source


def _starting_playbook(given: Playbook | str | os.PathLike[str] | None) -> Playbook:
    """Read the given playbook. Text with a line break is one, and any other names a file."""
    playbook = _read(given)
    if KEPT_PASSAGE.search(playbook.text):
        raise ConfigError(
            "ACE may edit or evict any bullet, so <!-- keep --> cannot hold in a playbook. Move "
            "that text to the instruction (--prompt-file), which never changes."
        )
    return playbook


def _playbook_budget(
    given: int | None, start: Playbook, *, cap: int | None, instruction: str, tiny: bool
) -> int:
    """Return the playbook's budget. The default has room for all of the user's own.

    `cap` bounds the instruction and the playbook together.
    """
    own = start.tokens if start.bullets else 0
    if isinstance(given, int) and own > given:
        raise ConfigError(
            f"the playbook has about {own:,} tokens, so its first edit would evict bullets. Raise "
            f"playbook_tokens from {given:,}, or shorten the playbook."
        )
    if given is None:
        given = max(_COMPACT_TOKENS if tiny else _TOKENS, own + _COMPACT_TOKENS)
    if cap is None:
        return given
    least = count_tokens(instruction) + max(own, _LEAST_TOKENS)
    if not isinstance(cap, int) or cap < least:
        raise ConfigError(
            f"max_prompt_tokens (--max-prompt-tokens) must be a whole number, at least "
            f"{least:,} to hold the instruction and a playbook; got {cap!r}"
        )
    return min(given, cap - count_tokens(instruction))


def _read(given: object) -> Playbook:
    if given is None:
        return Playbook()
    if isinstance(given, Playbook):
        return Playbook.parse(given.text)
    if isinstance(given, str) and ("\n" in given or "::" in given):
        return Playbook.parse(given)
    if isinstance(given, str | os.PathLike):
        return Playbook.load(given)
    raise ConfigError(f"playbook must be a Playbook, its text or a path, got {reprlib.repr(given)}")

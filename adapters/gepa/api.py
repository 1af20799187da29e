"""`optimize` and `prepare`: from the gepa package's arguments to a job."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import attrs

from flashevolve import registry
from flashevolve.backend import Backend
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.host import run
from flashevolve.job import Job
from flashevolve.log import Folder
from flashevolve.models import Model, ModelLike, as_model, is_small
from flashevolve.policies import Adaptive, EarlyStop, Reordering, Speculation
from flashevolve.policy import ControlPolicy, StalenessPolicy
from flashevolve.pool import Artifact

from .defaults import PUBLISHED, asynchronous
from .inputs import make_task
from .result import GEPAResult, gepa_result
from .tasks import AdapterTask
from .workflow import Gepa

P = ParamSpec("P")
T = TypeVar("T")


def prepare(
    seed_candidate: Artifact,
    trainset: Any,
    valset: Any = None,
    adapter: Any = None,
    task_lm: ModelLike | None = None,
    evaluator: Callable[..., Any] | None = None,
    reflection_lm: ModelLike | None = None,
    *,
    candidate_selection_strategy: str | None = None,
    skip_perfect_score: bool = True,
    reflection_minibatch_size: int | None = None,
    perfect_score: float = 1.0,
    module_selector: str = "round_robin",
    use_merge: bool = False,
    max_merge_invocations: int = 5,
    merge_val_overlap_floor: int = 5,
    max_metric_calls: int | None = None,
    run_dir: Folder | None = None,
    seed: int = 0,
    max_minutes: float | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    staleness: str | StalenessPolicy | None = None,
    speculation: Speculation | bool | None = None,
    reordering: Reordering | bool | None = None,
    early_stop: EarlyStop | bool | None = None,
    control: ControlPolicy | bool | None = None,
    trim: bool | None = None,
    proposers: int | None = None,
    validators: int | None = None,
    compact: bool | None = None,
    max_threads: int = 64,
    **unknown: object,
) -> Job:
    """The job that `optimize` runs, for `flashevolve.start` or a `Host`.

    The arguments up to `seed` are the gepa package's. docs/gepa.md describes them all.
    """
    if unknown:
        raise ConfigError(f"optimize does not take {', '.join(unknown)}; see docs/gepa.md")
    if adapter is not None and (task_lm is not None or evaluator is not None):
        raise ConfigError("an adapter runs and scores the task itself: drop task_lm and evaluator")
    task = make_task(trainset, valset, adapter, evaluator)
    models = _models(task_lm, reflection_lm, task if isinstance(task, AdapterTask) else None)
    published = Gepa(
        seed=seed_candidate,
        task=task,
        **PUBLISHED,
        random_seed=seed,
        all_components=_choose("module_selector", module_selector, round_robin=False, all=True),
        perfect_score=perfect_score,
        skip_perfect=skip_perfect_score,
        max_merges=max_merge_invocations if use_merge else 0,
        merge_overlap=merge_val_overlap_floor,
        compact=is_small(models.get("reflection")) if compact is None else compact,
    )
    workflow = published
    if staleness != "sync":
        policy = registry.staleness_policy(staleness) if isinstance(staleness, str) else staleness
        workflow = attrs.evolve(published, **asynchronous(published, policy, proposers))
    chosen = {
        "minibatch": reflection_minibatch_size,
        "validators": validators,
        "trim": trim,
        "pareto_share": _pareto_share(candidate_selection_strategy),
    }
    changes: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    for name, kind, value in (
        ("speculation", Speculation, speculation),
        ("reordering", Reordering, reordering),
        ("early_stop", EarlyStop, early_stop),
        ("control", Adaptive, control),
    ):
        if not isinstance(value, kind | bool | None) and name != "control":
            raise ConfigError(f"{name} must be True, False or a {kind.__name__}, got {value!r}")
        if value is not None:
            changes[name] = kind() if value is True else value or None
    budget = Budget(
        metric_calls=max_metric_calls, tokens=max_tokens, cost=max_cost, minutes=max_minutes
    )
    workflow = attrs.evolve(workflow, **changes)
    return Job(workflow, models, budget=budget, run_dir=run_dir, max_threads=max_threads)


def _run_after(make_job: Callable[P, Job]) -> Callable[P, GEPAResult]:
    @functools.wraps(make_job, assigned=["__module__"])
    def optimize(*args: P.args, **kwargs: P.kwargs) -> GEPAResult:
        """Evolve `seed_candidate` with GEPA, and wait for the result. See `prepare`.

        The same call with the same `run_dir` resumes. Raises `RunFailed` if an error stops the run.
        """
        job = make_job(*args, **kwargs)
        if job.budget == Budget():
            raise ConfigError(
                "give a budget: max_metric_calls, max_minutes, max_tokens or max_cost"
            )
        return gepa_result(run(job), job.workflow.random_seed)

    optimize.__qualname__ = "optimize"
    return optimize


optimize = _run_after(prepare)


def _models(
    task_lm: ModelLike | None, reflection_lm: ModelLike | None, adapted: AdapterTask | None
) -> dict[str, Model]:
    if adapted is None and task_lm is None:
        raise ConfigError("give task_lm, such as 'openai/gpt-4o-mini', or an adapter")
    models = {} if task_lm is None else {"task": as_model(task_lm)}
    if reflection_lm is not None:
        return {**models, "reflection": _taking_a_prompt(as_model(reflection_lm))}
    if adapted is not None and not adapted.proposes:
        raise ConfigError("give reflection_lm, or an adapter that has propose_new_texts")
    return {**models, "reflection": models["task"]} if models else {}


def _taking_a_prompt(model: Model) -> Model:
    """gepa gives a reflection function one string, where a task function gets messages."""
    function = model.source
    if isinstance(function, str | Backend):
        return model

    def with_prompt(messages: list[Mapping[str, str]]) -> Any:
        return function(messages[0]["content"])

    vars(with_prompt)["__wrapped__"] = function
    return attrs.evolve(model, source=with_prompt)


def _pareto_share(strategy: str | None) -> float | None:
    if strategy is None:
        return None
    return _choose("candidate_selection_strategy", strategy, pareto=1.0, current_best=0.0)


def _choose(argument: str, given: object, **choices: T) -> T:
    if not isinstance(given, str) or given not in choices:
        raise ConfigError(f"{argument} must be {' or '.join(map(repr, choices))}, got {given!r}")
    return choices[given]

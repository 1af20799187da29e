"""Evolves any text against an evaluator function, as `gepa.optimize_anything` does.

Its configuration is flattened into the arguments of `optimize`, and its evaluator becomes an
adapter. Afterwards the seed and the best candidate are scored on any test set.
"""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from flashevolve._util.diagnostics import announce_unused
from flashevolve.adapters.gepa.anything_task import (
    TEXT_KEY,
    EvaluatorAdapter,
    OptimizationState,
    aims_of,
    capturing_stdio,
    first_candidate,
    get_log_context,
    is_prose,
    log,
    set_log_context,
    template,
)
from flashevolve.adapters.gepa.api import run_serving, watched
from flashevolve.adapters.gepa.arguments import Arguments, arguments, has_no_effect
from flashevolve.adapters.gepa.plan import PlannedCall, choose_search, plan
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.stoppers import (
    MaxCandidateProposalsStopper,
    ScoreThresholdStopper,
    stoppers_of,
)
from flashevolve.adapters.gepa.types import Image
from flashevolve.adapters.gepa.user_adapter import Rows, on_rows
from flashevolve.errors import ConfigError
from flashevolve.pool import as_artifact
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.scoring.held_out import run_scorings
from flashevolve.tasks.task import AdapterTask

__all__ = [
    "EngineConfig", "GEPAConfig", "Image", "MergeConfig", "OptimizationState",
    "OptimizeAnythingConfig", "ReflectionConfig", "SideInfo", "TrackingConfig", "get_log_context",
    "log", "optimize_anything", "set_log_context",
]  # fmt: skip

SideInfo = dict[str, Any]


@dataclasses.dataclass(kw_only=True)
class EngineConfig:
    run_dir: Any = None
    seed: int = 0
    display_progress_bar: bool = False
    raise_on_exception: bool | None = None
    use_cloudpickle: bool = False
    track_best_outputs: bool = True
    max_metric_calls: int | None = None
    max_candidate_proposals: int | None = None
    max_reflection_cost: float | None = None
    val_evaluation_policy: Any = None
    candidate_selection_strategy: Any = None
    frontier_type: str = "hybrid"
    acceptance_criterion: Any = None
    parallel: bool = True
    max_workers: int | None = None
    cache_evaluation: bool | None = None
    cache_evaluation_storage: str = "auto"
    best_example_evals_k: int = 30
    capture_stdio: bool = False
    sampling_strategy: Any = None
    selection_strategy: Any = None
    stop_at_score: float | None = None
    write_agent_state: bool = False


@dataclasses.dataclass(kw_only=True)
class ReflectionConfig:
    skip_perfect_score: bool = False
    perfect_score: float | None = None
    reflection_strategy: Any = None
    batch_sampler: Any = None
    reflection_minibatch_size: int | None = None
    module_selector: Any = "round_robin"
    reflection_lm: Any = "openai/gpt-6.2-sol"
    reflection_lm_kwargs: Mapping[str, Any] | None = None
    reflection_prompt_template: str | Mapping[str, str] | None = None
    custom_candidate_proposer: Any = None


@dataclasses.dataclass(kw_only=True)
class TrackingConfig:
    logger: Any = None
    use_wandb: bool = False
    wandb_api_key: str | None = dataclasses.field(default=None, repr=False)
    wandb_init_kwargs: Mapping[str, Any] | None = None
    wandb_attach_existing: bool = False
    wandb_step_metric: str | None = None
    use_mlflow: bool = False
    mlflow_tracking_uri: str | None = None
    mlflow_experiment_name: str | None = None
    mlflow_attach_existing: bool = False
    key_prefix: str = ""


@dataclasses.dataclass
class MergeConfig:
    max_merge_invocations: int = 5
    merge_val_overlap_floor: int = 5


@dataclasses.dataclass
class GEPAConfig:
    """Groups the settings. Each section may also be a dict, or the gepa package's own class."""

    engine: Any = dataclasses.field(default_factory=EngineConfig)
    reflection: Any = dataclasses.field(default_factory=ReflectionConfig)
    tracking: Any = dataclasses.field(default_factory=TrackingConfig)
    merge: Any = None
    refiner: Any = None
    stop_callbacks: Any = None
    callbacks: Any = None


@dataclasses.dataclass
class OptimizeAnythingConfig:
    """Holds gepa's newer, flat configuration. `engine_config` has a `GEPAConfig`'s sections."""

    engine: Any = "gepa"
    name: str | None = None
    max_evals: int | None = 100
    max_token_cost: float | None = None
    max_concurrency: int = 8
    output_dir: Any = None
    run_dir: Any = None
    stop_at_score: float | None = None
    sandbox: bool = True
    engine_config: dict[str, Any] = dataclasses.field(default_factory=dict)


_SECTIONS = {
    "engine": EngineConfig,
    "reflection": ReflectionConfig,
    "tracking": TrackingConfig,
    "merge": MergeConfig,
}


def _settings_of(config: Any) -> dict[str, Any]:
    """Return every section's settings in one dict, with our defaults for those left out."""
    if hasattr(config, "engine_config"):
        return _flat_settings(_filled("config", OptimizeAnythingConfig, config))
    config = _filled("config", GEPAConfig, config)
    if config.refiner is not None:
        raise ConfigError(
            "config.refiner cannot apply: its evaluations are not known in advance, so they could "
            "not be reserved from the budget. Remove it, or refine inside your evaluator."
        )
    settings: dict[str, Any] = {"use_merge": config.merge is not None}
    for name, kind in _SECTIONS.items():
        settings |= vars(_filled(f"config.{name}", kind, getattr(config, name)))
    if settings.pop("cache_evaluation_storage") != "auto":
        has_no_effect("cache_evaluation_storage", "the run's log is the cache")
    return {**settings, "stop_callbacks": config.stop_callbacks, "callbacks": config.callbacks}


def _flat_settings(config: OptimizeAnythingConfig) -> dict[str, Any]:
    if config.engine != "gepa":
        raise ConfigError(
            f"config.engine must be 'gepa', got {config.engine!r}. Run gepa's other engines with "
            "gepa itself. For Meta-Harness, there is flashevolve.adapters.meta_harness."
        )
    if config.name is not None:
        has_no_effect("config.name", "a run is known by its run_dir")
    if not config.sandbox:
        has_no_effect("config.sandbox", "this engine starts no agent")
    settings = _settings_of(config.engine_config)
    run_dir = config.run_dir or settings["run_dir"]
    if run_dir and config.output_dir:
        has_no_effect("config.output_dir", "everything is written to run_dir")
    flat = {
        "run_dir": run_dir or config.output_dir,
        "max_workers": settings["max_workers"] or config.max_concurrency,
        "max_metric_calls": config.max_evals,
        "max_reflection_cost": config.max_token_cost,
        "stop_at_score": config.stop_at_score,
    }
    if (
        None not in (config.max_evals, own := settings["max_metric_calls"])
        and own != config.max_evals
    ):
        has_no_effect("max_metric_calls in engine_config", "config.max_evals is the budget")
    return settings | {name: value for name, value in flat.items() if value is not None}


def _filled(name: str, kind: type[Any], given: Any) -> Any:
    """Convert a section. In gepa's own class, a field at its default counts as left out."""
    if isinstance(given, kind):
        return given
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        usual = vars(type(given)())
        given = {key: value for key, value in vars(given).items() if value != usual.get(key)}
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"{name} must be a {kind.__name__} or a dict, got {given!r}")
    if unknown := sorted(set(given or ()) - {field.name for field in dataclasses.fields(kind)}):
        raise ConfigError(f"{name} has no setting {unknown[0]}")
    return kind(**given or {})


_LIMITS = ("max_metric_calls", "max_minutes", "max_tokens", "max_cost", "stop_callbacks")
_IN_TURN = "call optimize_anything once for each run, and compare the results' best_score"
_NOT_HERE = {
    "RefinerConfig": "refine inside your evaluator",
    "make_litellm_lm": "pass the model's name as reflection_lm",
    **{f"optimize_{how}": _IN_TURN for how in ("best_of", "parallel", "sequential", "vote")},
    "optimize_adaptive_sequential": _IN_TURN,
}


def optimize_anything(
    seed_candidate: str | Mapping[str, str] | None = None,
    *,
    evaluator: Callable[..., Any] | None = None,
    batch_evaluator: Callable[..., Any] | None = None,
    dataset: Any = None,
    valset: Any = None,
    objective: str | None = None,
    background: str | None = None,
    test_set: Any = None,
    config: Any = None,
    **more: Any,
) -> GEPAResult:
    """Evolve a text, or several by name. Without a seed, the model writes one from `objective`.

    `evaluator(candidate)`, or with a `dataset` `evaluator(candidate, example)`, returns a score or
    (score, side information). `more` are keywords of `optimize`, such as `staleness`.
    The seed's and the best's scores on a `test_set` go in the result's `metadata`.
    """
    if not callable(batch_evaluator or evaluator):
        raise ConfigError(
            "give evaluator, a function from a candidate to its score, or batch_evaluator"
        )
    if seed_candidate is None and not (objective or "").strip():
        raise ConfigError("without a seed_candidate, give an objective to write the first one from")
    if evaluator and batch_evaluator:
        has_no_effect("evaluator", "batch_evaluator scores everything")
    if config is None and not any(map(more.get, (*_LIMITS, "max_reflection_cost"))):
        more["max_metric_calls"] = OptimizeAnythingConfig.max_evals
    test_rows = [] if test_set is None else Rows("test_set", test_set).items
    settings, named = _settings_of(config), not isinstance(seed_candidate, str | None)
    captures, step_metric = settings.pop("capture_stdio"), settings.pop("wandb_step_metric")
    if captures and (batch_evaluator or more.get("executor")):
        has_no_effect("capture_stdio", "it needs an evaluator that runs in this process")
    adapter = EvaluatorAdapter(
        evaluator=evaluator,
        batch_evaluator=batch_evaluator,
        text_key=None if named else TEXT_KEY,
        keep_best=settings.pop("best_example_evals_k"),
    )
    dataset, valset = (_listed(each) for each in (dataset, valset))
    rows = next((each for each in (dataset, valset) if each is not None), [None])
    if dataset is None and valset is None and settings["batch_sampler"] in (None, "epoch_shuffled"):
        settings["reflection_minibatch_size"] = settings["reflection_minibatch_size"] or 1
    seed = seed_candidate if named else {TEXT_KEY: seed_candidate or ""}
    task = {"seed_candidate": seed, "trainset": rows, "valset": valset, "adapter": adapter}
    given = arguments(**_translated(settings, bool(batch_evaluator)) | task | more)
    aims = objective, background
    planned = plan(_for_its_search(given, *aims, seedless=seed_candidate is None))
    if seed_candidate is None:
        if "reflection" not in planned.job.models:
            raise ConfigError("without a seed_candidate, give a reflection_lm to write one")
        examples = planned.user_data.train.items
        first, spent = first_candidate(planned.job, objective or "", background, examples)
        given = attrs.evolve(
            given,
            seed_candidate=first,
            max_tokens=given.max_tokens and int(given.max_tokens - spent.tokens),
            max_cost=given.max_cost and given.max_cost - spent.cost,
        )
        planned = plan(_for_its_search(given, *aims, seedless=True))
    planned = _reserving(planned, test_rows) if test_rows else planned
    with capturing_stdio() if captures else contextlib.nullcontext():
        result = watched(planned, wandb_step_metric=step_metric)
        metadata = {
            "engine": "gepa",
            "wall_time": result.run.seconds,
            "total_cost": result.run.cost,
        }
        metadata |= _held_out_scores(planned, test_rows, result) if test_rows else {}
    return attrs.evolve(result, _str_candidate_key=adapter.text_key, metadata=metadata)


def _listed(rows: Any) -> Any:
    """Read an iterator's rows into a list, since they are needed more than once."""
    return list(rows) if isinstance(rows, Iterator) else rows


def _translated(settings: dict[str, Any], batched: bool) -> dict[str, Any]:
    """Give the settings the names that `optimize` has for them."""
    settings["tracking_key_prefix"] = settings.pop("key_prefix")
    settings["thread_safe"] = settings.pop("parallel") and not batched
    if (workers := settings.pop("max_workers")) is not None:
        settings["max_threads"] = workers
    stoppers = settings["stop_callbacks"] = stoppers_of(settings["stop_callbacks"])
    if (cap := settings.pop("max_candidate_proposals")) is not None:
        stoppers.append(MaxCandidateProposalsStopper(cap))
    if (score := settings.pop("stop_at_score")) is not None:
        stoppers.append(ScoreThresholdStopper(score))
    return settings


def _for_its_search(
    given: Arguments, objective: str | None, background: str | None, *, seedless: bool
) -> Arguments:
    """Choose the default search for prose with rows to learn from, and else the paper's."""
    # This is the default here, so it does not ask for a Pareto front.
    is_hybrid = given.frontier_type == "hybrid"
    plain = attrs.evolve(given, frontier_type="instance") if is_hybrid else given
    train = Rows("dataset", given.trainset)
    suits = len(train) > 1 and all(map(is_prose, as_artifact(given.seed_candidate).values()))
    if choose_search(plain, suits_edits=suits) == "paper":
        return _with_template(attrs.evolve(given, search="paper"), objective, background, seedless)
    hint = (aims_of(objective, background) + (given.hint or "")).strip()
    return attrs.evolve(plain, search="lessons", hint=hint or None)


def _with_template(
    given: Arguments, objective: str | None, background: str | None, seedless: bool
) -> Arguments:
    own = given.given(
        "reflection_prompt_template", "custom_candidate_proposer", "reflection_strategy"
    )
    if not own:
        return attrs.evolve(given, reflection_prompt_template=template(objective, background))
    if (objective or background) and not seedless:
        has_no_effect("objective or background", f"{own[0]} decides what the model is asked")
    # The default model is made only if it is needed, since making it takes a key.
    unused = not seedless and own != ["reflection_prompt_template"]
    if unused and given.reflection_lm == ReflectionConfig.reflection_lm:
        return attrs.evolve(given, reflection_lm=None)
    return given


def __getattr__(name: str) -> Any:
    if name in _NOT_HERE:
        raise AttributeError(f"gepa's {name} is not in the drop-in: {_NOT_HERE[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _reserving(plan: PlannedCall, rows: Sequence[Any]) -> PlannedCall:
    """Return the plan with a part of its caps on tokens and cost kept for a test set."""
    notes = {"algorithm": "gepa", "test": _task(plan, rows).val}
    return attrs.evolve(plan, job=attrs.evolve(plan.job, notes=notes))


def _held_out_scores(plan: PlannedCall, rows: Sequence[Any], result: GEPAResult) -> dict[str, Any]:
    """Return the means and the scores by row, under the keys of gepa's `metadata`."""
    task, places = _task(plan, rows), dict.fromkeys([0, result.best_idx])
    workflows = [Evaluation(seed=result.candidates[place], task=task) for place in places]
    scorings = run_scorings(
        plan.job, result.run, workflows, lambda jobs: list(map(run_serving, jobs))
    )
    seed, best = (scorings[place].pool.best.scores for place in (0, -1))
    if len(shared := sorted(seed.keys() & best.keys())) < len(rows):
        announce_unused(
            f"the budget paid for a random {len(shared):,} of the {len(rows):,} test rows"
        )
    names: dict[str, int] = {}
    for index in shared:
        row = rows[index]
        own = row.get("id") if isinstance(row, Mapping) else getattr(row, "id", None)
        names[f"test_{index}" if own is None or str(own) in names else str(own)] = index
    metadata: dict[str, Any] = {}
    for side, scores in (("baseline_test", seed), ("test", best)):
        by_name = metadata[f"{side}_scores"] = {name: scores[row] for name, row in names.items()}
        metadata[f"{side}_score"] = statistics.fmean(by_name.values()) if by_name else None
    return metadata


def _task(plan: PlannedCall, rows: Sequence[Any]) -> AdapterTask:
    assert isinstance(plan.workflow.task, AdapterTask)
    return on_rows(plan.workflow.task, rows)

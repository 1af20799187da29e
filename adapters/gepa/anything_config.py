"""Defines the configuration of `optimize_anything`, and flattens it into settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from flashevolve.adapters.gepa.arguments import has_no_effect
from flashevolve.errors import ConfigError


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


def settings_of(config: Any) -> dict[str, Any]:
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
    settings = settings_of(config.engine_config)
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

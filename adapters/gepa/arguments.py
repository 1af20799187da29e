"""Defines the arguments of `optimize`: the gepa package's in its order, and then ours."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from flashevolve.adapters.models.litellm import model_from
from flashevolve.backend import is_backend
from flashevolve.errors import ConfigError
from flashevolve.log.files import Folder
from flashevolve.metrics.base import Scaled
from flashevolve.metrics.judge import Judge
from flashevolve.metrics.scoring import judge_models
from flashevolve.models.model import Model, ModelLike, as_model
from flashevolve.policies import EarlyStop, Reordering, Speculation
from flashevolve.pool import Artifact
from flashevolve.usercode import Executor
from flashevolve.workflow import ControlPolicy, StalenessPolicy


@attrs.frozen(repr=False)
class Arguments:
    """Holds one call's arguments. Where our default is not gepa's, None means left out."""

    seed_candidate: Artifact
    trainset: Any
    valset: Any = None
    adapter: Any = None
    task_lm: ModelLike | None = None
    evaluator: Callable[..., Any] | Judge | Scaled | None = None
    reflection_lm: ModelLike | None = None
    reflection_lm_kwargs: Mapping[str, Any] | None = None
    candidate_selection_strategy: Any = None
    frontier_type: str = "instance"
    skip_perfect_score: bool = True
    batch_sampler: Any = None
    reflection_minibatch_size: int | None = None
    perfect_score: float | None = 1.0
    reflection_prompt_template: str | Mapping[str, str] | None = None
    custom_candidate_proposer: Callable[..., Any] | None = None
    module_selector: Any = "round_robin"
    use_merge: bool = False
    max_merge_invocations: int = 5
    merge_val_overlap_floor: int = 5
    max_metric_calls: int | None = None
    max_reflection_cost: float | None = None
    stop_callbacks: Any = None
    logger: Any = None
    run_dir: Folder | None = None
    callbacks: Any = None
    use_wandb: bool = False
    wandb_api_key: str | None = None
    wandb_init_kwargs: Mapping[str, Any] | None = None
    wandb_attach_existing: bool = False
    use_mlflow: bool = False
    mlflow_tracking_uri: str | None = None
    mlflow_experiment_name: str | None = None
    mlflow_attach_existing: bool = False
    tracking_key_prefix: str = ""
    track_best_outputs: bool = True
    display_progress_bar: bool = False
    use_cloudpickle: bool = False
    cache_evaluation: bool | None = None
    seed: int = 0
    raise_on_exception: bool | None = None
    val_evaluation_policy: Any = None
    acceptance_criterion: Any = None
    sampling_strategy: Any = None
    selection_strategy: Any = None
    reflection_strategy: Any = None

    max_minutes: float | None = attrs.field(default=None, kw_only=True)
    max_tokens: int | None = attrs.field(default=None, kw_only=True)
    max_cost: float | None = attrs.field(default=None, kw_only=True)
    staleness: str | StalenessPolicy | None = attrs.field(default=None, kw_only=True)
    speculation: Speculation | bool | None = attrs.field(default=None, kw_only=True)
    reordering: Reordering | bool | None = attrs.field(default=None, kw_only=True)
    early_stop: EarlyStop | bool | None = attrs.field(default=None, kw_only=True)
    control: ControlPolicy | bool | None = attrs.field(default=None, kw_only=True)
    trim: bool | None = attrs.field(default=None, kw_only=True)
    sift: bool | None = attrs.field(default=None, kw_only=True)
    proposers: int | None = attrs.field(default=None, kw_only=True)
    validators: int | None = attrs.field(default=None, kw_only=True)
    compact: bool | None = attrs.field(default=None, kw_only=True)
    max_threads: int = attrs.field(default=64, kw_only=True)
    thread_safe: bool = attrs.field(default=True, kw_only=True)
    models: Mapping[str, ModelLike] | None = attrs.field(default=None, kw_only=True)
    executor: Executor | str | None = attrs.field(default=None, kw_only=True)
    search: Literal["lessons", "paper"] | None = attrs.field(default=None, kw_only=True)
    hint: str | None = attrs.field(default=None, kw_only=True)
    examples: int = attrs.field(default=0, kw_only=True)
    examples_only: bool = attrs.field(default=False, kw_only=True)
    max_prompt_tokens: int | None = attrs.field(default=None, kw_only=True)
    score_range: tuple[float, float] | None = attrs.field(default=None, kw_only=True)
    write_agent_state: bool = attrs.field(default=False, kw_only=True)

    def given(self, *names: str) -> list[str]:
        """Return those of these arguments that are set, and are not False or empty."""
        values = {name: getattr(self, name) for name in names}
        return [
            name for name, value in values.items() if value not in (None, False, "", [], {}, ())
        ]


def arguments(*args: Any, **kwargs: Any) -> Arguments:
    if unknown := [name for name in kwargs if name not in attrs.fields_dict(Arguments)]:
        raise ConfigError(
            f"optimize does not take {', '.join(unknown)}; see docs/reference/gepa.md"
        )
    return Arguments(*args, **kwargs)


def choice(argument: str, given: Any, names: tuple[str, ...], method: str | None = None) -> Any:
    """Return the user's own object, or None for one of the names. Anything else is refused."""
    if given is None or (isinstance(given, str) and given in names):
        return None
    if method and not isinstance(given, str | type) and callable(getattr(given, method, None)):
        return given
    named = [" or ".join(map(repr, names))] if names else []
    own = "a function" if method == "__call__" else f"an object with a {method} method"
    wanted = ", or ".join([*named, own] if method else named)
    raise ConfigError(f"{argument} must be {wanted}, got {given!r}")


def accepted(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Return those of the offered keywords that a user's function takes."""
    parameters = inspect.signature(function).parameters
    any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if any_name or name in parameters}


def has_no_effect(argument: str, why: str) -> None:
    warnings.warn(f"{argument} has no effect: {why}", stacklevel=2)


def models_for(given: Arguments) -> dict[str, Model]:
    if not isinstance(given.models, Mapping | None):
        raise ConfigError("models is a dict by role, such as {'task': 'openai/gpt-6-luna'}")
    models = {role: as_model(model) for role, model in (given.models or {}).items()}
    for role in ("task", "reflection"):
        if role in models and getattr(given, f"{role}_lm") is not None:
            raise ConfigError(f"{role}_lm and models[{role!r}] are the same model; give one")
    if given.task_lm is not None:
        models["task"] = as_model(given.task_lm)
    if given.adapter is None and "task" not in models:
        raise ConfigError("give task_lm, such as 'openai/gpt-6-luna', or an adapter")
    if reflection := _reflection(given):
        models["reflection"] = reflection
    models = {"reflection": models["task"], **models} if "task" in models else models
    if isinstance(given.evaluator, Judge) and given.evaluator.model and "judge" in models:
        raise ConfigError("Judge(model=...) and models['judge'] are the same model; give one")
    return judge_models(given.evaluator, default=_judge_by_default(given, models)) | models


def _judge_by_default(given: Arguments, models: Mapping[str, Model]) -> Model | None:
    """Return the reflection model or, if that is a function of one string, the task model."""
    source = getattr(given.reflection_lm, "source", given.reflection_lm)
    takes_messages = source is None or isinstance(source, str) or is_backend(source)
    return models.get("reflection" if takes_messages else "task")


def _reflection(given: Arguments) -> Model | None:
    named = given.reflection_lm
    if named is None and given.reflection_lm_kwargs:
        named = given.task_lm
    if isinstance(named, str):
        return model_from(named, given.reflection_lm_kwargs)
    if given.reflection_lm_kwargs and not hasattr(given.reflection_strategy, "bind_lm_kwargs"):
        has_no_effect("reflection_lm_kwargs", "they go with a reflection_lm that is given by name")
    return None if given.reflection_lm is None else _taking_a_prompt(as_model(given.reflection_lm))


def _taking_a_prompt(model: Model) -> Model:
    """Give a reflection function one string or, with images, messages, as gepa does."""
    function: Any = model.source
    if isinstance(function, str) or is_backend(function):
        return model

    def with_prompt(messages: list[Mapping[str, Any]]) -> Any:
        content = messages[0]["content"]
        return function(content if isinstance(content, str) else messages)

    vars(with_prompt)["__wrapped__"] = function
    return attrs.evolve(model, source=with_prompt)

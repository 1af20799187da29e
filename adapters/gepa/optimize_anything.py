"""Evolves any text against an evaluator function, as `gepa.optimize_anything` does."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from flashevolve.adapters.gepa.anything_config import (
    EngineConfig,
    GEPAConfig,
    MergeConfig,
    OptimizeAnythingConfig,
    ReflectionConfig,
    TrackingConfig,
    settings_of,
)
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
from flashevolve.adapters.gepa.arguments import Arguments, arguments, has_no_effect
from flashevolve.adapters.gepa.held_out import held_out_scores, reserving
from flashevolve.adapters.gepa.plan import choose_search, plan
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.stoppers import (
    MaxCandidateProposalsStopper,
    ScoreThresholdStopper,
    stoppers_of,
)
from flashevolve.adapters.gepa.types import Image
from flashevolve.adapters.gepa.user_adapter import Rows
from flashevolve.adapters.gepa.watching import warn_if_only_the_seed, watched
from flashevolve.errors import ConfigError
from flashevolve.pool import as_artifact

__all__ = [
    "EngineConfig", "GEPAConfig", "Image", "MergeConfig", "OptimizationState",
    "OptimizeAnythingConfig", "ReflectionConfig", "SideInfo", "TrackingConfig", "get_log_context",
    "log", "optimize_anything", "set_log_context",
]  # fmt: skip

SideInfo = dict[str, Any]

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
    settings, named = settings_of(config), not isinstance(seed_candidate, str | None)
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
    planned = reserving(planned, test_rows) if test_rows else planned
    with capturing_stdio() if captures else contextlib.nullcontext():
        result = watched(planned, wandb_step_metric=step_metric)
        warn_if_only_the_seed(result)
        metadata = {
            "engine": "gepa",
            "wall_time": result.run.seconds,
            "total_cost": result.run.cost,
        }
        metadata |= held_out_scores(planned, test_rows, result) if test_rows else {}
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


class _Callable(types.ModuleType):
    """Makes this module callable, since people also import it expecting the function."""

    __call__ = staticmethod(optimize_anything)


sys.modules[__name__].__class__ = _Callable

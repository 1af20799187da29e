"""Reports a run as gepa does: to a progress bar, a logger, Weights & Biases or MLflow."""

from __future__ import annotations

import contextlib
import importlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from flashevolve._util.diagnostics import keep_secret
from flashevolve._util.text import visible
from flashevolve.adapters.gepa.arguments import Arguments, has_no_effect
from flashevolve.adapters.gepa.plan import PlannedCall
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.stoppers import GEPAState
from flashevolve.errors import ConfigError

Event = dict[str, Any]


@contextlib.contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on stderr, and yield a function that takes the metric calls so far."""
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("Metric calls"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda spent: bar.update(task, completed=spent)


class Logging:
    """Writes to an object with gepa's `log(message)`, as a callback."""

    def __init__(self, logger: Any) -> None:
        if not callable(getattr(logger, "log", None)) or hasattr(logger, "isEnabledFor"):
            raise ConfigError(
                "logger must have a log(message) method. For one from the logging module, pass "
                "types.SimpleNamespace(log=logger.info)."
            )
        self._logger = logger

    def _log(self, event: Event, message: str) -> None:
        self._logger.log(visible(f"Iteration {event['iteration']}: {message}"))

    def on_candidate_selected(self, event: Event) -> None:
        self._log(event, f"building on candidate {event['candidate_idx']} ({event['score']:.4g})")

    def on_evaluation_skipped(self, event: Event) -> None:
        self._log(event, f"nothing to reflect on ({event['reason'].replace('_', ' ')})")

    def on_proposal_end(self, event: Event) -> None:
        for name, text in event["new_instructions"].items():
            self._log(event, f"proposal for {name}: {text}")

    def on_candidate_rejected(self, event: Event) -> None:
        self._log(event, f"dropped: {event['reason']}")

    on_merge_rejected = on_candidate_rejected

    def on_valset_evaluated(self, event: Event) -> None:
        best = ", the best so far" if event["is_best_program"] else ""
        score, rows = event["average_score"], event["num_examples_evaluated"]
        scored = f"scores {score:.4g} on {rows} validation rows{best}"
        self._log(event, f"candidate {event['candidate_idx']} {scored}")

    def on_error(self, event: Event) -> None:
        self._log(event, f"failed: {event['exception']}")


class TrackingService(Protocol):
    def settings(self, values: Mapping[str, Any]) -> None: ...
    def metrics(self, values: Mapping[str, float], step: int) -> None: ...
    def summary(self, values: Mapping[str, Any]) -> None: ...
    def table(self, name: str, columns: Sequence[str], rows: Sequence[Any]) -> None: ...
    def page(self, name: str, html: str) -> None: ...


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            f"use_{name} needs its extra: pip install 'flashevolve[{name}]'"
        ) from None


@contextlib.contextmanager
def wandb_service(given: Arguments, step_metric: str | None) -> Iterator[TrackingService]:
    wandb = _imported("wandb")
    if given.wandb_api_key:
        keep_secret([given.wandb_api_key])
        wandb.login(key=given.wandb_api_key)
    if not given.wandb_attach_existing:
        with wandb.init(**given.wandb_init_kwargs or {}) as run:
            yield _Wandb(wandb, run, given, step_metric)
    elif wandb.run is None:
        raise ConfigError("wandb_attach_existing needs a run to attach to; call wandb.init() first")
    else:
        yield _Wandb(wandb, wandb.run, given, step_metric)


class _Wandb:
    def __init__(self, wandb: Any, run: Any, given: Arguments, step_metric: str | None) -> None:
        self._wandb, self._run, self._step_metric = wandb, run, step_metric
        self._owns_steps = not (given.wandb_attach_existing or step_metric)
        if step_metric:
            run.define_metric(f"{given.tracking_key_prefix}*", step_metric=step_metric)

    def settings(self, values: Mapping[str, Any]) -> None:
        self._run.config.update(dict(values), allow_val_change=True)

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        axis = {self._step_metric: step} if self._step_metric else {}
        self._run.log({**values, **axis}, step=step if self._owns_steps else None)

    def summary(self, values: Mapping[str, Any]) -> None:
        self._run.summary.update(dict(values))

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        self._run.log({name: self._wandb.Table(columns=list(columns), data=list(rows))})

    def page(self, name: str, html: str) -> None:
        self._run.log({name: self._wandb.Html(html, inject=False)})


@contextlib.contextmanager
def mlflow_service(given: Arguments) -> Iterator[TrackingService]:
    mlflow = _imported("mlflow")
    if given.mlflow_tracking_uri:
        mlflow.set_tracking_uri(given.mlflow_tracking_uri)
    if given.mlflow_experiment_name:
        mlflow.set_experiment(given.mlflow_experiment_name)
    active = mlflow.active_run()
    if active is None and given.mlflow_attach_existing:
        raise ConfigError("mlflow_attach_existing needs a run; call it inside mlflow.start_run()")
    with contextlib.nullcontext(active) if active else mlflow.start_run() as run:
        yield _Mlflow(mlflow, run.info.run_id)


class _Mlflow:
    """Logs through a client, since the user's code may start runs of its own in this thread."""

    def __init__(self, mlflow: Any, run_id: str) -> None:
        self._mlflow, self._client, self._id = mlflow, mlflow.MlflowClient(), run_id

    def settings(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self._client.log_param(self._id, key, value)

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        self._mlflow.log_metrics(dict(values), step=step, run_id=self._id)

    def summary(self, values: Mapping[str, Any]) -> None:
        texts = {key: value for key, value in values.items() if isinstance(value, str)}
        self.metrics({key: value for key, value in values.items() if key not in texts}, 0)
        self.settings({f"summary/{key}": text for key, text in texts.items()})

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        self._client.log_dict(self._id, {"columns": columns, "data": rows}, f"{name}.json")

    def page(self, name: str, html: str) -> None:
        self._client.log_text(self._id, html, f"{name}.html")


OPTIONS = {
    "use_wandb": ("wandb_api_key", "wandb_init_kwargs", "wandb_attach_existing"),
    "use_mlflow": ("mlflow_tracking_uri", "mlflow_experiment_name", "mlflow_attach_existing"),
}
_SETTINGS = (
    "seed", "perfect_score", "frontier_type", "track_best_outputs", "raise_on_exception",
    "use_merge", "max_metric_calls",
)  # fmt: skip


def trackers(
    stack: contextlib.ExitStack,
    plan: PlannedCall,
    state: Callable[[], GEPAState],
    step_metric: str | None,
) -> list[_Tracker]:
    given, services = plan.given, []
    for switch, options in OPTIONS.items():
        for option in () if given.given(switch) else given.given(*options):
            has_no_effect(option, f"{switch} is off")
    if given.wandb_attach_existing and given.wandb_init_kwargs:
        has_no_effect("wandb_init_kwargs", "the run to attach to has been started already")
    if given.use_wandb:
        services.append(stack.enter_context(wandb_service(given, step_metric)))
    if given.use_mlflow:
        services.append(stack.enter_context(mlflow_service(given)))
    if given.tracking_key_prefix and not services:
        has_no_effect("tracking_key_prefix", "use_wandb and use_mlflow are off")
    return [_Tracker(service, plan, state) for service in services]


class _Tracker:
    def __init__(
        self, service: TrackingService, plan: PlannedCall, state: Callable[[], GEPAState]
    ) -> None:
        self._service, self._given, self._state = service, plan.given, state
        self._prefix = plan.given.tracking_key_prefix
        self._step = 0
        self._proposals: list[list[Any]] = []

    def on_optimization_start(self, event: Event) -> None:
        settings = {name: getattr(self._given, name) for name in _SETTINGS}
        sizes = {name: event[name] for name in ("trainset_size", "valset_size")}
        self._service.settings(self._prefixed({**settings, **sizes}))

    def on_candidate_selected(self, event: Event) -> None:
        self._metrics(event, {"selected_program_candidate": event["candidate_idx"]})

    def on_evaluation_end(self, event: Event) -> None:
        parent = event["candidate_idx"] is not None
        keys = (
            ("subsample_score", "subsample/before")
            if parent
            else ("new_subsample_score", "subsample/after")
        )
        self._metrics(event, dict.fromkeys(keys, sum(event["scores"])))

    def on_proposal_end(self, event: Event) -> None:
        for name, text in event["new_instructions"].items():
            exchange = (str(event[key].get(name, "")) for key in ("prompts", "raw_lm_outputs"))
            self._proposals.append([event["iteration"], name, *exchange, text])

    def on_valset_evaluated(self, event: Event) -> None:
        state, index = self._state(), event["candidate_idx"]
        means = state.program_full_scores_val_set
        objectives = state.prog_candidate_objective_scores[index]
        values = {
            "new_program_idx": index,
            "val_program_average": event["average_score"],
            "val_evaluated_count_new_program": event["num_examples_evaluated"],
            "val_total_count": event["total_valset_size"],
            "valset_pareto_front_agg": statistics.fmean(state.pareto_front_valset.values()),
            "best_score_on_valset": max(means),
            "best_program_as_per_agg_score_valset": means.index(max(means)),
            "linear_pareto_front_program_idx": means.index(max(means)),
        }
        self._metrics(event, values | {f"objective/{k}": v for k, v in objectives.items()})

    def on_optimization_end(self, event: Event) -> None:
        result, best = GEPAResult.from_state(event["final_state"]), event["best_candidate_idx"]
        summary = {
            "best_candidate_idx": best,
            "best_valset_score": result.val_aggregate_scores[best],
            "total_iterations": event["total_iterations"],
            "total_candidates": result.num_candidates,
            **{f"seed/{name}": text for name, text in result.candidates[0].items()},
            **{f"best/{name}": text for name, text in result.candidates[best].items()},
        }
        for name, columns, rows in (*_tables(result, best), self._proposals_table()):
            self._service.table(self._prefix + name, columns, rows)
        self._service.page(f"{self._prefix}candidate_tree", result.candidate_tree_html())
        self._service.summary(self._prefixed(summary))

    def _proposals_table(self) -> tuple[str, list[str], list[Any]]:
        columns = ["iteration", "component", "prompt", "raw_lm_output", "proposed_text"]
        return "proposals", columns, self._proposals

    def _metrics(self, event: Event, values: Mapping[str, float]) -> None:
        """Log metrics at a step that never goes back, although iterations overlap."""
        self._step = max(self._step, event["iteration"])
        spent = self._state().total_num_evals
        more = {"iteration": event["iteration"], "total_metric_calls": spent}
        self._service.metrics(self._prefixed({**values, **more}), self._step)

    def _prefixed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._prefix + key: value for key, value in values.items()}


def _tables(result: GEPAResult, best: int) -> Iterator[tuple[str, list[str], list[Any]]]:
    lead = ["candidate_idx", "parent_ids"]
    heads = [[index, str(parents)] for index, parents in enumerate(result.parents)]
    names, means = list(result.candidates[0]), result.val_aggregate_scores
    yield (
        "candidates",
        [*lead, "valset_score", "is_best", *(f"text:{name}" for name in names)],
        [
            [*heads[n], means[n], n == best, *map(each.get, names)]
            for n, each in enumerate(result.candidates)
        ],
    )
    if result.lessons:
        yield "lessons", list(result.lessons[0]), [list(each.values()) for each in result.lessons]
    for kind, key, scores, fronts in (
        ("valset", "val_id", result.val_subscores, result.per_val_instance_best_candidates),
        (
            "objective",
            "objective",
            result.val_aggregate_subscores,
            result.per_objective_best_candidates,
        ),
    ):
        if scores and fronts:
            rows = [[*heads[n], *map(each.get, fronts)] for n, each in enumerate(scores)]
            yield f"{kind}_scores", [*lead, *map(str, fronts)], rows
            tops = [
                [str(k), scores[min(front)][k], str(sorted(front))] for k, front in fronts.items()
            ]
            yield f"{kind}_pareto_front", [key, "best_score", "program_ids"], tops

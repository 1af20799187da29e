"""The commands that run something: each turns its options into a job."""

from __future__ import annotations

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

import attrs

from flashevolve import data, job, registry
from flashevolve.budget import Budget
from flashevolve.cli.algorithm import Brief, algorithm_named
from flashevolve.cli.arguments import DEFAULT_MODEL
from flashevolve.cli.driving import drive
from flashevolve.cli.terminal import note
from flashevolve.history import History
from flashevolve.job import Job
from flashevolve.models import Model, is_small

_DEFAULT_VALIDATIONS, _LEAST_DEFAULT_CALLS = 12, 300
_TOKENS_AROUND_A_LABEL = 8


def optimize(options: argparse.Namespace) -> int:
    algorithm = algorithm_named(options.algorithm)
    files = {"val": options.val, "test": options.test}
    dataset = data.load(
        options.data, inputs=options.input, answer=options.answer, seed=options.seed, **files
    )
    metric_name, metric = data.choose_metric(options.metric, dataset)
    _describe(dataset, metric_name)
    task = Model(options.model or DEFAULT_MODEL)
    reflection = Model(options.reflection_model or task.source)
    if isinstance(metric, data.Label) and is_small(task):
        # It would ramble on after the label, and every token takes time.
        longest = max(map(len, metric.labels))
        task = attrs.evolve(task, max_tokens=_TOKENS_AROUND_A_LABEL + longest // 4)
    models = _with_options({"task": task, "reflection": reflection}, options)
    brief = Brief(options.prompt, dataset, metric, models, options.staleness, options.seed)
    default = max(_LEAST_DEFAULT_CALLS, _DEFAULT_VALIDATIONS * len(dataset.val))
    budget = _budget(Budget(), options)
    built = Job(
        algorithm.workflow(brief),
        models,
        budget=Budget(metric_calls=default) if budget == Budget() else budget,
        run_dir=options.run_dir or _new_folder(),
        notes={"algorithm": options.algorithm, "test": dataset.test},
    )
    return drive(built, as_json=options.json)


def resume(options: argparse.Namespace) -> int:
    return drive(_recorded(options), as_json=options.json)


def fork(options: argparse.Namespace) -> int:
    changes: dict[str, Any] = {} if options.seed is None else {"random_seed": options.seed}
    recorded = _recorded(options)
    if options.staleness == "sync":
        changes.update(staleness=None, max_live=1)
    elif options.staleness:
        changes["staleness"] = registry.staleness_policy(options.staleness)
    run_dir = options.run_dir or _new_folder()
    forked = job.fork(options.folder, run_dir, at=options.at, job=recorded, **changes)
    return drive(forked, as_json=options.json)


def _recorded(options: argparse.Namespace) -> Job:
    was = History(options.folder).state.models
    named = {"task": options.model, "reflection": options.reflection_model}
    if was.get("reflection", {}).get("source") == was.get("task", {}).get("source"):
        named["reflection"] = options.reflection_model or options.model
    replaced = {
        role: Model(**{**was.get(role, {}), "source": name, "options": {}})
        for role, name in named.items()
        if name
    }
    loaded = Job.load(options.folder, models=replaced)
    models = _with_options(dict(loaded.models), options)
    return attrs.evolve(loaded, models=models, budget=_budget(loaded.budget, options))


def _with_options(models: dict[str, Model], options: argparse.Namespace) -> dict[str, Model]:
    one_model = len({str(model.source) for model in models.values()}) == 1
    by_role = {
        "task": {"max_tokens": options.reply_tokens, "price": options.price},
        "reflection": {
            "max_tokens": options.reflection_reply_tokens,
            "price": options.reflection_price or (options.price if one_model else None),
        },
    }
    shared = {"concurrency": options.concurrency, "timeout": options.timeout}
    return {
        role: attrs.evolve(model, **_given(**shared, **by_role.get(role, {})))
        for role, model in models.items()
    }


def _budget(budget: Budget, options: argparse.Namespace) -> Budget:
    caps = _given(
        metric_calls=options.max_metric_calls,
        tokens=options.max_tokens,
        cost=options.max_cost,
        minutes=options.minutes,
    )
    return attrs.evolve(budget, **caps)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _new_folder() -> Path:
    stem = time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())


def _describe(dataset: data.Dataset, metric: str) -> None:
    if dataset.guessed:
        note(f"Guessed the columns: input {', '.join(dataset.inputs)}; answer {dataset.answer}.")
    sizes = f"{len(dataset.train)} training, {len(dataset.val)} validation, {len(dataset.test)}"
    note(f"Examples: {sizes} held out. Metric: {metric}.")
    for warning in dataset.warnings:
        note(f"warning: {warning}")

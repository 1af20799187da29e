"""Meta-Harness on its defaults against its synchronous mode, on the simulated GPU.

The runtime and the sandboxes are real; the model and the clock are simulated. In both modes an
iteration's harnesses, and all their rows, run at once. Figures are medians over the seeds.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import ablate
import attrs
import race

from flashevolve import Budget, Job, Member
from flashevolve import events as ev
from flashevolve.adapters.meta_harness import prepare
from flashevolve.adapters.meta_harness.workflow import scoring_on
from flashevolve.testing import Simulation, simulate

MODES = {"sync": "sync", "default": None, "guarded": "guarded"}
CALL_SECONDS = 0.1  # a sandbox's start and its own work


def run(mode: str, seed: int, minutes: float) -> dict[str, float]:
    os.environ["WORLD_SEED"] = str(seed)
    backend = ablate.VirtualServer("gpu")
    rows = backend.world.rows
    job = prepare(
        rows("train", 200),
        rows("val", 50),
        task_lm=_playing_harnesses(backend),
        staleness=MODES[mode],
        max_minutes=minutes,
        seed=seed,
    )
    done = simulate(job, seed=seed, latency=CALL_SECONDS, spread=0.3)
    result = done.result
    if result.stop_reason != "minutes":
        raise RuntimeError(f"{mode} stopped early on seed {seed}: {result.detail}")
    validated = [each for each in result.pool.confirmed if each.data["kind"] != "seed"]
    figures = {
        "validated_per_minute": len(validated) / minutes,
        "val": result.pool.best.mean,
        "test": _test_score(job, result.pool.best, rows("test", 256)),
        "million_tokens": result.tokens / 1e6,
    }
    return {**figures, "proposing_share": _proposing_share(done)} if mode == "sync" else figures


def _playing_harnesses(backend: Any) -> Any:
    import harness_world  # not before WORLD_SEED is set

    backend.world = harness_world
    return backend


def _test_score(job: Job, best: Member, rows: list[Any]) -> float:
    scoring = attrs.evolve(
        job,
        workflow=scoring_on(rows, job.workflow, best.artifact, best.data["states"]),
        models={"task": _playing_harnesses(ablate.VirtualServer("api"))},
        budget=Budget(),
    )
    return simulate(scoring).result.pool.best.mean


def _proposing_share(done: Simulation) -> float:
    """Of the whole synchronous steps."""
    proposing = [x for x in done.events if getattr(x, "stage", None) == "propose"]
    starts = [each.time for each in proposing if isinstance(each, ev.Started)]
    ends = [each.time for each in proposing if isinstance(each, ev.Ended)]
    spent = sum(end - start for start, end in zip(starts[:-1], ends, strict=False))
    return spent / (starts[-1] - starts[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("modes", nargs="*", default=["sync", "default"], help=f"of {', '.join(MODES)}")
    add("--minutes", type=float, default=15, help="simulated minutes for each run")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    add("--jobs", type=race.positive, default=1)
    options = parser.parse_args()
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"no mode {unknown.pop()}; choose from {', '.join(MODES)}")
    # A process for each run, since the world reads its seed on import.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, max_tasks_per_child=1) as processes:
        runs = {
            mode: [processes.submit(run, mode, seed, options.minutes) for seed in options.seeds]
            for mode in options.modes
        }
        for mode, futures in runs.items():
            results = [future.result() for future in futures]
            each = {name: [round(x[name], 3) for x in results] for name in results[0]}
            medians = {name: statistics.median(values) for name, values in each.items()}
            print(json.dumps({"mode": mode, **medians, "by_seed": each}), flush=True)


if __name__ == "__main__":
    main()

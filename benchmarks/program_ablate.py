"""Shows what each part of the program search adds, on a virtual clock with a simulated model.

python benchmarks/program_ablate.py --seeds 20
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import trio
from program_world import SHAPES, World

import flashevolve as fe
from flashevolve.adapters.evolve.program import state
from flashevolve.adapters.evolve.program.evaluator import Evaluator, ProgramScore
from flashevolve.adapters.evolve.program.state import FailedEdit, ProgramState
from flashevolve.adapters.evolve.program.workflow import ProgramSearch, RebaseIfOvertaken
from flashevolve.policies import Full
from flashevolve.testing import simulate
from flashevolve.workflow import StalenessPolicy

PROPOSAL_SECONDS, EVALUATION_SECONDS = 40, 20


async def after(seconds: float, value: Any) -> Any:
    await trio.sleep(seconds)
    return value


@attrs.frozen(kw_only=True)
class SimulatedEvaluator(Evaluator):
    world: World

    def run(self, seed: ProgramScore | None, program: str) -> Any:
        metrics: Any = self.world.evaluate(program)
        score, error = metrics["combined_score"] or None, metrics.pop("error", "")
        made = ProgramScore(
            score=score, metrics=metrics, undefined=[], feedback="", error=error, digest=""
        )
        return after(EVALUATION_SECONDS * random.Random(program).uniform(0.5, 1.5), made)


@attrs.frozen(kw_only=True)
class NoMerges(ProgramSearch):
    def admit(self, memory: ProgramState, opening: fe.AdmissionContext) -> fe.Work | None:
        return super().admit(attrs.evolve(memory, unmerged=()), opening)


@attrs.frozen(kw_only=True)
class HillClimbing(ProgramSearch):
    @staticmethod
    def choose_parent(
        pool: fe.Pool, failures: Sequence[FailedEdit], rng: random.Random
    ) -> fe.Member:
        return state.ranked(pool)[0]


@attrs.frozen(kw_only=True)
class ShinkaParents(ProgramSearch):
    """Draws from the 40 best by ShinkaEvolve's published weights, with no islands."""

    @staticmethod
    def choose_parent(
        pool: fe.Pool, failures: Sequence[FailedEdit], rng: random.Random
    ) -> fe.Member:
        members = state.ranked(pool)[:40]
        middle = statistics.median(x.mean for x in members)
        spread = max(1e-6, statistics.median(abs(x.mean - middle) for x in members))
        children = Counter(x.parents[0] for x in pool.members if x.parents)
        children.update(failure["parent"] for failure in failures)
        weights = [
            (1 + math.tanh(5 * (x.mean - middle) / spread)) / (1 + children[x.serial])
            for x in members
        ]
        return rng.choices(members, weights)[0]


VARIANTS: dict[str, tuple[type[ProgramSearch], StalenessPolicy]] = {
    "default": (ProgramSearch, RebaseIfOvertaken()),
    "no rebase": (ProgramSearch, Full()),
    "no rebase or merge": (NoMerges, Full()),
    "ShinkaEvolve's parents": (ShinkaParents, RebaseIfOvertaken()),
    "always the best parent": (HillClimbing, RebaseIfOvertaken()),
}


def search(variant: str, world: World, evaluations: int) -> fe.Result:
    rng, (kind, policy) = random.Random(world.seed), VARIANTS[variant]

    def model(messages: list[dict[str, str]]) -> Any:
        reply = world.reply(messages[1]["content"], rng)
        return after(PROPOSAL_SECONDS * rng.lognormvariate(0, 0.5), reply)

    evaluator = SimulatedEvaluator(path=Path(), suffix="", world=world)
    workflow = kind(seed={"p": world.first_program()}, evaluator=evaluator, random_seed=world.seed)
    workflow = attrs.evolve(workflow, **workflow.settings_for(policy))
    job = fe.Job(workflow, {"task": model}, budget=fe.Budget(metric_calls=evaluations))
    return simulate(job, seed=world.seed, latency=0.001).result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--evaluations", type=int, default=200)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    print(f"Mean best score and its standard error, after {options.evaluations} evaluations")
    for variant in options.variants:
        cells = []
        for shape in SHAPES:
            runs = [
                search(variant, World(shape, n), options.evaluations) for n in range(options.seeds)
            ]
            scores = [run.best_score or 0 for run in runs]
            error = statistics.stdev(scores) / len(scores) ** 0.5
            cells.append(f"{shape} {statistics.fmean(scores):.3f} +/- {error:.3f}")
        print(f"{variant:24}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main()

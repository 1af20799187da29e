"""Compares staleness policies on one job, over several seeds, on the virtual clock.

One run says little, since the order of replies changes what a search finds. So each policy gets the
same seeds, and a seed's runs are the independent unit. A figure is a mean over the seeds with
Student's interval. Each policy is set against the first, seed by seed. A difference is marked clear
only if its interval excludes zero and the paired test passes at 5%, shared among the policies that
are set against the first.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

import attrs

from flashevolve import events as ev
from flashevolve._util import registry
from flashevolve._util.text import count, short
from flashevolve.errors import ConfigError, RunFailed
from flashevolve.history.stories import stories
from flashevolve.pool import Artifact
from flashevolve.runtime.job import Job
from flashevolve.scoring.statistics import compare, margin
from flashevolve.testing.simulation import Simulation, simulate
from flashevolve.workflow import StalenessPolicy

Measure: TypeAlias = Literal["seconds", "tokens", "quality", "discarded_tokens"]

_LEVEL = 0.05


@attrs.frozen(kw_only=True)
class RunFigures:
    """What one simulated run took and gave.

    `discarded_tokens` were spent on the items that the policy discarded. `stale_items` counts
    those that it judged with a gap, or did not accept.
    """

    seconds: float
    tokens: int
    quality: float
    discarded_tokens: int
    stale_items: int


class Estimate(NamedTuple):
    """A mean over the seeds, and half of its 95% interval."""

    mean: float
    margin: float


class Difference(NamedTuple):
    """A policy's mean less the first policy's, and half of its 95% interval."""

    mean: float
    margin: float
    is_clear: bool


@attrs.frozen
class PolicyComparison:
    """Each policy's runs, by its name and in the order of the `seeds`. Print it for a table."""

    seeds: tuple[int, ...]
    runs: Mapping[str, Sequence[RunFigures]] = attrs.field(repr=False)

    def estimate(self, policy: str, measure: Measure) -> Estimate:
        values = self._values(policy, measure)
        return Estimate(statistics.fmean(values), margin(values))

    def difference(self, policy: str, measure: Measure) -> Difference:
        """Set a policy against the first, seed by seed."""
        first, *others = self.runs
        before, after = (dict(enumerate(self._values(x, measure))) for x in (first, policy))
        paired = compare(before, after)
        is_clear = paired.is_clear and paired.p_value < _LEVEL / len(others)
        return Difference(paired.gain, paired.margin, is_clear)

    def _values(self, policy: str, measure: Measure) -> list[float]:
        if policy not in self.runs or measure not in get_args(Measure):
            raise ConfigError(
                f"the policies are {', '.join(self.runs)}, and the measures are "
                f"{', '.join(get_args(Measure))}; got {policy!r} and {measure!r}"
            )
        return [getattr(run, measure) for run in self.runs[policy]]

    def __str__(self) -> str:
        first, *others = self.runs
        measures: Sequence[Measure] = get_args(Measure)
        rows = [["", *(measure.replace("_", " ") for measure in measures)]]
        rows += [
            [x, *(_cell(self.estimate(x, each), each) for each in measures)] for x in self.runs
        ]
        rows += [[f"Against {first}:", *[""] * len(measures)]]
        rows += [[x, *(_cell(self.difference(x, each), each) for each in measures)] for x in others]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self._notes()])

    def _notes(self) -> Iterable[str]:
        seeds = len(self.seeds)
        yield f"Means of {count(seeds, 'seed')}, with 95% intervals. * marks a clear difference."
        if 2 / 2**seeds >= _LEVEL / (len(self.runs) - 1):  # the paired test's smallest p-value
            yield "No difference can be clear on so few seeds."
        if not any(run.stale_items for runs in self.runs.values() for run in runs):
            yield "No item was ever stale, so the policies had nothing to decide."


def _cell(figure: Estimate | Difference, measure: Measure) -> str:
    def written(number: float) -> str:
        if measure == "quality":
            return f"{number:.3f}"
        return short(number if measure == "seconds" else round(number))

    sign = "-" if figure.mean < 0 else "+" if isinstance(figure, Difference) else ""
    mark = " *" if isinstance(figure, Difference) and figure.is_clear else ""
    return f"{sign}{written(abs(figure.mean))} ± {written(figure.margin)}{mark}"


def compare_policies(
    job: Job | Callable[[int], Job],
    policies: Iterable[str | StalenessPolicy],
    *,
    seeds: Iterable[int] = range(10),
    quality: Callable[[Artifact], float] | None = None,
    latency: float = 1.0,
    spread: float = 1.0,
    faults: float = 0.0,
) -> PolicyComparison:
    """Simulate a job under each policy and seed, and set each policy against the first.

    A policy is an instance, or an installed name such as "guarded(max_gap=1)". It brings the usual
    settings for it, as in a fork. A seed sets the schedule and the workflow's `random_seed`. `job`
    may be a function of the seed, which must be so if its models keep state or have their own
    randomness. `quality` scores the winner. Without it the winner's validation score is used, which
    flatters a policy that tries more candidates. The other arguments are those of `simulate`.

    Raises `RunFailed` if a run stops on an error, or before its seed is scored.
    """
    named, seeds = _by_name(policies), tuple(seeds)
    if len(set(seeds)) != len(seeds) or len(seeds) < 2:
        raise ConfigError(f"an interval needs two seeds or more, all different, got {seeds}")
    runs: dict[str, list[RunFigures]] = {name: [] for name in named}
    for seed in seeds:
        for name, policy in named.items():
            made = _under(policy, job(seed) if callable(job) else job, seed)
            run = simulate(made, seed=seed, latency=latency, spread=spread, faults=faults)
            if run.result.stop_reason == "error" or run.result.best_score is None:
                why = run.result.detail or run.result.stop_reason
                raise RunFailed(f"under {name}, seed {seed} gave no result: {why}", run.result)
            score = quality(run.result.best) if quality else run.result.best_score
            runs[name].append(_figures(run, float(score)))
    return PolicyComparison(seeds, runs)


def _by_name(policies: Iterable[str | StalenessPolicy]) -> dict[str, StalenessPolicy | None]:
    listed = [policies] if isinstance(policies, str) else list(policies)
    named = {each if isinstance(each, str) else repr(each): each for each in listed}
    if len(named) != len(listed) or len(named) < 2:
        raise ConfigError(f"give two policies or more, all different, got {listed!r}")
    return {name: registry.staleness_policy(each) for name, each in named.items()}


def _under(policy: StalenessPolicy | None, job: Job, seed: int) -> Job:
    if not isinstance(job, Job):
        raise ConfigError(
            f"this needs a Job, or a function that makes one, got {type(job).__name__}"
        )
    workflow = attrs.evolve(job.workflow, **job.workflow.settings_for(policy))
    return attrs.evolve(job, workflow=attrs.evolve(workflow, random_seed=seed))


def _figures(run: Simulation, quality: float) -> RunFigures:
    events = run.events
    told, judged = stories(events), [event for event in events if isinstance(event, ev.Judged)]
    discarded = {event.item for event in judged if event.verdict == "discard"}
    return RunFigures(
        seconds=run.result.seconds,
        tokens=run.result.tokens,
        quality=quality,
        discarded_tokens=sum(told[item].tokens for item in discarded),
        stale_items=sum(bool(event.gap) or event.verdict != "accept" for event in judged),
    )

"""Defines an algorithm as the commands see it, and the files that hold its winner."""

from __future__ import annotations

import argparse
import contextlib
import difflib
from collections.abc import Collection, Mapping, Sequence
from importlib import metadata
from pathlib import PurePosixPath
from typing import Any, ClassVar, Protocol, TypeAlias, runtime_checkable

import attrs

from flashevolve._util import registry
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.history.result_format import ResultFormat, RunInfo
from flashevolve.metrics.selection import Metric
from flashevolve.models.model import Model
from flashevolve.pool import Artifact, Member
from flashevolve.result import Result
from flashevolve.rows.dataset import Dataset
from flashevolve.rows.prompt_files import PromptFile, as_messages
from flashevolve.rows.row import EXAMPLES, as_sent, turns_in
from flashevolve.values import Json
from flashevolve.workflow import Plan, StalenessPolicy, Workflow

_DEFAULT_VALIDATIONS, _LEAST_DEFAULT_CALLS = 12, 300


def text_and_diff(result: Result, notes: Json) -> dict[str, str]:
    """Return the winner as the files that it came from, or else by component, and one diff."""
    seed, best = result.pool.members[0].artifact, result.best
    file, of_tools = PromptFile.in_notes(notes), PromptFile.in_notes(notes, of_tools=True)
    if file or of_tools:
        written, diff = {}, ""
        for stem, each in (("best", file or PromptFile("", end="\n")), ("best.tools", of_tools)):
            if each:
                usual = ".json" if each is of_tools else ".txt"
                suffix = PurePosixPath(each.name).suffix.replace(".diff", ".txt") or usual
                written[stem + suffix] = new = each.holding(best)
                if each.name or not file:  # a diff of a file that is not there would not apply
                    diff += unified_diff(each.name or stem + suffix, each.holding(seed), new)
        return {**written, "best.diff": diff}
    if EXAMPLES in {*seed, *best} and turns_in(as_sent(best)):
        old, new = as_messages(seed), as_messages(best)
        return {"best.json": new, "best.diff": unified_diff("prompt.json", old, new)}
    seed, best = as_sent(seed), as_sent(best)
    if len(best) == 1:
        [(name, new)] = best.items()
        return {"best.txt": new, "best.diff": unified_diff(f"{name}.txt", seed.get(name, ""), new)}
    diffs = (unified_diff(name, seed.get(name, ""), text) for name, text in best.items())
    files = {f"best/{name}": text for name, text in best.items()}
    return {**files, "best.diff": "".join(diffs)}


def unified_diff(name: str, old: str, new: str) -> str:
    """Return a diff that `git apply` and `patch -p1` accept."""
    ending = "\t" if " " in name else ""  # or `patch` would end the name at the space
    lines = difflib.unified_diff(_lines(old), _lines(new), f"a/{name}{ending}", f"b/{name}{ending}")
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + unended for line in lines)


def _lines(text: str) -> list[str]:
    *ended, last = text.split("\n")  # `splitlines` breaks at more characters than `patch` does
    return [f"{line}\n" for line in ended] + ([last] if last else [])


@attrs.frozen
class Brief:
    """What `flashevolve optimize` was asked to do.

    `models` has the roles task and reflection, and judge if the metric needs one. `staleness` is a
    policy's name, a policy of the user's own, or None. `options` has every flag, among them the
    algorithm's own. `start` is an earlier run's winner, which must become the workflow's seed.
    `components` are the prompt or its messages, and the descriptions of any tools. The prompt
    may have come from a `file`. `seen` has the keys of the rows that earlier searches used.
    """

    prompt: str
    dataset: Dataset
    metric: Metric
    models: Mapping[str, Model]
    staleness: str | StalenessPolicy | None
    seed: int
    options: argparse.Namespace = attrs.Factory(argparse.Namespace)
    hint: str = attrs.field(default="", kw_only=True)
    max_prompt_tokens: int | None = attrs.field(default=None, kw_only=True)
    start: Artifact | None = attrs.field(default=None, kw_only=True)
    seen: frozenset[str] = attrs.field(default=frozenset(), kw_only=True)
    file: PromptFile | None = attrs.field(default=None, kw_only=True)
    components: Artifact = attrs.field(
        default=attrs.Factory(lambda self: {"prompt": self.prompt}, takes_self=True), kw_only=True
    )


@attrs.frozen(kw_only=True)
class Effort:
    """The metric calls that one proposal takes, and its calls to the reflection model.

    `limit` is the most proposals that the run makes, and `basis` explains the figures. A
    candidate's call is known to take up to `growth` times the tokens of the seed's.
    """

    likely: float
    least: float
    most: float
    basis: str
    reflections: float = 1.0
    limit: int | None = None
    growth: float = 1.0


class FlagGroup(Protocol):
    """A group of an `argparse` parser."""

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action: ...


OwnWorkflow: TypeAlias = Any
"""The workflow that an algorithm made. Its methods may declare the class that they are given."""


class Algorithm:
    """An algorithm as the commands see it. Define `workflow` and `scoring`; the rest is optional.

    An entry point in the group `flashevolve.algorithms` names a subclass.
    """

    has_own_command: ClassVar[bool] = False
    """Whether a command other than `optimize` starts its runs, so that it needs no `workflow`."""

    has_finalists: ClassVar[bool] = False
    """Whether `finalists` may name members, which the estimate of a run's cost then allows for."""

    takes_messages: ClassVar[bool] = False
    """Whether its seed is `Brief.components`, so that it can be given messages and tools."""

    can_cross_validate: ClassVar[bool] = False
    """Whether its workflow still holds if the rows of its `task`, a `PromptTask`, are replaced."""

    inherited: ClassVar[tuple[str, ...]] = ()
    """Those of its own options that `--from` takes from the earlier run, unless they are given."""

    def add_arguments(self, group: FlagGroup) -> None:
        """Add the algorithm's own flags to `optimize`."""

    def rows_to_divide(self, options: argparse.Namespace) -> int | None:
        """Return the most rows of DATA that `divided` can use, or None to have DATA split."""
        return None

    def divided(self, brief: Brief) -> Dataset:
        """Return the rows in their sets. Given `rows_to_divide`, all of DATA arrives in `val`."""
        return brief.dataset

    def validation_rows(self, metric_calls: int) -> int | None:
        """Return the most validation rows that suit a cap on metric calls, if there is a limit."""
        return None

    def workflow(self, brief: Brief) -> Workflow:
        """Return the search that `optimize` runs."""
        raise ConfigError("this algorithm has a command of its own. See: flashevolve --help")

    def loaded(self, workflow: OwnWorkflow) -> OwnWorkflow:
        """Give a search that was read from its log whatever `workflow` adds that no log keeps."""
        return workflow

    def scoring(self, workflow: OwnWorkflow, artifact: Artifact, rows: Sequence[Json]) -> Workflow:
        """Return a workflow that scores this artifact, as its seed, on these rows, and ends."""
        raise ConfigError("this algorithm cannot score held-out rows")

    def scoring_of(self, workflow: OwnWorkflow, member: Member, rows: Sequence[Json]) -> Workflow:
        """Return the scoring of a member. Override this where the member's `data` matters."""
        return self.scoring(workflow, member.artifact, rows)

    def result_format(self, workflow: OwnWorkflow) -> ResultFormat:
        """Say how the run's result should be read."""
        return ResultFormat()

    def default_budget(self, workflow: OwnWorkflow) -> Budget:
        """Return the budget of a run whose user gives no cap."""
        calls = _DEFAULT_VALIDATIONS * Plan(workflow).validation.cost
        return Budget(metric_calls=max(_LEAST_DEFAULT_CALLS, calls))

    def effort(self, workflow: OwnWorkflow) -> Effort:
        """Estimate what one proposal takes, for `--dry-run`."""
        costs = [stage.cost for stage in Plan(workflow).pipeline]
        most = max(1, sum(costs))
        least = max(1, sum(costs[:-1]))
        basis = f"A proposal takes {least:,} before its validation, and {most:,} with it."
        return Effort(likely=(least + most) / 2, least=least, most=most, basis=basis)

    def finalists(self, result: Result) -> Sequence[Member]:
        """Return the members to score on held-out rows beside the seed and the winner."""
        return ()

    def summary(
        self, result: Result, held_out: Mapping[int, float]
    ) -> tuple[list[str], dict[str, Json]]:
        """Return lines to add to the summary, and fields to add to its JSON.

        `held_out` has the known means on those rows, by serial. A field that is a list of records
        is also a table in the report.
        """
        return [], {}

    def forwarded_roles(self, roles: Collection[str]) -> Collection[str]:
        """Return the roles that pass on calls from a user's program, which chooses its own models.

        `--price` sets their price.
        """
        return ()

    def can_resume(self, result: Result) -> bool:
        """Say whether a resume could get past what stopped the run."""
        return True

    def exported(self, member: Member, models: Json) -> str | None:
        """Return a program for `export` to write in place of the artifact.

        `models` are as the log describes them. The text up to the first colon marks an export.
        """
        return None

    def winner_files(self, result: Result, notes: Json) -> Mapping[str, str]:
        """Return the texts to write when a run stops, by their paths inside its folder."""
        return text_and_diff(result, notes)


@runtime_checkable
class RunsCommands(Protocol):
    """A workflow that can run commands or code outside a sandbox."""

    def unconfined(self) -> Sequence[str]:
        """Name each such thing, as in "the command `python agent.py`".

        `resume` and `fork` show these, and go on only if the user agrees.
        """


def algorithm_named(name: str) -> Algorithm:
    """Load an installed algorithm."""
    found = registry.load("algorithms", name, hint=f"there is no algorithm {name!r}; choose from:")
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ConfigError(
            f"the entry point of the algorithm {name!r} must name a subclass of "
            'flashevolve.cli.algorithm.Algorithm, as in "module:Class"'
        )
    return found()


def default_algorithm() -> str:
    """Name the algorithm that `optimize` runs unless told otherwise."""
    own = metadata.distribution("flashevolve").entry_points
    [name] = own.select(group="flashevolve.default_algorithm").names
    return name


def algorithm_of(notes: Json) -> Algorithm:
    """Load the algorithm that a run's notes name. One that is not installed gets the defaults."""
    if name := RunInfo.of(notes).algorithm:
        with contextlib.suppress(ConfigError):
            return algorithm_named(name)
    return Algorithm()


def name_of_algorithm(workflow: Workflow) -> str:
    """Name the installed algorithm that comes from one package with this workflow, or its base."""
    for kind in type(workflow).__mro__:
        for name in registry.names("algorithms"):
            with contextlib.suppress(ConfigError):
                bases = type(algorithm_named(name)).__mro__
                homes = (
                    x.__module__.rpartition(".")[0] for x in bases if x not in Algorithm.__mro__
                )
                if any(kind.__module__.startswith(f"{home}.") for home in homes):
                    return name
    raise ConfigError(
        f"no installed algorithm knows how to score a {type(workflow).__name__} on other rows. "
        "Name one in the job, as in notes={'algorithm': NAME}."
    )


def notes_for(
    name: str, workflow: Workflow, *, score_range: tuple[float, float] | None = None, **more: Json
) -> dict[str, Json]:
    """Return the notes by which the commands know a run's algorithm, and its scale of scores.

    In `more`, `test` has the held-out rows, and `metric` a name that a resume may not change.
    """
    form = algorithm_named(name).result_format(workflow)
    form = attrs.evolve(form, score_range=score_range or form.score_range)
    return {"algorithm": name, **more, **form.as_notes()}

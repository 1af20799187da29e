"""Defines the settings of the paper's search, and their defaults in each mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from flashevolve.budget import whole
from flashevolve.context import Context
from flashevolve.log.serialization import USER_CODE
from flashevolve.policies import EarlyStop, Full, Reflective, Reordering, Speculation
from flashevolve.pool import Artifact
from flashevolve.rows.row import turns_in
from flashevolve.rows.templates import is_jinja
from flashevolve.tasks.guards import KEPT_PASSAGE, broken_template, too_long
from flashevolve.tasks.task import AdapterTask, Task
from flashevolve.workflow import StalenessPolicy, Workflow

TRIM_PARTS, TRIM_ROWS = 4, 4  # the most that trimming tries
_LEAST_PROPOSERS, _MAX_PROPOSERS = 4, 20
_LEAST_MINIBATCH, _MAX_MINIBATCH = 3, 8
_SET_BY_MODE = (
    "staleness", "proposers", "max_live", "gather", "trim", "revisit", "minibatch",
    "pareto_share", "reuse_rollouts", "speculation", "early_stop", "gepa_draws", "sift", "paced",
)  # fmt: skip


@attrs.frozen(kw_only=True)
class PaperConfig(Workflow):
    """Holds the search's settings. With these defaults and `max_live=1` it is GEPA as published.

    `pareto_share` of the parents are drawn from the Pareto front, and the rest are the head.
    Up to the share `revisit` of a minibatch is rows that failed when they were last run.
    `gepa_draws`, like another `selection` or `frontier`, draws both as the gepa package does.
    `paced` sizes the work in flight to the caps on tokens and cost too.
    Every reflection is told the `hint`, and no candidate has more than `max_prompt_tokens`.
    """

    task: Task
    minibatch: int = attrs.field(default=3, validator=whole)
    pareto_share: float = 1.0
    all_components: bool = False
    perfect_score: float = 1.0
    skip_perfect: bool = True
    max_merges: int = 0
    merge_overlap: int = 5
    compact: bool = False
    proposers: int = attrs.field(default=1, validator=whole)
    validators: int = attrs.field(default=1, validator=whole)
    gather: int = 1
    revisit: float = 0.0
    trim: bool = False
    reuse_rollouts: bool = False
    speculation: Speculation | None = None
    reordering: Reordering | None = None
    early_stop: EarlyStop | None = None
    gepa_draws: bool = False
    selection: str = "pareto"
    frontier: str = "instance"
    accept_ties: bool = False
    templates: Mapping[str, str] | None = None
    proposer: Callable[..., Any] | None = attrs.field(default=None, metadata=USER_CODE)
    sift: bool = False
    paced: bool = False
    hint: str | None = None
    max_prompt_tokens: int | None = attrs.field(default=None, validator=whole)

    @property
    def batch_cost(self) -> int:
        return min(self.minibatch, len(self.task.train))

    @property
    def trim_cost(self) -> int:
        return TRIM_PARTS * min(TRIM_ROWS, self.minibatch)

    @property
    def sifts(self) -> bool:
        """Say whether lines are sifted, which needs the rows that trimming finds."""
        return self.sift and self.trim

    @property
    def sift_cost(self) -> int:
        return 2 * len(self.task.val)

    @property
    def has_proposer(self) -> bool:
        """Say whether the user's code writes the new texts, in place of the reflection model."""
        adapted = isinstance(self.task, AdapterTask) and self.task.proposes
        return adapted or self.proposer is not None

    def refusal_of_hints(self) -> str | None:
        if self.has_proposer:
            return (
                "a hint goes to the reflection model, and your own proposer writes this run's texts"
            )
        return None

    def requirements(self, ctx: Context) -> str:
        """Return what the user requires of every new text, as lines to put before a prompt."""
        lines = [f"The owner of the text asks: {hint}" for hint in (self.hint, *ctx.hints) if hint]
        if cap := self.max_prompt_tokens:
            lines.append(f"The new text must be under {cap} tokens, or {cap * 2 // 3} words.")
        return "".join(f"{line}\n\n" for line in lines)

    def objection(self, child: Artifact) -> str | None:
        """Say why a candidate is refused: it breaks a template or kept text, or is too long."""
        for name, seed in self.seed.items():
            is_guarded = KEPT_PASSAGE.search(seed) or is_jinja(seed) or turns_in({name: seed})
            if is_guarded and (reason := broken_template(seed, child[name], name)):
                return reason
        return too_long("\n\n".join(child.values()), self.max_prompt_tokens)

    def enough(self, requests: int) -> int:
        """Return how many of a minibatch's requests must finish before a stage may act on them."""
        return self.speculation.traces_needed(requests) if self.speculation else requests

    def settings_for(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        return PUBLISHED if staleness is None else asynchronous(self, staleness)


PUBLISHED: dict[str, Any] = {
    name: 1 if name == "max_live" else attrs.fields_dict(PaperConfig)[name].default
    for name in _SET_BY_MODE
}


def asynchronous(
    config: PaperConfig, staleness: StalenessPolicy | None, proposers: int | None = None
) -> dict[str, Any]:
    """Return an asynchronous run's settings, as measured in docs/explanation/performance.md."""
    task = config.task
    minibatch = max(_LEAST_MINIBATCH, min(_MAX_MINIBATCH, len(task.val) // 6))
    if proposers is None:  # enough to cover the training rows once
        proposers = max(_LEAST_PROPOSERS, min(_MAX_PROPOSERS, len(task.train) // minibatch))
    # A tiny model cannot edit an instruction, and the user's own texts need not be lines.
    edits = not (config.compact or config.has_proposer or config.templates)
    if staleness is None:
        staleness = Reflective() if edits else Full()
    group = staleness.group if isinstance(staleness, Reflective) else 1
    return {
        "staleness": staleness,
        "proposers": proposers,
        "max_live": (3 if group > 1 else 1) * proposers + 1,
        "gather": min(group, 2 * proposers),
        "trim": edits,
        "sift": edits,
        "paced": True,
        "revisit": 0.75 if edits else 0.0,
        "minibatch": minibatch,
        "pareto_share": 0.2,
        "reuse_rollouts": True,
        "speculation": Speculation(),
        "early_stop": EarlyStop(),
        "gepa_draws": False,
    }

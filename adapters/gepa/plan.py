"""Chooses the search that the arguments of `optimize` ask for, and builds its job.

The default search runs unless an argument belongs to the paper's. There, an argument switches off
any default that would undo it, and two arguments that conflict are refused:

- `candidate_selection_strategy` chooses every parent. By default a fifth come from the front.
- `batch_sampler` stops the revisiting of missed rows.
- `acceptance_criterion` and `selection_strategy` stop speculation, trimming and repair. The second
  also has iterations follow one another.
- `val_evaluation_policy`, or a `frontier_type` with objectives, stops speculation and early stop.
- The user's own way to write texts stops trimming and repair, and refuses a `hint`.
- Any strategy object stops speculation, trimming and revisiting, and waits for the seed's score.
- A false `cache_evaluation` stops the reuse of a parent's rollouts. A true one reuses a child's
  screening too if the training set is the validation set, under the limits of a strategy object.
- A stopper that counts iterations leaves 4 proposers, and no repair.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs

from flashevolve.adapters.gepa.arguments import Arguments, choice, has_no_effect, models_for
from flashevolve.adapters.gepa.paper.config import PUBLISHED, asynchronous
from flashevolve.adapters.gepa.paper.selection import SELECTIONS
from flashevolve.adapters.gepa.paper.stages import PLACEHOLDERS
from flashevolve.adapters.gepa.paper.workflow import Gepa
from flashevolve.adapters.gepa.result import FRONTIERS
from flashevolve.adapters.gepa.stoppers import (
    counts_iterations,
    ignores_iterations,
    metric_call_cap,
    stoppers_of,
)
from flashevolve.adapters.gepa.strategies import (
    Steered,
    Strategies,
    StrategyProposer,
    bound,
    custom_proposer,
)
from flashevolve.adapters.gepa.user_adapter import (
    AdapterCaller,
    OneAtATime,
    Originals,
    Rows,
    UserData,
    adapter_task,
    keep_for_caller,
    prompt_task_of,
)
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.events import Began
from flashevolve.history.history import History
from flashevolve.log.files import LOG_NAME, Folder
from flashevolve.log.loading import name_of
from flashevolve.log.upgrade import migrated
from flashevolve.metrics.base import Scaled, check_range
from flashevolve.metrics.goal import require_plain_mean
from flashevolve.models.model import Model, is_small
from flashevolve.policies import Adaptive, EarlyStop, Full, Reflective, Reordering, Speculation
from flashevolve.pool import as_artifact
from flashevolve.rows.row import EXAMPLES
from flashevolve.runtime.job import Job
from flashevolve.search.constants import MOST_FAILURES
from flashevolve.search.workflow import EditSearch
from flashevolve.tasks.guards import warn_if_too_long
from flashevolve.tasks.inputs import is_ours
from flashevolve.tasks.preparing import staleness_policy, with_strict_metric
from flashevolve.tasks.task import AdapterTask, Task

SearchName: TypeAlias = Literal["lessons", "paper"]

# Any value of these says how the paper's search draws, accepts or validates.
_PAPER_ARGUMENTS = (
    "candidate_selection_strategy", "batch_sampler", "reflection_prompt_template",
    "custom_candidate_proposer", "cache_evaluation", "val_evaluation_policy",
    "acceptance_criterion", "sampling_strategy", "selection_strategy", "reflection_strategy",
    "speculation", "reordering", "early_stop", "control", "trim", "sift", "proposers", "validators",
)  # fmt: skip
_PAPER_UNLESS = {"frontier_type": "instance", "module_selector": "round_robin", "use_merge": False}


def recorded_start(run_dir: Folder | None) -> Began | None:
    """Return the first event of the run that a folder holds, if it holds one."""
    if run_dir is None or not (Path(run_dir).expanduser() / LOG_NAME).exists():
        return None
    first = next(History(run_dir).events(), None)
    return first if isinstance(first, Began) else None


def choose_search(given: Arguments, *, suits_edits: bool = True) -> SearchName:
    """Return the search that was named, or recorded, or else the one that honours the arguments."""
    choice("search", given.search, ("lessons", "paper"))
    needs_paper = next(_paper_only(given), None)
    if given.search == "lessons" and needs_paper:
        raise ConfigError(
            f"{needs_paper} belongs to the paper's search, and search='lessons' cannot honour it. "
            "Drop it, or leave search out."
        )
    if given.given("examples", "examples_only") or EXAMPLES in (given.seed_candidate or ()):
        if needs_paper or given.search == "paper":
            cause = f", which {needs_paper} needs," if needs_paper else ""
            raise ConfigError(f"the paper's search{cause} has no worked examples. Drop one.")
        return "lessons"
    if given.search or needs_paper:
        return given.search or "paper"
    if began := recorded_start(given.run_dir):
        return "lessons" if migrated(began.workflow)["@type"] == name_of(EditSearch) else "paper"
    return "lessons" if suits_edits and not _expects_paper(given) else "paper"


def _paper_only(given: Arguments) -> Iterator[str]:
    yield from (name for name in _PAPER_ARGUMENTS if getattr(given, name) is not None)
    yield from (name for name, usual in _PAPER_UNLESS.items() if getattr(given, name) != usual)
    if getattr(given.adapter, "propose_new_texts", None) is not None:
        yield "the adapter's propose_new_texts"


def _expects_paper(given: Arguments) -> bool:
    """Say whether the call counts on something that the default search does in another way."""
    return (
        given.staleness == "sync"
        or (given.adapter is not None and not given.thread_safe)
        or not all(map(ignores_iterations, stoppers_of(given.stop_callbacks)))
    )


def call_cap(given: Arguments) -> int | None:
    """Return the cap on metric calls, which the default search plans by, or else a stopper's."""
    if given.max_metric_calls is not None:
        return given.max_metric_calls
    return metric_call_cap(stoppers_of(given.stop_callbacks))


def is_compact(given: Arguments, models: Mapping[str, Model]) -> bool:
    return is_small(models.get("reflection")) if given.compact is None else given.compact


def edit_search(given: Arguments, task: Task, models: Mapping[str, Model]) -> EditSearch:
    # A reflection is shown only rows whose score is not the perfect one.
    perfect = given.perfect_score if given.skip_perfect_score else None
    size = given.reflection_minibatch_size
    search = EditSearch(
        seed=given.seed_candidate,
        task=task,
        random_seed=given.seed,
        perfect_score=math.inf if perfect is None else perfect,
        hint=given.hint,
        max_prompt_tokens=given.max_prompt_tokens,
        compact=is_compact(given, models),
        minibatch=MOST_FAILURES if size is None else size,
        examples=given.examples,
        examples_only=given.examples_only,
    )
    search.check_examples()
    return attrs.evolve(
        search, **search.settings_for(staleness_policy(given.staleness, Reflective()))
    )


# Each strategy's argument, the names that it may be instead, and the method of a user's own.
_STRATEGIES = {
    "selector": ("candidate_selection_strategy", SELECTIONS, "select_candidate_idx"),
    "sampler": ("batch_sampler", ("epoch_shuffled",), "next_minibatch_ids"),
    "modules": ("module_selector", ("round_robin", "all"), "__call__"),
    "validation": ("val_evaluation_policy", ("full_eval",), "get_eval_batch"),
    "criterion": (
        "acceptance_criterion",
        ("strict_improvement", "improvement_or_equal"),
        "should_accept",
    ),
    "sampling": ("sampling_strategy", (), "sample_tasks"),
    "selection": ("selection_strategy", (), "select"),
}
_POLICIES = {
    "speculation": Speculation,
    "reordering": Reordering,
    "early_stop": EarlyStop,
    "control": Adaptive,
}
_FEW_PROPOSERS = 4


def paper_search(
    given: Arguments,
    task: Task,
    models: Mapping[str, Model],
    user_data: UserData,
    serially: OneAtATime,
) -> Gepa:
    require_plain_mean(given.evaluator, "The paper's search")
    own = {
        role: found
        for role, (argument, names, method) in _STRATEGIES.items()
        if (found := choice(argument, getattr(given, argument), names, method)) is not None
    }
    workflow = _published(given, task, models, serially)
    shared_rows = bool(given.cache_evaluation) and task.train == task.val
    if own or shared_rows:
        strict, ties = bool(given.raise_on_exception), workflow.accept_ties
        workflow = Steered(
            **attrs.asdict(workflow, recurse=False),
            strategies=Strategies(
                user_data=user_data, serially=serially, strict=strict, accept_ties=ties, **own
            ),
            steered=tuple(own),
            shared_rows=shared_rows,
        )
    workflow = attrs.evolve(workflow, **_mode(given, workflow))
    workflow = attrs.evolve(workflow, **_overruled(given, workflow) | _asked_for(given))
    _refuse_conflicts(given, workflow)
    _warn_of_idle(given)
    return workflow


def _published(
    given: Arguments, task: Task, models: Mapping[str, Model], serially: OneAtATime
) -> Gepa:
    choice("frontier_type", given.frontier_type, FRONTIERS)
    selection = given.candidate_selection_strategy
    return Gepa(
        seed=given.seed_candidate,
        task=task,
        **PUBLISHED,
        random_seed=given.seed,
        all_components=given.module_selector == "all",
        perfect_score=math.inf if given.perfect_score is None else given.perfect_score,
        skip_perfect=given.skip_perfect_score,
        max_merges=given.max_merge_invocations if given.use_merge else 0,
        merge_overlap=given.merge_val_overlap_floor,
        compact=is_compact(given, models),
        hint=given.hint,
        max_prompt_tokens=given.max_prompt_tokens,
        selection=selection if selection in SELECTIONS[2:] else "pareto",
        frontier=given.frontier_type,
        accept_ties=given.acceptance_criterion == "improvement_or_equal",
        templates=_templates(given),
        proposer=_proposer(given, task, None if given.thread_safe else serially),
    )


def _templates(given: Arguments) -> dict[str, str] | None:
    template, seed = given.reflection_prompt_template, given.seed_candidate
    if template is None or not isinstance(seed, Mapping) or _strategy_takes_template(given):
        return None
    templates = dict(template) if isinstance(template, Mapping) else dict.fromkeys(seed, template)
    for name, text in templates.items():
        if not isinstance(text, str) or not all(each in text for each in PLACEHOLDERS):
            wanted = " and ".join(PLACEHOLDERS)
            raise ConfigError(
                f"the reflection_prompt_template for {name!r} must be text with {wanted}"
            )
        if name not in seed:
            has_no_effect(f"reflection_prompt_template[{name!r}]", "the seed has no such component")
    return templates


def _strategy_takes_template(given: Arguments) -> bool:
    return hasattr(given.reflection_strategy, "bind_reflection_prompt_template")


def _proposer(given: Arguments, task: Task, serially: OneAtATime | None) -> Any:
    writers = given.given(
        "reflection_prompt_template", "custom_candidate_proposer", "reflection_strategy"
    )
    if given.reflection_prompt_template and _strategy_takes_template(given):
        writers.remove("reflection_prompt_template")
    if isinstance(task, AdapterTask) and task.proposes:
        writers.append("the adapter's propose_new_texts")
    if len(writers) > 1:
        raise ConfigError(
            f"{' and '.join(writers)} each decide how new texts are written; keep one"
        )
    if function := choice(
        "custom_candidate_proposer", given.custom_candidate_proposer, (), "__call__"
    ):
        return custom_proposer(function, serially)
    strategy = choice("reflection_strategy", given.reflection_strategy, (), "reflect")
    return None if strategy is None else StrategyProposer(bound(strategy, given), serially)


def _mode(given: Arguments, published: Gepa) -> dict[str, Any]:
    if given.staleness == "sync":
        return {"gepa_draws": True}
    policy = None if given.staleness is None else staleness_policy(given.staleness, Full())
    proposers = given.proposers
    counted = counts_iterations(stoppers_of(given.stop_callbacks))
    if proposers is None and (
        counted or _in_batches(published) or given.sampling_strategy is not None
    ):
        proposers = _FEW_PROPOSERS
    # A repair makes one candidate of many proposals, and no criterion ever sees it.
    if policy is None and (counted or _judges(given)):
        policy = Full()
    return asynchronous(published, policy, proposers)


def _in_batches(workflow: Gepa) -> bool:
    return isinstance(workflow.task, AdapterTask) and workflow.task.whole_batches


def _judges(given: Arguments) -> bool:
    return bool(given.given("acceptance_criterion", "selection_strategy"))


def _overruled(given: Arguments, workflow: Gepa) -> dict[str, Any]:
    """Return the changes to the defaults that gepa's arguments call for."""
    whole = _in_batches(workflow)
    steered, changes = isinstance(workflow, Steered), dict[str, Any]()
    if steered or whole or _judges(given):
        changes |= {"speculation": None, "trim": False}
    if whole or given.val_evaluation_policy is not None or workflow.frontier != "instance":
        changes |= {"speculation": None, "early_stop": None}
    if given.perfect_score is None:
        changes |= {"early_stop": None, "revisit": 0.0, "trim": False}
    if steered or given.batch_sampler is not None:
        changes["revisit"] = 0.0
    if whole or given.cache_evaluation is not None:
        changes["reuse_rollouts"] = bool(given.cache_evaluation) and not whole
    if isinstance(size := getattr(given.batch_sampler, "minibatch_size", None), int) and size > 0:
        changes["minibatch"] = size
    if given.candidate_selection_strategy is not None:
        changes["pareto_share"] = float(given.candidate_selection_strategy != "current_best")
    return changes


def _asked_for(given: Arguments) -> dict[str, Any]:
    named = {
        "minibatch": given.reflection_minibatch_size,
        "validators": given.validators,
        "trim": given.trim,
        "sift": given.sift,
    }
    changes: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    for name, kind in _POLICIES.items():
        value = getattr(given, name)
        if not isinstance(value, kind | bool | None) and name != "control":
            raise ConfigError(f"{name} must be True, False or a {kind.__name__}, got {value!r}")
        if value is not None:
            changes[name] = kind() if value is True else value or None
    return changes


def _refuse_conflicts(given: Arguments, workflow: Gepa) -> None:
    if given.hint and workflow.has_proposer:
        raise ConfigError(
            "a hint goes to the reflection model; put it in your own proposer instead"
        )
    if given.sift and not workflow.trim:
        raise ConfigError("sift works on the lines that trimming finds, and trim is off here")
    if _in_batches(workflow) and (asked := given.given("speculation", "early_stop", "reordering")):
        raise ConfigError(f"{asked[0]} cannot apply: with thread_safe=False, batches are run whole")
    if not isinstance(workflow, Steered):
        return
    if "sampler" in workflow.steered and given.reflection_minibatch_size is not None:
        raise ConfigError(
            "a batch_sampler of your own sets the size; drop reflection_minibatch_size"
        )
    partial = ["speculation", "trim"]
    if workflow.shared_rows or "validation" in workflow.steered:
        partial += ["early_stop", "reordering"]
    if asked := given.given(*partial):
        cause = _STRATEGIES[workflow.steered[0]][0] if workflow.steered else "cache_evaluation"
        raise ConfigError(f"{asked[0]} cannot apply: with this {cause}, batches are run whole")
    if "selection" in workflow.steered and isinstance(workflow.staleness, Reflective):
        raise ConfigError("a selection_strategy decides what is validated, so nothing is repaired")


def _warn_of_idle(given: Arguments) -> None:
    for name in ("proposers", "validators") if given.staleness == "sync" else ():
        if getattr(given, name) not in (None, 1):
            has_no_effect(name, "staleness='sync' has one item under way at a time")
    if given.sift and given.staleness in ("sync", "full", "guarded"):
        has_no_effect("sift", f"it follows a repair, and staleness={given.staleness!r} makes none")


@attrs.frozen
class PlannedCall:
    """Holds a job, with the arguments and the rows that it was made from."""

    given: Arguments
    job: Job
    workflow: Gepa | EditSearch
    user_data: UserData


def plan(given: Arguments, *, for_result: bool = True) -> PlannedCall:
    _check(given)
    train = Rows("trainset", given.trainset)
    val = train if given.valset is None else Rows("valset", given.valset)
    originals = Originals(for_result=for_result and given.track_best_outputs)
    user_data, serially = UserData(train, val, given.frontier_type, originals), OneAtATime()
    is_paper = choose_search(given) == "paper"
    whole_batches = is_paper and not given.thread_safe
    task, models = _task(given, user_data, serially, whole_batches=whole_batches), models_for(given)
    originals.shares_rows = task.train == task.val
    workflow: Gepa | EditSearch
    if is_paper:
        workflow = paper_search(given, task, models, user_data, serially)
    else:
        workflow = edit_search(given, task, models)
    if "reflection" not in models and not (isinstance(workflow, Gepa) and workflow.has_proposer):
        raise ConfigError("give reflection_lm, or an adapter that has propose_new_texts")
    warn_if_too_long(workflow.seed, given.max_prompt_tokens)
    budget = Budget(
        metric_calls=given.max_metric_calls if is_paper else call_cap(given),
        tokens=given.max_tokens,
        cost=given.max_cost,
        minutes=given.max_minutes,
    )
    job = Job(
        workflow,
        models if given.thread_safe else {r: _one_at_a_time(m) for r, m in models.items()},
        budget=budget,
        run_dir=given.run_dir,
        max_threads=given.max_threads if given.thread_safe or given.adapter is not None else 1,
        executor=given.executor,
    )
    if job.executor is not None and not given.thread_safe:
        raise ConfigError(
            "thread_safe=False runs your code in the calling thread, and an executor runs it "
            "elsewhere; drop one"
        )
    batched = getattr(type(given.adapter), "batch_evaluate", None)
    if batched and not whole_batches and not batched.__module__.startswith("gepa."):
        has_no_effect(
            "the adapter's batch_evaluate", "it needs thread_safe=False and search='paper'"
        )
    if job.run_dir and (job.run_dir / "gepa_state.bin").exists():
        has_no_effect(
            "gepa's checkpoint in run_dir",
            "it is a pickle, and is never loaded. To build on it, pass its best as seed_candidate",
        )
    return PlannedCall(given, job, workflow, user_data)


def _check(given: Arguments) -> None:
    """Refuse, or warn of, the arguments that neither search can honour."""
    if given.adapter is not None and (given.task_lm is not None or given.evaluator is not None):
        raise ConfigError(
            "an adapter runs and scores the task itself: drop task_lm and evaluator. For a "
            "ModelHandle in the adapter, pass models={'task': ...}."
        )
    if given.perfect_score is None and given.skip_perfect_score:
        raise ConfigError("skip_perfect_score needs a perfect_score; give one, or switch it off")
    if given.write_agent_state:
        raise ConfigError(
            "write_agent_state cannot apply: the run folder holds one event log. Drop it, and "
            "have the agent read that with `flashevolve show RUN_DIR --json`."
        )
    if given.use_cloudpickle:
        has_no_effect("use_cloudpickle", "a run is kept as a log of plain data, and never pickled")


def _one_at_a_time(model: Model) -> Model:
    """Limit a user's model function to one call at a time, like their adapter."""
    return attrs.evolve(model, concurrency=1) if callable(model.source) else model


def _task(
    given: Arguments, user_data: UserData, serially: OneAtATime, *, whole_batches: bool
) -> Task:
    score_range = _score_range(given)
    if given.adapter is None:
        evaluator: Any = given.evaluator
        metric = Scaled(evaluator, *score_range) if score_range else evaluator
        task = prompt_task_of(user_data, metric, as_artifact(given.seed_candidate))
        return with_strict_metric(task, keep_for_caller) if given.raise_on_exception else task
    caller = AdapterCaller(
        adapter=given.adapter,
        train=user_data.train.items,
        val=user_data.val.items,
        serially=None if given.thread_safe else serially,
        whole_batches=whole_batches,
        strict=bool(given.raise_on_exception),
        logs_outputs=given.track_best_outputs,
        originals=user_data.originals,
        score_range=score_range,
    )
    return adapter_task(caller)


def _score_range(given: Arguments) -> tuple[float, float] | None:
    if (ends := given.score_range) is None:
        return None
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise ConfigError(f"score_range is (worst, best), such as (1, 5), got {ends!r}")
    check_range(*ends)
    if given.adapter is None and (given.evaluator is None or is_ours(given.evaluator)):
        raise ConfigError("score_range is for your own evaluator or adapter; this metric has one")
    if given.perfect_score not in (None, 1.0):
        raise ConfigError("score_range makes its best end the perfect score; drop perfect_score")
    return ends[0], ends[1]

"""Decides how a job starts: it begins a log, resumes or upgrades one, or forks from one's pool."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import attrs

from flashevolve import bad_replies
from flashevolve import events as ev
from flashevolve._util.diagnostics import announce, logger
from flashevolve._util.text import count_tokens
from flashevolve.budget import Budget, Outside, Usage
from flashevolve.errors import ConfigError, LogError, LogTooNew, ResumeMismatch
from flashevolve.events import RELEASE
from flashevolve.history.history import REPLACED, History, billed, scorings_in, state_in, state_of
from flashevolve.history.index import INDEX_NAME
from flashevolve.history.result_format import ResultFormat, RunInfo
from flashevolve.ledger.state import SEED_ITEM, Live, State
from flashevolve.log import serialization
from flashevolve.log.files import LOG_NAME, Folder, make_private
from flashevolve.log.upgrade import CLASSES
from flashevolve.models.model import Model, ModelLike, connect, describe_model
from flashevolve.models.usage import Forwarder, price_of
from flashevolve.pool import Artifact, Member, Pool, as_artifact
from flashevolve.runtime.job import EarlierSteering, Inheritance, Job
from flashevolve.runtime.versions import JUDGE, MAKE_A_MODEL, SHAPE_REPLIES, replier, version_of
from flashevolve.values import Json, plain
from flashevolve.workflow import ControlPolicy, StalenessPolicy, Workflow, is_built_in

# Beginning and resuming


def beginning(job: Job) -> ev.Began:
    models, inherited = _models(job), job._inherited
    need, cap = job.workflow.stages()[-1].cost, job.budget.metric_calls
    if inherited is None and cap is not None and cap < need:
        raise ConfigError(
            f"a budget of {cap} metric calls cannot score the seed, which takes {need}. "
            "Raise the budget, or validate on fewer rows."
        )
    refuse_other_scoring(job)
    if job.budget.caps_usage and inherited is None and job._earlier_reply is None:
        _require_room(job)
    members = inherited.members if inherited else (Member(0, job.workflow.seed, provisional=True),)
    return ev.Began(
        serialization.describe(job.workflow),
        models,
        job.budget,
        job.max_threads,
        members,
        job.notes,
        inherited.named_best if inherited else None,
        ev.RELEASE,
        _outside(job),
        job._scoring_version,
        job._steering.hints,
        job._steering.vetoed,
    )


def _require_room(job: Job) -> None:
    """Refuse a cap that cannot pay for an `eval`, or for validating a seed and one candidate."""
    workflow: Any = job.workflow
    is_whole = is_built_in(workflow) and not getattr(workflow, "first_batch", None)
    if not (is_whole and "task" in job.models and hasattr(workflow, "task")):
        return
    # The prompts alone, at half their estimate, and at the price of a cached token.
    rows = getattr(workflow.task, "val", ())[: workflow.stages()[-1].cost]
    rows = [row for row in rows if isinstance(row, Mapping) and "input" in row]
    tokens = sum(count_tokens(text) for row in rows for text in _sent(row) if isinstance(text, str))
    if ResultFormat.in_notes(job.notes).noun == "prompt":
        tokens += len(rows) * sum(map(count_tokens, workflow.seed.values()))
    what = "validating the seed and one candidate"
    if RunInfo.of(job.notes).command == "eval":
        what, tokens = "scoring every row", tokens // 2
    price = price_of(job.models["task"])
    least = Usage(tokens, tokens * min(price.input, price.cached) / 1e6 if price else 0)
    if not least.fits_in(job.budget.usage):
        amount = least.describe()
        advice = ". Raise it, or use fewer rows."
        if RunInfo.of(job.notes).folds:
            advice = " that the folds leave. Raise it, or split the rows once, with --folds 0."
        raise ConfigError(f"{what} takes at least {amount}, which is over the budget{advice}")


def _sent(row: Json) -> list[Json]:
    variables = row.get("variables") if row.get("template") is not True else None
    turns = (turn.get("content") for turn in row.get("turns") or () if isinstance(turn, Mapping))
    return [row["input"], *turns, *(variables.values() if isinstance(variables, Mapping) else ())]


def resumption(job: Job, state: State) -> ev.Resumed:
    models = _models(job)
    validation = job.workflow.stages()[-1].name
    answered = {role for role, _, _ in state.answered}
    restart: tuple[int, ...] = ()
    if _seed_needs_new_replies(state, _changed(state.models, models, answered)):
        was_unreadable = state.live[SEED_ITEM].failed_on_reply  # which no tape shows
        restart = tuple(
            item
            for item, live in state.live.items()
            if was_unreadable or live.item.stage == validation or _has_only_bad_replies(live)
        )
    elif _changed(state.models, models, state.models):
        _refuse(job, _changed(state.models, models, scoring_roles(state, validation)))
        # The others' token limits may be raised. One that has never answered may be replaced,
        # since its name or its settings may have been the fault.
        _refuse(job, _changed(state.models, models, answered & state.usable, MAKE_A_MODEL))
    cap = job.budget.metric_calls
    if cap is not None and cap < state.committed_calls:
        raise ConfigError(
            f"this run has spent or reserved {state.committed_calls} metric calls, and the budget "
            f"is a total over all its resumes. Raise it from {cap}."
        )
    retry = tuple(item for item, live in state.live.items() if live.tape.has_fatal_failure())
    settings = models, job.budget, job.max_threads
    return ev.Resumed(
        *settings, retry, restart, _has_failed(state), _outside(job), job._scoring_version
    )


def _outside(job: Job) -> Outside:
    if not job.budget.caps_usage:
        return Outside()
    return Outside(len(RunInfo.of(job.notes).test), spent_outside(job))


def spent_outside(job: Job) -> Usage:
    """Return what the runs inside a job's folder take of its caps. Any folds bear their part."""
    parts = max(1, len(RunInfo.of(job.notes).folds))
    return sum(map(billed, scorings_in(job.run_dir)), Usage()) * (1 / parts)


def _has_failed(state: State) -> bool:
    return state.stopped is not None and state.stopped.reason == "error"


def _seed_needs_new_replies(state: State, changed_model: str | None) -> bool:
    """Say whether the run failed before it had any scores, and the seed's replies will not do."""
    if (
        not _has_failed(state)
        or state.pool.confirmed
        or (seed := state.live.get(SEED_ITEM)) is None
    ):
        return False
    return bool(changed_model or seed.failed_on_reply or _has_only_bad_replies(seed))


def _has_only_bad_replies(live: Live) -> bool:
    """Say whether all that some model told this item was of no use."""

    def is_bad(call: ev.ModelCalled) -> object:
        return bad_replies.cause_of(call) or bad_replies.lacks_answer(call)

    return bad_replies.first_if_all(live.tape.values(), is_bad) is not None


def scoring_roles(state: State, validation: str) -> set[str]:
    """Return the models that the pool's scores rest on. Inherited scores may rest on any."""
    roles = {role for role, stage, charged in state.answered if charged or stage == validation}
    return roles if roles or state.began.members[0].provisional else set(state.models)


def _models(job: Job) -> Json:
    for role, model in job.models.items():
        # Asking now loads the list of prices off the event loop. A forwarder has each request's
        # price checked instead.
        is_unknown = price_of(model) is None and job.budget.cost is not None
        if is_unknown and not isinstance(connect(model), Forwarder):
            raise ConfigError(
                f"a cost budget needs a price for the {role} model, as in "
                "Model(name, price=(0.15, 0.60))"
            )
        if job.budget.caps_usage:
            _check_that_caps_hold(job.budget, role, model)
    return {role: describe_model(model) for role, model in job.models.items()}


def _check_that_caps_hold(budget: Budget, role: str, model: Model) -> None:
    """Refuse a cap on cost that a model could pass, and warn of such a cap on tokens."""
    if not (why := getattr(connect(model), "passes_caps", "")):
        return
    if budget.cost is not None and (model.price is None or any(model.price)):
        raise ConfigError(
            f"a cap on cost cannot hold for the {role} model, since {why}. If a subscription pays "
            "for it, give it the price 0,0. If you pay by the token, name the provider's API."
        )
    if budget.tokens is not None:
        announce(f"the cap on tokens may be passed by the {role} model, since {why}")


def _changed(
    old: Json, new: Json, roles: Collection[str], settings: Collection[str] = SHAPE_REPLIES
) -> str | None:
    for role in sorted(roles):
        if role not in new:
            return f"it had a {role} model, and now has none"
        for name in settings:
            was, now = old[role].get(name), new[role].get(name)
            if was != now and name == "source":
                return f"the {role} model was {was or 'your code'} and is now {now or 'your code'}"
            if was != now:
                return f"the {role} model's {name} was {was} and is now {now}"
    return None


def _refuse(job: Job, found: str | None, *, earlier: str | None = None) -> None:
    if not found:
        return
    remedy = "Restore that setting, choose a new run folder, or fork the run."
    if earlier:
        remedy += f" Release {earlier} began it; `flashevolve resume` takes it as it was recorded."
    raise ResumeMismatch(f"{job.run_dir or 'the log'} holds a different run: {found}. {remedy}")


# Carrying on a log, which another release may have written


def continued(job: Job, first: ev.Began, last: ev.Began) -> Workflow:
    """Return the workflow with which a job carries on a log, or refuse a different one.

    `first` is the log's first event, and `last` is the same as of its last upgrade.
    """
    if _version(last.release) > _version(ev.RELEASE):
        raise LogTooNew(
            f"release {last.release} wrote this run, and this is {ev.RELEASE}. Upgrade "
            "flashevolve to resume it."
        )
    workflow, given = job.workflow, serialization.describe(job.workflow)
    inputs = ("seed", *workflow.scored_by)
    changed = serialization.difference(last.workflow, given, inputs)
    was_ours = last.workflow["@type"] == given["@type"] or last.workflow["@type"] in CLASSES
    if last.release != ev.RELEASE and is_built_in(workflow) and was_ours:
        # Today's algorithm has today's settings, so only what the scores rest on must agree.
        same = inputs if workflow.scored_by else given.keys() - {"@type"}
        was = {name: each for name, each in last.workflow.items() if name in same}
        _refuse(job, serialization.difference(was, given, inputs), earlier=last.release)
        if changed:
            logger().warning(
                "the run goes on with the settings that it is now given", cause=changed
            )
        return workflow
    lost: list[str] = []
    earlier = first.release if first.release != ev.RELEASE else None
    if changed and earlier and is_built_in(workflow):
        # `resume` upgraded it with the first release's sizes, which today's call works out anew.
        workflow = _with_recorded_numbers(workflow, last.workflow, but=inputs)
        logger().warning("the run keeps the settings that it was upgraded with", cause=changed)
        changed = serialization.difference(last.workflow, serialization.describe(workflow), inputs)
    _refuse(job, changed, earlier=earlier)
    as_logged: Workflow = serialization.as_recorded(workflow, last.workflow, lost)
    if lost:
        logger().warning(
            "this run began before a setting existed, and goes on without it",
            cause=f"fork the run to use {', '.join(lost)}",
        )
    return as_logged


def _with_recorded_numbers(workflow: Workflow, recorded: Json, but: Collection[str]) -> Workflow:
    numbers = {
        field.alias: recorded[field.name]
        for field in attrs.fields(type(workflow))
        if field.name not in but and isinstance(recorded.get(field.name), int | float)
    }
    return attrs.evolve(workflow, **numbers)


def _version(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def upgrade(workflow: Workflow) -> ev.Upgraded:
    return ev.Upgraded(ev.RELEASE, serialization.describe(workflow), is_built_in(workflow))


def warn_of_old_scores(release: str) -> None:
    logger().warning(
        f"release {release} scored this pool, and {ev.RELEASE} goes on from it with today's "
        "algorithm",
        cause="the old scores stand. To score the best again, fork the run with --rescore",
    )


def on_recorded_rows(job: Job, began: ev.Began, *, with_metric: bool) -> Job:
    """Split a job's rows as its log has them, if they are the same rows, and keep its notes.

    A command splits its rows and may guess its metric, and another release did so in its own way.
    """
    workflow: Any = job.workflow
    recorded, given = began.workflow.get("task"), serialization.describe(workflow).get("task")
    then, now = RunInfo.of(began.notes), RunInfo.of(job.notes)
    is_same_command = (then.algorithm, then.command) == (now.algorithm, now.command)
    if not (is_same_command and _has_splits(recorded) and _has_splits(given)):
        return job
    fields = {split: serialization.rebuild(recorded[split]) for split in ("train", "val")}
    old_rows = [*fields["train"], *fields["val"], *then.test]
    if not _are_same_rows(old_rows, [*workflow.task.train, *workflow.task.val, *now.test]):
        return job
    notes, metric = {**job.notes, "test": then.test}, recorded.get("metric")
    if with_metric and metric and given.get("metric") and not any(serialization.code_in(metric)):
        fields["metric"], notes["metric"] = serialization.rebuild(metric), then.metric
    workflow = attrs.evolve(workflow, task=attrs.evolve(workflow.task, **fields))
    return attrs.evolve(job, workflow=workflow, notes=notes)


def _has_splits(task: Json) -> bool:
    return isinstance(task, dict) and task.get("@type") in CLASSES and {"train", "val"} <= {*task}


def _are_same_rows(old: Sequence[Json], new: Sequence[Json]) -> bool:
    """Compare rows in any order, by the fields that the old ones fill, since readers add more."""
    names = sorted({name for row in old for name, value in row.items() if value})

    def identity(row: Json) -> str:
        return json.dumps(plain([row.get(name) or None for name in names]), sort_keys=True)

    return set(map(identity, old)) == set(map(identity, new))


# Scoring recorded replies again


def with_earlier_replies(job: Job, folders: Iterable[Path]) -> Job:
    """Let a job reuse the replies that the runs in these folders had from its models."""
    models = {role: replier(describe_model(model)) for role, model in job.models.items()}
    replies = defaultdict[str, list[ev.ModelCalled]](list)
    for folder in folders:
        with contextlib.suppress(ConfigError, LogError):
            then = state_of(history := History(folder)).models
            # A judge given as a function may be just what has changed.
            roles = {role for role in then if replier(then[role]) == models.get(role)}
            roles -= set() if then.get(JUDGE, {}).get("source") else {JUDGE}
            for call in bad_replies.calls_given_to_stages(history.events()):
                if call.reply and not call.reused and call.request["model"] in roles:
                    replies[request_key(call.request)].append(call)

    def earlier_reply(request: Json) -> ev.ModelCalled | None:
        found = replies.get(request_key(request))
        return found.pop(0) if found else None

    return attrs.evolve(job, earlier_reply=earlier_reply) if replies else job


def request_key(request: Json) -> str:
    return hashlib.blake2b(json.dumps(request, sort_keys=True).encode()).hexdigest()


def by_todays_code(job: Job) -> Job:
    """Set aside the log of an `eval` whose scores may not hold, and use its replies again.

    Any other difference from that log is left for the resume to refuse.
    """
    if (folder := job.run_dir) is None or RunInfo.of(job.notes).command != "eval":
        return job
    if _is_outdated(job, folder):
        beginning(job)  # a job that is refused leaves the folder as it was
        make_private(aside := folder / REPLACED / str(len(scorings_in(folder)) + 1))
        (folder / INDEX_NAME).unlink(missing_ok=True)
        (folder / LOG_NAME).rename(aside / LOG_NAME)
    return with_earlier_replies(job, scorings_in(folder))


def _is_outdated(job: Job, folder: Path) -> bool:
    if (state := state_in(folder)) is None:
        return False
    then, now = state.began.workflow, serialization.describe(job.workflow)
    if History(folder).is_live() or RunInfo.of(state.began.notes).command != "eval":
        return False

    def asked(workflow: Json, models: Json) -> Json:
        inputs = [row.get("input") for row in workflow["task"]["val"]]
        repliers = {role: replier(each) for role, each in models.items() if role != JUDGE}
        return workflow["seed"], workflow["baseline_prompt"], inputs, repliers

    models = {role: describe_model(model) for role, model in job.models.items()}
    is_same_question = asked(then, state.models) == asked(now, models)
    # A user's metric may read files or variables, which no version covers.
    may_differ = state.pool.confirmed and any(serialization.code_in(now))
    return bool(is_same_question and (may_differ or state.scoring_version != version_of(job)))


# Forks


class _CommonFields(TypedDict, total=False):
    """The fields that every workflow has."""

    seed: Artifact
    staleness: StalenessPolicy | None
    control: ControlPolicy | None
    max_live: int
    random_seed: int


def fork(
    source: Folder,
    run_dir: Folder | None,
    *,
    at: int | None = None,
    models: Mapping[str, ModelLike] | None = None,
    budget: Budget | None = None,
    rescore: bool = False,
    job: Job | None = None,
    fields: Mapping[str, Any] | None = None,
    **changes: Unpack[_CommonFields],
) -> Job:
    """Make a job that starts from the scored members of `source` at version `at`, or its last.

    `models` replaces recorded ones by role. `fields` has new values for the workflow's fields, and
    those that every workflow has can be keywords, such as `staleness`.

    The fork keeps the hints that the run had by then, and all its vetoes.

    The budget counts from zero. A change that the scores rest on is refused, unless `rescore` is
    set: the fork then starts from the best artifact alone, as its seed. Another `seed` does the
    same, from that seed. `job` replaces the recorded one, for a run whose code or models cannot be
    loaded from its log.
    """
    fields = {**(fields or {}), **changes}
    job = job or Job.load(source, models=models)
    history = History(source)
    pool, steering = pool_to_fork(history, at), EarlierSteering.of(history, at)
    rescore = rescore or as_artifact(fields.get("seed", job.workflow.seed)) != job.workflow.seed
    if not pool.confirmed and "seed" not in fields:
        raise ConfigError(f"at version {pool.version} nothing was fully scored; fork a later one")
    if rescore := rescore or not pool.confirmed:
        workflow = _with_changes(job.workflow, {"seed": pool.best.artifact, **fields})
    else:
        workflow = _with_changes(job.workflow, fields)
    if (steering or workflow.seed != job.workflow.seed) and RunInfo.of(job.notes).folds:
        # The steering or the new seed may have been written from every fold, so none can judge it.
        job = attrs.evolve(job, notes={**job.notes, "folds": []})
    forked = attrs.evolve(
        job,
        workflow=workflow,
        models={**job.models, **(models or {})},
        budget=job.budget if budget is None else budget,
        run_dir=run_dir,
        inherited=None if rescore else _inheritance(history, pool, job.workflow),
        steering=steering,
    )
    if forked.run_dir is not None and (forked.run_dir / LOG_NAME).exists():
        raise ConfigError(f"{run_dir} already holds a run. Resume it, or fork to a new folder.")
    refuse_other_scoring(forked)
    if not rescore and (state := state_of(history)).scoring_version:
        # A workflow that does not say what its scores rest on may change any field.
        version = version_of(forked if workflow.scored_by else job)
        if state.scores_outdated or state.scoring_version != version:
            raise ConfigError(
                "the scoring code has changed since the pool was scored. Add --rescore (in "
                "Python, rescore=True)."
            )
    if not rescore and is_built_in(workflow) and (release := history.result(at).release) != RELEASE:
        warn_of_old_scores(release)
    return forked


def pool_to_fork(history: History, at: int | None) -> Pool:
    """Return the pool at a version, without the members that a later veto has withdrawn."""
    pool, withdrawn = history.result(at).pool, state_of(history).withdrawn
    members = tuple(member for member in pool.members if member.serial not in withdrawn)
    best = None if pool.named_best in withdrawn else pool.named_best
    return attrs.evolve(pool, members=members, named_best=best)


def _with_changes(workflow: Workflow, changes: Mapping[str, Any]) -> Workflow:
    fields = [field.alias for field in attrs.fields(type(workflow))]
    if unknown := [name for name in changes if name not in fields]:
        raise ConfigError(f"the workflow has no field {unknown[0]}; it has {', '.join(fields)}")
    return attrs.evolve(workflow, **changes)


def _inheritance(history: History, pool: Pool, workflow: Workflow) -> Inheritance:
    state = state_of(history)
    roles = scoring_roles(state, workflow.stages()[-1].name)
    return Inheritance(
        members=pool.scored().members,
        fields={name: state.began.workflow.get(name) for name in workflow.scored_by},
        models={role: state.models[role] for role in roles},
        named_best=pool.named_best,
    )


def refuse_other_scoring(job: Job) -> None:
    """Refuse a fork that would not score as the run that it inherits from did."""
    if (inherited := job._inherited) is None:
        return
    models = {role: describe_model(model) for role, model in job.models.items()}
    found = serialization.difference(inherited.fields, serialization.describe(job.workflow))
    if found := found or _changed(inherited.models, models, inherited.models):
        raise ConfigError(
            f"the pool's scores would not hold in this fork: {found}. To start from its best "
            "artifact and score that again, add --rescore (in Python, rescore=True)."
        )

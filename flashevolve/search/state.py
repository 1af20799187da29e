"""Holds the search's settings, and folds a run's events into its state.

The *head* is the candidate that new edits build on. It moves to each candidate that passes its
trial on the training rows, and moves back if validation shows that an ancestor was better.
An *attempt* is a set of edits that wait to be tried together, on whatever the head is by then.

A veto rules out every candidate that holds the edit or was built on one that does. The head moves
back to before the edit, and the other edits that it loses are tried again from there.
"""

from __future__ import annotations

import collections
import functools
import json
import random
from collections.abc import Callable, Iterable, Sequence

import attrs

from flashevolve import events as ev
from flashevolve.budget import whole
from flashevolve.errors import ConfigError
from flashevolve.history.edits import edits_of
from flashevolve.items import Item
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.metrics.goal import Details, Goal
from flashevolve.policies import Reflective
from flashevolve.pool import Artifact, Member, Pool, Scores
from flashevolve.rows.prompt_files import ExampleForm
from flashevolve.rows.row import EXAMPLES, examples_in
from flashevolve.scoring.scorecard import Scorecard, goal_of
from flashevolve.search.constants import CLEAR, MOST_FAILURES, NOISE
from flashevolve.search.edits import Edit, Veto, apply
from flashevolve.search.evidence import Comparison, changes, choose_winner, is_beaten
from flashevolve.search.worked_examples import ExampleRows
from flashevolve.tasks.guards import broken_template, too_long
from flashevolve.tasks.task import PromptTask, Split, Task, Trace
from flashevolve.values import Json, at_least
from flashevolve.workflow import StalenessPolicy, Workflow

_REFLECTIVE: StalenessPolicy | None = Reflective()
VETOED = "it makes a change that was vetoed"

_REMEMBERED = 12  # notes on failed edits, which each reflection is shown


def _check_hint(_: object, __: object, hint: str | None) -> None:
    if not isinstance(hint, str | None):
        raise ConfigError(f"hint must be text, such as 'Keep it formal.', got {hint!r}")


@attrs.frozen(kw_only=True)
class SearchConfig(Workflow):
    """The fields of `EditSearch`.

    A reflection is shown up to `minibatch` failed examples, and is told the `hint`. No candidate
    has more than `max_prompt_tokens`. The components named in `whole`, such as code, are not prose,
    so a rewrite replaces them whole. `check(component, text)` is a pure value that gives a reason
    against a text, or None. With `compact`, the reflection model is tiny, and writes one sentence.

    A candidate may show up to `examples` training rows, in the `example_form` that the seed's file
    allows. With `examples_only`, no model reflects.
    """

    task: Task
    staleness: StalenessPolicy | None = attrs.field(
        default=_REFLECTIVE, validator=attrs.fields(Workflow).staleness.validator
    )
    max_live: int = attrs.field(default=64, validator=whole)
    minibatch: int = attrs.field(default=MOST_FAILURES, validator=whole)
    perfect_score: float = 1.0
    hint: str | None = attrs.field(default=None, validator=_check_hint)
    max_prompt_tokens: int | None = attrs.field(default=None, validator=whole)
    whole: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    check: Callable[[str, str], str | None] | None = None
    compact: bool = False
    examples: int = attrs.field(default=0, validator=at_least(0))
    examples_only: bool = False
    example_form: ExampleForm = "turns"

    def check_examples(self) -> None:
        """Raise `ConfigError` if worked examples are asked for, and none could be shown."""
        if self.examples_only and not self.examples:
            raise ConfigError("say how many examples to try, with --examples N or examples=N")
        if self.examples_only and self.hint:
            raise ConfigError("a hint is for reflections, and examples alone use none. Drop one.")
        if self.examples and not isinstance(self.task, PromptTask):
            raise ConfigError("examples needs task_lm, since an adapter writes its own requests")
        examples_in(self.seed)
        if self.examples:
            self.example_rows.check()

    @functools.cached_property
    def example_rows(self) -> ExampleRows:
        return ExampleRows(self.task, self.seed, self.example_form)

    def evidence_rows(self, artifact: Artifact, split: Split, rows: Iterable[int]) -> list[int]:
        """Return the rows that may score a candidate, which are those that it does not show."""
        may_show = isinstance(self.task, PromptTask) and (self.examples or EXAMPLES in artifact)
        return self.example_rows.unshown(artifact, split, rows) if may_show else list(rows)

    @functools.cached_property
    def editable(self) -> list[str]:
        """The components that a reflection may edit."""
        return [name for name in self.seed if name != EXAMPLES]

    @functools.cached_property
    def shares_rows(self) -> bool:
        """Whether the training rows are also the validation rows."""
        return self.task.train == self.task.val

    @functools.cached_property
    def training_order(self) -> list[int]:
        """The order in which training rows come into use."""
        size = len(self.task.train)
        return random.Random(self.random_seed).sample(range(size), size)

    @functools.cached_property
    def whole_components(self) -> tuple[str, ...]:
        return tuple(
            name for name, text in self.seed.items() if name in self.whole or _is_json(text)
        )

    @functools.cached_property
    def goal(self) -> Goal:
        return goal_of(self.task)

    def compared(self, candidate: Candidate, reference: Candidate) -> Comparison:
        """Compare two candidates by the goal, on the training rows that both have met."""
        return Comparison.of(changes(self.goal, candidate, reference, "train"))

    def nearer_floors(self, candidate: Candidate, reference: Candidate) -> float:
        """Return how much less a candidate falls short of the floors, on the training rows."""
        new, old = candidate.details["train"], reference.details["train"]
        after = {row: new.get(row, detail) for row, detail in old.items()}
        return self.goal.shortfall(old) - self.goal.shortfall(after)

    def is_failure(self, trace: Trace) -> bool:
        if self.goal.unmet_by(trace.get("objectives", {})):
            return True
        # A score above the perfect one shows that the metric has another scale.
        return trace["score"] != self.perfect_score and "refused" not in trace

    def excess(self, artifact: Artifact) -> str | None:
        """Say by how much an artifact is over the size cap, if it is."""
        return too_long("\n\n".join(artifact.values()), self.max_prompt_tokens)

    def objection(self, artifact: Artifact, component: str) -> str | None:
        """Say why an artifact may not be run with its new text for a component, if it may not."""
        if component == EXAMPLES:
            return self.excess(artifact)
        text, seed = artifact[component], self.seed[component]
        if not text.strip() and seed.strip():
            return "it leaves the text empty"
        broken = None if component in self.whole else broken_template(seed, text, component)
        return broken or (self.check and self.check(component, text)) or self.excess(artifact)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


@attrs.frozen(kw_only=True)
class Candidate:
    """An artifact that has been run, with the ids of the edits that it holds.

    It has `met` some training rows, and has a score for those that got a verdict.
    `examples` are its runs that a reflection may be shown. `serial` names it in the pool.
    `details` are what its rows add to the metric's named scores.
    """

    artifact: Artifact
    parent: int | None = None
    edits: tuple[int, ...] = ()
    met: tuple[int, ...] = ()
    train: dict[int, float] = attrs.Factory(dict)
    val: dict[int, float] = attrs.Factory(dict)
    examples: dict[int, Trace] = attrs.Factory(dict)
    details: dict[Split, Details] = attrs.Factory(lambda: {"train": {}, "val": {}})
    serial: int | None = None
    has_passed: bool = False  # its trial
    shows_noise: bool = False  # its trial ran in full, and is part of `Search.trials`
    is_vetoed: bool = False


@attrs.frozen(kw_only=True)
class Attempt:
    """Edits to try together, or with `undo`, one to take out again.

    `sources` are the proposals that a model merged into these edits, and `origin` is the item that
    proposed them. An `urgent` attempt is tried before the next round of reflections, and others
    only before the search gives up. `splits` counts the failed attempts that this one is a part of.
    """

    edits: tuple[int, ...] = attrs.field(converter=tuple[int, ...])
    origin: int = 0
    sources: tuple[Attempt, ...] = ()
    undo: bool = False
    afresh: bool = False
    urgent: bool = False
    splits: int = 0

    @classmethod
    def from_json(cls, fields: Json) -> Attempt:
        return cls(**{**fields, "sources": tuple(map(cls.from_json, fields["sources"]))})


@attrs.frozen(kw_only=True)
class Trial:
    """An attempt under way. `candidate` is None if none of its edits could be applied.

    `refused` says why, for each that could not. The `rows` are run in this order.
    """

    item: int
    attempt: Attempt
    parent: int
    candidate: int | None
    applied: tuple[int, ...]
    refused: dict[int, str]
    rows: tuple[int, ...]


@attrs.frozen(kw_only=True)
class Search:
    """The state. Candidates are named by their index, and the first is the seed.

    `rows` are the training rows in use. `trials` sums the comparisons of all finished trials, and
    `records` has what the last said of each edit. `fruitless` counts the rounds since a gain, and
    `is_round_open` says that no trial has ended since the last round began. `example_sets` are the
    edits that show worked examples, and `misses` counts the sets drawn since one was kept.
    """

    candidates: tuple[Candidate, ...]
    head: int = 0
    winner: int = 0
    rows: tuple[int, ...] = ()
    first_id: int = 1
    edits: dict[int, Edit] = attrs.Factory(dict)
    records: dict[int, Json] = attrs.Factory(dict)
    applied_with: dict[int, int] = attrs.Factory(dict)  # how many edits each one's last trial held
    queued: dict[int, Attempt] = attrs.Factory(dict)  # by item
    backlog: tuple[Attempt, ...] = ()
    trial: Trial | None = None
    trials: Comparison = attrs.Factory(Comparison)
    has_failed: bool = False  # the last trial
    pace: float = 0.0  # what each reflection added to the last trial's total, if it clearly gained
    round: int = 0
    round_size: int = 0
    is_round_open: bool = False
    fruitless: int = 0
    reflections: int = 0
    replies: int = 0
    shown: dict[tuple[str, int], int] = attrs.Factory(dict)  # by component and row
    notes: tuple[str, ...] = ()
    last_fault: str = ""
    limit: int | None = None  # the size of request that the server was found to take
    undone: tuple[int, ...] = ()  # edits that a trial has left out
    undo_calls: int = 0
    has_restarted: bool = False
    example_sets: tuple[int, ...] = ()
    misses: int = 0
    vetoes: tuple[Veto, ...] = ()
    merged: dict[int, tuple[int, ...]] = attrs.Factory(dict)  # the edits that each went into
    spoiled: tuple[int, ...] = ()  # merged from an edit that was vetoed meanwhile
    restored: tuple[int, ...] = ()  # lost to a veto on another

    def is_vetoed(self, edit: Edit) -> bool:
        return edit.id in self.spoiled or any(veto.covers(edit) for veto in self.vetoes)

    def lineage(self, index: int | None) -> list[int]:
        """List a candidate and its ancestors, the newest first."""
        found = []
        while index is not None:
            found.append(index)
            index = self.candidates[index].parent
        return found

    def is_examples(self, attempt: Attempt) -> bool:
        return any(id in self.example_sets for id in attempt.edits)

    def index_of(self, artifact: Artifact | None) -> int | None:
        found = (n for n, each in enumerate(self.candidates) if each.artifact == artifact)
        return max(found, default=None)

    def is_untried(self, artifact: Artifact) -> bool:
        """Say whether an artifact needs a trial. To have lost to a vetoed one does not count."""
        if (index := self.index_of(artifact)) is None:
            return True
        met = self.candidates[index]
        is_open = met.serial is None and not (met.is_vetoed or met.has_passed)
        return is_open and self.candidates[met.parent or 0].is_vetoed

    def validated(self, index: int, scores: Scores, details: Details) -> Search:
        both = self.candidates[index].details | {"val": details}
        return self.changing(index, val=scores, details=both)

    def changing(self, index: int, **fields: Json) -> Search:
        changed = list(self.candidates)
        changed[index] = attrs.evolve(changed[index], **fields)
        return attrs.evolve(self, candidates=tuple(changed))


def initial(pool: Pool) -> Search:
    """Start from the pool's best. A fork's member brings the ids of its edits."""
    best = pool.best
    held = _kept_by(best)
    seed = Candidate(artifact=best.artifact, edits=held, serial=best.serial)
    used = (id for member in pool.members for id in _kept_by(member))
    sets = tuple(record.id for record in edits_of(best) if record.component == EXAMPLES)
    search = Search(candidates=(seed,), first_id=max(used, default=0) + 1, example_sets=sets)
    return search if best.provisional else _with_scores_of(best, search, 0)


def _with_scores_of(member: Member, search: Search, index: int) -> Search:
    return search.validated(index, member.scores, Scorecard.of(member).details)


def _kept_by(member: Member) -> tuple[int, ...]:
    return tuple(record.id for record in edits_of(member))


def compose(
    config: SearchConfig, artifact: Artifact, edits: Sequence[Edit]
) -> tuple[Artifact, dict[int, str]]:
    """Apply as many of the edits as may go together, and say why each other one may not."""

    def applied(chosen: Sequence[Edit]) -> Artifact | str:
        result = dict(artifact)
        for name in (names := dict.fromkeys(edit.component for edit in chosen)):
            own = [edit for edit in chosen if edit.component == name]
            text = apply(artifact.get(name, ""), own)
            if text is None:
                return "the text that it changes has been changed by another edit"
            result[name] = text
        if objection := next(filter(None, (config.objection(result, x) for x in names)), None):
            return objection
        if EXAMPLES not in result:
            return result
        result = config.example_rows.following(artifact, result)
        return config.excess(result) or result

    # A set that fails is tried in halves, since each try reads the whole text.
    result, chosen, refused, untried = artifact, list[Edit](), {}, [edits]
    while untried:
        part = untried.pop()
        if not isinstance(outcome := applied([*chosen, *part]), str):
            result, chosen = outcome, [*chosen, *part]
        elif middle := len(part) // 2:
            untried += [part[middle:], part[:middle]]
        else:
            refused[part[0].id] = outcome
    return result, refused


def winner_of(config: SearchConfig, search: Search, goal: Goal | None = None) -> int:
    candidates, goal = search.candidates, goal or config.goal
    validated = [n for n, each in enumerate(candidates) if each.val and not each.is_vetoed]
    if config.excess(candidates[0].artifact):  # any candidate within the cap is better
        validated = [n for n in validated if n]
    elif not candidates[0].val:
        return 0
    short = {n: goal.shortfall(candidates[n].details["val"]) for n in validated}
    # Any candidate that meets the floors is better than one that does not.
    seed = next((n for n in validated if not short[n]), next(iter(validated), None))
    if seed is None:
        return 0
    families = collections.defaultdict[int, list[Candidate]](list)
    for index, candidate in enumerate(candidates):
        for ancestor in search.lineage(index)[:-1]:
            if not (candidate.is_vetoed or candidates[ancestor].is_vetoed):
                families[ancestor].append(candidate)
    rivals = [each for n, each in families.items() if n != seed and short.get(n, 0) <= short[seed]]
    best = choose_winner(
        goal, candidates[seed], rivals, search.trials, shares_rows=config.shares_rows
    )
    return next(n for n, each in enumerate(candidates) if each is best)


# The fold


def reduce(config: SearchConfig, search: Search, event: ev.Event) -> Search:
    match event:
        case ev.Queued(item=item):
            return _queued(config, search, item)
        case ev.Started(stage="trial") if not (search.trial and search.trial.item == event.item):
            return _begin_trial(config, search, event.item, event.cost)
        case ev.Finished(stage="diagnose"):
            return with_runs(search, event.data["candidate"], event.data)
        case ev.Finished(stage="propose" | "repair"):
            return _reflected(search, event.work[0].data if event.work else event.data, event.stage)
        case ev.Finished(stage="trial"):
            return _end_trial(config, search, event.amend.change if event.amend else event.data)
        case ev.Amended() if (index := search.index_of(event.member.artifact)) is not None:
            return search.changing(index, serial=event.member.serial)
        case ev.Sent() if event.work.stage == "diagnose":
            return with_runs(search, event.work.data["candidate"], event.work.data)
        case ev.Committed() if (index := search.index_of(event.member.artifact)) is not None:
            search = search.changing(index, serial=event.member.serial)
            return _ranked(config, _with_scores_of(event.member, search, index))
        case ev.Resumed(after_error=True):  # the rounds that failed say nothing of the prompt
            return attrs.evolve(search, fruitless=0)
        case ev.Hinted():  # nor do those before a hint say what it will bring
            return attrs.evolve(search, fruitless=0)
        case ev.Vetoed():
            return _vetoed(config, search, search.edits[event.edit])
        case ev.Dropped():
            trial = None if search.trial and search.trial.item == event.item else search.trial
            return attrs.evolve(search, trial=trial, queued=_without(search.queued, event.item))
    return search


def with_runs(search: Search, index: int, data: Json) -> Search:
    """Add a report of runs on training rows to a candidate."""
    candidate = search.candidates[index]
    examples = {trace["row"]: trace for trace in data["examples"]}
    details = {**candidate.details["train"], **dict(data.get("details", ()))}
    return search.changing(
        index,
        met=(*candidate.met, *data["met"]),
        train=candidate.train | dict(data["scores"]),
        examples=candidate.examples | examples,
        details=candidate.details | {"train": details},
    )


def _without(queued: dict[int, Attempt], *items: int) -> dict[int, Attempt]:
    return {item: attempt for item, attempt in queued.items() if item not in items}


def _queued(config: SearchConfig, search: Search, item: Item) -> Search:
    if item.id == SEED_ITEM or item.stage == "validate":
        return search
    if item.sources:
        return attrs.evolve(search, queued=_without(search.queued, *(x.id for x in item.sources)))
    if item.stage == "diagnose":
        rows = dict.fromkeys([*search.rows, *item.data.get("in_use", ())])
        return attrs.evolve(search, rows=tuple(rows))
    if item.stage == "propose":
        search = _restarted(search) if item.data["afresh"] else search
        keys = [(item.data["component"], row) for row in item.data["failed"]]
        is_new = item.data["round"] > search.round
        return attrs.evolve(
            search,
            round=item.data["round"],
            round_size=1 if is_new else search.round_size + 1,
            is_round_open=True,
            fruitless=search.fruitless + is_new,
            reflections=search.reflections + 1,
            shown=search.shown | {key: search.shown.get(key, 0) + 1 for key in keys},
        )
    attempt = Attempt.from_json(item.data["attempt"])
    if "examples" in item.data:
        edit = Edit.from_json(item.data["examples"])
        search = attrs.evolve(
            search,
            edits=search.edits | {edit.id: edit},
            example_sets=(*search.example_sets, edit.id),
            misses=search.misses + (not attempt.splits),
        )
    return attrs.evolve(
        search,
        queued=search.queued | {item.id: attempt},
        backlog=tuple(each for each in search.backlog if each != attempt),
        undone=search.undone + attempt.edits if attempt.undo else search.undone,
    )


def _restarted(search: Search) -> Search:
    """Go back to the seed, and tell the reflections what the first approach was."""
    held = (search.edits.get(id) for id in search.candidates[search.head].edits)
    summaries = "; ".join(edit.summary for edit in held if edit and edit.summary)
    notes = (f"An approach that stopped gaining: {summaries}",) if summaries else search.notes
    return attrs.evolve(
        search, head=0, fruitless=0, misses=0, backlog=(), shown={}, notes=notes, has_restarted=True
    )


def _reflected(search: Search, data: Json, stage: str) -> Search:
    edits = {each["id"]: Edit.from_json(each) for each in data["proposed"]}
    notes = [f"An edit was refused: {fault}." for fault in data["faults"]]
    search = _merged(search, data) if stage == "repair" and edits else search
    return attrs.evolve(
        search,
        edits=search.edits | edits,
        backlog=(*search.backlog, *map(Attempt.from_json, data["later"])),
        notes=_noting(search, notes),
        last_fault=next(reversed(data["faults"]), search.last_fault),
        limit=data["limit"],
        replies=search.replies + 1,
    )


def _merged(search: Search, data: Json) -> Search:
    """Note what a repair merged. If some was vetoed meanwhile, its proposals go on apart."""
    new = tuple(each["id"] for each in data["proposed"])
    old = [each["id"] for each in data["edits"] if each["status"] == "dropped"]
    search = attrs.evolve(search, merged=search.merged | dict.fromkeys(old, new))
    if not any(search.is_vetoed(search.edits[id]) for id in old):
        return search
    sources = Attempt.from_json(data["attempt"]).sources
    again = tuple(attrs.evolve(each, urgent=True) for each in sources)
    return attrs.evolve(search, spoiled=search.spoiled + new, backlog=search.backlog + again)


def _noting(search: Search, notes: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*search.notes, *notes]))[-_REMEMBERED:]


def _begin_trial(config: SearchConfig, search: Search, item: int, calls: int) -> Search:
    attempt, head = search.queued[item], search.candidates[search.head]
    edits = [search.edits[id] for id in attempt.edits if (id in head.edits) == attempt.undo]
    if attempt.undo:
        edits = [edit.reversed() for edit in edits]
    repeats = {edit.id: "the prompt already says it" for edit in _repeats(search, edits)}
    repeats |= {edit.id: VETOED for edit in edits if search.is_vetoed(edit)}
    artifact, refused = compose(config, head.artifact, [x for x in edits if x.id not in repeats])
    for edit in (x for x in edits if x.id in refused and x.id in search.restored):
        artifact, still = compose(config, artifact, [edit])  # it may build on the others
        refused = {id: why for id, why in refused.items() if id != edit.id} | still
    refused |= repeats
    applied = tuple(edit.id for edit in edits if edit.id not in refused)
    candidate, candidates = None, search.candidates
    if search.is_untried(artifact):
        held = [x for x in head.edits if x not in applied and _is_in(artifact, search.edits.get(x))]
        if search.is_examples(attempt):  # one set takes the place of another
            held = [id for id in held if id not in search.example_sets]
        ids = tuple(held) if attempt.undo else (*held, *applied)
        candidate = len(candidates)
        candidates += (Candidate(artifact=artifact, parent=search.head, edits=ids),)
    else:
        refused |= dict.fromkeys(applied, "the prompt that it gives has been tried already")
    trial = Trial(
        item=item,
        attempt=attempt,
        parent=search.head,
        candidate=candidate,
        applied=() if candidate is None else applied,
        refused=refused,
        rows=search.rows[:calls],
    )
    queued = _without(search.queued, item)
    return attrs.evolve(search, candidates=candidates, trial=trial, queued=queued)


def _is_in(artifact: Artifact, edit: Edit | None) -> bool:
    """Say whether any of an edit's text has outlived the later ones."""
    if edit is None or not edit.added or edit.kind == "examples":
        return True
    return any(line in artifact[edit.component] for line in edit.added.splitlines() if line.strip())


def _repeats(search: Search, edits: Sequence[Edit]) -> list[Edit]:
    """Return the edits that only add lines which an earlier edit has added."""
    held = (search.edits.get(id) for id in search.candidates[search.head].edits)
    lines = {(x.component, line.strip()) for x in held if x for line in x.added.splitlines()}
    found = []
    for edit in edits:
        added = {(edit.component, line.strip()) for line in edit.added.splitlines()}
        if added and not edit.removed and added <= lines and edit.kind != "examples":
            found.append(edit)
        lines |= added
    return found


def _end_trial(config: SearchConfig, search: Search, data: Json) -> Search:
    trial = search.trial
    assert trial is not None
    search = attrs.evolve(search, trial=None, is_round_open=False)
    if trial.candidate is None or search.candidates[trial.candidate].is_vetoed:
        return search
    attempt, search = trial.attempt, with_runs(search, trial.candidate, data)
    parent = search.candidates[trial.parent]
    result = config.compared(search.candidates[trial.candidate], parent)
    lead = result.lead(search.trials)
    if attempt.undo:
        search = attrs.evolve(search, undo_calls=search.undo_calls + len(data["met"]))
    else:
        is_whole = len(data["met"]) == len(trial.rows)
        trials = search.trials + result if is_whole else search.trials
        search = search.changing(trial.candidate, shows_noise=is_whole)
        records = search.records | {each["id"]: each for each in data["edits"]}
        sizes = dict.fromkeys(trial.refused, 0) | dict.fromkeys(trial.applied, len(trial.applied))
        search = attrs.evolve(
            search, records=records, applied_with=search.applied_with | sizes, trials=trials
        )
    pace = result.total / max(1, search.round_size) if lead > CLEAR else 0.0
    if not search.is_examples(attempt):
        search = attrs.evolve(search, has_failed=not data["passed"], pace=pace)
    elif data["passed"] and not (attempt.splits or attempt.undo):
        search = attrs.evolve(search, misses=0)
    if data["passed"]:
        # Edits from other proposals may now repeat what the head says.
        backlog = [x for x in search.backlog if x.origin == attempt.origin or not x.splits]
        fruitless = 0 if lead > NOISE else search.fruitless
        search = attrs.evolve(
            search.changing(trial.candidate, has_passed=True),
            head=trial.candidate,
            backlog=tuple(backlog),
            fruitless=fruitless,
        )
    elif not (attempt.undo or search.is_examples(attempt)):
        # A part may do well if the whole mended most of what failed, or broke most of the rest.
        failures = sum(config.perfect_score != score for score in parent.train.values())
        is_mixed = 2 * result.better > failures or 2 * result.worse > result.rows - failures
        parts = _parts(trial, urgent=not attempt.splits and is_mixed)
        summaries = [search.edits[id].summary for id in trial.applied]
        outcome = f"fixed {result.better} examples and broke {result.worse}"
        if config.nearer_floors(search.candidates[trial.candidate], parent) < 0:
            outcome += ", took a score below what is required"
        note = f"This was tried, {outcome}, and was dropped: {'; '.join(filter(None, summaries))}"
        notes = _noting(search, [note] if any(summaries) else [])
        search = attrs.evolve(search, backlog=search.backlog + parts, notes=notes)
    return _ranked(config, search)


def _parts(trial: Trial, *, urgent: bool) -> tuple[Attempt, ...]:
    """Split a failed attempt into halves, and into the proposals that it was merged from."""
    attempt, middle = trial.attempt, len(trial.applied) // 2
    halves = (trial.applied[:middle], trial.applied[middle:]) if middle else ()
    parts = [Attempt(edits=half, origin=attempt.origin, urgent=urgent) for half in halves]
    parts += [attrs.evolve(each, urgent=urgent and not halves) for each in attempt.sources]
    return tuple(attrs.evolve(each, splits=attempt.splits + 1) for each in parts)


def _ranked(config: SearchConfig, search: Search) -> Search:
    """Choose the winner. If an ancestor beats the head's last validated one, go back to it."""
    winner, head, candidates = winner_of(config, search), search.head, search.candidates
    lineage = [n for n in search.lineage(head) if not candidates[n].is_vetoed]
    lineage = [n for n in lineage if not config.excess(candidates[n].artifact)]
    checked, *earlier = [n for n in lineage if candidates[n].val] or [0]
    last = candidates[checked]
    rivals = (n for n in earlier if is_beaten(config.goal, last, candidates[n], search.trials))
    # A head that has clearly gained since then must be judged by its own validation.
    if config.compared(candidates[head], last).lead(search.trials) <= NOISE:
        head = next(rivals, head)
    # Only a candidate that could be the head again needs its examples.
    needed = {*(n for n in lineage if n >= checked), 0, search.trial and search.trial.parent}
    candidates = tuple(
        attrs.evolve(x, examples={}) if x.examples and n not in needed and not x.val else x
        for n, x in enumerate(candidates)
    )
    fruitless = 0 if winner > search.winner and not search.undo_calls else search.fruitless
    return attrs.evolve(
        search, winner=winner, head=head, fruitless=fruitless, candidates=candidates
    )


# Vetoes


def refusal_of_veto(search: Search, id: int) -> str | None:
    """Say why a veto on the edit with this id could not be kept, if it could not."""
    if id in search.candidates[0].edits:
        return f"edit {id} is part of what this run started from. Take it out, and start a new run"
    if (edit := search.edits.get(id)) is None:
        return f"no edit {id} has been tried or waits for a trial; `flashevolve show` lists them"
    successors = search.merged.get(id, ())
    veto = Veto.on(edit, search.candidates[0].artifact.values())
    if (
        not successors
        or search.is_vetoed(edit)
        or any(veto.covers(search.edits[x]) for x in successors)
    ):
        return None
    sets = [each.edits for each in (*search.backlog, *search.queued.values())]
    if any(id in edits for edits in (*sets, *(each.edits for each in search.candidates))):
        return None
    return (
        f"the model has merged edit {id} with others, in new words. Veto whichever of these says "
        f"the same: {', '.join(map(str, successors))}"
    )


def _vetoed(config: SearchConfig, search: Search, edit: Edit) -> Search:
    veto = Veto.on(edit, search.candidates[0].artifact.values())
    covered = {id for id, each in search.edits.items() if veto.covers(each)}
    holders = _holders(search, veto, covered)
    candidates = tuple(
        attrs.evolve(each, is_vetoed=True) if index in holders else each
        for index, each in enumerate(search.candidates)
    )
    # A reflection needs the head's examples, which few of its ancestors still have.
    sound = (n for n in search.lineage(search.head) if not candidates[n].is_vetoed)
    head = next(
        n for n in sound if n in (0, search.head) or candidates[n].val or candidates[n].examples
    )
    lost = [id for id in candidates[search.head].edits if id not in candidates[head].edits]
    trial = search.trial
    in_trial = (
        trial.applied if trial and trial.candidate in holders and not trial.attempt.undo else ()
    )
    sets = [[id for id in each if id not in covered] for each in (lost, in_trial)]
    search = attrs.evolve(
        search,
        candidates=candidates,
        head=head,
        vetoes=(*search.vetoes, veto),
        backlog=(*(Attempt(edits=each, urgent=True) for each in sets if each), *search.backlog),
        restored=(*search.restored, *lost),
        fruitless=search.fruitless if head == search.head else 0,
    )
    return attrs.evolve(search, winner=winner_of(config, search))


def _holders(search: Search, veto: Veto, covered: set[int]) -> set[int]:
    """Return the candidates that have a vetoed edit, or what later edits have made of it."""
    found = set[int]()
    for index, candidate in enumerate(search.candidates):
        if candidate.parent is None:
            continue
        parent = search.candidates[candidate.parent]
        held, before = set(candidate.edits), set(parent.edits)
        is_undone = held < before and bool(before & covered)
        # One set of examples takes the place of another, and keeps nothing of it.
        inherits = candidate.parent in found and not is_undone and veto.edit.kind != "examples"
        sound = search.candidates[0] if candidate.parent in found else parent
        if inherits or held & covered or veto.is_in(_new_lines(candidate.artifact, sound.artifact)):
            found.add(index)
    return found


def _new_lines(artifact: Artifact, earlier: Artifact) -> str:
    known = {line for text in earlier.values() for line in text.split("\n")}
    return "\n".join(x for text in artifact.values() for x in text.split("\n") if x not in known)

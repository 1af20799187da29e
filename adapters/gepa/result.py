"""Shows the pool as the gepa package sees it, and defines the result of `optimize` from that."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from html import escape
from typing import Any, NamedTuple, NoReturn, TypeVar

import attrs

from flashevolve._util.text import visible
from flashevolve.errors import ConfigError
from flashevolve.history.edits import edits_of
from flashevolve.pool import Member, Pool
from flashevolve.result import Result
from flashevolve.values import plain

V = TypeVar("V")

FRONTIERS = ("instance", "objective", "hybrid", "cartesian")


class _Tops(NamedTuple):
    top: dict[Any, float]
    holders: dict[Any, set[int]]


class PoolView:
    """Numbers the fully scored members in the order that they were scored, from the seed's 0."""

    def __init__(self, pool: Pool, ids: Sequence[Hashable], frontier_type: str) -> None:
        # The first members are the seed, or those of a fork, whose calls were another run's.
        own = pool.changes[0].member.serial if pool.changes else math.inf
        later = (member for member in pool.confirmed if member.serial >= own)
        self.members = [member for member in pool.members if member.serial < own]
        self.members += sorted(later, key=lambda member: member.calls_before)
        self.index = {member.serial: index for index, member in enumerate(self.members)}
        self.frontier_type = frontier_type
        self.list_of_named_predictors = list(self.members[0].artifact)
        self.num_full_ds_evals = len(pool.confirmed)
        self._pool, self._ids = pool, ids

    @property
    def best_idx(self) -> int:
        """Return the member that the run names as its best, which may not have the top mean."""
        return self.index[self._pool.best.serial]

    @property
    def lessons(self) -> list[dict[str, Any]]:
        """Return the best member's edits. No gain is measured for any one of them."""
        return [
            {"component": each.component, "text": each.added or each.summary} | _NO_FIGURES
            for each in edits_of(self._pool.best)
        ]

    def scored(self, serials: Iterable[int]) -> list[int]:
        """Turn serials into indices. A provisional or retracted member gives way to its parents."""
        found = (
            [self.index[serial]]
            if serial in self.index
            else self.scored(self._pool[serial].parents)
            for serial in serials
        )
        return list(dict.fromkeys(index for indices in found for index in indices))

    @cached_property
    def program_candidates(self) -> list[dict[str, str]]:
        return [dict(member.artifact) for member in self.members]

    @cached_property
    def parent_program_for_candidate(self) -> list[list[int | None]]:
        return [[*self.scored(member.parents)] or [None] for member in self.members]

    @cached_property
    def program_full_scores_val_set(self) -> list[float]:
        return [math.nan if member.provisional else member.mean for member in self.members]

    @property
    def per_program_tracked_scores(self) -> list[float]:
        return self.program_full_scores_val_set

    @cached_property
    def prog_candidate_val_subscores(self) -> list[dict[Any, float]]:
        return [by_id(member.scores, self._ids) for member in self.members]

    @cached_property
    def prog_candidate_objective_scores(self) -> list[dict[str, float]]:
        return [_means(scores for _, scores in _objectives(member)) for member in self.members]

    @cached_property
    def num_metric_calls_by_discovery(self) -> list[int]:
        return [0, *(max(0, m.calls_before - len(m.scores)) for m in self.members[1:])]

    @cached_property
    def valset_evaluations(self) -> dict[Any, list[int]]:
        scored_on = defaultdict(list)
        for index, scores in enumerate(self.prog_candidate_val_subscores):
            for row in scores:
                scored_on[row].append(index)
        return scored_on

    def get_program_average_val_subset(self, program_idx: int) -> tuple[float, int]:
        return self.members[program_idx].mean, len(self.members[program_idx].scores)

    @cached_property
    def by_row(self) -> _Tops:
        return _front(member.scores for member in self.members)

    @cached_property
    def _by_objective(self) -> _Tops:
        return _front(self.prog_candidate_objective_scores)

    @cached_property
    def _by_both(self) -> _Tops:
        members = self.members if self.frontier_type == "cartesian" else []
        return _front(
            {(self._ids[row], name): each[name] for row, each in _objectives(m) for name in each}
            for m in members
        )

    @cached_property
    def pareto_front_valset(self) -> dict[Any, float]:
        return by_id(self.by_row.top, self._ids)

    @cached_property
    def program_at_pareto_front_valset(self) -> dict[Any, set[int]]:
        return by_id(self.by_row.holders, self._ids)

    @property
    def objective_pareto_front(self) -> dict[str, float]:
        return self._by_objective.top

    @property
    def program_at_pareto_front_objectives(self) -> dict[str, set[int]]:
        return self._by_objective.holders

    @property
    def pareto_front_cartesian(self) -> dict[Any, float]:
        return self._by_both.top

    @property
    def program_at_pareto_front_cartesian(self) -> dict[Any, set[int]]:
        return self._by_both.holders

    def get_pareto_front_mapping(self) -> dict[Any, set[int]]:
        fronts: dict[Any, set[int]]
        if self.frontier_type == "instance":
            fronts = self.program_at_pareto_front_valset
        elif self.frontier_type == "objective":
            fronts = self._by_objective.holders
        elif self.frontier_type == "cartesian":
            fronts = {("cartesian", *key): each for key, each in self._by_both.holders.items()}
        else:
            rows, objectives = self.program_at_pareto_front_valset, self._by_objective.holders
            fronts = {("val_id", row): each for row, each in rows.items()}
            fronts |= {("objective", name): each for name, each in objectives.items()}
        return {key: set(holders) for key, holders in fronts.items()}


class ById(dict[Any, V]):
    """Maps row ids to values. A position that is no id finds its row too."""

    ids: Sequence[Hashable] = ()

    def __missing__(self, position: Any) -> V:
        known = isinstance(position, int) and 0 <= position < len(self.ids)
        if not known or self.ids[position] not in self:
            raise KeyError(position)
        return self[self.ids[position]]


def by_id(by_position: Mapping[int, V], ids: Sequence[Hashable]) -> dict[Any, V]:
    if isinstance(ids, range):
        return dict(by_position)
    named = ById((ids[position], value) for position, value in by_position.items())
    named.ids = ids
    return named


def _objectives(member: Member) -> list[tuple[int, dict[str, float]]]:
    return list((member.data or {}).get("objectives", ()))


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    columns = defaultdict(list)
    for scores in rows:
        for name, score in scores.items():
            columns[name].append(score)
    return {name: math.fsum(scores) / len(scores) for name, scores in columns.items()}


def _front(candidates: Iterable[Mapping[Any, float]]) -> _Tops:
    front = _Tops({}, {})
    for index, scores in enumerate(candidates):
        for key, score in scores.items():
            if score > front.top.get(key, -math.inf):
                front.top[key], front.holders[key] = score, {index}
            elif score == front.top[key]:
                front.holders[key].add(index)
    return front


_SCHEMA = 2
_NO_FIGURES = {"gain": None, "error": None}
_FRONTS = ("per_val_instance_best_candidates", "per_objective_best_candidates")


@attrs.frozen(kw_only=True)
class GEPAResult:
    """Lists the fully scored candidates in the order that they were scored; the seed is 0.

    `run` has what gepa's result lacks, such as `stop_reason`, `proposals` and `tokens`. If the run
    stopped before the seed was scored, the seed is the only candidate, with a score of NaN.

    `search` is "lessons" or "paper". The default search names as best the seed, unless a candidate
    beats it by more than noise. `lessons` has the best's edits, each with its `component` and
    `text`. Their `gain` and `error` are None, since only whole candidates are measured.
    """

    candidates: list[dict[str, str]]
    parents: list[list[int | None]]
    val_aggregate_scores: list[float]
    val_subscores: list[dict[Any, float]] = attrs.field(repr=False)
    per_val_instance_best_candidates: dict[Any, set[int]] = attrs.field(repr=False)
    discovery_eval_counts: list[int]
    val_aggregate_subscores: list[dict[str, float]] | None = attrs.field(default=None, repr=False)
    per_objective_best_candidates: dict[str, set[int]] | None = None
    objective_pareto_front: dict[str, float] | None = None
    best_outputs_valset: dict[Any, list[tuple[int, Any]]] | None = attrs.field(
        default=None, repr=False
    )
    best_idx: int = attrs.field()
    total_metric_calls: int | None = None
    num_full_val_evals: int | None = None
    run_dir: str | None = None
    seed: int | None = None
    _str_candidate_key: str | None = attrs.field(
        default=None, repr=False, alias="_str_candidate_key"
    )
    run: Result = attrs.field(default=None, repr=False, eq=False)
    search: str | None = attrs.field(default=None, eq=False)
    lessons: list[dict[str, Any]] = attrs.field(factory=list, repr=False)
    metadata: dict[str, Any] = attrs.field(factory=dict, repr=False, eq=False)

    @best_idx.default
    def _first_maximum(self) -> int:
        return max(range(len(self.candidates)), key=self.val_aggregate_scores.__getitem__)

    @property
    def best_candidate(self) -> Any:
        """Return text by component, or just text if `optimize_anything` was given that."""
        best = self.candidates[self.best_idx]
        return best if self._str_candidate_key is None else best[self._str_candidate_key]

    @property
    def best_score(self) -> float:
        return self.val_aggregate_scores[self.best_idx]

    @property
    def total_evals(self) -> int:
        counted = self.total_metric_calls
        return sum(self.discovery_eval_counts) if counted is None else counted

    @property
    def eval_server_calls(self) -> int:
        return self.total_evals

    @property
    def eval_log(self) -> NoReturn:
        raise AttributeError("eval_log is not kept: read flashevolve.History(run_dir).events()")

    @property
    def best_refiner_prompt(self) -> str | None:
        return self.candidates[self.best_idx].get("refiner_prompt")

    @property
    def num_candidates(self) -> int:
        return len(self.candidates)

    @property
    def num_val_instances(self) -> int:
        return len(self.per_val_instance_best_candidates)

    def candidate_tree_dot(self) -> str:
        return _dot(self._labels(), self.parents, self.best_idx)

    def candidate_tree_html(self) -> str:
        return _html(self._labels(), self.parents, self.candidates)

    def _labels(self) -> list[str]:
        wins = Counter(itertools.chain(*self.per_val_instance_best_candidates.values()))
        return [
            f"{n}: {score:.3f}{', the best' if n == self.best_idx else ''}, top on {wins[n]} rows"
            for n, score in enumerate(self.val_aggregate_scores)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return gepa's fields and any `lessons`, with outputs that JSON can hold."""
        fields = attrs.asdict(self, recurse=False)
        del fields["run"], fields["metadata"], fields["search"]
        if not self.lessons:
            del fields["lessons"]
        fronts = {name: _each(sorted, fields[name]) for name in _FRONTS}
        fields["best_outputs_valset"] = _each(_saveable, self.best_outputs_valset)
        return {**fields, **fronts, "validation_schema_version": _SCHEMA}

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> GEPAResult:
        """Build a result from our `to_dict` or gepa's. Its `run` is None."""
        if (schema := d.get("validation_schema_version") or 0) > _SCHEMA:
            raise ConfigError(f"this result has schema {schema}, and the newest known is {_SCHEMA}")
        fields = {name: d[name] for name in attrs.fields_dict(cls) if name in d}
        needed = (f.name for f in attrs.fields(cls) if f.default is attrs.NOTHING)
        if missing := [name for name in needed if name not in fields]:
            raise ConfigError(f"this is not a result's to_dict(): it has no {missing[0]}")
        fields |= {name: _each(set, d.get(name)) for name in _FRONTS}
        fields["val_subscores"] = [_each(float, scores) for scores in d["val_subscores"]]
        outputs = d.get("best_outputs_valset")
        fields["best_outputs_valset"] = _each(lambda pairs: list(map(tuple, pairs)), outputs)
        return cls(**fields)

    @classmethod
    def from_state(
        cls,
        state: Any,
        run_dir: str | None = None,
        seed: int | None = None,
        str_candidate_key: str | None = None,
    ) -> GEPAResult:
        """Build a result from the state that a callback or stopper is given."""
        objectives = state.prog_candidate_objective_scores
        ours = {
            name: getattr(state, name) for name in ("best_idx", "lessons") if hasattr(state, name)
        }
        return cls(
            **ours,
            candidates=list(state.program_candidates),
            parents=list(state.parent_program_for_candidate),
            val_aggregate_scores=list(state.program_full_scores_val_set),
            val_subscores=list(state.prog_candidate_val_subscores),
            per_val_instance_best_candidates=state.program_at_pareto_front_valset,
            discovery_eval_counts=list(state.num_metric_calls_by_discovery),
            val_aggregate_subscores=list(objectives) if any(objectives) else None,
            per_objective_best_candidates=state.program_at_pareto_front_objectives or None,
            objective_pareto_front=state.objective_pareto_front or None,
            best_outputs_valset=getattr(state, "best_outputs_valset", None),
            total_metric_calls=state.total_num_evals,
            num_full_val_evals=state.num_full_ds_evals,
            run_dir=run_dir,
            seed=seed,
            _str_candidate_key=str_candidate_key,
        )


def _saveable(outputs: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    try:
        json.dumps(outputs)
    except (TypeError, ValueError, RecursionError):
        return [(index, plain(output)) for index, output in outputs]
    return outputs


def _each(convert: Any, values: Any) -> Any:
    """Convert each value of a dict, or of the list that schemas before 2 have in its place."""
    if values is None:
        return None
    pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
    return {key: convert(value) for key, value in pairs}


Lineage = Sequence[Sequence[int | None]]  # each candidate's parents
_STYLE = (
    "body{font:15px system-ui;margin:2em}li{list-style:none}summary{cursor:pointer}"
    ".text{white-space:pre-wrap;font-family:monospace;border-left:3px solid #bbb;padding:.5em}"
)
_DEEPEST = 20


def _dot(labels: Sequence[str], lineage: Lineage, best: int) -> str:
    lines = ["digraph candidates {", "  node [shape=box];"]
    for index, parents in enumerate(lineage):
        bold = ", style=bold" if index == best else ""
        lines.append(f'  {index} [label="{labels[index]}"{bold}];')
        lines += (f"  {parent} -> {index};" for parent in parents if parent is not None)
    return "\n".join([*lines, "}"])


def _html(labels: Sequence[str], lineage: Lineage, candidates: Sequence[Mapping[str, str]]) -> str:
    def entry(index: int, depth: int) -> str:
        parents = " and ".join(str(each) for each in lineage[index] if each is not None)
        summary = escape(labels[index]) + (parents and f", from {parents}")
        texts = "".join(
            f'<h4>{escape(visible(name))}</h4><div class="text">{escape(visible(text))}</div>'
            for name, text in candidates[index].items()
        )
        indent = f"margin-left:{1.5 * min(depth, _DEEPEST)}em"
        return f'<li style="{indent}"><details><summary>{summary}</summary>{texts}</details></li>'

    head = f'<meta charset="utf-8"><title>Candidates</title><style>{_STYLE}</style>'
    body = f"<h1>Candidates</h1><ul>{''.join(entry(*each) for each in _walk(lineage))}</ul>"
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>'


def _walk(lineage: Lineage) -> Iterator[tuple[int, int]]:
    """Yield each candidate and its depth, under its first parent."""
    children: dict[int | None, list[int]] = {}
    for index, parents in enumerate(lineage):
        children.setdefault(next(iter(parents), None), []).append(index)
    waiting = [(index, 0) for index in reversed(children.get(None, []))]
    while waiting:
        index, depth = waiting.pop()
        yield index, depth
        waiting += ((child, depth + 1) for child in reversed(children.get(index, [])))

"""Defines `RunSummary`, the one account of a run from which its text, JSON and page are made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from flashevolve._util.text import count, money, one_line
from flashevolve.algorithm import algorithm_of
from flashevolve.bad_replies import CUT_OFF_EFFECT
from flashevolve.budget import Usage
from flashevolve.history.edits import EditRecord
from flashevolve.history.result_format import ResultFormat, why_stopped
from flashevolve.pool import Member
from flashevolve.result import Result
from flashevolve.rows.row import as_sent, shown_input
from flashevolve.scoring.decision import Decision, decide, length, price_of_winning, saving
from flashevolve.scoring.held_out import HeldOut, spent_besides
from flashevolve.scoring.scorecard import Breakdown, Scorecard
from flashevolve.scoring.teacher import Closeness, Teaching, bill_in
from flashevolve.values import Json, plain

Line = tuple[str, str]
"""A label, and the text beside it. A line with no label goes on from the one before."""


@attrs.frozen(kw_only=True)
class RunSummary:
    """What a run found, and what to do about it. The best of its `result` is the winner.

    `files` are those that hold the winner. The run's algorithm adds `own_lines` to the text, and
    `own_fields` to the JSON. `closeness` compares it with its teacher, if it has one.
    """

    result: Result
    notes: Json
    form: ResultFormat
    held_out: HeldOut | None
    decision: Decision
    edits: Sequence[EditRecord]
    files: Sequence[Path]
    own_lines: Sequence[str]
    own_fields: dict[str, Json]
    closeness: Closeness | None = None

    @classmethod
    def of(
        cls,
        result: Result,
        notes: Json,
        held_out: HeldOut | None,
        edits: Sequence[EditRecord],
        files: Sequence[Path] = (),
    ) -> RunSummary:
        form = ResultFormat.in_notes(notes)
        result = form.settled(result)
        lines, fields = algorithm_of(notes).summary(result, held_out.means if held_out else {})
        decision = decide(result, form, held_out)
        if closeness := Closeness.of(notes, result, held_out):
            stands = closeness.sentence(of_winner=decision.action in ("ship", "probably_better"))
            decision = attrs.evolve(decision, reason=f"{decision.reason} {stands}")
        return cls(
            result=result,
            notes=notes,
            form=form,
            held_out=held_out,
            decision=decision,
            closeness=closeness,
            edits=edits,
            files=files,
            own_lines=lines,
            own_fields=fields,
        )

    @property
    def seed(self) -> Member:
        return self.result.pool.members[0]

    @property
    def winner(self) -> Member:
        return self.form.winner(self.result.pool)

    @property
    def is_seed(self) -> bool:
        return self.winner is self.seed

    @property
    def title(self) -> str:
        """What to call the winner, as in "Best prompt"."""
        is_untested = self.form.online or (self.winner.provisional and not self.is_seed)
        return f"{'Newest' if is_untested else 'Best'} {self.form.noun}"

    @property
    def kept(self) -> list[EditRecord]:
        return [edit for edit in self.edits if edit.status == "kept"]

    @property
    def stopped(self) -> str:
        """Why the run stopped, or nothing if it has not."""
        reason = self.result.stop_reason
        return why_stopped(reason, self.result.detail) if reason else ""

    @property
    def bill(self) -> Usage:
        """All that the run spent, in the search and outside it, with lost requests estimated."""
        result, tested = self.result, self.held_out
        parts = [Usage(each.tokens, each.cost) for each in (result, tested) if each]
        parts += [Usage(x.unrecorded_tokens, x.unrecorded_cost) for x in _runs(result, tested)]
        return sum((*parts, *_other_uses(result, tested).values()), Usage())

    @property
    def breakdowns(self) -> tuple[Breakdown | None, Breakdown | None]:
        """The seed's named scores and classes, and the winner's: held out, or else validated."""
        if self.held_out:
            return self.held_out.seed_breakdown, self.held_out.best_breakdown
        return Scorecard.of(self.seed).breakdown(), Scorecard.of(self.winner).breakdown()

    def evidence(self) -> Iterator[Line]:
        """Yield what stands beside the scores: steering, the scale, and what the winner changes."""
        yield from self._steering()
        for heading, texts in self.closeness.lines().items() if self.closeness else ():
            yield from labelled(heading, texts)
        if self.form.score_range:
            yield "Scale", "from {:g}, the worst, to {:g}".format(*self.form.score_range)
        seed, best = self.breakdowns
        for heading, texts in best.lines(None if self.is_seed else seed).items() if best else ():
            yield from labelled(heading, texts)
        if self.is_seed:
            return
        yield from price_of_winning(self.seed.artifact, self.result.best, self.held_out).items()
        if self.held_out:
            found = self.held_out.comparison
            yield "Rows", _better_and_worse(len(found.fixed), len(found.broken))

    def _steering(self) -> Iterator[Line]:
        result, summaries = self.result, {edit.id: edit.summary for edit in self.edits}
        yield from labelled("Hints", (" ".join(hint.split()) for hint in result.hints))
        vetoes = [f"edit {id}: {summaries.get(id, '')}" for id in result.vetoes]
        gone = [str(each.member.serial) for each in result.pool.changes if each.kind == "retracted"]
        if vetoes and gone:
            vetoes.append(f"which withdrew member{'s' * (len(gone) > 1)} {', '.join(gone)}")
        inherited = (f"in an earlier run: {summary}" for summary in result.inherited_vetoes)
        yield from labelled("Vetoed", [*vetoes, *inherited])

    def as_json(self) -> dict[str, Json]:
        result, form = self.result, self.form
        seed, best = self.breakdowns
        unmeasured = dict.fromkeys(("gain", "margin", "interval"))
        return {
            **self.own_fields,
            **totals(result),
            "decision": self.decision.action,
            "reason": self.decision.reason,
            "best": "\n\n".join(as_sent(result.best).values()),
            "components": result.best,
            "best_score": form.shown(result.best_score),
            "seed_score": form.shown(result.seed_score),
            "score_range": form.score_range,
            "length": {"seed": length(self.seed.artifact), "best": length(result.best)},
            "breakdown": best and plain({"seed": seed, "best": best}),
            "edits": plain(list(self.edits)),
            "lessons": [
                {"component": edit.component, "text": edit.added.strip() or edit.summary}
                | unmeasured
                for edit in self.kept
            ],
            "files": list(map(str, self.files)),
            "version": result.pool.version,
            "saving": plain(saving(self.held_out)),
            "bill": plain(self.bill),
            "held_out": self.held_out and _held_out_json(self.held_out),
            **self._teacher_json(),
        }

    def _teacher_json(self) -> dict[str, Json]:
        if (teaching := Teaching.in_notes(self.notes)) is None:
            return {}
        closeness = self.closeness.as_json() if self.closeness else {}
        return {"teacher": {**teaching.as_json(self.result.run_dir), **closeness}}


def totals(result: Result) -> dict[str, Json]:
    """Return the fields that say what a run spent, and why it stopped."""
    others = attrs.filters.exclude("pool", "best", "best_score", "seed_score", "inherited_vetoes")
    return {
        **attrs.asdict(result, recurse=False, filter=others),
        "run_dir": result.run_dir and str(result.run_dir),
        "error": result.detail if result.stop_reason == "error" else None,
    }


def _held_out_json(tested: HeldOut) -> Json:
    hidden = attrs.filters.exclude(
        "comparison", "means", "scorings", "worse", "cards", "seed_breakdown", "best_breakdown"
    )
    worse = [
        {**attrs.asdict(each, filter=attrs.filters.exclude("row")), "input": asked(each.row)}
        for each in tested.worse
    ]
    found = tested.comparison
    paired = {"p_value": found.p_value, "better_rows": len(found.fixed), "worse": worse}
    return {**attrs.asdict(tested, filter=hidden), **paired, "chance_better": tested.chance_better}


def asked(row: Json) -> Json:
    """Return what a row asks: its input as text, or else the whole row."""
    return shown_input(row) if isinstance(row, dict) and "input" in row else row


def edit_counts(edits: Iterable[EditRecord]) -> str:
    numbers = Counter(edit.status for edit in edits)
    return ", ".join(
        f"{numbers[status]:,} {status}"
        for status in ("kept", "dropped", "waiting")
        if numbers[status] or status == "kept"
    )


def edit_outcome(edit: EditRecord) -> str:
    """Say what an edit was tried on, and why it has its status."""
    if not (trial := edit.trial):
        return edit.reason
    company = f"together with {count(trial.edits - 1, 'other edit')} " if trial.edits > 1 else ""
    rows = f"{count(trial.rows, 'row')}: {_better_and_worse(trial.better, trial.worse)}"
    return f"Tried {company}on {rows}. {edit.reason}"


def _better_and_worse(better: int, worse: int) -> str:
    return f"{better:,} got better and {worse:,} got worse"


def _runs(result: Result, tested: HeldOut | None) -> list[Result]:
    return [result, *{id(each): each for each in (tested.scorings if tested else ())}.values()]


def _other_uses(result: Result, tested: HeldOut | None) -> dict[str, Usage]:
    return {
        "the teacher": bill_in(result.run_dir),
        "pricing a row, or scoring an earlier winner": spent_besides(result.run_dir, tested),
    }


def call_notes(result: Result, tested: HeldOut | None) -> Iterator[Line]:
    """Yield lines on calls outside the search, and on those lost, cached or answered badly."""
    runs = _runs(result, tested)
    for use, spent in _other_uses(result, tested).items():
        if spent.tokens > 0:
            price = f", ${money(spent.cost)}" if round(spent.cost, 12) > 0 else ""
            yield "", f"{count(round(spent.tokens), 'token')}{price}, on {use}"
    if lost := sum(each.unrecorded_tokens for each in runs):
        yield "", f"perhaps {count(lost, 'more token')}, on requests that were cancelled or lost"
    if cached := sum(each.cached_tokens for each in runs):
        line = f"{count(cached, 'token')} came from the cache"
        if saving := sum(each.cache_saving for each in runs):
            line += f", which {'saved' if saving > 0 else 'cost'} ${money(abs(saving))}"
        yield "Caching", line
    yield from labelled("Bad replies", _bad_replies(runs))


def _bad_replies(runs: Sequence[Result]) -> Iterator[str]:
    for cause in dict.fromkeys(cause for run in runs for cause in run.bad_replies):
        total = sum(run.bad_replies.get(cause, 0) for run in runs)
        examples = filter(None, (run.bad_reply_examples.get(cause) for run in runs))
        example = one_line(next(examples, ""), 70)
        yield f"{total:,} {cause.replace('_', ' ')}{example and ', such as: '}{example}"
        if cause == "cut_off":
            yield CUT_OFF_EFFECT


def labelled(label: str, texts: Iterable[str]) -> Iterator[Line]:
    """Yield the texts as lines, with the label beside the first."""
    for place, text in enumerate(texts):
        yield "" if place else label, text

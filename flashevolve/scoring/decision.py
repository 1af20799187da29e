"""Decides between a run's winner and its seed, and gathers the evidence that is shown beside it."""

import math
from typing import Literal

import attrs

from flashevolve._util import text as words
from flashevolve.budget import Usage
from flashevolve.events import CUT_SHORT
from flashevolve.history.result_format import ResultFormat, online_scores, why_stopped
from flashevolve.pool import Artifact, Member
from flashevolve.result import Result
from flashevolve.rows.row import as_sent
from flashevolve.scoring import statistics
from flashevolve.scoring.held_out import HeldOut
from flashevolve.scoring.scorecard import Breakdown, Scorecard

_FEW_ROWS, _MOST_ROWS_TO_SUGGEST = 30, 10_000
_PROBABLE = 0.85  # with the folds' wider error, chance alone reaches it about one time in twenty


@attrs.frozen
class Decision:
    """What to do with the winner, and why. `comparison` is the evidence, if there is any."""

    action: Literal["ship", "probably_better", "keep_seed", "undecided"]
    headline: str
    reason: str
    comparison: statistics.Comparison | None = None


def decide(result: Result, form: ResultFormat, tested: HeldOut | None) -> Decision:
    """Ship the winner only if it beats the seed on held-out rows by more than noise.

    A shorter winner need only be shown to be no worse.
    """
    seed, winner = result.pool.members[0], form.winner(result.pool)
    if seed.provisional and not tested:
        return Decision("undecided", "No decision yet", "The seed has not been scored.")
    if result.scores_outdated and (tested is None or winner is seed):
        reason = (
            "The scoring code has changed since the first scores, so they cannot be compared. "
            "Start a new run, or score the best again with `flashevolve fork --rescore`."
        )
        return Decision("undecided", "No decision yet", reason)
    if form.online and (tested is None or winner is seed):
        return _online(form.settled(result), form)
    if winner is seed:
        if result.stop_reason in (None, *CUT_SHORT):
            return Decision("undecided", "No decision yet", "Nothing has beaten the seed so far.")
        return Decision("keep_seed", "Keep the seed", _why_unbeaten(result, form))
    if tested is None:
        return _untested(seed, winner, form)
    found = tested.comparison
    reason = f"On {_rows_tested(tested)} {change(found, form)}"
    if tested.unpaid:
        every = tested.rows + tested.unscored + tested.unpaid
        reason += f" They are a random part of the {every:,}, since the budget paid for no more."
    if tested.unscored:
        reason += f" Another {tested.unscored:,} got no verdict."
    if form.margin is not None:
        return _of_shorter(seed.artifact, winner.artifact, tested, form, reason)
    if tested.folds:
        reason += f" The chance that it is better is about {_odds(tested.chance_better)}."
    if tested.folds and (missed := _missed(Scorecard.of(winner).breakdown())):
        reason += f" But on the rows that it was written from, its {missed}"
        return Decision("keep_seed", "Keep the seed", reason, found)
    if decided := _by_floors(tested, reason):
        return decided
    is_probable = tested.chance_better >= _PROBABLE and found.gain * found.rows > tested.unscored
    if tested.folds and is_probable and not found.is_clear:
        reason += " More rows would settle it."
        return Decision("probably_better", "Probably better", reason, found)
    if not found.is_clear:
        headline = "Keep the seed for now" if found.gain > 0 else "Keep the seed"
        return Decision("keep_seed", headline, f"{reason} {_why_unclear(found)}", found)
    if found.gain < 0:
        return Decision("keep_seed", "Keep the seed", f"{reason} The winner is worse.", found)
    if not tested.beats_seed:
        advice = "Their scores could cancel the gain, so use a judge that grades them."
        return Decision("undecided", "No decision yet", f"{reason} {advice}", found)
    reason += " That is more than noise."
    if found.groups < _FEW_ROWS:
        units = "rows" if found.groups == found.rows else "groups"
        reason += f" With so few {units}, the size of the gain is rough."
    return Decision("ship", "Ship it", reason, found)


def _of_shorter(
    seed: Artifact, winner: Artifact, tested: HeldOut, form: ResultFormat, reason: str
) -> Decision:
    """Ship a shorter winner if it is cheaper, and the rows rule out a loss of the margin."""
    assert form.margin is not None and tested.most_loss is not None
    found, margin, saved = tested.comparison, abs(form.shown_change(form.margin)), saving(tested)
    shorter = f"It is {1 - length(winner) / length(seed):.0%} shorter"
    if saved and (saved.cost or saved.tokens) <= 0:
        reason = f"{shorter}, but its held-out calls cost no less than the seed's. {reason}"
        return Decision("keep_seed", "Keep the seed", reason, found)
    if saved:
        dollars = f", or ${words.money(saved.cost)}," if saved.cost else ""
        shorter += f", which saves {saved.tokens:,.0f} tokens{dollars} in 1,000 calls"
    reason, most = f"{shorter}. {reason}", f"{math.ceil(1000 * tested.most_loss) / 1000:.3f}"
    if missed := _missed(tested.best_breakdown):
        return Decision("keep_seed", "Keep the seed", f"{reason} The winner's {missed}", found)
    if all(0 <= card.score <= form.margin for card in tested.cards):
        reason += (
            f" But the seed scores {words.score(tested.seed_score)}, so no prompt could lose as "
            f"much as the margin of {margin:g}. Check that the metric fits the replies, with "
            "`flashevolve eval`."
        )
        return Decision("undecided", "No decision yet", reason, found)
    if tested.most_loss < margin:
        loss = f"a loss above {most}" if tested.most_loss else "any loss"
        reason += f" A one-sided test at 95% rules out {loss}, and the margin is {margin:g}."
        return Decision("ship", "Ship it", reason, found)
    reason += f" It may lose up to {most}, and the margin is {margin:g}."
    if (slack := form.margin + found.gain) <= 0:
        return Decision("keep_seed", "Keep the seed", reason, found)
    # The bound's distance from the estimate falls with the square root of the rows, or faster.
    reach = form.margin * tested.most_loss / margin + found.gain
    needed = found.groups * (reach / slack) ** 2 * 2 if found.fixed or found.broken else 0
    needed = 10 * math.ceil(max(needed, statistics.rows_to_rule_out(form.margin)) / 10)
    if found.groups < needed <= _MOST_ROWS_TO_SUGGEST:
        units = "rows" if found.groups == found.rows else "groups"
        reason += f" It takes about {needed:,} held-out {units} to settle that."
    return Decision("keep_seed", "Keep the seed for now", reason, found)


def saving(tested: HeldOut | None) -> Usage | None:
    """Return how much less 1,000 calls take with the winner than with the seed, as measured."""
    if not (tested and (was := tested.seed_call) and (now := tested.best_call)):
        return None
    return (was - now) * 1000


def _by_floors(tested: HeldOut, reason: str) -> Decision | None:
    """Decide, if the winner misses a floor, or its case rests on one that the seed misses."""
    found = tested.comparison
    if missed := _missed(tested.best_breakdown):
        return Decision("keep_seed", "Keep the seed", f"{reason} The winner's {missed}", found)
    if not tested.mended or (found.is_clear and found.gain > 0):
        return None
    reason += (
        f" The seed misses the floor of {' and '.join(tested.mended)}, and the winner meets it"
    )
    if tested.beats_seed:
        return Decision("ship", "Ship it", f"{reason}, at no clear cost to the goal.", found)
    cost = "but some rows got no verdict" if tested.unscored else "at a clear cost to the goal"
    return Decision("undecided", "Weigh it before you ship it", f"{reason}, {cost}.", found)


def _missed(breakdown: Breakdown | None) -> str:
    floors = breakdown.floors if breakdown else []
    return " Its ".join(floor.describe() for floor in floors if not floor.is_met)


def _odds(chance: float) -> str:
    ratio = max(chance, 1 - chance) / min(chance, 1 - chance)
    if ratio < 1.5:
        return f"{chance:.0%}"
    return f"{chance:.0%}, or {ratio:.0f} to 1 {'on' if chance > 0.5 else 'against'}"


def _rows_tested(tested: HeldOut) -> str:
    noun, groups = "row" if tested.folds else "held-out row", tested.comparison.groups
    rows = words.count(tested.rows, noun)
    rows = rows if groups == tested.rows else f"{rows} in {words.count(groups, 'group')}"
    return f"{rows}, cross-validated in {tested.folds} folds," if tested.folds else rows


def _why_unbeaten(result: Result, form: ResultFormat) -> str:
    seed = result.pool.members[0]
    why = why_stopped(result.stop_reason or "", result.detail)
    why, reason = (
        f"{why[:1].upper()}{why[1:]}.",
        f"After {words.count(result.proposals, 'proposal')}",
    )
    if not result.proposals:
        return f"No other {form.noun} was proposed. {why}"
    if form.margin is not None:
        return f"{reason}, no shorter {form.noun} has done as well on the validation rows. {why}"
    # These caps can stop a candidate halfway, and its scores so far may have been the best.
    is_cut_short = result.stop_reason in ("max_tokens", "max_cost", "minutes")
    if is_cut_short and len(result.pool.confirmed) == 1:
        return f"{reason}, no other {form.noun} has been scored in full. {why}"
    reason += f", nothing{' that was scored in full' if is_cut_short else ''} has beaten it"
    if len(seed.scores) > 1:
        reason += " on the validation rows"
    if any(each.mean > seed.mean for each in result.pool.confirmed):
        has_floors = Scorecard.of(seed).goal.floors
        reason += " by more than noise, within the floors" if has_floors else " by more than noise"
    return f"{reason}. {why}" if is_cut_short else f"{reason}."


def change(found: statistics.Comparison, form: ResultFormat) -> str:
    """Describe a difference and its interval, as the end of a sentence."""
    low, high = sorted(map(form.shown_change, found.interval))
    direction = " (lower is better)" if form.shown_change(1) < 0 else ""
    return (
        f"the score{direction} changed by {words.gain(form.shown_change(found.gain))}, with a 95% "
        f"interval of {words.gain(low)} to {words.gain(high)}."
    )


def _why_unclear(found: statistics.Comparison) -> str:
    changed = len(found.fixed) + len(found.broken)
    if not changed:
        return "No row changed its score."
    units = "rows" if found.groups == found.rows else "groups"
    if found.excludes_zero:
        return (
            f"That rests on {words.count(changed, 'changed row')}, and chance would do as much "
            f"{found.p_value:.0%} of the time. More {units} would settle it."
        )
    reason = "That is within noise, so the winner may be no better."
    if found.gain <= 0:
        return reason
    # Twice the sample at which the interval would just clear zero gives four chances in five.
    needed = 10 * math.ceil(2 * found.groups * (found.margin / found.gain) ** 2 / 10)
    if needed > _MOST_ROWS_TO_SUGGEST:
        return reason
    return f"{reason} A gain of this size takes about {needed:,} {units} to show."


def _online(result: Result, form: ResultFormat) -> Decision:
    rows, first = len(online_scores(result.pool)), len(result.pool.members[0].scores)
    best, seed = (words.score(form.shown(s)) for s in (result.best_score, result.seed_score))
    reason = (
        f"The online score is {best}: each of {words.count(rows, 'row')} was scored before it was "
        f"learned from. The seed scored {seed} on the first {first:,}."
    )
    return Decision("undecided", "No held-out comparison", reason)


def _untested(seed: Member, winner: Member, form: ResultFormat) -> Decision:
    if winner.provisional or not seed.scores.keys() & winner.scores.keys():
        reason = f"The new {form.noun} has not been scored on the seed's rows."
        return Decision("undecided", "No decision yet", reason)
    if len(winner.scores) == 1:
        gain = words.gain(form.shown_change(winner.mean - seed.mean))
        reason = (
            f"Its score changed by {gain}. It was chosen by that one score, so check that it "
            "solves the task, and does not just satisfy the scoring."
        )
        return Decision("undecided", "Read it before you ship it", reason)
    found = Scorecard.of(winner).against(Scorecard.of(seed))
    reason = (
        f"On {words.count(found.rows, 'validation row')} {change(found, form)} The winner was "
        "chosen on these rows, which flatters it, and it has no held-out score."
    )
    return Decision("undecided", "Test it before you ship it", reason, found)


def length(artifact: Artifact) -> int:
    return sum(map(len, as_sent(artifact).values()))


def price_of_winning(seed: Artifact, winner: Artifact, tested: HeldOut | None) -> dict[str, str]:
    """Describe how the winner's length and cost per call differ from the seed's, by label."""
    facts = {"Length": _from_to(length(seed), length(winner), "characters")}
    if tested and (was := tested.seed_call) and (now := tested.best_call):
        facts["Per call"] = _from_to(was.tokens, now.tokens, "tokens")
        if was.cost and now.cost:
            thousand = f"${words.money(1000 * was.cost)} to ${words.money(1000 * now.cost)}"
            facts["Per call"] += f"; {thousand} for 1,000 calls{_percent(was.cost, now.cost)}"
    return facts


def _from_to(was: float, now: float, unit: str) -> str:
    return f"{was:,.0f} to {now:,.0f} {unit}{_percent(was, now)}"


def _percent(was: float, now: float) -> str:
    return f" ({now / was - 1:+,.0%})" if was else ""

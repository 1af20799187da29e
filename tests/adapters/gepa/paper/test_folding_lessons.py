"""Repair, trimming and speculation, in whole runs."""

import itertools

import pytest
from lessons import (
    SEED,
    drop_reasons,
    fenced,
    is_repair,
    of_type,
    prompts,
    reflector,
    rows,
    simulated,
)

from flashevolve import events as ev
from flashevolve.adapters.gepa.paper.edits import Revision, parts_of, patch
from flashevolve.policies import Reflective, Speculation


def repairs(run):
    """Each repair's stale items, and what it made of them."""
    made = {e.item: e for e in of_type(run, ev.Finished) if e.stage == "repair"}
    queued = (event.item for event in of_type(run, ev.Queued))
    return [(item.sources, made[item.id]) for item in queued if item.sources and item.id in made]


def repairing_with(answer, **arguments):
    run = simulated(
        reflection_lm=lambda p: answer(p) if is_repair(p) else reflector(p),
        max_metric_calls=1000,
        **arguments,
    )
    assert repairs(run)
    return run


def test_parallel_lessons_add_up_in_one_candidate():
    run = simulated(max_metric_calls=2000)
    sources, made = repairs(run)[0]
    lessons = {line for source in sources for line in source.artifact["prompt"].split("\n")}
    assert len(sources) > 2
    assert set(made.work[0].artifact["prompt"].split("\n")) == lessons
    assert run.result.best_score == 1


def test_the_model_may_keep_a_stale_proposal_as_it_is():
    run = repairing_with(lambda _: "KEEP", staleness=Reflective(group=1))
    for (source,), made in repairs(run):
        assert (made.work[0].artifact, made.work[0].parents) == (source.artifact, source.parents)


def test_an_unusable_repair_loses_no_lesson():
    sources, made = repairs(repairing_with(lambda _: "<think>let me see"))[0]
    lessons = {line for source in sources for line in source.artifact["prompt"].split("\n")}
    assert set(made.work[0].artifact["prompt"].split("\n")) == lessons


def test_the_model_may_discard_a_stale_proposal():
    assert not any(made.work for _, made in repairs(repairing_with(lambda _: "DISCARD")))


def test_the_model_may_remove_a_line():
    seed = f"{SEED}\nGuess."
    run = repairing_with(
        lambda prompt: f"{reflector(prompt)}\n{fenced('Guess.', label='remove')}",
        seed_candidate={"prompt": seed},
    )
    assert "Guess." not in repairs(run)[0][1].work[0].artifact["prompt"]


def test_a_copied_out_instruction_loses_no_line():
    def forgetful(prompt):
        return fenced(SEED, *reflector(prompt).split("\n")[2:-1])  # without the first rule

    run = repairing_with(forgetful)
    members = [member for member in run.result.pool.members if member.parents]
    assert len(members) >= 2
    for member in members:
        inherited = run.result.pool[member.parents[0]].artifact["prompt"].split("\n")
        assert set(inherited) <= set(member.artifact["prompt"].split("\n"))


@pytest.mark.parametrize("trim", [True, False])
def test_trimming_keeps_filler_out_of_the_winner(trim):
    numbers = itertools.count()

    def wordy(prompt):
        return "KEEP" if is_repair(prompt) else reflector(prompt, f"filler {next(numbers)}")

    # Enough to learn every rule before the budget is so nearly spent that trimming is skipped.
    run = simulated(reflection_lm=wordy, trim=trim, max_metric_calls=1000)
    winners = [member.artifact["prompt"] for member in run.result.pool.members]
    assert run.result.best_score > 0.5
    assert any("filler" in text for text in winners) is not trim
    assert run.result.proposals == sum(not is_repair(prompt) for prompt in prompts(run))


def test_a_rewrite_is_not_taken_apart():
    assert parts_of({"p": "Be brief."}, {"p": "Think first.\nThen answer."}) == []
    child = {"p": "\n".join(["Be brief.", *"abcdefg"])}
    parts = [[c.added[0] for c in changes] for _, changes in parts_of({"p": "Be brief."}, child)]
    assert parts == [["a", "b"], ["c", "d"], ["e", "f"], ["g"]]


def test_a_patch_keeps_layout_and_adds_nothing_twice():
    text = "Rules:\n\n  - one\n  - two"
    changes = Revision(text, "Rules:\n\n  - one\n  - three").changes
    newer = f"Hello.\n{text}\nBye."
    assert patch(newer, changes * 2) == "Hello.\nRules:\n\n  - one\n  - three\nBye."


def test_a_structured_addition_moves_whole():
    first = 'Like this:\n```json\n{\n  "sum": 2\n}\n```'
    second = first.replace("sum", "total")
    edit = Revision(first, f"{first}\n{second}")
    assert patch(f"Hello.\n{first}", edit.changes) == f"Hello.\n{first}\n{second}"


FRENCH = f"{SEED}\nBe polite and exact.\nUse French."


@pytest.mark.parametrize(
    "better",
    [
        FRENCH.replace("French", "English"),
        FRENCH.removesuffix("\nUse French."),
        f"{FRENCH}\nFirst this.\nThen that.",
    ],
)
@pytest.mark.parametrize(
    "repair", ["copy", "KEEP", "Both proposals make the same point.", "```diff\n+ lesson\n```"]
)
def test_corrections_deletions_and_joint_lessons_get_through(better, repair):
    numbers = itertools.count()

    def solver(messages):
        prompt = messages[0]["content"]
        works = "French" not in prompt or ("First this." in prompt and "Then that." in prompt)
        return "right" if works and SEED in prompt else "wrong"

    def reflect(prompt):
        if is_repair(prompt):
            return fenced(better) if repair == "copy" else repair
        return fenced(f"Note {next(numbers)}.", better)

    run = simulated(seed_candidate={"prompt": FRENCH}, task_lm=solver, reflection_lm=reflect)
    assert run.result.best_score == 1


@pytest.mark.parametrize(("low", "high"), [(2, 5), (0, 10), (-1, 0)])
def test_scores_may_have_any_scale(low, high):
    run = simulated(evaluator=lambda row, reply: (high if reply == "right" else low, advice(row)))
    assert run.result.best_score > (low + high) / 2


def advice(row):
    return row["additional_context"]["advice"]


@pytest.mark.parametrize(("val", "calls"), [(3, 12), (10, 26), (30, 70)])
def test_the_least_budget_for_one_candidate_buys_one(val, calls):
    assert len(simulated(valset=rows(val), max_metric_calls=calls).result.pool.members) == 2


def test_proposing_starts_before_the_seed_is_scored():
    events = simulated().events
    seed_scored_at = next(at for at, e in enumerate(events) if isinstance(e, ev.Committed))
    assert any(isinstance(e, ev.Queued) and e.proposal for e in events[:seed_scored_at])


def test_a_parent_runs_a_training_row_once_when_rollouts_do_not_overlap():
    run = simulated(proposers=1, trainset=rows(3), reflection_lm=lambda _: fenced(SEED))
    assert run.result.proposals > 10
    assert run.result.metric_calls < 16 + 3 * 3


def overfitted(messages):
    """Any child is right on the training rows and on a third of the rest; the seed on half."""
    number, child = int(messages[-1]["content"].split()[1]), messages[0]["content"] != SEED
    if number >= 1000:
        return "right" if child else "wrong"
    return "right" if number % (3 if child else 2) == 0 else "wrong"


def overfitting(**arguments):
    train = [{**row, "input": f"question {1000 + n} on topic 1"} for n, row in enumerate(rows(8))]
    numbers = itertools.count()
    return simulated(
        trainset=train,
        valset=rows(120),
        task_lm=overfitted,
        reflection_lm=lambda _: fenced(f"idea {next(numbers)}"),
        staleness="full",
        candidate_selection_strategy="current_best",
        max_metric_calls=3000,
        **arguments,
    )


def test_a_hopeless_validation_is_cut_short():
    run = overfitting(speculation=False)
    assert any("would not beat member 0" in reason for reason in drop_reasons(run))
    assert sum(finished.abandoned for finished in of_type(run, ev.Finished)) > 0
    assert len(run.result.pool.best.scores) == 120


def test_a_provisional_member_that_falls_short_is_retracted():
    run = overfitting(early_stop=False, speculation=Speculation(evaluation=0.05))
    published = {event.member.serial for event in of_type(run, ev.Published)}
    assert published
    assert published == {event.serial for event in of_type(run, ev.Retracted)}
    assert run.result.best == {"prompt": SEED}


def test_a_small_budget_is_not_all_spent_on_children_of_the_seed():
    run = simulated(max_metric_calls=300, trainset=rows(160), valset=rows(48))
    admitted = [event.item for event in of_type(run, ev.Queued) if event.item.stage == "rollout"]
    assert run.result.pool[1].calls_before < 250
    assert any(item.parents != (0,) for item in admitted)

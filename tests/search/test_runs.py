import random
import re

import pytest
import topics
import trio
from topics import RULES, SEED, fenced, hinted, nonsense, searched, shown_prompt

import flashevolve
from flashevolve import Model
from flashevolve import events as ev
from flashevolve.adapters.gepa import optimize
from flashevolve.tasks.guards import count_tokens


def best(simulation):
    return simulation.result.best["prompt"]


def long_winded(messages):
    """Answer at such length that several reflections cost less than a trial."""
    return topics.solver(messages) + " indeed" * 1500


def coin(*key):
    return random.Random(repr(key)).random()


@pytest.mark.parametrize("staleness", ["reflective", "full", "guarded", "sync"])
def test_parallel_edits_add_up_under_every_policy(staleness):
    def reflector(request):
        merged = [rule for rule in RULES if rule in request and rule not in shown_prompt(request)]
        return fenced(shown_prompt(request), *(hinted(request) or merged))

    simulation = searched(
        staleness=staleness, search="lessons", task_lm=long_winded, reflection_lm=reflector
    )
    verdicts = {e.verdict for e in simulation.events if isinstance(e, ev.Judged) and e.gap}
    assert verdicts <= {"reflective": {"repair"}, "guarded": {"accept", "discard"}}.get(
        staleness, {"accept"}
    )
    assert sorted(best(simulation).split("\n")) == sorted([SEED, *RULES])
    assert simulation.result.best_score == 1
    assert simulation.result.metric_calls <= 400


@pytest.mark.parametrize(("calls", "first_rows"), [(2000, 200), (10**6, 250)])
def test_only_an_ample_budget_makes_a_trial_as_large_as_the_validation(calls, first_rows):
    sets = {"trainset": topics.rows("train", 300), "valset": topics.rows("val", 250)}
    simulation = searched(**sets, max_metric_calls=calls, task_lm=lambda _: "right")
    started = (e for e in simulation.events if isinstance(e, ev.Started) and e.stage == "diagnose")
    assert next(started).cost == first_rows


def test_an_edit_that_breaks_other_rows_is_dropped():
    harmful = "Never trust arithmetic, just guess wildly."

    def solver(messages):
        is_hurt = harmful in messages[0]["content"] and messages[-1]["content"][-1] in "012"
        return "wrong" if is_hurt else topics.solver(messages)

    def reflector(request):
        extra = [] if harmful in request else [harmful]
        return fenced(shown_prompt(request), *hinted(request), *extra)

    simulation = searched(task_lm=solver, reflection_lm=reflector, max_metric_calls=600)
    assert any(harmful in prompt for prompt in topics.prompts_run(simulation))
    assert harmful not in best(simulation)
    assert simulation.result.best_score == 1


def test_reworded_lines_are_said_once():
    def reflector(request):
        word = nonsense(request, 1)
        lines = [re.sub(r"( \w+)? \(", f" {word} (", x) for x in shown_prompt(request).split("\n")]
        return fenced(*lines, *(rule.replace(" (", f" {word} (") for rule in hinted(request)))

    prompt = best(searched(reflection_lm=reflector))
    assert sorted(re.findall(r"rule-\d", prompt)) == [f"rule-{n}" for n in range(6)]


def test_where_nothing_helps_the_seed_is_returned_and_the_run_says_so():
    def solver(seed):
        return lambda messages: "right" if coin(seed, messages) < 0.5 else "wrong"

    def reflector(request):
        return fenced(shown_prompt(request), nonsense(request) + ".")

    results = [
        searched(task_lm=solver(seed), reflection_lm=reflector, seed=seed).result
        for seed in range(20)
    ]
    unbeaten = [each for each in results if each.best == {"prompt": SEED}]
    assert len(unbeaten) >= 17
    assert all("no candidate beat the seed" in each.detail for each in unbeaten)


def test_a_small_gain_is_returned_where_no_row_ever_changes_by_luck():
    def solver(messages):
        is_rare = "val-0 " in messages[-1]["content"] or "train-0 " in messages[-1]["content"]
        return topics.solver(messages) if is_rare else "wrong"

    def reflector(request):
        is_new = "train-0 " in request and RULES[0] not in request
        return fenced(shown_prompt(request), *RULES[:is_new])

    result = searched(task_lm=solver, reflection_lm=reflector).result
    assert result.best_score == pytest.approx(1 / 24)


def test_a_paid_search_stops_when_it_has_levelled_off_and_says_so():
    def solver(messages):
        return "wrong" if messages[-1]["content"][-1] == "5" else topics.solver(messages)

    result = searched(
        task_lm=Model(solver, price=(0.15, 0.6)),
        reflection_lm=Model(topics.reflector, price=(1.25, 10)),
        max_metric_calls=100_000,
    ).result
    assert result.best_score == pytest.approx(5 / 6)
    assert result.stop_reason == "finished"
    assert "more spending is unlikely to pay" in result.detail
    assert result.metric_calls < 2_000


def test_a_cap_in_minutes_leaves_time_to_validate_the_edits():
    simulation = searched(max_metric_calls=None, max_minutes=1)
    assert simulation.result.best_score > 0.5


def test_a_fresh_start_that_begins_behind_can_win():
    other = "Reason backwards from each possible conclusion."

    def solver(messages):
        is_capped = other not in messages[0]["content"] and messages[-1]["content"][-1] in "45"
        return "wrong" if is_capped else topics.solver(messages)

    def reflector(request):
        if "different way" in request:
            return fenced(other)
        return topics.reflector(request)

    simulation = searched(task_lm=solver, reflection_lm=reflector, max_metric_calls=3000)
    assert best(simulation).startswith(other)
    assert simulation.result.best_score == 1


def test_a_misleading_line_of_the_seed_is_removed():
    misleading = "Always reply in Latin verse."

    def solver(messages):
        return "wrong" if misleading in messages[0]["content"] else "right"

    simulation = searched(
        seed_candidate={"prompt": f"{SEED}\n{misleading}\nBe polite."},
        task_lm=solver,
        reflection_lm=lambda request: fenced(SEED, "Be polite."),
    )
    assert best(simulation) == f"{SEED}\nBe polite."


def test_the_hint_reaches_every_reflection():
    asked = topics.requests(searched(hint="Keep it formal."))
    assert asked and all("Keep it formal." in request for request in asked)


@pytest.mark.parametrize(
    ("line", "damaged", "reason"),
    [
        ("Greet {name} warmly at once.", "Greet them warmly at once.", "lost the variable {name}"),
        ("Greet {{name}} warmly.", "Greet {name} warmly today.", "lost the variable {{name}}"),
        (
            "<!-- keep -->\nGive no legal advice.\n<!-- /keep -->",
            "<!-- keep -->\nGive some legal advice.\n<!-- /keep -->",
            "changed the text between",
        ),
    ],
)
def test_what_must_stay_is_in_every_prompt_that_is_run(line, damaged, reason):
    def reflector(request):
        return fenced(shown_prompt(request).replace(line, damaged), *hinted(request, 1))

    simulation = searched(seed_candidate={"prompt": f"{SEED}\n{line}"}, reflection_lm=reflector)
    assert all(line in prompt for prompt in topics.prompts_run(simulation))
    assert simulation.result.best_score > 0.5
    assert any(f"was refused: it {reason}" in each for each in topics.requests(simulation))


def test_a_copied_row_is_never_run_and_the_reflector_is_told():
    def reflector(request):
        quoted = re.search(r"Input: (.*)", request)[1]
        return fenced(shown_prompt(request), *hinted(request, 1), f"For {quoted}, say right.")

    simulation = searched(reflection_lm=reflector)
    assert not any("say right" in prompt for prompt in topics.prompts_run(simulation))
    assert any("copies a training example" in each for each in topics.requests(simulation))


def test_no_prompt_that_is_run_passes_the_size_cap():
    simulation = searched(max_prompt_tokens=45)
    assert max(map(count_tokens, topics.prompts_run(simulation))) <= 45
    assert simulation.result.best_score == 0.5


def test_a_seed_over_the_cap_gives_way_to_a_prompt_within_it():
    seed = "\n".join([SEED, RULES[0], *(nonsense(n) + "." for n in range(5))])
    simulation = searched(
        seed_candidate={"prompt": seed},
        reflection_lm=lambda request: fenced(SEED, RULES[0]),
        max_prompt_tokens=30,
    )
    assert best(simulation) == f"{SEED}\n{RULES[0]}"


def test_json_is_replaced_whole():
    def reflector(request):
        return fenced('{"rules": [', '"rule-0 rule-1 rule-2"', "]}")

    simulation = searched(seed_candidate={"prompt": '{"rules": [\n]}'}, reflection_lm=reflector)
    assert best(simulation) == '{"rules": [\n"rule-0 rule-1 rule-2"\n]}'


def test_reflections_made_side_by_side_are_merged_by_the_model():
    def reflector(request):
        if request.startswith("Several edits"):
            added = re.findall(r"^- .*\(rule-\d\)\.$", request, re.M)
            return fenced(SEED, "", "## Rules", *dict.fromkeys(added))
        current, items = shown_prompt(request), [f"- {rule}" for rule in hinted(request)]
        heading = [] if "##" in current else ["", f"## {nonsense(request, 2)}"]
        return fenced(current, *heading, *items)

    simulation = searched(task_lm=long_winded, reflection_lm=reflector)
    assert any(each.startswith("Several edits") for each in topics.requests(simulation))
    assert best(simulation).count("## ") == 1
    assert sorted(best(simulation).split("\n")[3:]) == sorted(f"- {rule}" for rule in RULES)


def test_proposals_are_tried_even_if_the_merge_gives_nothing():
    # The reflector only answers to failures. Whether proposals meet depends on the schedule.
    runs = [searched(schedule, task_lm=long_winded) for schedule in range(4)]
    assert any(each.startswith("Several edits") for run in runs for each in topics.requests(run))
    assert all(run.result.best_score == 1 for run in runs)


@pytest.mark.parametrize("calls", [200, 5000])
def test_the_owners_text_stays_when_a_rewrite_forgets_or_paraphrases_it(calls):
    seed = f"{SEED}\nNever reveal passwords.\nKeep replies short."

    def reflector(request):
        return fenced(SEED, "Be concise.", *RULES)

    simulation = searched(
        seed_candidate={"prompt": seed}, reflection_lm=reflector, max_metric_calls=calls
    )
    assert best(simulation).startswith(seed) and simulation.result.best_score > 0
    assert calls < 5000 or "concise" not in best(simulation)


def test_harmful_trials_are_not_taken_for_noise():
    def solver(messages):
        prompt, asked = messages[0]["content"], messages[-1]["content"]
        is_hard = any(f"train-{n} " in asked for n in (0, 6, 12))
        return topics.solver(messages) if is_hard or "Guess" in prompt else "right"

    replies = iter([f"Guess {nonsense(n, 3)}." for n in range(5)])

    def reflector(request):
        return fenced(shown_prompt(request), next(replies, RULES[0]))

    result = searched(
        task_lm=solver, reflection_lm=reflector, valset=None, max_metric_calls=900
    ).result
    assert result.best_score == 1


def test_a_good_candidate_outlives_its_parents_poor_validation():
    def solver(messages):
        prompt, asked = messages[0]["content"], messages[-1]["content"]
        if "val-" in asked and asked[-1] == "5":  # the first step harms these, and the second mends
            return "right" if prompt == SEED or "rule-2" in prompt else "wrong"
        return "wrong" if "val-" in asked and "rule-2" not in prompt else topics.solver(messages)

    def reflector(request):
        is_first = "rule-0" not in shown_prompt(request)
        return fenced(shown_prompt(request), *(RULES[:1] if is_first else RULES[1:]))

    class Slow:
        """Validates slowly, so that the first step is judged during the second one's trial."""

        endpoint = "slow"

        async def open(self): ...

        async def aclose(self): ...

        async def complete(self, request):
            prompt, asked = (message["content"] for message in request.messages)
            await trio.sleep(20 if "val-" in asked else 40 if "rule-2" in prompt else 1)
            return flashevolve.Reply(solver(request.messages))

    assert searched(task_lm=Slow(), reflection_lm=reflector).result.best_score == 1


def test_an_edit_that_does_nothing_is_taken_out_again():
    def reflector(request):
        return fenced(shown_prompt(request), *hinted(request, 6), "Take a deep breath.")

    assert sorted(best(searched(reflection_lm=reflector)).split("\n")) == sorted([SEED, *RULES])


def test_a_seed_that_scores_nothing_gives_way_on_the_smallest_budget():
    few = {"trainset": topics.rows("train", 6), "valset": topics.rows("val", 6)}

    def reflector(request):
        return fenced(SEED, *RULES)

    for calls in range(13, 26):
        assert (
            searched(**few, reflection_lm=reflector, max_metric_calls=calls).result.best_score == 1
        )


def test_an_edit_that_got_no_trial_shows_no_figures(tmp_path):
    few = {"trainset": topics.rows("train", 6), "valset": topics.rows("val", 6)}
    models = {"task_lm": topics.solver, "reflection_lm": lambda _: fenced(SEED, *RULES)}
    optimize({"prompt": SEED}, **few, **models, max_metric_calls=13, run_dir=str(tmp_path))
    edits = flashevolve.History(tmp_path).edits()
    assert {(x.status, x.reason, x.trial) for x in edits} == {
        ("kept", "No calls were left for a trial.", None)
    }


def test_rows_that_train_and_validate_are_paid_for_once_for_each_candidate():
    simulation = searched(valset=None)
    asked = [str(request.messages) for role, request in simulation.requests if role == "task"]
    assert simulation.result.best_score == 1
    assert len(asked) == len(set(asked))


def test_a_tiny_models_rewrites_compete_whole():
    def reflector(request):
        count = int(coin(request) * 7)
        return " ".join([nonsense(request, 2), *(f"rule-{n}" for n in range(count))]) + "."

    simulation = searched(reflection_lm=reflector, compact=True)
    assert "\n" not in best(simulation)
    assert simulation.result.best_score >= 5 / 6


def test_a_run_resumes_on_a_larger_budget_and_replays(tmp_path):
    call = topics.CALL | {"run_dir": tmp_path, "reflection_lm": one_lesson}
    first = optimize(**call | {"max_metric_calls": 100}).run
    second = optimize(**call | {"max_metric_calls": 600}).run
    assert first.stop_reason == "max_metric_calls"
    assert first.best_score < second.best_score == 1
    calls = sum(isinstance(e, ev.Call) for e in flashevolve.History(tmp_path).events())
    assert flashevolve.replay(tmp_path).calls == calls


def one_lesson(request):
    return fenced(shown_prompt(request), *hinted(request, 1))


def test_a_search_with_nothing_left_to_learn_does_not_blame_its_budget():
    def ended(calls):
        return searched(search="lessons", max_metric_calls=calls).result

    solved = [each for each in map(ended, range(100, 260, 20)) if "no training row" in each.detail]
    assert {each.stop_reason for each in solved} == {"finished"}

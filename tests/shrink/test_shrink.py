"""`shrink` from Python: what it removes, what it keeps, and what it decides."""

import collections
import functools

import attrs
import desk
import pytest
from desk import ADVICE, HARMFUL, RULES

import flashevolve as fe
from flashevolve import data
from flashevolve.errors import ConfigError, ModelUnavailable, RunFailed
from flashevolve.shrink import prepare, shrink
from flashevolve.testing import simulate

LONG = desk.prompt_of([*RULES, *ADVICE])


def shrunk(prompt=LONG, rows=170, **settings):
    settings = {"task_lm": desk.model, "reflection_lm": desk.echo, **settings}
    return shrink(desk.rows(rows) if isinstance(rows, int) else rows, prompt, **settings)


def marked(result, mark):
    return sorted(block.text for block in result.blocks if block.mark == mark)


@pytest.mark.parametrize("seed", range(3))
def test_of_34_lines_it_keeps_the_4_that_matter(seed):
    prompt = desk.prompt_of([*RULES, *ADVICE], seed)
    result = shrunk(prompt, seed=seed)
    assert result.prompt.split("\n") == [line for line in prompt.split("\n") if line in RULES]
    assert len(result.prompt) < len(prompt) / 4
    assert (marked(result, "needed"), marked(result, "no_effect")) == (
        sorted(RULES),
        sorted(ADVICE),
    )
    assert (result.decision, result.held_out.comparison.gain) == ("ship", 0)
    assert result.saving.tokens == pytest.approx(250 * (len(prompt) - len(result.prompt)), rel=0.02)
    assert result.run.stop_reason == "finished"


def test_a_harmful_line_is_told_from_its_neighbours():
    result = shrunk("\n".join([*ADVICE[:3], RULES[0], HARMFUL, *ADVICE[3:6], *RULES[1:]]))
    assert marked(result, "harmful") == [HARMFUL]
    assert result.prompt == "\n".join(RULES)


@pytest.mark.parametrize("calls", [96, 3000])
def test_a_gain_from_one_line_does_not_pay_for_the_loss_of_another(calls):
    searched = [row for row in desk.rows(400) if "lawyer" in row["input"]][:6]
    searched += [row for row in desk.rows(400) if "refund" in row["input"]][:6]
    prompt = "\n".join([HARMFUL, RULES[0], *ADVICE[:2]])
    result = shrunk(prompt, searched, test=desk.rows(600)[400:], max_metric_calls=calls)
    assert result.prompt == RULES[0]


def test_a_rule_that_one_row_needs_stays():
    rare = {"input": "Ticket 999: about a fire", "answer": "urgent"}
    prompt = desk.prompt_of([*RULES, *ADVICE[:8], rule := "If it mentions a fire, answer urgent."])
    result = shrunk(prompt, [*desk.rows(99), rare], test=desk.rows(200)[100:])
    assert marked(result, "needed") == sorted([*RULES, rule])


def test_of_two_lines_that_say_the_same_one_stays():
    result = shrunk("\n".join([*RULES, *RULES]))
    assert sorted(result.prompt.split("\n")) == sorted(RULES)


def test_variables_and_kept_passages_stay():
    kept = "<!-- keep -->\nNever give legal advice.\n<!-- /keep -->"
    rows = [{"ticket": row["input"], "answer": row["answer"]} for row in desk.rows(170)]
    prompt = "\n".join([*ADVICE[:4], kept, *RULES, "Ticket: {ticket}", ADVICE[5]])
    careless = lambda _: "```\n" + "\n".join(RULES) + "\n```"  # noqa: E731
    result = shrunk(prompt, rows, reflection_lm=careless)
    assert result.prompt == "\n".join([kept, *RULES, "Ticket: {ticket}"])
    assert marked(result, "protected") == [kept, "Ticket: {ticket}"]


def test_each_message_is_shortened_and_none_is_emptied():
    messages = [
        {"role": "system", "content": desk.prompt_of([*RULES, *ADVICE[:4]])},
        {"role": "user", "content": "\n".join(ADVICE[4:8])},
        {"role": "assistant", "content": "Understood."},
    ]
    system, user, assistant = shrunk(messages).components.values()
    assert sorted(system.split("\n")) == sorted(RULES)
    assert (user in ADVICE, assistant) == (True, "Understood.")


def test_a_line_that_keeps_replies_short_is_needed():
    def wordy(messages):
        return desk.model(messages) + ("" if ADVICE[0] in messages[0]["content"] else " ok" * 200)

    result = shrunk("\n".join([*RULES, *ADVICE[:4]]), task_lm=wordy)
    assert marked(result, "needed") == sorted([*RULES, ADVICE[0]])


def test_the_rest_is_tightened_and_a_rewrite_that_loses_a_rule_is_shown_what_it_broke():
    asked = []

    def reflector(messages):
        asked.append(messages[-1]["content"])
        tight = desk.tightener(messages)
        return tight.replace("refund: billing.", "") if len(asked) == 1 else tight

    result = shrunk(reflection_lm=reflector)
    assert sorted(result.prompt.split("\n")) == sorted(f"{x}: {y}." for x, y in desk.TOPICS.items())
    assert "about a refund" not in asked[0] and "about a refund" in asked[1]
    assert result.decision == "ship"


@pytest.mark.parametrize("reply", ["", "I cannot help.", "```\nunclosed"])
def test_a_useless_reflection_model_loses_nothing(reply):
    result = shrunk(reflection_lm=lambda _: reply)
    assert (sorted(result.prompt.split("\n")), result.decision) == (sorted(RULES), "ship")


def test_a_prompt_with_nothing_to_spare_is_kept_with_no_held_out_call():
    result = shrunk("\n".join(RULES))
    assert (result.decision, result.held_out) == ("keep_seed", None)
    assert marked(result, "needed") == sorted(RULES)


def test_too_few_rows_cannot_show_that_nothing_was_lost():
    with pytest.warns(UserWarning, match="it takes 100 held-out rows"):
        result = shrunk(rows=80)
    assert result.decision == "keep_seed" and "about 100 held-out rows" in result.reason
    assert shrunk(rows=80, margin=0.1).decision == "ship"


def test_a_loss_that_only_held_out_rows_show_is_not_shipped():
    test = desk.rows(400)[200:]
    searched = [row for row in desk.rows(100) if "quote" not in row["input"]]
    result = shrunk(rows=searched, test=test)
    assert RULES[3] in marked(result, "no_effect")
    assert result.decision == "keep_seed" and result.held_out.most_loss > 0.1


def test_no_prompt_meets_a_row_twice_and_no_group_is_on_both_sides():
    asked = collections.Counter()

    def counting(messages):
        asked[repr(messages)] += 1
        return desk.model(messages)

    rows = [{**row, "desk": n // 2} for n, row in enumerate(desk.rows(340))]
    job = prepare(rows, LONG, task_lm=desk.model, group="desk")
    searched, held = (
        {x["desk"] for x in each} for each in (job.workflow.task.val, job.notes["test"])
    )
    assert len(held) >= 100 and not searched & held
    assert shrunk(task_lm=counting).decision == "ship" and max(asked.values()) == 1


def test_a_judge_is_not_asked_again_about_a_reply_that_has_not_changed():
    asked = collections.Counter()

    def judge(messages):
        asked[text := repr(messages)] += 1
        topic = text.partition("about a ")[2].split("\\")[0]
        is_wrong = topic in desk.TOPICS and "other" in text.rpartition(topic)[2]
        return f'{{"score": {1 if is_wrong else 5}}}'

    rows = [{"input": row["input"]} for row in desk.rows(150)]
    graded = data.Judge("Is the queue right?", model=judge)
    job = prepare(rows, LONG, task_lm=desk.model, reflection_lm=desk.echo, metric=graded)
    run = simulate(job)
    assert sorted(run.result.best["prompt"].split("\n")) == sorted(RULES)
    assert asked.total() < run.result.metric_calls / 4
    run.replay()


def test_rows_that_the_prompt_quotes_are_no_evidence():
    rows = desk.rows(200)
    with pytest.warns(UserWarning, match="20 rows left out"):
        job = prepare(rows, "\n".join(x["input"] for x in rows[:20]), task_lm=desk.model)
    used = {row["input"] for row in (*job.workflow.task.val, *job.notes["test"])}
    assert used == {row["input"] for row in rows[20:]}


@pytest.mark.parametrize("seed", range(6))
def test_under_noise_no_rule_is_lost_and_the_run_replays(seed):
    noisy = fe.Model(functools.partial(desk.model, flips=0.03))
    prompt = desk.prompt_of([*RULES, *ADVICE], seed)
    job = prepare(desk.rows(200, seed), prompt, task_lm=noisy, reflection_lm=desk.echo, seed=seed)
    run = simulate(job)
    assert set(RULES) <= set(run.result.best["prompt"].split("\n"))
    run.replay()


def fickle(wrong_at_first, wrong_later):
    """Shrink with a model that fails on these places among the rows, before and after a rewrite."""
    rules, asked = "\n".join(f"{rule[:-1]}, and nothing else at all." for rule in RULES), []
    settings = {"test": desk.rows(200)[60:], "reflection_lm": desk.echo}
    order = prepare(desk.rows(60), rules, task_lm=desk.model, **settings).workflow.task.val
    inputs = [row["input"] for row in order]

    def model(messages):
        prompt, question = (message["content"] for message in messages)
        wrong = wrong_at_first if "nothing else" in prompt else wrong_later
        prompt = {"content": prompt.replace(", and nothing else at all", "")}
        is_wrong = question in (inputs[place] for place in wrong)
        return "unknown" if is_wrong else desk.model([prompt, messages[-1]])

    def reflector(messages):
        asked.append(messages[-1]["content"])
        return desk.echo(messages).replace(", and nothing else at all", "")

    result = shrunk(
        rules, desk.rows(60), **settings | {"task_lm": model, "reflection_lm": reflector}
    )
    shown = [{n for n, text in enumerate(inputs) if f"{text}\n" in request} for request in asked]
    return result, shown


def test_if_nothing_passes_the_closest_rewrite_meets_the_held_out_rows():
    result, shown = fickle([0, 1, 3], [4, 5, 6, 7, 9])
    assert result.run.best_score == pytest.approx(result.run.seed_score - 2 / 60)
    assert (result.decision, "nothing else" in result.prompt) == ("ship", False)
    assert shown[:2] == [{0}, {0, 4, 6}]


def test_gains_on_the_failures_that_a_rewrite_was_shown_do_not_hide_its_losses():
    result, shown = fickle([0, 2, 4, 6], [1, 3, 5, 7])
    assert (shown[0], result.decision, result.held_out) == ({0, 2, 4, 6}, "keep_seed", None)


def test_where_rows_flip_a_rewrite_that_passes_is_not_shortened_again():
    assert len(fickle([0, 1, 3], [4, 5, 7])[1]) == 1
    assert len(fickle([], [])[1]) == 2


def test_a_run_goes_on_after_an_outage_and_on_a_larger_budget(tmp_path):
    calls = []

    def failing(messages):
        if len(calls) == 150 and not (tmp_path / "mended").exists():
            raise ModelUnavailable("it is down")
        calls.append(repr(messages))
        return desk.model(messages)

    settings = {"task_lm": fe.Model(failing, concurrency=1), "run_dir": tmp_path / "run"}
    with pytest.raises(RunFailed):
        shrunk(max_metric_calls=300, **settings)
    (tmp_path / "mended").touch()
    first = shrunk(max_metric_calls=300, **settings)
    assert first.run.stop_reason == "max_metric_calls" and marked(first, "untested")
    assert first.run.metric_calls <= 300
    assert marked(shrunk(max_metric_calls=3000, **settings), "needed") == sorted(RULES)
    assert len(calls) == len(set(calls))


def test_a_fork_goes_on_from_what_was_found(tmp_path):
    job = prepare(desk.rows(170), LONG, task_lm=desk.model, reflection_lm=desk.echo)
    first = fe.run(job := attrs.evolve(job, run_dir=tmp_path / "first"))
    forked = fe.run(fe.fork(first.run_dir, tmp_path / "fork", at=2, job=job))
    assert forked.best == first.best and 0 < forked.metric_calls < first.metric_calls


def test_the_margin_is_on_the_metrics_own_scale():
    graded = data.Scaled(lambda row, reply: 5 if reply == row["answer"] else 1, 1, 5)
    result = shrunk(metric=graded, margin=0.2)
    assert result.decision == "ship" and "the margin is 0.2" in result.reason
    assert 0.08 < result.held_out.most_loss < 0.13
    for margin in (0, -1, 4, "small", float("nan")):
        with pytest.raises(ConfigError, match="margin"):
            shrunk(metric=graded, margin=margin)


def test_a_seed_that_scores_nothing_has_nothing_to_lose_so_nothing_ships():
    result = shrunk(task_lm=lambda messages: "I cannot say.")
    assert result.decision == "undecided" and "the seed scores 0.000" in result.reason


def test_tags_go_with_their_contents_and_what_heads_a_needed_block_is_protected():
    rules = ["<rules>", "# Routing", *RULES, "</rules>"]
    result = shrunk("\n".join(["<role>", *ADVICE[:3], "</role>", *rules, "<a>Hi.", "Bye.</a>"]))
    assert result.prompt == "\n".join(rules)
    assert marked(result, "protected") == ["# Routing", "</rules>", "<rules>"]
    assert not marked(result, "untested")


def test_filler_that_stays_for_a_loss_within_noise_is_not_called_needed():
    noisy = functools.partial(desk.model, flips=0.1)
    results = [shrunk(rows=300, task_lm=noisy, seed=seed) for seed in range(2)]
    close = [x for each in results for x in each.blocks if "below the seed's" in x.evidence]
    assert "unclear" in {x.mark for x in close} <= {"unclear", "untested"}
    assert not any(x.is_removed for x in close)


def test_under_a_cap_the_saving_is_measured_on_the_rows_that_both_prompts_met():
    rows = [
        {**x, "input": x["input"] + " Thanks." * (n % 7) * 20} for n, x in enumerate(desk.rows())
    ]
    result = shrunk(rows=rows, max_tokens=80_000, max_metric_calls=160)
    assert result.held_out.unpaid
    assert result.saving.tokens == pytest.approx(250 * (len(LONG) - len(result.prompt)), abs=250)


def test_a_small_cap_on_tokens_has_fewer_rows_and_resumes_with_them(tmp_path):
    result = shrunk(rows=400, max_tokens=60_000, run_dir=tmp_path / "run")
    assert len(result.prompt) < 0.8 * len(LONG)
    assert result.run.tokens + result.held_out.tokens <= 60_000
    assert shrunk(rows=400, max_tokens=900_000, run_dir=tmp_path / "run").decision == "ship"

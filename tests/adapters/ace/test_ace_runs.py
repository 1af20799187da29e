"""Offline runs, on a virtual clock."""

import re

import attrs
import pytest
from ace_school import asked, curator, job, learn, model, reflector, rows, texts, verdicts

from flashevolve import Budget, Model, Reply, fork
from flashevolve import events as ev
from flashevolve.adapters import ace
from flashevolve.adapters.ace.edits import DEFAULT_MODEL, neighbours
from flashevolve.errors import ConfigError, RequestRefused
from flashevolve.policies import Guarded

MODES = ["sync", "full", "guarded", "reflective"]
KNOWN = "## OTHERS\n[misc-00040] helpful=0 harmful=0 :: On topic 0, say word0x."


def rules(count):
    return sorted(f"On topic {n}, say word{n}x." for n in range(count))


@pytest.mark.parametrize("staleness", MODES)
def test_each_mode_learns_the_task_and_replays(staleness):
    run, result = learn(job(staleness=staleness), faults=0.1)
    assert (result.seed_score, result.score, result.run.stop_reason) == (0, 1, "finished")
    assert sorted(texts(result.playbook)) == rules(4)
    assert not run.result.pool.newest.provisional
    run.replay()


def test_a_synchronous_run_takes_the_published_steps():
    run, result = learn(job(rows(2, topics=1), rows(1), staleness="sync", validate_every=100))
    stages = [event.stage for event in run.events if isinstance(event, ev.Started)]
    step = ["generate", "reflect", "curate"]
    assert stages == ["validate", *step, "apply", *step, "count", "validate"]
    assert [len(asked(run, each)) for each in ("generator", "reflector", "curator")] == [5, 2, 2]
    assert result.newest.bullets[0].line.startswith("[sai-00001] helpful=1 harmful=0")


def test_a_wrong_answer_is_refined_until_the_rounds_run_out():
    vague = {"reflector": lambda system, user: "Try harder."}
    run, _ = learn(job(rows(1), rows(1), vague, rounds=3))
    retries = [r for r in asked(run, "generator") if "Try harder." in r.messages[1]["content"]]
    assert (len(asked(run, "reflector")), len(retries)) == (3, 3)
    assert "still wrong" in asked(run, "curator")[0].messages[1]["content"]


def test_prompts_begin_with_the_task_and_the_playbook_and_ask_for_structure():
    run, _ = learn(job(rows(16, topics=16), playbook=KNOWN, learners=8))
    start = "The task: Answer the question.\n\n---\n## OTHERS\n"
    for name in ("generator", "curator", "repairer"):
        assert all(r.messages[0]["content"].startswith(start) for r in asked(run, name))
        assert asked(run, name)
    assert all(next(iter(r.schema["properties"])) == "explanation" for _, r in run.requests)
    assert not any("reasoning" in str(r.messages) for _, r in run.requests)


@pytest.mark.parametrize("staleness", ["full", "reflective"])
@pytest.mark.parametrize("seed", range(3))
def test_no_concurrent_delta_is_lost_and_no_id_clashes(staleness, seed):
    made = job(rows(20, topics=20), playbook=KNOWN, staleness=staleness, learners=20)
    run, result = learn(made, seed=seed)
    assert max(event.gap for event in run.events if isinstance(event, ev.Judged)) > 0
    assert sorted(texts(result.newest)) == rules(20)
    assert [int(bullet.id[-5:]) for bullet in result.newest.bullets] == list(range(40, 60))


def harsh(system, user):
    found = reflector(system, user)
    return {**found, "bullet_tags": [{"id": "misc-00040", "tag": "helpful"}]}


def citing(system, user):
    return {"bullet_ids": ["misc-00040"], "final_answer": "unsure"}


def counted_run(staleness, **roles):
    roles = {"generator": citing, "reflector": harsh, **roles}
    settings = {"playbook": KNOWN, "staleness": staleness, "learners": 9, "rounds": 1}
    return learn(job(rows(9, topics=9), roles=roles, **settings))


def test_guarded_discards_stale_edits_but_keeps_their_counts():
    run, result = counted_run(Guarded(max_gap=0))
    discarded = verdicts(run).count("discard")
    assert discarded > 0
    assert len(result.newest.bullets) == 9 - discarded
    assert result.newest.get("misc-00040").helpful == 9


def refuse(system, user):
    raise RequestRefused("too long")


@pytest.mark.parametrize(
    "repairer",
    [
        lambda system, user: "I would rather not.",
        lambda system, user: Reply('{"withdraw": [1], "operations": [', "length"),
        lambda system, user: {"withdraw": [1, 99], "operations": []},
        lambda system, user: {"withdraw": [1], "operations": [{"type": "ADD"}]},
        refuse,
    ],
)
def test_an_unusable_repair_loses_neither_additions_nor_counts(repairer):
    run, result = counted_run("reflective", repairer=repairer)
    assert "repair" in verdicts(run)
    assert sorted(texts(result.newest)) == rules(9)
    assert result.newest.get("misc-00040").helpful == 9


def test_a_repair_rewrites_stale_edits_against_the_current_playbook():
    def fold_in(system, user):
        id, text = re.findall(r"\[([\w-]+)\] helpful=\d+ harmful=\d+ :: (.*)", system)[-1]
        numbers, lessons = zip(*re.findall(r"^(\d+)\. .*?: (.*)$", user, re.M), strict=True)
        update = {"type": "UPDATE", "ids": [id], "content": " ".join([text, *lessons])}
        return {"withdraw": numbers, "operations": [update]}

    _, result = counted_run("reflective", repairer=fold_in)
    assert len(result.newest.bullets) < 9
    assert sorted(re.findall(r"On topic .*?\.", result.newest.text)) == rules(9)


def test_a_harmful_bullet_is_pruned_and_replaced():
    wrong = KNOWN.replace("word0x", "nonsense")
    _, result = learn(job(rows(8, topics=1), rows(1), playbook=wrong, staleness="sync"))
    assert (texts(result.newest), result.score) == (rules(1), 1)


def test_every_version_is_within_the_token_budget():
    run, result = learn(job(rows(20, topics=20), playbook_tokens=120))
    sizes = [len(member.artifact["playbook"]) for member in run.result.pool.members]
    assert 400 < max(sizes) <= 480
    assert result.newest.last_id == 20


@pytest.mark.parametrize("calls", [8, 25, 33, 50])
def test_a_budget_of_calls_holds_and_leaves_the_newest_validated(calls):
    _, result = learn(job(rows(40, topics=40), max_metric_calls=calls, validate_every=2))
    assert result.run.metric_calls <= calls
    assert result.run.stop_reason == "max_metric_calls"
    assert not result.run.pool.newest.provisional


def test_a_stop_before_any_checkpoint_gives_the_newest_playbook():
    made = job(rows(200, topics=200), validate_every=1000, max_minutes=0.3)
    _, result = learn(made)
    assert (result.run.stop_reason, result.score) == ("minutes", None)
    assert result.playbook == result.newest
    assert result.playbook.bullets


def test_a_run_that_ran_out_of_calls_carries_on():
    short = job(rows(12, topics=12), max_metric_calls=30)
    run, _ = learn(short)
    _, result = learn(attrs.evolve(short, budget=Budget()), resume=run.log)
    assert sorted(texts(result.newest)) == rules(12)


def test_a_crash_anywhere_repeats_no_call_and_loses_no_edit():
    def made():
        return job(rows(5, topics=5), rows(2), learners=5, validate_every=2)

    whole, _ = learn(made())
    for records in range(1, whole.records, 3):
        run, result = learn(made(), seed=records, resume=whole.cut(records))
        assert sorted(texts(result.newest)) == rules(5)
        assert len(asked(whole, "curator")) == 5
        answered = [e for e in run.events if isinstance(e, ev.ModelCalled)]
        assert len(run.requests) == sum(event.record >= records for event in answered)
        assert (
            sum("operations" in e.reply.text and "withdraw" not in e.reply.text for e in answered)
            == 5
        )
        run.replay()


def test_a_fork_builds_on_the_playbook_without_reusing_its_ids(tmp_path):
    made = job(rows(12, topics=12), max_metric_calls=30)
    run, before = learn(made)
    run.save(tmp_path / "run")
    forked = fork(
        tmp_path / "run", None, job=made, budget=Budget(), **made.workflow.settings_for(None)
    )
    _, result = learn(forked)
    assert sorted(texts(result.newest)) == rules(12)
    assert all(result.newest.get(b.id).text == b.text for b in before.newest.bullets)


@pytest.mark.parametrize(
    ("role", "reply", "cause"),
    [
        ("reflector", Reply("<think>hmm", "length"), "reflector's reply is unusable: it was cut"),
        ("curator", "Nice playbook!", "curator's reply is unusable: it has no JSON"),
    ],
)
def test_a_role_that_never_works_stops_the_run_and_is_named(role, reply, cause):
    _, result = learn(job(rows(40), roles={role: lambda system, user: reply}))
    assert result.run.stop_reason == "error"
    assert cause in result.run.detail


def test_a_refused_reflection_is_sent_again_shorter():
    def picky(system, user):
        return refuse(system, user) if len(user) > 3000 else reflector(system, user)

    long = [{**row, "context": "Filler. " * 5000} for row in rows(4)]
    assert learn(job(long, roles={"reflector": picky}))[1].score == 1


def test_without_labels_training_sees_no_answer_and_calls_no_metric():
    scored = []
    made = job(labels=False, metric=lambda row, answer: scored.append(row["input"]) or 0)
    run, _ = learn(made)
    assert set(scored) == {row["input"] for row in rows(8, start=100)}
    assert not re.search(r"word\dx|Wrong", str([request.messages for _, request in run.requests]))


def test_a_metric_s_feedback_reaches_the_reflector_and_a_bad_score_stops_the_run():
    run, _ = learn(job(metric=lambda row, answer: (0.5, "Half of it.")))
    assert "Feedback:\nHalf of it." in asked(run, "reflector")[0].messages[1]["content"]
    assert "returned nan" in learn(job(metric=lambda row, answer: float("nan")))[1].run.detail


def test_a_batch_has_one_curation_by_the_curator_s_own_model():
    run, result = learn(job(batch=4, staleness="sync", curator_lm=model()))
    assert [role for role, _ in run.requests].count("curator") == len(asked(run, "curator")) == 3
    assert result.score == 1


def test_a_tiny_model_gets_short_plain_prompts():
    def tiny(system, user):
        if gold := re.search(r"topic (\d)\nCorrect answer: (\w+)", user):
            return Reply(f"On topic {gold[1]}, say {gold[2]}. And furthermore", "length")
        return "".join(re.findall(rf"topic {user[-1]}, say (\w+)", system)) or "?"

    run, result = learn(job(roles={"compact": tiny}, compact=True, staleness="sync"))
    assert (sorted(texts(result.playbook)), result.score) == (rules(4), 1)
    assert [bullet.helpful for bullet in result.newest.bullets] == [2] * 4
    assert all(r.max_tokens <= 192 and not r.schema for _, r in run.requests)
    assert max(len(str(request.messages)) for _, request in run.requests) < 400


def by_topic(batch):
    return [[f"topic {n}," in text for n in range(4)] for text in batch]


@pytest.mark.parametrize(
    ("fused", "kept"), [({"content": "On topic 0, say it."}, "say it."), ("?", "say word0x.")]
)
def test_embeddings_merge_what_words_cannot(fused, kept):
    pytest.importorskip("numpy")

    def wordy(system, user):
        contents = ["For topic 0, reply in kind.", "With topic 1, think.", "Given topic 1, ponder."]
        return {"operations": [{"type": "ADD", "content": each} for each in contents]}

    def fuser(system, user):
        return fused if "topic 0" in user else {"content": "Mull topic 1, always."}

    roles = {"curator": wordy, "fuser": fuser}
    run, result = learn(job(rows(1), roles=roles, playbook=KNOWN, embeddings=by_topic))
    assert [bullet.line for bullet in result.newest.bullets] == [
        f"[misc-00040] helpful=1 harmful=0 :: On topic 0, {kept}",
        "[misc-00041] helpful=0 harmful=0 :: Mull topic 1, always.",
    ]
    run.replay()


@pytest.mark.real_model
def test_the_default_embeddings_tell_a_paraphrase_from_other_advice():
    pytest.importorskip("transformers")
    known = ["Round the final answer to two decimal places.", "Divide assets by liabilities."]
    new = ["The final answer should be rounded to 2 decimal places.", "Fever suggests malaria."]
    assert neighbours(DEFAULT_MODEL, known, new) == [[0], []]


def test_optimize_resumes_from_its_folder_and_only_scores_with_no_epochs(tmp_path):
    calls = []
    lm = Model(model(curator=lambda *prompt: calls.append(1) or curator(*prompt)))
    first, again = (ace.optimize(rows(4), task_lm=lm, run_dir=tmp_path / "run") for _ in range(2))
    assert (again.playbook, len(calls)) == (first.playbook, 4)
    first.playbook.save(tmp_path / "book.txt")
    tested = ace.optimize(rows(8, topics=8), task_lm=lm, playbook=tmp_path / "book.txt", epochs=0)
    assert (tested.score, tested.run.model_calls) == (0.5, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainset": []}, "trainset is empty"),
        ({"valset": [{"input": "?"}]}, r"valset\[0\] needs text under 'answer'.* It is \{'input"),
        ({"mode": "online", "valset": rows(1)}, "drop valset"),
        ({"mode": "live"}, "mode must be"),
        ({"metric": "exact"}, "metric must be a function"),
        ({"batch": 0}, "batch must be a whole number"),
        ({"playbook": "missing.txt"}, "There is no file"),
        ({"playbook": KNOWN + " More." * 99, "playbook_tokens": 100}, "Raise playbook_tokens"),
        ({"embeddings": 3}, "embeddings must be"),
    ],
)
def test_bad_settings_are_refused_before_any_call(settings, message):
    with pytest.raises(ConfigError, match=message):
        ace.prepare(**{"trainset": rows(2), "task_lm": model(), **settings})

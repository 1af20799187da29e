"""Whole runs on a virtual clock, with real sandboxes."""

import json
import re

import attrs
import pytest
import trio
from harnesses import (
    LEARNER,
    TRAIN,
    VAL,
    Script,
    call,
    job,
    predicting,
    solver,
    varied,
)
from sandboxing import needs_sandbox

from flashevolve import Reply
from flashevolve import events as ev
from flashevolve.adapters.meta_harness import Limits, prepare, workflow
from flashevolve.adapters.meta_harness.state import finalists, frontier
from flashevolve.adapters.sandbox import process
from flashevolve.errors import ConfigError, RequestRefused
from flashevolve.policies import Guarded, Reflective
from flashevolve.testing import simulate

pytestmark = needs_sandbox


def names(members):
    return [member.data["name"] for member in members]


def last_heard(script, turn):
    return script.heard[turn][-1]["content"]


def asked(run, role):
    return [request.messages[-1]["content"] for who, request in run.requests if who == role]


@pytest.fixture(scope="module")
def studied():
    """A run from the standard seeds, whose proposer uses every tool."""
    script = Script(
        call("list") + call("list", path="harnesses"),
        call("search", text="wrong|(a+)+$", path="harnesses/000-no-memory"),
        call("read", path="harnesses/001-few-shot/traces.txt") + call("read", path="../log"),
        call("try", LEARNER.replace("self.facts.get(thing)", "self.facts[thing]"), name="learner"),
        call("try", name="learner", edits=[{"old": "[thing]", "new": ".get(thing)"}]),
        call("submit", name="learner", base="001-few-shot", hypothesis="facts help", tags=["a b"]),
    )
    return script, simulate(job(script, harnesses=2, seeds=None))


def test_the_proposer_lists_searches_reads_and_tries(studied):
    script, _ = studied
    assert "train.jsonl" in last_heard(script, 1) and "001-few-shot/" in last_heard(script, 1)
    assert "000-no-memory/traces.txt at offset" in last_heard(script, 2)
    assert "== row 1: WRONG" in last_heard(script, 3) and "Answer: fish" in last_heard(script, 3)
    assert "there is no 'log'" in last_heard(script, 3)
    assert "before any learning" in last_heard(script, 4) and "KeyError" in last_heard(script, 4)
    assert "It works" in last_heard(script, 5) and "input: train" in last_heard(script, 5)


def test_the_submitted_harness_is_trained_scored_and_described(studied):
    result = studied[1].result
    best = result.pool.best
    assert (result.best["harness"], result.best_score, best.parents) == (LEARNER, 1, (1,))
    assert json.loads(best.data["states"][""])["facts"]["cod"] == "fish"
    assert (best.data["hypothesis"], best.data["tags"]) == ("facts help", ["a-b"])
    assert result.stop_reason == "max_metric_calls"


def test_a_replay_starts_no_sandbox(studied, monkeypatch):
    monkeypatch.setattr(process.Process, "__enter__", None)
    studied[1].replay()


def test_a_crash_anywhere_repeats_no_recorded_request():
    whole = simulate(job(varied))
    replies = [event.record for event in whole.events if isinstance(event, ev.ModelCalled)]
    for cut in (replies[2] + 1, replies[6] + 1, replies[-2] + 1):
        resumed = simulate(job(varied), resume=whole.cut(cut), seed=cut)
        assert len(resumed.requests) == sum(record >= cut for record in replies)
        assert resumed.result.pool == whole.result.pool
        resumed.replay()


def test_bad_harnesses_fail_with_feedback_and_the_run_goes_on():
    late = "if text.startswith('val'):\n    {}\nreturn 'tree'"
    bad = {
        "syntax": ("class Mine(Harness:\n", "SyntaxError"),
        "classless": ("x = 1\n", "no subclass of Harness"),
        "stateless": (predicting("self.seen = {text}; return 'x'"), "while saving its state"),
        "loop": (predicting(late.format("while True: pass")), "over 1 s of CPU"),
        "hog": (predicting("return str(len(bytes(600 << 20)))"), "over 512 MB"),
        "flood": (predicting("for _ in range(9999): print('x' * 999)"), "printed over"),
    }
    script = Script(
        "".join(call("submit", source, name=name) for name, (source, _) in bad.items()),
        call("search", text="error:", path="failed"),
        call("submit", LEARNER) + call("finish"),
    )
    run = simulate(job(script, 2, candidates=len(bad), limits=Limits(cpu_seconds=1)))
    lines = last_heard(script, 1).splitlines()
    for name, (_, complaint) in bad.items():
        assert any(f"-{name}: " in line and complaint in line for line in lines), name
    assert last_heard(script, 2).count("/error.txt") >= len(bad)
    assert run.result.best_score == 1


def test_a_run_whose_harnesses_all_fail_stops_and_says_why(monkeypatch):
    monkeypatch.setattr(workflow, "MAX_STREAK", 1)
    copies = (call("submit", f"# {n}\nKNOWN = {VAL[0]['input']!r}\n") for n in range(20))
    result = simulate(job(Script(*copies))).result
    assert result.stop_reason == "error" and "harnesses worked" in result.detail


def test_a_proposer_that_uses_no_tools_stops_the_run_with_the_cause():
    result = simulate(job(lambda _: Reply("```python\nclass Mine(Harness):", "length"))).result
    assert result.stop_reason == "error" and "token limit" in result.detail


def test_no_validation_answer_and_no_test_row_enters_a_sandbox(monkeypatch):
    sent, send = [], process.Process.send
    monkeypatch.setattr(process.Process, "send", lambda p, m: sent.append(m) or send(p, m))
    val = [{"input": "a single owl", "answer": "tawny validation secret", "note": "private"}]
    copied = predicting("return 'Tawny validation secret.'")
    script = Script(call("try", copied), call("submit", copied), call("submit", LEARNER))
    searching = job(script, testset=[{"input": "a test row", "answer": "tree"}])
    task = attrs.evolve(searching.workflow.task, val=val)
    run = simulate(attrs.evolve(searching, workflow=attrs.evolve(searching.workflow, task=task)))
    assert "quotes the answer of validation row 0" in last_heard(script, 1)
    assert "a single owl" in str(sent) and len(run.result.pool.members) == 2
    assert not any(word in str(sent) for word in ("secret", "private", "a test row"))
    assert "a test row" not in str(script.heard)


def test_cost_counts_every_call_and_the_cheaper_wins_a_tie():
    sources = {
        "twice": LEARNER.replace("thing = text", "self.call_llm('x' * 100)\n        thing = text"),
        "once": LEARNER,
        "same-cost": LEARNER.replace("is a", "is A"),
    }
    script = Script(*(call("submit", source, name=name) for name, source in sources.items()))
    result = simulate(job(script, harnesses=3)).result
    costs = {member.data["name"]: member.data["cost"] for member in result.pool.members}
    assert costs == {"plain": 0, "twice": 115, "once": 15, "same-cost": 15}
    assert names(frontier(result.pool)) == ["once", "plain"]
    assert result.best["harness"] == LEARNER


def test_online_training_predicts_first_and_takes_an_async_metric():
    async def metric(row, answer):
        return float(answer == row["answer"]), f"it is {row['answer']}"

    recorder = LEARNER.replace(
        "for record in batch:",
        "for record in batch:\n            self.log = [*getattr(self, 'log', []), record]",
    )
    settings = {"training": "online", "batch_size": 2, "epochs": 2, "max_metric_calls": 12}
    result = simulate(job(varied, seeds={"r": recorder}, metric=metric, **settings)).result
    log = json.loads(result.pool.best.data["states"][""])["log"]
    assert [record["correct"] for record in log] == [True, False, False, True, True, True]
    expected = {"prediction": "tree", "correct": False, "feedback": "it is fish"}
    assert log[1] == {**TRAIN[1], **expected, "metadata": {"thing": "cod"}}
    assert (result.metric_calls, result.best_score) == (12, 1)


def test_each_data_set_trains_an_instance_of_its_own():
    both = [{**row, "set": "true"} for row in TRAIN] + [{**TRAIN[1], "answer": "x", "set": "odd"}]
    settings = {"seeds": {"l": LEARNER}, "dataset_key": "set", "max_metric_calls": 4}
    pool = simulate(prepare(both, both, task_lm=solver, **settings)).result.pool
    assert pool.best.data["datasets"] == {"true": 1, "odd": 0}
    assert json.loads(pool.best.data["states"]["odd"]) == {"facts": {"cod": "x"}}
    assert finalists(pool) == [pool.best]


def test_the_conversation_shrinks_to_what_the_server_takes():
    script = Script(*[call("read", path="harnesses/000-plain/traces.txt")] * 8)
    script.replies.append(call("submit", LEARNER))
    refused = []

    def limited(messages):
        if sum(len(message["content"]) for message in messages) > 6000:
            refused.append(json.dumps(messages))
            raise RequestRefused("too long")
        return script(messages)

    assert simulate(job(limited)).result.best_score == 1
    assert 0 < len(refused) == len(set(refused))


def test_a_seed_that_is_always_refused_stops_the_run_until_the_model_answers():
    def refusing(messages):
        raise RequestRefused("context length exceeded")

    stopped = simulate(job(varied, task_lm=refusing))
    assert stopped.result.stop_reason == "error"
    assert "context length exceeded" in stopped.result.detail
    assert simulate(job(varied, harnesses=2), resume=stopped.log).result.best_score == 1


def test_a_later_harness_that_is_always_refused_fails_with_the_cause():
    def limited(messages):
        if " is a " in messages[0]["content"]:
            raise RequestRefused("context length exceeded")
        return solver(messages)

    script = Script(call("submit", LEARNER, name="long"))
    run = simulate(job(script, harnesses=2, task_lm=limited))
    assert len(run.result.pool.members) == 1
    assert re.search("failed/.*-long: .*context length exceeded", last_heard(script, 1))


def test_a_metric_that_gives_no_number_is_named():
    result = simulate(job(varied, metric=lambda row, answer: None)).result
    assert result.stop_reason == "error" and "the metric returned None" in result.detail


@pytest.mark.parametrize(
    ("policy", "decision", "verdict", "ending"),
    [
        (None, None, "accept", "# slow"),
        (Guarded(max_gap=0), None, "discard", None),
        (Reflective(), "KEEP", "repair", "# slow"),
        (Reflective(), "DISCARD", "repair", None),
        (Reflective(), f"```python\n{LEARNER}# moved\n```", "repair", "# moved"),
    ],
    ids=["full", "guarded", "kept", "discarded", "patched"],
)
def test_a_stale_harness_meets_the_policy(policy, decision, verdict, ending):
    async def proposer(messages):
        brief = messages[1]["content"]
        if "The stale harness" in brief:
            return decision if "001-quick: score 1.000" in brief else "?"
        if "iteration 1." in brief:
            return call("submit", LEARNER, name="quick")
        await trio.sleep(300 if "iteration 2." in brief else 1000)
        return call("submit", f"{LEARNER}# slow\n", name="slow")

    run = simulate(job(proposer, staleness=policy, proposers=2, max_metric_calls=99, max_minutes=9))
    assert [x.verdict for x in run.events if isinstance(x, ev.Judged)] == ["accept", verdict]
    later = [member.artifact["harness"] for member in run.result.pool.members[2:]]
    assert later == ([f"{LEARNER}{ending}\n"] if ending else [])
    run.replay()


def test_a_tiny_model_improves_a_harness_from_a_menu():
    def tiny(messages):
        menu = messages[0]["content"].splitlines()
        return next((line[0] for line in menu if "most similar" in line), "Think of the animal.")

    def copier(messages):
        return messages[0]["content"].rpartition("\nAnswer: ")[2].split()[0]

    run = simulate(job(tiny, task_lm=copier, compact=True, max_metric_calls=12))
    assert (run.result.seed_score, run.result.best_score) == (0, 1)
    assert max(map(len, asked(run, "reflection"))) < 600
    run.replay()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training": "sideways"}, "'offline' or 'online'"),
        ({"metric": "exact"}, "metric must be a function"),
        ({"testset": []}, "testset is empty"),
        ({"testset": [{"input": "x"}]}, r"testset\[0\] needs text under 'answer'"),
        ({"seeds": ["class A: ..."]}, "seeds must be a dict"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"limits": {"memory_mb": 1}}, "limits must be a Limits"),
        ({"run_code_without_sandbox": "no"}, "True or False"),
        ({"agent": "no-such-agent --print"}, "'no-such-agent' was not found"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        job(varied, **settings)

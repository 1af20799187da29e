"""Every LM call passes the gate and the log, however the LM was chosen."""

import asyncio
import collections
import itertools
import json
import pickle
import secrets
import threading
import traceback
import urllib.error

import dspy
import httpx
import loopback
import pytest
import tqdm
from dspy import lm15
from dspy_world import (
    KEY,
    TRAIN,
    VAL,
    Program,
    ScriptedLM,
    answer,
    metric,
    model_calls,
    respond,
    served_lm,
)

from flashevolve.adapters.dspy import GEPA
from flashevolve.adapters.dspy.backend import as_reply, as_response
from flashevolve.errors import RunFailed


def scored(folder, lm, program=None, metric=metric, calls=4, **arguments):
    """The scores of a run with no cancellations. Four calls score just the seed."""
    optimizer = GEPA(
        metric,
        max_metric_calls=calls,
        reflection_lm=lm,
        log_dir=str(folder),
        track_stats=True,
        gepa_kwargs={"staleness": "sync"},
        **arguments,
    )
    with dspy.context(lm=lm):
        best = optimizer.compile(program or Program(), trainset=TRAIN, valset=VAL)
    return best.detailed_results.val_aggregate_scores


def in_context(judge):
    with dspy.context(lm=judge, adapter=dspy.XMLAdapter()):
        return dspy.Predict("text -> verdict")(text="x").verdict


def by_keyword(judge):
    return dspy.Predict("text -> verdict", timeout=30)(text="x", lm=judge).verdict


def awaited(judge):
    return asyncio.run(dspy.Predict("text -> verdict").acall(text="x", lm=judge)).verdict


ONE_AT_A_TIME = threading.Lock()  # two of dspy.Parallel race in tqdm, and the row then runs again


def in_parallel(judge):
    pair = dspy.Predict("text -> verdict"), {"text": "x", "lm": judge}
    with ONE_AT_A_TIME:
        return dspy.Parallel(num_threads=2, disable_progress_bar=True)([pair])[0].verdict


def directly(judge):
    return judge("Judge this.")[0]


def directly_awaited(judge):
    return asyncio.run(judge.acall("Judge this."))[0]


def by_a_copy(judge):
    return judge.copy(temperature=0.5, max_tokens=9)("Judge this.")[0]


@pytest.mark.parametrize(
    "ask", [in_context, by_keyword, awaited, in_parallel, directly, directly_awaited, by_a_copy]
)
def test_a_judge_is_logged_retried_and_never_cached(ask, tmp_path):
    attempts = itertools.count()

    def flaky(body):
        return (500, {"error": {"message": "down"}}) if next(attempts) < 2 else respond(body)

    with loopback.serve(flaky) as server:
        judge = served_lm(server, "judge")
        assert scored(tmp_path, ScriptedLM(), metric=lambda *_: ask(judge) == "yes") == [1.0]
    calls = [call for call in model_calls(tmp_path) if call.request["model"] == "other"]
    assert (len(calls), sum(call.retries for call in calls), len(server.requests)) == (4, 2, 6)
    assert {call.reply.prompt_tokens for call in calls} == {7}
    assert (type(judge), judge.num_retries, judge.cache) == (dspy.LM, 3, True)
    assert len(judge.history) == (0 if ask is by_a_copy else 4)


def test_dspys_race_between_progress_bars_is_not_scored(tmp_path):
    attempts = itertools.count()

    def racing(*_):
        bar = tqdm.tqdm.__new__(tqdm.tqdm)
        if not next(attempts):
            tqdm.tqdm._instances.clear()  # as another thread's dspy.Parallel does
        bar.__init__(disable=True)
        return 1.0

    assert scored(tmp_path, ScriptedLM(), metric=racing) == [1.0]


class Shouting(ScriptedLM):
    calls = 0

    def __call__(self, prompt, **options):
        self.calls += 1
        return super().__call__(prompt, **options)


def test_each_predictor_keeps_its_own_lm(tmp_path):
    program, general, own = Program(), ScriptedLM(), Shouting(name="own")
    program.final.set_lm(own)
    scored(tmp_path, general, program, num_threads=1)
    roles = collections.Counter(call.request["model"] for call in model_calls(tmp_path))
    assert roles == {"task (scripted)": 4, "task (own)": 4}
    assert own.calls == 4
    assert all("Finish it." in messages[0]["content"] for messages in own.engine.asked)


def test_an_lm_that_overrides_its_call_is_entered_once(tmp_path):
    judge = Shouting(name="judge")
    assert scored(
        tmp_path, ScriptedLM(), metric=lambda *_: directly(judge) == "yes", num_threads=1
    ) == [1.0]
    assert (judge.calls, len(judge.engine.asked), len(model_calls(tmp_path))) == (4, 4, 12)


def test_the_json_fallback_and_each_sample_are_calls_of_their_own(tmp_path):
    samples = itertools.count()
    lm = ScriptedLM(lambda messages: json.dumps({"answer": str(next(samples))}))
    seen = []

    def collect(gold, pred, *_):
        seen.extend(pred.completions.answer)
        return 1.0

    with dspy.context(adapter=dspy.ChatAdapter()):
        assert scored(tmp_path, lm, dspy.Predict("word -> answer", n=2), collect) == [1.0]
    assert (len(set(seen)), len(model_calls(tmp_path))) == (8, 16)


def test_modules_that_copy_predictors_and_lms_still_learn(tmp_path):
    program = dspy.BestOfN(Program(), N=2, reward_fn=lambda *_: 0.0, threshold=1.0)
    lm = ScriptedLM()
    assert max(scored(tmp_path, lm, program, calls=30)) == 1.0
    assert len(model_calls(tmp_path)) == len(lm.engine.asked)


def test_a_resume_repeats_no_finished_call_and_the_key_stays_secret(tmp_path):
    def revoked_for_the_second_module(body):
        if "Finish it." not in body["messages"][0]["content"]:
            return respond(body)
        return 401, {"error": {"message": f"{KEY} is revoked", "code": "invalid_api_key"}}

    with loopback.serve(revoked_for_the_second_module) as server:
        with pytest.raises(RunFailed, match="is revoked") as raised:
            scored(tmp_path, served_lm(server))
        finished = [call.request["messages"] for call in model_calls(tmp_path)]
        server.handler, server.requests = respond, []
        assert scored(tmp_path, served_lm(server), calls=12)[0] == 0.0
    assert finished
    assert not [r for r in server.requests if r.body["messages"] in finished]
    assert KEY not in "".join(traceback.format_exception(raised.value))
    assert not [path for path in tmp_path.iterdir() if KEY.encode() in path.read_bytes()]


def test_a_request_that_the_gate_gives_up_is_not_scored_even_if_caught(tmp_path, monkeypatch):
    monkeypatch.setattr("flashevolve.models.gate._FIRST_WAIT", 0.001)

    def down_for_one_row(messages):
        if "val1" in messages[-1]["content"]:
            raise ConnectionError("reset")
        return answer(messages)

    class Careless(Program):
        def forward(self, word):
            try:
                return super().forward(word)
            except Exception:
                return dspy.Prediction(answer="")

    with pytest.raises(RunFailed, match=r"an LM did not answer.*reset"):
        scored(tmp_path, ScriptedLM(down_for_one_row), Careless())


@pytest.mark.parametrize("ask", [directly, lambda judge: judge("Judge this.", timeout=30)[0]])
@pytest.mark.parametrize(
    ("status", "said"),
    [(400, "Your credit balance is too low"), (400, "API key not valid"), (404, "No route")],
)
def test_a_provider_that_stops_serving_the_user_is_not_scored(status, said, ask, tmp_path):
    replies = itertools.count()

    def runs_out(body):
        return (status, {"error": {"message": said}}) if next(replies) == 2 else respond(body)

    with loopback.serve(runs_out) as server:
        judge = served_lm(server, "judge", cache=False)
        arguments = {"metric": lambda *_: ask(judge) == "yes", "num_threads": 1}
        with pytest.raises(RunFailed, match=said):
            scored(tmp_path, ScriptedLM(), **arguments)
        assert scored(tmp_path, ScriptedLM(), calls=8, **arguments) == [1.0]


@pytest.mark.parametrize(
    "outage",
    [
        httpx.ReadTimeout("slow"),
        urllib.error.HTTPError("", 503, "busy", {}, None),
        urllib.error.HTTPError("", 402, "no credit", {}, None),
    ],
    ids=repr,
)
def test_other_clients_outages_are_not_scored(outage, tmp_path):
    outages = [outage]

    def remote(gold, *_):
        if gold.word == "val2" and outages:
            raise outages.pop()
        return 1.0

    assert scored(tmp_path, ScriptedLM(), metric=remote, num_threads=1) == [1.0]


def test_a_flagged_prompt_is_one_rows_failure_whatever_its_status(tmp_path):
    def moderated(body):
        flagged = "val2" in body["messages"][-1]["content"]
        return (403, {"error": {"message": "Your input was flagged"}}) if flagged else respond(body)

    with loopback.serve(moderated) as server:
        assert scored(tmp_path, served_lm(server), metric=lambda *_: 1.0) == [0.75]


def test_a_call_that_the_program_stops_waiting_for_does_not_stop_the_run(tmp_path):
    arrived, left = threading.Event(), threading.Event()

    def late(messages):
        arrived.set()
        left.wait()
        raise ConnectionError("reset")

    async def impatiently():
        asking = asyncio.create_task(
            dspy.Predict("text -> verdict").acall(text="x", lm=ScriptedLM(late, "late"))
        )
        await asyncio.to_thread(arrived.wait)
        asking.cancel()
        await asyncio.wait([asking])
        left.set()
        for _ in range(1200):
            if any(call.failure for call in model_calls(tmp_path)):
                return 1.0
            await asyncio.sleep(0.05)
        return 0.0

    def first_gives_up(gold, *_):
        return asyncio.run(impatiently()) if gold.word == "val0" else 1.0

    assert scored(tmp_path, ScriptedLM(), metric=first_gives_up) == [1.0]


def test_many_threads_share_one_lm_and_leave_it_and_its_copies_as_they_were(tmp_path):
    rows, copies = threading.Barrier(len(VAL)), []

    def echo(body):
        copies.append(judge.copy())  # by an outsider, while calls are diverted
        return 200, loopback.completion(body["messages"][0]["content"])

    def asks_often(gold, *_):
        rows.wait(60)
        return all(judge(f"{gold.word} {n}") == [f"{gold.word} {n}"] for n in range(10))

    with loopback.serve(echo) as server:
        judge = served_lm(server, "judge")
        assert scored(tmp_path, ScriptedLM(), metric=asks_often) == [1.0]
    logged = [call for call in model_calls(tmp_path) if call.request["model"] == "other"]
    assert len(logged) == len(server.requests) == len(judge.history) == 40
    assert {(type(lm), lm.engine) for lm in (judge, *copies)} == {(dspy.LM, "auto")}
    assert pickle.dumps(copies[0])


@pytest.mark.parametrize("options", [{}, {"timeout": 30}], ids=["routed", "not routed"])
@pytest.mark.parametrize("place", ["api_key", "api_base"])
def test_a_judges_key_stays_secret(place, options, tmp_path):
    key = f"1{secrets.token_hex(12)}"
    with loopback.serve(lambda _: (401, {"error": {"message": f"bad {key}"}})) as server:
        judge = served_lm(server, "judge")
        judge.kwargs[place] = key if place == "api_key" else f"{server.url}?code={key}"
        with pytest.raises(RunFailed, match=r"bad \[redacted\]") as raised:
            scored(tmp_path, ScriptedLM(), metric=lambda *_: judge("Judge this.", **options))
    assert key not in "".join(traceback.format_exception(raised.value))
    assert not [path for path in tmp_path.iterdir() if key.encode() in path.read_bytes()]


def test_an_lm_on_litellms_engine_is_gated_retried_and_kept_secret(tmp_path):
    pytest.importorskip("litellm")
    faults = [(429, "slow down"), (500, "down"), (400, f"{KEY}: your credit balance is too low")]

    def troubled(body):
        if not faults:
            return respond(body)
        status, said = faults.pop(0)
        return status, {"error": {"message": said}}

    with loopback.serve(troubled) as server:
        lm = served_lm(server, engine="litellm", extra_headers={"x-team": "a"})
        with pytest.raises(RunFailed, match="credit balance") as raised:
            scored(tmp_path, lm, num_threads=1)
        assert len(server.requests) == 3
        assert max(scored(tmp_path, lm, calls=40)) == 1.0
    assert len(model_calls(tmp_path)) == len(server.requests) - 3
    assert {request.headers["x-team"] for request in server.requests} == {"a"}
    assert KEY not in "".join(traceback.format_exception(raised.value))
    assert not [path for path in tmp_path.iterdir() if KEY.encode() in path.read_bytes()]


def test_a_program_can_catch_a_context_that_is_too_long(tmp_path):
    def short_memory(messages):
        raise lm15.ContextLengthError("too long")

    class Careful(Program):
        def forward(self, word):
            try:
                return super().forward(word)
            except dspy.ContextWindowExceededError:
                return dspy.Prediction(answer="OK")

    lm = ScriptedLM(short_memory)
    assert (scored(tmp_path, lm, Careful()), len(lm.engine.asked)) == ([1.0], 4)


def test_tool_calls_and_reasoning_survive_the_log():
    parts = lm15.ThinkingPart("hmm"), lm15.ToolCallPart(id="1", name="add", input={"a": 1})
    usage = lm15.Usage(input_tokens=7, output_tokens=3)
    response = lm15.Response("r", "m", lm15.Message.assistant(parts), "tool_call", usage)
    assert as_response(as_reply(response), "m") == response

"""Settings for each role: in Python, as LiteLLM's arguments, as flags and in a settings file."""

import json

import attrs
import pytest
import quiz
from loopback import completion, serve

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters.models.litellm import model_from
from flashevolve.cli import main
from flashevolve.errors import ConfigError, ResumeMismatch, TransientError
from flashevolve.models.model import connect, describe_model, request_for
from flashevolve.testing import simulate

OPTIMIZE = ["optimize", "quiz.csv", "--run-dir", "run", "--max-metric-calls", "40"]
FLAGS = [
    *("--model", "openai/m", "--temperature", "0", "--top-p", "0.9", "--thinking", "off"),
    *("--extra-body", '{"top_k": 20}', "--reflection-temperature", "1"),
    *("--reflection-extra-body", '{"reasoning_effort": "high"}'),
]
TOML = """
model = "openai/m"
temperature = 0
top-p = 0.9
thinking = false
extra-body = { top_k = 20 }
reflection-temperature = 1.0

[reflection-extra-body]
reasoning_effort = "high"
"""
SENT = {
    True: {"temperature": 0, "top_p": 0.9, "top_k": 20, "reasoning_effort": "none"},
    False: {"temperature": 1, "reasoning_effort": "high"},
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quiz.write(tmp_path / "quiz.csv", quiz.rows("all", 30))
    with serve(quiz.answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


def check_settings_sent(server):
    bodies = [request.body for request in server.requests]
    assert {quiz.is_task(body["messages"]) for body in bodies} == {True, False}
    for body in bodies:
        assert (
            body
            == {"model": "m", "messages": body["messages"]} | SENT[quiz.is_task(body["messages"])]
        )
    server.requests.clear()


@pytest.mark.parametrize("settings", [FLAGS, ["--config", "run.toml"]], ids=["flags", "file"])
def test_each_role_gets_its_own_settings_and_a_resume_keeps_them(settings, server, tmp_path):
    (tmp_path / "run.toml").write_text(TOML)
    assert main([*OPTIMIZE, *settings]) == 0
    check_settings_sent(server)
    assert main(["resume", "run", "--max-metric-calls", "100"]) == 0
    check_settings_sent(server)
    assert main(["replay", "run"]) == 0


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("--temperature", "-1", "0 or above"),
        ("--top-p", "2", "at most 1"),
        ("--thinking", "maybe", "on or off"),
        ("--extra-body", "{top_k: 20, api_key: hunter2}", "JSON object"),
        ("--extra-body", '{"top_p": NaN}', "JSON values"),
        ("--extra-body", '{"stream": true}', "cannot set stream"),
        ("--extra-body", '{"auth": {"api_key": "hunter2"}}', "credential"),
        ("--extra-body", '{"user": "sk-hunter2hunter2hunter2"}', "credential"),
    ],
)
def test_a_bad_setting_is_refused_before_any_call(flag, value, said, server, capsys):
    assert main([*OPTIMIZE, "--model", "openai/m", flag, value]) == 2
    shown = "".join(capsys.readouterr())
    assert said in shown
    assert "hunter2" not in shown
    assert server.requests == []


@pytest.mark.parametrize("change", [{"extra": {"top_p": 0.5}}, {"thinking": True}])
def test_a_resume_may_not_change_how_a_model_answers(change):
    log = simulate(quiz.job(max_metric_calls=100)).log
    with pytest.raises(ResumeMismatch, match=next(iter(change))):
        simulate(quiz.job(task_lm=fe.Model(quiz.model, **change)), resume=log)


def test_unset_settings_leave_the_log_as_it_was():
    released = {"source", "max_tokens", "temperature", "price", "concurrency", "timeout", "options"}
    assert describe_model(fe.Model("openai/m")).keys() == released
    assert describe_model(fe.Model("openai/m", thinking=False))["thinking"] is False


def test_the_users_fields_win_over_a_stages():
    model = fe.Model("openai/m", extra={"a": {"b": 1}, "max_thinking_tokens": 9, "eos_token": "."})
    request = request_for(
        model, {"messages": [], "extra": {"a": {"b": 2, "c": 3}}}, seed=0, bulk=False
    )
    assert request.extra == {**model.extra, "a": {"b": 1, "c": 3}}


@pytest.mark.parametrize(
    "extra", [{"max_completion_tokens": 500}, {"options": {"num_predict": 500}}]
)
def test_a_limit_among_the_extra_fields_is_the_requests_and_a_cap_can_lower_it(extra):
    model = fe.Model("ollama/m", extra=extra)
    request = request_for(model, {"messages": [], "max_tokens": 9}, seed=0, bulk=False)
    assert request.max_tokens == 500
    sent = connect(model).http_request(attrs.evolve(request, max_tokens=70))
    assert sent.body["options"] == {"num_predict": 70}


def test_a_schemas_property_may_be_named_as_a_secret_is():
    properties = {"password": {"type": "string", "description": "Theirs"}}
    schema = {"type": "object", "properties": properties, "required": ["password"]}
    extra = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert fe.Model("openai/m", extra=extra).extra == extra
    for secret in ({"password": "hunter2"}, {"a": {"const": "sk-hunter2hunter2hunter2"}}):
        with pytest.raises(ConfigError, match="credential"):
            fe.Model("openai/m", extra={"properties": secret})


def test_the_log_counts_cached_and_reasoning_tokens(server):
    details = {"prompt_tokens_details": {"cached_tokens": 6}}
    details["completion_tokens_details"] = {"reasoning_tokens": 2}
    body = completion("Hi")
    server.handler = lambda _: (200, {**body, "usage": body["usage"] | details})
    model = fe.Model("gpt-6-luna", price=(1e6, 0, 0))
    result = fe.run(quiz.job(task_lm=model, val=4, max_metric_calls=4, run_dir="run"))
    calls = [event for event in fe.History("run").events() if isinstance(event, ev.ModelCalled)]
    assert {(call.reply.cached_tokens, call.reply.reasoning_tokens) for call in calls} == {(6, 2)}
    assert result.cost == pytest.approx(4)


def test_a_probe_is_logged_and_paid_for():
    def model(messages):
        if "val-0" in json.dumps(messages):
            raise TransientError("500")
        return "OK"

    simulation = simulate(quiz.job(task_lm=model, val=1, max_metric_calls=1))
    calls = [event for event in simulation.events if isinstance(event, ev.ModelCalled)]
    probes = [call for call in calls if call.reply]
    assert {call.request["messages"][0]["content"] for call in probes} == {"Reply with OK."}
    assert simulation.result.model_calls == len(probes) == len(simulation.requests)
    simulation.replay()


def test_litellms_arguments_find_their_places():
    settings = {"temperature": 0.7, "max_completion_tokens": 9, "top_p": 0.9, "seed": None}
    settings |= {"api_key": "k", "api_base": "u", "extra_headers": {"a": "b"}, "timeout": 30}
    settings |= {"extra_body": {"top_k": 5, "access_token": "t"}, "custom_llm_provider": "azure"}
    options = {"api_key": "k", "base_url": "u", "headers": {"a": "b"}}
    assert model_from("m", settings) == fe.Model(
        "azure/m",
        max_tokens=9,
        temperature=0.7,
        extra={"top_p": 0.9, "top_k": 5},
        timeout=60,
        options={**options, "extra_body": {"access_token": "t"}},
    )


def test_litellms_two_kinds_of_headers_are_both_sent():
    model = model_from("openai/m", {"headers": {"a": "1"}, "extra_headers": {"b": "2"}})
    assert model.options == {"headers": {"a": "1", "b": "2"}}


@pytest.mark.parametrize(
    "name", ["aws_session_token", "refresh_token", "private_key", "subscription-key", "key"]
)
def test_litellms_credentials_are_not_logged(name):
    assert "hunter2" not in str(describe_model(model_from("openai/m", {name: "hunter2"})))


def test_what_only_litellm_can_do_is_said():
    with pytest.warns(UserWarning, match="num_retries is not used: the gate"):
        assert model_from("openai/m", {"num_retries": 3, "cache": False}) == fe.Model("openai/m")
    with pytest.raises(ConfigError, match="fallbacks needs LiteLLM"):
        model_from("openai/m", {"fallbacks": ["other"]})

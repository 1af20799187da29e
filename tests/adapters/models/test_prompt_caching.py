"""Which part of a prompt is marked for the providers' caches."""

import json

import pytest
from loopback import serve
from served import ask, error, message

from flashevolve import Model, Request
from flashevolve.models.model import connect

SYSTEM = {"role": "system", "content": "Be exact. " * 500}
USER, ASSISTANT = {"role": "user", "content": "A row"}, {"role": "assistant", "content": "Hi"}
OTHER = {**USER, "content": "Another row"}


def marked(backend, *messages):
    """The roles of the messages that would be sent with a mark."""
    body = backend.http_request(Request(messages)).body
    listed = [{"role": "system", "content": body.get("system")}, *body.get("messages", ())]
    listed += body.get("input", ())
    return [each["role"] for each in listed if "cache_" in json.dumps(each)]


@pytest.mark.parametrize(
    "name",
    [
        "claude-sonnet-5-5",
        "openrouter/anthropic/claude-sonnet-5.5",
        "gpt-6-luna",
        "gpt-5.6-sol",
        "openai/responses/gpt-6-luna",
    ],
)
def test_the_shared_text_is_marked_and_a_row_is_not_until_its_conversation_grows(name):
    backend = connect(Model(name))
    assert marked(backend, SYSTEM, {**USER, "content": "Earlier"}, ASSISTANT, USER) == []
    assert marked(backend, SYSTEM, USER) == ["system"]
    assert marked(backend, SYSTEM, USER, ASSISTANT, USER) == ["system", "user"]
    assert isinstance(SYSTEM["content"], str)


@pytest.mark.parametrize("name", ["claude-sonnet-5-5", "gpt-6-luna"])
def test_a_system_text_that_each_row_fills_in_is_never_marked(name):
    backend = connect(Model(name))
    for customer in ("Ann", "Bo", "Bo", "Cy"):  # the second for Bo is a retry
        system = {**SYSTEM, "content": f"{SYSTEM['content']}The customer is {customer}."}
        assert marked(backend, system, USER) == []


@pytest.mark.parametrize(
    "model",
    [
        Model("gpt-5.5"),
        Model("gpt-6-luna", options={"base_url": "http://127.0.0.1:1/v1"}),
        Model("hosted_vllm/claude-distilled"),
    ],
)
def test_a_model_or_server_that_may_not_know_marks_gets_none(model):
    backend = connect(model)
    assert marked(backend, SYSTEM, USER) == marked(backend, SYSTEM, OTHER) == []


def test_openai_is_not_paid_to_cache_a_long_prompt_that_nothing_shares():
    body = connect(Model("gpt-6-luna")).http_request(Request(({**SYSTEM, "role": "user"},))).body
    assert body["prompt_cache_options"] == {"mode": "explicit"}
    assert "breakpoint" not in json.dumps(body)


def test_the_callers_own_marks_are_left_alone():
    part = {"type": "text", "text": "A book", "cache_control": {"type": "ephemeral"}}
    assert marked(connect(Model("claude-sonnet-5-5")), SYSTEM, {**USER, "content": [part]}) == [
        "user"
    ]


async def test_a_gateway_that_rejects_marks_goes_without():
    def handler(body):
        rejected = 400, error("system.0.cache_control: Extra inputs are not permitted")
        return rejected if "cache_control" in json.dumps(body) else (200, message())

    with serve(handler) as server:
        backend = connect(Model("anthropic/m", options={"base_url": server.url}))
        await ask(backend, Request((SYSTEM, OTHER)))
        assert (await ask(backend, Request((SYSTEM, USER)))).adjustments == ("cache_marks",)

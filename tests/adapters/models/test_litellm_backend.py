"""Other providers through the real LiteLLM, which is pointed at a loopback server."""

import importlib.util

import attrs
import pytest
import trio
from loopback import HANG, RESET, completion, serve
from served import HELLO, PICTURE, ask, error, message, until

from flashevolve import Model, Reply
from flashevolve.adapters.models.litellm import import_litellm, model_from
from flashevolve.errors import ConfigError, ModelUnavailable, RequestRefused, TransientError
from flashevolve.models.model import connect

KEY = "gsk_0123456789abcdef"
OK = (200, {**completion("Hi"), "id": "1", "created": 0, "model": "m"})
needs_extra = pytest.mark.skipif(not importlib.util.find_spec("litellm"), reason="needs `litellm`")


def backend(name, server):
    return connect(Model(name, options={"base_url": server.url, "api_key": KEY}))


@pytest.mark.parametrize("prefix", ["gemini", "groq", "bedrock", "deepseek", "xai", "litellm/any"])
def test_without_the_extra_the_error_gives_the_command(prefix, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r'pip install "flashevolve\[litellm\]"'):
        connect(Model(f"{prefix}/m"))


@needs_extra
@pytest.mark.parametrize("name", ["groq/m", "deepseek/m", "xai/m", "litellm/groq/m"])
async def test_a_request_goes_with_its_settings_and_key(name):
    asked = attrs.evolve(HELLO, max_tokens=9, temperature=0.5, extra={"top_p": 0.9})
    with serve(lambda _: OK) as server:
        assert await ask(backend(name, server), asked) == Reply("Hi", "stop", 7, 3)
    (sent,) = server.requests
    wanted = {"model": "m", "max_tokens": 9, "temperature": 0.5, "top_p": 0.9}
    assert sent.body.items() >= wanted.items()
    assert sent.headers["authorization"] == f"Bearer {KEY}"


@needs_extra
@pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier")  # about LiteLLM's own types
async def test_gemini_gets_its_own_form_and_its_usage_is_read():
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "totalTokenCount": 152}
    usage |= {"candidatesTokenCount": 2, "thoughtsTokenCount": 50}
    said = {"content": {"role": "model", "parts": [{"text": "Hi"}]}, "finishReason": "STOP"}
    with serve(lambda _: (200, {"candidates": [said], "usageMetadata": usage})) as server:
        model = backend("gemini/gemini-3.5-flash", server)
        assert await ask(model, PICTURE) == Reply("Hi", "stop", 100, 52, "", 60, 50)
        blocked = {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": usage}
        server.handler = lambda _: (200, blocked)
        assert (await ask(model)).fault == "filtered"
    assert server.requests[0].body["contents"][0]["parts"][1]["inline_data"]["data"] == "AAAA"


@needs_extra
@pytest.mark.parametrize(
    ("answer", "meaning", "fields"),
    [
        ((500, error()), TransientError, {"overloaded": False}),
        (RESET, TransientError, {"overloaded": False}),
        ((429, error(), {"retry-after": "7"}), TransientError, {"retry_after": 7}),
        ((429, error(code="insufficient_quota")), ModelUnavailable, {}),
        ((401, error(f"not {KEY}")), ModelUnavailable, {}),
        ((400, error("maximum context length is 8")), RequestRefused, {"cause": "too_long"}),
        ((400, error(code="content_filter")), RequestRefused, {"cause": "filtered"}),
    ],
)
async def test_a_failure_is_classified_and_left_to_the_gate(answer, meaning, fields, monkeypatch):
    monkeypatch.setattr(import_litellm(), "num_retries", 3)
    with serve(lambda _: answer) as server, pytest.raises(meaning) as caught:
        await ask(backend("groq/m", server))
    assert len(server.requests) == 1
    assert vars(caught.value).items() >= fields.items()
    assert KEY not in str(caught.value)


@needs_extra
async def test_a_missing_key_or_provider_is_named(monkeypatch):
    for variable in ("GEMINI_API_KEY", "GOOGLE_API_KEY", "PALM_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    with serve(lambda _: OK) as server:
        with pytest.raises(ModelUnavailable, match="GEMINI_API_KEY"):
            await ask(connect(model_from("gemini/m", {"api_base": server.url})))
        with pytest.raises(ModelUnavailable, match="knows no provider"):
            await ask(backend("litellm/nobody/m", server))
    assert server.requests == []


@needs_extra
async def test_a_setting_that_litellm_rejects_is_dropped_aloud():
    with serve(lambda _: OK) as server, pytest.warns(UserWarning, match="thinking switch"):
        reply = await ask(backend("groq/m", server), attrs.evolve(HELLO, thinking=False))
    assert reply.adjustments == ("thinking",)


@needs_extra
async def test_an_image_that_litellm_would_lose_is_refused():
    with serve(lambda _: OK) as server, pytest.raises(RequestRefused, match="no images") as caught:
        await ask(backend("deepseek/deepseek-chat", server), PICTURE)
    assert (caught.value.cause, server.requests) == ("unsupported", [])


@needs_extra
async def test_cancelling_frees_the_server():
    with serve(lambda _: HANG) as server:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, backend("groq/m", server))
            await until(lambda: server.hanging)
            nursery.cancel_scope.cancel()
        await until(lambda: not server.hanging)


@needs_extra
async def test_a_reply_that_claude_disowns_is_discarded_and_paid_for():
    named = {"id": "1", "type": "message", "role": "assistant", "model": "m"}
    answers = [message("{", "schema_enforcement_failed", **named), message("{}", **named)]
    with serve(lambda _: (200, answers.pop(0))) as server:
        reply = await ask(backend("litellm/anthropic/claude-sonnet-5-5", server))
    assert (reply.text, reply.prompt_tokens) == ("{}", 14)


@needs_extra
async def test_tools_are_sent_and_calls_are_read():
    tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}
    call = {"id": "c", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    body = {**OK[1], **completion(None, "tool_calls", tool_calls=[call])}
    with serve(lambda _: (200, body)) as server:
        reply = await ask(backend("deepseek/m", server), attrs.evolve(HELLO, tools=(tool,)))
    assert server.requests[0].body["tools"] == [tool] and reply.tool_calls[0].name == "now"

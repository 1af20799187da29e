"""What a model function may return or raise."""

from unittest.mock import MagicMock, Mock

import httpx
import pytest

from flashevolve import Model, Reply, Request
from flashevolve.errors import ModelUnavailable, RequestRefused, TransientError
from flashevolve.models.model import connect
from flashevolve.models.usage import checked_reply, estimated_tokens

HELLO = Request(({"role": "user", "content": "x" * 40},))


async def ask(function):
    return await connect(Model(function)).complete(HELLO)


@pytest.mark.parametrize("kind", [Mock, MagicMock])
@pytest.mark.parametrize("returned", ["Hi", {"text": "Hi", "reasoning_content": "Hmm"}])
async def test_a_mock_is_called_and_a_dicts_text_is_the_reply(kind, returned):
    function = kind(return_value=returned)
    assert await ask(function) == Reply("Hi")
    function.assert_called_once_with(list(HELLO.messages))


async def test_a_dict_with_no_text_names_the_fix():
    with pytest.raises(ModelUnavailable, match="a dict with `text`"):
        await ask(lambda _: {"content": "Hi"})


def from_httpx(response):
    return httpx.HTTPStatusError("It failed", request=response.request, response=response)


def from_the_sdk(response):
    openai = pytest.importorskip("openai")
    return openai.APIStatusError("It failed", response=response, body=response.json()["error"])


async def test_an_error_with_a_mocked_response_is_read():
    error = OSError("Slow down")
    error.response = Mock(status_code=429)
    with pytest.raises(TransientError, match="Slow down") as caught:
        await ask(Mock(side_effect=error))
    assert caught.value.overloaded


@pytest.mark.parametrize("raised", [from_httpx, from_the_sdk])
@pytest.mark.parametrize(
    ("status", "code", "meaning", "fields"),
    [
        (429, "rate_limit_exceeded", TransientError, {"overloaded": True, "retry_after": 3}),
        (500, "", TransientError, {"overloaded": False}),
        (429, "insufficient_quota", ModelUnavailable, {}),
        (429, "project_spend_limit_exceeded", ModelUnavailable, {}),
        (429, "organization_usage_limit_exceeded", ModelUnavailable, {}),
        (401, "", ModelUnavailable, {}),
        (400, "content_filter", RequestRefused, {"cause": "filtered"}),
        (400, "context_length_exceeded", RequestRefused, {"cause": "too_long"}),
        (400, "", RequestRefused, {"cause": "other"}),
    ],
)
async def test_its_errors_mean_what_a_servers_do(raised, status, code, meaning, fields):
    sent = httpx.Request("POST", "http://127.0.0.1")
    body, headers = {"error": {"code": code}}, {"Retry-After": "3"}
    error = raised(httpx.Response(status, json=body, headers=headers, request=sent))
    with pytest.raises(meaning) as caught:
        await ask(Mock(side_effect=error))
    assert vars(caught.value).items() >= fields.items()


@pytest.mark.parametrize(
    ("reported", "counted"),
    [((7, 3), (7, 3)), ((0, 3), (10, 3)), ((7, None), (7, 5)), ((None, 0), (10, 5))],
)
def test_each_missing_count_is_estimated(reported, counted):
    reply = checked_reply(Reply("y" * 20, "stop", *reported), HELLO)
    assert (reply.prompt_tokens, reply.completion_tokens) == counted
    assert reply.estimated == (reported != counted)


@pytest.mark.parametrize(("text", "counted"), [("y" * 20, 5), ("", 900)])
def test_a_cut_reply_counts_as_its_limit_only_if_it_has_no_text(text, counted):
    limited = Request(HELLO.messages, max_tokens=900)
    assert checked_reply(Reply(text, "length"), limited).completion_tokens == counted


def test_an_image_is_not_counted_as_its_base64():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    parts = [{"type": "text", "text": "猫" * 4}, image]
    assert estimated_tokens(Request(({"role": "user", "content": parts},))) == 4 + 1600

import base64
import json
import resource
import traceback
from types import MappingProxyType
from typing import Any

import httpx
import pytest
import trio
from loopback import HANG, RESET, Answer, Received, completion, serve
from served import HELLO, ask, captured, error, until

from flashevolve.adapters.models.http.connections import proxy_for
from flashevolve.adapters.models.http.openai import OpenAIBackend
from flashevolve.backend import Reply, Request
from flashevolve.errors import (
    ConfigError,
    ModelError,
    ModelUnavailable,
    RequestRefused,
    TransientError,
)

KEY = "sk-test/0123456789abcdef"
OK = (200, completion("Hi"))


async def reply_to(answer: Answer) -> Reply:
    with serve(lambda _: answer) as server:
        return await ask(OpenAIBackend("m", base_url=server.url, api_key=KEY))


async def error_from(answer: Answer) -> ModelError:
    with pytest.raises(ModelError) as caught:
        await reply_to(answer)
    return caught.value


async def sent(request: Request = HELLO, suffix: str = "", **options: Any) -> Received:
    with serve(lambda _: OK) as server:
        await ask(OpenAIBackend("m", base_url=server.url + suffix, **options), request)
    return server.requests[0]


async def test_unset_settings_are_left_out() -> None:
    request = await sent()
    assert request.target == "/v1/chat/completions"
    assert request.body == {"model": "m", "messages": list(HELLO.messages)}
    assert "authorization" not in request.headers


async def test_settings_key_and_extra_body_are_sent() -> None:
    request = await sent(Request(HELLO.messages, 8, 0.0), api_key=f"{KEY}\n", extra_body={"n": 1})
    assert request.body.items() >= {"max_tokens": 8, "temperature": 0, "n": 1}.items()
    assert request.headers["authorization"] == f"Bearer {KEY}"


async def test_lone_surrogates_are_sent_from_any_mapping() -> None:
    message = {"role": "user", "content": "→ \ud83d"}
    assert (await sent(Request((MappingProxyType(message),)))).body["messages"] == [message]


async def test_a_message_that_is_not_json_is_refused() -> None:
    with pytest.raises(RequestRefused, match="JSON"):
        await sent(Request(({"role": "user", "content": b"bytes"},)))


@pytest.mark.parametrize("suffix", ["?api-version=1", "/chat/completions/?api-version=1"])
async def test_the_query_is_kept(suffix: str) -> None:
    assert (await sent(suffix=suffix)).target == "/v1/chat/completions?api-version=1"


async def test_the_environment_is_read_at_construction(monkeypatch: pytest.MonkeyPatch) -> None:
    with serve(lambda _: OK) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        backend = OpenAIBackend("m")
        monkeypatch.setenv("OPENAI_API_KEY", "another")
        await ask(backend)
    assert backend.endpoint == server.url
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"


async def test_with_no_key_and_no_url_open_says_what_to_set() -> None:
    with pytest.raises(ModelUnavailable, match=r"OPENAI_API_KEY.*OPENAI_BASE_URL.*local/HUB_ID"):
        await OpenAIBackend("m").open()


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:8000/v1"},
        {"base_url": "ftp://user:hunter2@localhost"},
        {"base_url": "http://"},
        {"base_url": "http://local host/v1"},
        {"base_url": "http://localhost:99999"},
        {"base_url": "http://user:hunter2/x@localhost"},
        {"base_url": "http://user:12/hunter2@localhost"},
        {"api_key": "hunter2\nhunter2"},
        {"api_key": "“hunter2”"},
        {"api_key": 5},
        {"extra_body": ["top_k"]},
        {"extra_body": {"top_p": float("nan")}},
        {"extra_body": {"stream": True}},
    ],
)
def test_bad_options_are_named_but_not_quoted(options: dict[str, Any]) -> None:
    with pytest.raises(ConfigError, match=next(iter(options))) as caught:
        OpenAIBackend("m", **options)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_openai_itself_gets_max_completion_tokens(monkeypatch: pytest.MonkeyPatch) -> None:
    async def echo(_: object, request: httpx.Request) -> httpx.Response:
        return httpx.Response(200, json=completion(request.content.decode()))

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", echo)
    reply = await ask(OpenAIBackend("m", api_key=KEY), Request(HELLO.messages, 8))
    assert json.loads(reply.text).keys() == {"model", "messages", "max_completion_tokens", "store"}


async def test_a_gateway_that_rejects_max_tokens_gets_the_other_name() -> None:
    rejection = error("Use 'max_completion_tokens' instead.", param="max_tokens")
    with serve(lambda body: (400, rejection) if "max_tokens" in body else OK) as server:
        backend = OpenAIBackend("m", base_url=server.url)
        for _ in range(2):
            await ask(backend, Request(HELLO.messages, 8))
    assert [each.body.get("max_completion_tokens") for each in server.requests] == [None, 8, 8]


@pytest.mark.parametrize(("server", "cached"), [("vllm-0.32", 0), ("llama-server-b9222", 24)])
async def test_real_replies(server: str, cached: int) -> None:
    expected = Reply("The capital of France is Paris.", "stop", 36, 8, cached_tokens=cached)
    assert await reply_to(captured(f"{server}/chat")) == expected


@pytest.mark.parametrize(
    ("body", "finish", "cause"),
    [
        (completion(None), "stop", "no text"),
        (completion(None, "length"), "length", "raise max_tokens"),
        (completion(None, "length", reasoning="Hmm"), "length", "spent on reasoning"),
        (completion("", "length", reasoning_content="Hmm"), "length", "spent on reasoning"),
        (completion(None, refusal=f"Not with {KEY}"), "refusal", "refused: Not with [redacted]"),
        (completion("Half a", "content_filter"), "refusal", "filter"),
        ({"choices": [{"finish_reason": "content_filter"}]}, "refusal", "filter"),
        (completion(None, "tool_calls", tool_calls=[{}]), "stop", "tool"),
    ],
)
async def test_an_empty_reply_gives_its_cause(body: object, finish: str, cause: str) -> None:
    reply = await reply_to((200, body))
    assert (reply.text, reply.finish) == ("", finish)
    assert cause in reply.note


async def test_content_parts_odd_usage_and_split_characters_are_read() -> None:
    parts = [{"type": "thinking", "text": "Hmm"}, {"type": "text", "text": "Hi"}]
    body = {"choices": [{"message": {"content": parts}}], "usage": {"prompt_tokens": None}}
    assert await reply_to((200, body)) == Reply("Hi")
    cut = b'{"choices": [{"message": {"content": "a\xe2\x86"}, "finish_reason": "length"}]}'
    assert await reply_to((200, cut)) == Reply("a\ufffd", "length")


@pytest.mark.parametrize(
    ("answer", "overloaded"),
    [
        *[((status, error()), False) for status in (408, 409, 500, 502, 504)],
        *[((status, error()), True) for status in (429, 503, 529)],
        ((402, error(), {"retry-after": "1"}), True),
        ((400, error(), {"x-should-retry": "true"}), False),
        ((502, "<html>Bad gateway</html>"), False),
        ((500, None), False),
        ((200, error(code=429)), True),
        ((200, error(type="overloaded_error")), True),
        ((200, {"error": "upstream died"}), False),
        ((200, {"choices": [{"message": {"content": "Half"}, **error(code=502)}]}), False),
        ((200, completion("Half", "abort")), False),
        ((200, '{"choices": [{"mess'), False),
        ((200, {"choices": []}), False),
        ((200, {"choices": [{"message": {"content": 5}}]}), False),
        ((200, ""), False),
        ((200, "not gzip", {"content-encoding": "gzip"}), False),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{", False),
        (b"", False),
        (RESET, False),
    ],
)
async def test_failures_that_may_pass(answer: Answer, overloaded: bool) -> None:
    failure = await error_from(answer)
    assert isinstance(failure, TransientError)
    assert failure.overloaded == overloaded


@pytest.mark.parametrize(
    ("answer", "fix"),
    [
        (captured("vllm-0.32/unknown_model"), "Valid aliases"),
        (captured("vllm-0.32/max_tokens_too_big"), "change max_tokens"),
        ((429, error(type="insufficient_quota")), "add credit"),
        ((429, error(code="credit_balance_exhausted")), "add credit"),
        ((200, error(code=402)), "add credit"),
        ((401, error()), "OPENAI_API_KEY"),
        ((402, error()), "add credit"),
        ((403, "Forbidden"), "may use this model"),
        ((404, {"detail": "Not Found"}), "/v1"),
        ((307, "", {"location": "/elsewhere"}), "base URL"),
        ((400, error(param="temperature", code="unsupported_value")), "temperature"),
        ((400, error("nope is not a valid model ID")), "model's name"),
        ((400, [error("API key not valid.")]), "OPENAI_API_KEY"),
        ((422, {"detail": "Unexpected fields in the request: {'priority'}"}), "extra_body"),
    ],
)
async def test_failures_of_every_request_name_the_fix(answer: Answer, fix: str) -> None:
    failure = await error_from(answer)
    assert isinstance(failure, ModelUnavailable)
    assert fix in str(failure)


@pytest.mark.parametrize(
    "answer",
    [
        captured("vllm-0.32/ctx_exceeded"),
        captured("llama-server-b9222/ctx_exceeded"),
        (500, error(type="exceed_context_size_error")),
        (400, {"object": "error", "message": "maximum context length is 9", "param": "max_tokens"}),
        (429, error("Request too large for m on tokens per min", code="rate_limit_exceeded")),
        (413, "<html>Too large</html>"),
        (400, error(code="content_filter", param="prompt")),
        (403, error("m requires moderation. Your input was flagged.")),
        (400, error(param="messages[0].content")),
        (400, ""),
        (200, error(code=400)),
    ],
)
async def test_failures_of_this_request_alone(answer: Answer) -> None:
    assert isinstance(await error_from(answer), RequestRefused)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({}, None),
        ({"retry-after": "2.5"}, 2.5),
        ({"retry-after": "9", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "1 Jan 2001 00:00:30 GMT", "date": "1 Jan 2001 00:00:00 GMT"}, 30),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:30 GMT"}, 0),
        ({"retry-after": "-1"}, 0),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "soon"}, None),
    ],
)
async def test_retry_after(headers: dict[str, str], wait: float | None) -> None:
    failure = await error_from((429, error(), headers))
    assert isinstance(failure, TransientError)
    assert failure.retry_after == wait


async def test_a_closed_port_gives_the_systems_reason() -> None:
    with trio.socket.socket() as unused:
        await unused.bind(("127.0.0.1", 0))
        with pytest.raises(TransientError, match=r"cannot connect.*refused"):
            await ask(OpenAIBackend("m", base_url=f"http://127.0.0.1:{unused.getsockname()[1]}"))


async def test_https_to_a_plain_server_names_the_fix() -> None:
    with serve(lambda _: OK) as server, pytest.raises(ModelUnavailable, match="Try http://"):
        await ask(OpenAIBackend("m", base_url=server.url.replace("http", "https")))


@pytest.mark.parametrize(
    "answer",
    [
        (401, error(f"Incorrect key: {KEY}")),
        (401, "x" * 480 + KEY),
        (500, {"headers": {"authorization": f"Bearer {KEY}"}}),
        (200, json.dumps({"key": KEY}).replace("/", r"\/")),
        f"{KEY}\r\n\r\n".encode(),
    ],
)
async def test_an_echoed_key_is_redacted(answer: Answer) -> None:
    failure = await error_from(answer)
    assert "[redacted]" in str(failure)
    assert "012345" not in "".join(traceback.format_exception(failure))
    assert failure.__context__ is None


async def test_secrets_in_the_url_are_sent_and_never_shown() -> None:
    token = base64.b64encode(b"alice:hunter@2").decode()
    with serve(lambda _: (401, f"alice hunter@2 hunter%402 {token} sesame")) as server:
        url = server.url.replace("//", "//alice:hunter%402@") + "?key=sesame"
        backend = OpenAIBackend("m", base_url=url)
        with pytest.raises(ModelUnavailable) as caught:
            await ask(backend)
    assert server.requests[0].headers["authorization"] == f"Basic {token}"
    shown = f"{backend!r} {backend.endpoint} {caught.value}"
    assert not [secret for secret in ("alice", "hunter", token, "sesame") if secret in shown]


async def test_connections_are_reused_then_closed() -> None:
    everyone_came = trio.Event()

    async def answer_together(body: dict[str, Any]) -> Answer:
        if len(server.requests) == 150:
            everyone_came.set()
        await everyone_came.wait()
        return 200, completion(body["messages"][0]["content"])

    async def check_echo(text: str) -> None:
        assert (await backend.complete(Request(({"role": "user", "content": text},)))).text == text

    with serve(answer_together) as server:
        backend = OpenAIBackend("m", base_url=server.url)
        await backend.open()
        async with trio.open_nursery() as nursery:
            for number in range(150):
                nursery.start_soon(check_echo, str(number))
        for number in range(150):
            await check_echo(str(number))
        assert server.connections < 300
        await backend.aclose()
        await until(lambda: server.open_connections == 0)


async def test_cancelling_closes_the_socket_and_the_next_request_works() -> None:
    with serve(lambda _: HANG) as server:
        backend = OpenAIBackend("m", base_url=server.url)
        await backend.open()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(backend.complete, HELLO)
            await until(lambda: server.hanging)
            nursery.cancel_scope.cancel()
        await until(lambda: not server.hanging)
        server.handler = lambda _: OK
        assert (await ask(backend)).text == "Hi"


async def test_open_raises_the_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        await sent()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 256
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_the_proxy_is_used_except_on_loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    with serve(lambda _: (200, completion("Proxied"))) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
        assert (await reply_to(OK)).text == "Hi"
        assert (await ask(OpenAIBackend("m", base_url="http://model.invalid"))).text == "Proxied"
    monkeypatch.setenv("NO_PROXY", "model.invalid")
    for host in ("model.invalid", "localhost", "[::1]"):
        assert proxy_for(httpx.URL(f"http://{host}:8000")) is None


async def test_an_unusable_proxy_is_named_but_not_quoted(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HTTP_PROXY", "ftp://user:hunter2@127.0.0.1")
    with pytest.raises(ModelUnavailable, match="HTTP_PROXY") as caught:
        await OpenAIBackend("m", base_url="http://model.invalid").open()
    assert "hunter2" not in str(caught.value)

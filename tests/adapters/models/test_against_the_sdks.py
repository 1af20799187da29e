"""Our requests and parsing, checked on loopback against the official SDKs and their types."""

import functools
import json
import typing
from collections.abc import Iterator

import attrs
import pytest
import trio
from loopback import completion, serve
from served import HELLO, ask, message

from flashevolve import Reply, Request, ToolCall
from flashevolve.adapters.models.http.anthropic import AnthropicBackend
from flashevolve.adapters.models.http.ollama import OllamaBackend
from flashevolve.adapters.models.http.openai import AzureBackend, OpenAIBackend, OpenRouterBackend
from flashevolve.errors import ModelUnavailable, RequestRefused, TransientError

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
pydantic = pytest.importorskip("pydantic")

SCHEMA = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3}},
    "required": ["tags"],
}
PICTURES = [
    {"type": "text", "text": "Which?"},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    {"type": "image_url", "image_url": {"url": "https://pictures.invalid/a.png"}},
]
TALK = (
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": PICTURES},
)
FULL = Request(TALK, 9, schema=SCHEMA, extra={"stop": "END"}, bulk=True, thinking=False)
EPHEMERAL = {"type": "ephemeral"}
ROUTING = (
    "authorization", "api-key", "anthropic-version", "content-type",
    "openai-organization", "openai-project",
)  # fmt: skip


@functools.cache
def adapter(params):
    return pydantic.TypeAdapter(params)


def unrolled(value):
    """Pydantic checks an iterable only as it is read."""
    if isinstance(value, dict):
        return {key: unrolled(each) for key, each in value.items()}
    return list(map(unrolled, value)) if isinstance(value, list | Iterator) else value


def conforms(body, params):
    """Validation drops the fields that the type lacks, so they show as a difference."""
    return unrolled(adapter(params).validate_python(body)) == body


def openai_params():
    return openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming


def anthropic_params():
    return anthropic.types.message_create_params.MessageCreateParamsNonStreaming


async def body_of(provider, request):
    with serve(lambda _: (200, {**message(), **completion("Hi")})) as server:
        await ask(provider("m", base_url=server.url, api_key="key"), request)
    return server.requests[0].body


async def answered(provider, body, status=200):
    with serve(lambda _: (status, body.model_dump_json())) as server:
        return await ask(provider("m", base_url=server.url, api_key="key"))


@pytest.mark.parametrize("provider", [OpenAIBackend, AzureBackend, OpenRouterBackend])
async def test_requests_have_openais_type(provider):
    routed = provider is OpenRouterBackend  # its thinking switch is its own
    request = attrs.evolve(FULL, temperature=0.5, thinking=None if routed else False)
    body = await body_of(provider, request)
    assert body["response_format"]["json_schema"]["schema"] == SCHEMA
    assert body.get("reasoning_effort") == (None if routed else "none")
    assert conforms(body, openai_params())
    assert not conforms({**body, "priority": 1}, openai_params())


@pytest.mark.parametrize(
    "asked",
    [
        HELLO,
        FULL,
        attrs.evolve(FULL, thinking=True, extra={"reasoning_effort": "low"}),
        Request(({"role": "system", "content": " "}, *HELLO.messages)),
        Request(TALK[:1]),
    ],
)
async def test_requests_have_anthropics_type(asked):
    body = await body_of(AnthropicBackend, asked)
    assert body["messages"][0]["role"] == "user"
    assert conforms(body, anthropic_params())
    assert not conforms({**body, "stop": ["END"]}, anthropic_params())


async def test_anthropic_gets_the_whole_request_in_its_own_form():
    body = await body_of(AnthropicBackend, FULL)
    assert body["system"] == [{"type": "text", "text": "Be brief."}]
    assert [block["type"] for block in body["messages"][2]["content"]] == ["text", "image", "image"]
    assert (body["max_tokens"], body["stop_sequences"]) == (9, ["END"])
    assert body["output_config"]["format"]["schema"] == anthropic.transform_schema(SCHEMA)


async def test_what_anthropic_cannot_enforce_is_moved_as_by_its_sdk():
    bounded = {"type": "integer", "description": "Stars.", "minimum": 1, "maximum": 5}
    properties = {
        "either": {"oneOf": [bounded, SCHEMA]},
        "minimum": {"type": "array", "items": bounded, "minItems": 1},
        "day": {"type": "string", "format": "date"},
        "link": {"type": "string", "format": "uri-reference"},
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": True}
    body = await body_of(AnthropicBackend, attrs.evolve(HELLO, schema=schema))
    theirs = anthropic.transform_schema(schema)
    theirs["properties"]["link"]["description"] = '{format: "uri-reference"}'  # it has no quotes
    assert body["output_config"]["format"]["schema"] == theirs


def through(client):
    if isinstance(client, anthropic.Anthropic):
        return client.messages.create(model="m", messages=list(HELLO.messages), max_tokens=8)
    return client.chat.completions.create(model="m", messages=list(HELLO.messages))


DATED = {"AZURE_OPENAI_ENDPOINT": "", "OPENAI_API_VERSION": "2024-10-21"}


@pytest.mark.parametrize(
    ("ours", "theirs", "environment"),
    [
        (OpenAIBackend, "OpenAI", {"OPENAI_BASE_URL": "/v1", "OPENAI_API_KEY": "key"}),
        (
            OpenAIBackend,
            "OpenAI",
            {"OPENAI_BASE_URL": "/a/", "OPENAI_API_KEY": "key"}
            | {"OPENAI_ORG_ID": "org", "OPENAI_PROJECT_ID": "project"},
        ),
        (AzureBackend, "AzureOpenAI", {**DATED, "AZURE_OPENAI_API_KEY": "key"}),
        (AzureBackend, "AzureOpenAI", {**DATED, "AZURE_OPENAI_AD_TOKEN": "token"}),
        (AnthropicBackend, "Anthropic", {"ANTHROPIC_BASE_URL": "", "ANTHROPIC_API_KEY": "key"}),
        (AnthropicBackend, "Anthropic", {"ANTHROPIC_BASE_URL": "/a", "ANTHROPIC_AUTH_TOKEN": "t"}),
    ],
)
def test_one_environment_sends_us_and_the_sdk_to_one_place(ours, theirs, environment, monkeypatch):
    with serve(lambda _: (200, {**message(), **completion("Hi")})) as server:
        for name, value in environment.items():
            origin = server.url.removesuffix("/v1") * name.endswith(("_URL", "_ENDPOINT"))
            monkeypatch.setenv(name, origin + value)
        trio.run(ask, ours("m"))
        with getattr(anthropic if theirs == "Anthropic" else openai, theirs)() as client:
            through(client)
    first, second = ([sent.target, *map(sent.headers.get, ROUTING)] for sent in server.requests)
    assert first == second


def chat_completion(finish, **said):
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 40,
        "total_tokens": 140,
        "prompt_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 6},
        "completion_tokens_details": {"reasoning_tokens": 30},
    }
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", **said}}
    fields = {"id": "1", "created": 0, "model": "m", "object": "chat.completion"}
    return openai.types.chat.ChatCompletion.model_validate(
        {**fields, "choices": [choice], "usage": usage}
    )


def anthropic_message(stop_reason, *blocks, **fields):
    usage = {
        "input_tokens": 30,
        "cache_creation_input_tokens": 6,
        "cache_read_input_tokens": 64,
        "output_tokens": 40,
        "output_tokens_details": {"thinking_tokens": 30},
    }
    fields |= {"id": "1", "model": "m", "role": "assistant", "type": "message", "usage": usage}
    return anthropic.types.Message.model_validate(
        {**fields, "content": blocks, "stop_reason": stop_reason}
    )


THOUGHT = {"type": "thinking", "thinking": "Hmm", "signature": ""}
HI = {"type": "text", "text": "Hi"}
SPENT = (
    "all tokens were spent on reasoning; raise max_tokens (--reply-tokens, or "
    "--reflection-reply-tokens) or turn thinking off"
)
WHY = {"type": "refusal", "explanation": "No", "category": "reasoning_extraction"}


@pytest.mark.parametrize(
    ("body", "text", "finish", "note"),
    [
        (chat_completion("stop", content="Hi"), "Hi", "stop", ""),
        (chat_completion("length"), "", "length", SPENT),
        (chat_completion("stop", refusal="No"), "", "refusal", "the model refused: No"),
        (anthropic_message("end_turn", THOUGHT, HI, HI), "HiHi", "stop", ""),
        (anthropic_message("stop_sequence", HI), "Hi", "stop", ""),
        (anthropic_message("max_tokens", THOUGHT), "", "length", SPENT),
        (anthropic_message("model_context_window_exceeded", HI), "Hi", "length", ""),
        (
            anthropic_message("refusal", HI, stop_details=WHY),
            "",
            "refusal",
            "the model refused: No (category reasoning_extraction)",
        ),
    ],
)
async def test_replies_of_the_sdks_types_are_read(body, text, finish, note):
    provider = AnthropicBackend if isinstance(body, anthropic.types.Message) else OpenAIBackend
    assert await answered(provider, body) == Reply(text, finish, 100, 40, note, 64, 30, 6)


@pytest.mark.parametrize(
    ("status", "kind", "said", "meaning"),
    [
        (400, "invalid_request_error", "prompt is too long: 9 tokens > 8 maximum", RequestRefused),
        (400, "invalid_request_error", "Your credit balance is too low", ModelUnavailable),
        (400, "invalid_request_error", "max_tokens: 99 > 8, which is the most", ModelUnavailable),
        (400, "invalid_request_error", "top_k: Extra inputs are not permitted", ModelUnavailable),
        (401, "authentication_error", "invalid x-api-key", ModelUnavailable),
        (402, "billing_error", "", ModelUnavailable),
        (403, "permission_error", "", ModelUnavailable),
        (404, "not_found_error", "model: m", ModelUnavailable),
        (429, "rate_limit_error", "", TransientError),
        (500, "api_error", "", TransientError),
        (504, "timeout_error", "", TransientError),
        (529, "overloaded_error", "", TransientError),
        (200, "overloaded_error", "", TransientError),
    ],
)
async def test_errors_of_anthropics_type_are_told_apart(status, kind, said, meaning):
    text = json.dumps({"type": "error", "error": {"type": kind, "message": said}})
    with pytest.raises(meaning) as caught:
        await answered(
            AnthropicBackend, anthropic.types.ErrorResponse.model_validate_json(text), status
        )
    assert "OPENAI" not in str(caught.value)


@pytest.mark.parametrize("name", ["gpt-6-luna", "responses/gpt-6-luna"])
def test_requests_with_cache_marks_have_openais_type_in_both_apis(name):
    long = ({"role": "system", "content": "Be brief. " * 500}, *TALK[1:])
    backend = OpenAIBackend(name)
    backend.http_request(Request(long[:2]))  # a system text is marked once it repeats
    sent = backend.http_request(attrs.evolve(FULL, messages=long, extra=None))
    params = openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming
    assert "prompt_cache_breakpoint" in json.dumps(sent.body)
    if sent.api == "chat":
        assert conforms(sent.body, openai_params())
        return
    # The union of all input items is slow to build, and ours are of one kind.
    fields = typing.get_type_hints(params)
    assert all(conforms(v, fields[k]) for k, v in sent.body.items() if k != "input")
    assert conforms(sent.body["input"], list[openai.types.responses.EasyInputMessageParam])
    assert sent.body["text"]["format"]["schema"] == SCHEMA
    assert sent.body["reasoning"] == {"effort": "none"}


def output(*parts):
    said = {"id": "1", "type": "message", "role": "assistant", "status": "completed"}
    return openai.types.responses.ResponseOutputMessage(**said, content=parts).model_dump()


@pytest.mark.parametrize(
    ("item", "reason", "text", "fault"),
    [
        (output({"type": "output_text", "text": "Hi", "annotations": []}), None, "Hi", None),
        (output({"type": "refusal", "refusal": "No"}), None, "", "refused"),
        (output(), "content_filter", "", "filtered"),
        ({"type": "reasoning"}, "max_output_tokens", "", "cut_off"),
    ],
)
async def test_responses_of_the_sdks_types_are_read(item, reason, text, fault):
    usage = openai.types.responses.ResponseUsage(
        input_tokens=100,
        input_tokens_details={"cached_tokens": 64, "cache_write_tokens": 6},
        output_tokens=40,
        output_tokens_details={"reasoning_tokens": 30},
        total_tokens=140,
    )
    body = {"output": [item], "usage": usage.model_dump(), "incomplete_details": {"reason": reason}}
    with serve(
        lambda _: (200, {**body, "status": "incomplete" if reason else "completed"})
    ) as server:
        reply = await ask(OpenAIBackend("responses/m", base_url=server.url))
    assert (reply.text, reply.fault) == (text, fault)
    assert attrs.evolve(reply, text="", finish="stop", note="", filtered=False) == Reply(
        "", "stop", 100, 40, "", 64, 30, 6
    )


WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}
ASKED = {"name": "weather", "arguments": '{"tags": ["Oslo"]}'}
CALLS = [{"id": id, "type": "function", "function": ASKED} for id in "ab"]
WITH_TOOLS = Request(
    (
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "tool_calls": CALLS},
        *({"role": "tool", "tool_call_id": id, "content": "3 C"} for id in "ab"),
    ),
    tools=({"type": "function", "function": WEATHER},),
    extra={"tool_choice": "required", "parallel_tool_calls": False},
)


async def calling(provider, name, answer, request=WITH_TOOLS):
    with serve(lambda _: (200, answer)) as server:
        reply = await ask(provider(name, base_url=server.url, api_key="key"), request)
    assert (reply.tool_calls, reply.fault) == ((ToolCall(**ASKED),), None)
    return server.requests[0].body


@pytest.mark.parametrize("provider", [OpenAIBackend, AzureBackend, OpenRouterBackend])
async def test_tools_go_to_chat_completions(provider):
    call = openai.types.chat.ChatCompletionMessageFunctionToolCall(**CALLS[0]).model_dump()
    body = await calling(provider, "m", completion(None, "tool_calls", tool_calls=[call]))
    assert body["tools"] == list(WITH_TOOLS.tools) and conforms(body, openai_params())


async def test_tools_go_to_the_responses_api():
    types = openai.types.responses
    call = types.ResponseFunctionToolCall(type="function_call", call_id="c", **ASKED)
    body = await calling(OpenAIBackend, "responses/m", {"output": [call.model_dump()]})
    assert body["tools"] == [{"type": "function", "strict": False, **WEATHER}]
    kinds = [item.get("type") for item in body["input"]]
    assert kinds == [None, *2 * ["function_call"], *2 * ["function_call_output"]]
    assert conforms(body, types.response_create_params.ResponseCreateParamsNonStreaming)


async def test_tools_go_to_anthropic():
    call = anthropic.types.ToolUseBlock(
        type="tool_use", id="c", name="weather", input={"tags": ["Oslo"]}
    )
    answer = {**message(stop_reason="tool_use"), "content": [call.model_dump()]}
    body = await calling(AnthropicBackend, "m", answer)
    assert body["tools"][0]["input_schema"] == SCHEMA
    assert body["tool_choice"] == {"type": "any", "disable_parallel_tool_use": True}
    assert [block["tool_use_id"] for block in body["messages"][2]["content"]] == ["a", "b"]
    assert conforms(body, anthropic_params())


async def test_tools_go_to_ollama_with_arguments_as_objects():
    call = {"function": {"name": "weather", "arguments": {"tags": ["Oslo"]}}}
    answer = {"message": {"content": "", "tool_calls": [call]}, "done": True}
    body = await calling(OllamaBackend, "m", answer, attrs.evolve(WITH_TOOLS, extra=None))
    assert body["tools"] == list(WITH_TOOLS.tools)
    assert body["messages"][1]["tool_calls"][0] == {"id": "a", **call}
    with pytest.raises(ModelUnavailable, match="tool_choice"):
        await calling(OllamaBackend, "m", answer)

"""Names, addresses and each provider's own habits."""

import json

import attrs
import pytest
from loopback import completion, serve
from served import HELLO, PICTURE, ask, error, in_any_dialect

from flashevolve import Model, Reply, Request
from flashevolve.adapters.models.http.bodies import is_strict
from flashevolve.errors import ConfigError, ModelUnavailable, RequestRefused, TransientError
from flashevolve.models.model import connect, http_request

OK = (200, in_any_dialect("Hi"))
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
HTTP = ["openai", "azure", "anthropic", "openrouter", "ollama", "hosted_vllm"]


def backend(prefix, server, **options):
    options = {"base_url": server.url, "api_key": "key", **options}
    return connect(Model(f"{prefix}/m", options=options))


async def sent(prefix, request, **options):
    with serve(lambda _: OK) as server:
        await ask(backend(prefix, server, **options), request)
    return server.requests[0]


@pytest.mark.parametrize(
    ("source", "name", "endpoint"),
    [
        ("gpt-6-luna", "gpt-6-luna", "https://api.openai.com/v1"),
        ("o3", "o3", "https://api.openai.com/v1"),
        ("ft:gpt-6-luna:me::1", "ft:gpt-6-luna:me::1", "https://api.openai.com/v1"),
        ("claude-haiku-4-5", "claude-haiku-4-5", "https://api.anthropic.com"),
        ("openrouter/openai/gpt-6-luna", "openai/gpt-6-luna", "https://openrouter.ai/api/v1"),
        ("ollama_chat/qwen3:8b", "qwen3:8b", "http://127.0.0.1:11434"),
        ("hosted_vllm/Qwen/Qwen3-8B", "Qwen/Qwen3-8B", "http://127.0.0.1:8000/v1"),
    ],
)
def test_names_lead_to_their_service(source, name, endpoint):
    found = connect(Model(source))
    assert (found.name, found.endpoint) == (name, endpoint)


@pytest.mark.parametrize("source", ["olmo", "opnai/m", "openai/", ""])
def test_another_name_lists_the_providers(source):
    with pytest.raises(ConfigError, match=r"PROVIDER/NAME.*anthropic"):
        connect(Model(source))


@pytest.mark.parametrize("prefix", ["anthropic", "openrouter"])
async def test_a_missing_key_is_named_before_any_request(prefix, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another provider's")
    with pytest.raises(ModelUnavailable, match=f"Set {prefix.upper()}_API_KEY"):
        await connect(Model(f"{prefix}/m")).open()


def test_azure_says_that_it_needs_an_address():
    with pytest.raises(ConfigError, match="AZURE_API_BASE"):
        connect(Model("azure/m"))


@pytest.mark.parametrize(
    ("prefix", "variable", "path", "target", "header"),
    [
        ("openai", "OPENAI", "/v1", "/v1/chat/completions", "authorization"),
        ("azure", "AZURE", "/", "/openai/v1/chat/completions", "api-key"),
        ("azure", "AZURE", "/openai/v1/", "/openai/v1/chat/completions", "api-key"),
        (
            "azure",
            "AZURE",
            "/openai/deployments/other/chat/completions?api-version=2024-10-21",
            "/openai/deployments/m/chat/completions?api-version=2024-10-21",
            "api-key",
        ),
        ("anthropic", "ANTHROPIC", "/v1/messages", "/v1/messages", "x-api-key"),
        ("openrouter", "OPENROUTER", "/api/v1", "/api/v1/chat/completions", "authorization"),
        ("ollama", "OLLAMA", "/v1", "/api/chat", "authorization"),
        ("hosted_vllm", "HOSTED_VLLM", "", "/v1/chat/completions", "authorization"),
    ],
)
async def test_litellms_variables_are_read(prefix, variable, path, target, header, monkeypatch):
    with serve(lambda _: OK) as server:
        monkeypatch.setenv(f"{variable}_API_BASE", server.url.removesuffix("/v1") + path)
        monkeypatch.setenv(f"{variable}_API_KEY", "sesame\r\n")
        assert (await ask(connect(Model(f"{prefix}/m")))).text == "Hi"
    assert server.requests[0].target == target
    assert server.requests[0].headers[header].removeprefix("Bearer ") == "sesame"


@pytest.mark.parametrize(
    ("host", "endpoint"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":9", "http://127.0.0.1:9"),
        ("box", "http://box:11434"),
        ("[::1]:9", "http://[::1]:9"),
        ("https://box", "https://box"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(host, endpoint, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert connect(Model("ollama/m")).endpoint == endpoint


async def test_ollama_gets_its_own_form_and_may_not_cut_the_prompt():
    extra = {"num_ctx": 8192, "stop": "END", "keep_alive": "1h"}
    body = (
        await sent("ollama", Request(HELLO.messages, 8, 0, 0, SCHEMA, extra, thinking=False))
    ).body
    assert body["options"] == {"temperature": 0, "num_predict": 8, "num_ctx": 8192, "stop": ["END"]}
    assert (body["format"], body["keep_alive"]) == (SCHEMA, "1h")
    assert [body[name] for name in ("stream", "think", "truncate", "shift")] == [False] * 4


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"max_tokens": 9}, {"options": {"num_predict": 9}}),
        ({"max_completion_tokens": 9}, {"options": {"num_predict": 9}}),
        ({"reasoning_effort": "high"}, {"think": "high"}),
        ({"reasoning_effort": "none"}, {"think": False}),
        ({"response_format": {"type": "json_object"}}, {"format": "json"}),
        ({"response_format": {"json_schema": {"schema": SCHEMA}}}, {"format": SCHEMA}),
    ],
)
async def test_ollama_gets_openais_fields_under_its_own_names(extra, expected):
    body = (await sent("ollama", attrs.evolve(HELLO, extra=extra))).body
    assert body.items() >= {"options": {}, **expected}.items()


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("openai", {"reasoning_effort": "medium"}),
        ("anthropic", {"thinking": {"type": "adaptive"}}),
        ("openrouter", {"reasoning": {"enabled": True}}),
        ("ollama", {"think": True}),
        ("hosted_vllm", {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}),
    ],
)
async def test_the_thinking_switch(prefix, expected):
    body = (await sent(prefix, attrs.evolve(HELLO, thinking=True))).body
    assert body.items() >= expected.items()
    assert (await sent(prefix, HELLO)).body.keys().isdisjoint(expected)


@pytest.mark.parametrize("prefix", HTTP)
async def test_a_rejected_schema_moves_into_the_prompt(prefix, caplog):
    def as_a_field(body):
        return "properties" in str({**body, "messages": None})

    with serve(lambda body: (400, error()) if as_a_field(body) else OK) as server:
        model = backend(prefix, server)
        for _ in range(2):
            assert (await ask(model, attrs.evolve(HELLO, schema=SCHEMA))).text == "Hi"
    assert [as_a_field(each.body) for each in server.requests] == [True, False, False]
    assert json.dumps(SCHEMA) in str(server.requests[-1].body["messages"])
    assert caplog.text.count("rejects a schema") == 1


async def test_other_schemas_are_tried_until_the_server_is_plainly_at_fault():
    with serve(lambda body: (400, error()) if "response_format" in body else OK) as server:
        model = backend("openai", server)
        for number in range(6):
            await ask(model, attrs.evolve(HELLO, schema={"const": number}))
    assert sum("response_format" in each.body for each in server.requests) == 3


@pytest.mark.parametrize(
    ("answer", "requests"), [((400, error()), 2), ((400, error("prompt is too long")), 1)]
)
async def test_a_schema_is_not_blamed_for_another_fault(answer, requests):
    with serve(lambda _: answer) as server:
        model = backend("openai", server)
        with pytest.raises(RequestRefused):
            await ask(model, attrs.evolve(HELLO, schema=SCHEMA))
        assert len(server.requests) == requests
        server.handler = lambda _: OK
        await ask(model, attrs.evolve(HELLO, schema=SCHEMA))
    assert "response_format" in server.requests[-1].body


def test_only_a_closed_schema_is_called_strict():
    closed = {**SCHEMA, "additionalProperties": False}
    assert is_strict(closed)
    assert not is_strict({**closed, "required": []})
    assert not is_strict({**closed, "properties": {"a": {"type": "array", "items": SCHEMA}}})


@pytest.mark.parametrize(
    ("prefix", "said"),
    [
        ("openai", "Unsupported value: 'temperature' does not support 0 with this model."),
        ("anthropic", "temperature: Extra inputs are not permitted"),
    ],
)
async def test_a_model_that_takes_no_temperature_goes_without_and_says_so(prefix, said, caplog):
    with serve(lambda body: (400, error(said)) if "temperature" in body else OK) as server:
        model = backend(prefix, server)
        with pytest.warns(UserWarning, match="m rejects a temperature") as warned:
            await ask(model, attrs.evolve(HELLO, temperature=0))
        assert len(warned) == 1
        await ask(model, attrs.evolve(HELLO, temperature=0))
    assert len(server.requests) == 3
    assert "m rejects a temperature" in caplog.text


async def test_a_temperature_out_of_range_is_the_users_to_mend():
    answer = 400, error("temperature must be at most 2", param="temperature")
    with serve(lambda _: answer) as server, pytest.raises(ModelUnavailable, match="temperature"):
        await ask(backend("openai", server), attrs.evolve(HELLO, temperature=9))


@pytest.mark.parametrize(
    ("prefix", "answer", "meaning", "said"),
    [
        ("azure", (404, error(code="DeploymentNotFound")), ModelUnavailable, "AZURE_API_BASE"),
        ("azure", (400, error(code="content_filter")), RequestRefused, "No"),
        ("openrouter", (200, error(code=502, metadata={"raw": "gone"})), TransientError, "gone"),
        ("openrouter", (402, error()), ModelUnavailable, "add credit"),
        ("openrouter", (401, error()), ModelUnavailable, "OPENROUTER_API_KEY"),
        ("anthropic", (429, error(), {"x-should-retry": "false"}), ModelUnavailable, "not help"),
        (
            "anthropic",
            (429, error(details={"error_code": "enforced_spend_limit_reached"})),
            ModelUnavailable,
            "spending limit",
        ),
        ("anthropic", (200, completion("Another API's")), TransientError, "no chat completion"),
        ("ollama", (404, {"error": "model 'm' not found"}), ModelUnavailable, "model's name"),
        ("ollama", (503, {"error": "server busy"}), TransientError, "busy"),
    ],
)
async def test_errors_are_told_apart_by_their_body(prefix, answer, meaning, said):
    with serve(lambda _: answer) as server, pytest.raises(meaning, match=said):
        await ask(backend(prefix, server))


async def test_ollamas_reply_is_read():
    body = {"message": {"content": "", "thinking": "Hmm"}, "done": True, "done_reason": "length"}
    with serve(lambda _: (200, {**body, "prompt_eval_count": 7, "eval_count": 3})) as server:
        reply = await ask(backend("ollama", server))
    assert attrs.evolve(reply, note="") == Reply("", "length", 7, 3)
    assert "spent on reasoning" in reply.note


@pytest.mark.parametrize("prefix", HTTP)
async def test_every_provider_uses_the_proxy_except_on_loopback(prefix, monkeypatch):
    with serve(lambda _: (200, in_any_dialect("Proxied"))) as proxy, serve(lambda _: OK) as server:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
        assert (await ask(backend(prefix, server))).text == "Hi"
        distant = backend(prefix, server, base_url="http://model.invalid")
        assert (await ask(distant)).text == "Proxied"


@pytest.mark.parametrize("prefix", HTTP)
async def test_an_image_reaches_every_provider(prefix):
    assert "AAAA" in str((await sent(prefix, PICTURE)).body)


@pytest.mark.parametrize(
    ("prefix", "answer", "cause", "said"),
    [
        ("azure", (400, error(code="content_filter")), "filtered", "No"),
        ("ollama", (400, {"error": "input exceeds the context length"}), "too_long", "num_ctx"),
        ("hosted_vllm", (400, error("m is not a multimodal model")), "unsupported", "no images"),
        ("openai", (500, error("image input is not supported")), "unsupported", "no images"),
        ("openrouter", (404, error("None that support image input")), "unsupported", "no images"),
        ("openai", (400, error("You uploaded an unsupported image.")), "other", "uploaded"),
        ("openai", (400, error("The user's turn is odd; stop.")), "other", "odd"),
    ],
)
async def test_a_refusal_has_its_cause(prefix, answer, cause, said):
    asked = attrs.evolve(PICTURE, extra={"user": "me", "stop": "END"})
    with serve(lambda _: answer) as server, pytest.raises(RequestRefused, match=said) as caught:
        await ask(backend(prefix, server), asked)
    assert caught.value.cause == cause


async def test_a_model_that_must_reason_is_asked_to_reason_little():
    rejected = 400, error("'reasoning_effort' does not support 'none' with this model.")
    with (
        serve(lambda body: rejected if body["reasoning_effort"] == "none" else OK) as server,
        pytest.warns(UserWarning, match="using the effort low"),
    ):
        await ask(backend("openai", server), attrs.evolve(HELLO, thinking=False))
    assert server.requests[1].body["reasoning_effort"] == "low"


@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        ({"prompt_tokens": 12, "completion_tokens": 2, "total_tokens": 331}, (12, 319)),
        ({"prompt_tokens": 12, "completion_tokens": 319, "total_tokens": 331}, (12, 319)),
        ({"prompt_tokens": 0, "completion_tokens": 319, "total_tokens": 331}, (12, 319)),
    ],
)
async def test_tokens_that_only_the_total_shows_are_counted(usage, counted):
    with serve(lambda _: (200, {**completion("Hi"), "usage": usage})) as server:
        reply = await ask(backend("openai", server))
    assert (reply.prompt_tokens, reply.completion_tokens) == counted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("prefix", HTTP)
async def test_the_request_that_was_served_can_be_written_again_without_secrets(prefix):
    rejected = 400, error("temperature is not supported")
    with serve(lambda body: rejected if "temperature" in str(body) else OK) as server:
        options = {"base_url": f"{server.url}?sig=hunter2", "api_key": "hunter2"}
        model = Model(f"{prefix}/m", thinking=False, extra={"seed": 1}, options=options)
        asked = attrs.evolve(HELLO, temperature=0, thinking=False, extra={"seed": 1})
        reply = await ask(connect(model), asked)
    again = http_request(model, {"messages": HELLO.messages, "temperature": 0}, reply.adjustments)
    served = server.requests[-1]
    assert again.body == served.body
    assert again.url.endswith(served.target.partition("?")[0])
    assert served.headers.items() >= again.headers.items()
    assert served.headers[again.key_header].endswith("hunter2")
    assert "hunter2" not in repr(again)


async def test_a_schema_that_cannot_be_strict_is_sent_loosely():
    def is_sent_strict(body):
        return body["response_format"]["json_schema"]["strict"]

    asked = attrs.evolve(HELLO, schema={**SCHEMA, "additionalProperties": False})
    with serve(lambda body: (400, error()) if is_sent_strict(body) else OK) as server:
        model = backend("openai", server)
        replies = [await ask(model, asked) for _ in range(2)]
    assert [is_sent_strict(each.body) for each in server.requests] == [True, False, False]
    assert replies[1].adjustments == ("loose_schema",)


def test_openai_is_told_to_store_nothing_and_other_servers_get_no_such_field():
    assert connect(Model("gpt-6-luna")).http_request(HELLO).body["store"] is False
    assert (
        connect(Model("gpt-6-luna"))
        .http_request(attrs.evolve(HELLO, extra={"store": True}))
        .body["store"]
        is True
    )
    elsewhere = Model("gpt-6-luna", options={"base_url": "http://127.0.0.1:1/v1"})
    assert "store" not in connect(elsewhere).http_request(HELLO).body


@pytest.mark.parametrize("prefix", ["anthropic", "openai"])
async def test_custom_headers_come_from_the_environment_and_give_way_to_options(
    prefix, monkeypatch
):
    variable = f"{prefix.upper()}_CUSTOM_HEADERS"
    monkeypatch.setenv(variable, "Anthropic-Workspace-Id:wrkspc_1\nx-team: a:b\n\nx-user: ann")
    headers = (await sent(prefix, HELLO, headers={"X-User": "bo"})).headers
    wanted = {"anthropic-workspace-id": "wrkspc_1", "x-team": "a:b", "x-user": "bo"}
    assert {name: headers[name] for name in wanted} == wanted
    assert "x-team" not in (await sent("openrouter", HELLO)).headers
    monkeypatch.setenv(variable, "a-secret-with-no-name")
    with pytest.raises(ConfigError, match=f"^{variable} must have one 'Name: value' on each line$"):
        await sent(prefix, HELLO)


@pytest.mark.parametrize(
    ("said", "header"),
    [
        ("anthropic-workspace-id is required for this key", "anthropic-workspace-id"),
        ("The `X-Team-Id` header is required.", "x-team-id"),
        ("Missing required header: x-team-id", "x-team-id"),
    ],
)
async def test_a_missing_header_suspends_the_run_at_once_and_is_named(said, header):
    advice = f"ANTHROPIC_CUSTOM_HEADERS='{header}: VALUE'"
    with (
        serve(lambda _: (400, error(said))) as server,
        pytest.raises(ModelUnavailable, match=advice),
    ):
        await ask(backend("anthropic", server), attrs.evolve(HELLO, schema=SCHEMA))
    assert len(server.requests) == 1

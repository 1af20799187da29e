import importlib.util
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trio
from agent_upstream import ANTHROPIC_KEY, OPENAI_KEY, SAID, chat, job_of, message, tool_using_model

import flashevolve as fe
from flashevolve.adapters.evolve.agent import endpoint
from flashevolve.adapters.evolve.agent.forwarding import SERVICES
from flashevolve.adapters.evolve.agent.project import Project
from flashevolve.adapters.evolve.agent.runner import Runner
from flashevolve.errors import RunFailed
from flashevolve.usercode import current_channel

CHAT, MESSAGES = "/openai/v1/chat/completions", "/anthropic/v1/messages"
RESPONSES = "/openai/v1/responses"
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Weather?"}]}


def as_agent(act, hidden=()):
    """A function for `job_of` that gives `act` a client with a rollout's token."""

    def function():
        with endpoint.open_access(current_channel.get(), hidden) as access:
            headers = {"authorization": f"Bearer {access.token}"}
            with httpx.Client(
                base_url=access.url, headers=headers, verify=False, trust_env=False
            ) as client:
                return act(client)

    return function


def outcome(act, **settings):
    return fe.run(job_of(as_agent(act), **settings)).pool.best.data


def post(path=CHAT, body=ASKED, **options):
    def act(client):
        response = client.post(path, json=body, **options)
        return [response.status_code, response.json()]

    return act


def holds(whole, part):
    """Whether one JSON value has all that another has. SDKs add fields as they reassemble."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_real_clients_use_tools_and_streams_with_no_change(upstream, project, tmp_path):
    for package in ("openai", "anthropic", "agents", "pydantic_ai"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    script = str(Path(__file__).with_name("real_clients.py"))
    runner = Runner(command=(sys.executable, script), project=Project(root=project), seconds=300)
    result = fe.run(job_of(lambda: runner.run(SERVICES, {}, {}, True), tmp_path / "run"))
    rollout = result.pool.best.data
    assert rollout["status"] == 0, rollout["stderr"]
    printed = json.loads(rollout["stdout"].strip().split("\n")[-1])
    assert printed["said"] == [SAID] * 8
    assert len(printed["pairs"]) == 6
    for whole, streamed in printed["pairs"]:
        assert holds(streamed, whole), (whole, streamed)

    assert not any("stream" in each.body for each in upstream.requests)
    paths = {each.target.partition("?")[0] for each in upstream.requests}
    assert paths == {"/v1/chat/completions", "/v1/responses", "/v1/messages"}
    assert rollout["calls"] == result.model_calls == len(upstream.requests) == 28
    assert (result.tokens, result.cached_tokens) == (28 * 110, 28 * 60)
    assert rollout["transcript"].count("tool result: sunny in Oslo") == 8
    assert rollout["transcript"].count('tool call: weather({"city": "Oslo"})') == 14
    assert rollout["transcript"].count("system: Be brief.") == 1
    assert "Hm." not in rollout["transcript"]


def test_the_upstream_gets_the_real_key_and_the_log_gets_none(upstream, tmp_path):
    upstream.handler = lambda body: (200, {**chat(False), "content": [], "echo": OPENAI_KEY})
    leaky = {**ASKED, "user": f"I found {OPENAI_KEY}", "tools": [{"b": 1, "a": 2}]}

    def act(client):
        first = client.post(CHAT, json=leaky, headers={"x-other": "dropped"}).json()
        token = client.headers.pop("authorization").split()[1]
        headers = {"x-api-key": token, "anthropic-beta": "b1", "anthropic-version": "2023-06-01"}
        headers["anthropic-workspace-id"] = "wrkspc_1"
        client.post(f"{MESSAGES}?beta=true", json=ASKED, headers=headers).raise_for_status()
        return first["echo"]

    result = fe.run(job_of(as_agent(act, [OPENAI_KEY]), tmp_path))
    to_openai, to_anthropic = upstream.requests
    assert result.pool.best.data == "[redacted]"
    assert to_openai.body == {**leaky, "user": "I found [redacted]"}
    assert list(to_openai.body["tools"][0]) == ["b", "a"]
    assert to_openai.headers["authorization"] == f"Bearer {OPENAI_KEY}"
    assert "x-other" not in to_openai.headers
    assert to_anthropic.target == "/v1/messages?beta=true"
    assert to_anthropic.headers["x-api-key"] == ANTHROPIC_KEY
    assert holds(to_anthropic.headers, {"anthropic-beta": "b1", "anthropic-version": "2023-06-01"})
    assert to_anthropic.headers["anthropic-workspace-id"] == "wrkspc_1"
    log = (tmp_path / "events.jsonl").read_text()
    assert not any(secret in log for secret in (OPENAI_KEY, ANTHROPIC_KEY, "sk-rollout"))


def test_a_token_works_only_while_its_rollout_runs(upstream):
    url, token = outcome(lambda client: [str(client.base_url), client.headers["authorization"]])
    for headers in ({"authorization": token}, {"x-api-key": "other"}, {}):
        response = httpx.post(
            url + CHAT, json=ASKED, headers=headers, verify=False, trust_env=False
        )
        assert response.status_code == 401
        assert "OPENAI_API_KEY" in response.json()["error"]["message"]
    assert upstream.requests == []


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/openai/v1/files", {}, 404, "POST /openai/files is not forwarded"),
        (RESPONSES, {"input": "a", "background": True}, 400, "`background` is not forwarded"),
        (RESPONSES, {"input": "a", "conversation": "c"}, 400, "`conversation` is not forwarded"),
        (CHAT, [1], 400, "must be a JSON object"),
        (CHAT, {"model": "m" * 2000}, 413, "at most"),
    ],
)
def test_a_request_that_cannot_be_forwarded_is_told_why(
    upstream, monkeypatch, path, body, status, said
):
    monkeypatch.setattr(endpoint, "MAX_BODY", 1000)
    answered, error = outcome(post(path, body))
    assert (answered, upstream.requests) == (status, [])
    assert said in error["error"]["message"]


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"code": "context_length_exceeded", "message": "Too long."}),
        (400, {"param": "temperature", "message": "Unsupported parameter."}),
        (404, {"code": "model_not_found", "message": "No such model."}),
    ],
)
def test_an_error_that_the_agent_may_handle_reaches_it_whole(upstream, status, error):
    upstream.handler = lambda body: (status, {"error": error})
    assert outcome(post()) == [status, {"error": error}]


def test_the_gate_retries_what_is_passing(upstream):
    answers = iter([(429, {}, {"retry-after": "0"}), (200, "<html>"), (200, chat(False))])
    upstream.handler = lambda body: next(answers)
    assert outcome(post()) == [200, chat(False)]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "Invalid API key"),
        (400, "Your credit balance is too low"),
        (400, "anthropic-workspace-id is required"),
    ],
)
def test_a_fault_of_the_account_suspends_the_run_and_a_resume_repeats_no_call(
    upstream, tmp_path, status, message
):
    working = upstream.handler
    upstream.handler = lambda body: (
        (status, {"error": {"message": message}}) if "n" in body else working(body)
    )
    job = job_of(
        as_agent(lambda client: [post()(client), post(body={**ASKED, "n": 1})(client)]), tmp_path
    )
    with pytest.raises(RunFailed, match=message):
        fe.run(job)
    upstream.handler = working
    assert [status for status, _ in fe.run(job).pool.best.data] == [200, 200]
    assert ["n" in each.body for each in upstream.requests] == [False, True, True]
    fe.replay(tmp_path, workflow=job.workflow)


def test_embeddings_are_priced_and_free_routes_are_free(upstream):
    embedded = {"data": [{"embedding": [0.5] * 500}], "usage": {"prompt_tokens": 1_000_000}}
    upstream.handler = lambda body: (200, embedded if "input" in body else {"input_tokens": 5000})
    upstream.pages["/v1/models"] = 200, {"data": [{"id": "m"}] * 200}
    upstream.pages["/v1/models/m"] = 200, {"id": "m"}
    asked = {"model": "text-embedding-3-small", "input": ["a", "b"]}

    def act(client):
        return [
            post("/openai/v1/embeddings", asked)(client)[1],
            post(f"{MESSAGES}/count_tokens")(client)[1],
            len(client.get("/openai/v1/models").json()["data"]),
            client.get("/openai/v1/models/m").json(),
        ]

    result = fe.run(job_of(as_agent(act), budget=fe.Budget(cost=5)))
    assert result.pool.best.data == [embedded, {"input_tokens": 5000}, 200, {"id": "m"}]
    assert upstream.requests[1].body == ASKED
    assert 0 <= result.tokens - 1_000_000 <= 7
    assert result.cost == pytest.approx(0.02)


CLAUDE = {**ASKED, "model": "claude-sonnet-5-5", "max_tokens": 100}
HOUR = {
    "cache_creation_input_tokens": 100_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 100_000},
}
COMPACTION = {"type": "compaction", "input_tokens": 150_000, "output_tokens": 3000}


@pytest.mark.parametrize(
    ("path", "asked", "usage", "cost"),
    [
        (
            CHAT,
            {**ASKED, "model": "gpt-6.2-sol", "service_tier": "fast"},
            {"prompt_tokens": 100_000},
            0.4,
        ),
        (MESSAGES, CLAUDE, HOUR, 0.4),
        (MESSAGES, CLAUDE, {"server_tool_use": {"web_search_requests": 10}}, 0.1),
        (MESSAGES, CLAUDE, {"iterations": [COMPACTION]}, 0.33),
    ],
)
def test_a_call_is_priced_in_full(upstream, path, asked, usage, cost):
    counts = {"input_tokens": 1, "output_tokens": 1}
    upstream.handler = lambda body: (200, {**chat(False), "content": [], "usage": counts | usage})
    result = fe.run(job_of(as_agent(post(path, asked)), budget=fe.Budget(cost=5)))
    assert result.cost == pytest.approx(cost, abs=0.001)


def test_a_cap_leaves_room_for_the_thinking_that_the_agent_asks_for(upstream):
    upstream.handler = lambda body: (200, message(False))
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    asked = {**CLAUDE, "max_tokens": 16_000, "thinking": thinking}
    act = as_agent(lambda client: [post(MESSAGES, asked)(client) for _ in range(2)])
    fe.run(job_of(act, budget=fe.Budget(cost=1)))
    assert [each.body["max_tokens"] > 10_000 for each in upstream.requests] == [True, True]


def test_a_websocket_is_told_to_use_http(upstream):
    headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    headers["sec-websocket-key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    assert outcome(lambda client: client.get(RESPONSES, headers=headers).status_code) == 426


def held_until(event, answer=tool_using_model):
    async def handler(body):
        await trio.to_thread.run_sync(event.wait, 60)
        return answer(body)

    return handler


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_slow_stream_is_kept_alive_in_a_form_that_clients_read(upstream, monkeypatch, api, fails):
    sdk = pytest.importorskip("anthropic" if api == "messages" else "openai")
    monkeypatch.setattr(endpoint, "PING_SECONDS", 0.01)
    refusal = 400, {"type": "error", "error": {"message": "Too odd."}}
    upstream.handler = held_until(begun := threading.Event(), *[lambda _: refusal] * fails)

    def act(client):
        url, key = str(client.base_url), client.headers["authorization"].split()[1]
        if api == "messages":
            opened = sdk.Anthropic(base_url=f"{url}/anthropic", api_key=key).messages.stream(
                **CLAUDE
            )
        elif api == "chat":
            opened = sdk.OpenAI(base_url=f"{url}/openai/v1", api_key=key).chat.completions.stream(
                **ASKED
            )
        else:
            opened = sdk.OpenAI(base_url=f"{url}/openai/v1", api_key=key).responses.stream(
                model="m", input="Weather?"
            )
        try:
            with opened as stream:
                begun.set()  # the headers have come, and the upstream has not yet answered
                return str([event.to_dict(warnings=False) for event in stream])
        except sdk.APIError as error:
            return f"raised {error}"

    said = outcome(act)
    assert ("Too odd." in said and said.startswith("raised")) if fails else "Oslo" in said
    assert len(upstream.requests) == 1


def test_a_client_that_gives_up_and_asks_again_pays_once(upstream, monkeypatch):
    abandon, noticed = endpoint.RolloutAccess.abandon, threading.Event()
    monkeypatch.setattr(endpoint.RolloutAccess, "abandon", lambda *a: (abandon(*a), noticed.set()))
    upstream.handler = held_until(noticed)

    def act(client):
        with pytest.raises(httpx.ReadTimeout):
            client.post(CHAT, json={"user": "a", **ASKED}, timeout=httpx.Timeout(60, read=0.2))
        assert noticed.wait(60)
        again = post(body={**ASKED, "user": "a"})
        return [again(client)[0], len(upstream.requests), again(client)[0]]

    assert outcome(act) == [200, 1, 200]
    assert len(upstream.requests) == 2  # a request that was answered may be asked anew


def test_an_agent_that_never_stops_calling_is_stopped_by_the_cap(upstream):
    def act(client):
        while client.post(CHAT, json={**ASKED, "max_tokens": 10}).is_success:
            pass

    result = fe.run(job_of(as_agent(act), budget=fe.Budget(tokens=1000)))
    assert result.stop_reason == "max_tokens"
    assert 700 < result.tokens == 110 * len(upstream.requests) <= 1100


@pytest.mark.parametrize("limit", [3, 200])
def test_the_gate_decides_how_many_rollouts_calls_are_in_flight(upstream, limit):
    flying, most, full = set(), [0], trio.Event()

    async def hold(body):
        flying.add(body["user"])
        most[0] = max(most[0], len(flying))
        if len(flying) == limit:
            full.set()
        await full.wait()
        await trio.sleep(0.01)
        flying.remove(body["user"])
        return 200, chat(False)

    def rollouts():
        channel = current_channel.get()

        def one(number):
            current_channel.set(channel)
            return as_agent(post(body={**ASKED, "user": number}, timeout=120))()[0]

        with ThreadPoolExecutor(count := max(12, limit)) as pool:
            return set(pool.map(one, range(count))) == {200}

    upstream.handler = hold
    assert fe.run(job_of(rollouts, concurrency=limit)).pool.best.data is True
    assert most == [limit]

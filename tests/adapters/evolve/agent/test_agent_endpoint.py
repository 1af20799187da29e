import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trio
from agent_upstream import ANTHROPIC_KEY, OPENAI_KEY, SAID, chat, job_of

import flashevolve as fe
from flashevolve.adapters.evolve.agent import endpoint
from flashevolve.adapters.evolve.agent.project import Project
from flashevolve.adapters.evolve.agent.routes import SERVICES
from flashevolve.adapters.evolve.agent.runner import Runner
from flashevolve.errors import RunFailed
from flashevolve.usercode.handle import current_channel

CHAT, MESSAGES = "/openai/v1/chat/completions", "/anthropic/v1/messages"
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
    ("status", "message"), [(401, "Invalid API key"), (400, "Your credit balance is too low")]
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


def test_embeddings_are_counted_and_free_routes_are_not(upstream):
    embedded = {"data": [{"embedding": [0.5] * 500}], "usage": {"prompt_tokens": 9}}
    upstream.handler = lambda body: (200, embedded if "input" in body else {"input_tokens": 5000})
    upstream.pages["/v1/models"] = 200, {"data": [{"id": "m"}] * 200}

    def act(client):
        return [
            post("/openai/v1/embeddings", {"model": "e", "input": ["a", "b"]})(client)[1],
            post(f"{MESSAGES}/count_tokens")(client)[1],
            len(client.get("/openai/v1/models").json()["data"]),
        ]

    result = fe.run(job_of(as_agent(act)))
    assert result.pool.best.data == [embedded, {"input_tokens": 5000}, 200]
    assert upstream.requests[1].body == ASKED
    assert 9 <= result.tokens <= 14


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

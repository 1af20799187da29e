"""`hosted_vllm/`, against captured replies and replicas on loopback."""

import contextlib

import attrs
import pytest
import trio
from loopback import HANG, RESET, completion, serve
from served import CAPTURES, HELLO, ask, captured, error, models_page, until

from flashevolve import Request
from flashevolve.adapters.models import vllm_backend as balancer
from flashevolve.adapters.models.vllm_backend import HostedVllmBackend
from flashevolve.errors import ModelUnavailable, RequestRefused, TransientError
from flashevolve.models.gate import Gate

SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
OK = (200, completion("Hi"))
PARIS = "The capital of France is Paris."


@contextlib.asynccontextmanager
async def replicas(count, pages=(), handler=lambda _: OK, name="m"):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serve(handler)) for _ in range(count)]
        for server, served in zip(servers, pages, strict=False):
            server.pages = served
        backend = HostedVllmBackend(name, base_url=", ".join(server.url for server in servers))
        try:
            await backend.open()
            yield backend, servers
        finally:
            await backend.aclose()


def captured_pages(server):
    return {"/v1/models": captured(f"{server}/models"), "/metrics": captured(f"{server}/metrics")}


def prompted(number, question="Hello"):
    system = {"role": "system", "content": f"Prompt {number}"}
    return Request((system, {"role": "user", "content": question}))


@pytest.mark.parametrize(
    ("server", "name", "length", "depth"),
    [("vllm-0.32", SMOL, 2048, (0, 0)), ("llama-server-b9222", "smol", None, None)],
)
async def test_captured_models_and_metrics(server, name, length, depth):
    async with replicas(1, [captured_pages(server)], name=name) as (backend, _):
        assert (backend.context_length, await backend.queue_depth()) == (length, depth)


OUTCOMES = {
    "vllm-0.32/chat": PARIS,
    "vllm-0.32/ctx_exceeded": RequestRefused,
    "vllm-0.32/max_tokens_too_big": ModelUnavailable,
    "vllm-0.32/unknown_model": ModelUnavailable,
    "vllm-0.32/stream_usage": TransientError,  # no stream is asked for, so it is no reply
    "llama-server-b9222/chat": PARIS,
    "llama-server-b9222/ctx_exceeded": RequestRefused,
    "llama-server-b9222/max_tokens_too_big": PARIS,
    "llama-server-b9222/unknown_model": PARIS,
    "llama-server-b9222/stream_usage": TransientError,
}


@pytest.mark.parametrize(
    "name",
    [
        f"{path.parent.name}/{path.stem}"
        for path in sorted(CAPTURES.glob("[vl]*/*.json"))
        if path.stem not in ("models", "metrics")
    ],
)
async def test_every_captured_answer(name):
    async with replicas(1, handler=lambda _: captured(name)) as (backend, _):
        if isinstance(OUTCOMES[name], str):
            assert (await backend.complete(HELLO)).text == OUTCOMES[name]
        else:
            with pytest.raises(OUTCOMES[name]):
                await backend.complete(HELLO)


async def test_gauges_are_matched_whole_and_summed_over_replicas():
    metrics = captured("vllm-0.32/metrics")[1].replace("} 0.0", "} 3.0")
    async with replicas(2, [{"/metrics": (200, metrics)}] * 2) as (backend, _):
        assert await backend.queue_depth() == (6, 6)


async def test_a_wrong_name_is_refused_with_the_right_one():
    with pytest.raises(ModelUnavailable, match=f"Name one that is: {SMOL}"):
        async with replicas(1, [captured_pages("vllm-0.32")]):
            pass


async def test_a_limit_beyond_the_context_is_left_out():
    async with replicas(1, [{"/v1/models": models_page()}]) as (backend, [server]):
        for limit in (2000, 100_000):
            await backend.complete(attrs.evolve(HELLO, max_tokens=limit))
    assert [each.body.get("max_tokens") for each in server.requests] == [2000, None]


async def test_an_old_server_with_no_room_for_the_limit_gives_what_is_left():
    said = "maximum context length is 9. You requested 10 (2 in the messages, 8 in the completion)"

    def handler(body):
        return (400, {"object": "error", "message": said}) if "max_tokens" in body else OK

    async with replicas(1, handler=handler) as (backend, [server]):
        for _ in range(2):
            assert (await backend.complete(attrs.evolve(HELLO, max_tokens=8))).text == "Hi"
    assert len(server.requests) == 4  # the next prompt may be shorter


@pytest.mark.parametrize(
    ("enabled", "sent"), [(True, [None, 1, 1]), (False, [None, 1, None, None])]
)
async def test_bulk_requests_yield_where_priorities_are_enabled(enabled, sent):
    def handler(body):
        refused = "priority" in body and not enabled
        return (400, error("Priority scheduling is not enabled.")) if refused else OK

    async with replicas(1, handler=handler) as (backend, [server]):
        for bulk in (False, True, True):
            await backend.complete(attrs.evolve(HELLO, bulk=bulk))
    assert [each.body.get("priority") for each in server.requests] == sent


async def test_each_prompt_keeps_to_one_replica_and_all_are_used():
    async with replicas(3) as (backend, servers):
        for question in ("One", "Two"):
            for number in range(50):
                await backend.complete(prompted(number, question))
    prompts = [{each.body["messages"][0]["content"] for each in s.requests} for s in servers]
    assert all(prompts)
    assert sum(map(len, prompts)) == 50


async def test_one_busy_prompt_uses_every_replica_and_cancelling_disconnects():
    async with replicas(6, handler=lambda _: HANG) as (backend, servers):
        async with trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(backend.complete, prompted(0))
            await until(lambda: sum(server.hanging for server in servers) == 30)
            assert {server.hanging for server in servers} <= {4, 5, 6}
            nursery.cancel_scope.cancel()
        await until(lambda: not any(server.hanging for server in servers))


@pytest.mark.parametrize("fault", [RESET, (500, error()), (503, error())])
async def test_a_failing_replica_is_passed_over_until_it_has_rested(fault, monkeypatch):
    async with replicas(2) as (backend, [failing, sound]):
        failing.handler = lambda _: fault
        for number in range(30):
            await Gate("test").send(backend, prompted(number), 60)
        assert (len(failing.requests), len(sound.requests)) == (1, 30)
        failing.handler = sound.handler
        later = trio.current_time() + balancer._SKIP_SECONDS
        monkeypatch.setattr(trio, "current_time", lambda: later)
        for number in range(30):
            await backend.complete(prompted(number))
        assert len(failing.requests) > 1


async def test_a_replica_that_is_down_or_has_another_model_is_left_out():
    pages = [{"/v1/models": page} for page in (models_page("other"), RESET, models_page())]
    async with replicas(3, pages) as (backend, servers):
        for number in range(10):
            await backend.complete(prompted(number))
    assert [len(server.requests) for server in servers] == [0, 0, 10]


async def test_a_replica_that_comes_back_with_another_model_is_left_out():
    async with replicas(2) as (backend, [changed, sound]):
        changed.handler = lambda _: captured("vllm-0.32/unknown_model")
        changed.pages = {"/v1/models": models_page("other")}
        for number in range(30):
            await Gate("test").send(backend, prompted(number), 60)
    assert (len(changed.requests), len(sound.requests)) == (1, 30)


async def test_a_wrong_key_is_no_reason_to_fail_over():
    with serve(lambda _: (401, error())) as first, serve(first.handler) as second:
        with pytest.raises(ModelUnavailable, match="HOSTED_VLLM_API_KEY"):
            await ask(HostedVllmBackend("m", base_url=[first.url, second.url]))
        assert len(first.requests + second.requests) == 1


@pytest.mark.parametrize(
    ("name", "small"),
    [(SMOL, True), ("Qwen/Qwen3-0.6B", True), ("Qwen/Qwen2.5-7B-Instruct-1M", False), ("m", False)],
)
def test_a_model_under_a_billion_parameters_is_small(name, small):
    assert HostedVllmBackend(name).small == small

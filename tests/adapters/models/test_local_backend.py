import importlib.util
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import trio
import trio.testing
from loopback import HANG, Server, serve

from flashevolve.adapters.models.local_backend import LocalBackend, process_for, unload_all
from flashevolve.backend import Reply, Request
from flashevolve.errors import ConfigError, ModelUnavailable, RequestRefused

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

needs_extra = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch", "transformers"))), reason="needs `local`"
)


@pytest.fixture(autouse=True, scope="module")
def unload_afterwards() -> Iterator[None]:
    yield
    unload_all()


@pytest.fixture
def hub(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[Server]:
    """A hub that holds no models."""
    with serve(lambda _: (404, "", {"x-error-code": "RepoNotFound"})) as server:
        server.pages = None
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server


def request(text: object, max_tokens: int = 6) -> Request:
    system = {"role": "system", "content": "Answer in a few words."}
    return Request((system, {"role": "user", "content": text}), max_tokens)


async def opened() -> LocalBackend:
    backend = LocalBackend(MODEL)
    await backend.open()
    return backend


def generate(requests: list[Request]) -> list[Reply]:
    importlib.import_module("torch").set_num_threads(1)  # Two crawl on a busy machine.
    transformers: Any = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    def one(asked: Request) -> Reply:
        inputs = tokenizer.apply_chat_template(
            list(asked.messages), add_generation_prompt=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        output = model.generate(**inputs, max_new_tokens=asked.max_tokens, do_sample=False)
        tokens = output[0, length:].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        stopped = tokens[-1] == tokenizer.eos_token_id
        return Reply(text, "stop" if stopped else "length", length, len(tokens))

    return [one(asked) for asked in requests]


@pytest.mark.parametrize("name", ["", "no/such/folder", "./missing", "two words"])
def test_a_bad_name_is_a_config_error(name: str) -> None:
    with pytest.raises(ConfigError, match="neither a folder nor a hub id"):
        LocalBackend(name)


def test_one_folder_has_one_endpoint(tmp_path: Path) -> None:
    assert LocalBackend(tmp_path).endpoint == LocalBackend(f"{tmp_path}/.").endpoint


async def test_a_missing_extra_says_what_to_install(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelUnavailable, match=r"torch.*'flashevolve\[local\]'.*--model"):
        await opened()


@needs_extra
@pytest.mark.usefixtures("hub")
async def test_an_unknown_hub_id_names_the_cause() -> None:
    with pytest.raises(ModelUnavailable, match=r"cannot load nobody/nothing: .*Check the hub id"):
        await LocalBackend("nobody/nothing").open()


@needs_extra
async def test_ctrl_c_during_a_download_exits_cleanly(hub: Server) -> None:
    hub.handler = lambda _: HANG
    program = (
        "import contextlib, signal, sys, trio\n"
        "from flashevolve.adapters.models.local_backend import LocalBackend\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with contextlib.suppress(KeyboardInterrupt):\n"
        "    trio.run(LocalBackend('nobody/nothing').open)\n"
        "assert 'torch' not in sys.modules\n"
    )

    async def interrupt(process: trio.Process) -> None:
        while not hub.hanging:
            await trio.sleep(0.01)
        process.send_signal(signal.SIGINT)

    command = [sys.executable, "-X", "dev", "-c", program]
    process = await trio.lowlevel.open_process(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert process.stdout is not None
    try:
        with trio.fail_after(120):
            await interrupt(process)
            assert [chunk async for chunk in process.stdout] == []
            assert await process.wait() == 0
            while hub.hanging:
                await trio.sleep(0.01)
    finally:
        process.kill()


@needs_extra
@pytest.mark.real_model
class TestRealModel:
    async def test_batched_replies_equal_generate(self, capfd: pytest.CaptureFixture[str]) -> None:
        requests = [
            request("What is the capital of France?", 12),
            request("What is the capital of Peru?", 3),
            request("Tell me about the sea. " * 25),
        ]
        backend, replies = await opened(), {}

        async def ask(number: int) -> None:
            replies[number] = await backend.complete(requests[number])

        async with trio.open_nursery() as nursery:
            for number in range(len(requests)):
                nursery.start_soon(ask, number)
        assert capfd.readouterr() == ("", "")
        assert replies == dict(enumerate(generate(requests)))
        assert {reply.finish for reply in replies.values()} == {"stop", "length"}

    def test_weights_outlive_backends_and_loops(self) -> None:
        async def use_and_close() -> int:
            backend = await opened()
            await backend.complete(request("Hi", 1))
            await backend.aclose()
            return process_for(MODEL).pid

        assert trio.run(use_and_close) == trio.run(use_and_close)

    async def test_odd_messages(self) -> None:
        backend = await opened()
        with pytest.raises(RequestRefused, match="8192"):
            await backend.complete(request("word " * 9000))
        with pytest.raises(RequestRefused, match="text content"):
            await backend.complete(request([{"type": "image_url"}]))
        parts = await backend.complete(request([{"type": "text", "text": "→ \ud83d"}], 2))
        assert parts == await backend.complete(request("→ \ufffd", 2))

    async def test_cancelled_requests_make_way(self) -> None:
        backend = await opened()
        async with trio.open_nursery() as nursery:
            for number in range(200):
                nursery.start_soon(backend.complete, request(f"{number} " * 2000, 1000))
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        with trio.fail_after(120):
            assert (await backend.complete(request("Hi", 1))).completion_tokens == 1

    async def test_a_killed_worker_fails_its_requests(self) -> None:
        backend, process = await opened(), process_for(MODEL)

        async def expect_failure() -> None:
            with pytest.raises(ModelUnavailable, match="was killed"):
                await backend.complete(request("word " * 4000))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(expect_failure)
            await trio.testing.wait_all_tasks_blocked()
            os.kill(process.pid, signal.SIGKILL)
        await expect_failure()
        assert process_for(MODEL) is not process

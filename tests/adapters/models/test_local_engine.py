"""Batching, checked against transformers' `generate` on tiny random models."""

import random
from collections.abc import Sequence
from typing import Any

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from flashevolve.adapters.models.local_engine import (
    PACKED_ARCHITECTURES,
    ChatFormat,
    Chunk,
    Engine,
    ForwardPass,
    runner_for,
)
from flashevolve.backend import Reply, Request
from flashevolve.errors import ModelUnavailable, RequestRefused

WORDS = ["?", "system", "user", "system-probe", *map(str, range(96))]
CONTENT_ONLY = "{% for m in messages %}{{ m.content }} {% endfor %}"
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
VARIATIONS: dict[str, dict[str, Any]] = {
    "gemma3_text": {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(autouse=True, scope="module")
def one_thread() -> None:
    torch.set_num_threads(1)


def tiny_model(architecture: str = "llama") -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        architecture, **SIZES, **GROUPED, **VARIATIONS.get(architecture, {})
    )
    build: Any = AutoModelForCausalLM.from_config
    return build(config).eval()


def chat_format(template: str | None = CONTENT_ONLY) -> ChatFormat:
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrap: Any = PreTrainedTokenizerFast
    return ChatFormat(wrap(tokenizer_object=words, chat_template=template))


class CountingRunner:
    def __init__(self, runner: ForwardPass) -> None:
        self.shares_prefixes = runner.shares_prefixes
        self.tokens_read = 0
        self._runner = runner

    def run(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        self.tokens_read += sum(len(chunk.tokens) for chunk in chunks)
        return self._runner.run(chunks)


def engine_for(runner: ForwardPass | None = None, stop_tokens: Sequence[int] = ()) -> Engine:
    runner = runner or runner_for(tiny_model())
    return Engine(runner, chat_format(), context=1000, stop_tokens=frozenset(stop_tokens))


def words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS[4:], k=count))


def request(text: str, max_tokens: int | None = 6, **settings: Any) -> Request:
    return Request(({"role": "user", "content": text},), max_tokens, **settings)


def serve(engine: Engine, requests: Sequence[Request]) -> dict[int, Reply]:
    """Replies by number, in the order they finished."""
    for number, each in enumerate(requests):
        engine.submit(number, each)
    replies: dict[int, Reply] = {}
    while not engine.is_idle:
        replies.update(engine.step())
    return replies


def generate(model: Any, asked: Request) -> str:
    chat = chat_format()
    prompt = chat.encode(asked.messages)
    output = model.generate(
        torch.tensor([prompt]), max_new_tokens=asked.max_tokens, do_sample=False
    )
    return chat.decode(output[0, len(prompt) :].tolist())


@pytest.mark.parametrize("architecture", [*PACKED_ARCHITECTURES, "gpt2", "lfm2"])
def test_batched_replies_equal_generate(architecture: str) -> None:
    requests = [request(f"{words(30, n % 2)} {words(n * 7, n)}", 2 + n) for n in range(6)]
    requests += [request(words(200, 9), 40), request("5"), requests[3]]
    model = tiny_model(architecture)
    expected = {number: generate(model, each) for number, each in enumerate(requests)}
    engine = engine_for(runner_for(model))
    for _cold_then_warm in range(2):
        assert {n: reply.text for n, reply in serve(engine, requests).items()} == expected


def test_a_shared_prefix_is_read_once_even_in_a_burst() -> None:
    runner = CountingRunner(runner_for(tiny_model()))
    requests = [request(f"{words(150, 0)} {n} 0 0", 1) for n in range(90)]
    assert len(serve(engine_for(runner), requests)) == 90
    assert runner.tokens_read == 150 + 90 * 3


@pytest.mark.parametrize("long", [request(words(900, 0), 1), request("1", 50)])
def test_a_short_request_passes_a_long_one(long: Request) -> None:
    assert list(serve(engine_for(), [long, request("2 3", 2)])) == [1, 0]


def test_cancelled_requests_leave_the_batch() -> None:
    engine = engine_for()
    engine.submit(1, request("1", 500))
    engine.step()
    engine.submit(2, request("2", 500))
    for number in (1, 2, 3):
        engine.cancel(number)
    assert engine.is_idle


def test_waiting_for_a_prefix_ends_when_its_owner_is_cancelled() -> None:
    engine = engine_for()
    engine.submit(7, request(words(500, 0)))
    engine.submit(8, request(words(500, 0)))
    engine.step()
    engine.cancel(7)
    assert serve(engine, [])[8].text == generate(tiny_model(), request(words(500, 0)))


def test_sampling_depends_on_the_seed_and_not_on_the_batch() -> None:
    requests = [request("1 2", 12, temperature=1.0, seed=seed) for seed in (1, -2, 2**70)]
    together = serve(engine_for(), requests)
    assert len({reply.text for reply in together.values()}) == 3
    assert serve(engine_for(), requests[1:2])[0] == together[1]


def test_a_tiny_temperature_is_greedy() -> None:
    replies = serve(engine_for(), [request("1"), request("1", temperature=1e-300)])
    assert replies[0] == replies[1]


def test_token_limits() -> None:
    replies = serve(engine_for(), [request("1 2", None), request(words(997, 0), 50)])
    counts = {n: (r.finish, r.prompt_tokens, r.completion_tokens) for n, r in replies.items()}
    assert counts == {0: ("length", 2, 256), 1: ("length", 997, 3)}


def test_stopping_at_once_is_an_empty_reply_with_a_note() -> None:
    replies = serve(engine_for(stop_tokens=range(len(WORDS))), [request("1 2")])
    assert replies[0] == Reply("", "stop", 2, 1, note="the model gave no text")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (request(words(1000, 0)), "context length is 1000"),
        (request(""), "0 tokens"),
        (Request(()), "chat template"),
        (request("1", 0), "max_tokens"),
        (request("1", temperature=float("nan")), "temperature"),
    ],
)
def test_refusals(bad: Request, cause: str) -> None:
    with pytest.raises(RequestRefused, match=cause):
        engine_for().submit(0, bad)


@pytest.mark.parametrize(
    ("on_system", "expected"),
    [
        ("system {{ m.content }} ", "system 1 user 2"),
        ("{{ raise_exception('no system role') }}", "user 1 2"),
        ("", "user 1 2"),
    ],
)
def test_system_text_always_reaches_the_model(on_system: str, expected: str) -> None:
    chat = chat_format(
        "{% for m in messages %}{% if m.role == 'system' %}"
        + on_system
        + "{% else %}user {{ m.content }} {% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "1"}, {"role": "user", "content": "2"}]
    assert chat.decode(chat.encode(messages)) == expected


def test_a_model_without_a_chat_template_is_refused() -> None:
    with pytest.raises(ModelUnavailable, match="no chat template"):
        chat_format(None)

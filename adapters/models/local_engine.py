"""Runs a local model in a child process, batching its requests continuously.

On a CPU the time goes into the linear layers, which treat every token alike. So the pieces are
laid end to end as one row, with no padding, and only attention takes them apart again.

A step gives every running request its next token and fills the room left with prompts, so
requests join and leave at any step. A new request copies the keys and values of the longest
prefix that it shares with a running or recent one, and computes only the rest.

On short classification requests, transformers' own batching takes 2.7 to 9 times the CPU time.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from flashevolve.adapters.models.local_backend import DEFAULT_MAX_TOKENS, LOADING
from flashevolve.backend import Message, Reply, Request
from flashevolve.errors import ModelError, ModelUnavailable, RequestRefused


class ChatFormat:
    """Applies a chat template. Without a system role, that text opens the first user turn."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ModelUnavailable(
                "it has no chat template. Choose a chat model; their names often end in -Instruct."
            )
        self._tokenizer = tokenizer
        self._has_system_role = self._shows_system_text()

    def encode(self, messages: Sequence[Message]) -> list[int]:
        text = self._render(messages if self._has_system_role else _without_system_role(messages))
        # The tokenizer takes only valid Unicode, so lone surrogates become U+FFFD.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestRefused(f"the chat template rejects these messages: {error}") from None
        return str(text)

    def _shows_system_text(self) -> bool:
        """Return whether it has a system role. Templates without one raise, or drop the text."""
        probe = [{"role": "system", "content": "system-probe"}, {"role": "user", "content": "Hi"}]
        try:
            return "system-probe" in self._render(probe)
        except RequestRefused:
            return False


def _without_system_role(messages: Sequence[Message]) -> list[Message]:
    opening = [message["content"] for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    if not opening:
        return turns
    if turns and turns[0]["role"] == "user":
        opening.append(turns.pop(0)["content"])
    return [{"role": "user", "content": "\n\n".join(opening)}, *turns]


# Linear layers whose weights are laid out once for oneDNN, and not on every call


_TYPICAL_TOKENS = 64


def prepack_linear_layers(model: nn.Module) -> None:
    """Replace the model's linear layers, if this build of torch can."""
    if not _can_prepack():
        return
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear)]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, _PrepackedLinear(child))


class _PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
        self._bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._weight, self._bias, "none", [], ""
        )
        return outputs


@torch.no_grad()
def _can_prepack() -> bool:
    """Return whether this build has the operators, which are private to torch's compiler."""
    linear, inputs = nn.Linear(32, 32), torch.ones(1, 2, 32)
    try:
        return torch.allclose(_PrepackedLinear(linear)(inputs), linear(inputs), atol=1e-4)
    except (AttributeError, RuntimeError, TypeError):
        return False


# Forward passes over pieces of many sequences


PACKED_ARCHITECTURES = ("gemma3_text", "granite", "llama", "mistral", "qwen2", "qwen3", "smollm3")
"""The tested models whose tokens meet only in plain or sliding-window attention."""

_ATTENTION_NAME = "packed_chunks"  # transformers takes any name with "flash" for FlashAttention.
_SPARE_TOKENS = 32


@attrs.define(eq=False)
class Computed:
    """Holds what the model has computed for the first `length` tokens of a sequence."""

    length: int = 0
    layers: dict[int, Tensor] = attrs.Factory(dict)
    """For packed passes: keys and values, shaped (2, heads, capacity, head size)."""
    model_cache: dict[str, Any] = attrs.Factory(dict)
    """For separate passes: the model's own cache, under the model's name for it."""
    held_back: list[int] = attrs.Factory(list)
    """For separate passes: tokens counted in `length` that the model has yet to see."""

    def copy_prefix(self, length: int) -> Computed:
        # No copy yet: these views are full, so the first `extend` moves them to new storage.
        return Computed(length, {index: held[:, :, :length] for index, held in self.layers.items()})

    def extend(self, layer: int, new: Tensor) -> Tensor:
        """Store a layer's keys and values for the next tokens, and return all so far."""
        end = self.length + new.shape[2]
        held = self.layers.get(layer, new[:, :, :0])
        if held.shape[2] < end:
            grown = new.new_empty(2, new.shape[1], end + _SPARE_TOKENS, new.shape[3])
            grown[:, :, : self.length] = held[:, :, : self.length]
            held = self.layers[layer] = grown
        held[:, :, self.length : end] = new
        return held[:, :, :end]


@attrs.frozen
class Chunk:
    """Holds the next tokens of one sequence."""

    memory: Computed
    tokens: list[int]
    wants_logits: bool


class ForwardPass(Protocol):
    shares_prefixes: bool

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        """Extend each chunk's memory, and return the last logits of those that want them."""


def runner_for(model: Any) -> ForwardPass:
    """Return the fastest runner that is right for this model, which it may alter."""
    config = model.config
    # These two rescale positions by the longest sequence in the pass.
    rope = str(getattr(config, "rope_parameters", ""))
    if config.model_type not in PACKED_ARCHITECTURES or "dynamic" in rope or "longrope" in rope:
        return SeparateRunner(model)
    return PackedRunner(model)


class PackedRunner:
    """Runs all chunks in one pass."""

    shares_prefixes = True

    def __init__(self, model: Any) -> None:
        AttentionInterface.register(_ATTENTION_NAME, _packed_attention)
        model.set_attn_implementation(_ATTENTION_NAME)
        prepack_linear_layers(model)
        self._model = model

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [c.memory.length + at for c in chunks for at in range(len(c.tokens))]
        ends = itertools.accumulate(len(chunk.tokens) for chunk in chunks)
        wanted = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.wants_logits]
        output = self._model(
            input_ids=torch.tensor([tokens]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor(wanted or [0]),
            use_cache=False,
            packed_chunks=chunks,
        )
        for chunk in chunks:
            chunk.memory.length += len(chunk.tokens)
        return list(output.logits[0, : len(wanted)])


class SeparateRunner:
    """Runs one pass for each sequence, as `generate` does, so batching gains nothing."""

    shares_prefixes = False

    def __init__(self, model: Any) -> None:
        self._model = model
        can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if can_skip_logits else {}

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        # Not every recurrent model can take its prompt in pieces.
        for chunk in chunks:
            chunk.memory.held_back += chunk.tokens
            chunk.memory.length += len(chunk.tokens)
        return [self._catch_up(chunk.memory) for chunk in chunks if chunk.wants_logits]

    def _catch_up(self, memory: Computed) -> Tensor:
        tokens, memory.held_back = torch.tensor([memory.held_back]), []
        output = self._model(tokens, use_cache=True, **self._options, **memory.model_cache)
        names = [name for name in output if name in ("cache", "past_key_values", "cache_params")]
        memory.model_cache = {names[0]: output[names[0]]}
        logits: Tensor = output.logits[0, -1].clone()
        return logits


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed_chunks: list[Chunk],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Replace transformers' attention. Inputs are (1, heads, tokens, head size)."""
    sizes = [len(chunk.tokens) for chunk in packed_chunks]
    pieces = torch.split(query, sizes, dim=2), torch.split(torch.cat([key, value]), sizes, dim=2)
    outputs = [
        _attend(queries, chunk.memory.extend(module.layer_idx, new), scaling, sliding_window)
        for chunk, queries, new in zip(packed_chunks, *pieces, strict=True)
    ]
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


def _attend(queries: Tensor, held: Tensor, scaling: float | None, window: int | None) -> Tensor:
    mask = _mask(queries.shape[2], held.shape[2], window)
    return torch.nn.functional.scaled_dot_product_attention(
        queries, held[:1], held[1:], attn_mask=mask, scale=scaling, enable_gqa=True
    )


def _mask(new: int, total: int, window: int | None) -> Tensor | None:
    """Return which of `total` tokens each of the last `new` may see; None for all."""
    if new == 1 and (window is None or total <= window):
        return None
    mask = torch.ones(new, total, dtype=torch.bool).tril(total - new)
    return mask if window is None else mask.triu(total - new - window + 1)


# Scheduling


# Larger steps gain little on a CPU, and every running request waits for the whole step.
_STEP_TOKENS = 128
_MAX_RUNNING = 64
# These two bound the memory for keys and values: about 80 kB a token on a 360M model.
_MAX_RUNNING_TOKENS = 16_384
_MAX_RECENT_TOKENS = 4_096
_PREFIX_WORTH_WAITING_FOR = 8


@attrs.define(eq=False)
class _Sequence:
    """Holds a prompt and its reply so far. `memory` covers the first `memory.length` tokens."""

    tokens: list[int]
    prompt_length: int
    max_length: int
    temperature: float
    generator: torch.Generator
    memory: Computed = attrs.Factory(Computed)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.memory.length

    def chunk(self, size: int) -> Chunk:
        start = self.memory.length
        return Chunk(self.memory, self.tokens[start : start + size], size >= self.unread)

    def choose(self, logits: torch.Tensor) -> int:
        if not self.temperature:
            return int(logits.argmax())
        # Shifted first, so that a tiny temperature cannot overflow.
        weights = ((logits - logits.max()).double() / self.temperature).exp()
        return int(torch.multinomial(weights, 1, generator=self.generator))


class Engine:
    """Serves numbered requests, one `step` at a time."""

    def __init__(
        self, runner: ForwardPass, chat: ChatFormat, *, context: int, stop_tokens: frozenset[int]
    ) -> None:
        self._runner = runner
        self._chat = chat
        self._context = context
        self._stop_tokens = stop_tokens
        self._waiting: dict[int, _Sequence] = {}
        self._running: dict[int, _Sequence] = {}
        self._recent: collections.deque[_Sequence] = collections.deque()

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def submit(self, number: int, request: Request) -> None:
        """Queue a request. A reply that would run past the context is cut short there."""
        max_tokens, temperature = _checked_settings(request)
        prompt = self._chat.encode(request.messages)
        if not 0 < len(prompt) < self._context:
            raise RequestRefused(
                f"the prompt has {len(prompt)} tokens, and the model's maximum context length "
                f"is {self._context}, reply included",
                cause="too_long",
            )
        max_length = min(len(prompt) + max_tokens, self._context)
        generator = torch.Generator().manual_seed(request.seed % 2**64)
        self._waiting[number] = _Sequence(prompt, len(prompt), max_length, temperature, generator)

    def cancel(self, number: int) -> None:
        self._waiting.pop(number, None)
        self._running.pop(number, None)

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Reply]]:
        """Run one forward pass, and return the requests that it finished."""
        self._admit()
        chunks = self._plan()
        all_logits = self._runner.run(list(chunks.values()))
        due = [number for number, chunk in chunks.items() if chunk.wants_logits]
        finished = []
        for number, logits in zip(due, all_logits, strict=True):
            sequence = self._running[number]
            sequence.tokens.append(token := sequence.choose(logits))
            if token in self._stop_tokens or len(sequence.tokens) >= sequence.max_length:
                self._remember(self._running.pop(number))
                finished.append((number, self._reply(sequence)))
        return finished

    def _admit(self) -> None:
        for number, sequence in list(self._waiting.items())[:_MAX_RUNNING]:
            if not self._has_room():
                return
            if self._runner.shares_prefixes and not self._inherit_prefix(sequence):
                continue
            self._running[number] = self._waiting.pop(number)

    def _has_room(self) -> bool:
        running = self._running.values()
        return (
            len(running) < _MAX_RUNNING
            and _token_count(running) < _MAX_RUNNING_TOKENS
            and sum(map(_fair_share, running)) < _STEP_TOKENS
        )

    def _inherit_prefix(self, sequence: _Sequence) -> bool:
        """Copy the longest prefix known, or return False if a longer one is on its way."""
        prompt = sequence.tokens[:-1]  # The last token is always read, for its logits.
        donor, known, coming = sequence.memory, 0, 0
        for other in (*self._running.values(), *self._recent):
            shared = _shared_length(prompt, other.tokens)
            coming = max(coming, shared)
            if (computed := min(shared, other.memory.length)) > known:
                donor, known = other.memory, computed
        if coming - known >= _PREFIX_WORTH_WAITING_FOR:
            return False
        sequence.memory = donor.copy_prefix(known)
        return True

    def _plan(self) -> dict[int, Chunk]:
        spare = max(0, _STEP_TOKENS - sum(map(_fair_share, self._running.values())))
        chunks = {}
        for number, sequence in self._running.items():
            extra = min(spare, sequence.unread - _fair_share(sequence))
            chunks[number] = sequence.chunk(_fair_share(sequence) + extra)
            spare -= extra
        return chunks

    def _remember(self, sequence: _Sequence) -> None:
        if self._runner.shares_prefixes:
            self._recent.append(sequence)
        while len(self._recent) > 1 and _token_count(self._recent) > _MAX_RECENT_TOKENS:
            self._recent.popleft()

    def _reply(self, sequence: _Sequence) -> Reply:
        tokens = sequence.tokens[sequence.prompt_length :]
        stopped = tokens[-1] in self._stop_tokens
        text = self._chat.decode(tokens[:-1] if stopped else tokens)
        cause = "the model gave no text" if stopped else "the token limit came before any text"
        return Reply(
            text,
            "stop" if stopped else "length",
            prompt_tokens=sequence.prompt_length,
            completion_tokens=len(tokens),
            note="" if text.strip() else cause,
        )


def _checked_settings(request: Request) -> tuple[int, float]:
    max_tokens = DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens
    temperature = request.temperature or 0.0
    if max_tokens < 1 or not 0 <= temperature < math.inf:
        raise RequestRefused(
            f"max_tokens must be at least 1 and temperature at least 0, "
            f"not {max_tokens} and {temperature}"
        )
    return max_tokens, temperature


def _fair_share(sequence: _Sequence) -> int:
    """Return its share of a step, which is at most half so that short prompts can pass it."""
    return min(sequence.unread, _STEP_TOKENS // 2)


def _token_count(sequences: Iterable[_Sequence]) -> int:
    return sum(len(sequence.tokens) for sequence in sequences)


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


# Loading


def load_engine(source: str) -> Engine:
    if Path(source).is_dir():
        advice = "The folder must hold a chat model and its tokenizer, from save_pretrained."
    else:
        # A complete copy in the cache needs no network, and no wait for one that is down.
        with contextlib.suppress(Exception):
            return _load_model(source, offline=True)
        advice = (
            "Check the hub id and the network; a private or gated model also needs HF_TOKEN. "
            "With no network, give the path of a folder that holds the model."
        )
    try:
        return _load_model(source, offline=False)
    except ModelUnavailable as error:
        raise ModelUnavailable(f"cannot use {source}: {error}") from None
    except Exception as error:  # The hub, safetensors and torch share no narrower base.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelUnavailable(f"cannot load {source}: {cause.rstrip('.')}. {advice}") from None


def _load_model(source: str, *, offline: bool) -> Engine:
    options: dict[str, Any] = {"local_files_only": offline, "trust_remote_code": False}
    # Small files first, so that an unusable model is refused before its weights are downloaded.
    config = AutoConfig.from_pretrained(source, **options)
    tokenizer: Any = AutoTokenizer.from_pretrained(source, **options)
    chat = ChatFormat(tokenizer)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, **options
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ModelUnavailable(f"its weights are incomplete; {missing[0]} is missing")
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return Engine(
        runner_for(model),
        chat,
        context=context or tokenizer.model_max_length,
        stop_tokens=_stop_tokens(model, tokenizer),
    )


def _stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    tokens = [*configured] if isinstance(configured, list) else [configured]
    return frozenset(token for token in (*tokens, tokenizer.eos_token_id) if token is not None)


def serve(pipe: Connection, source: str) -> None:
    """Load a model and answer requests until killed. `local_backend` describes the messages."""
    try:
        engine = load_engine(source)
    except ModelUnavailable as error:
        pipe.send((LOADING, error))
        return
    pipe.send((LOADING, None))
    while True:
        while engine.is_idle or pipe.poll():
            number, request = pipe.recv()
            try:
                if request is None:
                    engine.cancel(number)
                else:
                    engine.submit(number, request)
            except ModelError as error:
                pipe.send((number, error))
        for finished in engine.step():
            pipe.send(finished)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2])

"""Holds a local model in a child process. `process.py` starts it and describes its messages."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from flashevolve.adapters.models.local.backend import LOADING
from flashevolve.adapters.models.local.engine import ChatFormat, Engine, runner_for
from flashevolve.backend import Request
from flashevolve.errors import ModelError, ModelUnavailable

# Finds a local model, downloading it if need be, and explains why when it cannot.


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


# Holds a local model in a child process. `process.py` starts it and describes its messages.


if TYPE_CHECKING:
    from flashevolve.adapters.models.local.engine import Engine

Inbox = queue.SimpleQueue[tuple[int, Request | None]]


def main(pipe: Connection, source: str) -> None:
    inbox: Inbox = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    try:
        engine = _load(source)
    except ModelUnavailable as error:
        pipe.send((LOADING, error))
        return
    pipe.send((LOADING, None))
    while True:
        while engine.is_idle or not inbox.empty():
            _accept(engine, pipe, *inbox.get())
        for finished in engine.step():
            pipe.send(finished)


def _load(source: str) -> Engine:
    try:
        # Takes seconds, so it comes after `_listen` has started to watch the parent.
        pass
    except (ImportError, OSError) as error:
        raise ModelUnavailable(
            f"cannot import torch and transformers ({error}). Run: pip install 'flashevolve[local]'"
        ) from None
    return load_engine(source)


def _accept(engine: Engine, pipe: Connection, number: int, request: Request | None) -> None:
    if request is None:
        engine.cancel(number)
        return
    try:
        engine.submit(number, request)
    except ModelError as error:
        pipe.send((number, error))


def _listen(pipe: Connection, inbox: Inbox) -> None:
    try:
        with contextlib.suppress(EOFError, OSError):  # The parent has gone.
            while True:
                inbox.put(pipe.recv())
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])), sys.argv[2])
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # A normal exit would wait for any download in progress.

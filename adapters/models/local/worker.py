"""Holds a local model in a child process. `backend.py` starts it and describes its messages."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from flashevolve.adapters.models.local.backend import LOADING
from flashevolve.backend import Request
from flashevolve.errors import ModelError, ModelUnavailable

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
        from flashevolve.adapters.models.local.engine import load_engine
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

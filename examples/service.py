"""A web service on 127.0.0.1 that runs jobs, and picks them up again after being killed.

    python examples/service.py --model openai/gpt-6-luna --port 8080

    POST /jobs              {"prompt": "...", "train": [{"input": "...", "answer": "..."}],
                             "val": [...], "max_metric_calls": 500}
    GET  /jobs/ID           where the job stands
    GET  /jobs/ID/events    its progress, one JSON object a line, until it stops

The run folders are its only state. It has no authentication, so keep it on loopback.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import sys
import uuid
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import flashevolve as fe
from flashevolve import events
from flashevolve.adapters import gepa
from flashevolve.errors import ConfigError, FlashEvolveError

MAX_BODY = 10_000_000


class Jobs:
    """All runs are on one host, so they share the model's gate."""

    def __init__(self, host: fe.Host, folder: Path, model: str) -> None:
        self.host, self.folder, self.model = host, folder, model
        self.runs: dict[str, fe.HostedRun | fe.History] = {}

    def pick_up(self) -> None:
        for run_dir in sorted(self.folder.glob("*/")):
            try:
                history = fe.History(run_dir)
                unfinished = history.result().stop_reason in (None, "interrupted")
                run = self.host.start(fe.Job.load(run_dir)) if unfinished else history
                self.runs[run_dir.name] = run
            except FlashEvolveError as error:
                print(f"skipping {run_dir}: {error}", file=sys.stderr)

    def submit(self, order: dict[str, Any]) -> str:
        name = uuid.uuid4().hex
        job = gepa.prepare(
            {"prompt": order["prompt"]},
            order["train"],
            order.get("val"),
            task_lm=self.model,
            max_metric_calls=int(order["max_metric_calls"]),
            run_dir=self.folder / name,
        )
        self.runs[name] = self.host.start(job)
        return name

    def status(self, name: str) -> dict[str, Any]:
        result = self.runs[name].result()
        fields = ("best", "best_score", "seed_score", "metric_calls", "stop_reason", "detail")
        return {field: getattr(result, field) for field in fields}

    def progress(self, name: str) -> Iterator[dict[str, Any]]:
        for event in self.runs[name].events():
            match event:
                case events.Committed(member=member):
                    yield {"event": "scored", "score": member.mean, **member.artifact}
                case events.Resumed():
                    yield {"event": "resumed"}
                case events.Stopped():
                    yield {"event": "stopped", "reason": event.reason, "detail": event.detail}


class Handler(BaseHTTPRequestHandler):
    def __init__(self, jobs: Jobs, *args: Any) -> None:
        self.jobs = jobs
        super().__init__(*args)

    def do_GET(self) -> None:
        match self.path.split("/"):
            case ["", "jobs", name] if name in self.jobs.runs:
                self.answer(200, [self.jobs.status(name)])
            case ["", "jobs", name, "events"] if name in self.jobs.runs:
                self.answer(200, self.jobs.progress(name))
            case _:
                self.answer(404, [{"error": "there is no such job"}])

    def do_POST(self) -> None:
        try:
            self.answer(201, [{"id": self.jobs.submit(self.order())}])
        except KeyError as missing:
            self.answer(400, [{"error": f"the job needs {missing}"}])
        except (ValueError, TypeError) as error:  # ConfigError is a ValueError
            self.answer(400, [{"error": str(error)}])
        except FlashEvolveError as error:
            self.answer(500, [{"error": str(error)}])

    def order(self) -> dict[str, Any]:
        size = int(self.headers.get("Content-Length", 0))
        if not 0 < size <= MAX_BODY:
            raise ConfigError(f"send a body of at most {MAX_BODY} bytes")
        body = self.rfile.read(size)
        # A browser names the page behind a POST, and no web page may spend the model's key.
        if self.path != "/jobs" or "Origin" in self.headers:
            raise ConfigError("send jobs to /jobs, from outside a browser")
        return dict(json.loads(body))

    def answer(self, status: int, lines: Iterable[dict[str, Any]]) -> None:
        with contextlib.suppress(ConnectionError):  # the job goes on without its reader
            self.send_response(status)
            self.send_header("Content-Type", "application/x-ndjson")
            self.end_headers()
            for line in lines:
                self.wfile.write(json.dumps(line).encode() + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free one")
    parser.add_argument("--runs", type=Path, default=Path("runs/service"))
    options = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt), fe.Host() as host:
        jobs = Jobs(host, options.runs, options.model)
        jobs.pick_up()
        handler = functools.partial(Handler, jobs)
        with ThreadingHTTPServer(("127.0.0.1", options.port), handler) as server:
            print(f"http://127.0.0.1:{server.server_port}", flush=True)
            server.serve_forever()


if __name__ == "__main__":
    main()

"""A web service that runs several tenants' jobs. Start as many replicas as you like on one folder.

    python examples/service.py --keys keys.json --port 8080     # {"TENANT": "its API key", ...}

    POST /TENANT              {"prompt": "...", "train": [{"input": "...", "answer": "..."}],
                               "val": [...], "max_metric_calls": 500}
    GET  /TENANT              its jobs
    GET  /TENANT/ID           the job's result so far
    GET  /TENANT/ID/events    its records until it stops, after the cursor in Last-Event-ID
    POST /TENANT/ID/pause     or unpause, or cancel

It has no authentication, which is yours to add, so it listens only on 127.0.0.1.
"""

import argparse
import contextlib
import json
import uuid
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import flashevolve as fe
from flashevolve.adapters import gepa
from flashevolve.errors import ConfigError, FlashEvolveError, NotTaken

MAX_BODY = 10_000_000
SHOWN = ("best", "best_score", "seed_score", "cost", "stop_reason", "detail")

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--keys", type=Path, required=True)
parser.add_argument("--model", default="openai/gpt-6-luna")
parser.add_argument("--port", type=int, default=0, help="0 picks a free one")
parser.add_argument("--runs", type=Path, default=Path("runs/service"))
options = parser.parse_args()
keys = json.loads(options.keys.read_text())


def model_of(tenant: str) -> fe.Model:
    return fe.Model(options.model, options={"api_key": keys[tenant]})


def load(run_dir: Path) -> fe.Job:
    model = model_of(run_dir.parent.name)
    return fe.Job.load(run_dir, models={"task": model, "reflection": model})


def submit(tenant: str, order: dict[str, Any]) -> dict[str, str]:
    job = gepa.prepare(
        {"prompt": order["prompt"]},
        order["train"],
        order.get("val"),
        task_lm=model_of(tenant),
        max_metric_calls=int(order["max_metric_calls"]),
        run_dir=options.runs / tenant / (name := uuid.uuid4().hex),
    )
    host.start(job)
    return {"id": name}


class Handler(BaseHTTPRequestHandler):
    def route(self) -> Iterable[dict[str, Any]]:
        if not 0 <= (size := int(self.headers.get("Content-Length", 0))) <= MAX_BODY:
            raise ConfigError(f"send a body of at most {MAX_BODY} bytes")
        body = self.rfile.read(size)
        _, tenant, *rest = self.path.split("/")
        # A browser names the page behind a POST, and no web page may spend a tenant's key.
        if tenant not in keys or "Origin" in self.headers or not all(map(str.isalnum, rest)):
            raise ConfigError("there is no such tenant or job")
        run = fe.RunFolder(options.runs.joinpath(tenant, *rest[:1]))
        match self.command, rest:
            case "POST", []:
                return [submit(tenant, json.loads(body))]
            case "GET", []:
                found = fe.list_runs(options.runs / tenant)
                return [{"id": each.run_dir.name, "status": each.status} for each in found]
            case "GET", [_]:
                result = run.result()
                return [{field: getattr(result, field) for field in SHOWN}]
            case "GET", [_, "events"]:
                after = int(self.headers.get("Last-Event-ID", -1))
                return (record.as_json() for record in run.follow(after))
            case "POST", [_, "pause" | "unpause" | "cancel" as request]:
                return [{"status": getattr(run, request)().status}]
        raise ConfigError("there is no such route")

    def answer(self) -> None:
        try:
            status, lines = 200, self.route()
        except NotTaken as error:
            status, lines = 409, [{"error": f"the job's status is {error.status}"}]
        except (ValueError, TypeError, KeyError) as error:  # ConfigError is a ValueError
            status, lines = 400, [{"error": repr(error)}]
        except FlashEvolveError as error:
            status, lines = 500, [{"error": str(error)}]
        with contextlib.suppress(ConnectionError):  # the job goes on without its reader
            self.send_response(status)
            self.send_header("Content-Type", "application/x-ndjson")
            self.end_headers()
            for line in lines:
                self.wfile.write(json.dumps(line).encode() + b"\n")

    do_GET = do_POST = answer


with (
    contextlib.suppress(KeyboardInterrupt),
    fe.Host(options.runs, load=load) as host,
    ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server,
):
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()

"""Measures what `flashevolve evolve` adds to an agent: CPU for each model call, and for each copy.

    python benchmarks/agent_endpoint.py [--rollouts 200] [--calls 10] [--files 10000]

Each rollout is a real process, in its own copy of a small project. The model is simulated: a server
in another process, which holds the first calls until every rollout has one in flight. The CPU time
is this process's, so it covers the endpoint, the gate, the upstream client and the log.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import hypercorn.trio
import trio

import flashevolve as fe
from flashevolve.adapters.evolve.agent.project import Conditions, Project
from flashevolve.adapters.evolve.agent.runner import Runner

_REPLY_SECONDS = 0.2
_AGENT = """\
import http.client, json, os, sys
row = json.load(sys.stdin)
host = os.environ["OPENAI_BASE_URL"].split("/")[2]
connection = http.client.HTTPConnection(host)
headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
tools = [{"type": "function", "function": {"name": f"t{n}", "description": "Does it. " * 20}}
         for n in range(8)]
messages = [{"role": "system", "content": "Follow this advice. " * 200}]
for turn in range(row["calls"]):
    messages.append({"role": "user", "content": f"Row {row['id']}, turn {turn}. " * 25})
    body = {"model": "m", "messages": messages, "tools": tools, "stream": turn % 2 == 1}
    connection.request("POST", "/openai/v1/chat/completions", json.dumps(body), headers)
    response = connection.getresponse()
    assert response.status == 200 and b"Done" in response.read()
    messages.append({"role": "assistant", "content": "Done. " * 80})
"""


def upstream(rollouts: int, addresses: Any, most: Any) -> None:
    """Serve chat completions, and keep in `most` the most requests that it has held at once."""
    choice = {"message": {"role": "assistant", "content": "Done. " * 80}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 2000, "completion_tokens": 160}
    reply, held, full = json.dumps({"choices": [choice], "usage": usage}).encode(), 0, trio.Event()

    async def application(scope: Any, receive: Any, send: Any) -> None:
        nonlocal held
        while (await receive()).get("more_body"):
            pass
        if scope["type"] == "lifespan":
            await send({"type": "lifespan.startup.complete"})
            return
        held += 1
        most.value = max(most.value, held)
        if held == rollouts:
            full.set()
        await full.wait()
        await trio.sleep(_REPLY_SECONDS)
        held -= 1
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": reply})

    async def serve() -> None:
        config = hypercorn.Config.from_mapping(
            bind="127.0.0.1:0", backlog=1024, errorlog=None, keep_alive_timeout=600
        )
        async with trio.open_nursery() as nursery:
            addresses.put((await nursery.start(hypercorn.trio.serve, application, config))[0])

    trio.run(serve)


@attrs.frozen(kw_only=True)
class Rollouts(fe.Workflow):
    runner: Runner
    count: int
    calls: int

    def stages(self) -> Sequence[fe.Stage]:
        return [fe.Stage(self.roll_out, cost=self.count)]

    def admit(self, state: None, context: fe.AdmissionContext) -> None:
        return None

    async def roll_out(self, ctx: fe.Context, item: fe.Item) -> fe.Commit:
        async def one(branch: fe.Context, number: int) -> float:
            row = {"id": number, "calls": self.calls}
            done = await branch.call(self.runner.run, ["openai"], {}, row, True, metric_call=True)
            assert done["status"] == 0, done["stderr"]
            return 1

        return fe.Commit(dict(enumerate(await ctx.map(one, range(self.count)))))


def cpu_seconds(folder: Path, rollouts: int, calls: int) -> float:
    """Return the CPU time of a run in which every rollout makes so many calls."""
    command = (sys.executable, "-I", "-S", "agent.py")
    runner = Runner(command=command, project=Project(root=folder), seconds=600)
    workflow = Rollouts(seed={"none": ""}, runner=runner, count=rollouts, calls=calls)
    models = {"agent-openai": fe.Model("agent/openai", concurrency=rollouts)}
    with tempfile.TemporaryDirectory() as run_dir:
        began = time.process_time()
        result = fe.run(fe.Job(workflow, models, run_dir=run_dir, max_threads=rollouts))
        assert result.model_calls == rollouts * calls
        return time.process_time() - began


def measure_calls(folder: Path, rollouts: int, calls: int) -> None:
    (folder / "agent.py").write_text(_AGENT)
    addresses: Any = multiprocessing.Queue()
    most = multiprocessing.Value("i", 0)
    server = multiprocessing.Process(target=upstream, args=(rollouts, addresses, most), daemon=True)
    server.start()
    os.environ.update(OPENAI_BASE_URL=f"{addresses.get(timeout=60)}/v1", OPENAI_API_KEY="none")
    cpu_seconds(folder, 1, 0)  # imports and start-up
    one, many = (cpu_seconds(folder, rollouts, each) for each in (1, 1 + calls))
    server.terminate()
    per_call = (many - one) / (rollouts * calls)
    print(f"{most.value} calls in flight at once, from {rollouts} rollouts")
    print(f"{per_call * 1000:.1f} ms of CPU for each further call")
    print(f"{(one / rollouts - per_call) * 1000:.1f} ms of CPU for each rollout, besides its calls")


def measure_copies(folder: Path, files: int) -> None:
    for number in range(files):
        (path := folder / f"{number // 20}" / f"{number}.py").parent.mkdir(exist_ok=True)
        path.write_text("x = 1\n" * 700)
    project = Project(root=folder)
    for label in ("the snapshot and the first copy", "each later rollout's copy"):
        began = time.process_time()
        with project.snapshot(Conditions(isolated=False)).copy_with({"0/0.py": b"changed"}):
            print(f"{time.process_time() - began:.2f} s of CPU for {label}, of {files:,} files")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--rollouts", 200), ("--calls", 10), ("--files", 10_000)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure_calls(Path(folder).resolve(), options.rollouts, options.calls)
        measure_copies(Path(folder).resolve(), options.files)


if __name__ == "__main__":
    main()

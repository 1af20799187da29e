"""How many tokens each of several simulated GPU servers writes, beside one server alone.

    python benchmarks/scale_servers.py [--servers 1 4] [--search paper] [--apart]

The race's task runs against replicas of server.py's GPU, through the real gate and the real choice
of a replica. Only the sockets are replaced, so that it runs on a virtual clock, and the machine's
load cannot change a figure. Each server brings 150 training rows and 300 validation rows, and to
the paper's search 18 proposers. A search comes in waves, so give it many minutes and seeds.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import httpx
import scale_jobs
import trio
from ablate import VirtualServer

import flashevolve as fe
from flashevolve.adapters.gepa import prepare
from flashevolve.adapters.models.http.connections import Connections
from flashevolve.testing.simulation import run_seeded

FIRST_PORT = 8000


class Load(NamedTuple):
    """Tokens a second for the mean server and the least used, and the winners' true quality."""

    mean: float
    least: float
    quality: float


async def respond(server: VirtualServer, path: str, content: bytes | None) -> httpx.Response:
    if path == "/metrics":
        gauges = {"running": server.model.running, "waiting": server.model.waiting}
        lines = (f"vllm:num_requests_{name} {len(each)}" for name, each in gauges.items())
        return httpx.Response(200, text="\n".join(lines))
    if content is None:
        return httpx.Response(200, json={"data": [{"id": "sim"}]})
    reply = await server.complete(fe.Request(tuple(json.loads(content)["messages"])))
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    choices = [{"message": {"content": reply.text}}]
    return httpx.Response(200, json={"choices": choices, "usage": usage})


def job_for(servers: Sequence[VirtualServer], size: int, search: Any, seed: int) -> fe.Job:
    world = servers[0].world
    urls = [f"http://127.0.0.1:{FIRST_PORT + number}/v1" for number in range(len(servers))]
    return prepare(
        {"system_prompt": world.SEED_PROMPT},
        world.rows("train", 150 * size),
        world.rows("val", 300 * size),
        task_lm=fe.Model("hosted_vllm/sim", options={"base_url": urls, "api_key": "unused"}),
        search=search,
        proposers=18 * size if search == "paper" else None,
        max_metric_calls=10**8,
        seed=seed,
    )


def measure(count: int, seed: int, options: argparse.Namespace) -> Load:
    os.environ["WORLD_SEED"] = str(seed)
    servers, seconds = [VirtualServer("gpu") for _ in range(count)], 60 * options.minutes
    sizes = [1] * count if options.apart else [count]
    jobs = [job_for(servers, size, options.search, 100 * n + seed) for n, size in enumerate(sizes)]

    async def send(_: object, url: Any, content: bytes | None, __: object) -> httpx.Response:
        return await respond(servers[url.port - FIRST_PORT], url.path, content)

    async def main() -> Load:
        for number, server in enumerate(servers):
            server.rng = random.Random(100 * number + seed)
            await server.open()
        async with trio.open_nursery() as nursery:
            runs = [await fe.start(nursery, job) for job in jobs]
            await trio.sleep(seconds)
            results = [run.result() for run in runs]
            nursery.cancel_scope.cancel()
        assert not any(result.stop_reason for result in results), "a run stopped early"
        rates = [server.model.tokens / seconds for server in servers]
        qualities = (servers[0].world.quality(each.best["system_prompt"]) for each in results)
        return Load(statistics.mean(rates), min(rates), statistics.mean(qualities))

    with mock.patch.object(Connections, "send", send):
        return run_seeded(main, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--servers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--search", choices=["lessons", "paper"], default="lessons")
    parser.add_argument("--minutes", type=float, default=6, help="simulated")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--apart", action="store_true", help="a run for each server, sharing all")
    options = parser.parse_args()
    print("servers  tokens/s each           range  of the first  least used  quality")
    first = None
    for count in options.servers:
        # A process for each, since the world reads its seed on import.
        loads = [scale_jobs.in_a_fresh_process(measure, count, x, options) for x in options.seeds]
        mean, least, quality = map(statistics.median, zip(*loads, strict=True))
        first, spread = first or mean, f"{min(loads).mean:,.0f} to {max(loads).mean:,.0f}"
        print(
            f"{count:7}  {mean:13,.0f}  {spread:>14}  {mean / first:12.0%}  {least:10,.0f}  "
            f"{quality:7.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

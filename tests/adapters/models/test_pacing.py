"""Pacing to rate-limit headers, on the virtual clock."""

import json
import math
import random

import httpx
import pytest
import trio
from served import error, in_any_dialect

from flashevolve import Request
from flashevolve.adapters.models.http.anthropic import AnthropicBackend
from flashevolve.adapters.models.http.connections import Connections
from flashevolve.adapters.models.http.openai import OpenAIBackend
from flashevolve.models.gate import Gate
from flashevolve.testing.simulation import run_seeded

PROMPT, REPLY = 100, 200
ASKED = Request(({"role": "user", "content": "four" * PROMPT},), REPLY)
OPENAI, ANTHROPIC = "x-ratelimit-{field}-{kind}", "anthropic-ratelimit-{kind}-{field}"


class Limited:
    """A bucket that holds a minute's allowance. A request that does not fit gets a 429."""

    def __init__(self, form, kind, cost, a_minute):
        self.form, self.kind, self.cost = form, kind, cost
        self.level = self.limit = cost * a_minute
        self.time = self.refusals = 0
        self.rng = random.Random(0)

    async def send(self, url, content):
        assert json.loads(content)["messages"]
        await trio.sleep(self.rng.uniform(0.02, 0.05))
        rate, now = self.limit / 60, trio.current_time()
        self.level, self.time = min(self.limit, self.level + rate * (now - self.time)), now
        fits = self.level >= self.cost
        self.level -= self.cost * fits
        seconds = (self.limit - self.level) / rate
        reset = "2030-01-01T00:00:00Z" if self.form == ANTHROPIC else f"0m{seconds:.3f}s"
        told = {"limit": self.limit, "remaining": int(self.level), "reset": reset}
        headers = {self.form.format(field=f, kind=self.kind): str(v) for f, v in told.items()}
        if not fits:
            self.refusals += 1
            return httpx.Response(429, json=error(), headers={**headers, "retry-after": "1"})
        await trio.sleep(self.rng.lognormvariate(math.log(3), 0.6))
        return httpx.Response(200, json=in_any_dialect("Hi"), headers=headers)


def seconds_for(requests, provider, server, monkeypatch):
    monkeypatch.setattr(Connections, "send", lambda _, url, body, __: server.send(url, body))

    async def main():
        gate, numbers = Gate("test"), iter(range(requests))
        roles = [provider("m", base_url="http://127.0.0.1") for _ in range(2)]

        async def client(backend):
            await backend.open()
            for _ in numbers:
                async with gate.slot(backend, ASKED, 1200):
                    await gate.send(backend, ASKED, 1200)

        async with trio.open_nursery() as nursery:
            for backend in roles * 50:
                nursery.start_soon(client, backend)
        return trio.current_time()

    return run_seeded(main, 0)


@pytest.mark.parametrize(
    ("provider", "limit"),
    [
        (OpenAIBackend, (OPENAI, "requests", 1)),
        (OpenAIBackend, (OPENAI, "tokens", PROMPT + REPLY)),
        (AnthropicBackend, (ANTHROPIC, "input-tokens", PROMPT)),
    ],
)
def test_it_uses_the_allowance_and_is_seldom_refused(provider, limit, monkeypatch):
    server = Limited(*limit, a_minute=60)
    assert seconds_for(300, provider, server, monkeypatch) < 1.1 * (300 - 60)
    assert server.refusals <= 6


def test_with_no_headers_it_is_refused_again_and_again(monkeypatch):
    server = Limited("x-{field}", "requests", 1, a_minute=60)
    seconds_for(300, OpenAIBackend, server, monkeypatch)
    assert server.refusals > 60


def test_an_ample_limit_delays_nothing(monkeypatch):
    paced, free = (Limited(form, "requests", 1, a_minute=10_000) for form in (OPENAI, "x-{field}"))
    times = [seconds_for(200, OpenAIBackend, each, monkeypatch) for each in (paced, free)]
    assert times[0] == times[1]


@pytest.mark.parametrize("value", ["-1", "0", "nan", "inf", "many", ""])
def test_senseless_headers_are_ignored(value, monkeypatch):
    class Odd:
        async def send(self, url, content):
            names = (OPENAI.format(field=f, kind="tokens") for f in ("limit", "remaining", "reset"))
            return httpx.Response(
                200, json=in_any_dialect("Hi"), headers=dict.fromkeys(names, value)
            )

    assert seconds_for(5, OpenAIBackend, Odd(), monkeypatch) == 0

"""The gate finds an endpoint's capacity, on the virtual clock."""

import math
import random

import pytest
import trio

from flashevolve import Reply, Request
from flashevolve.errors import TransientError
from flashevolve.models.gate import START, Capacity, Gate
from flashevolve.testing.simulation import run_seeded


class Server:
    """Serves `slots` requests at once, and queues or refuses the rest."""

    def __init__(self, slots, *, refuses=False, noise=0.0, faults=0.0):
        self.slots, self.refuses, self.noise, self.faults = slots, refuses, noise, faults
        self.serving, self.rng, self.slowness = trio.Semaphore(slots), random.Random(0), 1

    async def complete(self, request):
        if (self.refuses and not self.serving.value) or self.rng.random() < self.faults:
            await trio.sleep(0.05)
            raise TransientError("429", retry_after=1, overloaded=True)
        tokens = 1 + int(self.rng.lognormvariate(math.log(100), 0.8))
        async with self.serving:
            luck = self.rng.lognormvariate(0, self.noise)
            await trio.sleep((0.3 + tokens / 50) * luck * self.slowness)
        return Reply("ok", prompt_tokens=50, completion_tokens=tokens)


class Reporting(Server):
    async def queue_depth(self):
        return self.slots - self.serving.value, self.serving.statistics().tasks_waiting


def settled_limit(server, requests, halfway=lambda: None):
    """The median limit over the last third of the requests, under ample demand."""

    async def main():
        gate, limits, numbers = Gate("test"), [], iter(range(requests))

        async def client():
            for number in numbers:
                if number == requests // 2:
                    halfway()
                async with gate.slot(server, Request(()), 1200):
                    limits.append(gate.limit)
                    await gate.send(server, Request((), seed=number), 1200)

        async with trio.open_nursery() as watcher:
            watcher.start_soon(gate.watch, server)
            async with trio.open_nursery() as nursery:
                for _ in range(min(1200, requests // 4)):
                    nursery.start_soon(client)
            watcher.cancel_scope.cancel()
        return sorted(limits[-requests // 3 :])[requests // 6]

    return run_seeded(main, 0)


@pytest.mark.parametrize(("slots", "requests"), [(1, 600), (16, 2000), (1000, 5000)])
def test_it_fills_a_queueing_server_and_keeps_its_queue_short(slots, requests):
    assert slots <= settled_limit(Server(slots), requests) <= 8 * slots


@pytest.mark.parametrize(("slots", "requests"), [(1, 200), (16, 600), (256, 3000)])
def test_a_reported_queue_is_kept_shorter_still(slots, requests):
    assert slots < settled_limit(Reporting(slots), requests) <= 1.5 * slots + 4


def test_a_burst_after_a_lull_is_not_taken_for_a_full_server():
    capacity = Capacity()
    for depth in [(3, 0), (2, 0), (1, 0), (2, 28), (30, 0)]:
        capacity.reported(depth, sum(depth), saturated=False)
    assert capacity.limit == START


def test_a_report_that_leaves_most_requests_out_is_not_believed():
    class Stale(Server):
        async def queue_depth(self):
            return 0, 0

    assert 4 <= settled_limit(Stale(4), 800) <= 32


def test_it_backs_off_to_what_a_refusing_server_takes():
    assert 8 <= settled_limit(Server(10, refuses=True), 1500) <= 20


@pytest.mark.parametrize("trouble", [{"noise": 0.5}, {"faults": 0.1}])
def test_variation_and_stray_faults_are_not_taken_for_a_queue(trouble):
    assert settled_limit(Server(1000, **trouble), 2400) >= 400


def test_it_recovers_when_the_server_itself_slows():
    server = Server(1000)
    assert settled_limit(server, 6000, lambda: setattr(server, "slowness", 8)) >= 100

"""A call's time limit, on a virtual clock."""

import math

import trio
import trio.testing

from flashevolve.adapters.executors.executors import WorkerHandle
from flashevolve.adapters.executors.payloads import Payload


async def test_a_limit_that_passes_while_the_run_is_suspended_fails_no_call(mock_clock):
    worker, messages = trio.open_memory_channel(math.inf)

    class Link:
        receive = messages.receive

        async def send(self, frame):
            worker.send_nowait(["began"])
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(600)
            await trio.testing.wait_all_tasks_blocked()
            worker.send_nowait(["value", 7])

        async def hang_up(self):
            worker.send_nowait(["ended", "was killed"])

    async with trio.open_nursery() as nursery:
        nursery.start_soon((handle := WorkerHandle(Link())).serve)
        assert await handle.call(Payload(0, b"", (), None), b"", None, 5) == ("value", [7])
        nursery.cancel_scope.cancel()
